"""This module integrates a smooth likelihood with one known peak, on panels that are given."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from gamp_jax._utils.quadrature import legendre

LogDensity = Callable[[Array], Array]
"""Such a function acts entry by entry on an array of nodes, [*rows, nodes]."""


def weigh(logs: Array, weights: Array) -> tuple[Array, Array]:
    """Return log Σ `weights` · exp(`logs`) along the last axis, and each node's share of it."""
    logs = jnp.where(weights > 0, logs, -jnp.inf)
    peak = lax.stop_gradient(logs.max(axis=-1, keepdims=True))
    masses = weights * jnp.exp(logs - peak)
    total = masses.sum(axis=-1, keepdims=True)
    return (peak + jnp.log(total))[..., 0], masses / total


def integrate_likelihood(
    log_likelihood: LogDensity,
    mean: Array,
    variance: Array,
    edges: Float[Array, "*rows edges"],
    order: int,
) -> tuple[Array, Array]:
    """Return the log-evidence and the score of a likelihood, for z ~ N(ω, V).

    The panels lie between `edges`, in t = (z − ω)/√V, and each has `order` Gauss-Legendre nodes.

    The score is E[t]/√V, and by Stein's identity also the mean slope of the log-likelihood. The
    first cancels when the likelihood is wide, and the second when it is narrow, so each row takes
    the one that suits it. For the second, nodes move with ω.
    """
    mean, deviation = mean[..., None], jnp.sqrt(jnp.broadcast_to(variance, mean.shape))[..., None]
    fixed_mean, fixed_deviation = lax.stop_gradient((mean, deviation))
    probes = lax.broadcast_to_rank(jnp.array([-5, -1, 0, 1, 5], mean.dtype), mean.ndim)
    samples = lax.stop_gradient(log_likelihood(fixed_mean + fixed_deviation * probes))
    bends = jnp.abs(samples[..., :2] + samples[..., :2:-1] - 2 * samples[..., 2:3])
    is_wide = ((bends[..., 0] < 2.5) & (bends[..., 1] < 0.1))[..., None]

    t, weights = legendre(lax.stop_gradient(edges), order)
    lag = jnp.where(is_wide, 0, mean - fixed_mean)
    z = mean - lag + fixed_deviation * t
    t = (fixed_deviation * t - lag) / deviation
    logs, slopes = jax.jvp(log_likelihood, (z,), (jnp.ones_like(z),))
    log_total, shares = weigh(logs - t**2 / 2, weights)
    pulls = jnp.where(is_wide & (shares > 0), slopes, t / deviation)
    log_scale = jnp.log(fixed_deviation / deviation / (2 * jnp.pi) ** 0.5)[..., 0]
    return log_total + log_scale, jnp.sum(shares * pulls, axis=-1)
