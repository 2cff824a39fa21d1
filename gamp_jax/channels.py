"""Laws of an observation given the signal's projection."""

from gamp_jax.factors.base import AbstractChannel
from gamp_jax.factors.channels import Gaussian, Sign

__all__ = ["AbstractChannel", "Gaussian", "Sign"]
