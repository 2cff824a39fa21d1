"""Matrices that are applied and never stored, for `model.observe`."""

from gamp_jax.matrices.functions import Functions
from gamp_jax.matrices.transforms import DCT, FFT, Convolution, Hadamard

__all__ = ["DCT", "FFT", "Convolution", "Functions", "Hadamard"]
