"""Matrices that are not stored densely: sparse ones, and the kinds of operator."""

import abc
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import lax
from jaxtyping import Array, ArrayLike

from gamp_jax._backend import keeping_precision, portable
from gamp_jax._utils import checks
from gamp_jax._utils.numerics import cast, squared, working_dtype
from gamp_jax.operators.matrix import AbstractMatrix, HostMatrix


class Sparse(AbstractMatrix):
    entries: Array
    row_of: Array
    column_of: Array
    size: tuple[int, int] = eqx.field(static=True)

    @classmethod
    def of(cls, name: str, matrix: Any) -> "Sparse":
        """From any of SciPy's sparse formats."""
        checks.shape(name, jax.ShapeDtypeStruct(matrix.shape, float), (None, None))
        matrix = matrix.tocoo(copy=True)
        matrix.sum_duplicates()
        entries = np.asarray(checks.numeric_array(name, matrix.data))
        for index in np.flatnonzero(~np.isfinite(entries))[:1]:
            where = f"{name}[{matrix.row[index]}, {matrix.col[index]}]"
            raise ValueError(f"{name} must be finite, but {where} is {entries[index]}.")
        rows, columns = (jnp.asarray(index, jnp.int32) for index in (matrix.row, matrix.col))
        return cls(jnp.asarray(entries), rows, columns, matrix.shape)

    @property
    def shape(self) -> tuple[int, int]:
        return self.size

    @property
    def is_stored(self) -> bool:
        return True

    def _to_host(self) -> HostMatrix:
        entries, *places = jax.device_get((self.entries, self.row_of, self.column_of))
        return scipy.sparse.csc_array((entries, tuple(places)), self.shape)

    def times(self, x: Array) -> Array:
        return self._sum(x[self.column_of], self.row_of, self.size[0])

    def transpose_times(self, x: Array) -> Array:
        return self._sum(x[self.row_of], self.column_of, self.size[1])

    def column_squares(self) -> Array:
        return jax.ops.segment_sum(squared(self.entries), self.column_of, self.size[1])

    def to_array(self) -> Array:
        zeros = jnp.zeros(self.size, self.entries.dtype)
        return zeros.at[self.row_of, self.column_of].set(self.entries)

    def _sum(self, x: Array, segments: Array, count: int) -> Array:
        return jax.ops.segment_sum(
            (x.T * lax.broadcast_to_rank(self.entries, x.ndim)).T, segments, count
        )


class AbstractOperator(AbstractMatrix):
    """Known by its action on one vector. It takes its precision from the data."""

    @abc.abstractmethod
    def forward(self, x: Array) -> Array: ...

    @abc.abstractmethod
    def adjoint(self, y: Array) -> Array:
        """The conjugate transpose."""

    def times(self, x: Array) -> Array:
        return on_columns(self.forward, x)

    def transpose_times(self, x: Array) -> Array:
        return jnp.conj(on_columns(self.adjoint, jnp.conj(x)))

    def __matmul__(self, x: ArrayLike) -> Array:
        """The product with a flat vector, or with a matrix of such columns, in its precision."""
        x = checks.numeric_array("x", x)
        checks.shape("x", x, (self.shape[1], *x.shape[1:2]))
        return portable(self._times_in_kind(x))

    @keeping_precision
    def _times_in_kind(self, x: Array) -> Array:
        return (cast(self, working_dtype(x)) if isinstance(self, AbstractFast) else self).times(
            jnp.asarray(x)
        )


class AbstractFast(AbstractOperator):
    """A Aᴴ is diagonal in a basis that is quick to reach, so VAMP needs no factorisation."""

    @abc.abstractmethod
    def eigenvalues(self) -> Array:
        """Of A Aᴴ, flat."""

    @abc.abstractmethod
    def filtered(self, gains: Array, y: Array) -> Array:
        """`y`, with its part along each eigenvector multiplied by a gain."""

    def column_squares(self) -> Array:
        return jnp.full(self.shape[1], self.eigenvalues().sum() / self.shape[1])


def on_columns(function: Callable[[Array], Array], x: Array) -> Array:
    """Apply a function of a vector to `x`, or to each of its columns."""
    if x.ndim == 1:
        return function(x)
    # Held flat, or XLA on a CPU may pass a reader's layout back to an FFT, which then fails.
    images = lax.optimization_barrier(jax.vmap(function)(x.T).ravel())
    return images.reshape(x.shape[1], -1).T
