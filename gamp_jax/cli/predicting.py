"""The commands `predict`, `simulate` and `threshold` study a model that has no data.

Each saves a figure in the file `plot` if one is given, and prints JSON if `as_json` is set.
"""

from pathlib import Path

import jax
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, ArrayLike

import gamp_jax as gj
from gamp_jax.cli import reports
from gamp_jax.cli.expressions import Expression
from gamp_jax.models.base import AbstractModel
from gamp_jax.theory.thresholds import Kind

_USUAL_SIZE = 2000
"""A simulation has this many unknowns, unless the user or the model's arrays set the size."""


def predict(model: Expression, steps: int, plot: Path | None, as_json: bool) -> bool:
    """Print the state evolution of a model, and return whether it did not diverge."""
    with reports.spinner("Predicting"):
        theory = jax.device_get(gj.state_evolution(model(), steps=steps))
    if plot is not None:
        with reports.axes_saved_to(reports.destination(plot, not theory.diverged)) as ax:
            gj.plot.trajectory(theory=theory, ax=ax)
    columns = {"step": range(1, steps + 1), **_errors_first(theory.metrics)}
    is_plain = not as_json and theory.status == gj.Status.out_of_steps  # It took those asked for.
    reports.show(
        {} if is_plain else {"status": reports.status_names(theory.status)}, columns, as_json
    )
    return not theory.diverged


def simulate(
    model: Expression,
    size: int | None,
    trials: int,
    steps: int,
    seed: int,
    plot: Path | None,
    as_json: bool,
) -> bool:
    """Run AMP on random problems and report each step, and return whether no trial diverged.

    Each metric is shown as a mean and a standard error over the trials that did not diverge.
    """
    size = size or (None if model().lengths() else _USUAL_SIZE)
    with reports.spinner("Simulating"):
        key = jax.random.key(seed)
        runs = jax.device_get(gj.simulate(model(), key, size=size, trials=trials, steps=steps))
        if plot is not None:
            theory = gj.state_evolution(model(), steps=steps)
            with reports.axes_saved_to(reports.destination(plot, not np.any(runs.diverged))) as ax:
                gj.plot.trajectory(runs, theory, ax=ax)
    kept, columns = ~np.asarray(runs.diverged), {"step": range(1, steps + 1)}
    for name, values in _errors_first(runs.metrics).items() if kept.any() else ():
        columns[name] = values[kept].mean(axis=0)
        if kept.sum() > 1:
            columns[f"{name}_error"] = values[kept].std(axis=0, ddof=1) / kept.sum() ** 0.5
    counts = {"trials": len(kept), "converged": np.sum(runs.converged), "diverged": np.sum(~kept)}
    reports.show(counts, columns, as_json)
    return bool(kept.all())


def threshold(
    model: Expression, bracket: tuple[float, float], kind: Kind, plot: Path | None, as_json: bool
) -> bool:
    """Print the value of the model's one variable, within `bracket`, at which it changes phase.

    It returns True, since a search that finds no threshold raises an error.
    """
    if len(model.variables) != 1:
        raise ValueError(
            f"The model must have one variable, as in alpha=x, but has {model.variables or 'none'}."
        )
    (name,) = model.variables

    # A Partial has a name in the cache of programs, which must not stand for a file's contents.
    build = (
        (lambda value: _model_at(model, name, value))
        if model.files
        else Partial(_model_at, model, name)
    )
    with reports.spinner("Searching"):
        found = float(gj.threshold(build, bracket, kind=kind))
        if plot is not None:
            with reports.axes_saved_to(plot) as ax:
                gj.plot.fixed_points(build, np.linspace(*bracket, 81), {kind: found}, ax=ax)
                ax.set_xlabel(name)
    reports.show({"kind": kind, "variable": name, "threshold": found}, {}, as_json)
    return True


def _model_at(model: Expression, name: str, value: ArrayLike) -> AbstractModel:
    """Return the model with its variable `name` set to `value`."""
    return model(**{name: value})


def _errors_first(metrics: dict[str, Array]) -> dict[str, np.ndarray]:
    """Return the metrics as NumPy arrays, with `mse` and `test_error` before the others."""
    order = sorted(metrics, key=lambda name: (name != "mse", name != "test_error"))
    return {name: np.asarray(metrics[name]) for name in order}
