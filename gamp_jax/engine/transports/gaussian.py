"""What the two transports with no stored matrix share: a basis an edge, a teacher and spikes."""

from collections.abc import Callable
from typing import Any, ClassVar, Self, TypeVar

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from gamp_jax.engine.draws import Draws
from gamp_jax.engine.instance import Instance, draw_instance
from gamp_jax.engine.network import Network
from gamp_jax.engine.transports.base import AbstractTransport
from gamp_jax.engine.transports.basis import Basis
from gamp_jax.engine.vertex import Edge, Rows, Vertex
from gamp_jax.numerics import contract

Carry = TypeVar("Carry")


class AbstractGaussian(AbstractTransport):
    gains: dict[Edge, Array]
    noise: dict[Edge, Float[Array, "slots target"]]
    """Standard normals for each slot of the edge's basis: the matrix's response to that
    direction, in units of √gain, but for what the reverse edge has revealed."""
    spikes: dict[Edge, Array]
    instance: Instance
    """The matrix's own knowledge of the teacher, for its spikes. Rules do not see it."""
    taught: tuple[tuple[Edge, int], ...] = eqx.field(static=True)
    """The edges that carried the teacher, each with the number of slots that it filled."""
    stride: ClassVar[int] = 2

    @classmethod
    def draw(
        cls, network: Network, draws: Draws, sizes: dict[Vertex, ArrayLike], sends: int
    ) -> tuple[Self, Any]:
        """Run the teacher, then make room for `sends` messages on every edge."""
        gains, spikes, noise, bases = {}, {}, {}, {}
        for edge in network.edges:
            ensemble, size = network.ensemble(edge), jnp.asarray(sizes[edge[0]], draws.dtype)
            gains[edge] = ensemble.variance * size
            if ensemble.spike is not None:
                spikes[edge] = ensemble.spike * size

        def teach(edge: Edge, truth: Array, rows: Rows) -> Array:
            noise[edge] = draws.normals(edge[1], truth.size // rows.count)
            basis = Basis.empty(len(noise[edge]), rows, draws.dtype)
            response, bases[edge] = sample_responses(basis, noise[edge], truth, rows)
            return jnp.sqrt(gains[edge]) * response

        early, rows = cls.draw_early(network, draws)
        instance = draw_instance(network, draws, teach, rows)
        taught = tuple((edge, len(values)) for edge, values in noise.items())
        for edge in network.edges:
            more = early[edge] if early else draws.normals(edge[1], sends * network.width(edge))
            if edge in bases:
                noise[edge] = jnp.concatenate([noise[edge], more])
                bases[edge] = bases[edge].widen(len(more))
            else:
                noise[edge] = more
                bases[edge] = Basis.empty(len(more), instance.rows[edge[0]], draws.dtype)
        transport = cls(gains, noise, spikes, instance, taught)
        return transport, transport.remember(bases)

    @classmethod
    def draw_early(
        cls, network: Network, draws: Draws
    ) -> tuple[dict[Edge, Array], dict[Vertex, Rows]]:
        """The messages' noise, if it carries weights that the teacher's pass must know."""
        return {}, {}

    def remember(self, bases: dict[Edge, Basis]) -> Any:
        """The memory after the teacher's pass."""
        return bases

    def field(self, edge: Edge, message: Array, response: Array) -> Array:
        """Scale the noise matrix's `response` to `message`, and add the spike's."""
        field = jnp.sqrt(self.gains[edge]) * response
        if edge not in self.spikes:
            return field
        source, target = (self.instance.truth[vertex] for vertex in edge)
        overlap = self.instance.rows[edge[0]].gram(source, message)
        return field + contract(target, self.spikes[edge] * overlap, target.ndim - 1)


def by_column(
    query: Callable[[Carry, Array], tuple[Carry, Array]], carry: Carry, message: Array
) -> tuple[Array, Carry]:
    """Put the columns of `message` through `query` in turn."""
    if message.ndim == 1:
        carry, response = query(carry, message)
        return response, carry
    carry, responses = lax.scan(query, carry, message.T)
    return responses.T, carry


def sample_responses(basis: Basis, noise: Array, message: Array, rows: Rows) -> tuple[Array, Basis]:
    """Answer each new direction with independent noise, as a matrix used one way only does."""

    def query(basis: Basis, vector: Array) -> tuple[Basis, Array]:
        basis, coordinates, _ = basis.absorb(vector, rows)
        return basis, contract(coordinates, noise)

    return by_column(query, basis, message)
