"""The lazy transport: a Gaussian matrix drawn only along the directions that are asked for.

It is exact in law at finite size, by Gaussian conditioning (Y. M. Lu, "Householder Dice", IEEE
Transactions on Information Theory, 2021). T steps cost T²(n + d) and hold T(n + d) numbers.

Let an edge have directions q_i and noise g_i, and its reverse p_j and h_j. The response to q_i is
g_i, except along each earlier p_j, where the transpose has settled it already:

    A q_i ∝ g_i + Σ_j p_j (√(d/n) mean(q_i h_j) − mean(p_j g_i))

So the noise is never rewritten, and only the small matrices of these means are kept.
"""

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from gamp_jax.engine.transports.basis import Basis
from gamp_jax.engine.transports.gaussian import AbstractGaussian, by_column
from gamp_jax.engine.vertex import Edge, reverse
from gamp_jax.numerics import contract


class Revealed(eqx.Module):
    """What one edge has found out about its matrix."""

    basis: Basis
    overlaps: Float[Array, "slots opposite"]
    """mean(q_i h_j)."""
    corrections: Float[Array, "slots opposite"]
    """The coefficient of p_j in the response to q_i."""


Memory = dict[Edge, Revealed]


class Lazy(AbstractGaussian):
    def remember(self, bases: dict[Edge, Basis]) -> Memory:
        memory = {}
        for edge, basis in bases.items():
            opposite, taught = self.noise[reverse(edge)], dict(self.taught).get(edge, 0)
            zeros = jnp.zeros((len(basis.directions), len(opposite)), opposite.dtype)
            overlaps = self.instance.rows[edge[0]].project(opposite, basis.directions[:taught].T)
            memory[edge] = Revealed(basis, zeros.at[:taught].set(overlaps.T), zeros)
        return memory

    def send(self, memory: Memory, edge: Edge, message: Array, echo: Array) -> tuple[Array, Memory]:
        source, target = (self.instance.rows[vertex] for vertex in edge)
        is_loop = edge == reverse(edge)

        def query(known: Revealed, vector: Array) -> tuple[Revealed, Array]:
            opposite, slot = known if is_loop else memory[reverse(edge)], known.basis.next_slot()
            basis, coordinates, direction = known.basis.absorb(vector, source)
            overlap = source.project(self.noise[reverse(edge)], direction)
            correction = (source.count / target.count) ** 0.5 * overlap
            correction -= jnp.sum(jnp.where(slot[None, :], opposite.overlaps, 0), axis=1)
            is_earlier = jnp.arange(len(overlap), dtype=jnp.int32) < opposite.basis.filled
            correction = jnp.where(is_earlier, correction, 0)
            if is_loop:  # A symmetric matrix has twice the variance on its diagonal.
                correction = jnp.where(slot, (2**0.5 - 1) * overlap, correction)
            known = Revealed(
                basis,
                jnp.where(slot[:, None], overlap[None, :], known.overlaps),
                jnp.where(slot[:, None], correction[None, :], known.corrections),
            )
            directions = (basis if is_loop else opposite.basis).directions
            settled = contract(contract(coordinates, known.corrections), directions)
            return known, contract(coordinates, self.noise[edge]) + settled

        response, known = by_column(query, memory[edge], message)
        return self.field(edge, message, response) - echo, memory | {edge: known}
