"""Dense arrays on the device, with no copy of a large one that the user already holds."""

from typing import Literal, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from gamp_jax._backend import devices
from gamp_jax._utils.numerics import contract, squared
from gamp_jax.operators.changes import AbstractMutable
from gamp_jax.operators.matrix import AbstractMatrix, Transposed

_WORTH_BORROWING = 2**24
"""A NumPy matrix of fewer bytes than this is copied, and a larger one is read in place."""
_LARGE_BYTES = 50_000_000
"""An array of fewer bytes than this stays in cache, and would not repay loading the kernels."""
_BLOCK = 2**17
"""The columns' squared norms are summed over blocks of about this many entries."""


class Dense(AbstractMatrix):
    """A `Dense` matrix holds all its entries as one array on the device."""

    values: Float[Array, "n d"]

    @property
    def shape(self) -> tuple[int, int]:
        return self.values.shape[-2], self.values.shape[-1]

    @property
    def is_stored(self) -> bool:
        return True

    def _to_host(self) -> np.ndarray:
        return np.asarray(self.values)

    def times(self, x: Array) -> Array:
        return contract(self.values, x)

    def transpose_times(self, x: Array) -> Array:
        # Written as (xᵀ A)ᵀ: with Aᵀ on the left, XLA on CPU transposes the matrix at every step.
        return contract(jnp.atleast_2d(x.T), self.values).T.reshape(-1, *x.shape[1:])

    def row_squares(self) -> Float[Array, " n"]:
        return jnp.einsum("ij,ij->i", jnp.conj(self.values), self.values, precision="highest").real

    def sum_of_squares(self) -> Float[Array, ""]:
        return self.row_squares().sum()

    def column_squares(self) -> Float[Array, " d"]:
        # In blocks, since XLA on CPU would first square a copy of the whole matrix.
        rows, columns = self.shape
        block = max(1, min(rows, _BLOCK // columns))

        def add(index: Array, total: Array) -> Array:
            part = jax.lax.dynamic_slice_in_dim(self.values, index * block, block)
            return total + squared(part).sum(axis=0)

        rest = squared(self.values[rows - rows % block :]).sum(axis=0)
        return jax.lax.fori_loop(0, rows // block, add, rest)

    def to_array(self) -> Float[Array, "n d"]:
        return self.values


class Borrowed(AbstractMutable):
    """A `Borrowed` matrix reads a NumPy array in place, from its first aligned entry on.

    XLA shares only aligned memory, which begins `offset` entries in. Row i of `body` is then A[i,
    offset:] followed by A[i + 1, :offset]. Products skip that wrapped end, and take the first
    columns and the last row from small copies.
    """

    body: Dense
    first_columns: Dense
    """These are zero from column `offset` on, so that no shape depends on the address."""
    last_row: Dense
    """The last row is laid out like a row of `body`, with zeros for the wrapped end."""
    offset: Array
    checksum: Array | None

    @property
    def shape(self) -> tuple[int, int]:
        return self.first_columns.shape[0], self.body.shape[1]

    @property
    def is_stored(self) -> bool:
        return True

    def _from_offset(self, x: Array) -> Array:
        """Return `x` with zeros in its first `offset` rows."""
        kept = jnp.arange(len(x), dtype=self.offset.dtype) >= self.offset
        return jnp.where(kept.reshape((-1,) + (1,) * (x.ndim - 1)), x, 0)

    def times(self, x: Array) -> Array:
        rolled = jnp.roll(self._from_offset(x), -self.offset, axis=0)
        rest = jnp.concatenate([self.body.times(rolled), self.last_row.times(rolled)])
        return rest + self.first_columns.times(x[: self.first_columns.shape[1]])

    def transpose_times(self, x: Array) -> Array:
        rolled = self.body.transpose_times(x[:-1]) + self.last_row.transpose_times(x[-1:])
        return self._unroll(rolled, self.first_columns.transpose_times(x))

    def _unroll(self, rolled: Array, first: Array) -> Array:
        """Return one value for each column of A, from those of `body` and of `first_columns`."""
        return self._from_offset(jnp.roll(rolled, self.offset, axis=0)).at[: len(first)].add(first)

    def row_squares(self) -> Float[Array, " n"]:
        """Return each row's squared norm, to within rounding of the next row's first entries."""
        first = self.first_columns.row_squares()
        rest = jnp.maximum(self.body.row_squares() - first[1:], 0)
        return first + jnp.concatenate([rest, self.last_row.row_squares()])

    def sum_of_squares(self) -> Float[Array, ""]:
        corner = jnp.sum(squared(self.first_columns.values[0]))
        return corner + self.body.sum_of_squares() + self.last_row.sum_of_squares()

    def column_squares(self) -> Float[Array, " d"]:
        rolled = self.body.column_squares() + self.last_row.column_squares()
        return self._unroll(rolled, self.first_columns.column_squares())

    def to_array(self) -> Float[Array, "n d"]:
        rolled = jnp.concatenate([self.body.values, self.last_row.values])
        return self._unroll(rolled.T, self.first_columns.values.T).T


def is_dense(part: object) -> TypeGuard[Dense]:
    """Return whether a node of a pytree is a `Dense` matrix."""
    return isinstance(part, Dense)


def is_large(part: object, kind: Literal["f", "c"]) -> bool:
    """Return whether `part` is a `Dense` matrix too large for the CPU's cache.

    It must also be real if the `kind` is "f", and complex if it is "c".
    """
    return is_dense(part) and part.dtype.kind == kind and part.values.nbytes >= _LARGE_BYTES


def as_matrix(values: Array | np.ndarray) -> AbstractMatrix:
    """Return a two-dimensional array as a matrix on the device, sharing memory if possible."""
    if isinstance(values, jax.Array):
        return Dense(values)
    values = np.asarray(values, jax.dtypes.canonicalize_dtype(values.dtype))
    if jax.default_backend() != "cpu" or values.nbytes < _WORTH_BORROWING:
        return Dense(jax.device_put(values.copy()))
    if values.flags.f_contiguous and not values.flags.c_contiguous:
        return Transposed(as_matrix(values.T))
    values = np.ascontiguousarray(values)
    (rows, columns), strip = values.shape, devices.ALIGNMENT // values.itemsize
    offset = -values.ctypes.data % devices.ALIGNMENT // values.itemsize
    if rows < 2 or columns < strip:
        return Dense(jax.device_put(values.copy()))
    body = values.reshape(-1)[offset : offset + (rows - 1) * columns].reshape(-1, columns)
    first_columns = np.pad(values[:, :offset], ((0, 0), (0, strip - offset)))
    last_row = np.pad(values[-1:, offset:], ((0, 0), (0, offset)))
    body, first, last = (Dense(jax.device_put(part)) for part in (body, first_columns, last_row))
    return Borrowed(
        body=body,
        first_columns=first,
        last_row=last,
        offset=jnp.asarray(offset, jnp.int32),
        checksum=None,
    )
