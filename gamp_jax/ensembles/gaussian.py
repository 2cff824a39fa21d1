"""Products with a Gaussian matrix that is never stored, at finite size and in the limit.

The lazy product is exact in law at finite size, by Gaussian conditioning (Y. M. Lu, "Householder
Dice", IEEE Transactions on Information Theory, 2021). T steps cost T²(n + d) and hold T(n + d)
numbers.

Let an edge have directions q_i and noise g_i, and its reverse p_j and h_j. The response to q_i,
which is A q_i/√gain, is g_i, except along each earlier p_j, where the transpose has settled it:

    A q_i/√gain = g_i + Σ_j p_j (√(d/n) mean(q_i h_j) − mean(p_j g_i))

So the noise is never rewritten, and only the small matrices of these means are kept.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from gamp_jax._utils.numerics import contract
from gamp_jax.engine.basis import Basis
from gamp_jax.engine.ensemble import EdgeState
from gamp_jax.engine.vertex import Rows

Carry = TypeVar("Carry")


class Revealed(NamedTuple):
    """A `Revealed` holds what the lazy products on one edge have found out about the matrix."""

    overlaps: Float[Array, "*terms slots opposite"]
    """Entry [i, j] is mean(q_i h_j)."""
    corrections: Float[Array, "*terms slots opposite"]
    """Entry [i, j] is the coefficient of p_j in the response to q_i."""


Known = tuple[Basis, Revealed]


def fresh_product(edge: EdgeState, message: Array) -> tuple[Array, Basis]:
    """Return A·`message` for a matrix whose transpose has not been used, and the new basis.

    Each new direction q_i is answered by independent noise: A q_i = √gain g_i.
    """
    respond = partial(_fresh_response, edge.source)
    return _sum_over_terms(respond, edge, (edge.basis,), (edge.noise,), message)


def regressed_product(edge: EdgeState, back: EdgeState, message: Array) -> tuple[Array, Basis]:
    """Return the limit of A·`message`, with its memory of the products on `back`, and the basis.

    Stein's identity gives that memory from a regression of the message m on the noise that came
    the other way, so nothing differentiates the channel. The response gains

        √(d/n) Σ_j p_j mean(h_j m)

    Along the student's own directions this cancels the Onsager term in expectation. Keeping both
    also cancels the sampling error of the Onsager coefficient.
    """

    def respond(
        basis: Basis, opposite: Basis, noise: Array, opposite_noise: Array, message: Array
    ) -> tuple[Array, Basis]:
        response, basis = _fresh_response(edge.source, basis, noise, message)
        scale = jnp.sqrt(edge.gain / back.gain)
        coefficients = scale * edge.source.project(opposite_noise, message)
        return response + contract(coefficients.T, opposite.directions).T, basis

    bases, noises = (edge.basis, back.basis), (edge.noise, back.noise)
    return _sum_over_terms(respond, edge, bases, noises, message)


def first_memory(edge: EdgeState, back: EdgeState) -> Revealed:
    """Return what is known of the matrix when only the teacher's vectors have crossed `edge`."""
    shape = (*edge.basis.directions.shape[:-1], back.noise.shape[-2])
    zeros, taught = jnp.zeros(shape, back.noise.dtype), edge.basis.first(edge.taught).directions
    overlaps = jnp.einsum("...ir,...jr->...ij", taught, jnp.conj(back.noise), precision="highest")
    return Revealed(zeros.at[..., : edge.taught, :].set(overlaps / edge.source.size), zeros)


def conditioned_product(
    edge: EdgeState, back: EdgeState, message: Array
) -> tuple[Array, Basis, Revealed]:
    """Draw A·`message` given all earlier products. Return it with the new basis and memory."""

    def respond(
        known: Known, opposite: Known, noise: Array, opposite_noise: Array, message: Array
    ) -> tuple[Array, Known]:
        other = None if edge.is_loop else opposite
        query = partial(_query, edge.source, edge.target, other, noise, opposite_noise)
        return _by_column(query, known, message)

    both = (edge.basis, edge.memory), (back.basis, back.memory)
    product, known = _sum_over_terms(respond, edge, both, (edge.noise, back.noise), message)
    return product, *known


def _query(
    source: Rows,
    target: Rows,
    opposite: Known | None,
    noise: Array,
    opposite_noise: Array,
    known: Known,
    vector: Array,
) -> tuple[Known, Array]:
    """Return what the edge knows after one more `vector`, and the response to that vector.

    The module's docstring has the formula. `opposite` is what the reverse edge knows, or None if
    the matrix is symmetric.
    """
    (old, revealed), (other_basis, other) = known, opposite or known
    slot = old.next_slot()
    basis, coordinates, direction = old.absorb(vector, source)
    overlap = basis.project(opposite_noise, direction, source, len(opposite_noise))
    correction = (source.size / target.size) ** 0.5 * overlap
    correction -= jnp.conj(jnp.sum(jnp.where(slot[None, :], other.overlaps, 0), axis=1))
    is_earlier = jnp.arange(len(overlap), dtype=jnp.int32) < other_basis.filled
    correction = jnp.where(is_earlier, correction, 0)
    if opposite is None:  # A symmetric matrix has twice the variance on its diagonal.
        correction = jnp.where(slot, (2**0.5 - 1) * overlap, correction)
        other_basis = basis
    revealed = Revealed(
        jnp.where(slot[:, None], overlap[None, :], revealed.overlaps),
        jnp.where(slot[:, None], correction[None, :], revealed.corrections),
    )
    coefficients = contract(coordinates, revealed.corrections)
    settled = other_basis.combine(coefficients, other_basis.directions)
    return (basis, revealed), basis.combine(coordinates, noise) + settled


def _fresh_response(rows: Rows, basis: Basis, noise: Array, message: Array) -> tuple[Array, Basis]:
    """Return Σ_i c_i g_i, where c holds the coordinates of `message`, and the new basis."""

    def query(basis: Basis, vector: Array) -> tuple[Basis, Array]:
        basis, coordinates, _ = basis.absorb(vector, rows)
        return basis, contract(coordinates, noise)

    return _by_column(query, basis, message)


def _sum_over_terms(
    respond: Callable[..., tuple[Array, Carry]],
    edge: EdgeState,
    memories: tuple[Carry, ...],
    noises: tuple[Array, ...],
    message: Array,
) -> tuple[Array, Carry]:
    """Return A m = √gain Σ_t L_t G_t R_t m for the edge's structure, and the new first memory.

    `respond(*memories, *noises, vector)` multiplies by one plain matrix G_t, and returns its
    response with the first memory. With no structure there is one term, and L = R = 1.
    """
    if edge.structure is None:
        response, memory = respond(*memories, *noises, message)
    else:
        axes = jax.tree.map(lambda x: 0 if x.ndim else None, memories)
        shared = [0 if noise.ndim == 3 else None for noise in noises]
        parts, memory = jax.vmap(respond, (*axes, *shared, 0), (0, axes[0]))(
            *memories, *noises, edge.structure.source.spread(message, half=True)
        )
        response = edge.structure.target.combine(parts, half=True)
    return jnp.sqrt(edge.gain) * response, memory


def _by_column(
    query: Callable[[Carry, Array], tuple[Carry, Array]], carry: Carry, message: Array
) -> tuple[Array, Carry]:
    """Put the columns of `message` through `query` in turn. Return the responses and the carry."""
    if message.ndim == 1:
        carry, response = query(carry, message)
        return response, carry
    carry, responses = lax.scan(query, carry, message.T)
    return responses.T, carry
