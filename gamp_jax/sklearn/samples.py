"""An estimator's samples, as the solvers take them: weighted, centred, with an intercept."""

from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from sklearn.utils.validation import assert_all_finite, check_array

from gamp_jax._utils import checks
from gamp_jax.operators.centred import CentredArray
from gamp_jax.operators.design import design_of
from gamp_jax.operators.matrix import HostMatrix
from gamp_jax.solvers.convex.regression import RegressionData

_SMALL = (256, 32)
"""Data within this shape are padded to it with zeros, so that all share one compiled program."""
_WORTH_SHARING = 2**20
"""Samples with fewer entries than this are centred in a copy."""
_WORTH_COMPILING = 2**27
"""From this many entries on, AMP is quicker than Newton's method, once it is compiled."""
_SAMPLED_ROWS, _SAMPLED_ENTRIES = 64, 2**17
"""The columns' spreads are judged from this many rows, and their size from this many entries."""


class Samples:
    """`Samples` holds an estimator's matrix X, weighted and centred with as few copies as possible.

    Args:
        values: the samples, one a row.
        weights: the weight of each sample, or None for equal ones.
        intercept: whether an intercept is fitted, and so whether the columns are centred.
        is_linear: whether the loss is the square. Each row is then scaled by its weight's root.
    """

    def __init__(
        self, values: HostMatrix, weights: ArrayLike | None, intercept: bool, is_linear: bool
    ) -> None:
        weights, self.is_linear = checked_weights(weights, values.shape[0]), is_linear
        values = values if isinstance(values, np.ndarray) else _canonical(values)
        self.kept = slice(None) if weights.all() else np.flatnonzero(weights)
        """These are the rows that have any weight. Others must not even move the means."""
        if not weights.all():
            assert_all_finite(values, input_name="X")
            values = values[self.kept]
        self.weights, (self.rows, self.features) = weights[self.kept], values.shape
        self._is_small = self.rows <= _SMALL[0] and self.features < _SMALL[1]
        values = (
            values.toarray() if self._is_small and not isinstance(values, np.ndarray) else values
        )
        counts = self.weights if is_linear else np.ones(self.rows)
        with np.errstate(all="ignore"):
            means = _means(values, counts)
        if not np.isfinite(means).all():
            assert_all_finite(values, input_name="X")
        self._has_intercept, self._ones = intercept, np.sqrt(counts).astype(values.dtype)
        self._shift = means * intercept
        """This is the part of the columns' means, `offset`, that is still in the values."""
        self.offset = self._shift.astype(float)
        if intercept and not isinstance(values, np.ndarray):
            values = self._with_full_columns_centred(values, counts)
        elif intercept and isinstance(values, np.ndarray) and not _has_mild_means(values, means):
            (values, self.offset), self._shift = _centred(values, counts), 0 * means
        self._values = sparse.diags_array(self._ones) @ values if np.any(counts != 1) else values

    def _with_full_columns_centred(
        self, values: sparse.csc_array | sparse.csr_array, counts: np.ndarray
    ) -> HostMatrix:
        """Return sparse samples with those columns centred whose mean dwarfs their spread.

        Such a column, a date for instance, has no zeros to lose. `counts` weigh the rows.
        """
        is_full = self._shift**2 > 0.99 * _means(values.power(2), counts)
        if not is_full.any():
            return values
        block, self.offset[is_full] = _centred(values[:, is_full].toarray(), counts)
        self._shift[is_full], order = 0, np.argsort(np.argsort(is_full, kind="stable"))
        joined = sparse.hstack([values[:, ~is_full], sparse.csr_array(block)], "csr")
        return joined[:, order]  # pyright: ignore[reportIndexIssue]

    @cached_property
    def intercept_level(self) -> float:
        """Return the value in the intercept's column of `matrix`, or 0 if it has no such column.

        Least squares on centred data needs none.
        """
        has_column = self._has_intercept and (sparse.issparse(self._values) or not self.is_linear)
        return (self.mean_square() ** 0.5 or 1.0) if has_column else 0.0

    @cached_property
    def matrix(self) -> "HostMatrix | CentredArray":
        """Return the matrix that a compiled solver gets: centred, padded, with the intercept."""
        values = self._values
        if sparse.issparse(values):
            return (
                sparse.hstack([values, self.intercept_level * self._ones[:, None]])
                if self.intercept_level
                else values
            )
        if self.intercept_level or self._shift.any():
            shift = np.append(
                self._shift, [-self.intercept_level] * bool(self.intercept_level)
            ).astype(values.dtype)
            centred = CentredArray(values, self._ones, shift)
            values = centred if values.size >= _WORTH_SHARING else centred[:]
        return _padded(values, _SMALL) if self._is_small else values

    def regression_data(self, y: np.ndarray) -> RegressionData:
        """Return the samples with the targets or labels `y`, as the host's solvers take them."""
        values, ones = self._values, self._ones if self._has_intercept else None
        if self.is_linear:
            return RegressionData(lambda: values, y, "gaussian", None, ones, self._shift)
        family = "binomial" if y.ndim == 1 else "multinomial"
        return RegressionData(lambda: values, y, family, self.weights, ones, self._shift)

    @cached_property
    def suits_amp(self) -> bool:
        """Return whether compiling AMP pays: for labels, on a large, independent array."""
        is_large = not sparse.issparse(self._values) and self._values.size >= _WORTH_COMPILING
        return is_large and not self.is_linear and design_of(self.matrix) == "independent"

    def mean_square(self) -> float:
        """Return the mean square of the entries, which for a large array comes from some rows."""
        if sparse.issparse(values := self._values):
            return float(np.dot(values.data, values.data)) / self.rows / self.features
        some = CentredArray(values, self._ones, self._shift)[:: 1 + values.size // _SAMPLED_ENTRIES]
        return float(np.mean(np.square(some, dtype=float)))

    def targets(self, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return `y` centred and weighted for least squares, and the mean that was taken out."""
        y = y[self.kept]
        mean = np.average(y, 0, self.weights) if self._has_intercept else np.zeros(y.shape[1:])
        return ((y - mean).T * np.sqrt(self.weights)).T, mean

    def largest_penalty(self, targets: np.ndarray) -> float:
        """Return the L1 strength above which all coefficients are 0."""
        return float(np.abs(targets.T.astype(self._values.dtype) @ self._values).max())

    def residual(self, targets: np.ndarray, coefficients: np.ndarray) -> np.ndarray:
        """Return the weighted residuals of least squares, for centred `targets`."""
        return targets - self._values @ coefficients + self._shift @ coefficients * self._ones

    def padded(self, values: np.ndarray) -> np.ndarray:
        """Return `values` with zeros added, so that they have as many rows as `matrix`."""
        return _padded(values, (self.matrix.shape[0], *values.shape[1:]))

    def unpadded(self, estimate: np.ndarray) -> tuple[np.ndarray, np.ndarray | float]:
        """Return the features' weights and the centred intercept, from an estimate for `matrix`."""
        weights, intercept = np.asarray(estimate)[: self.features], 0.0
        if self.intercept_level and not self.is_linear:
            intercept = self.intercept_level * np.asarray(estimate)[self.features]
            intercept += self._shift @ weights if sparse.issparse(self._values) else 0
        return weights, intercept

    def coefficients(
        self, weights: np.ndarray, intercept: np.ndarray | float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return `coef_` and `intercept_`, from the fit to the centred samples."""
        coefficients = np.array(weights.T, self._values.dtype, order="C")
        return coefficients, intercept - coefficients.astype(float) @ self.offset


def checked_weights(weights: ArrayLike | None, rows: int) -> np.ndarray:
    """Return a user's `sample_weight` as one weight for each of `rows`, or raise if it is bad."""
    if weights is None:
        return np.ones(rows)
    weights = np.full(rows, weights) if np.isscalar(weights) else weights
    weights = np.asarray(check_array(weights, ensure_2d=False, input_name="sample_weight"), float)
    checks.shape(f"For {rows} samples, sample_weight", weights, (rows,))
    checks.require("sample_weight", weights, lambda w: w >= 0, "zero or positive")
    if not weights.any():
        raise ValueError("Sample weights must contain at least one non-zero number.")
    return weights


def _canonical(values: sparse.csc_array | sparse.csr_array) -> HostMatrix:
    """Return a sparse matrix with no repeated entries, which SciPy would merge in the caller's."""
    compressed = sparse.csr_array(values) if values.format == "coo" else values
    if not compressed.has_canonical_format:
        (compressed := compressed.copy()).sum_duplicates()
    return compressed


def _means(values: HostMatrix, counts: np.ndarray) -> np.ndarray:
    """Return the mean of each column, with the rows weighted by `counts`."""
    return (counts / counts.sum()).astype(values.dtype) @ values


def _has_mild_means(values: np.ndarray, means: np.ndarray) -> bool:
    """Return whether the columns' `means` can be taken out of each product, and not out of a copy.

    That is so if the array is large, and doing it loses at most a digit.
    """
    if values.size < _WORTH_SHARING:
        return False
    some = values[:: -(-len(values) // _SAMPLED_ROWS)]
    return bool(np.all(np.abs(means) <= 3 * np.ptp(some, axis=0)))


def _centred(values: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a centred copy of the samples, and the columns' means, weighted by `counts`.

    A row of the data is subtracted first, so that a constant column leaves no rounding to fit.
    """
    first = values[counts.argmax()]
    values = values - first
    rest = _means(values, counts)
    values -= rest
    return values, first.astype(float) + rest


def _padded(values: HostMatrix, shape: tuple[int, ...]) -> np.ndarray:
    """Return `values` with zeros added at the end of each axis, up to `shape`."""
    return np.pad(values, [(0, new - old) for new, old in zip(shape, values.shape, strict=True)])
