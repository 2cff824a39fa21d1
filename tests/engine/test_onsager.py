"""Onsager coefficients against exact Jacobians, closed forms and state evolution."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.fft import dct, idct
from scipy import stats

import gamp_jax as gj
from gamp_jax import channels, losses, models, priors
from gamp_jax.engine.onsager import _Probe, message_and_slope, probe_signs
from gamp_jax.engine.vertex import Rows
from tests.helpers import largest_deviation, sparse_recovery


def slope(function, x, key, **declared):
    variance = jnp.eye(x.shape[1]) if x.ndim == 2 else jnp.ones(())
    rule, signs = gj.Rule(function, **declared), probe_signs(key, 0, x)
    return message_and_slope(lambda x, _: function(x), rule, x, variance, Rows(len(x)), signs)[1]


def soft(x, threshold=1.0):
    return jnp.sign(x) * jnp.maximum(jnp.abs(x) - threshold, 0)


def hard(x, threshold=1.0):
    return jnp.where(jnp.abs(x) > threshold, x, 0)


@pytest.mark.parametrize("rowwise", [True, False])
def test_a_rowwise_rule_gets_the_mean_of_its_row_jacobians(float64, key, rowwise):
    def row(x):
        return jax.nn.softmax(x * jnp.arange(1.0, 5.0))[:3]

    x = jax.random.normal(key, (256, 4))
    expected = jax.vmap(jax.jacfwd(row))(x).mean(axis=0).T
    np.testing.assert_allclose(slope(jax.vmap(row), x, key, rowwise=rowwise), expected, atol=1e-11)


def test_a_rule_that_mixes_rows_gets_an_unbiased_trace(key):
    def average(x):
        return sum(jnp.roll(x, shift) for shift in range(-2, 3)) / 5

    x = jax.random.normal(key, (256,))
    slopes = jax.vmap(lambda key: slope(average, x, key))(jax.random.split(key, 200))
    assert largest_deviation(slopes, 0.2) < 1


@pytest.mark.parametrize("seed", [0, 1])
def test_the_signs_of_probes_are_white_over_rows_and_draws(seed):
    draws = jax.vmap(lambda draw: probe_signs(jax.random.key(seed), draw, jnp.zeros(4096)))
    signs = np.asarray(jax.jit(draws)(jnp.arange(64)))
    assert set(np.unique(signs)) == {-1, 1}
    correlations = np.fft.ifft2(abs(np.fft.fft2(signs)) ** 2).real.ravel()[1:]
    between_draws = (signs @ signs.T)[np.triu_indices(64, 1)]
    for sums, terms in (correlations, signs.size), (between_draws, 4096), (signs.sum(0), 64):
        assert abs(sums).max() < stats.norm.isf(0.0005 / len(sums)) * terms**0.5


def test_probes_are_fresh_at_each_step(key):
    graph = gj.Graph({0: 1.0}, {(0, 0): lambda at: jnp.roll(at.x[0], 1)})
    runs = gj.simulate(graph, key, size=5000, steps=6, record=lambda view: view[0].onsager[0])
    assert len(np.unique(runs.record)) >= 5


def test_at_mean_is_held_in_the_onsager_term_but_not_in_gradients(key):
    rule = gj.Rule(lambda at: at.x[0] * at.mean(at.x[0] ** 2) + at.mean(at.x[0]), rowwise=True)

    def coefficient(start):
        problem = gj.Graph({0: 1.0}, {(0, 0): rule}, start).sample(key, 50)
        return gj.solve(problem, steps=1, record=lambda view: view[0].onsager[0]).record[0]

    np.testing.assert_allclose(jax.value_and_grad(coefficient)(3.0), [9, 6], rtol=1e-6)


JUMPING = {
    "sign": jnp.sign,
    "hard threshold": hard,
    "top k": lambda x: jnp.where(jnp.abs(x) >= jnp.sort(jnp.abs(x))[-len(x) // 4], x, 0),
    "quantiser": jnp.round,
    "sawtooth": lambda x: x % 1.0,
    "small step": lambda x: x + 0.05 * jnp.sign(x),
    "stop_gradient": jax.lax.stop_gradient,
}
CONTINUOUS = {
    "soft threshold": soft,
    "relu": jax.nn.relu,
    "clip": lambda x: jnp.clip(x, -1, 1),
    "tanh": jnp.tanh,
    "steep tanh": lambda x: jnp.tanh(10 * x),
    "abs": jnp.abs,
    "cube": lambda x: x**3,
    "normalise": lambda x: x / jnp.sqrt(jnp.mean(x**2)),
    "DCT threshold": lambda x: idct(soft(dct(x, norm="ortho")), norm="ortho"),
}


@pytest.mark.parametrize("name", JUMPING | CONTINUOUS)
def test_the_detector_tells_jumps_from_kinks(key, name):
    function = (JUMPING | CONTINUOUS)[name]

    def flagged(key):
        x_key, signs_key = jax.random.split(key)
        x, signs = jax.random.normal(x_key, (256,)), jax.random.rademacher(signs_key, (256,), float)
        return _Probe(lambda x, _: function(x), x, Rows(256), signs, jnp.ones(())).jumps(
            jnp.ones(())
        )

    flags = jax.jit(jax.vmap(flagged))(jax.random.split(key, 100))
    assert flags[0].sum() == (100 if name in JUMPING else 0)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (jnp.sign, 2 * stats.norm.pdf(0)),
        (lambda x: x / jnp.abs(x), 2 * stats.norm.pdf(0)),
        (lambda x: (x > 0).astype(float), stats.norm.pdf(0)),
        (hard, 2 * stats.norm.sf(1) + 2 * stats.norm.pdf(1)),
        (jax.jit(jnp.round), 1.0),
    ],
)
def test_a_jump_counts_by_default(key, function, expected):
    def draw(key):
        x_key, probe_key = jax.random.split(key)
        return slope(function, jax.random.normal(x_key, (50_000,)), probe_key)

    assert largest_deviation(jax.jit(jax.vmap(draw))(jax.random.split(key, 12)), expected) < 1


@pytest.mark.quick
def test_a_kink_keeps_its_exact_derivative(key):
    x = jax.random.normal(key, (300,))
    np.testing.assert_allclose(slope(soft, x, key), np.mean(np.abs(x) > 1), rtol=1e-6)


def test_hard_thresholding_follows_state_evolution(key):
    # Columns of unit norm with noise 1e-3 are, in this convention, noise 1e-3 · alpha.
    model = sparse_recovery(noise=5e-4, denoiser=lambda r, var: hard(r, 2.5 * jnp.sqrt(var)))
    predicted = gj.state_evolution(model, steps=20).metrics["mse"][-1]
    runs = gj.simulate(model, key, size=2000, trials=12, steps=20, transport="stored")
    np.testing.assert_allclose(predicted, 3.5e-4, rtol=0.03)
    np.testing.assert_allclose(runs.metrics["mse"][:, -1].mean(), predicted, rtol=0.15)


def test_one_fresh_probe_is_as_good_as_the_exact_trace(key):
    def shrink(r, variance):
        return soft(r, 1.3 * jnp.sqrt(variance))

    def shrink_dct(r, variance):
        return idct(shrink(dct(r, norm="ortho"), variance), norm="ortho")

    def errors(key):
        # The same problem in two bases: in one the rule is row-wise, and its trace exact.
        problem = models.GLM(priors.GaussBernoulli(0.1), channels.Gaussian(1e-3), 0.5).sample(
            key, 256
        )
        back = idct(problem.matrix, norm="ortho"), problem.y, idct(problem.truth, norm="ortho")
        plain = problem.matrix, problem.y, problem.truth
        return [
            gj.solve(
                models.GLM(
                    denoiser=gj.Rule(f, regularity="continuous"), loss=losses.Square()
                ).observe(*data),
                steps=25,
                key=key,
            ).metrics["mse"][-1]
            for f, data in ((shrink, plain), (shrink_dct, back))
        ]

    exact, probed = jax.jit(jax.vmap(errors))(jax.random.split(key, 100))
    assert abs(np.mean(probed / exact) - 1) < 0.03
    assert np.max(probed / exact) < 1.5
