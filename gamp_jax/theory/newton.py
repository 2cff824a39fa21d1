"""This module finds the fixed point that plain iteration of a map reaches, in far fewer steps.

The Newton solvers of optimistix and SciPy look for any root. State evolution often has three, and
only the one in the basin of the start is the answer. Optimistix's also fails to converge from some
starts near a transition, and is slower to compile and to run.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from gamp_jax._utils.numerics import add_to_diagonal, select

Map = Callable[[Float[Array, " n"]], Float[Array, " n"]]
"""A `Map` takes a point of state evolution, in logarithmic coordinates, to the next one."""
_MOST_STEPS = 2000
"""No search takes more steps than this."""
_TRUST = 0.5
"""An extrapolation may be this long, since a map is convex over about this distance."""
_PLAIN_STEPS = 600
"""Plain iteration hands over to Newton's method after at most this many steps."""
_SHORT = 0.01
"""Plain iteration hands over to Newton's method once its steps are no longer than this."""


class NewtonResult(NamedTuple):
    """A `NewtonResult` holds the point at which a search for a fixed point ended."""

    point: Float[Array, " n"]
    converged: Bool[Array, ""]
    """This is True if the point is fixed. `spectral_radius` tells whether it is stable."""
    steps: Int[Array, ""]
    jacobian: Float[Array, "n n"]
    """The map has this Jacobian at the point, by finite differences."""


def newton_fixed_point(
    update: Map,
    start: Array,
    low: Array | float,
    high: Array | float,
    tolerance: ArrayLike | None = None,
    rounding_error: Callable[[Array], Array] | None = None,
    patience: int = _MOST_STEPS,
) -> NewtonResult:
    """Find the fixed point of `update` by Newton steps that keep to the basin of `start`.

    Close to a transition plain iteration crawls, and a plain Newton step is drawn to unstable fixed
    points too. Here a direction of steady growth is reflected, so the step leaves it, and no step
    extrapolates far enough to jump over a pair of fixed points. So a monotone map ends at a stable
    point. Another may end at one around which plain iteration oscillates.

    Args:
        update: the map.
        start: the first point.
        low, high: the bounds to which every point is clipped.
        tolerance: the search ends at a step shorter than this. It is at least 3√eps.
        rounding_error: is positive at points where the map's rounding error is too large for a
            Jacobian. Steps are plain there, and end once they are shorter than that error.
        patience: the search gives up after this many steps, unless they are such plain ones.
    """
    precision = jnp.finfo(start.dtype).eps
    nudge, least = precision ** (1 / 3), 3 * precision**0.5
    shortest = least if tolerance is None else jnp.maximum(tolerance, least)
    nudges = jnp.pad(nudge * jnp.eye(len(start), dtype=start.dtype), ((1, 0), (0, 0)))

    def advance(state: NewtonResult) -> NewtonResult:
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
        is_still = (jnp.abs(new - point).max() < shortest) & (jnp.abs(gap).max() < shortest**0.5)
        is_done = is_still | (jnp.abs(gap).max() < 16 * precision)
        newton = NewtonResult(new, is_done, state.steps + 1, jacobian)
        if rounding_error is None:
            return newton
        is_done = jnp.abs(gap).max() < jnp.maximum(rounding_error(point), shortest)
        plain = NewtonResult(images[0], is_done, newton.steps, jnp.zeros_like(jacobian))
        return select(rounding_error(point) > 0, plain, newton)

    def is_running(state: NewtonResult) -> Array:
        has_time = state.steps < patience
        if rounding_error is not None:
            has_time |= (rounding_error(state.point) > 0) & (state.steps < _MOST_STEPS)
        return ~state.converged & has_time & jnp.all(jnp.isfinite(state.point))

    first = NewtonResult(jnp.clip(start, low, high), jnp.array(False), jnp.int32(0), 0 * nudges[1:])
    return lax.while_loop(is_running, advance, first)


def implicit_fixed_point(
    update: Map,
    start: Array,
    low: Array | float,
    high: Array | float,
    tolerance: ArrayLike | None = None,
    rounding_error: Callable[[Array], Array] | None = None,
    patience: int = _MOST_STEPS,
) -> NewtonResult:
    """Return the result of `newton_fixed_point`, with a point that can be differentiated.

    The derivative is that of the implicit function theorem, in whatever `update` closes over.
    """

    def solve(residual: Map, start: Array) -> tuple[Array, list[Array]]:
        point, *report = newton_fixed_point(
            lambda x: x + residual(x), start, low, high, tolerance, rounding_error, patience
        )
        return point, [x.astype(start.dtype) for x in report]

    point, (converged, steps, jacobian) = lax.custom_root(
        lambda x: jnp.clip(update(x), low, high) - x,
        lax.stop_gradient(start),
        solve,
        lambda linear, b: jnp.linalg.solve(jax.jacfwd(linear)(b), b),
        has_aux=True,
    )
    return NewtonResult(point, converged > 0, steps.astype(jnp.int32), lax.stop_gradient(jacobian))


def iterate_plainly(
    update: Map, start: Array, damping: Array, is_near: Callable[[Array], Array]
) -> tuple[Array, Array]:
    """Iterate `update` from `start` until the steps are short or `is_near(point)` holds.

    `damping` shortens each step, by enough to calm every oscillation that it calms in a real run.

    Returns:
        The last point, and whether the iteration is caught in a cycle. A cycle can surround even a
            stable fixed point.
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
