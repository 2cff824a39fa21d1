"""A bare graph against the iteration written out by hand, and its errors."""

import jax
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


@pytest.mark.quick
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
        ({"start": {AA: 0.0, AB: np.ones(7), BA: 0.0}}, "vertex 'b' has 20 rows, but .* have 7"),
        ({"start": {AA: 0.0}}, r"no entry for edge \('a', 'b'\)"),
        ({"start": np.nan}, "must be finite"),
        ({"data": {"b": np.ones(3)}}, "vertex 'b' has 20 rows, but .* have 3"),
        ({"start": lambda key, rows: jnp.ones((rows, 2))}, r"start of edge \('a', '.'\) must have"),
        ({"data": {"b": lambda key, rows: jnp.ones(3)}}, "data of vertex 'b' must have shape"),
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


def loop(rule, **options):
    return gj.Graph({0: 1.0}, {(0, 0): rule}, **options)


def test_a_rule_sees_the_current_value_of_an_outer_variable():
    def rule(at):
        return gain * at.x[0]

    powers = []
    for gain in (1.0, 2.0):
        theory = gj.state_evolution(loop(rule, start=1.0), steps=1, samples=2**12)
        powers.append(theory.covariance[0, 0][0, 0] / gain**2)
    np.testing.assert_allclose(powers, 1, rtol=0.01)


def test_a_run_that_stands_still_keeps_its_gradient(key):
    def power(weight):
        graph = loop(lambda at: 1 + weight * at.x[0] ** 2, start=0.0)
        return gj.simulate(graph, key, size=20_000, steps=3).covariance[0, 0][0, -1, -1]

    np.testing.assert_allclose(jax.grad(power)(0.0), 2, rtol=0.1)


def test_a_rule_with_no_derivative_at_a_zero_start_runs(key):
    def rule(at):
        return 1 + at.x[0] * jnp.tanh(jnp.linalg.norm(at.x[0], axis=1, keepdims=True))

    runs = gj.simulate(loop(rule, start=0.0, columns=2), key, size=200, steps=3)
    assert np.isfinite(runs.covariance[0, 0]).all()


def test_a_black_box_that_is_declared_to_jump_gets_its_coefficient(key):
    rule = gj.Rule(lambda at: jax.pure_callback(np.sign, at.x[0], at.x[0]), regularity="jumps")
    runs = gj.simulate(loop(rule), key, size=50_000, steps=1, record=lambda v: v[0].onsager[0])
    np.testing.assert_allclose(runs.record, (2 / np.pi) ** 0.5, rtol=0.05)
