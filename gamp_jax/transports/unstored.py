"""What the lazy and the limit transport share: noise and a basis for each edge, and spikes."""

import abc
from collections.abc import Mapping
from typing import ClassVar, Self

import chex
import equinox as eqx
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, PyTree

from gamp_jax._utils import checks
from gamp_jax._utils.numerics import contract
from gamp_jax.engine.basis import Basis
from gamp_jax.engine.draws import Draws
from gamp_jax.engine.ensemble import AbstractEnsemble, EdgeState, Unstored
from gamp_jax.engine.instance import Instance, draw_instance
from gamp_jax.engine.matrix_structure import Structure
from gamp_jax.engine.network import Network
from gamp_jax.engine.transport import AbstractTransport
from gamp_jax.engine.vertex import Edge, Rows, Vertex, reverse


class AbstractUnstored(AbstractTransport):
    """Such a transport stores no matrix, and asks each edge's ensemble for its products.

    It draws all the noise that a run can use ahead of the run, and keeps a basis of the messages.
    """

    gains: dict[Edge, Array]
    structures: dict[Edge, Structure]
    noise: dict[tuple[Vertex, ...], Array]
    """Each edge has standard normals, [slots, target rows], with a row for each slot of its basis.
    The terms of a structure add a leading axis, unless they can share their normals."""
    spikes: dict[Edge, Array]
    """On these edges A m gains this number times the target's truth times mean(truth·m)."""
    instance: Instance
    """The spikes read the teacher's values here. Rules do not see those values."""
    taught: tuple[tuple[Edge, int], ...] = eqx.field(static=True)
    """These edges carried the teacher, and each comes with the number of slots that it filled."""
    ensembles: dict[Edge, AbstractEnsemble]
    """One edge of each opposite pair has its ensemble here, as in `Network.matrices`."""
    kind: ClassVar[Unstored]
    """An ensemble knows the transport by this name."""
    stride: ClassVar[int] = 2

    @classmethod
    def draw(
        cls, network: Network, draws: Draws, sizes: Mapping[Vertex, ArrayLike], sends: int
    ) -> tuple[Self, PyTree]:
        """Run the teacher, and return a transport with room for `sends` messages on every edge.

        The second result is the transport's first memory. `sizes` holds each vertex's dimension
        over the size of the run. An ensemble that cannot serve the transport raises a `ValueError`.
        """
        if refusal := network.refusal(cls.kind):
            raise ValueError(refusal)
        gains, spikes, noise, bases = {}, {}, {}, {}
        for edge in network.edges:
            matrix, size = network.matrix(edge), jnp.asarray(sizes[edge[0]], draws.dtype)
            gains[edge] = matrix.variance * size
            if matrix.spike is not None:
                spikes[edge] = matrix.spike * size

        def teach(edge: Edge, truth: Array, rows: dict[Vertex, Rows]) -> Array:
            structure, columns = network.structure(edge, {}), network.column_count(edge)
            noise[edge] = _draw_noise(draws, edge[1], columns, network.noise_copies(edge))
            state = EdgeState(
                source=rows[edge[0]],
                target=rows[edge[1]],
                gain=gains[edge],
                structure=structure,
                noise=noise[edge],
                basis=_empty_basis(columns, rows[edge[0]], structure, noise[edge].dtype),
                memory=None,
                taught=0,
                is_transposed=edge not in network.matrices,
                is_loop=False,
            )
            product, bases[edge] = cls.teacher_product(network.matrix(edge).ensemble, state, truth)
            cls.check_product(edge, state, truth, product, bases[edge])
            return product

        early, rows = cls.draw_early(network, draws)
        instance = draw_instance(network, draws, teach, rows)
        structures = network.structures(instance.data)
        taught = tuple((edge, network.column_count(edge)) for edge in noise)
        for edge in network.edges:
            slots, copies = sends * network.column_count(edge), network.noise_copies(edge)
            more = early[edge] if early else _draw_noise(draws, edge[1], slots, copies)
            if edge in bases:
                noise[edge] = jnp.concatenate([noise[edge], more], axis=-2)
                bases[edge] = bases[edge].widen(slots)
            else:
                noise[edge], source = more, instance.rows[edge[0]]
                bases[edge] = _empty_basis(slots, source, structures.get(edge), more.dtype)
        ensembles = {edge: matrix.ensemble for edge, matrix in network.matrices.items()}
        transport = cls(gains, structures, noise, spikes, instance, taught, ensembles)
        return transport.prepare(network, bases, draws)

    @classmethod
    def draw_early(
        cls, network: Network, draws: Draws
    ) -> tuple[dict[Edge, Array], dict[Vertex, Rows]]:
        """Return the messages' noise and the weights that it puts on rows, before the teacher runs.

        Both are empty by default, and the noise is then drawn after the teacher.
        """
        return {}, {}

    @staticmethod
    @abc.abstractmethod
    def teacher_product(
        ensemble: AbstractEnsemble, state: EdgeState, truth: Array
    ) -> tuple[Array, Basis]:
        """Return A·`truth`, which is the first product with the matrix, and the edge's basis."""

    @abc.abstractmethod
    def prepare(
        self, network: Network, bases: dict[Edge, Basis], draws: Draws
    ) -> tuple[Self, PyTree]:
        """Return the finished transport and its first memory, given the bases after the teacher."""

    def ensemble(self, edge: Edge) -> AbstractEnsemble:
        """Return the ensemble of the matrix that `edge` shares with its reverse."""
        return self.ensembles[edge if edge in self.ensembles else reverse(edge)]

    def edge_state(self, edge: Edge, basis: Basis, memory: PyTree = None) -> EdgeState:
        """Return what an ensemble gets to know of `edge`, which has this basis and this memory."""
        return EdgeState(
            source=self.instance.rows[edge[0]],
            target=self.instance.rows[edge[1]],
            gain=self.gains[edge],
            structure=self.structures.get(edge),
            noise=self.noise[edge],
            basis=basis,
            memory=memory,
            taught=dict(self.taught).get(edge, 0),
            is_transposed=edge not in self.ensembles,
            is_loop=edge == reverse(edge),
        )

    def add_spike(self, edge: Edge, message: Array, product: Array) -> Array:
        """Add the spike's part of A·`message` to the random matrix's `product`, if there is one."""
        if edge not in self.spikes:
            return product
        source, target = (self.instance.truth[vertex] for vertex in edge)
        overlap = self.instance.rows[edge[0]].gram(source, message)
        return product + contract(target, self.spikes[edge] * overlap, target.ndim - 1)

    @classmethod
    def check_product(
        cls,
        edge: Edge,
        state: EdgeState,
        message: Array,
        product: Array,
        basis: Basis,
        memory: PyTree = None,
    ) -> None:
        """Raise a `ValueError` that names `edge` if its ensemble returned the wrong shapes."""
        name = f"{cls.kind}_product of edge {edge}"
        checks.shape(f"The {name}", product, (state.target.count, *message.shape[1:]))
        try:
            chex.assert_trees_all_equal_shapes((basis, memory), (state.basis, state.memory))
        except AssertionError as error:
            raise ValueError(
                f"The {name} must return a basis and a memory with the shapes that it was given."
            ) from error


def as_copies(normals: Array, copies: int) -> Array:
    """Deal the rows of `normals` out to `copies` tables in turn, [copies, slots, rows].

    Early slots so get the leading Sobol coordinates. A single copy has no leading axis.
    """
    if copies == 1:
        return normals
    return jnp.swapaxes(normals.reshape(-1, copies, normals.shape[-1]), 0, 1)


def _draw_noise(draws: Draws, vertex: Vertex, slots: int, copies: int) -> Array:
    """Return `copies` independent tables of normals, with `slots` vectors each, at `vertex`."""
    return as_copies(draws.noise(vertex, slots * copies), copies)


def _empty_basis(slots: int, rows: Rows, structure: Structure | None, dtype: DTypeLike) -> Basis:
    """Return a basis with this many empty slots, for each term of the structure if there is one."""
    terms = () if structure is None else (structure.source.terms,)
    return Basis(jnp.zeros((*terms, slots, rows.count), dtype), jnp.zeros((), jnp.int32))
