"""The compiled part of the driver: one chunk of any solver's steps, with its gradient."""

from dataclasses import replace
from functools import partial
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from gamp_jax._backend import compiled, is_transforming
from gamp_jax._utils.numerics import cast
from gamp_jax.autodiff.discontinuities import without_gradient
from gamp_jax.autodiff.fixed_points import with_implicit_gradient
from gamp_jax.autodiff.implicit import ending_in
from gamp_jax.engine.loop import spoil
from gamp_jax.engine.scan import scan_steps
from gamp_jax.engine.status import Status
from gamp_jax.models.base import Problem
from gamp_jax.models.readouts import WarmStart
from gamp_jax.run.results import Solution
from gamp_jax.run.trajectory import StepRecord
from gamp_jax.solvers.base import AbstractSolver
from gamp_jax.solvers.certificates import certified
from gamp_jax.solvers.convex.duality import Geometry
from gamp_jax.solvers.glms import is_convex_glm, without_matrices
from gamp_jax.solvers.guards import checked_init, checked_step, checked_verdict
from gamp_jax.solvers.task import Task

Gradient = Literal["implicit", "unrolled"] | None
"""This says how a chunk would be differentiated. It is None if no transform is running."""


class Chunk(NamedTuple):
    """A `Chunk` is the result of some steps, with the solver's state after them."""

    solution: Solution
    state: PyTree
    change: Array
    """This is the relative change in the last step."""


def take_chunk(
    solver: AbstractSolver,
    task: Task,
    state: PyTree,
    length: int,
    *,
    most: int | None = None,
    implicit: bool = False,
    is_polished: bool = False,
) -> Chunk:
    """Take up to `length` steps from `state`, or from `init` if that is None, and certify the end.

    Args:
        solver: the solver whose steps are taken.
        task: what `solver.prepare` returned.
        state: the state to go on from, or None.
        length: the length of the records. Each new value compiles a program.
        most: a limit on the steps below `length`. A new value compiles nothing.
        implicit: whether gradients are those of the fixed point.
        is_polished: as in `Geometry`.
    """
    inner = for_program(solver, task, length)
    inner = inner if state is None else replace(inner, start=None)
    limit = np.int32(length if most is None else min(length, most))
    gradient = "implicit" if implicit else "unrolled" if is_transforming() else None
    chunk, geometry = _take_for_each(solver, inner, state, limit, gradient)
    if geometry is None:
        return chunk
    geometry = geometry._replace(is_polished=np.array(is_polished))
    return chunk._replace(solution=certified(task.problem, geometry, chunk.solution))


def first_state(solver: AbstractSolver, task: Task) -> PyTree:
    """Return `solver.init` for each right-hand side, so that all chunks can share one program."""
    return _init_for_each(solver, for_program(solver, task))


def for_program(solver: AbstractSolver, task: Task, length: int = 1) -> Task:
    """Return the task for a program of `length` steps, without all that it does not read.

    More calls then share that program.
    """
    problem = replace(task.problem, design="unchecked")
    problem = problem if solver.reads_matrices else without_matrices(problem)
    return replace(task, problem=problem, options=replace(task.options, steps=length))


def in_its_precision(task: Task) -> Task:
    """Return the task with its problem, its options and its start in the precision of its steps."""
    problem, options, start = cast((task.problem, task.options, task.start), task.dtype)
    return replace(task, problem=problem, options=options, start=start)


@compiled
def _init_for_each(solver: AbstractSolver, task: Task) -> PyTree:
    """Return the solver's first state, with a leading axis if there are many right-hand sides."""
    solver, task = cast(solver, task.dtype), in_its_precision(task)

    def one(problem: Problem, start: WarmStart | None) -> PyTree:
        return checked_init(solver, solver.bind(replace(task, problem=problem, start=start)))

    return task.problem.for_each(one, task.start)


@partial(compiled, is_memory_bound=True)
def _take_for_each(
    solver: AbstractSolver, task: Task, state: PyTree, limit: np.int32, gradient: Gradient
) -> tuple[Chunk, Geometry | None]:
    """Return a chunk for each right-hand side and, for a convex GLM, what its certificate needs."""
    solver, task = cast(solver, task.dtype), in_its_precision(task)

    def one(problem: Problem, start: WarmStart | None, state: PyTree) -> Chunk:
        bound = solver.bind(replace(task, problem=problem, start=start))
        return _take(solver, bound, state, limit, gradient)

    chunk = task.problem.for_each(one, task.start, state)
    return chunk, solver.geometry(task) if is_convex_glm(task.problem.model) else None


def _take(
    solver: AbstractSolver, task: Task, first: PyTree, limit: np.int32, gradient: Gradient
) -> Chunk:
    """Take up to `limit` steps on one right-hand side, and return the uncertified result."""
    options, implicit = task.options, gradient == "implicit"

    def step(counted: tuple[PyTree, Array], _: None) -> tuple[tuple[PyTree, Array], None, Array]:
        state, count = checked_step(solver, task, counted[0]), counted[1] + 1
        should_stop = checked_verdict(solver, task, state)[0] | (count >= limit)
        return (state, count), None, ~should_stop

    def record(counted: tuple[PyTree, Array]) -> StepRecord:
        view = solver.view(task, counted[0])
        return StepRecord.of(view, solver.metrics(task, view), options, task.dtype)

    def run() -> tuple[PyTree, Array, Status, StepRecord]:
        counted = checked_init(solver, task) if first is None else first, jnp.int32(0)
        (state, count), _, records = scan_steps(
            step, record, counted, None, steps=options.steps, skips_rounds=gradient != "unrolled"
        )
        return state, count, solver.terminate(task, state)[1], records

    state, count, status, records = without_gradient(run) if implicit else run()
    if implicit:
        advance, is_settled = partial(solver.step, task), status == Status.converged
        state = with_implicit_gradient(advance, state, solver.variables, is_settled)
        records = jax.tree.map(partial(ending_in, count), records, record((state, count)))
    outcome = solver.postprocess(task, state, status)
    diverged = outcome.status == Status.diverged
    is_lost = diverged & (jnp.arange(options.steps, dtype=count.dtype) >= count - 1)
    records = jax.tree.map(lambda series: jax.vmap(spoil)(is_lost, series), records)
    readout = jax.tree.map(partial(spoil, diverged), outcome.readout)
    measured = records.measurements(solver.view(task, state), options, task.dtype)
    layers = tuple(
        metrics | {"estimate": layer.estimate, "variance": layer.variance}
        for metrics, layer in zip(measured.layers, readout.layers, strict=True)
    )
    solution = Solution(
        **replace(measured, layers=layers).parts(),
        status=outcome.status,
        steps=count,
        estimate=readout.estimate,
        approximate_variance=readout.variance,
        intercept=readout.intercept,
        not_finite=outcome.not_finite,
        gap=outcome.least_gap,
        cavity=readout.cavity,
    )
    return Chunk(solution, state, state.change)
