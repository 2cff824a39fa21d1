"""The scale by which every duality gap is divided, in NumPy or in JAX.

The objective itself will not do. A constant, an outlier or a residual that no weights can fit
makes it as large as one likes and leaves the minimiser where it was, so any estimate would pass.
Each function here takes its array library, `numpy` or `jax.numpy`, as `xp`.
"""

from types import ModuleType
from typing import TypeVar

import numpy as np
from jaxtyping import Array, ArrayLike

Values = TypeVar("Values", Array, np.ndarray)

ROUNDING = 100 * float(np.finfo(float).eps)
"""A product in float64 may have a relative error of this size."""
_HUGE = 100
"""No term counts for more than this many typical ones, and no objective for more rises."""
_MOST_SORTED = 4096
"""A quantile is taken from a sample of at most this many terms."""


def gap_scale(
    losses: Values,
    penalties: Values,
    rise: Values | float,
    unknowns: int,
    least: ArrayLike = 0.0,
    xp: ModuleType = np,
) -> Values:
    """Return the objective, less whatever part of it says nothing about the weights.

    Args:
        losses, penalties: the objective's terms, one a row, each measured from its own minimum.
        rise: Σ (loss′(z) − loss′(0)) z, which measures how much of the loss the fit has removed.
        unknowns: how many rows the fit may pass through, whose terms are not typical.
        least: a loss that is never taken for an outlier's.
    """
    share = (1 + min(unknowns / len(losses), 0.8)) / 2
    penalty = capped_sum(penalties, xp=xp)
    loss = xp.minimum(capped_sum(losses, share, least, xp), _HUGE * (rise + penalty))
    return loss + penalty + ROUNDING**2 * rise


def typical(terms: Values, share: float = 0.5, xp: ModuleType = np) -> Values:
    """Return the quantile at `share` of the positive `terms`, or 0 if there are none."""
    if len(terms) > _MOST_SORTED:  # The golden ratio's multiples follow no period of the data.
        terms = terms[(np.arange(_MOST_SORTED) * (5**0.5 - 1) / 2 % 1 * len(terms)).astype(int)]
    positive = xp.sum(terms > 0, dtype=terms.dtype)
    return xp.sort(terms)[-1 - xp.ceil((1 - share) * xp.maximum(positive - 1, 0)).astype(np.int32)]


def capped_sum(
    terms: Values, share: float = 0.5, least: ArrayLike = 0.0, xp: ModuleType = np
) -> Values:
    """Return the sum of `terms`, none counting for more than 100 typical ones or 100 `least`."""
    level = xp.maximum(typical(terms, share, xp), least)
    return xp.minimum(terms, xp.where(level > 0, _HUGE * level, np.inf)).sum()
