"""Ridge regression and the LASSO, each at the penalty that predicts held-out rows best."""

import numpy as np

from gamp_jax.learning.folds import Fit, Regression
from gamp_jax.solvers.convex.coordinate_descent import Descent
from gamp_jax.solvers.convex.working_set import WorkingSet

_RATIO, _DEPTH = 0.7, 1e-8
"""The ratio of neighbouring L1 penalties, and that of the last to the first."""
_GAP, _SWEEPS = 1e-3, 300
"""Each fit on the path stops at this duality gap, or after this many sweeps."""
_PATIENCE = 4
"""The path ends once this many penalties with many non-zeros have not lowered the error."""


def ridge(data: Regression, column: int) -> Fit:
    """Choose the penalty by the exact leave-one-out residuals rᵢ/(1 − Hᵢᵢ) of the hat matrix H."""
    (left, values, right), y = data.svd, data.targets[:, column]
    along, squares = y @ left, left**2
    outside, spare = data.outside(column)

    def misses(penalty: float) -> np.ndarray:
        kept = penalty / (values**2 + penalty)
        return (outside + left @ (kept * along)) / (spare + squares @ kept)

    # A row that least squares fits exactly has a residual of 0/0 in the limit.
    largest, least = 1e4 * values[0] ** 2, (1e-3 if spare.min() < 1e-9 else 1e-10) * values[-1] ** 2
    penalties = np.geomspace(largest, least, int(4 * np.log10(largest / least)))
    penalty = min(penalties, key=lambda penalty: np.sum(misses(penalty) ** 2))
    fitted = values**2 / (values**2 + penalty)
    residual = outside + left @ ((1 - fitted) * along)
    noise = residual @ residual / (len(y) - fitted.sum())
    weights = (fitted * along / values) @ right
    return Fit("ridge", weights, misses(penalty), np.ones_like(weights), 0 * weights, noise)


def lasso(data: Regression, column: int) -> tuple[Fit, list[np.ndarray]]:
    """Choose the penalty by cross-validation. Return the fit, and the weights of every fold."""
    (rows, size), y = data.matrix.shape, data.targets[:, column]
    descents = [Descent(WorkingSet(f.matrix), f.targets[:, column]) for f in data.folds]
    top, best, least, waited = np.abs(y @ data.matrix).max() / rows or 1.0, [], np.inf, 0
    for penalty in top * _RATIO ** np.arange(np.log(_DEPTH) // np.log(_RATIO)):
        found = [
            descent.minimise(penalty * fold.rows, 0.0, _GAP, _SWEEPS).weights
            for descent, fold in zip(descents, data.folds, strict=True)
        ]
        error, used = np.sum(data.misses(column, found) ** 2), np.count_nonzero(found[-1])
        if error < least * (1 - 1e-4):
            best, least, waited = found, error, 0
        # Columns that nearly cancel join late, so a few non-zeros are no reason to stop.
        elif (waited := waited + (used >= min(rows / 4, size))) == _PATIENCE:
            break
    weights, residual = best[-1], y - data.matrix @ best[-1]
    noise = residual @ residual / max(rows - np.count_nonzero(weights), 1)
    inclusion = (weights != 0).astype(float)
    return Fit("descent", weights, data.misses(column, best), inclusion, 0 * weights, noise), best
