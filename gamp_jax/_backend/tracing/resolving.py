"""Find the program that serves a call, from its arguments and what their functions trace to."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import NamedTuple

import jax
from jax.core import eval_jaxpr
from jaxtyping import Array, PyTree

from gamp_jax._backend.compiler_options import CompilerOptions
from gamp_jax._backend.program_cache import ProgramCache
from gamp_jax._backend.tracing.outlines import Outline, split
from gamp_jax._backend.tracing.recording import (
    Opaque,
    RecordedCalls,
    UsersFunctions,
    current_recorder,
    is_stand_in,
    record,
    restored,
    traced_call,
    with_stand_ins,
)
from gamp_jax._backend.tracing.traces import trace
from gamp_jax._backend.user_code import is_users
from gamp_jax._utils import checks


class Program:
    """A `Program` holds a function from flat arrays to an outline and arrays.

    It also holds that function's compiled forms, one for each set of compiler options.
    """

    def __init__(
        self, name: str, run: Callable[[list[Array]], tuple[Outline | None, list[Array]]]
    ) -> None:
        self._name, self._run, self._jitted = name, run, {}

    def jitted(self, options: CompilerOptions) -> jax.stages.Wrapped:
        """Return the function under `jax.jit`. Its machine code is freed with this object."""
        if (key := tuple(options.items())) not in self._jitted:
            run = self._run

            def function(*inputs: Array) -> tuple[Outline | None, list[Array]]:
                return run(list(inputs))

            function.__name__ = self._name
            self._jitted.setdefault(key, jax.jit(function, compiler_options=options or None))
        return self._jitted[key]


class Call(NamedTuple):
    """A `Call` holds a program, and all that it needs beside the arrays among the arguments."""

    program: Program
    constants: list[Array]
    result: Outline | None = None
    """This is the outline of the result, if the program does not return it."""
    functions: UsersFunctions | None = None
    """The result may hold stand-ins for these functions of the user's."""

    def finished(self, outline: Outline | None, arrays: list[Array]) -> PyTree:
        """Return the result of the call, from what its program returned."""
        outline = self.result or outline
        assert outline is not None
        result = outline.filled(arrays)
        return result if self.functions is None else restored(result, self.functions)


_programs = ProgramCache[Program]()
"""This is the cache of every program that the process has compiled and still keeps."""
_recorded_calls = ProgramCache[tuple[Outline, ...] | type[Opaque]]()
"""This holds the calls to users' code that each program made when last traced, or `Opaque`."""
_held: ContextVar[dict[Hashable, tuple[Call, UsersFunctions]] | None] = ContextVar(
    "held", default=None
)
"""Within `users_code_traced_once`, this holds the calls that have been resolved."""


@contextmanager
def users_code_traced_once() -> Iterator[None]:
    """Trace users' code only once for each program within this block.

    That saves time in a long loop of calls, during which the users' code must not change.
    """
    token = _held.set({})
    try:
        yield
    finally:
        _held.reset(token)


def resolve(
    function: Callable[..., PyTree], arguments: tuple[PyTree, ...], needs_safe_sums: bool
) -> tuple[Call, list[Array]]:
    """Return the `Call` that computes `function(*arguments)`, and the arguments' arrays.

    With `needs_safe_sums`, the sums in users' code are rewritten by `Trace.with_safe_sums`.
    """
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


def _plain(function: Callable[..., PyTree], outline: Outline) -> Program:
    """Return the program of a `function` whose arguments hold no code that must be traced anew."""
    return Program(_name(function), lambda arrays: split(function(*outline.filled(arrays))))


def _by_its_calls(
    key: Hashable,
    function: Callable[..., PyTree],
    outline: Outline,
    functions: UsersFunctions,
    needs_safe_sums: bool,
) -> Call | None:
    """Return the `Call` whose program is keyed by the traces of its calls to users' code.

    The whole `function` is traced only if those are new. Return None if they cannot be traced by
    themselves.
    """

    def found(calls: RecordedCalls) -> tuple[Hashable, list[Array]]:
        traces = tuple((call, each.key, each.result) for call, (each, _) in calls.items())
        return (key, traces), [value for _, values in calls.values() for value in values]

    if (known := _recorded_calls.get(key)) is Opaque:
        return None
    if isinstance(known, tuple):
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

    def run(inputs: list[Array]) -> tuple[Outline, list[Array]]:
        return whole.result, whole.evaluate([*inputs[:count], *own_constants, *inputs[count:]])

    program = _programs.get_or_make(whole_key, partial(Program, _name(function), run))
    return Call(program, constants, None, functions)


def _by_its_whole_trace(
    function: Callable[..., PyTree], outline: Outline, needs_safe_sums: bool
) -> Call:
    """Return the call from a new trace of all of `function`, which is slow but always right."""
    whole, constants = trace(function, outline)

    def make() -> Program:
        jaxpr = (whole.with_safe_sums() if needs_safe_sums else whole).jaxpr
        return Program(_name(function), lambda inputs: (None, eval_jaxpr(jaxpr, (), *inputs)))

    return Call(_programs.get_or_make((whole.key, needs_safe_sums), make), constants, whole.result)


def _name(function: Callable[..., PyTree]) -> str:
    """Return the name under which JAX's logs and profiles show the function's program."""
    return getattr(function, "__name__", type(function).__name__)
