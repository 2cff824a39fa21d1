"""Record each call that a program makes to users' code, so that it can be checked in a moment.

Tracing a whole program takes a second, and one call of a denoiser a millisecond. So the program is
traced once, with stand-ins for the users' code, which note each call and take its constants as
arguments. Later only those calls are traced again. If they come out the same, so would the program.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import repeat
from typing import Any, NamedTuple, NoReturn

import equinox as eqx
import jax
from jax.core import ShapedArray
from jax.extend import core
from jax.tree_util import Partial
from jaxtyping import Array, PyTree

from gamp_jax._backend.tracing.outlines import Outline, split
from gamp_jax._backend.tracing.traces import Trace, trace
from gamp_jax._backend.user_code import extends_library, holds_users_code, is_library, is_users

UsersFunctions = list[Callable[..., PyTree]]
"""These are the function objects that were taken out of a tree, in the order of their holes."""
RecordedCalls = dict[Outline, tuple[Trace, list[Array]]]
"""Each call to users' code is known by its outline, and has a trace and that trace's constants."""


class Opaque(Exception):
    """Functions pass to or from users' code, so its calls cannot be traced by themselves."""


@dataclasses.dataclass(frozen=True)
class _Hole:
    """A `_Hole` takes the place of a user's function object, which is no part of a key.

    Its `repr` enters the labels that checkpoints store, so its name and its field must stay.
    """

    index: int

    def __call__(self, *_: object, **__: object) -> NoReturn:
        raise Opaque


class _Function(eqx.Module):
    """A `_Function` stands in for a function or a callable pytree of the user's.

    Its field's name enters the labels that checkpoints store, and so must stay.
    """

    function: PyTree

    def __call__(self, *args: PyTree, **kwargs: PyTree) -> PyTree:
        return _recorded(self, None, args, kwargs)


_originals: dict[type, type] = {}
"""This maps each stand-in class to the user's class for which it stands."""


@functools.cache
def _stand_in_class(kind: type, members: tuple[tuple[str, bool], ...]) -> type:
    """Return a subclass of the user's `kind` that records each use of its own `members`."""

    def forwarding(name: str, is_method: bool) -> Callable[..., PyTree] | property:
        if is_method:
            return lambda self, *args, **kwargs: _recorded(self, name, args, kwargs)
        return property(lambda self: _recorded(self, name, None, {}))

    body = {name: forwarding(name, is_method) for name, is_method in members}
    stand_in = type(kind)(kind.__name__, (kind,), body | {"__module__": __name__})
    _originals[stand_in] = kind
    return stand_in


def _own_members(kind: type[eqx.Module]) -> tuple[tuple[str, bool], ...]:
    """Return the names that the user's classes define, and whether each is a method."""
    fields = {field.name for field in dataclasses.fields(kind)}
    own = [base for base in kind.__mro__ if base not in eqx.Module.__mro__ and not is_library(base)]
    names = {name for base in own for name in vars(base)} - fields
    return tuple(
        (name, callable(getattr(kind, name, None)))
        for name in sorted(names)
        if name == "__call__" or not name.startswith(("__", "_abc"))
    )


def is_stand_in(node: object) -> bool:
    """Return whether a node of a pytree was put there by `with_stand_ins`."""
    return type(node) in (_Function, _Hole) or type(node) in _originals


def _map_children(function: Callable[[PyTree], PyTree], node: PyTree) -> PyTree:
    """Return a node of a pytree with `function` applied to each of its direct children."""
    return jax.tree.map(function, node, is_leaf=lambda child: child is not node)


def _recast(node: PyTree, kind: type) -> PyTree:
    """Return a shallow copy of `node` whose class is `kind`, without calling `__init__`."""
    copy = object.__new__(kind)
    vars(copy).update(vars(node))
    return copy


def with_stand_ins(tree: PyTree) -> tuple[PyTree, UsersFunctions]:
    """Return `tree` with stand-ins for the users' code, and the function objects taken from it."""
    functions: UsersFunctions = []

    def hole(function: Callable[..., PyTree]) -> _Hole:
        functions.append(function)
        return _Hole(len(functions) - 1)

    def replaced(node: PyTree) -> PyTree:
        if not is_users(node):  # An object that cannot be hashed is hidden as a function is.
            return (
                node if eqx.is_array(node) or isinstance(node, Hashable) else _Function(hole(node))
            )
        if isinstance(node, Partial):
            return _Function(Partial(hole(node.func), *within(node.args), **within(node.keywords)))
        if jax.tree_util.all_leaves([node]):
            return _Function(hole(node))
        node, kind = _map_children(within, node), type(node)
        if extends_library(kind):
            return _recast(node, _stand_in_class(kind, _own_members(kind)))
        return _Function(node)

    def within(tree: PyTree) -> PyTree:
        return jax.tree.map(replaced, tree, is_leaf=is_users)

    return within(tree), functions


def restored(tree: PyTree, functions: UsersFunctions) -> PyTree:
    """Return `tree` with the users' code in place of its stand-ins."""

    def original(node: PyTree) -> PyTree:
        if type(node) in _originals:
            return _recast(_map_children(within, node), _originals[type(node)])
        if type(node) is not _Function:
            return node
        if type(inner := node.function) is _Hole:
            return functions[inner.index]
        if isinstance(inner, Partial) and isinstance(hole := inner.func, _Hole):
            function = functions[hole.index]
            return Partial(function, *within(inner.args), **within(inner.keywords))
        return within(inner)

    def within(tree: PyTree) -> PyTree:
        return jax.tree.map(original, tree, is_leaf=is_stand_in)

    return within(tree)


def traced_call(call: Outline, functions: UsersFunctions) -> tuple[Trace, list[Array]]:
    """Trace one recorded `call` of users' code as that code is now.

    Return the trace and the values of its constants.
    """

    def run(*parts: PyTree) -> PyTree:
        owner, name, args, kwargs, is_wide = restored(parts, functions)
        with jax.enable_x64(is_wide):
            member = owner if name is None else getattr(owner, name)
            return member if args is None else member(*args, **kwargs)

    with _recording_in(None):
        return trace(run, call)


class Recording(NamedTuple):
    """A `Recording` holds a whole program, and the calls to users' code on which it depends."""

    program: Trace
    """The program takes each call's constants, then `own_constants`, then the arguments' arrays."""
    own_constants: list[Array]
    calls: RecordedCalls


_constant = core.Primitive("users_constant")
"""While a program is recorded, this primitive marks a value that will become its argument."""
_constant.def_abstract_eval(lambda *, index, kind: kind)


class Recorder:
    """A `Recorder` collects the calls to users' code while one program is traced."""

    def __init__(self, functions: UsersFunctions, needs_safe_sums: bool) -> None:
        self._functions, self._needs_safe_sums = functions, needs_safe_sums
        self.calls: RecordedCalls = {}
        self.constants: list[ShapedArray] = []
        """These are the abstract values of the constants of each call, in turn."""
        self.nested: dict[Hashable, PyTree] = {}
        """These programs within the recorded one hold stand-ins, and so serve no other."""
        self.outermost: Any = None
        self._ready: RecordedCalls = {}

    def call(self, *parts: PyTree) -> PyTree:
        """Return the result of one call to users' code, which is traced when it is first seen.

        The `parts` are the stand-in, the member's name, the arguments, the keywords and the 64-bit
        mode.
        """
        call, arrays = split(parts)
        if call not in self._ready:
            if _holds_functions(call):
                raise Opaque
            found, constants = self.calls[call] = traced_call(call, self._functions)
            if _holds_functions(found.result) or holds_users_code(found.result.filled(repeat(0))):
                raise Opaque
            marks = [
                self._marked(variable.aval) for variable in found.jaxpr.invars[: len(constants)]
            ]
            self._ready[call] = found.with_safe_sums() if self._needs_safe_sums else found, marks
        found, marks = self._ready[call]
        return found.result.filled(found.evaluate([*marks, *arrays]))

    def _marked(self, aval: object) -> Array:
        """Return a placeholder, in the outermost trace, for the next constant of users' code."""
        assert isinstance(aval, ShapedArray)
        self.constants.append(kind := ShapedArray(aval.shape, aval.dtype, aval.weak_type))
        with core.set_current_trace(self.outermost):
            return _constant.bind(index=len(self.constants) - 1, kind=kind)


_recorder: ContextVar[Recorder | None] = ContextVar("recorder", default=None)


def current_recorder() -> Recorder | None:
    """Return the recorder of the program that is being traced, or None if there is none."""
    return _recorder.get()


@contextmanager
def _recording_in(recorder: Recorder | None) -> Iterator[None]:
    """Make `recorder` the current one within the block."""
    token = _recorder.set(recorder)
    try:
        yield
    finally:
        _recorder.reset(token)


def _recorded(
    owner: PyTree, name: str | None, args: tuple[PyTree, ...] | None, kwargs: dict[str, PyTree]
) -> PyTree:
    """Use the member `name` of the stand-in `owner`, by way of the current recorder.

    With no `name` the owner itself is called. With no `args` the member is read, and not called.
    """
    if (recorder := current_recorder()) is None:
        raise RuntimeError("A user's function was called after its program had been traced.")
    return recorder.call(owner, name, args, kwargs, jax.enable_x64.value)


def record(
    function: Callable[..., PyTree],
    arguments: Outline,
    functions: UsersFunctions,
    needs_safe_sums: bool,
) -> Recording:
    """Trace `function` on `arguments` with stand-ins for `functions`. It may raise `Opaque`."""
    recorder = Recorder(functions, needs_safe_sums)

    def run(*args: PyTree) -> PyTree:
        with core.take_current_trace() as outermost:
            recorder.outermost = outermost
        with _recording_in(recorder):
            return function(*args)

    program, own_constants = trace(run, arguments, lifts_numbers=False)
    inputs, equations = [core.Var(kind) for kind in recorder.constants], []
    for equation in program.jaxpr.eqns:
        if equation.primitive is not _constant:
            equations.append(equation)
        elif not isinstance(equation.outvars[0], core.DropVar):
            inputs[equation.params["index"]] = equation.outvars[0]
    jaxpr = program.jaxpr.replace(invars=[*inputs, *program.jaxpr.invars], eqns=equations)
    calls, recorder.calls = recorder.calls, {}  # The program's derivative rules keep the recorder.
    return Recording(Trace(jaxpr, program.result), own_constants, calls)


def _holds_functions(outline: Outline) -> bool:
    """Return whether any leaf of `outline` is callable, other than a hole or a class."""
    return any(callable(x) and not isinstance(x, _Hole | type) for x in outline.leaves)
