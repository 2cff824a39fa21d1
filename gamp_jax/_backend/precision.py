"""Float64 for the user who needs it, whatever JAX's 64-bit mode."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import ParamSpec, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, PyTree

from gamp_jax._backend.forks import require_runtime
from gamp_jax._backend.tracing.traces import is_transforming
from gamp_jax._utils.numerics import cast, widest_dtype

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")
Tree = TypeVar("Tree")


def in_double_precision(function: Callable[[np.dtype], Result], dtype: DTypeLike) -> Result:
    """Call `function` with the dtype float64, in JAX's 64-bit mode, and round its result.

    The result's floating arrays come back in `dtype`. Under a transform the mode cannot change, so
    `function` is called with `dtype` itself.
    """
    if is_transforming():
        return function(np.dtype(dtype))
    with jax.enable_x64():
        result = jax.device_get(function(np.dtype(np.float64)))
    return jax.tree.map(
        lambda x: jnp.asarray(x, dtype if eqx.is_inexact_array(x) else None), result
    )


def computed_in_float64(function: Callable[[Tree], Result], arguments: Tree) -> Result:
    """Return `function(arguments)`, computed in float64 and rounded to the arguments' precision.

    Unlike `in_double_precision` this works under any transform, whatever JAX's mode. Derivatives
    are computed in the arguments' own precision, since JAX takes them outside this call.
    """
    if (dtype := widest_dtype(arguments)).itemsize == 8:
        return function(arguments)

    @jax.custom_batching.custom_vmap
    def in_float64(arguments: Tree) -> Result:
        with jax.enable_x64():
            return cast(function(cast(arguments, float)), dtype)

    @in_float64.def_vmap
    def _(size: int, is_batched: list[PyTree], arguments: Tree) -> tuple[Result, PyTree]:
        # JAX would otherwise batch the operations later, when 64-bit mode is off.
        axes = jax.tree.map(lambda flag: 0 if flag else None, is_batched[0])
        result = computed_in_float64(jax.vmap(function, (axes,), axis_size=size), arguments)
        return result, jax.tree.map(lambda _: True, result)

    @jax.custom_jvp
    def widened(arguments: Tree) -> Result:
        return in_float64(arguments)

    @widened.defjvp
    def _(primals: tuple[Tree], tangents: tuple[Tree]) -> tuple[Result, Result]:
        return widened(*primals), jax.jvp(function, primals, tangents)[1]

    return widened(arguments)


def float64_if(is_needed: bool) -> AbstractContextManager[None]:
    """Return a context that turns JAX's 64-bit mode on if it `is_needed`, and never turns it off.

    Under a transform the caller's mode is kept.
    """
    return jax.enable_x64(jax.enable_x64.value or (is_needed and not is_transforming()))


def keeping_precision(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Decorate `function` to run in JAX's 64-bit mode, so that float64 data stay float64.

    Under a transform the caller's mode is kept.
    """

    @functools.wraps(function)
    def call(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        require_runtime()  # It puts data on the device before any program is compiled.
        with float64_if(True):
            return function(*args, **kwargs)

    return call


def portable(tree: Result) -> Result:
    """Return `tree` in a form that keeps its precision in the caller's mode of JAX.

    Outside the 64-bit mode, arrays of double precision become NumPy's, as JAX would round its own.
    """

    def is_wide(x: Array) -> bool:
        return eqx.is_inexact_array(x) and jax.dtypes.canonicalize_dtype(x.dtype) != x.dtype

    return jax.tree.map(lambda x: np.array(x) if is_wide(x) else x, tree)
