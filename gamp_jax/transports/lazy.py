"""The lazy transport draws a matrix only along the directions that a run asks for.

A run then has the same law as with a stored matrix. Each edge's ensemble makes the products, and
`ensembles/gaussian.py` explains those of a Gaussian matrix.
"""

from dataclasses import replace
from typing import ClassVar, Self

import jax.numpy as jnp
from jaxtyping import Array, PyTree

from gamp_jax.engine.basis import Basis
from gamp_jax.engine.draws import Draws
from gamp_jax.engine.ensemble import AbstractEnsemble, EdgeState, Unstored
from gamp_jax.engine.network import Network
from gamp_jax.engine.vertex import Edge, Vertex, reverse
from gamp_jax.transports.unstored import AbstractUnstored

Direction = tuple[Vertex, ...]
"""A direction is an edge, or the mirror of a loop: the loop followed by `_MIRROR`."""
Memory = dict[Direction, tuple[Basis, PyTree]]
"""Each direction keeps its basis and its ensemble's own memory."""
_MIRROR = "mirror"


class Lazy(AbstractUnstored):
    """`Lazy` draws each product from its exact law at finite size, given the earlier products.

    A loop whose structure has several terms is (B + Bᵀ)/√2, for a matrix B that is not symmetric.
    The loop's own edge multiplies by B, and a second direction, its mirror, multiplies by Bᵀ.
    """

    kind: ClassVar[Unstored] = "lazy"

    @staticmethod
    def teacher_product(
        ensemble: AbstractEnsemble, state: EdgeState, truth: Array
    ) -> tuple[Array, Basis]:
        return ensemble.lazy_product(state, None, truth)[:2]

    def prepare(
        self, network: Network, bases: dict[Edge, Basis], draws: Draws
    ) -> tuple[Self, Memory]:
        noise, memory = dict(self.noise), {}
        blank: Memory = {edge: (basis, None) for edge, basis in bases.items()}
        for loop in filter(self._is_mirrored, network.edges):
            noise[*loop, _MIRROR] = draws.noise(loop[0], bases[loop].slots)
            blank[*loop, _MIRROR] = blank[loop]
        ready = replace(self, noise=noise)
        for direction, (basis, _) in blank.items():
            own = self.ensemble(_edge(direction)).lazy_memory(*ready._states(blank, direction))
            memory[direction] = Basis(draws.split(basis.directions, -1), basis.filled), own
        return ready, memory

    def send(self, memory: Memory, edge: Edge, message: Array, term: Array) -> tuple[Array, Memory]:
        product, memory = self._multiply(memory, edge, message)
        if self._is_mirrored(edge):
            mirrored, memory = self._multiply(memory, (*edge, _MIRROR), message)
            product = (product + mirrored) / 2**0.5
        return self.add_spike(edge, message, product) - term, memory

    def _multiply(
        self, memory: Memory, direction: Direction, message: Array
    ) -> tuple[Array, Memory]:
        """Return the ensemble's product with `message` in one direction, and the new memory."""
        edge, (state, back) = _edge(direction), self._states(memory, direction)
        product, basis, own = self.ensemble(edge).lazy_product(state, back, message)
        self.check_product(edge, state, message, product, basis, own)
        return product, memory | {direction: (basis, own)}

    def _states(self, memory: Memory, direction: Direction) -> tuple[EdgeState, EdgeState]:
        """Return the state of `direction`, and that of the direction which has its transpose."""
        edge = _edge(direction)
        state = self.edge_state(edge, *memory[edge])
        if not self._is_mirrored(edge):
            return state, self.edge_state(reverse(edge), *memory[reverse(edge)])
        state, (basis, own) = state._replace(is_loop=False), memory[*edge, _MIRROR]
        mirror = state._replace(
            structure=self.structures[edge].reversed(),
            noise=self.noise[*edge, _MIRROR],
            basis=basis,
            memory=own,
            is_transposed=True,
        )
        return (state, mirror) if direction == edge else (mirror, state)

    def _is_mirrored(self, edge: Edge) -> bool:
        """Say whether `edge` is a loop of several terms, and so has a mirror."""
        structure = self.structures.get(edge)
        return edge == reverse(edge) and structure is not None and structure.source.terms > 1


def _edge(direction: Direction) -> Edge:
    """Return the edge to which `direction` belongs."""
    return direction[0], direction[1]


def with_kernels(memory: Memory, cores: int) -> Memory:
    """Return `memory` with its bases set to use the CPU kernels on this many cores.

    The kernels suit only a real basis with no axis of terms. With 0 cores, XLA does all the work.
    """

    def switched(basis: Basis) -> Basis:
        is_plain = basis.directions.ndim == 2 and not jnp.iscomplexobj(basis.directions)
        return replace(basis, cores=cores * is_plain)

    return {direction: (switched(basis), own) for direction, (basis, own) in memory.items()}
