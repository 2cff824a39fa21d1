"""This module finds a root in a bracket, for a function that is costly and can use a warm start.

SciPy's root finders cannot run under `jit` or `vmap`. Optimistix's `Bisection` takes about twice as
long and compiles more slowly. It also passes no warm start from one call to the next, and raises on
a bracket with no root, which is a normal outcome here.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, PyTree

from gamp_jax._utils.numerics import divide

_NARROW = 1e-4
"""A NaN does no harm in a bracket this narrow. It is expected at a transition itself."""
_HALF = 0.499
"""Bisection cuts at not quite a half, so that it never hits a round root in a round bracket."""


class Root(NamedTuple):
    """A `Root` holds the outcome of a search for a zero of f between the positions 0 and 1."""

    position: Array
    """The zero lies here. This is NaN if f has the same sign at both ends."""
    at_zero: Array
    """This is f(0)."""
    fall: Array
    """This is f(0) − f(1)."""
    is_sound: Array
    """This is False if f was NaN at a probe that matters."""


def find_root(
    function: Callable[[Array, PyTree], tuple[Array, PyTree]],
    dtype: DTypeLike,
    warm_start: PyTree = None,
    is_sign: bool = False,
) -> Root:
    """Find a zero of `function` between 0 and 1 by the Illinois method, a form of regula falsi.

    The ends are probed in the same loop as the interior, so that `function` is compiled once.

    Args:
        function: maps (position, warm start) to its value and the warm start for its next call.
        dtype: the type of the positions.
        warm_start: goes to the first call.
        is_sign: whether `function` gives only a sign, so that the search must bisect.
    """
    precision = jnp.finfo(dtype).eps
    least_width = max(1e-7, precision) if is_sign else 4 * precision
    tolerance = min(4 * precision**0.5, 3e-5)

    def probe(search: _Search) -> _Search:
        (low, high), values, probes = search.ends, search.values, search.probes
        share = jnp.where(
            is_sign | (probes % 4 == 1), _HALF, divide(values[0], values[0] - values[1])
        )
        position = jnp.where(probes < 2, probes.astype(dtype), low + share * (high - low))
        value, warm_start = function(position, search.warm_start)
        side = jnp.where(probes < 2, probes == 1, (value > 0) != (values[0] > 0))
        replaced = jnp.array([False, True]) == side
        kept = jnp.where((probes > 2) & (side == search.side), values / 2, values)
        values = jnp.where(replaced, value, kept)
        outer = jnp.where(probes < 2, values, search.outer)
        ends = jnp.where(replaced, position, search.ends)
        is_sound = search.is_sound & (~jnp.isnan(value) | (probes >= 2) & (high - low < _NARROW))
        return _Search(ends, values, outer, side, probes + 1, warm_start, is_sound)

    def is_bracketed(search: _Search) -> Array:
        return (search.outer[0] > 0) != (search.outer[1] > 0)

    def is_open(search: _Search) -> Array:
        is_wide = search.ends[1] - search.ends[0] > least_width
        is_far = jnp.abs(search.values[search.side.astype(jnp.int32)]) > tolerance
        return (search.probes < 2) | is_bracketed(search) & is_wide & is_far & (search.probes < 80)

    zeros = jnp.zeros(2, dtype)
    search = lax.while_loop(
        is_open,
        probe,
        _Search(zeros, zeros, zeros, jnp.array(False), jnp.int32(0), warm_start, jnp.array(True)),
    )
    position = jnp.where(is_bracketed(search), search.ends[search.side.astype(jnp.int32)], jnp.nan)
    return Root(position, search.outer[0], search.outer[0] - search.outer[1], search.is_sound)


class _Search(NamedTuple):
    """A `_Search` is the state of the loop in `find_root`."""

    ends: Array
    """The bracket has this lower and this upper end."""
    values: Array
    """The function has these values at the ends. That of an end which stays put is halved."""
    outer: Array
    """The function has these values at 0 and 1."""
    side: Array
    """This is True if the last probe replaced the upper end."""
    probes: Array
    """This many probes have been made."""
    warm_start: PyTree
    is_sound: Array
