"""The commands print and save their results through these functions."""

from __future__ import annotations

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
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import ArrayLike, PyTree

from gamp_jax._utils.files import written_atomically
from gamp_jax.cli.failures import print_diagnostic
from gamp_jax.engine.status import STATUS_NAMES, Status, status_code

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Column = Sequence[object] | np.ndarray
"""A column of a printed table has one value for each row."""

_MOST_ROWS = 40
"""A longer table is printed as this many evenly spaced rows."""


@contextmanager
def spinner(description: str) -> Iterator[None]:
    """Show `description` with a spinner and the time so far, if standard error is a terminal."""
    if not sys.stderr.isatty():
        yield
        return
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    columns = SpinnerColumn(), TextColumn(description), TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        bar.add_task(description, total=None)
        yield


def status_names(status: Status) -> str | list[str]:
    """Return the name of a status, such as `"converged"`, or a list of names for a batch."""
    return np.array(STATUS_NAMES)[np.asarray(status_code(status))].tolist()


def show(facts: Mapping[str, object], columns: Mapping[str, Column], as_json: bool) -> None:
    """Print the `columns` as a table, and then each of the `facts` as a line `name: value`.

    A long table is thinned out. With `as_json`, both go whole into one JSON object instead.
    """
    if as_json:
        print(json.dumps(_as_json({**facts, **columns}), allow_nan=False))
        return
    length = len(next(iter(columns.values()), []))
    shown = np.unique(np.linspace(0, length - 1, min(length, _MOST_ROWS)).round().astype(int))
    cells = [
        [name, *(_formatted(values[row]) for row in shown)] for name, values in columns.items()
    ]
    for row in zip(
        *([cell.rjust(max(map(len, column))) for cell in column] for column in cells), strict=True
    ):
        print("  ".join(row))
    if length:
        print(f"({len(shown)} of {length} rows; --json has all)\n" if len(shown) < length else "")
    for name, value in facts.items():
        print(f"{name.replace('_', ' ')}: {_formatted(value)}")


def destination(path: Path, succeeded: bool) -> Path:
    """Return the path at which to save a result, so that a failed run replaces no earlier file.

    That is `path` itself, unless the run failed and `path` exists. It is then the first free name
    such as `x.failed-1.npy`, and a warning says so.
    """
    if succeeded or not path.exists():
        return path
    others = (path.with_stem(f"{path.stem}.failed-{number}") for number in itertools.count(1))
    free = next(other for other in others if not other.exists())
    print_diagnostic(
        f"Warning: The run did not succeed, so {path} is kept, and its result goes to {free}."
    )
    return free


def save_estimate(
    path: Path,
    columns: Mapping[str, np.ndarray],
    names: Sequence[str] | None,
    intercept: ArrayLike | None,
) -> None:
    """Save `columns`, the estimate and perhaps its variance, in the format of the path's suffix.

    A .npy file takes only the estimate, and only a .csv file takes the `names` of the rows. Any
    intercept is an array of its own where the format has names for arrays, or else a last row.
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
            np.savez(file, allow_pickle=False, **arrays)
        elif suffix == ".mat":
            from scipy.io import savemat

            savemat(file, arrays, oned_as="column")
        else:
            table = ({"name": map(_without_formulas, names)} if names else {}) | flat_columns(
                arrays
            )
            text = io.StringIO()
            csv.writer(text).writerows([table, *zip(*table.values(), strict=True)])
            file.write(text.getvalue().encode())


def flat_columns(columns: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return the arrays as real vectors by name, so that they fit in a table.

    A matrix `x` becomes `x_1`, `x_2` and so on, and a complex vector `x_real` and `x_imag`.
    """
    flat = {}
    for name, values in columns.items():
        parts = (
            {name: values}
            if np.ndim(values) == 1
            else {f"{name}_{k}": v for k, v in enumerate(values.T, 1)}
        )
        for label, part in parts.items():
            flat |= (
                {f"{label}_real": np.real(part), f"{label}_imag": np.imag(part)}
                if np.iscomplexobj(part)
                else {label: part}
            )
    return flat


@contextmanager
def axes_saved_to(path: Path) -> Iterator[Axes]:
    """Give the block the axes of a new figure, and save that figure if the block succeeds."""
    from matplotlib.figure import Figure  # Slow to import.

    figure = Figure(figsize=(6.4, 4.2), layout="constrained")
    yield figure.subplots()
    save_figure(path, figure)


def save_figure(path: Path, figure: Figure) -> None:
    """Write a figure whole or not at all, in the format of the path's suffix."""
    with written_atomically(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=130)


def _without_formulas(name: str) -> str:
    """Put an apostrophe wherever a spreadsheet could start a cell and take it for a formula."""
    return re.sub(r"(^|[;\t\r\n])(?=[\s\"]*[-=+@＝＋－＠])", r"\1'", name)


def _formatted(value: PyTree) -> str:
    """Return a value as text to print, with six digits and at most ten numbers of a list."""
    value = _as_json(value, keep_nan=True)
    if isinstance(value, list):
        shown = value if all(isinstance(item, str) for item in value) else value[:10]
        return ", ".join(map(_formatted, shown)) + (", …" if len(value) > len(shown) else "")
    if isinstance(value, dict):
        return f"{complex(value['real'], value['imag']):.6g}"
    if isinstance(value, bool):
        return "yes" if value else "no"
    return (
        f"{value:.6g}" if isinstance(value, float) else "".join(filter(str.isprintable, str(value)))
    )


def _as_json(value: PyTree, keep_nan: bool = False) -> PyTree:
    """Return a value in the types that JSON has, with a complex number as its two parts.

    NaN and infinities become None, unless `keep_nan` is set.
    """
    if isinstance(value, Mapping):
        return {name: _as_json(item) for name, item in value.items()}
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, complex):
        return {"real": _as_json(value.real, keep_nan), "imag": _as_json(value.imag, keep_nan)}
    if isinstance(value, list | tuple | range):
        return [_as_json(item, keep_nan) for item in value]
    return None if isinstance(value, float) and not (keep_nan or math.isfinite(value)) else value
