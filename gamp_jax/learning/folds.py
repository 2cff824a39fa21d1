"""A linear regression split for cross-validation, and what each fit to it reports."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from gamp_jax.operators.design import Design, design_of

_MANY_ROWS = 200
"""With fewer rows there are 10 folds, and otherwise 5."""


class Fit(NamedTuple):
    """One method's answer for one right-hand side."""

    method: str
    weights: np.ndarray
    misses: np.ndarray
    """Each row's residual under a fit that did not see the row."""
    inclusion: np.ndarray
    """The probability that each weight is not 0."""
    deviations: np.ndarray
    """The posterior standard deviation of each weight, or 0 from a method that has none."""
    noise: float

    @property
    def error(self) -> float:
        """The estimate of the mean squared error on new rows."""
        return float(np.mean(self.misses**2))

    def times(self, factors: np.ndarray | float) -> "Fit":
        """Return this fit with each weight multiplied by its factor."""
        return self._replace(weights=self.weights * factors, deviations=self.deviations * factors)


class Fold(NamedTuple):
    """The rows that one fit sees. Those of a tall table are rotated into as few as hold them."""

    matrix: np.ndarray
    targets: np.ndarray
    rows: int
    """The number of rows before any rotation."""
    held_out: slice


class Regression:
    """A real matrix and right-hand sides as columns, with no intercept and rows in random order."""

    def __init__(self, matrix: np.ndarray, targets: np.ndarray) -> None:
        self.matrix, self.targets = matrix, targets

    @cached_property
    def svd(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """U, s and Vᵀ of the matrix, without the directions that are only rounding error."""
        # LAPACK is quicker on a tall matrix.
        is_wide = self.matrix.shape[0] < self.matrix.shape[1]
        left, values, right = np.linalg.svd(self.matrix.T if is_wide else self.matrix, False)
        left, right = (right.T, left.T) if is_wide else (left, right)
        rank = np.count_nonzero(values > 1e-12 * values[0])
        return left[:, :rank], values[:rank], right[:rank]

    @cached_property
    def design(self) -> Design:
        """Whether the matrix looks like one of independent entries, or why it does not."""
        return design_of(self.matrix)

    def outside(self, column: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the residual of least squares, and 1 − each row's leverage."""
        left, y = self.svd[0], self.targets[:, column]
        if left.shape[1] == len(y):
            return 0 * y, 0 * y
        return y - left @ (y @ left), np.maximum(1 - np.einsum("ij,ij->i", left, left), 1e-14)

    @cached_property
    def folds(self) -> list[Fold]:
        """The folds of the cross-validation, and last the whole table."""
        rows = len(self.matrix)
        count = min(rows, 10 if rows < _MANY_ROWS else 5)
        return [self._without(slice(first, rows, count)) for first in [*range(count), rows]]

    def misses(self, column: int, weights: list[np.ndarray]) -> np.ndarray:
        """Return each row's residual under the weights of the fold that held it out."""
        misses = self.targets[:, column].copy()
        for fold, found in zip(self.folds, weights, strict=False):
            misses[fold.held_out] -= self.matrix[fold.held_out] @ found
        return misses

    def _without(self, held_out: slice) -> Fold:
        both = np.delete(np.hstack([self.matrix, self.targets]), held_out, axis=0)
        rows, size = len(both), self.matrix.shape[1]
        both = np.asfortranarray(np.linalg.qr(both, "r") if rows > 2 * both.shape[1] else both)
        return Fold(both[:, :size], both[:, size:], rows, held_out)
