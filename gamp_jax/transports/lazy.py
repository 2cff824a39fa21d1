"""The lazy transport: a Gaussian matrix drawn only along the directions that are asked for.

It is exact in law at finite size, by Gaussian conditioning (Y. M. Lu, "Householder Dice", IEEE
Transactions on Information Theory, 2021). T steps cost T²(n + d) and hold T(n + d) numbers.

Let an edge have directions q_i and noise g_i, and its reverse p_j and h_j. The response to q_i is
g_i, except along each earlier p_j, where the transpose has settled it already:

    A q_i ∝ g_i + Σ_j p_j (√(d/n) mean(q_i h_j) − mean(p_j g_i))

So the noise is never rewritten, and only the small matrices of these means are kept.
"""

from dataclasses import replace
from functools import partial
from typing import Any, Self

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from gamp_jax._utils.numerics import contract
from gamp_jax.engine.draws import Draws
from gamp_jax.engine.network import Network
from gamp_jax.engine.structure import Structure
from gamp_jax.engine.vertex import Edge, Rows, reverse
from gamp_jax.transports.basis import Basis
from gamp_jax.transports.gaussian import AbstractGaussian, by_column, by_term


class Revealed(eqx.Module):
    """What one edge has found out about its matrix."""

    basis: Basis
    overlaps: Float[Array, "slots opposite"]
    """mean(q_i h_j)."""
    corrections: Float[Array, "slots opposite"]
    """The coefficient of p_j in the response to q_i."""


Memory = dict[Any, Revealed]


class Lazy(AbstractGaussian):
    def prepare(
        self, network: Network, bases: dict[Any, Basis], draws: Draws
    ) -> tuple[Self, Memory]:
        noise, bases, memory = dict(self.noise), dict(bases), {}
        for edge in filter(self._is_mirrored, network.edges):
            noise[_mirror(edge)] = draws.noise(edge[0], bases[edge].slots)
            bases[_mirror(edge)] = bases[edge]
        for wire, basis in bases.items():
            opposite, taught = noise[self._opposite(wire)], dict(self.taught).get(wire, 0)
            shape = (*basis.directions.shape[:-1], opposite.shape[-2])
            zeros, known = jnp.zeros(shape, opposite.dtype), basis.first(taught).directions
            overlaps = jnp.einsum(
                "...ir,...jr->...ij", known, jnp.conj(opposite), precision="highest"
            )
            overlaps = zeros.at[..., :taught, :].set(overlaps / self.instance.rows[wire[0]].size)
            basis = Basis(draws.split(basis.directions, -1), basis.filled)
            memory[wire] = Revealed(basis, overlaps, zeros)
        return replace(self, noise=noise), memory

    def send(self, memory: Memory, edge: Edge, message: Array, echo: Array) -> tuple[Array, Memory]:
        structure = self.structures.get(edge)
        response, memory = self._respond(memory, edge, structure, message)
        if structure is not None and self._is_mirrored(edge):
            mirrored, memory = self._respond(memory, _mirror(edge), structure.reversed(), message)
            response = (response + mirrored) / 2**0.5
        return self.field(edge, message, response) - echo, memory

    def _is_mirrored(self, edge: Edge) -> bool:
        """A loop of several terms is (B + Bᵀ)/√2, and Bᵀ needs a wire of its own."""
        structure = self.structures.get(edge)
        return edge == reverse(edge) and structure is not None and structure.source.terms > 1

    def _opposite(self, wire: Any) -> Any:
        if len(wire) > 2:
            return wire[:2]
        return _mirror(wire) if self._is_mirrored(wire) else reverse(wire)

    def _respond(
        self, memory: Memory, wire: Any, structure: Structure | None, message: Array
    ) -> tuple[Array, Memory]:
        source, target = (self.instance.rows[vertex] for vertex in wire[:2])
        back = self._opposite(wire)

        def respond(
            known: Revealed, opposite: Revealed, noise: Array, opposite_noise: Array, message: Array
        ) -> tuple[Array, Revealed]:
            other = None if back == wire else opposite
            query = partial(_query, source, target, other, noise, opposite_noise)
            return by_column(query, known, message)

        memories, noises = (memory[wire], memory[back]), (self.noise[wire], self.noise[back])
        response, known = by_term(respond, structure, memories, noises, message)
        return response, memory | {wire: known}


def _mirror(loop: Edge) -> Any:
    return (*loop, "mirror")


def _query(
    source: Rows,
    target: Rows,
    opposite: Revealed | None,
    noise: Array,
    opposite_noise: Array,
    known: Revealed,
    vector: Array,
) -> tuple[Revealed, Array]:
    """Apply the matrix to one vector. With no `opposite` the matrix is symmetric."""
    other, slot = opposite or known, known.basis.next_slot()
    basis, coordinates, direction = known.basis.absorb(vector, source)
    overlap = basis.project(opposite_noise, direction, source, len(opposite_noise))
    correction = (source.size / target.size) ** 0.5 * overlap
    correction -= jnp.conj(jnp.sum(jnp.where(slot[None, :], other.overlaps, 0), axis=1))
    is_earlier = jnp.arange(len(overlap), dtype=jnp.int32) < other.basis.filled
    correction = jnp.where(is_earlier, correction, 0)
    if opposite is None:  # A symmetric matrix has twice the variance on its diagonal.
        correction = jnp.where(slot, (2**0.5 - 1) * overlap, correction)
    known = Revealed(
        basis,
        jnp.where(slot[:, None], overlap[None, :], known.overlaps),
        jnp.where(slot[:, None], correction[None, :], known.corrections),
    )
    theirs = (opposite or known).basis
    settled = theirs.combine(contract(coordinates, known.corrections), theirs.directions)
    return known, basis.combine(coordinates, noise) + settled


def with_kernels(memory: Memory, cores: int) -> Memory:
    """The same memory, with every basis that they suit worked on by the CPU kernels."""

    def switched(basis: Basis) -> Basis:
        is_plain = basis.directions.ndim == 2 and not jnp.iscomplexobj(basis.directions)
        return replace(basis, cores=cores * is_plain)

    return {wire: replace(known, basis=switched(known.basis)) for wire, known in memory.items()}
