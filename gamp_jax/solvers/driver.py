"""The driver, which runs any one solver to its end and returns its result."""

from contextlib import AbstractContextManager
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from gamp_jax._backend import compiled, float64_if, is_transforming
from gamp_jax._utils import checks
from gamp_jax._utils.numerics import cast
from gamp_jax.autodiff.finite_differences import with_right_gradients
from gamp_jax.models.base import Problem
from gamp_jax.models.readouts import WarmStart
from gamp_jax.run.results import Solution
from gamp_jax.solvers.base import AbstractHostSolver, AbstractSolver, Method
from gamp_jax.solvers.chunks import take_chunk
from gamp_jax.solvers.convex.regression import HostTask
from gamp_jax.solvers.convex.working_set import blas_threads
from gamp_jax.solvers.glms import glm_of, view_of_estimate, without_matrices
from gamp_jax.solvers.request import Request
from gamp_jax.solvers.run import Allowance, Run
from gamp_jax.solvers.task import Task


class Attempt(NamedTuple):
    """An `Attempt` is how one solver's run ended, with what another needs to go on from there."""

    solver: Method
    solution: Solution
    spent: int
    """These steps count against the user's limit. Steps that exploded do not."""
    state: PyTree = None
    """This is the last state of a host solver, from which the next fit of a path goes on."""
    run: Run | None = None
    """This is the account of a compiled solver's chunks, if another of its family could go on."""


def drive(
    solver: Method,
    request: Request,
    start: WarmStart | None,
    allowance: Allowance,
    earlier: Attempt | None = None,
) -> Attempt:
    """Run `solver` on a request that it supports, from `start`, for the steps of its `allowance`.

    If the `earlier` attempt was by a solver of the same family, the run goes on from its state.
    """
    if isinstance(solver, AbstractHostSolver):
        return _drive_on_host(solver, request, start, allowance)
    if is_transforming():
        return Attempt(solver, _drive_under_transform(solver, request, start), 0)
    with float64_if(request.problem.is_double):
        run = _resumed(solver, allowance, earlier)
        if run is None:
            task = prepared_task(solver, request, start)
            run = Run(task, request.options, allowance, np.dtype(request.problem.dtype))
        return _drive_in_chunks(solver, request, run)


def prepared_task(solver: AbstractSolver, request: Request, start: WarmStart | None) -> Task:
    """Return the task on which `solver` takes its steps, with the solver's workspace."""
    problem, steps = request.problem, request.steps or solver.usual_steps
    options = replace(request.options, steps=steps)
    task = solver.prepare(Task(problem, options, start, request.key, np.dtype(problem.dtype)))
    wanted = "a Task, such as task.with_workspace(...)"
    checks.instance(f"What {type(solver).__name__}.prepare returns", task, Task, wanted)
    return task


def _drive_on_host(
    solver: AbstractHostSolver, request: Request, start: WarmStart | None, allowance: Allowance
) -> Attempt:
    """Step a host solver in a Python loop. The result has metrics unless an estimator asked."""
    regression = request.regression
    assert regression is not None
    weights = None if start is None else np.asarray(start.estimate)
    task = HostTask(regression, allowance.patience(solver.usual_steps), weights)
    with blas_threads(regression.data.matrix):
        state = solver.init(task)
        while not (verdict := solver.terminate(task, state))[0]:
            state = solver.step(task, state)
        fit = solver.postprocess(task, state)
    is_estimator = request.stated_regression is not None
    solution = Solution.unmeasured(
        estimate=fit.weights,
        intercept=fit.intercept if is_estimator else None,
        status=verdict[1],
        steps=fit.steps,
        gap=fit.gap,
        method=solver.name,
    )
    if not is_estimator:
        solution = _measured(request.problem, solution, fit.fitted)
    return Attempt(solver, solution, int(np.max(fit.steps)), state)


def _measured(problem: Problem, solution: Solution, fitted: np.ndarray) -> Solution:
    """Return a host solver's result in the problem's precision, with one entry in each metric."""
    with float64_if(problem.is_double):
        solution, fitted = cast((solution, fitted), problem.dtype, np)
        bare = without_matrices(problem)
        estimate, metrics = _metrics_for_each(bare, solution.estimate, fitted)
    return replace(solution, estimate=estimate, metrics=metrics)


@compiled
def _metrics_for_each(
    problem: Problem, estimate: np.ndarray, fitted: np.ndarray
) -> tuple[Array, dict[str, Array]]:
    """Return the estimate on the device, and its metrics. `fitted` is A times `estimate`."""

    def one(problem: Problem, estimate: Array, fitted: Array) -> dict[str, Array]:
        view = view_of_estimate(problem, estimate, fitted)
        return {k: x[None] for k, x in glm_of(problem).unstructured().metrics(view)[0].items()}

    return jnp.asarray(estimate), cast(problem, estimate.dtype).for_each(one, estimate, fitted)


def _drive_under_transform(
    solver: AbstractSolver, request: Request, start: WarmStart | None
) -> Solution:
    """Take all steps in one chunk, since under `jit`, `vmap` or `grad` the host sees no value."""
    # A solver that usually takes many short chunks gets the length of an ordinary single one.
    longest = max(solver.longest_chunk, AbstractSolver.usual_steps)
    problem, steps = request.problem, request.steps or min(solver.usual_steps, longest)

    def run() -> Solution:
        task = prepared_task(solver, request, start)
        return take_chunk(solver, task, None, steps, implicit=request.implicit).solution

    rows = max(rows.count for rows in problem.instance.rows.values())
    solution = with_right_gradients(run, (problem, request.options, solver), rows)
    return replace(solution, method=solver.name)


def _resumed(solver: AbstractSolver, allowance: Allowance, earlier: Attempt | None) -> Run | None:
    """Return a run that goes on from the `earlier` one, if their solvers are of one family."""
    if earlier is None or earlier.run is None or not isinstance(earlier.solver, AbstractSolver):
        return None
    if solver.family is None or solver.family != earlier.solver.family:
        return None
    left = None if allowance.steps is None else allowance.steps + earlier.run.taken
    run = replace(
        earlier.run, allowance=allowance._replace(steps=left), chunks=[*earlier.run.chunks]
    )
    with _precision_of(run):
        solver.resume(run)
    return run


def _drive_in_chunks(solver: AbstractSolver, request: Request, run: Run) -> Attempt:
    """Take the chunks that the solver's schedule asks for, as far as the allowance reaches."""
    before, limit = run.taken, run.allowance.steps
    with _precision_of(run):
        all_at_once = [run.allowance.patience(min(solver.usual_steps, solver.longest_chunk))]
        for length in solver.schedule(run) if request.should_settle else all_at_once:
            if run.is_spent:
                break
            _advance(solver, run, length, None if limit is None else limit - run.taken)
        solution = _finished(solver, run, request.steps)
    return Attempt(solver, solution, run.taken - before, run=run if solver.family else None)


def _advance(solver: AbstractSolver, run: Run, length: int, most: int | None) -> None:
    """Take one chunk of `length` steps, but no more than `most`, and add it to the run."""
    with _precision_of(run):
        solution, state, change = take_chunk(
            solver, run.task, run.state, length, most=most, is_polished=run.is_polished
        )
    # On the host, a look at these compiles nothing.
    verdict = solution.status, solution.gap, solution.steps, change
    status, gap, steps, change = jax.device_get(verdict)
    solution = replace(solution, status=status, gap=gap, steps=steps)
    is_wild = solver.can_explode and gap is not None and np.isinf(gap)
    run.add(solution, state, length, change, is_wild | np.asarray(solution.diverged))


def _finished(solver: AbstractSolver, run: Run, steps: int | None) -> Solution:
    """Return the result of a run, in its answer's precision, with `steps` entries if given."""
    solution, dtype = run.last, run.task.dtype if run.keeps_precision else run.dtype
    is_whole = len(run.chunks) == 1 and (run.length == steps if steps else not solver.trims_history)
    if not is_whole:
        solution = run.joined(steps)
    if not is_whole or run.task.dtype != dtype:
        rounded = cast(jax.device_get(solution), dtype, np)
        verdict = {"status": rounded.status, "gap": rounded.gap, "steps": rounded.steps}
        solution = replace(jax.device_put(rounded), **verdict)
    return replace(solution, method=solver.name)


def _precision_of(run: Run) -> AbstractContextManager[None]:
    """Return a context in which JAX has float64, if the run's steps are taken in that."""
    return float64_if(run.task.dtype.itemsize == 8)
