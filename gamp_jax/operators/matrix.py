"""A stored matrix and its two products, with no copy of what the user already holds."""

import abc
from typing import Any, TypeAlias, TypeGuard

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jaxtyping import Array, Float

from gamp_jax._backend import compiled, devices, is_transforming, keeping_precision
from gamp_jax._backend import kept_with_its_matrix as kept_with_its_matrix
from gamp_jax._utils import checks
from gamp_jax._utils.numerics import contract, squared

HostMatrix: TypeAlias = "np.ndarray | scipy.sparse.csc_array"

_WORTH_BORROWING = 2**24
"""Smaller matrices, in bytes, are copied."""
_LARGE_BYTES = 50_000_000
"""A smaller array stays in cache, and would not repay loading the kernels."""
_BLOCK = 2**17


class AbstractMatrix(eqx.Module):
    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int, int]: ...

    @abc.abstractmethod
    def times(self, x: Array) -> Array:
        """A x, for a vector or a matrix x."""

    @abc.abstractmethod
    def transpose_times(self, x: Array) -> Array:
        """Aᵀ x, for a vector or a matrix x."""

    @abc.abstractmethod
    def column_squares(self) -> Float[Array, " d"]:
        """The squared norm of each column."""

    @property
    def dtype(self) -> Any:
        return next(x.dtype for x in jax.tree.leaves(self) if eqx.is_inexact_array(x))

    @property
    def is_stored(self) -> bool:
        """Return whether one device holds the entries as they are, so that `on_host` works."""
        return False

    def on_host(self) -> HostMatrix:
        """Return the entries of a stored matrix as a NumPy array, or if sparse as a CSC array.

        The result must not be changed. It is kept for as long as the matrix lives, since making
        it may take a copy. A matrix that is not stored raises a `TypeError`.
        """
        if not self.is_stored:
            raise TypeError(f"The entries of this {type(self).__name__} matrix are not stored.")
        return _kept_on_host(self)

    def _to_host(self) -> HostMatrix:
        """Return what `on_host` keeps."""
        return np.asarray(_in_full(self))

    def adjoint_times(self, x: Array) -> Array:
        """Aᴴ x."""
        return jnp.conj(self.transpose_times(jnp.conj(x)))

    def sum_of_squares(self) -> Float[Array, ""]:
        return self.column_squares().sum()

    def row_squares(self) -> Float[Array, " n"]:
        """Return the squared norm of each row, or if that is not known their mean."""
        return jnp.full(self.shape[0], self.sum_of_squares() / self.shape[0])

    def to_array(self) -> Float[Array, "n d"]:
        if self.shape[0] < self.shape[1]:
            return self.transpose_times(jnp.eye(self.shape[0], dtype=self.dtype)).T
        return self.times(jnp.eye(self.shape[1], dtype=self.dtype))

    def __getitem__(self, rows: np.ndarray) -> Array:
        """The rows with these indices."""
        return _some_rows(self, rows)


@kept_with_its_matrix
def _kept_on_host(matrix: AbstractMatrix) -> HostMatrix:
    """Return the entries of a stored matrix on the host, fetched only once."""
    return matrix._to_host()


@compiled
def _in_full(matrix: AbstractMatrix) -> Array:
    """Return all the entries of a matrix, from one compiled program."""
    return matrix.to_array()


@compiled
def _some_rows(matrix: AbstractMatrix, indices: np.ndarray) -> Array:
    return matrix.transpose_times(jax.nn.one_hot(indices, matrix.shape[0], dtype=matrix.dtype).T).T


class AbstractMutable(AbstractMatrix):
    """A matrix whose entries stay with its user, who could change them after they were checked."""

    imprint: eqx.AbstractVar[Array | None]
    """Its product with a fixed vector, as it was then."""


def _is_mutable(part: Any) -> TypeGuard[AbstractMutable]:
    return isinstance(part, AbstractMutable)


def imprinted(matrix: AbstractMatrix) -> AbstractMatrix:
    """Return the matrix with an imprint of each part that its user could change."""

    def with_imprint(part: Any) -> Any:
        if not _is_mutable(part):
            return part
        imprint = None if is_transforming() else _imprint(part)
        return eqx.tree_at(lambda m: m.imprint, part, imprint, is_leaf=lambda x: x is None)

    return jax.tree.map(with_imprint, matrix, is_leaf=_is_mutable)


@compiled
def _imprint(matrix: AbstractMatrix) -> Array:
    places = jnp.arange(matrix.shape[1], dtype=np.uint32) * np.uint32(2654435761)
    return matrix.times((1 + places.astype(np.float32) / 2.0**32).astype(matrix.dtype))


@keeping_precision
def check_unchanged(tree: Any) -> None:
    """Raise a `ValueError` if a matrix in `tree` is not what it was when it was checked."""
    for part in jax.tree.leaves(tree, _is_mutable):
        if not _is_mutable(part) or part.imprint is None or is_transforming():
            continue
        old, new = jax.device_get((part.imprint, _imprint(part)))
        if not np.all(np.abs(new - old) <= 32 * np.finfo(old.dtype).eps * np.abs(old).max()):
            raise ValueError(
                "The matrix has changed since observe checked it. Call observe again, or give it a "
                "copy: a large NumPy array is read in place, and an operator's functions are "
                "called anew."
            )


class Dense(AbstractMatrix):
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


class Transposed(AbstractMatrix):
    matrix: AbstractMatrix

    @property
    def shape(self) -> tuple[int, int]:
        return self.matrix.shape[1], self.matrix.shape[0]

    @property
    def is_stored(self) -> bool:
        return self.matrix.is_stored

    def times(self, x: Array) -> Array:
        return self.matrix.transpose_times(x)

    def transpose_times(self, x: Array) -> Array:
        return self.matrix.times(x)

    def sum_of_squares(self) -> Float[Array, ""]:
        return self.matrix.sum_of_squares()

    def column_squares(self) -> Float[Array, " d"]:
        return self.matrix.row_squares()

    def row_squares(self) -> Float[Array, " n"]:
        return self.matrix.column_squares()

    def to_array(self) -> Float[Array, "n d"]:
        return self.matrix.to_array().T


class Borrowed(AbstractMutable):
    """A NumPy matrix read in place, from its first aligned entry, `offset` entries in.

    Row i of `body` is then A[i, offset:] followed by A[i + 1, :offset]. Products skip that
    wrapped end, and take the first columns and the last row from small copies.
    """

    body: Dense
    first_columns: Dense
    """Zero from column `offset` on, so that its shape does not depend on the address."""
    last_row: Dense
    """Laid out like a row of `body`, with zeros for the wrapped end."""
    offset: Array
    imprint: Array | None

    @property
    def shape(self) -> tuple[int, int]:
        return self.first_columns.shape[0], self.body.shape[1]

    @property
    def is_stored(self) -> bool:
        return True

    def _from_offset(self, x: Array) -> Array:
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
        return self._from_offset(jnp.roll(rolled, self.offset, axis=0)).at[: len(first)].add(first)

    def row_squares(self) -> Float[Array, " n"]:
        """To within rounding of the next row's first entries, which `body` holds too."""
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


class Sharded(AbstractMatrix):
    """Split by rows over all devices, with rows of zeros added to make the shares equal."""

    padded: Dense
    rows: int = eqx.field(static=True)

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows, self.padded.shape[1]

    def times(self, x: Array) -> Array:
        return jax.lax.with_sharding_constraint(self.padded.times(x), devices.along(None))[
            : self.rows
        ]

    def transpose_times(self, x: Array) -> Array:
        extra = [(0, self.padded.shape[0] - self.rows)] + [(0, 0)] * (x.ndim - 1)
        return jax.lax.with_sharding_constraint(
            self.padded.transpose_times(jnp.pad(x, extra)), devices.along(None)
        )

    def column_squares(self) -> Float[Array, " d"]:
        return jax.lax.with_sharding_constraint(
            squared(self.padded.values).sum(axis=0), devices.along(None)
        )

    def to_array(self) -> Float[Array, "n d"]:
        return self.padded.values[: self.rows]


@keeping_precision
def shard(matrix: Any) -> Sharded:
    """A matrix for `observe`, split by rows over the devices of all processes.

    Each process passes the same array, and reads only its own rows, so it may be a `numpy.memmap`.
    """
    values = checks.numeric_array("The matrix", matrix)
    checks.shape("The matrix", values, (None, None))
    (rows, columns), count = values.shape, jax.device_count()
    share = -(-rows // count)

    def part(index: Any) -> np.ndarray:
        block = np.array(values[index])
        return block if len(block) == share else np.pad(block, ((0, share - len(block)), (0, 0)))

    padded = jax.make_array_from_callback((share * count, columns), devices.along(0), part)
    return Sharded(Dense(padded), rows)


def is_dense(part: Any) -> bool:
    return isinstance(part, Dense)


def is_large(part: Any, kind: str) -> bool:
    """Whether `part` is an array beyond the cache, real for the `kind` "f" or complex for "c"."""
    return is_dense(part) and part.dtype.kind == kind and part.values.nbytes >= _LARGE_BYTES


def as_matrix(values: Any) -> Any:
    """Put a two-dimensional array on the device, sharing its memory where that is possible."""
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
    parts = [Dense(jax.device_put(part)) for part in (body, first_columns, last_row)]
    return Borrowed(*parts, offset=jnp.asarray(offset, jnp.int32), imprint=None)  # pyright: ignore[reportCallIssue, reportArgumentType]
