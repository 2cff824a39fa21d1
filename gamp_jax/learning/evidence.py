"""`learn` and `recover`: a prior and a noise level from the data alone, by EM.

The expectation step is a few steps of the solver. It leaves each factor with a cavity, under which
the factor's rows are independent observations. The maximisation step is one Fisher scoring step on
their likelihood, which has the fixed points of the textbook update and needs no formula of its own
for each prior or channel.
"""

from collections.abc import Callable
from dataclasses import replace
from itertools import repeat
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, ArrayLike

from gamp_jax import checks
from gamp_jax.compiling import compiled
from gamp_jax.factors.base import AbstractChannel, AbstractPrior
from gamp_jax.factors.losses import Square
from gamp_jax.factors.penalties import L2
from gamp_jax.learning.guesses import Fit, dense_rescue, first_guess, least_squares
from gamp_jax.learning.parameters import Parameters, Where, of_same_type
from gamp_jax.models.base import Problem
from gamp_jax.models.glm import GLM, OUTPUT
from gamp_jax.models.readouts import Cavity
from gamp_jax.numerics import add_to_diagonal, cast, contract, divide
from gamp_jax.progress import progress_bar
from gamp_jax.results import ConvergenceWarning, Solution
from gamp_jax.solvers.complaints import complain
from gamp_jax.solvers.ladder import solve

_STEPS = 4
_LONGEST = 0.5
"""The most that a free coordinate, such as a variance's logarithm, moves in one iteration."""
_SHARES = (1.0, 1 / 2, 1 / 8, 1 / 32, 1 / 256, 0.0)
"""Of that step, among which the best is taken."""
_CAUTION = 0.01
"""Fisher information for each row that resists a move. Early cavities are only roughly right."""
_SETTLED = 2e-3
"""The gain in log-likelihood, in nats over all rows, below which parameters stand still."""
_NEAR = 1.0


class Learned(eqx.Module):
    model: GLM
    solution: Solution
    """With that model."""
    history: np.ndarray
    """The log-likelihood that each iteration gained, in nats."""
    converged: bool = eqx.field(static=True)
    """Whether the parameters had come within their own uncertainty of standing still."""
    intercept: Any = None
    """The constant b of y = A x + b, or one for each right-hand side. None if none was fitted."""

    @property
    def estimate(self) -> Array:
        return self.solution.estimate


def learn(
    problem: Problem,
    where: Where | None = None,
    *,
    iterations: int = 200,
    throw: bool = True,
    progress: bool | None = None,
) -> Learned:
    """Fit the parameters of a GLM's prior and channel to its data, and solve it.

    Args:
        where: picks the parts to learn, such as `lambda m: m.prior.rho`. By default all of both.
        iterations: the most to take.
        throw: whether a failure of the learning, or of the final solution, warns or raises.
        progress: whether to show a bar. By default, on a terminal or in a notebook.
    """
    checks.instance("problem", problem, Problem, "from model.observe(...)")
    model: Any = problem.model
    if (
        not (isinstance(model, GLM) and isinstance(model.input, AbstractPrior))
        or model.column_count
    ):
        raise TypeError("learn needs a GLM with a prior and one column. For a penalty use tune.")
    checks.instance("The output side", model.output, AbstractChannel, "a channel, not a loss")
    parameters = student = Parameters(model, lambda m: (m.input, m.output))
    if where and not set((parameters := Parameters(model, where)).chosen) <= set(student.chosen):
        raise ValueError("where= must pick from the student: denoiser and loss, if they are given.")
    learned = expect_and_maximise(problem, parameters, iterations, progress)
    return _reported(problem, learned) if throw else learned


def _reported(problem: Problem, learned: Learned) -> Learned:
    if not learned.converged:
        gains = learned.history
        is_broken = np.isnan(gains[-1])
        cause = "met NaN or infinity" if is_broken else f"was still gaining {gains[-1]:.3g} nats"
        message = f"Learning {cause} after {len(gains)} iterations. Try more, or another start."
        checks.warn(message, ConvergenceWarning)
    complain(replace(problem, model=learned.model), learned.solution, problem.design, None)
    return learned


def expect_and_maximise(
    problem: Problem,
    parameters: Parameters,
    iterations: int,
    progress: bool | None,
    revise: Callable[[GLM, Solution], GLM] = lambda model, _: model,
) -> Learned:
    """`revise` updates whatever is not among the `parameters`."""
    model, solution, gains = parameters.model, None, []
    rounds, is_broken = range(checks.count("iterations", iterations)), False
    for _ in progress_bar(progress, iterable=rounds, desc="Learning", delay=1):
        solution = solve(problem.with_model(model), start=solution, steps=_STEPS, throw=False)
        if is_broken := bool(np.any(solution.diverged)):
            solution = None
            break
        with jax.enable_x64(jax.enable_x64.value or problem.is_double):
            parameters = eqx.tree_at(lambda p: p.model, parameters, model)
            y, dtype = problem.instance.data[OUTPUT], problem.dtype
            new, gain = jax.device_get(_maximise(parameters, solution.cavity, y, dtype))
        if is_broken := not np.isfinite(gain):
            break
        model = revise(jax.tree.map(of_same_type, model, new), solution)
        gains.append(float(gain))
        is_still = all(
            map(np.allclose, *map(jax.tree.leaves, (new, model)), repeat(1e-3), repeat(0))
        )
        if len(gains) > 3 and max(gains[-3:]) < _SETTLED and is_still:
            break
    gains += [np.nan] * is_broken
    final = solve(problem.with_model(model), start=solution, throw=False)
    return Learned(model, final, np.array(gains), gains[-1] < _NEAR)


def recover(
    matrix: Any, y: ArrayLike, *, intercept: bool = False, components: int = 3, **options: Any
) -> Learned:
    """Recover a sparse signal from y = A x + noise, knowing neither its law nor the noise.

    The prior is `SparseMixture` with this many components, or for complex data
    `ComplexGaussBernoulli`. `options` are those of `learn`.
    """
    if intercept:
        matrix, y = checks.finite("The matrix", matrix, True), checks.finite("y", y, True)
        means, level = matrix.mean(axis=0), y.mean(axis=0)
        learned = recover(matrix - means, y - level, components=components, **options)
        return replace(learned, intercept=level - means @ np.asarray(learned.estimate))
    problem = GLM(denoiser=L2(checks.non_negative("lam", 0.0)), loss=Square()).observe(matrix, y)
    throw, fit = options.pop("throw", True), least_squares(problem)
    guess = first_guess(problem, fit, components)
    learned = learn(problem.with_model(guess), throw=False, **options)
    learned = rescued(problem, fit, learned, components)
    return _reported(problem, learned) if throw else learned


def rescued(problem: Problem, fit: Fit | None, learned: Learned, components: int) -> Learned:
    """`learned`, or on a table a dense fit if that is far better."""
    if fit is None or (model := dense_rescue(problem, fit, learned.solution, components)) is None:
        return learned
    # On so ill-conditioned a table, rounding keeps the change above the usual tolerance.
    solution = solve(problem.with_model(model), tolerance=1e-5, throw=False)
    return Learned(model, solution, learned.history, True)


@compiled
def _maximise(parameters: Parameters, cavity: Any, y: Array, dtype: Any) -> tuple[GLM, Array]:
    """The model after one scoring step, and the log-likelihood that this gains."""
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
    information = add_to_diagonal(contract(scores.T, scores), 1) + jnp.diag(_CAUTION * used)
    step = jnp.linalg.solve(information, gradient)
    step *= jnp.minimum(1, divide(_LONGEST, jnp.abs(step).max()))
    # Where a few rows decide a parameter, their scores understate the curvature.
    points = start[None] + jnp.outer(jnp.array(_SHARES, dtype), step)
    likelihoods = jax.lax.map(evidence, points)
    gains = jnp.sum(likelihoods - likelihoods[-1:], axis=1)
    best = jnp.nanargmax(gains)
    return parameters.at(unravel(points[best])), gains[best]
