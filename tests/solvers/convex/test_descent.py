"""The methods on the host, through `solve` and the estimators, and centring with no copy."""

import numpy as np
import pytest
from hypothesis import given, strategies
from scipy import sparse
from sklearn import linear_model
from sklearn.exceptions import ConvergenceWarning

import gamp_jax as gj
import gamp_jax.sklearn as ours
from gamp_jax.sklearn import samples
from gamp_jax.solvers.convex import descent, working_set
from tests.designs import labelled, measured
from tests.helpers import distance, lasso_model


@pytest.fixture
def as_if_large(monkeypatch):
    monkeypatch.setattr(working_set, "_LARGE_ENTRIES", 1)
    monkeypatch.setattr(samples, "_WORTH_SHARING", 1)
    monkeypatch.setattr(samples, "_WORTH_COMPILING", 1)


@given(
    shape=strategies.tuples(strategies.integers(2, 60), strategies.integers(1, 200)),
    power=strategies.integers(-30, 30),
    share=strategies.floats(1e-4, 1.2),
    l1_ratio=strategies.sampled_from([1.0, 0.5]),
    form=strategies.sampled_from([np.asarray, np.asfortranarray, sparse.csr_array]),
    is_large=strategies.booleans(),
)
def test_the_conditions_of_optimality_hold(shape, power, share, l1_ratio, form, is_large):
    rng = np.random.default_rng(shape)
    values = 10.0**power * (rng.standard_normal(shape) + rng.standard_normal((shape[0], 1)) + 1)
    values[:, -1] = values[:, 0]
    y, weights = rng.standard_normal(shape[0]), rng.integers(1, 4, shape[0])
    top = np.abs((weights * (y - np.average(y, weights=weights))) @ values).max() / weights.sum()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(working_set, "_LARGE_ENTRIES", 1 if is_large else 2**20)
        patch.setattr(samples, "_WORTH_SHARING", 1 if is_large else 2**20)
        fit = ours.ElasticNet(share * top, l1_ratio=l1_ratio).fit(form(values), y, weights)
    errors = weights * (y - fit.predict(values)) / weights.sum()
    pulls = (errors @ values / (share * top) - (1 - l1_ratio) * fit.coef_) / l1_ratio
    assert fit.method_ == "descent"
    assert abs(errors.sum()) < 1e-10
    assert np.abs(pulls).max() < 1 + 1e-4
    np.testing.assert_allclose(pulls[fit.coef_ != 0], np.sign(fit.coef_[fit.coef_ != 0]), atol=1e-4)


@pytest.mark.quick
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_descent_agrees_with_vamp_on_several_right_hand_sides(as_if_large, dtype):
    values, truth, _, y, _ = measured("correlated 0.9")
    ys, truths = np.stack([y, -2 * y], 1), np.stack([truth, -2 * truth], 1)
    result = gj.solve(lasso_model(3.0).observe(values.astype(dtype), ys, truths))
    assert (result.method, result.estimate.dtype) == ("descent", dtype)
    assert np.all(result.converged)
    for k in range(2):
        other = gj.solve(lasso_model(3.0).observe(values, ys[:, k], truths[:, k]), method="vamp")
        assert distance(result.estimate[:, k], other.estimate) < 1e-5
        for name, series in other.metrics.items():
            np.testing.assert_allclose(result.metrics[name][k, -1], series[-1], rtol=1e-4)


def test_when_the_working_set_is_full_another_method_finishes(monkeypatch):
    values, _, _, y, _ = measured("correlated 0.9")
    expected = gj.solve(lasso_model(3.0).observe(values, y))
    assert gj.solve(lasso_model(3.0).observe(values, y), start=expected).steps == 0
    monkeypatch.setattr(descent, "MOST_COLUMNS", 30)
    result = gj.solve(lasso_model(3.0).observe(values, y))
    fit = ours.Lasso(3 / len(y), fit_intercept=False).fit(values, y)
    for method, estimate in ((result.method, result.estimate), (fit.method_, fit.coef_)):
        assert method in ("vamp", "admm")
        assert distance(estimate, expected.estimate) < 1e-6


def test_the_gap_bounds_the_excess_of_an_unfinished_descent():
    values, _, _, y, _ = measured("correlated 0.9")

    def objective(fit):
        return np.mean((y - fit.predict(values)) ** 2) / 2 + 0.01 * np.abs(fit.coef_).sum()

    with pytest.warns(ConvergenceWarning, match="ran out of steps") as caught:
        early = ours.Lasso(0.01, max_iter=40).fit(values, y)
    assert caught[0].filename == __file__
    assert early.n_iter_ == 40
    assert 0 < 1 - objective(ours.Lasso(0.01).fit(values, y)) / objective(early) < early.dual_gap_


@pytest.mark.parametrize("kind", ["gaussian", "correlated 0.5"])
def test_centring_with_no_copy_gives_scikit_learns_fit(as_if_large, kind):
    values, _, _, y, _ = measured(kind)
    values, weights = values + 0.5, np.random.default_rng(0).integers(0, 3, len(y))
    pairs = [
        (ours.Ridge(9.0), linear_model.Ridge(9.0), y),
        (
            ours.LogisticRegression(C=0.1),
            linear_model.LogisticRegression(C=0.1, solver="newton-cholesky", tol=1e-12),
            y > np.median(y),
        ),
    ]
    for fit, peer, targets in pairs:
        fit, peer = (estimator.fit(values, targets, weights) for estimator in (fit, peer))
        assert distance(fit.coef_, peer.coef_) < 1e-6
        np.testing.assert_allclose(fit.intercept_, peer.intercept_, atol=1e-5)
    assert fit.method_ == ("amp" if kind == "gaussian" else "newton")


@pytest.mark.parametrize("form", [np.asarray, sparse.csc_array])
@pytest.mark.parametrize("l1_ratio", [0.0, 0.5, 1.0])
def test_newtons_method_meets_the_logistic_conditions_of_optimality(form, l1_ratio):
    values, _, labels = labelled("breast_cancer, raw")
    weights = np.random.default_rng(0).integers(0, 3, len(labels))
    fit = ours.LogisticRegression(l1_ratio=l1_ratio).fit(form(values), labels, weights)
    errors, coefficients = weights * ((labels > 0) - fit.predict_proba(values)[:, 1]), fit.coef_[0]
    pulls = errors @ values - (1 - l1_ratio) * coefficients
    assert (fit.method_, abs(errors.sum()) < 1e-6) == ("newton", True)
    excess = np.where(coefficients, pulls - l1_ratio * np.sign(coefficients), 0)
    assert max(np.abs(excess).max(), np.abs(pulls).max() - l1_ratio) < 1e-4


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_with_no_penalty_the_estimators_use_solve(form):
    values, y, labels = labelled("diabetes, raw")
    peer = linear_model.LogisticRegression(C=np.inf, solver="newton-cholesky", tol=1e-12)
    pairs = (ours.Ridge(0.0), linear_model.LinearRegression(), y)
    for fit, other, targets in pairs, (ours.LogisticRegression(C=np.inf), peer, labels):
        fit.fit(form(values[:200]), targets[:200])
        other.fit(values[:200], targets[:200])
        assert distance(fit.coef_, other.coef_) < 1e-6
        np.testing.assert_allclose(fit.intercept_, other.intercept_, rtol=1e-6)


def test_a_loose_tolerance_does_not_hand_a_convex_problem_to_a_slower_method():
    values, _, _, y, _ = measured("gaussian")
    result = gj.solve(lasso_model(3.0).observe(values, y), tolerance=1e-3)
    assert (result.method, bool(result.converged)) == ("amp", True)


@pytest.fixture
def regression():
    rng = np.random.default_rng(0)
    values = rng.standard_normal((300, 40))
    return values, values[:, :5].sum(axis=1) + rng.standard_normal(300)


@pytest.mark.parametrize("name", ["Lasso", "Ridge", "LogisticRegression"])
def test_a_sparse_matrix_with_a_column_of_dates_and_repeated_entries(regression, name):
    values, y = regression
    y = y > 0 if name == "LogisticRegression" else y
    options = {} if name == "LogisticRegression" else {"alpha": 0.02}
    expected = getattr(linear_model, name)(tol=1e-12, **options).fit(values, y).coef_
    halves = sparse.csr_array(np.tile(values + 1.7e9 * (np.arange(40) == 2), 2) / 2)
    given = sparse.csr_array((halves.data, halves.indices % 40, halves.indptr), values.shape)
    assert distance(getattr(ours, name)(**options).fit(given, y).coef_, expected) < 1e-5
    assert given.nnz == 2 * values.size


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_rows_of_no_weight_change_nothing(regression, dtype):
    values, y = regression
    expected = ours.LogisticRegression().fit(values[50:], y[50:] > 0).coef_
    values[:50] = 1e12
    fit = ours.LogisticRegression().fit(values.astype(dtype), y > 0, np.arange(300) >= 50)
    assert distance(fit.coef_, expected) < 1e-5


def test_the_intercept_of_float32_samples_with_large_means(regression):
    values, y = regression
    narrow = (values + 1e4).astype(np.float32)
    fit = ours.Ridge().fit(narrow, y)
    assert abs(np.mean(y - narrow.astype(float) @ fit.coef_ - fit.intercept_)) < 1e-6


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_newtons_method_finishes_when_the_penalty_is_a_small_share(dtype):
    rng = np.random.default_rng(0)
    values = rng.standard_normal((5000, 50)).astype(dtype)
    fit = ours.LogisticRegression(l1_ratio=1).fit(values, values[:, 0] > rng.logistic(size=5000))
    assert (fit.method_, fit.n_iter_[0] < 15) == ("newton", True)
