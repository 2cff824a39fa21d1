"""These functions give a linear classifier its intercept and its test error."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import ndtr
from jaxtyping import Array, Float

from gamp_jax._utils.numerics import add_to_diagonal, contract


def balancing_intercept(mean_score: Callable[[Array], Array], zero: Array, reach: Array) -> Array:
    """Return the intercept b at which `mean_score`(b) = 0, with an implicit derivative.

    Newton's method starts from `zero`, which has b's shape. Its steps are no longer than `reach`,
    and that limit halves after an overshoot. A library's Newton solver has no such limit, and runs
    away where the scores level off.
    """
    precision = jnp.finfo(zero.dtype).eps

    def newton_solve(linear: Callable[[Array], Array], residual: Array) -> Array:
        slope = jnp.atleast_2d(jax.jacfwd(linear)(residual))
        # Adding a constant to all scores leaves a softmax unchanged, so the slope may be singular.
        inverse = jnp.linalg.pinv(add_to_diagonal(slope, -(precision**2)), rtol=100 * precision)
        return contract(inverse, jnp.atleast_1d(residual)).reshape(residual.shape)

    def solve(function: Callable[[Array], Array], start: Array) -> Array:
        """Run up to 50 limited Newton steps from `start`, until they fall below √ε."""

        def advance(carry: tuple[Array, ...]) -> tuple[Array, ...]:
            """Take one Newton step, no longer than the limit."""
            point, limit, last, count = carry
            residual, linear = jax.linearize(function, point)
            step = newton_solve(linear, residual)
            # An overshoot shows as a step that turns back, and halves the longest allowed.
            length = jnp.linalg.norm(jnp.ravel(step))
            limit = jnp.where((jnp.sum(step * last) < 0) & (length > limit / 2), limit / 2, limit)
            step *= jnp.minimum(1, limit / (length + precision**2))
            return point - step, limit, step, count + 1

        def is_moving(carry: tuple[Array, ...]) -> Array:
            return (carry[3] == 0) | (jnp.abs(carry[2]).max() > precision**0.5) & (carry[3] < 50)

        return lax.while_loop(
            is_moving, advance, (start, lax.stop_gradient(reach), start, jnp.int32(0))
        )[0]

    return lax.custom_root(mean_score, zero, solve, newton_solve)


def error_rates(
    means: Float[Array, "k k"], covariances: Float[Array, "k k k"]
) -> Float[Array, " k"]:
    """Return, for each class c, the chance that its largest score is not score c.

    The scores of a sample of class c are N(`means[c]`, `covariances[c]`).
    """
    count, dtype = len(means), means.dtype
    identity = np.eye(count)
    margins = jnp.asarray(
        [row - np.delete(identity, c, 0) for c, row in enumerate(identity)], dtype
    )

    def error(margin: Array, mean: Array, covariance: Array) -> Array:
        slack = 8 * jnp.finfo(dtype).eps * jnp.trace(covariance) + jnp.finfo(dtype).tiny ** 0.5
        spread = contract(contract(margin, add_to_diagonal(covariance, slack)), margin.T)
        return _not_all_positive(contract(margin, mean), jnp.linalg.cholesky(spread))

    return jax.vmap(error)(margins, means, covariances)


def _not_all_positive(mean: Array, lower: Array) -> Array:
    """Return the chance that some entry of N(`mean`, L Lᵀ) is negative, where L is `lower`.

    Genz's separation of variables turns the orthant into a smooth integral, taken on Sobol points.
    """
    points = jnp.asarray(_points(len(mean)), mean.dtype)

    def condition(carry: tuple[Array, Array], index: Array) -> tuple[tuple[Array, Array], None]:
        shifted, failed = carry
        miss = ndtr(-shifted[index] / lower[index, index])
        uniform = jnp.clip(miss + points[index] * (1 - miss), 1e-7, 1 - 1e-7)
        normal = 2**0.5 * lax.erf_inv(2 * uniform - 1)
        return (shifted + jnp.outer(lower[:, index], normal), failed + (1 - failed) * miss), None

    start = jnp.broadcast_to(mean[:, None], points.shape), jnp.zeros_like(points[0])
    return lax.scan(condition, start, jnp.arange(len(mean)))[0][1].mean()


@functools.cache
def _points(dimensions: int) -> np.ndarray:
    """Return 4,096 Sobol points inside the unit cube, [dimensions, points].

    In one dimension the integrand is constant, so there is one point.
    """
    from scipy.stats import qmc  # Slow to import.

    power = 0 if dimensions == 1 else 12
    return qmc.Sobol(dimensions, scramble=False).random_base2(power).T + 0.5 ** (power + 1)
