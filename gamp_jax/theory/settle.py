"""The fixed point that plain iteration of a map would reach, found in far fewer steps."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from gamp_jax._utils.numerics import add_to_diagonal, select

Map = Callable[[Float[Array, " n"]], Float[Array, " n"]]
_MOST_STEPS = 2000
_TRUST = 0.5
"""The longest extrapolation, in logarithmic coordinates. A map is convex over about this much."""
_PLAIN_STEPS = 600
_SHORT = 0.01
"""Plain iteration hands over to Newton's method once its steps are no longer than this."""


class Settled(NamedTuple):
    point: Float[Array, " n"]
    converged: Bool[Array, ""]
    """Whether the point is fixed. `spectral_radius` tells whether it is stable."""
    steps: Int[Array, ""]
    jacobian: Float[Array, "n n"]
    """The map's Jacobian at the point, by finite differences."""


def settle(
    update: Map,
    start: Array,
    low: Array | float,
    high: Array | float,
    tolerance: Any = None,
    blur: Callable[[Array], Array] | None = None,
    patience: int = _MOST_STEPS,
) -> Settled:
    """Follow `update` from `start`, within bounds, by Newton steps that keep to its basin.

    Close to a transition plain iteration crawls, and a plain Newton step is drawn to unstable
    fixed points too. Here a direction of steady growth is reflected, so the step leaves it, and no
    step extrapolates far enough to jump over a pair of fixed points. So a monotone map ends at a
    stable point. Another may end at one around which plain iteration oscillates.

    Where `blur(point)` is positive, it is the map's rounding error, and too large for a Jacobian.
    Steps are plain there, and end once they are shorter than that. Elsewhere the search gives up
    after `patience` steps.
    """
    precision = jnp.finfo(start.dtype).eps
    nudge, least = precision ** (1 / 3), 3 * precision**0.5
    tolerance = least if tolerance is None else jnp.maximum(tolerance, least)
    nudges = jnp.pad(nudge * jnp.eye(len(start), dtype=start.dtype), ((1, 0), (0, 0)))

    def advance(state: Settled) -> Settled:
        point = state.point
        images = jax.vmap(lambda x: jnp.clip(update(point + x), low, high))(nudges)
        gap, jacobian = images[0] - point, (images[1:] - images[:1]).T / nudge
        growth = (
            jacobian[0, 0]
            if len(point) == 1
            else jnp.linalg.eigvals(jnp.nan_to_num(jacobian)).real.max()
        )
        shift = jnp.clip(2 * growth - 1, 1, jnp.maximum(growth + 1, 1)) + 16 * precision
        # Far out on a logarithmic scale the map is all but linear.
        longest = jnp.maximum(jnp.maximum(_TRUST, jnp.abs(gap)), (jnp.abs(point) - 6) / 2)
        system = add_to_diagonal(-jacobian, shift)
        step = gap / system[0] if len(point) == 1 else jnp.linalg.solve(system, gap)
        if len(point) > 1:
            # Cutting a long step short would leave the quick directions uncorrected too.
            shorter = add_to_diagonal(system, jnp.max(jnp.abs(gap) / longest) / 2)
            is_short = jnp.all(jnp.abs(step) <= 2 * longest)
            step = jnp.where(is_short, step, jnp.linalg.solve(shorter, gap))
        new = jnp.clip(point + step / jnp.maximum(1, jnp.max(jnp.abs(step) / longest)), low, high)
        # A steep map has short steps far from any fixed point.
        is_still = (jnp.abs(new - point).max() < tolerance) & (jnp.abs(gap).max() < tolerance**0.5)
        is_done = is_still | (jnp.abs(gap).max() < 16 * precision)
        newton = Settled(new, is_done, state.steps + 1, jacobian)
        if blur is None:
            return newton
        is_done = jnp.abs(gap).max() < jnp.maximum(blur(point), tolerance)
        plain = Settled(images[0], is_done, newton.steps, jnp.zeros_like(jacobian))
        return select(blur(point) > 0, plain, newton)

    def is_running(state: Settled) -> Array:
        has_time = state.steps < patience
        if blur is not None:
            has_time |= (blur(state.point) > 0) & (state.steps < _MOST_STEPS)
        return ~state.converged & has_time & jnp.all(jnp.isfinite(state.point))

    first = Settled(jnp.clip(start, low, high), jnp.array(False), jnp.int32(0), 0 * nudges[1:])
    return lax.while_loop(is_running, advance, first)


def settle_implicitly(
    update: Map, start: Array, low: Array | float, high: Array | float, **options: Any
) -> Settled:
    """`settle`, with the derivative that the implicit function theorem gives."""

    def solve(residual: Map, start: Array) -> tuple[Array, list[Array]]:
        point, *report = settle(lambda x: x + residual(x), start, low, high, **options)
        return point, [x.astype(start.dtype) for x in report]

    point, (converged, steps, jacobian) = lax.custom_root(
        lambda x: jnp.clip(update(x), low, high) - x,
        lax.stop_gradient(start),
        solve,
        lambda linear, b: jnp.linalg.solve(jax.jacfwd(linear)(b), b),
        has_aux=True,
    )
    return Settled(point, converged > 0, steps.astype(jnp.int32), lax.stop_gradient(jacobian))


def approach(
    update: Map, start: Array, damping: Array, is_near: Callable[[Array], Array]
) -> tuple[Array, Array]:
    """Iterate plainly until the steps are short or `is_near` holds. Return the point, and whether
    the iteration is caught in a cycle, which can surround even a stable fixed point.

    Damping shortens each step, by enough to calm every oscillation that it calms in a real run.
    """
    share = ((1 - damping) / (1 + damping)) ** 2

    def advance(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        point, _, moved, travelled, steps = carry
        gap = update(point) - point
        late = jnp.where(steps < _PLAIN_STEPS // 2, 0, share * gap)
        is_moving = (jnp.abs(gap).max() > _SHORT) & ~is_near(point)
        return point + share * gap, is_moving, moved + late, travelled + jnp.abs(late), steps + 1

    point, is_moving, moved, travelled, _ = lax.while_loop(
        lambda carry: carry[1] & (carry[4] < _PLAIN_STEPS),
        advance,
        (start, jnp.array(True), 0 * start, 0 * start, jnp.int32(0)),
    )
    return point, is_moving & (jnp.abs(moved).sum() < travelled.sum() / 2)


def spectral_radius(jacobian: Float[Array, "n n"], damping: Array) -> Array:
    """Return the factor by which a step multiplies a small departure from a fixed point.

    `jacobian` is that of an undamped step over two edges. If each edge keeps the share δ of its old
    value, an eigenvalue μ becomes the roots λ of (λ − δ)² = (1 − δ)² μ λ.
    """
    values = jnp.linalg.eigvals(jnp.nan_to_num(jacobian))
    share = lax.stop_gradient(damping).astype(values.dtype)
    centre = share + (1 - share) ** 2 * values / 2
    spread = jnp.sqrt(centre**2 - share**2)
    return jnp.maximum(jnp.abs(centre + spread), jnp.abs(centre - spread)).max()
