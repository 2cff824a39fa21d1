"""This module holds `recover`, a self-tuning linear fit that picks the method for its matrix."""

from __future__ import annotations  # So that help() shows the short names of types.

import math
from typing import Any

import jax
import numpy as np
from jaxtyping import ArrayLike
from scipy import sparse

from gamp_jax._utils import checks
from gamp_jax.factors.base import AbstractPrior
from gamp_jax.factors.mixture import MOST_COMPONENTS
from gamp_jax.learning.em import expect_and_maximise, parameters_of, reported
from gamp_jax.learning.learned import Learned, predicts_better
from gamp_jax.learning.linear_problem import LinearProblem, initial_model, least_squares_problem
from gamp_jax.learning.parameters import Where
from gamp_jax.learning.standardised import Entries
from gamp_jax.learning.tables.fit import fit_table, is_affordable
from gamp_jax.models.base import Problem
from gamp_jax.models.glm import OUTPUT, SIGNAL
from gamp_jax.operators.centred import CentredArray
from gamp_jax.operators.design import DOUBTS, design_of
from gamp_jax.run.results import ConvergenceWarning

_SMALL_ENTRIES = 2**20
"""An operator with at most this many entries is made dense if it does not suit AMP."""
_WORTH_COMPILING = 500
"""With more unknowns than this, AMP on an independent matrix repays its compilation."""


def recover(
    matrix: object,
    y: ArrayLike,
    *,
    intercept: bool = False,
    components: int = 3,
    where: Where | None = None,
    iterations: int = 200,
    throw: bool = True,
    progress: bool | None = None,
) -> Learned:
    """Fit y = A x + noise, knowing neither the law of x nor the level of the noise.

    A large matrix of independent entries, or an operator, is solved by AMP or VAMP within EM. Any
    other matrix is taken for a table: its columns are standardised, and ridge regression, the LASSO
    and the posterior mean under a sparse prior are weighed by their errors on held-out rows.

    Args:
        matrix: the n×d matrix A, in any form that `GLM.observe` takes.
        y: the observations, of shape [n], or [n, k] for k right-hand sides.
        intercept: whether to fit a constant b as well, so that y = A x + b + noise.
        components: the number of Gaussians in the `SparseMixture` prior. Complex data get a
            `ComplexGaussBernoulli` prior, which has one.
        where: a function that picks the parts of that model to learn, as in `learn`. With it, EM
            runs on any matrix.
        iterations: the most iterations of EM or, for a table, the passes of each fold's Gibbs
            sampler.
        throw: whether a fit that fails its check warns or raises.
        progress: whether to show a bar. By default one shows on a terminal or in a notebook.

    Returns:
        A `Learned`, with the estimate of x, the fitted model and its estimated error on new rows.
    """
    settings = intercept, components, iterations, where, progress
    return recover_weighted(matrix, y, None, *settings, throw=throw)[0]


def recover_weighted(
    matrix: Any,
    y: ArrayLike,
    weights: np.ndarray | None,
    intercept: bool,
    components: int,
    iterations: int,
    where: Where | None = None,
    progress: bool | None = False,
    *,
    throw: bool = True,
) -> tuple[Learned, AbstractPrior]:
    """Return `recover`'s result, and the prior of the slopes times their columns' deviations.

    The arguments are those of `recover`. Besides, the rows of an array may have `weights`, of which
    only the ratios matter.
    """
    checks.instance("intercept", intercept, bool | np.bool_, "a boolean")
    checks.count("iterations", iterations)
    if checks.count("components", components) > MOST_COMPONENTS:
        raise ValueError(f"components must be at most {MOST_COMPONENTS}, but it is {components}.")
    y = np.asarray(checks.finite("y", y, allow_complex=True))
    weights = np.ones(y.shape[:1]) if weights is None else weights
    is_stored = sparse.issparse(matrix) or hasattr(matrix, "__array__") or isinstance(matrix, list)
    if not is_stored and not where:
        matrix = _dense_if_table(matrix, y)
        is_stored = isinstance(matrix, np.ndarray)
    if is_stored:
        matrix = _checked(matrix, y)
    by_em = None
    if where or not is_stored or _should_try_em(matrix, y, weights, intercept):
        linear = LinearProblem(matrix, y, weights, intercept)
        problem, model = linear.problem, initial_model(linear.problem, components)
        learned = expect_and_maximise(problem, parameters_of(model, where), iterations, progress)
        by_em = linear.restored(learned)
        is_affordable_table = is_affordable(linear.shape, isinstance(matrix, np.ndarray))
        if where or not is_affordable_table or _is_final(problem, learned, iterations):
            return (reported(by_em[0], problem) if throw else by_em[0]), by_em[1]
        matrix = matrix if is_stored else np.asarray(least_squares_problem(matrix, y).matrix)
    matrix = matrix if isinstance(matrix, np.ndarray) else sparse.csr_array(matrix).toarray()
    learned, prior = fit_table(matrix, y, weights, intercept, components, iterations, progress)
    if by_em and by_em[0].converged and predicts_better(by_em[0], learned):
        return by_em
    if throw and not learned.converged:
        message = "The fit cannot be checked, as there are too few distinct rows to hold any out."
        checks.warn(message, ConvergenceWarning)
    return learned, prior


def _checked(matrix: Any, y: np.ndarray) -> Entries:
    """Return the matrix as a dense or sparse array of finite floats, or raise unless it fits y."""
    if sparse.issparse(matrix):
        checks.shape("The matrix", jax.ShapeDtypeStruct(matrix.shape, float), (None, None))
        matrix = sparse.csr_array(matrix)
        entries = checks.finite("The matrix's stored entries", matrix.data, allow_complex=True)
        matrix = matrix.astype(entries.dtype)
    else:
        matrix = np.asarray(checks.finite("The matrix", matrix, allow_complex=True, copies=False))
        checks.shape("The matrix", matrix, (None, None))
    rows, size = matrix.shape
    if not rows * size:
        raise ValueError(f"The matrix is empty: its shape is {matrix.shape}.")
    checks.shape(f"For a {rows}×{size} matrix, y", y, (rows,) if y.ndim < 2 else (rows, None))
    checks.count("The number of observations", y.size)
    return matrix


def _should_try_em(matrix: Entries, y: np.ndarray, weights: np.ndarray, intercept: bool) -> bool:
    """Return whether to try EM with the library's solvers before the fit to a table.

    That is so for complex data, for a matrix too large for the table's fit, and for many unknowns
    behind a matrix of independent entries whose rows have equal weights.
    """
    is_array = isinstance(matrix, np.ndarray)
    if np.iscomplexobj(matrix) or np.iscomplexobj(y) or not is_affordable(matrix.shape, is_array):
        return True
    if matrix.shape[1] * y[0].size <= _WORTH_COMPILING or np.ptp(weights[weights > 0]):
        return False
    if intercept and is_array:
        matrix = CentredArray(matrix, np.ones(len(y), matrix.dtype), matrix.mean(axis=0))
    return design_of(matrix) == "independent"


def _is_final(problem: Problem, learned: Learned, iterations: int) -> bool:
    """Return whether EM's result stands, so that the fit to a table need not be tried.

    It does if the matrix suits EM, and EM passed its check or merely needs more iterations.
    """
    is_short = len(learned.history) == iterations and np.all(learned.solution.converged)
    return _is_suited(problem) and (learned.converged or bool(is_short))


def _is_suited(problem: Problem) -> bool:
    """Return whether the matrix suits message passing: it looks iid, or is a fast transform."""
    return problem.design not in DOUBTS or problem.design == "transform"


def _dense_if_table(operator: object, y: np.ndarray) -> object:
    """Return the operator as a dense array if it is small and does not suit message passing.

    Any other operator comes back as it is.
    """
    problem = least_squares_problem(operator, y)
    is_small = math.prod(problem.edge_matrices[SIGNAL, OUTPUT].matrix.shape) <= _SMALL_ENTRIES
    return np.asarray(problem.matrix) if is_small and not _is_suited(problem) else operator
