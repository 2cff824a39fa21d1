"""The closed form that every prior made of Gaussians and atoms shares."""

import abc
import functools
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from gamp_jax.factors.base import AbstractPrior
from gamp_jax.factors.discrete import choose, normalise, pick
from gamp_jax.numerics import root


class Component(NamedTuple):
    """N(`mean`, `variance`) with probability `weight`. Variance 0 is an atom."""

    weight: ArrayLike
    mean: ArrayLike
    variance: ArrayLike


class AbstractMixturePrior(AbstractPrior):
    normals: ClassVar[int] = 2

    @abc.abstractmethod
    def components(self) -> list[Component]: ...

    def moments(self) -> tuple[Array, Array]:
        return _mixture_moments(self.components())

    def posterior(self, field: Array, precision: Array) -> tuple[Array, Array]:
        components = self.components()
        widest = functools.reduce(jnp.maximum, [c.variance for c in components])
        widest = lax.stop_gradient(widest)
        reference = 1 / (1 + precision * widest)
        logs, tilted = [], []
        for _, mean, variance in components:
            is_atom = isinstance(variance, float) and variance == 0
            shrink = 1.0 if is_atom else 1 / (1 + precision * variance)
            offset = field - precision * mean
            # The log-evidence relative to that of N(0, widest). In this form no large terms cancel
            # at high precision, and none is singular at precision 0.
            quadratic = ((variance - widest) * shrink * offset) * (reference * offset)
            log = (quadratic + mean * reference * (offset + field)) / 2
            logs.append(log if is_atom else log + jnp.log(shrink) / 2)
            tilted.append((mean + variance * shrink * offset, variance * shrink))
        shares = normalise([c.weight for c in components], logs)
        return _mixture_moments([Component(s, *c) for s, c in zip(shares, tilted, strict=True)])

    def draw(self, normals: Float[Array, "2 rows"], weighted: bool) -> tuple[Array, Array | None]:
        probabilities, means, variances = zip(*self.components(), strict=True)
        index, weights = choose(normals[1], probabilities, weighted)
        values = [m + root(v) * normals[0] for m, v in zip(means, variances, strict=True)]
        return pick(index, values, normals[0]), weights


def _mixture_moments(components: list[Component]) -> tuple[Array, Array]:
    mean = sum(c.weight * c.mean for c in components)
    # A sum of non-negative terms: E[x²] − mean² would cancel to nonsense in float32.
    variance = sum(c.weight * (c.variance + (c.mean - mean) ** 2) for c in components)
    return jnp.asarray(mean), jnp.asarray(variance)
