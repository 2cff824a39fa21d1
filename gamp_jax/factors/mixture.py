"""This module holds the closed-form posterior that all mixtures of Gaussians and atoms share."""

import abc
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from gamp_jax._utils import checks
from gamp_jax._utils.numerics import safe_sqrt
from gamp_jax._utils.quadrature import Landmark, normal_log_density
from gamp_jax.factors.base import AbstractPrior, Number
from gamp_jax.factors.discrete import choose, log_total, normalise, pick

MOST_COMPONENTS = 64
"""A built-in mixture may have this many components, each of which is compiled separately."""


class Component(NamedTuple):
    """A mixture draws from N(`mean`, `variance`) with probability `weight`.

    Variance 0 is an atom.
    """

    weight: Number
    mean: Number
    variance: Number


class Tilted(NamedTuple):
    """A `Tilted` describes one component of a mixture times the tilt exp(B x − a x²/2)."""

    log: Array
    """This is the product's log-mass, up to a term that all components share."""
    shrink: Number
    """The tilt multiplies the component's variance by this factor, 1/(1 + a · variance)."""
    residual: Array
    """This is B − a times the component's tilted mean."""


def tilt(components: Sequence[Component], field: Array, precision: Array) -> list[Tilted]:
    """Return each of the `components` under the tilt exp(B x − a x²/2), whatever its weight."""
    widest = lax.stop_gradient(functools.reduce(jnp.maximum, [c.variance for c in components]))
    reference = 1 / (1 + precision * widest)
    tilted = []
    for _, mean, variance in components:
        is_atom = isinstance(variance, float) and variance == 0
        shrink = 1.0 if is_atom else 1 / (1 + precision * variance)
        offset = field - precision * mean
        # The log-evidence relative to that of N(0, widest). In this form no large terms cancel
        # at high precision, and none is singular at precision 0.
        quadratic = ((variance - widest) * shrink * offset) * (reference * offset)
        log = (quadratic + mean * reference * (offset + field)) / 2
        tilted.append(
            Tilted(log if is_atom else log + jnp.log(shrink) / 2, shrink, shrink * offset)
        )
    return tilted


def mixture_moments(components: Sequence[Component]) -> tuple[Array, Array]:
    """Return the mean and the variance of a mixture whose weights sum to 1."""
    mean = sum(c.weight * c.mean for c in components)
    # A sum of non-negative terms: E[x²] − mean² would cancel to nonsense in float32.
    variance = sum(c.weight * (c.variance + (c.mean - mean) ** 2) for c in components)
    return jnp.asarray(mean), jnp.asarray(variance)


def average(shares: Sequence[Array], values: Sequence[Number]) -> Array:
    """Return the weighted mean Σ_k `shares[k]` · `values[k]`, for shares that sum to 1."""
    return jnp.asarray(sum(share * value for share, value in zip(shares, values, strict=True)))


class AbstractMixturePrior(AbstractPrior):
    """Such a prior is a short list of Gaussians and atoms, and needs only `components`."""

    @abc.abstractmethod
    def components(self) -> list[Component]:
        """Return the weight, the mean and the variance of each component. The weights sum to 1."""

    def __check_init__(self) -> None:
        if type(self).__module__.startswith("gamp_jax."):  # Its constructor has checked.
            return
        weights, means, variances = zip(*self.components(), strict=True)
        name = f"{type(self).__name__}'s"
        checks.probabilities(f"{name} weights", weights)
        checks.finite(f"{name} means", means)
        for variance in variances:
            checks.non_negative(f"Each of {name} variances", variance)

    @property
    def normals(self) -> int:
        return 2

    def moments(self) -> tuple[Array, Array]:
        return mixture_moments(self.components())

    def non_zero_share(self) -> Array:
        is_zero = [(jnp.abs(c.mean) + c.variance == 0, c.weight) for c in self.components()]
        return 1 - jnp.asarray(sum(jnp.where(zero, weight, 0) for zero, weight in is_zero))

    def landmarks(self) -> list[Landmark]:
        return [Landmark(c.mean, c.variance) for c in self.components()]

    def posterior(self, field: Array, precision: Array) -> tuple[Array, Array]:
        parts = zip(self.components(), *self._tilt(field, precision), strict=True)
        return mixture_moments(
            [
                Component(s, c.mean + c.variance * t.residual, c.variance * t.shrink)
                for c, s, t in parts
            ]
        )

    def residual(self, field: Array, precision: Array) -> Array:
        shares, tilted = self._tilt(field, precision)
        return average(shares, [t.residual for t in tilted])

    def log_density(self, observed: Array, noise: Array) -> Array:
        components = self.components()
        logs = [normal_log_density(observed, c.mean, c.variance + noise) for c in components]
        return log_total([c.weight for c in components], logs)

    def draw(self, normals: Float[Array, "2 rows"], weighted: bool) -> tuple[Array, Array | None]:
        probabilities, means, variances = zip(*self.components(), strict=True)
        index, weights = choose(normals[1], probabilities, weighted)
        values = [m + safe_sqrt(v) * normals[0] for m, v in zip(means, variances, strict=True)]
        return pick(index, values, normals[0]), weights

    def _tilt(self, field: Array, precision: Array) -> tuple[list[Array], list[Tilted]]:
        """Return each component's posterior probability, and each component under the tilt."""
        components = self.components()
        tilted = tilt(components, field, precision)
        return normalise([c.weight for c in components], [t.log for t in tilted]), tilted
