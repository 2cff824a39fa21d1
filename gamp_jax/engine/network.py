"""A `Network` is a graph as the engine runs it. Every model translates itself into one."""

from collections.abc import Callable, Mapping
from typing import Any, cast

import equinox as eqx
from jaxtyping import Array, ArrayLike, PyTree

from gamp_jax.engine.ensemble import AbstractEnsemble, Unstored
from gamp_jax.engine.matrix_structure import Structure
from gamp_jax.engine.rules import Rule
from gamp_jax.engine.vertex import Edge, Vertex, reverse


class RandomMatrix(eqx.Module):
    """A `RandomMatrix` is the law of the matrix that an edge shares with its reverse.

    Entries come from `ensemble`, which must be given, and are scaled to the variance
    `variance`/size. A `spike` adds (`spike`/size) U Vᵀ, where U and V hold the teacher's values at
    the two ends.
    """

    variance: Array
    spike: Array | None
    ensemble: AbstractEnsemble

    def __init__(
        self,
        variance: ArrayLike = 1.0,
        spike: ArrayLike | None = None,
        ensemble: AbstractEnsemble | None = None,
    ) -> None:
        if ensemble is None:
            raise TypeError("A RandomMatrix needs ensemble=, such as ensembles.Independent().")
        # A Python number stays one, so that it is a constant of the compiled program.
        self.variance, self.spike = cast(Array, variance), cast(Array | None, spike)
        self.ensemble = ensemble


class Message(eqx.Module):
    """A `Message` holds a message m, and its mean derivative in the reverse edge's variable."""

    value: Array
    slope: Array


class TeacherStep(eqx.Module):
    """A `TeacherStep` draws the truth at `vertex` from `law`, which is a prior or a channel.

    `law.draw(normals, weighted)` maps standard normals, [`law.normals`, rows], to the value of each
    row and its weight. With a `parent`, the matrix times the parent's truth comes between those two
    arguments, and each column has its own normals. Only if `weighted` may it return weights, and so
    cover discrete variables evenly.
    """

    law: Any
    """This is a factor, whose type the engine does not know."""
    vertex: Vertex = eqx.field(static=True)
    parent: Vertex | None = eqx.field(static=True, default=None)
    observed: bool = eqx.field(static=True, default=False)
    """Observed values become side data. Rules never see the others."""


class Spectral(eqx.Module):
    """A `Spectral` says how to leave a start that symmetry makes a fixed point."""

    active: Array
    """If this is True, the run leaves along the unstable direction of the linearised iteration."""
    nudged: Array
    """If this is True and `active` is not, a little noise is added to the first message."""
    variance: Array
    """The prior at the source of `edge` has this variance."""
    odd_moments: dict[Edge, tuple[Array, Array]]
    """The truth that each of these edges estimates has this standardised mean and this skewness."""
    edge: Edge = eqx.field(static=True)
    """The first message crosses this edge."""
    steps: int = eqx.field(static=True)
    """The direction may take at most this many steps to settle."""


class Network(eqx.Module):
    """A `Network` holds the rules and matrices of a symmetric directed graph, and its teacher.

    It also says in which order edges are updated, and how a run begins and ends.
    """

    rules: dict[Edge, Rule]
    """Each directed edge has a rule, which computes its message."""
    matrices: dict[Edge, RandomMatrix]
    """One edge of each opposite pair is a key here. Its matrix has the rows of its target."""
    phases: tuple[tuple[Edge, ...], ...] = eqx.field(static=True)
    """A step updates these groups in turn, and the edges of a group at once."""
    start: Mapping[Edge, ArrayLike | Callable[[Array, int], ArrayLike] | None] = eqx.field(
        default_factory=dict
    )
    """An edge's first variable is a number, an array, a function `(key, rows) -> array`, or None
    for standard normals. Edges that are left out start at 0."""
    first_messages: dict[Edge, Message] = eqx.field(default_factory=dict)
    """These replace the rules' output at step 0. Each is the same for every row."""
    data: dict[Vertex, PyTree] = eqx.field(default_factory=dict)
    """A vertex's side data is a pytree of arrays, or a function `(key, rows) -> pytree`."""
    teacher: tuple[TeacherStep, ...] = ()
    """These steps draw the truth, in this order."""
    spectral: Spectral | None = None
    """This is set if the usual start may be a fixed point."""
    columns: tuple[tuple[Edge, int], ...] = eqx.field(static=True, default=())
    """The variables of these edges are matrices, each with this number of columns q."""
    estimates: tuple[Edge, ...] = eqx.field(static=True, default=())
    """The messages of these edges must settle, and must not blow up. With none, all must settle."""
    replicated: tuple[Vertex, ...] = eqx.field(static=True, default=())
    """These vertices have given coordinates, each of which the limit samples in a run of rows."""
    weighted: tuple[tuple[Vertex, int], ...] = eqx.field(static=True, default=())
    """The rule of each of these vertices has this many weights. Its rows are a multiple of that."""
    least_steps: int = eqx.field(static=True, default=0)
    """The rules change over this many steps, so a pause among them is not convergence."""
    is_complex: bool = eqx.field(static=True, default=False)
    """This is True if variables and matrices are complex. Slopes and variances are always real."""

    @property
    def edges(self) -> tuple[Edge, ...]:
        """These are all the directed edges, in the order in which a step updates them."""
        return tuple(edge for phase in self.phases for edge in phase)

    @property
    def vertices(self) -> tuple[Vertex, ...]:
        """These are all the vertices, in the order in which they first send a message."""
        return tuple(dict.fromkeys(source for source, _ in self.edges))

    def matrix(self, edge: Edge) -> RandomMatrix:
        """Return the law of the matrix that `edge` shares with its reverse."""
        return self.matrices[edge if edge in self.matrices else reverse(edge)]

    def refusal(self, transport: Unstored) -> str | None:
        """Return the reason why some ensemble cannot serve this transport, or None if all can."""
        reasons = (matrix.ensemble.refusal(transport) for matrix in self.matrices.values())
        return next(filter(None, reasons), None)

    def structure(self, edge: Edge, data: dict[Vertex, PyTree]) -> Structure | None:
        """Return the structure of the matrix in the direction of `edge`, or None if it has none.

        `data` holds the side data of each vertex, on which the structure may depend.
        """
        if edge in self.matrices:
            return self.matrices[edge].ensemble.structure(data.get(edge[1]))
        structure = self.structure(reverse(edge), data)
        return structure and structure.reversed()

    def structures(self, data: dict[Vertex, PyTree]) -> dict[Edge, Structure]:
        """Return the structure of each directed edge that has one, given the side data."""
        return {edge: s for edge in self.edges if (s := self.structure(edge, data)) is not None}

    def noise_copies(self, edge: Edge) -> int:
        """Return how many independent tables of noise a lazy or limit product on `edge` needs.

        Each term of the structure needs its own, unless the terms reach disjoint rows of the
        target.
        """
        ensemble = self.matrix(edge).ensemble
        return 1 if (edge in self.matrices) == ensemble.splits_target else ensemble.terms

    def normals(self, teacher_step: TeacherStep) -> int:
        """Return how many standard normals this step of the teacher takes for each row."""
        parent = teacher_step.parent
        return teacher_step.law.normals * (
            1 if parent is None else self.column_count((parent, teacher_step.vertex))
        )

    def row_shape(self, edge: Edge) -> tuple[int, ...]:
        """Return the shape of one row of the edge's variable and message: () or (q,)."""
        return tuple(count for other, count in self.columns if other == edge)

    def column_count(self, edge: Edge) -> int:
        """Return the number of columns of the edge's variable, which is 1 for a vector."""
        return max(self.row_shape(edge), default=1)

    def is_rowwise(self, vertex: Vertex) -> bool:
        """Say whether every rule of `vertex` is declared to treat each row alone."""
        return all(rule.rowwise for (source, _), rule in self.rules.items() if source == vertex)
