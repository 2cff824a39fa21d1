"""The standard normal cut at a point, accurate in float32 however far out the cut is."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

_FAR = -3.0


def _ratio_and_gap(u: Array) -> tuple[Array, Array]:
    """pdf(u)/Φ(u), and that plus u, which cancels when it is formed as a sum."""
    near = jnp.where(u < _FAR, _FAR, u)
    ratio = (2 / jnp.pi) ** 0.5 * jnp.exp(-(near**2) / 2) / lax.erfc(-near / 2**0.5)
    # Further out, Laplace's continued fraction. JAX's erfcx has holes in float32.
    far = jnp.where(u < _FAR, -u, -_FAR)
    gap = jnp.zeros_like(far)
    for depth in range(24 if u.dtype.itemsize < 8 else 56, 0, -1):
        gap = depth / (far + gap)
    return jnp.where(u < _FAR, far + gap, ratio), jnp.where(u < _FAR, gap, ratio + near)


@jax.custom_jvp
def mills_ratio(u: Array) -> Array:
    """pdf(u)/Φ(u): the mean of a standard normal given that it exceeds −u."""
    return _ratio_and_gap(u)[0]


@mills_ratio.defjvp
def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    ratio, gap = _ratio_and_gap(primals[0])
    return ratio, -ratio * gap * tangents[0]
