"""This module prepares a user's linear model for EM with the library's solvers."""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from scipy import sparse

from gamp_jax import channels
from gamp_jax._backend import compiled, keeping_precision
from gamp_jax._utils import checks
from gamp_jax.factors.base import AbstractPrior
from gamp_jax.factors.complex_factors import ComplexGaussBernoulli
from gamp_jax.factors.losses import Square
from gamp_jax.factors.penalties import L2
from gamp_jax.learning.learned import Learned
from gamp_jax.learning.standardised import merge_duplicate_rows
from gamp_jax.learning.tables.vamp import first_slabs
from gamp_jax.models.base import Problem
from gamp_jax.models.glm import GLM, OUTPUT, SIGNAL
from gamp_jax.operators.centred import Centred
from gamp_jax.operators.design import SUITED, design_of
from gamp_jax.operators.matrix import AbstractMatrix


def least_squares_problem(matrix: object, y: np.ndarray) -> Problem:
    """Check the data, and return them as a problem of least squares, which assumes no prior."""
    return GLM(denoiser=L2(checks.non_negative("lam", 0.0)), loss=Square()).observe(matrix, y)


class LinearProblem:
    """A `LinearProblem` restates y = A x + b so that AMP or VAMP can solve it, as `problem`.

    With `intercept`, y and the columns are centred. The columns of an array or a sparse matrix that
    does not suit AMP are scaled to one size. An array also has its copied rows merged and its
    `weights` applied. `matrix` is an array, a SciPy sparse array, or an operator.
    """

    def __init__(self, matrix: Any, y: np.ndarray, weights: np.ndarray, intercept: bool) -> None:
        self._scales, self._means = None, None
        if is_array := isinstance(matrix, np.ndarray):
            rows, weights = merge_duplicate_rows(matrix, y, weights)
            weights = weights[np.argsort(rows)]
            if len(rows) < len(y):
                matrix, y = matrix[np.sort(rows)], y[np.sort(rows)]
        if intercept and y.ndim:
            self._level = np.average(y, 0, weights)
            y = (y - self._level).astype(y.dtype)
        if intercept and is_array:
            first, matrix = matrix[0], matrix - matrix[0]  # So that a constant column vanishes.
            matrix -= (rest := (weights / len(y)).astype(matrix.dtype) @ matrix)
            self._means = first + rest.astype(np.result_type(rest, float))
        if is_array and np.ptp(weights):
            matrix, y = ((part.T * weights**0.5).T.astype(part.dtype) for part in (matrix, y))
        if (is_array or sparse.issparse(matrix)) and design_of(matrix) not in SUITED:
            norm = np.linalg.norm if is_array else sparse.linalg.norm
            self._scales = np.where((norms := norm(matrix, axis=0)) > 0, norms, 1) / len(y) ** 0.5
            matrix = matrix * (1 / self._scales)
        self.problem = least_squares_problem(matrix, y)
        given = self.problem.edge_matrices[SIGNAL, OUTPUT].matrix
        self.shape = given.shape
        if intercept and not is_array:
            centred = _centred(given)
            self._means = np.asarray(centred.shift) * (1 if self._scales is None else self._scales)
            self.problem = least_squares_problem(centred, y)

    def restored(self, learned: Learned) -> tuple[Learned, AbstractPrior]:
        """Return what was learned from `problem` in the user's units, with its intercept.

        Also return the prior of the slopes times their columns' standard deviations.
        """
        deviation = float(self.problem.edge_matrices[SIGNAL, OUTPUT].variance) ** 0.5
        fitted, solution = learned.model.prior, learned.solution
        assert fitted is not None
        standard = fitted.scaled(deviation or 1.0)
        if self._scales is not None:
            parts = map(np.asarray, (solution.estimate, solution.approximate_variance))
            estimate, variance = (
                (part.T / self._scales**power).T.astype(part.dtype)
                for power, part in enumerate(parts, start=1)
            )
            solution = replace(
                solution, estimate=estimate, approximate_variance=variance, cavity=None
            )
            prior = fitted.scaled(np.mean(self._scales.astype(float) ** -2) ** 0.5)
            learned = replace(learned, model=replace(learned.model, prior=prior), solution=solution)
        if self._means is not None:
            intercept = self._level - self._means @ np.asarray(solution.estimate)
            learned = replace(learned, intercept=intercept)
        return learned, standard


def initial_model(problem: Problem, components: int) -> GLM:
    """Return the model from which EM starts.

    Its sparse prior of `components` Gaussians explains the power of y, with noise 20 dB below it.
    """
    edge_matrix, y = problem.edge_matrices[SIGNAL, OUTPUT], np.asarray(problem.y)
    (rows, size), power = edge_matrix.matrix.shape, float(np.mean(np.abs(y) ** 2)) or 1.0
    square = power / (float(edge_matrix.variance) * size or 1.0)
    channel = channels.Gaussian(power / 100)
    if isinstance(problem.model, GLM) and problem.model.is_complex:
        rho, _, variance = first_slabs(rows, size, square, 1)
        return GLM(ComplexGaussBernoulli(rho.item(), variance.item()), channel)
    return GLM(first_slabs(rows, size, square, components).prior(), channel)


@keeping_precision
@compiled
def _centred(matrix: AbstractMatrix) -> Centred:
    """Return an operator that acts as the matrix with each column's mean subtracted."""
    rows, size = matrix.shape
    ones = jnp.ones(rows, matrix.dtype)
    return Centred(matrix, ones, matrix.transpose_times(ones) / float(rows), size)
