"""Stored matrices, read in 8 bits: A m = A m₀ + A_coarse (m − m₀).

The anchor m₀ is the message of the last exact product. A new one is made whenever the error could
exceed a share of the step's own change, so the run settles where the plain one does.
"""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from gamp_jax._utils.numerics import any_in_batch, divide, norm
from gamp_jax.engine.vertex import Edge, reverse
from gamp_jax.operators.int8 import LEVELS, Int8Copy
from gamp_jax.transports.stored import Stored

_SHARE, _CERTIFIED_SHARE = 0.15, 0.5
"""The second is for a run whose end has a certificate, however it got there."""


class Track(eqx.Module):
    anchor: Array
    message: Array
    product: Array
    """With `message`."""
    is_anchored: Bool[Array, ""]


Memory = dict[Edge, Track]


class Int8Transport(Stored):
    """For vectors, in a run that settles. `coarse` has the keys of some of the `edge_matrices`."""

    coarse: dict[Edge, Int8Copy]
    share: float

    def __init__(self, plain: Stored, coarse: dict[Edge, Int8Copy], is_certified: bool) -> None:
        self.edge_matrices, self.gains, self.structures = (
            plain.edge_matrices,
            plain.gains,
            plain.structures,
        )
        self.coarse, self.share = coarse, _CERTIFIED_SHARE if is_certified else _SHARE

    def first_memory(self, dtype: Any, is_cold: bool) -> Memory:
        """Zero is an anchor. A run that starts near its end needs a closer one at once."""
        memory = {}
        for edge, coarse in self.coarse.items():
            target, source = (jnp.zeros(length, dtype) for length in coarse.matrix.shape)
            memory[reverse(edge)] = Track(target, target, source, jnp.array(is_cold))
            memory[edge] = Track(source, source, target, jnp.array(is_cold))
        return memory

    def send(self, memory: Any, edge: Edge, message: Array, echo: Array) -> tuple[Array, Any]:
        if edge not in memory:
            return self.multiply(edge, message) - echo, memory
        stored, old = edge if edge in self.edge_matrices else reverse(edge), memory[edge]
        edge_matrix, coarse, change = (
            self.edge_matrices[stored],
            self.coarse[stored],
            message - old.message,
        )

        unit = jnp.abs(change).max() / LEVELS
        levels = jnp.round(change * divide(1, unit))  # What is left joins the next change.

        def exactly() -> Track:
            return Track(message, message, self.multiply(edge, message), jnp.array(True))

        def roughly() -> Track:
            multiply = coarse.matrix.times if edge == stored else coarse.matrix.transpose_times
            product = old.product + edge_matrix.scale * unit * multiply(levels)
            return Track(old.anchor, old.message + unit * levels, product, old.is_anchored)

        relative = edge_matrix.scale * coarse.error / jnp.sqrt(edge_matrix.variance)
        error = relative * norm(message - old.anchor) + norm(change - unit * levels)
        allowed = self.share * norm(change) + jnp.finfo(message.dtype).eps * norm(message)
        new = lax.cond(any_in_batch(~old.is_anchored | (error > allowed)), exactly, roughly)
        return new.product - echo, memory | {edge: new}
