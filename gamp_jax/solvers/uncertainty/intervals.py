"""This module holds `debias`, which gives confidence intervals and p-values for a LASSO.

The debiased estimate (Javanmard and Montanari) adds zⱼᵀ r to coefficient j, where r is the residual
and zⱼ is the "score" of column j. The error of the LASSO in one coefficient biases that of every
column correlated with it. Each score is therefore made orthogonal to the columns that could bias
it, in the manner of Zhang and Zhang. These are the "controls", whose effect is clear, and those of
the "suspects", the columns next in rank, with which it is correlated.
"""

from __future__ import annotations  # So that help() shows the short names of types.

import math

import equinox as eqx
import numpy as np
from scipy import linalg, special

from gamp_jax._utils import checks
from gamp_jax.factors.base import AbstractLoss, AbstractPenalty
from gamp_jax.models.base import Problem
from gamp_jax.models.glm import GLM, OUTPUT, SIGNAL
from gamp_jax.operators.flaws import Flaw, flaw_of_array
from gamp_jax.run.audits import CAUSES
from gamp_jax.run.results import Solution
from gamp_jax.solvers.solve import solve

_LEAST_FREEDOM = 20
"""The residual must have at least this many degrees of freedom to estimate the noise."""
_MOST_ENTRIES = 2**31
"""The matrix is made dense, and may have at most this many entries."""
_FALSE_CONTROLS = 0.005
"""This many columns with no effect are expected to pass for controls, per row of the data."""
_RANKINGS = 3
"""The columns are ranked this many times, each time by the estimates that the last ranking gave."""
_MOST_SUSPECTS = 256
"""At most this many columns are suspects."""
_CHANCE_CORRELATION = 2.0
"""A suspect is projected out of a score if they correlate by more than this many standard errors.
"""


class Intervals(eqx.Module):
    """`Intervals` hold a confidence interval and a p-value for each coefficient of a LASSO."""

    estimate: np.ndarray
    """The debiased estimate is about Gaussian, centred on the truth, and not sparse."""
    standard_error: np.ndarray
    """The debiased estimate has this standard deviation."""
    low: np.ndarray
    """Each interval begins here."""
    high: np.ndarray
    """Each interval ends here."""
    p_value: np.ndarray
    """This two-sided p-value tests that the coefficient is 0, with no correction for many tests."""


def debias(problem: Problem, solution: Solution | None = None, level: float = 0.95) -> Intervals:
    """Return a confidence interval and a p-value for each coefficient of a LASSO.

    The noise may differ from row to row. Given 20 more rows than columns, the debiased estimate is
    that of least squares if the columns are correlated or the rows are twice as many. Where the
    intervals would not hold, this raises a `ValueError` that gives the cause.

    Args:
        problem: from `model.observe(A, y)`, for a real GLM with the penalty `L1`, the loss `Square`
            and one right-hand side.
        solution: the converged result of `solve(problem)`. By default the problem is solved here.
        level: the probability with which each interval should cover its coefficient.

    Returns:
        The `Intervals`, with the debiased estimates and their standard errors.
    """
    checks.instance("problem", problem, Problem, "from model.observe(...)")
    checks.number("level", level, lambda x: (x > 0) & (x < 1), "between 0 and 1")
    model = problem.model
    if not isinstance(model, GLM) or problem.count or (lam := _lasso_penalty(model)) is None:
        raise ValueError("Intervals need a real LASSO with one right-hand side: L1 and Square.")
    if math.prod(problem.edge_matrices[SIGNAL, OUTPUT].matrix.shape) > _MOST_ENTRIES:
        raise MemoryError(f"Intervals need the dense matrix, of at most {_MOST_ENTRIES:,} entries.")
    matrix = np.asarray(problem.matrix)
    y = np.asarray(problem.y, matrix.dtype)
    if not (is_filled := matrix.any(axis=0)).all():
        raise ValueError(f"Intervals do not hold here, since column {is_filled.argmin()} is empty.")
    weights = None if solution is None else _checked_minimiser(lam, matrix, y, solution)
    rows, size = matrix.shape
    # With twice as many rows as columns, least squares is at most √2 as wide as if the other
    # coefficients were known.
    is_tall = rows >= size + max(size, _LEAST_FREEDOM)
    cause = None if is_tall else _dependence(matrix)
    if is_tall or (cause and rows >= size + _LEAST_FREEDOM):
        return _intervals(*_least_squares(matrix, y), level)
    if cause:
        matrix, y = _standardised(matrix, y)
        if cause := _dependence(matrix):
            raise ValueError(f"Intervals do not hold here, since {cause}.")
        problem, weights = model.unstructured().observe(matrix, y), None
    if weights is None:
        weights = _checked_minimiser(lam, matrix, y, solve(problem))
    return _intervals(*_debiased(matrix, y, weights), level)


def _lasso_penalty(model: GLM) -> float | None:
    """Return λ if the model is the real LASSO ‖y − A w‖²/2 + λ ‖w‖₁, and otherwise None."""
    penalty, loss = model.input, model.output
    if not (isinstance(penalty, AbstractPenalty) and isinstance(loss, AbstractLoss)):
        return None
    if model.is_complex or model.column_count or loss.family != "gaussian":
        return None
    strengths = penalty.elastic_net()
    return None if strengths is None or strengths[1] != 0 else float(strengths[0])


def _dependence(matrix: np.ndarray) -> str | None:
    """Return why the columns, whatever their sizes, cannot be taken for independent, or None."""
    flaw = flaw_of_array(matrix)
    return CAUSES[flaw] if flaw > Flaw.UNEVEN else None


def _checked_minimiser(
    lam: float, matrix: np.ndarray, y: np.ndarray, solution: Solution
) -> np.ndarray:
    """Return the estimate of `solution`, or raise unless it solves the LASSO at penalty `lam`."""
    checks.instance("solution", solution, Solution, "from solve(problem)")
    if not np.all(solution.converged):
        raise ValueError("Intervals need a solution that has converged.")
    weights = np.asarray(solution.estimate)
    checks.shape("The solution's estimate", weights, (matrix.shape[1],))
    pulls = (y - matrix @ weights) @ matrix
    violations = np.where(weights != 0, np.abs(pulls - lam * np.sign(weights)), np.abs(pulls) - lam)
    if np.any(violations > 0.05 * lam + 1e-4 * np.linalg.norm(matrix, axis=0) * np.linalg.norm(y)):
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
    """Return the debiased estimate w + Zᵀr (n − s)/(n − k), its standard error and its freedom.

    Here r is the residual of the LASSO's `weights` w, of which k are not zero, and Z holds the
    scores. Of the controls, s have a non-zero weight. The freedom is that of Student's t.
    """
    if (freedom := len(y) - np.count_nonzero(weights)) < _LEAST_FREEDOM:
        raise ValueError(
            f"Intervals need at least {_LEAST_FREEDOM} more rows than non-zero coefficients, and "
            f"there are {len(y)} and {len(y) - freedom}. Raise the penalty."
        )
    rows, residual = len(y), y - matrix @ weights

    def fit(controls: np.ndarray, suspects: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        scores, basis = _scores(matrix, controls, suspects)
        scaled = residual * float((rows - np.count_nonzero(weights[controls])) / freedom)
        noise = scaled - basis @ (scaled @ basis)
        row_noise = noise / np.maximum(1 - np.sum(basis**2, axis=1), 1e-6) ** 0.5
        error = _standard_errors(scores, row_noise, float(noise @ noise) / (rows - len(controls)))
        return weights + scaled @ scores, error

    controls = suspects = none = np.arange(0)
    plain, error = fit(controls, none)
    # The first ranking favours columns that agree by chance with a shrunken one. Later ones do not.
    for _ in range(_RANKINGS):
        controls, suspects = _influential(_z_scores(plain, error), rows)
        plain, error = fit(controls, none)
    estimate, error = fit(controls, suspects)
    # Suspects are picked for their fit to what the controls leave, which may be noise. The shift
    # that they then give to a control is a further error.
    widened = np.hypot(error, estimate - plain)[controls]
    error *= _narrowing(matrix, residual, controls, suspects)
    error[controls] = widened
    return estimate, error, int(min(freedom, rows - len(controls)))


def _narrowing(
    matrix: np.ndarray, residual: np.ndarray, controls: np.ndarray, suspects: np.ndarray
) -> float:
    """Return the factor by which the suspects lessen the error of a column that is no control.

    A score loses the share E[g²; |g| > θ] of its square along the suspects, where g is standard
    Gaussian and θ the chance correlation. More of the residual lies there than of the score.
    """
    basis = np.linalg.qr(matrix[:, np.concatenate([controls, suspects])])[0]
    along = residual @ basis
    inside, outside = np.sum(along[len(controls) :] ** 2), np.sum((residual - basis @ along) ** 2)
    lost = special.chdtrc(3, _CHANCE_CORRELATION**2)
    of_residual = inside / (inside + outside or 1)
    of_score = len(suspects) / (len(matrix) - len(controls))
    return float((1 - lost * of_residual) / (1 - lost * of_score)) ** 0.5


def _influential(z_scores: np.ndarray, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the controls, whose effect is clear, and of the suspects, next in rank.

    The `z_scores` are those of debiased estimates, so a column that a large penalty leaves out of
    the LASSO can be a control.
    """
    chance = -special.ndtri(_FALSE_CONTROLS * rows / len(z_scores) / 2)
    count = min(int(np.sum(z_scores > chance)), rows // 2, rows - _LEAST_FREEDOM)
    order = np.argsort(-z_scores)
    return order[:count], order[count : count + min(rows // 4, _MOST_SUSPECTS)]


def _scores(
    matrix: np.ndarray, controls: np.ndarray, suspects: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's score zⱼ, with zⱼᵀaⱼ = 1, and an orthonormal basis of the controls.

    A score is orthogonal to all other controls, and to the suspects that are correlated with it.
    """
    basis, triangle = np.linalg.qr(matrix[:, controls])
    scores = matrix - basis @ (basis.T @ matrix)
    scores[:, controls] = basis @ np.linalg.inv(triangle).T
    lengths = np.linalg.norm(scores, axis=0)
    scores /= lengths
    remainders = scores[:, suspects]
    gram, cosines = remainders.T @ remainders, scores.T @ matrix[:, suspects] / lengths[suspects]
    cosines[suspects, np.arange(len(suspects))] = 0
    is_close = np.abs(cosines) > _CHANCE_CORRELATION / (len(matrix) - len(controls)) ** 0.5
    shares = np.zeros_like(cosines)
    for column in np.flatnonzero(is_close.any(axis=1)):
        close = is_close[column]
        shares[column, close] = np.linalg.lstsq(gram[close][:, close], cosines[column, close])[0]
    scores -= remainders @ shares.T
    scores /= np.einsum("ij,ij->j", scores, matrix)
    return scores, basis


def _least_squares(matrix: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray, int]:
    """Return the least-squares estimate, its standard error, and the degrees of freedom n − d."""
    norms, freedom = np.linalg.norm(matrix, axis=0), len(y) - matrix.shape[1]
    left, singular, right = linalg.svd((matrix / norms).astype(float), full_matrices=False)
    if singular[-1] < 100 * np.finfo(matrix.dtype).eps * singular[0]:
        raise ValueError(
            f"Intervals do not hold here, since column {np.abs(right[-1]).argmax()} is a "
            "combination of others, so the data cannot tell their coefficients apart. Leave it out."
        )
    scores, residual = left / singular @ right / norms, y - left @ (y @ left)
    # The residual that each row would have if it were left out of the fit. That includes the
    # error of the fit, whose average share d/n is taken off.
    row_noise = residual / np.maximum(1 - np.sum(left**2, axis=1), 1e-8) * (freedom / len(y)) ** 0.5
    return y @ scores, _standard_errors(scores, row_noise, residual @ residual / freedom), freedom


def _standard_errors(
    scores: np.ndarray, row_noise: np.ndarray, noise: float | np.floating
) -> np.ndarray:
    """Return the standard errors of yᵀ `scores`, if each row's noise is as large as its
    `row_noise`.

    That estimate is rough when few rows decide a coefficient, so the errors under one variance
    `noise` for all rows set a floor.
    """
    squares = scores**2
    return np.sqrt(np.maximum(row_noise**2 @ squares, noise * squares.sum(axis=0)))


def _z_scores(estimate: np.ndarray, error: np.ndarray) -> np.ndarray:
    """Return |`estimate`|/`error`, or 0 where the standard error is 0."""
    return np.divide(np.abs(estimate), error, out=np.zeros_like(error), where=error > 0)


def _intervals(estimate: np.ndarray, error: np.ndarray, freedom: int, level: float) -> Intervals:
    """Return intervals and p-values by Student's t with `freedom` degrees, at this `level`."""
    reach = special.stdtrit(freedom, (1 + level) / 2) * error
    p_value = 2 * special.stdtr(freedom, -_z_scores(estimate, error))
    return Intervals(estimate, error, estimate - reach, estimate + reach, p_value)
