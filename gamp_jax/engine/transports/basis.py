"""An orthonormal basis of the messages that an edge has carried, grown by Gram-Schmidt."""

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from gamp_jax.engine.vertex import Rows
from gamp_jax.numerics import contract


class Basis(eqx.Module):
    """Directions at an edge's source, and what the matrix makes of each at the target.

    Directions have mean square 1, or are 0. Responses are in units of √gain, so those of unused
    slots, which are drawn in advance, are standard normals.
    """

    directions: Float[Array, "slots source"]
    responses: Float[Array, "slots target"]
    filled: Int[Array, ""]

    @classmethod
    def empty(cls, noise: Float[Array, "slots target"], rows: Rows) -> "Basis":
        directions = jnp.zeros((len(noise), rows.count), noise.dtype)
        return cls(directions, noise, jnp.zeros((), jnp.int32))

    def decompose(self, vector: Array, rows: Rows) -> tuple[Array, Array]:
        """Return the coordinates of `vector`, its new direction's included, and that direction."""
        first = rows.project(self.directions, vector)
        remainder = vector - contract(first, self.directions)
        second = rows.project(self.directions, remainder)
        remainder = remainder - contract(second, self.directions)
        power = rows.power(remainder)
        # Two passes leave a remainder orthogonal to working precision unless the second one
        # removes most of it. Such a remainder is rounding error inside the span, and as a
        # direction it would wreck the basis. One below the rounding of `vector` says nothing.
        precision = jnp.finfo(vector.dtype)
        least = jnp.sum(second**2 + (precision.eps * first) ** 2) + precision.tiny / precision.eps
        dropped = power <= least
        norm = jnp.sqrt(jnp.where(dropped, 1, power))
        direction = jnp.where(dropped, 0, remainder / norm)
        is_new = (jnp.arange(len(first), dtype=jnp.int32) == self.filled) & ~dropped
        return jnp.where(is_new, norm, first + second), direction

    def next_noise(self) -> Array:
        return lax.dynamic_index_in_dim(self.responses, self.filled, keepdims=False)

    def append(self, direction: Array, response: Array | None = None) -> "Basis":
        """Fill the next slot. Its response stays the noise drawn for it unless one is given."""
        directions = lax.dynamic_update_index_in_dim(self.directions, direction, self.filled, 0)
        responses = self.responses
        if response is not None:
            responses = lax.dynamic_update_index_in_dim(responses, response, self.filled, 0)
        return Basis(directions, responses, self.filled + 1)

    def extend(self, noise: Float[Array, "more target"]) -> "Basis":
        """Add an empty slot for each row of `noise`."""
        directions = jnp.pad(self.directions, ((0, len(noise)), (0, 0)))
        return Basis(directions, jnp.concatenate([self.responses, noise]), self.filled)
