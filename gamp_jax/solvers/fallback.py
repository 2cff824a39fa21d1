"""The choice of a solver: which one `solve` tries first, and which ones when that fails."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from gamp_jax._backend import is_transforming
from gamp_jax._utils import checks
from gamp_jax.engine.status import Status, has_status
from gamp_jax.factors.base import AbstractPenalty
from gamp_jax.models.glm import GLM
from gamp_jax.models.graph import Graph
from gamp_jax.models.readouts import WarmStart
from gamp_jax.operators.design import DOUBTS, SUITED
from gamp_jax.run.results import Solution
from gamp_jax.solvers.ambiguity import checked_for_ambiguity
from gamp_jax.solvers.amp import AMP
from gamp_jax.solvers.base import AbstractHostSolver, AbstractSolver, Method
from gamp_jax.solvers.convex.admm import ADMM, Multipliers
from gamp_jax.solvers.convex.descent import Descent
from gamp_jax.solvers.convex.newton import Newton
from gamp_jax.solvers.driver import Attempt, drive
from gamp_jax.solvers.ep import EP
from gamp_jax.solvers.glms import factorisation_flops, is_scalar_bayesian_glm, matrix_of
from gamp_jax.solvers.request import Request
from gamp_jax.solvers.run import Allowance
from gamp_jax.solvers.vamp import VAMP

MethodName = Literal["auto", "amp", "descent", "newton", "vamp", "admm", "multipliers", "ep"]

_BY_NAME = {kind.name: kind for kind in (AMP, Descent, Newton, VAMP, ADMM, Multipliers, EP)}
_MOST_EP_FLOPS = 2e9
"""By default EP is tried only if one of its steps costs at most this."""
_MOST_UNKNOWNS_FOR_EP_FIRST = 128
"""With at most this many unknowns, EP is tried before VAMP."""
_RETRY_DAMPINGS = 0.5, 0.8, 0.95
"""If every solver has diverged, one of them is tried again with each of these dampings."""


def automatic_order(request: Request) -> list[Method]:
    """Return the solvers that `method="auto"` considers for a request, the quickest first.

    The order depends on the model and on the matrix's design, and never on the limit on steps.
    `Fallback` then leaves out those that cannot serve the request.
    """
    problem = request.problem
    model, design = problem.model, problem.design
    if not isinstance(model, GLM) or request.options.keeps_path:
        return [AMP()]
    if is_transforming():  # Nothing can fall back, since the host sees no status.
        return [AMP() if design in SUITED else VAMP()]
    # With columns, AMP's step for a coordinate that has no penalty can be singular.
    is_weighted = isinstance(model.input, AbstractPenalty) and model.input.row_weights() is not None
    order: list[Method] = (
        [AMP()] if design in SUITED and not (model.column_count and is_weighted) else []
    )
    # An independent matrix is well conditioned, so conjugate gradients beat a factorisation.
    vamp = VAMP(may_factorise=design != "independent")
    if model.is_convex:
        others = (kind(may_factorise=vamp.may_factorise) for kind in (ADMM, Multipliers))
        return [*order, Descent(), vamp, *others]
    if design == "independent" or factorisation_flops(problem) > _MOST_EP_FLOPS:
        return [*order, vamp]
    is_ep_first = matrix_of(problem).shape[1] <= _MOST_UNKNOWNS_FOR_EP_FIRST or design == "sparse"
    return [*order, EP(), vamp] if is_ep_first else [*order, vamp, EP()]


@dataclass(frozen=True)
class Fallback:
    """A `Fallback` tries its solvers in turn, until one does not fail or the steps are spent.

    It skips a solver that cannot serve the problem or the options. A solver fails if it diverges,
    or if it gives up on a GLM that should settle. The next then starts from its estimate, provided
    that has a duality gap below 1. If all fail, the least bad result is returned.

    Args:
        solvers: solvers, or their names. `"auto"` stands for those that `solve` tries by default.
    """

    solvers: Sequence[Method | MethodName] = ("auto",)

    def __post_init__(self) -> None:
        is_list = isinstance(self.solvers, Sequence) and not isinstance(self.solvers, str)
        if not is_list or not self.solvers:
            raise TypeError(f"A Fallback needs a list of solvers, not {self.solvers!r:.80}.")
        for solver in self.solvers:
            if isinstance(solver, str):
                checks.choice("method", solver, ("auto", *_BY_NAME))
            elif not isinstance(solver, AbstractSolver | AbstractHostSolver):
                raise TypeError(
                    "method must be the name of a solver, an instance such as gj.solvers.VAMP(), "
                    f"or a gj.solvers.Fallback([...]) of several, not {solver!r:.80}."
                )
            elif not isinstance(solver, _BY_NAME.get(solver.name, object)):
                raise ValueError(f"The name {solver.name!r} belongs to a built-in solver.")

    @classmethod
    def of(cls, method: "Method | MethodName | Fallback") -> "Fallback":
        """Return the policy that a user's `method=` stands for."""
        return method if isinstance(method, Fallback) else cls((method,))

    def first(self, request: Request) -> Method:
        """Return the solver that is tried first, or raise a `ValueError` if none can serve."""
        return next(self._candidates(request))[0]

    def run(self, request: Request) -> Attempt:
        """Solve the request, and return the attempt that succeeded or else the least bad one.

        Under a transform only the first solver runs.
        """
        if is_transforming():
            return drive(self.first(request), request, request.start, Allowance(request.steps))
        failures: list[Attempt] = []
        start, left, earlier = request.start, request.steps, None
        for solver, is_last in self._candidates(request):
            allowance = Allowance(left, has_successor=not is_last and request.should_settle)
            earlier = _attempt(solver, request, start, allowance, earlier)
            if not _has_failed(request, earlier.solution):
                return earlier
            failures.append(earlier._replace(run=None))  # Its workspace may be large.
            if left is not None and (left := left - earlier.spent) <= 0:
                return _least_bad(failures)
            start = _warm_start(request, earlier) or start
        for damping in _RETRY_DAMPINGS if self._may_retry(request) else ():
            if left == 0 or not all(np.any(failure.solution.diverged) for failure in failures):
                break
            tried = [failure.solver for failure in failures]
            solver = next((each for each in tried if isinstance(each, VAMP)), tried[0])
            damped = replace(request, observe=lambda: request.problem, damping=damping)
            failures.append(_attempt(solver, damped, start, Allowance(left))._replace(run=None))
            left = left and left - failures[-1].spent
        return _least_bad(failures)

    def _candidates(self, request: Request) -> Iterator[tuple[Method, bool]]:
        """Yield each solver that can serve the request, and whether it is the last of them.

        An estimator's automatic order begins with the solvers that compile nothing. The rest of it
        is looked into only if they fail, since that needs the compiled problem.
        """
        entries: list[Method | MethodName] = list(self.solvers)
        if entries == ["auto"] and request.stated_regression is not None:
            entries = ["descent", "newton", "auto"]
        considered: dict[str, Method] = {}
        has_served = False
        for index, entry in enumerate(entries):
            group = _solvers_for(entry, request)
            if entry == "auto":
                group = [solver for solver in group if solver.name not in considered]
            considered |= {solver.name: solver for solver in group}
            serving = [solver for solver in group if solver.can_serve(request)]
            for solver in serving:
                has_served = True
                is_last = solver is serving[-1] and not _any_serves(entries[index + 1 :], request)
                yield solver, is_last
        if not has_served:
            reasons = (
                f"method={name!r} cannot run. {s.requirement}" for name, s in considered.items()
            )
            raise ValueError(" ".join(reasons))

    def _may_retry(self, request: Request) -> bool:
        """Return whether the user has left the method and the damping open, on a built-in model."""
        is_open = "auto" in self.solvers and request.damping is None
        return is_open and not isinstance(request.problem.model, Graph)


def _solvers_for(entry: Method | MethodName, request: Request) -> list[Method]:
    """Return the solvers that one entry of a `Fallback` stands for."""
    if not isinstance(entry, str):
        return [entry]
    return automatic_order(request) if entry == "auto" else [_BY_NAME[entry]()]


def _any_serves(entries: Sequence[Method | MethodName], request: Request) -> bool:
    """Return whether one of these entries of a `Fallback` can serve the request. "auto" can."""
    return "auto" in entries or any(_solvers_for(e, request)[0].can_serve(request) for e in entries)


def _attempt(
    solver: Method,
    request: Request,
    start: WarmStart | None,
    allowance: Allowance,
    earlier: Attempt | None = None,
) -> Attempt:
    """Run one solver, and check its answer for ambiguity where the matrix calls for that."""
    attempt = drive(solver, request, start, allowance, earlier)
    if attempt.solution.cavity is None:
        return attempt
    problem = request.problem
    is_doubtful = problem.design in DOUBTS or not isinstance(solver, AMP)
    is_checked = is_doubtful and problem.design != "scrambled" and not isinstance(solver, EP)
    if not (is_checked and is_scalar_bayesian_glm(problem.model)):
        return attempt
    return attempt._replace(solution=checked_for_ambiguity(problem, attempt.solution))


def _has_failed(request: Request, solution: Solution) -> bool:
    """Return whether another solver should be tried after this result.

    That is so if it diverged or has an infinite duality gap, or if the run should settle and it is
    out of steps or ambiguous.
    """
    if np.all(solution.converged):
        return False
    status = solution.status
    is_open = has_status(status, Status.out_of_steps) | has_status(status, Status.ambiguous)
    is_wild = solution.gap is not None and np.any(np.isinf(solution.gap))
    return bool((request.should_settle and np.any(is_open)) or is_wild or np.any(solution.diverged))


def _warm_start(request: Request, failure: Attempt) -> WarmStart | None:
    """Return a start at the estimate of a failed attempt, if its duality gap is below 1."""
    solution = failure.solution
    # An estimator's own regression need not have the columns of its problem.
    is_foreign = (
        isinstance(failure.solver, AbstractHostSolver) and request.stated_regression is not None
    )
    if is_foreign or solution.gap is None or not np.all(solution.gap < 1):
        return None
    return WarmStart(solution.estimate, solution.cavity)


def _least_bad(failures: list[Attempt]) -> Attempt:
    """Return the attempt with the fewest divergences, and among those the least duality gap."""

    def badness(attempt: Attempt) -> tuple[float, float]:
        gaps = attempt.solution.gap
        gap = 0.0 if gaps is None else float(np.nan_to_num(gaps, nan=np.inf, posinf=np.inf).max())
        return float(np.sum(attempt.solution.diverged)), gap if np.isinf(gap) else min(gap, 1)

    # Gaps of 1 or more say nothing, and then the last solver, the most robust, has the best answer.
    return min(failures if failures[0].solution.gap is None else failures[::-1], key=badness)
