"""These functions judge a quadrature cell from its nodes: its error, and what may hide in it.

A cell is an interval with a Gauss-Legendre rule. A switch is an intermediate value of the user's
log-density f whose zeros mark peaks, kinks and jumps (see `switches`). Arrays have the cells on
their last axis. Small reductions are written as matrix products, which XLA vectorises on a CPU.
"""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float
from numpy.polynomial import legendre

from gamp_jax._utils.numerics import any_in_batch, contract

ORDER = 16
"""A cell's Gauss-Legendre rule has this many nodes."""
FINEST = 1e-30
"""No distance below this is resolved, even next to 0."""
_SECANT_STEPS = 8
"""The search for a switch's zero gives up after this many steps."""

_NODES = legendre.leggauss(ORDER)[0]
PLACES = np.concatenate([[0], (_NODES + 1) / 2, [1]])
"""A cell is examined at these shares of its width: at both ends and at the rule's nodes."""
_AROUND = np.pad(PLACES, 1, "edge")
_SPREAD = np.column_stack([1 - _AROUND, _AROUND, np.zeros((ORDER + 4, 4))])
"""This matrix maps a cell's two ends, two outward steps and two inward steps to its points."""
_SPREAD[[0, -1, 1, -2], [2, 3, 4, 5]] = -1, 1, 1, -1
_COEFFICIENTS = np.linalg.inv(legendre.legvander(_NODES, ORDER - 1))
"""This matrix maps the values at the nodes to the coefficients of their Legendre series."""
_RESIDUALS = np.zeros((4, ORDER + 2))
"""This matrix maps the values at the `PLACES` to the four errors that `residuals` returns."""
_RESIDUALS[:2, 1:-1] = _COEFFICIENTS[-2:]
_RESIDUALS[2:, 1:-1] = -legendre.legvander([-1, 1], ORDER - 1) @ _COEFFICIENTS
_RESIDUALS[2, 0] = _RESIDUALS[3, -1] = 1
_RESIDUALS[2:] *= 2 * PLACES[1]


def resolution(origin: Array, offset: Array) -> Array:
    """Return the distance that a few floats span at x = `origin` + `offset`."""
    size = jnp.maximum(jnp.abs(origin + offset), jnp.abs(offset))
    return 2 * jnp.finfo(offset.dtype).eps * size + FINEST


def points_around(origin: Array, low: Array, high: Array) -> Float[Array, "points cells"]:
    """Return the `PLACES` of each cell from `low` to `high`, and a point just beyond each end.

    The ends themselves are taken just inside, since the function may jump at them. All are offsets
    from `origin`.
    """
    steps = resolution(origin, low), resolution(origin, high)
    inward = (jnp.minimum(step, (high - low) / 512) for step in steps)
    return contract(jnp.asarray(_SPREAD, low.dtype), stacked(low, high, *steps, *inward))


def residuals(values: Array) -> Float[Array, "4 cells"]:
    """Return four measures of the rule's error, from the integrand's `values` at the `PLACES`.

    They are the sizes of the two highest Legendre coefficients, and the mass that the rule may miss
    at each of the two ends.
    """
    return jnp.abs(contract(jnp.asarray(_RESIDUALS, values.dtype), values))


def stacked(*rows: Array) -> Array:
    """Return `jnp.stack(rows)`, computed in a form that XLA vectorises on a CPU."""
    stacked, index = jnp.zeros((len(rows), 1), rows[0].dtype), np.arange(len(rows))[:, None]
    for place, row in enumerate(rows):
        stacked = jnp.where(index == place, row[None], stacked)
    return stacked


def column(values: np.ndarray, dtype: np.dtype) -> Array:
    """Return the vector `values` as an array of shape [len(values), 1] and of this `dtype`."""
    return jnp.asarray(values[:, None], dtype)


def trusted(switches: Array, is_buried: Array) -> Array:
    """Return the `switches`, [count, places, cells], with zeros for those that are only noise.

    Such a switch turns more than twice across a cell that `is_buried`, which means that the cell's
    mass is negligible whatever the switch does.
    """
    rises = switches[:, 1:] > switches[:, :-1]
    turns = (rises[:, 1:] != rises[:, :-1]).astype(np.float32)
    turns = contract(turns, jnp.ones(ORDER, np.float32), (1, 0))[:, None]
    return jnp.where((turns > 2) & is_buried[None, None], 0, switches)


def crossings(switches: Array) -> Array:
    """Return whether each switch changes sign between each point of a cell and the next."""
    left, right = switches[:, :-1], switches[:, 1:]
    return (left < 0) & (right > 0) | (left > 0) & (right < 0)


def dips(switches: Array) -> Array:
    """Return, for each node and cell, whether some switch may touch 0 beside the node.

    That is suspected where the switch's size has a local minimum, below a third of a neighbour's.
    """
    left, middle, right = (jnp.abs(switches[:, k : k + ORDER]) for k in range(3))
    is_least = (middle > 0) & (middle < left) & (middle <= right)
    return any_of(is_least & (3 * middle < jnp.maximum(left, right)))


def hidden_peaks(logs: Array, negligible: Array, noise: Array) -> Array:
    """Return, for each node and cell, whether a peak may rise unseen beside the node.

    `logs` is the integrand's logarithm at the `PLACES`, and `noise` is its rounding error. A peak
    counts if its logarithm may exceed both `negligible` and, by 4, that of the node and its
    neighbours.
    """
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
    """Return, for each gap between nodes, whether the nodes are too sparse to rule out mass in it.

    The test is that a parabola through the log-values `logs` may be off by more than 4 there,
    beyond their rounding error `noise`, and so reach above `negligible`.
    """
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
    """Return `flags.any(axis=0)`, computed as a product, which a CPU vectorises."""
    return contract(jnp.ones(len(flags), np.float32), flags.astype(np.float32)) > 0


def _highest_ranked(flags: Bool[Array, "places cells"], order: np.ndarray) -> Array:
    """Return, for each cell, the flagged place that comes last in `order`, or −1 if none is.

    Each place stands for one bit of a sum, whose top bit is the answer.
    """
    bits = contract(jnp.asarray(2 ** np.argsort(order), np.float32), flags.astype(np.float32))
    return jnp.asarray([-1, *order], np.int32)[32 - lax.clz(bits.astype(np.int32))]


def most_central(flags: Bool[Array, "places cells"]) -> Array:
    """Return the index of the flagged place nearest each cell's middle, or −1 for none."""
    distances = np.abs(np.arange(len(flags)) - (len(flags) - 1) / 2)
    return _highest_ranked(flags, np.argsort(-distances, kind="stable"))


def cuts_for_accuracy(is_high: Array, errors: Array) -> Array:
    """Return two places at which to cut each inaccurate cell, as shares of its width.

    They enclose the places that are flagged in `is_high`, if those span under 70% of the cell.
    Otherwise they lie near an end at which the `residuals` in `errors` show a singularity, or else
    in the middle.
    """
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
    """Close each `wanted` bracket on a switch's zero by secant steps, or leave it if they fail.

    `evaluate` gives the log-density and the switch, which has `values` at the bracket's ends. The
    first result is the new bracket. The second is the log-density just below the zero, at it, and
    just above it, or 0 where no zero was found. A zero is found once the switch changes sign within
    a few floats of it.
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
    """Return whether f stays near its chord across each cell, and shows no trace of a kink.

    `values` holds f at the `PLACES`, `span` is its range there, and `noise` its rounding error.
    """
    dtype = values.dtype
    bow = values - values[:1] - (values[-1:] - values[:1]) * column(PLACES, dtype)
    ripple = residuals(bow).max(axis=0)
    return (jnp.abs(bow).max(axis=0) < 0.25 + noise) & (ripple < 3e-4 * span + 4 * noise)
