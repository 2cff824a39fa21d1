"""A sparse matrix on the device."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import lax
from jaxtyping import Array

from gamp_jax._utils import checks
from gamp_jax._utils.numerics import squared
from gamp_jax.operators.matrix import AbstractMatrix, HostMatrix


class Sparse(AbstractMatrix):
    """A `Sparse` matrix lists its stored `entries`, with the row and the column of each."""

    entries: Array
    row_of: Array
    column_of: Array
    size: tuple[int, int] = eqx.field(static=True)

    @classmethod
    def of(cls, name: str, matrix: Any) -> "Sparse":
        """Return a copy of a SciPy sparse `matrix` of any format, after checking its entries."""
        checks.shape(name, jax.ShapeDtypeStruct(matrix.shape, float), (None, None))
        listed = matrix.tocoo(copy=True)
        listed.sum_duplicates()
        entries = np.asarray(checks.numeric_array(name, listed.data))
        for index in np.flatnonzero(~np.isfinite(entries))[:1]:
            where = f"{name}[{listed.row[index]}, {listed.col[index]}]"
            raise ValueError(f"{name} must be finite, but {where} is {entries[index]}.")
        rows, columns = (jnp.asarray(index, jnp.int32) for index in (listed.row, listed.col))
        return cls(jnp.asarray(entries), rows, columns, listed.shape)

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
        """Multiply each entry by its row of `x`, and add the products up in `count` `segments`."""
        return jax.ops.segment_sum(
            (x.T * lax.broadcast_to_rank(self.entries, x.ndim)).T, segments, count
        )
