"""A root within a bracket, of a function that is dear to compile and can use a warm start."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from gamp_jax._utils.numerics import divide

_NARROW = 1e-4
"""Within a bracket this narrow a NaN does no harm. At a transition itself nothing settles."""
_HALF = 0.499
"""Not quite a half, so that no probe hits a round root in the middle of a round bracket."""


class Root(NamedTuple):
    position: Array
    """NaN if the function has one sign at both ends."""
    first: Array
    """The function at position 0."""
    fall: Array
    """That, less the function at position 1."""
    is_sound: Array
    """Whether the function had a value, and not NaN, at every probe that matters."""


def find_root(
    function: Callable[[Array, Any], tuple[Array, Any]],
    dtype: Any,
    guess: Any = None,
    is_sign: bool = False,
) -> Root:
    """Search 0 to 1 by the Illinois method, or by halving if `function` gives only a sign.

    `function(position, guess)` also returns the guess for its next call. The ends are probed in
    the same loop, so that it is compiled once.
    """
    precision = jnp.finfo(dtype).eps
    least_width = max(1e-7, precision) if is_sign else 4 * precision
    tolerance = min(4 * precision**0.5, 3e-5)

    def probe(search: _Search) -> _Search:
        (low, high), values, count = search.ends, search.values, search.count
        share = jnp.where(
            is_sign | (count % 4 == 1), _HALF, divide(values[0], values[0] - values[1])
        )
        position = jnp.where(count < 2, count.astype(dtype), low + share * (high - low))
        value, guess = function(position, search.guess)
        side = jnp.where(count < 2, count == 1, (value > 0) != (values[0] > 0))
        replaced = jnp.array([False, True]) == side
        kept = jnp.where((count > 2) & (side == search.side), values / 2, values)
        values = jnp.where(replaced, value, kept)
        outer = jnp.where(count < 2, values, search.outer)
        ends = jnp.where(replaced, position, search.ends)
        is_sound = search.is_sound & (~jnp.isnan(value) | (count >= 2) & (high - low < _NARROW))
        return _Search(ends, values, outer, side, count + 1, guess, is_sound)

    def is_bracketed(search: _Search) -> Array:
        return (search.outer[0] > 0) != (search.outer[1] > 0)

    def is_open(search: _Search) -> Array:
        is_wide = search.ends[1] - search.ends[0] > least_width
        is_far = jnp.abs(search.values[search.side.astype(jnp.int32)]) > tolerance
        return (search.count < 2) | is_bracketed(search) & is_wide & is_far & (search.count < 80)

    zeros = jnp.zeros(2, dtype)
    search = lax.while_loop(
        is_open,
        probe,
        _Search(zeros, zeros, zeros, jnp.array(False), jnp.int32(0), guess, jnp.array(True)),
    )
    position = jnp.where(is_bracketed(search), search.ends[search.side.astype(jnp.int32)], jnp.nan)
    return Root(position, search.outer[0], search.outer[0] - search.outer[1], search.is_sound)


class _Search(NamedTuple):
    ends: Array
    values: Array
    outer: Array
    """The values at 0 and 1."""
    side: Array
    """Whether the last probe replaced the upper end."""
    count: Any
    guess: Any
    is_sound: Array
