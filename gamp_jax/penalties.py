"""A penalty is the regulariser in the objective Σ loss(y, A w) + penalty(w)."""

from gamp_jax.factors.base import AbstractPenalty
from gamp_jax.factors.derived import FromPenalty as FromFunction
from gamp_jax.factors.penalties import L1, L2, Box, ElasticNet, GroupL1, NonNegative
from gamp_jax.factors.weighted import WeightedPenalty as Weighted

__all__ = [
    "L1",
    "L2",
    "AbstractPenalty",
    "Box",
    "ElasticNet",
    "FromFunction",
    "GroupL1",
    "NonNegative",
    "Weighted",
]
