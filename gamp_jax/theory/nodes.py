"""Quadrature nodes for the fields that arrive at a vertex."""

import jax.numpy as jnp
from jaxtyping import Array

from gamp_jax._utils.quadrature import Landmark, legendre, panels
from gamp_jax.factors.base import AbstractChannel, AbstractPrior


def log_ratio_bounds(dtype: jnp.dtype) -> tuple[float, float]:
    """The range of log(error/power) that the precision resolves: exact recovery, and none."""
    return (-23.0, 9.0) if jnp.dtype(dtype).itemsize < 8 else (-40.0, 21.0)


def log_ratio(numerator: Array, denominator: Array) -> Array:
    tiny = jnp.finfo(numerator.dtype).tiny
    return jnp.log(jnp.maximum(numerator, tiny)) - jnp.log(jnp.maximum(denominator, tiny))


def resolvable_noise(precision: Array, power: Array) -> Array:
    """1/`precision`, within the range in which nodes around a signal of this power are distinct."""
    rounding = jnp.finfo(power.dtype).eps
    return power / jnp.clip(precision * power, rounding**1.2, (30 * rounding) ** -2)


def observation_nodes(
    prior: AbstractPrior, noise: Array, split: int = 1
) -> tuple[Array, Array, Array]:
    """Nodes for x + N(0, `noise`), their probabilities, and the log-density at each."""
    marks = [Landmark(centre, variance + noise) for centre, variance in prior.landmarks()]
    nodes, weights = legendre(panels(marks, noise, fine=True), 8, split)
    logs = prior.log_density(nodes, noise)
    weights *= jnp.exp(logs)
    return nodes, weights / weights.sum(), logs


def mean_nodes(
    channel: AbstractChannel, power: Array, variance: Array, split: int = 1
) -> tuple[Array, Array]:
    """Nodes for ω ~ N(0, `power`) and their probabilities, when z ~ N(ω, `variance`)."""
    marks = [Landmark(kink, variance + channel.blur()) for kink in channel.kinks() or [0.0]]
    reach = 8 * jnp.sqrt(power)
    edges = jnp.clip(panels([Landmark(0.0, power), *marks], power), -reach, reach)
    nodes, weights = legendre(edges, 7, split)
    weights *= jnp.exp(-(nodes**2) / (2 * power))
    return nodes, weights / weights.sum()
