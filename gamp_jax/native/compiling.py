"""numba's decorators with the library's settings."""

from collections.abc import Callable
from typing import Any

import numba
import numba.extending

carray: Any = numba.carray  # pyright: ignore[reportPrivateImportUsage]
intrinsic: Any = numba.extending.intrinsic

_REORDERED_SUMS = {"reassoc", "contract", "nsz"}
"""Enough to vectorise a sum, while NaN and infinity still pass through."""


def jitted(function: Callable[..., Any]) -> Any:
    return _cached(numba.njit, function, nogil=True)


def as_c_function(function: Callable[..., Any], signature: Any) -> Any:
    return _cached(lambda **options: numba.cfunc(signature, **options), function)


def _cached(decorator: Callable[..., Any], function: Callable[..., Any], **options: Any) -> Any:
    options |= {"fastmath": _REORDERED_SUMS, "error_model": "numpy"}
    try:
        return decorator(cache=True, **options)(function)
    except RuntimeError:  # No folder can be written.
        return decorator(**options)(function)
