"""The driver calls a solver through these functions, whose errors name the method at fault."""

import chex
import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from gamp_jax._utils import checks
from gamp_jax.engine.status import Status
from gamp_jax.models.glm import GLM
from gamp_jax.solvers.base import AbstractSolver
from gamp_jax.solvers.task import Task


def checked_init(solver: AbstractSolver, task: Task) -> PyTree:
    """Return `solver.init(task)`, and raise unless that state has a scalar `change`."""
    state, name = solver.init(task), f"{type(solver).__name__}.init"
    if not hasattr(state, "change"):
        raise TypeError(f"{name} must return a state with the attributes estimate and change.")
    checks.shape(f"The change that {name} returns", state.change, ())
    if hasattr(state, "estimate") and isinstance(task.problem.model, GLM):
        checks.shape(f"The estimate that {name} returns", state.estimate, task.signal_shape)
    return jax.tree.map(jnp.asarray, state)


def checked_step(solver: AbstractSolver, task: Task, state: PyTree) -> PyTree:
    """Return `solver.step(task, state)`, and raise unless it has the form of `state`."""
    new = jax.tree.map(jnp.asarray, solver.step(task, state))
    try:
        chex.assert_trees_all_equal_structs(new, state)
        chex.assert_trees_all_equal_shapes_and_dtypes(new, state)
    except AssertionError:
        old_form, new_form = (jax.tree.map(jax.typeof, each) for each in (state, new))
        raise TypeError(
            f"{type(solver).__name__}.step must return a state with the shapes and dtypes of the "
            f"one that it gets. It got {old_form}, and returned {new_form}."
        ) from None
    return new


def checked_verdict(solver: AbstractSolver, task: Task, state: PyTree) -> tuple[Array, Status]:
    """Return `solver.terminate(task, state)`, and raise unless that is a flag and a status."""
    verdict = solver.terminate(task, state)
    wanted = "a pair: whether to stop, and a gj.Status"
    checks.instance(f"What {type(solver).__name__}.terminate returns", verdict, tuple, wanted)
    return verdict
