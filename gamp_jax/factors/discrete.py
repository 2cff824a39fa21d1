"""Discrete variables: drawing one from a standard normal, and weighing its outcomes."""

from collections.abc import Sequence
from itertools import accumulate

import jax.numpy as jnp
from jax import lax
from jax.nn import sigmoid
from jaxtyping import Array, ArrayLike


def choose(
    normal: Array, probabilities: Sequence[ArrayLike], weighted: bool
) -> tuple[Array, Array | None]:
    """Return the index of an outcome for each row, and if `weighted` the row's weight.

    Weighted rows visit the outcomes evenly, whatever their probabilities, and the weights carry
    those. So rare outcomes are resolved, and averages stay differentiable in the probabilities.
    """
    count = len(probabilities)
    if count == 1:
        return jnp.zeros(normal.shape, jnp.int32), None
    uniform = (1 + lax.erf(normal / 2**0.5)) / 2
    if not weighted:
        passed = [(uniform >= edge).astype(jnp.int32) for edge in accumulate(probabilities[:-1])]
        return sum(passed[1:], passed[0]), None
    # A Sobol coordinate splits evenly into a power of two strata.
    strata = 2 ** (count - 1).bit_length()
    index = jnp.minimum((uniform * strata).astype(jnp.int32), strata - 1) % count
    weights = [p * strata / len(range(k, strata, count)) for k, p in enumerate(probabilities)]
    return index, pick(index, weights, normal)


def pick(index: Array, options: Sequence[ArrayLike], like: Array) -> Array:
    """`options[index]` for each row, with the shape and dtype of `like`."""
    return lax.select_n(index, *(jnp.full_like(like, option) for option in options))


def normalise(weights: Sequence[ArrayLike], logs: Sequence[Array]) -> list[Array]:
    """Shares in proportion to `weights[k]` · exp(`logs[k]`). A weight may be 0.

    Outcomes are a Python list, not an axis, so that XLA fuses them into one pass over the rows.
    They are merged in pairs by sigmoids. A softmax would subtract the largest log from itself,
    and where XLA rounds the two copies differently, logs of 1e12 give 0/0.
    """
    never = jnp.finfo(logs[0].dtype).min / 4

    def merge(logs: list[Array]) -> tuple[Array, list[Array]]:
        if len(logs) == 1:
            return logs[0], [jnp.ones_like(logs[0])]
        (left, firsts), (right, seconds) = (
            merge(logs[: len(logs) // 2]),
            merge(logs[len(logs) // 2 :]),
        )
        shares = [share * sigmoid(left - right) for share in firsts]
        return jnp.logaddexp(left, right), shares + [s * sigmoid(right - left) for s in seconds]

    def total_log(weight: ArrayLike, log: Array) -> Array:
        possible = jnp.greater(weight, 0)
        return jnp.where(possible, log + jnp.log(jnp.where(possible, weight, 1)), never)

    return merge([total_log(*pair) for pair in zip(weights, logs, strict=True)])[1]
