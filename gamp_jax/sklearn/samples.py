"""An estimator's samples, as the solvers take them: weighted, centred, with an intercept."""

from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.utils.validation import assert_all_finite, check_array

from gamp_jax._utils import checks
from gamp_jax.operators.centred import CentredArray
from gamp_jax.operators.design import design_of
from gamp_jax.sklearn.newton import Newton
from gamp_jax.solvers.convex.working_set import WorkingSet

_SMALL = (256, 32)
"""Data within this shape are padded to it with zeros, so that all share one compiled program."""
_WORTH_SHARING = 2**20
"""Fewer entries are centred in a copy."""
_WORTH_COMPILING = 2**27
"""Entries from which AMP is quicker than Newton's method, once it is compiled."""
_SAMPLED_ROWS, _SAMPLED_ENTRIES = 64, 2**17


class Samples:
    """For least squares (`is_linear`), each row is scaled by the root of its weight."""

    def __init__(self, values: Any, weights: Any, intercept: bool, is_linear: bool) -> None:
        weights, self.is_linear = checked_weights(weights, values.shape[0]), is_linear
        values = _canonical(values) if sparse.issparse(values) else values
        self.kept = slice(None) if weights.all() else np.flatnonzero(weights)
        """The rows that have any weight. Others must not even move the means."""
        if not weights.all():
            assert_all_finite(values, input_name="X")
            values = values[self.kept]
        self.weights, (self.rows, self.features) = weights[self.kept], values.shape
        self._is_small = self.rows <= _SMALL[0] and self.features < _SMALL[1]
        values = values.toarray() if sparse.issparse(values) and self._is_small else values
        counts = self.weights if is_linear else np.ones(self.rows)
        with np.errstate(all="ignore"):
            means = _means(values, counts)
        if not np.isfinite(means).all():
            assert_all_finite(values, input_name="X")
        self._has_intercept, self._ones = intercept, np.sqrt(counts).astype(values.dtype)
        self._shift = means * intercept
        """The part of `offset` that is still in the values."""
        self.offset = self._shift.astype(float)
        if intercept and sparse.issparse(values):
            values = self._with_full_columns_centred(values, counts)
        elif intercept and not _has_mild_means(values, means):
            (values, self.offset), self._shift = _centred(values, counts), 0 * means
        self._values = sparse.diags_array(self._ones) @ values if np.any(counts != 1) else values

    def _with_full_columns_centred(self, values: Any, counts: np.ndarray) -> Any:
        """A column whose mean dwarfs its spread, as a date's does, has no zeros to lose."""
        is_full = self._shift**2 > 0.99 * _means(values.power(2), counts)
        if not is_full.any():
            return values
        block, self.offset[is_full] = _centred(values[:, is_full].toarray(), counts)
        self._shift[is_full], order = 0, np.argsort(np.argsort(is_full, kind="stable"))
        joined: Any = sparse.hstack([values[:, ~is_full], sparse.csr_array(block)], "csr")
        return joined[:, order]

    @cached_property
    def level(self) -> float:
        """Of the intercept's column in `matrix`. Least squares on centred data needs none."""
        has_column = self._has_intercept and (sparse.issparse(self._values) or not self.is_linear)
        return (self.mean_square() ** 0.5 or 1.0) if has_column else 0.0

    @cached_property
    def matrix(self) -> Any:
        """For `observe`. It is an array if it is small, or the samples were centred in a copy."""
        values = self._values
        if sparse.issparse(values):
            return (
                sparse.hstack([values, self.level * self._ones[:, None]]) if self.level else values
            )
        if self.level or self._shift.any():
            shift = np.append(self._shift, [-self.level] * bool(self.level)).astype(values.dtype)
            centred = CentredArray(values, self._ones, shift)
            values = centred if values.size >= _WORTH_SHARING else centred[:]
        return _padded(values, _SMALL) if self._is_small else values

    def working_set(self) -> WorkingSet:
        ones = self._ones.astype(float)
        return WorkingSet(
            self._values, ones / np.linalg.norm(ones) if self._has_intercept else None
        )

    def newton(self, columns: int) -> Newton:
        return Newton(self._values, self._ones * self._has_intercept, self._shift, columns)

    @cached_property
    def suits_amp(self) -> bool:
        """Whether it is worth compiling: on a large array that looks independent."""
        is_large = not sparse.issparse(self._values) and self._values.size >= _WORTH_COMPILING
        return is_large and design_of(self.matrix) == "independent"

    def mean_square(self) -> float:
        """Of the entries. For a large array it is estimated from some rows."""
        if sparse.issparse(values := self._values):
            return float(values.data @ values.data) / self.rows / self.features
        some = CentredArray(values, self._ones, self._shift)[:: 1 + values.size // _SAMPLED_ENTRIES]
        return float(np.mean(np.square(some, dtype=float)))

    def targets(self, y: np.ndarray) -> tuple[np.ndarray, Any]:
        """`y` for least squares, and the mean that was taken out."""
        y = y[self.kept]
        mean = np.average(y, 0, self.weights) if self._has_intercept else np.zeros(y.shape[1:])
        return ((y - mean).T * np.sqrt(self.weights)).T, mean

    def largest_penalty(self, targets: np.ndarray) -> float:
        """The L1 strength above which all coefficients are 0."""
        return float(np.abs(targets.T.astype(self._values.dtype) @ self._values).max())

    def residual(self, targets: np.ndarray, coefficients: np.ndarray) -> np.ndarray:
        return targets - self._values @ coefficients + self._shift @ coefficients * self._ones

    def padded(self, values: np.ndarray) -> np.ndarray:
        """With zeros, to the rows of `matrix`."""
        return _padded(values, (self.matrix.shape[0], *values.shape[1:]))

    def unpadded(self, estimate: Any) -> tuple[np.ndarray, Any]:
        """From an estimate for `matrix`: the features' weights, and the centred intercept."""
        weights, intercept = np.asarray(estimate)[: self.features], 0.0
        if self.level and not self.is_linear:
            intercept = self.level * np.asarray(estimate)[self.features]
            intercept += self._shift @ weights if sparse.issparse(self._values) else 0
        return weights, intercept

    def coefficients(self, weights: np.ndarray, intercept: Any) -> tuple[np.ndarray, Any]:
        """As scikit-learn holds them, from the weights and the intercept of centred samples."""
        coefficients = np.array(weights.T, self._values.dtype, order="C")
        return coefficients, intercept - coefficients.astype(float) @ self.offset


def checked_weights(weights: Any, rows: int) -> np.ndarray:
    if weights is None:
        return np.ones(rows)
    weights = np.full(rows, weights) if np.isscalar(weights) else weights
    weights = np.asarray(check_array(weights, ensure_2d=False, input_name="sample_weight"), float)
    checks.shape(f"For {rows} samples, sample_weight", weights, (rows,))
    checks.require("sample_weight", weights, lambda w: w >= 0, "zero or positive")
    if not weights.any():
        raise ValueError("Sample weights must contain at least one non-zero number.")
    return weights


def _canonical(values: Any) -> Any:
    """With no repeated entries, which SciPy would otherwise merge in the caller's own matrix."""
    values = sparse.csr_array(values) if values.format == "coo" else values
    if not values.has_canonical_format:
        (values := values.copy()).sum_duplicates()
    return values


def _means(values: Any, counts: np.ndarray) -> np.ndarray:
    return (counts / counts.sum()).astype(values.dtype) @ values


def _has_mild_means(values: np.ndarray, means: np.ndarray) -> bool:
    """Whether taking them out of each product, and not out of a copy, loses at most a digit."""
    if values.size < _WORTH_SHARING:
        return False
    some = values[:: -(-len(values) // _SAMPLED_ROWS)]
    return bool(np.all(np.abs(means) <= 3 * np.ptp(some, axis=0)))


def _centred(values: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """From a row of the data, so that a constant column vanishes, and leaves no rounding to fit."""
    first = values[counts.argmax()]
    values = values - first
    rest = _means(values, counts)
    values -= rest
    return values, first.astype(float) + rest


def _padded(values: Any, shape: tuple[int, ...]) -> np.ndarray:
    return np.pad(values, [(0, new - old) for new, old in zip(shape, values.shape, strict=True)])
