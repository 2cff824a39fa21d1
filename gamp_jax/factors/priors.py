"""These priors are laws of a signal's coordinates, each of which is a real number."""

from typing import ClassVar

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from gamp_jax._utils import checks
from gamp_jax._utils.quadrature import Landmark, normal_log_density
from gamp_jax.factors import tails
from gamp_jax.factors.base import AbstractPrior
from gamp_jax.factors.discrete import log_total, normalise, uniform_from
from gamp_jax.factors.mixture import (
    MOST_COMPONENTS,
    AbstractMixturePrior,
    Component,
    mixture_moments,
)
from gamp_jax.factors.shortcuts import shortcut
from gamp_jax.ranges import Fraction, Location, Positive, Probabilities


class Gaussian(AbstractMixturePrior):
    """x is drawn from N(`mean`, `variance`)."""

    mean: Location
    variance: Positive
    is_gaussian: ClassVar[bool] = shortcut(True)
    is_log_concave: ClassVar[bool] = shortcut(True)

    def __init__(self, mean: ArrayLike = 0.0, variance: ArrayLike = 1.0) -> None:
        self.mean = checks.number("mean", mean)
        self.variance = checks.positive("variance", variance)

    def components(self) -> list[Component]:
        return [Component(1.0, self.mean, self.variance)]


class GaussBernoulli(AbstractMixturePrior):
    """x is drawn from N(`mean`, `variance`) with probability `rho`, and otherwise is 0."""

    rho: Fraction
    mean: Location
    variance: Positive

    def __init__(self, rho: ArrayLike, mean: ArrayLike = 0.0, variance: ArrayLike = 1.0) -> None:
        self.rho = checks.fraction("rho", rho)
        self.mean = checks.number("mean", mean)
        self.variance = checks.positive("variance", variance)

    def components(self) -> list[Component]:
        return [Component(1 - self.rho, 0.0, 0.0), Component(self.rho, self.mean, self.variance)]


class Rademacher(AbstractMixturePrior):
    """x is −1 or +1, with equal probability."""

    def components(self) -> list[Component]:
        return [Component(0.5, -1.0, 0.0), Component(0.5, 1.0, 0.0)]


class SparseRademacher(AbstractMixturePrior):
    """x is −1 or +1 with probability `rho`/2 each, and otherwise 0."""

    rho: Fraction

    def __init__(self, rho: ArrayLike) -> None:
        self.rho = checks.fraction("rho", rho)

    def components(self) -> list[Component]:
        signs = [Component(self.rho / 2, sign, 0.0) for sign in (-1.0, 1.0)]
        return [Component(1 - self.rho, 0.0, 0.0), *signs]


class GaussianMixture(AbstractMixturePrior):
    """x is drawn from N(`means[k]`, `variances[k]`) with probability `weights[k]`.

    Variance 0 is an atom.
    """

    weights: Probabilities
    means: Location
    variances: Positive

    def __init__(self, weights: ArrayLike, means: ArrayLike, variances: ArrayLike) -> None:
        self.weights = checks.probabilities("weights", weights)
        self.means = checks.vector("means", means, len(self.weights), MOST_COMPONENTS)
        self.variances = checks.vector("variances", variances, len(self.weights))
        checks.require("variances", self.variances, lambda x: x >= 0, "zero or positive")

    def components(self) -> list[Component]:
        return [Component(*c) for c in zip(self.weights, self.means, self.variances, strict=True)]


class SparseMixture(AbstractMixturePrior):
    """x is drawn from a mixture of Gaussians with probability `rho`, and otherwise is 0.

    The mixture is `GaussianMixture(weights, means, variances)`.
    """

    rho: Fraction
    slab: GaussianMixture

    def __init__(
        self, rho: ArrayLike, weights: ArrayLike, means: ArrayLike, variances: ArrayLike
    ) -> None:
        self.rho, self.slab = (
            checks.fraction("rho", rho),
            GaussianMixture(weights, means, variances),
        )

    def components(self) -> list[Component]:
        slab = [c._replace(weight=self.rho * c.weight) for c in self.slab.components()]
        return [Component(1 - self.rho, 0.0, 0.0), *slab]

    @shortcut
    def scaled(self, factor: float) -> "SparseMixture":
        slab = self.slab
        return SparseMixture(
            self.rho, slab.weights, slab.means * factor, slab.variances * factor**2
        )


class Discrete(AbstractMixturePrior):
    """x is `values[k]` with probability `probabilities[k]`. By default all are equally likely."""

    values: Location
    probabilities: Probabilities

    def __init__(self, values: ArrayLike, probabilities: ArrayLike | None = None) -> None:
        self.values = checks.vector("values", values, most=MOST_COMPONENTS)
        self.probabilities = checks.probabilities("probabilities", probabilities, len(self.values))

    def components(self) -> list[Component]:
        return [Component(p, x, 0.0) for p, x in zip(self.probabilities, self.values, strict=True)]


class AbstractExponentialSides(AbstractPrior):
    """Such a prior has a density ∝ exp(−|x|/`scale`) on one side of 0, or on both."""

    scale: Positive
    sides: ClassVar[tuple[int, ...]]
    """These are the signs that x may have."""

    def __init__(self, scale: ArrayLike = 1.0) -> None:
        self.scale = checks.positive("scale", scale)

    def landmarks(self) -> list[Landmark]:
        return [Landmark(0.0, 0.0), Landmark(0.0, 16 * self.scale**2)]

    def posterior(self, field: Array, precision: Array) -> tuple[Array, Array]:
        shares, cuts, deviation = self._tilt(field, precision)
        return mixture_moments(
            [
                Component(
                    s, side * deviation * tails.mean_gap(u), deviation**2 * tails.tail_variance(u)
                )
                for s, side, u in zip(shares, self.sides, cuts, strict=True)
            ]
        )

    def log_density(self, observed: Array, noise: Array) -> Array:
        deviation, logs = jnp.sqrt(noise), []
        for side in self.sides:
            u = side * observed / deviation - deviation / self.scale
            # The two forms are equal, and each is free of cancellation on its own side.
            inside = (noise / (2 * self.scale) - side * observed) / self.scale + tails.log_mass(u)
            outside = normal_log_density(observed / deviation, 0.0, 1.0) + tails.log_ratio(u)
            logs.append(jnp.where(u > 0, inside, outside))
        return log_total([1 / (len(logs) * self.scale)] * len(logs), logs)

    def _tilt(self, field: Array, precision: Array) -> tuple[list[Array], list[Array], Array]:
        """Return each side's posterior probability, each side's u, and the deviation 1/√a.

        On a side, the posterior of |x| is a Gaussian of that deviation, cut at 0. Its centre is u
        deviations above 0.
        """
        least = jnp.finfo(field.dtype).eps ** 1.5 / self.scale**2
        deviation = 1 / jnp.sqrt(jnp.maximum(precision, least))
        cuts = [(side * field - 1 / self.scale) * deviation for side in self.sides]
        return normalise([1.0] * len(cuts), [tails.log_ratio(u) for u in cuts]), cuts, deviation


class Laplace(AbstractExponentialSides):
    """x has the density exp(−|x|/`scale`)/(2 `scale`)."""

    sides: ClassVar[tuple[int, ...]] = (1, -1)
    is_log_concave: ClassVar[bool] = shortcut(True)

    def residual(self, field: Array, precision: Array) -> Array:
        (right, left), _, _ = self._tilt(field, precision)
        return (right - left) / self.scale

    def draw(self, normals: Array, weighted: bool) -> tuple[Array, None]:
        size = -tails.log_mass(-jnp.abs(normals[0])) - jnp.log(2.0)
        return self.scale * jnp.sign(normals[0]) * size, None


class Exponential(AbstractExponentialSides):
    """x has the density exp(−x/`scale`)/`scale` on x ≥ 0."""

    sides: ClassVar[tuple[int, ...]] = (1,)
    is_log_concave: ClassVar[bool] = shortcut(True)

    def draw(self, normals: Array, weighted: bool) -> tuple[Array, None]:
        return -self.scale * tails.log_mass(-normals[0]), None


class Uniform(AbstractPrior):
    """x is uniform between `low` and `high`."""

    low: Location
    high: Location
    is_log_concave: ClassVar[bool] = shortcut(True)

    def __init__(self, low: ArrayLike = -1.0, high: ArrayLike = 1.0) -> None:
        self.low, self.high = checks.number("low", low), checks.number("high", high)
        checks.positive("high − low", self.high - self.low)

    def moments(self) -> tuple[Array, Array]:
        return (self.low + self.high) / 2, (self.high - self.low) ** 2 / 12

    def landmarks(self) -> list[Landmark]:
        return [Landmark(self.low, 0.0), Landmark(self.high, 0.0)]

    def posterior(self, field: Array, precision: Array) -> tuple[Array, Array]:
        _, cut = tails.tilted_interval(self.low, self.high, field, precision)
        return cut.mean, cut.variance

    def log_density(self, observed: Array, noise: Array) -> Array:
        low, high = ((end - observed) / jnp.sqrt(noise) for end in (self.low, self.high))
        return tails.cut_normal(low, high).log_mass - jnp.log(self.high - self.low)

    def draw(self, normals: Array, weighted: bool) -> tuple[Array, None]:
        return self.low + (self.high - self.low) * uniform_from(normals[0]), None
