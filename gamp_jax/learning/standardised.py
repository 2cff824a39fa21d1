"""This module standardises a user's table for the self-tuning fit, and restores its units."""

from typing import Any, TypeAlias

import numpy as np
from scipy import sparse

from gamp_jax.learning.tables.cross_validation import Regression

Entries: TypeAlias = Any
"""A matrix whose entries are at hand is a NumPy array or a SciPy sparse one, which has no stubs."""


def merge_duplicate_rows(
    matrix: Entries, y: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the distinct samples, and their weights, scaled to a mean of 1.

    The order of the indices is random, and ignores the given one. Rows of weight 0 are left out.

    A copy of a sample is no new evidence, so it only adds to that sample's weight. Equal samples
    are not taken for copies where chance explains them: if equal features also occur with unequal
    targets, or no feature has more than two values.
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


def _is_binary(matrix: Entries) -> bool:
    """Return whether no column takes more than two values."""
    if sparse.issparse(matrix):
        return len(np.unique(matrix.data)) <= 1
    return bool(np.all((matrix == matrix.max(axis=0)) | (matrix == matrix.min(axis=0))))


class Table:
    """A `Table` holds y = A x + b with weighted rows, standardised columns and b eliminated.

    The result is the `Regression` in `data`, which leaves out constant columns. The constant b is
    free if `intercept` is set, or if a column is constant and so can stand for it. A complex table
    becomes a real one of twice the size.
    """

    def __init__(
        self, matrix: np.ndarray, y: np.ndarray, weights: np.ndarray, intercept: bool
    ) -> None:
        rows, weights = merge_duplicate_rows(matrix, y, weights)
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
        """These are the deviations of the columns that vary, and of the right-hand sides."""
        matrix, targets = both[:, self._used], both[:, self._size :]
        if self.is_complex:
            real, imaginary = np.real(matrix), np.imag(matrix)
            matrix = np.block([[real, -imaginary], [imaginary, real]])
            targets, self.scales = np.vstack([targets.real, targets.imag]), np.tile(self.scales, 2)
        self.data = Regression(matrix, targets)

    def by_column(self, values: np.ndarray) -> np.ndarray:
        """Return values for the columns of `data` at their places in the user's matrix.

        Constant columns get 0, and real and imaginary parts are joined again.
        """
        if self.is_complex:
            values = values[: len(self._used)] + 1j * values[len(self._used) :]
        spread = np.zeros((self._size, *values.shape[1:]), values.dtype)
        spread[self._used] = values
        return spread

    def completed(self, slopes: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the slopes, and the intercepts b that go with them, or None if none were asked
        for.

        In that case a constant column, if there is one, takes b as its slope in `slopes`.
        """
        levels = self._means[self._size :] - self._means[: self._size] @ slopes
        if self._constant is not None:
            slopes[self._constant] = levels / self._means[self._constant]
        return slopes, levels if self._has_intercept else None
