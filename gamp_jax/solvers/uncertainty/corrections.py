"""This module computes posterior variances for matrices on which the solver's do not hold."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import equinox as eqx
import numpy as np
from jaxtyping import Array
from scipy import linalg

from gamp_jax._backend import compiled, keeping_precision
from gamp_jax._utils.numerics import by_row, cast, contract, divide, squared
from gamp_jax.ensembles.laws import Correlated
from gamp_jax.factors.base import AbstractChannel, AbstractOutput, AbstractPrior
from gamp_jax.models.base import Problem
from gamp_jax.models.glm import GLM, OUTPUT, SIGNAL
from gamp_jax.models.multilayer import Multilayer
from gamp_jax.models.readouts import Cavity
from gamp_jax.models.spiked_fields import posterior_by_row
from gamp_jax.operators.base import AbstractOperator
from gamp_jax.operators.flaws import Flaw, is_affordable
from gamp_jax.run.audits import CAUSES, Corrections, Values
from gamp_jax.run.results import Solution
from gamp_jax.solvers.glms import factorisation_flops

_MOST_CORRECTION_FLOPS = 1e10
"""A step of expectation propagation (EP) may cost this much when it corrects a variance."""
_MOST_CORRELATION = 0.5
"""If two columns are more correlated, a prior with several modes may let either explain y."""
_MOST_ROW = 8.0
"""A layer is solved again only if no row's squared norm is above this multiple of the mean."""
_MOST_ENTRY = 1.0
"""Nor may the square of an entry be above this multiple of a mean row's squared norm."""

SolveFunction = Callable[..., Solution]
"""This is the type of the public `solve`, which is passed in because it imports this module."""


@keeping_precision
def corrected_variances(
    problem: Problem, solution: Solution, solve: SolveFunction, flaw: Flaw
) -> Corrections:
    """Return each estimate with its expected squared errors, where these beat the solver's
    variances.

    `flaw` is the worst that the matrices have. The list is empty if no correction is needed, or if
    none can be trusted.
    """
    if np.all(solution.diverged):
        return []
    model, own = problem.model, solution.approximate_variance
    if isinstance(model, Multilayer) and flaw in CAUSES:
        return _layer_errors(problem, model, solution, solve)
    if not isinstance(model, GLM) or own is None:
        return []
    errors = _glm_errors(problem, model, solution, solve, flaw)
    return [] if errors is None else [(solution.estimate, errors.astype(own.dtype))]


def _glm_errors(
    problem: Problem, model: GLM, solution: Solution, solve: SolveFunction, flaw: Flaw
) -> np.ndarray | None:
    """Return the expected squared error of each entry of a GLM's estimate, or None to leave it be.

    That is the posterior variance, plus the squared distance from the posterior mean. The posterior
    is exact if the model is Gaussian, AMP's own if only the columns' norms are flawed, and else
    EP's.
    """
    prior, noise = model.input, model.gaussian_noise
    if not isinstance(prior, AbstractPrior):
        return None
    matrix, is_flawed = problem.edge_matrices[SIGNAL, OUTPUT].matrix, flaw in CAUSES
    if prior.is_gaussian and noise is not None and noise > 0 and is_affordable(matrix, is_flawed):
        posterior = _gaussian_posterior(problem, prior, float(noise))
    elif flaw in (Flaw.OUTLYING, Flaw.UNEVEN) and can_correct_for_norms(problem):
        errors = np.asarray(errors_for_column_norms(problem, solution))
        return errors.T if problem.count and solution.method == "amp" else errors
    elif not is_flawed or (posterior := _ep_posterior(problem, model, solution, solve)) is None:
        return None
    mean, variance = posterior
    gaps = _differences(solution.estimate, mean, _is_even(model, [model.output]))
    if model.column_count:
        return gaps[:, :, None] * gaps[:, None] + variance[..., None] * np.eye(gaps.shape[1])
    return np.abs(gaps) ** 2 + variance


def _layer_errors(
    problem: Problem, model: Multilayer, solution: Solution, solve: SolveFunction
) -> Corrections:
    """Return the expected squared errors of each layer's estimate, from a second, better run.

    That run states the measured sizes of each matrix's rows and columns as its ensemble. The list
    is empty if it cannot be made, fails, or still shows a flaw.
    """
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
        gaps = _differences(
            old["estimate"], new["estimate"], _is_even(model, model.channels[depth:])
        )
        corrections.append((old["estimate"], np.asarray(new["variance"]) + gaps**2))
    return corrections


def _is_even(model: GLM | Multilayer, later: Sequence[AbstractOutput]) -> bool:
    """Return whether data leave open the sign of the unknown that feeds the `later` channels."""
    if not any(isinstance(channel, AbstractChannel) and channel.may_be_even for channel in later):
        return False
    start = model.network().spectral
    if start is None or not (start.active or start.nudged):
        return False
    return all(abs(skewness) < 1e-3 for _, skewness in start.odd_moments.values())


def _differences(estimate: Values, mean: Values, is_even: bool) -> np.ndarray:
    """Return `estimate` − `mean`. If the model `is_even`, `mean` takes the sign that is closer.

    Two runs of an even model may choose opposite signs, and neither is wrong.
    """
    estimate, mean = np.asarray(estimate), np.asarray(mean)
    is_mirrored = is_even & (np.sum(estimate.conj() * mean, axis=0).real < 0)
    return estimate - np.where(is_mirrored, -mean, mean)


def _relative(squares: np.ndarray) -> np.ndarray:
    """Return `squares` divided by their mean, and kept above 0."""
    return np.maximum(squares / (squares.mean() or 1), 1e-12)


def can_correct_for_norms(problem: Problem) -> bool:
    """Return whether `errors_for_column_norms` applies: to a GLM on a stored iid matrix."""
    model = problem.model
    if not isinstance(model, GLM) or not model.ensemble.is_iid:
        return False
    return not isinstance(problem.edge_matrices[SIGNAL, OUTPUT].matrix, AbstractOperator)


def errors_for_column_norms(problem: Problem, solution: Solution) -> Array:
    """Return the expected squared errors if each coordinate's precision follows its column's norm.

    AMP gives all coordinates one precision. The other methods scale the columns themselves, unless
    the signal has several columns, so their variances come back as they are.
    """
    if solution.method != "amp" and not getattr(problem.model, "column_count", None):
        assert solution.approximate_variance is not None
        return solution.approximate_variance
    assert solution.cavity is not None
    return _rescaled_errors(problem, solution.cavity)


@compiled
def _rescaled_errors(problem: Problem, cavity: Cavity) -> Array:
    """Return the expected squared errors of a GLM's estimate, under a cavity rescaled by column.

    The data's precision on coordinate j, and their pull on it, are multiplied by ‖aⱼ‖² over its
    mean.
    """
    model = cast(problem.model, problem.dtype)
    assert isinstance(model, GLM)
    prior = model.source().student
    assert isinstance(prior, AbstractPrior)
    squares = problem.edge_matrices[SIGNAL, OUTPUT].matrix.column_squares()

    def errors(_: Problem, cavity: Cavity) -> Array:
        field = cavity.field
        estimate, shares = prior.denoise(field, cavity.precision), divide(squares, squares.mean())
        pull = by_row(shares, field) * (field - cavity.gradient)
        precision = contract(shares, cavity.precision, 0)
        mean, variance = posterior_by_row(prior, cavity.gradient + pull, precision)
        gaps = mean - estimate
        return variance + (squared(gaps) if field.ndim == 1 else gaps[:, None] * gaps[..., None])

    return problem.for_each(errors, cavity)


def _gaussian_posterior(
    problem: Problem, law: AbstractPrior, noise: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the exact posterior mean and variance under the Gaussian prior `law`.

    The noise is Gaussian too, with variance `noise`.
    """
    values, y = _double_matrix(problem), np.asarray(problem.y)
    centre, prior = (np.asarray(x).item() for x in law.moments())
    # A singular value decomposition, since the Gram matrix loses half of the digits.
    left, singular, right = linalg.svd(values, full_matrices=False)
    variances = 1 / (1 / prior + singular**2 / noise)
    weights = np.abs(right) ** 2
    variance = variances @ weights
    if len(right) < values.shape[1]:
        variance += prior * np.maximum(1 - weights.sum(axis=0), 0)
    along = (y.T - centre * values.sum(axis=1)) @ left.conj()
    mean = centre + (along * variances * singular / noise) @ right.conj()
    return mean.T, variance.reshape(-1, *(1,) * (y.ndim - 1))


def _ep_posterior(
    problem: Problem, model: GLM, solution: Solution, solve: SolveFunction
) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the posterior mean and variance by expectation propagation, or None if it cannot
    serve.

    EP needs a prior and a channel on one real column, and an affordable matrix. Unless the prior is
    log-concave, no two columns may be much alike. A run that does not converge has NaN variances.
    """
    if model.is_complex or model.column_count or not isinstance(model.output, AbstractChannel):
        return None
    if factorisation_flops(problem) > _MOST_CORRECTION_FLOPS:
        return None
    is_unimodal = isinstance(model.input, AbstractPrior) and model.input.is_log_concave
    if not is_unimodal and _largest_correlation(problem, model) > _MOST_CORRELATION:
        return None
    if solution.method != "ep" or not np.any(solution.converged):
        solution = solve(problem, method="ep", throw=False)
    if not np.any(solution.converged) or (variance := solution.approximate_variance) is None:
        return None
    return np.asarray(solution.estimate), np.where(solution.converged, variance, np.nan)


def _largest_correlation(problem: Problem, model: GLM) -> float:
    """Return the largest correlation of two columns, with the rest of the signal taken as noise.

    It is measured in the inner product aᵢᵀ (σ² I + v A Aᵀ)⁻¹ aⱼ, for the prior's variance v.
    """
    assert isinstance(model.input, AbstractPrior)
    values, prior = _double_matrix(problem), float(model.input.moments()[1])
    _, singular, right = linalg.svd(values, full_matrices=False)
    power = prior * np.sum(singular**2) / len(values)
    stated = model.gaussian_noise
    noise = max(0.1 * power if stated is None else float(stated), 1e-12 * power)
    half = right * (singular / np.sqrt(noise + prior * singular**2))[:, None]
    norms = np.linalg.norm(half, axis=0)
    half /= np.where(values.any(axis=0), norms, np.inf)
    return float(np.abs(np.triu(half.T @ half, 1)).max())


def _double_matrix(problem: Problem) -> np.ndarray:
    """Return the problem's matrix as a dense NumPy array in double precision."""
    values = np.asarray(problem.matrix)
    return values.astype(np.result_type(values, float))
