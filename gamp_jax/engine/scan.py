"""`scan_steps` is the one compiled loop over steps. It records each, and stops when told to."""

import math
from collections.abc import Callable
from functools import partial
from typing import Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, PyTree

from gamp_jax._utils.numerics import any_in_batch, only_in_batch, select

State = TypeVar("State")
Memory = TypeVar("Memory")
Record = TypeVar("Record")

_MOST_STORED = 32
"""A gradient through at most this many steps stores the state after every one."""
_checkpoint = partial(jax.checkpoint, prevent_cse=False)  # pyright: ignore[reportPrivateImportUsage]
"""A checkpoint within the `cond` lets a backward step fuse with its forward one. One around the
`cond` keeps the matrix from being stored once a step."""


class _Carry(NamedTuple, Generic[State, Record]):
    """A carry holds what a run keeps unchanged once it has stopped."""

    state: State
    recorded: Record
    running: Bool[Array, ""]


_Loop = tuple[_Carry[State, Record], Memory]
"""This is all that the scan passes from one step to the next."""
_Body = Callable[[_Loop, None], tuple[_Loop, PyTree]]
"""This is the body of a scan, which returns the next loop and its records."""


def scan_steps(
    step: Callable[[State, Memory], tuple[State, Memory, Array]],
    record: Callable[[State], Record],
    state: State,
    memory: Memory,
    *,
    steps: int,
    stride: int = 1,
    running: Array | bool = True,
    skips_rounds: bool = False,
) -> tuple[State, Memory, Record]:
    """Repeat `step` until it says stop, and return the last state and memory with all records.

    Under `vmap`, work is skipped once every run of the batch has stopped.

    Args:
        step: returns the next state, the next memory, and whether to go on. It must say stop
            after `steps` calls at the latest.
        record: is evaluated on the state after each step.
        state: the state before the first step.
        memory: large arrays that `step` updates. Unlike the state, they mean nothing after a stop.
        steps: the length of the records, which repeat their last value after a stop.
        stride: the number of steps between checks for a stop.
        running: whether to take any step at all.
        skips_rounds: whether a run that has stopped skips about √`steps` steps at a time. That is
            quicker if it stops early, but makes a gradient copy the matrices.
    """

    def advance(loop: _Loop, _: None) -> tuple[_Loop, Record]:
        old, memory = loop
        state, memory, running = step(old.state, memory)
        has_stopped = ~old.running if stride > 1 else only_in_batch(~old.running)
        new = select(has_stopped, old, _Carry(state, record(state), running))
        return (new, memory), new.recorded

    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(record, state))
    first = _Carry(state, blank, jnp.asarray(running)), memory
    body, length = _repeated_while_running(_checkpoint(advance), (stride,)), -(-steps // stride)
    if length > _MOST_STORED:
        # In two levels, a gradient stores about 2√length states.
        inner, step_body = math.isqrt(length), body
        if skips_rounds:
            body = _repeated_while_running(step_body, (inner, stride))
        else:
            body = _checkpoint(lambda loop, _: lax.scan(step_body, loop, length=inner))
        length = -(-length // inner)
    (last, memory), records = lax.scan(body, first, length=length)

    def flattened(stacked: Array, one: Array) -> Array:
        return lax.collapse(stacked, 0, stacked.ndim - one.ndim)[:steps]

    return last.state, memory, jax.tree.map(flattened, records, blank)


def _repeated_while_running(body: _Body, shape: tuple[int, ...]) -> _Body:
    """Return a scan's body that calls `body` `shape[0]` times, unless all runs have stopped.

    `shape` holds the leading axes of its records, which after a stop repeat the last one.
    """

    def repeat(loop: _Loop) -> tuple[_Loop, PyTree]:
        return lax.scan(body, loop, length=shape[0])

    def rest(loop: _Loop) -> tuple[_Loop, PyTree]:
        return loop, jax.tree.map(lambda x: lax.broadcast(x, shape), loop[0].recorded)

    return _checkpoint(lambda loop, _: lax.cond(any_in_batch(loop[0].running), repeat, rest, loop))
