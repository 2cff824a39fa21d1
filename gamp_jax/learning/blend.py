"""The self-tuning fit to a table: several methods, weighed by their errors on held-out rows."""

import numpy as np
from scipy import optimize

from gamp_jax.learning.convex import lasso, ridge
from gamp_jax.learning.folds import Fit, Regression
from gamp_jax.learning.passing import passed
from gamp_jax.learning.sampler import sampled
from gamp_jax.learning.slabs import MANY_WEIGHTS

_RELUCTANCE = {"ridge": 12.0, "descent": 30.0, "gibbs": 4.0}
"""A method's squared share in a blend costs as much as the squared residuals of so many rows."""
_ALIKE = 1.5
"""Columns whose scales differ by less than this factor gain nothing from a fit in raw units."""
_LIKE_UNITS = 100.0
"""Within this factor the columns may share a unit, so that the larger ones may matter more."""


class Blender:
    """Fits each right-hand side of standardised `data`, whose raw columns had these `scales`."""

    def __init__(
        self, data: Regression, scales: np.ndarray, components: int, iterations: int
    ) -> None:
        self._data, self._components, self._iterations = data, components, iterations
        self._raw_scales, self._raw = np.maximum(scales / scales.max(), 1e-10), None
        if self._raw_scales.min() < 1 / _ALIKE:
            self._raw = Regression(data.matrix * self._raw_scales, data.targets)

    def __call__(self, column: int) -> tuple[Fit, float]:
        """Return the fit, and the estimated error of the best convex one."""
        data, settings = self._data, (self._components, self._iterations)
        dense, (sparse, starts) = ridge(data, column), lasso(data, column)
        fits = [dense, sparse, sampled(data, column, starts, *settings)]
        if self._raw is not None:
            raw_sparse, starts = lasso(self._raw, column)
            raw = [ridge(self._raw, column), raw_sparse]
            # Otherwise the units must earn their say, so that a change of them changes nothing.
            is_alike = self._raw_scales.min() > 1 / _LIKE_UNITS
            if is_alike or _is_clearly_lower(_best(raw).misses, _best([dense, sparse]).misses):
                raw.append(sampled(self._raw, column, starts, *settings))
                fits += [fit.times(self._raw_scales) for fit in raw]
        fit = _blended(fits, data.targets[:, column])
        if data.matrix.shape[1] >= MANY_WEIGHTS:
            fit = passed(data, column, self._components, 2 * self._iterations, fit.error) or fit
        return fit, min(each.error for each in fits if each.method != "gibbs")


def _blended(fits: list[Fit], y: np.ndarray) -> Fit:
    """Return the posterior mean if the data bear it out, and else a mixture of all the fits."""
    posterior = _best([fit for fit in fits if fit.method == "gibbs"])
    dense, best = _best([fit for fit in fits if fit.method == "ridge"]), _best(fits)
    is_only = best is posterior and sum(fit.method == "gibbs" for fit in fits) == 1
    is_sparse = is_only and _is_clearly_lower(posterior.misses, dense.misses)
    # Where rows say nothing of each other, as those of an identity, only the prior can judge.
    is_blind = np.allclose(posterior.misses, y, rtol=0, atol=1e-6 * np.abs(y).max())
    if is_sparse or is_blind:
        return posterior._replace(noise=min(posterior.noise, posterior.error))
    # This is stacking: the shares are non-negative, sum to 1 and minimise the held-out error.
    misses = np.column_stack([fit.misses for fit in fits])
    costs = np.diag(np.sqrt([_RELUCTANCE[fit.method] for fit in fits]))
    system = np.vstack([misses / (best.error**0.5 or 1.0), costs]) / len(y) ** 0.5
    shares = optimize.nnls(np.vstack([system, np.ones(len(fits))]), np.r_[0 * system[:, 0], 1])[0]
    shares /= shares.sum()
    is_dense = shares @ [fit.method == "ridge" for fit in fits] > 0.5
    blend = (dense if is_dense else posterior)._replace(
        method="blend", weights=shares @ [fit.weights for fit in fits], misses=misses @ shares
    )
    return blend._replace(noise=min(posterior.noise, blend.error))


def _best(fits: list[Fit]) -> Fit:
    return min(fits, key=lambda fit: fit.error)


def _is_clearly_lower(misses: np.ndarray, others: np.ndarray) -> bool:
    """Whether the mean squared residual is lower by more than the difference's standard error."""
    gains = others**2 - misses**2
    return bool(gains.mean() > gains.std() / len(gains) ** 0.5)
