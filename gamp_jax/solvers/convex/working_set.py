"""The columns that coordinate descent works on, and their Gram matrix."""

import functools
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from gamp_jax._backend import cpu, devices

MOST_COLUMNS = 8192
_LARGE_ENTRIES = 2**20
"""The Gram matrix of so large an array is first tried in float32, which halves its cost."""


class WorkingSet:
    """Some columns of a dense or sparse matrix, in float64.

    A unit vector `free` stands for one more column with no penalty, and is projected out.
    `scales` multiply the rows.
    """

    def __init__(self, matrix: Any, free: np.ndarray | None = None, scales: Any = None) -> None:
        self._is_dense = isinstance(matrix, np.ndarray)
        self.matrix: Any = matrix if self._is_dense else matrix.tocsc()
        self.free, self._scales = free, scales
        self._is_large = self._is_dense and matrix.size >= _LARGE_ENTRIES
        self.indices = np.zeros(0, int)
        self.gram = np.zeros((0, 0), np.float32 if self._is_large else float)
        """With room to spare."""
        self._blocks: list[tuple[slice, Any]] = []
        self._factors: list[Any] = []
        """The blocks in the precision of `gram`."""
        self._along_free = np.zeros(0)

    def add(self, indices: np.ndarray) -> None:
        old, size = len(self.indices), len(self.indices) + len(indices)
        if size > len(self.gram):
            room, known = min(2 * size, self.matrix.shape[1], MOST_COLUMNS), self.gram[:old, :old]
            self.gram = np.empty((room, room), known.dtype)
            self.gram[:old, :old] = known
        self.indices = np.append(self.indices, indices)
        block = self._gather(indices)
        if self._scales is not None:
            block = (
                block * self._scales[:, None] if self._is_dense else _scaled(block, self._scales)
            )
        self._blocks.append((slice(old, size), block))
        if self.free is not None:
            self._along_free = np.append(self._along_free, self.free @ block)
        with np.errstate(all="ignore"):
            self._extend_gram()
        squares = self.gram.diagonal()[old:size]
        if not np.all((squares > 1e-20) & (squares < 1e20)):
            self.widen()

    def widen(self) -> bool:
        """Put the Gram matrix in float64. Return whether that changed it."""
        if self.gram.dtype == float:
            return False
        self.gram, self._factors = np.empty(self.gram.shape), []
        for _ in self._blocks:
            self._extend_gram()
        return True

    def residual(self, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
        residual = y - sum(block @ weights[place] for place, block in self._blocks)
        return residual if self.free is None else residual - self.free * (self.free @ residual)

    def pulls(self, residual: np.ndarray) -> np.ndarray:
        """Aᵀ `residual`. Those of the working set are in float64."""
        scaled = residual if self._scales is None else self._scales * residual
        if self.matrix.dtype == float:
            return scaled @ self.matrix
        size = np.abs(scaled).max() or 1.0
        pulls = size * ((scaled / size).astype(self.matrix.dtype) @ self.matrix).astype(float)
        for place, block in self._blocks:
            pulls[self.indices[place]] = residual @ block
        return pulls

    def _gather(self, indices: np.ndarray) -> Any:
        if not (self._is_large and self.matrix.flags.c_contiguous):
            return self.matrix[:, indices].astype(float, copy=False)
        return cpu.columns_of(self.matrix, indices, devices.cores())

    def _extend_gram(self) -> None:
        """By the first block that it lacks."""
        new, block = self._blocks[len(self._factors)]
        self._factors.append(block.astype(self.gram.dtype, copy=False))
        for (place, _), other in zip(self._blocks, self._factors, strict=False):
            product = self._factors[-1].T @ other
            self.gram[new, place] = product if self._is_dense else product.toarray()
        if self.free is not None:
            along = self._along_free[: new.stop].astype(self.gram.dtype)
            self.gram[new, : new.stop] -= np.outer(along[new], along)
        self.gram[: new.start, new] = self.gram[new, : new.start].T


def _scaled(block: Any, scales: np.ndarray) -> Any:
    """A new sparse block, stored by columns, with its rows multiplied in place."""
    block.data *= scales[block.indices]
    return block


def shifted_factor(system: np.ndarray, shift: Any) -> np.ndarray | None:
    """The lower Cholesky factor, if there is one, after `shift` is added to the diagonal in place.

    By NumPy's LAPACK: SciPy's has threads of its own, which would fight NumPy's.
    """
    np.fill_diagonal(system, system.diagonal() + shift)
    try:
        return np.linalg.cholesky(system)
    except np.linalg.LinAlgError:
        return None


def blas_threads(matrix: Any) -> AbstractContextManager[Any]:
    """For a small matrix, BLAS keeps to one: on a busy machine it would mostly wait."""
    return (
        _libraries().limit(limits=1, user_api="blas")
        if matrix.size < _LARGE_ENTRIES
        else nullcontext()
    )


@functools.cache
def _libraries() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()
