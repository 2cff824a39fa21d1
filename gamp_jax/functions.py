"""Users' own functions, as arguments of compiled programs."""

import contextlib
import dataclasses
import inspect
import numbers
import sys
from argparse import Namespace
from collections.abc import Hashable, Iterator
from functools import partial
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax.tree_util import Partial

_LIBRARIES = frozenset(
    [
        "gamp_jax",
        "jax",
        "jaxlib",
        "jaxtyping",
        "equinox",
        "optax",
        "chex",
        "lineax",
        "numpy",
        "scipy",
        "pandas",
        "xarray",
        "sklearn",
        "matplotlib",
        "tqdm",
    ]
)


def as_pytree(value: Any) -> Any:
    """Wrap a plain function, so that it can pass through `jax.jit` inside a model."""
    return Partial(value) if callable(value) and jax.tree_util.all_leaves([value]) else value


class _Same:
    """Equal only for the same object, which it keeps alive so that its address is not reused."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value


def captured(tree: Any) -> tuple[Hashable, ...]:
    """The numbers and arrays that the functions in `tree` read from outside their arguments.

    Compilation bakes those in. As a static argument this makes a new value compile again, where
    otherwise a loop over a global parameter would silently repeat its first result.
    """

    def mark(value: Any) -> Hashable:
        if isinstance(value, np.ndarray) and value.nbytes < 2**20:
            return hash(value.tobytes())
        return (
            _Same(value)
            if isinstance(value, FunctionType | np.ndarray | jax.Array)
            else repr(value)
        )

    return tuple(mark(value) for value, is_hidden in reachable(tree) if is_hidden)


def reachable(root: Any) -> Iterator[tuple[Any, bool]]:
    """Every number, text, array, class of Module and user's function on which `root` depends.

    With each comes whether it is hidden from JAX: behind a function, or in a plain object.
    """
    seen: dict[int, Any] = {}

    def visit(value: Any, is_hidden: bool) -> Iterator[tuple[Any, bool]]:
        if isinstance(value, numbers.Number | str | np.ndarray | np.generic | jax.Array):
            yield value, is_hidden
        elif isinstance(value, dict):
            yield from visit(sorted(value.items(), key=lambda item: repr(item[0])), is_hidden)
        elif isinstance(value, list | tuple):
            for item in value:
                yield from visit(item, is_hidden)
        elif isinstance(value, partial):
            is_hidden |= not isinstance(value, Partial)
            yield from visit((value.func, value.args, value.keywords), is_hidden)
        elif isinstance(value, eqx.Module):
            yield type(value), is_hidden
            fields = {f.name: getattr(value, f.name, None) for f in dataclasses.fields(value)}
            yield from visit({name: x for name, x in fields.items() if x is not None}, is_hidden)
            yield from visit(_methods(type(value)), True)
        elif value is not None and id(value) not in seen:
            seen[id(value)] = value
            is_own = isinstance(value, FunctionType) and _is_users(
                value.__globals__.get("__name__")
            )
            yield value if is_own else str(getattr(value, "__name__", type(value).__name__)), True
            yield from visit(_outer_values(value) if is_own else _attributes(value), True)

    return visit(root, False)


def _is_users(module: str | None) -> bool:
    package = (module or "").partition(".")[0]
    return package not in _LIBRARIES and (
        package == "__main__" or package not in sys.stdlib_module_names
    )


def _methods(kind: type) -> list[Any]:
    """And the constants of a user's class, and of its bases."""
    own = [base for base in kind.__mro__ if _is_users(base.__module__)]
    return [
        getattr(member, "method", member)  # Equinox wraps methods.
        for base in own
        for name, member in vars(base).items()
        if name == "__call__" or not name.startswith(("__", "_abc"))
    ]


def _attributes(value: Any) -> list[Any]:
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, type):
        return _methods(value)
    if isinstance(value, SimpleNamespace | Namespace) or _is_users(type(value).__module__):
        slots = {name: getattr(value, name, None) for name in getattr(value, "__slots__", ())}
        return [getattr(value, "__dict__", slots), _methods(type(value))]
    return [] if isinstance(value, ModuleType) else [getattr(value, "__wrapped__", None)]


def _outer_values(function: FunctionType) -> list[Any]:
    """What `function` reads from its closure, its defaults, its module and the user's others."""
    names, codes = [], [function.__code__]
    for code in codes:
        names += code.co_names
        codes += [constant for constant in code.co_consts if inspect.iscode(constant)]
    values = [function.__defaults__, function.__kwdefaults__]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # Not assigned yet.
            values.append(cell.cell_contents)
    values += [function.__globals__[name] for name in names if name in function.__globals__]
    modules = [vars(x) for x in values if isinstance(x, ModuleType) and _is_users(x.__name__)]
    return values + [module[name] for module in modules for name in names if name in module]
