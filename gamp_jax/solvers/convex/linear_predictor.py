"""The map from a regression's weights and intercepts to its fitted values, on the host."""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from gamp_jax._backend import cpu
from gamp_jax.operators.matrix import HostMatrix
from gamp_jax.solvers.convex.working_set import shifted_factor


class LinearPredictor:
    """This is the linear map z = (A − `ones` · `means`ᵀ) W + `ones` · bᵀ.

    The centred matrix is never formed. The map's argument, the coefficients, is W with b as one
    more row, and has a column for each target or class. `ones` is 0 if there is no intercept, and
    `means` regresses A's columns on it.
    """

    def __init__(self, matrix: HostMatrix, ones: np.ndarray, means: np.ndarray) -> None:
        self.ones, self._means = ones.astype(float), means.astype(float)
        self.is_dense = isinstance(matrix, np.ndarray)
        self.is_penalised = (np.arange(len(means) + 1) < len(means))[:, None]
        """This marks the rows of the coefficients that are weights, and not the intercept."""
        self.matrix, self._transposed = matrix, matrix.T

    def times(self, coefficients: np.ndarray) -> np.ndarray:
        """Return the fitted values z for these coefficients."""
        offsets = coefficients[-1] - self._means @ coefficients[:-1]
        return self._product(self.matrix, coefficients[:-1]) + self.ones[:, None] * offsets

    def transpose_times(self, values: np.ndarray) -> np.ndarray:
        """Return the transpose of `times` applied to `values`, in the shape of the coefficients."""
        totals, image = self.ones @ values, np.empty((len(self.is_penalised), values.shape[1]))
        image[:-1] = self._product(self._transposed, values)
        image[:-1] -= self._means[:, None] * totals
        image[-1] = totals
        return image

    def widen(self) -> bool:
        """Replace the matrix with a float64 copy if it is narrower, and return whether it was."""
        if self.matrix.dtype == float:
            return False
        self.matrix = self.matrix.astype(float)
        self._transposed = self.matrix.T
        return True

    def store_by_columns(self) -> None:
        """Store a sparse matrix by columns, from which a working set can gather some quickly."""
        if not isinstance(self.matrix, np.ndarray):
            self.matrix = self.matrix.tocsc()

    @cached_property
    def column_squares(self) -> np.ndarray:
        """Return the squared norms of the centred columns and of `ones`, as one column."""
        matrix, count = self.matrix, self.ones @ self.ones
        if isinstance(matrix, np.ndarray):
            squares = np.einsum("ij,ij->j", matrix, matrix)
        else:
            squares = matrix.power(2).sum(0)
        squares = np.asarray(squares, float).ravel()
        centred = np.maximum(squares - count * self._means**2, 1e-10 * squares)
        return np.append(centred, count)[:, None]

    def ridge_solver(self, l2: float) -> Callable[[np.ndarray], np.ndarray] | None:
        """Return a function that divides by the Hessian of ‖z − y‖²/2 + `l2` ‖W‖²/2.

        It uses a Cholesky factor of the smaller Gram matrix. If that has none, None is returned.
        """
        (rows, size), count = self.matrix.shape, self.ones @ self.ones
        if (factor := shifted_factor(self._gram.copy(), l2)) is None:
            return None

        def solve(values: np.ndarray) -> np.ndarray:
            solved = values * self.is_penalised
            if size <= rows:
                solved[:-1] = cpu.cholesky_solve(factor, values[:-1])
            else:
                dual = cpu.cholesky_solve(factor, self.times(solved))
                solved = (solved - self.transpose_times(dual)) / l2
            solved[-1] = values[-1] / (count or np.inf)
            return solved

        return solve

    @cached_property
    def _gram(self) -> np.ndarray:
        """Return the smaller of the two Gram matrices of the centred dense matrix, in float64."""
        matrix, means, ones = np.asarray(self.matrix, float), self._means, self.ones
        if matrix.shape[1] <= matrix.shape[0]:
            return matrix.T @ matrix - (ones @ ones) * np.outer(means, means)
        cross = np.outer(matrix @ means - means @ means / 2 * ones, ones)
        return matrix @ matrix.T - cross - cross.T

    def _product(self, matrix: HostMatrix, values: np.ndarray) -> np.ndarray:
        """Return `matrix @ values` in the precision of the matrix."""
        values = values.astype(matrix.dtype, copy=False)
        # BLAS is twice as quick with the thin factor on the left.
        return (values.T.copy() @ matrix.T).T if self.is_dense else matrix @ values
