"""This module holds the cross-entropy loss on q scores, and its proximal step."""

from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike

from gamp_jax._utils import checks
from gamp_jax._utils.numerics import add_to_diagonal, solve_rows, times_rows
from gamp_jax.engine.vertex import At
from gamp_jax.factors.base import AbstractLoss
from gamp_jax.factors.shortcuts import shortcut

_MOST_CLASSES = 1000
"""A label of this size or more is taken for a mistake, unless the classes were counted."""


class CrossEntropy(AbstractLoss):
    """The loss is log Σ_k exp(z_k) − z_y. Labels are 0, 1, …, or one-hot rows."""

    family: ClassVar = shortcut("multinomial")

    @property
    def classifies(self) -> bool:
        return True

    @property
    def shapes(self) -> tuple[int, ...]:
        return (2,)

    @shortcut
    @property
    def ignores_common_shift(self) -> bool:
        return True

    def encode(self, y: ArrayLike) -> Array:
        y = checks.finite("y", y)
        if y.ndim == 1:
            return one_hot(y)
        checks.require("y", y, lambda y: y >= 0, "one-hot rows")
        checks.require(
            "The sums of the rows of y", y.sum(axis=-1), lambda s: abs(s - 1) < 1e-4, "1"
        )
        return y

    def value(self, y: Array, z: Array) -> Array:
        return -y * jax.nn.log_softmax(z, axis=1)

    def score(self, y: Array, mean: Array, variance: Array) -> Array:
        # A trace of the identity keeps the Newton system definite where V is singular.
        slack = 8 * jnp.finfo(mean.dtype).eps * (jnp.abs(variance).max() + 1e-3)
        variance = add_to_diagonal(variance, lax.stop_gradient(slack))
        return _score(y, mean, jnp.broadcast_to(variance, (len(y), *variance.shape[-2:])))

    @shortcut
    def even_score(self, y: Array, mean: Array, variance: Array, at: At) -> Array:
        return _score(y, mean, jnp.broadcast_to(variance, len(y))[:, None])


def one_hot(labels: ArrayLike, classes: int | None = None) -> Array:
    """Return one-hot rows for labels 0, 1, …, by default with as many classes as they reach."""
    labels = checks.vector("labels", labels)
    if classes is None and checks.is_traced(labels):
        raise TypeError("Traced labels do not tell the number of classes: pass one-hot rows.")
    most = classes or _MOST_CLASSES
    wanted = f"whole numbers from 0 to {most - 1}"
    checks.require("labels", labels, lambda y: (y == np.round(y)) & (y >= 0) & (y < most), wanted)
    classes = classes or max(int(labels.max()) + 1, 2)
    return (labels[:, None] == np.arange(classes, dtype=labels.dtype)[None]).astype(labels.dtype)


def _newton_step(shares: Array, variance: Array, residual: Array) -> Array:
    """Return (I + H V)⁻¹ `residual` for each row, where H = diag(p) − p pᵀ and p is `shares`.

    H is the loss's Hessian. V is as in `_times`, and a full one is handled through the symmetric
    system V + V H V.
    """
    if variance.ndim == 2:  # Sherman and Morrison's formula, for a multiple of the identity.
        shrink = 1 / (1 + variance * shares)
        pull, total = (jnp.sum(shares * shrink * x, 1, keepdims=True) for x in (residual, 1))
        return shrink * (residual + variance * shares * pull / total)
    pulled = times_rows(shares, variance)
    system = variance - pulled[:, :, None] * pulled[:, None]
    system += jnp.sum(variance[:, :, :, None] * (shares[:, :, None] * variance)[:, None], axis=2)
    return solve_rows(system, times_rows(residual, variance))


def _times(rows: Array, variance: Array) -> Array:
    """Return each row times its V, which is [rows, q, q], or [rows, 1] for a multiple of I."""
    return rows * variance if variance.ndim == 2 else times_rows(rows, variance)


@jax.custom_jvp
def _score(y: Array, mean: Array, variance: Array) -> Array:
    """Return the cross-entropy's score, which is the root g of g = y − softmax(ω + V g).

    Newton's method finds it, with a step length for each row that shrinks when the objective would
    rise. A library's Newton solver has no such safeguard, and its per-row LAPACK calls are slower
    than `solve_rows`.
    """
    precision = jnp.finfo(mean.dtype).eps

    def examine(score: Array) -> tuple[Array, Array]:
        shift = _times(score, variance)
        logs = jax.nn.log_softmax(mean + shift, axis=1)
        return jnp.sum(score * shift / 2 - y * logs, axis=1), jnp.exp(logs)

    def advance(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        """Try one Newton step in each row, and keep it where the objective does not rise."""
        score, objective, shares, length, count, _ = carry
        step = _newton_step(shares, variance, y - shares - score)
        trial = score + length[:, None] * step
        new_objective, new_shares = examine(trial)
        rounding = 16 * precision * (1 + jnp.abs(objective) + jnp.abs(mean).max(axis=1))
        better = new_objective <= objective + rounding
        moving = jnp.max(jnp.abs(_times(step, variance))) > precision**0.5
        return (
            jnp.where(better[:, None], trial, score),
            jnp.where(better, new_objective, objective),
            jnp.where(better[:, None], new_shares, shares),
            jnp.where(better, jnp.minimum(2 * length, 1), length / 4),
            count + 1,
            moving,
        )

    zeros = jnp.zeros_like(mean)
    start = zeros, *examine(zeros), jnp.ones(len(y), mean.dtype), jnp.int32(0), jnp.array(True)
    score, objective, *_ = lax.while_loop(lambda c: c[5] & (c[4] < 60), advance, start)
    return score + 0 * objective[:, None]  # NaN in, NaN out.


@_score.defjvp
def _(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    """Differentiate the score implicitly, through its equation g = y − softmax(ω + V g)."""
    _, mean, variance = primals
    score = _score(*primals)
    shares = jax.nn.softmax(mean + _times(score, variance), axis=1)
    moved = tangents[1] + _times(score, tangents[2])
    bent = shares * (moved - jnp.sum(shares * moved, axis=1, keepdims=True))
    return score, _newton_step(shares, variance, tangents[0] - bent)
