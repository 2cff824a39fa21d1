"""Seeded fuzzing of what the command reads: tables, models and experiments.

Every input must end in an answer or in an error that names its cause, and a table that is read must
hold the numbers that were written. The runs themselves are left out. `python -m benchmarks.fuzzing`
tries 5000 inputs of each kind, or as many as you say. One that takes 20 CPU-seconds is a hang.
"""

import contextlib
import csv
import inspect
import io
import json
import signal
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from gamp_jax import channels, denoisers, ensembles, losses, models, penalties, priors
from gamp_jax.cli import experiments
from gamp_jax.cli.expressions import Expression
from gamp_jax.cli.failures import exit_code_and_message
from gamp_jax.cli.tables import read_table

_PIECES = [
    *["1", "0", "25", "-3", "1.5", "1,5", "1.000", "1e5", "1e999", "2i", "(1+2j)", "9" * 400],
    *["TRUE", "NA", "nan", "inf", "%", "$", "#", "#N/A", "########", '"', '""', "\\"],
    *["a", "y", "id", "Total", "sep=", "é", "١", "\ufeff", "\xa0", "\x1a", "\x0c"],
    *[",", ",", ";", "\t", " ", "|", "\n", "\n", "\n", "\r\n", "\r"],
]
_NOTES = ["ok", "", "see Ann, Bo", "a; b", 'a 5" nail', "two\nlines", "#7 of 9", "NA", "=1+2"]
_FAULTS = ["", "NA", "########", "#¡VALOR!", "#N/A", "#DIV/0!", "NaN", "Inf", "1.5x"]
_NUMBERS = ["0", "1", "2", "3", "-1", "0.1", "0.5", "1e-4", "1e308", "1e999", "10**10", str(2**70)]
_ODDITIES = ["1j", "True", "None", "'a'", "b'a'", "...", "x", "{}", "[]", "f'{x}'", "*x", "x[0]"]
_FILES = ["read('v.csv')", "read('v.csv:b')", "read('none')", "load('v.csv')", "read('')", "read()"]
_MODELS = [
    "GLM(GaussBernoulli(rho), Gaussian(1e-4), alpha)",
    "GLM(Gaussian(), Sign(), alpha=alpha + rho)",
    "Spiked(Rademacher(), snr=alpha / rho)",
]


def _table(folder, content, **options):
    (folder / "t.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    with _noting(content):
        return read_table(folder / "t.csv", **options)


def scrambled_table(folder, draw):
    """Read a string of the pieces that tables are made of, or of any bytes."""
    pieces = st.lists(st.sampled_from(_PIECES), min_size=3, max_size=40).map("".join)
    table = _table(
        folder,
        draw(st.binary() if draw(st.integers(0, 9)) == 9 else pieces),
        decimal=draw(st.sampled_from([None, None, ".", ","])),
        header=draw(st.sampled_from([None, None, True, False])),
        target=draw(st.sampled_from([None, None, None, "y"])),
    )
    assert table.values.size
    assert np.isfinite(table.values).all()
    assert table.names is None or len(table.names) == table.values.shape[1]


def written_table(folder, draw):
    """Write numbers in some dialect. They must come back, unless one cell was spoiled."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    shape = rng.integers(3, 9), rng.integers(1, 5)
    values = (rng.standard_normal(shape) * 10.0 ** rng.integers(-2, 5, shape[1])).round(2) + 0.0
    delimiter, mark = rng.choice([",.", ";,", ";.", "\t.", "\t,", "|.", " .", " ,"])
    rows = [[f"{x:.2f}".replace(".", mark) for x in row] for row in values]
    if is_spoiled := rng.random() < 0.3:
        is_blank_seen = shape[1] > 1 and delimiter != " "
        rows[rng.integers(shape[0])][rng.integers(shape[1])] = rng.choice(
            _FAULTS[not is_blank_seen :]
        )
    names = ["y", "area (m2)", "x1", "rooms"][: shape[1]]
    rows.insert(0, list(names))
    if rng.random() < 0.4:
        notes = [
            "note",
            "fine",
            *rng.choice([n for n in _NOTES if n or delimiter != " "], len(rows)),
        ]
        place = rng.integers(shape[1] + 1)
        rows = [[*row[:place], note, *row[place:]] for row, note in zip(rows, notes, strict=False)]
    if rng.random() < 0.4:
        rows = [
            [str(index or "") or ("id" * (delimiter == " ")), *row]
            for index, row in enumerate(rows)
        ]
    spare, text = [""] * (rng.integers(3) * (delimiter != " ")), io.StringIO()
    text.write(rng.choice(["", "", "\ufeff", "# made on 3 May\n", "Survey\n\n"]))
    quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    writer = csv.writer(text, delimiter=delimiter, quoting=int(quoting))
    writer.writerows([row + spare for row in rows] + [[""] * len(rows[0] + spare)] * len(spare))
    try:
        table = _table(folder, text.getvalue(), target="Y", decimal=mark if shape[1] == 1 else None)
    except ValueError as error:
        if not (is_spoiled and "line" in str(error)):
            raise AssertionError(f"{error} in {text.getvalue()!r}") from None
        raise
    assert not is_spoiled, repr(text.getvalue())
    assert (table.values.tolist(), table.names) == (values.tolist(), names), repr(text.getvalue())


def _call(rng, module, depth):
    """Return a call of some part of `module`, whose arguments are mostly of the right kind."""
    name = rng.choice(module.__all__)
    places = {"prior": priors, "left": priors, "channel": channels, "loss": losses}
    places |= {"denoiser": [penalties, denoisers][rng.integers(2)], "ensemble": ensembles}
    arguments = []
    for key, parameter in inspect.signature(getattr(module, name)).parameters.items():
        is_usual = parameter.default is parameter.empty or key in ("prior", "channel", "alpha")
        if rng.random() < (0.97 if is_usual else 0.2):
            is_fitting = key in places and depth < 3 and rng.random() < 0.93
            value = _call(rng, places[key], depth + 1) if is_fitting else _value(rng, depth + 1)
            arguments.append(f"{key}={value}")
    return f"{name}({', '.join(arguments)})"


def _value(rng, depth):
    chance = rng.random() if depth < 5 else 0
    if chance < 0.7:
        return rng.choice(_NUMBERS if rng.random() < 0.4 else ["0.5", "1", "2"])
    if chance < 0.8:
        return f"[{', '.join(_value(rng, depth + 1) for _ in range(rng.integers(4)))}]"
    if chance < 0.88:
        sign = rng.choice(["+", "-", "*", "/", "**", "%"])
        return sign.join(_value(rng, depth + 1) for _ in range(2))
    if chance < 0.96:
        return rng.choice(_ODDITIES + _FILES)
    return _call(rng, [priors, channels, penalties, ensembles][rng.integers(4)], depth + 1)


def _mutated(rng, text):
    """Return the text, at times with a slice of it left out or repeated up to 2000 times."""
    start = rng.integers(len(text))
    end, count = start + rng.integers(1, 4), rng.choice([0, 2, 2000, *[1] * 17])
    return text[:start] + text[start:end] * count + text[end:]


def model(folder, draw):
    """Build a model from an expression."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    (folder / "v.csv").write_text("a,b\n0.25,1\n0.75,2")
    part = [priors, channels, penalties, losses, denoisers, ensembles, *[models] * 4][
        rng.integers(10)
    ]
    places = {
        priors: "GLM({}, Gaussian(1), 1)",
        channels: "GLM(Gaussian(), {}, 1)",
        losses: "GLM(Gaussian(), Sign(), 1, loss={})",
        ensembles: "GLM(Gaussian(), Sign(), 1, ensemble={})",
        models: "{}",
    }
    text = places.get(part, "GLM(Gaussian(), Sign(), 1, denoiser={})").format(_call(rng, part, 0))
    with _noting(text := _mutated(rng, text)):
        Expression(text, folder)().outline()


class _Accepted(Exception):
    """The sweep has checked its options, and would now plan its runs."""


def experiment(folder, draw):
    """Read an experiment's file, and start its sweep."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    odd = "0 -1 2.5 1e300 nan inf true 1979-05-27 07:32:00 [] [[1],2] [1,'a'] ['a','b'] {} {a=1} ''"
    odd = [*odd.split(), "[{a=1}]", "[1979-05-27]", "[0.5,0.5]", str(2**63 - 1), "9" * 400]

    def setting(key, usual):
        chance = rng.random()
        return [] if chance < 0.02 else [f"{key} = {rng.choice(odd) if chance < 0.08 else usual}"]

    def span():
        keys = {"from": 0.1, "to": 0.9, "points": 3, "log": "true"}
        return "{" + ", ".join(s for item in keys.items() for s in setting(*item)) + "}"

    top = {"model": json.dumps(rng.choice(_MODELS)), "steps": 3, "trials": 2, "size": 50, "seed": 1}
    top |= {"theory": "'fixed_point'", "damping": 0.1, "tolerance": 1e-3, "samples": 512}
    lines = [line for item in top.items() for line in setting(*item)]
    lines += ["[grid]", *setting("alpha", span()), *setting("rho", "[0.1, 0.3]")]
    (folder / "e.toml").write_text(text := _mutated(rng, "\n".join(lines)))
    planning = mock.patch.object(
        sys.modules[experiments.gj.sweep.__module__], "Plan", side_effect=_Accepted
    )
    with _noting(text), planning, contextlib.suppress(_Accepted):
        experiments.sweep(folder / "e.toml", folder / "e.nc")


@contextlib.contextmanager
def _noting(text):
    try:
        yield
    except Exception as error:
        error.add_note(f"The input was {text!r:.400}")
        raise


@contextlib.contextmanager
def _limited(seconds):
    def stop(*_):
        raise RuntimeError("This input hangs.")

    signal.signal(signal.SIGVTALRM, stop)
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)


TARGETS = scrambled_table, written_table, model, experiment


def fuzz(target, examples, most_seconds=20):
    """Return how many inputs were answered and refused, and the failures."""
    outcomes, failures = Counter(), []
    options = {"database": None, "deadline": None, "suppress_health_check": list(HealthCheck)}

    @settings(max_examples=examples, derandomize=True, phases=[Phase.generate], **options)
    @given(st.data())
    def attempt(data):
        try:
            with _limited(most_seconds):
                target(Path(folder), data.draw)
            outcomes["answered"] += 1
        except Exception as error:
            code, message = exit_code_and_message(error)
            is_clean = code == 2 or (code == 1 and not message.startswith("Unexpected"))
            outcomes["refused" if is_clean else "failed"] += 1
            failures.extend([] if is_clean else [message])

    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        attempt()
    return outcomes, failures


def main():
    has_failed = False
    for target in TARGETS:
        outcomes, failures = fuzz(target, int(sys.argv[1]) if sys.argv[1:] else 5000)
        print(f"{target.__name__}: {dict(outcomes)}", *failures[:20], sep="\n  ", flush=True)
        has_failed |= bool(failures)
    sys.exit(int(has_failed))


if __name__ == "__main__":
    main()
