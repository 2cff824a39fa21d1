"""`recover`: one self-tuning linear fit, which picks the route that suits its matrix."""

import math
from typing import Any

import jax
import numpy as np
from jaxtyping import ArrayLike
from scipy import sparse

from gamp_jax._utils import checks
from gamp_jax.factors.base import AbstractPrior
from gamp_jax.factors.mixture import MOST_COMPONENTS
from gamp_jax.learning.evidence import expect_and_maximise, parameters_of, reported
from gamp_jax.learning.guesses import Stated, first_guess, observed
from gamp_jax.learning.learned import Learned
from gamp_jax.learning.parameters import Where
from gamp_jax.learning.tables import fit_table, is_affordable
from gamp_jax.models.base import Problem
from gamp_jax.models.glm import OUTPUT, SIGNAL
from gamp_jax.operators.centred import CentredArray
from gamp_jax.operators.design import DOUBTS, design_of
from gamp_jax.run.results import ConvergenceWarning

_SMALL_ENTRIES = 2**20
_WORTH_COMPILING = 500
"""With more unknowns than this, AMP on an independent matrix repays its compilation."""


def recover(
    matrix: Any,
    y: ArrayLike,
    *,
    intercept: bool = False,
    components: int = 3,
    where: Where | None = None,
    iterations: int = 200,
    throw: bool = True,
    progress: bool | None = None,
) -> Learned:
    """Fit y = A x + noise, knowing neither the law of x nor the noise.

    A large matrix of independent entries, or an operator, is solved by AMP or VAMP within EM. Any
    other matrix is taken for a table: its columns are standardised, and ridge regression, the LASSO
    and the posterior mean under a sparse prior are weighed by their errors on held-out rows.

    Args:
        matrix: anything that `GLM.observe` takes.
        y: [n], or [n, k] for k right-hand sides.
        intercept: whether to fit a constant b as well, so that y = A x + b + noise.
        components: the Gaussians in the `SparseMixture` prior. Complex data have
            `ComplexGaussBernoulli`.
        where: picks the parts of that model to learn by EM, as in `learn`.
        iterations: the most of EM, or the sweeps of each fold's Gibbs sampler.
        throw: whether a fit that fails its check warns or raises.
        progress: whether to show a bar. By default, on a terminal or in a notebook.
    """
    settings = intercept, components, iterations, where, progress
    return self_tuned(matrix, y, None, *settings, throw=throw)[0]


def self_tuned(
    matrix: Any,
    y: Any,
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

    The rows of an array may have `weights`, of which only the ratios matter.
    """
    checks.instance("intercept", intercept, bool | np.bool_, "a boolean")
    checks.count("iterations", iterations)
    if checks.count("components", components) > MOST_COMPONENTS:
        raise ValueError(f"components must be at most {MOST_COMPONENTS}, but it is {components}.")
    y = np.asarray(checks.finite("y", y, allow_complex=True))
    weights = np.ones(y.shape[:1]) if weights is None else weights
    is_stored = sparse.issparse(matrix) or hasattr(matrix, "__array__") or isinstance(matrix, list)
    if not is_stored and not where:
        matrix = _written_out_if_table(matrix, y)
        is_stored = isinstance(matrix, np.ndarray)
    if is_stored:
        matrix = _checked(matrix, y)
    passed = None
    if where or not is_stored or _suits_passing(matrix, y, weights, intercept):
        stated = Stated(matrix, y, weights, intercept)
        problem, guess = stated.problem, first_guess(stated.problem, components)
        learned = expect_and_maximise(problem, parameters_of(guess, where), iterations, progress)
        passed = stated.restored(learned)
        is_affordable_table = is_affordable(stated.shape, isinstance(matrix, np.ndarray))
        if where or not is_affordable_table or _is_final(problem, learned, iterations):
            return (reported(passed[0], problem) if throw else passed[0]), passed[1]
        matrix = matrix if is_stored else np.asarray(observed(matrix, y).matrix)
    matrix = matrix if isinstance(matrix, np.ndarray) else sparse.csr_array(matrix).toarray()
    learned, prior = fit_table(matrix, y, weights, intercept, components, iterations, progress)
    if passed and passed[0].converged and np.sum(passed[0].test_error - learned.test_error) < 0:
        return passed
    if throw and not learned.converged:
        message = "The fit cannot be checked, as there are too few distinct rows to hold any out."
        checks.warn(message, ConvergenceWarning)
    return learned, prior


def _checked(matrix: Any, y: np.ndarray) -> Any:
    """Return an array or a sparse matrix of finite floats, with a row for each row of `y`."""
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


def _suits_passing(matrix: Any, y: np.ndarray, weights: np.ndarray, intercept: bool) -> bool:
    """Say whether to try the library's solvers before the fit to a table."""
    is_array = isinstance(matrix, np.ndarray)
    if np.iscomplexobj(matrix) or np.iscomplexobj(y) or not is_affordable(matrix.shape, is_array):
        return True
    if matrix.shape[1] * y[0].size <= _WORTH_COMPILING or np.ptp(weights[weights > 0]):
        return False
    if intercept and is_array:
        matrix = CentredArray(matrix, np.ones(len(y), matrix.dtype), matrix.mean(axis=0))
    return design_of(matrix) == "independent"


def _is_final(problem: Problem, learned: Learned, iterations: int) -> bool:
    """Say whether EM ran on a matrix that suits it, and passed or merely needs more iterations."""
    is_short = len(learned.history) == iterations and np.all(learned.solution.converged)
    return _is_suited(problem) and (learned.converged or bool(is_short))


def _is_suited(problem: Problem) -> bool:
    return problem.design not in DOUBTS or problem.design == "transform"


def _written_out_if_table(operator: Any, y: np.ndarray) -> Any:
    """Return the entries of a small operator that does not suit message passing."""
    problem = observed(operator, y)
    is_small = math.prod(problem.edge_matrices[SIGNAL, OUTPUT].matrix.shape) <= _SMALL_ENTRIES
    return np.asarray(problem.matrix) if is_small and not _is_suited(problem) else operator
