"""The closed forms where their plain versions fail in float32."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, special, stats

from gamp_jax import channels, losses, penalties, priors
from gamp_jax._utils.numerics import cast
from gamp_jax.factors.tails import mills_ratio

TWO_SLABS = priors.GaussianMixture([0.9, 0.05, 0.05], 0.0, [0, 1, 4])


@pytest.mark.quick
@pytest.mark.parametrize("noise", [1e-4, 1e-8, 1e-12])
def test_two_slabs_in_float32(key, noise):
    truth = TWO_SLABS.sample(key, 20_000)
    observed = truth + noise**0.5 * jax.random.normal(jax.random.key(1), (20_000,))

    @jax.jit
    def moments(field):
        precision = jnp.asarray(1 / noise, field.dtype)
        return jax.jvp(
            lambda b: cast(TWO_SLABS, b.dtype).posterior(b, precision),
            (field,),
            (jnp.ones_like(field),),
        )

    (mean, variance), (slope, _) = moments(observed / noise)
    with jax.enable_x64():
        exact = jax.tree.map(np.asarray, moments(jnp.asarray(observed / noise, float))[0])
    assert variance.min() >= 0
    np.testing.assert_allclose(mean, exact[0], rtol=1e-4, atol=1e-4 * noise**0.5)
    np.testing.assert_allclose(slope.mean(), exact[1].mean(), rtol=1e-3)
    rounding = np.finfo(np.float32).eps ** 2 * np.mean(exact[0] ** 2)  # Of the mean, squared.
    np.testing.assert_allclose(variance.mean(), exact[1].mean(), rtol=1e-3, atol=rounding)


@pytest.mark.quick
def test_probit_tails_in_float32():
    u = np.concatenate([-np.logspace(6, -3, 4000), np.linspace(-14, 5, 4000)]).astype(np.float32)
    ratio, slope = jax.jvp(mills_ratio, (jnp.array(u),), (jnp.ones(len(u)),))
    u = u.astype(float)
    expected = np.sqrt(2 / np.pi) / special.erfcx(-u / 2**0.5)
    gap = np.where(u < -1e3, -1 / u + 2 / u**3, expected + u)
    np.testing.assert_allclose(ratio, expected, rtol=2e-5)
    np.testing.assert_allclose(slope, -expected * gap, rtol=2e-5)
    assert np.isfinite(jax.vmap(jax.grad(jax.grad(mills_ratio)))(jnp.linspace(-100, 30, 500))).all()


@given(st.floats(-50, 50), st.floats(-6, 8))
def test_the_logistic_step_solves_its_equation(mean, log_variance):
    variance = 10.0**log_variance
    root = optimize.brentq(lambda t: t - mean - variance * special.expit(-t), -60, 60, xtol=1e-14)
    with jax.enable_x64():
        score = jax.jit(losses.Logistic().score)(jnp.ones(1), jnp.array([mean]), variance)
    np.testing.assert_allclose(score, special.expit(-root), rtol=1e-9)


def test_the_soft_threshold_has_slope_one_at_zero_penalty():
    assert jax.grad(cast(penalties.L1(0.0), float).denoise)(0.0, 1.0) == 1


def test_the_gaussian_score_keeps_its_slope_at_tiny_variance():
    assert jax.grad(cast(channels.Gaussian(1.0), float).score, 1)(0.3, 0.1, 1e-8) == -1


@pytest.mark.parametrize("rate", [0.3, 39.0, 41.0, 5000.0])
def test_poisson_counts_have_their_law(rate):
    normals = special.ndtri((np.arange(100_000) + 0.5) / 100_000).astype(np.float32)
    counts = np.sort(cast(channels.Poisson(rate), float).draw(normals[None], 0 * normals, False)[0])
    levels = np.unique(counts)
    reached = np.searchsorted(counts, levels, side="right") / len(counts)
    np.testing.assert_allclose(reached, stats.poisson.cdf(levels, rate), atol=1e-4)
