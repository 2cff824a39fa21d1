"""This module splits a linear regression for cross-validation, and defines what a fit reports."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from gamp_jax.operators.design import Design, design_of

_MANY_ROWS = 200
"""A table with fewer rows than this has 10 folds, and any other has 5."""


class Fit(NamedTuple):
    """A `Fit` is one method's answer for one right-hand side."""

    method: str
    """The method is `"ridge"`, `"descent"` (the LASSO), `"gibbs"`, `"vamp"` or `"blend"`."""
    weights: np.ndarray
    cv_residuals: np.ndarray
    """Each row has this residual under a fit that did not see the row."""
    inclusion: np.ndarray
    """Each weight has this probability of not being 0."""
    deviations: np.ndarray
    """Each weight has this posterior standard deviation, or 0 from a method that gives none."""
    noise: float
    """The method estimates the noise to have this variance."""

    @property
    def error(self) -> float:
        """Return the estimate of the mean squared error on new rows."""
        return float(np.mean(self.cv_residuals**2))

    def scaled(self, factors: np.ndarray | float) -> "Fit":
        """Return this fit with each weight, and its deviation, multiplied by its factor."""
        return self._replace(weights=self.weights * factors, deviations=self.deviations * factors)


class Fold(NamedTuple):
    """A `Fold` holds the rows that one fit of the cross-validation sees.

    The rows of a tall table are replaced by the triangular factor of their QR decomposition, which
    has the same sums of squares in fewer rows.
    """

    matrix: np.ndarray
    targets: np.ndarray
    rows: int
    """The fold had this many rows before any such replacement."""
    held_out: slice
    """These rows of the table are left out of the fold."""


class Regression:
    """A `Regression` holds a real matrix and its right-hand sides, which are the columns of
    `targets`.

    It has no intercept, and its rows must be in random order. It keeps what all fits share.
    """

    def __init__(self, matrix: np.ndarray, targets: np.ndarray) -> None:
        self.matrix, self.targets = matrix, targets

    @cached_property
    def svd(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return U, s and Vᵀ of the matrix, without the directions that are only rounding error."""
        # LAPACK is quicker on a tall matrix.
        is_wide = self.matrix.shape[0] < self.matrix.shape[1]
        left, values, right = np.linalg.svd(self.matrix.T if is_wide else self.matrix, False)
        left, right = (right.T, left.T) if is_wide else (left, right)
        rank = np.count_nonzero(values > 1e-12 * values[0])
        return left[:, :rank], values[:rank], right[:rank]

    @cached_property
    def design(self) -> Design:
        """Return `"independent"` if the entries look independent, or else why they do not."""
        return design_of(self.matrix)

    def least_squares_residuals(self, column: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the least-squares residual of right-hand side `column`, and 1 − each leverage."""
        left, y = self.svd[0], self.targets[:, column]
        if left.shape[1] == len(y):
            return 0 * y, 0 * y
        return y - left @ (y @ left), np.maximum(1 - np.einsum("ij,ij->i", left, left), 1e-14)

    @cached_property
    def folds(self) -> list[Fold]:
        """Return the folds of the cross-validation, followed by one that has the whole table."""
        rows = len(self.matrix)
        count = min(rows, 10 if rows < _MANY_ROWS else 5)
        return [self._without(slice(first, rows, count)) for first in [*range(count), rows]]

    def cv_residuals(self, column: int, weights: list[np.ndarray]) -> np.ndarray:
        """Return each row's residual under the weights of the fold that held it out.

        `weights` has an entry for each fold, fitted to right-hand side `column`.
        """
        cv_residuals = self.targets[:, column].copy()
        for fold, found in zip(self.folds, weights, strict=False):
            cv_residuals[fold.held_out] -= self.matrix[fold.held_out] @ found
        return cv_residuals

    def _without(self, held_out: slice) -> Fold:
        """Return the fold that leaves out the rows `held_out`."""
        both = np.delete(np.hstack([self.matrix, self.targets]), held_out, axis=0)
        rows, size = len(both), self.matrix.shape[1]
        both = np.asfortranarray(np.linalg.qr(both, "r") if rows > 2 * both.shape[1] else both)
        return Fold(both[:, :size], both[:, size:], rows, held_out)
