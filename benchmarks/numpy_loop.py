"""The task as a practitioner writes it in NumPy: two BLAS products a step."""

import numpy as np
from scipy.special import expit

from benchmarks.task import ALPHA, NOISE, RHO, STEPS


def draw(size, seed, alpha=ALPHA, rho=RHO):
    rng, rows = np.random.default_rng(seed), round(alpha * size)
    matrix = rng.standard_normal((rows, size), dtype=np.float32)
    matrix *= size**-0.5
    truth = rng.standard_normal(size, dtype=np.float32) * (rng.random(size) < rho)
    return matrix, matrix @ truth + NOISE**0.5 * rng.standard_normal(rows, dtype=np.float32), truth


def solve(matrix, y, rho=RHO, steps=STEPS, tolerance=0):
    rows, size = matrix.shape
    estimate, score, variance = np.zeros(size, np.float32), np.zeros(rows, np.float32), float(rho)
    for _ in range(steps):
        score = (y - matrix @ estimate + variance * score) / (variance + NOISE)
        precision = rows / size / (variance + NOISE)
        field = score @ matrix + precision * estimate
        slab = field / (1 + precision)
        active = expit(field * slab / 2 + float(np.log(rho / (1 - rho) / (1 + precision) ** 0.5)))
        change, estimate = active * slab - estimate, active * slab
        variance = float(np.mean(active * (1 / (1 + precision) + (1 - active) * slab**2)))
        if change @ change < tolerance**2 * (estimate @ estimate):
            break
    return estimate
