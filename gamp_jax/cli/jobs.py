"""The work of `solve`, `predict`, `simulate` and `threshold`. Each returns whether it succeeded."""

import contextlib
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.tree_util import Partial

import gamp_jax as gj
from gamp_jax.cli import reports
from gamp_jax.cli.expressions import Expression
from gamp_jax.cli.intercepts import solve_with_intercept
from gamp_jax.cli.reading import read_array, read_problem
from gamp_jax.cli.tables import Table
from gamp_jax.factors.channels import Missing
from gamp_jax.models import GLM, GaussianMixture, Spiked
from gamp_jax.run.results import Solution


def solve(
    sources: tuple[str, str | None, str | None],
    text_options: dict[str, Any],
    model: Expression | None,
    method: Any,
    intercept: bool | None,
    output: Path | None,
    plot: Path | None,
    as_json: bool,
) -> bool:
    stated = model and model()
    if not isinstance(stated, GLM | Spiked | GaussianMixture | None):
        raise ValueError("The command solves models with one matrix. For others use Python.")
    if intercept is not None and not isinstance(stated, GLM | None):
        raise ValueError("--intercept is for a GLM. A GaussianMixture takes intercept=True.")
    with reports.working("Reading"):
        if isinstance(stated, Spiked):
            if sources[1:] != (None, None):
                raise ValueError("A Spiked model takes one matrix, and no measurements.")
            tables = (read_array(sources[0], **text_options),)
        else:
            has_gaps = isinstance(stated, GLM) and isinstance(stated.output, Missing)
            tables = read_problem(*sources, allow_missing=has_gaps, **text_options)
    names = tables[0].names
    intercept = names is not None if intercept is None else intercept
    warnings.simplefilter("always", gj.ConvergenceWarning)
    solution, facts = _fitted(stated, [table.values for table in tables], method, intercept)
    columns = {"estimate": np.asarray(solution.estimate)}
    with contextlib.suppress(ValueError):  # Refused on this design.
        columns |= {} if solution.variance is None else {"variance": np.asarray(solution.variance)}
    facts = {
        "status": reports.status_names(solution.status),
        "method": solution.method,
        "steps": solution.steps,
        "state_evolution_applies": solution.state_evolution_applies,
        **({} if solution.gap is None else {"duality_gap": solution.gap}),
        **({} if solution.intercept is None else {"intercept": solution.intercept}),
        **{name: np.asarray(values)[..., -1] for name, values in solution.metrics.items()},
        **facts,
        **_omissions(tables),
    }
    succeeded = bool(np.all(solution.converged))
    if output is not None:
        path = reports.destination(output, succeeded)
        reports.save_estimate(path, columns, names, solution.intercept)
    if plot is not None:
        figure = gj.plot.estimate(solution, ax=reports.new_axes()).figure
        reports.save_figure(reports.destination(plot, succeeded), figure)
    label = {"name": names} if names else {"index": range(len(columns["estimate"]))}
    reports.show(
        facts, label | reports.flat_columns(columns) if as_json or not output else {}, as_json
    )
    return succeeded


def _fitted(
    model: Any, data: list[Any], method: Any, intercept: bool
) -> tuple[Solution, dict[str, Any]]:
    """Return the solution and, if no model is stated, what was learned in its place."""
    if model is None:
        learned: Any = gj.recover(*data, intercept=intercept)
        return replace(learned.solution, intercept=learned.intercept), {
            "non_zero_share": learned.model.prior.rho,
            "noise_variance": learned.model.channel.variance,
        }
    solve = partial(gj.solve, method=method)
    with reports.working("Solving"):
        if isinstance(model, GLM):
            matrix, y = data
            has_signs = model.output.classifies and 1 in model.output.shapes
            if has_signs and np.isin(y[~np.isnan(y)], (0, 1)).all():
                y = 2 * y - 1
            if intercept:
                return solve_with_intercept(model, matrix, y, solve), {}
            data = [matrix, y]
        return solve(model.observe(*data)), {}


def _omissions(tables: tuple[Table, ...]) -> dict[str, Any]:
    """Return the columns and the lines of the matrix's file, and of y's, that were not used."""
    return {
        prefix + name: list(parts)
        for prefix, table in zip(("", "y_"), tables, strict=False)
        for name, parts in (("left_out", table.left_out), ("skipped_lines", table.skipped_lines))
        if parts
    }


def predict(model: Expression, steps: int, plot: Path | None, as_json: bool) -> bool:
    with reports.working("Predicting"):
        theory = jax.device_get(gj.state_evolution(model(), steps=steps))
    if plot is not None:
        figure = gj.plot.trajectory(theory=theory, ax=reports.new_axes()).figure
        reports.save_figure(reports.destination(plot, not theory.diverged), figure)
    columns = {"step": range(1, steps + 1), **_informative(theory.metrics)}
    is_plain = not as_json and theory.status == gj.Status.out_of_steps  # It took those asked for.
    reports.show(
        {} if is_plain else {"status": reports.status_names(theory.status)}, columns, as_json
    )
    return not theory.diverged


def simulate(
    model: Expression, seed: int, plot: Path | None, as_json: bool, **options: Any
) -> bool:
    with reports.working("Simulating"):
        runs = jax.device_get(gj.simulate(model(), jax.random.key(seed), **options))
        if plot is not None:
            theory = gj.state_evolution(model(), steps=options["steps"])
            figure = gj.plot.trajectory(runs, theory, ax=reports.new_axes()).figure
            reports.save_figure(reports.destination(plot, not np.any(runs.diverged)), figure)
    kept, columns = ~np.asarray(runs.diverged), {"step": range(1, options["steps"] + 1)}
    for name, values in _informative(runs.metrics).items() if kept.any() else ():
        columns[name] = values[kept].mean(axis=0)
        if kept.sum() > 1:
            columns[f"{name}_error"] = values[kept].std(axis=0, ddof=1) / kept.sum() ** 0.5
    counts = {"trials": len(kept), "converged": np.sum(runs.converged), "diverged": np.sum(~kept)}
    reports.show(counts, columns, as_json)
    return bool(kept.all())


def threshold(
    model: Expression, bracket: tuple[float, float], kind: Any, plot: Path | None, as_json: bool
) -> bool:
    if len(model.variables) != 1:
        raise ValueError(
            f"The model must have one variable, as in alpha=x, but has {model.variables or 'none'}."
        )
    (name,) = model.variables

    # A Partial has a name in the cache of programs, which must not stand for a file's contents.
    build = (lambda value: _at(model, name, value)) if model.files else Partial(_at, model, name)
    with reports.working("Searching"):
        found = float(gj.threshold(build, bracket, kind=kind))
        if plot is not None:
            ax = gj.plot.fixed_points(
                build, np.linspace(*bracket, 81), {kind: found}, ax=reports.new_axes()
            )
            ax.set_xlabel(name)
            reports.save_figure(plot, ax.figure)
    reports.show({"kind": kind, "variable": name, "threshold": found}, {}, as_json)
    return True


def _at(model: Expression, name: str, value: Any) -> Any:
    return model(**{name: value})


def _informative(metrics: dict[str, Any]) -> dict[str, np.ndarray]:
    """The error first."""
    order = sorted(metrics, key=lambda name: (name != "mse", name != "test_error"))
    return {name: np.asarray(metrics[name]) for name in order}
