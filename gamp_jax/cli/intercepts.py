"""The command fits a GLM with an intercept b in A x + b, on which no penalty or prior acts."""

from collections.abc import Callable
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import scipy  # Its parts load on first use.
from jaxtyping import Array

from gamp_jax._utils import checks
from gamp_jax._utils.numerics import divide
from gamp_jax.cli.tables import DenseOrSparse
from gamp_jax.engine.rules import Regularity
from gamp_jax.factors.base import AbstractPenalty, AbstractPrior
from gamp_jax.factors.denoisers import AbstractDenoiser
from gamp_jax.factors.row_priors import with_columns
from gamp_jax.factors.weighted import WeightedPenalty
from gamp_jax.models.base import Problem
from gamp_jax.models.glm import GLM
from gamp_jax.run.results import Solution


def solve_with_intercept(
    model: GLM, matrix: DenseOrSparse, y: np.ndarray, solve: Callable[[Problem], Solution]
) -> Solution:
    """Return a solution whose `estimate` holds the slopes x, and whose `intercept` is b.

    Since b is free, centring the columns of a dense matrix changes nothing but its meaning. With
    Gaussian noise, centring y as well removes b exactly. Any other problem gets a constant column
    for b. `solve` is called once, on the problem that results.
    """
    checks.shape("The matrix", matrix, (None, None))
    rows, size = matrix.shape
    checks.shape(f"For a {rows}×{size} matrix, y", y, (rows, *y.shape[1:]))
    means, level = np.zeros(size), np.zeros(y.shape[1:])
    if is_dense := isinstance(matrix, np.ndarray):
        # Measured from the first row, a constant column is exactly 0 and leaves no rounding to fit.
        first = checks.finite("The matrix", matrix, allow_complex=True, copies=False)[0]
        matrix = matrix - first
        matrix -= (rest := matrix.mean(axis=0, dtype=np.result_type(matrix, float)))
        means = first + rest
    if not needs_constant_column(model, matrix):
        level = checks.finite("y", y, allow_complex=True).mean(axis=0)
        solution = solve(model.observe(matrix, y - level))
        return replace(solution, intercept=level - means @ np.asarray(solution.estimate))
    if model.output.is_additive and np.isfinite(y).any(axis=0).all():
        y = y - (level := np.nanmedian(np.real(y), axis=0))
    entries = matrix if is_dense else matrix.data
    # The constant column gets the root mean square of the other entries.
    height = float(np.linalg.norm(entries) / (rows * size) ** 0.5) or 1.0
    constant = np.full((rows, 1), height, matrix.dtype)
    widened = (np.hstack if is_dense else scipy.sparse.hstack)([matrix, constant])
    solution = solve(_with_free_last_row(model, size, y).observe(widened, y))
    estimate, variance = np.asarray(solution.estimate), solution.approximate_variance
    return replace(
        solution,
        estimate=estimate[:-1],
        metrics=_last_metrics(solution, estimate[:-1]),
        approximate_variance=None if variance is None else np.asarray(variance)[:-1],
        intercept=level + height * estimate[-1] - means @ estimate[:-1],
    )


def needs_constant_column(model: GLM, matrix: DenseOrSparse) -> bool:
    """Return whether b must be fitted as one more unknown, because centring cannot remove it."""
    return not isinstance(matrix, np.ndarray) or model.gaussian_noise is None


def _last_metrics(solution: Solution, slopes: np.ndarray) -> dict[str, np.ndarray]:
    """Return the metrics of the last step alone, with a `sparsity` that counts only the slopes.

    Earlier steps are dropped, because their estimates are not at hand to be counted again.
    """
    metrics = {name: np.asarray(values)[..., -1:] for name, values in solution.metrics.items()}
    if "sparsity" in metrics:
        has_several_problems = metrics["sparsity"].ndim > 1
        metrics["sparsity"] = np.mean(slopes != 0, 0 if has_several_problems else None)[..., None]
    return metrics


def _with_free_last_row(model: GLM, size: int, y: np.ndarray) -> GLM:
    """Return the model for `size` + 1 unknowns, whose penalty, prior or denoiser spares the last.

    The observations `y` give the number of columns of x, where the loss needs several.
    """
    student, columns = model.input, model.column_count
    if columns is None and not model.output.accepts(()):
        columns = model.output.encode(y).shape[1]
    if isinstance(student, AbstractPenalty):
        weights = np.ones(size) if (given := student.row_weights()) is None else given
        checks.shape(f"For {size} columns, weights", weights, (size,))
        student = WeightedPenalty(student.unweighted(), np.append(weights, 0))
    elif isinstance(student, AbstractPrior):
        student = _FlatLastRow(with_columns(student, columns))
    elif isinstance(student, AbstractDenoiser):
        student = _UntouchedLastRow(student)
    else:
        raise TypeError(f"With an intercept, the denoiser must be built in, not {student!r:.80}.")
    if model.denoiser is None:
        return replace(model, prior=student)
    return replace(model, denoiser=student)


class _FlatLastRow(AbstractPrior):
    """This prior gives every row the law `prior`, except the last, whose prior is flat.

    It cannot be drawn from, so it serves only to solve a problem whose data are given.
    """

    prior: AbstractPrior

    @property
    def takes_complex(self) -> bool:
        return self.prior.takes_complex

    @property
    def columns(self) -> int | None:
        return self.prior.columns

    def posterior(self, field: Array, precision: Array) -> tuple[Array, Array]:
        mean, variance = self.prior.posterior(field, precision)
        if field.ndim == 2:
            spread = jnp.linalg.pinv(precision if precision.ndim == 2 else precision[-1])
            return mean.at[-1].set(spread @ field[-1]), variance.at[-1].set(spread)
        # Until the data have said anything, the last row keeps the prior's moments as its start.
        is_free = (jnp.arange(len(field)) == len(field) - 1) & (precision > 0)
        spread = divide(1, precision)
        flat = field * spread.astype(field.dtype)
        return jnp.where(is_free, flat, mean), jnp.where(is_free, spread, variance)

    def moments(self) -> tuple[Array, Array]:
        return self.prior.moments()

    def draw(self, normals: Array, weighted: bool) -> tuple[Array, Array | None]:
        raise TypeError("A flat prior cannot be drawn from.")

    def log_density(self, observed: Array, noise: Array) -> Array:
        return self.prior.log_density(observed, noise).at[-1].set(0)


class _UntouchedLastRow(AbstractDenoiser):
    """This denoiser applies `denoiser` to every row but the last, which it passes on unchanged."""

    denoiser: AbstractDenoiser

    @property
    def rowwise(self) -> bool:
        return self.denoiser.rowwise

    @property
    def regularity(self) -> Regularity | None:
        return self.denoiser.regularity

    def denoise(self, noisy: Array, deviation: Array) -> Array:
        deviation = deviation[:-1] if deviation.shape == noisy.shape else deviation
        return jnp.concatenate([self.denoiser.denoise(noisy[:-1], deviation), noisy[-1:]])

    def at_step(self, step: Array) -> AbstractDenoiser:
        return _UntouchedLastRow(self.denoiser.at_step(step))
