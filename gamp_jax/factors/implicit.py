"""This module takes the proximal step of any convex function of one variable.

The step is found by bisection, and its derivative is implicit.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

Elementwise = Callable[[Array], Array]
"""Such a function acts on each entry of an array by itself."""


def derivative(function: Elementwise) -> Elementwise:
    """Return the derivative of an elementwise `function`, as another elementwise function."""
    return lambda x: jax.jvp(function, (x,), (jnp.ones_like(x),))[1]


def increasing_root(function: Elementwise, low: Array, high: Array) -> tuple[Array, Array]:
    """Return where an increasing `function` passes 0, and whether it does so by a jump.

    Each entry has its own root, between `low` and `high`. The search bisects the floats' bit
    patterns, so it ends on neighbouring floats from a bracket of any size, and a root at a kink is
    found exactly. There the root does not move with the function's parameters. A library's
    bisection halves the interval and stops at a tolerance, so it gives no exact zeros.
    """
    frozen, constants = jax.closure_convert(function, low)
    constants, low, high = lax.stop_gradient((constants, low, high))
    dtype, bits = low.dtype, 8 * low.dtype.itemsize
    integer = jnp.dtype(f"int{bits}")

    def flip(pattern: Array) -> Array:
        """Convert a float's bits to its rank among floats, or the rank back to the bits."""
        return jnp.where(pattern < 0, jnp.iinfo(integer).min - pattern, pattern)

    def value(rank: Array) -> Array:
        return lax.bitcast_convert_type(flip(rank), dtype)

    def halve(_: int, ranks: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (ranks[0] >> 1) + (ranks[1] >> 1) + (ranks[0] & ranks[1] & 1)
        is_below = frozen(value(middle), *constants) < 0
        return jnp.where(is_below, middle, ranks[0]), jnp.where(is_below, ranks[1], middle)

    ranks = tuple(flip(lax.bitcast_convert_type(end, integer)) for end in (low, high))
    below, above = lax.fori_loop(0, bits, halve, ranks)
    # Step clear of the point itself, where autodiff of a kink returns something in between.
    tiny = jnp.finfo(dtype).tiny
    below, above = value(below - 2) - 4 * tiny, value(above + 2) + 4 * tiny
    found = jnp.where(jnp.abs(above) < 16 * tiny, 0, (below + above) / 2)
    values = [frozen(end, *constants) for end in (below, above)]
    slope = derivative(lambda x: frozen(x, *constants))(above)
    # Rounding alone gives a step of about eps times the terms of the function.
    span = jnp.abs(frozen(high, *constants)) + jnp.abs(frozen(low, *constants))
    scale = jnp.abs(slope * found) + jnp.minimum(span, jnp.abs(slope) * (high - low))
    jumps = values[1] - values[0] > 100 * jnp.finfo(dtype).eps * scale

    def tangent_solve(linear: Elementwise, b: Array) -> Array:
        return jnp.where(jumps, 0, b / jnp.where(jumps, 1, linear(jnp.ones_like(b))))

    return lax.custom_root(function, found, lambda _, x: x, tangent_solve), jumps


def proximal_penalty(penalty: Elementwise, field: Array, precision: Array) -> Array:
    """Return the minimiser of `penalty`(w) + a w²/2 − B w, entry by entry."""
    slope = derivative(penalty)
    precision = jnp.maximum(precision, jnp.finfo(field.dtype).tiny ** 0.4)
    # The root lies between 0 and one gradient step from there.
    zeros = jnp.zeros_like(field)
    reach = 2 * (jnp.abs(field) + jnp.abs(slope(zeros))) / precision
    return increasing_root(lambda w: slope(w) + precision * w - field, -reach, reach)[0]


def proximal_score(loss: Elementwise, mean: Array, variance: Array) -> Array:
    """Return the score (p − ω)/V, where p is the minimiser of `loss`(z) + (z − ω)²/(2V)."""
    slope = derivative(loss)
    rounding = 8 * jnp.finfo(mean.dtype).eps * jnp.abs(mean)
    reach = (
        jnp.minimum(2 * variance * jnp.abs(slope(mean)), jnp.finfo(mean.dtype).max / 4) + rounding
    )
    point, at_kink = increasing_root(
        lambda z: z - mean + variance * slope(z), mean - reach, mean + reach
    )
    # The first form cancels as V goes to 0, and the second fails at a kink or on a steep loss.
    is_direct = (variance > 0) & (at_kink | (variance * derivative(slope)(point) > 1))
    return jnp.where(is_direct, (point - mean) / jnp.where(is_direct, variance, 1), -slope(point))
