"""The library's one `lax.scan` over steps, which records each step and stops when told to."""

import math
from collections.abc import Callable
from functools import partial
from typing import Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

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


def scan_steps(
    step: Callable[[State, Memory], tuple[State, Memory, Array]],
    record: Callable[[State], Record],
    state: State,
    memory: Memory,
    *,
    steps: int,
    stride: int = 1,
    running: Array | bool = True,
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
    """

    def advance(loop: _Loop, _: None) -> tuple[_Loop, Record]:
        old, memory = loop
        state, memory, running = step(old.state, memory)
        has_stopped = ~old.running if stride > 1 else only_in_batch(~old.running)
        new = select(has_stopped, old, _Carry(state, record(state), running))
        return (new, memory), new.recorded

    def take_stride(loop: _Loop) -> tuple[_Loop, Record]:
        return lax.scan(_checkpoint(advance), loop, length=stride)

    def rest(loop: _Loop) -> tuple[_Loop, Record]:
        return loop, jax.tree.map(lambda x: lax.broadcast(x, (stride,)), loop[0].recorded)

    def body(loop: _Loop, _: None) -> tuple[_Loop, Record]:
        return lax.cond(any_in_batch(loop[0].running), take_stride, rest, loop)

    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(record, state))
    first = _Carry(state, blank, jnp.asarray(running)), memory
    (last, memory), records = _checkpointed_scan(body, first, -(-steps // stride))
    return last.state, memory, jax.tree.map(lambda x: lax.collapse(x, 0, 2)[:steps], records)


def _checkpointed_scan(
    body: Callable[[State, None], tuple[State, Record]], carry: State, length: int
) -> tuple[State, Record]:
    """Scan `body` at least `length` times, so that a gradient stores about 2√`length` carries."""
    body = _checkpoint(body)
    if length <= _MOST_STORED:
        return lax.scan(body, carry, length=length)
    inner = math.isqrt(length)
    rounds = _checkpoint(lambda carry, _: lax.scan(body, carry, length=inner))
    carry, records = lax.scan(rounds, carry, length=-(-length // inner))
    return carry, jax.tree.map(lambda x: lax.collapse(x, 0, 2), records)
