"""Large complex arrays on the CPU kernels. XLA's own products take two to four times as long."""

from typing import TypeVar

import jax
from jaxtyping import Array

from gamp_jax._backend import cpu
from gamp_jax.operators.dense import Dense, is_dense, is_large

Tree = TypeVar("Tree")


class Streamed(Dense):
    """A `Streamed` matrix multiplies one vector at a time by a CPU kernel, with no derivative."""

    def times(self, x: Array) -> Array:
        return cpu.streamed_product(self.values, x, transposed=False)

    def transpose_times(self, x: Array) -> Array:
        return cpu.streamed_product(self.values, x, transposed=True)


def streamed(tree: Tree) -> Tree:
    """Return `tree` with a `Streamed` matrix in place of each large complex `Dense` one."""
    return jax.tree.map(
        lambda x: Streamed(x.values) if is_large(x, "c") else x, tree, is_leaf=is_dense
    )
