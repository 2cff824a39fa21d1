"""The derivative of a settled run, from the implicit function theorem.

With F one step, the state's derivative u solves u = (∂F/∂state) u + ∂F/∂parameters. That equation
is iterated like the run itself, so it settles where the run did, and holds one state at a time.
"""

from collections.abc import Callable
from typing import TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, PyTree

from gamp_jax.autodiff.discontinuities import fail_if, refused_if, withheld

Tree = TypeVar("Tree")

_MOST_STEPS = 5000
_RELAXATION = 0.8
"""Each update goes this share of the way, so that a mode which keeps flipping sign dies out."""
_UNSETTLED = (
    "The run did not converge, so it has no implicit gradient. Allow more steps, or give steps= "
    "and differentiate the unrolled run."
)
_SINGULAR = "The fixed point is not isolated, or all but unstable, so it has no gradient."


def implicit(step: Callable[[Tree], Tree], point: Tree, is_settled: Array) -> Tree:
    """Return the fixed `point` of `step`, with its derivative by the implicit function theorem.

    `point` must carry no derivative yet. The new one is in the parameters θ that `step` = F closes
    over: (I − ∂F/∂point)⁻¹ ∂F/∂θ. It is refused at run time unless the run `is_settled`.
    """
    # Every part counts alike in the norm, whatever its units.
    leaves, structure = jax.tree.flatten(point)

    def ravel(tree: Tree) -> tuple[Array, Callable[[Array], PyTree]]:
        return ravel_pytree(
            [(x.real, x.imag) if jnp.iscomplexobj(x) else x for x in jax.tree.leaves(tree)]
        )

    def unravel(flat: Array) -> Tree:
        parts = ravel(point)[1](flat)
        return structure.unflatten(lax.complex(*x) if isinstance(x, tuple) else x for x in parts)

    sizes = [jnp.linalg.norm(x.ravel()) for x in leaves]
    scales = [
        jnp.full(x.size * (1 + jnp.iscomplexobj(x)), jnp.where(size > 0, size, 1))
        for x, size in zip(leaves, sizes, strict=True)
    ]
    flat, scale = ravel(point)[0], jnp.concatenate(scales)

    def residual(flat: Array) -> Array:
        return ravel(step(unravel(flat)))[0] - flat

    def tangent_solve(linear: Callable[[Array], Array], b: Array) -> Array:
        def scaled(u: Array) -> Array:
            return linear(scale * u) / scale

        return scale * lax.custom_linear_solve(scaled, b / scale, _relax, _relax)

    flat = lax.custom_root(residual, flat, lambda _, root: root, tangent_solve)
    return unravel(refused_if(_UNSETTLED, ~is_settled, flat))


@jax.custom_jvp
def ending_in(steps: Array, series: Array, last: Array) -> Array:
    """Return a run's `series` of records, with the derivative of `last` from convergence on.

    The run took this many `steps`, and `last` is the record at its fixed point. The derivatives of
    the earlier entries are unknown: NaN in forward mode, and refused in reverse mode.
    """
    return series


@ending_in.defjvp
def _ending_in_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    """Give the tangent of `last` to the converged entries, and withhold the others."""
    steps, series, _ = primals
    if not eqx.is_inexact_array(series):
        return series, tangents[1]
    early = jax.lax.broadcasted_iota(steps.dtype, series.shape, 0) < steps - 1
    message = "An implicit gradient knows only the converged run. For earlier steps give steps=."
    return series, withheld(message, early, jnp.broadcast_to(tangents[2], series.shape))


def _relax(linear: Callable[[Array], Array], b: Array) -> Array:
    """Solve `linear`(u) = b by the damped iteration u ← u + `_RELAXATION`·(`linear`(u) − b).

    `linear` is ∂F/∂state − I, or its transpose. The program fails if u does not settle. That shows
    a fixed point to be singular or unstable, whereas a Krylov solver would answer for an unstable
    one. The GMRES and BiCGSTAB of JAX and lineax also take longer to compile, and run no faster.
    """
    tolerance = float(jnp.finfo(b.dtype).eps) ** 0.65

    def advance(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        gap = linear(carry[0]) - b
        u = carry[0] + _RELAXATION * gap
        return u, jnp.linalg.norm(gap) > tolerance * jnp.linalg.norm(u), carry[2] + 1

    u, is_moving, _ = lax.while_loop(
        lambda carry: carry[1] & (carry[2] < _MOST_STEPS),
        advance,
        (jnp.zeros_like(b), jnp.array(True), jnp.int32(0)),
    )
    return fail_if(_SINGULAR, is_moving | ~jnp.all(jnp.isfinite(u)), u)
