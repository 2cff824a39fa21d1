"""Large complex arrays on the CPU kernels. XLA's own products take two to four times as long."""

from typing import Any

import jax
from jaxtyping import Array

from gamp_jax._backend import cpu, devices
from gamp_jax.operators.matrix import Dense, is_dense, is_large


class Streamed(Dense):
    """For one vector at a time."""

    def times(self, x: Array) -> Array:
        return cpu.times(self.values, x.astype(self.dtype), self.shape[0], devices.cores())

    def transpose_times(self, x: Array) -> Array:
        return cpu.transpose_times(
            self.values, x.astype(self.dtype), self.shape[0], devices.cores()
        )


def streamed(tree: Any) -> Any:
    return jax.tree.map(
        lambda x: Streamed(x.values) if is_large(x, "c") else x, tree, is_leaf=is_dense
    )
