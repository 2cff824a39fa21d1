"""This module finds, by adaptive subdivision, the cells on which to integrate each posterior.

The integrand of a row is exp(f(y, x)) times a Gaussian tilt. The cells of all rows wait on one
stack and are examined in batches, so a row with many peaks does not slow a row with one. A cell
is split at a zero of one of the function's switches, around a peak that may hide between its
nodes, or because its rule is not accurate yet. Nothing here is differentiated.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from gamp_jax._utils.numerics import any_in_batch
from gamp_jax.factors import cells
from gamp_jax.factors.cells import FINEST, ORDER, PLACES, any_of, most_central, resolution, stacked
from gamp_jax.factors.switches import Switches

_CELLS_A_ROW, _SPARE_CELLS = 256, 4096
"""There is room for this many cells a row on average, and this many for rows that need more."""
_LEAST_BATCH = 32
"""Each round of the search examines at least this many cells at once."""
_FALL = 22
"""A cell is cut where its log-density has fallen this far from its highest node."""
FAILURES = (
    f"A derived factor's function has more detail than {_CELLS_A_ROW} quadrature cells a row can "
    "resolve: it has very many peaks or jumps across the range of its variable, or its values are "
    "mostly rounding error. Smooth or rescale it, or use float64.",
    "A derived factor's function has a peak that is narrower than the spacing of floats there, so "
    "its weight against the rest cannot be found. Widen it, or use float64.",
)
"""These messages name the two ways in which the search can fail."""

Evaluate = Callable[[Array, Array], tuple[Array, Switches]]
"""Such a function maps `(y, x)` to the log-density f and its switches."""


class Tilt(NamedTuple):
    """A `Tilt` multiplies each row's density by exp(`slope` t − `precision` t²/2).

    Here t = (x − `anchor`)/`unit`, which keeps the numbers near 1 at any scale of x.
    """

    anchor: Array
    unit: Array
    slope: Array
    precision: Array

    @property
    def origin(self) -> Array:
        """Return the point from which each row's cells are measured.

        It is 0, unless the tilt is narrow and far from 0. Then it is the anchor, which keeps
        digits.
        """
        is_far = jnp.abs(self.anchor) * jnp.sqrt(self.precision) > 16 * self.unit
        return jnp.where(is_far, self.anchor, 0)

    def log(self, t: Array) -> Array:
        """Return the logarithm of the tilt at `t`, which is [points, rows]."""
        return (self.slope[None] - self.precision[None] * t / 2) * t

    def scaled(self, offsets: Array) -> Array:
        """Convert offsets from the origin, [points, rows], to t."""
        return (offsets - (self.anchor - self.origin)[None]) / self.unit[None]

    def above(self, depth: Array) -> tuple[Array, Array]:
        """Return the two offsets from the origin between which the tilt's log is above −`depth`."""
        reach = jnp.abs(self.slope) + jnp.hypot(self.slope, jnp.sqrt(2 * self.precision * depth))
        near, far = 2 * depth / reach, reach / self.precision
        ends = jnp.where(self.slope[None] > 0, jnp.stack([-near, far]), jnp.stack([-far, near]))
        low, high = (self.anchor - self.origin)[None] + self.unit[None] * ends
        return low, high


class Cells(NamedTuple):
    """`Cells` lists the intervals that hold the posterior mass of a block of rows."""

    table: Float[Array, "room 3"]
    """Each line holds a cell's row, and its two ends as offsets from that row's origin."""
    filled: Int[Array, ""]
    """This many lines of the table are in use."""
    mode: Float[Array, " rows"]
    """This offset lies in the heaviest part of each row's posterior."""
    width: Float[Array, " rows"]
    """The heaviest part of each row's posterior is roughly this wide."""
    is_gentle: Bool[Array, " rows"]
    """A row is gentle if f is smooth and almost straight wherever the row has mass."""
    failures: Bool[Array, " 2"]
    """Each flag says whether that entry of `FAILURES` applies."""


class _Known(NamedTuple):
    """A `_Known` holds what the cells so far have shown of each row's integrand.

    All its fields but the places `mode` and `needles` are logarithms.
    """

    mass: Array
    """The integral is at least this large."""
    top: Array
    """This is the highest value of the integrand so far."""
    ceiling: Array
    """This is the highest value of f so far."""
    moment: Array
    """The second moment about the mode is at least this large."""
    rough_mass: Array
    """This is the mass of the heaviest cell on which f is not smooth and almost straight."""
    mode: Array
    needles: Float[Array, "rows 2"]
    """A needle is a peak that floats cannot resolve. These are the last one and minus the first."""


class _Search(NamedTuple):
    """A `_Search` holds the state of the subdivision between two rounds.

    `waiting` is the stack of cells to examine, with `height` lines in use. `kept` lists the
    accepted cells, with `filled` lines in use.
    """

    waiting: Array
    height: Array
    next: Array
    """This is the batch on top of `waiting`. Carrying it spares XLA a copy of the stack a round."""
    kept: Array
    filled: Array
    known: _Known
    rounds: Array


def widest(dtype: np.dtype) -> float:
    """Return the largest |x| at which mass is sought, whose square is still finite in `dtype`."""
    return 1e15 if jnp.finfo(dtype).bits < 64 else 1e30


def subdivide(
    evaluate: Evaluate, y: Array, tilt: Tilt, support: tuple[float, float], ceiling: Array
) -> Cells:
    """Return the cells on which Gauss-Legendre rules integrate exp(f(y, x)) times each row's tilt.

    `evaluate` gives f, x ranges over `support`, and `ceiling` is a guess at the highest value of f.
    """
    rows, dtype = len(y), y.dtype
    batch, room = max(rows, _LEAST_BATCH), _CELLS_A_ROW * rows + _SPARE_CELLS
    most_rounds = 4 * room // batch
    first = _first_cells(tilt, support)

    def goes_on(search: _Search) -> Array:
        has_room = (search.height < len(search.waiting)) & (search.filled < room)
        return (search.height > 0) & has_room & (search.rounds < most_rounds)

    def uppermost(waiting: Array, height: Array) -> Array:
        return lax.dynamic_slice_in_dim(waiting, jnp.maximum(height - batch, 0), batch)

    def examine(search: _Search) -> _Search:
        """Take a batch of cells off the stack, keep the accurate ones, and push others' parts."""
        height = jnp.where(goes_on(search), search.height, 0)
        start, table = jnp.maximum(height - batch, 0), search.next
        is_real = jnp.arange(batch, dtype=np.int32) < height - start
        # Rounding inside f can look like detail without end, so a long search asks for less.
        effort = search.rounds.astype(dtype) * (batch / (rows + _SPARE_CELLS / _CELLS_A_ROW))
        known, edges, splits, keeps = _examine(
            evaluate, y, tilt, search.known, table, is_real, jnp.minimum(effort / 64, 5)
        )
        parts = _table(table[:, 0], edges)
        is_part = jnp.concatenate([splits] * 3) & (parts[:, 2] > parts[:, 1])
        waiting, top = _appended(search.waiting, start, parts, is_part)
        kept, count = _appended(search.kept, search.filled, _table(table[:, 0], edges[::3]), keeps)
        top = jnp.where(height > 0, top, search.height)
        return _Search(waiting, top, uppermost(waiting, top), kept, count, known, search.rounds + 1)

    zero, nothing = jnp.int32(0), jnp.full(rows, -jnp.inf, dtype)
    waiting, height = _appended(
        jnp.zeros((64 * batch, 3), dtype), zero, first, first[:, 2] > first[:, 1]
    )
    ceilings, needles = jnp.full_like(y, ceiling), jnp.full((rows, 2), -jnp.inf, dtype)
    known = _Known(nothing, nothing, ceilings, nothing, nothing, tilt.anchor - tilt.origin, needles)
    kept = jnp.zeros((room, 3), dtype)
    search = _Search(waiting, height, uppermost(waiting, height), kept, zero, known, zero)
    search = lax.while_loop(lambda search: any_in_batch(goes_on(search)), examine, search)
    known, is_full = search.known, (search.height > 0) | (search.filled > room)
    grain, is_gentle = resolution(tilt.origin, known.mode), known.rough_mass < known.mass - 16
    width = jnp.fmax(jnp.exp(known.mass - known.top), resolution(0 * known.mode, known.mode))
    # A needle's weight does not matter if it is all that the row has.
    extent = jnp.maximum(known.needles[:, 0] - known.mode, known.needles[:, 1] + known.mode)
    is_alone = jnp.fmax(extent, jnp.exp((known.moment - known.mass) / 2)) < 100 * grain
    failures = jnp.stack([is_full, jnp.any((extent > -jnp.inf) & ~is_alone)])
    return Cells(search.kept, search.filled, known.mode, width, is_gentle, failures)


def _first_cells(tilt: Tilt, support: tuple[float, float]) -> Array:
    """Return the search's first stack, as a table of four cells for each row.

    Two cells span four deviations either side of the tilt's anchor. They lie on top of the two that
    reach on to the ends of the support.
    """
    origin, anchor, limit = tilt.origin, tilt.anchor - tilt.origin, widest(tilt.unit.dtype)
    low, high = (float(np.clip(end, -limit, limit)) - origin for end in support)
    reach = 4 * tilt.unit / jnp.sqrt(tilt.precision)
    edges = jnp.stack([low, anchor - reach, anchor, anchor + reach, high])
    edges = jnp.clip(edges, low[None], high[None])
    rows = jnp.arange(len(origin), dtype=origin.dtype)
    return jnp.concatenate([_table(rows, edges[k : k + 2]) for k in (0, 3, 1, 2)])


def _table(rows: Array, edges: Float[Array, "edges cells"]) -> Float[Array, "parts 3"]:
    """Return a line (row, low, high) for each interval between consecutive `edges` of each cell."""
    rows = jnp.concatenate([rows] * (len(edges) - 1))
    return jnp.stack([rows, edges[:-1].ravel(), edges[1:].ravel()], axis=1)


def _appended(table: Array, count: Array, new: Array, chosen: Array) -> tuple[Array, Array]:
    """Write the `chosen` lines of `new` after the first `count` of `table`.

    Return the table and its new count. Lines that do not fit are dropped, but counted.
    """
    ends = count + jnp.cumsum(chosen, dtype=np.int32)
    return table.at[jnp.where(chosen, ends - 1, len(table))].set(new, mode="drop"), ends[-1]


class _Batch(NamedTuple):
    """A `_Batch` holds cells and the values at their points, with the cells on the last axis."""

    row: Array
    low: Array
    high: Array
    grain: Array
    """A few floats span this distance within the cell."""
    points: Array
    values: Array
    """These are the values of f at the points."""
    logs: Array
    """These are the values of the whole integrand's logarithm, with the tilt."""
    switches: Switches
    """These are f's switches at the points, and also just outside each end of the cell."""

    @property
    def width(self) -> Array:
        """Return the width of each cell."""
        return self.high - self.low

    def point(self, index: Array) -> Array:
        """Return the point with this `index` in each cell. An index out of range gives an end."""
        return jnp.take_along_axis(self.points, jnp.clip(index, 0, ORDER + 1)[None], axis=0)[0]


class _Verdict(NamedTuple):
    """A `_Verdict` says how well the rule integrates each cell of a batch, going by its nodes."""

    is_accurate: Array
    matters: Array
    """A cell matters if its mass is not negligible."""
    negligible: Array
    """A mass whose logarithm is below this is too small to matter to the cell's row."""
    noise: Array
    """The integrand's logarithm has this rounding error."""
    cuts: Array
    """A cell that is not accurate is cut at these two shares of its width."""
    rough_mass: Array
    """This is roughly the cell's log-mass, or −∞ if f is smooth and almost straight on it."""


def _examine(
    evaluate: Evaluate,
    y: Array,
    tilt: Tilt,
    known: _Known,
    table: Array,
    is_real: Array,
    leniency: Array,
) -> tuple[_Known, Array, Array, Array]:
    """Evaluate the integrand on the cells in `table`, and decide what becomes of each.

    Return the updated `known`, four edges that cut each cell in three, which cells are to be split,
    and which are kept. Lines that are not `is_real` are padding. The tolerance is multiplied by 4
    to the power `leniency`.
    """
    row, eps = table[:, 0].astype(np.int32), jnp.finfo(table.dtype).eps
    y, tilt, mass, ceiling = jax.tree.map(lambda x: x[row], (y, tilt, known.mass, known.ceiling))

    def at(offsets: Array) -> tuple[Array, Switches]:
        values, switches = evaluate(y[None], tilt.origin[None] + offsets)
        return jnp.where(jnp.isfinite(values), values, -jnp.inf), switches

    # Where the tilt is lower than this, even a peak far above the ceiling would be negligible.
    reach = ceiling + jnp.log(tilt.unit) - jnp.log(tilt.precision) / 2 - mass + _depth(y.dtype)
    bounds = tilt.above(jnp.maximum(reach + 15 + 8 * eps * jnp.abs(mass), 50))
    low, high = jnp.fmax(table[:, 1], bounds[0]), jnp.fmin(table[:, 2], bounds[1])
    is_real &= high > low
    around = cells.points_around(tilt.origin, low, high)
    values, switches = at(around)
    points, values = around[1:-1], jnp.where(is_real[None], values[1:-1], -jnp.inf)
    logs = values + tilt.log(tilt.scaled(points))
    logs = jnp.where(jnp.isfinite(logs), logs, -jnp.inf)
    grain = jnp.maximum(resolution(tilt.origin, low), resolution(tilt.origin, high))
    batch = _Batch(row, low, high, grain, points, values, logs, switches)

    known, verdict = _weigh(batch, known, leniency)
    is_open, cuts, needles = _look_between(at, tilt, batch, verdict, is_real)
    is_divisible = high - low > 16 * eps * jnp.maximum(jnp.abs(low), jnp.abs(high)) + 16 * FINEST
    splits = is_real & is_divisible & (is_open | ~verdict.is_accurate)
    keeps = verdict.matters & ~splits
    known = known._replace(
        rough_mass=known.rough_mass.at[row].max(jnp.where(keeps, verdict.rough_mass, -jnp.inf)),
        needles=known.needles.at[row].max(needles),
    )
    # A cut at one of the two outermost points would only shave off a sliver.
    cuts = jnp.where(cuts >= points[-1:], high[None], cuts)
    cuts = jnp.where(cuts <= points[:1], low[None], cuts)
    is_inside = (cuts > low[None]) & (cuts < high[None])
    cuts = jnp.where(is_inside[:1] | is_inside[1:], cuts, (low + high)[None] / 2)
    return known, jnp.concatenate([low[None], cuts, high[None]]), splits, keeps


def _depth(dtype: np.dtype) -> int:
    """Return how far the log of a mass must be below that of its row's to be negligible."""
    return 20 if jnp.finfo(dtype).bits < 64 else 30


def _weigh(batch: _Batch, known: _Known, leniency: Array) -> tuple[_Known, _Verdict]:
    """Return `known` with the batch's masses added, and a verdict on each cell's accuracy.

    A cell's error is judged against the mass of its whole row. The tolerance is multiplied by 4 to
    the power `leniency`.
    """
    row, logs, width, dtype = batch.row, batch.logs, batch.width, batch.logs.dtype
    top = logs.max(axis=0)
    is_top, has_mass = logs == top[None], top > -jnp.inf
    heights = jnp.exp(logs - jnp.where(has_mass, top, 0)[None])
    scale = jnp.where(has_mass, top + jnp.log(width), -jnp.inf)

    # Between two nodes the integrand is taken to be at least the lower of them.
    floors = jnp.minimum(heights[1:], heights[:-1]) * cells.column(np.diff(PLACES), dtype)
    floor, highest = floors.max(axis=0), batch.point(most_central(is_top))
    least = jnp.minimum(resolution(0 * highest, highest) / width, 0.1) / 8
    middles = jnp.asarray((PLACES[1:] + PLACES[:-1]) / 2, dtype)
    mode = batch.low + width * middles[most_central(floors == floor[None])]
    mode = jnp.where(floor > least, mode, highest)
    mass = jnp.where(has_mass, scale + jnp.log(jnp.maximum(floor, least)), -jnp.inf)
    masses = known.mass.at[row].max(mass)
    level = masses[row]
    heaviest = jnp.where(has_mass & (mass == level), row, len(masses))
    modes = known.mode.at[heaviest].set(mode, mode="drop")
    distances = batch.points - modes[row][None]
    moment = scale + jnp.log((floors * distances[1:] ** 2).max(axis=0))
    known = known._replace(
        mass=masses,
        top=known.top.at[row].max(top),
        ceiling=known.ceiling.at[row].max(batch.values.max(axis=0)),
        moment=known.moment.at[row].max(jnp.where(has_mass, moment, -jnp.inf)),
        mode=modes,
    )

    # The variance must be right too, so mass far from the mode counts for more.
    spread = jnp.fmax(jnp.exp((known.moment[row] - level) / 2 + 3), FINEST)
    weighted = heights * (1 + jnp.minimum(jnp.abs(distances) / spread[None], 1e15) ** 2)
    errors = cells.residuals(weighted)
    error, peak = errors.max(axis=0), weighted[1:-1].max(axis=0)
    is_near = (logs > top[None] - 40) | is_top
    crest = batch.values.max(axis=0, initial=-jnp.inf, where=is_near)
    span = crest - batch.values.min(axis=0, initial=jnp.inf, where=is_near)
    noise = 2 * jnp.finfo(dtype).eps * (jnp.abs(crest) + jnp.abs(top) + 1)
    noise = jnp.where(has_mass, noise + span * jnp.minimum(batch.grain / width, 1), 0)
    # The residuals measure a kink's error. That of a smooth integrand is about their square.
    tolerance = (2e-4 if jnp.finfo(dtype).bits < 64 else 2e-6) * 4**leniency
    is_accurate = ~has_mass | (error <= tolerance * jnp.maximum(jnp.exp(level - scale), peak / 8))
    is_accurate |= (error < noise * peak) & (top - logs.min(axis=0) < 30 + 16 * noise)

    sides, negligible = batch.switches.rough > 0, level - _depth(dtype)
    is_rough = any_of(any_of(sides[:, 1:] != sides[:, :-1]))
    is_rough |= ~cells.is_straight(batch.values, span, noise)
    return known, _Verdict(
        is_accurate,
        has_mass & (scale + jnp.log(peak) >= negligible - 4 * noise),
        negligible,
        noise,
        cells.cuts_for_accuracy(logs >= (top - _FALL - 4 * noise)[None], errors),
        jnp.where(is_rough, scale, -jnp.inf),
    )


def _look_between(
    at: Callable[[Array], tuple[Array, Switches]],
    tilt: Tilt,
    batch: _Batch,
    verdict: _Verdict,
    is_real: Array,
) -> tuple[Array, Array, Array]:
    """Search the gaps between each cell's nodes for hidden peaks and for the zeros of switches.

    Return whether each cell must be split for that reason, the two places at which to cut it, and
    the place of any peak too narrow for floats, as in `_Known.needles`. `at` gives f and its
    switches at offsets from the origin.
    """
    logs, width = batch.logs, batch.width
    switches = jax.tree.map(lambda x: x[:, 1:-1], batch.switches)
    # Oscillations and rounding go on for ever, but cannot matter where a steep trend buries them.
    is_monotone = ~(any_of(logs[1:] < logs[:-1]) & any_of(logs[1:] > logs[:-1]))
    is_buried = (is_monotone | (verdict.noise > 1)) & ~verdict.matters & verdict.is_accurate
    searches = is_real & (width > 8 * batch.grain)
    is_aliased, skips = (
        any_of(any_of(jnp.abs(jnp.diff(x, axis=1)) > 1))
        for x in (switches.phases, switches.indices)
    )
    evidence = logs, verdict.negligible - jnp.log(width), verdict.noise
    suspects = cells.hidden_peaks(*evidence)
    suspects |= cells.dips(cells.trusted(switches.peaks, is_buried))
    suspect = jnp.maximum(most_central(suspects), most_central(cells.unresolved(*evidence)))
    suspect = jnp.where(searches, suspect, -1)
    is_open = (suspect >= 0) | searches & (is_aliased & ~is_buried | skips)
    cuts = batch.low[None] + width[None] * verdict.cuts
    cuts = jnp.where(suspect[None] < 0, cuts, stacked(*map(batch.point, (suspect, suspect + 2))))
    if not len(switches.crossing):
        return is_open, cuts, jnp.full((len(width), 2), -jnp.inf, width.dtype)

    crossings = cells.crossings(cells.trusted(switches.crossing, is_buried))
    gap, each = most_central(any_of(crossings)), np.arange(len(width))
    # In a cell of few floats, a zero at an end may seem to lie just inside.
    is_crossed = searches & (gap >= 0) & ((gap % ORDER > 0) | (width > 512 * batch.grain))
    which = crossings[:, gap, each].argmax(axis=0)

    def with_switch(offsets: Array) -> tuple[Array, Array]:
        values, found = at(offsets)
        return values, jnp.take_along_axis(found.crossing, which[None, None], axis=0)[0]

    bracket = stacked(batch.point(gap), batch.point(gap + 1))
    signs = switches.crossing[which, stacked(gap, gap + 1), each]
    zeros, near = cells.narrowed(with_switch, tilt.origin, bracket, signs, is_crossed)
    below, tip, above = near
    rise = tip - jnp.maximum(below, above) - 64 * jnp.finfo(tip.dtype).eps * jnp.abs(tip)
    mass = tip + rise + tilt.log(tilt.scaled(zeros[:1]))[0] + jnp.log(batch.grain)
    is_needle = is_crossed & (rise > 4) & (mass > verdict.negligible)
    needles = jnp.where(is_needle[None], stacked(zeros[0], -zeros[0]), -jnp.inf)
    return is_open | is_crossed, jnp.where(is_crossed[None], zeros, cuts), needles.T
