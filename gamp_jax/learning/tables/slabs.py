"""This module fits a mixture of Gaussians, the slabs, to the non-zero weights by EM in NumPy."""

from typing import NamedTuple

import numpy as np
from scipy import special

from gamp_jax import priors
from gamp_jax.learning.tables.cross_validation import Fit

MANY_WEIGHTS = 20
"""With at least this many non-zeros, the data tell the shape of their law as well as its scale."""
_ITERATIONS = 30
"""EM takes this many steps to fit a prior to a posterior."""
_LEAST_INCLUSION, _TINY = 1e-12, 1e-300
"""These floors keep a weight's chance of not being 0, and a slab's share and variance, above 0."""


class Slabs(NamedTuple):
    """`Slabs` are the Gaussian parts of a sparse prior. Each field has the shape [slabs, 1].

    The probability that the `shares` leave of 1 is that of a weight being exactly 0.
    """

    shares: np.ndarray
    means: np.ndarray
    variances: np.ndarray

    @classmethod
    def spread(cls, rho: float, variance: float, components: int) -> "Slabs":
        """Return `components` equal slabs side by side, of total share `rho` and this variance."""
        places = np.arange(components)[:, None] - (components - 1) / 2
        means = places * (2 * variance) ** 0.5 / max(components - 1, 1)
        return cls(rho / components + 0 * means, means, variance - means.var() + 0 * means)

    @classmethod
    def fitted(cls, shares: np.ndarray, means: np.ndarray, variances: np.ndarray) -> "Slabs":
        """Return the slabs after EM's update from the posterior of the weights.

        The arguments broadcast to [slabs, weights]. They give the probability that a weight belongs
        to a slab, and its mean and variance if it does.
        """
        totals = shares.sum(axis=1, keepdims=True) + _TINY
        centres = np.sum(shares * means, axis=1, keepdims=True) / totals
        spreads = np.sum(shares * ((means - centres) ** 2 + variances), axis=1, keepdims=True)
        return cls(totals / shares.shape[1], centres, spreads / totals + _TINY)

    def log_densities(self, values: np.ndarray, noise: float = 0.0) -> np.ndarray:
        """Return log(share · density) of each slab at each value, up to a constant.

        The values are seen through Gaussian noise of variance `noise`.
        """
        total = self.variances + noise
        return np.log(self.shares) - (np.log(total) + (values - self.means) ** 2 / total) / 2

    def prior(self, unit: float = 1.0) -> priors.SparseMixture:
        """Return the library's prior for the weights times `unit`."""
        shares, means, variances = (part[:, 0] for part in self)
        rho = min(shares.sum(), 1.0)
        return priors.SparseMixture(rho, shares / shares.sum(), means * unit, variances * unit**2)


def fitted_prior(fits: list[Fit], components: int) -> priors.SparseMixture:
    """Return a sparse prior of `components` Gaussians, fitted to the weights of all `fits`.

    It allows for their posterior uncertainty, and has whatever units the weights have.
    """
    inclusion = np.concatenate([fit.inclusion for fit in fits]).clip(_LEAST_INCLUSION, 1)
    weights = np.concatenate([fit.weights for fit in fits])
    deviations = np.concatenate([fit.deviations for fit in fits])
    if not (unit := np.hypot(weights, deviations).max(initial=0)):  # Every weight is 0.
        return Slabs.spread(_LEAST_INCLUSION, 1.0, components).prior()
    # These are the moments of each weight given that it is not 0.
    means, squares = weights / unit / inclusion, np.hypot(weights / unit, deviations / unit) ** 2
    squares /= inclusion
    means = means.clip(-(squares**0.5), squares**0.5) * (inclusion.sum() >= MANY_WEIGHTS)
    variances = np.maximum(squares - means**2, 1e-6 * squares)
    slabs = Slabs.spread(1.0, np.average(squares, weights=inclusion), components)
    for _ in range(_ITERATIONS):
        logs = slabs.log_densities(means) - variances / (2 * slabs.variances)
        slabs = Slabs.fitted(inclusion * special.softmax(logs, axis=0), means, variances)
        slabs = slabs._replace(variances=np.maximum(slabs.variances, 1e-30))
    return slabs.prior(unit)
