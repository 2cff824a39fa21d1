"""This module holds `learn`, which fits a prior and a channel to the data alone, by EM.

The expectation step is a few steps of the solver. It leaves each factor with a cavity, the Gaussian
message under which the factor's rows are independent observations. The maximisation step is one
Fisher scoring step on their likelihood, which has the fixed points of the textbook update and needs
no formula of its own for each prior or channel.
"""

from __future__ import annotations  # So that help() shows the short names of types.

from dataclasses import replace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike

from gamp_jax._backend import compiled, float64_if, keeping_precision
from gamp_jax._utils import checks
from gamp_jax._utils.numerics import add_to_diagonal, cast, contract, divide
from gamp_jax._utils.progress import progress_bar
from gamp_jax.factors.base import AbstractChannel, AbstractPrior
from gamp_jax.learning.learned import Learned, predicts_better
from gamp_jax.learning.parameters import Parameters, Where, of_same_type
from gamp_jax.learning.tables.fit import fit_table, is_affordable
from gamp_jax.models.base import Problem
from gamp_jax.models.glm import GLM, OUTPUT, SIGNAL
from gamp_jax.models.readouts import Cavity
from gamp_jax.operators.design import SUITED
from gamp_jax.run.results import ConvergenceWarning, Solution
from gamp_jax.solvers.diagnostics import report_failures
from gamp_jax.solvers.solve import solve

_STEPS = 4
"""The solver takes this many steps between two updates of the parameters."""
_LONGEST = 0.5
"""A free coordinate, such as a variance's logarithm, moves at most this far in one iteration."""
_STEP_SHARES = (1.0, 1 / 2, 1 / 8, 1 / 32, 1 / 256, 0.0)
"""The line search takes the best of these shares of the scoring step."""
_EXTRA_INFORMATION = 0.01
"""Each row adds this much Fisher information, since early cavities are only roughly right."""
_SETTLED = 2e-3
"""EM ends once three iterations in a row each gain fewer nats than this, over all rows."""
_NEAR = 1.0
"""A run of EM counts as converged if its last iteration gained fewer nats than this."""
_SLACK = 1.3
"""A mean square may exceed another that should bound it by this factor."""


def learn(
    problem: Problem,
    where: Where | None = None,
    *,
    iterations: int = 200,
    throw: bool = True,
    progress: bool | None = None,
) -> Learned:
    """Fit the parameters of a GLM's prior and channel to its data by EM, and solve it.

    Args:
        problem: from `model.observe(...)`, for a GLM with a prior, a channel and one column. The
            model's parameters are the values from which EM starts.
        where: a function that picks the parts to learn, such as `lambda m: m.prior.rho`. By default
            all parameters of the prior and the channel are learned.
        iterations: the most iterations of EM to take.
        throw: whether a failure of the learning, or of the final solution, warns or raises.
        progress: whether to show a bar. By default one shows on a terminal or in a notebook.

    Returns:
        A `Learned`, with the fitted model and its solution.
    """
    checks.instance("problem", problem, Problem, "from model.observe(...)")
    model = problem.model
    if (
        not (isinstance(model, GLM) and isinstance(model.input, AbstractPrior))
        or model.column_count
    ):
        raise TypeError("learn needs a GLM with a prior and one column. For a penalty use tune.")
    checks.instance("The output side", model.output, AbstractChannel, "a channel, not a loss")
    parameters = parameters_of(model, where)
    learned = expect_and_maximise(problem, parameters, iterations, progress)
    if not learned.converged and _is_table(problem, model):
        other = _learned_from_table(problem, parameters, iterations)
        if other.converged or not predicts_better(learned, other):
            learned = other
    return reported(learned, problem) if throw else learned


def parameters_of(model: GLM, where: Where | None) -> Parameters:
    """Return the parameters of the student that `where` picks, or by default all of them."""
    parameters = student = Parameters(model, lambda m: (m.input, m.output))
    if where and not set((parameters := Parameters(model, where)).chosen) <= set(student.chosen):
        raise ValueError("where= must pick from the student: denoiser and loss, if they are given.")
    return parameters


def reported(learned: Learned, problem: Problem) -> Learned:
    """Return `learned`, after a warning or an error if EM or its final solution has failed."""
    gains, message = learned.history, None
    if not gains[-1] < _NEAR:
        is_broken = np.isnan(gains[-1])
        cause = "met NaN or infinity" if is_broken else f"was still gaining {gains[-1]:.3g} nats"
        message = f"Learning {cause} after {len(gains)} iterations. Try more, or another start."
    elif not learned.converged and np.all(learned.solution.converged):
        message = (
            "Learning settled, but its noise variance and its residuals do not fit the error that "
            "it estimates on new rows, so do not trust it. For a table use gj.recover."
        )
    if message:
        checks.warn(message, ConvergenceWarning)
    report_failures(replace(problem, model=learned.model), learned.solution, None)
    return learned


def expect_and_maximise(
    problem: Problem, parameters: Parameters, iterations: int, progress: bool | None
) -> Learned:
    """Run EM from `parameters.model`, and return the learned model with its checked solution.

    Each of at most `iterations` iterations is a few steps of the solver and one scoring step.
    """
    model, solution, gains = parameters.model, None, []
    for _ in progress_bar(
        progress, iterable=range(checks.count("iterations", iterations)), desc="Learning", delay=1
    ):
        # With no tolerance these few steps never count as an answer, which `solve` would check.
        solution = solve(
            problem.with_model(model), start=solution, steps=_STEPS, tolerance=0, throw=False
        )
        if np.any(solution.diverged):
            solution, gains = None, [*gains, np.nan]
            break
        assert solution.cavity is not None
        model, gain = _scoring_update(problem, parameters, model, solution.cavity)
        if _has_ended(gains := [*gains, gain]):
            break
    return _solved_and_checked(problem, parameters, model, solution, gains)


def _scoring_update(
    problem: Problem, parameters: Parameters, model: GLM, cavity: Cavity
) -> tuple[GLM, float]:
    """Return `model` after one scoring step under this cavity, and the log-likelihood gained.

    A step that fails is not taken, and its gain is NaN.
    """
    with float64_if(problem.is_double):
        parameters = eqx.tree_at(lambda p: p.model, parameters, model)
        y, dtype = problem.instance.data[OUTPUT], problem.dtype
        new, gain = jax.device_get(_maximise(parameters, cavity, y, dtype))
    if not np.isfinite(gain):
        return model, np.nan
    return jax.tree.map(of_same_type, model, new), float(gain)


def _has_ended(gains: list[float]) -> bool:
    """Return whether EM should stop, given the log-likelihood that each iteration has gained."""
    return np.isnan(gains[-1]) or (len(gains) > 3 and max(gains[-3:]) < _SETTLED)


def _solved_and_checked(
    problem: Problem,
    parameters: Parameters,
    model: GLM,
    start: Solution | ArrayLike | None,
    gains: list[float],
) -> Learned:
    """Solve with the learned `model` from `start`, and check it against its error on new rows.

    A cavity's mean predicts each row from the others, so it estimates that error. With a Gaussian
    channel, the error must be no worse than that of predicting 0, and neither the residuals nor a
    learned noise variance may be much larger than it. `gains` become the result's history.
    """
    solution = solve(problem.with_model(model), start=start, throw=False)
    is_good, error = bool(gains[-1] < _NEAR and np.all(solution.converged)), None
    if model.gaussian_noise is not None and solution.cavity is not None:
        y, matrix = np.asarray(problem.y), problem.edge_matrices[SIGNAL, OUTPUT].matrix
        guesses = np.asarray(solution.cavity.mean).T, _fitted(matrix, solution.estimate), 0
        with np.errstate(all="ignore"):
            held_out, training, power = (
                np.mean(np.abs(y - np.asarray(guess)) ** 2, axis=0) for guess in guesses
            )
        noise = float(model.gaussian_noise)
        noise *= noise != float(parameters.model.gaussian_noise)
        exact = np.finfo(problem.dtype).eps ** 0.5 * power.mean()
        largest = max(training.mean(), noise, exact)
        is_good &= bool(largest <= _SLACK * max(held_out.mean(), exact) or not power.any())
        is_good &= bool(max(held_out.mean(), largest) <= _SLACK * power.mean() or not power.any())
        error = np.maximum(held_out, training)
    return Learned(model, solution, np.array(gains), is_good, test_error=error)


def _is_table(problem: Problem, model: GLM) -> bool:
    """Return whether `fit_table` may do better than EM on this problem.

    That needs a real model with Gaussian noise, and an affordable matrix that does not suit AMP.
    """
    is_linear = model.gaussian_noise is not None and not model.is_complex
    shape = problem.edge_matrices[SIGNAL, OUTPUT].matrix.shape
    return is_linear and problem.design not in SUITED and is_affordable(shape, is_dense=False)


def _learned_from_table(problem: Problem, parameters: Parameters, iterations: int) -> Learned:
    """Learn the parameters from the weights and the noise that `fit_table` finds.

    On linked columns the solver's cavities can be far off, and EM then runs away with them. Here
    one cavity is made from the table's fit, and stays fixed.
    """
    matrix, y = np.asarray(problem.matrix), np.asarray(problem.y)
    table = fit_table(matrix, y, np.ones(len(y)), False, 3, iterations)[0]
    weights, noise = np.asarray(table.estimate).T, float(table.model.gaussian_noise or 0)
    residual, squares = y.T - weights @ matrix.T, np.sum(matrix**2, axis=0)
    field = (squares * weights + residual @ matrix) / noise
    mean = y.T - residual * (noise / (np.mean(residual**2) or 1.0)) ** 0.5
    precision, variance = np.broadcast_to(squares / noise, field.shape), np.zeros_like(mean)
    cavity = Cavity(field, precision, mean, variance, None, None, None)  # pyright: ignore[reportArgumentType]
    model, gains = parameters.model, []
    for _ in range(iterations):
        model, gain = _scoring_update(problem, parameters, model, cavity)
        if _has_ended(gains := [*gains, gain]):
            break
    return _solved_and_checked(problem, parameters, model, table.estimate, gains)


_fitted = keeping_precision(compiled(lambda matrix, x: matrix.times(x)))
"""This function returns the fitted values A x, in the precision of its arguments."""


@compiled
def _maximise(
    parameters: Parameters, cavity: Cavity, y: Array, dtype: DTypeLike
) -> tuple[GLM, Array]:
    """Return the model after one Fisher scoring step, and the log-likelihood that the step gains.

    The step is I⁻¹ Σ sᵢ, where sᵢ is the gradient of row i's log-evidence under the cavity, and I
    is Σ sᵢ sᵢᵀ plus a ridge. A line search then shortens it.
    """
    parameters, cavity, y = cast((parameters, cavity, y), dtype)
    start, unravel = ravel_pytree(parameters.start(dtype))

    def evidence(flat: Array) -> Array:
        model = parameters.at(unravel(flat))

        def rows(cavity: Cavity, y: Array) -> Array:
            # Empty columns and rows say nothing.
            is_told = jnp.broadcast_to(cavity.precision > 0, cavity.field.shape)
            noise = divide(1, jnp.where(is_told, cavity.precision, 1))
            signal = jnp.where(is_told, model.input.log_density(cavity.field * noise, noise), 0)
            output = model.output.log_evidence(y, cavity.mean, cavity.variance)
            return jnp.concatenate([signal, jnp.where(cavity.mean == 0, 0, output)])

        return (rows if y.ndim == 1 else jax.vmap(rows))(cavity, y).ravel()

    scores = jax.jacfwd(evidence)(start)
    gradient, used = scores.sum(axis=0), jnp.sum(scores != 0, axis=0, dtype=dtype)
    information = add_to_diagonal(contract(scores.T, scores), 1) + jnp.diag(
        _EXTRA_INFORMATION * used
    )
    step = jnp.linalg.solve(information, gradient)
    step *= jnp.minimum(1, divide(_LONGEST, jnp.abs(step).max()))
    # Where a few rows decide a parameter, their scores understate the curvature.
    points = start[None] + jnp.outer(jnp.array(_STEP_SHARES, dtype), step)
    likelihoods = jax.lax.map(evidence, points)
    gains = jnp.sum(likelihoods - likelihoods[-1:], axis=1)
    best = jnp.nanargmax(gains)
    return parameters.at(unravel(points[best])), gains[best]
