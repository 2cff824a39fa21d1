"""ADMM as a solver, alone or after the method of multipliers."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from gamp_jax._backend import compiled, is_transforming
from gamp_jax._utils.numerics import divide
from gamp_jax.models.base import Problem
from gamp_jax.solvers.chunks import first_state
from gamp_jax.solvers.convex.multipliers import augmented_lagrangian
from gamp_jax.solvers.glms import factorisation_flops, fits_in_float64, matrix_of, row_width
from gamp_jax.solvers.request import Request
from gamp_jax.solvers.run import Run
from gamp_jax.solvers.schedules import minimise_while_gap_falls
from gamp_jax.solvers.splitting import Side, SplitState
from gamp_jax.solvers.splitting_solver import AbstractScalarSplittingSolver
from gamp_jax.solvers.task import Task
from gamp_jax.transports import resources

_MOST_NEWTON_FLOPS = 2e11
"""The method of multipliers takes a problem if one of its Newton steps costs at most this."""


class AbstractADMM(AbstractScalarSplittingSolver):
    """These solvers take the steps of ADMM, whose precisions stay fixed within a chunk."""

    matches_moments: ClassVar[bool] = False
    usual_steps: ClassVar[int] = 30_000
    can_explode: ClassVar[bool] = False
    default_dampings: ClassVar[tuple[float, ...]] = (0.2,)
    """This damping is over-relaxation by 1.6."""

    def schedule(self, run: Run) -> Iterator[int]:
        """Yield chunks while the gap falls, and rebalance the precisions less after each.

        A run that has stalled hands over once it has cost as much as the method of multipliers.
        """

        def gives_up(run: Run) -> bool:
            return run.allowance.has_successor and run.taken > _multipliers_cost(run.task.problem)

        def adapt(first: SplitState, last: SplitState, index: int) -> SplitState:
            strength = np.asarray(0.5 * 0.9**index, run.task.dtype)
            return _rebalanced(first, last, strength, run.task.problem.count is not None)

        return minimise_while_gap_falls(self, run, patience=10, gives_up=gives_up, adapt=adapt)


class ADMM(AbstractADMM):
    """The alternating direction method of multipliers converges on every convex GLM."""

    name: ClassVar[str] = "admm"
    requirement: ClassVar[str] = (
        "ADMM needs a convex problem: a GLM with a penalty and a loss. It takes no summary= or "
        "covariance=."
    )

    def supports(self, request: Request) -> bool:
        return request.problem.model.is_convex


class Multipliers(AbstractADMM):
    """The method of multipliers solves a small convex GLM whatever its conditioning.

    It takes 30 to 100 Newton steps, each with a QR factorisation. ADMM then goes on from there to
    the certificate, and only ADMM's steps are counted and recorded.
    """

    name: ClassVar[str] = "multipliers"
    requirement: ClassVar[str] = (
        "The method of multipliers needs a GLM with a penalty and a loss, on a matrix that can be "
        "copied to float64 and has (n + d)·d² ≤ 2e11. It takes no summary= or covariance=, and "
        "runs under no transform."
    )

    def supports(self, request: Request) -> bool:
        problem = request.problem
        if is_transforming() or not problem.model.is_convex:
            return False
        entries = math.prod(matrix_of(problem).shape) * row_width(problem) ** 2
        is_affordable = factorisation_flops(problem) <= _MOST_NEWTON_FLOPS
        has_room = resources.fits(entries * (problem.count or 1), float)
        return is_affordable and has_room and fits_in_float64(problem)

    def prepare(self, task: Task) -> Task:
        """Return the task with a linear step, and a warm start at the end of the Newton steps."""
        task = super().prepare(task)
        with jax.enable_x64():
            return _at_minimiser(task, first_state(self, task))

    def schedule(self, run: Run) -> Iterator[int]:
        """Yield ADMM's chunks, whose duality gaps may rely on the Newton steps before them."""
        run.is_polished = True
        return super().schedule(run)

    def resume(self, run: Run) -> None:
        """Take the Newton steps from the state at which ADMM stalled."""
        state = first_state(self, run.task) if run.state is None else run.state
        run.task, run.state = _at_minimiser(run.task, state), None


def _at_minimiser(task: Task, state: SplitState) -> Task:
    """Return the task with a warm start at the end of the method of multipliers, from `state`."""
    problem = replace(task.problem, design="unchecked")
    return replace(task, start=augmented_lagrangian(problem, task.workspace, state))


def _multipliers_cost(problem: Problem) -> float:
    """Return about how many steps of ADMM take as long as the method of multipliers."""
    shape = matrix_of(problem).shape
    step = shape[0] * min(shape) * row_width(problem) * (problem.count or 1)
    return factorisation_flops(problem) / (4 * step)


@compiled
def _rebalanced(
    first: SplitState, last: SplitState, strength: np.ndarray, is_batch: bool
) -> SplitState:
    """Return the `last` state of a chunk, with its precisions moved towards ADMM's quickest.

    Those are the distance that a multiplier has moved since the `first` state, over that of its
    point. `strength`, from 0 to 1, is the share of the way that their logarithms move.
    """

    def rebalance(old: Side, new: Side) -> Side:
        dual, primal = (
            jnp.linalg.norm(jnp.ravel(x))
            for x in (new.multiplier - old.multiplier, new.point - old.point)
        )
        factor = jnp.clip(divide(dual, primal * new.precision), 1e-3, 1e3)
        precision = new.precision * jnp.where(factor > 1e-3, factor, 1) ** strength
        return new._replace(mean=new.point + new.multiplier / precision, precision=precision)

    each = jax.vmap(rebalance) if is_batch else rebalance
    signal, output = each(first.signal, last.signal), each(first.output, last.output)
    return last._replace(signal=signal, output=output, next_output=(output.mean, output.precision))
