"""`init` and `step`, for users who write their own loop."""

from typing import Any

import equinox as eqx
from jaxtyping import Array, ArrayLike

from gamp_jax._backend import compiled
from gamp_jax.engine.damping import Damping
from gamp_jax.engine.iteration import State
from gamp_jax.engine.start import begin
from gamp_jax.engine.vertex import At
from gamp_jax.models.base import Problem
from gamp_jax.run.trajectory import checked, damping_for, stored_draws, stored_iteration


class Info(eqx.Module):
    """What one step found. None of it is needed for the next."""

    estimate: Any
    variance: Array | None
    metrics: dict[str, Array]
    change: Array
    """The relative change that `solve` compares with its tolerance. NaN if the step failed."""
    view: dict[Any, At]
    """Every vertex, as `record=` sees it."""


def init(problem: Problem, key: Array | None = None) -> State:
    """Return the state before the first step, after the spectral start if the model has one."""
    if getattr(problem, "count", None):
        raise ValueError("init and step take one right-hand side: use jax.vmap for several.")
    return _init(*checked(problem, key))


def step(problem: Problem, state: State, *, damping: ArrayLike | None = None) -> tuple[State, Info]:
    """Update every edge once. It never stops or raises: judge the run by `Info.change`."""
    return _step(checked(problem, None)[0], state, damping_for(problem.model, damping))


@compiled
def _init(problem: Problem, key: Array | None) -> State:
    _, iteration = stored_iteration(problem, Damping())
    return begin(iteration, None, stored_draws(problem, iteration, key))[0]


@compiled
def _step(problem: Problem, state: State, damping: Damping) -> tuple[State, Info]:
    model, iteration = stored_iteration(problem, damping)
    state, _ = iteration.step(state, None)
    view = iteration.view(state)
    readout = model.readout(view)
    return state, Info(
        readout.estimate, readout.variance, model.metrics(view)[0], state.change, view
    )
