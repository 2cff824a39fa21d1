"""Vector AMP, ADMM and EP: one iteration, in which both factors meet an exact linear step.

Each side hands the linear step a point, a multiplier and a precision, and gets a cavity back.
VAMP (Schniter, Rangan and Fletcher) takes the precisions from the mean slopes, which plays the
part of the Onsager term, and expectation propagation from each entry's own slope. ADMM keeps them
equal on the way in and out, and all but fixed, and so converges on every convex problem. The signal
is in units u = x times its column's norm.
"""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from gamp_jax._utils import checks
from gamp_jax._utils.numerics import (
    by_row,
    complex_of,
    derivative_of_sum,
    divide,
    or_one,
    safe_sqrt,
    select,
    squared,
)
from gamp_jax.engine.onsager import message_and_slope, probe_signs
from gamp_jax.engine.rules import Rule
from gamp_jax.engine.vertex import At, Rows, Vertex
from gamp_jax.factors.base import (
    AbstractChannel,
    AbstractInput,
    AbstractLoss,
    AbstractPenalty,
    AbstractPrior,
)
from gamp_jax.models.base import Problem
from gamp_jax.models.glm import GLM, OUTPUT, SIGNAL
from gamp_jax.models.readouts import Cavity, WarmStart
from gamp_jax.solvers.convex.gap_scale import typical
from gamp_jax.solvers.linear_step import AbstractLinearStep, Entrywise

_LEAST_SHARE = 1e-3
"""Of its cavity's precision, what an entry sends in EP in place of an unstable negative one."""


class Side(NamedTuple):
    """A factor's answer to the cavity N(`mean`, 1/`precision`)."""

    mean: Array
    precision: Array
    point: Array
    multiplier: Array
    """`precision` · (`mean` − `point`): for a penalty or a loss, its gradient at `point`."""
    slope: Array
    """The mean derivative of `point` in `mean`, and one less that."""


class Split(NamedTuple):
    signal: Side
    output: Side
    next_output: tuple[Array, Array]
    """The output's next cavity."""
    estimate: Array
    guess: Any


class Control(NamedTuple):
    damping: Any
    is_vamp: Any
    rebalancing: Any
    """For ADMM, how far the precisions move after the stretch, from 0 to 1."""
    taken: Any
    """The steps before this stretch."""
    is_polished: Any
    """Whether the method of multipliers has run."""

    @classmethod
    def of(
        cls, damping: Any, is_vamp: bool, rebalancing: float, taken: int, is_polished: bool = False
    ) -> "Control":
        """As arrays, so that a new setting does not compile again."""
        damping = checks.real_array("damping", damping)
        settings = is_vamp, rebalancing, np.int32(taken), is_polished
        return cls(damping, *map(np.array, settings))


class Splitting(eqx.Module):
    model: GLM
    y: Array
    truth: Array | None
    spectrum: AbstractLinearStep
    key: Array
    """For a random start, and for the probes of a denoiser's trace."""

    @classmethod
    def of(
        cls, problem: Problem, spectrum: AbstractLinearStep, key: Array | None = None
    ) -> "Splitting":
        model: Any = problem.model
        y, key = problem.instance.data[OUTPUT], jax.random.key(0) if key is None else key
        return cls(model.unstructured(), y, problem.truth, spectrum, key)

    def begin(self, start: WarmStart | None) -> Split:
        spectrum, student = self.spectrum, self.model.source().student
        shape, dtype = (len(spectrum.norms), *self.model.row_shape), spectrum.norms.dtype
        estimate = jnp.zeros(shape, complex_of(dtype) if self.model.is_complex else dtype)
        per_row = jnp.sum(spectrum.norms**2) / jnp.maximum(spectrum.live_rows.sum(dtype=dtype), 1)
        if isinstance(student, AbstractPrior):
            mean, variance = student.moments()
            variance = jnp.mean(jnp.diag(jnp.atleast_2d(variance)))
            estimate += jax.lax.broadcast_to_rank(mean, len(shape))
            if getattr(self.model.output, "may_be_even", False):
                noise = jax.random.normal(self.key, shape, estimate.dtype)
                estimate += 0.3 * safe_sqrt(variance) * noise
            slope = jnp.asarray(1e-6, dtype)
            precision = slope / or_one(variance * self._columns.mean(spectrum.norms**2))
            output_precision = 1 / or_one(variance * per_row)
        else:
            slope, precision = jnp.zeros((), dtype), self._first_precision()
            output_precision = precision
        estimate = estimate if start is None else start.estimate
        u = by_row(spectrum.norms, estimate) * estimate
        z, multiplier = spectrum.times(u), jnp.zeros_like(u)
        mean = z
        if start is not None and (cavity := start.cavity) is not None:
            told, variance = cavity.levels()
            told = divide(told, spectrum.norms**2)
            if not self.is_entrywise:
                told, variance = self._columns.mean(told), jnp.mean(variance)
            output_precision = jnp.where(variance > 0, divide(1, variance), output_precision)
            precision = jnp.where(told > 0, told, precision)
            mean = z - cavity.score / output_precision
            multiplier = divide(cavity.gradient, by_row(spectrum.norms, u))
            slope = cavity.freedom if self.is_entrywise else jnp.mean(cavity.freedom)
        signal = self._side(
            u + multiplier / precision, precision, u, multiplier, (slope, 1 - slope)
        )
        output = self._side(mean, output_precision, z, 0 * z, (jnp.zeros((), dtype),) * 2)
        return Split(signal, output, (mean, output.precision), estimate, spectrum.first_guess(u, z))

    def step(self, state: Split, control: Control, count: Array) -> tuple[Split, Array]:
        """The next state, and how far the linear step and the factors still disagree."""
        spectrum = self.spectrum
        sides = state.signal, self._answer_output(*state.next_output)
        sizes = (
            jnp.sum(live, dtype=self.dtype) for live in (spectrum.norms > 0, spectrum.live_rows)
        )
        sent = tuple(
            side.precision * jnp.where(control.is_vamp, self._odds(side, size), 1)
            for side, size in zip(sides, sizes, strict=True)
        )
        u, z = (s.point - s.multiplier / p for s, p in zip(sides, sent, strict=True))
        (step, leftover, guess), extrinsic = spectrum.linear_step(
            u, z, (sent[0], sent[1]), state.guess
        )
        pairs = (u + step, -sent[0] * step), (z - leftover, sent[1] * leftover)
        lives = spectrum.norms > 0, spectrum.live_rows
        signal, output = (
            self._cavity(*parts, control, count)
            for parts in zip(sides, pairs, extrinsic, lives, strict=True)
        )
        noise = 1 / signal[1]
        if not isinstance(self.model.input, AbstractInput):
            # A function needs the noise that its input really has: its distance from the last
            # point, less that point's own error.
            moved = self._columns.power(signal[0] - u)
            error = jnp.sum(squared(z - spectrum.times(u))) / len(u)
            noise = jnp.maximum(moved - error, moved / 20) / (u.size // len(u))
        estimate, answer = self._answer_signal(*signal, noise, count)
        changes = [
            divide(rows.power(pair[0] - side.point), rows.power(side.point) + rows.power(side.mean))
            for rows, pair, side in zip((self._columns, self._rows), pairs, sides, strict=True)
        ]
        moved = self._columns.power(answer.point - sides[0].point)
        changes.append(divide(moved, moved + self._columns.power(answer.point)))
        change = jnp.sqrt(jax.lax.stop_gradient(jnp.max(jnp.stack(changes))))
        return Split(answer, sides[1], output, estimate, guess), change

    @property
    def is_entrywise(self) -> bool:
        return isinstance(self.spectrum, Entrywise)

    @property
    def dtype(self) -> Any:
        return self.spectrum.norms.dtype

    def view(self, state: Split, count: Array) -> dict[Vertex, At]:
        """Both vertices, as AMP would present them."""
        signal, output = state.signal, state.output
        norms = by_row(self.spectrum.norms, state.estimate)
        precision = signal.precision * self.spectrum.norms**2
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

    def cavity(self, state: Split) -> Cavity:
        view, norms = self.view(state, jnp.int32(1)), by_row(self.spectrum.norms, state.estimate)
        (field, precision), top = self.model.source().tilt(view[SIGNAL]), view[OUTPUT]
        answers = top.message[SIGNAL], norms * state.signal.multiplier, state.signal.slope[0]
        return Cavity(field, precision, top.x[SIGNAL], top.onsager[SIGNAL], *answers)

    def score(self, mean: Array, variance: Array) -> Array:
        """The output's, when all columns share one variance."""
        at = self._output_at(mean, self._square(variance))
        return self.model.output.message(self.y, mean, variance, at)

    def objective(self, estimate: Array) -> Array:
        """Of a convex model."""
        z = self.spectrum.times(by_row(self.spectrum.norms, estimate) * estimate)
        penalty, loss = self.model.objective_terms()
        return penalty.value(estimate).sum() + loss.value(self.y, z).sum()

    def is_wild(self, estimate: Array) -> Array:
        """Whether the objective is over twice that of the feasible point next to the origin."""
        penalty, _ = self.model.objective_terms()
        tame = penalty.shrink(jnp.zeros_like(estimate), jnp.ones((), self.dtype))
        new, old = jax.vmap(self.objective)(jax.lax.stop_gradient(jnp.stack([estimate, tame])))
        return new > old + jnp.abs(old)

    def rebalanced(self, first: Split, last: Split, control: Control) -> Split:
        """ADMM is quickest when a precision is the multiplier's progress over the point's."""
        if not self.model.is_convex:
            return last

        def rebalance(old: Side, new: Side) -> Side:
            dual, primal = (
                jnp.linalg.norm(jnp.ravel(x))
                for x in (new.multiplier - old.multiplier, new.point - old.point)
            )
            factor = jnp.clip(divide(dual, primal * new.precision), 1e-3, 1e3)
            precision = new.precision * jnp.where(factor > 1e-3, factor, 1) ** control.rebalancing
            return new._replace(mean=new.point + new.multiplier / precision, precision=precision)

        signal, output = rebalance(first.signal, last.signal), rebalance(first.output, last.output)
        new = last._replace(
            signal=signal, output=output, next_output=(output.mean, output.precision)
        )
        return select(control.rebalancing > 0, new, last)

    def _first_precision(self) -> Array:
        """Return a guess at the output's curvature. No outlier in y moves that of a loss."""
        y, output = self.y, self.model.output
        if not isinstance(output, AbstractLoss):
            return 1 / or_one(jnp.nanmean(squared(y)))
        if output.regularity == "smooth":
            return jnp.ones((), self.dtype)
        zeros = jnp.zeros((len(y), *self.model.row_shape), y.dtype)
        slopes = derivative_of_sum(partial(output.value, y), zeros)
        slope, size = (or_one(typical(jnp.abs(x).ravel(), xp=jnp)) for x in (slopes, y))
        return jax.lax.stop_gradient(slope / size)

    @property
    def _columns(self) -> Rows:
        return _live(self.spectrum.norms > 0, self.dtype)

    @property
    def _rows(self) -> Rows:
        return _live(self.spectrum.live_rows, self.dtype)

    def _side(
        self, mean: Array, precision: Array, point: Array, multiplier: Array, slopes: Any
    ) -> Side:
        shape = mean.shape if self.is_entrywise else ()
        precision, *slopes = (jnp.broadcast_to(x, shape) for x in (precision, *slopes))
        return Side(mean, precision, point, multiplier, jnp.stack(slopes))

    def _odds(self, side: Side, size: Array) -> Array:
        """The precision that a factor sends, over that which it got."""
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
        self, side: Side, pair: Any, extrinsic: Array, live: Array, control: Control, count: Array
    ) -> tuple[Array, Array]:
        """What the linear step tells a factor, damped."""
        (point, multiplier), old = pair, side.precision
        kept, limit = jnp.where(count == 0, 0, control.damping), jnp.finfo(self.dtype).max ** 0.45
        extrinsic = jnp.clip(extrinsic, 1 / limit, limit)
        if self.model.is_convex:
            aim = jnp.where(control.is_vamp, extrinsic / old, 1)
            precision = old * aim ** (1 - kept)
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
        source, norms = self.model.source(), by_row(self.spectrum.norms, mean)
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
        self, function: Any, rule: Rule, x: Array, variance: Array, rows: Rows, count: Array
    ) -> tuple[Array, Array]:
        if self.is_entrywise:
            return jax.jvp(function, (x,), (jnp.ones_like(x),))
        signs = probe_signs(self.key, count, x)
        value, slope = message_and_slope(
            lambda x, _: function(x), rule, x, self._square(variance), rows, signs
        )
        return value, jnp.mean(jnp.diag(jnp.atleast_2d(slope)))

    def _output_at(self, mean: Array, variance: Array) -> At:
        return At.of_one(SIGNAL, mean, variance, variance, Rows(len(mean)), self.y)

    def _square(self, level: Array) -> Array:
        """With columns, `level` times the identity."""
        if (columns := self.model.column_count) is None:
            return level
        return jnp.tensordot(level, jnp.eye(columns, dtype=self.dtype), 0, precision="highest")


def _live(is_live: Array, dtype: Any) -> Rows:
    return Rows(len(is_live), divide(is_live.astype(dtype), is_live.mean(dtype=dtype)))
