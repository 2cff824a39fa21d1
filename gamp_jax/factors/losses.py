"""Losses on the observations, in the objective Σ loss(y, A w) + penalty(w)."""

from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.nn import sigmoid, softplus
from jaxtyping import Array

from gamp_jax.factors.base import AbstractLoss


class Square(AbstractLoss):
    """(y − z)²/2."""

    def value(self, y: Array, z: Array) -> Array:
        return (y - z) ** 2 / 2

    def score(self, y: Array, mean: Array, variance: Array) -> Array:
        return (y - mean) / (1 + variance)


class Logistic(AbstractLoss):
    """log(1 + exp(−y z)), for labels −1 and +1."""

    classifies: ClassVar[bool] = True

    def value(self, y: Array, z: Array) -> Array:
        return softplus(-y * z)

    def score(self, y: Array, mean: Array, variance: Array) -> Array:
        return y * _pull(y * mean, jnp.full_like(mean, variance))


@jax.custom_jvp
def _pull(margin: Array, variance: Array) -> Array:
    """σ(−t) at the root of t = `margin` + `variance` σ(−t)."""
    # The equation is concave for t > 0 and symmetric under t → −t, so reflect the root to that
    # side. Newton's method then rises to it from any lower bound, here one on Lambert's W.
    reflected = margin + variance / 2 < 0
    shift = jnp.where(reflected, -margin - variance, margin)
    scale = jnp.log(variance / 2)
    bound = jnp.where(scale - shift > 1, scale - jnp.log(jnp.maximum(scale - shift, 1)), shift)

    def newton(_: int, t: Array) -> Array:
        pull = sigmoid(-t)
        return t - (t - shift - variance * pull) / (1 + variance * pull * (1 - pull))

    t = lax.fori_loop(0, 6, newton, jnp.maximum(bound, 0))
    return sigmoid(jnp.where(reflected, t, -t))


@_pull.defjvp
def _(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    pull = _pull(*primals)
    curvature = pull * (1 - pull)
    slope = -curvature / (1 + primals[1] * curvature)
    return pull, slope * (tangents[0] + pull * tangents[1])
