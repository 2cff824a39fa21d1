"""The interface of every matrix: its two products, and the norms of its rows and columns."""

import abc
from typing import TypeAlias, TypeGuard

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jaxtyping import Array, ArrayLike, Float, PyTree

from gamp_jax._backend import (
    compiled,
    devices,
    is_transforming,
    keeping_precision,
    kept_with_its_matrix,
)
from gamp_jax._utils import checks
from gamp_jax._utils.numerics import contract, squared

HostMatrix: TypeAlias = "np.ndarray | scipy.sparse.csc_array"

_BLOCK = 2**17
"""The columns' squared norms are summed over blocks of about this many entries."""


class AbstractMatrix(eqx.Module):
    """An `AbstractMatrix` is an n×d matrix A, known by its products with vectors."""

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int, int]:
        """Return (n, d), the numbers of rows and of columns."""

    @abc.abstractmethod
    def times(self, x: Array) -> Array:
        """Return A x, for a vector or a matrix x."""

    @abc.abstractmethod
    def transpose_times(self, x: Array) -> Array:
        """Return Aᵀ x, with no conjugation, for a vector or a matrix x."""

    @abc.abstractmethod
    def column_squares(self) -> Float[Array, " d"]:
        """Return the squared norm of each column. An operator may give their mean for each."""

    @property
    def dtype(self) -> np.dtype:
        """Return the dtype of the entries."""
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
        """Fetch the entries of a stored matrix for `on_host`, which keeps them."""
        return np.asarray(_in_full(self))

    def adjoint_times(self, x: Array) -> Array:
        """Return Aᴴ x, the product with the conjugate transpose."""
        return jnp.conj(self.transpose_times(jnp.conj(x)))

    def sum_of_squares(self) -> Float[Array, ""]:
        """Return Σᵢⱼ |Aᵢⱼ|², the squared Frobenius norm."""
        return self.column_squares().sum()

    def row_squares(self) -> Float[Array, " n"]:
        """Return the squared norm of each row, or if that is not known their mean."""
        return jnp.full(self.shape[0], self.sum_of_squares() / self.shape[0])

    def to_array(self) -> Float[Array, "n d"]:
        """Return all the entries as a dense array on the device."""
        if self.shape[0] < self.shape[1]:
            return self.transpose_times(jnp.eye(self.shape[0], dtype=self.dtype)).T
        return self.times(jnp.eye(self.shape[1], dtype=self.dtype))

    def __getitem__(self, rows: np.ndarray) -> Array:
        """Return the rows with these indices, as a dense array."""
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
    """Return the rows with these `indices`, from products of Aᵀ with unit vectors."""
    return matrix.transpose_times(jax.nn.one_hot(indices, matrix.shape[0], dtype=matrix.dtype).T).T


class AbstractMutable(AbstractMatrix):
    """An `AbstractMutable` matrix stays with its user, who could change it after it is checked."""

    checksum: eqx.AbstractVar[Array | None]
    """This is the matrix's product with a fixed vector, from the time of the check."""


def _is_mutable(part: object) -> TypeGuard[AbstractMutable]:
    """Return whether a node of a pytree is a matrix that its user could change."""
    return isinstance(part, AbstractMutable)


def with_checksums(matrix: AbstractMatrix) -> AbstractMatrix:
    """Return the matrix with a checksum in each part that its user could change.

    Under a transform no checksum can be taken, and so it is None.
    """

    def with_checksum(part: PyTree) -> PyTree:
        if not _is_mutable(part):
            return part
        checksum = None if is_transforming() else _checksum(part)
        return eqx.tree_at(lambda m: m.checksum, part, checksum, is_leaf=lambda x: x is None)

    return jax.tree.map(with_checksum, matrix, is_leaf=_is_mutable)


@compiled
def _checksum(matrix: AbstractMatrix) -> Array:
    """Return A v, for a fixed v whose entries Knuth's multiplicative hash scatters from 1 to 2."""
    places = jnp.arange(matrix.shape[1], dtype=np.uint32) * np.uint32(2654435761)
    return matrix.times((1 + places.astype(np.float32) / 2.0**32).astype(matrix.dtype))


@keeping_precision
def check_unchanged(tree: PyTree) -> None:
    """Raise a `ValueError` if a matrix in `tree` is not what it was when it was checked."""
    for part in jax.tree.leaves(tree, _is_mutable):
        if not _is_mutable(part) or part.checksum is None or is_transforming():
            continue
        old, new = jax.device_get((part.checksum, _checksum(part)))
        if not np.all(np.abs(new - old) <= 32 * np.finfo(old.dtype).eps * np.abs(old).max()):
            raise ValueError(
                "The matrix has changed since observe checked it. Call observe again, or give it a "
                "copy: a large NumPy array is read in place, and an operator's functions are "
                "called anew."
            )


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


class Transposed(AbstractMatrix):
    """A `Transposed` matrix is the transpose of `matrix`, whose two products it swaps."""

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


class Sharded(AbstractMatrix):
    """A `Sharded` matrix is split by rows over all devices.

    Rows of zeros are added to make the shares equal, and `rows` is the number without them.
    """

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
def shard(matrix: ArrayLike) -> Sharded:
    """Return a matrix for `observe`, split by rows over the devices of all processes.

    Each process passes the same array, and reads only its own rows, so it may be a `numpy.memmap`.
    """
    values = checks.numeric_array("The matrix", matrix)
    checks.shape("The matrix", values, (None, None))
    (rows, columns), count = values.shape, jax.device_count()
    share = -(-rows // count)

    def part(index: tuple[slice, ...] | None) -> np.ndarray:
        block = np.array(values[index])
        return block if len(block) == share else np.pad(block, ((0, share - len(block)), (0, 0)))

    padded = jax.make_array_from_callback((share * count, columns), devices.along(0), part)
    return Sharded(Dense(padded), rows)
