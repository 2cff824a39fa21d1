"""Posterior variances for matrices on which those of the solver do not hold."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import Array
from scipy import linalg

from gamp_jax._backend import compiled, keeping_precision
from gamp_jax._utils.numerics import by_row, cast, contract, divide, squared
from gamp_jax.ensembles.laws import Correlated
from gamp_jax.factors import channels, priors
from gamp_jax.factors.base import AbstractChannel
from gamp_jax.factors.complex_factors import ComplexGaussian
from gamp_jax.models.base import Problem
from gamp_jax.models.glm import GLM, OUTPUT, SIGNAL
from gamp_jax.models.multilayer import Multilayer
from gamp_jax.models.spiked_fields import posterior_by_row
from gamp_jax.operators.base import AbstractOperator
from gamp_jax.operators.flaws import Flaw, is_affordable
from gamp_jax.run.audits import CAUSES, Corrections
from gamp_jax.run.results import Solution
from gamp_jax.solvers.sturdy import factorisation_flops

_MOST_CORRECTION_FLOPS = 1e10
"""The most that one step of expectation propagation may cost when it corrects a variance."""
_LOG_CONCAVE = priors.Gaussian, priors.Laplace, priors.Exponential, priors.Uniform
_MOST_LIKENESS = 0.5
"""If two columns are more alike, a prior with several modes may leave either to explain y."""
_MOST_ROW, _MOST_ENTRY = 8.0, 1.0
"""The largest squared norm of a layer's row, and square of an entry, over that of a mean row."""

Solver = Callable[..., Solution]


@keeping_precision
def correct(problem: Problem, solution: Solution, solve: Solver, flaw: Flaw) -> Corrections:
    """Return the expected squared errors of a run's estimates, where they beat its own figures."""
    if np.all(solution.diverged):
        return []
    if isinstance(problem.model, Multilayer) and flaw in CAUSES:
        return _layer_errors(problem, solution, solve)
    errors = _errors(problem, solution, solve, flaw) if isinstance(problem.model, GLM) else None
    own: Any = solution.approximate_variance
    return [] if errors is None else [(solution.estimate, errors.astype(own.dtype))]


def _errors(problem: Problem, solution: Solution, solve: Solver, flaw: Flaw) -> np.ndarray | None:
    """Return a GLM's posterior variances, plus the squared distance from the posterior mean."""
    model: Any = problem.model
    is_gaussian = type(model.input) in (priors.Gaussian, ComplexGaussian)
    has_noise = model.gaussian_noise is not None and model.gaussian_noise > 0
    matrix, is_flawed = problem.edge_matrices[SIGNAL, OUTPUT].matrix, flaw in CAUSES
    if is_gaussian and has_noise and is_affordable(matrix, is_flawed):
        posterior = _gaussian_posterior(problem)
    elif flaw in (Flaw.OUTLYING, Flaw.UNEVEN) and allows_for_norms(problem):
        errors = np.asarray(for_own_norms(problem, solution))
        return errors.T if problem.count and solution.method == "amp" else errors
    elif not is_flawed or (posterior := _propagated_posterior(problem, solution, solve)) is None:
        return None
    mean, variance = posterior
    misses = _misses(solution.estimate, mean, _is_even(model, [model.output]))
    if model.column_count:
        return misses[:, :, None] * misses[:, None] + variance[..., None] * np.eye(misses.shape[1])
    return np.abs(misses) ** 2 + variance


def _layer_errors(problem: Problem, solution: Solution, solve: Solver) -> Corrections:
    """Run a multilayer model again, with the sizes of rows and columns stated as its ensembles."""
    model: Any = problem.model
    is_plain = all(ensemble.is_iid for ensemble in model.ensembles)
    if not is_plain or not all(
        is_affordable(edge_matrix.matrix) for edge_matrix in problem.edge_matrices.values()
    ):
        return []
    ensembles = []
    for values in problem.matrices.values():
        squares, rows, columns = np.asarray(values) ** 2, 1, 1
        for _ in range(10):
            columns = _relative(np.mean(squares.T / rows, axis=1))
            rows = _relative(np.mean(squares / columns, axis=1))
        # AMP needs many terms in each sum, which one large row or entry denies it.
        if np.max(rows) > _MOST_ROW or np.max(squares) > _MOST_ENTRY * squares.sum(axis=1).mean():
            return []
        ensembles.append(Correlated(rows, columns))
    model = eqx.tree_at(lambda model: model.ensembles, model, tuple(ensembles))
    better = solve(replace(problem, model=model), throw=False)
    if not better.converged or better.audit.flaw() in CAUSES:
        return []
    corrections = []
    for depth, (old, new) in enumerate(zip(solution.layers, better.layers, strict=True)):
        misses = _misses(old["estimate"], new["estimate"], _is_even(model, model.channels[depth:]))
        corrections.append((old["estimate"], np.asarray(new["variance"]) + misses**2))
    return corrections


def _is_even(model: Any, later: Sequence[Any]) -> bool:
    """Return whether the sign of the unknown that feeds the `later` channels is left open."""
    if not any(isinstance(channel, AbstractChannel) and channel.may_be_even for channel in later):
        return False
    start = model.network().spectral
    if start is None or not (start.active or start.nudged):
        return False
    return all(abs(skewness) < 1e-3 for _, skewness in start.odd_moments.values())


def _misses(estimate: Any, mean: Any, is_even: bool) -> np.ndarray:
    """Return the difference, up to a sign if the model `is_even`: two runs may choose it apart."""
    estimate, mean = np.asarray(estimate), np.asarray(mean)
    is_mirrored = is_even & (np.sum(estimate.conj() * mean, axis=0).real < 0)
    return estimate - np.where(is_mirrored, -mean, mean)


def _relative(squares: np.ndarray) -> np.ndarray:
    return np.maximum(squares / (squares.mean() or 1), 1e-12)


def allows_for_norms(problem: Problem) -> bool:
    """Return whether `for_own_norms` applies: to a GLM on a plain stored matrix."""
    model: Any = problem.model
    if not isinstance(model, GLM) or not model.ensemble.is_iid:
        return False
    return not isinstance(problem.edge_matrices[SIGNAL, OUTPUT].matrix, AbstractOperator)


def for_own_norms(problem: Problem, solution: Solution) -> Any:
    """Return the expected squared errors if each coordinate's precision follows its column's norm.

    AMP gives all coordinates one precision. The other methods scale the columns themselves,
    unless the signal has several.
    """
    if solution.method != "amp" and not getattr(problem.model, "column_count", None):
        return solution.approximate_variance
    return _rescaled_errors(problem, solution.cavity)


@compiled
def _rescaled_errors(problem: Problem, cavity: Any) -> Array:
    model: Any = cast(problem.model, problem.dtype)
    squares = problem.edge_matrices[SIGNAL, OUTPUT].matrix.column_squares()

    def errors(_: Problem, cavity: Any) -> Array:
        prior, field = model.source().student, cavity.field
        estimate, shares = prior.denoise(field, cavity.precision), divide(squares, squares.mean())
        pull = by_row(shares, field) * (field - cavity.gradient)
        precision = contract(shares, cavity.precision, 0)
        mean, variance = posterior_by_row(prior, cavity.gradient + pull, precision)
        misses = mean - estimate
        return variance + (
            squared(misses) if field.ndim == 1 else misses[:, None] * misses[..., None]
        )

    return problem.for_each(errors, cavity)


def _gaussian_posterior(problem: Problem) -> tuple[np.ndarray, np.ndarray]:
    """Return the exact posterior mean and variance under a Gaussian prior and Gaussian noise."""
    model: Any = problem.model
    values, y = _on_host(problem), np.asarray(problem.y)
    centre, prior = (np.asarray(x).item() for x in model.input.moments())
    # A singular value decomposition, since the Gram matrix loses half of the digits.
    left, singular, right = linalg.svd(values, full_matrices=False)
    variances = 1 / (1 / prior + singular**2 / float(model.gaussian_noise))
    weights = np.abs(right) ** 2
    variance = variances @ weights
    if len(right) < values.shape[1]:
        variance += prior * np.maximum(1 - weights.sum(axis=0), 0)
    along = (y.T - centre * values.sum(axis=1)) @ left.conj()
    mean = centre + (along * variances * singular / float(model.gaussian_noise)) @ right.conj()
    return mean.T, variance.reshape(-1, *(1,) * (y.ndim - 1))


def _propagated_posterior(
    problem: Problem, solution: Solution, solve: Solver
) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the posterior mean and variance by expectation propagation, where it is reliable."""
    model: Any = problem.model
    if model.is_complex or model.column_count or not isinstance(model.output, AbstractChannel):
        return None
    if factorisation_flops(problem) > _MOST_CORRECTION_FLOPS:
        return None
    if type(model.input) not in _LOG_CONCAVE and _likeness(problem) > _MOST_LIKENESS:
        return None
    if solution.method != "ep" or not np.any(solution.converged):
        solution = solve(problem, method="ep", throw=False)
    if not np.any(solution.converged):
        return None
    variance: Any = solution.approximate_variance
    return np.asarray(solution.estimate), np.where(solution.converged, variance, np.nan)


def _likeness(problem: Problem) -> float:
    """Return the largest correlation of two columns, with the rest of the signal taken as noise."""
    model: Any = problem.model
    values, prior = _on_host(problem), float(model.input.moments()[1])
    _, singular, right = linalg.svd(values, full_matrices=False)
    power = prior * np.sum(singular**2) / len(values)
    is_gaussian = isinstance(model.output, channels.Gaussian)
    noise = max(float(model.output.variance) if is_gaussian else 0.1 * power, 1e-12 * power)
    half = right * (singular / np.sqrt(noise + prior * singular**2))[:, None]
    norms = np.linalg.norm(half, axis=0)
    half /= np.where(values.any(axis=0), norms, np.inf)
    return float(np.abs(np.triu(half.T @ half, 1)).max())


def _on_host(problem: Problem) -> np.ndarray:
    values = np.asarray(problem.matrix)
    return values.astype(np.result_type(values, float))
