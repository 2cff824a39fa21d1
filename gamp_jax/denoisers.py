"""These denoisers have parameters to tune, and are passed to a GLM as `denoiser=`."""

from gamp_jax.factors.denoisers import (
    MLP,
    AbstractDenoiser,
    Convolutional,
    PerStep,
    SoftThreshold,
    Spline,
)

__all__ = ["MLP", "AbstractDenoiser", "Convolutional", "PerStep", "SoftThreshold", "Spline"]
