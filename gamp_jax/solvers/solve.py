"""`solve`: the quickest method that works, and a sturdier one when it does not."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal, NamedTuple, get_args

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, ArrayLike

from gamp_jax._backend import is_transforming, portable
from gamp_jax._utils import checks
from gamp_jax._utils.numerics import cast, complex_of
from gamp_jax.autodiff.finite_differences import with_right_gradients
from gamp_jax.engine.status import Status
from gamp_jax.factors.base import AbstractChannel, AbstractInput, AbstractPrior
from gamp_jax.factors.weighted import WeightedPenalty
from gamp_jax.models.base import Problem
from gamp_jax.models.glm import GLM, SIGNAL
from gamp_jax.models.graph import Graph
from gamp_jax.models.readouts import WarmStart
from gamp_jax.operators.design import DOUBTS, SUITED
from gamp_jax.run.results import Solution
from gamp_jax.run.trajectory import Observable, Options, checked
from gamp_jax.solvers import descent, sturdy
from gamp_jax.solvers.ambiguity import checked_for_ambiguity
from gamp_jax.solvers.amp import run_amp
from gamp_jax.solvers.diagnostics import complain
from gamp_jax.solvers.histories import History, after
from gamp_jax.solvers.uncertainty.auditing import audited

Method = Literal["auto", "amp", "descent", "vamp", "admm", "ep"]
MakeOptions = Callable[..., Options]

_STEPS = 500
_MOST_EP_FLOPS, _MOST_EP_FIRST = 2e9, 128
"""For one step of EP; and the unknowns up to which it is preferred to VAMP."""
_RETRIES = (0.5, 0.8, 0.95)
"""The dampings with which a run is tried again when every method has diverged."""


class _Policy(NamedTuple):
    """What the user's options and the matrix's design allow or call for."""

    may_factorise: bool
    may_damp: bool
    may_be_ambiguous: bool
    is_doubtful: bool
    """Whether even an answer of plain AMP may be ambiguous."""


def solve(
    problem: Problem,
    *,
    method: Method = "auto",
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

    Args:
        problem: from `model.observe(...)` or `model.sample(...)`.
        method: `"auto"` runs plain AMP where it works. Otherwise it runs coordinate descent on a
            LASSO, or for any GLM VAMP and then, if the problem is convex, ADMM and the method of
            multipliers. A small Bayesian GLM also has expectation propagation (EP). Under a
            transform it is AMP or VAMP, whichever suits the matrix as far as `observe` could tell.
        start: for a GLM, an earlier `Solution` or an estimate from which to go on.
        steps: the most steps to take. By default as many as it takes to converge, within limits.
        damping: the share of its old value that each variable keeps, from 0 to below 1. By
            default AMP has none, until a model's estimate starts to flip between two states. The
            other methods choose their own, but for descent, which cannot be damped.
        tolerance: stop once the estimate's relative change is below this; 0 never stops. The
            default is 2e-6 in float32 and 1e-10 in float64. A `Graph` whose rules read the step
            or a key stops early only if a tolerance is given. For descent it is the duality gap.
        record: a function of the dictionary vertex → `At`, evaluated after each step.
        summary: a function of the whole trajectory: the same dictionary, with a leading axis of
            steps on `x`, `message`, `onsager` and `variance`. AMP only.
        covariance: whether to measure two-time covariances. By default, only for a `Graph`.
        key: for random starts, trace probes and `at.key`. By default a fixed one.
        throw: whether a failure raises or warns. Under a transform it only sets the status.
        gradient: that of the steps taken, or that of the fixed point, which needs convergence and
            no memory for the steps. `"auto"` is implicit unless `steps` is given.
    """
    problem, key = checked(problem, key)
    checks.choice("gradient", gradient, ("auto", "unrolled", "implicit"))
    implicit = gradient == "implicit" or (gradient == "auto" and steps is None)

    @functools.cache
    def options(usual: int = _STEPS, retry: float | None = None) -> Options:
        limit = usual if steps is None else steps
        parts = limit, retry or damping, tolerance, record, summary, covariance, implicit
        return Options(problem.model, *parts)

    given = options()
    methods, design = _methods(problem, method, given, steps is None), problem.design
    problem, first = replace(problem, design="unchecked"), _start(problem, start)
    if is_transforming():
        return _finished(_transformed(problem, methods[0], first, key, given), problem, design)
    policy = _Policy(
        may_factorise=design != "independent" or method != "auto",
        may_damp=method == "auto" and damping is None,
        may_be_ambiguous=steps is None and design != "scrambled" and _suits_ep(problem.model),
        is_doubtful=design in DOUBTS,
    )
    with jax.enable_x64(jax.enable_x64.value or problem.is_double):
        solution = _climb(problem, methods, first, key, options, steps, policy)
        solution = _finished(solution, problem, design)
    solution = portable(solution)
    if throw:
        complain(problem, solution, design, steps)
    return solution


def _methods(
    problem: Problem, method: str, options: Options, is_open_ended: bool
) -> tuple[str, ...]:
    """Those to try, in turn."""
    checks.choice("method", method, get_args(Method))
    model = problem.model
    if not isinstance(model, GLM) or options.keeps_path:
        if method not in ("auto", "amp"):
            raise ValueError(f"{method.upper()} needs a GLM, and no summary= or covariance=.")
        return ("amp",)
    if method == "admm" and not model.is_convex:
        raise ValueError("ADMM needs a convex problem: a penalty and a loss.")
    suits_ep = _suits_ep(model)
    if method == "ep" and not suits_ep:
        raise ValueError("EP needs a prior and a channel, on one real column.")
    is_plain = options.record is None and options.damping.adaptive
    may_descend = is_plain and not is_transforming() and descent.suits(problem)
    if method == "descent" and not may_descend:
        raise ValueError(
            "Descent needs Square with a positive L1 or ElasticNet, on a real array or a sparse "
            "matrix. It takes no record= or damping=, and runs under no transform."
        )
    if method != "auto":
        return (method,)
    if is_transforming():
        return ("amp" if problem.design in SUITED else "vamp",)
    others = ("vamp", "admm") if model.is_convex else ("vamp",)
    if model.is_convex and is_open_ended and sturdy.can_leap(problem):
        others += ("multipliers",)
    others = ("descent", *others) if may_descend and is_open_ended else others
    is_cheap = sturdy.factorisation_flops(problem) <= _MOST_EP_FLOPS
    if suits_ep and is_cheap and problem.design != "independent":
        is_small = problem.instance.rows[SIGNAL].count <= _MOST_EP_FIRST
        others = ("ep", "vamp") if is_small or problem.design == "sparse" else ("vamp", "ep")
    # With columns, AMP's step for a free coordinate can be singular.
    is_awkward = model.column_count and isinstance(model.input, WeightedPenalty)
    return ("amp", *others) if problem.design in SUITED and not is_awkward else others


def _suits_ep(model: Any) -> bool:
    """Return whether the model is a GLM with a prior and a channel, on one real column."""
    if not isinstance(model, GLM) or model.column_count or model.is_complex:
        return False
    return isinstance(model.input, AbstractPrior) and isinstance(model.output, AbstractChannel)


def _start(problem: Problem, start: Solution | ArrayLike | None) -> WarmStart | None:
    if start is None:
        return None
    model: Any = problem.model
    checks.instance("To take start=, the model", model, GLM, "a GLM")
    given, cavity = (start.estimate, start.cavity) if isinstance(start, Solution) else (start, None)
    estimate = checks.finite("start", given, allow_complex=model.is_complex)
    columns = filter(None, [model.column_count or problem.count])
    checks.shape("start", estimate, (problem.instance.rows[SIGNAL].count, *columns))
    if model.is_complex:
        estimate = estimate.astype(complex_of(estimate.dtype))
    if cavity is not None and cavity.score.shape != np.shape(
        jax.tree.leaves(problem.instance.data)[0]
    ):
        cavity = None  # From other data.
    return WarmStart(estimate.T if problem.count else estimate, cavity)


def _transformed(
    problem: Problem, method: str, start: WarmStart | None, key: Array | None, options: Options
) -> Solution:
    def run() -> Solution:
        if method == "amp":
            return run_amp(problem, start, key, options)
        spectrum = sturdy.linear_step_for(problem, method)
        return sturdy.one_stretch(problem, spectrum, start, key, options, method)

    rows = max(rows.count for rows in problem.instance.rows.values())
    return with_right_gradients(run, (problem, options), rows)


def _climb(
    problem: Problem,
    methods: tuple[str, ...],
    start: WarmStart | None,
    key: Array | None,
    options: MakeOptions,
    steps: int | None,
    policy: _Policy,
) -> Solution:
    """Try `methods` in turn, and then more damping. If all fail, return the least bad result."""

    def attempt(methods: tuple[str, ...], retry: float | None = None) -> Solution:
        solution = run(methods, retry)
        if policy.may_be_ambiguous and (policy.is_doubtful or solution.method != "amp"):
            return checked_for_ambiguity(problem, solution)
        return solution

    def run(methods: tuple[str, ...], retry: float | None) -> Solution:
        if methods[0] == "amp":
            return _by_amp(problem, start, key, options(retry=retry), steps)
        if methods[0] == "descent":
            return _readable(descent.run_descent(problem, start, steps, options().tolerance))
        given = options(sturdy.STRETCH, retry)
        return _sturdy(problem, methods, start, key, given, steps, policy.may_factorise)

    failures: list[Solution] = []
    for index, method in enumerate(methods):
        if steps is None and method == "admm" and index > 0:  # The rest went on from VAMP.
            break
        solution = attempt(methods[index:])
        if not _has_failed(problem, solution, steps):
            return solution
        failures.append(solution)
        if solution.gap is not None and np.all(solution.gap < 1):
            start = WarmStart(solution.estimate, solution.cavity)
    for damping in _RETRIES if policy.may_damp and not isinstance(problem.model, Graph) else ():
        if all(np.any(failure.diverged) for failure in failures):
            failures.append(attempt(("vamp",) if "vamp" in methods else methods, damping))
    # Gaps of 1 or more say nothing, and then the sturdiest method has the best answer.
    return min(failures if failures[0].gap is None else failures[::-1], key=_badness)


def _by_amp(
    problem: Problem,
    start: WarmStart | None,
    key: Array | None,
    options: Options,
    steps: int | None,
) -> Solution:
    """Run AMP. With no limit on `steps`, go on if the tolerance or float32 denies a certificate."""
    solution = _readable(run_amp(problem, start, key, options))
    if steps is None and _stopped_too_soon(solution, options):
        options = eqx.tree_at(lambda options: options.tolerance, options, None)
        solution = _continued(problem, solution, key, options)
    if steps is None and _can_be_refined(problem, solution):
        solution = _refined(problem, solution, key, options)
    return solution


def _readable(solution: Solution) -> Solution:
    """With its verdict on the host, where a look at it compiles nothing."""
    status, gap, steps = jax.device_get((solution.status, solution.gap, solution.steps))
    return replace(solution, status=status, gap=gap, steps=steps)


def _stopped_too_soon(solution: Solution, options: Options) -> bool:
    """Whether a user's tolerance ended a convex run short of its certificate."""
    if options.tolerance is None or solution.gap is None or np.all(solution.converged):
        return False
    return bool(np.all((solution.steps < options.steps) & (solution.status != Status.diverged)))


def _continued(problem: Problem, last: Solution, key: Array | None, options: Options) -> Solution:
    """Go on from `last`. Its summary and covariances stand, since they are of AMP's own path."""
    solution = run_amp(problem, WarmStart(last.estimate, last.cavity), key, options)
    solution = replace(solution, summary=last.summary, covariance=last.covariance)
    return _readable(after([History.of(last)], solution))


def _can_be_refined(problem: Problem, solution: Solution) -> bool:
    """Whether AMP came near the minimiser, and perhaps only float32 denied its certificate."""
    if solution.gap is None or problem.dtype.itemsize == 8 or np.all(solution.converged):
        return False
    return sturdy.can_widen(problem) and bool(np.all(solution.gap < 1))


def _refined(problem: Problem, rough: Solution, key: Array | None, options: Options) -> Solution:
    dtype = problem.dtype
    with jax.enable_x64():
        return _rounded(_continued(cast(problem, np.dtype(float)), rough, key, options), dtype)


def _rounded(solution: Solution, dtype: Any) -> Solution:
    """On the host, which compiles nothing."""
    return jax.device_put(cast(jax.device_get(solution), dtype, np))


def _badness(solution: Solution) -> tuple[float, float]:
    gap = 0.0 if solution.gap is None else float(np.nan_to_num(solution.gap, nan=np.inf).max())
    return float(np.sum(solution.diverged)), gap if np.isinf(gap) else min(gap, 1)


def _has_failed(problem: Problem, solution: Solution, steps: int | None) -> bool:
    should_settle = steps is None and isinstance(
        getattr(problem.model, "input", None), AbstractInput
    )
    is_open = (solution.status == Status.out_of_steps) | (solution.status == Status.ambiguous)
    is_short = should_settle and np.any(is_open)
    is_wild = solution.gap is not None and np.any(np.isinf(solution.gap))
    return bool(is_short or is_wild or np.any(solution.diverged))


def _sturdy(
    problem: Problem,
    methods: tuple[str, ...],
    start: WarmStart | None,
    key: Array | None,
    options: Options,
    steps: int | None,
    may_factorise: bool,
) -> Solution:
    """A factorisation, and the steps that use it, are in float64 whatever the data's precision."""
    dtype, was_wide = problem.dtype, jax.enable_x64.value
    with jax.enable_x64():
        spectrum = sturdy.linear_step_for(problem, methods[0], may_factorise)
    with jax.enable_x64(was_wide or spectrum.norms.dtype.itemsize == 8):
        if steps is None:
            solution, dtype = sturdy.persevere(
                problem, spectrum, start, key, options, methods, dtype
            )
        else:
            solution = sturdy.one_stretch(problem, spectrum, start, key, options, methods[0])
        return _rounded(solution, dtype)


def _finished(solution: Solution, problem: Problem, design: Any) -> Solution:
    return audited(solution, problem, design, solve)
