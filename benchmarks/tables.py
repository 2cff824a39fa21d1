"""`recover` on seeded tables, beside the better of cross-validated ridge and LASSO.

Each peer is fitted to raw and to standardised columns, and keeps the fit that its own
cross-validation prefers. The survey also reports the best of all four fits in hindsight.
`python -m benchmarks.tables FIRST_SEED SEEDS` prints a line for each table.
"""

import itertools
import sys
import warnings

import numpy as np
from scipy import signal
from sklearn.linear_model import LassoCV, RidgeCV

import gamp_jax as gj

TEST_ROWS = 2000


def spectra(rng, rows, size):
    """Mixtures of a few broad bands, on a drifting baseline."""
    grid = np.linspace(0, 1, size)
    bands = np.exp(-(((grid - rng.random((12, 1))) / rng.uniform(0.02, 0.1, (12, 1))) ** 2))
    baseline = 0.01 * rng.standard_normal((rows, 2)) @ [grid**0, grid]
    amounts = 1 + 0.1 * rng.standard_normal((rows, 12))
    return amounts @ bands + baseline + 1e-3 * rng.standard_normal((rows, size))


def genotypes(rng, rows, size):
    """Counts of an allele at markers that are linked to their neighbours, some perfectly."""
    fresh = rng.random((2, rows, size)) < rng.choice(
        [0, 0.02, 0.1, 1], size, p=[0.2, 0.4, 0.3, 0.1]
    )
    source = np.maximum.accumulate(np.where(fresh, np.arange(size), 0), axis=2)
    alleles = np.take_along_axis(rng.random((2, rows, size)), source, axis=2)
    return np.sum(alleles < np.repeat(rng.uniform(0.03, 0.5, size), 5)[:size], axis=0, dtype=float)


def steps(rng, rows, size):
    """Whether one variable has passed each of many thresholds."""
    return 1.0 * (rng.random((rows, 1)) > np.linspace(0, 1, size))


def dummies(rng, rows, size):
    """Every level of four categories, of which many are rare."""
    levels = size // 4
    shares = 1 / np.arange(1, levels + 1)
    return np.eye(levels)[rng.choice(levels, (rows, 4), p=shares / shares.sum())].reshape(rows, -1)


def mixed_units(rng, rows, size):
    """Correlated and skewed columns over eight decades, one repeated and one nearly constant."""
    values = signal.lfilter([1], [1, -0.7], rng.standard_normal((rows, size)))
    values[:, ::3] = np.exp(values[:, ::3] / 2)
    values[:, 1], values[:, 2] = values[:, 0], 1 + 1e-7 * values[:, 2]
    return (values + rng.choice([0, 3, 100], size)) * 10 ** rng.uniform(-4, 4, size)


def factors(rng, rows, size):
    """A few common factors, and noise of each column's own."""
    common = rng.standard_normal((rows, 5)) @ rng.standard_normal((5, size))
    return common + rng.standard_normal((rows, size))


def independent(rng, rows, size):
    return rng.standard_normal((rows, size))


KINDS = (spectra, genotypes, steps, dummies, mixed_units, factors, independent)
SHAPES = {"tall": (300, 40), "wide": (80, 240)}
CASES = list(itertools.product(KINDS, SHAPES, ("sparse", "dense")))
CASES += itertools.product(KINDS, SHAPES, ["decaying"])


def table(case, seed):
    """Return the training samples and targets, and then those for the test."""
    (kind, shape, truth), rng = case, np.random.default_rng([seed, CASES.index(case)])
    rows, size = (round(side * rng.uniform(0.6, 1.4)) for side in SHAPES[shape])
    samples = kind(rng, rows + TEST_ROWS, size)
    size, deviations = samples.shape[1], samples.std(axis=0)
    weights = rng.standard_normal(size)
    if truth == "sparse":
        weights *= rng.permutation(size) < rng.integers(2, 9)
    elif truth == "decaying":
        weights /= 1 + rng.permutation(size)
    if kind is mixed_units:
        weights /= deviations
    clean = samples @ weights
    noise = clean.std() * rng.choice([0.03, 0.3, 1.0])
    y = clean + 10 * clean.std() + noise * rng.standard_normal(len(clean))
    return samples[:rows], y[:rows], samples[rows:], y[rows:]


def peer_errors(samples, y, test_samples, test_y):
    """Return the test error of the better of `RidgeCV` and `LassoCV`, and the best in hindsight."""
    deviations, ridges, lassos = samples.std(axis=0), [], []
    for scales in (np.where(deviations > 0, deviations, 1), deviations.max()):
        with warnings.catch_warnings(action="ignore"):  # The least penalties stop short.
            ridge = RidgeCV(np.geomspace(1e-8, 1e6, 57)).fit(samples / scales, y)
            lasso = LassoCV(eps=1e-4, alphas=40, max_iter=2000).fit(samples / scales, y)
        errors = [
            np.mean((fit.predict(test_samples / scales) - test_y) ** 2) for fit in (ridge, lasso)
        ]
        ridges.append((-ridge.best_score_, errors[0]))
        lassos.append((lasso.mse_path_.mean(axis=1).min(), errors[1]))
    return min(min(ridges)[1], min(lassos)[1]), min(error for _, error in ridges + lassos)


def ratios(case, seed):
    """Return the test error of `recover` over each of the two `peer_errors`."""
    samples, y, test_samples, test_y = data = table(case, seed)
    learned = gj.recover(samples, y, intercept=True)
    error = np.mean((test_samples @ learned.estimate + learned.intercept - test_y) ** 2)
    return error / np.array(peer_errors(*data))


def tables(first_seed=200, seeds=3, show=lambda line: None):
    found = []
    for seed, case in itertools.product(range(first_seed, first_seed + seeds), CASES):
        found.append(ratios(case, seed))
        show(f"{case[0].__name__}, {case[1]}, {case[2]}, seed {seed}: {found[-1].round(3)}")
    worst, median = np.max(found, axis=0), np.median(found, axis=0)
    job = f"test error of `recover` on {len(found)} tables, over"
    peers = f"{job} the better of `RidgeCV` and `LassoCV`"
    yield f"{peers}: worst", "", "", f"{worst[0]:.2f}×", "≤ 1.3×", worst[0] <= 1.3
    yield f"{peers}: median", "", "", f"{median[0]:.4f}×", "< 1×", median[0] < 1
    cell = f"{worst[1]:.2f}×; {median[1]:.4f}×"
    yield f"{job} the best of their four fits in hindsight: worst; median", "", "", cell, "", None


if __name__ == "__main__":
    for row in tables(*map(int, sys.argv[1:]), show=print):
        print(*row)
