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
_SURE = 0.25
"""A sampler is sure of the support if it expects to misjudge fewer than this share of it."""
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
        fit = fit._replace(weights=_shared(fit.weights, data.matrix))
        return fit, min(each.error for each in fits if each.method != "gibbs")


def _blended(fits: list[Fit], y: np.ndarray) -> Fit:
    """Return the posterior mean if the data bear it out, and else a mixture of all the fits."""
    posteriors = [fit for fit in fits if fit.method == "gibbs"]
    posterior, dense = _best(posteriors), _best([fit for fit in fits if fit.method == "ridge"])
    shares = _stacked(fits)
    misses = shares @ [fit.misses for fit in fits]
    inclusion = posterior.inclusion
    is_sure = np.minimum(inclusion, 1 - inclusion).sum() < _SURE * inclusion.sum()
    is_unbeaten = (
        is_sure and inclusion.mean() < 0.5 and not _is_clearly_lower(misses, posterior.misses)
    )
    has_won = posterior is _best(fits) and _is_clearly_lower(posterior.misses, dense.misses)
    # Where rows say nothing of each other, as those of an identity, only the prior can judge.
    is_blind = np.allclose(posterior.misses, y, rtol=0, atol=1e-6 * np.abs(y).max())
    fit = posterior
    if not (is_blind or (len(posteriors) == 1 and (is_unbeaten or has_won))):
        is_dense = shares @ [fit.method == "ridge" for fit in fits] > 0.5
        weights = shares @ [fit.weights for fit in fits]
        fit = (dense if is_dense else fit)._replace(method="blend", weights=weights, misses=misses)
    return fit._replace(noise=min(posterior.noise, fit.error))


def _stacked(fits: list[Fit]) -> np.ndarray:
    """Return the shares, at least 0 and with sum 1, whose mixture has the least held-out error."""
    misses = np.column_stack([fit.misses for fit in fits]) / (_best(fits).error ** 0.5 or 1.0)
    costs = np.diag(np.sqrt([_RELUCTANCE[fit.method] for fit in fits]))
    system = np.vstack([misses, costs]) / len(misses) ** 0.5
    shares = optimize.nnls(np.vstack([system, np.ones(len(fits))]), np.r_[0 * system[:, 0], 1])[0]
    return shares / shares.sum()


def _shared(weights: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Move the weights of equal columns half way to their mean.

    No row can tell whether one of them acts or all do, but new rows may differ in them.
    """
    keys = np.random.default_rng(0).standard_normal(len(matrix)) @ matrix / len(matrix) ** 0.5
    groups = np.unique(keys.round(12), return_inverse=True)[1]
    return (weights + (np.bincount(groups, weights) / np.bincount(groups))[groups]) / 2


def _best(fits: list[Fit]) -> Fit:
    return min(fits, key=lambda fit: fit.error)


def _is_clearly_lower(misses: np.ndarray, others: np.ndarray) -> bool:
    """Whether the mean squared residual is lower by more than the difference's standard error."""
    gains = others**2 - misses**2
    return bool(gains.mean() > gains.std() / len(gains) ** 0.5)
