"""The columns that coordinate descent works on, and their Gram matrix."""

import functools
from contextlib import AbstractContextManager, nullcontext

import numpy as np
from threadpoolctl import ThreadpoolController

from gamp_jax._backend import cpu, devices
from gamp_jax.operators.matrix import HostMatrix

MOST_COLUMNS = 8192
"""A working set holds at most this many columns."""
_LARGE_ENTRIES = 2**20
"""The Gram matrix of so large an array is first tried in float32, which halves its cost."""


class WorkingSet:
    """A `WorkingSet` holds some columns of a matrix in float64, and their Gram matrix.

    A unit vector `free` stands for one more column with no penalty, and is projected out.
    `scales` multiply the rows.
    """

    def __init__(
        self, matrix: HostMatrix, free: np.ndarray | None = None, scales: np.ndarray | None = None
    ) -> None:
        self._is_dense = isinstance(matrix, np.ndarray)
        self.matrix: HostMatrix = matrix if isinstance(matrix, np.ndarray) else matrix.tocsc()
        self.free, self._scales = free, scales
        self._is_large = self._is_dense and matrix.size >= _LARGE_ENTRIES
        self.indices = np.zeros(0, int)
        self.gram = np.zeros((0, 0), np.float32 if self._is_large else float)
        """The Gram matrix of the columns `indices` fills the first rows and columns of this."""
        self._blocks: list[tuple[slice, HostMatrix]] = []
        self._factors: list[HostMatrix] = []
        """These are the blocks of columns in the precision of `gram`."""
        self._along_free = np.zeros(0)

    def add(self, indices: np.ndarray) -> None:
        """Add the matrix's columns with these `indices`, and extend the Gram matrix."""
        old, size = len(self.indices), len(self.indices) + len(indices)
        if size > len(self.gram):
            room, known = min(2 * size, self.matrix.shape[1], MOST_COLUMNS), self.gram[:old, :old]
            self.gram = np.empty((room, room), known.dtype)
            self.gram[:old, :old] = known
        self.indices = np.append(self.indices, indices)
        block = self._gather(indices)
        if self._scales is not None:
            block = _scaled(block, self._scales)
        self._blocks.append((slice(old, size), block))
        if self.free is not None:
            self._along_free = np.append(self._along_free, self.free @ block)
        with np.errstate(all="ignore"):
            self._extend_gram()
        squares = self.gram.diagonal()[old:size]
        if not np.all((squares > 1e-20) & (squares < 1e20)):
            self.widen()

    def widen(self) -> bool:
        """Compute the Gram matrix in float64 from here on, and return whether that is a change."""
        if self.gram.dtype == float:
            return False
        self.gram, self._factors = np.empty(self.gram.shape), []
        for _ in self._blocks:
            self._extend_gram()
        return True

    def residual(self, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return y − A w for the `weights` of the set's columns, with `free` projected out."""
        residual = y - sum(block @ weights[place] for place, block in self._blocks)
        return residual if self.free is None else residual - self.free * (self.free @ residual)

    def pulls(self, residual: np.ndarray) -> np.ndarray:
        """Return Aᵀ `residual` for all columns. Those of the working set are exact in float64."""
        scaled = residual if self._scales is None else self._scales * residual
        if self.matrix.dtype == float:
            return scaled @ self.matrix
        size = np.abs(scaled).max() or 1.0
        pulls = size * ((scaled / size).astype(self.matrix.dtype) @ self.matrix).astype(float)
        for place, block in self._blocks:
            pulls[self.indices[place]] = residual @ block
        return pulls

    def _gather(self, indices: np.ndarray) -> HostMatrix:
        """Return a float64 copy of the matrix's columns with these `indices`."""
        matrix = self.matrix
        if not (self._is_large and isinstance(matrix, np.ndarray) and matrix.flags.c_contiguous):
            return matrix[:, indices].astype(float, copy=False)
        return cpu.gather_columns(matrix, indices, devices.cores())

    def _extend_gram(self) -> None:
        """Extend the Gram matrix by the first block of columns that it lacks."""
        new, block = self._blocks[len(self._factors)]
        self._factors.append(block.astype(self.gram.dtype, copy=False))
        for (place, _), other in zip(self._blocks, self._factors, strict=False):
            product = self._factors[-1].T @ other
            self.gram[new, place] = (
                product if isinstance(product, np.ndarray) else product.toarray()
            )
        if self.free is not None:
            along = self._along_free[: new.stop].astype(self.gram.dtype)
            self.gram[new, : new.stop] -= np.outer(along[new], along)
        self.gram[: new.start, new] = self.gram[new, : new.start].T


def _scaled(block: HostMatrix, scales: np.ndarray) -> HostMatrix:
    """Return a block of columns with its rows times `scales`. A sparse one changes in place."""
    if isinstance(block, np.ndarray):
        return block * scales[:, None]
    block.data *= scales[block.indices]
    return block


def shifted_factor(system: np.ndarray, shift: np.ndarray | float) -> np.ndarray | None:
    """Add `shift` to the diagonal of `system` in place, and return its lower Cholesky factor.

    If it has none, None is returned. This uses NumPy's LAPACK, since SciPy's has threads of its
    own, which would fight NumPy's.
    """
    np.fill_diagonal(system, system.diagonal() + shift)
    try:
        return np.linalg.cholesky(system)
    except np.linalg.LinAlgError:
        return None


def blas_threads(matrix: HostMatrix) -> AbstractContextManager[object]:
    """Return a context in which BLAS keeps to one thread, if the `matrix` is small.

    On a busy machine its threads would otherwise mostly wait for each other.
    """
    return (
        _libraries().limit(limits=1, user_api="blas")
        if matrix.size < _LARGE_ENTRIES
        else nullcontext()
    )


@functools.cache
def _libraries() -> ThreadpoolController:
    """Return the controller of the loaded BLAS libraries, which is slow to make."""
    return ThreadpoolController()
