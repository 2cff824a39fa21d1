"""This check finds a Bayesian fixed point that has picked one of several signals that fit alike.

AMP and VAMP give all coordinates one precision. Where columns are all but equal, they can then be
sure of one column though its neighbour would serve as well, and the estimate is not the posterior
mean. One step of expectation propagation from the fixed point gives each coordinate the precision
that it really has, and shows the error that the shared one hides.
"""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Bool, Float

from gamp_jax._backend import compiled
from gamp_jax._utils.numerics import add_to_diagonal, cast, contract, divide, safe_sqrt
from gamp_jax.engine.status import Status, host_status
from gamp_jax.factors.base import AbstractPrior
from gamp_jax.models.base import Problem
from gamp_jax.models.glm import OUTPUT
from gamp_jax.models.readouts import Cavity
from gamp_jax.run.results import Solution
from gamp_jax.solvers.glms import glm_of, matrix_of
from gamp_jax.transports import resources

_MOST_FLOPS = 2e11
"""The check is made only if n·d·min(n, d) is at most this, over all right-hand sides."""
_UNDERSTATED = 4
"""An error counts only if it is this many times the stated one."""
_HARMLESS = 0.02
"""An error below this share of the signal's power does not count."""


def checked_for_ambiguity(problem: Problem, solution: Solution) -> Solution:
    """Return a Bayesian GLM's solution, marked `ambiguous` where one step of EP moves it far."""
    rows, size = matrix_of(problem).shape
    count = problem.count or 1
    is_cheap = rows * size * min(rows, size) * count <= _MOST_FLOPS
    is_open = np.any(solution.converged)
    if not (is_open and is_cheap and resources.fits(3 * rows * size * count, float)):
        return solution
    with jax.enable_x64():
        is_ambiguous = jax.device_get(_for_each(problem, solution.cavity))
    status = host_status(is_ambiguous & solution.converged, Status.ambiguous, solution.status)
    return replace(solution, status=status)


@compiled
def _for_each(problem: Problem, cavity: Cavity | None) -> Array:
    """Return `_hides_error` for each right-hand side, in float64."""
    values = cast(matrix_of(problem).to_array(), float)
    return cast(problem, float).for_each(partial(_hides_error, values), cast(cavity, float))


def _hides_error(values: Array, problem: Problem, cavity: Cavity) -> Bool[Array, ""]:
    """Return whether a fixed point's error is far above its variance, for the matrix `values`."""
    model = glm_of(problem)
    prior = model.input
    assert isinstance(prior, AbstractPrior)
    score = partial(model.output.score, problem.instance.data[OUTPUT], variance=cavity.variance)
    curvature = -jnp.mean(jax.jvp(score, (cavity.mean,), (jnp.ones_like(cavity.mean),))[1])
    noise = jnp.maximum(divide(1, curvature) - jnp.mean(cavity.variance), 0)
    mean, variance = prior.posterior(cavity.field, cavity.precision)
    # The variance of the Gaussian prior that would give each coordinate the same posterior.
    spreads = variance / jnp.maximum(1 - cavity.precision * variance, 1e-3)
    floor = 1e-12 * jnp.sum(spreads * jnp.sum(values**2, axis=0)) + 1e-200  # For noiseless data.
    own = _own_precisions(values, spreads, noise + floor)
    moved = prior.denoise(own * mean + cavity.gradient / (1 + floor * curvature), own)
    # The doubt that remains if the data's pull stays as many standard errors as it was.
    own = jnp.minimum(own, cavity.precision)
    field = own * mean + safe_sqrt(divide(own, cavity.precision)) * cavity.gradient
    doubt, power = prior.posterior(field, own)[1].sum(), jnp.sum(variance + mean**2)
    error = jnp.maximum(doubt, jnp.sum((moved - mean) ** 2))
    return (error > _UNDERSTATED * variance.sum()) & (error > _HARMLESS * power)


def _own_precisions(
    values: Float[Array, "n d"], spreads: Float[Array, " d"], noise: Array
) -> Float[Array, " d"]:
    """Return aⱼᵀ (`noise` + Σ spreadsₖ aₖ aₖᵀ)⁻¹ aⱼ for each column, with k ≠ j in the sum."""
    if values.shape[0] > values.shape[1]:
        values = jnp.linalg.qr(values, "r")
    covariance = contract(values * spreads[None], values.T)
    factor = jnp.linalg.cholesky(add_to_diagonal(covariance, noise))
    shared = jnp.sum(solve_triangular(factor, values, lower=True) ** 2, axis=0)
    return shared / jnp.maximum(1 - spreads * shared, 1e-12)
