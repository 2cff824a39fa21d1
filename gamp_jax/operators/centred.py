"""A large array with its columns' means taken out, and no copy made."""

from dataclasses import dataclass

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from gamp_jax._utils.numerics import by_row, contract, squared
from gamp_jax.operators.matrix import AbstractMatrix, as_matrix


class Centred(AbstractMatrix):
    """`matrix` − `ones` `shift`ᵀ. Where `shift` is longer, `matrix` has a last column of zeros."""

    matrix: AbstractMatrix
    ones: Float[Array, " n"]
    shift: Float[Array, " d"]
    """For the columns of `matrix`, their regression on `ones`."""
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
        return self._moved().at[: self.stored_columns].add(self.matrix.column_squares())

    def sum_of_squares(self) -> Array:
        return self.matrix.sum_of_squares() + self._moved().sum()

    def to_array(self) -> Array:
        shifts = by_row(self.ones, self.shift[None]) * self.shift[None]
        return (-shifts).at[:, : self.stored_columns].add(self.matrix.to_array())

    def _moved(self) -> Array:
        """What the shift adds to each column's squared norm."""
        squares = squared(self.ones).sum() * squared(self.shift)
        return squares.at[: self.stored_columns].multiply(-1)


@dataclass(frozen=True)
class CentredArray:
    """The same on the host, as `observe` takes it."""

    values: np.ndarray
    ones: np.ndarray
    shift: np.ndarray

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.ones), len(self.shift)

    def __getitem__(self, rows: np.ndarray | slice) -> np.ndarray:
        chosen = np.multiply.outer(self.ones[rows], -self.shift)
        chosen[:, : self.values.shape[1]] += self.values[rows]
        return chosen

    def on_device(self) -> Centred:
        vectors = jnp.asarray(self.ones), jnp.asarray(self.shift)
        return Centred(as_matrix(self.values), *vectors, self.values.shape[1])
