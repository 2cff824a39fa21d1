"""Matrices as users hold them, many right-hand sides, warm starts and precision."""

import jax
import jax.numpy as jnp
import lineax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import fft, linalg, ndimage, sparse
from scipy.sparse.linalg import aslinearoperator
from sklearn.linear_model import Lasso

import gamp_jax as gj
from gamp_jax import channels, denoisers, losses, models, operators, penalties, priors
from gamp_jax.operators import dense
from gamp_jax.operators.matrix import Transposed
from gamp_jax.operators.measuring import measure
from gamp_jax.solvers import splitting_solver
from tests.designs import design, measured
from tests.helpers import distance, lasso_model

KEY, KEPT = jax.random.key(0), np.array([0, 3, 4, 9, 30, 127])
KERNEL = np.arange(1.0, 7).reshape(2, 3)


def minimiser(matrix, y, lam):
    return Lasso(lam / len(y), fit_intercept=False, tol=1e-14, max_iter=10**6).fit(matrix, y).coef_


FORMS = {
    "data frame": lambda a: pd.DataFrame(a).astype({0: "Float64"}),
    "sparse": sparse.csc_array,
    "SciPy operator": aslinearoperator,
    "NumPy functions": lambda a: (lambda x: np.dot(a, x), lambda y: np.dot(y, a)),
    "JAX function": lambda a: operators.Functions(
        lambda x: jnp.dot(a.astype(x.dtype), x), shape=a.shape
    ),
    "lineax": lambda a: lineax.MatrixLinearOperator(jnp.asarray(a)),
}


@pytest.mark.parametrize(
    ("form", "kind"), [*((form, "sparse signs") for form in FORMS), ("sparse", "zeros and ones")]
)
def test_every_form_of_a_matrix_gives_the_minimiser(form, kind):
    matrix, _, _, y, _ = measured(kind)
    result = gj.solve(lasso_model(3.0).observe(FORMS[form](matrix), y))
    is_single = form in ("JAX function", "lineax")
    assert result.method == ("amp" if kind == "sparse signs" else "descent")
    assert distance(result.estimate, minimiser(matrix, y, 3.0)) < (1e-4 if is_single else 1e-8)


@pytest.mark.slow
def test_a_matrix_too_large_to_factorise_is_solved_by_products(monkeypatch):
    monkeypatch.setattr(splitting_solver, "_MOST_FLOPS", 0)
    monkeypatch.setattr(splitting_solver, "_kept_factors", None)
    for kind in ("zeros and ones", "correlated 0.9"):
        matrix, truth, rho, y, noise = measured(kind)
        result = gj.solve(lasso_model(3.0).observe(matrix, y), method="vamp")
        assert distance(result.estimate, minimiser(matrix, y, 3.0)) < 1e-6
        model = models.GLM(priors.GaussBernoulli(rho), channels.Gaussian(noise))
        assert distance(gj.solve(model.observe(matrix, y)).estimate, truth) < 0.04


@pytest.mark.quick
@pytest.mark.parametrize(
    ("operator", "expected"),
    [
        (operators.DCT((8, 16), KEPT), lambda x: fft.dctn(x, norm="ortho").ravel()[KEPT]),
        (operators.FFT((8, 16), KEPT), lambda x: fft.fftn(x, norm="ortho").ravel()[KEPT]),
        (
            operators.Hadamard(128, KEPT),
            lambda x: linalg.hadamard(128)[KEPT] @ x.ravel() / 128**0.5,
        ),
        (
            operators.Convolution(KERNEL, (8, 16)),
            lambda x: ndimage.convolve(x, KERNEL, mode="wrap").ravel(),
        ),
    ],
)
def test_fast_operators_equal_their_definitions(operator, expected):
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((8, 16)), rng.standard_normal(operator.shape[0])
    with jax.numpy_dtype_promotion("standard"):
        image, back = jax.jit(lambda x, y: (operator @ x, operator.adjoint(y + 0j)))(x.ravel(), y)
    np.testing.assert_allclose(image, expected(x), atol=1e-4)
    np.testing.assert_allclose(np.vdot(back, x), np.vdot(y, image), rtol=1e-4)


def test_a_deconvolution_gives_the_minimiser():
    rng, kernel = np.random.default_rng(0), np.exp(-(np.arange(-4, 5) ** 2) / 4)
    matrix = ndimage.convolve1d(np.eye(256), kernel, axis=0, mode="wrap")
    y = matrix @ (rng.random(256) < 0.05) + 0.01 * rng.standard_normal(256)
    result = gj.solve(lasso_model(0.05).observe(operators.Convolution(kernel, 256), y))
    assert distance(result.estimate, minimiser(matrix, y, 0.05)) < 1e-6
    assert result.method in ("vamp", "admm")


def test_a_scrambled_transform_recovers_with_a_prior_or_a_function():
    operator, prior = operators.DCT(4096, 1600, KEY), priors.GaussBernoulli(0.1)
    truth = np.asarray(prior.sample(jax.random.key(1), 4096))
    y = operator @ truth + 0.01 * jax.random.normal(jax.random.key(2), (1600,))
    result = gj.solve(models.GLM(prior, channels.Gaussian(1e-4)).observe(operator, y, truth))
    assert (result.method, result.state_evolution_applies) == ("vamp", False)
    # The error is a mean over about 400 non-zeros, so its relative standard error is 0.07.
    np.testing.assert_allclose(result.variance.mean(), result.metrics["mse"][-1], rtol=0.25)
    soft = models.GLM(denoiser=denoisers.SoftThreshold(1.3), loss=losses.Square())
    assert distance(gj.solve(soft.observe(operator, y), steps=60).estimate, truth) < 0.1


@pytest.mark.parametrize("kind", ["gaussian", "correlated 0.9"])
def test_many_right_hand_sides_are_separate_problems(kind):
    matrix = design(kind)
    ys = np.stack([10.0**seed * measured(kind, seed)[3] for seed in range(2)] + [np.zeros(200)], 1)
    result = gj.solve(lasso_model(100.0).observe(matrix, ys))
    np.testing.assert_array_equal(result.converged, [True] * 3)
    assert not result.estimate[:, 2].any()
    for estimate, y in zip(result.estimate.T[:2], ys.T, strict=False):
        assert distance(estimate, minimiser(matrix, y, 100.0)) < 1e-6


@pytest.mark.quick
@pytest.mark.parametrize("kind", ["gaussian", "correlated 0.9"])
def test_a_warm_start_saves_steps(kind):
    matrix, _, _, y, _ = measured(kind)
    problem = lasso_model(30.0).observe(matrix, y)
    cold = gj.solve(problem)
    assert gj.solve(problem, start=cold).steps <= 3
    for start in (cold, cold.estimate):
        warm = gj.solve(problem.with_model(lasso_model(29.0)), start=start)
        assert distance(warm.estimate, minimiser(matrix, y, 29.0)) < 1e-6


@settings(max_examples=12)
@given(
    st.sampled_from(["gaussian", "large mean"]),
    st.sampled_from([np.float32, np.float64]),
    st.integers(-6, 6),
    st.integers(0, 99),
)
@pytest.mark.slow
def test_the_answer_follows_scale_permutation_and_dtype(kind, dtype, power, seed):
    (matrix, _, _, y, _), rng, scale = measured(kind), np.random.default_rng(seed), 10.0**power
    rows, columns = rng.permutation(200), rng.permutation(400)
    changed = (scale * matrix[rows][:, columns]).astype(dtype)
    result = gj.solve(lasso_model(30 * scale**3).observe(changed, scale**2 * y[rows]))
    assert result.estimate.dtype == dtype
    assert not jax.enable_x64.value
    expected = scale * minimiser(matrix, y, 30.0)[columns]
    assert distance(result.estimate, expected) < (1e-4 if dtype is np.float32 else 1e-8)


def test_weights_equal_a_rescaled_problem():
    (matrix, _, _, y, _), rng = measured("gaussian"), np.random.default_rng(0)
    rows, columns = rng.uniform(0.5, 2, 200) * (rng.random(200) < 0.9), rng.uniform(0.5, 2, 400)
    penalty, loss = (
        penalties.Weighted(penalties.L1(9.0), columns),
        losses.Weighted(losses.Square(), rows),
    )
    result = gj.solve(models.GLM(denoiser=penalty, loss=loss).observe(matrix, y))
    expected = minimiser(rows[:, None] ** 0.5 * matrix / columns, rows**0.5 * y, 9.0) / columns
    assert distance(result.estimate, expected) < 1e-7


@pytest.mark.quick
@pytest.mark.parametrize("hold", [jnp.asarray, np.asarray, np.asfortranarray, sparse.csr_array])
def test_a_stored_matrix_gives_its_entries_to_the_host_once(hold, monkeypatch):
    monkeypatch.setattr(dense, "_WORTH_BORROWING", 0)
    values = np.random.default_rng(0).standard_normal((20, 30), np.float32)
    matrix = measure("A", hold(values))[0]
    assert matrix.is_stored
    found = matrix.on_host()
    assert found is matrix.on_host()
    assert isinstance(found, sparse.csc_array if hold is sparse.csr_array else np.ndarray)
    np.testing.assert_array_equal(found @ np.eye(30), values)


def test_other_matrices_are_not_stored():
    operator = operators.DCT(8, [0, 3])
    for matrix in operator, Transposed(operator), gj.shard(np.ones((4, 4))):
        assert not matrix.is_stored
        with pytest.raises(TypeError, match="not stored"):
            matrix.on_host()
