"""`converged` is said only of a right answer, an explosion is named, and no option is dropped."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, strategies
from sklearn import linear_model

import gamp_jax as gj
import gamp_jax.sklearn as ours
from gamp_jax import channels, losses, models, operators, penalties, priors
from gamp_jax.operators import dense
from gamp_jax.operators.dense import Dense
from gamp_jax.solvers.convex import admm
from gamp_jax.solvers.convex.conditioning import measured_conditioning
from tests.designs import measured
from tests.helpers import distance, lasso_model, sparse_recovery

_RNG = np.random.default_rng(0)
TABLE = np.column_stack([np.ones(200), _RNG.standard_normal((200, 5))])
TARGETS = TABLE @ [1, 2, -1, 0, 0, 3] + 0.1 * _RNG.standard_normal(200)
UNFITTABLE = np.linalg.svd(TABLE)[0][:, 6:] @ _RNG.standard_normal(194)


def fit(matrix, y, loss=None, l1=0.0, l2=0.0, **options):
    model = models.GLM(denoiser=penalties.ElasticNet(l1, l2), loss=loss or losses.Square())
    return gj.solve(model.observe(matrix, y), **options)


def with_outliers(size, count=1):
    return np.where(np.arange(200) < count, size, TARGETS)


def ridge(matrix, y, l2):
    size = matrix.shape[1]
    stacked = np.vstack([matrix, l2**0.5 * np.eye(size)])
    return np.linalg.lstsq(stacked, np.pad(y, (0, size)), 1e-15)[0]


@pytest.mark.parametrize(
    ("outlier", "count", "offset"), [(1e9, 1, 0), (1e20, 30, 0), (1e20, 1, 1e8)]
)
def test_median_regression_is_unmoved_by_how_far_outliers_lie(outlier, count, offset):
    peer = linear_model.QuantileRegressor(alpha=0, fit_intercept=False)
    expected = peer.fit(TABLE, with_outliers(100, count)).coef_
    result = fit(TABLE, with_outliers(outlier, count) + offset, losses.Quantile(0.5))
    assert distance(result.estimate[1:], expected[1:]) < 1e-4


def test_no_constant_or_outlier_swamps_the_gap_of_a_users_loss():
    def huber(y, z):
        inner = jnp.minimum(jnp.abs(y - z), 0.1)
        return 1e15 + inner * (jnp.abs(y - z) - inner / 2)

    y = with_outliers(1e20)
    result = fit(TABLE, y, losses.FromFunction(huber))
    assert np.abs(np.clip(y - TABLE @ result.estimate, -0.1, 0.1) @ TABLE).max() < 1e-6
    assert not fit(TABLE, y, losses.FromFunction(huber), steps=5).converged


@given(
    power=strategies.integers(0, 9),
    l1=strategies.sampled_from([0.0, 20.0]),
    tolerance=strategies.sampled_from([0.1, 1e-3]),
)
def test_a_residual_that_no_weights_can_fit_changes_nothing(power, l1, tolerance):
    peer = linear_model.ElasticNet((l1 + 5) / 200, l1_ratio=l1 / (l1 + 5), tol=1e-14)
    expected = ridge(TABLE, TARGETS, 5)
    expected = peer.set_params(fit_intercept=False).fit(TABLE, TARGETS).coef_ if l1 else expected
    y = TARGETS + 10.0**power * UNFITTABLE
    assert distance(fit(TABLE, y, l1=l1, l2=5.0).estimate, expected) < 1e-5
    early = fit(TABLE, y, l1=l1, l2=5.0, steps=100, tolerance=tolerance)
    assert not early.converged or distance(early.estimate, expected) < 1e-2


def test_nor_does_it_stop_an_estimator_early():
    values = TABLE[:, 1:] + 3 * TABLE[:, 1:2]
    for name in ("Lasso", "ElasticNet"):
        expected = getattr(linear_model, name)(0.01, tol=1e-14, max_iter=10**5).fit(values, TARGETS)
        found = getattr(ours, name)(0.01).fit(values, TARGETS + 1e7 * UNFITTABLE)
        assert distance(found.coef_, expected.coef_) < 1e-5


@pytest.mark.parametrize("offset", [1e6, 1e12])
def test_an_offset_in_y_moves_only_the_intercept(offset):
    error = distance(fit(TABLE, TARGETS + offset).estimate[1:], ridge(TABLE, TARGETS, 0)[1:])
    assert error < 1e-9 + 1e-15 * offset


@pytest.mark.slow
def test_huge_weights_on_rows_that_disagree_give_the_right_answer_or_none():
    matrix, is_heavy = TABLE.copy(), np.arange(200) < 10
    matrix[is_heavy] = matrix[0]
    roots = np.where(is_heavy, 1e4, 1)
    expected = ridge(roots[:, None] * matrix, roots * TARGETS, 0)
    for weight in (1e12, 1e16):
        loss = losses.Weighted(losses.Square(), np.where(is_heavy, weight, 1))
        result = fit(matrix, TARGETS, loss, throw=False)
        assert result.converged == (distance(result.estimate, expected) < 1e-4) == (weight == 1e12)


def nearly_dependent(gap, dtype):
    """One column is all but a sum of the others, and what is left of it explains much of y."""
    rng = np.random.default_rng(0)
    matrix, rest = rng.standard_normal((200, 40)), rng.standard_normal(200)
    matrix[:, 0] = matrix[:, 1:].sum(axis=1) / 39**0.5 + gap * rest
    y = matrix.sum(axis=1) + rest + 0.1 * rng.standard_normal(200)
    return matrix.astype(dtype), y.astype(dtype)


@pytest.mark.parametrize(("gap", "dtype"), [(1e-5, np.float32), (1e-11, np.float64)])
@pytest.mark.slow
def test_amp_does_not_certify_a_point_far_from_the_minimiser(gap, dtype):
    matrix, y = nearly_dependent(gap, dtype)
    least = np.linalg.norm(y - matrix @ ridge(matrix.astype(float), y, 0))
    plain = fit(matrix, y, method="amp", steps=500)
    assert np.linalg.norm(y - matrix @ plain.estimate) > 5 * least
    assert (plain.steps < 500, bool(plain.converged)) == (True, False)
    assert np.linalg.norm(y - matrix @ fit(matrix, y).estimate) < 1.0001 * least


@pytest.mark.slow
def test_free_columns_that_nearly_cancel_in_a_wide_lasso():
    """Only the span of the two free columns matters to the other weights."""
    rng = np.random.default_rng(0)
    matrix = rng.standard_normal((60, 100))
    y = matrix[:, :8].sum(axis=1) + 0.1 * rng.standard_normal(60)
    penalty = penalties.Weighted(penalties.L1(3.0), np.arange(100) > 1)
    model = models.GLM(denoiser=penalty, loss=losses.Square())
    expected = gj.solve(model.observe(matrix, y), method="vamp").estimate
    matrix[:, 1] = matrix[:, 0] + 1e-8 * matrix[:, 1]
    assert distance(gj.solve(model.observe(matrix, y)).estimate[2:], expected[2:]) < 1e-5


def test_a_huge_target_in_an_empty_row_changes_nothing():
    matrix = TABLE * (np.arange(200) >= 10)[:, None]
    assert distance(fit(matrix, with_outliers(1e15, 10)).estimate, ridge(matrix, TARGETS, 0)) < 1e-9


def test_products_alone_measure_the_least_singular_value(float64):
    measure = jax.jit(measured_conditioning)
    for gap in (1, 1e-3, 1e-6, 0):
        matrix = nearly_dependent(gap, float)[0]
        norms = np.linalg.norm(matrix, axis=0)
        singular = np.linalg.svd(matrix / norms, compute_uv=False)
        found = measure(Dense(matrix), norms, np.ones(40, bool), 0.0 * norms[0])
        assert 0.3 < found * singular[-1 if gap else -2] < 1.001


def test_columns_of_dates_in_a_problem_too_large_for_newtons_method_are_not_certified(monkeypatch):
    monkeypatch.setattr(admm, "_MOST_NEWTON_FLOPS", 0)
    monkeypatch.setattr(gj.solvers.VAMP, "usual_steps", 500)
    monkeypatch.setattr(admm.AbstractADMM, "usual_steps", 2000)
    dated = TABLE + 1.7e9 * np.isin(np.arange(6), [1, 2])
    result = fit(dated, TARGETS, l2=9.0, throw=False)
    assert result.converged == (distance(result.estimate, ridge(dated, TARGETS, 9)) < 1e-4)


@pytest.mark.slow
def test_complex_columns_that_nearly_cancel():
    rng = np.random.default_rng(0)
    matrix = rng.standard_normal((80, 20)) + 1j * rng.standard_normal((80, 20))
    y = matrix @ rng.standard_normal(20) + 3j * (matrix[:, 0] - matrix[:, 1])
    matrix[:, :2] += 1.7e9
    with jax.numpy_dtype_promotion("standard"):
        assert distance(fit(matrix, y, l2=9.0).estimate, ridge(matrix, y, 9)) < 1e-5


def test_a_sparse_prior_on_twin_columns_is_right_or_flagged():
    model, statuses = models.GLM(priors.GaussBernoulli(0.1), channels.Gaussian(1e-3)), []
    for seed, spread in enumerate([0.1] * 5 + [1.0]):
        rng = np.random.default_rng(seed)
        matrix = np.repeat(rng.standard_normal((100, 50)), 2, 1)
        matrix = (matrix + spread * rng.standard_normal((100, 100))) / 10
        truth = rng.standard_normal(100) * (rng.random(100) < 0.1)
        y = matrix @ truth + 1e-3**0.5 * rng.standard_normal(100)
        result = gj.solve(model.observe(matrix, y), method="vamp", throw=False)
        assert not result.converged or distance(result.estimate, truth) ** 2 < 0.06
        statuses.append(result.status)
    assert gj.Status.ambiguous in statuses
    assert statuses[-1] == gj.Status.converged


@pytest.fixture(scope="module")
def variable_density():
    """Fourier samples, mostly of low frequencies, of steps that are sparse in Haar's basis."""
    rng, haar = np.random.default_rng(0), np.ones((1, 1))
    while len(haar) < 32:
        haar = np.vstack([np.kron(haar, [1, 1]), np.kron(np.eye(len(haar)), [1, -1])]) / 2**0.5
    rows, columns = np.mgrid[:32, :32]
    image = 0.3 + 0.5 * (np.hypot(rows - 14, columns - 17) < 9) + 0.2 * (rows > 21)
    radius = np.hypot(*np.meshgrid(*2 * [np.fft.fftfreq(32)])) / 0.5**0.5
    mask = rng.random((32, 32)) < (1 - radius) ** 6 + 0.2
    narrow, fft = haar.astype(np.complex64), operators.FFT((32, 32), mask)
    with jax.numpy_dtype_promotion("standard"):
        operator = operators.Functions(
            lambda c: fft @ (narrow.T @ c.reshape(32, 32) @ narrow).ravel(),
            shape=fft.shape,
            dtype=np.complex64,
        )
    y = np.fft.fft2(image, norm="ortho")[mask].astype(np.complex64)
    return operator, y, (haar @ image @ haar.T).ravel()


@pytest.mark.slow
def test_a_lasso_on_which_vamp_explodes_goes_to_admm(variable_density):
    operator, y, truth = variable_density
    with jax.numpy_dtype_promotion("standard"):
        problem = lasso_model(3e-3).observe(operator, y)
        with pytest.raises(gj.DivergenceError, match="grew far beyond"):
            gj.solve(problem, steps=100, method="vamp")
        short, full = gj.solve(problem, steps=100), gj.solve(problem)
    for result in (short, full):
        assert np.mean(np.abs(np.asarray(result.estimate) - truth) ** 2) < 0.01
    assert (full.method, full.steps < 1500) == ("admm", True)


def test_a_function_that_explodes_is_damped_or_said_to_diverge():
    matrix, _, _, y, _ = measured("correlated 0.9")
    model = models.GLM(denoiser=lambda r, variance: 1.5 * r + jnp.roll(r, 1), loss=losses.Square())
    result = gj.solve(model.observe(matrix, y), steps=30, throw=False)
    assert result.diverged or np.linalg.norm(matrix @ result.estimate) < 10 * np.linalg.norm(y)
    fixed = gj.solve(model.observe(matrix, y), steps=30, damping=0.0, throw=False)
    assert fixed.diverged
    assert np.isnan(fixed.metrics["train_loss"][-1])


def test_errors_against_a_truth_never_come_from_8_bit_products(monkeypatch, key):
    monkeypatch.setattr(dense, "_LARGE_BYTES", 2**17)
    problem = sparse_recovery(noise=1e-4).sample(key, 1000)
    exact = gj.solve(problem, steps=20, record=lambda view: view["signal"].step)
    np.testing.assert_allclose(
        gj.solve(problem, steps=20).metrics["mse"], exact.metrics["mse"], 1e-3
    )


def test_damping_and_tolerance_reach_every_method_or_are_refused():
    y = TARGETS
    with pytest.raises(ValueError, match="no record= or damping="):
        fit(TABLE, y, l1=20.0, method="descent", damping=0.5)
    for method in ("auto", "admm"):
        light, heavy = (fit(TABLE, y, l1=20.0, method=method, damping=d) for d in (0.3, 0.9))
        assert light.method == ("vamp" if method == "auto" else method)
        assert heavy.steps > 2 * light.steps
    loose, tight = (fit(TABLE, y, l2=9.0, tolerance=t, damping=0.9) for t in (1e-3, 1e-14))
    assert distance(tight.estimate, ridge(TABLE, y, 9)) < 1e-12 < loose.gap * 1e12
    assert fit(TABLE + TABLE[:, 1:2], y, l1=1.0, tolerance=0.5).gap < 1e-6


def test_the_key_draws_the_probes_of_vamp():
    model = models.GLM(denoiser=lambda r, variance: (r + jnp.roll(r, 1)) / 3, loss=losses.Square())
    problem = model.observe(TABLE, TARGETS)
    first, again, other = (
        gj.solve(problem, steps=10, key=jax.random.key(seed)).estimate for seed in (1, 1, 99)
    )
    np.testing.assert_array_equal(first, again)
    assert distance(first, other) > 1e-6


def test_a_run_that_goes_on_for_its_certificate_keeps_its_first_steps():
    matrix, truth, _, y, _ = measured("gaussian")
    problem = lasso_model(3.0).observe(matrix, y, truth)
    loose, plain = gj.solve(problem, tolerance=1e-2), gj.solve(problem)
    assert len(loose.metrics["mse"]) == loose.steps
    np.testing.assert_allclose(loose.metrics["mse"][:5], plain.metrics["mse"][:5])


def test_a_design_with_ten_entries_a_column_is_solved_as_well_as_by_an_oracle():
    """Plain AMP settles here at 120 times the error of least squares on the true support."""
    rng = np.random.default_rng(40)
    matrix = rng.normal(size=(100, 200)) * (rng.random((100, 200)) < 0.1)
    x = rng.normal(size=200) * (rng.random(200) < 0.1)
    y = matrix @ x + 1e-3**0.5 * rng.normal(size=100)
    result = gj.solve(sparse_recovery(noise=1e-3).observe(matrix, y))
    oracle = np.sum((np.linalg.lstsq(matrix[:, x != 0], y)[0] - x[x != 0]) ** 2)
    assert result.converged
    assert np.sum((result.estimate - x) ** 2) < 2 * oracle
