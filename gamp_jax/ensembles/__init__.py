"""Laws of an edge's random matrix."""

from gamp_jax.ensembles.laws import Correlated, Independent, Profile, band

__all__ = ["Correlated", "Independent", "Profile", "band"]
