"""Find the program that serves a call, from its arguments and what their functions trace to."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

import jax
from jax.core import eval_jaxpr

from gamp_jax._backend.program_cache import ProgramCache
from gamp_jax._backend.tracing.outlines import Outline, split
from gamp_jax._backend.tracing.recording import (
    Opaque,
    current_recorder,
    is_stand_in,
    record,
    restored,
    traced_call,
    with_stand_ins,
)
from gamp_jax._backend.tracing.traces import Trace, trace
from gamp_jax._backend.user_code import is_users
from gamp_jax._utils import checks


class Program:
    """A function of flat arrays that returns an outline and arrays, with its compiled forms."""

    def __init__(self, name: str, run: Callable[[list[Any]], tuple[Any, list[Any]]]) -> None:
        self._name, self._run, self._jitted = name, run, {}

    def jitted(self, options: dict[str, Any]) -> Any:
        """Return the function under `jax.jit`. Its machine code is freed with this object."""
        if (key := tuple(options.items())) not in self._jitted:
            run = self._run

            def function(*inputs: Any) -> Any:
                return run(list(inputs))

            function.__name__ = self._name
            self._jitted.setdefault(key, jax.jit(function, compiler_options=options or None))
        return self._jitted[key]


class Call(NamedTuple):
    """A program, with all that it needs beside the arrays among the arguments."""

    program: Program
    constants: list[Any]
    result: Outline | None = None
    """The outline of the result, if the program does not return it."""
    functions: list[Any] | None = None
    """The function objects for which the result may hold stand-ins."""

    def finished(self, outline: Outline | None, arrays: list[Any]) -> Any:
        """Return the result of the call, from what its program returned."""
        result = (self.result or outline).filled(arrays)  # pyright: ignore[reportOptionalMemberAccess]
        return result if self.functions is None else restored(result, self.functions)


_programs = ProgramCache()
_recorded_calls = ProgramCache()
"""The calls to users' code that each program made when it was last traced, or `Opaque`."""
_held: ContextVar[dict[Hashable, Any] | None] = ContextVar("held", default=None)


@contextmanager
def functions_held() -> Iterator[None]:
    """Within this block each program looks at users' code once, as a long loop of calls should."""
    token = _held.set({})
    try:
        yield
    finally:
        _held.reset(token)


def resolve(
    function: Callable[..., Any], arguments: tuple[Any, ...], needs_safe_sums: bool
) -> tuple[Call, list[Any]]:
    """Return what computes `function(*arguments)`, and the arrays among the `arguments`."""
    recorder = current_recorder()
    is_special = is_users if recorder is None else lambda x: is_users(x) or is_stand_in(x)
    leaves, structure = jax.tree.flatten(arguments, is_special)
    if not any(map(is_special, leaves)):
        outline, arrays = Outline.of(leaves, structure)
        make = partial(_plain, function, outline)
        return Call(_programs.get_or_make((function, outline), make), []), arrays
    if recorder is not None:
        if any(map(is_users, leaves)):
            raise Opaque
        outline, arrays = split(arguments)
        program = recorder.nested.setdefault((function, outline), _plain(function, outline))
        return Call(program, []), arrays
    hidden, functions = with_stand_ins(arguments)
    outline, arrays = split(hidden)
    held, key = _held.get(), (function, outline, needs_safe_sums, *jax.config.values.values())
    if held is not None and (call := held.get((key, *map(id, functions)))):
        return call[0], arrays
    call = _by_its_calls(key, function, outline, functions, needs_safe_sums)
    call = call or _by_its_whole_trace(function, split(arguments)[0], needs_safe_sums)
    if held is not None and not checks.is_traced(call.constants):
        held[key, *map(id, functions)] = call, functions  # While they live, their ids are theirs.
    return call, arrays


def _plain(function: Callable[..., Any], outline: Outline) -> Program:
    return Program(_name(function), lambda arrays: split(function(*outline.filled(arrays))))


def _by_its_calls(
    key: Hashable,
    function: Callable[..., Any],
    outline: Outline,
    functions: list[Any],
    needs_safe_sums: bool,
) -> Call | None:
    """Return the call if only the users' code needs tracing again, and otherwise None."""

    def found(calls: dict[Outline, tuple[Trace, list[Any]]]) -> tuple[Hashable, list[Any]]:
        traces = tuple((call, each.key, each.result) for call, (each, _) in calls.items())
        return (key, traces), [value for _, values in calls.values() for value in values]

    if (known := _recorded_calls.get(key)) is Opaque:
        return None
    if known is not None:
        # A function that fails on these arguments fails again below, where its error is explained.
        with suppress(Exception):
            whole_key, constants = found({call: traced_call(call, functions) for call in known})
            if program := _programs.get(whole_key):
                return Call(program, constants, None, functions)
    try:
        whole, own_constants, calls = record(function, outline, functions, needs_safe_sums)
    except Opaque:
        _recorded_calls.put(key, Opaque)
        return None
    _recorded_calls.put(key, tuple(calls))
    whole_key, constants = found(calls)
    count = len(constants)

    def run(inputs: list[Any]) -> tuple[Outline, list[Any]]:
        return whole.result, whole.evaluate([*inputs[:count], *own_constants, *inputs[count:]])

    program = _programs.get_or_make(whole_key, partial(Program, _name(function), run))
    return Call(program, constants, None, functions)


def _by_its_whole_trace(
    function: Callable[..., Any], outline: Outline, needs_safe_sums: bool
) -> Call:
    """Return the call from a new trace of all of `function`, which is slow but always right."""
    whole, constants = trace(function, outline)

    def make() -> Program:
        jaxpr = (whole.with_safe_sums() if needs_safe_sums else whole).jaxpr
        return Program(_name(function), lambda inputs: (None, eval_jaxpr(jaxpr, (), *inputs)))

    return Call(_programs.get_or_make((whole.key, needs_safe_sums), make), constants, whole.result)


def _name(function: Callable[..., Any]) -> str:
    return getattr(function, "__name__", type(function).__name__)
