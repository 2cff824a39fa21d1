"""Factors derived from a user's function find every peak, or say why they cannot."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from jax.scipy.stats import norm
from scipy import stats

import gamp_jax as gj
from benchmarks import peaks
from gamp_jax import channels, losses, models, penalties, priors
from gamp_jax.factors.convexity import is_not_convex
from gamp_jax.theory.nodes import observation_nodes


def log_mixture(weights, means, deviations):
    def function(x):
        terms = zip(weights, means, deviations, strict=True)
        return jax.nn.logsumexp(jnp.stack([jnp.log(w) + norm.logpdf(x, *t) for w, *t in terms]), 0)

    return function


@jax.jit
def both_posteriors(weights, means, deviations, field, precision):
    derived = priors.FromLogDensity(log_mixture(weights, means, deviations))
    closed = priors.GaussianMixture(weights / weights.sum(), means, deviations**2)
    return derived.posterior(field, precision), closed.posterior(field, precision)


def test_four_narrow_peaks_have_their_moments_and_posteriors():
    parts = np.ones(4), np.array([-3.0, -1, 1, 3]), np.full(4, 0.05)
    precision = np.append(0, np.geomspace(0.01, 1e4, 15))
    derived, closed = both_posteriors(*parts, precision * np.linspace(-3, 3.2, 16), precision)
    np.testing.assert_allclose([derived[0][0], derived[1][0]], [0, 5.0025], atol=2e-5)
    np.testing.assert_allclose(derived, closed, rtol=1e-3, atol=1e-5)


@example(370, 0)  # A cell of few floats has a zero at its very end.
@example(536, 4)  # Far out, the function's own rounding overflows.
@given(st.integers(0, 2**31), st.integers(-7, 7))
def test_any_mixture_equals_its_closed_form(seed, exponent):
    rng, unit = np.random.default_rng(seed), 10.0**exponent
    weights, means = 10 ** rng.uniform(-3, 0, 4), unit * rng.normal(rng.normal(0, 5), 3, 4)
    deviations, noise = unit * 10 ** rng.uniform(-3, 1, 4), unit * np.geomspace(0.03, 30, 16)
    drawn = rng.integers(4, size=16)
    observed = rng.normal(means[drawn], np.hypot(deviations[drawn], noise))
    precision = np.append(0, noise[1:] ** -2)
    derived, closed = both_posteriors(weights, means, deviations, precision * observed, precision)
    spread = np.sqrt(closed[1]) + np.where(precision > 0, noise, 0)
    np.testing.assert_allclose((derived[0] - closed[0]) / spread, 0, atol=2e-3)
    np.testing.assert_allclose((derived[1] - closed[1]) / spread**2, 0, atol=2e-3)


def test_the_wells_of_a_polynomial_match_dense_quadrature():
    assert peaks.density_errors("triple well", np.float32).max() < 1e-3


@pytest.mark.parametrize(("name", "dtype"), [("sine", np.float32), ("square", np.float64)])
def test_likelihoods_match_dense_quadrature(name, dtype):
    assert peaks.likelihood_errors(name, dtype).max() < (1e-5 if dtype is np.float64 else 1e-3)


@pytest.mark.slow
def test_draws_and_nodes_follow_every_peak():
    weights, means, deviations = np.array([[0.5, 0.3, 0.2], [-40, 0, 0.7], [0.01, 3, 1e-3]])
    normals = stats.norm.ppf((np.arange(4096) + 0.5) / 4096).astype(np.float32)

    @jax.jit
    def run():
        prior = priors.FromLogDensity(log_mixture(*jnp.array([weights, means, deviations])))
        return prior.draw(jnp.asarray(normals)[None], False)[0], observation_nodes(
            prior, jnp.float32(1e-6)
        )

    draws, (nodes, chances, _) = jax.device_get(run())
    below = stats.norm.cdf(draws[:, None], means, deviations) @ weights
    np.testing.assert_allclose(below, stats.norm.cdf(normals), atol=3e-4)
    expected = stats.norm.cdf([[-20], [0.6], [0.8]], means, deviations) @ weights
    received = [chances @ (nodes < cut) for cut in (-20, 0.6, 0.8)]
    np.testing.assert_allclose(received, expected, atol=3e-3)


def test_the_gradient_follows_the_ends_of_uniform_noise():
    y, mean, variance, half = 0.4, -0.2, 0.5, 0.3

    def evidence(half, y):
        inside = lambda y, z: jnp.where(jnp.abs(y - z) < half, -jnp.log(2 * half), -jnp.inf)  # noqa: E731
        return channels.FromLogLikelihood(inside).log_evidence(y, mean, variance)

    law = stats.norm(mean, variance**0.5)
    mass, (low, high) = np.diff(law.cdf([y - half, y + half]))[0], law.pdf([y - half, y + half])
    expected = (low + high) / mass - 1 / half, (high - low) / mass
    np.testing.assert_allclose(jax.jit(jax.grad(evidence, (0, 1)))(half, y), expected, rtol=1e-3)


@pytest.mark.parametrize(
    ("message", "function"),
    [
        ("finite variance", lambda x: -jnp.log1p(x**2)),
        ("narrower than the spacing", lambda x: peaks.mixture(x, (1, 0, 1), (1, 0.75, 1e-9))),
        ("more detail", lambda x: -(x**2) + 5 * jnp.cos(1e4 * x)),
    ],
)
def test_a_density_that_cannot_be_resolved_is_refused(message, function):
    with pytest.raises(ValueError, match=message):
        priors.FromLogDensity(function)


CONVEX = [
    jnp.abs,
    lambda w: jnp.sqrt(1 + w**2) - 1,
    lambda w: jnp.log(jnp.cosh(w)),
    lambda w: jnp.logaddexp(w, -w) + w**2,
    lambda w: jnp.exp(w) - 3 * w,
    lambda w: jnp.where(jnp.abs(w) < 0.7, w**2 / 2, 0.7 * (jnp.abs(w) - 0.35)),
    lambda w: jax.nn.softplus(w) - w / 2,
    lambda w: jnp.maximum(jnp.abs(w - 2) - 1, 0) ** 1.5,
]
NOT_CONVEX = [
    lambda w: jnp.abs(w) ** 0.5,
    lambda w: jnp.log1p(w**2),
    lambda w: jnp.minimum(jnp.abs(w), 3),
    lambda w: (w != 0).astype(w.dtype),
    lambda w: w**2 + 3 * jnp.sin(w),
    lambda w: (w**2 - 1) ** 2,
    lambda w: jnp.where(w > 1, w**2 + 1, w**2),
]


def test_convexity_is_judged_rightly_in_any_units():
    def verdicts(unit):
        scaled = [lambda w, f=f: f(w / unit) for f in CONVEX + NOT_CONVEX]
        return jnp.stack([is_not_convex(f, jnp.zeros(1)) for f in scaled])

    found = jax.jit(lambda units: jax.lax.map(verdicts, units))(10.0 ** np.arange(-6, 7))
    expected = [False] * len(CONVEX) + [True] * len(NOT_CONVEX)
    np.testing.assert_array_equal(found, np.broadcast_to(expected, found.shape))


def test_a_function_that_is_not_convex_gets_no_certificate():
    with pytest.raises(ValueError, match="must be convex"):
        penalties.FromFunction(NOT_CONVEX[1])
    cauchy = losses.FromFunction(lambda y, z: jnp.log1p((y - z) ** 2))
    model = models.GLM(
        priors.Gaussian(), channels.Gaussian(0.1), 2.0, denoiser=penalties.L2(1.0), loss=cauchy
    )
    with pytest.raises(ValueError, match="must be convex"):
        model.observe(np.eye(3), np.arange(3.0))
    with pytest.raises(jax.errors.JaxRuntimeError, match="must be convex"):
        gj.solve(model.sample(jax.random.key(0), 20))
