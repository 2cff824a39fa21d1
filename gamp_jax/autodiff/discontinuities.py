"""Marks for the places where automatic differentiation would be silently wrong."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import NoReturn, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.core import Tracer, eval_jaxpr
from jaxtyping import Array, ArrayLike, Bool, PyTree

from gamp_jax._utils.numerics import contract, safe_sqrt

Tree = TypeVar("Tree")
_REFUSAL = "No gradient: "
"""This marks the library's own message within the text of an error from a running program."""
AT_ZERO = (
    "A teacher's parameter is exactly 0, at the end of its range. Take the gradient at a small "
    "positive value, or leave that parameter out."
)


class GradientError(ValueError):
    """No right gradient can be given."""

    _is_drawn: bool = False


def hoisted(function: Callable[[], Tree]) -> tuple[Callable[[Sequence[Array]], Tree], list[Array]]:
    """Trace `function`, and make arguments of the traced values that it closes over.

    Return the new function, which takes a list of such values, and the list of their present ones.
    """
    closed, shapes = jax.make_jaxpr(function, return_shape=True)()
    jaxpr, structure = closed.jaxpr, jax.tree.structure(shapes)
    fixed = [None if isinstance(value, Tracer) else value for value in closed.consts]

    def evaluate(values: Sequence[Array]) -> Tree:
        given = iter(values)
        constants = [next(given) if value is None else value for value in fixed]
        return jax.tree.unflatten(structure, eval_jaxpr(jaxpr, constants))

    return evaluate, [value for value in closed.consts if isinstance(value, Tracer)]


def without_gradient(function: Callable[[], Tree]) -> Tree:
    """Return the result of `function`, with no gradient to anything that it closes over.

    Unlike `stop_gradient` on the result, this keeps JAX from even tracing a derivative within it.
    """
    evaluate, values = hoisted(function)
    return evaluate(lax.stop_gradient(values))


def discontinuous(cause: str, value: Tree, *inputs: PyTree) -> Tree:
    """Return `value`, marked as a quantity that jumps as it or the `inputs` move.

    Differentiating it raises a `GradientError` that gives the `cause`. The entry points catch
    that, and take finite differences instead.
    """
    return _marked(cause, False, value, *inputs)


def sampled(name: str, value: Tree) -> Tree:
    """Return the parameter `value`, marked as one on which the discrete draw `name` depends.

    Differentiating it raises a `GradientError`, as for `discontinuous`.
    """
    cause = (
        f"it moves {name}, which is drawn from discrete outcomes. Differentiate gj.simulate or "
        "gj.state_evolution, which allow for that"
    )
    return _marked(cause, True, value)


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _marked(cause: str, is_drawn: bool, value: Tree, *inputs: PyTree) -> Tree:
    """Return `value`, with a derivative that raises as soon as it is traced."""
    return value


@_marked.defjvp
def _refuse_derivative(cause: str, is_drawn: bool, primals: PyTree, tangents: PyTree) -> NoReturn:
    """Raise the `GradientError` that tells an entry point which kind of mark it has met."""
    error = GradientError(f"Autodiff cannot follow this gradient: {cause}.")
    error._is_drawn = is_drawn
    raise error


def moves_a_draw(error: GradientError) -> bool:
    """Return whether `error` came from differentiating a parameter that `sampled` has marked."""
    return error._is_drawn


def with_differenced_jacobian(function: Callable[[Array], Array], point: Array) -> Array:
    """Return `function(point)`, whose derivative in `point` is a central finite difference.

    It serves a map between vectors of a few logarithms that passes through a discontinuous rule, so
    the step of 0.05 is a change of 5%. All else that the map reads is marked `discontinuous`.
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
def refused_if(message: str, condition: Bool[Array, ""], value: Tree, *inputs: PyTree) -> Tree:
    """Return `value`, whose derivative is refused with this `message` if `condition` holds.

    Differentiating `value` or the `inputs` then fails when the program runs.
    """
    return value


@refused_if.defjvp
def _refused_if_jvp(message: str, primals: PyTree, tangents: PyTree) -> tuple[PyTree, PyTree]:
    """Pass the tangent on, and make the program fail if the condition holds."""
    return fail_if(message, primals[0], primals[1]), tangents[1]


def noise_deviation(variance: ArrayLike) -> Array:
    """Return √`variance` for a teacher's noise, with a gradient that is refused at 0.

    The slope there is infinite, and autodiff would take it for 0.
    """
    return refused_if(AT_ZERO, jnp.equal(variance, 0), safe_sqrt(variance), variance)


def with_plain_refusals(run: Callable[[], Tree]) -> Tree:
    """Return the result of `run` once it is ready, raising a `GradientError` if it is refused.

    A refusal by `fail_if` leaves a running program only as the text of one of XLA's errors, and so
    is read back from that text.
    """
    try:
        result = run()
        jax.block_until_ready([x for x in jax.tree.leaves(result) if not isinstance(x, Tracer)])
    except (jax.errors.JaxRuntimeError, eqx.EquinoxRuntimeError) as error:
        if (found := re.search(f"{_REFUSAL}(.*)", str(error))) is None:
            raise
        raise GradientError(found[1]) from None
    return result


def fail_if(message: str, condition: Array, value: Tree) -> Tree:
    """Return `value`, but make the program fail with this `message` if any `condition` holds."""
    return eqx.error_if(value, condition, _REFUSAL + message)


def withheld(message: str, unknown: Bool[Array, "..."], tangent: Array) -> Array:
    """Return `tangent`, with the entries that are `unknown` made unusable.

    In forward mode those are NaN. In reverse mode the program fails with this `message`, if the
    result depends on one.
    """
    return lax.custom_linear_solve(
        lambda same: same,
        tangent,
        solve=lambda _, forward: jnp.where(unknown, jnp.nan, forward),
        transpose_solve=lambda _, back: fail_if(message, unknown & (back != 0), back),
    )
