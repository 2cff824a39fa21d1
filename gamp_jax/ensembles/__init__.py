"""Laws of an edge's random matrix."""

from gamp_jax.engine.ensemble import AbstractEnsemble
from gamp_jax.ensembles.laws import Correlated, Independent, Profile, band

__all__ = ["AbstractEnsemble", "Correlated", "Independent", "Profile", "band"]
