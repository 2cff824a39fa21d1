"""A copy of a stored matrix in int8, for quick approximate products on a CPU."""

import equinox as eqx
import jax
from jaxtyping import Array, Float

from gamp_jax._backend import cpu
from gamp_jax.operators.dense import is_dense, is_large
from gamp_jax.operators.matrix import AbstractMatrix, Transposed

LEVELS = cpu.INT8_LEVELS
"""The vectors that an `Int8Copy` multiplies must hold whole numbers within ±`LEVELS`."""


class Int8Copy(eqx.Module):
    """An `Int8Copy` approximates a stored matrix, and knows the size of its own error."""

    matrix: AbstractMatrix
    """This is the original matrix, with an int8 array in place of its one large array."""
    error: Float[Array, ""]
    """This is the root mean square error of an entry."""

    @property
    def knows_columns(self) -> bool:
        """Return whether `matrix.column_squares()` works, and gives the exact squared norms.

        The copy of a matrix that is stored by columns has the norms of the rows instead.
        """
        parts = jax.tree.leaves(self.matrix, lambda part: isinstance(part, Transposed))
        return not any(isinstance(part, Transposed) for part in parts)

    @staticmethod
    def suits(matrix: AbstractMatrix) -> bool:
        """Return whether `matrix` holds exactly one large real array, by rows or by columns."""
        return sum(is_large(part, "f") for part in jax.tree.leaves(matrix, is_dense)) == 1

    @classmethod
    def of(cls, matrix: AbstractMatrix, is_batched: bool) -> "Int8Copy | None":
        """Return the copy of a matrix that `suits`, or None if int8 cannot hold it well enough.

        `is_batched` says that the products will run under a wide `vmap`.
        """
        parts, structure = jax.tree.flatten(matrix, is_dense)
        index = [is_large(part, "f") for part in parts].index(True)
        if (converted := cpu.to_int8(parts[index].values, is_batched)) is None:
            return None
        parts[index], error = converted
        return cls(structure.unflatten(parts), error)
