"""This module fits ridge regression and the LASSO, at the penalties that predict held-out rows
best.
"""

import numpy as np

from gamp_jax.learning.tables.cross_validation import Fit, Regression
from gamp_jax.solvers.convex.descent import Iterate, LeastSquares
from gamp_jax.solvers.convex.working_set import WorkingSet

_RATIO = 0.7
"""Each L1 penalty on the path is this multiple of the one before."""
_DEPTH = 1e-8
"""The last penalty on the path is this multiple of the first."""
_GAP, _EPOCHS = 1e-3, 300
"""Each fit on the path stops at this duality gap, or after this many epochs."""
_PATIENCE = 4
"""The path ends once this many penalties with many non-zeros have not lowered the error."""


def ridge(data: Regression, column: int) -> Fit:
    """Return the ridge fit to right-hand side `column`, at the penalty of least leave-one-out
    error.

    The leave-one-out residuals are exactly rᵢ/(1 − Hᵢᵢ), for the residual r and hat matrix H.
    """
    (left, values, right), y = data.svd, data.targets[:, column]
    along, squares = y @ left, left**2
    outside, spare = data.least_squares_residuals(column)

    def cv_residuals(penalty: float) -> np.ndarray:
        kept = penalty / (values**2 + penalty)
        return (outside + left @ (kept * along)) / (spare + squares @ kept)

    # A row that least squares fits exactly has a residual of 0/0 in the limit.
    largest, least = 1e4 * values[0] ** 2, (1e-3 if spare.min() < 1e-9 else 1e-10) * values[-1] ** 2
    penalties = np.geomspace(largest, least, int(4 * np.log10(largest / least)))
    penalty = min(penalties, key=lambda penalty: np.sum(cv_residuals(penalty) ** 2))
    fitted = values**2 / (values**2 + penalty)
    residual = outside + left @ ((1 - fitted) * along)
    noise = residual @ residual / (len(y) - fitted.sum())
    weights = (fitted * along / values) @ right
    return Fit("ridge", weights, cv_residuals(penalty), np.ones_like(weights), 0 * weights, noise)


def lasso(data: Regression, column: int) -> tuple[Fit, list[np.ndarray]]:
    """Return the LASSO's fit to right-hand side `column`, at the penalty that cross-validates best.

    Also return the weights that each of `data.folds` has at that penalty.
    """
    (rows, size), y = data.matrix.shape, data.targets[:, column]
    sets = [WorkingSet(fold.matrix) for fold in data.folds]
    ends: dict[int, Iterate] = {}
    top, best, least, waited = np.abs(y @ data.matrix).max() / rows or 1.0, [], np.inf, 0
    for penalty in top * _RATIO ** np.arange(np.log(_DEPTH) // np.log(_RATIO)):
        for index, (fold, columns) in enumerate(zip(data.folds, sets, strict=True)):
            parts = columns, fold.targets[:, column], penalty * fold.rows, 0.0, _GAP, _EPOCHS
            ends[index] = LeastSquares(*parts).minimise(ends.get(index))
        found = [end.weights for end in ends.values()]
        error, used = np.sum(data.cv_residuals(column, found) ** 2), np.count_nonzero(found[-1])
        if error < least * (1 - 1e-4):
            best, least, waited = found, error, 0
        # Columns that nearly cancel join late, so a few non-zeros are no reason to stop.
        elif (waited := waited + (used >= min(rows / 4, size))) == _PATIENCE:
            break
    weights, residual = best[-1], y - data.matrix @ best[-1]
    noise = residual @ residual / max(rows - np.count_nonzero(weights), 1)
    inclusion = (weights != 0).astype(float)
    return Fit(
        "descent", weights, data.cv_residuals(column, best), inclusion, 0 * weights, noise
    ), best
