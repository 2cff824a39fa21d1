"""Every type of array and every linear operator gives the same answer, and is not shared."""

from decimal import Decimal

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.experimental.sparse import BCOO
from scipy import ndimage, sparse
from scipy.sparse.linalg import LinearOperator, aslinearoperator

import gamp_jax as gj
from gamp_jax import channels, ensembles, losses, models, operators, penalties, priors
from gamp_jax._utils import checks
from gamp_jax.engine.onsager import message_and_slope, probe_signs
from gamp_jax.engine.vertex import Rows
from gamp_jax.operators import dense
from tests.helpers import distance, lasso_model

RIDGE = models.GLM(denoiser=penalties.L2(3.0), loss=losses.Square())


@pytest.fixture(autouse=True)
def _users_promotion():
    with jax.numpy_dtype_promotion("standard"):
        yield


def ridge_solution(matrix, y):
    adjoint = matrix.conj().T
    return np.linalg.solve(adjoint @ matrix + 3 * np.eye(len(adjoint)), adjoint @ y)


TYPES = [
    bool,
    "u1",
    "i1",
    ">i2",
    "u4",
    "u8",
    "f2",
    ">f4",
    ">f8",
    np.longdouble,
    jnp.bfloat16,
    object,
]
HOLDERS = [
    np.asarray,
    np.asfortranarray,
    np.ma.masked_array,
    lambda a: a[::-1].copy()[::-1],
    lambda a: a.tolist(),
    lambda a: np.rec.fromarrays(list(a.T)) if a.dtype not in (object, jnp.bfloat16) else a,
]


@pytest.mark.quick
@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("hold", HOLDERS)
def test_every_type_of_array_gives_the_answer_of_its_numbers(dtype, hold):
    rng = np.random.default_rng(0)
    matrix, y = rng.integers(2, size=(12, 5)), rng.integers(2, size=12)
    result = gj.solve(RIDGE.observe(hold(matrix.astype(dtype)), y.astype(dtype)))
    np.testing.assert_allclose(result.estimate, ridge_solution(matrix, y), atol=1e-5)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (np.array([1 + 2j], ">c8"), [1 + 2j]),
        (np.array([1 + 2j], np.clongdouble), [1 + 2j]),
        (np.array([Decimal("0.5"), 2j], object), [0.5, 2j]),
        (pd.DataFrame({"a": [1j], "b": pd.array([2], "Int8"), "c": [True]}), [[1j, 2, 1]]),
        (pd.Series([1, None], dtype="Int8"), [1, np.nan]),
        (np.ma.masked_array([1, 2], [0, 1], "u1"), [1, np.nan]),
        (sparse.csr_array([[0, 3]]), [[0, 3]]),
    ],
)
def test_no_part_of_a_number_is_lost(given, expected):
    received = checks.numeric_array("x", given)
    np.testing.assert_array_equal(received, expected)
    assert received.dtype in (np.float64, np.complex64, np.complex128)


@pytest.mark.parametrize("given", [np.array(["NaT"], "m8[s]"), np.array(["1"], object), [None]])
def test_what_is_no_number_is_refused(given):
    with pytest.raises(TypeError, match="x must hold numbers"):
        checks.numeric_array("x", given)


def test_models_and_problems_keep_their_own_copies():
    arrays = []

    def held(values):
        arrays.append(np.array(values, float))
        return arrays[-1]

    student = {
        "denoiser": penalties.Weighted(penalties.L1(held(1)), held([1, 2])),
        "loss": losses.Weighted(losses.Square(), held([1, 2])),
    }
    ensemble, prior = ensembles.Correlated(held([1, 2]), held(np.eye(2))), priors.Gaussian(held(1))
    missing = channels.Missing(channels.Gaussian(held(1)), held(0.1))
    graph = {"start": held([1, 2]), "data": {0: {"side": held([1, 2])}}}
    made = [
        models.GLM(priors.Discrete(held([1, 2])), missing, held(1), ensemble=ensemble),
        models.GLM(**student).observe(held(np.eye(2)), held([1, 2]), held([1, 2])),
        models.GLM(prior, missing).observe(held(np.eye(2)), held([1, np.nan])),
        models.GaussianMixture(held(np.eye(2)), [held([1, 2]), held(np.eye(2))], held(1)),
        models.Spiked(prior, held(2), alpha=held(2)),
        models.Multilayer(prior, [(held(2), channels.Linear())]),
        gj.Graph({0: held(1)}, {(0, 0): jnp.tanh}, **graph),
        operators.Convolution(held([1, 2, 1]), 3),
    ]
    for index, tree in enumerate(made):
        leaves = [leaf for leaf in jax.tree.leaves(tree) if hasattr(leaf, "shape")]
        assert not any(np.shares_memory(leaf, array) for leaf in leaves for array in arrays), index


@pytest.mark.parametrize("order", ["C", "F", "functions"])
def test_a_change_to_a_matrix_that_is_read_in_place_is_noticed(order, monkeypatch):
    monkeypatch.setattr(dense, "_WORTH_BORROWING", 0)
    rng = np.random.default_rng(0)
    matrix, y = rng.standard_normal((40, 60)), rng.standard_normal(40)
    pair = (lambda x: np.dot(matrix, x)), (lambda y: np.dot(y, matrix))
    matrix = np.asfortranarray(matrix) if order == "F" else matrix
    for _ in range(2):
        problem = RIDGE.observe(pair if order == "functions" else matrix, y)
        result = gj.solve(problem, method="vamp")
        assert distance(result.estimate, ridge_solution(matrix, y)) < 1e-6
        matrix[20, 30] *= -1
        for use in gj.solve, gj.init, lambda problem: problem.matrix:
            with pytest.raises(ValueError, match="has changed since observe"):
                use(problem)


def in_place(x):
    return x.at[::2].add(x[1::2])[:20]


def stacked_fourier(x):
    z = jnp.fft.fft(x, norm="ortho")[3:13]
    return jnp.concatenate([z.real, z.imag])


def recursive_filter(x):
    return jax.lax.scan(lambda last, new: (new + last / 2,) * 2, jnp.zeros((), x.dtype), x)[1][:20]


def convolved(x):  # `lax` promotes nothing, so this needs the mode that it was written in.
    return jax.lax.conv(x[None, None], jnp.array([[[1.0, -2, 0.5]]]), (1,), "VALID")[0, 0, :20]


def half_spectrum(x):  # It takes only real vectors.
    return jnp.fft.rfft(x, 40)[:20]


@pytest.mark.parametrize(
    ("forward", "dtype", "is_complex"),
    [
        (in_place, np.float32, True),
        (stacked_fourier, np.float32, False),
        (stacked_fourier, np.float64, True),
        (recursive_filter, np.float64, False),
        (convolved, np.float32, False),
        (half_spectrum, np.float32, True),
    ],
)
def test_any_linear_jax_function_is_an_operator(forward, dtype, is_complex):
    rng, operator = (
        np.random.default_rng(0),
        operators.Functions(forward, shape=(20, 32), dtype=dtype),
    )
    matrix = np.asarray(jax.vmap(forward, 1, 1)(jnp.eye(32)))
    y = rng.standard_normal(20) + (1j * rng.standard_normal(20) if is_complex else 0)
    np.testing.assert_allclose(operator @ np.ones(32), matrix.sum(axis=1), atol=1e-4)
    assert distance(gj.solve(RIDGE.observe(operator, y)).estimate, ridge_solution(matrix, y)) < 1e-4


@pytest.mark.parametrize(
    "form",
    [
        aslinearoperator,
        lambda a: BCOO.fromdense(jnp.asarray(a)),
        lambda a: (lambda x: ndimage.correlate(x, [1.0]) @ a.T, lambda y: y.real.astype(float) @ a),
    ],
)
@pytest.mark.slow
def test_a_real_operator_keeps_the_imaginary_part_of_complex_data(form):
    rng, x = np.random.default_rng(0), np.zeros(120, complex)
    matrix, x[:5] = rng.standard_normal((60, 120)), [1 + 1j, -1j, 2 - 1j, 1j, -1 + 2j]
    assert distance(gj.solve(lasso_model(0.5).observe(form(matrix), matrix @ x)).estimate, x) < 0.02


@pytest.mark.parametrize(
    ("operator", "message"),
    [
        (operators.Functions(lambda x: x + 1, shape=(8, 8)), "not linear"),
        ((lambda x: x.real + 0j, lambda y: y.real + 0j), "real signal"),
        ((lambda x: 1j * x, lambda y: 1j * y), "not the transpose"),
        (LinearOperator((8, 8), np.flip, dtype=float), "needs its rmatvec"),
    ],
)
def test_what_is_no_matrix_is_refused(operator, message):
    with pytest.raises((ValueError, TypeError), match=message):
        RIDGE.observe(operator, np.ones(8))


@pytest.mark.parametrize("form", [sparse.csr_array, aslinearoperator])
def test_a_graph_takes_either_edge_of_a_pair_in_any_form(form):
    rules = {(0, 1): lambda at: jnp.tanh(at.x[1]), (1, 0): lambda at: jnp.sin(at.x[0])}
    graph, rng = gj.Graph({0: 1.0, 1: 0.5}, rules, start=1.0), np.random.default_rng(0)
    matrix = rng.standard_normal((60, 30)) / 90**0.5
    dense, other = (gj.solve(graph.observe({(1, 0): m}), steps=3) for m in (matrix, form(matrix)))
    np.testing.assert_allclose(other.estimate[0, 1], dense.estimate[0, 1], atol=1e-10)


def test_a_real_signal_is_retrieved_from_the_moduli_of_complex_measurements():
    rng = np.random.default_rng(0)
    x, (real, imaginary) = rng.standard_normal(128), rng.standard_normal((2, 384, 128)) / 16
    model = models.GLM(priors.Gaussian(), channels.Modulus())
    estimate = gj.solve(model.observe(matrix := real + 1j * imaginary, abs(matrix @ x))).estimate
    assert min(distance(estimate, x), distance(estimate, -x)) < 1e-4


def test_a_complex_denoiser_may_mix_entries():
    def shrink_pairs(r, variance):
        pairs = jnp.stack([r[::2] + r[1::2], r[::2] - r[1::2]]) / 2**0.5
        pairs *= jnp.maximum(1 - jnp.sqrt(variance / (pairs.real**2 + pairs.imag**2 + 1e-20)), 0)
        return jnp.stack([pairs[0] + pairs[1], pairs[0] - pairs[1]], axis=1).ravel() / 2**0.5

    rng = np.random.default_rng(0)
    x, mask = (
        np.repeat(rng.standard_normal(512) * (rng.random(512) < 0.1), 2),
        rng.random(1024) < 0.5,
    )
    model = models.GLM(denoiser=shrink_pairs, loss=losses.Square())
    problem = model.observe(operators.FFT(1024, mask), np.fft.fft(x, norm="ortho")[mask])
    assert distance(gj.solve(problem, steps=40).estimate, x) < 0.1


def test_the_onsager_term_of_a_complex_rule_counts_both_directions():
    """For r ↦ Re r, half the trace of each entry's real Jacobian is 1/2."""
    x, rule = jnp.ones(8, complex), gj.Rule(jnp.real)
    signs, noise = probe_signs(jax.random.key(0), 0, x), jnp.ones(())
    _, slope = message_and_slope(lambda r, _: r.real + 0j, rule, x, noise, Rows(8), signs)
    assert slope == pytest.approx(0.5)
