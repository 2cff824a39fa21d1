"""Whether a run has found a right answer or has exploded, judged by the data alone."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from gamp_jax.engine.loop import BLOW_UP
from gamp_jax.engine.status import Status
from gamp_jax.engine.vertex import At, Vertex
from gamp_jax.factors.base import AbstractPenalty, AbstractPrior
from gamp_jax.gradients import without_gradient
from gamp_jax.models.base import Problem
from gamp_jax.models.glm import GLM, OUTPUT, SIGNAL
from gamp_jax.models.readouts import Cavity
from gamp_jax.numerics import by_row, norm, root, squared
from gamp_jax.solvers.duality import Geometry, Planes, accepted_gap, duality_gap

_WORST_FIT = 10
"""The fitted values of a splitting method have exploded at this many times the data's size."""


class Verdict(NamedTuple):
    status: Status
    gap: Array | None = None
    """The duality gap of a convex model."""


def judged(
    status: Status,
    model: Any,
    problem: Problem,
    view: dict[Vertex, At],
    estimate: Any,
    cavity: Cavity | None,
    geometry: Geometry | None,
) -> Verdict:
    """Return the status after whichever check the model has. A convex GLM needs `geometry`."""
    if geometry is None or cavity is None or not model.is_convex:
        surprise = model.surprise(view)
        return Verdict(status if surprise is None else _fitted(status, surprise, view[OUTPUT]))
    matrix, y = problem.links[SIGNAL, OUTPUT].matrix, view[OUTPUT].data

    def certify() -> tuple[Array, Array]:
        z = matrix.times(estimate)
        planes = Planes.at(
            model.input, model.output, matrix, y, estimate, z, cavity, geometry.norms
        )
        return duality_gap(planes, matrix, geometry), _recedes(model, y, estimate, z)

    gap, recedes = without_gradient(certify)
    return Verdict(_certified(status, gap, recedes), gap)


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
    has_grown = norm(by_row(norms, estimate) * estimate) > BLOW_UP * root(power)
    return has_grown if z is None else has_grown | (norm(z) > _WORST_FIT * root(power))


def _recedes(model: GLM, y: Array, estimate: Array, z: Array) -> Array:
    """Return whether the objective keeps falling along the estimate, and so has no minimum."""
    penalty, loss = model.input, model.output
    if loss.regularity != "smooth":
        return jnp.array(False)
    here, far = (penalty.value(c * estimate).sum() + loss.value(y, c * z).sum() for c in (1, 1e12))
    # A smooth loss on labels is never 0, so there it has underflowed on the way out.
    return (far < here) | (loss.classifies & (here == 0))


def _certified(status: Status, gap: Array, recedes: Array) -> Status:
    """A run that has settled, or is far within the accepted gap, counts if it is within it."""
    accepted, is_settled = accepted_gap(gap.dtype), status == Status.converged
    is_good = gap <= jnp.where(is_settled, accepted, 1e-3 * accepted)
    verdict = Status.where(is_good, Status.converged, Status.out_of_steps)
    verdict = Status.where(recedes, Status.unbounded, verdict)
    return Status.where(status == Status.diverged, status, verdict)


def _fitted(status: Status, surprise: Array, output: At) -> Status:
    """`surprise` is the scores' power over what the model expects: 1, up to sampling error."""
    (mean,), (score,) = output.x.values(), output.message.values()
    # Noiseless data are fitted if only rounding is left, however much less the model expects.
    is_rounding = surprise < 1e-5 * root(output.rows.power(score)) * root(output.rows.power(mean))
    is_misfit = (surprise > 2 + 8 / len(mean) ** 0.5) & ~is_rounding
    is_misfit &= status == Status.converged
    return Status.where(is_misfit, Status.misfit, status)
