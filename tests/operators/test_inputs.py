"""Matrices as users hold them, and input that must be refused."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

import gamp_jax as gj
from gamp_jax import channels, losses, models, penalties, priors
from gamp_jax.operators import dense
from tests.helpers import sparse_recovery

A, Y, KEY = np.ones((3, 4), np.float32), np.ones(3), jax.random.key(0)
MODEL = sparse_recovery()


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="Only a CPU shares NumPy's memory.")
@given(st.integers(0, 15), st.sampled_from("CF"), st.sampled_from([(), (3,)]))
@pytest.mark.slow
def test_a_numpy_matrix_is_read_in_place_at_any_address(offset, order, columns):
    rng = np.random.default_rng(offset)
    buffer = rng.standard_normal(20 * 33 + 16, dtype=np.float32)
    values = buffer[offset : offset + 20 * 33].reshape(20, 33, order=order)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dense, "_WORTH_BORROWING", 0)
        matrix = dense.as_matrix(values)
    body = max(jax.tree.leaves(matrix), key=jnp.size)
    assert 0 <= body.unsafe_buffer_pointer() - values.ctypes.data < 64
    x, g = (rng.standard_normal((rows, *columns), dtype=np.float32) for rows in (33, 20))
    np.testing.assert_array_equal(matrix.to_array(), values)
    np.testing.assert_allclose(matrix.times(x), values @ x, atol=1e-5)
    np.testing.assert_allclose(matrix.transpose_times(g), values.T @ g, atol=1e-5)
    np.testing.assert_allclose(matrix.column_squares(), np.sum(values**2, axis=0), rtol=1e-5)
    np.testing.assert_allclose(matrix.sum_of_squares(), np.sum(values**2), rtol=1e-5)


def test_whole_numbers_and_lists_are_data_too():
    rng = np.random.default_rng(0)
    matrix, y = rng.choice([-1, 1], (60, 20)), rng.integers(-9, 9, 60)
    model = models.GLM(denoiser=penalties.L2(3), loss=losses.Square())
    expected = np.linalg.solve(matrix.T @ matrix + 3 * np.eye(20), y @ matrix)
    np.testing.assert_allclose(
        gj.solve(model.observe(matrix, list(y))).estimate, expected, atol=1e-5
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_matrix_sets_the_precision(float64, key, dtype):
    problem = MODEL.sample(key, 200)
    result = gj.solve(MODEL.observe(np.asarray(problem.matrix, dtype), problem.y))
    assert result.estimate.dtype == result.metrics["sparsity"].dtype == dtype


REFUSALS = {
    r"matrix\[1, 2\] is nan": lambda: MODEL.observe(
        np.where(np.arange(12).reshape(3, 4) == 6, np.nan, 1), Y
    ),
    r"y\[2\] is inf": lambda: MODEL.observe(A, [0, 1, np.inf]),
    r"3×4 matrix, y must have shape \(3,\), not \(4,\)": lambda: MODEL.observe(A, np.ones(4)),
    r"shape \(any, any\)": lambda: MODEL.observe(Y, Y),
    "is empty": lambda: MODEL.observe(np.ones((0, 3)), []),
    "underflow or overflow": lambda: MODEL.observe(1e-25 * A, Y),
    "y divided by the matrix": lambda: MODEL.observe(1e10 * A, 1e-9 * Y),
    r"matrix\[0, 0\] is inf": lambda: MODEL.observe(np.inf * sparse.eye_array(3), Y),
    "not the transpose": lambda: MODEL.observe((lambda x: np.cumsum(x), lambda y: y), Y),
    r"weights must have shape \(4,\)": lambda: models.GLM(
        denoiser=penalties.Weighted(penalties.L1(1.0), Y), loss=losses.Square()
    ).observe(A, Y),
    "ADMM needs a convex": lambda: gj.solve(MODEL.observe(A, Y), method="admm"),
    r"start must have shape \(4,\)": lambda: gj.solve(MODEL.observe(A, Y), start=Y),
    "Rescale it": lambda: MODEL.observe(1e25 * A, Y),
    "is complex": lambda: MODEL.observe(A, 1j * Y),
    "must hold numbers": lambda: MODEL.observe(A, ["a", "b", "c"]),
    r"labels −1 or \+1.*y\[0\] is 0": lambda: models.GLM(
        priors.Gaussian(), channels.Sign()
    ).observe(A, [0, 1, 1]),
    "must be symmetric": lambda: models.Spiked(priors.Gaussian(), 2.0).observe(np.tri(5)),
    "rho must be above 0": lambda: priors.GaussBernoulli(1.5),
    "variance must be zero or positive": lambda: channels.Gaussian(-1.0),
    "lam, a single number": lambda: penalties.L1([1.0, 2.0]),
    "alpha must be positive": lambda: sparse_recovery(alpha=0.0),
    "penalties: denoiser=": lambda: models.GLM(penalties.L1(1.0), channels.Sign()),
    "needs labels": lambda: sparse_recovery(loss=losses.Logistic()),
    "also needs: alpha": lambda: gj.state_evolution(sparse_recovery(alpha=None), steps=3),
    "from model.observe": lambda: gj.solve(MODEL),
    "steps must be at least 1": lambda: gj.state_evolution(MODEL, steps=0),
    "damping must be from 0": lambda: gj.state_evolution(MODEL, steps=3, damping=1.0),
    "key must be a random key": lambda: gj.simulate(MODEL, 0, size=100, steps=3),
    "size must be a whole number": lambda: gj.simulate(MODEL, KEY, size=1e3, steps=3),
    "as size=": lambda: gj.simulate(MODEL, KEY, steps=3),
    "has no rows": lambda: gj.simulate(sparse_recovery(alpha=0.01), KEY, size=10, steps=3),
    "cannot be traced": lambda: jax.jit(
        lambda a: gj.simulate(sparse_recovery(alpha=a), KEY, size=10, steps=3)
    )(0.5),
    r"simulation .* needs about [\d,.]+ GB": lambda: gj.simulate(MODEL, KEY, size=10**11, steps=30),
    r"Storing .* needs about [\d,.]+ GB": lambda: MODEL.sample(KEY, 10**7),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_bad_input_is_refused_with_its_cause(message):
    with pytest.raises((ValueError, TypeError, MemoryError), match=message):
        REFUSALS[message]()


@pytest.mark.parametrize(("mean", "design"), [(0, "independent"), (1, "dependent")])
def test_a_graph_and_a_generative_spike_report_what_their_matrices_look_like(mean, design):
    matrix = mean + np.random.default_rng(0).standard_normal((100, 200), np.float32)
    graph = gj.Graph({0: 1.0, 1: 0.5}, {(0, 1): lambda at: at.x[1], (1, 0): lambda at: at.x[0]})
    assert graph.observe({(0, 1): matrix}).design == design
    spiked = models.Spiked(models.Multilayer(priors.Gaussian(), [(0.5, channels.Sign())]), 2.0)
    assert spiked.observe(np.eye(100, dtype=np.float32), layers=[matrix]).design == design


@pytest.mark.slow
def test_importing_is_lazy_and_changes_no_setting():
    script = """
import sys, gamp_jax.cli, gamp_jax as gj
assert "jax" not in sys.modules
import jax, equinox, chex
import jax
import jax.numpy as jnp
from gamp_jax import losses, models, penalties
from gamp_jax import priors
before = dict(jax.config.values)
[getattr(gj, name) for name in dir(gj)]
assert before == {name: jax.config.values[name] for name in before}
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@pytest.mark.quick
def test_float64_survives_a_float32_program_that_closed_over_the_same_arrays():
    rng = np.random.default_rng(0)
    matrix, y = rng.standard_normal((60, 30)), rng.standard_normal(60)
    model = models.GLM(denoiser=penalties.L2(0.1), loss=losses.Square())
    narrow = jax.jit(lambda x: jnp.asarray(matrix) @ x * jnp.asarray(model.denoiser.lam) + y)
    narrow(jnp.ones(30))
    expected = np.linalg.solve(matrix.T @ matrix + 0.1 * np.eye(30), y @ matrix)
    np.testing.assert_allclose(gj.solve(model.observe(matrix, y)).estimate, expected, atol=1e-9)


@pytest.mark.parametrize(
    ("weight", "variance", "cause"), [(0.8, 1.0, "sum of Own's weights"), (0.5, -1.0, "variances")]
)
def test_a_mixture_of_ones_own_is_checked(weight, variance, cause):
    class Own(priors.AbstractMixturePrior):
        def components(self):
            return [priors.Component(0.5, 0.0, 0.0), priors.Component(weight, 0.0, variance)]

    with pytest.raises(ValueError, match=cause):
        Own()
