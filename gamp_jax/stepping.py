"""`init` and `step`, for users who write their own loop."""

from typing import Any

import equinox as eqx
import jax
from jaxtyping import Array, ArrayLike

from gamp_jax import checks
from gamp_jax.engine.damping import Damping
from gamp_jax.engine.draws import Draws
from gamp_jax.engine.iteration import Iteration, State
from gamp_jax.engine.start import begin
from gamp_jax.engine.transports.explicit import Explicit
from gamp_jax.engine.vertex import At
from gamp_jax.models.base import AbstractModel, Problem
from gamp_jax.numerics import cast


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
    return _init(*checked(problem, key))


def step(problem: Problem, state: State, *, damping: ArrayLike | None = None) -> tuple[State, Info]:
    """Update every edge once. It never stops or raises: judge the run by `Info.change`."""
    return _step(problem, state, Damping.of(damping))


def checked(problem: Problem, key: Array | None) -> tuple[Problem, Array]:
    checks.instance("problem", problem, Problem, "from model.observe(...) or model.sample(...)")
    return problem, jax.random.key(0) if key is None else checks.key(key)


def stored_iteration(problem: Problem, damping: Damping) -> tuple[AbstractModel, Iteration]:
    """The problem's model and iteration, in the precision of its matrices."""
    problem, damping = cast((problem, damping), problem.dtype)
    network = problem.model.network()
    return problem.model, Iteration(network, problem.instance, Explicit(problem.links), damping)


def stored_draws(problem: Problem, iteration: Iteration, key: Array) -> Draws:
    counts = {vertex: rows.count for vertex, rows in problem.instance.rows.items()}
    return Draws(key, iteration.network, counts, problem.dtype)


@eqx.filter_jit
def _init(problem: Problem, key: Array) -> State:
    _, iteration = stored_iteration(problem, Damping())
    return begin(iteration, None, stored_draws(problem, iteration, key))[0]


@eqx.filter_jit
def _step(problem: Problem, state: State, damping: Damping) -> tuple[State, Info]:
    model, iteration = stored_iteration(problem, damping)
    state, _ = iteration.step(state, None)
    view = iteration.view(state)
    return state, Info(*model.readout(view), model.metrics(view), state.change, view)
