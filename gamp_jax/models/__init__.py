"""Statistical models, each of which turns itself into a graph."""

from gamp_jax.models.glm import GLM
from gamp_jax.models.spiked import Spiked

__all__ = ["GLM", "Spiked"]
