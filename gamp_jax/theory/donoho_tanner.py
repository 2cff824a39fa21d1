"""This module finds where L1 minimisation starts to recover a sparse signal from noiseless data.

Recovery needs as many rows as the statistical dimension of the L1 norm's descent cone. For each
unknown that is the minimum, over thresholds c, of

    density · (1 + c²) + (1 − density) · E[(soft threshold of a standard normal at c)²].

For a complex signal and matrix the normal is complex, and its modulus is thresholded.
"""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from scipy.special import ndtr

_THRESHOLDS = np.linspace(0, 8, 8001)
"""The minimum is taken over this grid of c."""
_NON_ZERO = 1 + _THRESHOLDS**2
"""A non-zero entry of the signal costs this many rows at each c."""
_ZERO = 2 * (
    _NON_ZERO * ndtr(-_THRESHOLDS)
    - _THRESHOLDS * np.exp(-(_THRESHOLDS**2) / 2) / (2 * np.pi) ** 0.5
)
"""A zero entry of a real signal costs this many rows at each c."""
_COMPLEX_ZERO = np.exp(-(_THRESHOLDS**2)) - 2 * np.pi**0.5 * _THRESHOLDS * ndtr(
    -(2**0.5) * _THRESHOLDS
)
"""A zero entry of a complex signal costs this many rows at each c."""


def least_alpha(density: Array, is_complex: bool = False) -> Array:
    """Return the least ratio n/d at which L1 recovers a signal with this share of non-zeros."""
    costs = _NON_ZERO, _COMPLEX_ZERO if is_complex else _ZERO
    non_zero, zero = (jnp.asarray(cost, density.dtype) for cost in costs)
    return jnp.min(density * non_zero + (1 - density) * zero)


def greatest_density(alpha: float) -> float:
    """Return the greatest share of non-zeros that L1 recovers from a real matrix with n/d =
    `alpha`.

    This is the inverse of `least_alpha`, computed in NumPy. It exceeds 1 when `alpha` does.
    """
    return float(np.max((alpha - _ZERO[1:]) / (_NON_ZERO - _ZERO)[1:]))
