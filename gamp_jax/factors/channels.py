"""These channels add noise to z, or hide some of another channel's observations."""

import abc
from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jax.scipy.special import entr
from jaxtyping import Array, ArrayLike

from gamp_jax._utils import checks
from gamp_jax._utils.numerics import add_to_diagonal, invertible, solve_rows, squared
from gamp_jax._utils.quadrature import Landmark
from gamp_jax.autodiff.discontinuities import noise_deviation, without_gradient
from gamp_jax.engine.vertex import At
from gamp_jax.factors import priors
from gamp_jax.factors.base import (
    AbstractChannel,
    AbstractLayer,
    AbstractPrior,
    Number,
    check_accepts,
)
from gamp_jax.factors.discrete import choose
from gamp_jax.factors.mixture import AbstractMixturePrior, Component
from gamp_jax.factors.shortcuts import shortcut
from gamp_jax.ranges import Fraction, Positive


class _Noise(AbstractMixturePrior):
    """A channel's noise is the mixture of the Gaussians in `parts`."""

    parts: list[Component]

    def components(self) -> list[Component]:
        return self.parts


class AbstractAdditive(AbstractLayer):
    """An additive channel gives y = z + noise, where the noise has the law of a prior."""

    @abc.abstractmethod
    def noise(self) -> AbstractPrior:
        """Return the law of the noise y − z."""

    @property
    def is_additive(self) -> bool:
        return True

    def draw(self, normals: Array, z: Array, weighted: bool) -> tuple[Array, Array | None]:
        noise, weights = self.noise().draw(normals, weighted)
        return z + noise, weights

    def score(self, y: Array, mean: Array, variance: Array) -> Array:
        return self.noise().residual((y - mean) / variance, 1 / variance)

    def layer(
        self, field: Array, precision: Array, mean: Array, variance: Array
    ) -> tuple[Array, Array, Array]:
        shrink = 1 / (1 + precision * variance)
        on_noise = shrink * (field - precision * mean), shrink * precision
        score, (noise, spread) = self.noise().residual(*on_noise), self.noise().posterior(*on_noise)
        return mean + variance * score + noise, shrink * (variance + shrink * spread), score

    def log_density(self, observed: Array, noise: Array, mean: Array, variance: Array) -> Array:
        return self.noise().log_density(observed - mean, variance + noise)

    def log_evidence(self, y: Array, mean: Array, variance: Array) -> Array:
        return self.noise().log_density(y - mean, variance)

    def landmarks(self, mean: Array, variance: Array) -> list[Landmark]:
        return [Landmark(mean + c, variance + v) for c, v in self.noise().landmarks()]

    def outcomes(self, mean: Array, variance: Array, split: int) -> tuple[Array, Array]:
        # The law of y − ω is the same in every row.
        zero = jnp.zeros(1, mean.dtype)
        nodes, weights, _ = self.blurred_outcomes(zero[0], zero, variance, split)
        return mean[:, None] + nodes, jnp.broadcast_to(weights, (len(mean), weights.size))

    def entropy(self, mean: Array, variance: Array) -> Array:
        return jnp.full_like(mean, super().entropy(jnp.zeros(1, mean.dtype), variance)[0])

    def noise_entropy(self, power: Array) -> Array:
        return self.entropy(power[None], jnp.finfo(power.dtype).eps * self.noise().moments()[1])[0]


class Gaussian(AbstractAdditive):
    """The observation is y = z + N(0, `variance`). Variance 0 is the noiseless channel."""

    variance: Positive

    def __init__(self, variance: ArrayLike) -> None:
        self.variance = checks.non_negative("variance", variance)

    @shortcut
    def gaussian_noise(self) -> Array:
        return self.variance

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

    def noise(self) -> AbstractPrior:
        return _Noise([Component(1.0, 0.0, self.variance)])

    def draw(self, normals: Array, z: Array, weighted: bool) -> tuple[Array, None]:
        return z + noise_deviation(self.variance) * normals.T.reshape(z.shape), None

    def score(self, y: Array, mean: Array, variance: Array) -> Array:
        return (y - mean) / (variance + self.variance)

    def log_evidence(self, y: Array, mean: Array, variance: Array) -> Array:
        if not jnp.iscomplexobj(mean):
            return super().log_evidence(y, mean, variance)
        total = variance + self.variance
        return -squared(y - mean) / total - jnp.log(jnp.pi * total)

    def row_score(self, y: Array, mean: Array, variance: Array, at: At) -> Array:
        total = add_to_diagonal(variance, self.variance + self.rounding(mean, at))
        return solve_rows(invertible(total), y - mean)

    def noise_entropy(self, power: Array) -> Array:
        return jnp.log(2 * jnp.pi * jnp.e * self.variance) / 2


class Linear(Gaussian):
    """The observation is y = z, with no noise."""

    def __init__(self) -> None:
        self.variance = 0.0  # pyright: ignore[reportAttributeAccessIssue]  Not a parameter.


class Laplace(AbstractAdditive):
    """The observation is y = z + e, where the noise e has density exp(−|e|/`scale`)/(2 `scale`)."""

    law: priors.Laplace

    def __init__(self, scale: ArrayLike) -> None:
        self.law = priors.Laplace(checks.positive("scale", scale))

    def noise(self) -> AbstractPrior:
        return self.law


class Outliers(AbstractAdditive):
    """The observation is z plus Gaussian noise, which at times is much larger than usual.

    With probability `rate`, y = z + N(0, `outlier_variance`). Otherwise y = z + N(0, `variance`).
    """

    rate: Fraction
    variance: Positive
    outlier_variance: Positive

    def __init__(self, rate: ArrayLike, variance: ArrayLike, outlier_variance: ArrayLike) -> None:
        self.rate = checks.rate("rate", rate)
        self.variance = checks.non_negative("variance", variance)
        self.outlier_variance = checks.positive("outlier_variance", outlier_variance)

    @property
    def normals(self) -> int:
        return 2

    def noise(self) -> AbstractPrior:
        usual = Component(1 - self.rate, 0.0, self.variance)
        return _Noise([usual, Component(self.rate, 0.0, self.outlier_variance)])

    def noise_entropy(self, power: Array) -> Array:
        sharp = jnp.finfo(power.dtype).eps * jnp.minimum(self.variance, self.outlier_variance)
        return jnp.where(sharp > 0, self.entropy(power[None], sharp)[0], -jnp.inf)


class Missing(AbstractChannel):
    """The observation comes from `channel`, but is replaced by NaN with probability `rate`.

    For data in hand the rate plays no part: a NaN in y is a missing entry.
    """

    channel: AbstractChannel
    rate: Fraction
    allows_missing: ClassVar[bool] = True

    def __init__(self, channel: AbstractChannel, rate: ArrayLike = 0.0) -> None:
        checks.instance("channel", channel, AbstractChannel, "a channel")
        check_accepts(channel, ())
        self.channel, self.rate = channel, checks.rate("rate", rate)

    @property
    def normals(self) -> int:
        return self.channel.normals + 1

    @property
    def may_be_even(self) -> bool:
        return self.channel.may_be_even

    @property
    def is_additive(self) -> bool:
        return self.channel.is_additive

    def blur(self) -> Number:
        return self.channel.blur()

    def kinks(self) -> list[Number]:
        return self.channel.kinks()

    def encode(self, y: ArrayLike) -> Array:
        y = checks.real_array("y", y)
        if not checks.is_traced(y) and not (missing := np.isnan(y)).all():
            self.channel.encode(np.where(missing, np.nanmax(y), y))
        return y

    def draw(self, normals: Array, z: Array, weighted: bool) -> tuple[Array, Array | None]:
        y, weights = self.channel.draw(normals[1:], z, weighted)
        hidden, more = choose(normals[0], [1 - self.rate, self.rate], weighted)
        if more is not None and weights is not None:
            more = more * weights
        return jnp.where(hidden == 1, jnp.nan, y), more

    def usable_variance(self, mean: Array, variance: Array, at: At) -> Array:
        return self.channel.usable_variance(mean, variance, at)

    def score(self, y: Array, mean: Array, variance: Array) -> Array:
        return jnp.where(jnp.isnan(y), 0, self.channel.score(self._filled(y), mean, variance))

    def log_evidence(self, y: Array, mean: Array, variance: Array) -> Array:
        seen = jnp.log1p(-self.rate) + self.channel.log_evidence(self._filled(y), mean, variance)
        return jnp.where(jnp.isnan(y), jnp.log(self.rate), seen)

    def outcomes(self, mean: Array, variance: Array, split: int) -> tuple[Array, Array]:
        y, weights = self.channel.outcomes(mean, variance, split)
        first = (0, 0), (1, 0)
        y = jnp.pad(y, first, constant_values=jnp.nan)
        return y, jnp.pad((1 - self.rate) * weights, first, constant_values=self.rate)

    def noise_entropy(self, power: Array) -> Array:
        coin = entr(self.rate) + entr(1 - self.rate)
        return coin + (1 - self.rate) * self.channel.noise_entropy(power)

    def _filled(self, y: Array) -> Array:
        """Return y with each NaN replaced by a value that the inner channel can explain."""
        zeros = jnp.zeros((self.channel.normals, 1), y.dtype)
        typical = without_gradient(lambda: self.channel.draw(zeros, jnp.ones(1, y.dtype), False))
        return jnp.where(jnp.isnan(y), typical[0][0], y)
