"""The targets of sweeps. Each suite yields (job, ours, baseline, result, target, met)."""

import jax
import numpy as np
from scipy import optimize, special

import gamp_jax as gj
from benchmarks import loops
from benchmarks.measuring import in_fresh_process, peak_bytes, timed
from benchmarks.task import NOISE
from gamp_jax import channels, models, priors

GRID = {"alpha": np.linspace(0.05, 1, 20), "rho": np.linspace(0.025, 0.975, 20)}
SIZE, TRIALS, STEPS, SUCCESS = 2000, 20, 50, 2e-3


def build(alpha, rho):
    return models.GLM(priors.GaussBernoulli(rho), channels.Gaussian(NOISE), alpha)


def _diagram(theory):
    gj.sweep  # noqa: B018  Importing is not part of the job.
    options = {"size": SIZE, "trials": TRIALS, "steps": STEPS, "theory": theory}
    return timed(lambda: gj.sweep(build, GRID, jax.random.key(0), **options))


def _numpy_point(alpha, rho):
    errors = []
    for seed in range(TRIALS):
        matrix, y, truth = loops.draw(SIZE, seed, alpha, rho)
        errors.append(np.mean((loops.solve(matrix, y, rho, STEPS, 2e-6) - truth) ** 2))
    return errors


def diagram():
    ours, table = in_fresh_process(_diagram, None)
    chosen = np.random.default_rng(0).choice(400, 40, replace=False)
    points = [(GRID["alpha"][k // 20], GRID["rho"][k % 20]) for k in chosen]
    theirs, errors = timed(lambda: [_numpy_point(*point) for point in points])
    medians = table["mse"].median("trial").values.ravel()[chosen]
    assert np.median(np.abs(np.log(np.median(errors, axis=1) / medians))) < 0.05
    job, ratio = "a 20×20 diagram of 8,000 trials, with compile time", 10 * theirs / ours
    yield job, f"{ours:.1f} s", f"{10 * theirs:.0f} s", f"{ratio:.1f}×", "≥ 10×", ratio >= 10
    seconds, _ = timed(lambda: gj.sweep(build, GRID, steps=STEPS))
    yield "its theory", f"{seconds:.1f} s", "", "", "", None
    gaps = [_gap(table["mse"].sel(rho=rho), float(rho)) for rho in table["rho"][1:-4]]
    job, worst = "its 50% line from state evolution's, in widths of the transition", max(gaps)
    yield job, "", "", f"at most {worst:.2f}", "< 1", worst < 1


def _gap(errors, rho):
    """The width is the range of alpha over which success rises from 16% to 84%."""
    alphas, shares = errors["alpha"].values, (errors < SUCCESS).mean("trial").values
    low, middle, high = np.interp(
        [0.16, 0.5, 0.84], np.maximum.accumulate(shares) + 1e-9 * alphas, alphas
    )
    crossing = optimize.brentq(lambda alpha: _recursion(alpha, rho, STEPS)[-1] - SUCCESS, 0.01, 1.5)
    return abs(middle - crossing) / (high - low)


def _recursion(alpha, rho, steps):
    """State evolution by the trapezoid rule, in r = √noise · sinh(u)."""
    errors = [rho]
    for _ in range(steps):
        noise = (NOISE + errors[-1]) / alpha
        r = noise**0.5 * np.sinh(np.linspace(0, np.arcsinh(9 * (1 + 1 / noise) ** 0.5), 800))
        slab = rho * np.exp(-(r**2) / (2 + 2 * noise)) / (2 * np.pi * (1 + noise)) ** 0.5
        odds = r**2 / (2 * noise * (1 + noise)) + np.log(
            rho / (1 - rho) * (noise / (1 + noise)) ** 0.5
        )
        doubt = 2 * np.trapezoid(slab * special.expit(-odds) * (r / (1 + noise)) ** 2, r)
        errors.append(rho * noise / (1 + noise) + doubt)
    return np.array(errors[1:])


def _peak(trials):
    grid = {"alpha": [0.4, 0.6], "rho": [0.1]}
    table = gj.sweep(
        build, grid, jax.random.key(0), size=200, trials=trials // 2, steps=5, theory=None
    )
    return (peak_bytes() - table.nbytes) / 1e6


def sweep_memory():
    few, many = (in_fresh_process(_peak, trials) for trials in (1000, 100_000))
    job = "peak memory apart from results: 100,000 trials; 1,000"
    yield job, f"{many:.0f} MB", f"{few:.0f} MB", f"{many / few:.2f}×", "flat", many < 1.1 * few


def finite_size(trials=32, steps=8):
    sizes = [1000, 10_000, 100_000, 1_000_000]
    grid = {"alpha": [0.5], "rho": [0.1], "size": sizes}
    table = gj.sweep(
        build, grid, jax.random.key(0), trials=trials, steps=steps, history=True, theory=None
    )
    gaps = table["mse"].values.reshape(4, -1, steps) - _recursion(0.5, 0.1, steps)
    rms = np.sqrt(np.mean(gaps**2, axis=(1, 2)))
    slope, job = (
        np.polyfit(np.log(sizes), np.log(rms), 1)[0],
        "gap of one trial to quadrature, N = 1e3 to 1e6",
    )
    # Each gap has a relative error of (2 trials)^(-1/2), and so the slope one of 0.025.
    yield (
        job,
        ", ".join(f"{x:.1e}" for x in rms),
        "",
        f"N^{slope:.3f}",
        "N^−0.5",
        abs(slope + 0.5) < 0.075,
    )
