"""Checks of what users pass in.

Each check takes the `name` by which its error calls the value. Types and shapes are always checked.
Entries are checked when they are concrete, and so not under `jit`.
"""

import numbers
import sys
import warnings
from collections.abc import Callable
from itertools import takewhile
from traceback import walk_stack
from typing import Any, TypeVar

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, PyTree

Tree = TypeVar("Tree")
Condition = Callable[[np.ndarray], np.ndarray | np.bool_ | bool]
"""A `Condition` says, for each entry of an array, whether the entry is allowed."""


def is_traced(value: PyTree) -> bool:
    """Return whether a JAX transform hides the value of any leaf of a pytree."""
    return any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(value))


def numeric_array(name: str, value: object) -> Array:
    """Return `value` as real or complex floats of 32 or 64 bits, with no copy if it is so already.

    Host data stays in NumPy: it is traced by `jit` like any array, keeps double precision until
    a run picks its dtype, and can be checked even while a transform is tracing.
    """
    array: Any = value  # A host array is declared as JAX's, since callers treat the two alike.
    if not isinstance(value, jax.Array):  # `_backend.tracing.outlines.renewed` explains the view.
        array = jnp.asarray(value) if is_traced(value) else _host_array(name, value).view()
    is_number = jnp.issubdtype(array.dtype, jnp.number) and array.dtype.kind != "m"
    if not (is_number or array.dtype == bool):
        raise TypeError(f"{name} must hold numbers, not {array.dtype} values.")
    if array.dtype in (np.float32, np.float64, np.complex64, np.complex128):
        return array
    if array.dtype.kind == "c":
        return array.astype(np.complex64 if array.dtype.itemsize == 8 else complex)
    return array.astype(np.float32 if array.dtype.str[1:] == "f4" else float)


def _host_array(name: str, value: Any) -> np.ndarray:
    """Return `value` as a NumPy array, with NaN for the entries that are masked or missing.

    It may be any library's container, such as a sparse matrix or a table of pandas.
    """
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


def owned(tree: Tree) -> Tree:
    """Return `tree` with a copy of each NumPy array, which its caller could change later."""
    return jax.tree.map(lambda leaf: leaf.copy("K") if isinstance(leaf, np.ndarray) else leaf, tree)


def real_array(name: str, value: object) -> Array:
    """Return `value` as an array of real floats. Raise a `TypeError` if it is complex."""
    if jnp.iscomplexobj(value := numeric_array(name, value)):
        raise TypeError(f"{name} is complex, and here it must be real.")
    return value


def require(name: str, value: object, holds: Condition, wanted: str) -> None:
    """Raise a `ValueError` that names the first entry of `value` for which `holds` is false.

    The message reads "`name` must be `wanted`". A traced value passes unchecked.
    """
    if is_traced(value):
        return
    value = np.asarray(value)
    good = holds(value)
    if not np.all(good):
        index = np.unravel_index(np.argmin(good), np.shape(good))
        where = f"{name}[{', '.join(map(str, index))}]" if index else "it"
        raise ValueError(f"{name} must be {wanted}, but {where} is {value[index]}.")


def finite(name: str, value: object, allow_complex: bool = False, copies: bool = True) -> Array:
    """Return `value` as an array of floats, after checking that it has no NaN or infinity.

    A NumPy array is copied, so that the user cannot change it later, unless `copies` is False.
    """
    value = (numeric_array if allow_complex else real_array)(name, value)
    require(name, value, np.isfinite, "finite")
    return owned(value) if copies else value


def number(
    name: str, value: object, holds: Condition = np.isfinite, wanted: str = "finite"
) -> Array:
    """Return `value` as one finite real number, after checking that `holds` is true of it."""
    value = finite(name, value)
    shape(f"{name}, a single number,", value, ())
    require(name, value, holds, wanted)
    return value


def non_negative(name: str, value: object) -> Array:
    """Return `value` as one finite number, after checking that it is at least 0."""
    return number(name, value, lambda x: x >= 0, "zero or positive")


def positive(name: str, value: object) -> Array:
    """Return `value` as one finite number, after checking that it is above 0."""
    return number(name, value, lambda x: x > 0, "positive")


def fraction(name: str, value: object) -> Array:
    """Return `value` as one number, after checking that 0 < value ≤ 1."""
    return number(name, value, lambda x: (x > 0) & (x <= 1), "above 0 and at most 1")


def rate(name: str, value: object) -> Array:
    """Return `value` as one number, after checking that 0 ≤ value < 1."""
    return number(name, value, lambda x: (x >= 0) & (x < 1), "from 0 to below 1")


def vector(name: str, value: object, length: int | None = None, most: int | None = None) -> Array:
    """Return `value` as a finite real vector of this `length`, or of at `most` so many entries.

    If the `length` is given, a single number is repeated to fill the vector.
    """
    value = finite(name, value)
    if value.ndim == 0 and length is not None:
        value = value.repeat(length)
    shape(name, value, (length,))
    if most is not None and len(value) > most:
        raise ValueError(f"{name} may have at most {most} entries, but has {len(value)}.")
    return value


def increasing(name: str, value: object, most: int) -> Array:
    """Return `value` as a strictly increasing vector of at `most` so many finite entries."""
    value = vector(name, value, most=most)
    require(name, value, lambda x: np.diff(x, prepend=-np.inf) > 0, "strictly increasing")
    return value


def probabilities(name: str, value: object, length: int | None = None) -> Array:
    """Return `value` as a vector of probabilities, rescaled so that its sum is exactly 1.

    The given sum must be within 0.001 of 1. With a `length`, None gives equal probabilities.
    """
    value = vector(name, 1 / length if value is None and length else value, length)
    require(name, value, lambda x: x >= 0, "zero or positive")
    require(f"The sum of {name}", value.sum(), lambda x: abs(x - 1) < 1e-3, "1")
    return value / value.sum()


def scale(name: str, size: float, dtype: DTypeLike) -> None:
    """Raise a `ValueError` if data of this typical `size` cannot be squared safely in `dtype`."""
    most = 1e14 if np.dtype(dtype).itemsize < 8 else 1e100
    if not 1 / most <= size <= most:
        raise ValueError(
            f"{name} has a typical size outside {1 / most:.0e} to {most:.0e}, where squares "
            f"underflow or overflow {np.dtype(dtype)}. Rescale it."
        )


def count(name: str, value: object, least: int = 1) -> int:
    """Return `value` as an `int`, after checking that it is whole and no less than `least`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a whole number that is not traced, not {value!r}.")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, but it is {value}.")
    return int(value)


def shape(
    name: str, value: ArrayLike | jax.ShapeDtypeStruct, expected: tuple[int | None, ...]
) -> None:
    """Raise a `ValueError` unless `value` has the `expected` shape; None matches any length."""
    try:
        chex.assert_shape(value, expected)  # pyright: ignore[reportArgumentType]
    except AssertionError:
        wanted = str(expected).replace("None", "any")
        found = value.shape if isinstance(value, jax.ShapeDtypeStruct) else np.shape(value)
        raise ValueError(f"{name} must have shape {wanted}, not {found}.") from None


def choice(name: str, value: object, options: tuple[str, ...]) -> None:
    """Raise a `ValueError` unless `value` is one of the `options`."""
    if value not in options:
        raise ValueError(f"{name} must be one of {options}, not {value!r}.")


def instance(name: str, value: object, kinds: Any, wanted: str) -> None:
    """Raise a `TypeError`, "`name` must be `wanted`", unless `isinstance(value, kinds)`."""
    if not isinstance(value, kinds):
        raise TypeError(f"{name} must be {wanted}, not {value!r:.80}.")


def warn(message: str, category: type[Warning]) -> None:
    """Issue a warning that points at the user's line, however deep in the library it arises."""
    packages = (
        frame.f_globals.get("__package__") or "" for frame, _ in walk_stack(sys._getframe())
    )
    depth = len(list(takewhile(lambda name: name.partition(".")[0] == "gamp_jax", packages)))
    warnings.warn(message, category, stacklevel=depth + 1)


def is_key(value: object) -> bool:
    """Return whether `value` is an array of JAX's typed random keys."""
    return isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)


def key(value: object) -> Array:
    """Return `value`, which may be a raw key of `uint32`, as one typed random key."""
    if isinstance(value, jax.Array | np.ndarray) and value.dtype == np.uint32:
        value = jax.random.wrap_key_data(jnp.asarray(value))
    if not is_key(value):
        raise TypeError(f"key must be a random key such as jax.random.key(0), not {value!r:.80}.")
    shape("key", typed := jnp.asarray(value), ())
    return typed


def host_generator(value: object) -> np.random.Generator:
    """Return a NumPy generator seeded by a JAX key, for draws that are not worth compiling."""
    return np.random.default_rng(np.asarray(jax.random.key_data(key(value))))
