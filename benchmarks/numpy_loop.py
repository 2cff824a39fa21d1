"""The task as a practitioner writes it in NumPy: two BLAS products a step."""

import numpy as np
from scipy.special import expit

from benchmarks.task import ALPHA, NOISE, RHO, STEPS


def draw(size, seed):
    rng, rows = np.random.default_rng(seed), round(ALPHA * size)
    matrix = rng.standard_normal((rows, size), dtype=np.float32)
    matrix *= size**-0.5
    truth = rng.standard_normal(size, dtype=np.float32) * (rng.random(size) < RHO)
    return matrix, matrix @ truth + NOISE**0.5 * rng.standard_normal(rows, dtype=np.float32), truth


def solve(matrix, y):
    rows, size = matrix.shape
    estimate, score, variance = np.zeros(size, np.float32), np.zeros(rows, np.float32), RHO
    for _ in range(STEPS):
        score = (y - matrix @ estimate + variance * score) / (variance + NOISE)
        precision = rows / size / (variance + NOISE)
        field = score @ matrix + precision * estimate
        slab = field / (1 + precision)
        active = expit(field * slab / 2 + float(np.log(RHO / (1 - RHO) / (1 + precision) ** 0.5)))
        estimate = active * slab
        variance = float(np.mean(active * (1 / (1 + precision) + (1 - active) * slab**2)))
    return estimate
