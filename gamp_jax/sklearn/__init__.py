"""Estimators with scikit-learn's interface, parameters and scaling."""

import importlib.util

if importlib.util.find_spec("sklearn") is None:
    raise ImportError("gamp_jax.sklearn needs scikit-learn: pip install '.[sklearn]' in a clone.")

from gamp_jax.sklearn.classification import LogisticRegression
from gamp_jax.sklearn.regression import ElasticNet, Lasso, Ridge
from gamp_jax.sklearn.self_tuning import AutoLasso, BayesianSparseRegression

__all__ = [
    "AutoLasso",
    "BayesianSparseRegression",
    "ElasticNet",
    "Lasso",
    "LogisticRegression",
    "Ridge",
]
