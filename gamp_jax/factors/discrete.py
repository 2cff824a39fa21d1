"""Discrete variables: drawing one from a standard normal, and weighing its outcomes."""

import functools
from collections.abc import Sequence
from itertools import accumulate

import jax.numpy as jnp
from jax import lax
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
    """
    logs = [
        log + jnp.where(jnp.greater(w, 0), jnp.log(jnp.where(jnp.greater(w, 0), w, 1)), -jnp.inf)
        for w, log in zip(weights, logs, strict=True)
    ]
    if len(logs) == 1:
        return [jnp.ones_like(logs[0])]
    largest = lax.stop_gradient(functools.reduce(jnp.maximum, logs))
    masses = [jnp.exp(log - largest) for log in logs]
    scale = lax.reciprocal(sum(masses[1:], masses[0]))
    return [mass * scale for mass in masses]
