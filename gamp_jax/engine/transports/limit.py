"""The limit transport: Gaussian samples with the covariance that the messages have.

At infinite size the Onsager term cancels the matrix's memory exactly, so neither is computed,
except against the teacher's pass, which no Onsager term removes.
"""

import jax.numpy as jnp
from jaxtyping import Array

from gamp_jax.engine.transports.basis import Basis
from gamp_jax.engine.transports.gaussian import AbstractGaussian, Memory, sample_responses
from gamp_jax.engine.vertex import Edge, reverse
from gamp_jax.numerics import contract


class Limit(AbstractGaussian):
    """Fields have the right joint law across all steps."""

    def send(self, memory: Memory, edge: Edge, message: Array, echo: Array) -> tuple[Array, Memory]:
        return _send(self, memory, edge, memory[edge], message, echo)


class MarginalLimit(AbstractGaussian):
    """Fields have the right law at each step, jointly with the teacher, but not across steps.

    Every step reuses the same few leading Sobol coordinates, which is both cheaper and far more
    accurate than `Limit`. It needs room for one message an edge.
    """

    def send(self, memory: Memory, edge: Edge, message: Array, echo: Array) -> tuple[Array, Memory]:
        kept, basis = dict(self.taught).get(edge, 0), memory[edge]
        cleared = Basis(basis.directions.at[kept:].set(0), basis.responses, jnp.int32(kept))
        return _send(self, memory, edge, cleared, message, echo)


def _send(
    transport: AbstractGaussian,
    memory: Memory,
    edge: Edge,
    basis: Basis,
    message: Array,
    echo: Array,
) -> tuple[Array, Memory]:
    rows = transport.instance.rows[edge[0]]
    response, basis = sample_responses(basis, message, rows)
    field = transport.field(edge, message, response)
    if reverse(edge) in dict(transport.taught):
        # Stein's identity: regress the message on the noise that came the other way, so that
        # nothing differentiates the channel. Along the student's own directions this cancels the
        # echo in expectation; keeping both also cancels the sampling error of the coefficient b.
        forward = memory[reverse(edge)]
        scale = transport.gains[edge] / jnp.sqrt(transport.gains[reverse(edge)])
        coefficients = scale * rows.project(forward.responses, message)
        field += contract(coefficients.T, forward.directions).T - echo
    return field, memory | {edge: basis}
