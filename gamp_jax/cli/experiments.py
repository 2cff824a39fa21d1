"""`gamp-jax sweep` runs the experiment in a TOML file, and `gamp-jax plot` draws its results."""

import tomllib
from pathlib import Path

import jax
import numpy as np
import xarray as xr

import gamp_jax as gj
from gamp_jax._utils import checks
from gamp_jax.cli import reports
from gamp_jax.cli.expressions import Expression
from gamp_jax.cli.failures import print_diagnostic
from gamp_jax.cli.names import suggestion
from gamp_jax.engine.status import STATUS_NAMES
from gamp_jax.models.base import AbstractModel
from gamp_jax.plot.sweeps import varying_axes
from gamp_jax.sweeps.table import read_results

KeyTypes = dict[str, type | tuple[type, ...]]
"""Such a table gives each key of a TOML table the type, or the types, that its value may have."""

_NUMBER = (int, float)
_KEYS: KeyTypes = {
    "model": str,
    "grid": dict,
    "steps": int,
    "trials": int,
    "size": int,
    "seed": int,
    "theory": (str, bool),
    "history": bool,
    "damping": _NUMBER,
    "tolerance": _NUMBER,
    "samples": int,
    "transport": str,
}
"""An experiment may have these keys. All but `model` and `seed` are arguments of `gj.sweep`."""
_RANGE: KeyTypes = {"from": _NUMBER, "to": _NUMBER, "points": int, "log": bool}
"""An axis that is written as a range, and not as a list, may have these keys."""
_WORDS = {str: "text in quotes", dict: "a table", int: "a whole number", bool: "true or false"}
"""An error message calls each type by these words."""


def sweep(path: Path, output: Path) -> None:
    """Run or resume the experiment in the file `path`, with `output` as its checkpoint.

    At the end it prints how many trials have each status.
    """
    try:
        options = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"{path} is not TOML in UTF-8: {error}.") from None
    _check_keys(options, _KEYS, ("model", "grid", "steps"), "")
    grid = {name: _axis_values(f"grid.{name}", axis) for name, axis in options.pop("grid").items()}
    model = Expression(options.pop("model"), path.parent)
    for name in model.variables:
        if name not in grid:
            raise ValueError(f"model uses {name}, but grid.{name} is missing.")
    for name in grid:
        if name not in (*model.variables, "size"):
            raise ValueError(f"grid.{name} is not used in model.")
    seed = checks.count("seed", options.pop("seed", 0), least=0)
    checks.require("seed", seed, lambda n: n < 2**31, "below 2³¹")
    if isinstance(options.get("theory"), bool):
        options["theory"] = "state_evolution" if options["theory"] else None

    def build(**point: object) -> AbstractModel:
        return model(**point)

    key = jax.random.key(seed) if options.get("trials") else None
    try:
        table = gj.sweep(build, grid, key, checkpoint=output, **options)
    except KeyboardInterrupt:
        print_diagnostic(f"Interrupted. The same command goes on from {output}.")
        raise
    if jax.process_index() == 0:
        codes = table["status"].values if "status" in table else np.array([])
        counts = {name: np.sum(codes == code) for code, name in enumerate(STATUS_NAMES)}
        reports.show({name: n for name, n in counts.items() if n} | {"saved_as": output}, {}, False)


def plot(
    path: Path, output: Path, metric: str | None, success: float | None, at: list[str], kind: str
) -> None:
    """Draw the sweep in the file `path`, and save the figure as `output`.

    Each entry of `at`, such as `rho=0.1`, first fixes one axis. The `kind` `"auto"` draws a phase
    diagram if two axes remain and either `success` is given or both have over six values. Otherwise
    it draws curves. `gj.plot.phase_diagram` explains `metric` and `success`.
    """
    table = read_results(path)
    for choice in at:
        table = _select_at(table, choice)
    axes = varying_axes(table)
    is_plane = len(axes) == 2 and (success is not None or min(table.sizes[a] for a in axes) > 6)
    with reports.axes_saved_to(output) as ax:
        if kind == "phase" or (kind == "auto" and is_plane):
            gj.plot.phase_diagram(table, metric, success=success, ax=ax)
        else:
            gj.plot.learning_curve(table, metric, ax=ax)
    print(f"Saved the figure as {output}")


def _select_at(table: xr.Dataset, choice: str) -> xr.Dataset:
    """Return the table at the value that a `choice` such as `rho=0.1` names, or the nearest one."""
    name, _, text = choice.partition("=")
    if name not in (
        axes := [str(axis) for axis in table.dims if axis in table.coords and axis != "trial"]
    ):
        raise ValueError(f"--at {choice}: the axes are {', '.join(axes)}.")
    try:
        is_number = table[name].dtype.kind in "iuf"
        table = (
            table.sortby(name).sel({name: float(text)}, method="nearest")
            if is_number
            else table.sel({name: text})
        )
    except (ValueError, KeyError):
        raise ValueError(
            f"--at {choice}: give a value, such as {name}={table[name].values[0]}."
        ) from None
    print(f"At {name} = {table[name].item()}")
    return table


def _check_keys(
    given: dict[str, object], kinds: KeyTypes, needed: tuple[str, ...], prefix: str
) -> None:
    """Refuse a TOML table that has an unknown key, a value of a wrong type, or no `needed` key.

    In a message, `prefix` goes before the name of a key, as in `grid.alpha.`.
    """
    for name, value in given.items():
        if name not in kinds:
            hint = suggestion(prefix + name, [prefix + key for key in kinds])
            raise ValueError(f"There is no key {prefix}{name}. {hint}")
        allowed = kind if isinstance(kind := kinds[name], tuple) else (kind,)
        if type(value) not in allowed:
            wanted = "a number" if float in allowed else " or ".join(_WORDS[k] for k in allowed)
            raise ValueError(f"{prefix}{name} must be {wanted}, not {value!r:.80}.")
    for name in needed:
        if name not in given:
            raise ValueError(f"The key {prefix}{name} is missing.")


def _axis_values(name: str, axis: object) -> np.ndarray | list[object]:
    """Return the values of the axis `name`, given in TOML as one value, a list or a range."""
    if not isinstance(axis, dict):
        if name.removeprefix("grid.") in _KEYS and name != "grid.size":
            raise ValueError(f"{name} is not an axis. Put that key above the line [grid].")
        values = axis if isinstance(axis, list) else [axis]
        if len({isinstance(value, str) for value in values}) > 1:
            raise ValueError(f"{name} mixes numbers and text.")
        return values
    _check_keys(axis, _RANGE, ("from", "to", "points"), f"{name}.")
    checks.require(
        f"{name}.points", axis["points"], lambda n: (n > 0) & (n <= 10**6), "from 1 to 1,000,000"
    )
    if axis.get("log"):
        for end in ("from", "to"):
            checks.positive(f"With log, {name}.{end}", axis[end])
    spaced = (np.geomspace if axis.get("log") else np.linspace)(
        axis["from"], axis["to"], axis["points"]
    )
    return spaced.round() if name == "grid.size" else spaced
