"""A penalty with a weight for each coordinate, and a loss with one for each observation.

Where a vertex has several rows for each weight, as in state evolution, a weight covers a run of
consecutive rows.
"""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from gamp_jax._utils import checks
from gamp_jax._utils.numerics import by_row, divide, or_one
from gamp_jax.engine.structure import block_of_row
from gamp_jax.engine.vertex import At
from gamp_jax.factors.base import AbstractLoss, AbstractPenalty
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

    def row_weights(self) -> Array:
        return self.weights

    def value(self, weights: Array) -> Array:
        shares = _for_rows(self.weights, weights)
        return jnp.where(shares > 0, shares * self.penalty.value(weights), 0)

    def shrink(self, field: Array, precision: Array) -> Array:
        weights = _for_rows(self.weights, field)
        is_free = weights == 0
        shares = jnp.where(is_free, 1, weights)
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
        shares = _for_rows(self.weights, z)
        return jnp.where(shares > 0, shares * self.loss.value(y, z), 0)

    def score(self, y: Array, mean: Array, variance: Array) -> Array:
        weights = _for_rows(self.weights, mean)
        return weights * self.loss.score(y, mean, or_one(weights) * variance)

    def row_score(self, y: Array, mean: Array, variance: Array, at: At) -> Array:
        weights = _for_rows(self.weights, mean)
        variances = or_one(weights)[:, None] * variance.reshape(-1, *variance.shape[-2:])
        return weights * self.loss.row_score(y, mean, variances, at)

    def even_score(self, y: Array, mean: Array, variance: Array, at: At) -> Array:
        weights = _for_rows(self.weights, mean)
        return weights * self.loss.even_score(y, mean, or_one(weights[:, 0]) * variance, at)


def unweighted(factor: Any) -> tuple[Any, ArrayLike]:
    """Return the penalty or loss inside a weighted one and its weights, or else `factor` and 1."""
    if isinstance(factor, WeightedPenalty):
        return factor.penalty, factor.weights
    return (factor.loss, factor.weights) if isinstance(factor, WeightedLoss) else (factor, 1.0)


def _for_rows(weights: Array, like: Array) -> Array:
    """Return the weight of each row of `like`, ready to broadcast against its columns."""
    if len(like) > len(weights):
        weights = jnp.asarray(weights)[block_of_row(len(like), len(weights))]
    return by_row(weights, like)


def _checked(weights: ArrayLike) -> Array:
    values = checks.vector("weights", weights)
    checks.require("weights", values, lambda x: x >= 0, "zero or positive")
    return values
