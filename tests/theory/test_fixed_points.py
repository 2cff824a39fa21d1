"""`fixed_point`, `free_energy` and `threshold` against independent quadrature and closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special

import gamp_jax as gj
from gamp_jax import channels, ensembles, losses, models, penalties, priors
from tests.helpers import sparse_recovery

GAUSSIAN, RADEMACHER = priors.Gaussian(), priors.Rademacher()
SIGN, RELU, LINEAR, ABS = channels.Sign(), channels.ReLU(), channels.Linear(), channels.Abs()


def squared(penalty, *teacher):
    return sparse_recovery(*teacher, denoiser=penalty, loss=losses.Square())


def logistic(channel, alpha, lam):
    return models.GLM(GAUSSIAN, channel, alpha, denoiser=penalties.L2(lam), loss=losses.Logistic())


def two_layers(channel, first, second, noise):
    return models.Multilayer(GAUSSIAN, [(first, channel), (second, channels.Gaussian(noise))])


def generative(channel, alpha, snr):
    return models.Spiked(models.Multilayer(GAUSSIAN, [(alpha, channel)]), snr)


def sparse_spike(rho, snr):
    return models.Spiked(priors.SparseRademacher(rho), snr)


def mixture(count, variance, alpha, lam, loss=None):
    """Opposite unit means, or three orthogonal ones, in a random basis."""
    basis = np.linalg.qr(np.random.default_rng(0).standard_normal((64, 3)))[0].T
    means = basis if count == 3 else [basis[0], -basis[0]]
    return models.GaussianMixture(means, variance, alpha, denoiser=penalties.L2(lam), loss=loss)


# Each family compiles once. A key that is a number is the mse of that layer.
FAMILIES = {
    "sparse recovery": [
        (sparse_recovery(0.1, 0.5, 0.01), {"mse": 0.006549916}),
        (sparse_recovery(0.2, 0.6, 0.01), {"mse": 0.01390581}),
        (sparse_recovery(1.0, 2.0, 0.5), {"mse": 0.2807764}),
        (sparse_recovery(0.2, 0.33, 1e-06), {"mse": 0.06132999}),
        (sparse_recovery(0.1, 0.5, 1e-8), {"mse": 2.51363e-09}),
        (sparse_recovery(0.01, 0.1, 0.01), {"mse": 0.0041864}),
        (sparse_recovery(0.01, 0.1, 1e-8), {"mse": 1.12509e-09}),
    ],
    "gaussian spike": [
        (models.Spiked(GAUSSIAN, 1.5), {"mse": 0.6666667}),
        (models.Spiked(GAUSSIAN, 2.0), {"mse": 0.5}),
        (models.Spiked(GAUSSIAN, 4.0), {"mse": 0.25}),
    ],
    "rademacher spike": [
        (models.Spiked(RADEMACHER, 2.0), {"mse": 0.3815525}),
        (models.Spiked(RADEMACHER, 4.0), {"mse": 0.08348899}),
    ],
    "sparse spike": [
        (sparse_spike(0.3, 20.0), {"mse": 0.1609228}),
        (sparse_spike(0.1, 150.0), {"mse": 0.02221064}),
    ],
    "rectangular spike": [
        (models.Spiked(GAUSSIAN, 1.5, alpha=2.0, left=GAUSSIAN), {1: 0.5333333, 0: 0.4166667}),
        (models.Spiked(GAUSSIAN, 3.0, alpha=0.5, left=GAUSSIAN), {1: 0.4166667, 0: 0.5333333}),
        (models.Spiked(RADEMACHER, 2.0, alpha=1.0, left=GAUSSIAN), {1: 0.4669668, 0: 0.4292601}),
    ],
    "lasso": [
        (squared(penalties.L1(0.05), 0.1, 0.5, 0.01), {"mse": 0.01206771, "sparsity": 0.297277}),
        (squared(penalties.L1(0.2), 0.1, 0.5, 0.01), {"mse": 0.02102249, "sparsity": 0.1019169}),
        (squared(penalties.L1(0.5), 0.3, 2.0, 0.25), {"mse": 0.07854019, "sparsity": 0.5116794}),
    ],
    "ridge": [
        (squared(penalties.L2(0.1), 1.0, 0.5, 0.1), {"mse": 0.5741657}),
        (squared(penalties.L2(0.5), 1.0, 2.0, 0.5), {"mse": 0.2807764}),
        (squared(penalties.L2(1.0), 0.3, 1.5, 0.1), {"mse": 0.11}),
    ],
    "sign, gaussian": [
        (models.GLM(GAUSSIAN, SIGN, 0.5), {"mse": 0.7196743, "test_error": 0.3223953}),
        (models.GLM(GAUSSIAN, SIGN, 1.0), {"mse": 0.5137364, "test_error": 0.254373}),
        (models.GLM(GAUSSIAN, SIGN, 2.0), {"mse": 0.2717018, "test_error": 0.1745342}),
    ],
    "sign, rademacher": [
        (models.GLM(RADEMACHER, SIGN, 0.5), {"mse": 0.706911, "test_error": 0.3179032}),
        (models.GLM(RADEMACHER, SIGN, 1.0), {"mse": 0.4392853, "test_error": 0.2306261}),
    ],
    "phase retrieval": [
        (models.GLM(GAUSSIAN, ABS, 0.7), {"mse": 0.8758798}),
        (models.GLM(GAUSSIAN, ABS, 1.05), {"mse": 0.4315507}),
    ],
    "logistic": [
        (logistic(SIGN, 1.0, 0.1), {"test_error": 0.2558643, "train_loss": 0.184506}),
        (logistic(SIGN, 3.0, 1.0), {"test_error": 0.1670625, "train_loss": 0.4141797}),
        (logistic(channels.Logit(), 2.0, 1.0), {"test_error": 0.4142239, "train_loss": 0.535086}),
    ],
    "two layers, sign": [
        (two_layers(SIGN, 2.0, 1.0, 0.5), {0: 0.4520385, 1: 0.2483529}),
        (two_layers(SIGN, 2.0, 0.3, 0.1), {0: 0.6712737, 1: 0.5462188}),
    ],
    "two layers, ReLU": [(two_layers(RELU, 2.0, 1.0, 0.1), {0: 0.32973, 1: 0.05427479})],
    "two layers, linear": [(two_layers(LINEAR, 2.0, 0.75, 0.2), {0: 0.2842555, 1: 0.1825284})],
    "generative, linear": [
        (generative(LINEAR, 2.0, 0.6), {1: 0.6137542, 0: 0.715528}),
        (generative(LINEAR, 2.0, 2.0), {1: 0.2150799, 0: 0.324718}),
    ],
    "generative, sign": [
        (generative(SIGN, 2.0, 1.0), {1: 0.5614705, 0: 0.6825017}),
        (generative(SIGN, 2.0, 2.0), {1: 0.2034115, 0: 0.4191693}),
    ],
    "generative, ReLU": [
        (generative(RELU, 2.0, 1.0), {1: 0.2933011, 0: 0.9039741}),
        (generative(RELU, 2.0, 4.0), {1: 0.156635, 0: 0.6164691}),
    ],
    "two clusters": [
        (
            mixture(2, 1.0, 1.0, 1.0),
            {"train_error": 0.03251728, "test_error": 0.2458635, "train_loss": 0.3635266},
        ),
        (
            mixture(2, 1.0, 2.0, 1.0),
            {"train_error": 0.06794574, "test_error": 0.2156042, "train_loss": 0.3475963},
        ),
        (
            mixture(2, 1.0, 4.0, 1.0),
            {"train_error": 0.1021345, "test_error": 0.1947594, "train_loss": 0.3379849},
        ),
    ],
    "three clusters": [
        (
            mixture(3, 0.5, 1.0, 1.0),
            {"train_error": 0.06269839, "test_error": 0.3992513, "train_loss": 0.7665059},
        ),
        (
            mixture(3, 0.5, 2.0, 1.0),
            {"train_error": 0.1183755, "test_error": 0.350103, "train_loss": 0.7255086},
        ),
        (
            mixture(3, 0.5, 4.0, 1.0),
            {"train_error": 0.1675801, "test_error": 0.3137008, "train_loss": 0.6802106},
        ),
        (
            mixture(3, 0.5, 4.0, 0.1),
            {"train_error": 0.1262177, "test_error": 0.3374256, "train_loss": 0.4085634},
        ),
    ],
    "two clusters, square": [
        (
            mixture(2, 1.0, 3.0, 1.0, losses.Square()),
            {"train_error": 0.08424802, "test_error": 0.2139586},
        )
    ],
    "coupled": [
        (sparse_recovery(0.2, 0.33, 1e-06, ensemble=ensembles.band(16, 3)), {"mse": 1.956188e-06})
    ],
}


IN_FLOAT32 = jax.jit(gj.fixed_point)
"""Outside a transform, quadrature would run in float64."""


@pytest.fixture
def cases(request, family):
    """A mismatched student needs a thousand times the nodes, or samples."""
    return FAMILIES[family]


def value(result, name):
    assert result.converged
    return result.layers[name]["mse"] if isinstance(name, int) else result.metrics[name]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.slow
def test_fixed_points_in_float64(float64, cases):
    for model, expected in cases:
        result = gj.fixed_point(model)
        for name, reference in expected.items():
            tolerance = 1e-3 if name in ("train_error", "test_error") else 1e-4
            np.testing.assert_allclose(value(result, name), reference, rtol=tolerance, err_msg=name)


@pytest.mark.parametrize(
    "family",
    [
        "sparse recovery",
        "lasso",
        "phase retrieval",
        "sparse spike",
        "two layers, ReLU",
        "coupled",
        "two clusters",
    ],
)
def test_fixed_points_in_float32(cases):
    for model, expected in cases:
        result = IN_FLOAT32(model)
        for name, reference in expected.items():
            np.testing.assert_allclose(value(result, name), reference, rtol=0.01, err_msg=name)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("model", "mse", "tolerance"),
    [
        (models.GLM(priors.GaussBernoulli(0.4), RELU, 0.8), 0.098812, 5e-5),
        (models.GLM(priors.GaussBernoulli(0.6), ABS, 0.8), 0.457278, 5e-5),
        (generative(LINEAR, 1.0, 1 / 0.965517), 0.553607, 1e-5),
    ],
)
def test_published_errors(float64, model, mse, tolerance):
    np.testing.assert_allclose(gj.fixed_point(model).metrics["mse"], mse, atol=tolerance, rtol=0)


@pytest.mark.slow
def test_the_published_sparse_classifier(float64):
    size = 1024  # Means with Gaussian entries, which are independent of the variances.
    mean = np.tile(special.ndtri((np.arange(size // 2) + 0.5) / (size // 2)), 2)
    mean, variances = mean / np.linalg.norm(mean), np.repeat([0.1, 0.5], size // 2)
    student = {"denoiser": penalties.L1(0.01), "loss": losses.Square(), "binary": True}
    model = models.GaussianMixture([mean, -mean], [variances] * 2, 1.962653, **student)
    np.testing.assert_allclose(
        gj.fixed_point(model).metrics["test_error"], 0.044407, atol=1e-5, rtol=0
    )


@pytest.mark.slow
def test_logistic_overlaps(float64):
    cases = [
        (logistic(SIGN, 1.0, 0.1), 1.056413, 2.317383),
        (logistic(SIGN, 3.0, 1.0), 0.6655164, 0.5913993),
        (logistic(channels.Logit(), 2.0, 1.0), 0.2525258, 0.2421245),
    ]
    for model, signal, power in cases:
        metrics = gj.fixed_point(model).metrics
        expected = [1 - 2 * signal + power, signal / power**0.5]
        np.testing.assert_allclose([metrics["mse"], metrics["overlap"]], expected, rtol=1e-4)


@given(st.floats(0.05, 20), st.floats(-6, 1), st.floats(-4, 1))
@pytest.mark.slow
def test_ridge_regression_has_its_closed_form(alpha, log_noise, log_lam):
    noise, lam = 10**log_noise, 10**log_lam
    centre = lam + alpha - 1
    variance = (np.sqrt(centre**2 + 4 * lam) - centre) / (2 * lam)
    share = alpha * variance**2 / (1 + variance) ** 2
    with jax.enable_x64():
        received = gj.fixed_point(squared(penalties.L2(lam), 0.3, alpha, noise)).metrics["mse"]
    np.testing.assert_allclose(
        received, (0.3 * lam**2 * variance**2 + share * noise) / (1 - share), rtol=1e-6
    )


@pytest.mark.quick
def test_the_two_starts_differ_in_a_hard_phase(float64):
    errors = [
        gj.fixed_point(sparse_spike(0.05, 380.0), start=s).metrics["mse"]
        for s in ("informed", "uninformed")
    ]
    np.testing.assert_allclose(errors, [0.008041958, 0.05], rtol=1e-4)


def test_either_side_of_a_transition(float64):
    def error(alpha):
        return gj.fixed_point(sparse_recovery(0.4, alpha, 0.0)).metrics["mse"]

    below, above = jax.vmap(error)(0.5892460011 * jnp.array([1 - 1e-6, 1 + 1e-6]))
    assert below > 0.02
    assert above < 1e-15
    faint = gj.fixed_point(models.Spiked(GAUSSIAN, 1.0001)).metrics["overlap"] ** 2
    np.testing.assert_allclose(faint, 1 - 1 / 1.0001, rtol=1e-4)


def test_a_graph_settles_where_its_state_evolution_does():
    graph = gj.Graph({0: 1.0}, {(0, 0): lambda at: 1 + 0.5 * at.x[0]})
    np.testing.assert_allclose(gj.fixed_point(graph).covariance[0, 0], 4 / 3, rtol=1e-3)


def noiseless(rho, channel=LINEAR):
    return lambda alpha: models.GLM(priors.GaussBernoulli(rho), channel, alpha)


@pytest.mark.parametrize(
    ("build", "bracket", "kind", "parameters"),
    [
        (noiseless, (0.12, 1), "algorithmic", {0.1: 0.2075591, 0.4: 0.5892460}),
        (noiseless, (0.05, 1), "information", {0.1: 0.1, 0.4: 0.4}),
        (noiseless, (0.1, 1), "donoho_tanner", {0.05: 0.2038999, 0.1: 0.3287935, 0.4: 0.7497391}),
        (
            lambda rho: lambda s: sparse_spike(rho, s / rho**2),
            (0.2, 2),
            "spinodal",
            {0.08: 0.9607439, 0.02: 0.3663482},
        ),
        (
            lambda rho: lambda s: sparse_spike(rho, s / rho**2),
            (0.2, 2),
            "information",
            {0.08: 0.9714205, 0.02: 0.3926550},
        ),
        (
            lambda rho: lambda s: sparse_spike(rho, s / rho**2),
            (0.2, 2),
            "algorithmic",
            {0.08: 1.0195838, 0.02: 1.0006823},
        ),
        (
            lambda alpha: lambda s: generative(LINEAR, alpha, s),
            (0.1, 2),
            "weak",
            {0.5: 2 / 3, 1.0: 1 / 2, 2.0: 1 / 3},
        ),
        (
            lambda alpha: lambda s: generative(SIGN, alpha, s),
            (0.1, 2),
            "weak",
            {1.0: 0.7115996, 2.0: 0.5523124},
        ),
    ],
)
def test_thresholds_under_vmap(float64, build, bracket, kind, parameters):
    found = jax.vmap(lambda p: gj.threshold(build(p), bracket, kind=kind))(
        jnp.array(list(parameters))
    )
    np.testing.assert_allclose(found, list(parameters.values()), rtol=1e-3)


@pytest.mark.parametrize(
    ("prior", "channel", "kind", "expected", "tolerance"),
    [
        (RADEMACHER, SIGN, "algorithmic", 1.4926318, 1e-3),
        (RADEMACHER, SIGN, "information", 1.2446840, 1e-3),
        (GAUSSIAN, ABS, "weak", 0.5, 5e-4),
        (GAUSSIAN, ABS, "information", 1.0, 1e-3),
        (GAUSSIAN, ABS, "algorithmic", 1.1284714, 1e-3),
        (priors.GaussBernoulli(0.1), RELU, "algorithmic", 0.3355, 5e-3),
        (priors.GaussBernoulli(0.6), ABS, "algorithmic", 0.9876, 5e-3),
    ],
)
def test_thresholds_in_alpha(prior, channel, kind, expected, tolerance):
    found = gj.threshold(lambda alpha: models.GLM(prior, channel, alpha), (0.25, 2), kind=kind)
    np.testing.assert_allclose(found, expected, atol=tolerance, rtol=0)


def test_a_parameter_may_make_the_problem_harder():
    found = gj.threshold(lambda rho: sparse_recovery(rho, 0.5892460, 0.0), (0.1, 0.55))
    np.testing.assert_allclose(found, 0.4, rtol=1e-3)


def test_a_bracket_with_no_threshold_is_an_error():
    build = noiseless(0.4)
    for bracket in ((0.6, 0.9), (0.42, 0.58)):
        with pytest.raises(ValueError, match="no algorithmic threshold between"):
            gj.threshold(build, bracket)
    with pytest.raises(ValueError, match="no algorithmic threshold"):
        gj.threshold(lambda alpha: models.GLM(GAUSSIAN, SIGN, alpha), (0.1, 5))
    with pytest.raises(ValueError, match="needs a Bayes-optimal chain"):
        gj.threshold(lambda alpha: squared(penalties.L1(0.1), 0.1, alpha), (0.1, 1))


@pytest.mark.slow
def test_the_information_of_a_gaussian_model_is_a_log_determinant(float64):
    matrix = np.random.default_rng(0).standard_normal((1000, 500)) / 500**0.5
    expected = np.linalg.slogdet(np.eye(500) + matrix.T @ matrix / 0.3)[1] / 1000
    model = models.GLM(GAUSSIAN, channels.Gaussian(0.3), 2.0)
    information = gj.mutual_information(model)
    np.testing.assert_allclose(information, expected, atol=3e-3)  # One draw scatters by 1e-3.
    np.testing.assert_allclose(gj.free_energy(model), information + np.log(2 * np.pi * np.e * 0.3))
    columns = gj.mutual_information(models.GLM(GAUSSIAN, channels.Gaussian(0.3), 2.0, columns=2))
    np.testing.assert_allclose(columns, 2 * information, rtol=1e-3)


def test_noiseless_information_is_the_signals_entropy_or_infinite(float64):
    np.testing.assert_allclose(
        gj.mutual_information(models.GLM(RADEMACHER, SIGN, 1.3)), np.log(2), rtol=1e-6
    )
    assert gj.mutual_information(sparse_recovery(noise=0.0)) == np.inf


@pytest.mark.parametrize(
    ("build", "slope"),
    [
        (lambda snr: models.Spiked(RADEMACHER, snr), lambda mse: (1 - (1 - mse[0]) ** 2) / 4),
        (lambda snr: generative(SIGN, 2.0, snr), lambda mse: (1 - (1 - mse[1]) ** 2) / 4),
        (
            lambda snr: models.Spiked(RADEMACHER, snr, alpha=2.0),
            lambda mse: 1 - (1 - mse[0]) * (1 - mse[1]),
        ),
    ],
)
@pytest.mark.slow
def test_information_grows_with_the_error_of_the_matrix(float64, build, slope):
    """The I-MMSE identity, which ties the free energy to the fixed point."""
    lower, upper = (gj.mutual_information(build(snr)) for snr in (1.999, 2.001))
    result = gj.fixed_point(build(2.0))
    errors = [layer["mse"] for layer in result.layers or [result.metrics]]
    np.testing.assert_allclose((upper - lower) / 0.002, slope(errors), rtol=1e-5)


@pytest.mark.slow
def test_the_information_of_a_gaussian_spike_adds_over_its_rank():
    one, two = (gj.mutual_information(models.Spiked(GAUSSIAN, 3.0, rank=rank)) for rank in (1, 2))
    np.testing.assert_allclose([one, two / 2], np.log(3) / 2 + 1 / 12, rtol=2e-3)


@pytest.mark.quick
def test_the_gradient_of_a_fixed_point():
    slope = jax.grad(lambda snr: gj.fixed_point(models.Spiked(GAUSSIAN, snr)).metrics["mse"])(2.0)
    np.testing.assert_allclose(slope, -1 / 4, rtol=1e-3)


@pytest.mark.slow
def test_information_has_its_slope_below_the_threshold():
    slope = jax.grad(lambda snr: gj.mutual_information(models.Spiked(RADEMACHER, snr)))(0.5)
    np.testing.assert_allclose(slope, 1 / 4, rtol=1e-3)


def test_a_discrete_signal_holds_only_its_entropy_however_faint_the_noise():
    for noise, alpha in ((0.0, 0.3), (1e-9, 1.0)):
        model = models.GLM(RADEMACHER, channels.Gaussian(noise), alpha)
        np.testing.assert_allclose(gj.mutual_information(model), np.log(2), rtol=1e-5)
    with pytest.raises(ValueError, match="could not be resolved"):
        gj.mutual_information(models.GLM(RADEMACHER, channels.Gaussian(1e-25), 1.0))


def test_a_faint_overlap_is_kept():
    overlap = IN_FLOAT32(sparse_recovery(1.0, 1e-4, 0.1)).metrics["overlap"]
    np.testing.assert_allclose(overlap**2, 1e-4 / 1.1, rtol=1e-2)


@pytest.mark.quick
def test_a_threshold_does_not_depend_on_the_bracket():
    def perceptron(alpha):
        return models.GLM(RADEMACHER, SIGN, alpha)

    for bracket in ((1.48, 1.5), (0.01, 1000), (2, 1)):
        np.testing.assert_allclose(gj.threshold(perceptron, bracket), 1.4926318, rtol=1e-4)


def test_an_error_that_fades_smoothly_has_no_threshold():
    with pytest.raises(ValueError, match="no algorithmic threshold"):
        gj.threshold(lambda snr: models.Spiked(RADEMACHER, snr), (0.1, 100))


def test_thresholds_under_a_transform_in_float32():
    search = jax.jit(lambda rho: gj.threshold(noiseless(rho), (0.05, 1), kind="information"))
    np.testing.assert_allclose([search(0.1), search(0.4)], [0.1, 0.4], rtol=0.01)
