"""Users' own functions, as arguments of compiled programs."""

import contextlib
import inspect
import numbers
from collections.abc import Hashable
from types import FunctionType
from typing import Any

import jax
import numpy as np
from jax.tree_util import Partial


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
    found: list[Hashable] = []
    seen: set[int] = set()

    def visit(tree: Any, is_inside: bool) -> None:
        try:
            leaves = jax.tree.leaves(tree, is_leaf=lambda x: isinstance(x, Partial))
        except ValueError:  # A dictionary whose keys cannot be sorted.
            return
        for leaf in leaves:
            if isinstance(leaf, Partial):
                visit([leaf.func, leaf.args, leaf.keywords], is_inside)
            elif isinstance(leaf, FunctionType):
                if id(leaf) not in seen and is_users(leaf):
                    seen.add(id(leaf))
                    found.append(_Same(leaf))
                    visit(outer_values(leaf), True)
            elif is_inside and isinstance(leaf, numbers.Number | str):
                found.append(repr(leaf))
            elif is_inside and isinstance(leaf, np.ndarray) and leaf.nbytes < 2**20:
                found.append(hash(leaf.tobytes()))
            elif is_inside and isinstance(leaf, np.ndarray | jax.Array):
                found.append(_Same(leaf))

    visit(tree, False)
    return tuple(found)


def is_users(function: FunctionType) -> bool:
    package = (function.__module__ or "").partition(".")[0]
    return package not in ("gamp_jax", "jax", "equinox", "numpy", "scipy")


def outer_values(function: FunctionType) -> list[Any]:
    """What `function` reads from its closure and its module."""
    names, codes = [], [function.__code__]
    for code in codes:
        names += code.co_names
        codes += [constant for constant in code.co_consts if inspect.iscode(constant)]
    cells = []
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # Not assigned yet.
            cells.append(cell.cell_contents)
    return cells + [function.__globals__[name] for name in names if name in function.__globals__]
