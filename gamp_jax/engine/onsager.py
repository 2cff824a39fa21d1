"""The mean derivative of a rule, from `jax.jvp`, corrected where the rule jumps."""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from gamp_jax._utils.numerics import any_in_batch, divide, safe_sqrt
from gamp_jax.autodiff.discontinuities import discontinuous, hoisted, refused_if, without_gradient
from gamp_jax.engine.rules import Rule, proven_regularity
from gamp_jax.engine.structure import AbstractSide, Full
from gamp_jax.engine.vertex import Rows

_MIDPOINTS = 32
_JUMP_SHARE = 0.02
"""A rule jumps if its derivative misses more than this share of its mean absolute slope."""
_ROW_SHARE = 0.3
"""A gradient is wrong if even one row jumps by this share of the steepest row's rise."""
_DECLARED = "it passes through a rule that jumps"
_UNDECLARED = (
    "A rule or denoiser jumps, and autodiff would miss the rows that cross the jump. Wrap it as "
    'gj.Rule(function, regularity="jumps"), and its gradient is taken by differences.'
)

MarkedFunction = Callable[[Array, Array | None], Array]
"""`(x, marker) -> message`, where the marker goes into `At.marker`."""


def message_and_slope(
    function: MarkedFunction,
    rule: Rule,
    x: Array,
    variance: Array,
    rows: Rows,
    signs: Array,
    side: AbstractSide | None = None,
) -> tuple[Array, Array]:
    """Return the message and the mean over rows of its Jacobian in `x`.

    Entry [j, k] of the slope is the mean of ∂message[k]/∂x[j]; for vectors it is a scalar.
    Probe j has the random `signs` in column j. That is exact for a row-wise rule, declared or
    not, and Hutchinson's estimate for a rule that mixes rows, so they must be fresh each step.
    On a structured edge the Jacobian is weighted by each covariance of `side`, along a first axis.
    """
    regularity = rule.regularity or proven_regularity(lambda x: function(x, None), x)

    def along(column: Array, deviation: Array) -> tuple[Array, Array]:
        probe = _Probe(function, x, rows, signs, column, side)
        width = lax.stop_gradient(deviation) * rows.size**-0.2
        if regularity == "jumps":  # No derivative is taken, so the rule may be a black box.
            message, inputs = hoisted(lambda: function(x, None))
            return discontinuous(_DECLARED, message(inputs), inputs), probe.secant(width).mean
        message, exact = probe.derivative(0.0, signed=not rule.rowwise or isinstance(side, Full))
        if regularity == "smooth":
            return message, exact.mean
        # Only a jump needs the full width. At a kink, half of it has a quarter of the bias.
        slope, secant = exact.mean, probe.secant(width if regularity is None else width / 2)
        # With no noise on `x` there is nothing to correct, and no scale for a difference.
        difference = jnp.where(deviation > 0, secant.mean, slope)
        if regularity is None:
            differs = jnp.any(jnp.abs(difference - slope) > _JUMP_SHARE / 2 * secant.magnitude)
            is_steep = jnp.abs(secant.each).max() > 2 * jnp.abs(exact.each).max()
            jumps, some_row_jumps = lax.cond(
                any_in_batch(differs | is_steep),
                lambda: without_gradient(lambda: probe.jumps(deviation)),
                lambda: (jnp.array(False), jnp.array(False)),
            )
            slope = jnp.where(differs & jumps, difference, slope)
            is_rough = differs & jumps | is_steep & some_row_jumps
            inputs = hoisted(lambda: function(x, None))[1]
            message = refused_if(_UNDECLARED, is_rough, message, inputs)
        return message, _with_gradient_of(slope, difference)

    if jnp.iscomplexobj(x):  # Half the trace of each entry's real 2×2 Jacobian.
        probe_both = jax.vmap(along, (0, None), (None, 0))
        message, slopes = probe_both(jnp.array([1, 1j], x.dtype), safe_sqrt(variance))
        return message, slopes.mean(axis=0)
    if x.ndim == 1:
        return along(jnp.ones((), x.dtype), safe_sqrt(variance))
    columns = jnp.eye(x.shape[1], dtype=x.dtype)
    probe_all = jax.vmap(along, out_axes=(None, int(side is not None)))
    message, slope = probe_all(columns, safe_sqrt(jnp.diagonal(variance)))
    return message, (slope + slope.mT) / 2 if rule.symmetric else slope


def probe_signs(key: Array, draw: Array | int, like: Array) -> Array:
    """A random sign for each row of `like`, fresh for each number `draw`.

    From a hash that fuses into its reader. JAX's generator would be three loops for each rule,
    which on a large graph are half of what must be compiled.
    """
    words, rows = jax.random.key_data(key), lax.iota(np.uint32, len(like))
    bits = _mixed(_mixed(rows + words[0]) ^ (words[-1] + jnp.asarray(draw).astype(np.uint32)))
    return 1 - 2 * (bits >> 31).astype(like.real.dtype)


def _mixed(bits: Array) -> Array:
    """The last step of MurmurHash3, in which each bit flips half of the others."""
    for shift, factor in (16, 0x85EBCA6B), (13, 0xC2B2AE35):
        bits = (bits ^ bits >> shift) * np.uint32(factor)
    return bits ^ bits >> 16


class _Slopes(NamedTuple):
    each: Array
    """Of every row, times its sign."""
    mean: Array
    magnitude: Array


class _Probe(eqx.Module):
    """Slopes of `function` along the line through `x` in the direction `signs` ⊗ `column`."""

    function: MarkedFunction
    x: Array
    rows: Rows
    signs: Array
    column: Array
    side: AbstractSide | None = None

    @property
    def direction(self) -> Array:
        signs = self.signs.astype(self.x.dtype)
        return jnp.outer(signs, self.column) if self.column.ndim else signs * self.column

    def summarise(self, each: Array, signed: bool = True) -> _Slopes:
        if jnp.iscomplexobj(each):
            each = (each * jnp.conj(self.column)).real
        slopes = each if self.side is None else jnp.swapaxes(self.side.spread(each), 0, 1)
        mean = self.rows.gram(self.signs, slopes) if signed else self.rows.mean(slopes)
        return _Slopes(each, mean, self.rows.mean(jnp.abs(slopes)))

    def derivative(self, offset: Array | float, signed: bool = True) -> tuple[Array, _Slopes]:
        """The message and its slopes, `offset` along the line."""
        x = self.x + offset * self.direction if isinstance(offset, jax.Array) else self.x
        direction = self.direction if signed else lax.broadcast(self.column, x.shape[:1])
        marker = jnp.ones((), self.signs.dtype)
        message, tangent = jax.jvp(self.function, (x, marker), (direction, marker))
        # This changes no value. It keeps XLA on CPU from pulling the whole derivative into the
        # sum that follows, where it would run one operation at a time.
        return message, self.summarise(jnp.where(jnp.isnan(tangent), jnp.nan, tangent), signed)

    def secant(self, width: Array) -> _Slopes:
        """The slopes between ∓`width`."""
        shift = width * self.direction
        rise = self.function(self.x + shift, None) - self.function(self.x - shift, None)
        return self.summarise(divide(rise, 2 * width))

    def jumps(self, deviation: Float[Array, ""]) -> tuple[Bool[Array, ""], Bool[Array, ""]]:
        """Whether the secant across one noise deviation differs from the mean derivative there:
        on average, and in some row.
        """
        secant = self.secant(deviation / 2)
        offsets = (jnp.arange(_MIDPOINTS, dtype=deviation.dtype) + 0.5) / _MIDPOINTS - 0.5

        def subtract(missed: Array, offset: Array) -> tuple[Array, None]:
            return missed - self.derivative(offset)[1].each / _MIDPOINTS, None

        missed = lax.scan(subtract, secant.each, deviation * offsets)[0]
        return (
            jnp.any(jnp.abs(self.summarise(missed).mean) > _JUMP_SHARE * secant.magnitude),
            jnp.abs(missed).max() > _ROW_SHARE * jnp.abs(secant.each).max(),
        )


@jax.custom_jvp
def _with_gradient_of(slope: Array, difference: Array) -> Array:
    """At a kink the slope is a step function, whose own derivative misses the step."""
    return slope


_with_gradient_of.defjvps(None, lambda tangent, *_: tangent)
