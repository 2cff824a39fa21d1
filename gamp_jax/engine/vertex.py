"""What a rule sees at its vertex, and how it averages over the vertex's rows."""

from collections.abc import Hashable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, zero_from_primal
from jaxtyping import Array, ArrayLike, Float

from gamp_jax._utils.numerics import by_row, contract, squared

Vertex = Hashable
Edge = tuple[Vertex, Vertex]


def reverse(edge: Edge) -> Edge:
    return edge[1], edge[0]


class Rows(eqx.Module):
    """A vertex's rows: coordinates at finite size, or weighted samples in the limit."""

    count: int = eqx.field(static=True)
    weights: Float[Array, " rows"] | None = None
    """Of mean 1. None means equal weights."""
    is_exact: bool = eqx.field(static=True, default=False)
    """Whether the rows are quadrature nodes, which stand for infinitely many."""
    live: Float[Array, ""] | None = None
    """If the rows are padded, so that sizes share a compiled program: how many are real."""

    @classmethod
    def padded(cls, count: int, live: Array) -> "Rows":
        is_real = jnp.arange(count, dtype=jnp.int32) < live.astype(jnp.int32)
        return cls(count, jnp.where(is_real, count / live, 0), live=live)

    @property
    def size(self) -> Any:
        return self.count if self.live is None else self.live

    @property
    def resolution(self) -> Any:
        """The number of independent draws that the rows are worth."""
        return float("inf") if self.is_exact else self.size

    def masked(self, values: Array) -> Array:
        """With zeros in the padding, as a matrix must get them."""
        if self.live is None or self.weights is None:
            return values
        return jnp.where(by_row(self.weights > 0, values), values, 0)

    def weigh(self, values: Array) -> Array:
        if self.weights is None:
            return values
        return values * by_row(self.weights, values)

    def reweighted(self, factors: Float[Array, " rows"]) -> "Rows":
        weights = self.weigh(factors)
        return Rows(self.count, weights / jnp.mean(weights))

    def mean(self, values: Array) -> Array:
        return jnp.mean(self.weigh(values), axis=0)

    def gram(self, left: Array, right: Array) -> Array:
        """The mean over rows of the outer product; a scalar for two vectors."""
        return contract(jnp.conj(left), self.weigh(right), (0, 0)) / self.count

    def power(self, values: Array) -> Float[Array, ""]:
        """The mean over rows of the squared norm."""
        return jnp.sum(self.mean(squared(values)))

    def project(self, basis: Float[Array, "slots rows"], vector: Array) -> Array:
        """The mean over rows of `vector` times each row of `basis`."""
        return contract(jnp.conj(basis), self.weigh(vector)) / self.count


class At(eqx.Module):
    """Everything that has arrived at one vertex. Each dictionary is keyed by the neighbour.

    With q columns, `onsager` and `variance` are q×q matrices; otherwise they are scalars.
    On a structured edge they have a leading axis of rows.
    """

    x: dict[Vertex, Array]
    """The variable that arrived: [rows], or [rows, q]."""
    onsager: dict[Vertex, Array]
    """The Onsager coefficient (b) that was subtracted to make it."""
    variance: dict[Vertex, Array]
    """Its noise variance (κ)."""
    change: dict[Vertex, Array]
    """The mean square of its last update."""
    step: Array
    """The step (t), from 0."""
    data: Any
    """The vertex's side data."""
    rows: Rows
    key: Array | None = None
    """A random key, fresh for each rule and step. Rules only."""
    message: dict[Vertex, Array] = eqx.field(default_factory=dict)
    """The latest message (m) from this vertex to each neighbour. Records only."""
    slope: dict[Vertex, Array] = eqx.field(default_factory=dict)
    """The mean derivative of each message that the next step sends first. Records only."""
    truth: Array | None = None
    """The teacher's value here, where it is known. Records only."""
    marker: Array | None = None
    """Has a tangent only within the Onsager derivative, which tells `mean` to hold still."""

    @classmethod
    def of_one(
        cls,
        neighbour: Vertex,
        x: Array,
        onsager: Array,
        variance: Array,
        rows: Rows,
        data: Any = None,
    ) -> "At":
        """A vertex with one neighbour, long after its run has settled."""
        still = jnp.zeros((), variance.dtype)
        fields = {neighbour: x}, {neighbour: onsager}, {neighbour: variance}, {neighbour: still}
        return cls(*fields, jnp.int32(2**30), data, rows)

    def mean(self, values: ArrayLike) -> Array:
        """Average `values`, of shape [rows, ...], over rows.

        It respects sample weights. The Onsager derivative holds it fixed; other gradients pass.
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
        """Keep a function of all rows out of the Onsager derivative, as `mean` is."""
        return value if self.marker is None else _hold(value, self.marker)


@jax.custom_jvp
def _hold(value: Array, marker: Array) -> Array:
    return value


def _hold_jvp(primals: tuple[Array, Array], tangents: tuple[Any, Any]) -> tuple[Array, Array]:
    value, _ = primals
    tangent, marker = tangents
    if isinstance(marker, SymbolicZero):
        return value, tangent
    return value, zero_from_primal(value, symbolic_zeros=True)


_hold.defjvp(_hold_jvp, symbolic_zeros=True)
