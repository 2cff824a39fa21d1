"""Finite-size runs follow state evolution, and survive small sizes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gamp_jax as gj
from gamp_jax import channels, losses, models, penalties, priors
from tests.helpers import assert_follows, largest_deviation, sparse_recovery

SIGN = channels.Sign()
MODELS = {
    "bayes": sparse_recovery(),
    "shifted prior": models.GLM(priors.GaussBernoulli(0.3, mean=1.0), channels.Gaussian(0.05), 0.7),
    "mismatched": sparse_recovery(denoiser=priors.GaussBernoulli(0.3), loss=channels.Gaussian(0.1)),
    "lasso": sparse_recovery(denoiser=penalties.L1(0.05), loss=losses.Square()),
    "function": sparse_recovery(denoiser=lambda r, var: r**3 / (r**2 + 4 * var)),
    "perceptron": models.GLM(priors.Rademacher(), SIGN, 1.2),
    "logistic": models.GLM(
        priors.Gaussian(), SIGN, 3.0, denoiser=penalties.L2(0.1), loss=losses.Logistic()
    ),
    "spike": models.Spiked(priors.Rademacher(), 2.0),
    "sparse spike": models.Spiked(priors.GaussBernoulli(0.2), 60.0),
    "shifted spike": models.Spiked(priors.Gaussian(mean=0.3), 0.7),
}


@pytest.mark.parametrize("name", MODELS)
def test_simulation_follows_state_evolution_at_every_step(key, name):
    runs = gj.simulate(MODELS[name], key, size=20_000, trials=16, steps=8)
    assert_follows(runs, gj.state_evolution(MODELS[name], steps=8))


@pytest.mark.parametrize("name", ["bayes", "spike"])
def test_damped_simulation_follows_state_evolution(key, name):
    runs = gj.simulate(MODELS[name], key, size=20_000, trials=16, steps=8, damping=0.4)
    assert_follows(runs, gj.state_evolution(MODELS[name], steps=8, damping=0.4))


def test_a_models_two_time_moments_follow_state_evolution(key):
    runs = gj.simulate(MODELS["lasso"], key, size=20_000, trials=16, steps=4, covariance=True)
    theory = gj.state_evolution(MODELS["lasso"], steps=4, covariance=True)
    for edge, expected in theory.covariance.items():
        error = theory.standard_error.covariance[edge]
        assert largest_deviation(runs.covariance[edge], expected, error) < 1


@pytest.mark.parametrize(
    ("model", "power"),
    [
        (sparse_recovery(alpha=0.5, noise=1e-8), 0.1),
        (sparse_recovery(alpha=0.3, noise=1e-4), 0.1),
        (models.GLM(priors.Gaussian(), SIGN, 2.0), 1),
        (models.GLM(priors.Rademacher(), channels.Gaussian(0.0), 0.7), 1),
    ],
)
def test_no_blow_up_at_size_128(key, model, power):
    def drawn_power(view):
        return view["signal"].mean(view["signal"].truth ** 2)

    runs = gj.simulate(model, key, size=128, trials=300, steps=100, record=drawn_power)
    # A failed run can be as far off as an independent signal. With 13 non-zeros, one signal in
    # thirty has twice the prior's power, and about one run in 2,000 ends above twice the prior's.
    assert (runs.metrics["mse"][:, -1] < 2 * np.maximum(power, runs.record[:, 0])).all()
    assert np.sum(runs.metrics["mse"][:, -1] > 2 * power) <= 1


def test_an_exact_perceptron_is_not_forgotten(key):
    model = models.GLM(priors.Rademacher(), SIGN, 2.0)
    runs = gj.simulate(model, key, size=1000, trials=8, steps=60, tolerance=0)
    assert runs.metrics["mse"][:, 20:].max() < 1e-4
    assert gj.state_evolution(model, steps=60).metrics["mse"][20:].max() < 1e-8


def test_a_thousand_tiny_problems_each_get_a_status(key):
    runs = gj.simulate(sparse_recovery(0.25, 0.6, 0.0), key, size=50, trials=1000, steps=100)
    np.testing.assert_array_equal(np.isnan(runs.metrics["mse"][:, -1]), runs.diverged)
    assert np.mean(runs.metrics["mse"][:, -1] < 1e-9) > 0.6
    assert len(np.unique(runs.steps)) > 10


@pytest.mark.quick
def test_a_trial_does_not_depend_on_the_batch(key, monkeypatch):
    few = gj.simulate(MODELS["bayes"], key, size=2000, trials=2, steps=31)
    monkeypatch.setattr(
        "gamp_jax.transports.resources.batch_size", lambda runs, *_: runs
    )  # As on a GPU.
    many = gj.simulate(MODELS["bayes"], key, size=2000, trials=4, steps=31)
    assert many.metrics["mse"].shape == (4, 31)
    np.testing.assert_allclose(few.metrics["mse"][:, :8], many.metrics["mse"][:2, :8], rtol=1e-3)


@pytest.mark.quick
def test_a_spike_starts_by_itself_from_data_of_any_scale(key):
    model = models.Spiked(priors.Rademacher(), 2.25)
    predicted = gj.state_evolution(model, steps=30).metrics["overlap"][-1]

    def overlap(key):
        problem = model.sample(key, 1000)
        estimate = gj.solve(model.observe(37 * problem.matrix), steps=30).estimate
        return jnp.abs(estimate @ problem.truth) / jnp.linalg.norm(estimate) / 1000**0.5

    overlaps = jax.lax.map(overlap, jax.random.split(key, 30))
    assert overlaps.min() > 0.6
    assert largest_deviation(overlaps, predicted) < 1


def test_a_sampled_spike_has_the_stated_convention(key):
    problem = models.Spiked(priors.Rademacher(), 400.0).sample(key, 400)
    noise = np.asarray(problem.matrix) - np.outer(problem.truth, problem.truth)
    np.testing.assert_array_equal(noise, noise.T)
    np.testing.assert_allclose(np.var(noise[np.triu_indices(400, 1)]), 1, atol=0.02)


def test_below_the_threshold_a_spike_returns_the_prior(key):
    result = gj.solve(models.Spiked(priors.Rademacher(), 0.8).sample(key, 500))
    assert result.converged
    assert not result.estimate.any()
    np.testing.assert_allclose(result.variance, 1)
