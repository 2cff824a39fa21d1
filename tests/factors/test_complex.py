"""Complex signals and matrices."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import gamp_jax as gj
from gamp_jax import channels, models, operators, priors
from gamp_jax._utils.numerics import cast
from tests.helpers import assert_follows, distance, lasso_model

KEY = jax.random.key(0)
SPARSE = models.GLM(priors.ComplexGaussBernoulli(0.2), channels.Gaussian(1e-2), alpha=0.5)


@pytest.fixture(autouse=True)
def _real_numbers_scale_complex_ones():
    with jax.numpy_dtype_promotion("standard"):
        yield


@pytest.mark.slow
def test_sparse_recovery_follows_its_state_evolution_in_both_transports():
    theory = gj.state_evolution(SPARSE, steps=6, samples=2**16)
    # One step by quadrature: |r|² is exponential under either component.
    noise, squares = (0.2 + 1e-2) / 0.5, np.linspace(0, 60, 200_001)
    spike, slab = (w / v * np.exp(-squares / v) for w, v in ((0.8, noise), (0.2, 1 + noise)))
    explained = np.trapezoid(slab**2 / (spike + slab) * squares, squares) / (1 + noise) ** 2
    np.testing.assert_allclose(theory.metrics["mse"][0], 0.2 - explained, rtol=0.01)
    for transport, size in (("lazy", 10_000), ("stored", 800)):
        runs = gj.simulate(SPARSE, KEY, size=size, trials=16, steps=6, transport=transport)
        assert_follows(runs, theory)


@pytest.mark.parametrize("order", [4, 16])
def test_qam_equals_a_sum_over_its_points(order):
    prior, axis = cast(priors.QAM(order), float), np.arange(1 - order**0.5, order**0.5, 2)
    np.testing.assert_allclose(jax.jit(lambda: prior.moments())(), [0, 1], atol=1e-6)
    points = np.add.outer(axis, 1j * axis).ravel()
    points /= np.mean(abs(points) ** 2) ** 0.5
    shares = special.softmax(-3 * abs(0.2 - 0.7j - points) ** 2)
    mean, variance = jax.jit(lambda b: prior.posterior(b, 3.0))(jnp.array([3 * (0.2 - 0.7j)]))
    np.testing.assert_allclose(mean, shares @ points, rtol=1e-5)
    np.testing.assert_allclose(variance, shares @ abs(points - shares @ points) ** 2, rtol=1e-4)


def test_the_modulus_score_equals_bessel_functions_in_float32():
    variance, mean = np.geomspace(1e-9, 1e4, 300), np.full(300, 0.6 + 0.8j)
    score = eqx.filter_jit(channels.Modulus().score)(jnp.full(300, 1.25), mean, variance)
    ratio = special.i1e(2.5 / variance) / special.i0e(2.5 / variance)
    np.testing.assert_allclose(score, (1.25 * ratio - 1) * mean / variance, rtol=1e-4, atol=1e-6)


def test_phase_retrieval_recovers_up_to_a_phase():
    model = models.GLM(priors.ComplexGaussian(), channels.Modulus(), alpha=4.0)
    problem = model.sample(KEY, 256)
    estimate = np.asarray(gj.solve(model.observe(problem.matrix, problem.y)).estimate)
    turned = estimate * np.exp(1j * np.angle(np.vdot(estimate, problem.truth)))
    assert distance(turned, np.asarray(problem.truth)) < 1e-4


@pytest.mark.slow
def test_a_complex_lasso_meets_its_optimality_conditions():
    problem = SPARSE.sample(KEY, 256)
    fourier = operators.FFT(256, 128, KEY)
    for matrix, y in ((problem.matrix, problem.y), (fourier, fourier @ problem.truth)):
        observed = lasso_model(0.1).observe(matrix, y)
        result, dense = gj.solve(observed), np.asarray(observed.matrix)
        x = np.asarray(result.estimate)
        pull, active = dense.conj().T @ (np.asarray(y) - dense @ x), x != 0
        assert 10 < active.sum() < 200
        np.testing.assert_allclose(pull[active], 0.1 * x[active] / abs(x[active]), atol=1e-4)
        assert abs(pull).max() < 0.1001


def test_no_imaginary_part_is_dropped():
    with pytest.raises(TypeError, match="GaussBernoulli is for real values"):
        models.GLM(priors.GaussBernoulli(0.1), channels.Linear()).observe(1j * np.eye(3), [1, 2, 3])
    with pytest.raises(TypeError, match="only a GLM takes complex"):
        models.Spiked(priors.Gaussian(), 2.0).observe(1j * np.eye(3))


@pytest.mark.parametrize(
    "prior",
    [priors.ComplexGaussian(2.0), priors.ComplexGaussBernoulli(0.25, 8.0), priors.QAM(4, 2.0)],
)
def test_priors_are_finite_at_any_precision(prior):
    def moments(precision):
        mean, variance = cast(prior, float).posterior(precision * jnp.array([1 + 1j]), precision)
        return jnp.stack([mean.real[0], variance[0]])

    precisions = jnp.array([0, 1e-30, 1e30])
    values, slopes = jax.jit(jax.vmap(lambda a: (moments(a), jax.jacrev(moments)(a))))(precisions)
    np.testing.assert_allclose(values, [[0, 2], [0, 2], [1, 0]], atol=1e-5)
    assert np.isfinite(slopes).all()
