"""Lanczos's method, which samples the spectrum of a Hermitian matrix from its products."""

from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Inexact

from gamp_jax._utils.numerics import divide, safe_sqrt, squared


def lanczos(
    times: Callable[[Array], Array], start: Inexact[Array, " size *probes"], steps: int
) -> tuple[Float[Array, "*probes steps"], Float[Array, "*probes steps"]]:
    """Return Ritz values θ and weights w such that vᴴ f(M) v ≈ Σ w f(θ), for each probe v.

    `times` multiplies by M, and `start` is one unit vector v, or has one in each column.

    The recurrence is written out so that it survives a breakdown, as on a matrix with orthogonal
    rows, where matfree's gives NaN.
    """

    def advance(carry: tuple[Array, ...], _: None) -> tuple[tuple[Array, ...], tuple[Array, Array]]:
        last, current, length = carry
        image = times(current) - length[None] * last
        diagonal = jnp.sum(jnp.conj(current) * image, axis=0).real
        image -= diagonal[None] * current
        length = safe_sqrt(squared(image).sum(axis=0))
        return (current, divide(image, length[None]), length), (diagonal, length)

    @partial(jnp.vectorize, signature="(k),(k)->(k),(k)")
    def nodes(diagonal: Array, lengths: Array) -> tuple[Array, Array]:
        below = jnp.diag(lengths[:-1], -1)
        values, vectors = jnp.linalg.eigh(jnp.diag(diagonal) + below + below.T)
        return values, vectors[0] ** 2

    first = 0 * start, start, jnp.zeros(start.shape[1:], start.real.dtype)
    diagonals, lengths = lax.scan(advance, first, length=steps)[1]
    return nodes(diagonals.T, lengths.T)
