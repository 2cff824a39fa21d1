"""A bare graph against the iteration written out by hand, and its errors."""

import jax.numpy as jnp
import numpy as np
import pytest

import gamp_jax as gj

AB, BA, AA = ("a", "b"), ("b", "a"), ("a", "a")
SIZES = {"a": 1.0, "b": 0.5}
RULES = {
    AA: lambda at: jnp.tanh(at.x["a"] + at.x["b"]),
    AB: lambda at: jnp.sin(at.x["b"]) + at.x["a"],
    BA: lambda at: at.data * at.x["a"],
}


@pytest.mark.parametrize("damping", [0.0, 0.3])
@pytest.mark.parametrize(
    ("schedule", "groups"), [("synchronous", [[AA, AB, BA]]), ("sweep", [[AA, AB], [BA]])]
)
def test_a_graph_runs_the_stated_iteration(float64, schedule, groups, damping):
    rng, total = np.random.default_rng(0), 100
    wide, square = rng.standard_normal((20, 40)) / 10, rng.standard_normal((40, 40)) / 10
    matrices = {AA: (square + square.T) / 2**0.5, AB: wide, BA: wide.T}
    data, x = rng.random(20), {edge: rng.standard_normal(len(m)) for edge, m in matrices.items()}
    graph = gj.Graph(SIZES, RULES, start=x, data={"b": data}, schedule=schedule)
    received = gj.solve(graph.observe({AA: matrices[AA], BA: wide.T}), steps=5, damping=damping)

    sent = {edge: np.zeros(matrix.shape[1]) for edge, matrix in matrices.items()}
    for step in range(5):
        for group in groups:
            m = {AA: np.tanh(x[AA] + x[BA]), AB: np.sin(x[BA]) + x[AA], BA: data * x[AB]}
            slopes = {AA: 1 - m[AA] ** 2, AB: np.cos(x[BA]), BA: data}
            new = {e: matrices[e] @ m[e] - slopes[e].sum() / total * sent[e[::-1]] for e in group}
            kept = damping if step else 0
            x = x | {e: kept * x[e] + (1 - kept) * new[e] for e in group}
            sent = sent | {e: kept * sent[e] + (1 - kept) * m[e] for e in group}
    for edge, expected in x.items():
        np.testing.assert_allclose(received.estimate[edge], expected, atol=1e-12)
        np.testing.assert_allclose(received.covariance[edge][-1, -1], np.mean(expected**2))


def test_a_graph_stops_early_unless_its_rules_read_the_step(key):
    def run(rule):
        return gj.simulate(gj.Graph({0: 1.0}, {(0, 0): rule}), key, size=1000, steps=9)

    constant = run(lambda at: jnp.ones_like(at.x[0]))
    assert constant.converged[0]
    assert constant.steps[0] == 1
    power = run(lambda at: jnp.where(at.step < 5, 1, 2 + 0 * at.x[0])).covariance[0, 0][0]
    np.testing.assert_allclose(power[8, 8], 4 * power[0, 0], rtol=1e-5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rules": {AA: RULES[AA], AB: RULES[AB]}}, r"\('a', 'b'\) has no reverse"),
        ({"sizes": {"a": 1.0}}, r"\('a', 'b'\) names the vertex 'b'"),
        ({"sizes": SIZES | {"c": 1.0}}, "'c' is on no edge"),
        ({"sizes": SIZES | {"b": -1.0}}, "vertex 'b' must be positive"),
        (
            {"rules": RULES | {BA: lambda at: at.x["a"][1:]}},
            r"\('b', 'a'\) must have shape \(20,\)",
        ),
        ({"rules": RULES | {AB: lambda at: 1.0}}, r"\('a', 'b'\) must have shape \(40,\)"),
        ({"start": {AA: 0.0, AB: np.ones(7), BA: 0.0}}, r"start of edge \('a', 'b'\) must have"),
        ({"start": {AA: 0.0}}, r"no entry for edge \('a', 'b'\)"),
        ({"start": np.nan}, "must be finite"),
        ({"data": {"b": np.ones(3)}}, "data of vertex 'b' must have shape"),
        ({"columns": {("b", "b"): 2}}, r"\('b', 'b'\), which is not an edge"),
        ({"schedule": [[AA, AB]]}, r"see \('b', 'a'\)"),
        ({"schedule": "random"}, "'synchronous', 'sweep'"),
    ],
)
def test_a_mistake_is_named(key, changes, message):
    statement = {"sizes": SIZES, "rules": RULES, "data": {"b": 1.0}} | changes
    with pytest.raises(ValueError, match=message):
        gj.simulate(gj.Graph(**statement), key, size=40, steps=2)


def test_an_error_within_a_rule_names_its_edge(key):
    graph = gj.Graph(SIZES, RULES | {BA: lambda at: at.x["c"]})
    with pytest.raises(KeyError, match=r"rule of edge \('b', 'a'\)"):
        gj.simulate(graph, key, size=40, steps=2)


@pytest.mark.parametrize(
    ("matrices", "message"),
    [
        ({AA: np.eye(4)}, r"exactly one matrix for edge \('a', 'b'\)"),
        ({AA: np.eye(4), AB: np.ones((4, 2))}, r"\('a', 'b'\) must have shape \(4, 4\)"),
        ({AA: np.tri(4), AB: np.ones((2, 4))}, r"\('a', 'a'\) must be symmetric"),
    ],
)
def test_a_wrong_matrix_is_named(matrices, message):
    with pytest.raises(ValueError, match=message):
        gj.Graph(SIZES, RULES).observe(matrices)
