"""`solve` with no option set, on the suite of matrices and on inputs that broke other solvers."""

import itertools
import warnings

import jax
import numpy as np
import pytest
from scipy import linalg, optimize, special, stats
from sklearn import linear_model

import gamp_jax as gj
from gamp_jax import channels, denoisers, losses, models, penalties, priors
from gamp_jax.solvers import splitting_solver
from tests.designs import INDEPENDENT, KINDS, design, labelled, linear_estimate, measured
from tests.helpers import distance, lasso_model, sparse_recovery

KEY = jax.random.key(0)
SHAPES = {
    "synthetic": KINDS[:-6],
    "digits": KINDS[-6:-4],
    "diabetes": KINDS[-4:-2],
    "cancer": KINDS[-2:],
}


def objective(matrix, y, weights, l1, l2, is_logistic):
    z = matrix @ weights
    loss = np.logaddexp(0, -y * z).sum() if is_logistic else np.sum((y - z) ** 2) / 2
    return loss + l1 * np.abs(weights).sum() + l2 * weights @ weights / 2


def peer(matrix, y, l1, l2, is_logistic):
    if not is_logistic:
        strength = (l1 + l2) / len(y)
        estimator = linear_model.ElasticNet(
            strength, l1_ratio=l1 / (l1 + l2), precompute=True, tol=1e-9, max_iter=3000
        )
    elif l1:
        estimator = linear_model.LogisticRegression(
            C=1 / l1, l1_ratio=1, solver="liblinear", tol=1e-6, max_iter=30, random_state=0
        )
    else:
        estimator = linear_model.LogisticRegression(C=1 / l2, solver="newton-cg", tol=1e-8)
    with warnings.catch_warnings(
        action="ignore"
    ):  # Where it falls short, we must still be no worse.
        return estimator.set_params(fit_intercept=False).fit(matrix, y).coef_.ravel()


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.slow
def test_convex_objectives_are_as_low_as_scikit_learns(monkeypatch, shape):
    factorise = splitting_solver._kept_factors
    for kind in SHAPES[shape]:
        monkeypatch.setattr(
            splitting_solver, "_kept_factors", None if kind in INDEPENDENT else factorise
        )
        matrix, targets, labels = labelled(kind)
        for y, loss in ((targets, losses.Square()), (labels, losses.Logistic())):
            problem = models.GLM(denoiser=penalties.L1(1.0), loss=loss).observe(matrix, y)
            is_logistic, largest = y is labels, np.abs(y @ matrix).max()
            mixes = [(0.5, 0), (0, 0.5)] if is_logistic else [(1, 0), (0.5, 0.5)]
            for share, mix in itertools.product((20, 100, 1000), mixes):
                l1, l2 = largest / share * np.array(mix)
                model = models.GLM(denoiser=penalties.ElasticNet(l1, l2), loss=loss)
                with monkeypatch.context() as patch:
                    if share == 1000:  # With no descent, as for an operator.
                        patch.setattr(gj.solvers.Descent, "supports", lambda *_: False)
                    result = gj.solve(problem.with_model(model))
                ours, theirs = (
                    objective(matrix, y, weights, l1, l2, is_logistic)
                    for weights in (result.estimate, peer(matrix, y, l1, l2, is_logistic))
                )
                assert result.gap <= 1e-6, (kind, l1, l2)
                assert ours <= theirs * (1 + 1e-6), (kind, l1, l2)
                assert not result.state_evolution_applies or kind in INDEPENDENT


@pytest.mark.parametrize("kind", ["gaussian", "condition 1e4", "rank 100"])
def test_the_certificate_bounds_the_excess_of_an_unfinished_run(kind):
    matrix, y, _ = labelled(kind)
    l1 = np.abs(y @ matrix).max() / 100
    problem = models.GLM(denoiser=penalties.ElasticNet(l1, 0.0), loss=losses.Square()).observe(
        matrix, y
    )
    best = objective(matrix, y, gj.solve(problem).estimate, l1, 0, False)
    for steps in (5, 10, 15, 25):
        early = gj.solve(problem, steps=steps, method="amp" if kind == "gaussian" else "vamp")
        assert not early.converged
        assert 0 < 1 - best / objective(matrix, y, early.estimate, l1, 0, False) < early.gap


@pytest.mark.parametrize("is_sign", [False, True])
@pytest.mark.slow
def test_bayesian_runs_are_good_or_flagged(is_sign):
    flagged, behind = [], []
    for kind in KINDS:
        matrix, truth, rho, y, noise = measured(kind)
        y, channel = (
            (np.sign(y), channels.Probit(noise)) if is_sign else (y, channels.Gaussian(noise))
        )
        problem = models.GLM(priors.GaussBernoulli(rho), channel).observe(matrix, y)
        result = gj.solve(problem, throw=False)
        error = distance(result.estimate, truth)
        if matrix.shape[1] == 400:  # The benchmark `bayes` compares all methods on all kinds.
            others = [gj.solve(problem, method=m, throw=False).estimate for m in ("amp", "vamp")]
            behind += [kind] * bool(
                error > 10**0.1 * np.nanmin([distance(x, truth) for x in others])
            )
        if not result.converged:
            flagged.append(kind)
            continue
        assert error < 10**0.05 * distance(
            linear_estimate(matrix, y, rho, noise, is_sign), truth
        ), kind
    assert len(flagged) <= 0.05 * len(KINDS)
    assert len(behind) <= 0.1 * len(SHAPES["synthetic"])


def test_expectation_propagation_is_exact_for_a_gaussian_prior():
    matrix, _, _, y, noise = measured("diabetes, raw")
    result = gj.solve(models.GLM(priors.Gaussian(), channels.Gaussian(noise)).observe(matrix, y))
    covariance = np.linalg.inv(matrix.T @ matrix / noise + np.eye(10))
    assert result.method == "ep"
    assert distance(result.estimate, covariance @ matrix.T @ y / noise) < 1e-8
    assert distance(result.approximate_variance, np.diag(covariance)) < 1e-6
    assert distance(result.variance, np.diag(covariance)) < 1e-6


@pytest.mark.parametrize("kind", ["gaussian", "zeros and ones"])
def test_a_model_that_the_residuals_contradict_is_flagged(kind):
    matrix, _, _, y, noise = measured(kind)
    model = models.GLM(priors.GaussBernoulli(0.1, variance=1e-4), channels.Gaussian(noise))
    with pytest.warns(gj.ConvergenceWarning, match="residuals"):
        assert gj.solve(model.observe(matrix, y)).status == gj.Status.misfit


@pytest.mark.slow
def test_kinked_losses_reach_the_optimum_of_their_linear_programme():
    matrix, y, _ = labelled("diabetes, raw")
    rows, size = matrix.shape
    model = models.GLM(denoiser=penalties.L1(5.0), loss=losses.Quantile(0.3))
    x = gj.solve(model.observe(matrix, y)).estimate
    costs = np.repeat([5, 0.3, 0.7], [2 * size, rows, rows])
    best = optimize.linprog(
        costs, A_eq=np.hstack([matrix, -matrix, np.eye(rows), -np.eye(rows)]), b_eq=y
    ).fun
    residual = y - matrix @ x
    np.testing.assert_allclose(
        np.maximum(0.3 * residual, -0.7 * residual).sum() + 5 * abs(x).sum(), best, rtol=1e-6
    )


@pytest.mark.parametrize("loss", [losses.Quantile(), losses.Hinge()], ids=["median", "hinge"])
@pytest.mark.slow
def test_kinked_losses_with_no_penalty_and_collinear_dummies(loss):
    for seed in range(4):
        rng = np.random.default_rng(seed)
        matrix = rng.standard_normal((200, 12)) + 1
        y = matrix.sum(axis=1) + rng.standard_normal(200)
        if seed % 2:
            matrix[:, 0], matrix[:, 1:4] = 1, np.eye(3)[rng.integers(3, size=200)]
        y = np.sign(y - 12 + 3 * rng.standard_normal(200)) if loss.classifies else y
        bounds = np.sort([0 * y, y], axis=0).T if loss.classifies else (-0.5, 0.5)
        least = -optimize.linprog(-y, A_eq=matrix.T, b_eq=np.zeros(12), bounds=bounds).fun
        z = (
            matrix
            @ gj.solve(models.GLM(denoiser=penalties.L2(0), loss=loss).observe(matrix, y)).estimate
        )
        terms = np.maximum(1 - y * z, 0) if loss.classifies else np.abs(y - z) / 2
        np.testing.assert_allclose(terms.sum(), least, rtol=1e-6)


@pytest.mark.parametrize("shape", [(1, 1), (3, 1), (1, 4), (2000, 3)])
def test_tiny_and_lopsided_problems(shape):
    rng = np.random.default_rng(0)
    matrix, y = rng.standard_normal(shape), rng.standard_normal(shape[0])
    result = gj.solve(
        models.GLM(denoiser=penalties.L2(0.5), loss=losses.Square()).observe(matrix, y)
    )
    expected = np.linalg.solve(matrix.T @ matrix + 0.5 * np.eye(shape[1]), y @ matrix)
    assert distance(result.estimate, expected) < 1e-8


@pytest.mark.parametrize("case", ["faint column", "offset", "condition 1e8", "exact fit"])
def test_least_squares_where_rounding_could_hide_the_error(case):
    rng = np.random.default_rng(0)
    matrix = rng.standard_normal((100, 40))
    y = matrix @ rng.standard_normal(40) + (case != "exact fit") * 0.1 * rng.standard_normal(100)
    if case == "faint column":
        matrix[:, 7] *= 1e-6
    elif case == "offset":
        matrix[:, 0], y = 1, y + 1e5
    if case == "condition 1e8":
        left, _, right = np.linalg.svd(matrix, full_matrices=False)
        matrix = left * np.geomspace(1, 1e-8, 40) @ right
    elif case != "exact fit":
        matrix, y = (x.astype(np.float32) for x in (matrix, y))
    problem = lasso_model(0.0).observe(matrix, y)
    matrix, y = matrix.astype(float), y.astype(float)
    least = objective(matrix, y, np.linalg.lstsq(matrix, y, 1e-14)[0], 0, 0, False)
    plain = gj.solve(problem, method="amp", throw=False)
    for result in [gj.solve(problem)] + [plain] * bool(plain.converged):
        # Rounding the exact weights to float32 costs 3e-4 with the offset.
        assert (
            objective(matrix, y, np.asarray(result.estimate, float), 0, 0, False)
            < least * 1.003 + 1e-15
        )


@pytest.mark.parametrize("is_logistic", [False, True])
@pytest.mark.slow
def test_columns_of_dates_that_nearly_cancel(is_logistic):
    """The peer gets them turned into their sum and difference, which leaves L2 unchanged."""
    matrix, _, _, y, _ = measured("gaussian")
    turn = linalg.block_diag(np.array([[1, 1], [1, -1]]) / 2**0.5, np.eye(398))
    y, loss = y + 3 * (matrix[:, 0] - matrix[:, 1]), losses.Square()
    y, loss = (np.sign(y), losses.Logistic()) if is_logistic else (y, loss)
    for offset, spread in ((2000, 1), (1.7e9, 1e3), (1.7e9, 1)):
        dated = np.hstack([offset + spread * matrix[:, :2], matrix[:, 2:]])
        result = gj.solve(models.GLM(denoiser=penalties.L2(9.0), loss=loss).observe(dated, y))
        turned, expected = dated @ turn, np.zeros(400)
        for _ in range(20):  # Newton's method.
            z = turned @ expected
            slopes = -y * special.expit(-y * z) if is_logistic else z - y
            curvatures = special.expit(z) * special.expit(-z) if is_logistic else 1
            hessian = turned.T * curvatures @ turned + 9 * np.eye(400)
            expected -= np.linalg.solve(hessian, slopes @ turned + 9 * expected)
        assert distance(dated @ result.estimate, turned @ expected) < 1e-4


@pytest.mark.parametrize(
    ("penalty", "loss"),
    [(penalties.L1(3.0), losses.Quantile(0.3)), (penalties.GroupL1(3.0), losses.Square())],
)
@pytest.mark.slow
def test_a_common_offset_of_two_columns_hardly_matters_once_it_is_large(penalty, loss):
    """Its limit is a constant column with no penalty, and opposite weights on those two."""
    rng, fits = np.random.default_rng(0), []
    matrix, shape = rng.standard_normal((80, 20)), (2,) * isinstance(penalty, penalties.GroupL1)
    y = matrix @ rng.standard_normal((20, *shape)) + rng.standard_normal((80, *shape))
    for offset in (1e5, 1.7e9):
        dated = matrix + offset * (np.arange(20) < 2)
        fits.append(gj.solve(models.GLM(denoiser=penalty, loss=loss).observe(dated, y)).estimate)
    limit = np.column_stack([np.ones(80), (matrix[:, 0] - matrix[:, 1]) / 2, matrix[:, 2:]])
    model = models.GLM(denoiser=penalties.Weighted(penalty, np.arange(20) > 0), loss=loss)
    expected = gj.solve(model.observe(limit, y)).estimate
    for fit in fits:
        assert distance(np.concatenate([fit[:1] - fit[1:2], fit[2:]]), expected[1:]) < 1e-4


def test_weights_that_cancel_are_not_rounded_to_float32():
    rng = np.random.default_rng(0)
    matrix = rng.standard_normal((100, 40), np.float32)
    y = (
        matrix.sum(axis=1)
        + 3 * matrix[:, 0]
        + np.float32(0.1) * rng.standard_normal(100, np.float32)
    )
    matrix[:, :2] += 1e6
    fit = gj.solve(lasso_model(0.0).observe(matrix, y)).estimate
    least = np.linalg.lstsq(matrix.astype(float), y)[0]
    assert distance(matrix @ fit.astype(float), matrix @ least) < 1e-6


@pytest.mark.slow
def test_a_close_fit_in_float32_is_finished_by_amp_in_float64():
    rng = np.random.default_rng(0)
    matrix = rng.standard_normal((200, 40), np.float32)
    problem = lasso_model(0.0).observe(matrix, matrix.sum(axis=1) + 0.1 * rng.standard_normal(200))
    assert not jax.jit(lambda: gj.solve(problem))().converged  # A transform keeps to float32.
    for result in gj.solve(problem), gj.solve(problem, steps=500):
        assert (result.method, result.estimate.dtype) == ("amp", np.float32)
        assert result.gap < 1e-6


def test_an_empty_column_stays_within_its_box():
    model = models.GLM(denoiser=penalties.Box(0.5, 1), loss=losses.Square())
    result = gj.solve(model.observe([[1.0, 0], [1, 0]], [0.6, 0.8]))
    np.testing.assert_allclose(result.estimate, [0.7, 0.5])


def test_separable_classes_have_no_finite_optimum():
    rng = np.random.default_rng(0)
    matrix = rng.standard_normal((150, 100))
    model = models.GLM(denoiser=penalties.L2(0.0), loss=losses.Logistic())
    with pytest.raises(gj.DivergenceError, match="No finite optimum"):
        gj.solve(model.observe(matrix, np.sign(matrix @ rng.standard_normal(100))))


@pytest.mark.slow
def test_a_thousand_small_noiseless_problems_each_get_their_status():
    model = sparse_recovery(0.25, 0.6, 0.0)
    runs = jax.vmap(lambda key: gj.solve(model.sample(key, 50), steps=300))(
        jax.random.split(KEY, 1000)
    )
    errors, converged = np.asarray(runs.metrics["mse"][:, -1]), np.asarray(runs.converged)
    assert 500 < np.sum(converged & (errors < 1e-8)) < 1000
    np.testing.assert_array_equal(np.isnan(errors), runs.diverged)


@pytest.mark.slow
def test_training_on_an_ill_conditioned_matrix_stays_finite():
    matrix = design("condition 100").astype(np.float32)
    truth = np.asarray(priors.GaussBernoulli(0.1).sample(KEY, 400 * 16)).reshape(400, 16)
    model = models.GLM(denoiser=denoisers.PerStep(denoisers.Spline(12), 4), loss=losses.Square())
    tuned = gj.tune(model.observe(matrix, matrix @ truth, truth), steps=4, iterations=30, trials=16)
    assert tuned.status == "finished"
    assert tuned.history[-1] < 0.9 * tuned.history[0]


@pytest.mark.parametrize("lam", [5.0, 30.0])
@pytest.mark.slow
def test_intervals_cover_as_often_as_they_say(lam):
    covered, null_values = [], []
    for seed in range(25):
        rng = np.random.default_rng(seed)
        matrix, truth = (
            rng.standard_normal((200, 400)),
            rng.standard_normal(400) * (rng.random(400) < 0.08),
        )
        found = gj.debias(
            lasso_model(lam).observe(matrix, matrix @ truth + rng.standard_normal(200))
        )
        covered.append((found.low < truth) & (truth < found.high))
        null_values.append(found.p_value[truth == 0])
        np.testing.assert_allclose(found.p_value < 0.05, found.low * found.high > 0)
    assert 0.93 < np.mean(covered) < 0.97
    assert stats.kstest(special.ndtri(np.concatenate(null_values)[::5]), "norm").pvalue > 1e-3


def test_intervals_are_refused_where_they_would_not_hold():
    matrix, _, _, y, _ = measured("gaussian")
    twins = matrix.copy()
    twins[:, 0] = twins[:, np.abs(y @ matrix).argmax()]
    for values, cause in ((design("correlated 0.5"), "correlated"), (twins, "combinations")):
        with pytest.raises(ValueError, match=cause):
            gj.debias(lasso_model(30.0).observe(values, y))
