"""These checks judge from the data alone whether a run has a right answer or has exploded."""

import math
from dataclasses import replace

import jax.numpy as jnp
from jaxtyping import Array, PyTree

from gamp_jax._backend import compiled
from gamp_jax._utils.numerics import by_row, cast, norm, safe_sqrt, squared
from gamp_jax.autodiff.discontinuities import without_gradient
from gamp_jax.engine.loop import BLOW_UP
from gamp_jax.engine.status import Status
from gamp_jax.engine.vertex import At, Vertex
from gamp_jax.factors.base import AbstractChannel, AbstractPenalty, AbstractPrior
from gamp_jax.models.base import AbstractModel, Problem
from gamp_jax.models.glm import GLM, OUTPUT
from gamp_jax.models.readouts import Cavity
from gamp_jax.operators.functions import Functions
from gamp_jax.operators.matrix import AbstractMatrix
from gamp_jax.run.results import Solution
from gamp_jax.solvers.convex.duality import Geometry, LowerBounds, accepted_gap, duality_gap
from gamp_jax.solvers.glms import glm_of, matrix_of, without_matrices

_BRIEF_VECTORS, _BRIEF_MATRIX = 2**15, 2**23
"""Up to these numbers of entries, compiling a certificate takes far longer than running it."""
_WORST_FIT = 10
"""The fitted values of a splitting method have exploded at this many times the data's size."""


def certified(problem: Problem, geometry: Geometry, solution: Solution) -> Solution:
    """Return a convex GLM's solution with its duality gap, and the status that follows from it.

    A gap that the solution has already is the least that it can get.
    """
    matrix, bare = matrix_of(problem), without_matrices(problem)
    entries = solution.estimate.size + problem.instance.data[OUTPUT].size
    is_small = entries <= _BRIEF_VECTORS and math.prod(matrix.shape) <= _BRIEF_MATRIX
    ends = solution.status, solution.estimate, solution.cavity, solution.gap
    certify = _certify_briefly if is_small else _certify_at_length
    status, gap = certify(bare, matrix, geometry, ends)
    return replace(solution, status=status, gap=gap)


def _certify(
    problem: Problem, matrix: AbstractMatrix, geometry: Geometry, ends: tuple[PyTree, ...]
) -> tuple[Status, Array]:
    """Return the status that each right-hand side deserves by its duality gap, and that gap.

    `ends` is (status, estimate, cavity, floor), and the gap is reported as at least the floor.
    """
    dtype = geometry.norms.dtype
    matrix = matrix if isinstance(matrix, Functions) else cast(matrix, dtype)

    def one(
        problem: Problem, status: Status, estimate: Array, cavity: Cavity, least: Array | None
    ) -> tuple[Status, Array]:
        model = glm_of(problem)
        y, z = problem.instance.data[OUTPUT], matrix.times(estimate)
        factors = model.objective_terms()
        bounds = LowerBounds.at(*factors, matrix, y, estimate, z, cavity, geometry.norms)
        gap = jnp.maximum(duality_gap(bounds, matrix, geometry), 0 if least is None else least)
        return _by_gap(status, gap, _recedes(model, y, estimate, z)), gap

    return without_gradient(lambda: cast(problem, dtype).for_each(one, *ends))


_certify_briefly = compiled(_certify, is_memory_bound=True, is_brief=True)
_certify_at_length = compiled(_certify, is_memory_bound=True)


def checked_for_misfit(status: Status, model: AbstractModel, view: dict[Vertex, At]) -> Status:
    """Return the status after the residuals are compared with what the model expects of them."""
    residual_ratio = model.residual_ratio(view)
    return status if residual_ratio is None else _fitted(status, residual_ratio, view[OUTPUT])


def checked_for_residuals(status: Status, model: GLM, y: Array, fitted: Array) -> Status:
    """Return `misfit` in place of `converged` if y − `fitted` is far above the stated noise.

    This serves a solver that has no fields. It needs a prior and Gaussian noise, under which the
    residuals of the posterior mean have at most the noise's variance.
    """
    is_stated = model.is_believed and isinstance(model.output, AbstractChannel)
    if not is_stated or (noise := model.gaussian_noise) is None:
        return status
    allowed = _allowed_ratio(len(y)) * noise + 1e-5 * jnp.mean(squared(y))
    return _as_misfit(status, jnp.mean(squared(y - fitted)) > allowed)


def has_exploded(model: GLM, y: Array, norms: Array, estimate: Array, z: Array | None) -> Array:
    """Return whether an estimate is far larger than the data and any prior can explain.

    `norms` are those of the columns. The fitted values `z`, if given, show an explosion sooner.
    """
    power = jnp.nansum(squared(y))
    if model.gaussian_noise is None:  # Labels and counts are on another scale than z.
        power += 100 * y.size
    if isinstance(student := model.source().student, AbstractPrior):
        mean, variance = student.moments()
        power += jnp.sum(norms**2) * (jnp.sum(squared(mean)) + jnp.trace(jnp.atleast_2d(variance)))
    elif isinstance(student, AbstractPenalty):  # It may hold the estimate away from 0.
        scales = by_row(norms, estimate)
        power += norm(scales * student.shrink(0 * estimate, scales**2)) ** 2
    has_grown = norm(by_row(norms, estimate) * estimate) > BLOW_UP * safe_sqrt(power)
    return has_grown if z is None else has_grown | (norm(z) > _WORST_FIT * safe_sqrt(power))


def _recedes(model: GLM, y: Array, estimate: Array, z: Array) -> Array:
    """Return whether the objective keeps falling along the estimate, and so has no minimum."""
    penalty, loss = model.objective_terms()
    if loss.regularity != "smooth":
        return jnp.array(False)
    here, far = (penalty.value(c * estimate).sum() + loss.value(y, c * z).sum() for c in (1, 1e12))
    # A smooth loss on labels is never 0, so there it has underflowed on the way out.
    return (far < here) | (loss.classifies & (here == 0))


def _by_gap(status: Status, gap: Array, recedes: Array) -> Status:
    """Return the status that a convex run deserves, given its duality `gap`.

    A run that has settled converges within the accepted gap, and one that still moves within a
    thousandth of that. If the objective `recedes` for ever, the run is unbounded.
    """
    accepted, is_settled = accepted_gap(gap.dtype), status == Status.converged
    is_good = gap <= jnp.where(is_settled, accepted, 1e-3 * accepted)
    verdict = Status.where(is_good, Status.converged, Status.out_of_steps)
    verdict = Status.where(recedes, Status.unbounded, verdict)
    return Status.where(status == Status.diverged, status, verdict)


def _fitted(status: Status, residual_ratio: Array, output: At) -> Status:
    """Return `misfit` in place of `converged` if the residuals are too large for the model.

    `residual_ratio` is the scores' power over what the model expects, and so should be about 1.
    """
    (mean,), (score,) = output.x.values(), output.message.values()
    # Noiseless data are fitted if only rounding is left, however much less the model expects.
    is_rounding = residual_ratio < 1e-5 * safe_sqrt(output.rows.power(score)) * safe_sqrt(
        output.rows.power(mean)
    )
    return _as_misfit(status, (residual_ratio > _allowed_ratio(len(mean))) & ~is_rounding)


def _allowed_ratio(rows: int) -> float:
    """Return 2 + 8/√`rows`: the residuals may have this many times the power that is expected."""
    return 2 + 8 / rows**0.5


def _as_misfit(status: Status, is_too_large: Array) -> Status:
    """Return `misfit` in place of `converged` if the residuals' power `is_too_large`."""
    return Status.where(is_too_large & (status == Status.converged), Status.misfit, status)
