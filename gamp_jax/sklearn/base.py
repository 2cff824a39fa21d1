"""What the estimators share: their data as a problem, and solving it along a path."""

import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from gamp_jax import checks, losses, models, penalties
from gamp_jax.engine.status import Status
from gamp_jax.results import DivergenceError, Solution
from gamp_jax.solvers.ladder import solve

_SMALL = (256, 32)
"""Data within this shape are padded to it with zeros, so that all share one compiled program."""


class Prepared:
    """The samples as a solver takes them: centred if dense, with any column for the intercept."""

    def __init__(self, samples: Any, weights: Any, intercept: bool, is_linear: bool) -> None:
        self.rows, self.features = samples.shape
        self.weights, self.is_linear = checked_weights(weights, self.rows), is_linear
        is_small = self.rows <= _SMALL[0] and self.features < _SMALL[1]
        samples = samples.toarray() if sparse.issparse(samples) and is_small else samples
        is_sparse, dtype = sparse.issparse(samples), samples.dtype
        self.is_centred, self.offset = intercept and not is_sparse, np.zeros(self.features, dtype)
        if self.is_centred:
            self.offset = np.average(samples, 0, self.weights).astype(dtype)
            # A constant column must vanish, and not leave its rounding to be fitted.
            kept = samples if self.weights.all() else samples[self.weights > 0]
            samples = np.where(np.ptp(kept, axis=0) > 0, samples - self.offset, 0)
        # Least squares on centred data needs no column.
        self.level = 0.0
        if intercept and (is_sparse or not is_linear):
            self.level = mean_square(samples) ** 0.5 or 1.0
            column = np.full((self.rows, 1), self.level, dtype)
            samples = (sparse.hstack if is_sparse else np.hstack)([samples, column])
        if is_linear and np.any(self.weights != 1):
            samples = sparse.diags_array(np.sqrt(self.weights).astype(dtype)) @ samples
        self.matrix: Any = _padded(samples, _SMALL) if is_small else samples

    def targets(self, y: np.ndarray) -> tuple[np.ndarray, Any]:
        """`y` for least squares, and the mean that was taken out."""
        mean = np.average(y, 0, self.weights) if self.is_centred else np.zeros(y.shape[1:])
        return self.padded(((y - mean).T * np.sqrt(self.weights)).T), mean

    def padded(self, values: np.ndarray) -> np.ndarray:
        return _padded(values, (self.matrix.shape[0], *values.shape[1:]))

    def model(self, l1: float, l2: float, loss: Any) -> models.GLM:
        """Of one form for all strengths, so that a path compiles once."""
        penalty: Any = penalties.ElasticNet(l1, l2)
        if self.level:
            penalty = penalties.Weighted(penalty, np.arange(self.matrix.shape[1]) != self.features)
        if not self.is_linear and np.any((weights := self.padded(self.weights)) != 1):
            loss = losses.Weighted(loss, weights)
        return models.GLM(denoiser=penalty, loss=loss)

    def coefficients(self, estimate: Any, mean: Any = 0.0) -> tuple[np.ndarray, Any]:
        """Those of the features, [..., features], and the intercept."""
        estimate = np.array(estimate).T
        coefficients = estimate[..., : self.features]
        intercept = mean - coefficients @ self.offset
        return coefficients, intercept + self.level * estimate[
            ..., self.features
        ] if self.level else intercept

    def solutions(
        self, y: np.ndarray, loss: Any, strengths: Iterable[tuple[float, float]], **options: Any
    ) -> Iterator[Solution]:
        """For each pair of L1 and L2 strengths, starting from the solution for the last."""
        problem = solution = None
        for l1, l2 in strengths:
            model = self.model(l1, l2, loss)
            problem = problem.with_model(model) if problem else model.observe(self.matrix, y)
            solution = reported(solve(problem, start=solution, throw=False, **options))
            yield solution


class AbstractEstimator(BaseEstimator):
    coef_: np.ndarray
    intercept_: Any

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _validated(self, X: Any, y: Any, **options: Any) -> Any:
        checks.instance("fit_intercept", vars(self)["fit_intercept"], bool | np.bool_, "a boolean")
        formats = ["csr", "csc", "coo"] if self.__sklearn_tags__().input_tags.sparse else False
        return validate_data(
            self, X, y, accept_sparse=formats, dtype=[np.float64, np.float32], **options
        )

    def _scores(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        samples: Any = validate_data(self, X, accept_sparse=["csr", "csc", "coo"], reset=False)
        return samples @ self.coef_.T + self.intercept_


def reported(solution: Solution) -> Solution:
    """`solution`, after scikit-learn's warning if it has not converged."""
    if np.any(solution.diverged):
        raise DivergenceError("The solver diverged. Check the scale of the samples and targets.")
    if not np.all(solution.converged):
        cause = "it ran out of steps"
        if np.any(solution.status == Status.unbounded):
            cause = "no finite optimum exists, as the classes are separable. Add a penalty"
        warnings.warn(f"The solver did not converge: {cause}.", ConvergenceWarning, stacklevel=4)
    return solution


def checked_weights(weights: Any, rows: int) -> np.ndarray:
    if weights is None or np.isscalar(weights):
        weights = np.full(rows, 1.0 if weights is None else weights)
    weights = np.asarray(check_array(weights, ensure_2d=False, input_name="sample_weight"), float)
    checks.shape(f"For {rows} samples, sample_weight", weights, (rows,))
    checks.require("sample_weight", weights, lambda w: w >= 0, "zero or positive")
    if not weights.any():
        raise ValueError("Sample weights must contain at least one non-zero number.")
    return weights


def mean_square(matrix: Any) -> float:
    values = matrix.data if sparse.issparse(matrix) else matrix.ravel(order="K")
    return float(values @ values) / matrix.shape[0] / matrix.shape[1]


def _padded(values: Any, shape: tuple[int, ...]) -> np.ndarray:
    return np.pad(values, [(0, new - old) for new, old in zip(shape, values.shape, strict=True)])
