"""`jit` for the library's entry points."""

import functools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import jax
from jax.core import Tracer, eval_context
from jax.extend import core

from gamp_jax._backend.cpu import ffi_layout
from gamp_jax._backend.forks import require_runtime
from gamp_jax._backend.tracing.outlines import renewed, split
from gamp_jax._backend.tracing.resolving import resolve
from gamp_jax._backend.user_code import holds_users_code

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_NO_FUSED_SUMS = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"}
_OLDER_EMITTERS = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}
_UNOPTIMISED = {"xla_backend_optimization_level": 0, "xla_cpu_parallel_codegen_split_count": 1}
_ONE_THREAD = {
    "xla_cpu_enable_concurrency_optimized_scheduler": False,
    "xla_cpu_multi_thread_eigen": False,
    "xla_cpu_prefer_vector_width": 512,
    "xla_cpu_experimental_ynn_fusion_type": "",
}


_shelf: Any = None
_is_guarded: ContextVar[bool] = ContextVar("is_guarded", default=False)
"""Whether the program that is being traced will be compiled without YNNPACK's sums."""


def keep_programs_in(folder: Path) -> None:
    """From now on, for a process whose models hold none of the user's functions."""
    from gamp_jax._backend.executable_cache import ExecutableCache

    global _shelf
    _shelf = ExecutableCache(folder)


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
    function: Callable[Parameters, Result],
    is_memory_bound: bool = False,
    is_serial: bool = False,
    fuses_sums: bool = False,
    is_brief: bool = False,
) -> Callable[Parameters, Result]:
    """Return `function` under `jit`, with all but the arrays among its arguments static.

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
    def call(*args: Any) -> Result:
        require_runtime()
        options = {} if fuses_sums else _options(is_memory_bound, is_serial)
        options |= _UNOPTIMISED if options and is_brief else {}
        with _guarding(bool(options)):
            if shelved := _shelved(function, options, args):
                return shelved(*args)
            found, arrays = resolve(function, args, _needs_safe_sums())
            outline, results = found.program.jitted(options)(*found.constants, *arrays)
        # A program may read a NumPy array in place, and its errors belong to this call.
        if results and isinstance(results[0], jax.Array) and not isinstance(results[0], Tracer):
            results[0].block_until_ready()
        return found.finished(outline, results)

    return call  # pyright: ignore[reportReturnType]


def result_shapes(function: Callable[..., Result], *args: Any) -> Result:
    """Return the shapes of `compiled(function)(*args)`, from the trace that the call will use."""
    with _guarding(bool(_options(False, False))):
        found, arrays = resolve(function, args, _needs_safe_sums())
        shapes = jax.eval_shape(found.program.jitted({}), *found.constants, *arrays)
    return found.finished(*shapes)


def side_by_side(function: Callable[..., Result], calls: Sequence[tuple[Any, ...]]) -> list[Result]:
    """Return `function` of each tuple of arguments, run on a CPU core each.

    The tuples must differ only in the values of their arrays.
    """
    # Compiled here, since a new thread would not share the caller's JAX settings.
    options, is_wide = _options(True, True), jax.enable_x64.value
    if (shelved := _shelved(function, options, calls[0])) is not None:
        program = shelved
    else:
        with _guarding(True):
            found, arrays = resolve(function, calls[0], False)
            executable = found.program.jitted(options).lower(*found.constants, *arrays).compile()

        def program(*args: Any) -> Any:
            return found.finished(*executable(*found.constants, *split(args)[1]))

    def run(arguments: tuple[Any, ...]) -> Result:
        with jax.enable_x64(is_wide):
            return jax.device_get(program(*arguments))

    with ThreadPoolExecutor(len(calls)) as pool:
        return list(pool.map(run, calls))


def _options(is_memory_bound: bool, is_serial: bool) -> dict[str, Any]:
    """Return the compiler's options. JAX accepts them only on the outermost transform."""
    if is_transforming() or jax.default_backend() != "cpu":
        return {}
    options = _NO_FUSED_SUMS | (_OLDER_EMITTERS if is_memory_bound else {})
    return options | (_ONE_THREAD if is_serial else {})


@contextmanager
def _guarding(has_options: bool) -> Iterator[None]:
    token = _is_guarded.set(has_options or _is_guarded.get())
    try:
        yield
    finally:
        _is_guarded.reset(token)


def _needs_safe_sums() -> bool:
    return jax.default_backend() == "cpu" and not _is_guarded.get()


def _shelved(function: Any, options: Any, arguments: Any) -> Callable[..., Any] | None:
    """Return the program from the command's folder, if it may be kept there."""
    if _shelf is None or jax.device_count() > 1 or is_transforming():
        return None
    if holds_users_code(arguments):
        return None
    program = _shelf.program(function, options, arguments)
    return program and (lambda *args: program(*jax.tree.map(renewed, args)))
