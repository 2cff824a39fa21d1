"""Structured and non-Gaussian matrices, in all three transports."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from sklearn.linear_model import Lasso

import gamp_jax as gj
from gamp_jax import ensembles, losses, penalties
from tests.helpers import assert_follows, correlations, deviation_from_theory, sparse_recovery

RULES = {
    ("a", "a"): lambda at: 2 * jnp.tanh(at.x["a"] + at.x["b"] + 0.2),
    ("a", "b"): lambda at: 2 * jnp.sin(at.x["b"] + 0.5) + at.x["a"],
    ("b", "a"): lambda at: 3 * jnp.tanh(at.x["a"] - 0.3),
}
LOOP = correlations(600, 0.6)
STRUCTURES = {
    "profiles": {
        ("a", "a"): ensembles.Profile([[2.0, 0.3], [0.3, 1.0]]),
        ("b", "a"): ensembles.Profile([[2.0, 0.0], [0.5, 1.0], [0.2, 3.0]]),
    },
    "covariances": {
        ("a", "a"): ensembles.Correlated(LOOP, LOOP),
        ("a", "b"): ensembles.Correlated(
            rows=np.linspace(0.2, 2, 300), columns=correlations(600, -0.5)
        ),
    },
}


@pytest.mark.parametrize("name", STRUCTURES)
@pytest.mark.slow
def test_any_edge_may_be_structured(name):
    graph = gj.Graph({"a": 1.0, "b": 0.5}, RULES, 1.0, ensembles=STRUCTURES[name])
    deviation = deviation_from_theory(graph)
    assert deviation("stored", 600) < 1
    assert deviation("lazy", 600 if name == "covariances" else 6000) < 1


def test_drawn_matrices_have_the_stated_moments(key):
    matrix = np.asarray(
        sparse_recovery(alpha=1.0, ensemble=ensembles.band(2, 2)).sample(key, 600).matrix
    )
    blocks = 600 * np.mean(matrix.reshape(3, 200, 2, 300) ** 2, axis=(1, 3))
    np.testing.assert_allclose(blocks, [[1.5, 0], [1.5, 1.5], [0, 1.5]], rtol=0.03)
    model = sparse_recovery(alpha=1.0, ensemble=ensembles.Correlated(correlations(600, -0.3), LOOP))
    matrix = np.asarray(model.sample(key).matrix)
    neighbours = [np.sum(m[:, 1:] * m[:, :-1]) / 599 for m in (matrix, matrix.T)]
    np.testing.assert_allclose(neighbours, [0.6, -0.3], atol=0.015)


@pytest.mark.parametrize(
    ("entries", "law"),
    [
        ("rademacher", None),
        ("uniform", stats.uniform(-(3**0.5), 12**0.5)),
        ("student", stats.t(5, scale=0.6**0.5)),
    ],
)
def test_other_entries_are_universal(key, entries, law):
    model = sparse_recovery(ensemble=ensembles.Independent(entries))
    values = 10 * np.ravel(model.sample(key, 100).matrix)
    assert (
        np.allclose(np.abs(values), 1)
        if law is None
        else stats.kstest(values, law.cdf).pvalue > 0.001
    )
    assert_follows(
        gj.simulate(model, key, size=2000, trials=16, steps=6),
        gj.state_evolution(sparse_recovery(), steps=6),
    )


@pytest.mark.slow
def test_a_coupled_wave_matches_quadrature(key):
    model = sparse_recovery(0.2, 0.33, 1e-6, ensemble=ensembles.band(16, 3))

    def block_errors(view):
        at = view["signal"]
        members = jnp.repeat(jnp.eye(16), at.rows.count // 16, axis=0)
        return at.mean((at.message["output"] - at.truth)[:, None] ** 2 * members) / at.mean(members)

    theory = gj.state_evolution(model, steps=20, record=block_errors)
    expected = [0.1320408, 0.1068924, 0.08009483, 0.06700695, 0.05714549]
    np.testing.assert_allclose(
        theory.metrics["mse"][np.array([0, 1, 4, 9, 19])], expected, rtol=0.01
    )
    half = [
        0.01191357,
        0.03713455,
        0.0616332,
        0.07673449,
        0.08408323,
        0.08722213,
        0.0884588,
        0.08887563,
    ]
    np.testing.assert_allclose(theory.record[9], half + half[::-1], rtol=0.01)
    assert_follows(gj.simulate(model, key, size=24_000, trials=8, steps=20), theory)


@pytest.mark.slow
def test_correlated_lasso_follows_state_evolution_to_the_minimiser(key):
    ensemble = ensembles.Correlated(correlations(300, 0.4), correlations(300, 0.5))
    model = sparse_recovery(
        0.2, 1.0, denoiser=penalties.L1(0.1), loss=losses.Square(), ensemble=ensemble
    )
    theory = gj.state_evolution(model, steps=5, samples=2**15)
    assert_follows(gj.simulate(model, key, trials=12, steps=5), theory)
    problem = model.sample(key)
    peer = Lasso(0.1 / 300, fit_intercept=False, tol=1e-12).fit(
        np.array(problem.matrix, float), problem.y
    )
    np.testing.assert_allclose(gj.solve(problem).estimate, peer.coef_, atol=1e-4)
