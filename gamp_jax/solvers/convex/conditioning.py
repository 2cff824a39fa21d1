"""How ill-conditioned some columns of a matrix are, measured from its products alone."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from gamp_jax._utils.numerics import cast, divide, norm
from gamp_jax.operators.matrix import AbstractMatrix

_MOST_STEPS = 1000
"""Conjugate gradients give up after this many steps."""
_UNSEEN = 0.01
"""An error this small shows that no direction was missed, for each starts with about 1."""
_UNKNOWN = 1e16
"""This conditioning is reported if conjugate gradients give up."""


class _Search(NamedTuple):
    """This is the state of conjugate gradients, with the largest 1/σ that a step has shown."""

    error: Array
    residual: Array
    direction: Array
    steepness: Array
    conditioning: Array
    steps: Array


def measured_conditioning(
    matrix: AbstractMatrix, norms: Float[Array, " d"], is_chosen: Bool[Array, " d"], like: Array
) -> Float[Array, ""]:
    """Estimate 1/σ, for the least non-zero singular value σ of the chosen columns at norm 1.

    Conjugate gradients solve a system whose answer is a known random vector. They cannot find all
    of it without a step along each nearly null direction, and that step shows its σ. If they do
    not find it, the result is 1e16. `like` is a vector of the type that the matrix takes.

    The loop is written out because it reads each step's direction, which no library's shows.
    """
    (rows, size), is_chosen = matrix.shape, is_chosen & (norms > 0)
    scales = jnp.where(is_chosen, divide(1, norms), 0)
    draws = np.random.default_rng(0).standard_normal(rows + size).astype(like.dtype)
    # With more columns than rows, the unknown vector is one of fitted values.
    is_wide, answer = is_chosen.sum() > rows, jnp.where(is_chosen, draws[rows:], 0)
    target = jnp.where(is_wide, draws[:rows], matrix.times(scales * answer))
    rounding = 10 * float(jnp.finfo(float).eps) * norm(target)

    def is_found(at: _Search) -> Array:
        # An error that leaves no residual is one of columns that are exactly dependent.
        missed = norm(at.residual)
        return jnp.where(is_wide, missed < _UNSEEN, norm(at.error) < _UNSEEN) | (missed <= rounding)

    def advance(at: _Search) -> _Search:
        slope = scales * matrix.adjoint_times(at.residual)
        steepness = norm(slope) ** 2
        direction = slope + divide(steepness, at.steepness) * at.direction
        image = matrix.times(scales * direction)
        length = divide(steepness, norm(image) ** 2)
        conditioning = jnp.maximum(at.conditioning, divide(norm(direction), norm(image)))
        ends = at.error - length * direction, at.residual - length * image
        return _Search(*ends, direction, steepness, conditioning, at.steps + 1)

    zero, one = cast((jnp.zeros(()), jnp.ones(())), norms.dtype)
    first = _Search(answer, target, 0 * answer, zero, one, jnp.int32(0))
    last = lax.while_loop(lambda at: ~is_found(at) & (at.steps < _MOST_STEPS), advance, first)
    return jnp.where(is_found(last), last.conditioning, _UNKNOWN)
