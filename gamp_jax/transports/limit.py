"""The limit transport: Gaussian samples with the covariance that the messages have.

At infinite size the Onsager term cancels the matrix's memory exactly, so neither is computed,
except against the teacher's pass, which no Onsager term removes.
"""

import abc
from dataclasses import replace
from itertools import accumulate
from typing import ClassVar, Self

import jax.numpy as jnp
from jaxtyping import Array

from gamp_jax._utils.numerics import contract
from gamp_jax.engine.draws import Draws
from gamp_jax.engine.network import Network
from gamp_jax.engine.vertex import Edge, Rows, Vertex, reverse
from gamp_jax.transports.basis import Basis
from gamp_jax.transports.gaussian import AbstractGaussian, as_copies, by_term, sample_responses

Memory = dict[Edge, Basis]


class AbstractLimit(AbstractGaussian):
    @abc.abstractmethod
    def past(self, edge: Edge, basis: Basis) -> Basis:
        """The directions with which the next field on `edge` must be correlated."""

    def prepare(self, network: Network, bases: Memory, draws: Draws) -> tuple[Self, Memory]:
        return self, bases

    def send(self, memory: Memory, edge: Edge, message: Array, echo: Array) -> tuple[Array, Memory]:
        rows, back = self.instance.rows[edge[0]], reverse(edge)
        answers_teacher = back in dict(self.taught)

        def respond(
            basis: Basis, forward: Basis, noise: Array, forward_noise: Array, message: Array
        ) -> tuple[Array, Basis]:
            response, basis = sample_responses(self.past(edge, basis), noise, message, rows)
            if answers_teacher:
                # Stein's identity: regress the message on the noise that came the other way, so
                # that nothing differentiates the channel. Along the student's own directions this
                # cancels the echo in expectation; keeping both cancels the sampling error of b.
                scale = jnp.sqrt(self.gains[edge] / self.gains[back])
                coefficients = scale * rows.project(forward_noise, message)
                response += contract(coefficients.T, forward.directions).T
            return response, basis

        memories, noises = (memory[edge], memory[back]), (self.noise[edge], self.noise[back])
        response, basis = by_term(respond, self.structures.get(edge), memories, noises, message)
        field = self.field(edge, message, response)
        return field - echo if answers_teacher else field, memory | {edge: basis}

    def marginal(self, network: Network, memory: Memory) -> tuple["MarginalLimit", Memory]:
        """The transport that reuses this one's first slots, and its share of the memory."""
        slots = {
            edge: dict(self.taught).get(edge, 0) + network.column_count(edge) for edge in memory
        }
        noise = {edge: self.noise[edge][..., :count, :] for edge, count in slots.items()}
        parts = self.gains, self.structures, noise, self.spikes, self.instance, self.taught
        return MarginalLimit(*parts), {e: memory[e].first(count) for e, count in slots.items()}


class JointLimit(AbstractLimit):
    """Fields have the right joint law across all steps."""

    def past(self, edge: Edge, basis: Basis) -> Basis:
        return basis


class MarginalLimit(AbstractLimit):
    """Fields have the right law at each step, jointly with the teacher, but not across steps.

    Every step reuses the same few leading Sobol coordinates, which is both cheaper and far more
    accurate than `JointLimit`. It needs room for one message an edge.
    """

    has_history: ClassVar[bool] = False
    stride: ClassVar[int] = 1

    @classmethod
    def draw_early(
        cls, network: Network, draws: Draws
    ) -> tuple[dict[Edge, Array], dict[Vertex, Rows]]:
        """Draw the noise too wide, and weight it back.

        A sparse signal's error is set by rare large noise, of which plain samples hold only a few.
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
            parts = jnp.split(draws.paired(normals), list(accumulate(counts[:-1])))
            for edge, part in zip(arriving, parts, strict=True):
                noise[edge] = as_copies(part, network.noise_copies(edge))
        return noise, rows

    def prepare(self, network: Network, bases: Memory, draws: Draws) -> tuple[Self, Memory]:
        """Where the truth is given, and not sampled, make the noise exactly white and unrelated."""
        noise = dict(self.noise)
        for edge in network.edges:
            if edge[1] in network.replicated and edge[1] in self.instance.truth:
                noise[edge] = _matched(noise[edge], self.instance.truth[edge[1]])
        return replace(self, noise=noise), bases

    def past(self, edge: Edge, basis: Basis) -> Basis:
        kept, slots = dict(self.taught).get(edge, 0), basis.directions.shape[-2]
        return Basis(basis.first(kept).directions, jnp.int32(kept)).widen(slots - kept)


def _matched(noise: Array, truth: Array) -> Array:
    flat, truth = noise.reshape(-1, len(truth)), truth.reshape(len(truth), -1)
    if 4 * (len(flat) + truth.shape[1]) > len(truth):
        return noise
    inverse = jnp.linalg.pinv(contract(truth.T, truth), hermitian=True)
    flat -= contract(contract(contract(flat, truth), inverse), truth.T)
    lower = jnp.linalg.cholesky(contract(flat, flat.T) / len(truth))
    return contract(jnp.linalg.inv(lower), flat).reshape(noise.shape)
