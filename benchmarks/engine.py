"""The engine's targets. Each suite yields (job, ours, baseline, result, target, met)."""

import statistics

import jax
import numpy as np
from scipy.stats import qmc

import gamp_jax as gj
from benchmarks import bare_scans, loops
from benchmarks.measuring import in_fresh_process, medians, peak_bytes, timed
from benchmarks.task import NOISE, RHO, STEPS, model


def _simulate(size):
    """All steps, like the baseline: no early stopping."""
    runs = gj.simulate(model(), jax.random.key(0), size=size, steps=STEPS, tolerance=0)
    return runs.metrics["mse"][0, -1]


def lazy(size=32768):
    def baseline():
        matrix, y, truth = loops.draw(size, seed=0)
        return np.mean((loops.solve(matrix, y) - truth) ** 2)

    theirs, error = timed(baseline)
    # Different instances, whose errors scatter by about 4% each.
    np.testing.assert_allclose(_simulate(size), error, rtol=0.2)
    (ours,) = medians([lambda: _simulate(size)], 15)
    times = f"{ours * 1e3:.0f} ms", f"{theirs:.1f} s"
    yield f"`simulate`, d = {size}", *times, f"{theirs / ours:.0f}×", "≥ 200×", theirs >= 200 * ours


def _simulation_peak():
    _simulate(1_000_000).block_until_ready()
    return peak_bytes()


def _solve_growth(size):
    """What a solve adds to the peak, once the process holds the matrix."""
    matrix, y, _ = loops.draw(size, seed=0)
    before = peak_bytes()
    gj.solve(model().observe(matrix, y), steps=STEPS)
    return peak_bytes() - before, matrix.nbytes


def memory():
    peak = in_fresh_process(_simulation_peak) / 1e9
    yield "`simulate`, d = 1,000,000: peak memory", f"{peak:.2f} GB", "", "", "< 2 GB", peak < 2
    growth, stored = in_fresh_process(_solve_growth, 16384)
    copies = growth / stored - (jax.default_backend() != "cpu")
    sizes = f"{growth / 1e6:.0f} MB", f"matrix: {stored / 1e6:.0f} MB"
    yield "`solve`: memory added", *sizes, f"{copies:.2f} copies", "no copy", copies < 0.75


def _compile_seconds(name, is_ours):
    """The first call less the second, and the programs that a new parameter value compiles."""
    key, (matrix, y, truth) = jax.random.key(0), loops.draw(4096, seed=0)
    points = [qmc.Sobol(3, rng=seed).random_base2(15).T for seed in range(8)]
    uniforms = np.stack(points).astype(np.float32).clip(1e-7, 1 - 1e-7)
    jax.jit(lambda x: x + 1)(1.0)  # Starts the compiler.
    ours, bare = {
        "solve": (
            lambda rho: gj.solve(model(rho).observe(matrix, y, truth), steps=STEPS),
            lambda rho: bare_scans.solve(matrix, y, truth, rho, NOISE),
        ),
        "simulate": (
            lambda rho: gj.simulate(model(rho), key, size=32768, steps=STEPS),
            lambda rho: bare_scans.simulate(key, rho, NOISE, 32768),
        ),
        "state_evolution": (
            lambda rho: gj.state_evolution(model(rho, alpha=5 * rho), steps=STEPS),
            lambda rho: bare_scans.state_evolution(uniforms, rho, NOISE, 5 * rho),
        ),
    }[name]
    getattr(gj, name)  # Importing is not compiling.
    job = ours if is_ours else bare
    first, _ = timed(lambda: job(RHO))
    events = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, *_, **__: events.append(event)
    )
    second, _ = timed(lambda: job(1.01 * RHO))
    return first - second, sum("compile" in event for event in events)


def compilation(repeats=5):
    recompiled = 0
    for name in ("solve", "simulate", "state_evolution"):
        runs = [
            [in_fresh_process(_compile_seconds, name, is_ours) for is_ours in (True, False)]
            for _ in range(repeats)
        ]
        ours, bare = (statistics.median(run[side][0] for run in runs) for side in (0, 1))
        recompiled += sum(run[0][1] for run in runs)
        times = f"{ours:.2f} s", f"{bare:.2f} s"
        yield f"`{name}`: compile time", *times, f"{ours / bare:.1f}×", "≤ 3×", ours <= 3 * bare
    yield "compilations for a new parameter value", str(recompiled), "", "", "0", recompiled == 0
