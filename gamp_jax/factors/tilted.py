"""This module integrates a user's density under a Gaussian tilt, with derivatives.

The results are the mass, the mean and the variance of each row's posterior.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from gamp_jax._utils.numerics import any_in_batch
from gamp_jax._utils.quadrature import legendre
from gamp_jax.autodiff.discontinuities import without_gradient
from gamp_jax.factors.cells import ORDER, resolution
from gamp_jax.factors.implicit import derivative
from gamp_jax.factors.refusals import refused
from gamp_jax.factors.subdivision import FAILURES, Cells, Tilt, subdivide
from gamp_jax.factors.switches import LogFunction, Switches, with_switches


class Moments(NamedTuple):
    """`Moments` holds the integrals of exp(f) times a tilt, for each row.

    The mean and the variance are those of t = (x − anchor)/unit.
    """

    log_mass: Array
    mean: Array
    variance: Array
    slope: Array
    """This is the posterior mean of ∂f/∂x on the rows that are gentle, if it was asked for."""
    is_gentle: Array
    """A row is gentle if f is smooth and almost straight wherever the row has mass."""


class Integrand(NamedTuple):
    """An `Integrand` holds a user's log-density f(y, x), with its stated kinks and support."""

    function: LogFunction
    kinks: Sequence[Array | float]
    support: tuple[float, float] = (-np.inf, np.inf)
    ceiling: Array | float = 0.0
    """This guess at the highest value of f matters only far out in the tilt's tails."""

    def evaluate(self, y: Array, x: Array) -> tuple[Array, Switches]:
        """Return f(y, x), and the switches that mark where f changes abruptly."""
        return with_switches(self.function, self.kinks, y, x)

    def cells(self, y: Array, tilt: Tilt) -> Cells:
        """Return the quadrature cells that hold each row's mass under `tilt`, with no gradient."""
        return without_gradient(
            lambda: subdivide(self.evaluate, y, tilt, self.support, jnp.asarray(self.ceiling))
        )

    def moments(self, y: Array, tilt: Tilt, with_slope: bool = False) -> Moments:
        """Return the mass, mean and variance of exp(f(y, x)) times `tilt`, for each entry of y.

        The arrays of `tilt` have the shape of `y`. `with_slope` asks for the mean of ∂f/∂x too.
        """
        # On a CPU a block's arrays stay in cache.
        blocks = -(-y.size // (2**10 if jax.default_backend() == "cpu" else 2**15))
        rows = -(-y.size // blocks)

        def in_blocks(values: Array) -> Array:
            return jnp.pad(values.ravel(), (0, blocks * rows - y.size), mode="edge").reshape(
                blocks, -1
            )

        block = jax.checkpoint(
            lambda parts: self._block(*parts, with_slope=with_slope), prevent_cse=False
        )  # pyright: ignore[reportPrivateImportUsage]
        moments, failures = lax.map(block, jax.tree.map(in_blocks, (y, tilt)))
        moments = jax.tree.map(lambda x: x.ravel()[: y.size].reshape(y.shape), moments)
        return refused(failures.any(axis=0), moments, *FAILURES)

    def moving(self, y: Array, origin: Array, ends: Array) -> Array:
        """Return the cells' `ends` unchanged, but with the derivative of any jump of f at them.

        An end at a jump must follow the jump as f's parameters move. Ends are offsets from
        `origin`.
        """
        near = resolution(origin[None], ends)

        def jumps(x: Array) -> Array:
            return self.evaluate(y[None], x)[1].jumps

        def weights() -> Array:
            below, above = (jumps(origin[None] + (ends + k * near)) for k in (-1, 1))
            slopes = derivative(jumps)(origin[None] + ends)
            is_zero = (jnp.sign(below) * jnp.sign(above) <= 0) & (jnp.abs(slopes) > 0)
            count = is_zero.sum(axis=0, keepdims=True, dtype=ends.dtype)
            return jnp.where(is_zero, -1 / (slopes * count), 0)

        values = jumps(origin[None] + ends)
        return ends + _drift(values, without_gradient(weights)) if len(values) else ends

    def _block(self, y: Array, tilt: Tilt, with_slope: bool) -> tuple[Moments, Array]:
        """Return the moments of one block of rows, and whether each of `FAILURES` applies."""
        cells, fixed = self.cells(y, tilt), lax.stop_gradient(tilt)
        is_gentle, rows = cells.is_gentle & with_slope, len(y)
        # As the anchor moves, the nodes of a gentle row move with it, and the others stay.
        lag = tilt.anchor - fixed.anchor
        carried, left = jnp.where(is_gentle, lag, 0), jnp.where(is_gentle, 0, lag) / fixed.unit
        places, weights = (x[:, None] for x in legendre(jnp.arange(2, dtype=y.dtype), ORDER))
        size = max(2 * rows, 64)

        def add(start: Array, totals: tuple[Array, Array]) -> tuple[Array, Array]:
            """Add the cells from line `start` of the table on to each row's running sums."""
            index = start + jnp.arange(size, dtype=np.int32)
            is_real = index < cells.filled
            table = cells.table[jnp.where(is_real, index, 0)].T
            row = table[0].astype(np.int32)
            own = jax.tree.map(lambda x: x[row], fixed)
            low, high = self.moving(y[row], own.origin, table[1:])
            offsets = low[None] + (high - low)[None] * places
            x = jnp.clip((own.origin + carried[row])[None] + offsets, *self.support)
            function = partial(self.function, jnp.broadcast_to(y[row][None], x.shape))
            if with_slope:
                values, slopes = jax.jvp(function, (x,), (jnp.ones_like(x),))
            else:
                values, slopes = function(x), jnp.zeros_like(x)
            own = own._replace(slope=tilt.slope[row], precision=tilt.precision[row])
            t = (offsets - (fixed.anchor - fixed.origin)[row][None]) / own.unit[None]
            is_used = is_real[None] & jnp.isfinite(values)
            logs = values.astype(x.dtype) + own.log(t - left[row][None])
            logs = jnp.where(is_used, logs, -jnp.inf)
            # The sums are kept relative to each row's highest node so far.
            old, sums = totals
            top = old.at[row].max(lax.stop_gradient(logs).max(axis=0))
            widths = (high - low) / cells.width[row]
            masses = widths[None] * weights * jnp.exp(logs - top[row][None])
            gaps = (offsets - cells.mode[row][None]) / own.unit[None]
            slopes = jnp.where(is_used & is_gentle[row][None], slopes.astype(x.dtype), 0)
            terms = [masses, masses * gaps, masses * gaps * gaps, masses * slopes]
            new = jnp.stack([term.sum(axis=0) for term in terms], axis=1)
            return top, (sums * jnp.exp(old - top)[:, None]).at[row].add(new)

        @partial(jax.checkpoint, prevent_cse=False)  # pyright: ignore[reportPrivateImportUsage]
        def add_if_filled(
            totals: tuple[Array, Array], start: Array
        ) -> tuple[tuple[Array, Array], None]:
            is_filled = any_in_batch(start < cells.filled)
            return lax.cond(is_filled, add, lambda _, totals: totals, start, totals), None

        nothing = jnp.full(rows, jnp.finfo(y.dtype).min), jnp.zeros((rows, 4), y.dtype)
        starts = np.arange(0, len(cells.table), size, dtype=np.int32)
        top, sums = lax.scan(add_if_filled, nothing, starts)[0]
        mean, square, slope = sums[:, 1:].T / sums[None, :, 0]
        mode = fixed.scaled(cells.mode[None])[0]
        log_mass = top + jnp.log(sums[:, 0]) + jnp.log(cells.width)
        variance = jnp.maximum(square - mean**2, 0)
        return Moments(log_mass, mode + mean - left, variance, slope, is_gentle), cells.failures


@jax.custom_jvp
def _drift(values: Array, weights: Array) -> Array:
    """Return zeros whose derivative is that of Σ `weights` · `values`, along the first axis."""
    return jnp.zeros_like(values[0])


_drift.defjvps(
    lambda tangent, _, __, weights: jnp.sum(jnp.where(weights == 0, 0, tangent) * weights, axis=0),
    None,
)
