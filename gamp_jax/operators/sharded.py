"""A matrix that is split by rows over all devices."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from gamp_jax._backend import devices, keeping_precision
from gamp_jax._utils import checks
from gamp_jax._utils.numerics import squared
from gamp_jax.operators.dense import Dense
from gamp_jax.operators.matrix import AbstractMatrix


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
