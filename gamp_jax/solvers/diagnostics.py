"""What `solve` says when a run has failed."""

from functools import partial

import numpy as np

from gamp_jax._utils import checks
from gamp_jax.engine.loop import BLOW_UP
from gamp_jax.engine.status import Status
from gamp_jax.models.base import Problem
from gamp_jax.models.spiked import Spiked
from gamp_jax.operators.design import DOUBTS
from gamp_jax.run.results import ConvergenceWarning, DivergenceError, Solution

_UNBOUNDED = (
    "No finite optimum exists: the objective keeps falling as the weights grow, as it does when "
    "classes are separable. Add a penalty."
)
_MISFIT = (
    "The run settled, but its residuals are far larger than the model allows, so do not trust the "
    "estimate. The noise may be larger than stated, or the prior wrong: gj.learn fits both."
)
_MISFIT_OF_SPIKE = (
    "The run settled, but the data contradict the stated snr, rank or prior, or their noise is "
    "correlated, so do not trust the estimate."
)
_AMBIGUOUS = (
    "The run settled on one of several signals that fit the data about as well, since columns of "
    "the matrix are all but equal. Its fitted values may be good, but do not trust the weights of "
    "such columns. Merge them, or use a penalty with an L2 term."
)


def report_failures(problem: Problem, solution: Solution, steps: int | None) -> None:
    """Raise or warn with the cause, if a result's status is a failure.

    Among many right-hand sides a failure only warns. Running out of steps is no failure if the
    user gave `steps`.
    """
    if np.all(solution.converged):
        return
    doubt = f" Note that {DOUBTS[problem.design]}." if problem.design in DOUBTS else ""
    misfit = _MISFIT_OF_SPIKE if isinstance(problem.model, Spiked) else _MISFIT
    messages = [
        (Status.diverged, partial(_explain_divergence, problem, solution, doubt)),
        (Status.unbounded, lambda: _UNBOUNDED),
        (Status.misfit, lambda: misfit + doubt),
        (Status.ambiguous, lambda: _AMBIGUOUS),
    ]
    if steps is None:
        cause = "A rule that jumps or mixes rows never settles exactly, and steps= silences this."
        if solution.gap is not None:
            cause = f"Its duality gap, {np.max(solution.gap):.1e}, is too large for a certificate."
        message = f"The run did not converge in {np.max(solution.steps)} steps. {cause}{doubt}"
        messages.append((Status.out_of_steps, lambda: message))
    for status, explain in messages:
        if not (failures := int(np.sum(solution.status == status))):
            continue
        if problem.count is None and (status is Status.diverged or status is Status.unbounded):
            raise DivergenceError(f"{explain()} With throw=False you get the result as it stands.")
        share = (
            f"In {failures} of {problem.count} problems (see .status): " if problem.count else ""
        )
        checks.warn(share + explain(), ConvergenceWarning)


def _explain_divergence(problem: Problem, solution: Solution, doubt: str) -> str:
    """Return the message for a run that diverged, ending in the `doubt` about its matrix."""
    edges = problem.model.outline().edges
    marks = [False] * len(edges) if solution.not_finite is None else solution.not_finite
    is_culprit = np.reshape(marks, (-1, len(edges))).any(axis=0)
    if culprits := [str(edges[index]) for index in np.flatnonzero(is_culprit)]:
        cause = (
            f"NaN or infinity appeared on edge {' and '.join(culprits)}. Check that the rule "
            "there, and its derivative, are finite for every input."
        )
    elif solution.method == "amp":
        cause = (
            f"the estimate grew over {BLOW_UP:,.0f}-fold. Plain AMP needs "
            "matrices whose entries are close to independent, centred and of one variance."
        )
    else:
        cause = (
            "the estimate grew far beyond the size of the data, or is not finite. Check the model "
            "against the data."
        )
    return f"The run diverged at step {np.max(solution.steps)}: {cause}{doubt}"
