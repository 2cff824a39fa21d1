"""`solve` and `simulate` beside hand-written loops: in NumPy, or on a GPU in PyTorch."""

import importlib.util
import os
from functools import partial
from unittest import mock

import jax
import numpy as np

import gamp_jax as gj
from benchmarks import loops
from benchmarks.measuring import in_fresh_process, is_on_gpu, peak_bytes, timed
from benchmarks.races import Race, rows, seconds
from benchmarks.task import ALPHA, STEPS, model

TRIALS = 64
SETTLED = 3.16e-5
"""The task's error at infinite size."""


def solve(quick=False):
    size, signals = (5120, 8) if quick else (32768 if is_on_gpu() else 16384, 256)
    return rows(quick, (_solve, size, (), quick), (_solve, size, (signals,), quick))


def simulate(quick=False):
    sizes = (8000,) if quick else (2000, 8192, 32768, 250_000)
    entries = [(_simulate, size, None, quick) for size in sizes]
    return rows(quick, *entries, *[(_simulate, 32768, 0, quick)] * (not quick))


def gpu(quick=False):
    if not is_on_gpu() and not (quick and _torch()):
        yield "a stored matrix in PyTorch; 100,000,000 unknowns", "needs a GPU", "", "", "", None
        return
    yield from rows(quick, (_against_stored, 2048 if quick else 32768))
    if not quick:
        with mock.patch.dict(os.environ, XLA_PYTHON_CLIENT_MEM_FRACTION="0.97"):
            spent, peak = in_fresh_process(_largest)
        cell = f"{seconds(spent)} with compile time ({peak / 1e9:.0f} GB)"
        yield "`simulate`, d = 100,000,000, 20 steps", cell, "", "", "", None


def _torch():
    if importlib.util.find_spec("torch") is None:
        return None
    import torch

    torch.set_float32_matmul_precision("highest")
    torch.set_default_device("cuda" if is_on_gpu() else "cpu")
    torch.manual_seed(0)
    return torch


def _solve(size, signals, quick):
    matrix, y, _ = loops.draw(size, seed=0, signals=signals)
    expected, given = loops.solve(matrix, y), (matrix, y.T)
    peers = {} if is_on_gpu() else {"NumPy": partial(loops.solve, matrix, y)}
    if (quick or is_on_gpu()) and (torch := _torch()):
        tensors = [torch.as_tensor(x) for x in (matrix, y)]
        peers["PyTorch"] = lambda: loops.solve(*tensors, xp=torch).cpu()
        given = jax.device_put(given) if is_on_gpu() else given

    def ours():
        return np.asarray(gj.solve(model().observe(*given), steps=STEPS, tolerance=0).estimate).T

    def check(estimate):  # TF32 would miss this by a factor of ten.
        errors = np.linalg.norm(np.asarray(estimate) - expected, axis=-1)
        assert np.median(errors / np.linalg.norm(expected, axis=-1)) < 2e-5

    job = f"`observe` and `solve`, {len(matrix)}×{size}, all {STEPS} steps"
    if signals:
        return Race(f"{job}, {signals[0]} signals", ours, peers, check)
    return Race(job, ours, peers, check, traffic=2 * STEPS * matrix.nbytes)


def _simulate(size, tolerance, quick):
    trials = 4 if quick else TRIALS
    given = trials if is_on_gpu() or size < 10_000 else trials // 8
    normal = loops.numpy_normals(0)
    peers = {"NumPy": lambda: [loops.simulate(normal, size) for _ in range(given)]}
    peers = {} if is_on_gpu() else peers
    if (quick or is_on_gpu()) and (torch := _torch()):
        peers["PyTorch"] = lambda: loops.simulate(torch.randn, size, (given,), torch).cpu()
    job = f"`simulate`, {trials} trials, d = {size:,}" + ", all steps" * (tolerance == 0)
    # Each product reads eight tables, of which half is filled on average.
    traffic = trials * STEPS * 8 * STEPS / 2 * (1 + ALPHA) * size * 4
    ours = partial(_errors, size, trials, tolerance)
    target = None if tolerance == 0 else 2
    return Race(job, ours, peers, partial(_check, size), target, traffic, given / trials)


def _against_stored(size):
    torch = _torch()
    peers = {"PyTorch": lambda: loops.simulate_stored(torch.randn, size, torch).cpu()}
    job, ours = f"`simulate`, {TRIALS} trials, d = {size:,}; stored", partial(_errors, size, TRIALS)
    return Race(job, ours, peers if torch else {}, partial(_check, size), 100, None, 1 / TRIALS)


def _errors(size, trials, tolerance=None):
    options = {"size": size, "trials": trials, "steps": STEPS, "tolerance": tolerance}
    return np.asarray(gj.simulate(model(), jax.random.key(0), **options).metrics["mse"])[:, -1]


def _check(size, errors):
    """One trial scatters by 8/√size, and is biased by about 60/size."""
    errors = np.asarray(errors)
    assert (
        abs(np.median(errors) / SETTLED - 1) < 40 / (size * errors.size) ** 0.5 + 60 / size + 0.01
    )


def _largest():
    spent, runs = timed(lambda: gj.simulate(model(), jax.random.key(0), size=10**8, steps=20))
    _check(10**8, runs.metrics["mse"][:, -1])
    return spent, peak_bytes()
