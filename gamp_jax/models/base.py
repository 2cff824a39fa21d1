"""What a model provides, and the problems that it makes."""

import abc
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, TypeVar

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, ArrayLike, PyTree

from gamp_jax._backend import compiled, is_transforming, portable
from gamp_jax._utils import checks
from gamp_jax._utils.numerics import cast, widest_dtype, working_dtype
from gamp_jax.engine.draws import Draws
from gamp_jax.engine.instance import Instance
from gamp_jax.engine.iteration import Iteration, State
from gamp_jax.engine.network import Network
from gamp_jax.engine.vertex import At, Edge, Vertex
from gamp_jax.models.readouts import Readout
from gamp_jax.operators.design import Design
from gamp_jax.operators.matrix import check_unchanged
from gamp_jax.ranges import Ratio
from gamp_jax.transports import resources
from gamp_jax.transports.stored import EdgeMatrix, draw_stored

Result = TypeVar("Result")


class AbstractModel(eqx.Module):
    """A statement from which the engine gets a solver, a simulator and a prediction."""

    signal: ClassVar[Vertex | None] = None
    """The vertex of the quantity to estimate."""
    has_observations: ClassVar[bool] = True
    """Whether the side data of a problem are observations (y)."""

    @abc.abstractmethod
    def sizes(self) -> dict[Vertex, Ratio]:
        """The dimension of each vertex, divided by `size`. Raises if there is no teacher."""

    @abc.abstractmethod
    def ratios(self) -> Sequence[Ratio | None]:
        """The model's own numbers from which `sizes` follow."""

    @abc.abstractmethod
    def network(self) -> Network: ...

    @abc.abstractmethod
    def metrics(
        self, view: dict[Vertex, At]
    ) -> tuple[dict[str, Array], tuple[dict[str, Array], ...]]:
        """The metrics of one step, and of each layer, whichever transport filled the rows."""

    @abc.abstractmethod
    def readout(self, view: dict[Vertex, At]) -> Readout: ...

    @property
    def is_bayes_optimal(self) -> bool:
        return False

    @property
    def is_convex(self) -> bool:
        """Whether the student minimises a convex objective, so that no start changes its answer."""
        return False

    def adjust(self, iteration: Iteration, state: State) -> State:
        """Return the state from which `solve` goes on after a step. A model may speed it up."""
        return state

    def outline(self) -> Network:
        """The network with shapes in place of its arrays: enough to plan a run."""
        return _outline(self)

    def lengths(self) -> dict[Vertex, int]:
        """The dimensions that arrays within the model fix."""
        return {
            vertex: length
            for edge, matrix in self.outline().matrices.items()
            for vertex, length in zip(edge, matrix.ensemble.lengths(), strict=True)
            if length is not None
        }

    def has_whole_vectors(self) -> bool:
        """Whether the limit must keep the model's `lengths`, and cannot repeat their rows."""
        return False

    def assess(self, view: dict[Vertex, At]) -> dict[str, Array]:
        """Estimates of the error that need no truth."""
        return {}

    def residual_ratio(self, view: dict[Vertex, At]) -> Array | None:
        """The power of the observations' scores, over that which the student's model expects."""
        return None

    def default_damping(self) -> ArrayLike | None:
        """None leaves it to the run."""
        return None

    def sample_share(self) -> float:
        """The share of the usual samples that state evolution takes by default."""
        terms = max(matrix.ensemble.terms for matrix in self.outline().matrices.values())
        return 1.0 if terms <= 4 else 4.0  # Many blocks leave each with few samples.

    def dimensions(
        self, size: int | None, like: "AbstractModel | None" = None
    ) -> tuple[dict[Vertex, int], float]:
        """The number of rows of each vertex, and the size. A model `like` it saves tracing it."""
        like = self if like is None else like
        if checks.is_traced(sizes := self.sizes()):
            raise TypeError(
                "alpha and the sizes of vertices set array shapes here, so they cannot be traced. "
                "Keep them Python floats, and use equinox.filter_jit or filter_grad on a model."
            )
        sizes, lengths = {v: float(np.asarray(ratio)) for v, ratio in sizes.items()}, like.lengths()
        weighted = dict(like.outline().weighted)
        if size is None and not (lengths or weighted):
            raise TypeError("Give the dimension of the problem as size=.")
        implied = (length / sizes[vertex] for vertex, length in (lengths or weighted).items())
        total = next(implied) if size is None else checks.count("size", size)
        counts = {vertex: round(ratio * total) for vertex, ratio in sizes.items()}
        for vertex, count in counts.items():
            if count < 1:
                raise ValueError(f"At size {size}, vertex {vertex!r} has no rows.")
            if count != lengths.get(vertex, count):
                raise ValueError(
                    f"At size {total:g} vertex {vertex!r} has {count} rows, but the model's "
                    f"arrays for it have {lengths[vertex]}."
                )
            if count % weighted.get(vertex, 1):
                raise ValueError(
                    f"At size {total:g} vertex {vertex!r} has {count} rows, which is not a "
                    f"multiple of its {weighted[vertex]} weights."
                )
        for edge, matrix in like.outline().matrices.items():
            matrix.ensemble.check_shape(
                f"The matrix of edge {edge}", (counts[edge[1]], counts[edge[0]])
            )
        return counts, total

    def sample(
        self, key: Array, size: int | None = None, *, shard: bool | None = None
    ) -> "Problem":
        """Draw a problem with stored matrices, and keep the truth beside it for the metrics.

        `shard` splits the matrices by rows over all devices: by default, if one cannot hold them.
        """
        counts, total = self.dimensions(size)
        entries = resources.stored_entries(self.outline(), counts)
        job = f"Storing the matrices of size {total:g}"
        is_sharded = resources.should_shard(entries, working_dtype(self), job, shard)
        edge_matrices, instance = _draw(self, checks.key(key), counts, total, is_sharded)
        is_plain = all(m.ensemble.is_iid for m in self.outline().matrices.values())
        return Problem(self, edge_matrices, instance, "independent" if is_plain else "unchecked")

    def adapted_to(self, problem: "Problem") -> "AbstractModel":
        """This model, checked against a problem's data and told what they imply."""
        return self

    def as_observed(self, edge: Edge, edge_matrix: EdgeMatrix) -> EdgeMatrix:
        """Restate a drawn matrix in the units in which a user would observe it."""
        return edge_matrix


class Problem(eqx.Module):
    """A model with its matrices and data, from `model.observe` or `model.sample`."""

    model: AbstractModel
    edge_matrices: dict[Edge, EdgeMatrix]
    instance: Instance
    design: Design = eqx.field(static=True, default="unchecked")
    """What a look at the matrices showed."""
    count: int | None = eqx.field(static=True, default=None)
    """Of right-hand sides, if there are several. The instance's arrays then lead with that axis."""

    def with_model(self, model: AbstractModel) -> "Problem":
        """The same data under a model of the same kind, with no new pass over the matrices."""
        checks.instance("model", model, type(self.model), f"a {type(self.model).__name__}")
        return replace(self, model=model.adapted_to(self))

    def for_each(self, function: Callable[..., Result], *others: PyTree) -> Result:
        """`function(problem, *others)`, mapped over the right-hand sides if there are several."""
        if self.count is None:
            return function(self, *others)

        def one(data: PyTree, truth: PyTree, *others: PyTree) -> Result:
            instance = replace(self.instance, data=data, truth=truth)
            return function(replace(self, instance=instance, count=None), *others)

        return jax.vmap(one)(self.instance.data, self.instance.truth, *others)

    @property
    def matrices(self) -> dict[Edge, Array]:
        """The matrix of one edge of each opposite pair, first layer first."""
        check_unchanged(self.edge_matrices)
        edges = self.model.outline().edges
        with jax.enable_x64(jax.enable_x64.value or (self.is_double and not is_transforming())):
            arrays = [
                (e, self.edge_matrices[e].matrix.to_array())
                for e in edges
                if e in self.edge_matrices
            ]
        return dict(portable(arrays))

    @property
    def matrix(self) -> Array:
        """The matrix of a model that has one."""
        if len(self.edge_matrices) != 1:
            raise AttributeError("This problem has several matrices: use .matrices.")
        return next(iter(self.matrices.values()))

    @property
    def y(self) -> Array | None:
        """The observations of a model that has them."""
        data = self.instance.data if self.model.has_observations else {}
        return self._as_given(next(iter(data.values()), None))

    @property
    def truth(self) -> Array | None:
        """The signal, if it is known. Only metrics and records read it."""
        return self._as_given(self.instance.truth.get(self.model.signal))

    @property
    def dtype(self) -> np.dtype:
        """The matrices set the precision of a run, so that they are never converted."""
        return working_dtype([edge_matrix.variance for edge_matrix in self.edge_matrices.values()])

    @property
    def is_double(self) -> bool:
        return (
            widest_dtype(
                [edge_matrix.variance for edge_matrix in self.edge_matrices.values()]
            ).itemsize
            == 8
        )

    def _as_given(self, values: Array | None) -> Array | None:
        return values.T if self.count and values is not None else values


@compiled
def _draw(
    model: AbstractModel,
    key: Array,
    counts: dict[Vertex, int],
    size: float,
    is_sharded: bool,
) -> tuple[dict[Edge, EdgeMatrix], Instance]:
    dtype = working_dtype(model)
    model = cast(model, dtype)
    network = model.network()
    transport, instance = draw_stored(
        network, Draws(key, network, counts, dtype, None, is_sharded), size
    )
    return {
        edge: model.as_observed(edge, edge_matrix)
        for edge, edge_matrix in transport.edge_matrices.items()
    }, instance


@compiled
def _outline(model: AbstractModel) -> Network:
    network = cast(model, working_dtype(model)).network()
    return jax.tree.map(lambda x: _Shape(x.shape) if eqx.is_array(x) else x, network)


@dataclass(frozen=True)
class _Shape:
    shape: tuple[int, ...]

    def __len__(self) -> int:
        return self.shape[0]
