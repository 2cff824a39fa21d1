"""A `Status` says how a run ended."""

from types import ModuleType

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool


class Status(eqx.Enumeration):
    """A `Status` says how a run ended.

    Compare it with `==`, as in `run.status == Status.converged`. For a batch of trials, the result
    has one entry for each trial.
    """

    converged = "converged"
    out_of_steps = "out of steps"
    diverged = "diverged"
    misfit = "settled, but the residuals do not fit the model"
    unbounded = "no finite optimum exists"
    ambiguous = "settled, but other signals fit the data as well"
    unstable = "a fixed point at which the iteration does not settle"


STATUS_NAMES = (
    "converged",
    "out_of_steps",
    "diverged",
    "misfit",
    "unbounded",
    "ambiguous",
    "unstable",
)
"""Files store a status as its place here, so new ones go at the end."""


def status_code(status: Status) -> Array:
    """Return the place in `STATUS_NAMES` of a status, or of each status in a batch, as int8.

    A status that is held in NumPy gives a NumPy array.
    """
    xp: ModuleType = jnp if isinstance(jax.tree.leaves(status)[0], jax.Array) else np
    flags = xp.stack([status == getattr(Status, name) for name in STATUS_NAMES])
    return xp.argmax(flags, axis=0).astype(jnp.int8)


def has_status(statuses: Status, wanted: Status) -> Bool[Array, "..."]:
    """Return `statuses == wanted`, but in NumPy if they are on the host, where `==` calls JAX."""
    (codes,), (code,) = jax.tree.leaves(statuses), jax.tree.leaves(wanted)
    return statuses == wanted if isinstance(codes, jax.Array) else codes == code


def host_status(condition: ArrayLike, if_true: Status, if_false: Status) -> Status:
    """Return `Status.where(condition, if_true, if_false)`, in NumPy, which compiles nothing."""
    return jax.tree.map(lambda a, b: np.where(condition, a, b), if_true, if_false)


def worst_status(statuses: Status) -> Status:
    """Return the worst status in a batch, which is `converged` only if every member has converged.

    From worst to best they are diverged, unbounded, unstable, misfit, ambiguous and out_of_steps.
    """
    worst = Status.converged
    for name in ("out_of_steps", "ambiguous", "misfit", "unstable", "unbounded", "diverged"):
        status = getattr(Status, name)
        worst = Status.where(jnp.any(statuses == status), status, worst)
    return worst
