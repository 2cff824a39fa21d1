"""The interface that every solver has: `supports`, `init`, `step` and `terminate`."""

import abc
from collections.abc import Iterator
from typing import ClassVar, Generic, NamedTuple, TypeVar

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, PyTree

from gamp_jax._utils.numerics import safe_sqrt
from gamp_jax.autodiff.discontinuities import without_gradient
from gamp_jax.engine.status import Status
from gamp_jax.models.glm import GLM, OUTPUT, SIGNAL
from gamp_jax.models.readouts import Cavity, Readout
from gamp_jax.run.trajectory import MOST_STEPS, Metrics, View
from gamp_jax.solvers.certificates import checked_for_residuals, has_exploded
from gamp_jax.solvers.convex.duality import Geometry
from gamp_jax.solvers.convex.regression import HostFit, HostTask
from gamp_jax.solvers.glms import typical_curvature, view_of_estimate
from gamp_jax.solvers.request import Request
from gamp_jax.solvers.run import Run
from gamp_jax.solvers.task import Task

AnyTask = TypeVar("AnyTask")
State = TypeVar("State")


class AbstractMethod(abc.ABC, Generic[AnyTask, State]):
    """A method is an iteration that the driver can run, in a compiled program or on the host."""

    name: ClassVar[str] = "custom"
    """A result reports this name as its `method`."""
    requirement: ClassVar[str] = (
        "This solver needs a GLM that its `supports` accepts. It takes no summary= or covariance=, "
        "and takes damping= only if it sets takes_damping."
    )
    """This is the error that a user gets who asks for the method where it is not supported."""
    usual_steps: ClassVar[int] = 500
    """The method gives up after this many steps, unless the user gives another limit."""

    @abc.abstractmethod
    def supports(self, request: Request) -> bool:
        """Return whether the method can solve `request.problem`. This runs on the host."""

    def can_serve(self, request: Request) -> bool:
        """Return whether the method supports the problem, and can honour all the call's options."""
        return self.supports(request)

    @abc.abstractmethod
    def init(self, task: AnyTask) -> State:
        """Return the state before the first step."""

    @abc.abstractmethod
    def step(self, task: AnyTask, state: State) -> State:
        """Return the state after one more step."""

    @abc.abstractmethod
    def terminate(self, task: AnyTask, state: State) -> tuple[Array | bool, Status]:
        """Return whether to stop at `state`, and the status that the run has if it ends there."""


class AbstractHostSolver(AbstractMethod[HostTask, State]):
    """A host solver fits a penalised regression in NumPy, and so compiles no JAX program.

    It is no equinox Module, since looking up a Module's methods would double a small fit's time.
    """

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"

    @abc.abstractmethod
    def postprocess(self, task: HostTask, state: State) -> HostFit:
        """Return the fit at the last `state`, with its duality gap."""


class Outcome(NamedTuple):
    """An `Outcome` is what a solver reads from its last state."""

    readout: Readout
    status: Status
    not_finite: Bool[Array, " edges"] | None = None
    """This marks the edges on which a NaN or an infinity appeared, if the solver knows."""
    least_gap: Array | None = None
    """The duality gap of a convex GLM is reported as at least this."""


class AbstractSolver(eqx.Module, AbstractMethod[Task, PyTree]):
    """A solver is an iteration in JAX. Subclass this, and pass an instance as `solve`'s `method=`.

    A subclass sets `name`, and defines `supports`, `init` and `step`. For a GLM that is enough if
    its state is a pytree with two attributes: `estimate`, the current estimate of the signal, and
    `change`, the relative change in the last step, which `init` sets to infinity.

    The driver compiles the loop, stops it, maps it over right-hand sides, and gives it metrics,
    records, gradients and, on a convex GLM, a duality gap. The other methods let a solver do more.
    """

    reads_matrices: ClassVar[bool] = True
    """This is false if the steps read only the workspace, so that their program omits A."""
    serves_any_model: ClassVar[bool] = False
    """This is true if `view` and `postprocess` serve any model, and summaries and covariances."""
    takes_damping: ClassVar[bool] = False
    """This is true if `step` applies `task.options.damping`. Otherwise `damping=` is refused."""
    family: ClassVar[str | None] = None
    """Solvers of one family have one kind of state, so each can go on where another stopped."""
    can_explode: ClassVar[bool] = True
    """This is false if the solver converges from anywhere, so that no detour is a failure."""
    longest_chunk: ClassVar[int] = MOST_STEPS
    """A run that need not settle, as with a user's denoiser, by default ends by this step."""
    trims_history: ClassVar[bool] = True
    """This is true if, with no `steps=`, the metrics have one entry for each step taken."""

    def can_serve(self, request: Request) -> bool:
        is_plain = isinstance(request.problem.model, GLM) and not request.options.keeps_path
        if not (is_plain or self.serves_any_model):
            return False
        return (self.takes_damping or request.damping is None) and self.supports(request)

    def terminate(self, task: Task, state: PyTree) -> tuple[Array, Status]:
        """Return whether to stop at `state`, and the status that the run has if it ends there.

        By default the run converges once `state.change` is below the tolerance, and diverges once
        that or the estimate is not a number.
        """
        is_settled, diverged = state.change < task.tolerance, jnp.isnan(state.change)
        diverged |= ~jnp.all(jnp.isfinite(state.estimate))
        status = Status.where(is_settled, Status.converged, Status.out_of_steps)
        return is_settled | diverged, Status.where(diverged, Status.diverged, status)

    def prepare(self, task: Task) -> Task:
        """Return the task with a `workspace` that all steps and right-hand sides share.

        This runs once, outside the compiled program. It is the place for a factorisation.
        """
        return task

    def bind(self, task: Task) -> Task:
        """Return the task with a `workspace` for one right-hand side, before the loop begins."""
        return task

    def resume(self, run: Run) -> None:
        """Adjust a `run` that this solver takes over from another of its `family`."""

    def schedule(self, run: Run) -> Iterator[int]:
        """Yield the length of each compiled chunk of steps. By default there is one chunk.

        The driver updates `run` after each chunk, and a solver may then change its task or state.
        """
        yield run.allowance.patience(self.usual_steps)

    def view(self, task: Task, state: PyTree) -> View:
        """Return every vertex at `state`, as metrics and records see it."""
        return view_of_estimate(task.problem, state.estimate, task.matrix.times(state.estimate))

    def metrics(self, task: Task, view: View) -> Metrics:
        """Return the metrics of one step. By default they leave out those that need AMP's law."""
        return task.model.unstructured().metrics(view)

    def postprocess(self, task: Task, state: PyTree, status: Status) -> Outcome:
        """Return the estimate and the final status of a run that ends at `state` with `status`.

        By default a convex GLM is then certified from `dual_point`. On any other, an estimate
        that is far too large has diverged, and residuals that are far too large are a misfit.
        """
        model, estimate = task.model, state.estimate
        fitted, squares = task.matrix.times(estimate), task.matrix.column_squares()
        if not model.is_convex:
            is_wild = has_exploded(model, task.y, safe_sqrt(squares), estimate, None)
            status = Status.where(is_wild, Status.diverged, status)
            return Outcome(Readout(estimate), checked_for_residuals(status, model, task.y, fitted))
        score, variance = self.dual_point(task, state), 1 / typical_curvature(model, task.y)
        precision = jnp.mean(squares) / variance
        gradient, mean = task.matrix.adjoint_times(score), fitted - variance * score
        field, freedom = gradient + precision * estimate, jnp.full_like(variance, 0.5)
        if estimate.ndim == 2:
            identity = jnp.eye(estimate.shape[1], dtype=task.dtype)
            precision, variance = precision * identity, variance * identity
        cavity = Cavity(field, precision, mean, variance, score, gradient, freedom)
        return Outcome(Readout(estimate, cavity=cavity), status)

    def dual_point(self, task: Task, state: PyTree) -> Array:
        """Return the dual variable s of a convex GLM, of the shape of A x, for its duality gap.

        At the minimiser −s is a subgradient of the loss. By default s is minus the loss's slope,
        which cannot certify a loss with a kink. A wrong s can only make the gap larger.
        """
        return self.view(task, state)[OUTPUT].message[SIGNAL]

    def geometry(self, task: Task) -> Geometry:
        """Return what the duality gap of a convex GLM needs to know about the matrix."""
        return Geometry(safe_sqrt(without_gradient(task.matrix.column_squares)))

    def variables(self, state: PyTree) -> PyTree:
        """Return `state` with None in place of the parts that solve no fixed-point equation.

        The implicit gradient needs this. By default it keeps all floating arrays but `change`.
        """
        blank = eqx.tree_at(lambda state: state.change, state, None)
        return eqx.filter(blank, eqx.is_inexact_array)


Method = AbstractSolver | AbstractHostSolver
"""These are the two kinds of method that the driver runs."""
