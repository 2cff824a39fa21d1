"""Whole numbers in a trial's record reach the sweep's table exactly.

A run returns its records in its own precision, and float32 holds only 24 bits. So a wide integer
leaves the run as two floats, and their sum enters the table in float64.
"""

from collections.abc import Mapping
from typing import TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from gamp_jax.engine.vertex import At, Vertex
from gamp_jax.run.trajectory import Observable

Result = TypeVar("Result", np.ndarray, jax.ShapeDtypeStruct)

_LOW = "__low_bits"
"""This suffix names the entry that carries the low bits of an integer."""
_MASK = 2**24 - 1
"""This mask picks the low 24 bits, which are as many as float32 holds exactly."""


def with_split_integers(record: Observable, view: dict[Vertex, At]) -> dict[str, PyTree]:
    """Return `record(view)` by name, with each integer of 32 or 64 bits split into two entries.

    The high bits keep the integer's name, and the low bits add the suffix `_LOW` to it.
    """
    found = record(view)
    named = dict(found) if isinstance(found, dict) else {"record": found}
    for name, value in list(named.items()):
        is_integer = eqx.is_array(value) and jnp.issubdtype(value.dtype, np.integer)
        if is_integer and value.dtype.itemsize >= 4 and isinstance(name, str):
            low = value & _MASK
            named[name], named[name + _LOW] = (value - low).astype(float), low
    return named


def with_joined_integers(results: Mapping[str, Result]) -> dict[str, Result | np.ndarray]:
    """Return a batch's results with the two parts of each split integer added up in float64.

    Given only the shapes of the parts, it returns an empty array of the sum's shape and dtype.
    """

    def whole(high: Result, low: Result) -> np.ndarray:
        if isinstance(high, jax.ShapeDtypeStruct):
            return np.empty(high.shape, np.float64)
        return np.add(high, np.asarray(low), dtype=np.float64)

    return {
        name: whole(value, results[name + _LOW]) if name + _LOW in results else value
        for name, value in results.items()
        if not name.endswith(_LOW)
    }
