"""This module reads from a function's jaxpr the places where it can change abruptly.

No grid finds a narrow spike on a wide slab from the function's values. But within the function
some intermediate value, such as x − c, passes through 0 at the spike, and does so slowly enough
for any grid to see. Such a value is called a switch here. Kinks and jumps have switches too.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.core import eval_jaxpr
from jax.extend import core
from jaxtyping import Array, ArrayLike

LogFunction = Callable[[Array, Array], Array]
"""Such a function maps `(y, x)` to a log-density, entry by entry. A prior's ignores y."""

_COMPARISONS = {"lt", "le", "gt", "ge"}
"""This set and the next three group JAX's primitives by the kind of switch that they make."""
_LOOKUPS = {"gather", "dynamic_slice"}
_PEAKS = {"square", "integer_pow", "pow", "exp", "exp2", "expm1", "cosh"}
_BENDS = {"log", "sqrt", "rsqrt", "cbrt", "tanh", "logistic", "erf", "erfc", "atan", "asinh"}
_TABLE_VISITS = 1000
"""The nodes visit every entry of a table up to this size, and this many of a longer one."""


class Switches(NamedTuple):
    """`Switches` holds a function's intermediate values, sorted by what they can cause.

    Each field is [count, *points].
    """

    jumps: Array
    """The function may jump where one of these is 0."""
    kinks: Array
    """The function's slope may jump where one of these is 0."""
    peaks: Array
    """The function may have a narrow peak where one of these is 0, or comes close to 0."""
    bends: Array
    """The function may turn sharply, or end, where one of these is 0."""
    phases: Array
    """These are arguments of periodic functions. Neighbouring nodes must be within 1 in them."""
    indices: Array
    """These are positions in tables. Neighbouring nodes must be within 1 in them too."""

    @property
    def rough(self) -> Array:
        """Return the switches at whose zeros the function has a jump or a kink."""
        return jnp.concatenate([self.jumps, self.kinks])

    @property
    def crossing(self) -> Array:
        """Return all the switches whose zeros matter: jumps, kinks, peaks and bends."""
        return jnp.concatenate([self.jumps, self.kinks, self.peaks, self.bends])


def with_switches(
    function: LogFunction, kinks: Sequence[Array | float], y: Array, x: Array
) -> tuple[Array, Switches]:
    """Return `function(y, x)` at each point of `x`, and the `Switches` that show where it changes.

    A switch is an intermediate value, such as the argument of `abs`, near whose zeros the function
    may jump or bend. Each of the `kinks` adds the switch x − kink.
    """

    def at_point(y: Array, x: Array) -> tuple[Array, Switches]:
        """Return the function's value and its switches at one point."""
        closed = jax.make_jaxpr(lambda y, x: function(y[None], x[None]))(y, x)
        found = defaultdict(list, kinks=[x[None] - kink for kink in kinks])
        for kind, value in _visit(closed.jaxpr, closed.consts, [y, x], [False, True]):
            found[kind].append(jnp.ravel(value).astype(x.dtype))
        parts = (jnp.concatenate([jnp.zeros(0, x.dtype), *found[k]]) for k in Switches._fields)
        (value,) = eval_jaxpr(closed.jaxpr, closed.consts, y, x)
        return jnp.reshape(value, ()).astype(x.dtype), Switches(*parts)

    for _ in range(x.ndim):
        at_point = jax.vmap(at_point, -1, -1)
    return at_point(jnp.broadcast_to(y, x.shape), x)


def _visit(
    jaxpr: core.Jaxpr,
    constants: Sequence[ArrayLike],
    inputs: Sequence[ArrayLike],
    moves: Sequence[bool],
) -> Iterator[tuple[str, Array]]:
    """Yield the kind and the value of each switch in `jaxpr`, evaluated at `inputs`.

    `moves` flags the inputs that depend on x, and only values that depend on those are switches.
    Loops are not entered.
    """
    moving = {id(variable) for variable, does in zip(jaxpr.invars, moves, strict=True) if does}
    equations, looked_up = [], set()
    for equation in jaxpr.eqns:
        if any(id(variable) in moving for variable in equation.invars):
            moving.update(map(id, equation.outvars))
            equations.append(equation)
    wanted = [variable for equation in equations for variable in equation.invars]
    values = iter(eval_jaxpr(jaxpr.replace(outvars=wanted), constants, *inputs))
    for equation in equations:
        operands = [next(values) for _ in equation.invars]
        moves, name = [id(v) in moving for v in equation.invars], equation.primitive.name
        if name in _LOOKUPS or any(id(variable) in looked_up for variable in equation.invars):
            looked_up.update(map(id, equation.outvars))
            if name == "mul":  # The factors of an interpolation start anew at each entry.
                continue
        if name == "cond":
            operands, moves = operands[1:], moves[1:]
        if name not in ("scan", "while"):
            for inner, inner_constants in _called(equation.params, len(operands)):
                yield from _visit(inner, inner_constants, operands, moves)
        yield from _of_primitive(name, operands, moves)


def _called(
    parameters: dict[str, Any], arity: int
) -> Iterator[tuple[core.Jaxpr, Sequence[ArrayLike]]]:
    """Yield the jaxprs that an equation applies to its operands, with their constants."""
    named = [parameters[name] for name in ("jaxpr", "call_jaxpr") if name in parameters]
    for inner in (*named, *parameters.get("branches", ())):
        jaxpr = getattr(inner, "jaxpr", inner)
        if len(jaxpr.invars) == arity:
            yield jaxpr, getattr(inner, "consts", ())


def _of_primitive(name: str, operands: list[Array], moves: list[bool]) -> list[tuple[str, Array]]:
    """Return the kind and the value of each switch that the primitive `name` makes of its operands.

    `moves` flags the operands that depend on x. The kinds are the field names of `Switches`.
    """
    if name in _LOOKUPS:
        stride = max(1, jnp.size(operands[0]) // _TABLE_VISITS)
        moving = [index for index, does in zip(operands[1:], moves[1:], strict=True) if does]
        return [("indices", index // stride) for index in moving]
    if not operands or not jnp.issubdtype(jnp.result_type(operands[0]), jnp.floating):
        return []
    first, last = operands[0], operands[-1]
    if name in _COMPARISONS or name in ("max", "min"):
        return [("jumps" if name in _COMPARISONS else "kinks", jax.lax.sub(first, last))]
    if name in _PEAKS or name in _BENDS:
        return [("peaks" if name in _PEAKS else "bends", first)] * moves[0]
    match name:
        case "sign":
            return [("jumps", first)]
        case "abs":
            return [("kinks", first), ("peaks", first)]
        case "clamp":
            return [("kinks", jax.lax.sub(operands[1], end)) for end in (first, last)]
        case "mul" if all(moves):
            return [("peaks", first), ("peaks", last)]
        case "div" if moves[1]:
            return [("bends", last)]
        case "log1p":
            return [("bends", 1 + first)]
        case "sin" | "cos" | "tan":
            return [("phases", first)]
        case "floor" | "ceil" | "round" | "rem":
            turns = jax.lax.div(first, last) if name == "rem" else first + (name == "round") / 2
            return [("jumps", jnp.sin(jnp.pi * turns)), ("phases", jnp.pi * turns)]
    return []
