"""This module places quadrature nodes for the fields that arrive at a vertex."""

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array

from gamp_jax._utils.quadrature import Landmark, legendre, panels
from gamp_jax.factors.base import AbstractChannel, AbstractPrior


def log_ratio_bounds(dtype: DTypeLike) -> tuple[float, float]:
    """Return the range of log(error/power) that `dtype` resolves.

    The lower end stands for exact recovery, and the upper end for no overlap with the truth.
    """
    return (-23.0, 9.0) if jnp.dtype(dtype).itemsize < 8 else (-40.0, 21.0)


def log_ratio(numerator: Array, denominator: Array) -> Array:
    """Return log(`numerator`/`denominator`), kept finite if either is 0."""
    tiny = jnp.finfo(numerator.dtype).tiny
    return jnp.log(jnp.maximum(numerator, tiny)) - jnp.log(jnp.maximum(denominator, tiny))


def resolvable_noise(precision: Array, power: Array) -> Array:
    """Return the noise variance 1/`precision`, clipped to what quadrature can resolve.

    Within that range the nodes around a signal of this `power` stay distinct in floating point.
    """
    rounding = jnp.finfo(power.dtype).eps
    return power / jnp.clip(precision * power, rounding**1.2, (30 * rounding) ** -2)


def observation_nodes(
    prior: AbstractPrior, noise: Array, split: int = 1
) -> tuple[Array, Array, Array]:
    """Return quadrature nodes for x + N(0, `noise`), where x is drawn from `prior`.

    The result holds the nodes, their probabilities, and the log-density at each. `split` multiplies
    the number of nodes.
    """
    marks = [Landmark(centre, variance + noise) for centre, variance in prior.landmarks()]
    nodes, weights = legendre(panels(marks, noise, fine=True), 8, split)
    logs = prior.log_density(nodes, noise)
    weights *= jnp.exp(logs)
    return nodes, weights / weights.sum(), logs


def mean_nodes(
    channel: AbstractChannel, power: Array, variance: Array, split: int = 1
) -> tuple[Array, Array]:
    """Return quadrature nodes for the mean ω ~ N(0, `power`), and their probabilities.

    The nodes crowd around the channel's kinks, which z ~ N(ω, `variance`) smooths. `split`
    multiplies their number.
    """
    marks = [Landmark(kink, variance + channel.blur()) for kink in channel.kinks() or [0.0]]
    reach = 8 * jnp.sqrt(power)
    edges = jnp.clip(panels([Landmark(0.0, power), *marks], power), -reach, reach)
    nodes, weights = legendre(edges, 7, split)
    weights *= jnp.exp(-(nodes**2) / (2 * power))
    return nodes, weights / weights.sum()
