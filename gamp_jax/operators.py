"""Matrices that are applied and never stored, for `model.observe`."""

from gamp_jax.engine.operators import Functions
from gamp_jax.engine.transforms import DCT, FFT, Convolution, Hadamard

__all__ = ["DCT", "FFT", "Convolution", "Functions", "Hadamard"]
