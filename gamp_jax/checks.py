"""Checks of what users pass in. Values are checked when they are concrete, and not under `jit`."""

import numbers
from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array


def is_traced(value: Any) -> bool:
    """Whether a JAX transform hides the value of any leaf."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))


def real_array(name: str, value: Any) -> Array:
    """Return `value` as an array of real floats, with no copy where it is one already.

    Host data stays in NumPy: it is traced by `jit` like any array, keeps double precision until
    a run picks its dtype, and can be checked even while a transform is tracing.
    """
    if not isinstance(value, jax.Array):
        value = jnp.asarray(value) if is_traced(value) else np.asarray(value)
    if jnp.issubdtype(value.dtype, jnp.complexfloating):
        raise TypeError(f"{name} is complex, and only real values are supported.")
    if jnp.issubdtype(value.dtype, jnp.floating) and value.dtype.itemsize >= 4:
        return value
    if not (jnp.issubdtype(value.dtype, jnp.number) or value.dtype == bool):
        raise TypeError(f"{name} must hold numbers, not {value.dtype} values.")
    return value.astype(float)


def require(name: str, value: Any, holds: Callable[[Any], Any], wanted: str) -> None:
    """Raise a `ValueError` that names the first entry for which `holds` is false."""
    if is_traced(value):
        return
    value = np.asarray(value)
    good = holds(value)
    if not np.all(good):
        index = np.unravel_index(np.argmin(good), np.shape(good))
        where = f"{name}[{', '.join(map(str, index))}]" if index else "it"
        raise ValueError(f"{name} must be {wanted}, but {where} is {value[index]}.")


def finite(name: str, value: Any) -> Array:
    """Return `value` as a real array with no NaN or infinity."""
    value = real_array(name, value)
    require(name, value, np.isfinite, "finite")
    return value


def number(
    name: str, value: Any, holds: Callable[[Any], Any] = np.isfinite, wanted: str = "finite"
) -> Array:
    """Return `value` as one finite real number for which `holds` is true."""
    value = finite(name, value)
    shape(f"{name}, a single number,", value, ())
    require(name, value, holds, wanted)
    return value


def non_negative(name: str, value: Any) -> Array:
    return number(name, value, lambda x: x >= 0, "zero or positive")


def positive(name: str, value: Any) -> Array:
    return number(name, value, lambda x: x > 0, "positive")


def count(name: str, value: Any, least: int = 1) -> int:
    """Return `value` as a whole number of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a whole number that is not traced, not {value!r}.")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, but it is {value}.")
    return int(value)


def shape(name: str, value: Any, expected: tuple[int | None, ...]) -> None:
    """Raise a `ValueError` unless `value` has the `expected` shape; None matches any length."""
    try:
        chex.assert_shape(value, expected)
    except AssertionError:
        wanted = str(expected).replace("None", "any")
        raise ValueError(f"{name} must have shape {wanted}, not {np.shape(value)}.") from None


def instance(name: str, value: Any, kinds: Any, wanted: str) -> None:
    if not isinstance(value, kinds):
        raise TypeError(f"{name} must be {wanted}, not {value!r:.80}.")


def key(value: Any) -> Array:
    """Return `value` as one typed random key."""
    if isinstance(value, jax.Array | np.ndarray) and value.dtype == np.uint32:
        value = jax.random.wrap_key_data(value)
    if not (isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)):
        raise TypeError(f"key must be a random key such as jax.random.key(0), not {value!r:.80}.")
    shape("key", value, ())
    return value
