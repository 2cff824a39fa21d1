"""`init` and `step`, for users who write their own loop around a solver."""

from __future__ import annotations  # So that help() shows the short names of types.

from dataclasses import replace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Int, PyTree

from gamp_jax._backend import compiled, float64_if, portable
from gamp_jax._utils import checks
from gamp_jax._utils.numerics import cast
from gamp_jax.models.base import Problem
from gamp_jax.run.trajectory import Options, View
from gamp_jax.solvers.base import AbstractSolver, Method
from gamp_jax.solvers.chunks import first_state, for_program, in_its_precision
from gamp_jax.solvers.driver import prepared_task
from gamp_jax.solvers.fallback import Fallback, MethodName
from gamp_jax.solvers.guards import checked_step, checked_verdict
from gamp_jax.solvers.request import Request
from gamp_jax.solvers.solve import check_problem
from gamp_jax.solvers.task import Task


class LoopState(eqx.Module):
    """A `LoopState` is the pytree that `init` returns, and that `step` takes and returns."""

    step: Int[Array, ""]
    """This is the number of steps taken."""
    solver: AbstractSolver
    inner: PyTree
    """This is the solver's own state."""
    workspace: PyTree
    """This holds what the solver computed once, such as a factorisation of the matrix."""
    key: Array | None
    dtype: np.dtype = eqx.field(static=True)
    """This is the precision of the solver's steps, where JAX has it enabled."""

    @property
    def method(self) -> str:
        """Return the name of the solver."""
        return self.solver.name


class Info(eqx.Module):
    """An `Info` holds what one step found. The next step needs none of it."""

    estimate: PyTree
    variance: Array | None
    metrics: dict[str, Array]
    change: Array
    """This is the relative change that `solve` compares with its tolerance, or NaN on failure."""
    view: View
    """This shows every vertex, as `record=` sees it."""


def init(
    problem: Problem, key: Array | None = None, *, method: MethodName | Method = "auto"
) -> LoopState:
    """Choose a solver as `solve` would, and return its state before the first step.

    Every step is shown to the caller, so the choice is that of `solve` with a `record=`, which
    rules out descent and Newton's method. The loop keeps to this one solver.

    Args:
        problem: The model with its data and one right-hand side.
        key: The random key for random starts, trace probes and `at.key`. By default it is fixed.
        method: A solver or its name, as in `solve`.
    """
    check_problem(problem)
    if problem.count:
        raise ValueError("init and step take one right-hand side: use jax.vmap for several.")
    key = None if key is None else checks.key(key)
    request = Request(lambda: problem, record=_whole_view, key=key)
    try:
        solver = Fallback.of(method).first(request)
    except ValueError as error:
        raise ValueError(f"{error} Note that init and step count as a record=.") from None
    assert isinstance(solver, AbstractSolver)  # No host solver serves a record.
    with float64_if(problem.is_double):
        task = prepared_task(solver, request, None)
    with float64_if(task.dtype.itemsize == 8):
        inner = first_state(solver, task)
    return portable(LoopState(jnp.int32(0), solver, inner, task.workspace, key, task.dtype))


def step(
    problem: Problem, state: LoopState, *, damping: ArrayLike | None = None
) -> tuple[LoopState, Info]:
    """Take one step of the solver that `init` chose, and return the new state and an `Info`.

    This never stops or raises on its own, so judge the run by `Info.change`. `damping` is the share
    of its old value that each variable keeps, as in `solve`.
    """
    check_problem(problem)
    checks.instance("state", state, LoopState, "from gj.init or gj.step")
    if damping is not None and not state.solver.takes_damping:
        raise ValueError(f"The solver {state.method!r} takes no damping=.")
    options = Options.of(problem.model, 1, damping)
    with float64_if(problem.is_double or state.dtype.itemsize == 8):
        dtype = np.dtype(jax.dtypes.canonicalize_dtype(state.dtype))
        task = Task(problem, options, None, state.key, dtype, state.workspace)
        parts = state.solver, for_program(state.solver, task), state.inner, state.step
        stepped = _step(*parts, np.dtype(problem.dtype))
    inner, count, info = portable(stepped)
    return replace(state, inner=inner, step=count), info


def _whole_view(view: View) -> View:
    """Return `view` as it is. As a record, this asks for a solver that shows its steps."""
    return view


@compiled
def _step(
    solver: AbstractSolver, task: Task, inner: PyTree, count: Array, dtype: np.dtype
) -> tuple[PyTree, Array, Info]:
    """Return the solver's next state, the new count of steps, and an `Info` rounded to `dtype`."""
    solver = cast(solver, task.dtype)
    task = solver.bind(in_its_precision(task))
    inner = checked_step(solver, task, inner)
    view = solver.view(task, inner)
    readout = solver.postprocess(task, inner, checked_verdict(solver, task, inner)[1]).readout
    metrics = solver.metrics(task, view)[0]
    info = Info(readout.estimate, readout.variance, metrics, inner.change, view)
    return inner, count + 1, cast(info, dtype)
