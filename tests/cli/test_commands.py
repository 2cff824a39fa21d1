import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path
from typing import get_args

import jax
import numpy as np
import optax
import pytest
from matplotlib import image
from scipy import io, optimize, sparse, special
from sklearn.linear_model import Lasso, LogisticRegression
from typer.testing import CliRunner

import gamp_jax as gj
from gamp_jax.cli import app
from gamp_jax.cli.data_files import read_problem
from gamp_jax.cli.options import Method
from gamp_jax.solvers.fallback import MethodName
from tests.helpers import distance


@pytest.mark.slow
def test_the_demo_follows_its_prediction_and_recovers_the_photograph(tmp_path):
    figure = tmp_path / "figure.png"
    result = CliRunner().invoke(
        app, ["demo", "--output", str(figure), "--size", "100000", "--side", "48"]
    )
    assert result.exit_code == 0
    gaps = [float(gap) for gap in re.findall(r"([+-][\d.]+)%", result.output)]
    assert len(gaps) == 20
    assert abs(gaps[-1]) < 8  # One run of this size scatters by about 2.3%.
    assert float(re.search(r"AMP ([\d.]+) dB", result.output)[1]) > 20
    assert image.imread(figure).std() > 0.1


def test_the_demo_refuses_an_output_that_it_could_not_write(tmp_path):
    for output in ("missing/figure.png", "figure.txt"):
        assert CliRunner().invoke(app, ["demo", "--output", str(tmp_path / output)]).exit_code == 2


def run(*arguments, code=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return json.loads(result.stdout) if "--json" in arguments else result.output


def test_train_saves_a_denoiser_that_has_left_its_start(tmp_path, key):
    path, noisy = tmp_path / "denoiser.npz", np.random.default_rng(0).random(64, np.float32)
    image.imsave(tmp_path / "ramp.png", np.add.outer(np.arange(64), np.arange(64)))
    assert "Took 2" in run("train", tmp_path / "ramp.png", "--output", path, "--iterations", 2)
    trained, fresh = (
        jax.jit(lambda d: d(noisy, np.float32(0.01)))(d)
        for d in (gj.load(path), gj.denoisers.Convolutional(key))
    )
    assert 0 < distance(trained, fresh) < 0.5


RIDGE = "GLM(denoiser=L2(0.5), loss=Square())"
TABLE = np.array([[1.5, -2.0, 3.25], [0.5, 1000.75, -1.0], [2.0, 0.125, 4.5], [-7.5, 3.0, 0.0]])
CLEAN = "\n".join(",".join(map(str, row)) for row in TABLE.tolist())
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


def test_solve_reads_and_writes_every_format(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    matrix, y = TABLE[:, :2], TABLE[:, 2]
    expected = np.linalg.solve(matrix.T @ matrix + 0.5 * np.eye(2), y @ matrix)
    np.save("A.npy", matrix), np.savetxt("y.txt", y), np.savez("both.npz", X=matrix, b=y)
    io.savemat("both.mat", {"A": matrix, "y": y, "lam": 0.5})
    Path("table.csv").write_text("=a;b;y\n" + EUROPEAN)
    for files in (
        "A.npy y.txt",
        "both.npz",
        "both.mat",
        "both.mat:A both.npz:b",
        "table.csv --target Y --no-intercept",
        "A.npy table.csv:y",
    ):
        report = run("solve", *files.split(), "--model", RIDGE, "--json")
        assert report["status"] == "converged"
        np.testing.assert_allclose(report["estimate"], expected, rtol=1e-8)
    run(
        "solve",
        "table.csv",
        "--target",
        "y",
        "--model",
        RIDGE,
        "--output",
        "x.csv",
        "--no-intercept",
        "--plot",
        "x.png",
    )
    assert Path("x.csv").read_text().splitlines()[1].startswith(f"'=a,{expected[0]:.4f}"[:-1])
    assert "overwritten" in run("solve", "A.npy", "y.txt", "--output", "./A.npy", code=2)
    np.save("labels.npy", 1 * (matrix[:, 0] > 0))
    separable = "GLM(denoiser=L2(0), loss=Logistic())"
    assert "No finite optimum" in run(
        "solve", "A.npy", "labels.npy", "--model", separable, "--output", "no.npy", code=3
    )
    assert not Path("no.npy").exists()


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def write_table(matrix, y):
    names = ",".join(["y", *"abcd"[: matrix.shape[1]]])
    np.savetxt("table.csv", np.c_[y, matrix], delimiter=",", header=names, comments="")
    return "solve", "table.csv", "--target", "y"


def houses():
    rng = np.random.default_rng(0)
    matrix = np.c_[rng.integers(1, 80, 40), rng.uniform(40, 250, 40), rng.integers(1, 7, 40)]
    return matrix, 50_000 + matrix @ [-300, 1200, 4000] + rng.normal(0, 3000, 40)


def test_a_table_with_names_gets_the_slopes_and_the_intercept_of_least_squares(folder):
    matrix, y = houses()
    design = np.c_[matrix, np.ones(40)]
    expected, (residual,) = np.linalg.lstsq(design, y)[:2]
    errors = np.sqrt(residual / 36 * np.diag(np.linalg.inv(design.T @ design)))
    run(*write_table(matrix, y), "--output", "x.npy")
    assert np.all(np.abs(np.load("x.npy") - expected) < 2 * errors)
    np.testing.assert_allclose(np.load("x.npy")[:3], expected[:3], rtol=0.15)


def test_the_intercept_of_a_lasso_is_not_penalised_and_is_saved_in_every_format(folder):
    matrix, y = houses()
    expected = Lasso(2e5 / 40, tol=1e-12).fit(matrix, y)
    arguments = *write_table(matrix, y), "--model", "GLM(denoiser=L1(2e5), loss=Square())"
    for name in ("x.csv", "x.npz"):
        report = run(*arguments, "--json", "--output", name)
    last = Path("x.csv").read_text().splitlines()[-1].split(",")
    assert last[0] == "(intercept)"
    with np.load("x.npz") as saved:
        for found in (report, saved, {**report, "intercept": float(last[1])}):
            np.testing.assert_allclose(found["estimate"], expected.coef_, rtol=1e-5)
            np.testing.assert_allclose(found["intercept"], expected.intercept_, rtol=1e-5)


def labelled():
    rng = np.random.default_rng(0)
    matrix = rng.standard_normal((100, 3)) + np.array([0, 5, 0])
    return matrix, matrix[:, 0] + rng.logistic(size=100) > -1


def test_the_intercept_of_a_logistic_regression_is_not_penalised(folder):
    matrix, y = labelled()
    expected = LogisticRegression(C=0.1, tol=1e-12, solver="newton-cholesky").fit(matrix, y)
    model = "GLM(denoiser=L2(10), loss=Logistic())"
    report = run(*write_table(matrix, y), "--model", model, "--json")
    np.testing.assert_allclose(report["estimate"], expected.coef_[0], atol=1e-6)
    np.testing.assert_allclose(report["intercept"], expected.intercept_[0], atol=1e-6)


def test_the_command_takes_every_method_of_solve(folder):
    assert set(get_args(Method)) == set(get_args(MethodName))
    arguments = *write_table(*labelled()), "--model", "GLM(denoiser=L2(10), loss=Logistic())"
    assert run(*arguments, "--method", "newton", "--no-intercept", "--json")["method"] == "newton"
    assert "Pass --no-intercept" in run(*arguments, "--method", "newton", code=2)
    assert run(*arguments, "--method", "multipliers", "--json")["status"] == "converged"


def test_the_sparsity_does_not_count_the_intercept(folder):
    matrix, y = labelled()
    model = "GLM(denoiser=L1(10), loss=Logistic())"
    report = run(*write_table(matrix, y), "--model", model, "--json")
    assert report["intercept"] != 0
    assert np.count_nonzero(report["estimate"]) == 1
    assert report["sparsity"] == pytest.approx(1 / 3)


def test_the_sparsity_of_each_right_hand_side_leaves_out_its_intercept(folder):
    matrix, y = labelled()
    np.savez("data.npz", A=matrix, y=np.c_[y, np.arange(100) % 4 > 0])
    model = "GLM(denoiser=L1(10), loss=Logistic())"
    report = run("solve", "data.npz", "--model", model, "--intercept", "--json")
    assert report["sparsity"] == pytest.approx([1 / 3, 0])


def test_the_intercept_beside_a_prior_has_a_flat_one(folder):
    """The reference is the posterior mean by importance sampling."""
    matrix, y = labelled()
    design = (2 * y - 1)[:, None] * np.c_[matrix, np.ones(100)]

    def energy(x):
        return np.sum(x[..., :3] ** 2, -1) / 0.02 - special.log_ndtr(x @ design.T).sum(-1)

    mode = optimize.minimize(energy, np.zeros(4))
    normals = np.random.default_rng(1).standard_normal((40_000, 4))
    draws = mode.x + 1.3 * normals @ np.linalg.cholesky(mode.hess_inv).T
    weights = special.softmax(np.sum(normals**2, 1) / 2 - energy(draws))
    mean = weights @ draws
    deviations = np.sqrt(weights @ (draws - mean) ** 2)
    model = "GLM(Gaussian(0, 0.01), Probit(1))"
    report = run(*write_table(matrix, y), "--model", model, "--json")
    assert np.all(np.abs([*report["estimate"], report["intercept"]] - mean) < 0.1 * deviations)


@jax.numpy_dtype_promotion("standard")
def test_text_is_left_out_and_named_and_complex_numbers_are_solved(folder):
    Path("t.csv").write_text("Run 7\nid,x;=1,PRICE,note\n5,1i,-1+3i,ok\n9,2,3+3i,\n2,1,2+2i,late")
    model = "GLM(denoiser=L2(0), loss=Square())"
    report = run(
        "solve", "t.csv", "--target", "price", "--model", model, "--output", "x.csv", "--json"
    )
    assert (report["left_out"], report["skipped_lines"]) == (["id", "note"], [1])
    expected = np.linalg.lstsq([[1j, 1], [2, 1], [1, 1]], [-1 + 3j, 3 + 3j, 2 + 2j])[0]
    found = report["estimate_real"][0], report["estimate_imag"][0], *report["intercept"].values()
    np.testing.assert_allclose(found, expected.view(float), atol=1e-7)
    assert Path("x.csv").read_text().splitlines()[1].startswith("x;'=1,")


def test_labels_that_matlab_stores_as_bytes_are_fitted_as_numbers(folder):
    matrix, y = labelled()
    expected = LogisticRegression(fit_intercept=False, tol=1e-12, solver="newton-cholesky")
    io.savemat("data.mat", {"X": matrix, "Y": y.astype(np.uint8)[:, None], "who": "Ann", "n": 100})
    report = run("solve", "data.mat", "--model", "GLM(denoiser=L2(1), loss=Logistic())", "--json")
    np.testing.assert_allclose(report["estimate"], expected.fit(matrix, y).coef_[0], atol=1e-6)


@pytest.mark.parametrize("dtype", ["?", "u1", "i1", "u8", "f2", ">f2", ">i2", ">f8", "g"])
def test_arrays_of_any_type_are_read_as_float64(folder, dtype):
    np.savez("data.npz", A=np.eye(3, dtype=dtype), y=np.array([0, 1, 1], dtype))
    sparse.save_npz("sparse.npz", sparse.eye_array(3, dtype=np.uint8))
    matrix, y = (table.values for table in read_problem("data.npz", None, None))
    assert matrix.dtype == y.dtype == read_problem("sparse.npz", "data.npz:y", None)[0].values.dtype
    np.testing.assert_array_equal(2 * matrix @ y - 1, np.array([-1.0, 1, 1]), strict=True)


def test_a_flagged_estimate_never_replaces_an_earlier_file(folder):
    matrix, y = labelled()
    arguments = *write_table(matrix, 100 * y), "--model", "GLM(Gaussian(), Gaussian(1e-4))"
    run(*arguments, "--output", "x.npy", code=3)
    flagged = np.load("x.npy")
    np.save("x.npy", [7])
    assert "x.failed-1.npy" in run(*arguments, "--output", "x.npy", code=3)
    assert np.load("x.npy") == [7]
    np.testing.assert_array_equal(np.load("x.failed-1.npy"), flagged)


@pytest.mark.parametrize("iteration", [0, 2])
def test_an_interrupted_training_keeps_the_earlier_denoiser(
    folder, monkeypatch, request, iteration
):
    def interrupted(denoiser, *_, **__):
        def update(gradient, count, _):
            jax.debug.callback(
                lambda n: n == iteration and os.kill(os.getpid(), signal.SIGINT), count
            )
            return optax.tree.scale(-0.1, gradient), count + 1

        optimiser = optax.GradientTransformation(lambda _: np.array(0, np.int32), update)
        start = gj.denoisers.SoftThreshold()
        return gj.tune(start, lambda m: m.gain, through=lambda m, _: m.gain, optimiser=optimiser)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, handler))
    monkeypatch.setattr(gj, "tune_on_images", interrupted)
    image.imsave("a.png", np.eye(64))
    Path("d.npz").write_text("hours of training")
    run("train", "a.png", "--output", "d.npz", code=3 if iteration else 130)
    assert Path("d.npz").read_text() == "hours of training"
    assert [gj.load(path).gain < 1 for path in folder.glob("d.*.npz")] == [True] * bool(iteration)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_deep_input_and_a_failed_allocation_end_in_one_line(folder, monkeypatch):
    Path("deep.toml").write_text("steps = " + "[" * 2000 + "]" * 2000)
    model = "GLM(GaussBernoulli(0.1), Gaussian(%s), 0.5)"
    for arguments in (["predict", model % "+".join(["0.001"] * 1200)], ["sweep", "deep.toml"]):
        assert re.fullmatch("Error: .*too deeply.*\n", run(*arguments, code=2))
    monkeypatch.setattr(gj, "simulate", lambda *_, **__: jax.numpy.zeros(2**58).block_until_ready())
    assert re.fullmatch("Error: .*not enough memory.*\n", run("simulate", model % 1, code=1))


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="It needs a device that is full.")
def test_a_full_disk_and_a_closed_pipe_end_without_a_traceback():
    reader, closed = os.pipe()
    os.close(reader)
    command, environment = [sys.executable, "-m", "gamp_jax", "--help"], {"GAMP_JAX_CACHE": ""}
    for output in ("/dev/full", closed):
        with open(output, "w") as file:
            done = subprocess.run(
                command, stdout=file, stderr=subprocess.PIPE, env=os.environ | environment
            )
        assert (done.returncode, done.stderr.count(b"\n") <= 1) == (1, True)


@pytest.mark.slow
def test_predict_simulate_and_threshold(tmp_path):
    model = "GLM(Gaussian(), Gaussian(1), alpha=4/2)"
    predicted = run("predict", model, "--steps", 3, "--json")["mse"]
    np.testing.assert_allclose(predicted[0], 1 / (1 + 2 / 2), rtol=0.01)
    runs = run("simulate", model, "--steps", 3, "--json", "--plot", tmp_path / "runs.svg")
    assert abs(runs["mse"][-1] - predicted[-1]) < 4 * runs["mse_error"][-1]
    found = run(
        "threshold",
        "GLM(Rademacher(), Sign(), alpha=x)",
        "--between",
        1,
        2,
        "--plot",
        tmp_path / "t.png",
    )
    assert "threshold: 1.492" in found


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("GLM(GausBernoulli(0.1), Sign(), 1)", "Did you mean GaussBernoulli?"),
        ("__import__('os').getcwd()", "There is no part called"),
        ("GLM(GaussBernoulli(2), Sign(), 1)", "rho must be above 0 and at most 1"),
        ("GLM(Gaussian(), Sign, 1)", "Sign()"),
        ("GLM(Gaussian(", "Cannot read the model"),
    ],
)
def test_a_mistake_in_a_model_is_named(model, message):
    assert message in run("predict", model, code=2)
