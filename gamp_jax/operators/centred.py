"""A large array with its columns' means taken out, and no copy made."""

from dataclasses import dataclass

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from gamp_jax._utils.numerics import by_row, contract, squared
from gamp_jax.operators.dense import as_matrix
from gamp_jax.operators.matrix import AbstractMatrix


class Centred(AbstractMatrix):
    """A `Centred` matrix is `matrix` − `ones` `shift`ᵀ, applied without being formed.

    `matrix` has `stored_columns` columns. If `shift` is longer, it counts as having a last column
    of zeros.
    """

    matrix: AbstractMatrix
    ones: Float[Array, " n"]
    shift: Float[Array, " d"]
    """For the columns of `matrix`, these are the coefficients of their regression on `ones`."""
    stored_columns: int = eqx.field(static=True)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.ones), len(self.shift)

    def times(self, x: Array) -> Array:
        along = contract(self.ones, contract(self.shift, x), 0)
        return self.matrix.times(x[: self.stored_columns]) - along

    def transpose_times(self, x: Array) -> Array:
        image = self.matrix.transpose_times(x)
        along = contract(self.shift, contract(self.ones, x), 0)
        return (-along).at[: self.stored_columns].add(image)

    def column_squares(self) -> Array:
        return self._change_in_squares().at[: self.stored_columns].add(self.matrix.column_squares())

    def sum_of_squares(self) -> Array:
        return self.matrix.sum_of_squares() + self._change_in_squares().sum()

    def to_array(self) -> Array:
        shifts = by_row(self.ones, self.shift[None]) * self.shift[None]
        return (-shifts).at[:, : self.stored_columns].add(self.matrix.to_array())

    def _change_in_squares(self) -> Array:
        """Return what the shift adds to each column's squared norm."""
        squares = squared(self.ones).sum() * squared(self.shift)
        return squares.at[: self.stored_columns].multiply(-1)


@dataclass(frozen=True)
class CentredArray:
    """A `CentredArray` is `values` − `ones` `shift`ᵀ on the host, in a form that `observe` takes.

    If `shift` is longer than a row of `values`, those count as having a last column of zeros.
    """

    values: np.ndarray
    ones: np.ndarray
    shift: np.ndarray

    @property
    def shape(self) -> tuple[int, int]:
        """Return the numbers of rows and of columns."""
        return len(self.ones), len(self.shift)

    def __getitem__(self, rows: np.ndarray | slice) -> np.ndarray:
        chosen = np.multiply.outer(self.ones[rows], -self.shift)
        chosen[:, : self.values.shape[1]] += self.values[rows]
        return chosen

    def on_device(self) -> Centred:
        """Return this array as a `Centred` matrix, which shares large `values` in place."""
        vectors = jnp.asarray(self.ones), jnp.asarray(self.shift)
        return Centred(as_matrix(self.values), *vectors, self.values.shape[1])
