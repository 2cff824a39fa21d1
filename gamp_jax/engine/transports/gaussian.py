"""What the two transports with no stored matrix share: a basis an edge, a teacher and spikes."""

from collections.abc import Callable
from typing import Self

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike

from gamp_jax.engine.draws import Draws
from gamp_jax.engine.instance import Instance, draw_instance
from gamp_jax.engine.network import Network
from gamp_jax.engine.transports.base import AbstractTransport
from gamp_jax.engine.transports.basis import Basis
from gamp_jax.engine.vertex import Edge, Rows, Vertex
from gamp_jax.numerics import contract

Memory = dict[Edge, Basis]


class AbstractGaussian(AbstractTransport):
    gains: dict[Edge, Array]
    spikes: dict[Edge, Array]
    instance: Instance
    """The matrix's own knowledge of the teacher, for its spikes. Rules do not see it."""
    taught: tuple[tuple[Edge, int], ...] = eqx.field(static=True)
    """The edges that carried the teacher, each with the number of slots that it filled."""

    @classmethod
    def draw(
        cls, network: Network, draws: Draws, sizes: dict[Vertex, ArrayLike], sends: int
    ) -> tuple[Self, Memory]:
        """Run the teacher, then make room for `sends` messages on every edge."""
        gains, spikes, memory = {}, {}, {}
        for edge in network.edges:
            ensemble, size = network.ensemble(edge), jnp.asarray(sizes[edge[0]], draws.dtype)
            gains[edge] = ensemble.variance * size
            if ensemble.spike is not None:
                spikes[edge] = ensemble.spike * size

        def teach(edge: Edge, truth: Array, rows: Rows) -> Array:
            basis = Basis.empty(draws.normals(edge[1], truth.size // rows.count), rows)
            response, memory[edge] = sample_responses(basis, truth, rows)
            return jnp.sqrt(gains[edge]) * response

        instance = draw_instance(network, draws, teach)
        taught = tuple((edge, len(basis.responses)) for edge, basis in memory.items())
        for edge in network.edges:
            noise = draws.normals(edge[1], sends * network.width(edge))
            rows = instance.rows[edge[0]]
            memory[edge] = (
                memory[edge].extend(noise) if edge in memory else Basis.empty(noise, rows)
            )
        return cls(gains, spikes, instance, taught), memory

    def field(self, edge: Edge, message: Array, response: Array) -> Array:
        """Scale the noise matrix's `response` to `message`, and add the spike's."""
        field = jnp.sqrt(self.gains[edge]) * response
        if edge not in self.spikes:
            return field
        source, target = (self.instance.truth[vertex] for vertex in edge)
        overlap = self.instance.rows[edge[0]].gram(source, message)
        return field + contract(target, self.spikes[edge] * overlap, target.ndim - 1)


def by_column(
    query: Callable[[Basis, Array], tuple[Basis, Array]], basis: Basis, message: Array
) -> tuple[Array, Basis]:
    """Put the columns of `message` through `query` in turn."""
    if message.ndim == 1:
        basis, response = query(basis, message)
        return response, basis
    basis, responses = lax.scan(query, basis, message.T)
    return responses.T, basis


def sample_responses(basis: Basis, message: Array, rows: Rows) -> tuple[Array, Basis]:
    """Answer each new direction with independent noise, as a matrix used one way only does."""

    def query(basis: Basis, vector: Array) -> tuple[Basis, Array]:
        coordinates, direction = basis.decompose(vector, rows)
        return basis.append(direction), contract(coordinates, basis.responses)

    return by_column(query, basis, message)
