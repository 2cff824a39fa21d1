"""A user's table in the form that the self-tuning fit works on, and the way back to its units."""

from typing import Any

import numpy as np
from scipy import sparse

from gamp_jax.learning.folds import Regression


def merged_copies(matrix: Any, y: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows to use, in an order that ignores the given one, and their weights.

    A copy of a sample is no new evidence, so it only adds to that sample's weight. Equal samples
    are not taken for copies where chance explains them: if equal features also occur with unequal
    targets, or no feature has more than two values. The weights are scaled to a mean of 1.
    """
    used, targets = np.flatnonzero(weights), y.reshape(len(y), -1)
    matrix, targets = (
        np.hstack([np.real(part), np.imag(part)]) if np.iscomplexobj(part) else part
        for part in (matrix, targets)
    )
    probe = np.random.default_rng(0).uniform(1, 2, matrix.shape[1])
    if sparse.issparse(matrix):
        keys = matrix @ probe
    else:
        ranges = np.ptp(matrix, axis=0)  # Unlike BLAS, einsum rounds equal rows alike.
        keys = np.einsum("ij,j->i", matrix, probe / np.where(ranges > 0, ranges, np.inf))
    _, first, groups = np.unique(
        np.column_stack([targets, keys])[used], axis=0, return_index=True, return_inverse=True
    )
    weights = weights[used] / weights.max()
    if len(first) == len(used) or (
        len(np.unique(keys[used])) == len(first) and not _is_binary(matrix)
    ):
        rows, weights = used[first], np.bincount(groups, weights)
    else:
        order = np.argsort(groups, kind="stable")
        rows, weights = used[order], weights[order]
    order = np.random.default_rng(0).permutation(len(rows))
    return rows[order], weights[order] / weights.mean()


def _is_binary(matrix: Any) -> bool:
    """Say whether no column takes more than two values."""
    if sparse.issparse(matrix):
        return len(np.unique(matrix.data)) <= 1
    return bool(np.all((matrix == matrix.max(axis=0)) | (matrix == matrix.min(axis=0))))


class Table:
    """The rows of y = A x + b, weighted, with standardised columns and with b eliminated.

    The constant b is free if `intercept` is set, or if a column is constant and so can stand for
    it. A complex table becomes a real one of twice the size.
    """

    def __init__(
        self, matrix: np.ndarray, y: np.ndarray, weights: np.ndarray, intercept: bool
    ) -> None:
        rows, weights = merged_copies(matrix, y, weights)
        rounding, dtype = np.finfo(matrix.dtype).eps, np.result_type(matrix, y, float)
        self._size, self.is_complex = matrix.shape[1], dtype.kind == "c"
        both = np.column_stack([matrix[rows], y[rows]]).astype(dtype, copy=False)
        # The heaviest row comes off first, so that a constant column leaves no rounding to fit.
        pivot, units = weights.argmax(), np.abs(both).max(axis=0)
        first, units = both[pivot].copy(), np.where(units > 0, units, 1)
        both -= first
        both /= units
        varies = np.abs(both).max(axis=0)[: self._size] > 4 * rounding
        both -= (rest := weights @ both / len(both))
        self._means = first + rest * units
        constants = np.flatnonzero(~varies & (first[: self._size] != 0))
        self._constant = None if intercept or not len(constants) else constants[0]
        self._has_intercept, is_centred = intercept, intercept or len(constants) > 0
        spreads = np.sqrt(weights @ np.abs(both) ** 2 / len(both))
        if not is_centred:
            both += self._means / units
            spreads = np.maximum(spreads, 1e-3 * np.abs(self._means) / units)
        spreads = np.where(spreads > 0, spreads, 1)
        both *= (roots := np.sqrt(weights))[:, None]
        both /= spreads
        if is_centred:
            # A Householder reflection gathers b into the pivot's row, and leaves the noise white.
            both -= np.outer(roots / (len(both) ** 0.5 + roots[pivot]), both[pivot])
            both = np.delete(both, pivot, axis=0)
        self._used = np.flatnonzero(varies)
        self.scales, self.units = (spreads * units)[self._used], (spreads * units)[self._size :]
        """The deviations of the columns that vary, and those of the right-hand sides."""
        matrix, targets = both[:, self._used], both[:, self._size :]
        if self.is_complex:
            real, imaginary = np.real(matrix), np.imag(matrix)
            matrix = np.block([[real, -imaginary], [imaginary, real]])
            targets, self.scales = np.vstack([targets.real, targets.imag]), np.tile(self.scales, 2)
        self.data = Regression(matrix, targets)

    def by_column(self, values: np.ndarray) -> np.ndarray:
        """Spread values for the columns of `data` over those of the matrix, with 0 for the rest."""
        if self.is_complex:
            values = values[: len(self._used)] + 1j * values[len(self._used) :]
        spread = np.zeros((self._size, *values.shape[1:]), values.dtype)
        spread[self._used] = values
        return spread

    def completed(self, slopes: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the slopes and the intercepts. A constant column takes b if there are none."""
        levels = self._means[self._size :] - self._means[: self._size] @ slopes
        if self._constant is not None:
            slopes[self._constant] = levels / self._means[self._constant]
        return slopes, levels if self._has_intercept else None
