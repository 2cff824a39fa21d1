"""Drawing a discrete variable from a standard normal."""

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
