"""`debias`: confidence intervals and p-values for a LASSO (Javanmard and Montanari)."""

from typing import Any

import equinox as eqx
import numpy as np
from scipy import linalg, special

from gamp_jax import checks
from gamp_jax.audits import CAUSES
from gamp_jax.factors.losses import Square
from gamp_jax.factors.penalties import L1
from gamp_jax.matrices.flaws import Flaw, flaw_of
from gamp_jax.matrices.matrix import as_matrix
from gamp_jax.models.base import Problem
from gamp_jax.results import Solution
from gamp_jax.solvers.ladder import solve

_LEAST_FREEDOM = 20
_MOST_ENTRIES = 2**31


class Intervals(eqx.Module):
    """For each coefficient."""

    estimate: np.ndarray
    """Debiased: about Gaussian, centred on the truth, and not sparse."""
    standard_error: np.ndarray
    low: np.ndarray
    high: np.ndarray
    p_value: np.ndarray
    """Of the hypothesis that the coefficient is 0, two-sided, with no correction for many."""


def debias(problem: Problem, solution: Solution | None = None, level: float = 0.95) -> Intervals:
    """Return intervals at this confidence `level` from a LASSO's `solution`, or from a fresh one.

    The noise may differ from row to row. A matrix with correlated columns needs full column rank
    and 20 more rows than columns, and the debiased estimate is then that of least squares.
    """
    checks.instance("problem", problem, Problem, "from model.observe(...)")
    checks.number("level", level, lambda x: (x > 0) & (x < 1), "between 0 and 1")
    model: Any = problem.model
    is_lasso = type(getattr(model, "input", None)) is L1 and type(model.output) is Square
    if not is_lasso or model.is_complex or model.column_count or problem.count:
        raise ValueError("Intervals need a real LASSO with one right-hand side: L1 and Square.")
    if np.prod(next(iter(problem.links.values())).matrix.shape, dtype=float) > _MOST_ENTRIES:
        raise MemoryError(f"Intervals need the dense matrix, of at most {_MOST_ENTRIES:,} entries.")
    matrix = np.asarray(problem.matrix)
    y = np.asarray(problem.y, matrix.dtype)
    if not (is_filled := matrix.any(axis=0)).all():
        raise ValueError(f"Intervals do not hold here, since column {is_filled.argmin()} is empty.")
    weights = None if solution is None else _minimiser(model, matrix, y, solution)
    cause = _doubt(matrix)
    if cause and len(matrix) >= matrix.shape[1] + _LEAST_FREEDOM:
        return _intervals(*_least_squares(matrix, y), level)
    if cause:
        matrix, y = _standardised(matrix, y)
        if cause := _doubt(matrix):
            raise ValueError(f"Intervals do not hold here, since {cause}.")
        problem, weights = model.unstructured().observe(matrix, y), None
    if weights is None:
        weights = _minimiser(model, matrix, y, solve(problem))
    return _intervals(*_debiased(matrix, y, weights), level)


def _doubt(matrix: np.ndarray) -> str | None:
    """Return why the columns, whatever their sizes, cannot be taken for independent."""
    flaw = Flaw(int(flaw_of(as_matrix(matrix), True)))
    return CAUSES[flaw] if flaw > Flaw.UNEVEN else None


def _minimiser(model: Any, matrix: np.ndarray, y: np.ndarray, solution: Solution) -> np.ndarray:
    """Return the estimate of `solution`, once it is known to minimise this LASSO."""
    checks.instance("solution", solution, Solution, "from solve(problem)")
    if not np.all(solution.converged):
        raise ValueError("Intervals need a solution that has converged.")
    weights = np.asarray(solution.estimate)
    checks.shape("The solution's estimate", weights, (matrix.shape[1],))
    pulls, lam = (y - matrix @ weights) @ matrix, float(model.input.lam)
    misses = np.where(weights != 0, np.abs(pulls - lam * np.sign(weights)), np.abs(pulls) - lam)
    if np.any(misses > 0.05 * lam + 1e-4 * np.linalg.norm(matrix, axis=0) * np.linalg.norm(y)):
        raise ValueError("The solution is not that of this problem.")
    return weights


def _standardised(matrix: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return data with the same coefficients, rows of one size, and no mean in the columns."""
    weights = np.ones(len(y), y.dtype)
    for _ in range(3):
        centred = matrix - np.average(matrix, axis=0, weights=weights**2)
        scales = np.linalg.norm(weights[:, None] * centred, axis=0)
        if not np.all(scales > 1e-6 * np.linalg.norm(weights[:, None] * matrix, axis=0)):
            raise ValueError(
                f"Intervals do not hold here, since column {scales.argmin()} is constant. Leave it "
                "out, and centre y and the other columns."
            )
        sizes = np.linalg.norm(centred / scales, axis=1)
        weights = np.median(sizes) / np.maximum(sizes, 1e-3 * np.median(sizes))
    matrix, y = (x - np.average(x, axis=0, weights=weights**2) for x in (matrix, y))
    return weights[:, None] * matrix, weights * y


def _debiased(
    matrix: np.ndarray, y: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray, int]:
    """Return w + Aᵀr/(1 − k/n) over the columns' squared norms, its error, and n − k.

    Here r is the residual of the LASSO's weights w, of which k are not zero.
    """
    if (freedom := len(y) - np.count_nonzero(weights)) < _LEAST_FREEDOM:
        raise ValueError(
            f"Intervals need at least {_LEAST_FREEDOM} more rows than non-zero coefficients, and "
            f"there are {len(y)} and {len(y) - freedom}. Raise the penalty."
        )
    misses = (y - matrix @ weights) * (len(y) / freedom)
    scores = matrix / np.einsum("ij,ij->j", matrix, matrix)
    return weights + misses @ scores, _errors(scores, misses, np.mean(misses**2)), int(freedom)


def _least_squares(matrix: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray, int]:
    """Return the estimate of least squares, its error, and n − d."""
    norms, freedom = np.linalg.norm(matrix, axis=0), len(y) - matrix.shape[1]
    left, singular, right = linalg.svd((matrix / norms).astype(float), full_matrices=False)
    if singular[-1] < 100 * np.finfo(matrix.dtype).eps * singular[0]:
        raise ValueError(
            f"Intervals do not hold here, since column {np.abs(right[-1]).argmax()} is a "
            "combination of others, so the data cannot tell their coefficients apart. Leave it out."
        )
    scores, residual = left / singular @ right / norms, y - left @ (y @ left)
    # The residual that each row would have if it were left out of the fit.
    misses = residual / np.maximum(1 - np.sum(left**2, axis=1), 1e-8)
    return y @ scores, _errors(scores, misses, residual @ residual / freedom), freedom


def _errors(scores: np.ndarray, misses: np.ndarray, noise: float | np.floating) -> np.ndarray:
    """Return the standard errors of yᵀ `scores`, if each row's noise is as large as its miss.

    That estimate is rough when few rows decide a coefficient, so even `noise` sets a floor.
    """
    squares = scores**2
    return np.sqrt(np.maximum(misses**2 @ squares, noise * squares.sum(axis=0)))


def _intervals(estimate: np.ndarray, error: np.ndarray, freedom: int, level: float) -> Intervals:
    reach = special.stdtrit(freedom, (1 + level) / 2) * error
    ratio = np.divide(np.abs(estimate), error, out=np.zeros_like(error), where=error > 0)
    p_value = 2 * special.stdtr(freedom, -ratio)
    return Intervals(estimate, error, estimate - reach, estimate + reach, p_value)
