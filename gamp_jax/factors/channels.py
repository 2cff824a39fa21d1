"""Laws of an observation y given z = (A x)_i."""

from typing import ClassVar

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from gamp_jax import checks
from gamp_jax.engine.vertex import At
from gamp_jax.factors.base import AbstractChannel
from gamp_jax.factors.tails import mills_ratio
from gamp_jax.numerics import root


class Gaussian(AbstractChannel):
    """y = z + N(0, `variance`). Variance 0 is the noiseless channel."""

    variance: Array
    normals: ClassVar[int] = 1

    def __init__(self, variance: ArrayLike) -> None:
        self.variance = checks.non_negative("variance", variance)

    def draw(self, normals: Array, z: Array, weighted: bool) -> tuple[Array, None]:
        return z + root(self.variance) * normals[0], None

    def score(self, y: Array, mean: Array, variance: Array) -> Array:
        return (y - mean) / (variance + self.variance)

    def usable_variance(self, y: Array, mean: Array, variance: Array, at: At) -> Array:
        # Once V falls below the rounding error of y, a noiseless run would fall apart again.
        precision = jnp.finfo(mean.dtype)
        rounding = (8 * precision.eps) ** 2 * at.mean(y**2) + precision.tiny**0.75
        return jnp.maximum(variance, rounding)


class Sign(AbstractChannel):
    """y = sign(z)."""

    normals: ClassVar[int] = 0
    classifies: ClassVar[bool] = True

    def draw(self, normals: Array, z: Array, weighted: bool) -> tuple[Array, None]:
        return jnp.where(z < 0, -1, jnp.ones_like(z)), None

    def score(self, y: Array, mean: Array, variance: Array) -> Array:
        deviation = jnp.sqrt(variance)
        return y * mills_ratio(y * mean / deviation) / deviation

    def usable_variance(self, y: Array, mean: Array, variance: Array, at: At) -> Array:
        # Only rows within √V of the boundary say anything. Keep about ten there: with none the
        # precision drops to 0, and an exact estimate would be forgotten.
        variance = jnp.maximum(variance, at.mean(mean**2) * min(10 / at.rows.count, 0.1) ** 2)
        return jnp.where(variance == 0, 1, variance)  # A start from zero: signs have no scale.

    def test_error(self, cosine: Array, teacher_variance: Array) -> Array:
        return jnp.arctan2(root(1 - cosine**2), cosine) / jnp.pi
