"""A solver that is defined outside the package works through every public function."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.linear_model import Lasso

import gamp_jax as gj
from gamp_jax import channels, losses, models, penalties, priors, solvers
from tests.helpers import counting_compilations, distance, lasso_model

RNG = np.random.default_rng(0)
A = (RNG.standard_normal((60, 30)) + 0.2) / 60**0.5
TRUTH = RNG.standard_normal(30) * (RNG.random(30) < 0.3)
Y = A @ TRUTH + 0.05 * RNG.standard_normal(60)
RATE = 1 / np.linalg.norm(A, 2) ** 2


class Iterate(NamedTuple):
    estimate: jax.Array
    change: jax.Array


class ISTA(solvers.AbstractSolver):
    """Proximal gradient descent on a square loss."""

    name = "ista"
    rate: jax.Array = eqx.field(converter=np.asarray)

    def supports(self, request):
        model = request.problem.model
        return model.is_convex and model.output.family == "gaussian"

    def init(self, task):
        zeros = jnp.zeros(task.signal_shape, task.dtype)
        first = zeros if task.start is None else task.start.estimate
        return Iterate(first, jnp.array(jnp.inf, task.dtype))

    def step(self, task, state):
        old = state.estimate
        pull = task.matrix.adjoint_times(task.y - task.matrix.times(old))
        new = task.model.input.shrink(old / self.rate + pull, 1 / self.rate)
        return Iterate(new, jnp.linalg.norm(new - old) / (jnp.linalg.norm(new) + 1e-30))


def reference(y=Y, lam=0.05):
    return Lasso(lam / len(y), fit_intercept=False, tol=1e-14).fit(A, y).coef_


@pytest.mark.quick
def test_it_solves_with_metrics_records_and_a_certificate():
    problem = lasso_model(0.05).observe(A, Y, TRUTH)
    result = gj.solve(problem, method=ISTA(RATE), record=lambda v: v["signal"].message["output"][0])
    assert (result.method, bool(result.converged), bool(result.gap < 1e-6)) == ("ista", True, True)
    assert distance(result.estimate, reference()) < 1e-7
    assert result.record.shape == result.metrics["mse"].shape == (result.steps,)
    np.testing.assert_allclose(result.metrics["mse"][-1], np.mean((reference() - TRUTH) ** 2), 1e-5)
    np.testing.assert_allclose(result.record[-1], result.estimate[0])


def test_the_gap_of_its_unfinished_run_bounds_the_excess():
    def objective(w):
        return np.sum((Y - A @ w) ** 2) / 2 + 0.05 * np.abs(w).sum()

    early = gj.solve(lasso_model(0.05).observe(A, Y), method=ISTA(RATE), steps=20)
    assert (early.steps, bool(early.converged)) == (20, False)
    assert 1e-6 < 1 - objective(reference()) / objective(early.estimate) < early.gap


def test_it_takes_many_right_hand_sides_warm_starts_and_new_rates_with_one_program():
    problem = lasso_model(0.05).observe(A, np.stack([Y, -2 * Y], 1))
    result = gj.solve(problem, method=ISTA(RATE))
    assert distance(result.estimate[:, 1], reference(-2 * Y)) < 1e-7
    with counting_compilations() as names:
        assert np.all(gj.solve(problem, method=ISTA(0.9 * RATE)).steps > result.steps)
    assert names == []
    assert np.all(gj.solve(problem, method=ISTA(RATE), start=result).steps <= 2)


def test_it_has_gradients_under_jit(float64):
    def size(lam, **options):
        model = models.GLM(denoiser=penalties.L2(lam), loss=losses.Square())
        return jnp.sum(gj.solve(model.observe(A, Y), method=ISTA(RATE), **options).estimate ** 2)

    system = A.T @ A + 0.5 * np.eye(30)
    ridge = np.linalg.solve(system, Y @ A)
    expected = -2 * ridge @ np.linalg.solve(system, ridge)
    np.testing.assert_allclose(jax.jit(jax.grad(size))(0.5), expected, rtol=1e-6)
    np.testing.assert_allclose(jax.grad(size)(0.5, steps=300), expected, rtol=1e-6)


def test_init_and_step_run_it():
    problem = lasso_model(0.05).observe(A, Y)
    state = gj.init(problem, method=ISTA(RATE))
    for _ in range(7):
        state, info = gj.step(problem, state)
    assert (state.method, state.step) == ("ista", 7)
    np.testing.assert_allclose(
        info.estimate, gj.solve(problem, method=ISTA(RATE), steps=7).estimate
    )


def test_a_fallback_goes_on_when_it_diverges_and_skips_it_where_it_cannot_serve():
    problem, wild = lasso_model(0.05).observe(A, Y), ISTA(100 * RATE)
    with pytest.raises(gj.DivergenceError):
        gj.solve(problem, method=wild)
    policy = solvers.Fallback([wild, "admm"])
    result = gj.solve(problem, method=policy)
    assert (result.method, distance(result.estimate, reference()) < 1e-6) == ("admm", True)
    bayesian = models.GLM(priors.Gaussian(), channels.Gaussian(0.01)).observe(A, Y)
    assert gj.solve(bayesian, method=solvers.Fallback([wild, "ep"])).method == "ep"
    for refused, options in (
        (bayesian, {}),
        (problem, {"damping": 0.5}),
        (problem, {"covariance": 1}),
    ):
        with pytest.raises(ValueError, match="This solver needs"):
            gj.solve(refused, method=wild, **options)


@pytest.mark.parametrize(
    ("members", "cause"),
    [
        ({"init": lambda self, task: task.y}, "Broken.init must return a state"),
        ({"init": lambda self, task: Iterate(task.y, jnp.inf)}, r"estimate that Broken.init"),
        ({"step": lambda self, task, state: None}, "Broken.step must return a state"),
        ({"step": lambda self, task, s: s._replace(change=s.estimate)}, "Broken.step must return"),
        ({"terminate": lambda self, task, state: state.change < 1}, "Broken.terminate returns"),
        ({"prepare": lambda self, task: task.y}, "Broken.prepare returns must be a Task"),
        ({"name": "amp"}, "belongs to a built-in solver"),
    ],
)
def test_a_mistake_is_reported_with_the_method_that_made_it(members, cause):
    broken = type(ISTA)("Broken", (ISTA,), members | {"__module__": __name__})
    with pytest.raises((TypeError, ValueError), match=cause):
        gj.solve(lasso_model(0.05).observe(A, Y), method=broken(RATE))


class Constant(solvers.AbstractSolver):
    estimate: jax.Array

    def supports(self, request):
        return True

    def init(self, task):
        return Iterate(self.estimate, jnp.array(jnp.inf, task.dtype))

    def step(self, task, state):
        return Iterate(self.estimate, jnp.zeros((), task.dtype))


def test_a_bayesian_answer_is_checked_against_the_data():
    problem = models.GLM(priors.Gaussian(), channels.Gaussian(0.05**2)).observe(A, Y)
    exact = np.linalg.solve(A.T @ A + 0.05**2 * np.eye(30), Y @ A)
    cases = {"converged": exact, "misfit": exact + 0.3, "diverged": exact + 1e30}
    for name, estimate in cases.items():
        result = gj.solve(problem, method=Constant(estimate), throw=False)
        assert result.status == getattr(gj.Status, name)


def test_its_own_limit_on_steps_holds_under_a_transform():
    class Brief(ISTA):
        usual_steps = 7

    problem = lasso_model(0.05).observe(A.astype(np.float32), Y)
    assert jax.jit(lambda: gj.solve(problem, method=Brief(RATE)).steps)() == 7
