"""A penalty with a weight for each coordinate, and a loss with one for each observation."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from gamp_jax import checks
from gamp_jax.engine.vertex import At
from gamp_jax.factors.base import AbstractLoss, AbstractPenalty
from gamp_jax.numerics import by_row, divide
from gamp_jax.ranges import Positive


class WeightedPenalty(AbstractPenalty):
    """Σ_j `weights[j]` · penalty(w_j). A coordinate of weight 0 is free, like an intercept."""

    penalty: AbstractPenalty
    weights: Positive

    def __init__(self, penalty: AbstractPenalty, weights: ArrayLike) -> None:
        checks.instance("penalty", penalty, AbstractPenalty, "a penalty")
        self.penalty, self.weights = penalty, _checked(weights)

    @property
    def takes_complex(self) -> bool:
        return self.penalty.takes_complex

    def value(self, weights: Array) -> Array:
        shares = by_row(self.weights, weights)
        return jnp.where(shares > 0, shares * self.penalty.value(weights), 0)

    def shrink(self, field: Array, precision: Array) -> Array:
        is_free = by_row(self.weights == 0, field)
        shares = jnp.where(is_free, 1, by_row(self.weights, field))
        shrunk = self.penalty.shrink(field / shares, precision / shares)
        return jnp.where(is_free, divide(field, precision), shrunk)


class WeightedLoss(AbstractLoss):
    """Σ_i `weights[i]` · loss(y_i, z_i)."""

    loss: AbstractLoss
    weights: Positive

    def __init__(self, loss: AbstractLoss, weights: ArrayLike) -> None:
        checks.instance("loss", loss, AbstractLoss, "a loss")
        self.loss, self.weights = loss, _checked(weights)

    @property
    def regularity(self) -> Any:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.loss.regularity

    @property
    def classifies(self) -> bool:
        return self.loss.classifies

    @property
    def takes_complex(self) -> bool:
        return self.loss.takes_complex

    @property
    def shapes(self) -> tuple[int, ...]:
        return self.loss.shapes

    def encode(self, y: Any) -> Array:
        return self.loss.encode(y)

    def usable_variance(self, mean: Array, variance: Array, at: At) -> Array:
        return self.loss.usable_variance(mean, variance, at)

    def value(self, y: Array, z: Array) -> Array:
        shares = by_row(self.weights, z)
        return jnp.where(shares > 0, shares * self.loss.value(y, z), 0)

    def score(self, y: Array, mean: Array, variance: Array) -> Array:
        return self.weights * self.loss.score(y, mean, self._stretch() * variance)

    def row_score(self, y: Array, mean: Array, variance: Array, at: At) -> Array:
        variances = self._stretch()[:, None, None] * variance.reshape(-1, *variance.shape[-2:])
        return self.weights[:, None] * self.loss.row_score(y, mean, variances, at)

    def even_score(self, y: Array, mean: Array, variance: Array, at: At) -> Array:
        return self.weights[:, None] * self.loss.even_score(y, mean, self._stretch() * variance, at)

    def _stretch(self) -> Array:
        return jnp.where(self.weights > 0, self.weights, 1)


def _checked(weights: ArrayLike) -> Array:
    values = checks.vector("weights", weights)
    checks.require("weights", values, lambda x: x >= 0, "zero or positive")
    return values
