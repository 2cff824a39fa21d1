"""Composite Gauss-Legendre rules, on panels that follow an integrand's features."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from gamp_jax._utils.numerics import safe_sqrt

_COARSE = (-8, -5, -3, -1.5, 0, 1.5, 3, 5, 8)
_FINE = tuple(range(-8, 9))
"""Panels end at these numbers of standard deviations from a landmark."""


class Landmark(NamedTuple):
    """A `Landmark` says that an integrand varies within a few times √`variance` of `centre`."""

    centre: ArrayLike
    variance: ArrayLike


def legendre(edges: Float[Array, "*rows edges"], order: int, split: int = 1) -> tuple[Array, Array]:
    """Return the nodes and weights, [*rows, nodes] each, of a composite Gauss-Legendre rule.

    Each panel between two consecutive `edges` is cut into `split` equal parts, and each part gets
    `order` nodes.
    """
    nodes, weights = np.polynomial.legendre.leggauss(order)
    nodes = ((np.arange(split)[:, None] + (nodes + 1) / 2) / split).ravel()
    weights = np.tile(weights / 2 / split, split)
    nodes, weights = (
        lax.broadcast_to_rank(jnp.asarray(x, edges.dtype), edges.ndim + 1) for x in (nodes, weights)
    )
    widths, shape = jnp.diff(edges)[..., None], (*edges.shape[:-1], -1)
    nodes, weights = edges[..., :-1, None] + widths * nodes, widths * weights
    return nodes.reshape(shape), weights.reshape(shape)


def panels(
    landmarks: Sequence[Landmark], like: Array, kinks: Sequence[ArrayLike] = (), fine: bool = False
) -> Float[Array, "*rows edges"]:
    """Return the sorted edges of quadrature panels that resolve all the `landmarks` and `kinks`.

    Edges reach 8 standard deviations to either side of each landmark, one deviation apart if
    `fine`, and one lies at each kink. `like` gives the dtype and the shape [*rows].
    """
    steps = jnp.asarray(_FINE if fine else _COARSE, like.dtype)
    steps = lax.broadcast_to_rank(steps, like.ndim + 1)
    edges = [jnp.full_like(like, kink)[..., None] for kink in kinks]
    for centre, variance in landmarks:
        centre, variance = (jnp.full_like(like, x)[..., None] for x in (centre, variance))
        edges.append(centre + safe_sqrt(variance) * steps)
    edges = jnp.concatenate(edges, axis=-1)
    return edges if len(landmarks) == 1 and not kinks else jnp.sort(edges, axis=-1)


def normal_lattice(least: int) -> tuple[np.ndarray, np.ndarray]:
    """Return nodes, [2, nodes], and weights that average over two independent standard normals.

    There are no fewer than `least` nodes, and they form a Fibonacci lattice. Unlike a product of
    two rules it gives every node its own value of each normal, so it also resolves an integrand
    that jumps or oscillates in one of them.
    """
    stride, count = 1, 2
    while count < least:
        stride, count = count, stride + count
    index = np.arange(count)
    shares = (np.stack([index, index * stride % count]) + 0.5) / count
    nodes = 1.6 * np.log(shares / (1 - shares))  # A logistic law, whose tails are wider.
    weights = np.prod(np.exp(-(nodes**2) / 2) / (shares * (1 - shares)), axis=0)
    return nodes, weights / weights.sum()


def normal_log_density(x: ArrayLike, mean: ArrayLike, variance: ArrayLike) -> Array:
    """Return the logarithm of the density of N(`mean`, `variance`) at `x`."""
    gap = jnp.subtract(x, mean)
    return -(gap * (gap / variance) + jnp.log(jnp.multiply(2 * jnp.pi, variance))) / 2
