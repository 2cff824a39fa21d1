"""This module takes a penalty's proximal step when the precision couples coordinates.

The step minimises penalty(W) + ½⟨W, P W⟩ − ⟨B, W⟩, for a positive semi-definite operator P. A
quadratic penalty needs a linear solve, and any other takes accelerated proximal gradients.
Derivatives are implicit.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.sparse.linalg import cg
from jaxtyping import Array

from gamp_jax._utils.numerics import add_to_diagonal, solve_rows, times_rows

Shrink = Callable[[Array, Array], Array]
"""This is the type of `AbstractPenalty.shrink`: `(field, scalar precision) -> minimiser`."""
Operator = Callable[[Array], Array]
_MOST_ITERATIONS = 2000
"""Conjugate gradients and proximal gradients both give up after this many iterations."""


def coupled_step_by_row(
    shrink: Shrink, curvature: Array | None, field: Array, precision: Array
) -> Array:
    """Return the minimiser W of penalty(W) + ½ Σ_i W_i a_i W_iᵀ − ⟨B, W⟩, for rows W_i.

    `precision` is a, either one q×q matrix or one for each row. `shrink` and `curvature` come from
    the penalty's methods of those names.
    """
    if curvature is not None:
        tiny = jnp.finfo(field.dtype).tiny ** 0.5
        return solve_rows(add_to_diagonal(precision, curvature + tiny), field)
    bound = jnp.abs(precision).sum(axis=-1).max(axis=-1)
    bound = bound[:, None] if bound.ndim else bound
    return coupled_step(shrink, None, field, lambda w: times_rows(w, precision), bound)


def coupled_step(
    shrink: Shrink, curvature: Array | None, field: Array, apply: Operator, bound: Array
) -> Array:
    """Return the minimiser W of penalty(W) + ½⟨W, P W⟩ − ⟨B, W⟩, where B is `field`.

    `shrink` and `curvature` come from the penalty's methods of those names. `apply` multiplies by
    P, and `bound` is at least P's largest eigenvalue: in all, or for each row.
    """
    if curvature is not None:
        return _solve(lambda w: apply(w) + curvature * w, field)
    bound = lax.stop_gradient(bound) + jnp.finfo(field.dtype).tiny ** 0.5

    def step(w: Array) -> Array:
        return shrink(bound * w + field - apply(w), bound)

    def tangent_solve(linear: Operator, b: Array) -> Array:
        """Solve the fixed point's linearised equation `linear`(x) = b, for its derivative."""
        # `linear` is I − D (I − P/bound), with D the Jacobian of the shrinkage: symmetric, and
        # often singular. Put x = b + D u, and the equation for u is symmetric too.
        _, jacobian = jax.linearize(lambda u: shrink(u, bound), argument)
        return b + jacobian(_solve(lambda u: bound * linear(jacobian(u)), bound * (b - linear(b))))

    frozen, constants = jax.closure_convert(step, field)
    solution = _accelerate(lambda w: frozen(w, *lax.stop_gradient(constants)), field)
    argument = lax.stop_gradient(bound * solution + field - apply(solution))
    return lax.custom_root(lambda w: w - step(w), solution, lambda _, w: w, tangent_solve)


def _solve(apply: Operator, b: Array) -> Array:
    """Return the x with `apply`(x) = b, by conjugate gradients, for a symmetric `apply`."""
    tolerance = max(float(jnp.finfo(b.dtype).eps), 1e-12)

    def solve(apply: Operator, b: Array) -> Array:
        return cg(apply, b, tol=tolerance, maxiter=_MOST_ITERATIONS)[0]

    # `cg` has such a rule of its own, which cannot be transposed within a tangent.
    return lax.custom_linear_solve(apply, b, solve, symmetric=True)


def _accelerate(step: Operator, like: Array) -> Array:
    """Return the fixed point of the proximal gradient `step`, an array shaped as `like`.

    The method is FISTA from zero, restarted whenever its momentum points uphill.
    """
    tolerance = max(float(jnp.finfo(like.dtype).eps), 1e-13)

    def advance(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        old, ahead, age, count, _ = carry
        new = step(ahead)
        age = jnp.where(jnp.sum((ahead - new) * (new - old)) > 0, 0, age + 1)
        moving = jnp.sum((new - ahead) ** 2) > tolerance**2 * jnp.sum(new**2)
        return new, new + age / (age + 3) * (new - old), age, count + 1, moving

    zeros = jnp.zeros_like(like)
    start = zeros, zeros, jnp.zeros((), like.dtype), jnp.int32(0), jnp.array(True)
    return lax.while_loop(lambda c: c[4] & (c[3] < _MOST_ITERATIONS), advance, start)[0]
