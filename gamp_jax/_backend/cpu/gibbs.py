"""A Gibbs sampler for linear regression under a prior of 0 or one of several centred Gaussians."""

import numpy as np

from gamp_jax._backend.cpu.kernel_cache import jitted


@jitted
def gibbs_pass(
    columns: np.ndarray,
    squares: np.ndarray,
    residual: np.ndarray,
    weights: np.ndarray,
    odds: np.ndarray,
    variances: np.ndarray,
    noise: float,
    uniforms: np.ndarray,
    normals: np.ndarray,
    moments: np.ndarray,
) -> np.ndarray:
    """Make one pass of Gibbs sampling: draw each weight in turn, given the others.

    The model is y = A w + N(0, `noise`), where each weight is 0 or comes from one of the slabs N(0,
    `variances[k]`). `weights`, `residual` = y − A w and `moments` are updated in place.

    Args:
        columns: is Aᵀ.
        squares: holds the squared norm of each column of A.
        odds: holds each slab's prior probability over that of 0.
        uniforms, normals: hold one random draw for each weight.
        moments: is [3, d]. Its rows gain each weight's conditional probability of not being 0, mean
            and mean square.

    Returns:
        An array [2, slabs]: the number of weights drawn from each slab, and their sum of squares.
    """
    slabs = len(variances)
    totals, shares, spreads = np.zeros((2, slabs)), np.empty(slabs), np.empty(slabs)
    for j in range(len(weights)):
        column, pull = columns[j], 0.0
        for i in range(len(residual)):
            pull += column[i] * residual[i]
        field, top = (pull + squares[j] * weights[j]) / noise, 0.0
        for k in range(slabs):
            spreads[k] = 1 / (squares[j] / noise + 1 / variances[k])
            shares[k] = field * field * spreads[k] / 2  # Stored, so that it cancels exactly below.
            top = max(top, shares[k])
        total = np.exp(-top)
        for k in range(slabs):
            shares[k] = odds[k] * np.sqrt(spreads[k] / variances[k]) * np.exp(shares[k] - top)
            total += shares[k]
        left, new = uniforms[j], 0.0
        for k in range(slabs):
            share, mean = shares[k] / total, field * spreads[k]
            moments[0, j] += share
            moments[1, j] += share * mean
            moments[2, j] += share * (mean * mean + spreads[k])
            if 0 <= left < share:
                new = mean + np.sqrt(spreads[k]) * normals[j]
                totals[0, k] += 1
                totals[1, k] += new * new
            left -= share
        change = new - weights[j]
        if change != 0:
            weights[j] = new
            for i in range(len(residual)):
                residual[i] -= change * column[i]
    return totals
