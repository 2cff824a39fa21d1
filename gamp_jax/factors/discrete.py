"""These functions draw a discrete variable from a standard normal, and weigh its outcomes."""

from collections.abc import Sequence
from itertools import accumulate

import jax.numpy as jnp
from jax import lax
from jax.nn import sigmoid
from jaxtyping import Array, ArrayLike

from gamp_jax.autodiff.discontinuities import sampled
from gamp_jax.factors.base import Number


def uniform_from(normal: Array) -> Array:
    """Return Φ(`normal`), which is uniform between 0 and 1 for a standard normal."""
    return (1 + lax.erf(normal / 2**0.5)) / 2


def choose(
    normal: Array, probabilities: Sequence[Number], weighted: bool
) -> tuple[Array, Array | None]:
    """Return the index of an outcome for each row, and if `weighted` the row's weight.

    Weighted rows visit the outcomes evenly, whatever their probabilities, and the weights carry
    those. So rare outcomes are resolved, and averages stay differentiable in the probabilities.
    """
    count = len(probabilities)
    if count == 1:
        return jnp.zeros(normal.shape, jnp.int32), None
    uniform = uniform_from(normal)
    if not weighted:
        edges = sampled("a teacher's component or label", list(accumulate(probabilities[:-1])))
        passed = [(uniform >= edge).astype(jnp.int32) for edge in edges]
        return jnp.asarray(sum(passed)), None
    # A Sobol coordinate splits evenly into a power of two strata.
    strata = 2 ** (count - 1).bit_length()
    index = jnp.minimum((uniform * strata).astype(jnp.int32), strata - 1) % count
    weights = [p * strata / len(range(k, strata, count)) for k, p in enumerate(probabilities)]
    return index, pick(index, weights, normal)


def pick(index: Array, options: Sequence[ArrayLike], like: Array) -> Array:
    """Return `options[index]` for each row, with the shape and dtype of `like`."""
    return lax.select_n(index, *(jnp.full_like(like, option) for option in options))


def normalise(weights: Sequence[ArrayLike], logs: Sequence[Array]) -> list[Array]:
    """Return shares that sum to 1, in proportion to `weights[k]` · exp(`logs[k]`).

    A weight may be 0.
    """
    return _merge(_weighted(weights, logs))[1]


def log_total(weights: Sequence[ArrayLike], logs: Sequence[Array]) -> Array:
    """Return log Σ_k `weights[k]` · exp(`logs[k]`). A weight may be 0."""
    return _merge(_weighted(weights, logs))[0]


def _weighted(weights: Sequence[ArrayLike], logs: Sequence[Array]) -> list[Array]:
    """Return each log plus the log of its weight, with a finite stand-in for log 0."""
    never, total = jnp.finfo(logs[0].dtype).min / 4, []
    for weight, log in zip(weights, logs, strict=True):
        weight = jnp.asarray(weight, log.dtype)
        total.append(jnp.where(weight > 0, log + jnp.log(jnp.where(weight > 0, weight, 1)), never))
    return total


def _merge(logs: list[Array]) -> tuple[Array, list[Array]]:
    """Return the log-sum-exp of `logs` and their softmax, entry by entry.

    Outcomes are a Python list, not an axis, so that XLA fuses them into one pass over the rows.
    They are merged in pairs by sigmoids. A softmax would subtract the largest log from itself, and
    where XLA rounds the two copies differently, logs of 1e12 give 0/0.
    """
    if len(logs) == 1:
        return logs[0], [jnp.ones_like(logs[0])]
    half = len(logs) // 2
    (left, firsts), (right, seconds) = _merge(logs[:half]), _merge(logs[half:])
    shares = [share * sigmoid(left - right) for share in firsts]
    return jnp.logaddexp(left, right), shares + [share * sigmoid(right - left) for share in seconds]
