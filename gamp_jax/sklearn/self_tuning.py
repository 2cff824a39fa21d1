"""Sparse regressors that need no penalty."""

from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import optimize, special
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags, assert_all_finite

from gamp_jax._utils import checks
from gamp_jax.learning.recovery import recover_weighted
from gamp_jax.learning.standardised import merge_duplicate_rows
from gamp_jax.sklearn.base import MatrixLike
from gamp_jax.sklearn.fitting import Fitter
from gamp_jax.sklearn.regression import AbstractRegressor
from gamp_jax.sklearn.samples import Samples, checked_weights

_MOST_LEVERAGE = 0.8
"""Beyond this leverage, the estimate of the risk is mostly noise."""


class AutoLasso(AbstractRegressor):
    """This is a `Lasso` that picks its penalty `alpha_`, with no folds to fit.

    Along a path of `alphas` penalties, down to `eps` of the largest, it minimises the mean squared
    residual over (1 − non-zeros/n)². That is the noise level that AMP measures, and estimates the
    error on a new sample, also for correlated features. Only the ratios of weights matter.
    """

    def __init__(self, *, alphas: int = 50, eps: float = 1e-3, fit_intercept: bool = True) -> None:
        self.alphas, self.eps, self.fit_intercept = alphas, eps, fit_intercept

    def fit(self, X: MatrixLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Fit a path of penalties to `X` and `y`, keep the best, and return the estimator."""
        X, y = self._validated(X, y, y_numeric=True)
        assert_all_finite(X, input_name="X")
        rows, shares = merge_duplicate_rows(X, y, checked_weights(sample_weight, len(y)))
        data = Samples(X, np.bincount(rows, shares, len(y)), self.fit_intercept, is_linear=True)
        (targets, mean), total = data.targets(y), data.weights.sum()
        shares = np.geomspace(
            1, float(checks.fraction("eps", self.eps)), checks.count("alphas", self.alphas)
        )
        strengths = (data.largest_penalty(targets) or 1.0) * shares
        found, risks, fitter = [], [], Fitter(data, targets)
        for strength in strengths:
            found.append(data.coefficients(fitter(strength, 0.0).weights, mean))
            # At the largest penalty a coefficient may be left with rounding error.
            sizes = np.abs(found[-1][0]) * (len(found) > 1)
            freedom = int(np.count_nonzero(sizes > 1e-9 * sizes.max())) + self.fit_intercept
            if freedom > _MOST_LEVERAGE * data.rows:
                risks.append(np.inf)
                break
            leverages = _leverages(data.weights, freedom)
            if leverages @ leverages > _MOST_LEVERAGE * freedom:  # The heavy rows are used up.
                risks.append(np.inf)
                continue
            risks.append(np.mean((data.residual(targets, found[-1][0]) / (1 - leverages)) ** 2))
        self.alphas_, self.risks_ = strengths[: len(risks)] / total, np.array(risks)
        best = int(np.argmin(self.risks_))
        self.alpha_, (self.coef_, self.intercept_) = self.alphas_[best], found[best]
        return self


class BayesianSparseRegression(AbstractRegressor):
    """This is the fit of `gamp_jax.recover`: a posterior mean, checked against ridge and the LASSO.

    The learned prior, `prior_`, is 0 or a mixture of `components` Gaussians, and is that of the
    coefficients times their features' deviations. `noise_variance_` is that of a sample of average
    weight, and `test_error_` estimates the mean squared error on new samples. Only the ratios of
    weights matter.
    """

    def __init__(
        self, *, components: int = 3, fit_intercept: bool = True, max_iter: int = 200
    ) -> None:
        self.components, self.fit_intercept, self.max_iter = components, fit_intercept, max_iter

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = False
        return tags

    def fit(self, X: MatrixLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Learn the prior, the noise and the coefficients from `X` and `y`, and return self."""
        X, y = self._validated(X, y, y_numeric=True)
        assert_all_finite(X, input_name="X")
        weights = checked_weights(sample_weight, len(y))
        settings = self.fit_intercept, self.components, checks.count("max_iter", self.max_iter)
        learned, self.prior_ = recover_weighted(X, y, weights, *settings, throw=False)
        if not learned.converged:
            checks.warn("The fit did not pass its check on held-out rows.", ConvergenceWarning)
        self.coef_ = np.asarray(learned.estimate)
        self.intercept_ = float(np.asarray(learned.intercept)) if self.fit_intercept else 0.0
        self.noise_variance_ = float(np.asarray(learned.model.gaussian_noise))
        self.test_error_, self.n_iter_ = float(np.asarray(learned.test_error)), len(learned.history)
        return self


def _leverages(weights: np.ndarray, freedom: int) -> np.ndarray:
    """Return hᵢ = wᵢ t/(1 + wᵢ t), with t such that they sum to the degrees of `freedom`.

    They are the leverages of weighted rows in a large random design, and `freedom`/n if the
    weights are equal.
    """
    if not freedom or not np.ptp(weights):
        return np.full(len(weights), freedom / len(weights))
    logs = np.log(weights)
    reach = np.abs(logs).max() + np.log(len(logs)) + 2
    level = optimize.brentq(lambda t: special.expit(logs + t).sum() - freedom, -reach, reach)
    return special.expit(logs + level)
