"""A graph as the engine runs it. Every model, and `Graph`, translates itself into one."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
from jaxtyping import Array, ArrayLike

from gamp_jax.engine.rules import Rule
from gamp_jax.engine.vertex import Edge, Vertex, reverse


class Ensemble(eqx.Module):
    """The law of the matrix that an edge shares with its reverse.

    Entries are N(0, `variance` / size). A `spike` adds (`spike` / size) U Vᵀ, where U and V hold
    the teacher's values at the two ends.
    """

    variance: ArrayLike = 1.0
    spike: ArrayLike | None = None


class Message(eqx.Module):
    """A message (m) with its mean derivative in the variable that came the other way."""

    value: Array
    slope: Array


class Plant(eqx.Module):
    """One step of the teacher, which draws the truth or the observations at `vertex`.

    `draw(normals, incoming, weighted)` maps standard normals of shape [`normals`, rows] to the
    value of each row and its weight. `incoming` is the matrix times the truth at `parent`.
    Only if `weighted` may it return weights, and so cover discrete variables evenly.
    """

    draw: Callable[[Array, Any, bool], tuple[Array, Array | None]]
    normals: int = eqx.field(static=True)
    vertex: Vertex = eqx.field(static=True)
    parent: Vertex | None = eqx.field(static=True, default=None)
    observed: bool = eqx.field(static=True, default=False)
    """Observed values become side data. Rules never see the others."""


class Spectral(eqx.Module):
    """Leave a symmetric start along the unstable direction of the linearised iteration."""

    power: Array
    """The mean square of the first message on `edge`. At 0 the plain start stands."""
    edge: Edge = eqx.field(static=True)
    steps: int = eqx.field(static=True)
    """The most steps that the direction may take to settle."""


class Network(eqx.Module):
    """Rules on the edges of a symmetric directed graph, and how a run begins and ends."""

    rules: dict[Edge, Rule]
    ensembles: dict[Edge, Ensemble]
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
    teacher: tuple[Plant, ...] = ()
    spectral: Spectral | None = None
    columns: tuple[tuple[Edge, int], ...] = eqx.field(static=True, default=())
    """The edges whose variables are matrices, each with its number of columns (q)."""
    estimates: tuple[Edge, ...] = eqx.field(static=True, default=())
    """The edges whose messages must settle, and must not blow up. With none, all must settle."""

    @property
    def edges(self) -> tuple[Edge, ...]:
        return tuple(edge for phase in self.phases for edge in phase)

    @property
    def vertices(self) -> tuple[Vertex, ...]:
        return tuple(dict.fromkeys(source for source, _ in self.edges))

    @property
    def teacher_edges(self) -> tuple[Edge, ...]:
        return tuple((p.parent, p.vertex) for p in self.teacher if p.parent is not None)

    def ensemble(self, edge: Edge) -> Ensemble:
        return self.ensembles[edge if edge in self.ensembles else reverse(edge)]

    def row_shape(self, edge: Edge) -> tuple[int, ...]:
        """The shape of one row of the edge's variable and message: () or (q,)."""
        return tuple(count for other, count in self.columns if other == edge)

    def width(self, edge: Edge) -> int:
        return max(self.row_shape(edge), default=1)

    def is_rowwise(self, vertex: Vertex) -> bool:
        return all(rule.rowwise for (source, _), rule in self.rules.items() if source == vertex)
