"""Float64 for the user who needs it, whatever JAX's 64-bit mode."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from gamp_jax._backend.compiling import is_transforming
from gamp_jax._backend.forks import require_runtime

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def in_double_precision(function: Callable[[Any], Result], dtype: Any) -> Result:
    """`function(dtype)` in float64, rounded to `dtype`. Under a transform it is all in `dtype`."""
    if is_transforming():
        return function(dtype)
    with jax.enable_x64():
        result = jax.device_get(function(np.dtype(np.float64)))
    return jax.tree.map(
        lambda x: jnp.asarray(x, dtype if eqx.is_inexact_array(x) else None), result
    )


def keeping_precision(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """`function`, run so that float64 data stay float64 whatever JAX's mode."""

    @functools.wraps(function)
    def call(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        require_runtime()  # It puts data on the device before any program is compiled.
        with jax.enable_x64(jax.enable_x64.value or not is_transforming()):
            return function(*args, **kwargs)

    return call


def portable(tree: Result) -> Result:
    """Outside JAX's 64-bit mode, float64 arrays become NumPy's, which JAX would not round."""

    def is_wide(x: Any) -> bool:
        return eqx.is_inexact_array(x) and jax.dtypes.canonicalize_dtype(x.dtype) != x.dtype

    return jax.tree.map(lambda x: np.array(x) if is_wide(x) else x, tree)
