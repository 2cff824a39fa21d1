"""The duality gap of an elastic net in closed form, which the host's solvers share.

It bounds what `duality.py` bounds for any convex GLM, on the same scale, but compiles nothing.
"""

from typing import NamedTuple

import numpy as np

from gamp_jax.solvers.convex.gap_scale import gap_scale


class ElasticNetGap(NamedTuple):
    """These are two bounds on the objective's relative excess over its minimum."""

    by_l1: float
    """This bound scales the dual point until it is feasible. It is linear in the weights' error."""
    by_l2: float
    """This bound comes from strong convexity. It is quadratic in the weights' error."""
    scale: float
    """Both bounds are relative to this part of the objective."""


def elastic_net_gap(
    weights: np.ndarray,
    pulls: np.ndarray,
    l1: float,
    l2: float,
    *,
    losses: np.ndarray,
    rise: float,
    is_square: bool,
    usual_loss: float = 0.0,
) -> ElasticNetGap:
    """Return the duality gap of Σ loss + l1 ‖w‖₁ + l2 ‖w‖²/2 at w = `weights`.

    A bound whose strength `l1` or `l2` is 0 is infinite.

    Args:
        weights: the weights, [d] or [d, k].
        pulls: minus the gradient of the summed loss in the weights, −Aᵀ loss′(z).
        l1: the strength of ‖w‖₁.
        l2: the strength of ‖w‖²/2.
        losses: the loss on each row, which is never negative.
        rise: as in `gap_scale`.
        is_square: whether the loss is the square, whose dual loses less by being scaled.
        usual_loss: as `least` in `gap_scale`.
    """
    slopes, norms, ridge = pulls - l2 * weights, l1 * np.abs(weights), l2 * weights**2 / 2
    penalties = (norms + ridge).reshape(len(weights), -1).sum(axis=1)
    scale = float(gap_scale(losses, penalties, rise, int(np.count_nonzero(penalties)), usual_loss))

    def relative(excess: float) -> float:
        return float(excess) / scale if scale else np.inf if excess else 0.0

    by_l1 = by_l2 = np.inf
    if l1:
        share, smooth = l1 / max(np.abs(slopes).max(), l1), losses.sum() + ridge.sum()
        # The cost of scaling is in proportion to the loss, however large that is.
        cost = (1 - share) ** (1 + is_square) * smooth / (smooth + norms.sum()) if share < 1 else 0
        by_l1 = float(cost) + relative(abs(np.sum(norms - share * slopes * weights)))
    if l2:
        at_zero = np.maximum(np.abs(slopes) - l1, 0)
        least_subgradient = np.where(weights == 0, at_zero, slopes - l1 * np.sign(weights))
        by_l2 = relative(np.sum(least_subgradient**2) / (2 * l2))
    return ElasticNetGap(by_l1, by_l2, scale)
