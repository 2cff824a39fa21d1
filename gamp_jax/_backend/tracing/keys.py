"""A hashable key for a jaxpr, which also tells apart what its printed form does not."""

import hashlib
import os
import re
import weakref
from collections.abc import Hashable, Sequence
from functools import partial
from pathlib import Path
from types import CellType, CodeType, FunctionType

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import eval_jaxpr
from jax.extend import core
from jaxtyping import Array, PyTree

from gamp_jax._utils import checks

_LIBRARY = f"{Path(__file__).parents[2]}{os.sep}"
_ORDERS = 2
"""Custom rules count up to the second derivative: the Onsager term, and a gradient through it."""
_LABELS = {"name", "ctx_mesh"}
"""These parameters of a primitive do not change what it computes."""
_RULES = {"jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees"}
"""These parameters hold a custom derivative untraced. Its own trace stands for them."""
_DEPTH = 8
"""A parameter, such as a callback and its closure, is taken apart to this many levels."""

_nested_keys: weakref.WeakKeyDictionary[object, dict[int, Hashable]] = weakref.WeakKeyDictionary()


class _Same:
    """A `_Same` is a key that compares its value by identity.

    It keeps the value alive, so that the address is not reused.
    """

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value


class _Cell:
    """A `_Cell` is a key that compares a variable in a callback's closure by its present value."""

    def __init__(self, cell: CellType, orders: int, depth: int) -> None:
        self._cell, self._limits = cell, (orders, depth)

    def key(self) -> Hashable:
        """Return the key of the value that the variable has now."""
        return _parameter(_held_in(self._cell), *self._limits)

    def __hash__(self) -> int:
        return 0

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Cell) and self.key() == other.key()


def as_text(key: object) -> str:
    """Return a key as text that is the same in every process with these versions of the code."""
    if isinstance(key, _Cell):
        return as_text(key.key())
    if isinstance(key, tuple):
        return f"({', '.join(map(as_text, key))})"
    if isinstance(key, CodeType):
        return as_text((key.co_code, key.co_names, key.co_consts))
    if isinstance(key, frozenset):
        return as_text(tuple(sorted(map(as_text, key))))
    return re.sub(r" at 0x[0-9a-f]+", "", repr(key))


def jaxpr_key(jaxpr: core.Jaxpr, orders: int = _ORDERS) -> Hashable:
    """Return a key that covers nested jaxprs, their constants, and custom derivatives."""
    places: dict[core.Var, int] = {}

    def defined(variable: core.Var) -> Hashable:
        places[variable] = len(places)
        return variable.aval.str_short()

    def read(atom: core.Var | core.Literal) -> Hashable:
        return _contents(atom.val) if isinstance(atom, core.Literal) else places[atom]

    def step(equation: core.JaxprEqn) -> Hashable:
        parameters = tuple(
            (name, _parameter(value, orders, _DEPTH))
            for name, value in equation.params.items()
            if name not in _LABELS and name not in _RULES
        )
        rule = _rule(equation, orders) if orders and _RULES & equation.params.keys() else None
        variables = *map(read, equation.invars), *map(defined, equation.outvars)
        return equation.primitive, parameters, rule, variables

    inputs = tuple(map(defined, [*jaxpr.constvars, *jaxpr.invars]))
    return inputs, tuple(map(step, jaxpr.eqns)), tuple(map(read, jaxpr.outvars))


def _nested(value: core.Jaxpr | core.ClosedJaxpr, orders: int) -> Hashable:
    """Return the key of a jaxpr within another. JAX reuses most of them, and so their keys."""
    known = _nested_keys.setdefault(value, {})
    if orders not in known:
        constants = tuple(map(_contents, getattr(value, "consts", ())))
        jaxpr = value.jaxpr if isinstance(value, core.ClosedJaxpr) else value
        known[orders] = jaxpr_key(jaxpr, orders), constants
    return known[orders]


def _rule(equation: core.JaxprEqn, orders: int) -> Hashable:
    """Return the key of the derivative that a user's `custom_jvp` or `custom_vjp` defines."""
    primal = equation.params["call_jaxpr"].jaxpr
    if (primal.debug_info.func_filename or "").startswith(_LIBRARY):
        return None
    inputs: list[core.Var | core.Literal] = [core.Var(atom.aval) for atom in equation.invars]
    outputs = [core.Var(variable.aval) for variable in equation.outvars]
    alone = equation.replace(invars=inputs, outvars=outputs)
    jaxpr = primal.replace(constvars=[], invars=inputs, eqns=[alone], outvars=outputs)
    first = equation.params["num_consts"]

    def derivative(*values: Array) -> PyTree:
        moving = {i: x for i, x in enumerate(values) if i >= first and _is_float(x)}

        def function(moved: dict[int, Array]) -> list[Array]:
            found = eval_jaxpr(jaxpr, (), *(moved.get(i, x) for i, x in enumerate(values)))
            return list(filter(_is_float, found))

        if "jvp_jaxpr_fun" in equation.params:
            return jax.jvp(function, (moving,), (moving,))
        result, pull_back = jax.vjp(function, moving)
        return pull_back(result)

    try:
        return _nested(jax.make_jaxpr(derivative)(*(v.aval for v in inputs)), orders - 1)
    except Exception as error:  # A rule may refuse to be used. A run that needs it will say so.
        return type(error)


def _parameter(value: object, orders: int, depth: int) -> Hashable:
    """Return the key of a primitive's parameter, such as a jaxpr, a shape or a callback."""
    if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
        return _nested(value, orders)
    if isinstance(value, CellType):
        return _Cell(value, orders, depth)
    if depth and (parts := _parts(value)) is not None:
        return type(value), *(_parameter(part, orders, depth - 1) for part in parts)
    if depth == _DEPTH and isinstance(value, np.ndarray):
        return _contents(value)
    try:
        hash(value)
    except TypeError:
        return _Same(value)
    return type(value), value


def _parts(value: object) -> Sequence[object] | None:
    """Return the parts by which a tuple, a partial, a function or a callable of JAX is compared.

    A function's parts are its code, globals, defaults and closure. Any other value gives None.
    A callback runs when the program does, so one with the same code and cells serves as well.
    """
    if isinstance(value, tuple):
        return list(value)
    if isinstance(value, partial):
        return [value.func, value.args, *value.keywords.items()]
    is_jax = str(getattr(value, "__module__", "")).startswith(("jax.", "equinox."))
    if isinstance(value, FunctionType):
        cells, defaults = value.__closure__ or (), (value.__kwdefaults__ or {}).items()
        parts = [value.__code__, _Same(value.__globals__), value.__defaults__, *defaults]
        parts += map(_held_in, cells) if is_jax else cells
    elif is_jax and callable(value) and not isinstance(value, type):
        names = [*getattr(value, "__dict__", ()), *getattr(type(value), "__slots__", ())]
        parts = [getattr(value, name, None) for name in names if name != "__weakref__"]
    else:
        return None
    return (list(map(_frozen, parts)) or None) if is_jax else parts


def _frozen(value: object) -> object:
    """Return one of JAX's own containers as a tuple. Unlike a user's, it will not change."""
    if isinstance(value, dict):
        return tuple(value.items())
    return tuple(value) if isinstance(value, list) else value


def _held_in(cell: CellType) -> object:
    """Return the value of a closure's variable, or None if it has none yet."""
    try:
        return cell.cell_contents
    except ValueError:  # It is not assigned yet.
        return None


def _contents(value: Array | np.ndarray) -> Hashable:
    """Return a key for an array from its dtype, shape and bytes, or if traced its identity."""
    if checks.is_traced(value):
        return _Same(value)
    values = np.ascontiguousarray(jax.random.key_data(value) if checks.is_key(value) else value)
    return values.dtype, values.shape, hashlib.sha256(values.tobytes()).digest()


def _is_float(value: Array) -> bool:
    """Return whether an array holds real or complex floats."""
    return jnp.issubdtype(value.dtype, jnp.inexact)
