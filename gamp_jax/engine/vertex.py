"""`At` is what a rule sees at its vertex, and `Rows` takes averages over the vertex's rows."""

from collections.abc import Hashable

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, zero_from_primal
from jaxtyping import Array, ArrayLike, Float, PyTree

from gamp_jax._utils.numerics import by_row, contract, squared

Vertex = Hashable
Edge = tuple[Vertex, Vertex]
"""An edge is the pair (source, target)."""


def reverse(edge: Edge) -> Edge:
    """Return the edge that goes the other way. A loop is its own reverse."""
    return edge[1], edge[0]


class Rows(eqx.Module):
    """A `Rows` describes a vertex's rows: coordinates at finite size, or samples in the limit."""

    count: int = eqx.field(static=True)
    """Arrays at the vertex have this many rows, padding included."""
    weights: Float[Array, " rows"] | None = None
    """The rows have these weights, whose mean is 1. None means equal weights."""
    is_exact: bool = eqx.field(static=True, default=False)
    """This is True if the rows are quadrature nodes, which stand for infinitely many samples."""
    live: Float[Array, ""] | None = None
    """This many rows are real, if the others are padding that lets sizes share a compiled
    program."""

    @classmethod
    def padded(cls, count: int, live: Array) -> "Rows":
        """Return `count` rows of which only the first `live` are real. The rest have weight 0."""
        is_real = jnp.arange(count, dtype=jnp.int32) < live.astype(jnp.int32)
        return cls(count, jnp.where(is_real, count / live, 0), live=live)

    @property
    def size(self) -> int | Array:
        """The vertex has this many rows, without its padding."""
        return self.count if self.live is None else self.live

    @property
    def resolution(self) -> float | Array:
        """The rows are worth this many independent draws, which for quadrature is infinite."""
        return float("inf") if self.is_exact else self.size

    def masked(self, values: Array) -> Array:
        """Return `values` with zeros in the rows of padding, as a matrix must get them."""
        if self.live is None or self.weights is None:
            return values
        return jnp.where(by_row(self.weights > 0, values), values, 0)

    def weigh(self, values: Array) -> Array:
        """Multiply each row of `values` by its weight."""
        if self.weights is None:
            return values
        return values * by_row(self.weights, values)

    def reweighted(self, factors: Float[Array, " rows"]) -> "Rows":
        """Return the rows with their weights multiplied by `factors`, and scaled to mean 1."""
        weights = self.weigh(factors)
        return Rows(self.count, weights / jnp.mean(weights))

    def mean(self, values: Array) -> Array:
        """Return the weighted mean of `values` over the rows, which are its first axis."""
        return jnp.mean(self.weigh(values), axis=0)

    def gram(self, left: Array, right: Array) -> Array:
        """Return the mean over rows of conj(left) ⊗ right, which for two vectors is a scalar."""
        return contract(jnp.conj(left), self.weigh(right), (0, 0)) / self.count

    def power(self, values: Array) -> Float[Array, ""]:
        """Return the mean over rows of the squared norm of each row of `values`."""
        return jnp.sum(self.mean(squared(values)))

    def project(self, basis: Float[Array, "slots rows"], vector: Array) -> Array:
        """Return the mean over rows of `vector` times the conjugate of each vector in `basis`."""
        return contract(jnp.conj(basis), self.weigh(vector)) / self.count


class At(eqx.Module):
    """An `At` holds all that has arrived at one vertex. Each dictionary is keyed by the neighbour.

    With q columns, `onsager` and `variance` are q×q matrices; otherwise they are scalars. On a
    structured edge they have a leading axis of rows.
    """

    x: dict[Vertex, Array]
    """This variable arrived from each neighbour. Its shape is [rows] or [rows, q]."""
    onsager: dict[Vertex, Array]
    """The Onsager term that was subtracted to make each variable had this coefficient b."""
    variance: dict[Vertex, Array]
    """The noise in each variable has this variance κ."""
    change: dict[Vertex, Array]
    """The last update of each variable had this mean square."""
    step: Array
    """This is the number t of the step, counted from 0."""
    data: PyTree
    """This is the vertex's side data."""
    rows: Rows
    """This describes the vertex's rows, with their number and their weights."""
    key: Array | None = None
    """This random key is fresh for each rule and step. Only rules get it."""
    message: dict[Vertex, Array] = eqx.field(default_factory=dict)
    """The vertex last computed this message m for each neighbour. Only records get it."""
    slope: dict[Vertex, Array] = eqx.field(default_factory=dict)
    """Each message that the next step sends first has this mean derivative. Only records get it."""
    truth: Array | None = None
    """The teacher drew this value at the vertex, if that is known. Only records get it."""
    marker: Array | None = None
    """The marker has a tangent only within the Onsager derivative, which is how `hold` knows."""

    @classmethod
    def of_one(
        cls,
        neighbour: Vertex,
        x: Array,
        onsager: Array,
        variance: Array,
        rows: Rows,
        data: PyTree = None,
    ) -> "At":
        """Return the `At` of a vertex with one neighbour, as if its run had settled long ago.

        Its `change` is 0, and its `step` is later than any schedule.
        """
        still = jnp.zeros((), variance.dtype)
        fields = {neighbour: x}, {neighbour: onsager}, {neighbour: variance}, {neighbour: still}
        return cls(*fields, jnp.int32(2**30), data, rows)

    def mean(self, values: ArrayLike) -> Array:
        """Return the mean over rows of `values`, which has the shape [rows, ...].

        The mean respects the weights of samples. The Onsager derivative treats it as a constant,
        and other gradients pass through it.
        """
        dtype = jax.tree.leaves(self.x)[0].dtype
        values = jnp.asarray(values, dtype if jnp.iscomplexobj(values) else jnp.finfo(dtype).dtype)
        if values.shape[:1] != (self.rows.count,):
            raise ValueError(
                f"at.mean needs the vertex's {self.rows.count} rows on its first axis, "
                f"not shape {values.shape}."
            )
        return self.hold(self.rows.mean(values))

    def hold(self, value: Array) -> Array:
        """Return `value`, a function of all rows, as a constant for the Onsager derivative."""
        return value if self.marker is None else _hold(value, self.marker)


@jax.custom_jvp
def _hold(value: Array, marker: Array) -> Array:
    """Return `value`, with no tangent whenever `marker` has one."""
    return value


def _hold_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array | SymbolicZero]
) -> tuple[Array, Array]:
    """Pass the value's tangent through `_hold` only if the marker's tangent is a symbolic zero."""
    value, _ = primals
    tangent, marker = tangents
    if isinstance(marker, SymbolicZero):
        return value, tangent
    return value, zero_from_primal(value, symbolic_zeros=True)


_hold.defjvp(_hold_jvp, symbolic_zeros=True)
