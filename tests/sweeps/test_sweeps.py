"""Sweeps: their law, their independence of how they were run, and their files."""

import errno
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr
from matplotlib.figure import Figure
from typer.testing import CliRunner

import gamp_jax as gj
from gamp_jax import channels, models, priors
from gamp_jax._utils import files
from gamp_jax.cli import app
from gamp_jax.storage.catalogue import public_classes
from gamp_jax.sweeps import batches, version1
from gamp_jax.sweeps import sweep as sweeping
from gamp_jax.sweeps.fingerprints import digest
from gamp_jax.transports import resources
from tests.disks import full_disk
from tests.helpers import counting_compilations, largest_deviation, sparse_recovery
from tests.sweeping import GRID, build, large_problems, small_sweep

KEY = jax.random.key(0)


@pytest.fixture(scope="module")
def whole():
    return small_sweep()


def assert_same(table, expected):
    xr.testing.assert_allclose(table, expected, rtol=1e-3)


def assert_follows(table, name):
    trials = table[name].transpose("trial", ...)
    assert (
        largest_deviation(trials, table[f"theory_{name}"], table[f"theory_{name}_uncertainty"]) < 1
    )


@pytest.mark.quick
@pytest.mark.parametrize("transport", ["lazy", "stored"])
def test_padded_trials_follow_their_theory_and_compile_once(transport):
    def record(view):
        at = view["signal"]
        return {"absolute": at.mean(jnp.abs(at.message["output"] - at.truth))}

    grid, options = (
        {"alpha": np.linspace(0.1, 0.9, 5), "rho": [0.3]},
        {"size": 600, "trials": 24, "steps": 4},
    )
    options |= {"record": record, "history": True, "transport": transport}
    with counting_compilations() as compilations:
        table = gj.sweep(build, grid, KEY, **options)
    assert table["mse"].dims == ("alpha", "rho", "trial", "step")
    assert table["theory_mse"].sel(alpha=0.3).dims == ("rho", "step")
    assert_follows(table, "mse")
    assert_follows(table, "absolute")
    assert gj.plot.learning_curve(table, x="step", ax=Figure().subplots()).get_xlabel() == "step"
    assert compilations.count("jit(_run)") <= 2  # For the trials, and for the theory.


def test_a_graph_that_closes_over_its_parameter_is_swept_over_sizes():
    def graph(gain):
        return gj.Graph({"a": 1.0}, {("a", "a"): lambda at: gain * jnp.tanh(at.x["a"])}, start=1.0)

    table = gj.sweep(graph, {"gain": [1.5, 2.0], "size": [200, 3200]}, KEY, trials=40, steps=2)
    assert_follows(table, "power_a_a")
    spreads = table["power_a_a"].std("trial")
    np.testing.assert_allclose(spreads.sel(size=200) / spreads.sel(size=3200), 4, rtol=0.5)


def test_theory_alone_over_named_models():
    def ridge(law, alpha):
        return models.GLM(
            priors.Gaussian(variance={"weak": 1.0, "strong": 3.0}[law]), channels.Linear(), alpha
        )

    table = gj.sweep(
        ridge, {"law": ["weak", "strong"], "alpha": [0.25, 0.5]}, steps=1, theory="fixed_point"
    )
    np.testing.assert_allclose(table["theory_mse"], np.outer([1, 3], [0.75, 0.5]), rtol=2e-3)
    assert "trial" not in table.dims


@pytest.mark.slow
def test_a_trial_depends_on_its_seed_point_and_index_alone(whole, monkeypatch):
    assert len(np.unique(whole["mse"])) == whole["mse"].size
    assert not np.any(small_sweep(seed=1)["mse"] == whole["mse"])
    monkeypatch.setattr(resources, "most_at_once", lambda *_: 4)  # As on a GPU.
    part = small_sweep({"rho": [0.2], "alpha": [0.55, 0.3]}, trials=3).transpose("alpha", ...)
    assert_same(part, whole.sel(rho=[0.2], alpha=[0.55, 0.3], trial=[0, 1, 2]))


@pytest.mark.quick
def test_a_checkpoint_resumes_grows_and_survives_failures(whole, tmp_path, monkeypatch):
    path, runs = tmp_path / "results.nc", []

    def counted(job, items, *options):
        runs.append(items.is_wanted.sum())
        return batches.run_batch(job, items, *options)

    monkeypatch.setattr(sweeping, "run_batch", counted)
    small_sweep(trials=3, checkpoint=path)
    before = path.read_bytes()
    for failure in (KeyboardInterrupt(), OSError("No space left on device")):
        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", lambda _, failure=failure: (_ for _ in ()).throw(failure))
            with pytest.raises(type(failure)):
                small_sweep(checkpoint=path)
        assert path.read_bytes() == before
    runs.clear()
    assert_same(small_sweep(checkpoint=path), whole)
    assert_same(small_sweep(checkpoint=path, trials=2), whole.isel(trial=[0, 1]))
    assert sum(runs) == 6 * (7 - 3)
    stored = xr.load_dataset(path)
    assert_same(stored, whole)
    assert json.loads(stored.attrs["versions"])[0]["jax"] == jax.__version__
    assert list(tmp_path.iterdir()) == [path]


def test_a_file_from_elsewhere_is_refused_and_left_untouched(tmp_path):
    path = tmp_path / "results.nc"
    small_sweep(trials=1, checkpoint=path)
    before, options = path.read_bytes(), {"size": 300, "trials": 1, "steps": 5, "theory": None}

    def noisier(alpha, rho):
        return models.GLM(priors.GaussBernoulli(rho), channels.Gaussian(0.02), alpha)

    for difference, other in {
        "seed": lambda: small_sweep(seed=1, checkpoint=path),
        "steps": lambda: small_sweep(steps=6, checkpoint=path),
        "grid": lambda: small_sweep(GRID | {"rho": [0.1]}, checkpoint=path),
        "models": lambda: gj.sweep(noisier, GRID, KEY, checkpoint=path, **options),
    }.items():
        with pytest.raises(ValueError, match=f"differs in: {difference}"):
            other()
    assert path.read_bytes() == before
    for contents in (b"notes", before[:200]):
        path.write_bytes(contents)
        with pytest.raises(ValueError, match="not a file from"):
            small_sweep(checkpoint=path)
        assert path.read_bytes() == contents


def test_a_second_sweep_on_a_file_in_use_is_refused(whole, tmp_path, monkeypatch):
    path, link = tmp_path / "results.nc", tmp_path / "link.nc"
    link.symlink_to(path)

    def with_a_rival(*arguments):
        for name in (path, link):
            with pytest.raises(FileExistsError, match="in use by another sweep"):
                small_sweep(seed=1, checkpoint=name)
        return batches.run_batch(*arguments)

    monkeypatch.setattr(sweeping, "run_batch", with_a_rival)
    small_sweep(checkpoint=path)
    assert_same(xr.load_dataset(path), whole)


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_without_locks_the_second_writer_stops_and_overwrites_nothing(tmp_path, monkeypatch, code):
    def flock(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr("fcntl.flock", flock)
    path = tmp_path / "results.nc"
    with files.ExclusiveFile(path) as first, files.ExclusiveFile(path) as second:
        first.write(b"one batch")
        with pytest.raises(FileExistsError, match="changed by another process"):
            second.write(b"another sweep")
        first.write(b"two batches")
    assert path.read_bytes() == b"two batches"


def test_only_the_temporary_files_of_dead_writers_are_removed(tmp_path):
    path, dead = tmp_path / "a[1].npz", tmp_path / ".a[1].npz.0123abcd.tmp"
    dead.write_bytes(b"half")
    os.utime(dead, (0, 0))
    with files.written_atomically(path) as live:
        with files.ExclusiveFile(path):
            gj.save(path, priors.Gaussian())
        live.write(b"whole")
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"whole"]


def test_a_full_disk_names_the_file_and_keeps_its_contents(tmp_path):
    path = tmp_path / "model.npz"
    gj.save(path, priors.Gaussian(variance=2.0))
    with full_disk(), pytest.raises(OSError, match=r"Cannot write .*model\.npz"):
        gj.save(path, priors.Gaussian(variance=3.0))
    assert gj.load(path).variance == 2
    assert list(tmp_path.iterdir()) == [path]


def test_records_and_axes_of_every_real_type_survive_the_file(tmp_path):
    expected = {
        "unsigned": np.uint32(2**32 - 1),
        "signed": np.array([-(2**31), -1, 2**24 + 1], np.int32),
        "long": np.int64(2**40 + 1),
        "byte": np.uint8(200),
        "half": np.float16(0.1),
        "brain": np.asarray(0.1, jnp.bfloat16),
        "own_status": np.True_,
        "signed_uncertainty": np.ones(2, np.float32),
        "empty": np.ones(0, np.float32),
    }

    def record(view):
        return {name: x if name == "long" else jnp.asarray(x) for name, x in expected.items()}

    def run(trials):
        options = {"size": 20, "steps": 2, "theory": None, "checkpoint": tmp_path / "types.nc"}
        grid = {"tag": np.array([200], np.uint8)}
        return gj.sweep(build_tagged, grid, KEY, trials=trials, record=record, **options)

    def build_tagged(tag):
        return sparse_recovery()

    run(1)
    table, stored = run(2), xr.load_dataset(tmp_path / "types.nc")
    xr.testing.assert_identical(table.drop_vars("empty"), stored)
    for name, value in expected.items():
        np.testing.assert_array_equal(table[name].sel(tag=200), [value.astype(float)] * 2)


def test_a_metric_that_a_file_lacks_is_nan_for_its_trials_and_is_predicted_again(tmp_path):
    path = tmp_path / "results.nc"
    options = {"theory": "state_evolution", "samples": 256, "checkpoint": path}
    before = small_sweep(trials=2, **options)
    before.drop_vars([name for name in before if "overlap" in name]).to_netcdf(path, engine="scipy")
    after = small_sweep(trials=3, **options)
    xr.testing.assert_equal(after["mse"].isel(trial=[0, 1]), before["mse"])
    assert (after["overlap"].isnull() == (after["trial"] < 2)).all()
    xr.testing.assert_equal(after["theory_overlap"], before["theory_overlap"])


def test_a_bar_shows_while_the_models_are_built(capsys):
    def failing(alpha):
        return build(alpha, 0.1 if alpha < 1 else 2.0)

    with pytest.raises(ValueError, match="rho"):
        gj.sweep(failing, {"alpha": [0.5, 2.0]}, steps=1, progress=True)
    assert "Checking models" in capsys.readouterr().err


class Scaled:
    def __init__(self, gain):
        self.gain = gain

    def __call__(self, r, variance):
        return self.gain * r


@pytest.mark.parametrize(
    "make",
    [
        Scaled,
        lambda gain: Scaled(gain).__call__,
        lambda gain: jax.jit(lambda r, variance: gain * r),
        lambda gain: lambda r, variance, *, gain=gain: gain * r,
        lambda gain: (lambda settings: lambda r, _: settings.gain * r)(SimpleNamespace(gain=gain)),
        lambda gain: (lambda whole: lambda r, _: whole * r)(np.int64(gain)),
    ],
)
def test_a_number_hidden_in_a_function_tells_files_of_version_1_apart(make):
    students = (sparse_recovery(denoiser=make(gain)) for gain in (1.0, 1.0, 3.0))
    first, same, other = map(version1._digest, students)
    assert first == same != other


def test_a_fingerprint_reads_public_names_and_no_order_of_fields(monkeypatch):
    def module(name, fields, **values):
        kind = type(name, (eqx.Module,), {"__annotations__": dict.fromkeys(fields, object)})
        monkeypatch.setitem(public_classes(), "priors.Own", kind)
        return digest(kind(**dict.fromkeys(fields) | values))

    assert module("Old", "ab", a=1, b=2) == module("New", "bca", a=1, b=2)
    assert module("Old", "ab", a=1) != module("Old", "ab", b=1)


def test_a_setting_that_build_reads_is_never_stale_and_trials_can_follow_theory(tmp_path):
    settings, grid = SimpleNamespace(noise=0.0), {"alpha": [1.0]}

    def ridge(alpha):
        return models.GLM(priors.Gaussian(), channels.Gaussian(settings.noise), alpha)

    for settings.noise in (1.0, 3.0):
        options = {"steps": 1, "checkpoint": tmp_path / f"{settings.noise}.nc"}
        predicted = gj.sweep(ridge, grid, **options)["theory_mse"]
        np.testing.assert_allclose(predicted, 1 / (1 + 1 / (1 + settings.noise)), rtol=0.01)
    assert gj.sweep(ridge, grid, KEY, size=20, trials=2, **options)["mse"].notnull().all()


def launch(cache, *arguments):
    environment = os.environ | {
        "JAX_PLATFORMS": "cpu",
        "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
        "JAX_COMPILATION_CACHE_DIR": str(cache),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    command = [sys.executable, "-m", "tests.sweeping", *map(str, arguments)]
    return subprocess.Popen(command, env=environment, cwd=Path(__file__).parents[2])


def finished(path):
    return int((xr.load_dataset(path)["status"] >= 0).sum()) if path.exists() else 0


@pytest.mark.slow
def test_a_run_killed_at_random_moments_ends_like_a_whole_one(whole, tmp_path):
    path, rng = tmp_path / "results.nc", np.random.default_rng(0)
    for ending in (signal.SIGKILL, signal.SIGTERM):
        before = finished(path)
        with launch(tmp_path / "cache", path) as process:
            while finished(path) == before and process.poll() is None:
                time.sleep(0.02)
            time.sleep(rng.uniform(0, 0.03))
            process.send_signal(ending)
        assert before < finished(path) < whole["mse"].size
    assert_same(small_sweep(checkpoint=path), whole)
    assert not list(tmp_path.glob(".*"))  # No lock and no temporary file is left.


@pytest.mark.parametrize("processes", [1, 2])
@pytest.mark.slow
def test_four_devices_give_the_results_of_one(whole, tmp_path, processes):
    path = tmp_path / "results.nc"
    small_sweep(trials=2, checkpoint=path)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    roles = [[4]] if processes == 1 else [[2, port, 0], [2, port, 1]]
    running = [launch(tmp_path / "cache", path, *role) for role in roles]
    try:
        assert [process.wait(300) for process in running] == [0] * processes
    finally:
        for process in running:
            process.kill()
    assert_same(xr.load_dataset(path), whole)
    with np.load(f"{path}.npz") as sharded:
        for name, expected in large_problems(shard=False).items():
            np.testing.assert_allclose(sharded[name], expected, rtol=1e-3, atol=1e-5)


EXPERIMENT = """
model = "GLM(GaussBernoulli(rho), Gaussian(1e-2), alpha)"
size = 300
trials = 7
steps = 5
theory = false

[grid]
alpha = {from = 0.3, to = 0.8, points = 3}
rho = [0.1, 0.2]
"""


def test_the_commands_sweep_and_plot(whole, tmp_path):
    (tmp_path / "run.toml").write_text(EXPERIMENT)
    assert CliRunner().invoke(app, ["sweep", str(tmp_path / "run.toml")]).exit_code == 0
    assert_same(xr.load_dataset(tmp_path / "run.nc"), whole)
    for options in (["--success", "0.05"], ["--at", "rho=0.1"]):
        assert CliRunner().invoke(app, ["plot", str(tmp_path / "run.nc"), *options]).exit_code == 0
    assert (tmp_path / "run.png").stat().st_size > 10_000


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("trials", "trails", "no key trails. Did you mean trials?"),
        ("steps = 5", "steps = 5.5", "steps must be a whole number"),
        ("steps = 5", "", "key steps is missing"),
        ("points = 3", "count = 3", "no key grid.alpha.count"),
        ("rho = [", "sparsity = [", "grid.rho is missing"),
        ("0.2]", "1.2]", "rho must be above 0 and at most 1, but it is 1.2. At the grid's point"),
        ("0.2]", "0.2]\nseed = 1", "Put that key above"),
        ("0.2]", "[0.2]]", "axis rho must be a list of numbers"),
        ("size = 300", "size = ", "line 3"),
    ],
)
def test_a_mistake_in_an_experiment_names_its_key(tmp_path, old, new, message):
    (tmp_path / "run.toml").write_text(EXPERIMENT.replace(old, new))
    result = CliRunner().invoke(app, ["sweep", str(tmp_path / "run.toml")])
    assert (result.exit_code, message in result.output) == (2, True), result.output
    assert not (tmp_path / "run.nc").exists()
