"""The int8 transport reads stored matrices in 8 bits: A m ≈ A m₀ + A₈ (m − m₀).

The anchor m₀ is the message of the last exact product. A new one is made whenever the error could
exceed a share of the step's own change, so the run settles where the plain one does.
"""

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool

from gamp_jax._utils.numerics import any_in_batch, divide, norm
from gamp_jax.engine.vertex import Edge, reverse
from gamp_jax.operators.int8 import LEVELS, Int8Copy
from gamp_jax.transports.stored import Stored

_SHARE = 0.15
"""The error of a product may reach this share of the change of the message in one step."""
_CERTIFIED_SHARE = 0.5
"""This share applies instead to a run whose end has a certificate, however it got there."""


class RunningProduct(eqx.Module):
    """A `RunningProduct` holds the latest product on one edge, which int8 products update."""

    anchor: Array
    """The last exact product was with this message."""
    message: Array
    """This is the latest message, less the rounding error that waits for the next step."""
    product: Array
    """This approximates A·`message`."""
    is_anchored: Bool[Array, ""]
    """If this is False, the next product is exact."""


Memory = dict[Edge, RunningProduct]


class Int8Transport(Stored):
    """`Int8Transport` replaces most products of a stored run by products with int8 copies.

    It suits messages that are vectors, in a run that settles.

    Args:
        plain: is the transport that makes the exact products.
        copies: holds an int8 copy for some of the keys of `plain.edge_matrices`.
        is_certified: says that the end of the run will be checked, which allows larger errors.
    """

    copies: dict[Edge, Int8Copy]
    share: float

    def __init__(self, plain: Stored, copies: dict[Edge, Int8Copy], is_certified: bool) -> None:
        self.edge_matrices, self.gains = plain.edge_matrices, plain.gains
        self.structures, self.copies = plain.structures, copies
        self.share = _CERTIFIED_SHARE if is_certified else _SHARE

    def first_memory(self, dtype: DTypeLike, is_cold: bool) -> Memory:
        """Return the memory for step 0, in which zero is the anchor of every edge.

        A warm start (`is_cold=False`) is near its end already, so its first products are exact.
        """
        memory = {}
        for edge, copy in self.copies.items():
            target, source = (jnp.zeros(length, dtype) for length in copy.matrix.shape)
            memory[reverse(edge)] = RunningProduct(target, target, source, jnp.array(is_cold))
            memory[edge] = RunningProduct(source, source, target, jnp.array(is_cold))
        return memory

    def send(self, memory: Memory, edge: Edge, message: Array, term: Array) -> tuple[Array, Memory]:
        if edge not in memory:
            return self.multiply(edge, message) - term, memory
        stored, old = edge if edge in self.edge_matrices else reverse(edge), memory[edge]
        edge_matrix, copy = self.edge_matrices[stored], self.copies[stored]
        change = message - old.message

        unit = jnp.abs(change).max() / LEVELS
        levels = jnp.round(change * divide(1, unit))  # What is left joins the next change.

        def exactly() -> RunningProduct:
            return RunningProduct(message, message, self.multiply(edge, message), jnp.array(True))

        def in_int8() -> RunningProduct:
            multiply = copy.matrix.times if edge == stored else copy.matrix.transpose_times
            product = old.product + edge_matrix.scale * unit * multiply(levels)
            return RunningProduct(old.anchor, old.message + unit * levels, product, old.is_anchored)

        relative = edge_matrix.scale * copy.error / jnp.sqrt(edge_matrix.variance)
        error = relative * norm(message - old.anchor) + norm(change - unit * levels)
        allowed = self.share * norm(change) + jnp.finfo(message.dtype).eps * norm(message)
        new = lax.cond(any_in_batch(~old.is_anchored | (error > allowed)), exactly, in_int8)
        return new.product - term, memory | {edge: new}
