"""Vector AMP, ADMM and EP: one iteration, in which both factors meet an exact linear step.

Each side hands the linear step a point, a multiplier and a precision, and gets a cavity back.
VAMP (Schniter, Rangan and Fletcher) takes the precisions from the mean slopes, which plays the
part of the Onsager term, and expectation propagation from each entry's own slope. ADMM keeps them
equal on the way in and out, and all but fixed, and so converges on every convex problem. The signal
is in units u = x times its column's norm.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array

from gamp_jax._utils.numerics import (
    by_row,
    complex_of,
    divide,
    or_one,
    safe_sqrt,
    squared,
)
from gamp_jax.engine.onsager import message_and_slope, probe_signs
from gamp_jax.engine.rules import Rule
from gamp_jax.engine.vertex import At, Rows, Vertex
from gamp_jax.factors.base import (
    AbstractChannel,
    AbstractInput,
    AbstractPenalty,
    AbstractPrior,
)
from gamp_jax.models.base import Problem
from gamp_jax.models.glm import GLM, OUTPUT, SIGNAL
from gamp_jax.models.readouts import Cavity, WarmStart
from gamp_jax.solvers.glms import glm_of, typical_curvature
from gamp_jax.solvers.linear_step import AbstractLinearStep, Pair

_LEAST_SHARE = 1e-3
"""In EP an entry sends this share of its cavity's precision in place of a negative precision."""


class Side(NamedTuple):
    """A `Side` holds one factor's answer to its cavity, the Gaussian N(`mean`, 1/`precision`)."""

    mean: Array
    precision: Array
    point: Array
    """This is the factor's estimate: a posterior mean, or the result of a proximal step."""
    multiplier: Array
    """This is `precision` · (`mean` − `point`): for a penalty or a loss, its slope at `point`."""
    slope: Array
    """These are the mean derivative α of `point` in `mean`, and 1 − α."""


class SplitState(NamedTuple):
    """A `SplitState` holds both factors' last answers, and all else that the next step needs."""

    signal: Side
    output: Side
    next_output: tuple[Array, Array]
    """These are the mean and the precision of the output's next cavity."""
    estimate: Array
    guess: Array | None
    """Conjugate gradients start their next solve from this vector."""
    step: Array
    """This is the number of steps taken."""
    is_cold: Array
    """This is true until there is an earlier cavity, with which damping could mix the new one."""
    change: Array
    """This is how far, relatively, the linear step and the factors still disagree."""


class Splitting(eqx.Module):
    """`Splitting` is the iteration on one right-hand side: all that stays the same during a run."""

    model: GLM
    y: Array
    truth: Array | None
    linear_step: AbstractLinearStep
    key: Array
    """This key draws a random start, and the probes of a denoiser's trace."""
    matches_moments: bool = eqx.field(static=True)
    """This is true for VAMP and EP, whose precisions follow the slopes, and false for ADMM."""

    @classmethod
    def of(
        cls,
        problem: Problem,
        linear_step: AbstractLinearStep,
        key: Array | None,
        matches_moments: bool,
    ) -> "Splitting":
        """Return the iteration for a GLM's problem with one right-hand side."""
        model, y = glm_of(problem).unstructured(), problem.instance.data[OUTPUT]
        key = jax.random.key(0) if key is None else key
        return cls(model, y, problem.truth, linear_step, key, matches_moments)

    def begin(self, start: WarmStart | None) -> SplitState:
        """Return the state before the first step: at the prior's mean, at 0, or at `start`."""
        linear, student = self.linear_step, self.model.source().student
        shape, dtype = (len(linear.norms), *self.model.row_shape), linear.norms.dtype
        estimate = jnp.zeros(shape, complex_of(dtype) if self.model.is_complex else dtype)
        per_row = jnp.sum(linear.norms**2) / jnp.maximum(linear.live_rows.sum(dtype=dtype), 1)
        if isinstance(student, AbstractPrior):
            mean, variance = student.moments()
            variance = jnp.mean(jnp.diag(jnp.atleast_2d(variance)))
            estimate += jax.lax.broadcast_to_rank(mean, len(shape))
            if isinstance(self.model.output, AbstractChannel) and self.model.output.may_be_even:
                noise = jax.random.normal(self.key, shape, estimate.dtype)
                estimate += 0.3 * safe_sqrt(variance) * noise
            slope = jnp.asarray(1e-6, dtype)
            precision = slope / or_one(variance * self._columns.mean(linear.norms**2))
            output_precision = 1 / or_one(variance * per_row)
        else:
            slope, precision = jnp.zeros((), dtype), typical_curvature(self.model, self.y)
            output_precision = precision
        estimate = estimate if start is None else start.estimate
        u = by_row(linear.norms, estimate) * estimate
        z, multiplier = linear.times(u), jnp.zeros_like(u)
        mean = z
        if start is not None and (cavity := start.cavity) is not None:
            told, variance = cavity.levels()
            told = divide(told, linear.norms**2)
            if not self.is_entrywise:
                told, variance = self._columns.mean(told), jnp.mean(variance)
            output_precision = jnp.where(variance > 0, divide(1, variance), output_precision)
            precision = jnp.where(told > 0, told, precision)
            mean = z - cavity.score / output_precision
            multiplier = divide(cavity.gradient, by_row(linear.norms, u))
            slope = cavity.freedom if self.is_entrywise else jnp.mean(cavity.freedom)
        signal = self._side(
            u + multiplier / precision, precision, u, multiplier, (slope, 1 - slope)
        )
        zero = jnp.zeros((), dtype)
        output = self._side(mean, output_precision, z, 0 * z, (zero, zero))
        is_cold = jnp.array(start is None or start.cavity is None)
        counters = jnp.int32(0), is_cold, jnp.full((), jnp.inf, dtype)
        guess = linear.first_guess(u, z)
        return SplitState(signal, output, (mean, output.precision), estimate, guess, *counters)

    def step(self, state: SplitState, damping: Array | float) -> SplitState:
        """Return the state after the output's factor, the linear step and the signal's factor.

        Each new cavity keeps the share `damping` of the old one.
        """
        linear, kept = self.linear_step, jnp.where(state.is_cold, 0, damping).astype(self.dtype)
        sides = state.signal, self._answer_output(*state.next_output)
        sizes = (jnp.sum(live, dtype=self.dtype) for live in (linear.norms > 0, linear.live_rows))
        sent = tuple(
            side.precision * (self._odds(side, size) if self.matches_moments else 1)
            for side, size in zip(sides, sizes, strict=True)
        )
        u, z = (s.point - s.multiplier / p for s, p in zip(sides, sent, strict=True))
        (step, leftover, guess), extrinsic = linear.solve(u, z, (sent[0], sent[1]), state.guess)
        pairs = (u + step, -sent[0] * step), (z - leftover, sent[1] * leftover)
        lives = linear.norms > 0, linear.live_rows
        signal, output = (
            self._cavity(*parts, kept) for parts in zip(sides, pairs, extrinsic, lives, strict=True)
        )
        noise = 1 / signal[1]
        if not isinstance(self.model.input, AbstractInput):
            # A function needs the noise that its input really has: its distance from the last
            # point, less that point's own error.
            moved = self._columns.power(signal[0] - u)
            error = jnp.sum(squared(z - linear.times(u))) / len(u)
            noise = jnp.maximum(moved - error, moved / 20) / (u.size // len(u))
        estimate, answer = self._answer_signal(*signal, noise, state.step)
        changes = [
            divide(rows.power(pair[0] - side.point), rows.power(side.point) + rows.power(side.mean))
            for rows, pair, side in zip((self._columns, self._rows), pairs, sides, strict=True)
        ]
        moved = self._columns.power(answer.point - sides[0].point)
        changes.append(divide(moved, moved + self._columns.power(answer.point)))
        change = jnp.sqrt(jax.lax.stop_gradient(jnp.max(jnp.stack(changes))))
        counters = state.step + 1, jnp.array(False), change
        return SplitState(answer, sides[1], output, estimate, guess, *counters)

    @property
    def is_entrywise(self) -> bool:
        """Return whether every entry has a precision of its own, as in EP."""
        return self.linear_step.is_entrywise

    @property
    def dtype(self) -> np.dtype:
        """Return the real floating type of the steps, which is that of the linear step."""
        return self.linear_step.norms.dtype

    def view(self, state: SplitState) -> dict[Vertex, At]:
        """Return both vertices with the fields, Onsager coefficients and messages of AMP's form."""
        signal, output, count = state.signal, state.output, state.step
        norms = by_row(self.linear_step.norms, state.estimate)
        precision = signal.precision * self.linear_step.norms**2
        if state.estimate.ndim == 2 and not isinstance(self.model.input, AbstractPenalty):
            precision = precision[0]
        precision, variance = self._square(precision), self._square(1 / output.precision)
        field = signal.precision * norms * signal.mean
        expected = jnp.full(len(self.y), output.precision * output.slope[1])
        expected = self._rows.mean(expected) * (field.size // len(field))
        noise = precision * divide(self._rows.power(output.multiplier), expected)
        bottom = At.of_one(OUTPUT, field, -precision, noise, Rows(len(field)))
        top = self._output_at(output.mean, variance)
        return {
            SIGNAL: replace(bottom, message={OUTPUT: state.estimate}, truth=self.truth, step=count),
            OUTPUT: replace(top, message={SIGNAL: -output.multiplier}, step=count),
        }

    def cavity(self, state: SplitState) -> Cavity:
        """Return both factors' cavities and answers, for a duality gap or a warm start."""
        view, norms = self.view(state), by_row(self.linear_step.norms, state.estimate)
        (field, precision), top = self.model.source().tilt(view[SIGNAL]), view[OUTPUT]
        answers = top.message[SIGNAL], norms * state.signal.multiplier, state.signal.slope[0]
        return Cavity(field, precision, top.x[SIGNAL], top.onsager[SIGNAL], *answers)

    def score(self, mean: Array, variance: Array) -> Array:
        """Return the output's score g = (ẑ − ω)/V, where all columns share the variance V."""
        at = self._output_at(mean, self._square(variance))
        return self.model.output.message(self.y, mean, variance, at)

    def objective(self, estimate: Array) -> Array:
        """Return the objective Σ loss(y, A x) + penalty(x) of a convex model at x = `estimate`."""
        penalty, loss = self.model.objective_terms()
        z = self.linear_step.times(by_row(self.linear_step.norms, estimate) * estimate)
        return penalty.value(estimate).sum() + loss.value(self.y, z).sum()

    def is_wild(self, estimate: Array) -> Array:
        """Return whether the objective is over twice that at the proximal step from the origin."""
        tame = self.model.objective_terms()[0].shrink(
            jnp.zeros_like(estimate), jnp.ones((), self.dtype)
        )
        new, old = jax.vmap(self.objective)(jax.lax.stop_gradient(jnp.stack([estimate, tame])))
        return new > old + jnp.abs(old)

    @property
    def _columns(self) -> Rows:
        """Return the rows of the signal, weighted so that means leave out empty columns of A."""
        return _live(self.linear_step.norms > 0, self.dtype)

    @property
    def _rows(self) -> Rows:
        """Return the rows of the output, weighted so that means leave out empty rows of A."""
        return _live(self.linear_step.live_rows, self.dtype)

    def _side(
        self, mean: Array, precision: Array, point: Array, multiplier: Array, slopes: Pair
    ) -> Side:
        """Return a `Side` whose precision and slopes are shared, or for EP one for each entry."""
        shape = mean.shape if self.is_entrywise else ()
        precision, *both = (jnp.broadcast_to(x, shape) for x in (precision, *slopes))
        return Side(mean, precision, point, multiplier, jnp.stack(both))

    def _odds(self, side: Side, size: Array) -> Array:
        """Return (1 − α)/α for a factor's slope α: the precision that it sends, over that it got.

        Both terms have floors, which depend on the number `size` of the factor's entries.
        """
        least = 0.5 / jnp.maximum(size, 1)
        is_sharp = isinstance(self.model.input, AbstractPrior) and isinstance(
            self.model.output, AbstractChannel
        )
        if self.is_entrywise:
            share = jnp.maximum(side.slope[1], jnp.minimum(-side.slope[1], _LEAST_SHARE))
            return jnp.maximum(share, 1e-10) / jnp.maximum(side.slope[0], 1e-10)
        sharpest = 100 * jnp.finfo(self.dtype).eps ** 2 if is_sharp else least
        return jnp.maximum(side.slope[1], least / 100 if is_sharp else least) / jnp.maximum(
            side.slope[0], sharpest
        )

    def _cavity(
        self, side: Side, pair: Pair, extrinsic: Array, live: Array, kept: Array
    ) -> tuple[Array, Array]:
        """Return the mean and the precision of a factor's next cavity, damped by the share `kept`.

        `pair` holds the linear step's point and multiplier, and `extrinsic` the precision that it
        adds. `live` marks the rows or columns of A that are not empty.
        """
        (point, multiplier), old = pair, side.precision
        limit = jnp.finfo(self.dtype).max ** 0.45
        extrinsic = jnp.clip(extrinsic, 1 / limit, limit)
        if self.model.is_convex:
            aim = extrinsic / old
            precision = old * aim ** (1 - kept) if self.matches_moments else old
            point, multiplier = (
                point + kept * (side.point - point),
                multiplier - kept * (side.multiplier + multiplier),
            )
            mean = point - multiplier / precision
        else:
            precision = extrinsic + kept * (old - extrinsic)
            mean = point - multiplier / extrinsic
            mean += kept * old / precision * (side.mean - mean)
        if self.is_entrywise:  # An empty row's or column's own precision would drift without end.
            precision = jnp.where(live, precision, old)
        return jnp.where(by_row(live, mean), mean, 0), precision

    def _answer_signal(
        self, mean: Array, precision: Array, noise: Array, count: Array
    ) -> tuple[Array, Side]:
        """Return the estimate of the signal, and its factor's answer to a cavity.

        A denoiser that is a function gets the variance `noise`, and the number `count` of the step.
        """
        source, norms = self.model.source(), by_row(self.linear_step.norms, mean)
        student = source.student

        def estimate(mean: Array) -> Array:
            field, tilt = precision * norms * mean, precision * norms**2
            if isinstance(student, AbstractPenalty):
                return student.shrink(field, tilt)
            if isinstance(student, AbstractInput):
                return student.denoise(field, self._square(tilt[0, 0]) if mean.ndim == 2 else tilt)
            scale = divide(1, norms.ravel()[0])
            return source.denoised(scale * mean, self._square(scale * noise * scale), count)

        declared = source.rules()[SIGNAL, OUTPUT]
        point, slope = self._with_slope(
            lambda m: norms * estimate(m), declared, mean, noise, self._columns, count
        )
        side = Side(
            mean, precision, point, precision * (mean - point), jnp.stack([slope, 1 - slope])
        )
        return estimate(mean) if isinstance(student, AbstractInput) else divide(point, norms), side

    def _answer_output(self, mean: Array, precision: Array) -> Side:
        """Return the answer of the channel or the loss to the cavity N(`mean`, 1/`precision`)."""
        student, variance = self.model.output, 1 / precision
        if isinstance(student, AbstractChannel):
            at = self._output_at(mean, self._square(variance))
            variance = (
                jnp.maximum(variance, student.rounding(mean, at))
                if self.is_entrywise
                else student.usable_variance(mean, variance, at)
            )

        score = partial(self.score, variance=variance)
        declared = Rule(score, True, student.regularity)
        pull, slope = self._with_slope(score, declared, mean, variance, self._rows, jnp.int32(0))
        slopes = jnp.stack([1 + variance * slope, -variance * slope])
        if (noise := self.model.gaussian_noise) is not None:  # Exact, where the sum would cancel.
            slopes = jnp.stack([part / (noise + variance) for part in (noise, variance)])
        return Side(mean, 1 / variance, mean + variance * pull, -pull, slopes)

    def _with_slope(
        self,
        function: Callable[[Array], Array],
        rule: Rule,
        x: Array,
        variance: Array,
        rows: Rows,
        count: Array,
    ) -> tuple[Array, Array]:
        """Return f(x) and its slope mean(∂f[i, k]/∂x[i, k]), or for EP the slope of each entry.

        `rule` says how smooth f is, `variance` is that of the noise in `x`, the mean is over
        `rows`, and the step's number `count` seeds the probe of a trace.
        """
        if self.is_entrywise:
            return jax.jvp(function, (x,), (jnp.ones_like(x),))
        signs = probe_signs(self.key, count, x)
        value, slope = message_and_slope(
            lambda x, _: function(x), rule, x, self._square(variance), rows, signs
        )
        return value, jnp.mean(jnp.diag(jnp.atleast_2d(slope)))

    def _output_at(self, mean: Array, variance: Array) -> At:
        """Return the output vertex as a channel sees it, with the field N(`mean`, `variance`)."""
        return At.of_one(SIGNAL, mean, variance, variance, Rows(len(mean)), self.y)

    def _square(self, level: Array) -> Array:
        """Return `level` times the q×q identity if the signal has q columns, and else `level`."""
        if (columns := self.model.column_count) is None:
            return level
        return jnp.tensordot(level, jnp.eye(columns, dtype=self.dtype), 0, precision="highest")


def _live(is_live: Array, dtype: DTypeLike) -> Rows:
    """Return rows with weights under which a mean runs over only those marked `is_live`."""
    return Rows(len(is_live), divide(is_live.astype(dtype), is_live.mean(dtype=dtype)))
