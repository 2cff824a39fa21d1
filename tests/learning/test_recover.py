"""The self-tuning fit behind `recover` and `BayesianSparseRegression`, on awkward tables."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse, stats
from scipy.sparse.linalg import aslinearoperator
from sklearn.linear_model import BayesianRidge

import gamp_jax as gj
from benchmarks import tables
from gamp_jax import channels, models, priors
from gamp_jax.learning.tables import convex
from gamp_jax.learning.tables import fit as table_fits
from gamp_jax.learning.tables.cross_validation import Regression
from gamp_jax.sklearn import AutoLasso, BayesianSparseRegression
from tests.helpers import distance


def five_effects(rows=100, size=200):
    rng, truth = np.random.default_rng(0), 1.0 * (np.arange(size) < 5)
    samples = rng.standard_normal((rows, size))
    return samples, samples @ truth + rng.standard_normal(rows), truth


def linked_markers(seed):
    """1,000 markers that copy 100 loci. Eight have effects, and the noise has variance 0.5."""
    rng = np.random.default_rng(seed)
    loci = rng.binomial(2, 0.3, (600, 100)).astype(float)
    markers = stats.zscore(loci[:, np.minimum(rng.geometric(0.06, 1000), 100) - 1])
    effects = np.zeros(1000)
    effects[rng.choice(1000, 8, replace=False)] = rng.standard_normal(8)
    effects *= np.sqrt(0.5 / np.var(markers @ effects))
    return markers, markers[:400] @ effects + 0.5**0.5 * rng.standard_normal(400), effects


@pytest.mark.slow
def test_a_slice_of_the_survey_is_near_or_ahead_of_ridge_and_the_lasso():
    ratios = [tables.ratios(case, 0)[0] for case in tables.CASES[::3]]
    assert max(ratios) < 1.3
    assert np.median(ratios) < 1


@pytest.mark.parametrize("seed", range(3))
def test_spectra_beside_a_column_of_ones_are_predicted_as_by_bayesian_ridge(seed):
    rng = np.random.default_rng(seed)
    bands = np.exp(-(((np.linspace(0, 1, 401) - rng.random((8, 1))) / 0.05) ** 2))
    amounts = 1 + 0.05 * rng.standard_normal((60, 8))
    matrix = np.c_[0.3 * amounts @ bands + 1e-3 * rng.standard_normal((60, 401)), np.ones(60)]
    y = 57 + 30 * amounts[:, 0] + 0.2 * rng.standard_normal(60)
    peer = BayesianRidge(fit_intercept=False).fit(matrix[:45], y[:45]).coef_
    ours, theirs = (
        np.mean((matrix @ weights - y)[45:] ** 2) / y.var()
        for weights in (gj.recover(matrix[:45], y[:45]).estimate, peer)
    )
    assert ours < theirs + 0.05


def test_markers_in_perfect_linkage_leave_the_noise_at_its_true_value():
    markers, y, effects = linked_markers(4)
    fit = BayesianSparseRegression().fit(markers[:400], y)
    # A variance from 400 rows has a standard error of 7%.
    np.testing.assert_allclose([fit.noise_variance_, fit.test_error_], 0.5, rtol=0.21)
    assert np.var(markers[400:] @ (fit.coef_ - effects)) < 0.06


@pytest.mark.slow
def test_learning_does_not_let_the_noise_run_away_on_linked_columns():
    rng = np.random.default_rng(2)
    markers = tables.genotypes(rng, 1080, 200)
    markers = (markers - markers.mean(axis=0)) / markers.std(axis=0)
    clean = markers @ (rng.standard_normal(200) * (rng.permutation(200) < 6))
    y = clean / clean.std() + 0.3 * rng.standard_normal(1080)
    guess = models.GLM(priors.GaussBernoulli(0.1, 0, 0.05), channels.Gaussian(0.01))
    learned = gj.learn(guess.observe(markers[:80], y[:80]))
    assert learned.converged
    # A variance from 70 degrees of freedom has a standard error of 17%.
    np.testing.assert_allclose(learned.model.channel.variance, 0.09, rtol=0.5)
    assert np.mean((markers @ learned.estimate - y)[80:] ** 2) < 2 * 0.09


@pytest.mark.parametrize("kind", [AutoLasso, BayesianSparseRegression])
def test_only_the_ratios_of_weights_matter(kind):
    samples, y, truth = five_effects()
    plain, weights = kind().fit(samples, y).coef_, np.random.default_rng(1).uniform(0.5, 2, 100)
    assert set(np.argsort(plain)[-5:]) == set(np.flatnonzero(truth))
    for fit in (kind().fit(samples, y, 2.0), kind().fit(np.tile(samples, (2, 1)), np.tile(y, 2))):
        assert distance(fit.coef_, plain) < 1e-6
    small, large = (kind().fit(samples, y, scale * weights).coef_ for scale in (1e-9, 1e6))
    assert distance(small, large) < 1e-6


@settings(max_examples=10)
@given(st.integers(0, 10**6), st.integers(-60, 60))
def test_predictions_ignore_units_offsets_and_constant_columns(seed, decade):
    (samples, y, _), rng = five_effects(60, 8), np.random.default_rng(seed)
    # The first columns hold the effects, so these units say nothing of use.
    changed = (samples + rng.uniform(-1e3, 1e3, 8)) * 10.0 ** (decade + 3 * np.arange(8))
    changed = np.c_[changed, np.full(60, 0.1) + rng.choice([0, 1e-17], 60)]
    plain, other = gj.recover(samples, y, intercept=True), gj.recover(changed, 1e3 * y + 7)
    expected = 1e3 * (samples @ plain.estimate + plain.intercept) + 7
    assert distance(changed @ other.estimate, expected) < 1e-6
    np.testing.assert_allclose(other.model.channel.variance, 1e6 * plain.model.channel.variance)


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array, aslinearoperator])
def test_an_ordinary_table_has_the_slopes_and_intercepts_of_least_squares(form):
    rng = np.random.default_rng(0)
    houses = rng.uniform([1, 40, 1], [80, 250, 7], (40, 3))
    prices = houses @ [[-300, 500], [1200, 90], [4000, -6000]] + rng.normal(
        [5e4, -9e4], 3000, (40, 2)
    )
    full = np.c_[houses, np.ones(40)]
    errors = 3000 * np.linalg.inv(full.T @ full).diagonal()[:, None] ** 0.5
    learned = gj.recover(form(houses), prices, intercept=True)
    found = np.vstack([learned.estimate, learned.intercept])
    assert np.all(np.abs(found - np.linalg.lstsq(full, prices)[0]) < errors / 2)
    assert learned.solution.variance is None


@pytest.mark.parametrize("mean", [0, 1])
def test_a_signal_beyond_the_reach_of_the_lasso_is_recovered_with_nothing_compiled(mean, caplog):
    rng = np.random.default_rng(0)
    truth = rng.standard_normal(400) * (rng.permutation(400) < 100)
    matrix = mean + rng.standard_normal((200, 400))
    y = matrix @ truth + 0.01 * rng.standard_normal(200)
    gj.recover(matrix[:9, :3], y[:9])
    with jax.log_compiles():
        learned = gj.recover(matrix, y)
    assert not caplog.records
    oracle = np.zeros(400)
    oracle[truth != 0] = np.linalg.lstsq(matrix[:, truth != 0], y)[0]
    assert distance(learned.estimate, truth) < 1.3 * distance(oracle, truth)
    np.testing.assert_allclose(learned.model.prior.rho, 0.25, atol=0.02)


@pytest.mark.slow
def test_a_matrix_too_large_for_the_host_is_centred_and_scaled(monkeypatch):
    monkeypatch.setattr(table_fits, "_MOST_FLOPS", 0)
    (samples, y, truth), units = five_effects(), np.geomspace(1e-3, 1e3, 200)
    learned = gj.recover((samples + 4) * units, y + 9, intercept=True, components=1)
    assert np.sum((learned.estimate * units - truth) ** 2) < 0.3
    assert abs(learned.intercept + 4 * units @ learned.estimate - 9) < 0.3


def test_the_held_out_residuals_of_ridge_are_those_of_refits():
    samples, y, _ = five_effects(20, 30)
    fit = convex.ridge(Regression(samples, y[:, None]), 0)
    penalty = np.mean((y - samples @ fit.weights) @ samples / fit.weights)
    for row in range(3):
        rest, targets = np.delete(samples, row, 0), np.delete(y, row)
        weights = np.linalg.solve(rest.T @ rest + penalty * np.eye(30), targets @ rest)
        np.testing.assert_allclose(fit.cv_residuals[row], y[row] - samples[row] @ weights)


def test_columns_that_only_new_rows_tell_apart_share_their_weight():
    samples, y, _ = five_effects(100, 20)
    slopes = gj.recover(np.c_[samples, samples[:, 0]], y + 50 * samples[:, 0]).estimate[[0, -1]]
    np.testing.assert_allclose(slopes.sum(), 51, atol=0.3)
    assert slopes.min() > 51 / 5


def test_degenerate_tables_are_fitted_exactly_or_flagged():
    samples, y, _ = five_effects(30, 4)
    assert distance(gj.recover(samples, samples[:, 0]).estimate, np.eye(4)[0]) < 1e-8
    constant = gj.recover(samples, np.full(30, 3.0), intercept=True)
    assert (constant.intercept, constant.estimate.any()) == (3, False)
    with pytest.warns(gj.ConvergenceWarning, match="too few distinct rows"):
        assert not gj.recover(samples[:2], y[:2], intercept=True).converged
    with pytest.raises(ValueError, match="y must have shape"):
        gj.recover(samples, y[1:])
