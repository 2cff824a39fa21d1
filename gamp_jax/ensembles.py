"""Laws of an edge's random matrix."""

from gamp_jax.engine.ensembles import Correlated, Independent, Profile, band

__all__ = ["Correlated", "Independent", "Profile", "band"]
