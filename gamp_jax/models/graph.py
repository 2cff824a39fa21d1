"""This module lets a user state any graph of random matrices and nonlinearities."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, PyTree

from gamp_jax._backend import as_pytree, keeping_precision
from gamp_jax._utils import checks
from gamp_jax._utils.numerics import working_dtype
from gamp_jax.engine.draws import Draws
from gamp_jax.engine.ensemble import AbstractEnsemble
from gamp_jax.engine.instance import Instance, draw_data
from gamp_jax.engine.network import Network, RandomMatrix
from gamp_jax.engine.rules import Rule, as_rule
from gamp_jax.engine.vertex import At, Edge, Rows, Vertex, reverse
from gamp_jax.ensembles.laws import Independent
from gamp_jax.models.base import AbstractModel, Problem
from gamp_jax.models.observing import observed_edge_matrix, worst
from gamp_jax.models.readouts import Readout
from gamp_jax.operators.measuring import check_symmetric, transposed
from gamp_jax.ranges import Ratio
from gamp_jax.transports.stored import EdgeMatrix

Phases = tuple[tuple[Edge, ...], ...]
"""A step updates these groups of edges in turn, and the edges of a group at once."""
Start = ArrayLike | Callable[[Array, int], Array] | None
"""An edge starts from values, from a function `(key, rows) -> array`, or from normals if None."""
Value = TypeVar("Value")


class Graph(AbstractModel):
    """A `Graph` states the AMP iteration on a symmetric directed graph (Gerbelot and Berthier).

    Edge (v, w) carries the variable x = A m − Onsager term, of w's dimension, where m is the
    output of its rule at v. A has entries N(0, 1/N), N being the sum over edges of the dimensions
    of their variables. The reverse edge has the transpose, so a loop's matrix is symmetric.

    Args:
        sizes: the dimension of each vertex, divided by the `size` of a run.
        rules: for each edge, a function `at -> message` (see `At`) or a `Rule`.
        start: the variables at step 0: a number, an array, a function `(key, rows) -> array`,
            None for standard normals, or a dictionary of these with an entry for each edge.
        data: side data by vertex: arrays with one row for each of its rows, or a function
            `(key, rows) -> arrays`. Rules read it as `at.data`.
        columns: the number of columns (q) of every variable, or a dictionary by edge. By
            default variables are vectors.
        schedule: `"synchronous"` updates all edges at once. `"sweep"` visits the vertices in
            the order of `sizes` and then back, each using the newest variables. A list of lists
            of edges updates those groups in turn.
        ensembles: by edge, the law of a matrix whose entries are not independent Gaussians of one
            variance. Name one edge of a pair: its target has the rows, its source the columns.
    """

    shares: dict[Vertex, Ratio]
    rules: dict[Edge, Rule]
    start: dict[Edge, Start]
    data: dict[Vertex, PyTree]
    ensembles: dict[Edge, AbstractEnsemble]
    columns: tuple[tuple[Edge, int], ...] = eqx.field(static=True)
    phases: Phases = eqx.field(static=True)

    def __init__(
        self,
        sizes: Mapping[Any, ArrayLike],
        rules: Mapping[Any, Rule | Callable[[At], Array]],
        start: Start | Mapping[Any, Start] = None,
        *,
        data: Mapping[Any, PyTree] | None = None,
        columns: int | Mapping[Any, int] | None = None,
        schedule: str | Sequence[Sequence[Edge]] = "synchronous",
        ensembles: Mapping[Any, AbstractEnsemble] | None = None,
    ) -> None:
        _check_edges(sizes, rules)
        self.shares = {vertex: checks.owned(ratio) for vertex, ratio in sizes.items()}
        self.rules = {edge: as_rule(rule) for edge, rule in rules.items()}
        starts = _by_edge("start", start, rules)
        if missing := [edge for edge in rules if edge not in starts]:
            raise ValueError(f"start has no entry for edge {missing[0]}.")
        self.start = {
            edge: as_pytree(x)
            if x is None or callable(x)
            else checks.finite(f"The start of edge {edge}", x)
            for edge, x in starts.items()
        }
        self.data = {
            vertex: as_pytree(checks.owned(source)) for vertex, source in (data or {}).items()
        }
        if strangers := [vertex for vertex in self.data if vertex not in sizes]:
            raise ValueError(f"data names the vertex {strangers[0]!r}, which is not in sizes.")
        self.columns = tuple(
            (edge, checks.count(f"The number of columns of edge {edge}", count))
            for edge, count in _by_edge("columns", columns, rules).items()
            if count is not None
        )
        self.phases = _phases(schedule, list(sizes), list(rules))
        self.ensembles = _by_edge("ensembles", ensembles or {}, rules)
        for edge, ensemble in self.ensembles.items():
            checks.instance(
                f"The ensemble of edge {edge}", ensemble, AbstractEnsemble, "an ensemble"
            )
            if edge == reverse(edge):
                ensemble.check_loop(f"edge {edge}")
            elif reverse(edge) in self.ensembles:
                raise ValueError(
                    f"Edge {edge} shares a matrix with its reverse: give one ensemble."
                )
        for edge in rules:
            if reverse(edge) not in self.ensembles:
                self.ensembles.setdefault(edge, Independent())

    @keeping_precision
    def observe(self, matrices: Mapping[Edge, ArrayLike], key: Array | None = None) -> Problem:
        """Pair the graph with stored matrices, one for each pair of opposite edges.

        The matrix of (v, w) has w's dimension as rows and v's as columns. Its entries should
        have variance 1/N; one that clearly has another is used as given, with its own variance
        in the Onsager term. `key` draws side data that was given as a function.
        """
        _by_edge("matrices", matrices, self.rules)
        for edge in self.rules:
            if sum(other in matrices for other in {edge, reverse(edge)}) != 1:
                raise ValueError(f"Give exactly one matrix for edge {edge} and its reverse.")
        measured, designs, counts = {}, {}, {}
        for (source, target), values in matrices.items():
            name = f"The matrix of edge {source, target}"
            if (source, target) not in self.ensembles:
                values, source, target = transposed(name, values), target, source
            edge = source, target
            measured[edge], designs[edge] = observed_edge_matrix(name, values, self.ensembles[edge])
            matrix = measured[edge].matrix
            rows = counts.setdefault(target, matrix.shape[0])
            shape = (rows, counts.setdefault(source, matrix.shape[1]))
            checks.shape(name, jax.ShapeDtypeStruct(matrix.shape, float), shape)
            if source == target:
                check_symmetric(name, matrix)
        nominal, edge_matrices = 1 / sum(counts[target] for _, target in self.rules), {}
        for edge, edge_matrix in measured.items():
            matrix, variance = edge_matrix.matrix, edge_matrix.variance
            spread = 10 / (matrix.shape[0] * matrix.shape[1]) ** 0.5
            is_nominal = jnp.abs(jnp.log(variance / nominal)) < spread
            edge_matrices[edge] = EdgeMatrix(matrix, jnp.where(is_nominal, nominal, variance))
        if key is None and any(callable(source) for source in self.data.values()):
            raise TypeError("This graph draws its side data, so observe needs key=.")
        key = jax.random.key(0) if key is None else checks.key(key)
        network = self.network()
        data = draw_data(network, Draws(key, network, counts, working_dtype(edge_matrices)))
        instance = Instance({v: Rows(n) for v, n in counts.items()}, data, {})
        return Problem(self, edge_matrices, instance, worst(designs.values()))

    def sizes(self) -> dict[Vertex, Ratio]:
        return self.shares

    def ratios(self) -> list[Ratio]:
        return list(self.shares.values())

    def lengths(self) -> dict[Vertex, int]:
        given = [(edge[1], x) for edge, x in self.start.items()] + list(self.data.items())
        return super().lengths() | {
            vertex: len(leaf)
            for vertex, source in given
            for leaf in ([] if callable(source) else jax.tree.leaves(source))
            if np.ndim(leaf) > 0
        }

    def has_whole_vectors(self) -> bool:
        return bool(self.lengths())

    def network(self) -> Network:
        variance = 1 / sum(self.shares[target] for _, target in self.rules)  # pyright: ignore[reportArgumentType, reportCallIssue]
        return Network(
            rules=self.rules,
            matrices={e: RandomMatrix(variance, None, law) for e, law in self.ensembles.items()},
            phases=self.phases,
            start=self.start,
            data=self.data,
            columns=self.columns,
        )

    def metrics(self, view: dict[Vertex, At]) -> tuple[dict[str, Array], tuple[()]]:
        return {}, ()

    def readout(self, view: dict[Vertex, At]) -> Readout:
        return Readout({(v, w): view[w].x[v] for v, w in self.rules})


def _check_edges(sizes: Mapping[Any, ArrayLike], rules: Mapping[Any, object]) -> None:
    """Raise unless each edge has a rule, a reverse and known ends, and each vertex has an edge.

    The vertices must also have positive sizes, and names of one type.
    """
    if not rules:
        raise ValueError("A graph needs at least one edge in rules.")
    if len({type(vertex) for vertex in sizes}) > 1:
        raise TypeError(f"The vertices' names must all have one type, but they are {list(sizes)}.")
    for edge, rule in rules.items():
        if not (isinstance(edge, tuple) and len(edge) == 2):
            raise TypeError(f"An edge is a pair (source, target), not {edge!r}.")
        if strangers := [vertex for vertex in edge if vertex not in sizes]:
            raise ValueError(f"Edge {edge} names the vertex {strangers[0]!r}, which has no size.")
        if reverse(edge) not in rules:
            raise ValueError(f"Edge {edge} has no reverse: add a rule for {reverse(edge)}.")
        if not (callable(rule) or isinstance(rule, Rule)):
            raise TypeError(f"The rule of edge {edge} must be a function, not {rule!r}.")
    for vertex, ratio in sizes.items():
        checks.positive(f"The size of vertex {vertex!r}", ratio)
        if not any(vertex in edge for edge in rules):
            raise ValueError(f"Vertex {vertex!r} is on no edge.")


def _by_edge(
    name: str, value: Value | Mapping[Any, Value], edges: Collection[Edge]
) -> dict[Edge, Value]:
    """Return the argument `name` as a dictionary by edge, repeating `value` if it is not one.

    A dictionary may leave edges out, but a key that is not in `edges` raises a `ValueError`.
    """
    if not isinstance(value, Mapping):
        return dict.fromkeys(edges, value)
    if strangers := [edge for edge in value if edge not in edges]:
        raise ValueError(f"{name} names {strangers[0]!r}, which is not an edge of the graph.")
    return dict(value)


def _phases(
    schedule: str | Sequence[Sequence[Edge]], vertices: list[Vertex], edges: list[Edge]
) -> Phases:
    """Return the groups of edges that `schedule` updates in turn, with each edge in exactly one."""
    if schedule == "synchronous":
        return (tuple(edges),)
    if schedule == "sweep":
        forward = [e for e in edges if vertices.index(e[0]) <= vertices.index(e[1])]
        schedule = [[e for e in forward if e[0] == v] for v in vertices]
        schedule += [[e for e in edges if e[0] == v and e not in forward] for v in vertices[::-1]]
    elif isinstance(schedule, str):
        raise ValueError(
            f"schedule must be 'synchronous', 'sweep' or a list of lists of edges: {schedule!r}."
        )
    listed = [edge for phase in schedule for edge in phase]
    for edge in [*listed, *edges]:
        if listed.count(edge) != 1 or edge not in edges:
            raise ValueError(f"A schedule must name each edge of the graph once; see {edge!r}.")
    return tuple(tuple(phase) for phase in schedule if phase)
