"""What the estimators share: checking their data, and scoring new samples."""

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from gamp_jax._utils import checks
from gamp_jax.operators.matrix import HostMatrix

MatrixLike = ArrayLike | sparse.sparray | sparse.spmatrix
"""These are samples as scikit-learn takes them: an array, a data frame or a sparse matrix."""


class AbstractEstimator(BaseEstimator):
    """An estimator fits the linear scores X · `coef_`ᵀ + `intercept_`."""

    coef_: np.ndarray
    intercept_: np.ndarray | float
    fit_intercept: bool

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _validated(
        self, X: MatrixLike, y: ArrayLike, **options: bool
    ) -> tuple[HostMatrix, np.ndarray]:
        """Return X and y after scikit-learn's `validate_data`, which gets the `options`.

        X may still hold NaN or infinity. `Samples` finds those in a pass that it makes anyway.
        """
        checks.instance("fit_intercept", self.fit_intercept, bool | np.bool_, "a boolean")
        formats = ["csr", "csc", "coo"] if self.__sklearn_tags__().input_tags.sparse else False
        settings = options | {"dtype": [np.float64, np.float32], "ensure_all_finite": False}
        return validate_data(self, X, y, accept_sparse=formats, **settings)  # pyright: ignore[reportReturnType, reportArgumentType]

    def _scores(self, X: MatrixLike) -> np.ndarray:
        """Return the fitted model's scores X · `coef_`ᵀ + `intercept_` for new samples."""
        check_is_fitted(self)
        samples = validate_data(self, X, accept_sparse=["csr", "csc", "coo"], reset=False)  # pyright: ignore[reportArgumentType]
        return samples @ self.coef_.T + self.intercept_
