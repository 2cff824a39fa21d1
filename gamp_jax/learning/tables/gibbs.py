"""This module finds the posterior mean of a table's weights by Gibbs sampling.

The sampler also learns the prior, under which a weight is 0 or comes from one of several centred
Gaussians, the slabs. The share of non-zeros and the noise variance have log-uniform priors. The
slabs' variances keep fixed ratios, and their common scale has a prior that is worth one weight.
Unlike message passing, the sampler does not mind repeated or linked columns.
"""

import numpy as np

from gamp_jax._backend import cpu
from gamp_jax.learning.tables.cross_validation import Fit, Fold, Regression

_SLAB_RATIO = 6.0
"""The variances of neighbouring slabs differ by this factor."""
_LEAST_NOISE = 1e-20
"""The noise variance is drawn as if the residual held at least this share of the targets' power."""
_CEILING = 5.0
"""A squared singular value is trimmed to this multiple of the mean of all of them."""


def gibbs_fit(
    data: Regression, column: int, starts: list[np.ndarray], components: int, passes: int
) -> Fit:
    """Return the posterior mean for right-hand side `column`, under a prior of `components` slabs.

    Each of `data.folds` runs one chain of `passes` passes, from its weights in `starts`. The last,
    which has the whole table and gives the answer, runs five times as long.
    """
    _, values, right = data.svd
    ceiling = _CEILING * float(np.mean(values**2))
    common = right[values**2 > ceiling]
    lengths, means, chains = [passes] * (len(starts) - 1) + [5 * passes], [], []
    for fold, start, length in zip(data.folds, starts, lengths, strict=True):
        trimmed = _TrimmedFold(fold, column, common, ceiling)
        chains.append(_run_chain(trimmed, start, components, length))
        means.append(trimmed.completed(chains[-1][0][1]))
    (inclusion, mean, square), noise = chains[-1]
    deviations = np.sqrt(np.maximum(square - mean**2, 0))
    return Fit("gibbs", means[-1], data.cv_residuals(column, means), inclusion, deviations, noise)


class _TrimmedFold:
    """A `_TrimmedFold` is a fold whose largest singular values are cut down to √`ceiling`.

    A direction that all columns share, such as their means, would let no weight move alone. To trim
    it is to give the weights a small Gaussian part along it, and to integrate that part out. The
    rows of `common` are these directions. `columns` holds the trimmed Aᵀ, and `y` the targets.
    """

    def __init__(self, fold: Fold, column: int, common: np.ndarray, ceiling: float) -> None:
        self._matrix, self._y, self.rows = fold.matrix, fold.targets[:, column], fold.rows
        self._left, values, right = np.linalg.svd(fold.matrix @ common.T, full_matrices=False)
        values = np.maximum(values, ceiling**0.5)
        kept = ceiling**0.5 / values
        self._back = ((1 - kept**2) / values)[:, None] * (right @ common)
        cut = (self._left * (1 - kept)).T
        self.columns = np.ascontiguousarray(fold.matrix.T - fold.matrix.T @ self._left @ cut)
        self.y = self._y - self._y @ self._left @ cut

    def completed(self, weights: np.ndarray) -> np.ndarray:
        """Return the weights plus the posterior mean of their Gaussian part."""
        return weights + (self._y - self._matrix @ weights) @ self._left @ self._back


def _run_chain(
    data: _TrimmedFold, start: np.ndarray, components: int, passes: int
) -> tuple[np.ndarray, float]:
    """Run one Gibbs chain from the weights `start`, and average over all but its first quarter.

    Each pass draws the prior's parameters and the noise variance, and then every weight in turn.

    Returns:
        Each weight's probability of not being 0, its mean and its mean square, as [3, d]; and the
            mean noise variance.
    """
    rng, size, columns = np.random.default_rng(0), len(start), data.columns
    weights, residual = start.copy(), data.y - start @ columns
    squares, ratios = np.einsum("ij,ij->i", columns, columns), _SLAB_RATIO ** -np.arange(components)
    typical, power = squares.mean() or 1.0, data.y @ data.y or 1.0
    counts = np.full(components, np.count_nonzero(start) / components)
    sums = counts * ratios * np.max(start**2) / 2
    moments, noises = np.zeros((3, size)), []
    for index in range(passes):
        if index == passes // 4:
            moments[:], noises = 0, []
        used = counts.sum()
        shapes = [max(used, 1), size - used + 1, (used + 1) / 2, data.rows / 2, *(counts + 1)]
        slab, spike, spread, misfit, *shares = rng.standard_gamma(shapes)
        noise = (residual @ residual + _LEAST_NOISE * power) / 2 / misfit
        scale = (sums @ (1 / ratios) + power / typical / (used + 1)) / 2 / spread
        # A slab narrower than a weight's standard error could not be told from 0.
        variances = max(scale, noise / typical / ratios[-1]) * ratios
        odds = slab / spike / sum(shares) * np.array(shares)
        draws = rng.random(size), rng.standard_normal(size)
        counts, sums = cpu.gibbs_pass(
            columns, squares, residual, weights, odds, variances, noise, *draws, moments
        )
        noises.append(noise)
    return moments / len(noises), float(np.mean(noises))
