"""These penalties are the regularisers in the objective Σ loss(y, A w) + penalty(w)."""

from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from gamp_jax._utils import checks
from gamp_jax._utils.numerics import divide, safe_sqrt, squared
from gamp_jax.engine.rules import Regularity
from gamp_jax.factors.base import AbstractPenalty
from gamp_jax.factors.shortcuts import shortcut
from gamp_jax.ranges import Location, Positive


def soft_threshold(field: Array, threshold: Array) -> Array:
    """Return sign(B) max(|B| − `threshold`, 0) for the field B. A complex B keeps its phase."""
    if jnp.iscomplexobj(field):
        size = safe_sqrt(squared(field))
        return field * jnp.where(threshold == 0, 1, divide(soft_threshold(size, threshold), size))
    return jnp.where(jnp.abs(field) < threshold, 0, field - jnp.sign(field) * threshold)


class AbstractScaled(AbstractPenalty):
    """Such a penalty has one parameter, its strength `lam`, which is zero or positive."""

    lam: Positive

    def __init__(self, lam: ArrayLike) -> None:
        self.lam = checks.non_negative("lam", lam)


class L1(AbstractScaled):
    """The penalty is `lam` · ‖w‖₁, as in the LASSO."""

    is_norm: ClassVar[bool] = shortcut(True)

    @property
    def takes_complex(self) -> bool:
        return True

    def value(self, weights: Array) -> Array:
        return self.lam * jnp.abs(weights)

    def strengthened(self, slope: Array, size: Array) -> AbstractPenalty:
        return eqx.tree_at(lambda penalty: penalty.lam, self, self.lam + slope)

    @shortcut
    def elastic_net(self) -> tuple[Array, float]:
        return self.lam, 0.0

    def shrink(self, field: Array, precision: Array) -> Array:
        return divide(soft_threshold(field, self.lam), precision)


class L2(AbstractScaled):
    """The penalty is `lam`/2 · ‖w‖², as in ridge regression."""

    regularity: ClassVar[Regularity] = shortcut("smooth")
    is_norm: ClassVar[bool] = shortcut(True)

    @property
    def takes_complex(self) -> bool:
        return True

    def value(self, weights: Array) -> Array:
        return self.lam * squared(weights) / 2

    def strengthened(self, slope: Array, size: Array) -> AbstractPenalty:
        return eqx.tree_at(lambda penalty: penalty.lam, self, self.lam + slope / size)

    @shortcut
    def elastic_net(self) -> tuple[float, Array]:
        return 0.0, self.lam

    @shortcut
    def curvature(self) -> Array:
        return self.lam

    def shrink(self, field: Array, precision: Array) -> Array:
        return divide(field, precision + self.lam)


class GroupL1(AbstractScaled):
    """The penalty is `lam` times the sum of the Euclidean norms of the rows of w.

    For a vector it is `L1`.
    """

    is_norm: ClassVar[bool] = shortcut(True)

    @property
    def joins_columns(self) -> bool:
        return True

    def strengthened(self, slope: Array, size: Array) -> AbstractPenalty:
        return eqx.tree_at(lambda penalty: penalty.lam, self, self.lam + slope)

    def value(self, weights: Array) -> Array:
        return self.lam * _row_norms(weights)

    def shrink(self, field: Array, precision: Array) -> Array:
        norms = _row_norms(field)
        return divide(field * divide(soft_threshold(norms, self.lam), norms), precision)


class ElasticNet(AbstractPenalty):
    """The penalty is `l1` · ‖w‖₁ + `l2`/2 · ‖w‖²."""

    l1: Positive
    l2: Positive
    is_norm: ClassVar[bool] = shortcut(True)

    def __init__(self, l1: ArrayLike, l2: ArrayLike) -> None:
        self.l1, self.l2 = checks.non_negative("l1", l1), checks.non_negative("l2", l2)

    @property
    def takes_complex(self) -> bool:
        return True

    def value(self, weights: Array) -> Array:
        return self.l1 * jnp.abs(weights) + self.l2 * squared(weights) / 2

    def strengthened(self, slope: Array, size: Array) -> AbstractPenalty:
        return eqx.tree_at(lambda penalty: penalty.l2, self, self.l2 + slope / size)

    @shortcut
    def elastic_net(self) -> tuple[Array, Array]:
        return self.l1, self.l2

    def shrink(self, field: Array, precision: Array) -> Array:
        return divide(soft_threshold(field, self.l1), precision + self.l2)


class NonNegative(AbstractScaled):
    """The penalty is `lam` · ‖w‖₁, under the constraint w ≥ 0."""

    def __init__(self, lam: ArrayLike = 0.0) -> None:
        super().__init__(lam)

    def value(self, weights: Array) -> Array:
        return jnp.where(weights < 0, jnp.inf, self.lam * weights)

    def shrink(self, field: Array, precision: Array) -> Array:
        return divide(jnp.where(field < self.lam, 0, field - self.lam), precision)


class Box(AbstractPenalty):
    """The weights are constrained to `low` ≤ w ≤ `high`, and are free within those bounds."""

    low: Location
    high: Location

    def __init__(self, low: ArrayLike, high: ArrayLike) -> None:
        self.low, self.high = checks.number("low", low), checks.number("high", high)
        checks.positive("high − low", self.high - self.low)

    def value(self, weights: Array) -> Array:
        return jnp.where((weights < self.low) | (weights > self.high), jnp.inf, 0 * weights)

    def shrink(self, field: Array, precision: Array) -> Array:
        below, above = field < precision * self.low, field > precision * self.high
        inside = divide(jnp.where(below | above, 0, field), precision)
        inside = jnp.where(precision == 0, jnp.clip(inside, self.low, self.high), inside)
        return jnp.where(below, self.low, jnp.where(above, self.high, inside))


def _row_norms(weights: Array) -> Array:
    """Return the Euclidean norm of each row, as a column, or for a vector each entry's size."""
    if weights.ndim < 2:
        return jnp.abs(weights)
    return safe_sqrt(jnp.sum(weights**2, axis=1, keepdims=True))
