"""Whole numbers in a trial's record, kept exact.

A run returns its records in its own precision, and float32 holds only 24 bits. So a wide integer
leaves the run as two floats, and their sum enters the table in float64.
"""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from gamp_jax.run.trajectory import Observable

_LOW = "__low_bits"
_MASK = 2**24 - 1


def with_split_integers(record: Observable, view: Any) -> dict[str, Any]:
    """Return `record(view)` by name, with integers of 32 or 64 bits as their high and low bits."""
    found = record(view)
    named = dict(found) if isinstance(found, dict) else {"record": found}
    for name, value in list(named.items()):
        is_integer = eqx.is_array(value) and jnp.issubdtype(value.dtype, np.integer)
        if is_integer and value.dtype.itemsize >= 4 and isinstance(name, str):
            low = value & _MASK
            named[name], named[name + _LOW] = (value - low).astype(float), low
    return named


def joined(results: dict[str, Any]) -> dict[str, Any]:
    """Add up the parts of each integer in a batch's results, or in the shapes of those."""

    def whole(high: Any, low: Any) -> Any:
        if isinstance(high, jax.ShapeDtypeStruct):
            return np.empty(high.shape, np.float64)
        return np.add(high, low, dtype=np.float64)

    return {
        name: whole(value, results[name + _LOW]) if name + _LOW in results else value
        for name, value in results.items()
        if not name.endswith(_LOW)
    }
