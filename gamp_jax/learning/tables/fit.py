"""This module turns a table into a `Learned`, by fits in NumPy that compile no JAX program."""

import math
from functools import partial

import jax
import numpy as np

from gamp_jax import channels, priors
from gamp_jax._backend import keeping_precision
from gamp_jax._utils.progress import progress_bar
from gamp_jax.engine.status import Status, host_status
from gamp_jax.factors.base import AbstractPrior
from gamp_jax.factors.complex_factors import ComplexGaussBernoulli
from gamp_jax.learning.learned import Learned
from gamp_jax.learning.standardised import Table
from gamp_jax.learning.tables.cross_validation import Fit
from gamp_jax.learning.tables.slabs import fitted_prior
from gamp_jax.learning.tables.stacking import StackedFitter
from gamp_jax.models.glm import GLM
from gamp_jax.operators.flaws import Flaw, flaw_of_array
from gamp_jax.run.audits import Audit, Review
from gamp_jax.run.results import Solution
from gamp_jax.solvers.convex.working_set import blas_threads
from gamp_jax.transports import resources

_MOST_FLOPS = 2e11
"""The fit's singular value decomposition may cost this much, counted as n · d · min(n, d)."""
_MOST_DENSIFIED = 2**25
"""A sparse matrix or an operator is made dense only if it has at most this many entries."""
_COPIES = 6
"""The fit holds about this many copies of a table, beside the headroom that `resources` keeps."""
_LEAST_ROWS = 3
"""With fewer rows than this, beside one for an intercept, no fit can be checked."""


def is_affordable(shape: tuple[int, ...], is_dense: bool) -> bool:
    """Return whether the host has the time to factorise such a matrix, and the room to copy it."""
    entries = math.prod(shape)
    is_quick = entries * min(shape) <= _MOST_FLOPS and (is_dense or entries <= _MOST_DENSIFIED)
    return is_quick and (entries < 2**16 or resources.fits(_COPIES * entries, float))


def fit_table(
    matrix: np.ndarray,
    y: np.ndarray,
    weights: np.ndarray,
    intercept: bool,
    components: int,
    iterations: int,
    progress: bool | None = False,
) -> tuple[Learned, AbstractPrior]:
    """Fit y = A x + b to a table, by the blend of methods that predicts held-out rows best.

    Args:
        matrix, y, intercept, components, iterations, progress: as in `recover`.
        weights: the weight of each row, of which only the ratios matter.

    Returns:
        What is learned, and the prior of the slopes times their columns' standard deviations.
    """
    table = Table(matrix, y.reshape(len(y), -1), weights, intercept)
    with blas_threads(matrix):
        fits, errors = _fits(table, components, iterations, progress)
    standard = [fit.scaled(unit) for fit, unit in zip(fits, table.units, strict=True)]
    given = [fit.scaled(1 / table.scales) for fit in standard]
    real = np.finfo(matrix.dtype).dtype
    dtype = np.result_type(real, np.complex64) if table.is_complex else real
    slopes = table.by_column(np.column_stack([fit.weights for fit in given])).astype(dtype)
    slopes, intercepts = table.completed(slopes)
    deviations = table.by_column(np.column_stack([fit.deviations for fit in given]))
    methods, is_checked = {fit.method for fit in fits}, len(table.data.matrix) >= _LEAST_ROWS

    def shaped(values: np.ndarray) -> np.ndarray:
        return values.reshape(values.shape[:-1] + y.shape[1:])[()]

    def placed(values: np.ndarray) -> np.ndarray | jax.Array:
        return jax.device_put(shaped(values)) if real == np.float32 else shaped(values)

    variances = placed((np.abs(deviations) ** 2).astype(real))
    has_variances = methods <= {"gibbs", "vamp"} and table.data.design == "independent"
    solution = Solution.unmeasured(
        status=host_status(np.full(y.shape[1:], is_checked), Status.converged, Status.misfit),
        steps=np.full(y.shape[1:], iterations, np.int32),
        estimate=placed(slopes),
        approximate_variance=variances if has_variances else None,
        audit=Audit(review=Review(partial(_flaw, table.data.matrix))) if has_variances else Audit(),
        method="blend" if len(methods) > 1 else min(methods),
        design=table.data.design,
    )
    powers = (1 + table.is_complex) * table.units**2
    noise = np.mean(powers * [fit.noise for fit in fits])
    channel = channels.Gaussian(max(noise, np.finfo(float).tiny))
    learned = Learned(
        GLM(_prior(given, components, table.is_complex), channel),
        solution,
        -len(table.data.matrix) / 2 * np.diff(np.log(np.maximum(errors, 1e-30))).sum(axis=0),
        is_checked,
        None if intercepts is None else shaped(intercepts),
        shaped(powers * errors[:, -1]),
    )
    return learned, _prior(standard, components, table.is_complex)


def _fits(
    table: Table, components: int, iterations: int, progress: bool | None
) -> tuple[list[Fit], np.ndarray]:
    """Return the fit to each right-hand side, and their held-out errors as [right-hand sides, 3].

    The three errors are those of predicting 0, of the best convex fit, and of the returned fit.
    """
    (rows, size), fits, errors = table.data.matrix.shape, [], []
    fitter = (
        StackedFitter(table.data, table.scales, components, iterations) if size and rows else None
    )
    columns = range(len(table.units))
    for column in progress_bar(progress, iterable=columns, desc="Learning", delay=1):
        y = table.data.targets[:, column]
        power = y @ y / max(rows, 1)
        if fitter and power and rows > 1:
            fit, convex = fitter(column)
            errors.append([power, convex, fit.error])
        else:  # There is nothing to explain, or nothing to explain it with.
            fit = Fit("ridge", np.zeros(size), y, np.zeros(size), np.zeros(size), power)
            errors.append([power] * 3)
        fits.append(fit)
    return fits, np.array(errors)


@keeping_precision
def _flaw(matrix: np.ndarray) -> Flaw:
    """Return the worst flaw of the matrix, examined in the matrix's own precision."""
    return flaw_of_array(matrix)


def _prior(fits: list[Fit], components: int, is_complex: bool) -> AbstractPrior:
    """Return the sparse prior that the weights of `fits` suggest.

    If `is_complex`, the weights are real and imaginary parts, and the prior has one Gaussian.
    """
    law: priors.SparseMixture = fitted_prior(fits, components)
    if not is_complex:
        return law
    squares = law.slab.weights @ (law.slab.means**2 + law.slab.variances)
    return ComplexGaussBernoulli(law.rho, 2 * squares)
