"""Finds the results of a user's `record` or `summary` that are step functions of the rows.

Autodiff gives such a result no gradient from the rows that cross a step, so it needs differences.
A name in the jaxpr, which changes no value, carries the finding out to the entry point.
"""

from collections.abc import Callable, Iterator, Sequence
from enum import IntEnum
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.extend import core

from gamp_jax._utils.jaxprs import all_equations

Tree = TypeVar("Tree")

_PREFIX = "step function at "
_STEPS = {"lt", "le", "gt", "ge", "sign", "floor", "ceil", "round", "rem", "argmax", "argmin"}


class _Motion(IntEnum):
    """How a value changes as the floats that it depends on move."""

    STILL = 0
    SMOOTH = 1
    EQUALITY = 2
    """It tests for equality, as a guard against 0 or NaN does. Counting such tests is a step."""
    STEPS = 3


def with_steps_marked(function: Callable[[], Tree]) -> Tree:
    """The result of `function`, with a name on each leaf that is a step function."""
    closed, shapes = jax.make_jaxpr(function, return_shape=True)()
    motions = _motions(closed.jaxpr, [], [_motion_of(v) for v in closed.jaxpr.constvars])
    paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(shapes)]
    leaves = [
        checkpoint_name(leaf, _PREFIX + path) if motion is _Motion.STEPS else leaf
        for leaf, path, motion in zip(core.jaxpr_as_fun(closed)(), paths, motions, strict=True)
    ]
    return jax.tree.unflatten(jax.tree.structure(shapes), leaves)


def marked_steps(jaxpr: core.Jaxpr) -> Iterator[str]:
    """Yield the path, within its record or summary, of each leaf that was marked."""
    for equation in all_equations(jaxpr):
        if equation.primitive.name == "name" and equation.params["name"].startswith(_PREFIX):
            yield equation.params["name"].removeprefix(_PREFIX)


def _motion_of(variable: Any) -> _Motion:
    return _Motion(jnp.issubdtype(variable.aval.dtype, jnp.inexact))


def _motions(
    jaxpr: core.Jaxpr, inputs: Sequence[_Motion], constants: Sequence[_Motion] = ()
) -> list[_Motion]:
    known = dict(zip(map(id, jaxpr.invars), inputs, strict=True))
    known |= dict(zip(map(id, jaxpr.constvars), constants, strict=False))
    for equation in jaxpr.eqns:
        given = [known.get(id(variable), _Motion.STILL) for variable in equation.invars]
        found = _of_equation(equation, given) if any(given) else []
        known |= dict(zip(map(id, equation.outvars), found, strict=False))
    return [known.get(id(variable), _Motion.STILL) for variable in jaxpr.outvars]


def _of_equation(equation: Any, given: list[_Motion]) -> list[_Motion]:
    name, motion = equation.primitive.name, max(given)
    inners = list(core.jaxprs_in_params(equation.params))
    if name in ("jit", "pjit"):
        return _motions(inners[0], given)
    if name in ("scan", "while", "cond"):
        within = (m for j in inners for m in _motions(j, [_motion_of(v) for v in j.invars]))
        motion = _Motion.STEPS if _Motion.STEPS in (motion, *within) else _Motion.SMOOTH
    elif name in _STEPS:
        motion = _Motion.STEPS
    elif name in ("eq", "ne", "is_finite"):
        motion = max(motion, _Motion.EQUALITY)
    elif name == "select_n" and given[0] is _Motion.EQUALITY:
        motion = max(given[1:]) or _Motion.STEPS
    elif name == "convert_element_type" and equation.outvars[0].aval.dtype != bool:
        is_rounded = _motion_of(equation.invars[0]) > _motion_of(equation.outvars[0])
        motion = _Motion.STEPS if is_rounded or motion is _Motion.EQUALITY else motion
    return [motion] * len(equation.outvars)
