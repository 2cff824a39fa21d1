"""A fingerprint is a digest of a model's classes and numbers that is the same in every process.

Like a saved model, it knows classes by their public names and fields by theirs. So a checkpoint
still resumes after a class has moved, or its fields have a new order or a new one that is None.
"""

import dataclasses
import hashlib
import numbers
from collections.abc import Callable, Iterable, Iterator

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PyTree

from gamp_jax._utils import checks
from gamp_jax.storage.catalogue import public_name

PlainValue = numbers.Number | str | np.ndarray | np.generic | jax.Array
"""A digest reads values of these types directly."""
Describe = Callable[[object], Iterable[PlainValue]]
"""Such a function yields plain values that stand for a function, a Module's code or an object."""


def _leaves(value: object) -> Iterator[PlainValue]:
    """Yield the numbers in a pytree of another library. Its code is known by `probes` instead."""
    if not isinstance(value, eqx.Module):
        yield from filter(eqx.is_array_like, jax.tree.leaves(value))


def digest(root: PyTree, describe: Describe = _leaves) -> bytes:
    """Return the SHA-256 digest of the plain values in `root`, with floats rounded to float32.

    `describe` says what stands for a part that is neither a plain value nor a container.
    """
    found = hashlib.sha256()
    for value in plain_values(root, describe):
        if isinstance(value, jax.Array) and checks.is_key(value):
            value = jax.random.key_data(value)
        values = np.asarray(value)
        if values.dtype.kind in "fc":
            # In float32, so that another machine's last bit is no change.
            values = values.astype(np.complex64 if values.dtype.kind == "c" else np.float32)
        found.update(str(values.shape).encode())
        found.update(
            repr(values.tolist()).encode() if values.dtype.kind in "OU" else values.tobytes()
        )
    return found.digest()


def plain_values(value: object, describe: Describe) -> Iterator[PlainValue]:
    """Yield each number, text and array in `value`, and the name of each Module's class.

    Dictionaries and Modules are walked in the order of their keys and field names. Each Module, and
    each object of any other type, also adds whatever `describe` yields for it.
    """
    if isinstance(value, PlainValue):
        yield value
    elif isinstance(value, dict):
        yield from plain_values(sorted(value.items(), key=lambda item: repr(item[0])), describe)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from plain_values(item, describe)
    elif isinstance(value, eqx.Module):
        yield public_name(type(value)) or type(value).__name__
        fields = {f.name: getattr(value, f.name, None) for f in dataclasses.fields(value)}
        yield from plain_values({name: x for name, x in fields.items() if x is not None}, describe)
        yield from describe(value)
    elif value is not None:
        yield from describe(value)
