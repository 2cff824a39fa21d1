"""A finite difference whose step comes from what the parameter moves, and not from its value.

Too short a step moves no row across a jump, or so few that the quotient is noise. Too long a step
leaves the range in which the result is linear. The right one changes the result by a few per cent,
and for most parameters the first guess does. Otherwise the run is repeated with other steps.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PyTree

from gamp_jax._utils.numerics import divide, select

Tree = TypeVar("Tree")

_MOST_TRIES = 20
FEWEST_ROWS = 100
"""A change that fewer rows than this could cause is mostly noise."""
_MOST_BEND = 0.25
"""A result is linear if the even part of its change is at most this share of the odd part."""


class Axis(NamedTuple):
    """An `Axis` describes one number among the parameters, along which a difference is taken."""

    value: Array
    scale: Array
    """This is a first guess at the size of a change that matters. At 0 the number is a constant."""
    below: Array
    """The number may move down by this much, and up by `above`."""
    above: Array
    least: Array
    """No step may be shorter than this."""


class Sizes(NamedTuple):
    """`Sizes` hold the mean magnitude of each of a run's results, by which a step is judged."""

    measured: Array
    recorded: Array
    """These are for the user's own records, which may be mere noise and so count for less."""


class _Search(NamedTuple):
    """A `_Search` holds the state of the search for a good `step` along one axis."""

    axis: Axis
    step: Array
    short: Array
    """This is the longest step that was too short."""
    long: Array
    """This is the shortest step that was too long."""
    last: tuple[Array, Array]
    """These are the previous step, and the relative change that it caused."""
    most: Array
    """The result saturates at this relative change."""
    has_bent: Array
    is_check: Array
    """This is True if `step` only has to confirm that the previous one was not saturated."""
    error: Array
    """This is a rough relative error of `slope`, which is the best derivative so far."""
    slope: PyTree
    tries: Array


def difference(
    run: Callable[[Array], tuple[Tree, Sizes]], centre: tuple[Tree, Sizes], axis: Axis, rows: int
) -> Tree:
    """Return the derivative of `run`'s first output at `axis.value`, by a finite difference.

    `run` maps the number to a result and its `Sizes`, and `centre` is what it gives at
    `axis.value`. The step is searched for, at two runs a try, until it changes the result linearly
    and by more than the noise of an average over this many `rows`.
    """
    dtype = axis.value.dtype
    # This change balances a difference's bias against the noise of the rows that it moves.
    share = 0.5 * rows**-0.2
    noise_floor = min(FEWEST_ROWS / rows, share / 2)

    def attempt(search: _Search) -> _Search:
        axis = search.axis
        points, step = _points(axis, search.step)
        runs, offsets = lax.map(run, points), points - axis.value
        slope, sizes = jax.tree.map(lambda x, c: _slope(x - c[None], offsets), runs, centre)
        is_finite = jnp.all(jnp.isfinite(runs[1].measured), axis=1)
        odd, even = (x.astype(dtype) for x in _changes(runs[1], centre[1], sizes, step, offsets))
        change = jnp.where(jnp.isfinite(odd + even), jnp.hypot(odd, even), jnp.inf)

        # Two very different steps with the same effect are both far too long, unless that effect
        # is so faint that they may have moved the same few rows.
        last_step, last_change = search.last
        gain = jnp.abs(jnp.log(change / last_change))
        is_stalled = jnp.abs(jnp.log(step / last_step)) > 1.9
        is_stalled &= gain < jnp.where(search.is_check, 0.5, 0.2)
        is_saturated = is_stalled & (change > 4 * noise_floor)
        is_confirmed = search.is_check & ~is_saturated
        most = jnp.where(is_saturated, jnp.minimum(change, search.most), search.most)
        effect, wanted = change / most, jnp.maximum(share / 2 * most, 1.5 * noise_floor)
        is_detected = (change >= noise_floor) & ((effect >= share / 8) | search.has_bent)
        is_bent = is_detected & (even > _MOST_BEND * odd + jnp.sqrt(noise_floor * change) / 2)
        is_excessive = is_saturated | (change > jnp.minimum(8 * wanted, most / 2))
        is_long, is_short = is_excessive | is_bent, ~is_excessive & ~is_detected
        long = jnp.where(is_saturated, jnp.minimum(step, last_step), step)
        long = jnp.where(is_long, jnp.minimum(long, search.long), search.long)
        short = jnp.where(is_short, step, jnp.where(is_saturated, 0, search.short))

        # Where nothing moves, the factors grow, so that a few of them cross the range of floats.
        growth = 1e3 ** jnp.minimum(search.tries + 1, 4).astype(dtype)
        factor = jnp.where((change > 0) & ~is_stalled, jnp.minimum(wanted / change, 1e3), growth)
        factor = jnp.where(is_long, jnp.minimum(factor, 1 / 3), factor)
        factor = jnp.where(is_long & (effect > 0.9), 1 / jnp.sqrt(growth), factor)
        new = jnp.minimum(factor * jnp.minimum(step, long), jnp.sqrt(jnp.finfo(dtype).max))
        is_between = (new > 1.2 * short) & (1.2 * new < long)
        new = jnp.where(is_between | (long == jnp.inf), new, jnp.sqrt(short) * jnp.sqrt(long))
        is_stuck = (long < 2 * short) | (jnp.abs(jnp.log(_points(axis, new)[1] / step)) < 0.1)
        # A weak effect can saturate evenly on both sides, and so pass for linear. That takes a
        # step that no range has bounded.
        is_good = ~(is_long | is_short)
        is_doubted = is_good & (most == 1) & ((axis.below == jnp.inf) | (last_change == 0))
        new = jnp.where(is_doubted, step / 8, new)
        is_done = is_confirmed | (is_good | is_stuck) & ~is_doubted

        # If only one side gives NaN, the parameter is near an end of a range that it never stated.
        is_edge = (offsets[0] * offsets[1] < 0) & (is_finite[0] != is_finite[1])
        rooms = jnp.where(is_edge & ~is_finite, 0, jnp.stack([axis.below, axis.above]))
        error = jnp.fmin(even / odd, 1) + jnp.minimum(jnp.sqrt(noise_floor / change), 2)
        error += jnp.where(is_excessive, 3 + jnp.minimum(effect, 10), 0)
        is_better = ((error < search.error) & ~is_stalled | is_saturated | is_good) & ~is_confirmed
        return _Search(
            axis._replace(below=rooms[0], above=rooms[1]),
            *select(is_edge, (step, search.short, search.long), (new, short, long)),
            (step, change),
            most,
            search.has_bent | is_bent & ~is_excessive,
            is_doubted,
            *select(is_better, (error, slope), (search.error, search.slope)),
            jnp.where(is_done & ~is_edge, _MOST_TRIES, search.tries + 1),
        )

    zero, one, far, unknown = (jnp.asarray(x, dtype) for x in (0, 1, jnp.inf, jnp.nan))
    is_needed = (axis.scale > 0) & jnp.all(jnp.isfinite(centre[1].measured))
    first = _Search(
        axis,
        share * axis.scale,
        zero,
        far,
        (unknown, unknown),
        one,
        jnp.array(False),
        jnp.array(False),
        far,
        jax.tree.map(lambda x: 0 * x, centre[0]),  # A run that diverged keeps its NaN.
        jnp.where(is_needed, 0, jnp.int32(_MOST_TRIES)),
    )
    return lax.while_loop(lambda search: search.tries < _MOST_TRIES, attempt, first).slope


def _points(axis: Axis, step: Array) -> tuple[Array, Array]:
    """Return the two points at which to run, and the step, adjusted to fit the axis's range.

    They lie one step to either side, or where there is no room, one and two steps to one side.
    """
    step = jnp.maximum(
        jnp.maximum(step, axis.least), jnp.finfo(step.dtype).eps * jnp.abs(axis.value)
    )
    is_central = step <= jnp.minimum(axis.below, axis.above) / 2
    step = jnp.minimum(step, jnp.maximum(axis.below, axis.above) / 2.5)
    onward = jnp.where(axis.above >= axis.below, step, -step)
    offsets = jnp.where(is_central, jnp.stack([-step, step]), jnp.stack([onward, 2 * onward]))
    return axis.value + offsets, step


def _slope(rises: Array, offsets: Array) -> Array:
    """Return the slope at 0 of the parabola through the origin and two points (offset, rise)."""
    first, second = offsets.astype(rises.dtype)
    quotients = rises[0] / first, rises[1] / second
    return quotients[0] + (quotients[0] - quotients[1]) * (first / (second - first))


def _changes(
    runs: Sizes, centre: Sizes, slopes: Sizes, step: Array, offsets: Array
) -> tuple[Array, Array]:
    """Return the linear and the quadratic part of the results' relative change over one step.

    Each is the largest over the results. `runs` holds the sizes at the two `offsets`, `centre`
    those at 0, and `slopes` their derivatives there.
    """

    def of(sizes: Array, middle: Array, slope: Array, least: float) -> Array:
        linear = slope * offsets[0].astype(slope.dtype)
        parts = jnp.stack([slope * step.astype(slope.dtype), sizes[0] - middle - linear])
        unit = jnp.maximum(jnp.where(middle > 0, middle, sizes.max(axis=0)), least)
        return jnp.abs(divide(parts, unit[None])).max(axis=1, initial=0)

    measured = of(runs.measured, centre.measured, slopes.measured, 0)
    alone, beside = (of(runs.recorded, centre.recorded, slopes.recorded, k) for k in (0, 1))
    odd, even = jnp.where(jnp.all(measured == 0), alone, jnp.fmax(measured, beside))
    return odd, even
