"""The stored transport multiplies by matrices that are held in full, or by operators."""

from collections.abc import Mapping

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from gamp_jax._utils import checks
from gamp_jax._utils.numerics import contract
from gamp_jax.engine.draws import Draws
from gamp_jax.engine.ensemble import MatrixRequest
from gamp_jax.engine.instance import Instance, draw_instance
from gamp_jax.engine.matrix_structure import Structure
from gamp_jax.engine.network import Network
from gamp_jax.engine.transport import AbstractTransport
from gamp_jax.engine.vertex import Edge, Rows, Vertex, reverse
from gamp_jax.operators.dense import Dense
from gamp_jax.operators.matrix import AbstractMatrix


class EdgeMatrix(eqx.Module):
    """An `EdgeMatrix` is the matrix A = `scale`·`matrix` of an edge.

    The entries of A have the variance `variance`, before any structure scales them.
    """

    matrix: AbstractMatrix
    variance: Array
    scale: float | Array = 1.0


class Stored(AbstractTransport):
    """`Stored` multiplies by the given matrices, and needs no memory.

    Args:
        edge_matrices: holds the matrix of one edge of each opposite pair.
        structures: holds the structure of each edge that has one.
        sizes: holds the dimension of each vertex.
    """

    edge_matrices: dict[Edge, EdgeMatrix]
    gains: dict[Edge, Array]
    structures: dict[Edge, Structure]

    def __init__(
        self,
        edge_matrices: dict[Edge, EdgeMatrix],
        structures: dict[Edge, Structure],
        sizes: Mapping[Vertex, int | Array],
    ) -> None:
        self.edge_matrices, self.gains, self.structures = edge_matrices, {}, structures
        for edge, edge_matrix in edge_matrices.items():
            for way in (edge, reverse(edge)):
                self.gains[way] = edge_matrix.variance * sizes[way[0]]

    def multiply(self, edge: Edge, message: Array) -> Array:
        """Return A·`message`, where A is the edge's matrix or the adjoint of its reverse's."""
        if edge in self.edge_matrices:
            edge_matrix = self.edge_matrices[edge]
            return edge_matrix.scale * edge_matrix.matrix.times(message)
        edge_matrix = self.edge_matrices[reverse(edge)]
        return edge_matrix.scale * edge_matrix.matrix.adjoint_times(message)

    def send(self, memory: PyTree, edge: Edge, message: Array, term: Array) -> tuple[Array, PyTree]:
        product = self.multiply(edge, message)
        checks.shape(f"The product of edge {edge}", product, term.shape)
        return product - term, None


def draw_stored(network: Network, draws: Draws, size: float) -> tuple[Stored, Instance]:
    """Draw every matrix from its ensemble and run the teacher. Return a transport and an instance.

    A matrix's entries have its `RandomMatrix.variance` divided by `size`.
    """
    keys, drawn = {edge: draws.key() for edge in network.matrices}, {}
    variances = {
        edge: jnp.asarray(matrix.variance / size, draws.dtype)
        for edge, matrix in network.matrices.items()
    }

    def draw(edge: Edge, data: dict[Vertex, PyTree]) -> Array | AbstractMatrix:
        request = MatrixRequest(
            shape=(draws.counts[edge[1]], draws.counts[edge[0]]),
            dtype=draws.dtype,
            variance=variances[edge],
            structure=network.structure(edge, data),
            is_complex=network.is_complex,
            is_loop=edge == reverse(edge),
            is_padded=draws.is_padded,
            is_sharded=draws.is_sharded,
        )
        values = network.matrices[edge].ensemble.stored_matrix(keys[edge], request)
        found = jax.ShapeDtypeStruct(values.shape, draws.dtype)
        checks.shape(f"The matrix drawn for edge {edge}", found, request.shape)
        return values

    def teach(edge: Edge, truth: Array, _: dict[Vertex, Rows]) -> Array:
        values = drawn[edge] = draw(edge, {})
        if isinstance(values, AbstractMatrix):
            return values.times(truth)
        return contract(values, truth)

    instance, edge_matrices = draw_instance(network, draws, teach), {}
    for edge, matrix in network.matrices.items():
        values = drawn[edge] if edge in drawn else draw(edge, instance.data)
        if matrix.spike is not None:
            right, left = (instance.truth[vertex] for vertex in edge)
            values = values.to_array() if isinstance(values, AbstractMatrix) else values
            values += matrix.spike / size * contract(left, right.T, left.ndim - 1)
        if not isinstance(values, AbstractMatrix):
            values = Dense(draws.split(values, 0))
        edge_matrices[edge] = EdgeMatrix(values, variances[edge])
    sizes = {vertex: rows.size for vertex, rows in instance.rows.items()}
    return Stored(edge_matrices, network.structures(instance.data), sizes), instance
