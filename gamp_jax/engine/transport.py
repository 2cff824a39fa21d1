"""The interface of a transport, which carries a message across an edge."""

import abc
from typing import ClassVar

import equinox as eqx
from jaxtyping import Array, PyTree

from gamp_jax.engine.matrix_structure import Structure
from gamp_jax.engine.network import Network
from gamp_jax.engine.vertex import Edge


class AbstractTransport(eqx.Module):
    """A transport multiplies messages by the edges' matrices: stored, lazy or in the limit.

    It stays the same during a run. What it learns on the way goes in a pytree called its memory,
    which the run carries from step to step.
    """

    gains: eqx.AbstractVar[dict[Edge, Array]]
    """An edge's gain is the variance of an entry times the source's dimension. It turns the mean
    square of a message into the variance κ, and the mean slope into the Onsager coefficient b."""
    structures: eqx.AbstractVar[dict[Edge, Structure]]
    """Only the edges whose entries are not all alike have a structure here."""
    is_limit: ClassVar[bool] = False
    """This is True if rows are samples of the limit of infinite size, and not coordinates."""
    has_history: ClassVar[bool] = True
    """This is True if steps have a joint law. If they do not, keys and probes need not be fresh."""
    stride: ClassVar[int] = 1
    """A run takes this many steps between checks for its end. Above 1 they form an inner loop,
    without which XLA would copy a large memory twice at every step."""

    @abc.abstractmethod
    def send(self, memory: PyTree, edge: Edge, message: Array, term: Array) -> tuple[Array, PyTree]:
        """Return the new variable A·`message` − `term` of `edge`, and the new memory.

        `term` is the Onsager term.
        """

    def for_warm_up(self, network: Network, memory: PyTree) -> tuple["AbstractTransport", PyTree]:
        """Return the transport and the memory with which a spectral start finds its direction."""
        return self, memory

    def after_warm_up(self, memory: PyTree, warmed: PyTree) -> PyTree:
        """Return the memory for step 0, given the first `memory` and the warm-up's last one."""
        return warmed
