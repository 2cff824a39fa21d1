"""The fixed point that plain iteration of a map would reach, found in far fewer steps."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from gamp_jax.numerics import add_to_diagonal

Map = Callable[[Float[Array, " n"]], Float[Array, " n"]]
_MOST_STEPS = 2000
_TRUST = 0.5
"""The longest extrapolation, in logarithmic coordinates. A map is convex over about this much."""


class Settled(NamedTuple):
    point: Float[Array, " n"]
    converged: Bool[Array, ""]
    steps: Int[Array, ""]


def settle(
    update: Map, start: Array, low: Array | float, high: Array | float, tolerance: Any = None
) -> Settled:
    """Follow `update` from `start`, within bounds, by Newton steps that keep to its basin.

    Close to a transition plain iteration crawls, and a plain Newton step is drawn to unstable
    fixed points too. Here an unstable direction is reflected, so the step leaves it, and no step
    extrapolates far enough to jump over a pair of fixed points.
    """
    precision = jnp.finfo(start.dtype).eps
    nudge, tolerance = precision ** (1 / 3), tolerance or 3 * precision**0.5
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
        system = add_to_diagonal(-jacobian, shift)
        step = gap / system[0] if len(point) == 1 else jnp.linalg.solve(system, gap)
        # Far out on a logarithmic scale the map is all but linear.
        longest = jnp.maximum(jnp.maximum(_TRUST, jnp.abs(gap)), (jnp.abs(point) - 6) / 2)
        new = jnp.clip(point + step / jnp.maximum(1, jnp.max(jnp.abs(step) / longest)), low, high)
        is_done = (jnp.abs(new - point).max() < tolerance) | (jnp.abs(gap).max() < 16 * precision)
        return Settled(new, is_done, state.steps + 1)

    def is_running(state: Settled) -> Array:
        return ~state.converged & (state.steps < _MOST_STEPS) & jnp.all(jnp.isfinite(state.point))

    return lax.while_loop(
        is_running, advance, Settled(jnp.clip(start, low, high), jnp.array(False), jnp.int32(0))
    )


def settle_implicitly(
    update: Map, start: Array, low: Array | float, high: Array | float
) -> Settled:
    """`settle`, with the derivative that the implicit function theorem gives."""

    def solve(residual: Map, start: Array) -> tuple[Array, Array]:
        point, *report = settle(lambda x: x + residual(x), start, low, high)
        return point, jnp.stack([x.astype(start.dtype) for x in report])

    point, report = lax.custom_root(
        lambda x: jnp.clip(update(x), low, high) - x,
        lax.stop_gradient(start),
        solve,
        lambda linear, b: jnp.linalg.solve(jax.jacfwd(linear)(b), b),
        has_aux=True,
    )
    return Settled(point, report[0] > 0, report[1].astype(jnp.int32))
