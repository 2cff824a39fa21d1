"""A `Rule` is an edge's nonlinearity, with what is declared about it or read from its jaxpr."""

from collections.abc import Callable, Iterable
from typing import Literal, get_args

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.extend import core
from jaxtyping import Array, PyTree

from gamp_jax._backend import as_pytree

Regularity = Literal["smooth", "continuous", "jumps"]

_JUMPS = {"sign", "floor", "ceil", "round", "rem", "atan2", "stop_gradient", "pure_callback"}
"""These primitives may be discontinuous, and so may any primitive with a discrete output."""
_POLES = {"div", "rsqrt", "pow", "integer_pow"}
"""These primitives may divide by their input, which can make a jump, as in x/|x|."""
_KINKS = {"abs", "max", "min", "clamp", "reduce_max", "reduce_min", "sort", "cummax", "cummin"}
"""These primitives are continuous, but their derivatives are not."""


class Rule(eqx.Module):
    """A `Rule` wraps a function with declarations that save work. A plain function makes none.

    Attributes:
        function: is an edge's nonlinearity `at -> message`, or a model's denoiser.
        rowwise: declares that each row of the output depends on that row of the input alone, apart
            from averages taken with `at.mean`. The Onsager trace then needs no random probe, and
            state evolution may weight its samples.
        regularity: is `"smooth"` if the derivative is continuous, `"continuous"` if the function
            is, and `"jumps"` if it is not. With the default, None, the library finds out.
        symmetric: declares that the Jacobian is symmetric, as for a posterior mean or a proximal
            step. With columns, a random estimate of its q×q trace is then made symmetric too.
    """

    function: Callable[..., Array] = eqx.field(converter=as_pytree)
    rowwise: bool = eqx.field(static=True, default=False)
    regularity: Regularity | None = eqx.field(static=True, default=None)
    symmetric: bool = eqx.field(static=True, default=False)

    def __check_init__(self) -> None:
        if not callable(self.function):
            raise TypeError(f"A Rule needs a function, not {self.function!r}.")
        if self.regularity not in (None, *get_args(Regularity)):
            raise ValueError(
                f"regularity must be one of {get_args(Regularity)}, not {self.regularity!r}."
            )


def as_rule(function: Rule | Callable[..., Array]) -> Rule:
    """Return a `Rule` as it is, and wrap a plain function in one that declares nothing."""
    return function if isinstance(function, Rule) else Rule(function)


def proven_regularity(function: Callable[[Array], Array], x: Array) -> Regularity | None:
    """Return the regularity of `function` that its primitives prove, or None if it may jump.

    Only the primitives that depend on the argument count. `x` gives that argument's shape and
    dtype.
    """
    jaxpr = jax.make_jaxpr(function)(x).jaxpr
    found = set(_irregularities(jaxpr, jaxpr.invars))
    return None if "jump" in found else "continuous" if "kink" in found else "smooth"


def reads(function: Callable[..., PyTree], *arguments: PyTree) -> bool:
    """Say whether any operation in the jaxpr of `function` takes one of the `arguments`."""
    jaxpr = jax.make_jaxpr(function)(*arguments).jaxpr
    used = [variable for equation in jaxpr.eqns for variable in equation.invars]
    return any(variable is argument for variable in used for argument in jaxpr.invars)


def _irregularities(jaxpr: core.Jaxpr, inputs: Iterable[core.Var]) -> Iterable[str]:
    """Yield "jump" or "kink" for each operation that depends on `inputs` and may have one."""
    moving = {id(variable) for variable in inputs}
    for equation in jaxpr.eqns:
        moves = [id(variable) in moving for variable in equation.invars]
        if not any(moves):
            continue
        moving.update(id(variable) for variable in equation.outvars)
        name = equation.primitive.name
        for inner in core.jaxprs_in_params(equation.params):
            yield from _irregularities(inner, inner.invars)
        discrete = any(not jnp.issubdtype(out.aval.dtype, jnp.inexact) for out in equation.outvars)  # pyright: ignore[reportAttributeAccessIssue]
        pole = name in _POLES and (moves[1] if name == "div" else equation.params.get("y", -1) < 0)
        if discrete or pole or name in _JUMPS:
            yield "jump"
        elif name in _KINKS:
            yield "kink"
