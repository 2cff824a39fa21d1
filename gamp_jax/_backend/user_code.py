"""Tell users' own code from the library's, among the arguments of a compiled program."""

from functools import cache, partial
from types import MethodType
from typing import TypeVar, cast

import equinox as eqx
import jax
from jax.tree_util import Partial
from jaxtyping import PyTree

Value = TypeVar("Value")


def as_pytree(value: Value) -> Value:
    """Wrap a plain function, so that it can pass through `jax.jit` inside a model.

    The wrapper is called as the function is. Any other value is returned unchanged.
    """
    is_plain = callable(value) and jax.tree_util.all_leaves([value])
    return cast(Value, Partial(value)) if is_plain else value


def is_library(value: object) -> bool:
    """Return whether a function or a class, or an object's class, is defined in this library."""
    return (getattr(value, "__module__", None) or "").partition(".")[0] == "gamp_jax"


@cache
def extends_library(kind: type) -> bool:
    """Return whether `kind` is a user's subclass of one of the library's Modules."""
    is_module = issubclass(kind, eqx.Module)
    return is_module and not is_library(kind) and any(map(is_library, kind.__mro__))


def is_users(node: object) -> bool:
    """Return whether a node of a pytree is code from outside the library.

    Such code may read anything, so only a new trace shows what it computes now.
    """
    if not callable(node):
        return extends_library(type(node))
    if isinstance(node, partial):
        hidden = () if isinstance(node, Partial) else (node.args, node.keywords)
        return holds_users_code([node.func, hidden])
    if isinstance(node, MethodType):
        return is_users(node.__func__) or is_users(node.__self__)
    if isinstance(node, type):
        return extends_library(node)
    return not is_library(node)


def holds_users_code(tree: PyTree) -> bool:
    """Return whether any node of `tree` is a function or a subclass from outside the library."""
    return any(map(is_users, jax.tree.leaves(tree, is_users)))
