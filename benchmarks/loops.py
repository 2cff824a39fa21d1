"""The task as a practitioner writes it, in NumPy or PyTorch: `xp` is either module."""

import numpy as np
from scipy.special import ndtri

from benchmarks.task import ALPHA, NOISE, RHO, STEPS


def draw(size, seed, alpha=ALPHA, rho=RHO, signals=()):
    """The matrix, y and the truth. Several `signals` lead the last two."""
    rng, rows = np.random.default_rng(seed), round(alpha * size)
    matrix = rng.standard_normal((rows, size), dtype=np.float32)
    matrix *= size**-0.5
    truth = rng.standard_normal((*signals, size), dtype=np.float32)
    truth *= rng.random(truth.shape) < rho
    noise = rng.standard_normal((*signals, rows), dtype=np.float32)
    return matrix, truth @ matrix.T + NOISE**0.5 * noise, truth


def solve(matrix, y, rho=RHO, steps=STEPS, tolerance=0, xp=np):
    """Two BLAS products a step."""
    products = (lambda x: x @ matrix.T), (lambda score: score @ matrix)
    return _iterate(xp, *products, y, matrix.shape[1], rho, steps, tolerance)


def _iterate(xp, forward, backward, y, size, rho=RHO, steps=STEPS, tolerance=0):
    estimate = xp.zeros((*y.shape[:-1], size), dtype=y.dtype, device=y.device)
    score, variance = xp.zeros_like(y), xp.full_like(y[..., :1], rho)
    for step in range(steps):
        residual = y - forward(estimate) if step else y
        score = (residual + variance * score) / (variance + NOISE)
        precision = y.shape[-1] / size / (variance + NOISE)
        field = backward(score)
        field += precision * estimate
        slab = field / (1 + precision)
        field *= slab
        field *= -0.5
        field += xp.log((1 - rho) / rho * (1 + precision) ** 0.5)
        odds = xp.exp(xp.clip(field, -60, None, out=field), out=field)
        active = 1 / (1 + odds)
        old, estimate = estimate, active * slab
        doubt = xp.linalg.vecdot(odds * estimate, estimate)[..., None] / size
        variance = active.mean(-1)[..., None] / (1 + precision) + doubt
        if tolerance and xp.linalg.norm(estimate - old) < tolerance * xp.linalg.norm(estimate):
            break
    return estimate


class _LazySide:
    """Orthonormal directions and their images, of which only the filled rows are read."""

    def __init__(self, xp, normal, trials, size, other_size, scale):
        self.xp, self.filled = xp, 0
        self.images = normal((*trials, STEPS + 1, other_size))
        self.images *= scale
        shape, like = (*trials, STEPS + 1, size), self.images
        self.directions = xp.empty(shape, dtype=like.dtype, device=like.device)

    def times(self, vector, other):
        vector, filled = vector[..., None, :], self.filled
        known = self.directions[..., :filled, :]
        first = vector @ known.mT
        remainder = vector - first @ known
        second = remainder @ known.mT
        remainder -= second @ known
        norm = self.xp.sqrt(remainder @ remainder.mT)
        is_kept = norm > 1e-5 * self.xp.sqrt(vector @ vector.mT)
        direction = remainder * (is_kept / (norm + 1e-30))
        image = self.images[..., filled : filled + 1, :]
        theirs, answers = (x[..., : other.filled, :] for x in (other.directions, other.images))
        image += (direction @ answers.mT - image @ theirs.mT) @ theirs
        self.directions[..., filled : filled + 1, :], self.filled = direction, filled + 1
        coordinates = self.xp.concatenate([first + second, norm * is_kept], -1)
        return (coordinates @ self.images[..., : filled + 1, :])[..., 0, :]


def simulate(normal, size, trials=(), xp=np):
    """The final error, on a matrix drawn only along the directions that the run asks for."""
    rows = round(ALPHA * size)
    right, left = (
        _LazySide(xp, normal, trials, *sides, size**-0.5) for sides in ((size, rows), (rows, size))
    )
    truth, y = _teach(normal, size, trials, lambda x: right.times(x, left))
    products = (lambda x: right.times(x, left)), (lambda score: left.times(score, right))
    return ((_iterate(xp, *products, y, size) - truth) ** 2).mean(-1)


def simulate_stored(normal, size, xp=np):
    matrix = normal((round(ALPHA * size), size))
    matrix *= size**-0.5
    truth, y = _teach(normal, size, (), lambda x: matrix @ x)
    return ((solve(matrix, y, xp=xp) - truth) ** 2).mean()


def _teach(normal, size, trials, forward):
    truth = normal((*trials, size)) * (normal((*trials, size)) < float(ndtri(RHO)))
    clean = forward(truth)
    return truth, clean + NOISE**0.5 * normal(tuple(clean.shape))


def numpy_normals(seed):
    rng = np.random.Generator(np.random.SFC64(seed))
    return lambda shape: rng.standard_normal(shape, dtype=np.float32)
