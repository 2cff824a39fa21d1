"""What a model provides, and the problems that it makes."""

import abc
from typing import Any, ClassVar

import equinox as eqx
import numpy as np
from jaxtyping import Array, ArrayLike

from gamp_jax import checks, resources
from gamp_jax.engine.draws import Draws
from gamp_jax.engine.instance import Instance
from gamp_jax.engine.network import Network
from gamp_jax.engine.transports.explicit import Link, draw_stored
from gamp_jax.engine.vertex import At, Edge, Vertex
from gamp_jax.numerics import cast, working_dtype


class AbstractModel(eqx.Module):
    """A statement from which the engine gets a solver, a simulator and a prediction."""

    signal: ClassVar[Vertex | None] = None
    """The vertex of the quantity to estimate."""

    @abc.abstractmethod
    def sizes(self) -> dict[Vertex, ArrayLike]:
        """The dimension of each vertex, divided by `size`. Raises if there is no teacher."""

    @abc.abstractmethod
    def network(self) -> Network: ...

    @abc.abstractmethod
    def metrics(self, view: dict[Vertex, At]) -> dict[str, Array]:
        """The metrics of one step, whichever transport filled the rows."""

    @abc.abstractmethod
    def readout(self, view: dict[Vertex, At]) -> tuple[Any, Array | None]:
        """The estimate, and its posterior variance if it has one."""

    def outline(self) -> Network:
        """The network without its arrays: enough to plan a run."""
        return _outline(self)

    def implied_size(self) -> float | None:
        """The size that arrays within the model fix, if any do."""
        return None

    def dimensions(self, size: int | None) -> tuple[dict[Vertex, int], float]:
        """The number of rows of each vertex, and the size."""
        sizes = self.sizes()
        if checks.is_traced(sizes):
            raise TypeError(
                "alpha and the sizes of vertices set array shapes here, so they cannot be traced. "
                "Keep them Python floats, and use equinox.filter_jit or filter_grad on a model."
            )
        scale = self.implied_size() if size is None else checks.count("size", size)
        if scale is None:
            raise TypeError("Give the dimension of the problem as size=.")
        counts = {v: round(float(np.asarray(ratio)) * scale) for v, ratio in sizes.items()}
        for vertex, count in counts.items():
            if count < 1:
                raise ValueError(f"At size {size}, vertex {vertex!r} has no rows.")
        return counts, scale

    def sample(self, key: Array, size: int | None = None) -> "Problem":
        """Draw a problem with stored matrices, and keep the truth beside it for the metrics."""
        counts, scale = self.dimensions(size)
        entries = resources.stored_entries(self.outline(), counts)
        resources.require(entries, working_dtype(self), f"Storing the matrices of size {size}")
        return Problem(self, *_draw(self, checks.key(key), counts, scale))

    def as_observed(self, link: Link) -> Link:
        """Restate a drawn matrix in the units in which a user would observe it."""
        return link


class Problem(eqx.Module):
    """A model with its matrices and data, from `model.observe` or `model.sample`."""

    model: AbstractModel
    links: dict[Edge, Link]
    instance: Instance

    @property
    def matrices(self) -> dict[Edge, Array]:
        """The matrix of one edge of each opposite pair."""
        return {edge: link.matrix.to_array() for edge, link in self.links.items()}

    @property
    def matrix(self) -> Array:
        """The matrix of a model that has one."""
        if len(self.links) != 1:
            raise AttributeError("This problem has several matrices: use .matrices.")
        return next(iter(self.matrices.values()))

    @property
    def y(self) -> Array | None:
        """The observations of a model that has them."""
        return next(iter(self.instance.data.values()), None)

    @property
    def truth(self) -> Array | None:
        """The signal, if it is known. Only metrics and records read it."""
        return self.instance.truth.get(self.model.signal)

    @property
    def dtype(self) -> Any:
        """The matrices set the precision of a run, so that they are never converted."""
        return working_dtype([link.matrix for link in self.links.values()])


@eqx.filter_jit
def _draw(model: AbstractModel, key: Array, counts: dict[Vertex, int], size: float) -> Any:
    dtype = working_dtype(model)
    network = cast(model, dtype).network()
    transport, instance = draw_stored(network, Draws(key, network, counts, dtype), size)
    return {edge: model.as_observed(link) for edge, link in transport.links.items()}, instance


@eqx.filter_jit
def _outline(model: AbstractModel) -> Network:
    return eqx.filter(cast(model, working_dtype(model)).network(), eqx.is_array, inverse=True)
