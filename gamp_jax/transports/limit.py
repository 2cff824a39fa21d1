"""The limit transport replaces products by samples from their law at infinite size.

Each edge's ensemble gives that law. For independent entries it is Gaussian, with the covariance
that the messages have.
"""

import abc
from dataclasses import replace
from itertools import accumulate
from typing import ClassVar, Self

import jax.numpy as jnp
from jaxtyping import Array

from gamp_jax._utils.numerics import contract
from gamp_jax.engine.basis import Basis
from gamp_jax.engine.draws import Draws
from gamp_jax.engine.ensemble import AbstractEnsemble, EdgeState, Unstored
from gamp_jax.engine.network import Network
from gamp_jax.engine.vertex import Edge, Rows, Vertex, reverse
from gamp_jax.transports.unstored import AbstractUnstored, as_copies

Memory = dict[Edge, Basis]
"""Each edge keeps the basis of the messages that it has carried."""


class AbstractLimit(AbstractUnstored):
    """Such a transport runs state evolution: its rows are samples, which may have weights."""

    kind: ClassVar[Unstored] = "limit"
    is_limit: ClassVar[bool] = True

    @abc.abstractmethod
    def past(self, edge: Edge, basis: Basis) -> Basis:
        """Return the part of `basis` with which the next field on `edge` must be correlated."""

    def prepare(self, network: Network, bases: Memory, draws: Draws) -> tuple[Self, Memory]:
        return self, bases

    @staticmethod
    def teacher_product(
        ensemble: AbstractEnsemble, state: EdgeState, truth: Array
    ) -> tuple[Array, Basis]:
        return ensemble.limit_product(state, None, truth, None)

    def send(self, memory: Memory, edge: Edge, message: Array, term: Array) -> tuple[Array, Memory]:
        state = self.edge_state(edge, self.past(edge, memory[edge]))
        back = self.edge_state(reverse(edge), memory[reverse(edge)])
        x, basis = self.ensemble(edge).limit_product(state, back, message, term)
        self.check_product(edge, state, message, x, basis)
        return self.add_spike(edge, message, x), memory | {edge: basis}

    def for_warm_up(self, network: Network, memory: Memory) -> tuple["MarginalLimit", Memory]:
        """Return a marginal transport on this one's first slots, with its share of the memory.

        Only the warm-up's fixed point matters, so it can reuse one slot an edge, which is cheap.
        """
        slots = {
            edge: dict(self.taught).get(edge, 0) + network.column_count(edge) for edge in memory
        }
        noise = {edge: self.noise[edge][..., :count, :] for edge, count in slots.items()}
        rest = self.spikes, self.instance, self.taught, self.ensembles
        marginal = MarginalLimit(self.gains, self.structures, noise, *rest)
        return marginal, {edge: memory[edge].first(count) for edge, count in slots.items()}

    def after_warm_up(self, memory: Memory, warmed: Memory) -> Memory:
        return {edge: b.widen(memory[edge].slots - b.slots) for edge, b in warmed.items()}


class JointLimit(AbstractLimit):
    """`JointLimit` gives the fields their right joint law across all steps."""

    def past(self, edge: Edge, basis: Basis) -> Basis:
        return basis


class MarginalLimit(AbstractLimit):
    """`MarginalLimit` gives the fields their law at each step, jointly with the teacher.

    Their law across steps is wrong. Every step reuses the same few leading Sobol coordinates, which
    is both cheaper and far more accurate than `JointLimit`. It needs room for one message an edge.
    """

    has_history: ClassVar[bool] = False
    stride: ClassVar[int] = 1

    @classmethod
    def draw_early(
        cls, network: Network, draws: Draws
    ) -> tuple[dict[Edge, Array], dict[Vertex, Rows]]:
        """Draw the noise with too large a variance, and give rows the weights that undo this.

        A sparse signal's error is set by rare large noise, of which plain samples hold only a few.
        A vertex whose rows cannot have weights gets plain noise.
        """
        noise, rows = {}, {}
        for vertex in network.vertices:
            arriving = [edge for edge in network.edges if edge[1] == vertex]
            counts = [network.column_count(edge) * network.noise_copies(edge) for edge in arriving]
            normals = draws.normals(vertex, draws.parts * sum(counts))
            if draws.weighted and network.is_rowwise(vertex) and vertex not in network.replicated:
                variance = 1 + 1 / len(normals)  # Keeps the spread of the weights bounded.
                weights = jnp.exp((1 - variance) / 2 * jnp.sum(normals**2, axis=0))
                rows[vertex] = Rows(draws.counts[vertex]).reweighted(weights)
                normals = variance**0.5 * normals
            parts = jnp.split(draws.as_variables(normals), list(accumulate(counts[:-1])))
            for edge, part in zip(arriving, parts, strict=True):
                noise[edge] = as_copies(part, network.noise_copies(edge))
        return noise, rows

    def prepare(self, network: Network, bases: Memory, draws: Draws) -> tuple[Self, Memory]:
        """Make the noise exactly white and orthogonal to the truth, where the truth is given."""
        noise = dict(self.noise)
        for edge in network.edges:
            if edge[1] in network.replicated and edge[1] in self.instance.truth:
                noise[edge] = _matched(noise[edge], self.instance.truth[edge[1]])
        return replace(self, noise=noise), bases

    def past(self, edge: Edge, basis: Basis) -> Basis:
        kept, slots = dict(self.taught).get(edge, 0), basis.directions.shape[-2]
        return Basis(basis.first(kept).directions, jnp.int32(kept)).widen(slots - kept)


def _matched(noise: Array, truth: Array) -> Array:
    """Return `noise` with orthonormal slots that are orthogonal to the columns of `truth`.

    With fewer than four rows for each slot and column, the noise is returned as it is.
    """
    flat, truth = noise.reshape(-1, len(truth)), truth.reshape(len(truth), -1)
    if 4 * (len(flat) + truth.shape[1]) > len(truth):
        return noise
    inverse = jnp.linalg.pinv(contract(truth.T, truth), hermitian=True)
    flat -= contract(contract(contract(flat, truth), inverse), truth.T)
    lower = jnp.linalg.cholesky(contract(flat, flat.T) / len(truth))
    return contract(jnp.linalg.inv(lower), flat).reshape(noise.shape)
