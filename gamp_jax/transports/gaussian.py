"""What the two transports with no stored matrix share: a basis an edge, a teacher and spikes."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, Self, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike

from gamp_jax._utils.numerics import contract
from gamp_jax.engine.draws import Draws
from gamp_jax.engine.instance import Instance, draw_instance
from gamp_jax.engine.network import Network
from gamp_jax.engine.structure import Structure
from gamp_jax.engine.transport import AbstractTransport
from gamp_jax.engine.vertex import Edge, Rows, Vertex
from gamp_jax.transports.basis import Basis

Carry = TypeVar("Carry")


class AbstractGaussian(AbstractTransport):
    gains: dict[Edge, Array]
    structures: dict[Edge, Structure]
    noise: dict[Any, Array]
    """Standard normals, [slots, target rows], for the slots of each edge's basis: the matrix's
    response to that direction in units of √gain, but for what the reverse edge has revealed.
    Terms that cannot share them have a leading axis."""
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
            matrix, size = network.matrix(edge), jnp.asarray(sizes[edge[0]], draws.dtype)
            gains[edge] = matrix.variance * size
            if matrix.spike is not None:
                spikes[edge] = matrix.spike * size

        def teach(edge: Edge, truth: Array, rows: Rows) -> Array:
            structure, columns = network.structure(edge, {}), network.column_count(edge)
            noise[edge] = draw_noise(draws, edge[1], columns, network.noise_copies(edge))

            def respond(basis: Basis, noise: Array, truth: Array) -> tuple[Array, Basis]:
                return sample_responses(basis, noise, truth, rows)

            basis = empty_basis(columns, rows, structure, noise[edge].dtype)
            response, bases[edge] = by_term(respond, structure, (basis,), (noise[edge],), truth)
            return jnp.sqrt(gains[edge]) * response

        early, rows = cls.draw_early(network, draws)
        instance = draw_instance(network, draws, teach, rows)
        structures = network.structures(instance.data)
        taught = tuple((edge, network.column_count(edge)) for edge in noise)
        for edge in network.edges:
            slots, copies = sends * network.column_count(edge), network.noise_copies(edge)
            more = early[edge] if early else draw_noise(draws, edge[1], slots, copies)
            if edge in bases:
                noise[edge] = jnp.concatenate([noise[edge], more], axis=-2)
                bases[edge] = bases[edge].widen(slots)
            else:
                rows = instance.rows[edge[0]]
                noise[edge], bases[edge] = (
                    more,
                    empty_basis(slots, rows, structures.get(edge), more.dtype),
                )
        return cls(gains, structures, noise, spikes, instance, taught).prepare(
            network, bases, draws
        )

    @classmethod
    def draw_early(
        cls, network: Network, draws: Draws
    ) -> tuple[dict[Edge, Array], dict[Vertex, Rows]]:
        """The messages' noise, if it carries weights that the teacher's pass must know."""
        return {}, {}

    @abc.abstractmethod
    def prepare(self, network: Network, bases: dict[Edge, Basis], draws: Draws) -> tuple[Self, Any]:
        """The finished transport, and its memory after the teacher's pass."""

    def field(self, edge: Edge, message: Array, response: Array) -> Array:
        """Scale the noise matrix's `response` to `message`, and add the spike's."""
        field = jnp.sqrt(self.gains[edge]) * response
        if edge not in self.spikes:
            return field
        source, target = (self.instance.truth[vertex] for vertex in edge)
        overlap = self.instance.rows[edge[0]].gram(source, message)
        return field + contract(target, self.spikes[edge] * overlap, target.ndim - 1)


def draw_noise(draws: Draws, vertex: Vertex, slots: int, copies: int) -> Array:
    return as_copies(draws.noise(vertex, slots * copies), copies)


def as_copies(normals: Array, copies: int) -> Array:
    """Deal the normals out in turn, so that early slots get the leading coordinates."""
    if copies == 1:
        return normals
    return jnp.swapaxes(normals.reshape(-1, copies, normals.shape[-1]), 0, 1)


def empty_basis(slots: int, rows: Rows, structure: Structure | None, dtype: Any) -> Basis:
    terms = () if structure is None else (structure.source.terms,)
    return Basis(jnp.zeros((*terms, slots, rows.count), dtype), jnp.zeros((), jnp.int32))


def by_term(
    respond: Callable[..., tuple[Array, Carry]],
    structure: Structure | None,
    memories: tuple[Any, ...],
    noises: tuple[Array, ...],
    message: Array,
) -> tuple[Array, Carry]:
    """`respond(*memories, *noises, message)` for each term's plain matrix, and their sum."""
    if structure is None:
        return respond(*memories, *noises, message)
    axes = jax.tree.map(lambda x: 0 if x.ndim else None, memories)
    shared = [0 if noise.ndim == 3 else None for noise in noises]
    parts, memory = jax.vmap(respond, (*axes, *shared, 0), (0, axes[0]))(
        *memories, *noises, structure.source.spread(message, half=True)
    )
    return structure.target.combine(parts, half=True), memory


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
