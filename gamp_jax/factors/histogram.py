"""This module makes a fine histogram of a user's density, for its draws, landmarks and checks."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import ndtr
from jaxtyping import Array, Float

from gamp_jax._utils.quadrature import Landmark, legendre
from gamp_jax.autodiff.discontinuities import hoisted, refused_if, sampled, without_gradient
from gamp_jax.factors.cells import resolution
from gamp_jax.factors.refusals import refused
from gamp_jax.factors.subdivision import FAILURES, Tilt, widest
from gamp_jax.factors.tilted import Integrand

_MOST_CELLS, _BINS = 1024, 64
"""A histogram keeps up to this many quadrature cells, and cuts each into this many bins."""
_MOST_LANDMARKS, _MOST_EDGES = 48, 8
"""A density gets up to this many landmarks for its mass, and this many for kinks and jumps."""
_GAPS = (
    "A draw from a density with separate peaks jumps as their weights move. Write the density as "
    "a mixture, with a term for each peak, and its gradient is taken by differences."
)
_TOO_MANY_PEAKS = (
    "This density has more separate peaks than the quadrature of fixed_point can follow. Use "
    "state_evolution, or priors.GaussianMixture."
)


class Histogram(NamedTuple):
    """A `Histogram` holds a density's quadrature cells in order, each cut into equal bins.

    Its arrays have a fixed size, and the spare cells are empty.
    """

    integrand: Integrand
    ends: Float[Array, "2 cells"]
    masses: Float[Array, "cells bins"]
    """These are the probabilities of the bins, and sum to 1."""
    failures: Array
    """Each flag says whether that entry of `FAILURES` applies."""

    @classmethod
    def of(cls, integrand: Integrand, peak: Array) -> "Histogram":
        """Return the histogram of the density exp(`integrand`), searched outwards from `peak`."""
        zero = jnp.zeros(1, peak.dtype)
        cells = integrand.cells(zero, Tilt(peak[None], zero + 1, zero, zero))
        is_real = jnp.arange(_MOST_CELLS, dtype=np.int32) < cells.filled
        ends = cells.table[:_MOST_CELLS, 1:].T
        order = jnp.argsort(jnp.where(is_real, ends[0], jnp.inf))
        ends = ends[:, order[jnp.minimum(np.arange(_MOST_CELLS, dtype=np.int32), cells.filled - 1)]]
        ends = integrand.moving(0 * ends[0], 0 * ends[0], ends)
        nodes, weights = legendre(ends.T, 2, _BINS)
        logs = integrand.function(0 * nodes, nodes).astype(nodes.dtype)
        logs = jnp.where(is_real[:, None] & jnp.isfinite(logs), logs, -jnp.inf)
        masses = weights / cells.width[0] * jnp.exp(logs - lax.stop_gradient(logs.max()))
        masses = masses[:, ::2] + masses[:, 1::2]
        failures = cells.failures | (jnp.arange(2) == 0) & (cells.filled > _MOST_CELLS)
        return cls(integrand, ends, masses / masses.sum(), failures)

    def quantiles(self, normals: Array) -> Array:
        """Map standard normals to draws. Each tail is summed from its own end, to keep digits."""
        masses, last = self.masses.ravel(), self.masses.size - 1
        below, above = jnp.cumsum(masses), jnp.cumsum(masses[::-1])
        chance, is_upper = ndtr(-jnp.abs(normals)), normals > 0
        chance = jnp.maximum(chance, jnp.finfo(chance.dtype).tiny)
        up, down = (jnp.searchsorted(lax.stop_gradient(x), chance) for x in (below, above))
        index = jnp.where(is_upper, last - down, up)
        rest = (jnp.where(is_upper, above[down], below[up]) - chance) / masses[index]
        cell, place = jnp.divmod(index, _BINS)
        share = place.astype(rest.dtype) + jnp.clip(jnp.where(is_upper, rest, 1 - rest), 0, 1)
        low, high = self.ends[:, cell]
        draws = refused(self.failures, low + (high - low) * share / _BINS, *FAILURES)

        # A draw moves smoothly with the parameters only if it has no gap to cross.
        parameters = hoisted(lambda: self.integrand.function(normals[:1], normals[:1]))[1]
        parameters = [x for x in parameters if x is not normals]
        if self._complexity() > 2:
            return sampled("the peak from which a value comes", (draws, parameters))[0]
        return refused_if(_GAPS, without_gradient(self._has_gap), draws)

    def landmarks(self) -> list[Landmark]:
        """Return landmarks for quadrature over the density, and for its kinks and its ends.

        Their number is fixed, and each in turn is placed on the cell that the others resolve worst.
        """
        (low, high), masses = lax.stop_gradient((self.ends, self.masses))
        count = min(self._complexity() + 3, _MOST_LANDMARKS)
        centres, widths = jnp.where(masses[:, 0] > masses[:, -1], low, high), high - low

        def place(misses: Array, _: None) -> tuple[Array, tuple[Array, Array]]:
            worst = jnp.argmax(misses * masses.sum(axis=1))
            centre, deviation = centres[worst], widths[worst] / 2
            covers = (low > centre - 8 * deviation) & (high < centre + 8 * deviation)
            coarseness = jnp.where(covers, jnp.minimum(deviation / widths / 2, 1) ** 8, 1)
            return jnp.minimum(misses, coarseness), (centre, deviation**2)

        misses, marks = lax.scan(place, jnp.ones_like(low), length=count)
        is_missed = jnp.sum(masses.sum(axis=1), where=misses == 1) > 3e-3
        marks = refused(jnp.append(self.failures, is_missed), marks, *FAILURES, _TOO_MANY_PEAKS)
        sharp = [*self._rough_edges(), *filter(np.isfinite, self.integrand.support)]
        return [*map(Landmark, *marks), *(Landmark(point, 0.0) for point in sharp)]

    def _rough_edges(self) -> Array:
        """Return the ends of cells at which the density has a kink or a jump, heaviest first."""
        ends, masses = lax.stop_gradient((self.ends.ravel(), self.masses))
        near = resolution(0 * ends, ends)
        below, above = without_gradient(
            lambda: [self.integrand.evaluate(0 * ends, ends + k * near)[1].rough for k in (-1, 1)]
        )
        is_rough = jnp.any((below > 0) != (above > 0), axis=0)
        weights = jnp.where(is_rough, jnp.concatenate([masses[:, 0], masses[:, -1]]), 0)

        def take(weights: Array, _: None) -> tuple[Array, Array]:
            end = ends[weights.argmax()]
            return jnp.where(ends == end, 0, weights), end

        edges = lax.scan(take, weights, length=min(len(below), _MOST_EDGES))[1]
        return self.integrand.moving(0 * edges, 0 * edges, edges[None])[0]

    def _has_gap(self) -> Array:
        """Return whether the density falls, between two peaks, to where few draws would land.

        That is taken to be under a hundredth of the lower peak.
        """
        low, high = self.ends
        density = (self.masses / (high - low)[:, None]).ravel()
        rim = jnp.minimum(lax.cummax(density), lax.cummax(density, reverse=True))
        below = jnp.cumsum(self.masses.ravel())
        return jnp.any((density < rim / 100) & (below > 1e-4) & (below < 1 - 1e-4))

    def _complexity(self) -> int:
        """Return roughly how many peaks, kinks and jumps the function's formula could have."""
        point = self.ends[0, 0]
        switches = jax.eval_shape(lambda: self.integrand.evaluate(point, point)[1])
        is_open = len(switches.phases) + len(switches.indices) > 0
        return _MOST_LANDMARKS if is_open else max(sum(map(len, switches[:4])), 1)


def check_density(ends: np.ndarray, masses: np.ndarray, failures: Array) -> None:
    """Raise a `ValueError` unless a histogram has a finite variance and resolved peaks."""
    refused(failures, None, *FAILURES)
    dtype, (ends, masses) = ends.dtype, (np.asarray(x, float) for x in (ends, masses))
    if not np.isfinite(masses).all():
        raise ValueError("The log-density must be finite somewhere within the support.")
    places = ends[0, :, None] + np.diff(ends, axis=0).T * (np.arange(_BINS) + 0.5) / _BINS
    moments = masses * (places - np.sum(masses * places)) ** 2
    limit = widest(dtype)
    # An infinite variance shows as a share of it that does not fade from decade to decade.
    distances = np.abs(places - places.flat[masses.argmax()])
    is_outermost = distances > distances[masses > 0].max() / 100
    is_tail = masses[is_outermost].sum() < 1e-15 or distances.max() > limit / 2
    is_heavy = is_tail and moments[is_outermost].sum() > 0.003 * moments.sum()
    if is_heavy or masses[np.abs(places) > limit / 2].sum() > 1e-6:
        raise ValueError(
            "The density must fall off within the support, quickly enough for a finite "
            f"variance, and have its mass within ±{limit:.0e}. Give a bounded support=."
        )
    shares = masses.sum(axis=1) * np.spacing(np.abs(ends[0]).astype(dtype)) / (ends[1] - ends[0])
    if shares.max() > 0.05:
        raise ValueError(
            f"The density has a peak near {ends[0, shares.argmax()]:.7g} that is too narrow "
            f"for {dtype} to resolve. Widen it, use float64, or state it as an atom "
            "of priors.GaussianMixture."
        )
