"""Logistic regression, for two classes or more."""

from collections.abc import Iterator, Sequence
from itertools import starmap
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import special
from sklearn.base import ClassifierMixin, clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets

from gamp_jax._utils import checks
from gamp_jax.sklearn.base import AbstractEstimator, MatrixLike
from gamp_jax.sklearn.fitting import Fit, Fitter
from gamp_jax.sklearn.regression import mixed
from gamp_jax.sklearn.samples import Samples, checked_weights


class LogisticRegression(ClassifierMixin, AbstractEstimator):
    """This minimises `C` Σ cross-entropy + `l1_ratio` ‖w‖₁ + (1 − `l1_ratio`) ‖w‖²/2.

    More than two classes are fitted together, as a multinomial. `C=np.inf` is no penalty. `Lasso`
    explains `max_iter` and `tol`.
    """

    def __init__(
        self,
        *,
        C: float = 1.0,
        l1_ratio: float = 0.0,
        fit_intercept: bool = True,
        class_weight: dict[object, float] | str | None = None,
        max_iter: int | None = None,
        tol: float | None = None,
    ) -> None:
        self.C, self.l1_ratio, self.fit_intercept = C, l1_ratio, fit_intercept
        self.class_weight, self.max_iter, self.tol = class_weight, max_iter, tol

    def fit(self, X: MatrixLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Fit the coefficients to the samples `X` and the labels `y`, and return the estimator."""
        ((self.coef_, self.intercept_, fit),) = self._fits(X, y, sample_weight, [self.C])
        self.n_iter_, self.dual_gap_ = np.array([fit.steps]), np.asarray(fit.gap)[()]
        self.method_ = fit.method
        return self

    def path(
        self,
        X: MatrixLike,
        y: ArrayLike,
        Cs: int | Sequence[float] = 10,
        sample_weight: ArrayLike | None = None,
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return rising values of C, and along a last axis the coefficients and intercepts at each.

        A whole number of `Cs` spans 1e-4 to 1e4.
        """
        given = np.geomspace(1e-4, 1e4, checks.count("Cs", Cs)) if np.ndim(Cs) == 0 else Cs
        rising = np.sort(checks.vector("Cs", given))
        found = clone(self)._fits(X, y, sample_weight, rising)  # pyright: ignore[reportAttributeAccessIssue]
        coefficients, intercepts, _ = zip(*found, strict=True)
        return rising, np.stack(coefficients, -1), np.stack(intercepts, -1)

    def decision_function(self, X: MatrixLike) -> np.ndarray:
        """Return each sample's score for each class, or with two classes its log-odds."""
        scores = self._scores(X)
        return scores[:, 0] if len(self.classes_) == 2 else scores

    def predict_log_proba(self, X: MatrixLike) -> np.ndarray:
        """Return the logarithm of each sample's probability of each of `classes_`."""
        scores = self._scores(X)
        return special.log_softmax(np.pad(scores, ((0, 0), (int(scores.shape[1] == 1), 0))), axis=1)

    def predict_proba(self, X: MatrixLike) -> np.ndarray:
        """Return each sample's probability of each of `classes_`."""
        return np.exp(self.predict_log_proba(X))

    def predict(self, X: MatrixLike) -> np.ndarray:
        """Return the likeliest class of each sample."""
        best = self.predict_log_proba(X).argmax(axis=1)
        return self.classes_[best]

    def _fits(
        self,
        X: MatrixLike,
        y: ArrayLike,
        weights: ArrayLike | None,
        values: Sequence[float] | np.ndarray,
    ) -> Iterator[tuple[np.ndarray, np.ndarray, Fit]]:
        """Yield the coefficients, the intercepts and the fit at each of these `values` of C."""
        samples, y = self._validated(X, y)
        check_classification_targets(y)
        self.classes_, labels = np.unique(y, return_inverse=True)
        if (count := len(self.classes_)) < 2:
            raise ValueError(
                f"Samples of at least 2 classes are needed, but there is one class: {y[0]}."
            )
        weights = checked_weights(weights, len(y))
        if not (totals := np.bincount(labels, weights)).all() and self.fit_intercept:
            message = (
                f"Class {self.classes_[totals.argmin()]} has no weight, so no finite intercept."
            )
            checks.warn(message, ConvergenceWarning)
        shares = compute_class_weight(
            self.class_weight, classes=self.classes_, y=y, sample_weight=weights
        )
        data = Samples(samples, weights * shares[labels], self.fit_intercept, is_linear=False)
        labels = labels[data.kept]
        targets = 2.0 * labels - 1 if count == 2 else np.eye(count)[labels]
        checks.require("C", checks.real_array("C", values), lambda c: c > 0, "positive")
        strengths = [mixed(1 / value, self.l1_ratio) for value in values]
        for fit in starmap(Fitter(data, targets, self.max_iter, self.tol), strengths):
            coefficients, intercept = data.coefficients(fit.weights, fit.intercept)
            intercept = np.atleast_1d(intercept - (count > 2) * np.mean(intercept))
            yield np.atleast_2d(coefficients), intercept, fit
