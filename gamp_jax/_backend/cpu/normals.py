"""`jax.random.normal`, in one fused loop on a CPU.

There JAX runs the rounds of its generator, Threefry (Salmon et al., 2011), as a loop over whole
arrays, which for a large table takes twice as long, and several copies of the table.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array

_LEAST_FUSED = 2**21
"""A smaller table stays in cache, and gains nothing."""
_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = np.uint32(0x1BD11BDA)
"""Threefry-2x32 is defined by these rotations and by this constant of its key schedule."""


def normals(key: Array, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Return the draws of `jax.random.normal(key, shape, dtype)`, sooner if there are many."""
    count, is_threefry = math.prod(shape), jax.random.key_impl(key) == "threefry2x32"
    is_suited = is_threefry and dtype == np.float32 and jax.default_backend() == "cpu"
    is_suited &= jax.threefry_partitionable.value
    if not is_suited or not _LEAST_FUSED <= count < 2**32:
        return jax.random.normal(key, shape, dtype)
    bits = _threefry(jax.random.key_data(key), lax.iota(np.uint32, count).reshape(shape))
    # 23 bits under the exponent of 1 are uniform from 1 to 2.
    uniform = lax.bitcast_convert_type(bits >> 9 | np.uint32(0x3F800000), np.float32) - 1
    least = np.nextafter(np.float32(-1), np.float32(0))
    return 2**0.5 * lax.erf_inv(jnp.maximum(least, 2 * uniform + least))


def _threefry(key: Array, counters: Array) -> Array:
    """Return 32 random bits for each counter, from the 20 rounds of Threefry-2x32, unrolled."""
    words = key[0], key[1], key[0] ^ key[1] ^ _PARITY
    left, right = words[0], counters + words[1]
    for group in range(1, 6):
        for rotation in _ROTATIONS[1 - group % 2]:
            left = left + right
            right = left ^ (right << rotation | right >> 32 - rotation)
        left, right = left + words[group % 3], right + (words[(group + 1) % 3] + group)
    return left ^ right
