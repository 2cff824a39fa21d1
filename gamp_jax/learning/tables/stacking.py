"""This module combines several fits to a table by stacking: it weighs them on held-out rows."""

import numpy as np
from scipy import optimize

from gamp_jax.learning.tables.convex import lasso, ridge
from gamp_jax.learning.tables.cross_validation import Fit, Regression
from gamp_jax.learning.tables.gibbs import gibbs_fit
from gamp_jax.learning.tables.slabs import MANY_WEIGHTS
from gamp_jax.learning.tables.vamp import vamp_fit

_SHARE_COSTS = {"ridge": 12.0, "descent": 30.0, "gibbs": 4.0}
"""A method's squared share in a blend costs as much as the squared residuals of this many rows."""
_SURE = 0.25
"""A sampler is sure of the support if it expects to misjudge fewer than this share of it."""
_ALIKE = 1.5
"""Columns whose scales differ by less than this factor gain nothing from a fit in raw units."""
_LIKE_UNITS = 100.0
"""Within this factor the columns may share a unit, so that the larger ones may matter more."""


class StackedFitter:
    """A `StackedFitter` runs every method on one right-hand side of a table, and combines the fits.

    The methods run on standardised columns and, if the columns' scales differ, in raw units too.

    Args:
        data: the table, with standardised columns.
        scales: the standard deviations that the columns had before.
        components: the number of Gaussians in the sparse prior.
        iterations: the passes of each fold's Gibbs sampler. VAMP may take twice as many steps.
    """

    def __init__(
        self, data: Regression, scales: np.ndarray, components: int, iterations: int
    ) -> None:
        self._data, self._components, self._iterations = data, components, iterations
        self._raw_scales, self._raw = np.maximum(scales / scales.max(), 1e-10), None
        if self._raw_scales.min() < 1 / _ALIKE:
            self._raw = Regression(data.matrix * self._raw_scales, data.targets)

    def __call__(self, column: int) -> tuple[Fit, float]:
        """Return the fit to right-hand side `column`, and the held-out error of the best convex
        fit.
        """
        data, settings = self._data, (self._components, self._iterations)
        dense, (sparse, starts) = ridge(data, column), lasso(data, column)
        fits = [dense, sparse, gibbs_fit(data, column, starts, *settings)]
        if self._raw is not None:
            raw_sparse, starts = lasso(self._raw, column)
            raw = [ridge(self._raw, column), raw_sparse]
            # Otherwise the units must earn their say, so that a change of them changes nothing.
            is_alike = self._raw_scales.min() > 1 / _LIKE_UNITS
            if is_alike or _is_clearly_lower(
                _best(raw).cv_residuals, _best([dense, sparse]).cv_residuals
            ):
                raw.append(gibbs_fit(self._raw, column, starts, *settings))
                fits += [fit.scaled(self._raw_scales) for fit in raw]
        fit = _blended(fits, data.targets[:, column])
        if data.matrix.shape[1] >= MANY_WEIGHTS:
            fit = vamp_fit(data, column, self._components, 2 * self._iterations, fit.error) or fit
        fit = fit._replace(weights=_evened_over_copies(fit.weights, data.matrix))
        return fit, min(each.error for each in fits if each.method != "gibbs")


def _blended(fits: list[Fit], y: np.ndarray) -> Fit:
    """Return the Gibbs sampler's fit to `y` if the data bear it out, or else a blend of `fits`."""
    posteriors = [fit for fit in fits if fit.method == "gibbs"]
    posterior, dense = _best(posteriors), _best([fit for fit in fits if fit.method == "ridge"])
    shares = _stacking_shares(fits)
    cv_residuals = shares @ [fit.cv_residuals for fit in fits]
    inclusion = posterior.inclusion
    is_sure = np.minimum(inclusion, 1 - inclusion).sum() < _SURE * inclusion.sum()
    is_unbeaten = (
        is_sure
        and inclusion.mean() < 0.5
        and not _is_clearly_lower(cv_residuals, posterior.cv_residuals)
    )
    has_won = posterior is _best(fits) and _is_clearly_lower(
        posterior.cv_residuals, dense.cv_residuals
    )
    # Where rows say nothing of each other, as those of an identity, only the prior can judge.
    is_blind = np.allclose(posterior.cv_residuals, y, rtol=0, atol=1e-6 * np.abs(y).max())
    fit = posterior
    if not (is_blind or (len(posteriors) == 1 and (is_unbeaten or has_won))):
        is_dense = shares @ [fit.method == "ridge" for fit in fits] > 0.5
        weights = shares @ [fit.weights for fit in fits]
        fit = (dense if is_dense else fit)._replace(
            method="blend", weights=weights, cv_residuals=cv_residuals
        )
    return fit._replace(noise=min(posterior.noise, fit.error))


def _stacking_shares(fits: list[Fit]) -> np.ndarray:
    """Return the shares of the fits, at least 0 and with sum 1, that minimise the held-out error.

    Each squared share also has the cost in `_SHARE_COSTS`, which guards against chance.
    """
    residuals = np.column_stack([fit.cv_residuals for fit in fits]) / (
        _best(fits).error ** 0.5 or 1.0
    )
    costs = np.diag(np.sqrt([_SHARE_COSTS[fit.method] for fit in fits]))
    system = np.vstack([residuals, costs]) / len(residuals) ** 0.5
    shares = optimize.nnls(np.vstack([system, np.ones(len(fits))]), np.r_[0 * system[:, 0], 1])[0]
    return shares / shares.sum()


def _evened_over_copies(weights: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Return the weights, with those of equal columns moved half way to their mean.

    No row can tell whether one of such columns acts or all do, but new rows may differ in them.
    """
    keys = np.random.default_rng(0).standard_normal(len(matrix)) @ matrix / len(matrix) ** 0.5
    groups = np.unique(keys.round(12), return_inverse=True)[1]
    return (weights + (np.bincount(groups, weights) / np.bincount(groups))[groups]) / 2


def _best(fits: list[Fit]) -> Fit:
    """Return the fit with the lowest error on held-out rows."""
    return min(fits, key=lambda fit: fit.error)


def _is_clearly_lower(cv_residuals: np.ndarray, rivals: np.ndarray) -> bool:
    """Return whether `cv_residuals` have a lower mean square than `rivals`, beyond chance.

    The difference must exceed its own standard error.
    """
    gains = rivals**2 - cv_residuals**2
    return bool(gains.mean() > gains.std() / len(gains) ** 0.5)
