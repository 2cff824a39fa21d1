"""What the estimators share: checking their data, and scoring new ones."""

from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted, validate_data

from gamp_jax._utils import checks


class AbstractEstimator(BaseEstimator):
    coef_: np.ndarray
    intercept_: Any

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _validated(self, X: Any, y: Any, **options: Any) -> Any:
        checks.instance("fit_intercept", vars(self)["fit_intercept"], bool | np.bool_, "a boolean")
        formats = ["csr", "csc", "coo"] if self.__sklearn_tags__().input_tags.sparse else False
        # `Samples` checks that X is finite, in a pass that it makes anyway.
        options |= {"dtype": [np.float64, np.float32], "ensure_all_finite": False}
        return validate_data(self, X, y, accept_sparse=formats, **options)

    def _scores(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        samples: Any = validate_data(self, X, accept_sparse=["csr", "csc", "coo"], reset=False)
        return samples @ self.coef_.T + self.intercept_
