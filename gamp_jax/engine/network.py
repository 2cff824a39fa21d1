"""A graph as the engine runs it. Every model, and `Graph`, translates itself into one."""

from typing import Any

import equinox as eqx
from jaxtyping import Array

from gamp_jax.engine.ensemble import AbstractEnsemble
from gamp_jax.engine.rules import Rule
from gamp_jax.engine.structure import Structure
from gamp_jax.engine.vertex import Edge, Vertex, reverse
from gamp_jax.ensembles.laws import Independent


class RandomMatrix(eqx.Module):
    """The law of the matrix that an edge shares with its reverse.

    Entries come from `ensemble`, scaled to variance `variance` / size. A `spike` adds
    (`spike` / size) U Vᵀ, where U and V hold the teacher's values at the two ends.
    """

    variance: Any = 1.0
    spike: Any = None
    ensemble: AbstractEnsemble = eqx.field(default_factory=Independent)


class Message(eqx.Module):
    """A message (m) with its mean derivative in the variable that came the other way."""

    value: Array
    slope: Array


class TeacherStep(eqx.Module):
    """One step of the teacher, which draws the truth at `vertex`.

    `law.draw(normals, weighted)` maps standard normals, [`law.normals`, rows], to the value of
    each row and its weight. With a `parent`, the matrix times the parent's truth comes between
    those two arguments, and each column has its own normals. Only if `weighted` may it return
    weights, and so cover discrete variables evenly.
    """

    law: Any
    vertex: Vertex = eqx.field(static=True)
    parent: Vertex | None = eqx.field(static=True, default=None)
    observed: bool = eqx.field(static=True, default=False)
    """Observed values become side data. Rules never see the others."""


class Spectral(eqx.Module):
    """How to leave a start that symmetry makes a fixed point."""

    active: Array
    """Whether to leave it along the unstable direction of the linearised iteration."""
    nudged: Array
    """Otherwise, whether to add a little noise to the first message."""
    variance: Array
    """Of the prior at the source of `edge`."""
    odd_moments: dict[Edge, tuple[Array, Array]]
    """The standardised mean and the skewness of the truth that each message estimates."""
    edge: Edge = eqx.field(static=True)
    steps: int = eqx.field(static=True)
    """The most steps that the direction may take to settle."""


class Network(eqx.Module):
    """Rules on the edges of a symmetric directed graph, and how a run begins and ends."""

    rules: dict[Edge, Rule]
    matrices: dict[Edge, RandomMatrix]
    """One for each pair of opposite edges. The key's matrix has the target's rows."""
    phases: tuple[tuple[Edge, ...], ...] = eqx.field(static=True)
    """A step updates these groups in turn, and the edges of a group at once."""
    start: dict[Edge, Any] = eqx.field(default_factory=dict)
    """The first variable: a number, an array, `(key, rows) -> array`, or None for standard
    normals. Edges left out start at 0."""
    first_messages: dict[Edge, Message] = eqx.field(default_factory=dict)
    """The same for every row. They replace the rules' output at step 0."""
    data: dict[Vertex, Any] = eqx.field(default_factory=dict)
    """Side data: pytrees of arrays, or `(key, rows) -> pytree`."""
    teacher: tuple[TeacherStep, ...] = ()
    spectral: Spectral | None = None
    columns: tuple[tuple[Edge, int], ...] = eqx.field(static=True, default=())
    """The edges whose variables are matrices, each with its number of columns (q)."""
    estimates: tuple[Edge, ...] = eqx.field(static=True, default=())
    """The edges whose messages must settle, and must not blow up. With none, all must settle."""
    replicated: tuple[Vertex, ...] = eqx.field(static=True, default=())
    """Vertices with given coordinates, each of which the limit samples in a run of rows."""
    weighted: tuple[tuple[Vertex, int], ...] = eqx.field(static=True, default=())
    """Vertices whose rule has weights, each with their number. Its rows are a multiple of that."""
    least_steps: int = eqx.field(static=True, default=0)
    """The steps over which the rules change. A pause among them is not convergence."""
    is_complex: bool = eqx.field(static=True, default=False)
    """Whether variables and matrices are. Slopes and variances are always real."""

    @property
    def edges(self) -> tuple[Edge, ...]:
        return tuple(edge for phase in self.phases for edge in phase)

    @property
    def vertices(self) -> tuple[Vertex, ...]:
        return tuple(dict.fromkeys(source for source, _ in self.edges))

    def matrix(self, edge: Edge) -> RandomMatrix:
        return self.matrices[edge if edge in self.matrices else reverse(edge)]

    def structure(self, edge: Edge, data: dict[Vertex, Any]) -> Structure | None:
        if edge in self.matrices:
            return self.matrices[edge].ensemble.structure(data.get(edge[1]))
        structure = self.structure(reverse(edge), data)
        return structure and structure.reversed()

    def structures(self, data: dict[Vertex, Any]) -> dict[Edge, Structure]:
        return {edge: s for edge in self.edges if (s := self.structure(edge, data)) is not None}

    def noise_copies(self, edge: Edge) -> int:
        """One for each term of the edge's matrix, unless terms reach disjoint rows."""
        ensemble = self.matrix(edge).ensemble
        return 1 if (edge in self.matrices) == ensemble.splits_target else ensemble.terms

    def normals(self, teacher_step: TeacherStep) -> int:
        """How many standard normals the teacher takes for each row."""
        parent = teacher_step.parent
        return teacher_step.law.normals * (
            1 if parent is None else self.column_count((parent, teacher_step.vertex))
        )

    def row_shape(self, edge: Edge) -> tuple[int, ...]:
        """The shape of one row of the edge's variable and message: () or (q,)."""
        return tuple(count for other, count in self.columns if other == edge)

    def column_count(self, edge: Edge) -> int:
        return max(self.row_shape(edge), default=1)

    def is_rowwise(self, vertex: Vertex) -> bool:
        return all(rule.rowwise for (source, _), rule in self.rules.items() if source == vertex)
