"""Where L1 minimisation starts to recover a sparse signal from noiseless data.

It needs as many rows as the statistical dimension of its descent cone. For each unknown that is
the least, over cuts c, of

    density · (1 + c²) + (1 − density) · E[(soft threshold of a standard normal at c)²].

For a complex signal and matrix the normal is complex, and its modulus is thresholded.
"""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from scipy.special import ndtr

_CUTS = np.linspace(0, 8, 8001)
_NON_ZERO = 1 + _CUTS**2
_ZERO = 2 * (_NON_ZERO * ndtr(-_CUTS) - _CUTS * np.exp(-(_CUTS**2) / 2) / (2 * np.pi) ** 0.5)
_COMPLEX_ZERO = np.exp(-(_CUTS**2)) - 2 * np.pi**0.5 * _CUTS * ndtr(-(2**0.5) * _CUTS)


def least_alpha(density: Array, is_complex: bool = False) -> Array:
    """The rows for each unknown that this share of non-zeros needs."""
    costs = _NON_ZERO, _COMPLEX_ZERO if is_complex else _ZERO
    non_zero, zero = (jnp.asarray(cost, density.dtype) for cost in costs)
    return jnp.min(density * non_zero + (1 - density) * zero)


def greatest_density(alpha: float) -> float:
    """The inverse of `least_alpha`, on the host. It passes 1 when `alpha` does."""
    return float(np.max((alpha - _ZERO[1:]) / (_NON_ZERO - _ZERO)[1:]))
