"""A copy of a stored matrix in 8 bits, whose products take a quarter or an eighth of the time."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int8

from gamp_jax._backend import cpu, devices
from gamp_jax._utils.numerics import cast
from gamp_jax.operators.matrix import AbstractMatrix, Transposed, is_dense, is_large

LEVELS = 127
_LONGEST_BATCHED = 2**31 // LEVELS**2
"""The longest sum of products of two levels that 32 bits are sure to hold."""
_SAMPLED = 2**14
"""Entries, of which the largest sets the range."""
_WORST_ERROR = 0.05


class Int8Matrix(eqx.Module):
    """Stands in for a `Dense`, in products with whole numbers within ±`LEVELS`."""

    columns: Int8[Array, "d padded"]
    """So that a product with a sparse vector reads only some of them."""
    unit: Array
    squares: Array
    """The exact squared norm of each column."""
    rows: int = eqx.field(static=True)
    is_batched: bool = eqx.field(static=True)
    """Whether it is under a wide `vmap`, where XLA's product of integers is the quickest."""

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows, len(self.columns)

    def times(self, x: Array) -> Array:
        return self._product(x, 0)[: self.rows]

    def transpose_times(self, x: Array) -> Array:
        return self._product(jnp.pad(x, (0, self.columns.shape[1] - self.rows)), 1)

    def column_squares(self) -> Array:
        return self.squares

    def _product(self, x: Array, axis: int) -> Array:
        if self.is_batched:
            axes = ((0,), (axis,)), ((), ())
            image = lax.dot_general(x.astype(np.int8), self.columns, axes, None, np.int32)
        else:
            multiply = cpu.times if axis else cpu.transpose_times
            image = multiply(self.columns, x.astype(np.float32), self.shape[1], devices.cores())
        return self.unit * image.astype(x.dtype)


class Int8Copy(eqx.Module):
    matrix: AbstractMatrix
    error: Array
    """Of an entry, in root mean square."""

    @property
    def knows_columns(self) -> bool:
        """Whether `matrix` has their norms. Of one stored by columns, it has those of the rows."""
        parts = jax.tree.leaves(self.matrix, lambda part: isinstance(part, Transposed))
        return not any(isinstance(part, Transposed) for part in parts)

    @staticmethod
    def suits(matrix: AbstractMatrix) -> bool:
        """Whether it is one large real array, stored by rows or by columns."""
        return sum(is_large(part, "f") for part in jax.tree.leaves(matrix, is_dense)) == 1

    @classmethod
    def of(cls, matrix: AbstractMatrix, is_batched: bool) -> "Int8Copy | None":
        """Of a matrix that it `suits`. None if the entries differ too much in size."""
        if is_batched and max(matrix.shape) > _LONGEST_BATCHED:
            return None
        parts, structure = jax.tree.flatten(matrix, is_dense)
        index = [is_large(part, "f") for part in parts].index(True)
        values = np.asarray(parts[index].values)
        places = np.random.default_rng(0).integers(values.size, size=_SAMPLED)
        sample = values.ravel()[places].astype(float)
        if not (unit := np.abs(sample).max() / LEVELS) > 0:
            return None
        levels, squares, misses = cpu.rounded_columns(values, unit, devices.cores())
        error = unit * (misses / values.size) ** 0.5
        if not error < _WORST_ERROR * np.mean(sample**2) ** 0.5:
            return None
        unit, error = jax.device_put(cast((unit, error), values.dtype, np))
        parts[index] = Int8Matrix(
            jax.device_put(levels), unit, jnp.asarray(squares), len(values), is_batched
        )
        return cls(structure.unflatten(parts), error)
