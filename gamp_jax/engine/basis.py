"""An orthonormal basis of the messages that an edge has carried, grown by Gram-Schmidt."""

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int

from gamp_jax._backend import cpu
from gamp_jax._utils.numerics import contract, squared
from gamp_jax.engine.vertex import Rows


class Basis(eqx.Module):
    """A `Basis` holds orthonormal directions that span the vectors which have crossed an edge.

    Each vector takes one slot, even if it adds no direction. Inner products are means over rows.
    """

    directions: Float[Array, "*terms slots rows"]
    """Each direction has mean square 1, or is 0. A structured matrix has a set for each term."""
    filled: Int[Array, ""]
    """This many slots are in use."""
    cores: int = eqx.field(static=True, default=0)
    """If this is not 0, CPU kernels on this many cores make the products, from the filled slots."""

    @property
    def slots(self) -> int:
        """The basis has room for this many vectors."""
        return self.directions.shape[-2]

    def absorb(self, vector: Array, rows: Rows) -> tuple["Basis", Array, Array]:
        """Put the part of `vector` that is orthogonal to the basis into the next slot.

        Return the new basis, the coordinates of `vector` in it, and the new direction. That
        direction is 0 if the vector lay in the span already. `rows` supplies the inner product.
        """
        first = self.project(self.directions, vector, rows, self.filled)
        remainder = vector - self.combine(first, self.directions)
        second = self.project(self.directions, remainder, rows, self.filled)
        remainder = remainder - self.combine(second, self.directions)
        power = rows.power(remainder)
        # Two passes leave a remainder orthogonal to working precision unless the second one
        # removes most of it. Such a remainder is rounding error inside the span, and as a
        # direction it would wreck the basis. One below the rounding of `vector` says nothing.
        precision = jnp.finfo(vector.dtype)
        least = (
            jnp.sum(squared(second) + squared(precision.eps * first))
            + precision.tiny / precision.eps
        )
        dropped = power <= least
        scale = jnp.where(dropped, 0, lax.rsqrt(jnp.where(dropped, 1, power)))
        direction = scale * remainder
        directions = lax.dynamic_update_index_in_dim(self.directions, direction, self.filled, 0)
        coordinates = jnp.where(self.next_slot(), scale * power, first + second)
        return Basis(directions, self.filled + 1, self.cores), coordinates, direction

    def project(self, table: Array, vector: Array, rows: Rows, slots: ArrayLike) -> Array:
        """Return the mean over `rows` of `vector` times each row of `table`.

        Only the first `slots` of these means are sure to be computed.
        """
        if not self.cores:
            return rows.project(table, vector)
        return cpu.leading_rows_times(table, rows.weigh(vector), slots, self.cores) / rows.count

    def combine(self, coefficients: Array, table: Array) -> Array:
        """Return Σ_i coefficients[i]·table[i]. The coefficients must be 0 past the filled slots."""
        if not self.cores:
            return contract(coefficients, table)
        return cpu.leading_rows_transpose_times(table, coefficients, self.filled, self.cores)

    def next_slot(self) -> Array:
        """Return a mask over the slots that is True at the first free one."""
        return jnp.arange(len(self.directions), dtype=jnp.int32) == self.filled

    def widen(self, slots: int) -> "Basis":
        """Return the basis with this many more empty slots."""
        padding = [(0, 0)] * (self.directions.ndim - 2) + [(0, slots), (0, 0)]
        return Basis(jnp.pad(self.directions, padding), self.filled)

    def first(self, slots: int) -> "Basis":
        """Return the basis with only its first `slots` slots, and the same count of filled ones."""
        return Basis(self.directions[..., :slots, :], self.filled)
