"""These losses measure the misfit in the objective Σ loss(y, A w) + penalty(w)."""

from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.nn import sigmoid, softplus
from jaxtyping import Array, ArrayLike

from gamp_jax._utils import checks
from gamp_jax._utils.numerics import add_to_diagonal, divide, solve_rows, squared
from gamp_jax.engine.rules import Regularity
from gamp_jax.engine.vertex import At
from gamp_jax.factors.base import AbstractLoss, Number
from gamp_jax.factors.shortcuts import shortcut
from gamp_jax.ranges import Fraction, Positive


class Square(AbstractLoss):
    """The loss is |y − z|²/2, summed over any columns."""

    family: ClassVar = shortcut("gaussian")

    @shortcut
    def gaussian_noise(self) -> float:
        return 1.0

    @shortcut
    @property
    def is_additive(self) -> bool:
        return True

    @shortcut
    @property
    def attains_minimum(self) -> bool:
        return True

    @property
    def takes_complex(self) -> bool:
        return True

    @property
    def shapes(self) -> tuple[int, ...]:
        return (1, 2)

    def value(self, y: Array, z: Array) -> Array:
        return squared(y - z) / 2

    def score(self, y: Array, mean: Array, variance: Array) -> Array:
        return (y - mean) / (1 + variance)

    def row_score(self, y: Array, mean: Array, variance: Array, at: At) -> Array:
        return solve_rows(add_to_diagonal(variance, 1), y - mean)


class Huber(AbstractLoss):
    """The loss is quadratic in small residuals r = y − z, and linear in large ones.

    It is r²/2 for r within ±`delta`, and `delta` (|r| − `delta`/2) beyond.
    """

    delta: Positive
    regularity: ClassVar[Regularity] = "continuous"

    def __init__(self, delta: ArrayLike = 1.0) -> None:
        self.delta = checks.positive("delta", delta)

    @shortcut
    @property
    def is_additive(self) -> bool:
        return True

    @shortcut
    @property
    def attains_minimum(self) -> bool:
        return True

    def value(self, y: Array, z: Array) -> Array:
        inner = jnp.minimum(jnp.abs(y - z), self.delta)
        return inner * (jnp.abs(y - z) - inner / 2)

    def score(self, y: Array, mean: Array, variance: Array) -> Array:
        return _clipped(y - mean, 1 + variance, -self.delta, self.delta)


class AbstractKinked(AbstractLoss):
    """Such a loss is made of two lines, so all its curvature is at one kink.

    With V = 0 no row would meet the kink, so V is kept above a floor.
    """

    regularity: ClassVar[Regularity] = "continuous"

    def usable_variance(self, mean: Array, variance: Array, at: At) -> Array:
        # Keep about ten rows at the kink, or the precision is 0 and the run stands still.
        misfit = at.mean(jnp.abs(at.data - mean))
        share = jnp.minimum(10 / at.rows.resolution, 0.1)
        return jnp.maximum(variance, jnp.where(variance == 0, 2, share) * misfit)


class Quantile(AbstractKinked):
    """The loss is `level` · r for a residual r = y − z above 0, and (`level` − 1) r below."""

    level: Fraction

    def __init__(self, level: ArrayLike = 0.5) -> None:
        self.level = checks.number("level", level, lambda x: (x > 0) & (x < 1), "between 0 and 1")

    @shortcut
    @property
    def is_additive(self) -> bool:
        return True

    @shortcut
    @property
    def attains_minimum(self) -> bool:
        return True

    def value(self, y: Array, z: Array) -> Array:
        return jnp.maximum(self.level * (y - z), (self.level - 1) * (y - z))

    def score(self, y: Array, mean: Array, variance: Array) -> Array:
        return _clipped(y - mean, variance, self.level - 1, self.level)


class Hinge(AbstractKinked):
    """The loss is max(0, 1 − y z), for labels −1 and +1."""

    @property
    def classifies(self) -> bool:
        return True

    @shortcut
    @property
    def attains_minimum(self) -> bool:
        return True

    def value(self, y: Array, z: Array) -> Array:
        return jnp.maximum(1 - y * z, 0)

    def score(self, y: Array, mean: Array, variance: Array) -> Array:
        return y * _clipped(1 - y * mean, variance, 0.0, 1.0)


class Logistic(AbstractLoss):
    """The loss is log(1 + exp(−y z)), for labels −1 and +1."""

    family: ClassVar = shortcut("binomial")

    @property
    def classifies(self) -> bool:
        return True

    def value(self, y: Array, z: Array) -> Array:
        return softplus(-y * z)

    def score(self, y: Array, mean: Array, variance: Array) -> Array:
        return y * logistic_pull(y * mean, jnp.full_like(mean, variance))


class PoissonLoss(AbstractLoss):
    """The loss is exp(z) − y z, for y ≥ 0."""

    def encode(self, y: ArrayLike) -> Array:
        y = checks.finite("y", y)
        checks.require("y", y, lambda y: np.greater_equal(y, 0), "zero or positive")
        return y

    def value(self, y: Array, z: Array) -> Array:
        return jnp.exp(z) - y * z

    def score(self, y: Array, mean: Array, variance: Array) -> Array:
        variance = jnp.full_like(mean, variance)
        point = _poisson_point(mean + variance * y, variance)
        is_steep = variance * jnp.exp(point) > 1
        return jnp.where(
            is_steep, (point - mean) / jnp.where(is_steep, variance, 1), y - jnp.exp(point)
        )


def _clipped(residual: Array, scale: Array, low: Number, high: Number) -> Array:
    """Return `residual`/`scale` clipped between `low` and `high`, even where the scale is 0."""
    below, above = residual < low * scale, residual > high * scale
    inside = divide(jnp.where(below | above, 0, residual), scale)
    return jnp.where(below, low, jnp.where(above, high, inside))


@jax.custom_jvp
def _poisson_point(total: Array, variance: Array) -> Array:
    """Return the root p of p + `variance` exp(p) = `total`: the Poisson loss's proximal point.

    Newton's method falls to it from a close upper bound, so seven steps need no test of
    convergence. That makes it quicker, to compile and to run, than a library's root finder.
    """
    scale = jnp.log(jnp.maximum(variance, jnp.finfo(total.dtype).tiny))
    bound = jnp.where(total + scale > 1, jnp.log(jnp.maximum(total + scale, 1)) - scale, total)

    def newton(_: int, point: Array) -> Array:
        pull = variance * jnp.exp(point)
        return point - (point + pull - total) / (1 + pull)

    return lax.fori_loop(0, 7, newton, bound)


@_poisson_point.defjvp
def _(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    """Differentiate the root implicitly, through its equation p + V exp(p) = total."""
    point = _poisson_point(*primals)
    return point, (tangents[0] - jnp.exp(point) * tangents[1]) / (1 + primals[1] * jnp.exp(point))


@jax.custom_jvp
def logistic_pull(margin: Array, variance: Array) -> Array:
    """Return the logistic loss's score times y, given the `margin` y ω and the `variance` V.

    It is σ(−t) at the root of t = y ω + V σ(−t), for the sigmoid σ. Six Newton steps from a close
    bound need no test of convergence, which makes them quicker, to compile and to run, than a
    library's root finder.
    """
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


@logistic_pull.defjvp
def _(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    """Differentiate the score implicitly, through its equation t = y ω + V σ(−t)."""
    pull = logistic_pull(*primals)
    curvature = pull * (1 - pull)
    slope = -curvature / (1 + primals[1] * curvature)
    return pull, slope * (tangents[0] + pull * tangents[1])
