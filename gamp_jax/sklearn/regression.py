"""Penalised least squares."""

import abc
from collections.abc import Iterable, Iterator, Sequence
from itertools import starmap
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import RegressorMixin, clone
from sklearn.utils import Tags

from gamp_jax._utils import checks
from gamp_jax.sklearn.base import AbstractEstimator, MatrixLike
from gamp_jax.sklearn.fitting import Fit, Fitter
from gamp_jax.sklearn.samples import Samples


class AbstractRegressor(RegressorMixin, AbstractEstimator):
    """A regressor predicts each target by its linear score."""

    def predict(self, X: MatrixLike) -> np.ndarray:
        """Return the predicted targets X · `coef_`ᵀ + `intercept_` of new samples."""
        return self._scores(X)


class AbstractLeastSquares(AbstractRegressor, abc.ABC):
    """These regressors minimise a sum of squares plus an elastic net, at a stated penalty."""

    def __init__(
        self,
        alpha: float = 1.0,
        *,
        fit_intercept: bool = True,
        max_iter: int | None = None,
        tol: float | None = None,
    ) -> None:
        self.alpha, self.fit_intercept = alpha, fit_intercept
        self.max_iter, self.tol = max_iter, tol

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    @abc.abstractmethod
    def strengths(self, alpha: float, total_weight: float) -> tuple[float, float]:
        """Return (l1, l2) such that the objective is Σ sᵢ rᵢ²/2 + l1 ‖w‖₁ + l2 ‖w‖²/2.

        `total_weight` is the sum of the samples' weights sᵢ, and rᵢ are the residuals.
        """

    def fit(self, X: MatrixLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Fit the coefficients to the samples `X` and the targets `y`, and return the estimator."""
        data, targets, mean = self._prepared(X, y, sample_weight)
        (fit,) = self._fits(data, targets, [self.alpha])
        self.coef_, self.intercept_ = data.coefficients(fit.weights, mean + fit.intercept)
        self.n_iter_, self.dual_gap_ = int(np.max(fit.steps)), np.asarray(fit.gap)[()]
        self.method_ = fit.method
        return self

    def path(
        self,
        X: MatrixLike,
        y: ArrayLike,
        alphas: int | Sequence[float] = 50,
        sample_weight: ArrayLike | None = None,
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return falling penalties, and along a last axis the coefficients and intercepts at each.

        A whole number of `alphas` spans a factor of 1000, from where the fit starts to move.
        """
        data, targets, mean = clone(self)._prepared(X, y, sample_weight)  # pyright: ignore[reportAttributeAccessIssue]
        if np.ndim(alphas) == 0:
            l1, l2 = self.strengths(1.0, data.weights.sum())
            top = (
                data.largest_penalty(targets) / l1
                if l1
                else 10 * data.mean_square() * data.rows / l2
            )
            alphas = (top or 1.0) * np.geomspace(1, 1e-3, checks.count("alphas", alphas))  # pyright: ignore[reportAssignmentType]
        falling = np.sort(checks.vector("alphas", alphas))[::-1]
        found = [
            data.coefficients(f.weights, mean + f.intercept)
            for f in self._fits(data, targets, falling)
        ]
        coefficients, intercepts = (np.stack(part, -1) for part in zip(*found, strict=True))
        return falling, coefficients, intercepts

    def _prepared(
        self, X: MatrixLike, y: ArrayLike, weights: ArrayLike | None
    ) -> tuple[Samples, np.ndarray, np.ndarray]:
        """Return the checked samples, the centred and weighted targets, and the targets' mean."""
        values, targets = self._validated(X, y, multi_output=True, y_numeric=True)
        targets = targets.ravel() if targets.shape[1:] == (1,) else targets
        data = Samples(values, weights, self.fit_intercept, is_linear=True)
        return data, *data.targets(targets)

    def _fits(self, data: Samples, targets: np.ndarray, alphas: Iterable[float]) -> Iterator[Fit]:
        """Return an iterator over the fits at `alphas`, each of which starts from the last."""
        total = data.weights.sum()
        strengths = [self.strengths(float(checks.non_negative("alpha", a)), total) for a in alphas]
        return starmap(Fitter(data, targets, self.max_iter, self.tol), strengths)


class Lasso(AbstractLeastSquares):
    """The LASSO minimises ‖y − X w − b‖²/(2n) + `alpha` ‖w‖₁.

    It stops after `max_iter` steps, or once the relative duality gap `dual_gap_` is below `tol`:
    by default 1e-9, or 1e-6 where rounding allows no less. `method_` says what ran. For AMP and
    its relatives, the two are `solve`'s `steps` and `tolerance`.
    """

    def strengths(self, alpha: float, total_weight: float) -> tuple[float, float]:
        return alpha * total_weight, 0.0


class Ridge(AbstractLeastSquares):
    """Ridge regression minimises ‖y − X w − b‖² + `alpha` ‖w‖². `Lasso` explains the rest."""

    def strengths(self, alpha: float, total_weight: float) -> tuple[float, float]:
        return 0.0, alpha


class ElasticNet(AbstractLeastSquares):
    """This is `Lasso` with the penalty `alpha` (`l1_ratio` ‖w‖₁ + (1 − `l1_ratio`) ‖w‖²/2)."""

    def __init__(
        self,
        alpha: float = 1.0,
        *,
        l1_ratio: float = 0.5,
        fit_intercept: bool = True,
        max_iter: int | None = None,
        tol: float | None = None,
    ) -> None:
        super().__init__(alpha, fit_intercept=fit_intercept, max_iter=max_iter, tol=tol)
        self.l1_ratio = l1_ratio

    def strengths(self, alpha: float, total_weight: float) -> tuple[float, float]:
        return mixed(alpha * total_weight, self.l1_ratio)


def mixed(strength: float, l1_ratio: float) -> tuple[float, float]:
    """Return the strengths of ‖w‖₁ and of ‖w‖²/2, which share `strength` by `l1_ratio`."""
    checks.number("l1_ratio", l1_ratio, lambda x: (x >= 0) & (x <= 1), "from 0 to 1")
    return strength * l1_ratio, strength * (1 - l1_ratio)
