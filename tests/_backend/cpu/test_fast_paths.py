"""Each fast path gives what the plain one does."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, strategies

import gamp_jax as gj
from gamp_jax import channels, models, priors
from gamp_jax._backend.cpu import normals, products
from gamp_jax._backend.cpu.int8_rounding import int8_columns
from gamp_jax.cli import entry
from gamp_jax.operators import dense, int8
from gamp_jax.run import simulation
from gamp_jax.solvers import amp
from gamp_jax.transports import int8 as int8_transport
from gamp_jax.transports import resources
from tests.designs import measured
from tests.helpers import distance, lasso_model, sparse_recovery

on_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="The kernels are for CPUs.")
quick = pytest.mark.quick


@quick
@on_cpu
@pytest.mark.parametrize("dtypes", ["i1 f4", "f4 f4", "f8 f8"])
def test_products_on_several_threads_read_only_the_leading_rows(float64, monkeypatch, dtypes):
    monkeypatch.setattr(products, "_LEAST_PART", 1)
    rng, (entries, numbers) = np.random.default_rng(0), dtypes.split()
    values = rng.integers(-127, 128, (21, 9001)).astype(entries)
    x, y = (rng.integers(-2, 3, size).astype(numbers) for size in (9001, 21))

    @jax.jit
    def both(rows):
        return products.leading_rows_times(
            values, x, rows, 3
        ), products.leading_rows_transpose_times(values, y, rows, 3)

    counts = [0, 1, 8, 13, 21] * 8
    with ThreadPoolExecutor(4) as pool:
        found = pool.map(jax.enable_x64()(both), map(np.int32, counts))
    for rows, (forward, backward) in zip(counts, found, strict=True):
        np.testing.assert_array_equal(forward, (values @ x) * (np.arange(21) < rows))
        np.testing.assert_array_equal(backward, y[:rows] @ values[:rows])


@given(strategies.integers(1, 300), strategies.integers(1, 1100))
def test_rounding_transposes_clips_and_measures(rows, columns):
    values = np.random.default_rng(0).standard_normal((rows, columns), np.float32)
    levels, squares, error = int8_columns(values, 1 / 64, 2)
    expected = np.round(64 * values).clip(-127, 127)
    np.testing.assert_array_equal(levels[:, :rows], expected.T)
    assert not levels[:, rows:].any()
    np.testing.assert_allclose(squares, np.sum(values**2, axis=0), rtol=1e-5)
    np.testing.assert_allclose(error, np.sum((64 * values - expected) ** 2), rtol=1e-4)


@quick
def test_fused_normals_are_jaxs_own(monkeypatch, key):
    monkeypatch.setattr(normals, "_LEAST_FUSED", 1)
    fused = jax.jit(normals.normals, static_argnums=(1, 2))(key, (7, 1001), np.float32)
    np.testing.assert_allclose(fused, jax.random.normal(key, (7, 1001)), rtol=1e-6)


@pytest.fixture
def in_8_bits(monkeypatch):
    """Small matrices count as large. It gives a function that solves on both paths."""
    monkeypatch.setattr(dense, "_LARGE_BYTES", 2**17)
    monkeypatch.setattr(dense, "_WORTH_BORROWING", 2**17)

    def both(problem, **options):
        problem = eqx.tree_at(lambda p: p.instance.truth, problem, {})  # A truth rules out 8 bits.
        used, find = [], amp._int8_copies
        with monkeypatch.context() as patch:
            patch.setattr(amp, "_int8_copies", lambda *a: used.append(find(*a)) or used[-1])
            fast = gj.solve(problem, **options)
            patch.setattr(amp, "_int8_copies", lambda *_: {})
            plain = gj.solve(problem, **options)
        assert used[0]
        return fast, plain

    return both


@quick
@on_cpu
@pytest.mark.parametrize("signals", [(), (3,), (32,)])
def test_8_bit_products_end_where_exact_ones_do(in_8_bits, key, signals):
    rng, model = np.random.default_rng(0), sparse_recovery(noise=1e-4)
    values = rng.standard_normal((501, 1000), np.float32) / np.float32(1000**0.5)
    truth = rng.standard_normal((1000, *signals)) * (rng.random((1000, *signals)) < 0.1)
    y = values @ truth + 0.01 * rng.standard_normal((501, *signals))
    fast, plain = in_8_bits(model.observe(values, y, truth), steps=60)
    assert np.all(fast.converged)
    assert distance(fast.estimate, plain.estimate) < 5e-6
    assert np.mean(fast.steps) < np.mean(plain.steps) + 1.5


@on_cpu
def test_without_anchors_they_would_not(in_8_bits, monkeypatch):
    monkeypatch.setattr(int8_transport, "_CERTIFIED_SHARE", 1e30)
    values, _, _, y, _ = measured("gaussian")
    fast, plain = in_8_bits(lasso_model(3.0).observe(values, y), steps=77)
    assert not fast.converged
    assert distance(fast.estimate, plain.estimate) > 1e-3


@on_cpu
@pytest.mark.parametrize("order", "CF")
def test_8_bit_products_reach_double_precision_at_any_scale_and_from_a_warm_start(in_8_bits, order):
    values, _, _, y, _ = measured("gaussian")
    problem = lasso_model(3e-60).observe(np.asarray(1e-60 * values, order=order), y)
    fast, plain = in_8_bits(problem)
    assert distance(fast.estimate, plain.estimate) < 1e-9
    assert (fast.method, fast.gap < 1e-7) == ("amp", True)
    if order == "C":
        assert gj.solve(problem, start=fast).steps <= 3


@on_cpu
@pytest.mark.parametrize(
    "model",
    [
        models.Spiked(priors.Rademacher(), 3.0),
        models.Multilayer(
            priors.Gaussian(), [(1.5, channels.ReLU()), (2, channels.Gaussian(0.01))]
        ),
        sparse_recovery(noise=0.0),
    ],
    ids=["spiked", "two layers", "noiseless"],
)
def test_other_models_gain_from_8_bits_too(in_8_bits, key, model):
    fast, plain = in_8_bits(model.sample(key, 400))
    assert fast.converged
    assert distance(fast.estimate, plain.estimate) < 2e-5


@on_cpu
@pytest.mark.parametrize("order", "CF")
def test_complex_products_on_the_kernels_give_the_ridge_solution(in_8_bits, order):
    rng = np.random.default_rng(0)
    values, y = (rng.standard_normal((*shape, 2)) @ [1, 1j] for shape in ((201, 99), (201,)))
    model = models.GLM(denoiser=gj.penalties.L2(9.0), loss=gj.losses.Square())
    with jax.numpy_dtype_promotion("standard"):
        problem = model.observe(np.asarray(values, order=order), y)
        assert "Streamed" in repr(amp.streamed(problem.edge_matrices))
        result = gj.solve(problem, method="amp")
    expected = np.linalg.solve(values.conj().T @ values + 9 * np.eye(99), values.conj().T @ y)
    assert distance(result.estimate, expected) < 1e-8


def test_a_matrix_with_an_outlier_is_not_rounded(in_8_bits):
    values = np.random.default_rng(0).standard_normal((200, 400), np.float32)
    assert int8.Int8Copy.of(dense.as_matrix(values), False) is not None
    values[7, 77] = 1000
    assert int8.Int8Copy.of(dense.as_matrix(values), False) is None


@quick
@on_cpu
@pytest.mark.parametrize(
    "model", [sparse_recovery(), models.Spiked(priors.Rademacher(), 3.0, warm_up=20)]
)
def test_trials_on_their_own_cores_with_kernels_equal_plain_ones(monkeypatch, key, model):
    monkeypatch.setattr(simulation, "_LEAST_FOR_KERNELS", 0)
    monkeypatch.setattr(resources, "threads", lambda *_: 2)
    monkeypatch.setattr(simulation.devices, "cores", lambda: 2)

    def errors():
        return gj.simulate(model, key, size=2000, trials=3, steps=8).metrics["mse"]

    np.testing.assert_allclose(errors(), jax.jit(errors)(), rtol=1e-3)


def test_every_product_asks_for_full_precision(key):
    """A GPU would otherwise round to TF32, which no run on a CPU can show."""
    model = sparse_recovery()
    values, y = jnp.ones((40, 80)), jnp.ones((40, 3))
    jobs = [
        lambda: gj.solve(model.observe(values, y), steps=3),
        lambda: gj.solve(model.sample(key, 200), steps=3, covariance=True),
        lambda: gj.solve(model.observe(values, y[:, 0]), steps=3, method="vamp"),
        lambda: gj.simulate(model, key, size=4000, steps=3, covariance=True),
        lambda: gj.state_evolution(model, steps=3),
        lambda: gj.state_evolution(model, steps=3, covariance=True),
    ]
    for job in jobs:
        lines = jax.jit(job).lower().as_text().splitlines()
        products = [line for line in lines if "dot_general" in line]
        assert products
        assert all("HIGHEST" in line for line in products)


@quick
@on_cpu
def test_the_command_reuses_its_programs_but_not_their_inputs(tmp_path, key):
    def simulated(rho):
        words = "-m", "gamp_jax", "simulate", f"GLM(GaussBernoulli({rho}), Gaussian(0.01), 0.5)"
        done = subprocess.run(
            [sys.executable, *words, "--size", "50000", "--steps", "3", "--trials", "2", "--json"],
            env=os.environ | {"GAMP_JAX_CACHE": str(tmp_path)},
            capture_output=True,
            check=True,
            text=True,
        )
        return json.loads(done.stdout)["mse"]

    first = simulated(0.1)
    programs = {path: path.stat().st_ino for path in tmp_path.glob("*/*.program")}
    second = simulated(0.2)
    assert programs == {path: path.stat().st_ino for path in tmp_path.glob("*/*.program")} != {}
    runs = gj.simulate(sparse_recovery(0.2), key, size=50_000, steps=3, trials=2)
    expected = runs.metrics["mse"].mean(axis=0)
    np.testing.assert_allclose(second, expected, rtol=1e-4)
    for path in programs:
        path.write_bytes(path.read_bytes()[:-100])
    assert simulated(0.1) == first


def test_the_cache_removes_only_its_own_oldest_files(tmp_path, monkeypatch):
    monkeypatch.setenv("GAMP_JAX_CACHE", str(tmp_path))
    monkeypatch.setattr(entry, "_MOST_CACHED_BYTES", 15)
    folder = entry._cache_folder()
    for time, name in enumerate(["thesis.py", "old.program", "new.program"]):
        (folder / name).write_bytes(bytes(10))
        os.utime(folder / name, (time, time))
    entry._cache_folder()
    assert sorted(path.name for path in folder.iterdir()) == ["new.program", "thesis.py"]
