"""The Onsager term is computed here, in three parts.

    slope = mean(∂f/∂x)     `message_and_slope`
    b = gain · slope        `onsager_coefficient`
    term = b · m            `onsager_term`

The slope comes from `jax.jvp`, or from a finite difference where the rule f is discontinuous.
"""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from gamp_jax._utils.numerics import any_in_batch, contract, divide, safe_sqrt
from gamp_jax.autodiff.discontinuities import discontinuous, hoisted, refused_if, without_gradient
from gamp_jax.engine.matrix_structure import AbstractSide, Structure
from gamp_jax.engine.rules import Rule, proven_regularity
from gamp_jax.engine.vertex import Rows

_WIDTH_EXPONENT = -0.2
"""A finite difference spans the noise's deviation times this power of the number of rows. That
balances its bias, of order width², against its variance, of order 1/(rows·width)."""
_MIDPOINTS = 32
"""The search for a jump integrates the derivative by the midpoint rule on this many points."""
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
"""Such a function maps a variable x and a value for `At.marker` to the rule's message."""


def onsager_term(earlier: Array, coefficient: Array, structure: Structure | None) -> Array:
    """Return the Onsager term b·m, which is subtracted from the product with the matrix.

    m is the message `earlier`, which the target sent to produce the variable that the rule read,
    and b is `coefficient`. With q columns b is a q×q matrix. With a structure there is a b_t for
    each of its terms, and the result is Σ_t L_t² m b_t.
    """
    if structure is None:
        return contract(earlier, coefficient, earlier.ndim - 1)
    return structure.target.combine(jax.vmap(lambda b: onsager_term(earlier, b, None))(coefficient))


def onsager_coefficient(slope: Array, gain: Array) -> Array:
    """Return the Onsager coefficient b = gain·mean(∂f/∂x), where that mean is `slope`.

    The `gain` is the variance of an entry of the matrix times the dimension of the edge's source.
    """
    return gain * slope


def message_and_slope(
    function: MarkedFunction,
    rule: Rule,
    x: Array,
    variance: Array,
    rows: Rows,
    signs: Array,
    side: AbstractSide | None = None,
) -> tuple[Array, Array]:
    """Return the message f(x) of a rule, and its slope: the mean over rows of ∂f/∂x.

    With columns, entry [j, k] of the slope is the mean of ∂f[k]/∂x[j]. For vectors it is a scalar.
    Probe j has the random `signs` in column j. That is exact for a row-wise rule, declared or not,
    and it is Hutchinson's estimate for a rule that mixes rows.

    Args:
        function: computes f, with all of the rule's other inputs held fixed.
        rule: supplies only its declarations, such as `rowwise` and `regularity`.
        x: is the variable that arrived on the reverse edge.
        variance: is that of the noise in `x`, and sets the width of finite differences.
        rows: weighs the mean.
        signs: holds ±1 for each row, from `probe_signs`. They must be fresh at each step.
        side: holds the source's covariances, on a structured edge. Each of them then weights the
            Jacobian, and the slope has a first axis of terms.
    """
    regularity = rule.regularity or proven_regularity(lambda x: function(x, None), x)

    def along(column: Array, deviation: Array) -> tuple[Array, Array]:
        probe = _Probe(function, x, rows, signs, column, side)
        width = lax.stop_gradient(deviation) * rows.size**_WIDTH_EXPONENT
        if regularity == "jumps":  # No derivative is taken, so the rule may be a black box.
            message, inputs = hoisted(lambda: function(x, None))
            return discontinuous(_DECLARED, message(inputs), inputs), probe.secant(width).mean
        mixes_rows = not rule.rowwise or (side is not None and side.mixes_rows)
        message, exact = probe.derivative(0.0, signed=mixes_rows)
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
    """Return a random ±1 for each row of `like`, independently for each number `draw`.

    The signs come from a hash that fuses into its reader. JAX's generator would be three loops for
    each rule, which on a large graph are half of what must be compiled.
    """
    words, rows = jax.random.key_data(key), lax.iota(np.uint32, len(like))
    bits = _mixed(_mixed(rows + words[0]) ^ (words[-1] + jnp.asarray(draw).astype(np.uint32)))
    return 1 - 2 * (bits >> 31).astype(like.real.dtype)


def _mixed(bits: Array) -> Array:
    """Scramble 32-bit words by the last step of MurmurHash3, where each bit flips half of all."""
    for shift, factor in (16, 0x85EBCA6B), (13, 0xC2B2AE35):
        bits = (bits ^ bits >> shift) * np.uint32(factor)
    return bits ^ bits >> 16


class _Slopes(NamedTuple):
    """A `_Slopes` holds the slopes of a rule along one probe, by row and on average."""

    each: Array
    """This holds the slope of every row, times the row's sign if the probe had signs."""
    mean: Array
    """This is the mean slope over the rows."""
    magnitude: Array
    """This is the mean absolute slope over the rows."""


class _Probe(eqx.Module):
    """A `_Probe` measures slopes of `function` along one line through `x`.

    The line has the direction `signs` ⊗ `column`. The other fields are as in `message_and_slope`.
    """

    function: MarkedFunction
    x: Array
    rows: Rows
    signs: Array
    column: Array
    side: AbstractSide | None = None

    @property
    def direction(self) -> Array:
        """The line has this direction, with the shape of `x`."""
        signs = self.signs.astype(self.x.dtype)
        return jnp.outer(signs, self.column) if self.column.ndim else signs * self.column

    def summarise(self, each: Array, signed: bool = True) -> _Slopes:
        """Average the rows' slopes `each`. If `signed`, they carry signs that must be removed."""
        if jnp.iscomplexobj(each):
            each = (each * jnp.conj(self.column)).real
        slopes = each if self.side is None else jnp.swapaxes(self.side.spread(each), 0, 1)
        mean = self.rows.gram(self.signs, slopes) if signed else self.rows.mean(slopes)
        return _Slopes(each, mean, self.rows.mean(jnp.abs(slopes)))

    def derivative(self, offset: Array | float, signed: bool = True) -> tuple[Array, _Slopes]:
        """Return the message and its exact slopes at the point `offset` along the line.

        Unless `signed`, all rows move the same way, which is enough for a row-wise rule.
        """
        x = self.x + offset * self.direction if isinstance(offset, jax.Array) else self.x
        direction = self.direction if signed else lax.broadcast(self.column, x.shape[:1])
        marker = jnp.ones((), self.signs.dtype)
        message, tangent = jax.jvp(self.function, (x, marker), (direction, marker))
        # This changes no value. It keeps XLA on CPU from pulling the whole derivative into the
        # sum that follows, where it would run one operation at a time.
        return message, self.summarise(jnp.where(jnp.isnan(tangent), jnp.nan, tangent), signed)

    def secant(self, width: Array) -> _Slopes:
        """Return the slopes of the secant from −`width` to +`width` along the line."""
        shift = width * self.direction
        rise = self.function(self.x + shift, None) - self.function(self.x - shift, None)
        return self.summarise(divide(rise, 2 * width))

    def jumps(self, deviation: Float[Array, ""]) -> tuple[Bool[Array, ""], Bool[Array, ""]]:
        """Say whether the rule is discontinuous on average, and whether it is in any one row.

        It is so if its secant across one noise `deviation` differs from its mean derivative there.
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
    """Return the value of `slope`, with the gradient of the finite difference `difference`.

    At a kink the slope is a step function, whose own derivative misses the step.
    """
    return slope


_with_gradient_of.defjvps(None, lambda tangent, *_: tangent)
