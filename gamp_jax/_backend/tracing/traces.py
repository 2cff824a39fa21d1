"""A function as a jaxpr whose constants are arguments."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray, eval_context, eval_jaxpr
from jax.extend import core
from jaxtyping import Array, PyTree

from gamp_jax._backend.tracing.keys import jaxpr_key
from gamp_jax._backend.tracing.outlines import Outline, split


def is_transforming() -> bool:
    """Return whether the caller runs inside a `jit`, `vmap`, `grad` or the like."""
    current = core.get_opaque_trace_state()
    with eval_context():
        return current != core.get_opaque_trace_state()


@dataclass(frozen=True, eq=False)
class Trace:
    """A `Trace` holds what a function computes from arguments of one outline."""

    jaxpr: core.Jaxpr
    """The jaxpr takes the function's constants first, and then the arrays among its arguments."""
    result: Outline

    @cached_property
    def key(self) -> Hashable:
        """Return a value that is equal for two traces only if they compute the same arrays."""
        return jaxpr_key(self.jaxpr)

    def evaluate(self, inputs: Sequence[Array]) -> list[Array]:
        """Return the arrays of the result, from the constants and the arrays of the arguments."""
        return eval_jaxpr(self.jaxpr, (), *inputs)

    def with_safe_sums(self) -> "Trace":
        """Return this trace, with no sum that XLA could fuse with the broadcast before it.

        On several CPU threads YNNPACK's sum of a broadcast array is silently wrong, in jax 0.10.2
        and 0.11.2. A compiler option avoids that, but JAX takes none under a user's transform.
        """
        return replace(self, jaxpr=_with_safe_sums(self.jaxpr))


def trace(
    function: Callable[..., PyTree], arguments: Outline, lifts_numbers: bool = True
) -> tuple[Trace, list[Array]]:
    """Trace `function` as it is now, and return the trace with the values of its constants.

    The constants are the arrays that it reads from outside its `arguments`. With `lifts_numbers`
    its floats are constants too, so that a new value leaves the trace as it is.
    """
    results = []

    def fresh(*arrays: Array) -> list[Array]:  # JAX would remember a function that it has seen.
        outline, outputs = split(function(*arguments.filled(arrays)))
        results.append(outline)
        return outputs

    closed = jax.make_jaxpr(fresh)(*(slot.abstract() for slot in arguments.slots()))
    jaxpr, constants = closed.jaxpr, list(closed.consts)
    names = list(jaxpr.constvars)

    def lifted(atom: core.Var | core.Literal) -> core.Var | core.Literal:
        if not (lifts_numbers and isinstance(atom, core.Literal)):
            return atom
        if not jnp.issubdtype(atom.aval.dtype, jnp.inexact):  # pyright: ignore[reportAttributeAccessIssue]
            return atom
        constants.append(atom.val)
        names.append(core.Var(atom.aval))
        return names[-1]

    equations = [each.replace(invars=list(map(lifted, each.invars))) for each in jaxpr.eqns]
    outputs = list(map(lifted, jaxpr.outvars))
    inputs = [*names, *jaxpr.invars]
    jaxpr = jaxpr.replace(constvars=[], invars=inputs, eqns=equations, outvars=outputs)
    return Trace(jaxpr, results[0]), constants


def _with_safe_sums(jaxpr: core.Jaxpr) -> core.Jaxpr:
    """Return `jaxpr` with `_held_apart` before each sum of floats, in nested jaxprs too."""

    def within(value: object) -> object:
        if isinstance(value, core.ClosedJaxpr):
            return value.replace(jaxpr=_with_safe_sums(value.jaxpr))
        if isinstance(value, core.Jaxpr):
            return _with_safe_sums(value)
        return tuple(map(within, value)) if type(value) is tuple else value

    equations = []
    for equation in jaxpr.eqns:
        summed = equation.invars[0].aval if equation.primitive.name == "reduce_sum" else None
        if isinstance(summed, ShapedArray) and jnp.issubdtype(summed.dtype, jnp.floating):
            for step in jax.make_jaxpr(_held_apart)(summed).eqns:
                step = step.replace(invars=equation.invars, outvars=[core.Var(summed)])
                equations.append(step)
                equation = equation.replace(invars=step.outvars)
        parameters = {name: within(value) for name, value in equation.params.items()}
        equations.append(equation.replace(params=parameters))
    return jaxpr.replace(eqns=equations)


def _held_apart(values: jax.Array) -> jax.Array:
    """Return `values` through an operation that changes nothing, and that YNNPACK cannot fuse.

    The barrier alone is removed before fusions are formed. It keeps that operation in its place.
    """
    bits = jnp.finfo(values.dtype)
    return lax.reduce_precision(lax.optimization_barrier(values), bits.nexp, bits.nmant)
