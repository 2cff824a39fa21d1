"""AMP as a solver: the engine's iteration, on a problem's stored matrices."""

from collections.abc import Iterator
from dataclasses import replace
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from gamp_jax._backend import cached_by_identity, has_kernels
from gamp_jax._utils.numerics import cast, safe_sqrt
from gamp_jax.autodiff.discontinuities import without_gradient
from gamp_jax.engine.draws import Draws
from gamp_jax.engine.iteration import Iteration
from gamp_jax.engine.loop import Progress, fixed_point_variables
from gamp_jax.engine.start import WarmMessage, begin
from gamp_jax.engine.status import Status, has_status
from gamp_jax.engine.vertex import Edge
from gamp_jax.models.glm import GLM, OUTPUT, SIGNAL
from gamp_jax.models.readouts import WarmStart
from gamp_jax.operators.int8 import Int8Copy
from gamp_jax.operators.streamed import streamed
from gamp_jax.run.trajectory import Metrics, View, may_stop
from gamp_jax.solvers.base import AbstractSolver, Outcome
from gamp_jax.solvers.certificates import checked_for_misfit, has_exploded
from gamp_jax.solvers.convex.duality import Geometry
from gamp_jax.solvers.glms import fits_in_float64
from gamp_jax.solvers.request import Request
from gamp_jax.solvers.run import Run
from gamp_jax.solvers.task import Task
from gamp_jax.transports.int8 import Int8Transport
from gamp_jax.transports.stored import Stored

_LEAST_INT8_STEPS = 16
"""In a run of fewer steps, making an 8-bit copy of the matrix does not pay."""
_LEAST_BATCH = 8
"""Fewer right-hand sides than this are multiplied more quickly one at a time."""
_MOST_CHUNKS = 10
"""On a spatially coupled matrix AMP takes up to this many times its usual steps."""


class AMPState(eqx.Module):
    """An `AMPState` holds the engine's state, the verdict on it, and the transport's memory."""

    progress: Progress
    memory: PyTree
    stops_early: bool = eqx.field(static=True)
    """This says whether convergence ends the run. It does not if a rule reads the step."""

    @property
    def change(self) -> Array:
        """Return the relative change of the estimate in the last step."""
        return self.progress.state.change


class AMP(AbstractSolver):
    """Approximate Message Passing solves any model, with two products by each matrix a step.

    It needs matrices whose entries are close to independent, or that have the stated ensemble. It
    is the only solver that state evolution describes.
    """

    name: ClassVar[str] = "amp"
    takes_damping: ClassVar[bool] = True
    trims_history: ClassVar[bool] = False
    serves_any_model: ClassVar[bool] = True

    def supports(self, request: Request) -> bool:
        return True

    def prepare(self, task: Task) -> Task:
        """Return the task with 8-bit copies of its large matrices as the workspace, if they pay."""
        problem, copies = task.problem, _int8_copies(task)
        is_complex = isinstance(problem.model, GLM) and problem.model.is_complex
        if is_complex and problem.count is None and has_kernels():
            problem = replace(problem, edge_matrices=streamed(problem.edge_matrices))
        return replace(task, problem=problem, workspace=copies)

    def bind(self, task: Task) -> Task:
        """Return the task with the engine's `Iteration` as its workspace."""
        problem, network = task.problem, task.problem.model.network()
        sizes = {vertex: rows.size for vertex, rows in problem.instance.rows.items()}
        transport = Stored(problem.edge_matrices, network.structures(problem.instance.data), sizes)
        if task.workspace:
            transport = Int8Transport(transport, task.workspace, problem.model.is_convex)
        iteration = Iteration(network, problem.instance, transport, task.options.damping)
        return task.with_workspace(iteration)

    def init(self, task: Task) -> AMPState:
        iteration: Iteration = task.workspace
        counts = {vertex: rows.count for vertex, rows in iteration.instance.rows.items()}
        key = jax.random.key(0) if task.key is None else task.key
        memory, warm = None, task.start and _warm_message(iteration, task.start)
        if isinstance(iteration.transport, Int8Transport):
            memory = iteration.transport.first_memory(task.dtype, is_cold=task.start is None)
        draws = Draws(key, iteration.network, counts, task.dtype)
        state, memory = begin(iteration, memory, draws, warm)
        stops = task.options.tolerance is not None or may_stop(task.problem.model, iteration, state)
        return AMPState(Progress.start(iteration, state), memory, stops)

    def step(self, task: Task, state: AMPState) -> AMPState:
        iteration: Iteration = task.workspace
        new, memory = iteration.step(state.progress.state, state.memory)
        new = task.problem.model.adjust(iteration, new)
        progress = state.progress.after(iteration, new, task.tolerance)
        return AMPState(progress, memory, state.stops_early)

    def terminate(self, task: Task, state: AMPState) -> tuple[Array, Status]:
        return state.progress.should_stop(state.stops_early), state.progress.status

    def schedule(self, run: Run) -> Iterator[int]:
        """Yield AMP's chunks. A convex run that ends short of its certificate goes on.

        It first drops a tolerance that was too loose, and then leaves float32 for float64.
        """
        # A wave takes a time in proportion to the number of blocks that it crosses.
        blocks = 1 if run.asked.keeps_path else run.task.model.ensemble.blocks()[0]
        most = run.allowance.patience(self.usual_steps * min(blocks, _MOST_CHUNKS))
        length = most if run.allowance.is_owed else min(most, self.usual_steps)
        yield length
        while _is_cut_short(run) and run.taken < most:
            yield length
        if run.last.gap is None or run.has_exploded:
            return
        if run.is_unfinished and run.asked.tolerance is not None and not _is_cut_short(run):
            run.restart(run.task.with_tolerance(None))
            yield length
        is_near = run.is_unfinished and np.all(run.last.gap < 1)
        is_narrow = run.task.dtype.itemsize < 8 and fits_in_float64(run.task.problem)
        if is_near and is_narrow and not run.is_spent:
            run.restart(self._in_float64(run.task))
            yield length

    def view(self, task: Task, state: AMPState) -> View:
        return task.workspace.view(state.progress.state)

    def metrics(self, task: Task, view: View) -> Metrics:
        """Return the model's metrics, with the estimates of the error that need no truth."""
        metrics, layers = task.problem.model.metrics(view)
        return metrics | task.problem.model.assess(view), layers

    def postprocess(self, task: Task, state: AMPState, status: Status) -> Outcome:
        model, view = task.problem.model, self.view(task, state)
        readout = model.readout(view)
        if isinstance(model, GLM):
            (rows, size), entries = task.matrix.shape, task.problem.edge_matrices[SIGNAL, OUTPUT]
            norms = jnp.full(size, safe_sqrt(rows * entries.variance))
            is_wild = has_exploded(model, task.y, norms, readout.estimate, None)
            is_wild &= status == Status.out_of_steps
            status = Status.where(is_wild, Status.diverged, status)
        return Outcome(readout, checked_for_misfit(status, model, view), state.progress.not_finite)

    def geometry(self, task: Task) -> Geometry:
        """Return the norms of the columns, which an 8-bit copy may have measured already."""
        known = (copy.matrix for copy in task.workspace.values() if copy.knows_columns)
        return Geometry(safe_sqrt(without_gradient(next(known, task.matrix).column_squares)))

    def variables(self, state: AMPState) -> AMPState:
        blank = jax.tree.map(lambda _: None, state)
        progress = replace(blank.progress, state=fixed_point_variables(state.progress.state))
        return replace(blank, progress=progress)

    def _in_float64(self, task: Task) -> Task:
        """Return the task with a copy of its problem in float64."""
        with jax.enable_x64():
            wide = np.dtype(float)
            return self.prepare(replace(task, problem=cast(task.problem, wide), dtype=wide))


def _is_cut_short(run: Run) -> bool:
    """Return whether the last chunk used all its steps on a right-hand side that is unfinished."""
    is_open = has_status(run.last.status, Status.out_of_steps)
    return not run.has_exploded and bool(np.any(is_open & (run.last.steps == run.length)))


def _warm_message(iteration: Iteration, start: WarmStart) -> WarmMessage:
    """Return a GLM's first message from a warm start, with the Onsager term if that is known."""
    if (cavity := start.cavity) is None or iteration.transport.structures:
        return WarmMessage(start.estimate, None, None)
    variance = cavity.variance if cavity.field.ndim == 2 else jnp.mean(cavity.variance)
    slope = variance / iteration.transport.gains[SIGNAL, OUTPUT]
    return WarmMessage(start.estimate, slope, cavity.score)


def _int8_copies(task: Task) -> dict[Edge, Int8Copy]:
    """Return 8-bit copies of the large matrices, if the run settles and nothing watches its way.

    Errors against a truth are compared with state evolution, so they must be AMP's own.
    """
    problem, options = task.problem, task.options
    is_watched = options.keeps_path or options.record is not None or bool(problem.instance.truth)
    if is_watched or options.steps < _LEAST_INT8_STEPS or not has_kernels():
        return {}
    matrices = {edge: stored.matrix for edge, stored in problem.edge_matrices.items()}
    large = {edge: matrix for edge, matrix in matrices.items() if Int8Copy.suits(matrix)}
    if not large or any(matrix.dtype != problem.dtype for matrix in large.values()):
        return {}
    network = problem.model.outline()
    if not network.estimates or network.columns or network.is_complex:
        return {}
    is_batched = (problem.count or 1) >= _LEAST_BATCH
    found = {edge: _kept_copy(matrix, is_batched) for edge, matrix in large.items()}
    return {edge: copy for edge, copy in found.items() if copy is not None}


_kept_copy = cached_by_identity(Int8Copy.of)
