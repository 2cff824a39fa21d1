"""The interface of every matrix: its two products, and the norms of its rows and columns."""

import abc
from typing import TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jaxtyping import Array, Float

from gamp_jax._backend import (
    cached_by_identity,
    compiled,
    keeping_precision,
)

HostMatrix: TypeAlias = "np.ndarray | scipy.sparse.csc_array | scipy.sparse.csr_array"
"""This is a matrix that NumPy or SciPy holds, for the solvers that run on the host."""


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


@cached_by_identity
@keeping_precision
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
