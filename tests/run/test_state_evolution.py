"""Default state evolution against values from float64 quadrature."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gamp_jax as gj
from gamp_jax import channels, losses, models, penalties, priors
from tests.helpers import sparse_recovery

TRAJECTORIES = {
    (0.1, 0.5, 0.01): [
        0.0410494,
        0.0210888,
        0.0128435,
        0.00928292,
        0.00773537,
        0.00706353,
        0.00677231,
        0.00664618,
    ],
    (0.2, 0.6, 0.01): [
        0.0975054,
        0.0595015,
        0.0405040,
        0.0298680,
        0.0236068,
        0.0198352,
        0.0175393,
        0.0161351,
    ],
    (1.0, 2.0, 0.5): [
        0.428571,
        0.317073,
        0.290043,
        0.283165,
        0.281394,
        0.280936,
        0.280818,
        0.280787,
    ],
}
TWO_TIMES = [
    [0.896442, 0.135179, 0.161693, 0.171035],
    [0.135179, 0.529293, 0.105024, 0.127883],
    [0.161693, 0.105024, 0.439816, 0.109609],
    [0.171035, 0.127883, 0.109609, 0.408683],
]


def last(model, metric="mse"):
    return gj.state_evolution(model, steps=60).metrics[metric][-1]


def tanh_loop():
    return gj.Graph({"v": 1.0}, {("v", "v"): lambda at: jnp.tanh(1.5 * at.x["v"] + 0.3)}, 1.0)


@pytest.mark.quick
@pytest.mark.parametrize("parameters", TRAJECTORIES)
@pytest.mark.parametrize("covariance", [False, True])
def test_sparse_recovery_trajectory(parameters, covariance):
    theory = gj.state_evolution(sparse_recovery(*parameters), steps=8, covariance=covariance)
    np.testing.assert_allclose(theory.metrics["mse"], TRAJECTORIES[parameters], rtol=0.01)


@pytest.mark.quick
def test_two_time_covariance():
    theory = gj.state_evolution(tanh_loop(), steps=4)
    np.testing.assert_allclose(theory.covariance["v", "v"], TWO_TIMES, rtol=0.01)


def test_mean_of_a_function_of_the_trajectory():
    def same_sign(path):
        x = path["v"].x["v"]
        return path["v"].mean(x[0] * x[3] > 0)

    theory = gj.state_evolution(tanh_loop(), steps=4, summary=same_sign)
    correlation = TWO_TIMES[0][3] / np.sqrt(TWO_TIMES[0][0] * TWO_TIMES[3][3])
    gap = abs(theory.summary - (0.5 + np.arcsin(correlation) / np.pi))
    assert gap < 5 * theory.standard_error.summary < 0.003


@pytest.mark.parametrize(
    ("rho", "alpha", "noise", "mse"),
    [
        (0.1, 0.5, 1e-2, 6.54992e-3),
        (0.1, 0.5, 1e-8, 2.51363e-9),
        (0.01, 0.1, 1e-2, 4.18640e-3),
        (0.01, 0.1, 1e-8, 1.12509e-9),
        (0.2, 0.6, 1e-2, 0.0139058),
        (1.0, 2.0, 0.5, 0.280776),
        (0.2, 0.33, 1e-6, 0.0613300),
    ],
)
def test_sparse_recovery_fixed_point(rho, alpha, noise, mse):
    np.testing.assert_allclose(last(sparse_recovery(rho, alpha, noise)), mse, rtol=0.01)


@pytest.mark.parametrize(
    ("teacher", "penalty", "mse", "sparsity"),
    [
        ((0.1, 0.5, 0.01), penalties.L1(0.05), 0.0120677, 0.297277),
        ((0.1, 0.5, 0.01), penalties.L1(0.2), 0.0210225, 0.101917),
        ((0.3, 2.0, 0.25), penalties.L1(0.5), 0.0785402, 0.511679),
        ((1.0, 0.5, 0.1), penalties.L2(0.1), 0.574166, 1),
        ((1.0, 2.0, 0.5), penalties.L2(0.5), 0.280776, 1),
        ((0.3, 1.5, 0.1), penalties.L2(1.0), 0.11, 1),
    ],
)
def test_penalised_regression_fixed_point(teacher, penalty, mse, sparsity):
    model = sparse_recovery(*teacher, denoiser=penalty, loss=losses.Square())
    np.testing.assert_allclose([last(model), last(model, "sparsity")], [mse, sparsity], rtol=0.01)


@pytest.mark.parametrize(
    ("prior", "alpha", "mse", "test_error"),
    [
        (priors.Gaussian(), 0.5, 0.719674, 0.322395),
        (priors.Gaussian(), 1.0, 0.513736, 0.254373),
        (priors.Gaussian(), 2.0, 0.271702, 0.174534),
        (priors.Rademacher(), 0.5, 0.706911, 0.317903),
        (priors.Rademacher(), 1.0, 0.439285, 0.230626),
    ],
)
def test_sign_channel_fixed_point(prior, alpha, mse, test_error):
    model = models.GLM(prior, channels.Sign(), alpha)
    received = last(model), last(model, "test_error")
    np.testing.assert_allclose(received, [mse, test_error], rtol=0.01)


@pytest.mark.parametrize(
    ("alpha", "lam", "expected"),
    [
        (1.0, 0.1, [0.255864, 0.184506, 1.056413, 2.317383]),
        (3.0, 1.0, [0.167063, 0.414180, 0.665516, 0.591399]),
    ],
)
def test_logistic_regression_fixed_point(alpha, lam, expected):
    student = {"denoiser": penalties.L2(lam), "loss": losses.Logistic()}
    model = models.GLM(priors.Gaussian(), channels.Sign(), alpha, **student)
    theory = gj.state_evolution(model, steps=60, record=overlaps)
    received = theory.metrics["test_error"], theory.metrics["train_loss"], *theory.record
    np.testing.assert_allclose(np.array(received)[:, -1], expected, rtol=0.01)


def overlaps(view):
    at = view["signal"]
    return at.mean(at.message["output"] * at.truth), at.mean(at.message["output"] ** 2)


@pytest.mark.parametrize(
    ("prior", "snr", "mse"),
    [
        (priors.Gaussian(), 0.8, 1),
        (priors.Gaussian(), 1.5, 2 / 3),
        (priors.Gaussian(), 2.0, 1 / 2),
        (priors.Gaussian(), 4.0, 1 / 4),
        (priors.Rademacher(), 2.0, 0.381552),
        (priors.Rademacher(), 4.0, 0.0834890),
    ],
)
def test_spiked_fixed_point(prior, snr, mse):
    np.testing.assert_allclose(last(models.Spiked(prior, snr)), mse, rtol=0.01)


@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_the_prediction_scales_with_the_units(scale):
    prior = priors.GaussBernoulli(0.1, variance=scale**2)
    model = models.GLM(prior, channels.Gaussian(0.01 * scale**2), 0.5)
    np.testing.assert_allclose(last(model), 6.54992e-3 * scale**2, rtol=0.01)


def test_the_standard_error_is_the_spread_between_keys():
    def predict(key):
        theory = gj.state_evolution(sparse_recovery(), steps=3, samples=2**12, key=key)
        return theory.metrics["mse"][-1], theory.standard_error.metrics["mse"][-1]

    values, errors = jax.vmap(predict)(jax.random.split(jax.random.key(0), 100))
    # The spread of 100 values is known to about 7%.
    np.testing.assert_allclose(jnp.sqrt(jnp.mean(errors**2)), values.std(ddof=1), rtol=0.25)


def test_arrays_in_a_graph_fix_the_length_of_whole_vectors():
    ramp = np.linspace(0, 2, 500)
    graph = gj.Graph({0: 1.0}, {(0, 0): lambda at: at.data * at.x[0][::-1]}, 1.0, data={0: ramp})
    theory = gj.state_evolution(graph, steps=2)
    power = np.mean(ramp**2)
    np.testing.assert_allclose(np.diag(theory.covariance[0, 0]), [power, power**2], rtol=0.01)


def test_divergence_is_reported():
    graph = gj.Graph({0: 1.0}, {(0, 0): lambda at: 1e8 * at.x[0]})
    theory = gj.state_evolution(graph, steps=6, samples=2**10)
    assert theory.diverged
    assert np.isnan(theory.covariance[0, 0][-1, -1])
