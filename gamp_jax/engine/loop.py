"""The one `lax.scan`: it steps, records, and stops when the run converges or diverges."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from gamp_jax._utils.numerics import any_in_batch, divide, only_in_batch, select
from gamp_jax.engine.iteration import Iteration, State
from gamp_jax.engine.status import Status

BLOW_UP = 1e4
"""An estimate has diverged once it is this many times as large as the first non-zero one."""
_MOST_STORED = 32
_checkpoint = partial(jax.checkpoint, prevent_cse=False)  # pyright: ignore[reportPrivateImportUsage]
"""Within the `cond` it lets a backward step fuse with its forward one. Around the `cond`, it keeps
the matrix from being stored once a step."""


class Progress(eqx.Module):
    state: State
    recorded: Any
    status: Status
    running: Bool[Array, ""]
    firsts: Float[Array, "2 estimates"]
    """The first non-zero mean square of each estimate, and its slope at that step."""
    not_finite: Bool[Array, " edges"]
    """Where a NaN or an infinity appeared."""

    @property
    def steps(self) -> Int[Array, ""]:
        return self.state.step

    @property
    def diverged(self) -> Bool[Array, ""]:
        return self.status == Status.diverged


Carry = tuple[Progress, Any]


def default_tolerance(dtype: Any) -> float:
    """A little above the rounding error of a step in float32, and ten digits in float64."""
    return max(16 * float(jnp.finfo(dtype).eps), 1e-10)


def iterate(
    iteration: Iteration,
    state: State,
    memory: Any,
    *,
    steps: int,
    tolerance: Array | float,
    stop_early: bool = True,
    record: Callable[[State], Any] = lambda state: None,
    adjust: Callable[[State, State], State] = lambda state, last: state,
    running: Array | bool = True,
) -> tuple[Progress, Any, Any]:
    """Take up to `steps` steps. Return the progress, the memory, and the record of each step.

    Records hold their last value after convergence, and are NaN from divergence on. `adjust`
    acts on each new state, given the last. A run that is not `running` takes no step.
    """

    stride = iteration.transport.stride

    def advance(carry: Carry, _: None) -> tuple[Carry, Any]:
        old, memory = carry
        state, memory = iteration.step(old.state, memory)
        state = adjust(state, old.state)
        firsts, not_finite, diverged = _health(iteration, state, old.firsts)
        converged = (state.change < tolerance) & (state.step >= iteration.network.least_steps)
        status = Status.where(converged, Status.converged, Status.out_of_steps)
        status = Status.where(diverged, Status.diverged, status)
        # A run that stands exactly still says nothing of whether its derivative has settled.
        messages = [state.message(edge) for edge in state.fields]
        is_unsure = (state.change == 0) & (_is_differentiated(messages) > 0)
        running = ~(diverged | (converged & stop_early & ~is_unsure)) & (state.step < steps)
        recorded = jax.tree.map(lambda value: spoil(diverged, value), record(state))
        new = Progress(state, recorded, status, running, firsts, not_finite)
        # Runs that have stopped keep their state. Their memory is never read again.
        stopped = ~old.running if stride > 1 else only_in_batch(~old.running)
        new = select(stopped, old, new)
        return (new, memory), new.recorded

    def take_stride(carry: Carry) -> tuple[Carry, Any]:
        return lax.scan(_checkpoint(advance), carry, length=stride)

    def rest(carry: Carry) -> tuple[Carry, Any]:
        return carry, jax.tree.map(lambda x: lax.broadcast(x, (stride,)), carry[0].recorded)

    def body(carry: Carry, _: None) -> tuple[Carry, Any]:
        return lax.cond(any_in_batch(carry[0].running), take_stride, rest, carry)

    network = iteration.network
    progress = Progress(
        state,
        recorded=jax.tree.map(jnp.zeros_like, jax.eval_shape(record, state)),
        status=jax.tree.map(jnp.asarray, Status.out_of_steps),
        running=jnp.asarray(running),
        firsts=jnp.zeros((2, len(network.estimates)), state.change.dtype),
        not_finite=jnp.zeros(len(network.edges), bool),
    )
    (progress, memory), records = checkpointed_scan(body, (progress, memory), -(-steps // stride))
    return progress, memory, jax.tree.map(lambda x: lax.collapse(x, 0, 2)[:steps], records)


def checkpointed_scan(body: Callable[[Any, None], Any], carry: Any, length: int) -> Any:
    """At least `length` rounds. A gradient stores the carry of each, or of about 2√`length`."""
    body = _checkpoint(body)
    if length <= _MOST_STORED:
        return lax.scan(body, carry, length=length)
    inner = math.isqrt(length)
    rounds = _checkpoint(lambda carry, _: lax.scan(body, carry, length=inner))
    carry, records = lax.scan(rounds, carry, length=-(-length // inner))
    return carry, jax.tree.map(lambda x: lax.collapse(x, 0, 2), records)


def spoil(diverged: Bool[Array, ""], value: Array) -> Array:
    """NaN in place of a diverged run's numbers and their gradient: no average can hide it."""
    if not eqx.is_inexact_array(value):
        return value
    return value * jnp.where(diverged, jnp.nan, jnp.ones((), value.dtype))


def _health(iteration: Iteration, state: State, first: Array) -> tuple[Array, Array, Array]:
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
    """0, or 1 while a derivative passes through `messages`."""
    return jnp.zeros((), jnp.float32)


@_is_differentiated.defjvp
def _(primals: tuple[list[Array]], tangents: Any) -> tuple[Array, Array]:
    return jnp.ones((), jnp.float32), jnp.zeros((), jnp.float32)
