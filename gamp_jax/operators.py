"""Matrices that are applied and never stored, for `model.observe`."""

from gamp_jax.engine.operators import DCT, FFT, Convolution, Functions, Hadamard

__all__ = ["DCT", "FFT", "Convolution", "Functions", "Hadamard"]
