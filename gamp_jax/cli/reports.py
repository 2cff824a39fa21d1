"""How commands show and save their results."""

import csv
import io
import itertools
import json
import math
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from gamp_jax._utils.files import written_atomically
from gamp_jax.cli.failures import tell
from gamp_jax.engine.status import STATUS_NAMES, Status, status_code

_MOST_ROWS = 40


@contextmanager
def working(description: str) -> Iterator[None]:
    """A spinner with the time so far, on a terminal."""
    if not sys.stderr.isatty():
        yield
        return
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    columns = SpinnerColumn(), TextColumn(description), TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        bar.add_task(description, total=None)
        yield


def status_names(status: Status) -> Any:
    return np.array(STATUS_NAMES)[np.asarray(status_code(status))].tolist()


def show(facts: Mapping[str, Any], columns: Mapping[str, Any], as_json: bool) -> None:
    """Print facts, and columns as a table. A long table is thinned out; JSON has everything."""
    if as_json:
        print(json.dumps(_plain({**facts, **columns}), allow_nan=False))
        return
    length = len(next(iter(columns.values()), []))
    shown = np.unique(np.linspace(0, length - 1, min(length, _MOST_ROWS)).round().astype(int))
    cells = [[name, *(_text(values[row]) for row in shown)] for name, values in columns.items()]
    for row in zip(
        *([cell.rjust(max(map(len, column))) for cell in column] for column in cells), strict=True
    ):
        print("  ".join(row))
    if length:
        print(f"({len(shown)} of {length} rows; --json has all)\n" if len(shown) < length else "")
    for name, value in facts.items():
        print(f"{name.replace('_', ' ')}: {_text(value)}")


def destination(path: Path, succeeded: bool) -> Path:
    """Return where to save a result. That of a failed run never replaces an earlier file."""
    if succeeded or not path.exists():
        return path
    others = (path.with_stem(f"{path.stem}.failed-{number}") for number in itertools.count(1))
    free = next(other for other in others if not other.exists())
    tell(f"Warning: The run did not succeed, so {path} is kept, and its result goes to {free}.")
    return free


def save_estimate(
    path: Path, columns: Mapping[str, Any], names: Sequence[str] | None, intercept: Any
) -> None:
    """Save `columns`, the estimate and perhaps its variance. A .npy file takes only the first.

    Any intercept is an array of its own where the format has names for arrays, or else a last row.
    """
    suffix, arrays = path.suffix.lower(), dict(columns)
    if intercept is not None and suffix in (".npz", ".mat"):
        arrays["intercept"] = np.asarray(intercept)
    elif intercept is not None:
        names = [*(names or map(str, range(len(columns["estimate"])))), "(intercept)"]
        for name, values in columns.items():
            last = np.broadcast_to(intercept if name == "estimate" else np.nan, values[:1].shape)
            arrays[name] = np.concatenate([values, last.astype(values.dtype)])
    with written_atomically(path) as file:
        if suffix == ".npy":
            np.save(file, arrays["estimate"])
        elif suffix == ".npz":
            np.savez(file, **arrays)
        elif suffix == ".mat":
            from scipy.io import savemat

            savemat(file, arrays, oned_as="column")
        else:
            table = ({"name": map(_as_text, names)} if names else {}) | flat_columns(arrays)
            text = io.StringIO()
            csv.writer(text).writerows([table, *zip(*table.values(), strict=True)])
            file.write(text.getvalue().encode())


def flat_columns(columns: Mapping[str, Any]) -> dict[str, Any]:
    """With one real vector for each column, or part, of an array."""
    flat = {}
    for name, values in columns.items():
        parts = (
            {name: values}
            if np.ndim(values) == 1
            else {f"{name}_{k}": v for k, v in enumerate(values.T, 1)}
        )
        for label, part in parts.items():
            flat |= (
                {f"{label}_real": part.real, f"{label}_imag": part.imag}
                if np.iscomplexobj(part)
                else {label: part}
            )
    return flat


def new_axes() -> Any:
    from matplotlib.figure import Figure  # Slow to import.

    return Figure(figsize=(6.4, 4.2), layout="constrained").subplots()


def save_figure(path: Path, figure: Any) -> None:
    with written_atomically(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=130)


def _as_text(name: str) -> str:
    """Put an apostrophe wherever a spreadsheet could start a cell and take it for a formula."""
    return re.sub(r"(^|[;\t\r\n])(?=[\s\"]*[-=+@＝＋－＠])", r"\1'", name)


def _text(value: Any) -> str:
    value = _plain(value, keep_nan=True)
    if isinstance(value, list):
        shown = value if all(isinstance(item, str) for item in value) else value[:10]
        return ", ".join(map(_text, shown)) + (", …" if len(value) > len(shown) else "")
    if isinstance(value, dict):
        return f"{complex(value['real'], value['imag']):.6g}"
    if isinstance(value, bool):
        return "yes" if value else "no"
    return (
        f"{value:.6g}" if isinstance(value, float) else "".join(filter(str.isprintable, str(value)))
    )


def _plain(value: Any, keep_nan: bool = False) -> Any:
    if isinstance(value, Mapping):
        return {name: _plain(item) for name, item in value.items()}
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, complex):
        return {"real": _plain(value.real, keep_nan), "imag": _plain(value.imag, keep_nan)}
    if isinstance(value, list | tuple | range):
        return [_plain(item, keep_nan) for item in value]
    return None if isinstance(value, float) and not (keep_nan or math.isfinite(value)) else value
