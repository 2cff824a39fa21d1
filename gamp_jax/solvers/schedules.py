"""How the host steers VAMP, ADMM and EP between chunks: more damping, or giving up."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
from jaxtyping import ArrayLike

from gamp_jax.engine.status import Status, has_status, host_status
from gamp_jax.solvers.chunks import first_state
from gamp_jax.solvers.convex.duality import accepted_gap
from gamp_jax.solvers.run import Run
from gamp_jax.solvers.splitting import SplitState
from gamp_jax.solvers.splitting_solver import CHUNK, AbstractSplittingSolver

_STILL = 8
"""A run whose relative change is below this many roundings has nothing more to gain."""
_CANCELLING = 1e3
"""If the columns' terms are this many times their sum, rounding the weights spoils the fit."""


def damp_until_settled(solver: AbstractSplittingSolver, run: Run) -> Iterator[int]:
    """Yield chunks until the run settles, with more damping after each that goes badly.

    A chunk goes badly if it explodes, or leaves the change large or hardly smaller. If that happens
    at the last damping, the run gives up, unless it can still use steps that the user gave.
    """
    dampings, before = list(solver.dampings(run.asked.damping)), np.inf
    for _ in _chunks(solver, run):
        run.bears_losses = len(dampings) == 1  # Nothing else could save the others of a batch.
        yield from _take(solver, run, dampings[0])
        if not (run.has_exploded or run.is_unfinished):
            return
        change = run.worst(run.change)
        if not run.has_exploded and change < min(0.7 * before, 0.03):
            before = change
        elif len(dampings) > 1:
            dampings, before = dampings[1:], np.inf
        elif run.has_exploded or not run.allowance.is_owed:
            return


def minimise_while_gap_falls(
    solver: AbstractSplittingSolver,
    run: Run,
    *,
    patience: int,
    gives_up: Callable[[Run], bool],
    adapt: Callable[[SplitState, SplitState, int], SplitState] = lambda first, last, index: last,
) -> Iterator[int]:
    """Yield chunks on a convex GLM until it has its certificate, or makes no more progress.

    If it ends with no certificate, `run.state` is put back to the state with the least duality gap,
    from which the next solver goes on. The run's own result remains that of its last chunk.

    Args:
        solver: the solver whose steps are taken.
        run: the run to steer.
        patience: the run has stalled if in this many chunks neither has its gap halved, nor its
            change fallen tenfold.
        gives_up: says whether a run that has stalled ends, though its estimate still moves.
        adapt: returns the state to go on from, given those before and after a chunk and its index.
    """
    gaps, changes, best = [np.inf], [np.inf], None
    aim = min(1e-3 * accepted_gap(run.dtype), 1e-7)
    tolerance = np.inf if run.asked.tolerance is None else run.asked.tolerance

    def has_fallen(values: Sequence[float], factor: float) -> bool:
        return min(values[-patience:]) < min(values[:-patience], default=np.inf) / factor

    run.bears_losses = not run.allowance.has_successor
    for index in _chunks(solver, run):
        first = _begun(solver, run)
        best = first if best is None else best
        yield from _take(solver, run, solver.dampings(run.asked.damping)[0])
        last, change = run.last, run.worst(run.change)
        assert last.gap is not None
        is_done = last.converged & (last.gap <= aim) & (change < tolerance)
        is_done |= last.diverged | has_status(last.status, Status.unbounded)
        if not run.has_exploded and np.all(is_done):
            return
        if run.has_exploded or np.isnan(gap := run.worst(last.gap)):
            break
        run.state = adapt(first, run.state, index)
        if np.max(last.steps) < CHUNK:  # It settled too soon for the certificate.
            run.task = run.task.with_tolerance(np.asarray(run.task.tolerance) / 100)
        best = run.state if gap <= min(gaps) and np.isfinite(gap) else best
        gaps.append(gap)
        changes.append(change)
        # Towards an exact fit the gap is relative to an objective that falls as fast.
        is_stalled = not (has_fallen(gaps, 2) or has_fallen(changes, 10))
        is_still = change < _STILL * np.finfo(last.gap.dtype).eps
        if (is_stalled or is_still) and gap <= accepted_gap(last.gap.dtype):
            is_short = has_status(last.status, Status.out_of_steps)
            status = host_status(is_short, Status.converged, last.status)
            run.chunks[-1] = replace(last, status=status)
            return
        if is_stalled and (is_still or gives_up(run)):
            break
    run.state = best


def _chunks(solver: AbstractSplittingSolver, run: Run) -> range:
    """Return the indices of the chunks that the solver may take in this run.

    A user's limit may add chunks. It removes none, for a chunk may explode or end early, and the
    driver stops the run at that limit.
    """
    most = max(run.allowance.patience(solver.usual_steps), solver.usual_steps)
    return range(-(-most // CHUNK))


def _begun(solver: AbstractSplittingSolver, run: Run) -> SplitState:
    """Return the run's state, after giving it the solver's first one if it has none."""
    if run.state is None:
        run.state = first_state(solver, run.task)
    return run.state


def _take(solver: AbstractSplittingSolver, run: Run, damping: ArrayLike) -> Iterator[int]:
    """Yield one chunk at this `damping`, and then note whether the answer must stay in float64."""
    _begun(solver, run)
    run.task = run.task.with_damping(damping)
    yield CHUNK
    if run.task.dtype != run.dtype:
        terms, total = (np.linalg.norm(side.point) for side in (run.state.signal, run.state.output))
        run.keeps_precision = bool(total and terms > _CANCELLING * total)
