"""Denoisers with parameters to tune, for a GLM's `denoiser=`."""

from gamp_jax.factors.denoisers import (
    MLP,
    AbstractDenoiser,
    Convolutional,
    PerStep,
    SoftThreshold,
    Spline,
)

__all__ = ["MLP", "AbstractDenoiser", "Convolutional", "PerStep", "SoftThreshold", "Spline"]
