"""Compile and run the library's entry points: `jit`, with its caches and XLA's options."""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, ParamSpec, TypeVar

import jax
from jax.core import Tracer
from jaxtyping import PyTree

from gamp_jax._backend.compiler_options import (
    CompilerOptions,
    compiler_options,
    guarding_sums,
    needs_safe_sums,
)
from gamp_jax._backend.cpu import ffi_layout
from gamp_jax._backend.forks import require_runtime
from gamp_jax._backend.tracing.outlines import renewed, split
from gamp_jax._backend.tracing.resolving import resolve
from gamp_jax._backend.tracing.traces import is_transforming
from gamp_jax._backend.user_code import holds_users_code

if TYPE_CHECKING:
    from gamp_jax._backend.program_cache_on_disk import DiskProgramCache

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_disk_cache: "DiskProgramCache | None" = None


def keep_programs_in(folder: Path) -> None:
    """Store the programs that this process compiles in `folder`, and reuse those found there.

    A program whose arguments hold any code of the user's is never stored.
    """
    from gamp_jax._backend.program_cache_on_disk import DiskProgramCache

    global _disk_cache
    _disk_cache = DiskProgramCache(folder)


def has_kernels() -> bool:
    """Return whether a program that is compiled from here may call the kernels in `cpu`.

    They need a single CPU device and a jaxlib that the bridge knows. They have no derivatives, so
    they are never used under a transform.
    """
    is_lone_cpu = jax.default_backend() == "cpu" and jax.device_count() == 1
    return is_lone_cpu and not is_transforming() and ffi_layout.matches_jaxlib()


def compiled(
    function: Callable[Parameters, Result],
    is_memory_bound: bool = False,
    is_serial: bool = False,
    fuses_sums: bool = False,
    is_brief: bool = False,
) -> Callable[Parameters, Result]:
    """Return `function` under `jit`, with all but the arrays among its arguments static.

    It takes its arguments by position only, and returns once its results are ready.

    Users' functions among the arguments are traced at each call, so a program is never stale.

    Sums are kept away from YNNPACK, whose sum of a broadcast array is silently wrong on several
    CPU threads, in jax 0.10.2 and 0.11.2. The library's own code avoids that pattern, so this
    guards users' code.

    Args:
        is_memory_bound: use emitters that compile a quarter sooner. On a program that is bound by
            arithmetic, their code takes up to twice as long.
        is_serial: keep to one core, for callers that run a copy on each.
        fuses_sums: leave the library's own sums to YNNPACK, which needs no copy of what they add.
        is_brief: compile in a quarter of the time, to slower code, for a program of little work.
    """

    @functools.wraps(function)
    def call(*args: PyTree) -> Result:
        require_runtime()
        options = {} if fuses_sums else compiler_options(is_memory_bound, is_serial, is_brief)
        with guarding_sums(bool(options)):
            if stored := _from_disk_cache(function, options, args):
                return stored(*args)
            found, arrays = resolve(function, args, needs_safe_sums())
            outline, results = found.program.jitted(options)(*found.constants, *arrays)
        # A program may read a NumPy array in place, and its errors belong to this call.
        if results and isinstance(results[0], jax.Array) and not isinstance(results[0], Tracer):
            results[0].block_until_ready()
        return found.finished(outline, results)

    return call  # pyright: ignore[reportReturnType]


def result_shapes(function: Callable[..., Result], *args: PyTree) -> Result:
    """Return the shapes of `compiled(function)(*args)`, from the trace that the call will use."""
    with guarding_sums(bool(compiler_options())):
        found, arrays = resolve(function, args, needs_safe_sums())
        shapes = jax.eval_shape(found.program.jitted({}), *found.constants, *arrays)
    return found.finished(*shapes)


def side_by_side(
    function: Callable[..., Result], calls: Sequence[tuple[PyTree, ...]]
) -> list[Result]:
    """Return the result of `function` for each tuple of arguments, each run on its own thread.

    One program, which keeps to one CPU core, serves all the `calls`. So they must differ only in
    the values of their arrays. The results come back as NumPy arrays.
    """
    # Compiled here, since a new thread would not share the caller's JAX settings.
    options, is_wide = compiler_options(is_memory_bound=True, is_serial=True), jax.enable_x64.value
    if (stored := _from_disk_cache(function, options, calls[0])) is not None:
        program = stored
    else:
        with guarding_sums(True):
            found, arrays = resolve(function, calls[0], False)
            executable = found.program.jitted(options).lower(*found.constants, *arrays).compile()

        def program(*args: PyTree) -> Result:
            return found.finished(*executable(*found.constants, *split(args)[1]))

    def run(arguments: tuple[PyTree, ...]) -> Result:
        with jax.enable_x64(is_wide):
            return jax.device_get(program(*arguments))

    with ThreadPoolExecutor(len(calls)) as pool:
        return list(pool.map(run, calls))


def _from_disk_cache(
    function: Callable[..., Result], options: CompilerOptions, arguments: tuple[PyTree, ...]
) -> Callable[..., Result] | None:
    """Return `function` compiled by way of the cache on disk, or None if that is not allowed."""
    if _disk_cache is None or jax.device_count() > 1 or is_transforming():
        return None
    if holds_users_code(arguments):
        return None
    program = _disk_cache.program(function, options, arguments)
    return program and (lambda *args: program(*jax.tree.map(renewed, args)))
