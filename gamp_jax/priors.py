"""Laws of a signal's coordinates."""

from gamp_jax.factors.base import AbstractPrior
from gamp_jax.factors.priors import GaussBernoulli, Gaussian, Rademacher

__all__ = ["AbstractPrior", "GaussBernoulli", "Gaussian", "Rademacher"]
