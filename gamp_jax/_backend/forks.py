"""An error in place of a deadlock, in a process that was forked after JAX had started.

A fork copies XLA's state but none of its threads, so the child waits for them for ever. Nor can
the child start XLA afresh, since its locks still list those threads.
"""

import os
import sys
from pathlib import Path

_COMPILING = "/jax/core/compile/backend_compile_duration"
"""JAX reports this event as it starts to compile."""

_has_started = False
_is_stranded = False
"""This is True in a process that was forked after JAX had started."""


def require_runtime() -> None:
    """Raise if this process cannot run JAX, and otherwise note that it is about to."""
    global _has_started
    if _is_stranded:
        raise RuntimeError(
            "This process was forked after JAX had started, so JAX would hang in it. Start workers "
            'with multiprocessing.get_context("spawn").Pool(), or give that context to '
            "ProcessPoolExecutor as mp_context=. Threads and gj.sweep also run in parallel."
        )
    _has_started = True


def _before_fork() -> None:
    """Note whether JAX has started, which the user's own code may have caused.

    On Linux that shows in the names of the process's threads.
    """
    global _has_started
    if not _has_started and "jax" in sys.modules:
        _has_started = any(map(_is_xlas, Path("/proc/self/task").glob("*/comm")))


def _is_xlas(thread: Path) -> bool:
    """Return whether the thread whose name is in this file under /proc is one of XLA's."""
    try:
        return thread.read_bytes().startswith(b"tf_XLA")
    except OSError:  # The thread has ended.
        return False


def _in_child() -> None:
    """Mark a forked process as unable to run JAX, if its parent had started JAX."""
    global _is_stranded
    if _has_started and not _is_stranded:
        _is_stranded = True
        jax = sys.modules["jax"]
        if jax.__version_info__ < (0, 11):  # Even a single operation hangs as it compiles.
            jax.monitoring.register_scalar_listener(_refuse_to_compile)


def _refuse_to_compile(event: str, *_: object, **__: object) -> None:
    """Listen to JAX's events, and raise when a stranded process starts to compile."""
    if event == _COMPILING:
        require_runtime()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_in_child)
