"""The duality gap of a convex GLM, from its factors' proximal steps and no conjugate function.

A proximal step gives a plane that lies below the loss, with slope −s. It bounds the minimum in two
ways, and the gap is the lesser.

- Shrunk to θ s, it is a feasible dual point if the penalty grows at least as fast as θ Aᵀs. That
  bound holds for any matrix.
- With a plane below the penalty, it makes one below the objective that is all but level. That
  falls little on the way to the minimiser, whose distance is about the size of the estimate times
  the matrix's *conditioning*: 1/σ for its least singular value σ, with columns scaled to norm 1.

Coordinates that the penalty leaves open, such as an intercept, need the second way. The rest may
still take the first.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Bool, Float

from gamp_jax._utils.numerics import (
    any_in_batch,
    by_row,
    derivative_of_sum,
    divide,
    norm,
    safe_sqrt,
    squared,
)
from gamp_jax.factors.base import AbstractLoss, AbstractPenalty
from gamp_jax.models.readouts import Cavity
from gamp_jax.operators.matrix import AbstractMatrix
from gamp_jax.solvers.convex.conditioning import measured_conditioning
from gamp_jax.solvers.convex.gap_scale import ROUNDING, capped_sum, gap_scale, typical

ACCEPTED_GAP = 1e-6
"""A convex run in float64 has converged if its relative duality gap is at most this."""
_SLIGHT = ACCEPTED_GAP**0.5
"""A relative slope this small can hide no more than the accepted gap."""
_OPEN = 100
"""A coordinate is open if its penalty lets it grow to more than this many times the estimate."""
_HALVINGS = 8
"""The search for the best θ takes this many steps of bisection."""

Terms = Callable[[Array], Array]
"""This is a function that gives the terms of a loss or a penalty, one for each row."""


def accepted_gap(dtype: DTypeLike) -> float:
    """Return the duality gap below which a run in this precision has converged.

    Rounding the exact minimiser to float32 can already leave a gap of 1e-4.
    """
    return 3e-4 if jnp.finfo(dtype).bits < 64 else ACCEPTED_GAP


class Geometry(NamedTuple):
    """A `Geometry` holds what a solver knows about its matrix, for the duality gap."""

    norms: Float[Array, " d"]
    """These are the norms of the columns."""
    conditioning: Float[Array, " d"] | None = None
    """If the singular values are known, this is 1/σ for each column: how many times as far as the
    fitted values its weight may have to move."""
    is_polished: ArrayLike = False
    """This says whether Newton steps have run, which leave no slope hidden under rounding."""


class LowerBounds(eqx.Module):
    """`LowerBounds` holds a plane below the loss and one below the penalty, near an estimate."""

    penalty: AbstractPenalty
    estimate: Array
    norms: Array
    pull: Array
    """This is Aᴴs, where −s is the slope of the loss's plane."""
    slopes: Array
    """These are the slopes of the planes' sum along each column, scaled to norm 1."""
    above_loss: Array
    """This is the height of the whole loss above its plane, at the estimate."""
    above_penalty: Array
    """This is the height of each row's penalty above its plane."""
    heights: tuple[Array, Array]
    """These are the heights of the whole loss, and of each row's penalty, above their minima."""
    scale: Array
    """The gap is relative to this part of the objective, from `gap_scale`."""
    radius: Array
    """The fitted values are at most about this far from those of the minimiser."""
    rounding: Array
    """Rounding errors alone could cause a slope of this size."""
    hidden_slope: Array
    """This is the rounding error of Aᴴs over its ordinary terms. Huge scores make it large."""
    cancellation: Array
    """The columns' terms are this many times as large as their sum."""

    @classmethod
    def at(
        cls,
        penalty: AbstractPenalty,
        loss: AbstractLoss,
        matrix: AbstractMatrix,
        y: Array,
        estimate: Array,
        z: Array,
        cavity: Cavity,
        norms: Array,
    ) -> "LowerBounds":
        """Return the planes that touch the loss and the penalty one proximal step from `estimate`.

        `z` is A times the estimate, `cavity` holds the solver's last score, from which the loss's
        step starts, and `norms` are those of A's columns.
        """
        (precision, variance), norms = cavity.levels(), by_row(norms, estimate)
        reach, eps = norm(norms * estimate) + norm(z), float(jnp.finfo(z.dtype).eps)
        # In float32 a run that rounding stops goes on in float64, so nothing is excused.
        excused = ROUNDING if jnp.finfo(z.dtype).bits == 64 else 0.0
        blur = excused * reach / z.size**0.5
        # The longer the proximal step, the more s is the solver's own score, and the less it has
        # of the rounding errors in z. At a kink a long step would add errors of its own.
        length = 100 if loss.regularity == "smooth" and not excused else 1
        is_empty = _by_rows(squared(z)) == 0
        variance = jnp.where(is_empty, eps**2, length) * variance

        def losses(z: Array) -> Array:
            return loss.value(y, z)

        def tangent(z: Array) -> Array:
            mean = z - by_row(variance, z) * cavity.score
            return loss.message(y, mean, variance)

        signs = 1 - 2 * (jnp.arange(z.size) % 2).reshape(z.shape).astype(z.real.dtype)
        score, nudged = lax.map(tangent, jnp.stack([z, z + blur * signs]))
        near, pull = z + by_row(variance, z) * (score - cavity.score), matrix.adjoint_times(score)
        curvature = divide(jnp.mean(precision), jnp.mean(norms**2))
        least = 1e-6 * divide(norm(score), norm(z) + norm(y))
        precision = norms**2 * jnp.maximum(curvature, least)
        shrunk = penalty.shrink(precision * estimate + pull, precision)
        tilt = precision * (estimate - shrunk)

        gradient, first = (derivative_of_sum(losses, point) for point in (z, 0 * z))
        rise = jnp.abs(jnp.nansum(_inner(gradient - first, z)))
        # With labels most terms can be all but 0, and the others are no outliers.
        usual = typical(_by_rows(losses(0 * z)), xp=jnp) if loss.classifies else 0.0
        terms = _heights(losses, z), _heights(penalty.value, estimate)
        scale = gap_scale(*terms, rise, len(estimate), usual, jnp)
        sizes = safe_sqrt(_by_rows(squared(estimate)))
        moves = norm(norms * (estimate - shrunk))
        summed = norm(jnp.where(by_row(is_empty & ~is_empty.all(), z), 0, score))
        ordinary = safe_sqrt(capped_sum(_by_rows(squared(score) + squared(first)), 0.9, xp=jnp))
        return cls(
            penalty,
            estimate,
            norms,
            pull,
            slopes=jnp.abs(divide(tilt, norms)),
            above_loss=_above(losses, z, near, -score, blur).sum(),
            above_penalty=_above(penalty.value, estimate, shrunk, pull + tilt, excused * sizes),
            heights=(terms[0].sum(), terms[1]),
            scale=scale,
            radius=reach + moves + jnp.minimum(divide(scale, norm(score)), norm(y)),
            rounding=norm(nudged - score) + excused * summed,
            hidden_slope=divide(4 * eps * summed, ordinary),
            cancellation=divide(reach, norm(z) + eps * reach),
        )

    def relative(self, excess: Array) -> Array:
        """Return an `excess` of the objective as a share of `scale`."""
        return jnp.where(excess == 0, 0, excess / self.scale)

    def headroom(self) -> Float[Array, " d"]:
        """Return for each row of the estimate how far it can move before its penalty forbids that.

        The result is a power of ten times `radius`. A move is forbidden once it raises the penalty
        by more than `scale`.
        """
        unit, value = divide(self.radius, self.norms) + 0 * self.estimate, self.penalty.value

        def widen(_: Array, headroom: Array) -> Array:
            step = 10 * by_row(headroom, unit) * unit
            ends = jnp.minimum(*(value(self.estimate + sign * step) for sign in (-1, 1)))
            # The last term is the rounding of a penalty that has a large constant.
            rises = ends - here - 4 * jnp.finfo(headroom.dtype).eps * jnp.abs(here)
            return jnp.where(_by_rows(rises <= self.scale) > 0, 10 * headroom, headroom)

        here = value(self.estimate)
        return lax.fori_loop(0, 12, widen, jnp.ones(len(unit), self.scale.dtype))

    def dual_gap(self, is_counted: Bool[Array, " d"]) -> Array:
        """Return the least over θ of the counted rows' Fenchel gap at θ Aᴴs, plus the cost of θ.

        By convexity, shrinking s raises the gap of every other term by at most 1 − θ of its height.
        """
        counted = jnp.sum(self.heights[1], where=is_counted)
        others = 1 - divide(counted, self.heights[0] + self.heights[1].sum())
        feasible = 2 + 2 * self.relative(counted)  # Times 1 − θ, the most that a feasible θ costs.
        eps = float(jnp.finfo(self.scale.dtype).eps)
        # So faint a precision turns the proximal step into the maximum that defines a conjugate.
        faint = (eps * self.norms / self.radius) ** 2 * self.scale
        faint = jnp.maximum(faint, jnp.finfo(faint.dtype).tiny)

        def halve(count: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            logarithm, best = carry
            slope = (1 - (shrinkage := jnp.exp(logarithm))) * self.pull
            far = self.penalty.shrink(slope + faint * self.estimate, faint)
            gaps = _above(self.penalty.value, self.estimate, far, slope, 0.0)
            gap = self.relative(jnp.sum(gaps, where=is_counted))
            change = 8 * 0.5 ** count.astype(gap.dtype)
            logarithm += jnp.where(gap <= feasible * shrinkage, -change, change)
            return logarithm, jnp.fmin(best, others * shrinkage + gap)

        first = tuple(jnp.full_like(self.scale, x) for x in (-16.0, jnp.inf))
        best = lax.fori_loop(0, _HALVINGS, halve, first)[1]
        return jnp.where(jnp.any(is_counted), best, 0)

    def plane_gap(self, factors: Float[Array, " d"], is_polished: ArrayLike) -> Array:
        """Return the planes' fall within `factors` times the radius, on rows where that is not 0.

        A slope that rounding could cause counts as level, unless a real fall could hide under it.
        """
        is_blurred = ROUNDING * self.cancellation * factors.max() > _SLIGHT
        excused = jnp.where(is_blurred & ~jnp.asarray(is_polished), 0, self.rounding)
        steepness = norm(by_row(factors, self.slopes) * jnp.maximum(self.slopes - excused, 0))
        above = jnp.sum(self.above_penalty, where=factors > 0)
        return self.relative(above + self.radius * steepness)


def duality_gap(bounds: LowerBounds, matrix: AbstractMatrix, geometry: Geometry) -> Array:
    """Return a bound on the objective's excess over its minimum, relative to `gap_scale`.

    Where the bound needs the conditioning of some columns and `geometry` lacks it, that is measured
    from products with the `matrix`.
    """
    headroom, (rows, size) = bounds.headroom(), matrix.shape
    is_open, known = headroom > _OPEN, geometry.conditioning
    is_closed = ~is_open if known is None else jnp.zeros(size, bool)
    whole, closed = lax.map(bounds.dual_gap, jnp.stack([jnp.ones(size, bool), is_closed]))

    def gap(conditioning: Array) -> Array:
        if known is None:  # Open columns may have to make up for all that the others can do.
            factors = jnp.where(
                is_open, conditioning * jnp.max(headroom, where=is_closed, initial=1), 0
            )
        else:
            factors = jnp.where(is_open, jnp.maximum(known, conditioning), known)
        mixed = closed + bounds.plane_gap(jnp.minimum(factors, headroom), geometry.is_polished)
        unseen = jnp.where(bounds.hidden_slope > _SLIGHT, bounds.hidden_slope, 0)
        return bounds.relative(bounds.above_loss) + jnp.fmin(whole, mixed) + unseen

    one = jnp.ones_like(whole)
    hoped, accepted = gap(one), accepted_gap(whole.dtype)
    if known is not None and rows >= size:
        return hoped
    # The singular values of a wide matrix say nothing of those of a few of its columns.
    count = is_open.sum()
    is_unknown = (count > 1) & (True if known is None else count <= rows)
    is_needed = is_unknown & (whole > accepted) & (hoped < jnp.clip(whole / 10, accepted, 1))
    like = jnp.zeros((), bounds.estimate.dtype)
    conditioning = lax.cond(
        any_in_batch(is_needed),
        lambda: measured_conditioning(matrix, geometry.norms, is_open & is_needed, like),
        lambda: one,
    )
    return gap(
        jnp.where(is_needed, conditioning, jnp.where(is_unknown & (hoped < 1), jnp.inf, one))
    )


def _above(terms: Terms, point: Array, touch: Array, slope: Array, blur: ArrayLike) -> Array:
    """Return the height of each row's term at `point` above the plane that touches it at `touch`.

    A difference of values is exact but cancels in a huge term, and a difference of slopes is a
    bound that never does. A distance within `blur` is put down to rounding.
    """
    here, there, way = terms(point), terms(touch), point - touch
    by_values = _by_rows(here - there) - _inner(slope, way)
    cancelled = jnp.finfo(here.dtype).eps * _by_rows(jnp.abs(here) + jnp.abs(there))
    by_slopes = _inner(derivative_of_sum(terms, point) - slope, way)
    height = jnp.fmin(jnp.abs(by_values) + cancelled, jnp.abs(by_slopes))
    height *= jnp.maximum(1 - divide(blur, safe_sqrt(_by_rows(squared(way)))), 0)
    return jnp.where(jnp.isfinite(_by_rows(here)), height, jnp.inf)


def _heights(terms: Terms, point: Array) -> Array:
    """Return about how far each row's term lies above its own minimum, whatever its constant.

    That is at most a few times its slope times the distance within which the slope halves.
    """
    gradient = derivative_of_sum(terms, point)
    steepness = safe_sqrt(_by_rows(squared(gradient)))
    down = -divide(gradient, by_row(steepness, point))

    def halve(count: Array, logarithm: Array) -> Array:
        there = derivative_of_sum(terms, point + by_row(jnp.exp(logarithm), point) * down)
        change = widest / 2 * 0.5 ** count.astype(logarithm.dtype)
        return logarithm + jnp.where(_inner(there, down) < -steepness / 2, change, -change)

    widest = 0.9 * math.log(jnp.finfo(steepness.dtype).max)
    distance = jnp.exp(
        lax.fori_loop(0, round(math.log2(widest)) + 2, halve, jnp.zeros_like(steepness))
    )
    return jnp.fmin(jnp.abs(_by_rows(terms(point))), 4 * steepness * distance)


def _by_rows(values: Array) -> Array:
    """Return the sum of each row of `values`, or a vector as it is."""
    return values.reshape(len(values), -1).sum(axis=1)


def _inner(left: Array, right: Array) -> Array:
    """Return the real inner product of each row of `left` with that of `right`."""
    return _by_rows((jnp.conj(left) * right).real)
