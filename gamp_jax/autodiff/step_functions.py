"""Find the results of a user's `record` or `summary` that are step functions of the rows.

Autodiff gives such a result no gradient from the rows that cross a step, so it needs differences. A
name in the jaxpr, which changes no value, carries the finding out to the entry point.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from enum import IntEnum
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.extend import core

from gamp_jax._utils.jaxprs import all_equations

Tree = TypeVar("Tree")
KeyPath = tuple[Hashable, ...]
"""A `KeyPath` leads to a leaf of a pytree, as `jax.tree.leaves_with_path` gives it."""

_STEPS = {"lt", "le", "gt", "ge", "sign", "floor", "ceil", "round", "rem", "argmax", "argmin"}
"""The results of these primitives jump as their inputs move."""


class _Mark(str):
    """A `_Mark` is the name of a step function in a jaxpr, and holds the path of that leaf."""

    path: KeyPath

    @classmethod
    def at(cls, path: KeyPath) -> "_Mark":
        """Return the mark for the leaf at this `path` within a record or a summary."""
        mark = cls(f"step function at {jax.tree_util.keystr(path)}")
        mark.path = path
        return mark


class _Dependence(IntEnum):
    """A `_Dependence` says how a value changes as the floats from which it is computed move."""

    CONSTANT = 0
    SMOOTH = 1
    EQUALITY = 2
    """The value tests for equality, as a guard against 0 or NaN does. Counting those is a step."""
    STEPS = 3


def with_steps_marked(function: Callable[[], Tree]) -> Tree:
    """Return the result of `function`, with each leaf that is a step function marked.

    The marks change no value, and `marked_steps` finds them in the jaxpr of the whole run.
    """
    closed, shapes = jax.make_jaxpr(function, return_shape=True)()
    dependences = _dependences(
        closed.jaxpr, [], [_dependence_by_dtype(v) for v in closed.jaxpr.constvars]
    )
    paths = [path for path, _ in jax.tree.leaves_with_path(shapes)]
    leaves = [
        checkpoint_name(leaf, _Mark.at(path)) if dependence is _Dependence.STEPS else leaf
        for leaf, path, dependence in zip(
            core.jaxpr_as_fun(closed)(), paths, dependences, strict=True
        )
    ]
    return jax.tree.unflatten(jax.tree.structure(shapes), leaves)


def marked_steps(jaxpr: core.Jaxpr) -> Iterator[KeyPath]:
    """Yield the path, within its record or summary, of each leaf that was marked."""
    for equation in all_equations(jaxpr):
        if isinstance(mark := equation.params.get("name"), _Mark):
            yield mark.path


def _dependence_by_dtype(variable: core.Var | core.Literal) -> _Dependence:
    """Return `SMOOTH` for a variable of floats, and `CONSTANT` for any other."""
    return _Dependence(jnp.issubdtype(_dtype_of(variable), jnp.inexact))


def _dtype_of(variable: core.Var | core.Literal) -> np.dtype:
    """Return the dtype of an array in a jaxpr."""
    return variable.aval.dtype  # pyright: ignore[reportAttributeAccessIssue]


def _dependences(
    jaxpr: core.Jaxpr, inputs: Sequence[_Dependence], constants: Sequence[_Dependence] = ()
) -> list[_Dependence]:
    """Return the dependence of each output of `jaxpr`, from those of its inputs and constants."""
    known = dict(zip(map(id, jaxpr.invars), inputs, strict=True))
    known |= dict(zip(map(id, jaxpr.constvars), constants, strict=False))
    for equation in jaxpr.eqns:
        given = [known.get(id(variable), _Dependence.CONSTANT) for variable in equation.invars]
        found = _of_equation(equation, given) if any(given) else []
        known |= dict(zip(map(id, equation.outvars), found, strict=False))
    return [known.get(id(variable), _Dependence.CONSTANT) for variable in jaxpr.outvars]


def _of_equation(equation: core.JaxprEqn, given: list[_Dependence]) -> list[_Dependence]:
    """Return the dependence of each output of one operation, `given` those of its inputs."""
    name, dependence = equation.primitive.name, max(given)
    inners = list(core.jaxprs_in_params(equation.params))
    if name in ("jit", "pjit"):
        return _dependences(inners[0], given)
    if name in ("scan", "while", "cond"):
        within = (
            m for j in inners for m in _dependences(j, [_dependence_by_dtype(v) for v in j.invars])
        )
        dependence = (
            _Dependence.STEPS if _Dependence.STEPS in (dependence, *within) else _Dependence.SMOOTH
        )
    elif name in _STEPS:
        dependence = _Dependence.STEPS
    elif name in ("eq", "ne", "is_finite"):
        dependence = max(dependence, _Dependence.EQUALITY)
    elif name == "select_n" and given[0] is _Dependence.EQUALITY:
        dependence = max(given[1:]) or _Dependence.STEPS
    elif name == "convert_element_type" and _dtype_of(equation.outvars[0]) != np.bool_:
        is_rounded = _dependence_by_dtype(equation.invars[0]) > _dependence_by_dtype(
            equation.outvars[0]
        )
        dependence = (
            _Dependence.STEPS if is_rounded or dependence is _Dependence.EQUALITY else dependence
        )
    return [dependence] * len(equation.outvars)
