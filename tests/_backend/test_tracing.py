"""A run is never staler than an eager call of the user's function, and a process can live long."""

import functools
import gc
import os
import re
import types
import weakref

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse, stats

import gamp_jax as gj
from gamp_jax import channels, losses, models, penalties, priors
from gamp_jax._backend import program_cache
from gamp_jax._backend.compiling import compiled
from gamp_jax._backend.tracing import probing
from gamp_jax.run import audits
from gamp_jax.sweeps import probes
from tests.helpers import counting_compilations, distance, with_own_programs

X = np.linspace(-1, 1, 5, dtype=np.float32)


@compiled
def value_and_slope(function, x):
    return jax.jvp(function, (x,), (jnp.ones_like(x),))


def hiding_places(monkeypatch):
    """For each place, a function that stores a number there and one that reads it."""
    package, frame, fitted = types.ModuleType("numpy.mine"), pd.DataFrame({"a": [0.0]}), {}
    matrix, narrow, wide = sparse.csr_array([[1.0]]), np.zeros(2**19, np.float32), np.zeros(2**19)
    return [
        (functools.partial(setattr, package, "gain"), lambda: package.gain),
        (functools.partial(frame.__setitem__, "a"), lambda: frame["a"].item()),
        (lambda v: fitted.update(law=stats.norm(v)), lambda: float(fitted["law"].mean())),
        (matrix.data.fill, lambda: float(matrix.sum())),
        (lambda v: monkeypatch.setenv("GAIN", repr(v)), lambda: float(os.environ["GAIN"])),
        (functools.partial(narrow.__setitem__, -1), lambda: jnp.sum(narrow)),
        (functools.partial(wide.__setitem__, -1), lambda: jnp.sum(wide)),
    ]


@pytest.mark.quick
def test_a_value_is_read_anew_wherever_it_hides_and_compiles_nothing(monkeypatch):
    for store, read in hiding_places(monkeypatch):

        def scaled(x, read=read):
            return read() * x

        store(1.0)
        value_and_slope(scaled, X)
        with counting_compilations() as compilations:
            for gain in (2.0, -3.0):
                store(gain)
                value, slope = value_and_slope(scaled, X)
                np.testing.assert_array_equal(value, gain * X)
                np.testing.assert_array_equal(slope, gain)
        assert not compilations


def with_custom_slope(gain):
    function = jax.custom_jvp(jnp.sin)
    function.defjvps(lambda tangent, *_: gain * tangent)
    return lambda x: function(x)


def within_jit(gain):
    inner = jax.jit(lambda x: x * jnp.full(5, gain))
    return lambda x: inner(x)


def within_scan(gain):
    return lambda x: jax.lax.scan(lambda carry, _: (gain * carry, None), x, length=2)[0]


def by_branching(gain):
    return lambda x: jnp.sin(x) if gain > 1 else jnp.cos(x)


def behind_a_callback(gain):
    def function(x):
        on_host = jax.pure_callback(lambda x: gain * x, x, jax.lax.stop_gradient(x))
        return x + on_host

    return function


@pytest.mark.quick
@given(
    st.sampled_from([with_custom_slope, within_jit, within_scan, by_branching, behind_a_callback]),
    st.sampled_from([lambda f: f, jax.tree_util.Partial, functools.partial]),
    st.sampled_from([0.5, 2.0, 3.0]),
)
def test_functions_that_print_alike_are_told_apart(make, wrap, gain):
    function = make(gain)
    expected = jax.jvp(function, (X,), (np.ones_like(X),))
    np.testing.assert_allclose(value_and_slope(wrap(function), X), expected, rtol=1e-6)


def test_a_function_that_prints_or_checks_compiles_once(capsys):
    def talkative(x):
        jax.debug.print("sum {}", x.sum())
        jax.debug.callback(lambda total: print(f"twice {2 * total}"), x.sum())
        return eqx.error_if(x, x[0] > 9, "It is too large.")

    value_and_slope(talkative, X)
    with counting_compilations() as compilations:
        value_and_slope(talkative, np.ones_like(X))
    jax.effects_barrier()
    assert not compilations
    assert {"sum 5.0", "twice 10.0"} <= set(capsys.readouterr().out.splitlines())


def linear_model(denoiser):
    return models.GLM(priors.Gaussian(), channels.Gaussian(1.0), 2.0, denoiser=denoiser)


def first_error(gain):
    """The mse of gain·r, for r = x + N(0, (1 + 1)/2)."""
    return (1 - gain) ** 2 + gain**2


@pytest.mark.quick
def test_a_rerun_def_compiles_nothing_and_a_gradient_reaches_its_closure():
    def error(gain):
        def denoiser(r, variance):
            return gain * r

        return gj.state_evolution(linear_model(denoiser), steps=1, samples=2**14).metrics["mse"][0]

    error(0.1)
    with counting_compilations() as compilations:
        received = float(np.asarray(error(0.3)))
    assert not compilations
    assert received == pytest.approx(first_error(0.3), rel=0.01)
    for gain in (0.2, 0.9):
        assert jax.grad(error)(gain) == pytest.approx(4 * gain - 2, rel=0.02)


def test_methods_of_a_subclass_and_a_build_function_are_never_stale(monkeypatch):
    class Wide(priors.AbstractMixturePrior):
        def components(self):
            return [priors.Component(1.0, 0.0, jnp.asarray(float(os.environ["POWER"])))]

    def sparse_model(alpha):
        rho = float(os.environ["POWER"]) / 10
        return models.GLM(priors.GaussBernoulli(rho), channels.Linear(), alpha)

    for power, least_alpha in (1.0, 0.3288), (2.0, 0.5111):  # Donoho and Tanner's curve.
        monkeypatch.setenv("POWER", str(power))
        error = gj.fixed_point(models.GLM(Wide(), channels.Gaussian(1.0), 1.0)).metrics["mse"]
        assert error == pytest.approx((1 + 4 * power) ** 0.5 / 2 - 0.5, rel=1e-4)
        found = gj.threshold(sparse_model, (0.1, 0.9), kind="donoho_tanner")
        assert found == pytest.approx(least_alpha, abs=2e-4)


def test_an_operator_solves_with_the_matrix_that_it_reads_now():
    rng, held = np.random.default_rng(0), {}
    ridge = models.GLM(denoiser=penalties.L2(10.0), loss=losses.Square())
    pair = (lambda x: held["A"] @ x), (lambda y: held["A"].T @ y)
    for _ in range(2):
        A, y = rng.standard_normal((40, 60), np.float32), rng.standard_normal(40, np.float32)
        held["A"] = jnp.asarray(A)
        expected = np.linalg.solve(A.T @ A + 10 * np.eye(60), A.T @ y)
        assert distance(gj.solve(ridge.observe(pair, y)).estimate, expected) < 1e-3


@pytest.mark.parametrize("is_shared", [True, False])
@pytest.mark.slow
def test_a_checkpoint_knows_a_function_by_what_it_computes(is_shared, tmp_path, monkeypatch, key):
    def shared(r, variance):
        return float(os.environ["GAIN"]) * r

    def build(alpha):
        def own(r, variance):  # It differs at one point only.
            return jnp.where(alpha > 1, float(os.environ["GAIN"]), 0.5) * r

        student = gj.Rule(shared if is_shared else own, rowwise=True)
        return models.GLM(priors.Gaussian(), channels.Gaussian(1.0), alpha, denoiser=student)

    def run(gain, **options):
        monkeypatch.setenv("GAIN", repr(gain))
        options |= {"size": 4000, "trials": 2, "steps": 1, "theory": None}
        return gj.sweep(build, {"alpha": [0.5, 2.0]}, key, **options).mse.sel(alpha=2.0).mean()

    path = tmp_path / "sweep.nc"
    for gain, checkpoint in (0.5, path), (0.9, None), (0.5 + 1e-7, path):
        # Over 8,000 squares of normals, the relative standard error is 1.6%.
        assert run(gain, checkpoint=checkpoint) == pytest.approx(first_error(gain), rel=0.06)
    with pytest.raises(ValueError, match="differs in: what a function"):
        run(0.501, checkpoint=path)
    monkeypatch.setattr(probing, "as_text", lambda key: "Another JAX traces to other steps.")
    monkeypatch.setattr(probes, "source_digest", lambda: "another")
    with pytest.raises(ValueError, match="differs in: what a function"):
        run(0.501, checkpoint=path)
    assert run(0.5, checkpoint=path) == pytest.approx(first_error(0.5), rel=0.06)


@pytest.mark.slow
def test_a_checkpoint_notices_edits_beyond_the_reach_of_its_probes(tmp_path, key):
    class Wide(priors.AbstractMixturePrior):
        def components(self):
            return [priors.Component(1.0, 0.0, 4.0)]

    def run(name, student):
        options = {"size": 50, "trials": 1, "steps": 1, "theory": None}
        gj.sweep(
            lambda a: linear_model(student), {"a": [1]}, key, checkpoint=tmp_path / name, **options
        )

    run("clipped", lambda r, _: jnp.minimum(r, 1e3))
    run("prior", Wide())
    Wide.posterior = lambda self, field, precision: (field / 2, precision)
    for name, student in ("clipped", lambda r, _: jnp.minimum(r, 1e4)), ("prior", Wide()):
        with pytest.raises(ValueError, match="differs in: what a function"):
            run(name, student)


def test_a_callback_compiles_once_and_is_not_taken_for_one_whose_variable_has_moved_on():
    def shifted(x):
        return jax.pure_callback(lambda x: x + shift, x, x)

    run, shift = compiled(lambda function, x: function(x)), 1.0
    run(shifted, X)
    with counting_compilations() as compilations:
        run(shifted, X)
    assert not compilations
    functions = [behind_a_callback(1.0), behind_a_callback(1.0)]
    run(functions[0], X)
    functions[0].__closure__[0].cell_contents = 5.0  # As a loop rebinds its variable.
    np.testing.assert_array_equal(run(functions[1], X), 2 * X)


def test_settings_that_cannot_be_hashed_are_read_anew():
    settings = types.SimpleNamespace(gain=1.0)
    function = jax.tree_util.Partial(lambda settings, x: settings.gain * x, settings)
    for settings.gain in (1.0, 2.0):
        np.testing.assert_array_equal(value_and_slope(function, X)[0], settings.gain * X)


@pytest.mark.quick
@pytest.mark.parametrize(
    "total",
    [
        lambda x: jnp.tile(x**2, 2).mean(),
        jax.jit(lambda x: jnp.broadcast_to(x**2, (2, len(x))).mean()),
    ],
)
def test_under_a_users_jit_no_sum_is_fused_with_a_broadcast(total):
    """YNNPACK's sum of a broadcast array is wrong in a few calls in a hundred, on two threads."""

    def fused_broadcasts(function):
        text = jax.jit(function).lower(x).compile().as_text()
        names = re.findall(r"calls=(%[\w.]+).*ynn_fusion", text)
        return sum("broadcast(" in re.search(rf"{n} \(.*?\n}}", text, re.DOTALL)[0] for n in names)

    x, run = jnp.ones(2**19), compiled(lambda function, x: function(x))
    assert not fused_broadcasts(functools.partial(run, total))
    assert all(jax.jit(functools.partial(run, total))(x) == 1 for _ in range(3))


@pytest.mark.skipif(not program_cache.memory_maps()[0], reason="Only Linux counts memory maps.")
def test_programs_of_ever_new_shapes_are_freed(monkeypatch):
    with_own_programs(monkeypatch)
    monkeypatch.setattr(program_cache, "_MOST_PROGRAMS", 4)
    counts = []
    for length in range(1, 17):
        value_and_slope(jnp.sin, np.ones(length, np.float32))
        if length % 8 == 0:
            gc.collect()
        counts.append(program_cache.memory_maps()[0])
    assert counts[-1] - counts[7] < 8  # Each program has several maps.


def test_results_let_go_of_old_matrices_and_keep_their_variances(monkeypatch):
    monkeypatch.setattr(audits, "_MOST_HELD_BYTES", 0)
    rng, model = np.random.default_rng(0), models.GLM(priors.Gaussian(), channels.Gaussian(1.0))
    arrays, results, matrices = rng.standard_normal((5, 60, 30)), [], []
    arrays[:, :, 1] = arrays[:, :, 0]
    for array in arrays:
        problem = model.observe(array, array.sum(axis=1) + rng.standard_normal(60))
        results.append(gj.solve(problem))
        matrices.append(weakref.ref(problem.edge_matrices["signal", "output"].matrix))
    gc.collect()
    assert [matrix() is None for matrix in matrices] == [True, True, True, False, False]
    exact = np.diag(np.linalg.inv(arrays[0].T @ arrays[0] + np.eye(30)))
    np.testing.assert_allclose(results[0].variance, exact, rtol=1e-4)
