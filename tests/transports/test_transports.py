"""Stored matrices, lazy matrices and state evolution describe the same process."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import gamp_jax as gj
from gamp_jax.engine import onsager
from gamp_jax.engine.basis import Basis
from gamp_jax.engine.vertex import Rows
from tests.helpers import deviation_from_theory, sparse_recovery, with_own_programs


def random_graph(seed, **options):
    """A hub joined to all, a triangle, two loops, and one more edge at random."""
    rng = np.random.default_rng(seed)
    others = rng.permutation(np.arange(1, 5 + seed % 2)).tolist()
    pairs = [(0, v) for v in others] + [tuple(others[:2]), (0, 0), (others[2],) * 2]
    pairs.append(tuple(rng.choice(others[1:], 2, replace=False).tolist()))
    edges = sorted({edge for v, w in pairs for edge in ((v, w), (w, v))})

    def rule(source):
        weights = {w: rng.uniform(0.5, 1) * rng.choice([-1, 1]) for v, w in edges if v == source}
        function, bias = rng.choice([jnp.tanh, jnp.sin, jax.nn.softplus]), rng.uniform(-0.5, 0.5)
        return lambda at: 4 * function(bias + sum(float(c) * at.x[w] for w, c in weights.items()))

    sizes = {v: float(rng.choice([0.5, 1.0, 1.5])) for v in [0, *others]}
    return gj.Graph(sizes, {edge: rule(edge[0]) for edge in edges}, **options)


@pytest.mark.parametrize(("seed", "options"), [(0, {"start": 1.0}), (1, {"schedule": "sweep"})])
@pytest.mark.slow
def test_random_graphs_agree_on_every_covariance(monkeypatch, seed, options):
    deviation = deviation_from_theory(random_graph(seed, **options))
    assert deviation("stored", 600) < 1
    assert deviation("lazy", 10_000) < 1
    if seed == 0:
        drop_the_onsager_term(monkeypatch)
        assert deviation("stored", 600, random_graph(seed, **options)) > 3


def drop_the_onsager_term(monkeypatch):
    with_own_programs(monkeypatch)
    with_term = onsager.onsager_term
    monkeypatch.setattr(onsager, "onsager_term", lambda *parts: 0 * with_term(*parts))


def small_graph(**options):
    rules = {
        ("a", "a"): lambda at: 2 * jnp.tanh(at.x["a"] + at.x["b"]),
        ("a", "b"): lambda at: jnp.cos(at.x["b"] - 1) + at.x["a"],
        ("b", "a"): lambda at: 2 * jax.nn.relu(at.x["a"]),
    }
    return gj.Graph({"a": 1.0, "b": 0.5}, rules, start=1.0, **options)


def test_a_lazy_matrix_needs_the_onsager_term_too(monkeypatch):
    drop_the_onsager_term(monkeypatch)
    assert deviation_from_theory(small_graph())("lazy", 600) > 3


@pytest.mark.quick
def test_damped_sweeps_agree():
    assert deviation_from_theory(small_graph(schedule="sweep"), damping=0.4)("lazy", 10_000) < 1


@pytest.mark.quick
def test_columns_of_different_counts_agree():
    mix = np.array([[1.0, -0.7, 0.2], [0.4, 0.9, -1.2]], np.float32)
    rules = {
        ("a", "a"): lambda at: 2 * jnp.tanh(at.x["a"][:, ::-1] + at.x["b"] @ mix.T + 0.3),
        ("a", "b"): lambda at: 3 * jax.nn.softmax(at.x["b"] @ mix.T + at.x["a"], axis=1),
        ("b", "a"): gj.Rule(lambda at: 2 * jnp.sin(at.x["a"] @ mix + 0.5), rowwise=True),
    }
    columns = {("a", "a"): 2, ("a", "b"): 2, ("b", "a"): 3}
    deviation = deviation_from_theory(gj.Graph({"a": 1.0, "b": 0.7}, rules, columns=columns))
    assert deviation("stored", 600) < 1
    assert deviation("lazy", 10_000) < 1


@pytest.mark.slow
def test_rules_that_mix_rows_jump_and_read_the_step_data_and_key_agree():
    def mixing(at):
        smooth = at.x["b"] + jnp.roll(at.x["b"], 1) - 0.5 * jnp.roll(at.x["b"], 2)
        return 2 * jnp.tanh(smooth + at.data) / (1 + at.step.astype(float) / 4)

    def jumping(at):
        noise = jax.random.normal(at.key, at.x["a"].shape)
        return jnp.sign(at.x["a"] + 0.2) + 0.5 * noise + at.mean(at.x["a"] ** 2)

    data = {"a": lambda key, rows: jax.random.uniform(key, (rows,))}
    graph = gj.Graph({"a": 1.0, "b": 2.0}, {("a", "b"): mixing, ("b", "a"): jumping}, data=data)
    assert deviation_from_theory(graph)("lazy", 20_000) < 1


def assert_same_law(model, size, steps, statistics, trials=1000, **options):
    lazy, stored = (
        statistics(
            gj.simulate(
                model,
                jax.random.key(seed),
                size=size,
                trials=trials,
                steps=steps,
                tolerance=0,
                transport=transport,
                **options,
            )
        )
        for seed, transport in enumerate(["lazy", "stored"])
    )
    for ours, theirs in zip(lazy, stored, strict=True):
        assert np.isfinite(ours).all()
        assert stats.ks_2samp(ours, theirs, method="asymp").pvalue > 0.001 / len(lazy)


@pytest.mark.parametrize("size", [4, 16])
@pytest.mark.slow
def test_lazy_and_stored_have_one_law_even_when_the_bases_fill_the_space(size):
    def statistics(runs):
        pairs = [(0, 0), (0, 1), (1, 3), (5, 5), (6, 7)]
        found = [c[:, s, r] for c in runs.covariance.values() for s, r in pairs]
        return found + list(np.asarray(runs.record).T)

    def record(view):  # At step 0 this is 1ᵀA1, which feels the loop's diagonal.
        return view["a"].mean(view["a"].x["a"])

    assert_same_law(small_graph(), size, 8, statistics, trials=4000, record=record)


@pytest.mark.parametrize("noise", [1e-4, 1e-8])
def test_lazy_and_stored_have_one_law_long_after_convergence(noise):
    model = sparse_recovery(noise=noise)
    assert_same_law(model, 256, 80, lambda runs: runs.metrics["mse"].T[np.array([0, 3, 79])], 400)


def test_a_loop_keeps_its_law_long_after_convergence():
    graph = gj.Graph({0: 1.0}, {(0, 0): lambda at: jnp.tanh(0.5 * at.x[0] + 1)})
    assert_same_law(graph, 64, 80, lambda r: [r.covariance[0, 0][:, s, 79] for s in (0, 1, 79)])


@pytest.mark.quick
def test_a_basis_stays_orthonormal_on_vectors_that_repeat():
    rows, rng = Rows(50), np.random.default_rng(0)
    settled = rng.standard_normal(50) * (np.arange(50) < 6)
    vectors = [settled * (1 + 0.3**t * rng.standard_normal(50)) for t in range(40)]

    def absorb(basis, vector):
        return basis.absorb(vector, rows)[:2]

    basis, coordinates = jax.lax.scan(
        absorb, Basis(jnp.zeros((40, 50)), jnp.int32(0)), jnp.array(vectors)
    )
    gram = np.asarray(basis.directions @ basis.directions.T / 50)
    assert np.round(np.trace(gram)) == 6
    np.testing.assert_allclose(gram, np.diag(np.round(np.diag(gram))), atol=1e-6)
    np.testing.assert_allclose(coordinates @ basis.directions, vectors, atol=2e-6)
