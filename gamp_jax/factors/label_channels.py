"""These channels have finitely many outcomes, such as labels or a quantiser's levels."""

import abc
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.nn import log_sigmoid, sigmoid
from jaxtyping import Array, ArrayLike

from gamp_jax._utils import checks
from gamp_jax._utils.numerics import safe_sqrt
from gamp_jax._utils.quadrature import Landmark, legendre, normal_log_density, panels
from gamp_jax.autodiff.discontinuities import noise_deviation, sampled
from gamp_jax.engine.vertex import At
from gamp_jax.factors import tails
from gamp_jax.factors.base import AbstractChannel, AbstractLayer, Number
from gamp_jax.factors.discrete import choose, log_total, normalise
from gamp_jax.factors.integration import integrate_likelihood
from gamp_jax.factors.losses import logistic_pull
from gamp_jax.factors.mixture import Component, average, mixture_moments, tilt
from gamp_jax.factors.shortcuts import shortcut
from gamp_jax.ranges import Increasing, Positive

_MOST_LEVELS = 256
"""A quantiser may have this many levels, which is 8 bits."""
_TEACHER_ONLY = "Softmax is a teacher only: fit it with loss=losses.CrossEntropy()."


class AbstractFinite(AbstractLayer):
    """Such a channel has finitely many outcomes, and can be a hidden layer.

    A subclass gives `levels`, `log_evidence` and `score`. The rest follows by summing over
    outcomes.
    """

    has_finite_outcomes: ClassVar[bool] = True

    @abc.abstractmethod
    def levels(self) -> list[Number]:
        """Return the values that y can take."""

    def usable_variance(self, mean: Array, variance: Array, at: At) -> Array:
        # Only rows within √V of a boundary say anything. Keep about ten there: with none the
        # precision drops to 0, and an exact estimate would be forgotten.
        share = jnp.minimum(10 / (at.rows.resolution * len(self.kinks())), 0.1)
        variance = jnp.maximum(variance, at.mean(mean**2) * share**2)
        return jnp.where(variance == 0, 1, variance)  # A start from zero: labels have no scale.

    def layer(
        self, field: Array, precision: Array, mean: Array, variance: Array
    ) -> tuple[Array, Array, Array]:
        levels = [jnp.full_like(mean, level) for level in self.levels()]
        tilted = tilt([Component(1.0, level, 0.0) for level in self.levels()], field, precision)
        logs = [
            t.log + self.log_evidence(y, mean, variance)
            for t, y in zip(tilted, levels, strict=True)
        ]
        shares = normalise([1.0] * len(logs), logs)
        moments = mixture_moments(
            [Component(s, y, 0.0) for s, y in zip(shares, levels, strict=True)]
        )
        return *moments, average(shares, [self.score(y, mean, variance) for y in levels])

    def log_density(self, observed: Array, noise: Array, mean: Array, variance: Array) -> Array:
        logs = [
            normal_log_density(observed, y, noise)
            + self.log_evidence(jnp.full_like(mean, y), mean, variance)
            for y in self.levels()
        ]
        return log_total([1.0] * len(logs), logs)

    def landmarks(self, mean: Array, variance: Array) -> list[Landmark]:
        return [Landmark(level, 0.0) for level in self.levels()]

    def outcomes(self, mean: Array, variance: Array, split: int) -> tuple[Array, Array]:
        y = jnp.tile(jnp.array(self.levels(), mean.dtype), (len(mean), 1))
        return y, jnp.exp(self.log_evidence(y, mean[:, None], variance))


class AbstractBinary(AbstractFinite):
    """Such a channel gives y = −1 or +1, with P(y | z) = F(y z) for some function F."""

    @property
    def classifies(self) -> bool:
        return True

    def levels(self) -> list[Number]:
        return [-1.0, 1.0]

    def kinks(self) -> list[Number]:
        return [0.0]

    def _toss(self, normals: Array, chance: Array, weighted: bool) -> tuple[Array, Array | None]:
        """Return labels that are +1 with probability `chance`, and their weights if `weighted`."""
        index, weights = choose(normals[0], [1 - chance, chance], weighted)
        return (2 * index - 1).astype(chance.dtype), weights


class Probit(AbstractBinary):
    """The observation is y = sign(z + N(0, `variance`))."""

    variance: Positive

    def __init__(self, variance: ArrayLike) -> None:
        self.variance = checks.non_negative("variance", variance)

    def blur(self) -> Number:
        return self.variance

    def draw(self, normals: Array, z: Array, weighted: bool) -> tuple[Array, Array | None]:
        scale = noise_deviation(self.variance) + jnp.finfo(z.dtype).tiny ** 0.25
        return self._toss(normals, jnp.exp(tails.log_mass(z / scale)), weighted)

    def log_evidence(self, y: Array, mean: Array, variance: Array) -> Array:
        return tails.log_mass(y * mean / jnp.sqrt(variance + self.variance))

    def score(self, y: Array, mean: Array, variance: Array) -> Array:
        deviation = jnp.sqrt(variance + self.variance)
        return y * tails.mills_ratio(y * mean / deviation) / deviation

    def test_error(self, cosine: Array, power: Array) -> Array:
        cosine *= jnp.sqrt(power / (power + self.variance))
        return jnp.arctan2(safe_sqrt(1 - cosine**2), cosine) / jnp.pi

    def noise_entropy(self, power: Array) -> Array:
        return jnp.where(self.variance > 0, super().noise_entropy(power), 0)


class Sign(Probit):
    """The observation is y = sign(z)."""

    def __init__(self) -> None:
        self.variance = 0.0  # pyright: ignore[reportAttributeAccessIssue]  Not a parameter.

    @property
    def normals(self) -> int:
        return 0

    def draw(self, normals: Array, z: Array, weighted: bool) -> tuple[Array, None]:
        return jnp.where(sampled("a sign", z) < 0, -1, jnp.ones_like(z)), None


class Logit(AbstractBinary):
    """The observation is y = +1 with probability 1/(1 + exp(−z)), and otherwise −1."""

    def blur(self) -> Number:
        return 4.0

    def draw(self, normals: Array, z: Array, weighted: bool) -> tuple[Array, Array | None]:
        return self._toss(normals, sigmoid(z), weighted)

    def log_evidence(self, y: Array, mean: Array, variance: Array) -> Array:
        return self._integrate(y * mean, variance)[0]

    def score(self, y: Array, mean: Array, variance: Array) -> Array:
        return y * self._integrate(y * mean, variance)[1]

    def test_error(self, cosine: Array, power: Array) -> Array:
        slope = cosine / jnp.sqrt(power * jnp.maximum(1 - cosine**2, 1e-12))
        marks = [Landmark(0.0, v) for v in (power, 9.0, 1 / (slope**2 + 1 / power))]
        z, weights = legendre(jax.lax.stop_gradient(panels(marks, power)), 8)
        logs = normal_log_density(z, 0.0, power) + log_sigmoid(z) + tails.log_mass(-slope * z)
        return 2 * jnp.sum(weights * jnp.exp(logs))

    def _integrate(self, margin: Array, variance: Array) -> tuple[Array, Array]:
        """Return the log-evidence and the score of the label +1, for z ~ N(`margin`, V)."""
        # A log-concave likelihood only narrows the Gaussian. Panels also meet around its bend.
        variance = jnp.broadcast_to(variance, margin.shape)
        deviation = jnp.sqrt(variance)
        mode = deviation * logistic_pull(margin, variance)
        bends = [jnp.clip((z - margin) / deviation - mode, -7, 7) for z in (-8, -2, 2, 8)]
        edges = [jnp.full_like(mode, t) for t in (-7, -2.5, 2.5, 7)] + bends
        edges = mode[..., None] + jnp.sort(jnp.stack(edges, axis=-1), axis=-1)
        return integrate_likelihood(log_sigmoid, margin, variance, edges, order=9)


class Quantiser(AbstractFinite):
    """The observation is the level of the bin in which z + N(0, `variance`) falls.

    y is `levels[k]` between `thresholds[k − 1]` and `thresholds[k]`. There is one more level than
    thresholds, and both increase. Levels default to 0, 1, 2, …
    """

    thresholds: Increasing
    values: Increasing
    variance: Positive

    def __init__(
        self, thresholds: ArrayLike, levels: ArrayLike | None = None, variance: ArrayLike = 0.0
    ) -> None:
        self.thresholds = checks.increasing("thresholds", thresholds, _MOST_LEVELS - 1)
        count = len(self.thresholds) + 1
        checks.count("The number of thresholds", count - 1)
        levels = checks.vector("levels", np.arange(count) if levels is None else levels, count)
        self.values = checks.increasing("levels", levels, _MOST_LEVELS)
        self.variance = checks.non_negative("variance", variance)

    def blur(self) -> Number:
        return self.variance

    def levels(self) -> list[Number]:
        return list(self.values)

    def kinks(self) -> list[Number]:
        return list(self.thresholds)

    def encode(self, y: ArrayLike) -> Array:
        y = checks.finite("y", y)
        if not checks.is_traced(self.values):
            levels = np.asarray(self.values)
            near = 1e-4 * np.diff(levels).min()
            checks.require(
                "y",
                y,
                lambda y: np.abs(y[..., None] - levels).min(axis=-1) <= near,
                "one of the quantiser's levels",
            )
        return y

    def draw(self, normals: Array, z: Array, weighted: bool) -> tuple[Array, None]:
        noisy = z + noise_deviation(self.variance) * normals[0]
        thresholds, noisy = sampled("a quantiser's level", (self.thresholds, noisy))
        return self.values[jnp.searchsorted(thresholds, noisy, method="compare_all")], None

    def log_evidence(self, y: Array, mean: Array, variance: Array) -> Array:
        return self._cut(y, mean, variance).log_mass

    def score(self, y: Array, mean: Array, variance: Array) -> Array:
        return self._cut(y, mean, variance).mean / jnp.sqrt(variance + self.variance)

    def noise_entropy(self, power: Array) -> Array:
        return jnp.where(self.variance > 0, super().noise_entropy(power), 0)

    def _cut(self, y: Array, mean: Array, variance: Array) -> tails.Cut:
        """Return the mass and the moments of the noisy z within the bin of y, in standard units."""
        middles = (self.values[1:] + self.values[:-1]) / 2
        index = jnp.searchsorted(middles, y, method="compare_all")
        ends, deviation = jnp.pad(self.thresholds, 1), jnp.sqrt(variance + self.variance)
        low, high = ((ends[index + side] - mean) / deviation for side in (0, 1))
        # An open end is as good as one 20 deviations further out.
        return tails.cut_normal(
            jnp.where(index == 0, jnp.minimum(high, 0) * 2 - 20, low),
            jnp.where(index == len(middles), jnp.maximum(low, 0) * 2 + 20, high),
        )


class Softmax(AbstractChannel):
    """The observation is a one-hot row, for a class drawn from the softmax of z's q columns.

    Class k has probability ∝ exp(z_k/`temperature`), and temperature 0 takes the largest. This
    channel is a teacher only: fit it with `losses.CrossEntropy()`.
    """

    temperature: Positive
    teacher_only: ClassVar[str | None] = shortcut(_TEACHER_ONLY)

    def __init__(self, temperature: ArrayLike = 1.0) -> None:
        self.temperature = checks.non_negative("temperature", temperature)

    @property
    def classifies(self) -> bool:
        return True

    @property
    def shapes(self) -> tuple[int, ...]:
        return (2,)

    def draw(self, normals: Array, z: Array, weighted: bool) -> tuple[Array, None]:
        gumbel = -jnp.log(-tails.log_mass(jnp.minimum(normals.T, 5)))
        label = jnp.argmax(sampled("a class", z + self.temperature * gumbel), axis=1)
        return jax.nn.one_hot(label, z.shape[1], dtype=z.dtype), None

    def score(self, y: Array, mean: Array, variance: Array) -> Array:
        raise TypeError(_TEACHER_ONLY)

    def log_evidence(self, y: Array, mean: Array, variance: Array) -> Array:
        raise TypeError(_TEACHER_ONLY)

    def outcomes(self, mean: Array, variance: Array, split: int) -> tuple[Array, Array]:
        raise TypeError(_TEACHER_ONLY)
