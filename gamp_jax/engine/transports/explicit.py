"""The explicit transport: products with stored matrices."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array

from gamp_jax.engine.draws import Draws
from gamp_jax.engine.instance import Instance, draw_instance
from gamp_jax.engine.network import Network
from gamp_jax.engine.structure import Structure
from gamp_jax.engine.transports.base import AbstractTransport
from gamp_jax.engine.vertex import Edge, Rows, Vertex, reverse
from gamp_jax.matrices.matrix import AbstractMatrix, Dense
from gamp_jax.numerics import contract


class Link(eqx.Module):
    """The matrix of an edge is `scale` times `matrix`, and has entries of variance `variance`."""

    matrix: AbstractMatrix
    variance: Array
    scale: Any = 1.0


class Explicit(AbstractTransport):
    links: dict[Edge, Link]
    gains: dict[Edge, Array]
    structures: dict[Edge, Structure]

    def __init__(
        self, links: dict[Edge, Link], structures: dict[Edge, Structure], sizes: dict[Vertex, Any]
    ) -> None:
        self.links, self.gains, self.structures = links, {}, structures
        for edge, link in links.items():
            for way in (edge, reverse(edge)):
                self.gains[way] = link.variance * sizes[way[0]]

    def multiply(self, edge: Edge, message: Array) -> Array:
        if edge in self.links:
            link = self.links[edge]
            return link.scale * link.matrix.times(message)
        link = self.links[reverse(edge)]
        return link.scale * link.matrix.adjoint_times(message)

    def send(self, memory: Any, edge: Edge, message: Array, echo: Array) -> tuple[Array, Any]:
        return self.multiply(edge, message) - echo, None


def draw_stored(network: Network, draws: Draws, size: float) -> tuple[Explicit, Instance]:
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

    instance, links = draw_instance(network, draws, teach), {}
    for edge, matrix in network.matrices.items():
        values = drawn[edge] if edge in drawn else draw(edge, instance.data)
        if matrix.spike is not None:
            right, left = (instance.truth[vertex] for vertex in edge)
            values += matrix.spike / size * contract(left, right.T, left.ndim - 1)
        links[edge] = Link(
            Dense(draws.split(values, 0)), jnp.asarray(matrix.variance / size, draws.dtype)
        )
    sizes = {vertex: rows.size for vertex, rows in instance.rows.items()}
    return Explicit(links, network.structures(instance.data), sizes), instance
