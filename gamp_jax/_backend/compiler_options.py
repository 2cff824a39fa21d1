"""The options with which XLA compiles the library's programs for a CPU.

YNNPACK is the library to which XLA hands products and sums. Its sum of a broadcast array is
silently wrong on several CPU threads, in jax 0.10.2 and 0.11.2, so the options keep sums from it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import jax

from gamp_jax._backend.tracing.traces import is_transforming

CompilerOptions = dict[str, str | int | bool]

_NO_FUSED_SUMS: CompilerOptions = {
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"
}
_OLDER_EMITTERS: CompilerOptions = (
    {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}
)
_UNOPTIMISED: CompilerOptions = {
    "xla_backend_optimization_level": 0,
    "xla_cpu_parallel_codegen_split_count": 1,
}
_ONE_THREAD: CompilerOptions = {
    "xla_cpu_enable_concurrency_optimized_scheduler": False,
    "xla_cpu_multi_thread_eigen": False,
    "xla_cpu_prefer_vector_width": 512,
    "xla_cpu_experimental_ynn_fusion_type": "",
}

_is_guarded: ContextVar[bool] = ContextVar("is_guarded", default=False)
"""This is True while a program is traced that will be compiled without YNNPACK's sums."""


def compiler_options(
    is_memory_bound: bool = False, is_serial: bool = False, is_brief: bool = False
) -> CompilerOptions:
    """Return XLA's options for a program of this kind. `compiled` explains the three flags.

    There are none on an accelerator, or under a transform: JAX takes them only on the outermost.
    """
    if is_transforming() or jax.default_backend() != "cpu":
        return {}
    options = _NO_FUSED_SUMS | (_OLDER_EMITTERS if is_memory_bound else {})
    return options | (_ONE_THREAD if is_serial else {}) | (_UNOPTIMISED if is_brief else {})


@contextmanager
def guarding_sums(has_options: bool) -> Iterator[None]:
    """Note, for all that is traced in the block, whether options will keep sums from YNNPACK."""
    token = _is_guarded.set(has_options or _is_guarded.get())
    try:
        yield
    finally:
        _is_guarded.reset(token)


def needs_safe_sums() -> bool:
    """Return whether sums in users' code must be rewritten, since no option will guard them."""
    return jax.default_backend() == "cpu" and not _is_guarded.get()
