"""`solve` against other solvers, and the inputs on which a plain AMP goes wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import Lasso, LogisticRegression

import gamp_jax as gj
from gamp_jax import channels, losses, models, penalties, priors
from tests.helpers import distance, sparse_recovery


def regression(seed, rows=200, columns=400):
    rng = np.random.default_rng(seed)
    matrix = rng.standard_normal((rows, columns))
    truth = rng.standard_normal(columns) * (rng.random(columns) < 0.1)
    return matrix, matrix @ truth + 0.5 * rng.standard_normal(rows)


def lasso(matrix, y, lam, **options):
    model = models.GLM(denoiser=penalties.L1(lam), loss=losses.Square())
    return gj.solve(model.observe(matrix, y), **options)


# A run stops at a relative step of 2e-6 or 1e-10, and contracts by at least 2% a step.
PRECISIONS = [(np.float32, 1e-4), (np.float64, 1e-8)]


@pytest.mark.quick
@pytest.mark.parametrize(("dtype", "tolerance"), PRECISIONS)
@pytest.mark.parametrize("fraction", [0.3, 0.05, 0.01])
def test_lasso_equals_scikit_learn(dtype, tolerance, fraction):
    for seed in range(8):
        matrix, y = regression(seed)
        lam = fraction * np.abs(y @ matrix).max()
        peer = Lasso(lam / len(y), fit_intercept=False, tol=1e-14, max_iter=100_000).fit(matrix, y)
        result = lasso(matrix.astype(dtype), y, lam)
        assert result.converged
        assert result.variance is None
        assert distance(result.estimate, peer.coef_) < tolerance


@pytest.mark.parametrize(("dtype", "tolerance"), PRECISIONS)
@pytest.mark.parametrize(
    ("penalty", "peer"),
    [
        (penalties.L2(2.0), LogisticRegression(C=0.5, solver="newton-cholesky")),
        (penalties.L1(5.0), LogisticRegression(C=0.2, l1_ratio=1, solver="saga", random_state=0)),
    ],
)
def test_logistic_regression_equals_scikit_learn(dtype, tolerance, penalty, peer):
    matrix, y = regression(0, 600, 150)
    peer.set_params(fit_intercept=False, tol=1e-12, max_iter=100_000).fit(matrix, np.sign(y))
    model = models.GLM(denoiser=penalty, loss=losses.Logistic())
    result = gj.solve(model.observe(matrix.astype(dtype), np.sign(y)))
    assert distance(result.estimate, peer.coef_[0]) < tolerance
    margins = np.sign(y) * (matrix @ peer.coef_[0])
    np.testing.assert_allclose(
        result.metrics["train_loss"][-1], np.logaddexp(0, -margins).mean(), rtol=1e-4
    )
    np.testing.assert_allclose(result.metrics["train_error"][-1], np.mean(margins <= 0), atol=1e-6)


@pytest.mark.parametrize("stated_noise", [0.1, 25.0])
def test_a_dense_prior_gives_ridge_at_the_stated_noise(stated_noise):
    matrix, y = regression(0)
    matrix /= 20
    covariance = np.linalg.inv(matrix.T @ matrix / stated_noise + np.eye(400))
    model = models.GLM(priors.GaussBernoulli(1.0), channels.Gaussian(stated_noise))
    result = gj.solve(model.observe(matrix, y), throw=False)
    assert distance(result.estimate, covariance @ matrix.T @ y / stated_noise) < 1e-4
    np.testing.assert_allclose(
        result.approximate_variance.mean(), np.trace(covariance) / 400, rtol=0.01
    )


@given(st.integers(-6, 6), st.integers(-6, 6), st.integers(0, 3))
def test_the_answer_scales_with_the_matrix_and_the_data(matrix_power, y_power, seed):
    matrix, y = regression(seed)
    a, b = 10.0**matrix_power, 10.0**y_power
    plain, scaled = lasso(matrix, y, 30.0), lasso(a * matrix, b * y, a * b * 30.0)
    assert distance(scaled.estimate * (a / b), np.asarray(plain.estimate)) < 1e-4
    assert abs(int(scaled.steps) - int(plain.steps)) <= 3


@given(st.integers(-6, 6), st.sampled_from([0.0, 1e-2]))
def test_a_bayesian_answer_scales_with_the_signal(power, noise):
    problem, scale = sparse_recovery(noise=noise).sample(jax.random.key(0), 400), 10.0**power
    prior = priors.GaussBernoulli(0.1, variance=scale**2)
    model = models.GLM(prior, channels.Gaussian(noise * scale**2))
    result = gj.solve(model.observe(problem.matrix, scale * problem.y))
    assert distance(result.estimate / scale, np.asarray(gj.solve(problem).estimate)) < 1e-4


@given(st.integers(0, 1000))
def test_the_answer_follows_a_permutation(seed):
    (matrix, y), rng = regression(0), np.random.default_rng(seed)
    rows, columns = rng.permutation(200), rng.permutation(400)
    expected = np.asarray(lasso(matrix, y, 30.0).estimate)[columns]
    assert distance(lasso(matrix[rows][:, columns], y[rows], 30.0).estimate, expected) < 1e-4


@pytest.mark.parametrize(("matrix_scale", "y_scale", "lam"), [(1, 0, 1), (0, 1, 1), (1, 1, 1e5)])
def test_a_zero_solution_is_exact(matrix_scale, y_scale, lam):
    matrix, y = regression(0)
    result = lasso(matrix_scale * matrix, y_scale * y, lam)
    assert result.converged
    assert not result.estimate.any()


def test_a_long_noiseless_run_ends_exact(key):
    result = gj.solve(sparse_recovery(noise=0.0).sample(key, 1000), steps=200, tolerance=0)
    assert result.steps == 200
    assert result.metrics["mse"][30:].max() < 1e-13


def test_the_solver_does_not_read_the_truth(key):
    model = sparse_recovery()
    problem = model.sample(key, 400)
    blind = gj.solve(model.observe(problem.matrix, problem.y))
    misled = gj.solve(model.observe(problem.matrix, problem.y, truth=-problem.truth))
    np.testing.assert_allclose(blind.estimate, misled.estimate, atol=1e-5)
    assert "mse" not in blind.metrics


def test_statuses_and_held_metrics(key):
    problem = sparse_recovery().sample(key, 400)
    done, short = gj.solve(problem), gj.solve(problem, steps=3)
    assert done.status == gj.Status.converged
    assert np.ptp(done.metrics["mse"][done.steps - 1 :]) == 0
    np.testing.assert_allclose(
        done.metrics["mse"][-1], np.mean((done.estimate - problem.truth) ** 2), rtol=1e-5
    )
    assert short.status == gj.Status.out_of_steps
    np.testing.assert_allclose(short.metrics["mse"], done.metrics["mse"][:3], rtol=1e-5)


def test_divergence_raises_with_its_cause_unless_told_not_to():
    matrix, y = regression(0)
    with pytest.raises(gj.DivergenceError, match=r"step \d+: the estimate grew"):
        lasso(matrix + 1, y, 1.0, method="amp")
    result = lasso(matrix + 1, y, 1.0, method="amp", throw=False)
    assert result.status == gj.Status.diverged
    assert np.isnan(result.estimate).all()
    finite = np.isfinite(result.metrics["train_loss"])
    np.testing.assert_array_equal(finite, np.arange(500) < result.steps - 1)
    broken = models.GLM(denoiser=lambda r, variance: jnp.log(r), loss=losses.Square())
    with pytest.raises(gj.DivergenceError, match=r"step 1: NaN .* \('signal', 'output'\)"):
        gj.solve(broken.observe(matrix, y))


def test_running_out_of_the_default_steps_warns():
    with pytest.warns(gj.ConvergenceWarning, match="500 steps"):
        lasso(*regression(0), 30.0, damping=0.999, method="amp")


@pytest.mark.quick
def test_one_failure_in_a_batch_spoils_no_other():
    matrix, y = regression(0)
    batch = jax.vmap(lambda matrix: lasso(matrix, y, 30.0))(jnp.array([matrix, matrix + 1]))
    alone = lasso(matrix.astype(np.float32), y, 30.0)
    np.testing.assert_array_equal(batch.diverged, [False, True])
    assert abs(batch.steps[0] - alone.steps) <= 2
    np.testing.assert_allclose(batch.estimate[0], alone.estimate, atol=1e-5)


def test_default_damping_ends_an_oscillation(key):
    model = sparse_recovery(denoiser=penalties.L1(0.02), loss=losses.Square())
    options = {"size": 400, "trials": 60, "steps": 500, "transport": "stored"}
    assert not gj.simulate(model, key, damping=0, **options).converged.all()
    assert gj.simulate(model, key, **options).converged.all()


@pytest.mark.quick
@pytest.mark.parametrize("damping", [None, 0.3])
def test_init_and_step_retrace_solve(key, damping):
    problem = sparse_recovery().sample(key, 400)
    state, errors = gj.init(problem), []
    for _ in range(5):
        state, info = gj.step(problem, state, damping=damping)
        errors.append(info.metrics["mse"])
    expected = gj.solve(problem, steps=5, damping=damping)
    np.testing.assert_allclose(errors, expected.metrics["mse"], rtol=1e-4)
    np.testing.assert_allclose(info.estimate, expected.estimate, atol=1e-5)


def test_a_nearly_ridgeless_run_is_not_taken_for_a_divergence():
    matrix, y = regression(0)
    model = models.GLM(denoiser=penalties.L2(1e-8), loss=losses.Square())
    assert distance(gj.solve(model.observe(matrix, y)).estimate, np.linalg.pinv(matrix) @ y) < 1e-4
