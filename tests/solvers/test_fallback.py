"""Every method can be asked for, `steps=` only limits work, and `init` chooses as `solve` does."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings, strategies
from sklearn import linear_model

import gamp_jax as gj
from gamp_jax import channels, ensembles, losses, models, penalties, priors, solvers
from tests.helpers import counting_compilations, distance, lasso_model, sparse_recovery

RNG = np.random.default_rng(0)
ONES = RNG.integers(2, size=(60, 90)).astype(float)  # Plain AMP diverges on zeros and ones.
Y = ONES[:, :5].sum(axis=1) + 0.1 * RNG.standard_normal(60)
LASSO = (
    linear_model.Lasso(1 / 60, fit_intercept=False, tol=1e-13, max_iter=10**6).fit(ONES, Y).coef_
)
DATES = RNG.standard_normal((80, 6)) + 1.7e9 * np.isin(np.arange(6), [1, 2])


def ridge_model(lam):
    return models.GLM(denoiser=penalties.L2(lam), loss=losses.Square())


PROBLEMS = {
    "descent": lambda: lasso_model(1.0).observe(ONES, Y),
    "vamp": lambda: ridge_model(1.0).observe(ONES, Y),
    "ep": lambda: models.GLM(priors.GaussBernoulli(0.1), channels.Gaussian(0.01)).observe(ONES, Y),
    "multipliers": lambda: ridge_model(9.0).observe(DATES, DATES[:, 0] + DATES[:, 1] - DATES[:, 2]),
}


@pytest.mark.parametrize("name", ["descent", "vamp", "admm", "multipliers"])
def test_each_convex_method_is_taken_by_name_and_finds_the_minimiser(name):
    result = gj.solve(PROBLEMS["descent"](), method=name)
    assert (result.method, bool(result.converged)) == (name, True)
    assert distance(result.estimate, LASSO) < 1e-5


def test_newtons_method_is_taken_by_name_and_as_an_object():
    exact = np.linalg.solve(ONES.T @ ONES + np.eye(90), Y @ ONES)
    result = gj.solve(PROBLEMS["vamp"](), method="newton")
    assert (result.method, distance(result.estimate, exact) < 1e-9) == ("newton", True)
    np.testing.assert_allclose(result.metrics["train_loss"], np.mean((Y - ONES @ exact) ** 2) / 2)
    for loss, y in (
        (losses.Logistic(), np.sign(Y - 2.5)),
        (losses.CrossEntropy(), np.arange(60) % 3),
    ):
        problem = models.GLM(denoiser=penalties.L2(2.0), loss=loss).observe(ONES, y)
        peer = linear_model.LogisticRegression(C=0.5, fit_intercept=False, solver="newton-cg")
        expected = peer.set_params(tol=1e-12).fit(ONES, y).coef_.T.squeeze()
        assert distance(gj.solve(problem, method=solvers.Newton()).estimate, expected) < 1e-6


@pytest.mark.parametrize(
    ("method", "error", "cause"),
    [
        ("lbfgs", ValueError, "method must be one of"),
        (solvers.VAMP, TypeError, "an instance"),
        ("newton", ValueError, "Newton's method needs"),
        ("ep", ValueError, "EP needs"),
    ],
)
def test_a_method_that_cannot_run_is_refused_with_the_cause(method, error, cause):
    with pytest.raises(error, match=cause):
        gj.solve(PROBLEMS["descent"](), method=method)


@pytest.mark.parametrize(
    "name", [pytest.param("descent", marks=pytest.mark.quick), *[*PROBLEMS][1:]]
)
def test_a_generous_limit_on_steps_changes_neither_the_method_nor_the_answer(name):
    problem = PROBLEMS[name]()
    free = gj.solve(problem)
    with counting_compilations() as names:
        limited = gj.solve(problem, steps=50_000)
    assert (free.method, limited.method, limited.steps, names) == (name, name, free.steps, [])
    np.testing.assert_array_equal(limited.estimate, free.estimate)


@settings(max_examples=8)
@given(steps=strategies.integers(1, 400))
def test_a_limit_on_steps_cuts_the_same_run_short(steps):
    problem = lasso_model(0.01).observe(ONES, Y)
    whole = gj.solve(problem, record=step_of_signal)
    part = gj.solve(problem, record=step_of_signal, steps=steps)
    assert part.steps == min(steps, whole.steps)
    assert part.record.shape == part.metrics["train_loss"].shape == (steps,)
    taken = int(part.steps)
    np.testing.assert_array_equal(part.record[:taken], 1 + np.arange(taken))
    np.testing.assert_array_equal(*(r.metrics["train_loss"][:taken] for r in (part, whole)))


def step_of_signal(view):
    return view["signal"].step


def test_a_tolerance_of_zero_takes_all_steps_of_amp(key):
    result = gj.solve(sparse_recovery().sample(key, 300), steps=700, tolerance=0)
    assert (result.method, result.steps) == ("amp", 700)


def test_amp_is_given_time_for_a_wave_to_cross_a_coupled_matrix(key, monkeypatch):
    monkeypatch.setattr(solvers.AMP, "usual_steps", 10)
    problem = sparse_recovery(ensemble=ensembles.band(8, 2)).sample(key, 800)
    chunked, whole = gj.solve(problem), gj.solve(problem, method="amp", steps=80)
    assert (chunked.method, 10 < chunked.steps == whole.steps) == ("amp", True)
    np.testing.assert_allclose(chunked.metrics["mse"], whole.metrics["mse"][: whole.steps], 1e-4)


def test_records_and_transforms_rule_out_the_hosts_solvers():
    problem = PROBLEMS["descent"]()
    assert gj.solve(problem, record=step_of_signal).method in ("vamp", "admm")
    with jax.enable_x64():
        assert jax.jit(lambda: gj.solve(problem, steps=3))().method == "vamp"
    with pytest.raises(ValueError, match="no record="):
        gj.init(problem, method="descent")


@pytest.mark.parametrize("name", [pytest.param("vamp", marks=pytest.mark.quick), "ep"])
def test_a_users_loop_takes_the_steps_of_solve(name):
    problem = PROBLEMS[name]()
    state = gj.init(problem)
    for _ in range(12):
        state, info = gj.step(problem, state)
    assert (state.method, state.step) == (name, 12)
    np.testing.assert_allclose(info.estimate, gj.solve(problem, steps=12).estimate, atol=1e-9)


def test_a_users_scan_reaches_the_minimiser_where_amp_diverges():
    problem = lasso_model(1.0).observe(ONES.astype(np.float32), Y)
    _, infos = jax.lax.scan(lambda state, _: gj.step(problem, state), gj.init(problem), length=300)
    assert distance(infos.estimate[-1], LASSO) < 1e-3


def test_a_named_method_uses_the_steps_that_it_is_given():
    """By default VAMP gives up on this problem, since its gap stops falling."""
    problem = PROBLEMS["multipliers"]()
    assert gj.solve(problem, method="vamp", throw=False).steps < 1500
    assert gj.solve(problem, method="vamp", steps=1500).steps == 1500


def test_a_member_of_a_batch_that_diverges_leaves_the_others_their_steps():
    class Trapped(priors.Gaussian):
        def posterior(self, field, precision):
            mean, variance = super().posterior(field, precision)
            return jax.numpy.where(abs(mean) > 100, np.nan, mean), variance

    model = models.GLM(Trapped(), channels.Gaussian(0.01))
    problem = model.observe(ONES, np.stack([Y, 1e6 * Y], 1))
    result = gj.solve(problem, method="vamp", steps=3000, damping=0.9, throw=False)
    assert (bool(result.converged[0]), bool(result.diverged[1])) == (True, True)
    exact = np.linalg.solve(ONES.T @ ONES + 0.01 * np.eye(90), Y @ ONES)
    assert distance(result.estimate[:, 0], exact) < 1e-6


def test_a_run_of_amp_that_succeeds_never_copies_its_matrix_to_the_host(monkeypatch):
    monkeypatch.setattr(ensembles.AbstractMatrix, "on_host", lambda _: pytest.fail("Copied."))
    matrix = np.random.default_rng(1).standard_normal((60, 90))
    assert gj.solve(lasso_model(10.0).observe(matrix, Y)).method == "amp"


@pytest.mark.quick
def test_ep_is_right_in_float32_under_a_users_transforms():
    def observed(noise):
        model = models.GLM(priors.Gaussian(), channels.Gaussian(noise))
        return model.observe(ONES.astype(np.float32), Y)

    problem, exact = observed(1e-6), np.linalg.solve(ONES @ ONES.T + 1e-6 * np.eye(60), Y) @ ONES
    first = gj.init(problem)
    _, infos = jax.lax.scan(lambda state, _: gj.step(problem, state), first, length=60)
    assert (first.method, distance(infos.estimate[-1], exact) < 1e-4) == ("ep", True)

    def size(noise):
        return (gj.solve(observed(noise), method="ep", steps=40).estimate ** 2).sum()

    system = ONES.T @ ONES + 2 * np.eye(90)
    ridge = np.linalg.solve(system, Y @ ONES)
    slope = jax.jit(jax.vmap(jax.grad(size)))(np.float32([2]))
    np.testing.assert_allclose(slope, -2 * ridge @ np.linalg.solve(system, ridge), rtol=1e-2)
