"""Checks of what users pass in. Values are checked when they are concrete, and not under `jit`."""

import numbers
import sys
import warnings
from collections.abc import Callable
from itertools import takewhile
from traceback import walk_stack
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array


def is_traced(value: Any) -> bool:
    """Whether a JAX transform hides the value of any leaf."""
    return any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(value))


def numeric_array(name: str, value: Any) -> Array:
    """Return `value` as real or complex floats of 32 or 64 bits, with no copy if it is so already.

    Host data stays in NumPy: it is traced by `jit` like any array, keeps double precision until
    a run picks its dtype, and can be checked even while a transform is tracing.
    """
    if not isinstance(value, jax.Array):  # `outlines.renewed` says why it is a new view.
        value = jnp.asarray(value) if is_traced(value) else _host_array(name, value).view()
    is_number = jnp.issubdtype(value.dtype, jnp.number) and value.dtype.kind != "m"
    if not (is_number or value.dtype == bool):
        raise TypeError(f"{name} must hold numbers, not {value.dtype} values.")
    if value.dtype in (np.float32, np.float64, np.complex64, np.complex128):
        return value
    if value.dtype.kind == "c":
        return value.astype(np.complex64 if value.dtype.itemsize == 8 else complex)
    return value.astype(np.float32 if value.dtype.str[1:] == "f4" else float)


def _host_array(name: str, value: Any) -> np.ndarray:
    """Return a NumPy array, with NaN for the entries that are masked or missing."""
    array = np.asarray(value.toarray() if hasattr(value, "toarray") else value)
    if array.dtype.names:
        from numpy.lib.recfunctions import structured_to_unstructured

        return _host_array(name, structured_to_unstructured(value))
    if array.dtype == object and hasattr(value, "to_numpy"):  # Mixed columns of pandas.
        for column, kind in getattr(value, "dtypes", {}).items() if array.ndim == 2 else ():
            if kind.kind not in "biufc":
                raise TypeError(f"{name} must hold numbers, but column {column!r} is {kind}.")
        array = value.to_numpy(object, na_value=np.nan)
    kinds = set(map(type, array.flat)) if array.dtype == object else {object}
    if all(issubclass(kind, numbers.Number | np.bool_) for kind in kinds):
        is_complex = any(issubclass(kind, complex | np.complexfloating) for kind in kinds)
        array = array.astype(complex if is_complex else float)
    if np.ma.is_masked(value):
        return np.where(np.ma.getmaskarray(value), np.nan, numeric_array(name, array))
    return array


def owned(tree: Any) -> Any:
    """Return `tree` with a copy of each NumPy array, which its caller could change later."""
    return jax.tree.map(lambda leaf: leaf.copy("K") if isinstance(leaf, np.ndarray) else leaf, tree)


def real_array(name: str, value: Any) -> Array:
    if jnp.iscomplexobj(value := numeric_array(name, value)):
        raise TypeError(f"{name} is complex, and here it must be real.")
    return value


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


def finite(name: str, value: Any, allow_complex: bool = False, copies: bool = True) -> Array:
    """Return `value` as an array with no NaN or infinity, which by default is the caller's own."""
    value = (numeric_array if allow_complex else real_array)(name, value)
    require(name, value, np.isfinite, "finite")
    return owned(value) if copies else value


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


def fraction(name: str, value: Any) -> Array:
    return number(name, value, lambda x: (x > 0) & (x <= 1), "above 0 and at most 1")


def rate(name: str, value: Any) -> Array:
    return number(name, value, lambda x: (x >= 0) & (x < 1), "from 0 to below 1")


def vector(name: str, value: Any, length: int | None = None, most: int | None = None) -> Array:
    """Return `value` as a finite vector. If its `length` is known, a number is repeated."""
    value = finite(name, value)
    if value.ndim == 0 and length is not None:
        value = value.repeat(length)
    shape(name, value, (length,))
    if most is not None and len(value) > most:
        raise ValueError(f"{name} may have at most {most} entries, but has {len(value)}.")
    return value


def increasing(name: str, value: Any, most: int) -> Array:
    value = vector(name, value, most=most)
    require(name, value, lambda x: np.diff(x, prepend=-np.inf) > 0, "strictly increasing")
    return value


def probabilities(name: str, value: Any, length: int | None = None) -> Array:
    """Return a vector that sums to 1; None gives equal entries."""
    value = vector(name, 1 / length if value is None and length else value, length)
    require(name, value, lambda x: x >= 0, "zero or positive")
    require(f"The sum of {name}", value.sum(), lambda x: abs(x - 1) < 1e-3, "1")
    return value / value.sum()


def scale(name: str, size: float, dtype: Any) -> None:
    """Refuse a typical size whose square would leave too few digits in `dtype`."""
    most = 1e14 if np.dtype(dtype).itemsize < 8 else 1e100
    if not 1 / most <= size <= most:
        raise ValueError(
            f"{name} has a typical size outside {1 / most:.0e} to {most:.0e}, where squares "
            f"underflow or overflow {np.dtype(dtype)}. Rescale it."
        )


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


def choice(name: str, value: Any, options: tuple[str, ...]) -> None:
    if value not in options:
        raise ValueError(f"{name} must be one of {options}, not {value!r}.")


def instance(name: str, value: Any, kinds: Any, wanted: str) -> None:
    if not isinstance(value, kinds):
        raise TypeError(f"{name} must be {wanted}, not {value!r:.80}.")


def warn(message: str, category: type[Warning]) -> None:
    """At the line that called the library, however deep within it this is."""
    packages = (
        frame.f_globals.get("__package__") or "" for frame, _ in walk_stack(sys._getframe())
    )
    depth = len(list(takewhile(lambda name: name.partition(".")[0] == "gamp_jax", packages)))
    warnings.warn(message, category, stacklevel=depth + 1)


def is_key(value: Any) -> bool:
    return isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)


def key(value: Any) -> Array:
    """Return `value` as one typed random key."""
    if isinstance(value, jax.Array | np.ndarray) and value.dtype == np.uint32:
        value = jax.random.wrap_key_data(jnp.asarray(value))
    if not is_key(value):
        raise TypeError(f"key must be a random key such as jax.random.key(0), not {value!r:.80}.")
    shape("key", value, ())
    return jnp.asarray(value)


def host_generator(value: Any) -> np.random.Generator:
    """NumPy's, seeded by a key, for draws that are not worth compiling."""
    return np.random.default_rng(np.asarray(jax.random.key_data(key(value))))
