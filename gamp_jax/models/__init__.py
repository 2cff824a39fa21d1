"""Statistical models, each of which turns itself into a graph."""

from gamp_jax.models.glm import GLM
from gamp_jax.models.mixture import GaussianMixture
from gamp_jax.models.multilayer import Multilayer
from gamp_jax.models.spiked import Spiked

__all__ = ["GLM", "GaussianMixture", "Multilayer", "Spiked"]
