"""`jit` for the library's entry points."""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import equinox as eqx
import jax
import numpy as np
from jax.core import eval_context
from jax.extend import core

from gamp_jax import ffi_layout
from gamp_jax.forks import require_runtime

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_NO_FUSED_SUMS = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"}
_OLDER_EMITTERS = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}
_ONE_THREAD = {
    "xla_cpu_enable_concurrency_optimized_scheduler": False,
    "xla_cpu_multi_thread_eigen": False,
    "xla_cpu_prefer_vector_width": 512,
    "xla_cpu_experimental_ynn_fusion_type": "",
}


_shelf: Any = None


def keep_programs_in(folder: Path) -> None:
    """From now on, for a process whose models hold none of the user's functions."""
    from gamp_jax.programs import Shelf

    global _shelf
    _shelf = Shelf(folder)


def _renewed(tree: Result) -> Result:
    """With new views of NumPy's arrays.

    JAX 0.10 and 0.11 remember the precision in which a program once closed over an array, and use
    that for the same object even after the 64-bit mode has changed.
    """
    return jax.tree.map(lambda x: x.view() if type(x) is np.ndarray else x, tree)


def _shelved(function: Any, options: Any, arguments: Any) -> Callable[..., Any] | None:
    if _shelf is None or jax.device_count() > 1:
        return None
    return _shelf.program(function, options, arguments)


@functools.cache
def _outermost(function: Any, is_memory_bound: bool, is_serial: bool) -> tuple[Any, Any]:
    """`function` under `jit` with the options for a CPU, and those options."""
    options = _NO_FUSED_SUMS | (_OLDER_EMITTERS if is_memory_bound else {})
    options |= _ONE_THREAD if is_serial else {}
    return eqx.filter_jit(function, compiler_options=options), options  # pyright: ignore[reportCallIssue]


def is_transforming() -> bool:
    """Whether the caller runs inside a `jit`, `vmap`, `grad` or the like."""
    current = core.get_opaque_trace_state()
    with eval_context():
        return current != core.get_opaque_trace_state()


def has_kernels() -> bool:
    """Whether a program compiled from here may use `gamp_jax.native`, which has no derivatives."""
    is_lone_cpu = jax.default_backend() == "cpu" and jax.device_count() == 1
    return is_lone_cpu and not is_transforming() and ffi_layout.matches_jaxlib()


def compiled(
    function: Callable[Parameters, Result], is_memory_bound: bool = False, is_serial: bool = False
) -> Callable[Parameters, Result]:
    """`equinox.filter_jit`, with sums kept away from YNNPACK.

    On several CPU threads its sum of a tiled array is silently wrong, in jax 0.10.2 and 0.11.2.
    The library's own code avoids that pattern; this guards users' rules too. JAX accepts compiler
    options only on the outermost transform.

    A program that `is_memory_bound` uses emitters that compile a quarter sooner. On one that is
    bound by arithmetic, their code takes up to twice as long. One that `is_serial` keeps to
    one core, for callers that run a copy on each.
    """
    inner = eqx.filter_jit(function)
    outer, options = _outermost(function, is_memory_bound, is_serial)

    @functools.wraps(function)
    def call(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        require_runtime()
        args, kwargs = _renewed((args, kwargs))
        if is_transforming():
            return inner(*args, **kwargs)
        is_guarded = jax.default_backend() == "cpu"
        shelved = None if kwargs else _shelved(function, options if is_guarded else {}, args)
        return (shelved or (outer if is_guarded else inner))(*args, **kwargs)

    return call


def side_by_side(function: Callable[..., Result], calls: Sequence[tuple[Any, ...]]) -> list[Result]:
    """`function` on each tuple of like arguments, compiled once and run on a CPU core each."""
    calls = _renewed(calls)
    # Compiled here, since a new thread would not share the caller's JAX settings.
    (serial, options), is_wide = _outermost(function, True, True), jax.enable_x64.value
    program = _shelved(function, options, calls[0]) or serial.lower(*calls[0]).compile()

    def run(arguments: tuple[Any, ...]) -> Result:
        with jax.enable_x64(is_wide):
            return jax.device_get(program(*arguments))

    with ThreadPoolExecutor(len(calls)) as pool:
        return list(pool.map(run, calls))
