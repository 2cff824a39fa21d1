"""What the iteration asks of a transport."""

import abc
from typing import Any, ClassVar

import equinox as eqx
from jaxtyping import Array

from gamp_jax.engine.structure import Structure
from gamp_jax.engine.vertex import Edge


class AbstractTransport(eqx.Module):
    """Constant during a run. What a transport learns on the way goes in its `memory`."""

    gains: eqx.AbstractVar[dict[Edge, Array]]
    """The variance of an entry times the source's dimension: it turns the mean square of a
    message into the variance κ, and its mean slope into the Onsager coefficient b."""

    structures: eqx.AbstractVar[dict[Edge, Structure]]
    """For the edges whose entries are not all alike."""
    has_history: ClassVar[bool] = True
    """Whether steps have a joint law. If not, keys and probes need not be fresh."""
    stride: ClassVar[int] = 1
    """The steps taken between checks for the end of a run. Above 1 they form an inner loop,
    without which XLA would copy a large memory twice at every step."""

    @abc.abstractmethod
    def send(self, memory: Any, edge: Edge, message: Array, echo: Array) -> tuple[Array, Any]:
        """Return A `message` − `echo`, where `echo` is the Onsager term, and the new memory."""
