"""Matrices that are applied and never stored, for `model.observe`."""

from gamp_jax.operators.functions import Functions
from gamp_jax.operators.transforms import DCT, FFT, Convolution, Hadamard

__all__ = ["DCT", "FFT", "Convolution", "Functions", "Hadamard"]
