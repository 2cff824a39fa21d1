"""These wrappers give a penalty a weight for each coordinate, and a loss one for each row of y.

Where a vertex has several rows for each weight, as in state evolution, a weight covers a run of
consecutive rows.
"""

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from gamp_jax._utils import checks
from gamp_jax._utils.numerics import by_row, divide, or_one
from gamp_jax.engine.rules import Regularity
from gamp_jax.engine.vertex import At
from gamp_jax.ensembles.sides import block_of_row
from gamp_jax.factors.base import AbstractLoss, AbstractOutput, AbstractPenalty, RowShape
from gamp_jax.ranges import Positive


class WeightedPenalty(AbstractPenalty):
    """The penalty is Σ_j `weights[j]` · penalty(w_j).

    A coordinate of weight 0 is free, like an intercept.
    """

    penalty: AbstractPenalty
    weights: Positive

    def __init__(self, penalty: AbstractPenalty, weights: ArrayLike) -> None:
        checks.instance("penalty", penalty, AbstractPenalty, "a penalty")
        self.penalty, self.weights = penalty, _checked(weights)

    @property
    def takes_complex(self) -> bool:
        return self.penalty.takes_complex

    @property
    def joins_columns(self) -> bool:
        return self.penalty.joins_columns

    def row_weights(self) -> Array:
        return self.weights

    def unweighted(self) -> AbstractPenalty:
        return self.penalty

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
    """The total loss is Σ_i `weights[i]` · loss(y_i, z_i)."""

    loss: AbstractLoss
    weights: Positive

    def __init__(self, loss: AbstractLoss, weights: ArrayLike) -> None:
        checks.instance("loss", loss, AbstractLoss, "a loss")
        self.loss, self.weights = loss, _checked(weights)

    @property
    def regularity(self) -> Regularity:  # pyright: ignore[reportIncompatibleVariableOverride]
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

    @property
    def input_row_shape(self) -> RowShape | None:
        return self.loss.input_row_shape

    def output_row_shape(self, input_shape: RowShape) -> RowShape:
        return self.loss.output_row_shape(input_shape)

    @property
    def is_additive(self) -> bool:
        return self.loss.is_additive

    @property
    def ignores_common_shift(self) -> bool:
        return self.loss.ignores_common_shift

    def row_weights(self) -> Array:
        return self.weights

    def unweighted(self) -> AbstractOutput:
        return self.loss

    def encode(self, y: ArrayLike) -> Array:
        return self.loss.encode(y)

    def usable_variance(self, mean: Array, variance: Array, at: At) -> Array:
        return self.loss.usable_variance(mean, variance, at)

    def value(self, y: Array, z: Array) -> Array:
        terms = self.loss.value(y, z)
        shares = _for_rows(self.weights, terms)
        return jnp.where(shares > 0, shares * terms, 0)

    def score(self, y: Array, mean: Array, variance: Array) -> Array:
        weights = _for_rows(self.weights, mean)
        return weights * self.loss.score(y, mean, or_one(weights) * variance)

    def row_score(self, y: Array, mean: Array, variance: Array, at: At) -> Array:
        weights = _for_rows(self.weights, mean)
        variances = or_one(weights)[:, None] * variance.reshape(-1, *variance.shape[-2:])
        return weights * self.loss.message(y, mean, variances, at)

    def even_score(self, y: Array, mean: Array, variance: Array, at: At) -> Array:
        weights = _for_rows(self.weights, mean)
        return weights * self.loss.message(y, mean, or_one(weights[:, 0]) * variance, at)


def _for_rows(weights: Array, like: Array) -> Array:
    """Return the weight of each row of `like`, ready to broadcast against its columns."""
    if len(like) > len(weights):
        weights = jnp.asarray(weights)[block_of_row(len(like), len(weights))]
    return by_row(weights, like)


def _checked(weights: ArrayLike) -> Array:
    """Return a user's `weights` as a vector, or raise if any is negative or not finite."""
    values = checks.vector("weights", weights)
    checks.require("weights", values, lambda x: x >= 0, "zero or positive")
    return values
