"""The limit transport: Gaussian samples with the covariance that the messages have.

At infinite size the Onsager term cancels the matrix's memory exactly, so neither is computed,
except against the teacher's pass, which no Onsager term removes.
"""

import abc
from typing import ClassVar

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from gamp_jax.engine.draws import Draws
from gamp_jax.engine.network import Network
from gamp_jax.engine.transports.basis import Basis
from gamp_jax.engine.transports.gaussian import AbstractGaussian, sample_responses
from gamp_jax.engine.vertex import Edge, Rows, Vertex, reverse
from gamp_jax.numerics import contract

Memory = dict[Edge, Basis]


class AbstractLimit(AbstractGaussian):
    @abc.abstractmethod
    def past(self, edge: Edge, basis: Basis) -> Basis:
        """The directions with which the next field on `edge` must be correlated."""

    def send(self, memory: Memory, edge: Edge, message: Array, echo: Array) -> tuple[Array, Memory]:
        rows, back = self.instance.rows[edge[0]], reverse(edge)
        basis = self.past(edge, memory[edge])
        response, basis = sample_responses(basis, self.noise[edge], message, rows)
        field = self.field(edge, message, response)
        if back in dict(self.taught):
            # Stein's identity: regress the message on the noise that came the other way, so that
            # nothing differentiates the channel. Along the student's own directions this cancels
            # the echo in expectation; keeping both also cancels the sampling error of b.
            scale = self.gains[edge] / jnp.sqrt(self.gains[back])
            coefficients = scale * rows.project(self.noise[back], message)
            field += contract(coefficients.T, memory[back].directions).T - echo
        return field, memory | {edge: basis}


class JointLimit(AbstractLimit):
    """Fields have the right joint law across all steps."""

    def past(self, edge: Edge, basis: Basis) -> Basis:
        return basis


class MarginalLimit(AbstractLimit):
    """Fields have the right law at each step, jointly with the teacher, but not across steps.

    Every step reuses the same few leading Sobol coordinates, which is both cheaper and far more
    accurate than `JointLimit`. It needs room for one message an edge.
    """

    stride: ClassVar[int] = 1

    @classmethod
    def draw_early(
        cls, network: Network, draws: Draws
    ) -> tuple[dict[Edge, Array], dict[Vertex, Rows]]:
        """Draw the noise too wide, and weight it back. A sparse signal's error is set by rare
        large noise, of which plain samples would hold only a few."""
        noise, rows = {}, {}
        for vertex in network.vertices:
            arriving = [edge for edge in network.edges if edge[1] == vertex]
            widths = [network.width(edge) for edge in arriving]
            normals = draws.normals(vertex, sum(widths))
            if network.is_rowwise(vertex):
                variance = 1 + 1 / sum(widths)  # Keeps the spread of the weights bounded.
                weights = jnp.exp((1 - variance) / 2 * jnp.sum(normals**2, axis=0))
                rows[vertex] = Rows(draws.counts[vertex]).reweighted(weights)
                normals = variance**0.5 * normals
            noise.update(zip(arriving, lax.split(normals, widths), strict=True))
        return noise, rows

    def past(self, edge: Edge, basis: Basis) -> Basis:
        kept, slots = dict(self.taught).get(edge, 0), len(basis.directions)
        return Basis(basis.directions[:kept], jnp.int32(kept)).widen(slots - kept)
