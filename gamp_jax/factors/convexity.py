"""This module checks that a user's penalty or loss is convex, as its proximal step assumes.

The certificates of optimality rest on convexity too.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from gamp_jax.factors.implicit import Elementwise

_SIDE = np.geomspace(1e-12, 1e12, 24 * 16 + 1)
"""The function is probed at these distances from a centre: 16 to a decade, over 24 decades."""
_OFFSETS = np.concatenate([-_SIDE[::-1], [0], _SIDE])
_NEIGHBOURS = 32
"""A jump must stand out from the rounding in this many intervals on either side of it."""


def is_not_convex(function: Elementwise, centres: Float[Array, " centres"]) -> Bool[Array, ""]:
    """Return whether `function` bends downwards or jumps, by more than rounding can explain.

    The function is evaluated on an array [centres, points], with the points at every scale around
    each of the `centres`.
    """
    dtype, eps = centres.dtype, jnp.finfo(centres.dtype).eps
    x = centres[:, None] + jnp.asarray(_OFFSETS[None], dtype)
    values, slopes = (a.astype(dtype) for a in jax.jvp(function, (x,), (jnp.ones_like(x),)))
    is_finite = jnp.isfinite(values) & jnp.isfinite(slopes)
    values, slopes = (jnp.where(is_finite, a, jnp.nan) for a in (values, slopes))

    # A slope near 0 may be the difference of terms as large as the slopes nearby, or as those
    # at which the function levels off.
    sizes = jnp.nan_to_num(jnp.abs(slopes))
    far, nearer = sizes[:, [0, -1]], sizes[:, [48, -49]]
    terms = jnp.where(far < 2 * nearer, far, 0).max(axis=1, keepdims=True)
    terms += sizes[:, np.abs(_OFFSETS) <= 1e4].max(axis=1, keepdims=True)
    steepest = lax.cummax(jnp.where(is_finite, slopes, -jnp.inf), axis=1)
    bends = slopes < steepest - eps**0.5 * 10 * sizes - 10 * eps * terms
    # Rounding does not lower the slope five times running, so then the terms' size is no excuse.
    falls = jnp.diff(slopes) < -(eps**0.5) * 10 * sizes[:, 1:]
    keeps_falling = jnp.stack([falls[:, k : k - 5] for k in range(5)]).all(axis=0)

    # A jump leaves the tangents at the ends of its interval. Rounding does so in many intervals.
    rises, widths = jnp.diff(values), jnp.diff(x)
    least, most = slopes[:, :-1] * widths, slopes[:, 1:] * widths
    rounding = 100 * eps * (jnp.abs(values[:, 1:]) + jnp.abs(values[:, :-1]) + jnp.abs(most))
    excess = jnp.nan_to_num(jnp.maximum(least - rises, rises - most) - rounding)
    misses = jnp.nan_to_num(jnp.abs(rises - (least + most) / 2))
    window = jnp.ones(2 * _NEIGHBOURS + 1, dtype)
    around = jax.vmap(lambda row: jnp.convolve(row, window, "same", precision="highest"))(misses)
    jumps = (excess > 0.35 * around) & (excess > jnp.finfo(dtype).tiny ** 0.5)
    return bends.any() | keeps_falling.any() | jumps.any()
