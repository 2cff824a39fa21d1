"""A loss measures the misfit in the objective Σ loss(y, A w) + penalty(w)."""

from gamp_jax.factors.base import AbstractLoss
from gamp_jax.factors.cross_entropy import CrossEntropy
from gamp_jax.factors.derived import FromLoss as FromFunction
from gamp_jax.factors.losses import Hinge, Huber, Logistic, Quantile, Square
from gamp_jax.factors.losses import PoissonLoss as Poisson
from gamp_jax.factors.weighted import WeightedLoss as Weighted

__all__ = [
    "AbstractLoss",
    "CrossEntropy",
    "FromFunction",
    "Hinge",
    "Huber",
    "Logistic",
    "Poisson",
    "Quantile",
    "Square",
    "Weighted",
]
