"""The command reports a failure or a warning in one line, with an exit code for its kind."""

import contextlib
import os
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path

import typer

_LONGEST = 700
"""A message with more characters than this loses its middle."""
_BAD_INPUT = (
    ValueError,
    TypeError,
    FileNotFoundError,
    IsADirectoryError,
    NotADirectoryError,
    ZeroDivisionError,
    OverflowError,
)
"""These errors are blamed on the user's input, and give exit code 2."""
_NO_MEMORY = "RESOURCE_EXHAUSTED", "ut of memory", "bad_alloc", "failed to map", "start new thread"
"""An error of any type means that memory ran out if its message holds one of these."""


@contextlib.contextmanager
def reporting_failures(programs: Path | None = None) -> Iterator[None]:
    """Print each warning and any error of the block as one line, and exit with the error's code.

    If `programs` is given, compiled programs are kept in that folder from here on.
    """
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print_diagnostic(f"Warning: {message}")
            if programs is not None:
                from gamp_jax._backend import keep_programs_in

                keep_programs_in(programs)
            try:
                yield
            except typer.Exit:
                sys.stdout.flush()  # A full disk or a closed pipe may show only here.
                raise
            sys.stdout.flush()
    except (typer.Exit, typer.BadParameter):
        raise
    except Exception as error:
        code, message = exit_code_and_message(error)
        print_diagnostic(f"Error: {message}")
        raise typer.Exit(code) from None


def exit_code_and_message(error: Exception) -> tuple[int, str]:
    """Return the exit code and the message for an error.

    The code is 2 for bad input, 3 for a numerical failure, and 1 for a lack of memory, a failed
    write or an unexpected error.
    """
    notes = [note for note in getattr(error, "__notes__", []) if "JAX" not in note]
    message = " ".join([str(error).partition(" With throw=")[0], *notes])
    if isinstance(error, MemoryError) or any(sign in message for sign in _NO_MEMORY):
        return 1, f"There is not enough memory. {message}"
    if isinstance(error, RecursionError):
        return 2, "The input is nested too deeply, or chains too many terms."
    if isinstance(error, OverflowError):
        return 2, f"A number is too large: {message}."
    is_full = "No usable temporary directory" in message  # Python calls that a missing file.
    if isinstance(error, _BAD_INPUT) and not is_full:
        return 2, message
    if isinstance(error, ArithmeticError | OSError):
        return 3 if isinstance(error, ArithmeticError) else 1, message
    return 1, f"Unexpected {type(error).__name__}: {message}"


def print_diagnostic(message: str) -> None:
    """Print one line on standard error, with no character that could control a terminal."""
    line = "".join(filter(str.isprintable, " ".join(message.split())))
    if len(line) > _LONGEST:
        line = f"{line[: _LONGEST // 2]} … {line[-_LONGEST // 2 :]}"
    with contextlib.suppress(OSError):
        print(line, file=sys.stderr)


def exit_at_once(code: int) -> None:
    """Flush the output and end the process. Python's own exit can crash while XLA compiles."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        with contextlib.suppress(OSError):
            stream.flush()
    os._exit(code)
