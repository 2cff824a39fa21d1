"""Penalties on the weights."""

from gamp_jax.factors.base import AbstractPenalty
from gamp_jax.factors.penalties import L1, L2

__all__ = ["L1", "L2", "AbstractPenalty"]
