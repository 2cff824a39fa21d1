"""`gamp-jax solve` reads a problem from files, solves it, and reports the estimate."""

import contextlib
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

import gamp_jax as gj
from gamp_jax.cli import reports
from gamp_jax.cli.data_files import read_array, read_problem
from gamp_jax.cli.expressions import Expression
from gamp_jax.cli.intercepts import needs_constant_column, solve_with_intercept
from gamp_jax.cli.options import Method
from gamp_jax.cli.tables import DenseOrSparse, Table, TextFormat
from gamp_jax.models import GLM, GaussianMixture, Spiked
from gamp_jax.run.results import Solution


def solve(
    sources: tuple[str, str | None, str | None],
    text_options: TextFormat,
    model: Expression | None,
    method: Method,
    intercept: bool | None,
    output: Path | None,
    plot: Path | None,
    as_json: bool,
) -> bool:
    """Solve the problem in the files and report it, and return whether the solver converged.

    Args:
        sources: the matrix's file, the file of y, and the name of y within the matrix's file.
        text_options: how to read a text file.
        model: the stated model, or None to learn a sparse prior and the noise from the data.
        method: the method of `gj.solve`.
        intercept: whether to fit an intercept. By default only a table with a header gets one.
        output: the file to save the estimate in, if any.
        plot: the file to save a figure in, if any.
        as_json: whether to print one JSON object in place of a table.
    """
    stated = model and model()
    if not isinstance(stated, GLM | Spiked | GaussianMixture | None):
        raise ValueError("The command solves models with one matrix. For others use Python.")
    if intercept is not None and not isinstance(stated, GLM | None):
        raise ValueError("--intercept is for a GLM. A GaussianMixture takes intercept=True.")
    with reports.spinner("Reading"):
        if isinstance(stated, Spiked):
            if sources[1:] != (None, None):
                raise ValueError("A Spiked model takes one matrix, and no measurements.")
            tables = (read_array(sources[0], text_options),)
        else:
            has_gaps = isinstance(stated, GLM) and stated.output.allows_missing
            tables = read_problem(*sources, text_options, allow_missing=has_gaps)
    names = tables[0].names
    intercept = names is not None if intercept is None else intercept
    warnings.simplefilter("always", gj.ConvergenceWarning)
    solution, facts = _fit(stated, [table.values for table in tables], method, intercept)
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
        with reports.axes_saved_to(reports.destination(plot, succeeded)) as ax:
            gj.plot.estimate(solution, ax=ax)
    label = {"name": names} if names else {"index": range(len(columns["estimate"]))}
    reports.show(
        facts, label | reports.flat_columns(columns) if as_json or not output else {}, as_json
    )
    return succeeded


def _fit(
    model: GLM | Spiked | GaussianMixture | None,
    data: list[DenseOrSparse],
    method: Method,
    intercept: bool,
) -> tuple[Solution, dict[str, object]]:
    """Return the solution, and by name the parameters that were learned if `model` is None.

    `data` holds the matrix and y, or for a `Spiked` model only the matrix. A GLM that needs the
    labels ±1 is given those in place of 0 and 1.
    """
    if model is None:
        matrix, y = data
        learned = gj.recover(matrix, y, intercept=intercept)
        return replace(learned.solution, intercept=learned.intercept), {
            "non_zero_share": learned.model.prior.rho,  # pyright: ignore[reportAttributeAccessIssue, reportOptionalMemberAccess]
            "noise_variance": learned.model.gaussian_noise,
        }
    solve = partial(gj.solve, method=method)
    with reports.spinner("Solving"):
        if isinstance(model, GLM):
            matrix, y = data
            has_signs = model.output.classifies and model.output.accepts(())
            if has_signs and np.isin(y[~np.isnan(y)], (0, 1)).all():
                y = 2 * y - 1
            penalises_all = method in ("descent", "newton")
            if intercept and penalises_all and needs_constant_column(model, matrix):
                raise ValueError(
                    f"--method {method} fits an intercept only with Square, on a dense matrix. "
                    "Pass --no-intercept, or leave out --method."
                )
            if intercept:
                return solve_with_intercept(model, matrix, y, solve), {}
            data = [matrix, y]
        return solve(model.observe(*data)), {}


def _omissions(tables: tuple[Table, ...]) -> dict[str, object]:
    """Return the columns and lines that were not used, in the matrix's file and in that of y."""
    return {
        prefix + name: list(parts)
        for prefix, table in zip(("", "y_"), tables, strict=False)
        for name, parts in (("left_out", table.left_out), ("skipped_lines", table.skipped_lines))
        if parts
    }
