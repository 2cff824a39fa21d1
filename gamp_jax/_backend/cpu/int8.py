"""A matrix in int8, whose products take a quarter or an eighth of the time of float ones.

The kernels are imported where they are called, so that importing this module loads no numba.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int8

from gamp_jax._backend import devices
from gamp_jax._utils.numerics import cast

INT8_LEVELS = 127
"""An int8 entry is a whole number from −127 to 127."""
_LONGEST_BATCHED = 2**31 // INT8_LEVELS**2
"""A sum of up to this many products of two int8 entries is sure to fit in 32 bits."""
_SAMPLED = 2**14
"""The largest of this many random entries sets the range. Any larger entry is clipped."""
_WORST_ERROR = 0.05
"""A matrix is not converted if the error would pass this share of a typical entry."""


class Int8Array(eqx.Module):
    """An `Int8Array` holds an n×d matrix A as `unit` times whole numbers.

    The vectors that it multiplies must hold whole numbers within ±`INT8_LEVELS` too.
    """

    columns: Int8[Array, "d padded"]
    """The matrix is held by columns, so that a product with a sparse vector reads only some."""
    unit: Float[Array, ""]
    squares: Float[Array, " d"]
    """These are the squared norms of the columns, from before the rounding."""
    rows: int = eqx.field(static=True)
    is_batched: bool = eqx.field(static=True)
    """This is True under a wide `vmap`, where XLA's product of integers beats the kernels."""

    @property
    def shape(self) -> tuple[int, int]:
        """Return (n, d)."""
        return self.rows, len(self.columns)

    def times(self, x: Array) -> Array:
        """Return A x, for one vector x."""
        return self._product(x, 0)[: self.rows]

    def transpose_times(self, x: Array) -> Array:
        """Return Aᵀ x, for one vector x."""
        return self._product(jnp.pad(x, (0, self.columns.shape[1] - self.rows)), 1)

    def column_squares(self) -> Array:
        """Return the squared norm of each column of the original matrix."""
        return self.squares

    def _product(self, x: Array, axis: int) -> Array:
        """Return `unit` times the contraction of `x` with this `axis` of `columns`."""
        if self.is_batched:
            axes = ((0,), (axis,)), ((), ())
            image = lax.dot_general(x.astype(np.int8), self.columns, axes, None, np.int32)
        else:
            from gamp_jax._backend.cpu.products import streamed_product

            image = streamed_product(self.columns, x, transposed=axis == 0)
        return self.unit * image.astype(x.dtype)


def to_int8(matrix: Float[Array, "n d"], is_batched: bool) -> tuple[Int8Array, Array] | None:
    """Return a real matrix in int8, with the root mean square error of an entry.

    Return None if the entries are all 0, or differ too much in size. `is_batched` says that the
    products will run under a wide `vmap`. Their sums must then fit in 32 bits, so the result is
    also None for a matrix that is too long.
    """
    if is_batched and max(matrix.shape) > _LONGEST_BATCHED:
        return None
    from gamp_jax._backend.cpu.int8_rounding import int8_columns

    values = np.asarray(matrix)
    places = np.random.default_rng(0).integers(values.size, size=_SAMPLED)
    sample = values.ravel()[places].astype(float)
    if not (unit := np.abs(sample).max() / INT8_LEVELS) > 0:
        return None
    levels, squares, misses = int8_columns(values, unit, devices.cores())
    error = unit * (misses / values.size) ** 0.5
    if not error < _WORST_ERROR * np.mean(sample**2) ** 0.5:
        return None
    unit, error = jax.device_put(cast((unit, error), values.dtype, np))
    columns = jax.device_put(levels)
    return Int8Array(columns, unit, jnp.asarray(squares), len(values), is_batched), error
