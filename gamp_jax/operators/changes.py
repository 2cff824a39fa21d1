"""Notice when a user changes a matrix after `observe` has checked it."""

from typing import TypeGuard

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from gamp_jax._backend import compiled, is_transforming, keeping_precision
from gamp_jax.operators.matrix import AbstractMatrix


class AbstractMutable(AbstractMatrix):
    """An `AbstractMutable` matrix stays with its user, who could change it after it is checked."""

    checksum: eqx.AbstractVar[Array | None]
    """This is the matrix's product with a fixed vector, from the time of the check."""


def _is_mutable(part: object) -> TypeGuard[AbstractMutable]:
    """Return whether a node of a pytree is a matrix that its user could change."""
    return isinstance(part, AbstractMutable)


def with_checksums(matrix: AbstractMatrix) -> AbstractMatrix:
    """Return the matrix with a checksum in each part that its user could change.

    Under a transform no checksum can be taken, and so it is None.
    """

    def with_checksum(part: PyTree) -> PyTree:
        if not _is_mutable(part):
            return part
        checksum = None if is_transforming() else _checksum(part)
        return eqx.tree_at(lambda m: m.checksum, part, checksum, is_leaf=lambda x: x is None)

    return jax.tree.map(with_checksum, matrix, is_leaf=_is_mutable)


@compiled
def _checksum(matrix: AbstractMatrix) -> Array:
    """Return A v, for a fixed v whose entries Knuth's multiplicative hash scatters from 1 to 2."""
    places = jnp.arange(matrix.shape[1], dtype=np.uint32) * np.uint32(2654435761)
    return matrix.times((1 + places.astype(np.float32) / 2.0**32).astype(matrix.dtype))


@keeping_precision
def check_unchanged(tree: PyTree) -> None:
    """Raise a `ValueError` if a matrix in `tree` is not what it was when it was checked."""
    for part in jax.tree.leaves(tree, _is_mutable):
        if not _is_mutable(part) or part.checksum is None or is_transforming():
            continue
        old, new = jax.device_get((part.checksum, _checksum(part)))
        if not np.all(np.abs(new - old) <= 32 * np.finfo(old.dtype).eps * np.abs(old).max()):
            raise ValueError(
                "The matrix has changed since observe checked it. Call observe again, or give it a "
                "copy: a large NumPy array is read in place, and an operator's functions are "
                "called anew."
            )
