"""The process around the command: its cache, and a quick start and end."""

import contextlib
import gc
import io
import os
import sys
from pathlib import Path

import typer
from platformdirs import user_cache_dir

from gamp_jax.cli import app
from gamp_jax.cli.failures import leave, reporting

_MOST_CACHED_BYTES = 2**29
_OURS = ".program", "-cache"
"""How the names of our programs, and of JAX's, end."""


def main() -> None:
    # Importing and tracing make many objects that last, which collection would visit in vain.
    gc.set_threshold(200_000, 20, 100)
    folder = _cache_folder()
    if folder is not None:
        os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(folder))
        os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    if isinstance(sys.stdout, io.TextIOWrapper):  # A column's name may be beyond its encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with reporting():
            app(prog_name="gamp-jax", obj=folder)
    except typer.Exit as end:
        leave(end.exit_code)
    except KeyboardInterrupt:
        leave(130)
    except SystemExit as end:
        if isinstance(end.code, int) and end.code:
            leave(end.code)
        raise
    finally:
        gc.freeze()


def _cache_folder() -> Path | None:
    """With the files that were used longest ago removed. None if it is off, or not private."""
    if not (name := os.environ.get("GAMP_JAX_CACHE", user_cache_dir("gamp-jax"))):
        return None
    folder, total = Path(name) / "gamp-jax-programs", 0
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        facts = folder.stat()
    except OSError:
        return None
    is_shared = hasattr(os, "getuid") and (facts.st_uid != os.getuid() or facts.st_mode & 0o022)
    if is_shared or not os.access(folder, os.W_OK):
        return None
    with contextlib.suppress(OSError):  # Another run may be at the same task.
        files = [
            (file.stat(), file.path) for file in os.scandir(folder) if file.name.endswith(_OURS)
        ]
        for facts, path in sorted(files, key=lambda file: -file[0].st_mtime):
            if (total := total + facts.st_size) > _MOST_CACHED_BYTES:
                os.remove(path)
    return folder
