"""A run of AMP: the iteration is repeated until it converges or diverges."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int, PyTree

from gamp_jax._utils.numerics import divide
from gamp_jax.autodiff.fixed_points import with_implicit_gradient
from gamp_jax.engine.iteration import Iteration, State
from gamp_jax.engine.scan import scan_steps
from gamp_jax.engine.status import Status

BLOW_UP = 1e4
"""An estimate has diverged once it is this many times as large as the first non-zero one."""


class Progress(eqx.Module):
    """`Progress` holds the state of an AMP run, and the verdict on the run so far."""

    state: State
    status: Status
    firsts: Float[Array, "2 estimates"]
    """These are the first non-zero mean square of each estimate, and its slope at that step."""
    not_finite: Bool[Array, " edges"]
    """This marks the edges on which a NaN or an infinity appeared."""

    @classmethod
    def start(cls, iteration: Iteration, state: State) -> "Progress":
        """Return the progress of a run that is at `state` and has taken no step."""
        network = iteration.network
        return cls(
            state,
            status=jax.tree.map(jnp.asarray, Status.out_of_steps),
            firsts=jnp.zeros((2, len(network.estimates)), state.change.dtype),
            not_finite=jnp.zeros(len(network.edges), bool),
        )

    @property
    def steps(self) -> Int[Array, ""]:
        """Return the number of steps taken."""
        return self.state.step

    @property
    def diverged(self) -> Bool[Array, ""]:
        """Return whether the run has diverged."""
        return self.status == Status.diverged

    def after(self, iteration: Iteration, state: State, tolerance: Array | float) -> "Progress":
        """Return the progress after a step to `state`, which converges below `tolerance`."""
        firsts, not_finite, diverged = _health(iteration, state, self.firsts)
        converged = (state.change < tolerance) & (state.step >= iteration.network.least_steps)
        status = Status.where(converged, Status.converged, Status.out_of_steps)
        return Progress(state, Status.where(diverged, Status.diverged, status), firsts, not_finite)

    def should_stop(self, stop_early: bool) -> Bool[Array, ""]:
        """Return whether the run has diverged, or has converged and may `stop_early`."""
        # A run that stands exactly still says nothing of whether its derivative has settled.
        messages = [self.state.message(edge) for edge in self.state.fields]
        is_unsure = (self.state.change == 0) & (_is_differentiated(messages) > 0)
        return self.diverged | ((self.status == Status.converged) & stop_early & ~is_unsure)


def default_tolerance(dtype: DTypeLike) -> float:
    """Return the relative change at which a run counts as settled: 2e-6 in float32, else 1e-10."""
    return max(16 * float(jnp.finfo(dtype).eps), 1e-10)


def iterate(
    iteration: Iteration,
    state: State,
    memory: PyTree,
    *,
    steps: int,
    tolerance: Array | float,
    stop_early: bool = True,
    record: Callable[[State], PyTree] = lambda state: None,
    adjust: Callable[[State, State], State] = lambda state, last: state,
    running: Array | bool = True,
) -> tuple[Progress, PyTree, PyTree]:
    """Take up to `steps` steps of AMP, and return the progress, the memory and each step's record.

    Records hold their last value after convergence, and are NaN from divergence on. `adjust`
    acts on each new state, given the last. A run that is not `running` takes no step.
    """

    def step(old: Progress, memory: PyTree) -> tuple[Progress, PyTree, Array]:
        state, memory = iteration.step(old.state, memory)
        new = old.after(iteration, adjust(state, old.state), tolerance)
        return new, memory, ~new.should_stop(stop_early) & (new.steps < steps)

    def spoiled_record(progress: Progress) -> PyTree:
        return jax.tree.map(partial(spoil, progress.diverged), record(progress.state))

    first, stride = Progress.start(iteration, state), iteration.transport.stride
    return scan_steps(
        step, spoiled_record, first, memory, steps=steps, stride=stride, running=running
    )


def fixed_point_variables(state: State) -> State:
    """Return the state with None in place of the parts that solve no fixed-point equation.

    Those only count steps, or measure changes, which vanish at a fixed point.
    """
    fields = {edge: replace(field, change=None) for edge, field in state.fields.items()}
    return replace(jax.tree.map(lambda _: None, state), fields=fields, pending=state.pending)


def settled_state(iteration: Iteration, progress: Progress, memory: PyTree) -> State:
    """Return the last state of a run, with the gradient of the fixed point that it has reached.

    `memory` is the transport's memory before the first step.
    """
    return with_implicit_gradient(
        lambda state: iteration.step(state, memory)[0],
        progress.state,
        fixed_point_variables,
        progress.status == Status.converged,
    )


def spoil(diverged: Bool[Array, ""], value: Array) -> Array:
    """Return `value`, or NaN with a NaN gradient if the run `diverged`, which no mean can hide."""
    if not eqx.is_inexact_array(value):
        return value
    return value * jnp.where(diverged, jnp.nan, jnp.ones((), value.dtype))


def _health(iteration: Iteration, state: State, first: Array) -> tuple[Array, Array, Array]:
    """Return `Progress.firsts` and `Progress.not_finite` after a step, and whether it diverged."""
    network, powers, totals = iteration.network, {}, []
    for edge in network.edges:
        field = state.fields[edge]
        if edge in state.pending or edge in network.estimates:
            powers[edge] = iteration.instance.rows[edge[0]].power(state.message(edge))
        else:
            powers[edge] = jnp.sum(field.variance)
        totals.append(powers[edge] + jnp.sum(field.onsager))
    not_finite = ~jnp.isfinite(jnp.stack(totals))
    if not network.estimates:
        return first, not_finite, jnp.any(not_finite)
    # A first message's slope is the prior's variance, to which an estimate may grow from nothing.
    sizes, slopes, room = lax.stop_gradient(
        jnp.array(
            [
                (
                    powers[edge],
                    jnp.abs(state.pending[edge].slope).sum(),
                    jnp.abs(network.first_messages[edge].slope).sum(),
                )
                for edge in network.estimates
            ],
            first.dtype,
        ).T
    )
    first = jnp.where(first[:1] > 0, first, jnp.stack([sizes + room, slopes]))
    # With a weak penalty a sound run swells for a while, but only in step with its slope.
    allowed = BLOW_UP**2 * first[0] * jnp.maximum(divide(slopes, first[1]), 1)
    return first, not_finite, jnp.any(not_finite) | jnp.any(sizes > allowed)


@jax.custom_jvp
def _is_differentiated(messages: list[Array]) -> Array:
    """Return 1 while a derivative passes through `messages`, and otherwise 0."""
    return jnp.zeros((), jnp.float32)


@_is_differentiated.defjvp
def _(primals: tuple[list[Array]], tangents: tuple[list[Array]]) -> tuple[Array, Array]:
    return jnp.ones((), jnp.float32), jnp.zeros((), jnp.float32)
