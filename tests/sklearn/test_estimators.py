"""The scikit-learn estimators."""

import subprocess
import sys
import warnings

import numpy as np
import pytest
from scipy import sparse
from sklearn import datasets, linear_model
from sklearn.utils.estimator_checks import check_estimator

import gamp_jax.sklearn as ours
from tests.designs import measured
from tests.helpers import distance

QUICK = {"AutoLasso": {"alphas": 6}, "BayesianSparseRegression": {"components": 1, "max_iter": 6}}


@pytest.mark.parametrize("names", [ours.__all__[:2], ours.__all__[2:]])
def test_scikit_learns_own_checks(names):
    for name in names:
        with warnings.catch_warnings(action="ignore"):  # Some checks' data have no optimum.
            check_estimator(getattr(ours, name)(**QUICK.get(name, {})))


@pytest.mark.parametrize("is_sparse", [False, True])
def test_least_squares_with_an_intercept_and_weights(is_sparse):
    samples, y = datasets.load_diabetes(return_X_y=True, scaled=False)
    weights = np.random.default_rng(0).integers(0, 4, len(y))
    for name in ("Lasso", "ElasticNet", "Ridge"):
        peer = getattr(linear_model, name)(2.0, tol=1e-14, max_iter=10**6).fit(samples, y, weights)
        fit = getattr(ours, name)(2.0).fit(
            sparse.csr_array(samples) if is_sparse else samples, y, weights
        )
        assert distance(fit.coef_, peer.coef_) < 1e-6
        np.testing.assert_allclose(fit.intercept_, peer.intercept_, rtol=1e-6)


@pytest.mark.parametrize("load", [datasets.load_wine, datasets.load_breast_cancer])
def test_logistic_regression_on_raw_data(load):
    samples, labels = load(return_X_y=True)
    labels, options = np.array(["x", "y", "z"])[labels], {"C": 0.5, "class_weight": "balanced"}
    peer = linear_model.LogisticRegression(solver="newton-cholesky", tol=1e-12, **options)
    fit = ours.LogisticRegression(**options).fit(samples, labels)
    assert distance(fit.coef_, peer.fit(samples, labels).coef_) < 1e-5
    np.testing.assert_allclose(fit.predict_proba(samples), peer.predict_proba(samples), atol=1e-5)


def test_a_path_equals_scikit_learns():
    samples, _, _, y, _ = measured("gaussian")
    alphas, coefficients, _ = ours.Lasso(fit_intercept=False).path(samples, y, 8)
    expected = linear_model.lasso_path(samples, y, alphas=8, tol=1e-13, max_iter=10**6)
    np.testing.assert_allclose(alphas, expected[0])
    assert distance(coefficients, expected[1]) < 1e-6


def test_samples_that_are_equal_by_chance_do_not_hide_the_noise():
    rng = np.random.default_rng(0)
    samples = rng.integers(2, size=(200, 3))
    y = 1.0 * (samples[:, 0] + 0.6 * rng.standard_normal(200) > 1)
    fit = ours.BayesianSparseRegression(components=1).fit(samples, y)
    np.testing.assert_allclose(fit.noise_variance_, np.var(y - fit.predict(samples)), rtol=0.03)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_prior_learned_from_one_coefficient_leaves_it_at_least_squares(dtype):
    rng = np.random.default_rng(0)
    samples = rng.standard_normal((60, 8))
    y = samples[:, 0] + 0.3 * rng.standard_normal(60)
    fit = ours.BayesianSparseRegression(components=1, max_iter=60).fit(samples.astype(dtype), y)
    expected, standard_error = np.polyfit(samples[:, 0], y, 1)[0] * np.eye(8)[0], 0.3 / 60**0.5
    np.testing.assert_allclose(fit.coef_, expected, atol=standard_error / 10)


def test_the_self_tuning_regressors_do_as_well_as_cross_validation():
    samples, truth, _, y, _ = measured("correlated 0.5")
    y = y + 5 + np.random.default_rng(0).standard_normal(len(y))
    validated = distance(linear_model.LassoCV(max_iter=10**5).fit(samples, y).coef_, truth)
    assert distance(ours.AutoLasso(alphas=30).fit(samples, y).coef_, truth) < 1.15 * validated
    bayesian = ours.BayesianSparseRegression().fit(samples, y)
    assert distance(bayesian.coef_, truth) < 0.8 * validated
    assert abs(bayesian.intercept_ - 5) < 0.3


def test_descent_and_newton_never_start_jax():
    script = (
        "import jax, numpy as np, gamp_jax.sklearn as ours\n"
        "X = np.random.default_rng(0).standard_normal((40, 5))\n"
        "ours.Lasso(0.1).fit(X, X[:, 0]), ours.LogisticRegression().fit(X, X[:, 0] > 0)\n"
        "jax.config.update('jax_num_cpu_devices', 3)  # This raises once a backend has started.\n"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
