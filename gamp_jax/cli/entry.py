"""`main` prepares the command's process: its cache of programs, and a quick start and end."""

import contextlib
import gc
import io
import os
import sys
from pathlib import Path

import typer
from platformdirs import user_cache_dir

from gamp_jax.cli import app
from gamp_jax.cli.failures import exit_at_once, reporting_failures

_MOST_CACHED_BYTES = 2**29
"""The cache of compiled programs is trimmed to this size, 512 MB, at each start."""
_CACHE_SUFFIXES = ".program", "-cache"
"""The files of this library's programs, and of JAX's, have names that end in these."""


def main() -> None:
    """Run the command that `sys.argv` names, and end the process with its exit code."""
    # Importing and tracing make many objects that last, which collection would visit in vain.
    gc.set_threshold(200_000, 20, 100)
    folder = _cache_folder()
    if folder is not None:
        os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(folder))
        os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    if isinstance(sys.stdout, io.TextIOWrapper):  # A column's name may be beyond its encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with reporting_failures():
            app(prog_name="gamp-jax", obj=folder)
    except typer.Exit as end:
        exit_at_once(end.exit_code)
    except KeyboardInterrupt:
        exit_at_once(130)
    except SystemExit as end:
        if isinstance(end.code, int) and end.code:
            exit_at_once(end.code)
        raise
    finally:
        gc.freeze()


def _cache_folder() -> Path | None:
    """Create the folder for compiled programs, trim it to its size limit, and return its path.

    The files that were used longest ago are removed first. The result is None if the cache is
    turned off, if the folder cannot be written, or if another user could write to it.
    """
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
            (file.stat(), file.path)
            for file in os.scandir(folder)
            if file.name.endswith(_CACHE_SUFFIXES)
        ]
        for facts, path in sorted(files, key=lambda file: -file[0].st_mtime):
            if (total := total + facts.st_size) > _MOST_CACHED_BYTES:
                os.remove(path)
    return folder
