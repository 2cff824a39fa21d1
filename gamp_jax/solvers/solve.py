"""`solve`: check the user's arguments, let the fallback policy run solvers, and report."""

from __future__ import annotations  # So that help() shows the short names of types.

from typing import Literal

import numpy as np
from jaxtyping import Array, ArrayLike

from gamp_jax._backend import float64_if, is_transforming, portable
from gamp_jax._utils import checks
from gamp_jax._utils.numerics import complex_of
from gamp_jax.models.base import Problem
from gamp_jax.models.glm import GLM, OUTPUT, SIGNAL
from gamp_jax.models.readouts import WarmStart
from gamp_jax.operators.changes import check_unchanged
from gamp_jax.run.results import Solution
from gamp_jax.run.trajectory import Observable, checked_steps
from gamp_jax.solvers.base import Method
from gamp_jax.solvers.diagnostics import report_failures
from gamp_jax.solvers.fallback import Fallback, MethodName
from gamp_jax.solvers.glms import glm_of
from gamp_jax.solvers.request import Request
from gamp_jax.solvers.uncertainty.auditing import audited


def solve(
    problem: Problem,
    *,
    method: MethodName | Method | Fallback = "auto",
    start: Solution | ArrayLike | None = None,
    steps: int | None = None,
    damping: ArrayLike | None = None,
    tolerance: ArrayLike | None = None,
    record: Observable | None = None,
    summary: Observable | None = None,
    covariance: bool | None = None,
    key: Array | None = None,
    throw: bool = True,
    gradient: Literal["auto", "unrolled", "implicit"] = "auto",
) -> Solution:
    """Estimate the signal behind a problem's data.

    With no options, this runs AMP if the matrix suits it, falls back on another solver if it
    does not or if AMP fails, and checks the answer against the data:

        result = gj.solve(model.observe(A, y))
        result.estimate, result.converged, result.method

    Args:
        problem: The model with its data, from `model.observe(...)` or `model.sample(...)`.
        method: The solver. `"auto"` chooses one, and changes it if it fails. The names `"amp"`,
            `"vamp"`, `"ep"`, `"admm"`, `"multipliers"`, `"descent"` and `"newton"` keep the run to
            one. So does a solver from `gj.solvers` or of your own, and a `gj.solvers.Fallback`
            tries several in turn. Under `jit`, `vmap` or `grad`, `"auto"` is AMP or VAMP,
            whichever suits the matrix as far as `observe` could tell.
        start: For a GLM, an earlier `Solution` or an estimate from which to go on.
        steps: The most steps to take, over all solvers. Steps that diverge and are thrown away do
            not count. The limit never changes which solvers are tried. By default the run takes as
            many steps as it needs to converge, within each solver's own limit.
        damping: The share of its old value that each variable keeps, from 0 to below 1. By default
            AMP has none until the estimate starts to flip between two states, and the other
            solvers choose their own. Descent and Newton's method cannot be damped.
        tolerance: The run has settled once the estimate's relative change is below this. The
            default is 2e-6 in float32 and 1e-10 in float64, and with 0 the run takes all `steps`.
            A convex problem goes on until it also has its certificate. For descent and Newton's
            method this is the duality gap. A `Graph` whose rules read the step or a key stops
            early only if a tolerance is given.
        record: A function that is evaluated after each step. It gets a dictionary with a `gj.At`
            for each vertex, and its results are stacked in `result.record`.
        summary: A function that is evaluated once, by AMP only. It gets the same dictionary, with
            a leading axis of steps on `x`, `message`, `onsager` and `variance`.
        covariance: Whether AMP measures the covariances between the variables of all steps. By
            default it does so only for a `Graph`.
        key: The random key for random starts, trace probes and `at.key`. By default it is fixed.
        throw: Whether a failure raises or warns. If not, and under a transform, it only shows in
            `result.status`.
        gradient: `"unrolled"` differentiates the steps that were taken. `"implicit"`
            differentiates the fixed point, which needs convergence but no memory for the steps.
            `"auto"` is implicit unless `steps` is given, since such a run need not converge.

    Returns:
        A `Solution`, with the `estimate`, the `status`, the `method` that ran, and the `metrics`
        of each step. A Bayesian model has a `variance`, and a convex GLM a duality `gap`.

    Raises:
        DivergenceError: The run diverged, or no finite optimum exists.
        ValueError: The chosen `method` cannot serve this problem with these options.
    """
    check_problem(problem)
    checks.choice("gradient", gradient, ("auto", "unrolled", "implicit"))
    is_implicit = gradient == "implicit" or (gradient == "auto" and steps is None)
    request = Request(
        lambda: problem,
        steps=None if steps is None else checked_steps(steps),
        damping=damping,
        tolerance=tolerance,
        record=record,
        summary=summary,
        covariance=covariance,
        start=None if start is None else _warm_start(problem, start),
        key=None if key is None else checks.key(key),
        implicit=is_implicit and is_transforming(),
    )
    solution = Fallback.of(method).run(request).solution
    with float64_if(problem.is_double):
        solution = audited(solution, problem, problem.design, solve)
    if is_transforming():
        return solution
    solution = portable(solution)
    if throw:
        report_failures(problem, solution, steps)
    return solution


def check_problem(problem: Problem) -> None:
    """Raise unless a user's argument is a `Problem` whose matrices are as `observe` saw them."""
    checks.instance("problem", problem, Problem, "from model.observe(...) or model.sample(...)")
    check_unchanged(problem.edge_matrices)


def _warm_start(problem: Problem, start: Solution | ArrayLike) -> WarmStart:
    """Check a user's `start=`, and return it with any axis of right-hand sides first."""
    checks.instance("To take start=, the model", problem.model, GLM, "a GLM")
    model = glm_of(problem)
    given, cavity = (start.estimate, start.cavity) if isinstance(start, Solution) else (start, None)
    estimate = checks.finite("start", given, allow_complex=model.is_complex)
    columns = filter(None, [model.column_count or problem.count])
    checks.shape("start", estimate, (problem.instance.rows[SIGNAL].count, *columns))
    if model.is_complex:
        estimate = estimate.astype(complex_of(estimate.dtype))
    if cavity is not None and cavity.score.shape != np.shape(problem.instance.data[OUTPUT]):
        cavity = None  # It comes from other data.
    return WarmStart(estimate.T if problem.count else estimate, cavity)
