"""The method of multipliers with Newton steps, for a convex GLM on which splitting has stalled.

Splitting crawls along a direction that the matrix all but annuls, such as the difference of two
columns of dates. Newton's method is blind to conditioning. It works here on the Moreau envelopes of
the penalty and the loss, so it needs only their proximal steps, and serves kinks and constraints.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import cho_solve
from jaxtyping import Array, Float

from gamp_jax._backend import compiled
from gamp_jax._utils.numerics import cast, contract, matrix_root, or_one, select
from gamp_jax.models.base import Problem
from gamp_jax.models.readouts import WarmStart
from gamp_jax.solvers.convex.conditioning import measured_conditioning
from gamp_jax.solvers.glms import matrix_of
from gamp_jax.solvers.linear_step import AbstractScalarStep, SVDStep
from gamp_jax.solvers.splitting import SplitState, Splitting

_ROUNDS = 30
"""The multipliers are updated this many times."""
_MOST_STEPS = 50
"""A round takes at most this many Newton steps."""
_BISECTIONS = 50
"""A line search takes this many steps of bisection."""
_STIFFEST = 1e4
"""An envelope's precision is at most this many times that of the data."""
_PROXIMAL = 1e-6
"""This share of curvature is added on both sides, so that each system has a solution."""

Table = Float[Array, "rows q"]
"""A row holds the columns of a variable, or the real and imaginary parts of a complex one."""


class _Round(NamedTuple):
    """This is the state of one round: the weights, the multipliers, and the envelopes' widths."""

    weights: Table
    gradient: Table
    """This is the penalty's multiplier."""
    score: Table
    """This is minus the multiplier of the loss."""
    precision: Float[Array, "d 1"]
    variance: Float[Array, ""]


@compiled
def augmented_lagrangian(
    problem: Problem, linear: AbstractScalarStep, state: SplitState
) -> WarmStart:
    """Run the method of multipliers from `state`, and return a warm start for ADMM at its end.

    It works in float64. If it ends at a higher objective than it began, the start is at `state`.
    """
    return cast(problem, float).for_each(partial(_minimiser, linear=linear), state)


def _minimiser(problem: Problem, state: SplitState, linear: AbstractScalarStep) -> WarmStart:
    """Do the work of `augmented_lagrangian` for one right-hand side."""
    splitting, matrix = Splitting.of(problem, linear, None, False), matrix_of(problem)
    values, cavity = matrix.to_array(), splitting.cavity(state)
    penalty, _ = splitting.model.objective_terms()
    variance = 1 / splitting.begin(None).output.precision
    tight = or_one(linear.norms)[:, None] ** 2 / variance
    # A spectrum that was only sampled misses singular values below the root of the rounding.
    is_sampled = linear.conditioning() is None
    exact = SVDStep.of(matrix, linear.norms.dtype, False) if is_sampled else linear
    conditioning = exact.apparent_conditioning()
    if values.shape[0] < values.shape[1]:
        # A wide matrix's singular values do not show free columns that cancel.
        far = penalty.value(jnp.full_like(state.estimate, 1e30)) - penalty.value(state.estimate)
        is_free = (far.reshape(len(far), -1) == 0).all(axis=1)
        found = measured_conditioning(matrix, linear.norms, is_free, state.estimate)
        conditioning = jnp.where(is_free, jnp.maximum(conditioning, found), conditioning)
    loose = tight / conditioning[:, None] ** 2

    def as_table(array: Array) -> Table:
        if jnp.iscomplexobj(array):
            return jnp.stack([array.real, array.imag], 1)
        return array.reshape(len(array), -1)

    def as_array(table: Table) -> Array:
        if splitting.model.is_complex:
            return lax.complex(*table.T)
        return table.reshape(len(table), *splitting.y.shape[1:])

    def times(matrix: Array, table: Table) -> Table:
        return as_table(contract(matrix, as_array(table)))

    def shrunk(at: _Round, weights: Table) -> Table:
        field = as_array(at.precision * weights + at.gradient)
        return as_table(
            penalty.shrink(field, at.precision if field.ndim == 2 else at.precision[:, 0])
        )

    def gradient(at: _Round, weights: Table) -> Table:
        return at.gradient + at.precision * (weights - shrunk(at, weights))

    def score(at: _Round, z: Table) -> Table:
        mean = as_array(z - at.variance * at.score)
        return as_table(splitting.score(mean, at.variance))

    def step(carry: tuple[_Round, Array, Array]) -> tuple[_Round, Array, Array]:
        at, _, count = carry
        weights, z = at.weights, times(values, at.weights)
        slope = gradient(at, weights) - times(jnp.conj(values.T), score(at, z))
        outer = _jacobians(lambda z: _PROXIMAL / variance * z - score(at, z), z)
        inner = _jacobians(lambda w: _PROXIMAL * loose * w + gradient(at, w), weights)
        direction = -_solve(values, outer, inner, slope)
        image = times(values, direction)

        def rises(length: Array) -> Array:
            pull = jnp.sum(score(at, z + length * image) * image)
            return jnp.sum(gradient(at, weights + length * direction) * direction) > pull

        length = _exact_line_search(rises)
        # A full step has met no kink, and so has all but reached the minimum.
        falls = -length * jnp.sum(slope * direction) > 1e-16 * jnp.abs(z * at.score).sum()
        goes_on = falls & (length < 0.99) & (count < _MOST_STEPS)
        return at._replace(weights=weights + length * direction), goes_on, count + 1

    def advance(_: Array, at: _Round) -> _Round:
        at = lax.while_loop(lambda carry: carry[1], step, (at, jnp.array(True), jnp.int32(1)))[0]
        # A tight envelope holds an entry at a kink. Elsewhere it would only add rounding error.
        freedom = (
            _jacobians(partial(shrunk, at), at.weights).diagonal(0, 1, 2).min(1, keepdims=True)
        )
        growth = jnp.where(freedom < 0.99, 10, jnp.where(freedom > 0.9999, 0.1, 1))
        return _Round(
            at.weights,
            gradient(at, at.weights),
            score(at, times(values, at.weights)),
            jnp.clip(growth * at.precision, loose, _STIFFEST * tight),
            jnp.maximum(at.variance / 3, variance / _STIFFEST),
        )

    given = state.estimate, cavity.gradient, cavity.score
    weights, pull, answer = map(as_table, given)
    found = lax.fori_loop(0, _ROUNDS, advance, _Round(weights, pull, answer, loose, variance))
    ends = shrunk(found._replace(precision=tight), found.weights), found.gradient, found.score
    estimate, pull, answer = map(as_array, ends)
    # With no precisions, splitting takes its usual ones. Those with which it stalled are extreme.
    blank = replace(cavity, precision=0 * cavity.precision, variance=0 * cavity.variance)
    better = WarmStart(estimate, replace(blank, gradient=pull, score=answer))
    new, old = (splitting.objective(x) for x in (estimate, state.estimate))
    return select(new <= old + 1e-7 * jnp.abs(old), better, WarmStart(state.estimate, cavity))


def _jacobians(function: Callable[[Table], Table], x: Table) -> Float[Array, "rows q q"]:
    """Return the q×q Jacobian of each row, for a `function` that acts on each row by itself."""
    return jax.jacfwd(lambda shift: function(x + shift[None]))(jnp.zeros(x.shape[1]))


def _solve(matrix: Array, outer: Array, inner: Array, target: Table) -> Table:
    """Divide `target` by Aᵀ `outer` A + `inner`, by a QR factorisation of that sum's root."""
    outer, inner = (jax.vmap(matrix_root)(blocks) for blocks in (outer, inner))
    parts = [(matrix.real, outer), (jnp.eye(len(inner)), inner)]
    blocks = [left[:, None, :, None] * right[:, :, None] for left, right in parts]
    if jnp.iscomplexobj(matrix):  # The imaginary part turns each pair by a right angle.
        turned = jnp.stack([outer[..., 1], -outer[..., 0]], -1)
        blocks[0] += matrix.imag[:, None, :, None] * turned[:, :, None]
    stacked = jnp.concatenate(blocks)
    upper = jnp.linalg.qr(stacked.reshape(-1, target.size), "r")
    return cho_solve((upper, False), target.ravel()).reshape(target.shape)


def _exact_line_search(rises: Callable[[Array], Array]) -> Array:
    """Return the least step length, up to 1, at which the objective `rises`, by bisection."""

    def halve(count: Array, logarithm: Array) -> Array:
        change = 16 * 0.5 ** count.astype(float)
        return logarithm + jnp.where(rises(jnp.exp(logarithm)), -change, change)

    return jnp.exp(lax.fori_loop(0, _BISECTIONS, halve, jnp.array(-32.0)))
