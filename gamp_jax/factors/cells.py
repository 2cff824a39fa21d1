"""What the values at a cell's nodes say about it: its error, and what may hide between them.

Arrays have the cells on their last axis. Small reductions are written as matrix products, which
XLA vectorises on a CPU.
"""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float
from numpy.polynomial import legendre

from gamp_jax._utils.numerics import any_in_batch, contract

ORDER = 16
"""The number of nodes of a cell's Gauss-Legendre rule."""
FINEST = 1e-30
"""No distance below this is resolved, even next to 0."""
_SECANT_STEPS = 8

_NODES = legendre.leggauss(ORDER)[0]
PLACES = np.concatenate([[0], (_NODES + 1) / 2, [1]])
"""Where a cell is examined, as shares of its width: at both ends and at the rule's nodes."""
_AROUND = np.pad(PLACES, 1, "edge")
_SPREAD = np.column_stack([1 - _AROUND, _AROUND, np.zeros((ORDER + 4, 4))])
"""It turns a cell's two ends, two outward steps and two inward steps into its points."""
_SPREAD[[0, -1, 1, -2], [2, 3, 4, 5]] = -1, 1, 1, -1
_COEFFICIENTS = np.linalg.inv(legendre.legvander(_NODES, ORDER - 1))
_RESIDUALS = np.zeros((4, ORDER + 2))
_RESIDUALS[:2, 1:-1] = _COEFFICIENTS[-2:]
_RESIDUALS[2:, 1:-1] = -legendre.legvander([-1, 1], ORDER - 1) @ _COEFFICIENTS
_RESIDUALS[2, 0] = _RESIDUALS[3, -1] = 1
_RESIDUALS[2:] *= 2 * PLACES[1]


def resolution(origin: Array, offset: Array) -> Array:
    """The distance of a few floats at x = `origin` + `offset`."""
    size = jnp.maximum(jnp.abs(origin + offset), jnp.abs(offset))
    return 2 * jnp.finfo(offset.dtype).eps * size + FINEST


def points_around(origin: Array, low: Array, high: Array) -> Float[Array, "points cells"]:
    """The cell's `PLACES`, between one more point just outside each end.

    The ends themselves are taken just inside, since the function may jump at them.
    """
    steps = resolution(origin, low), resolution(origin, high)
    inward = (jnp.minimum(step, (high - low) / 512) for step in steps)
    return contract(jnp.asarray(_SPREAD, low.dtype), stacked(low, high, *steps, *inward))


def residuals(values: Array) -> Float[Array, "4 cells"]:
    """The two highest Legendre coefficients, and the mass that the rule may miss at each end."""
    return jnp.abs(contract(jnp.asarray(_RESIDUALS, values.dtype), values))


def stacked(*rows: Array) -> Array:
    """`jnp.stack`, in a form that XLA vectorises on a CPU."""
    stacked, index = jnp.zeros((len(rows), 1), rows[0].dtype), np.arange(len(rows))[:, None]
    for place, row in enumerate(rows):
        stacked = jnp.where(index == place, row[None], stacked)
    return stacked


def column(values: np.ndarray, dtype: np.dtype) -> Array:
    """One constant for each place, ready to broadcast against the cells."""
    return jnp.asarray(values[:, None], dtype)


def trusted(switches: Array, is_buried: Array) -> Array:
    """The switches, with zeros for those that zigzag across a buried cell."""
    rises = switches[:, 1:] > switches[:, :-1]
    turns = (rises[:, 1:] != rises[:, :-1]).astype(np.float32)
    turns = contract(turns, jnp.ones(ORDER, np.float32), (1, 0))[:, None]
    return jnp.where((turns > 2) & is_buried[None, None], 0, switches)


def crossings(switches: Array) -> Array:
    """Whether each switch changes sign between each point and the next."""
    left, right = switches[:, :-1], switches[:, 1:]
    return (left < 0) & (right > 0) | (left > 0) & (right < 0)


def dips(switches: Array) -> Array:
    """Whether some switch comes so near 0 at each node that it may touch 0 beside it."""
    left, middle, right = (jnp.abs(switches[:, k : k + ORDER]) for k in range(3))
    is_least = (middle > 0) & (middle < left) & (middle <= right)
    return any_of(is_least & (3 * middle < jnp.maximum(left, right)))


def hidden_peaks(logs: Array, negligible: Array, noise: Array) -> Array:
    """Whether a peak that is not `negligible` may rise well above each node and its neighbours."""
    gaps = column(np.diff(PLACES), logs.dtype)
    left, middle, right = logs[:-2], logs[1:-1], logs[2:]
    rise, fall = (middle - left) / gaps[:-1], (middle - right) / gaps[1:]
    best = jnp.maximum(middle, jnp.maximum(left, right))
    # Beside the highest of three nodes, a concave function stays below both chords, extended.
    extended = jnp.maximum(rise * gaps[1:], fall * gaps[:-1])
    # Next to an end there is no chord beyond, so the parabola through the three is used.
    bend = (rise + fall) / (gaps[:-1] + gaps[1:])
    vertex = (rise / bend - gaps[:-1]) / 2
    is_outermost = np.isin(np.arange(ORDER), (0, ORDER - 1))[:, None]
    is_inside = is_outermost & (bend > 0) & (vertex > -gaps[:-1]) & (vertex < gaps[1:])
    excess = jnp.where(is_inside, 4 * (middle - best + bend * vertex**2), 0)
    excess = jnp.where((middle == best) & jnp.isfinite(extended), extended, excess)
    rounding = 16 * noise[None] + 64 * jnp.finfo(logs.dtype).eps * jnp.abs(middle)
    # Where f overflows at the first nodes already, nothing is known of the stretch before them.
    end = jnp.where(np.arange(ORDER)[:, None] == 0, left, right)
    is_blind = is_outermost & jnp.isfinite(end) & ~jnp.isfinite(bend) & (noise < 1)[None]
    is_high = (excess > 4 + rounding) & (best + excess > negligible[None])
    return is_high | is_blind


def unresolved(logs: Array, negligible: Array, noise: Array) -> Array:
    """Whether a parabola's error, from each node to the next, could hide mass that matters."""
    windows = np.lib.stride_tricks.sliding_window_view(PLACES, 4)
    gaps = windows[:, :, None] - windows[:, None] + np.eye(4)
    reach = (windows[:, 2] - windows[:, 1]) ** 2 * (windows[:, 3] - windows[:, 0]) / 4
    weights = reach[:, None] / gaps.prod(axis=2)  # Of the third divided difference.
    terms = [column(weights[:, k], logs.dtype) * logs[k : k + ORDER - 1] for k in range(4)]
    error = jnp.abs(sum(terms))
    rounding = 16 * noise[None] + 64 * jnp.finfo(logs.dtype).eps * sum(map(jnp.abs, terms))
    is_high = jnp.maximum(logs[1:-2], logs[2:-1]) + error > negligible[None]
    return (error > 4 + rounding) & is_high


def any_of(flags: Array) -> Array:
    """`any` along the first axis, as a product, which a CPU vectorises."""
    return contract(jnp.ones(len(flags), np.float32), flags.astype(np.float32)) > 0


def _highest_ranked(flags: Bool[Array, "places cells"], order: np.ndarray) -> Array:
    """The flagged place that comes last in `order`, or −1, from the top bit of a sum of bits."""
    bits = contract(jnp.asarray(2 ** np.argsort(order), np.float32), flags.astype(np.float32))
    return jnp.asarray([-1, *order], np.int32)[32 - lax.clz(bits.astype(np.int32))]


def most_central(flags: Bool[Array, "places cells"]) -> Array:
    """The flagged place nearest each cell's middle, or −1."""
    distances = np.abs(np.arange(len(flags)) - (len(flags) - 1) / 2)
    return _highest_ranked(flags, np.argsort(-distances, kind="stable"))


def cuts_for_accuracy(is_high: Array, errors: Array) -> Array:
    """Two cuts, as shares of the width: around the mass, near a singular end, or in the middle."""
    dtype = errors.dtype
    places, order = jnp.asarray(_AROUND, dtype), np.arange(ORDER + 2)
    start = places[_highest_ranked(is_high, order[::-1])]
    stop = places[_highest_ranked(is_high, order) + 2]
    share = jnp.where(stop - start < 0.01, jnp.asarray(1 / 16, dtype), 1 / 2)
    around = jnp.stack(
        [
            jnp.where(start > 0, start, share * stop),
            jnp.where(stop < 1, stop, 1 - share * (1 - start)),
        ]
    )
    is_singular = errors[2:] > errors[:2].max(axis=0, keepdims=True)
    near = column(np.array([1 / 64, 1 / 8]), dtype)
    cuts = jnp.where(is_singular[:1], near, jnp.where(is_singular[1:], 1 - near[::-1], 1 / 2))
    return jnp.where(((stop > start) & (stop - start < 0.7))[None], around, cuts)


def narrowed(
    evaluate: Callable[[Array], tuple[Array, Array]],
    origin: Array,
    bracket: Float[Array, "2 cells"],
    values: Float[Array, "2 cells"],
    wanted: Array,
) -> tuple[Array, Array]:
    """Close each `bracket` on a switch's zero by secant steps, or leave it if they fail.

    `evaluate` gives the log-density and the switch, which has `values` at the bracket's ends.
    The second result is the log-density just below the last guess, at it, and just above it.
    """

    def step(state: tuple[Array, ...]) -> tuple[Array, ...]:
        count, is_found, (old, new), (old_value, new_value), _ = state
        guess = new - new_value * ((new - old) / (new_value - old_value))
        guess = jnp.where(is_found, new, jnp.clip(guess, bracket[0], bracket[1]))
        near = resolution(origin, guess)
        logs, (below, value, above) = evaluate(stacked(guess - near, guess, guess + near))
        is_found |= jnp.sign(below) * jnp.sign(above) <= 0
        return count + 1, is_found, stacked(new, guess), stacked(new_value, value), logs

    is_reversed = (jnp.abs(values[0]) < jnp.abs(values[1]))[None]
    first = (jnp.where(is_reversed, x[::-1], x) for x in (bracket, values))
    _, is_found, (_, zero), _, logs = lax.while_loop(
        lambda state: (state[0] < _SECANT_STEPS) & any_in_batch(~state[1].all()),
        step,
        (jnp.int32(0), ~wanted, *first, jnp.zeros((3, len(wanted)), values.dtype)),
    )
    is_found &= (zero > bracket[0]) & (zero < bracket[1])
    return jnp.where(is_found[None], zero[None], bracket), jnp.where(is_found[None], logs, 0)


def is_straight(values: Array, span: Array, noise: Array) -> Array:
    """Whether f stays near its chord across a cell, and shows no trace of a kink."""
    dtype = values.dtype
    bow = values - values[:1] - (values[-1:] - values[:1]) * column(PLACES, dtype)
    ripple = residuals(bow).max(axis=0)
    return (jnp.abs(bow).max(axis=0) < 0.25 + noise) & (ripple < 3e-4 * span + 4 * noise)
