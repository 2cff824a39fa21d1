"""A seeded suite of matrices: a few on which plain AMP works, and many on which it fails."""

import functools

import numpy as np
from scipy import fft, linalg
from sklearn import datasets

ROWS, COLUMNS = 200, 400
INDEPENDENT = ("gaussian", "signs", "heavy tails", "sparse signs")


def _gaussian(rng):
    return rng.standard_normal((ROWS, COLUMNS))


def _autoregressive(rng, neighbours):
    return _gaussian(rng) @ linalg.cholesky(linalg.toeplitz(neighbours ** np.arange(COLUMNS)))


def _conditioned(rng, condition):
    left, _, right = np.linalg.svd(_gaussian(rng), full_matrices=False)
    values = np.geomspace(1, 1 / condition, ROWS)
    return left * (values / np.mean(values**2) ** 0.5) @ right * COLUMNS**0.5


def _with_columns(rng, change):
    matrix = _gaussian(rng)
    matrix[:, :40] = change(matrix[:, 40:80])
    return matrix


def _data(name, standardised):
    values = getattr(datasets, f"load_{name}")().data
    if name == "diabetes":
        values = datasets.load_diabetes(scaled=False).data
    if not standardised:
        return values
    deviations = values.std(axis=0)
    return (values - values.mean(axis=0)) / np.where(deviations > 0, deviations, 1)


_KINDS = {
    "gaussian": _gaussian,
    "signs": lambda rng: np.sign(_gaussian(rng)),
    "heavy tails": lambda rng: rng.standard_t(5, (ROWS, COLUMNS)),
    "sparse signs": lambda rng: np.sign(_gaussian(rng)) * (rng.random((ROWS, COLUMNS)) < 0.2),
    "small mean": lambda rng: _gaussian(rng) + 0.3,
    "large mean": lambda rng: _gaussian(rng) + 3,
    "zeros and ones": lambda rng: 1.0 * (_gaussian(rng) > 0),
    "uneven columns": lambda rng: _gaussian(rng) * np.geomspace(0.1, 10, COLUMNS),
    "uneven rows": lambda rng: _gaussian(rng) * np.geomspace(0.1, 10, ROWS)[:, None],
    "correlated 0.5": lambda rng: _autoregressive(rng, 0.5),
    "correlated 0.9": lambda rng: _autoregressive(rng, 0.9),
    "common factor": lambda rng: _gaussian(rng) + rng.standard_normal((ROWS, 1)),
    "condition 10": lambda rng: _conditioned(rng, 10),
    "condition 100": lambda rng: _conditioned(rng, 100),
    "condition 1e4": lambda rng: _conditioned(rng, 1e4),
    "rank 100": lambda rng: rng.standard_normal((ROWS, 100)) @ _gaussian(rng)[:100] / 10,
    "duplicate columns": lambda rng: _with_columns(rng, lambda others: others),
    "zero columns": lambda rng: _with_columns(rng, np.zeros_like),
    "cosines": lambda rng: fft.dct(np.eye(COLUMNS), axis=0)[rng.permutation(COLUMNS)[:ROWS]],
} | {
    f"{name}, {'standardised' if flag else 'raw'}": lambda rng, name=name, flag=flag: _data(
        name, flag
    )
    for name in ("digits", "diabetes", "breast_cancer")
    for flag in (False, True)
}
KINDS = tuple(_KINDS)


@functools.cache
def design(kind):
    return _KINDS[kind](np.random.default_rng(KINDS.index(kind)))


def measured(kind, seed=0):
    """The matrix, a sparse signal and its share of non-zeros, y at 30 dB, and the noise."""
    matrix, rng = design(kind), np.random.default_rng([seed, KINDS.index(kind)])
    rho, truth = (0.1 if matrix.shape[1] > 100 else 0.4), 0
    while not np.any(matrix @ np.broadcast_to(truth, matrix.shape[1])):
        truth = rng.standard_normal(matrix.shape[1]) * (rng.random(matrix.shape[1]) < rho)
    noise = 1e-3 * rho * np.sum(matrix**2) / len(matrix)
    return matrix, truth, rho, matrix @ truth + noise**0.5 * rng.standard_normal(len(matrix)), noise


def labelled(kind):
    """The data set's own labels where it has them, and otherwise those of a noisy teacher."""
    name = kind.partition(",")[0]
    if name in ("digits", "diabetes", "breast_cancer"):
        target = getattr(datasets, f"load_{name}")().target.astype(float)
        return design(kind), target, np.where(target > np.mean(target), 1.0, -1.0)
    matrix, _, _, y, _ = measured(kind)
    blur = 0.3 * y.std() * np.random.default_rng(0).standard_normal(len(y))
    return matrix, y, np.sign(y - np.median(y) + blur)


def linear_estimate(matrix, y, rho, noise, is_sign):
    covariance = rho * matrix @ matrix.T + noise * np.eye(len(y))
    if not is_sign:
        return rho * matrix.T @ np.linalg.solve(covariance, y)
    scales = np.diag(covariance) ** -0.5  # Bussgang's theorem, and the arcsine law.
    signs = np.arcsin((scales[:, None] * covariance * scales).clip(-1, 1))
    return rho * (np.pi / 2) ** 0.5 * (matrix.T * scales) @ np.linalg.solve(signs, y)
