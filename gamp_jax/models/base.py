"""A model states an inference task, and a problem pairs the model with matrices and data.

Each refers to the other, since `model.sample` returns a problem and `problem.model` a model.
"""

import abc
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, TypeVar

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, ArrayLike, PyTree

from gamp_jax._backend import compiled, float64_if, portable
from gamp_jax._utils import checks
from gamp_jax._utils.numerics import cast, widest_dtype, working_dtype
from gamp_jax.engine.draws import Draws
from gamp_jax.engine.instance import Instance
from gamp_jax.engine.iteration import Iteration, State
from gamp_jax.engine.network import Network
from gamp_jax.engine.vertex import At, Edge, Vertex
from gamp_jax.models.readouts import Readout
from gamp_jax.operators.changes import check_unchanged
from gamp_jax.operators.design import Design
from gamp_jax.ranges import Ratio
from gamp_jax.transports import resources
from gamp_jax.transports.stored import EdgeMatrix, draw_stored

Result = TypeVar("Result")


class AbstractModel(eqx.Module):
    """A model is one statement, from which come a solver, a simulator and a prediction.

    Several methods take a `view`, which holds what has arrived at each vertex after a step.
    """

    signal: ClassVar[Vertex | None] = None
    """The quantity to estimate lives at this vertex."""
    has_observations: ClassVar[bool] = True
    """This is True if the side data of a problem are the observations y."""

    @abc.abstractmethod
    def sizes(self) -> dict[Vertex, Ratio]:
        """Return the dimension of each vertex, divided by a run's `size`.

        A `ValueError` is raised if the model has no teacher to draw data from.
        """

    @abc.abstractmethod
    def ratios(self) -> Sequence[Ratio | None]:
        """Return the model's own fields, such as `alpha`, from which `sizes` follow."""

    @abc.abstractmethod
    def network(self) -> Network:
        """Return the graph that the engine runs: its rules, matrices, schedule and teacher."""

    @abc.abstractmethod
    def metrics(
        self, view: dict[Vertex, At]
    ) -> tuple[dict[str, Array], tuple[dict[str, Array], ...]]:
        """Return the metrics of one step by name, and those of each layer if there are several.

        The rows of `view` may be coordinates or the weighted samples of state evolution.
        """

    @abc.abstractmethod
    def readout(self, view: dict[Vertex, At]) -> Readout:
        """Return the estimate that `view` holds, with its variance and whatever else is known."""

    @property
    def is_bayes_optimal(self) -> bool:
        """Return whether the student uses the teacher's own prior and channels."""
        return False

    @property
    def is_convex(self) -> bool:
        """Return whether the student minimises a convex objective, whose answer needs no start."""
        return False

    def adjust(self, iteration: Iteration, state: State) -> State:
        """Return the state from which `solve` goes on after a step. A model may speed it up."""
        return state

    def outline(self) -> Network:
        """Return the network with shapes in place of its arrays, which is enough to plan a run."""
        return _outline(self)

    def lengths(self) -> dict[Vertex, int]:
        """Return the dimension of each vertex that is fixed by an array within the model."""
        return {
            vertex: length
            for edge, matrix in self.outline().matrices.items()
            for vertex, length in zip(edge, matrix.ensemble.lengths(), strict=True)
            if length is not None
        }

    def has_whole_vectors(self) -> bool:
        """Return whether state evolution must keep the `lengths`, and cannot repeat rows."""
        return False

    def assess(self, view: dict[Vertex, At]) -> dict[str, Array]:
        """Return the metrics that judge a run on data in hand, with no need of the truth."""
        return {}

    def residual_ratio(self, view: dict[Vertex, At]) -> Array | None:
        """Return the mean square of the observations' scores, over what the student expects.

        It is near 1 if the student's model is true, and None if the student states no such model.
        """
        return None

    def default_damping(self) -> ArrayLike | None:
        """Return the damping that this model needs, or None to leave the choice to the run."""
        return None

    def sample_share(self) -> float:
        """Return the multiple of the usual number of samples that state evolution should take."""
        terms = max(matrix.ensemble.terms for matrix in self.outline().matrices.values())
        return 1.0 if terms <= 4 else 4.0  # Many blocks leave each with few samples.

    def dimensions(
        self, size: int | None, like: "AbstractModel | None" = None
    ) -> tuple[dict[Vertex, int], float]:
        """Return the number of rows of each vertex at this `size`, and the size itself.

        With a size of None, the model's own arrays must imply one. A model `like` this one, with
        the same shapes, is traced in its place, which saves time if it has been traced before.
        """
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
        """Return this model, checked against the data of `problem` and told what those imply.

        The data may imply a number of columns, or complex values.
        """
        return self

    def as_observed(self, edge: Edge, edge_matrix: EdgeMatrix) -> EdgeMatrix:
        """Restate a drawn matrix in the units in which a user would observe it."""
        return edge_matrix


class Problem(eqx.Module):
    """A problem is a model with matrices and data, from `model.observe` or `model.sample`."""

    model: AbstractModel
    edge_matrices: dict[Edge, EdgeMatrix]
    instance: Instance
    design: Design = eqx.field(static=True, default="unchecked")
    """This says how well the matrices suit AMP's theory, as far as a look at them showed."""
    count: int | None = eqx.field(static=True, default=None)
    """There are this many right-hand sides, or just one if this is None.

    With several, the instance's arrays have them on their first axis.
    """

    def with_model(self, model: AbstractModel) -> "Problem":
        """Return the same data under a model of the same kind, without rereading the matrices."""
        checks.instance("model", model, type(self.model), f"a {type(self.model).__name__}")
        return replace(self, model=model.adapted_to(self))

    def for_each(self, function: Callable[..., Result], *others: PyTree) -> Result:
        """Return `function(problem, *others)`, mapped over the right-hand sides if there are any.

        With several, `function` gets a problem with one, and `others` are mapped along their first
        axis.
        """
        if self.count is None:
            return function(self, *others)

        def one(data: PyTree, truth: PyTree, *others: PyTree) -> Result:
            instance = replace(self.instance, data=data, truth=truth)
            return function(replace(self, instance=instance, count=None), *others)

        return jax.vmap(one)(self.instance.data, self.instance.truth, *others)

    @property
    def matrices(self) -> dict[Edge, Array]:
        """Return the matrix of one edge of each opposite pair, first layer first."""
        check_unchanged(self.edge_matrices)
        edges = self.model.outline().edges
        with float64_if(self.is_double):
            arrays = [
                (e, self.edge_matrices[e].matrix.to_array())
                for e in edges
                if e in self.edge_matrices
            ]
        return dict(portable(arrays))

    @property
    def matrix(self) -> Array:
        """Return the matrix, for a model that has only one."""
        if len(self.edge_matrices) != 1:
            raise AttributeError("This problem has several matrices: use .matrices.")
        return next(iter(self.matrices.values()))

    @property
    def y(self) -> Array | None:
        """Return the observations, or None for a model that has none."""
        data = self.instance.data if self.model.has_observations else {}
        return self._as_given(next(iter(data.values()), None))

    @property
    def truth(self) -> Array | None:
        """Return the true signal, or None if it is unknown. Only metrics and records read it."""
        return self._as_given(self.instance.truth.get(self.model.signal))

    @property
    def dtype(self) -> np.dtype:
        """Return the real dtype of a run. The matrices set it, so that they are never converted."""
        return working_dtype([edge_matrix.variance for edge_matrix in self.edge_matrices.values()])

    @property
    def is_double(self) -> bool:
        """Return whether the matrices are in double precision, even if JAX has that disabled."""
        return (
            widest_dtype(
                [edge_matrix.variance for edge_matrix in self.edge_matrices.values()]
            ).itemsize
            == 8
        )

    def _as_given(self, values: Array | None) -> Array | None:
        """Return `values` with any right-hand sides on the last axis, where the user had them."""
        return values.T if self.count and values is not None else values


@compiled
def _draw(
    model: AbstractModel,
    key: Array,
    counts: dict[Vertex, int],
    size: float,
    is_sharded: bool,
) -> tuple[dict[Edge, EdgeMatrix], Instance]:
    """Draw the matrices, the truth and the data of a problem with `counts` rows at each vertex."""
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
    """Return the model's network with a `_Shape` in place of each array."""
    network = cast(model, working_dtype(model)).network()
    return jax.tree.map(lambda x: _Shape(x.shape) if eqx.is_array(x) else x, network)


@dataclass(frozen=True)
class _Shape:
    """A `_Shape` stands in for an array of which only the shape is needed."""

    shape: tuple[int, ...]

    def __len__(self) -> int:
        return self.shape[0]
