"""A model states a teacher and a student, and turns itself into a graph that the engine runs."""

from gamp_jax.models.glm import GLM
from gamp_jax.models.mixture import GaussianMixture
from gamp_jax.models.multilayer import Multilayer
from gamp_jax.models.spiked import Spiked

__all__ = ["GLM", "GaussianMixture", "Multilayer", "Spiked"]
