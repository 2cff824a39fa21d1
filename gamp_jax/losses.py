"""Losses on the observations."""

from gamp_jax.factors.base import AbstractLoss
from gamp_jax.factors.losses import Logistic, Square

__all__ = ["AbstractLoss", "Logistic", "Square"]
