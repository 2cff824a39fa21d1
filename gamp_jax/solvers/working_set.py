"""The columns that coordinate descent works on, and their Gram matrix."""

from typing import Any

import numpy as np

from gamp_jax import devices

MOST_COLUMNS = 8192
_LEAST_LARGE = 2**20
"""Entries of an array whose Gram matrix is first tried in float32, which halves its cost."""


class WorkingSet:
    """Some columns of a dense or sparse matrix, in float64.

    A unit vector `free` stands for one more column with no penalty, and is projected out.
    """

    def __init__(self, matrix: Any, free: np.ndarray | None = None) -> None:
        self._is_dense = isinstance(matrix, np.ndarray)
        self.matrix: Any = matrix if self._is_dense else matrix.tocsc()
        self.free = free
        self._is_large = self._is_dense and matrix.size >= _LEAST_LARGE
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
        self._blocks.append((slice(old, size), self._gather(indices)))
        if self.free is not None:
            self._along_free = np.append(self._along_free, self.free @ self._blocks[-1][1])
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
        if self.matrix.dtype == float:
            return residual @ self.matrix
        size = np.abs(residual).max() or 1.0
        pulls = size * ((residual / size).astype(self.matrix.dtype) @ self.matrix).astype(float)
        for place, block in self._blocks:
            pulls[self.indices[place]] = residual @ block
        return pulls

    def _gather(self, indices: np.ndarray) -> Any:
        if not (self._is_large and self.matrix.flags.c_contiguous):
            return self.matrix[:, indices].astype(float, copy=False)
        from gamp_jax.native.gathering import columns_of

        return columns_of(self.matrix, indices, devices.cores())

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
