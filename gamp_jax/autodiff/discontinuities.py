"""Marks for the places where automatic differentiation would be silently wrong."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.core import Tracer, eval_jaxpr
from jaxtyping import Array, Bool

from gamp_jax._utils.numerics import contract, safe_sqrt

Tree = TypeVar("Tree")
_REFUSAL = "No gradient: "
DRAWN = "is drawn from discrete outcomes"
AT_ZERO = (
    "A teacher's parameter is exactly 0, at the end of its range. Take the gradient at a small "
    "positive value, or leave that parameter out."
)


class GradientError(ValueError):
    """No right gradient can be given."""


def hoisted(function: Callable[[], Tree]) -> tuple[Callable[[Sequence[Any]], Tree], list[Any]]:
    """`function` as a function of the traced values that it closes over, and those values."""
    closed, shapes = jax.make_jaxpr(function, return_shape=True)()
    jaxpr, structure = closed.jaxpr, jax.tree.structure(shapes)
    fixed = [None if isinstance(value, Tracer) else value for value in closed.consts]

    def evaluate(values: Sequence[Any]) -> Tree:
        given = iter(values)
        constants = [next(given) if value is None else value for value in fixed]
        return jax.tree.unflatten(structure, eval_jaxpr(jaxpr, constants))

    return evaluate, [value for value in closed.consts if isinstance(value, Tracer)]


def without_gradient(function: Callable[[], Tree]) -> Tree:
    """The result of `function`, through which no derivative is even traced."""
    evaluate, values = hoisted(function)
    return evaluate(lax.stop_gradient(values))


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def discontinuous(cause: str, value: Tree, *inputs: Any) -> Tree:
    """`value`, marked as a function that jumps as it or `inputs` move.

    Differentiating it raises. The entry points catch that, and take differences instead.
    """
    return value


@discontinuous.defjvp
def _(cause: str, primals: Any, tangents: Any) -> Any:
    raise GradientError(f"Autodiff cannot follow this gradient: {cause}.")


def sampled(name: str, value: Tree) -> Tree:
    """`value`, on which a discrete draw depends."""
    cause = (
        f"it moves {name}, which {DRAWN}. Differentiate gj.simulate or "
        "gj.state_evolution, which allow for that"
    )
    return discontinuous(cause, value)


def with_differenced_jacobian(function: Callable[[Array], Array], point: Array) -> Array:
    """Evaluate a `function` of a few logarithms that passes through a rule that jumps.

    Its derivative in `point` is a central difference. All else that it reads is `discontinuous`.
    """
    fixed, step = lax.stop_gradient(point), 0.05
    shifts = step * jnp.eye(len(point), dtype=point.dtype)
    points = fixed[None] + jnp.concatenate([0 * shifts[:1], shifts, -shifts])
    evaluate, inputs = hoisted(lambda: lax.map(function, points))
    values = evaluate(lax.stop_gradient(inputs))
    above, below = jnp.split(values[1:], 2)
    value = discontinuous("it passes through a rule that jumps", values[0], inputs)
    return value + contract(point - fixed, (above - below) / (2 * step))


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def refused_if(message: str, condition: Bool[Array, ""], value: Tree, *inputs: Any) -> Tree:
    """`value`. If `condition` holds, differentiating it or `inputs` fails when the program runs."""
    return value


@refused_if.defjvp
def _(message: str, primals: Any, tangents: Any) -> Any:
    return fail_if(message, primals[0], primals[1]), tangents[1]


def noise_deviation(variance: Any) -> Array:
    """For a teacher's draw. At 0 its slope is infinite, and autodiff would take it for 0."""
    return refused_if(AT_ZERO, jnp.equal(variance, 0), safe_sqrt(variance), variance)


def with_plain_refusals(run: Callable[[], Tree]) -> Tree:
    """The result of `run`, once it is ready. A refusal within a program is a `GradientError`."""
    try:
        result = run()
        jax.block_until_ready([x for x in jax.tree.leaves(result) if not isinstance(x, Tracer)])
    except (jax.errors.JaxRuntimeError, eqx.EquinoxRuntimeError) as error:
        if (found := re.search(f"{_REFUSAL}(.*)", str(error))) is None:
            raise
        raise GradientError(found[1]) from None
    return result


def fail_if(message: str, condition: Array, value: Tree) -> Tree:
    return eqx.error_if(value, condition, _REFUSAL + message)


def withheld(message: str, unknown: Bool[Array, "..."], tangent: Array) -> Array:
    """`tangent`, but for its `unknown` entries.

    In forward mode those are NaN. In reverse mode the program fails, if the result depends on one.
    """
    return lax.custom_linear_solve(
        lambda same: same,
        tangent,
        solve=lambda _, forward: jnp.where(unknown, jnp.nan, forward),
        transpose_solve=lambda _, back: fail_if(message, unknown & (back != 0), back),
    )
