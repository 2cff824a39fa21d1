"""An edge's nonlinearity, what is declared about it, and what its jaxpr gives away."""

from collections.abc import Callable, Iterable
from typing import Any, Literal, get_args

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.extend import core
from jaxtyping import Array

from gamp_jax._backend import as_pytree

Regularity = Literal["smooth", "continuous", "jumps"]

# Any primitive with a discrete output may jump too. A quotient may: x / |x|.
_JUMPS = {"sign", "floor", "ceil", "round", "rem", "atan2", "stop_gradient", "pure_callback"}
_POLES = {"div", "rsqrt", "pow", "integer_pow"}
_KINKS = {"abs", "max", "min", "clamp", "reduce_max", "reduce_min", "sort", "cummax", "cummin"}


class Rule(eqx.Module):
    """A function with promises that save work. A plain function promises nothing.

    Attributes:
        function: an edge's nonlinearity `at -> message`, or a model's denoiser.
        rowwise: each row of the output depends on that row of the input alone, apart from
            averages taken with `at.mean`. The Onsager trace then needs no random probe, and
            state evolution may weight its samples.
        regularity: `"smooth"` if the derivative is continuous, `"continuous"` if the function
            is, and `"jumps"` if it is not. The default, None, finds out.
        symmetric: the Jacobian is, as for a posterior mean or a proximal step. With columns, a
            random estimate of its q×q trace is then made symmetric too.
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
    return function if isinstance(function, Rule) else Rule(function)


def proven_regularity(function: Callable[[Array], Array], x: Array) -> Regularity | None:
    """What the primitives that `x` passes through guarantee; None if `function` may jump."""
    jaxpr = jax.make_jaxpr(function)(x).jaxpr
    found = set(_irregularities(jaxpr, jaxpr.invars))
    return None if "jump" in found else "continuous" if "kink" in found else "smooth"


def reads(function: Callable[..., Any], *arguments: Any) -> bool:
    """Whether `function` makes any use of its `arguments`."""
    jaxpr = jax.make_jaxpr(function)(*arguments).jaxpr
    used = [variable for equation in jaxpr.eqns for variable in equation.invars]
    return any(variable is argument for variable in used for argument in jaxpr.invars)


def _irregularities(jaxpr: core.Jaxpr, inputs: Iterable[Any]) -> Iterable[str]:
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
