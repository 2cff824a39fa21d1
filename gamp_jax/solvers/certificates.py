"""Whether a settled run has found a right answer, judged by the data alone."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from gamp_jax.engine.matrix import AbstractMatrix
from gamp_jax.engine.status import Status
from gamp_jax.engine.vertex import At
from gamp_jax.models.base import Cavity
from gamp_jax.models.glm import GLM
from gamp_jax.numerics import by_row, derivative_of_sum, divide, root, squared


def accepted_gap(dtype: Any) -> float:
    """Rounding the exact minimiser to float32 can already leave a gap of 1e-4."""
    return 3e-4 if jnp.finfo(dtype).bits < 64 else 1e-6


def duality_gap(
    model: GLM, matrix: AbstractMatrix, y: Array, estimate: Array, cavity: Cavity, norms: Array
) -> tuple[Array, Array]:
    """A bound on the objective's relative excess, and whether the objective has no minimum.

    A proximal step gives a tangent plane to the penalty, and another one to the loss. Their sum
    lies below the objective, and is all but level near the minimiser. The bound is its fall
    within a ball about as large as the estimate, with columns scaled by `norms`. So it needs no
    conjugate function, and serves every convex penalty and loss.
    """
    penalty, loss, z = model.input, model.output, matrix.times(estimate)
    precision, variance = cavity.levels()
    if loss.regularity == "smooth":
        near, score = z, -derivative_of_sum(lambda z: loss.value(y, z), z)
    else:
        variance = jnp.where(z == 0, 1e-12, 1) * variance
        score = loss.score(y, z - variance * cavity.score, variance)
        near = z + variance * (score - cavity.score)
    pull, norms = matrix.adjoint_times(score), by_row(norms, estimate)
    curvature = jnp.mean(divide(precision, norms.ravel() ** 2))
    precision = norms**2 * jnp.maximum(curvature, 1e-6 * divide(_norm(score), _norm(z) + _norm(y)))
    shrunk = penalty.shrink(precision * estimate + pull, precision)
    tilt = precision * (estimate - shrunk)
    terms = penalty.value(estimate), loss.value(y, z)
    above = jnp.sum(terms[0] - penalty.value(shrunk)) - _inner(pull + tilt, estimate - shrunk)
    above += jnp.sum(terms[1] - loss.value(y, near)) + _inner(score, z - near)
    size = jnp.abs(terms[0]).sum() + jnp.abs(terms[1]).sum()
    radius = _norm(norms * estimate) + _norm(z) + jnp.minimum(divide(size, _norm(score)), _norm(y))
    gap = jnp.abs(above) + radius * _norm(divide(tilt, norms))
    # An exact fit has objective 0, against which even rounding would look large.
    rounding = 100 * jnp.finfo(size.dtype).eps * jnp.abs(loss.value(y, 0 * z)).sum()
    far = penalty.value(1e12 * estimate).sum() + loss.value(y, 1e12 * z).sum()
    # A smooth loss on labels is never 0, so there it has underflowed on the way out.
    recedes = (far < terms[0].sum() + terms[1].sum()) | (loss.classifies & (size == 0))
    recedes &= loss.regularity == "smooth"
    return divide(gap, size + rounding / accepted_gap(size.dtype)), recedes


def certified(status: Status, gap: Array, recedes: Array) -> Status:
    """A run that has settled, or is far within the accepted gap, counts if it is within it."""
    accepted, is_settled = accepted_gap(gap.dtype), status == Status.converged
    is_good = gap <= jnp.where(is_settled, accepted, 1e-3 * accepted)
    judged = Status.where(is_good, Status.converged, Status.out_of_steps)
    judged = Status.where(recedes, Status.unbounded, judged)
    return Status.where(status == Status.diverged, status, judged)


def fitted(status: Status, surprise: Array, output: At) -> Status:
    """`surprise` is the scores' power over what the model expects: 1, up to sampling error."""
    (mean,), (score,) = output.x.values(), output.message.values()
    # Noiseless data are fitted if only rounding is left, however much less the model expects.
    is_rounding = surprise < 1e-5 * root(output.rows.power(score)) * root(output.rows.power(mean))
    is_misfit = (surprise > 2 + 8 / len(mean) ** 0.5) & ~is_rounding
    is_misfit &= status == Status.converged
    return Status.where(is_misfit, Status.misfit, status)


def _inner(left: Array, right: Array) -> Array:
    return jnp.sum((jnp.conj(left) * right).real)


def _norm(values: Array) -> Array:
    return root(jnp.sum(squared(values)))
