"""A digest of a model's classes and numbers that is the same in every process.

Like a saved model, it knows classes by their public names and fields by theirs. So a checkpoint
still resumes after a class has moved, or its fields have a new order or a new one that is None.
"""

import dataclasses
import hashlib
import numbers
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import equinox as eqx
import jax
import numpy as np

from gamp_jax._utils import checks
from gamp_jax.storage.catalogue import public_name

Behind = Callable[[Any], Iterable[Any]]
"""It gives the plain values that stand for a function, a Module's code, or any other object."""


def _leaves(value: Any) -> Iterator[Any]:
    """Yield the numbers in a pytree of another library. Its code is known by `probes` instead."""
    if not isinstance(value, eqx.Module):
        yield from filter(eqx.is_array_like, jax.tree.leaves(value))


def digest(root: Any, behind: Behind = _leaves) -> bytes:
    found = hashlib.sha256()
    for value in plain_values(root, behind):
        values = np.asarray(jax.random.key_data(value) if checks.is_key(value) else value)
        if values.dtype.kind in "fc":
            # In float32, so that another machine's last bit is no change.
            values = values.astype(np.complex64 if values.dtype.kind == "c" else np.float32)
        found.update(str(values.shape).encode())
        found.update(
            repr(values.tolist()).encode() if values.dtype.kind in "OU" else values.tobytes()
        )
    return found.digest()


def plain_values(value: Any, behind: Behind) -> Iterator[Any]:
    """Yield each number, text and array in `value`, and the name of each Module's class."""
    if isinstance(value, numbers.Number | str | np.ndarray | np.generic | jax.Array):
        yield value
    elif isinstance(value, dict):
        yield from plain_values(sorted(value.items(), key=lambda item: repr(item[0])), behind)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from plain_values(item, behind)
    elif isinstance(value, eqx.Module):
        yield public_name(type(value)) or type(value).__name__
        fields = {f.name: getattr(value, f.name, None) for f in dataclasses.fields(value)}
        yield from plain_values({name: x for name, x in fields.items() if x is not None}, behind)
        yield from behind(value)
    elif value is not None:
        yield from behind(value)
