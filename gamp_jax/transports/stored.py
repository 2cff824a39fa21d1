"""The explicit transport: products with stored matrices."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array

from gamp_jax._utils.numerics import contract
from gamp_jax.engine.draws import Draws
from gamp_jax.engine.instance import Instance, draw_instance
from gamp_jax.engine.network import Network
from gamp_jax.engine.structure import Structure
from gamp_jax.engine.transport import AbstractTransport
from gamp_jax.engine.vertex import Edge, Rows, Vertex, reverse
from gamp_jax.operators.matrix import AbstractMatrix, Dense


class EdgeMatrix(eqx.Module):
    """The matrix of an edge is `scale` times `matrix`, and has entries of variance `variance`."""

    matrix: AbstractMatrix
    variance: Array
    scale: Any = 1.0


class Stored(AbstractTransport):
    edge_matrices: dict[Edge, EdgeMatrix]
    gains: dict[Edge, Array]
    structures: dict[Edge, Structure]

    def __init__(
        self,
        edge_matrices: dict[Edge, EdgeMatrix],
        structures: dict[Edge, Structure],
        sizes: dict[Vertex, Any],
    ) -> None:
        self.edge_matrices, self.gains, self.structures = edge_matrices, {}, structures
        for edge, edge_matrix in edge_matrices.items():
            for way in (edge, reverse(edge)):
                self.gains[way] = edge_matrix.variance * sizes[way[0]]

    def multiply(self, edge: Edge, message: Array) -> Array:
        if edge in self.edge_matrices:
            edge_matrix = self.edge_matrices[edge]
            return edge_matrix.scale * edge_matrix.matrix.times(message)
        edge_matrix = self.edge_matrices[reverse(edge)]
        return edge_matrix.scale * edge_matrix.matrix.adjoint_times(message)

    def send(self, memory: Any, edge: Edge, message: Array, echo: Array) -> tuple[Array, Any]:
        return self.multiply(edge, message) - echo, None


def draw_stored(network: Network, draws: Draws, size: float) -> tuple[Stored, Instance]:
    """Draw every matrix in full, and an instance with them."""
    keys, drawn = {edge: draws.key() for edge in network.matrices}, {}

    def draw(edge: Edge, data: dict[Vertex, Any]) -> Array:
        matrix, shape = network.matrices[edge], (draws.counts[edge[1]], draws.counts[edge[0]])
        values = draws.table(matrix.ensemble.draw, keys[edge], (draws.parts * shape[0], shape[1]))
        values = draws.split(draws.paired(values), 0)
        if edge == reverse(edge):
            upper = jnp.triu(values, 1)
            values = upper + upper.T + jnp.diag(2**0.5 * jnp.diag(values))
        if (structure := network.structure(edge, data)) is not None:
            values = structure.colour(values)
        return jnp.sqrt(jnp.asarray(matrix.variance / size, draws.dtype)) * values

    def teach(edge: Edge, truth: Array, _: Rows) -> Array:
        drawn[edge] = draw(edge, {})
        return contract(drawn[edge], truth)

    instance, edge_matrices = draw_instance(network, draws, teach), {}
    for edge, matrix in network.matrices.items():
        values = drawn[edge] if edge in drawn else draw(edge, instance.data)
        if matrix.spike is not None:
            right, left = (instance.truth[vertex] for vertex in edge)
            values += matrix.spike / size * contract(left, right.T, left.ndim - 1)
        edge_matrices[edge] = EdgeMatrix(
            Dense(draws.split(values, 0)), jnp.asarray(matrix.variance / size, draws.dtype)
        )
    sizes = {vertex: rows.size for vertex, rows in instance.rows.items()}
    return Stored(edge_matrices, network.structures(instance.data), sizes), instance
