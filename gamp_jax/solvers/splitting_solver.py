"""What VAMP, ADMM and EP share as solvers: the choice of a linear step, and the splitting steps."""

import abc
import math
from dataclasses import replace
from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from gamp_jax._backend import cached_by_identity, compiled, float64_if, is_transforming
from gamp_jax._utils.numerics import cast
from gamp_jax.engine.damping import Damping
from gamp_jax.engine.loop import default_tolerance
from gamp_jax.engine.status import Status
from gamp_jax.factors.base import AbstractInput, AbstractPrior
from gamp_jax.models.base import Problem
from gamp_jax.models.glm import OUTPUT, SIGNAL
from gamp_jax.models.readouts import Readout
from gamp_jax.operators.base import AbstractFast, AbstractOperator
from gamp_jax.operators.functions import Functions
from gamp_jax.operators.sharded import Sharded
from gamp_jax.operators.sparse import Sparse
from gamp_jax.run.trajectory import View
from gamp_jax.solvers.base import AbstractSolver, Outcome
from gamp_jax.solvers.certificates import checked_for_misfit, has_exploded
from gamp_jax.solvers.convex.duality import Geometry
from gamp_jax.solvers.glms import fits_in_float64, glm_of, matrix_of
from gamp_jax.solvers.linear_step import (
    AbstractLinearStep,
    ConjugateGradientStep,
    FastTransformStep,
    FromFactors,
    SVDStep,
)
from gamp_jax.solvers.splitting import SplitState, Splitting
from gamp_jax.solvers.task import Task
from gamp_jax.transports import resources

CHUNK = 100
"""The host looks at a run's progress after every this many steps."""
_MOST_FLOPS = 5e11
"""A matrix is factorised if n·d·min(n, d) is at most this."""
_MOST_DENSIFIED = 2**24
"""A sparse matrix or an operator is factorised only if it has at most this many entries."""

_factorise = compiled(SVDStep.of)
_kept_factors = cached_by_identity(_factorise)
"""The factors live as long as their matrix, so a path of penalties computes them once."""
_diagonalise, _sample_spectrum = compiled(FastTransformStep.of), compiled(ConjugateGradientStep.of)


class AbstractSplittingSolver(AbstractSolver):
    """A splitting solver alternates a GLM's two factors with a linear step that couples them."""

    matches_moments: ClassVar[bool] = True
    """This is true for VAMP and EP, whose precisions follow the slopes, and false for ADMM."""
    default_dampings: ClassVar[tuple[float, ...]]
    """Unless the user gives a damping, the solver tries these in turn."""
    usual_steps: ClassVar[int] = 5000
    longest_chunk: ClassVar[int] = CHUNK
    reads_matrices: ClassVar[bool] = False
    takes_damping: ClassVar[bool] = True

    @abc.abstractmethod
    def linear_step(self, problem: Problem) -> AbstractLinearStep:
        """Return the linear step for a problem. Outside a transform, JAX has float64 here."""

    def dampings(self, asked: Damping) -> tuple[Array | float, ...]:
        """Return the dampings to try in turn: the one that was `asked` for, or the defaults."""
        if asked.adaptive:
            return self.default_dampings
        return (0.0 if asked.share is None else asked.share,)

    def prepare(self, task: Task) -> Task:
        """Return the task with the linear step as its workspace, and in that step's precision.

        Outside a transform a factorisation is in float64, whatever the data's precision. The
        default tolerance remains that of the data.
        """
        problem = task.problem
        with float64_if(True):
            linear = self.linear_step(problem)
        if isinstance(task.matrix, Functions) and isinstance(linear, SVDStep):
            # The functions may be in float32, which is too coarse for the duality gap.
            stored = replace(problem.edge_matrices[SIGNAL, OUTPUT], matrix=FromFactors(linear))
            problem = replace(problem, edge_matrices={(SIGNAL, OUTPUT): stored})
        if task.options.tolerance is None:
            task = task.with_tolerance(np.asarray(default_tolerance(task.dtype)))
        return replace(task, problem=problem, workspace=linear, dtype=np.dtype(linear.norms.dtype))

    def bind(self, task: Task) -> Task:
        """Return the task with the `Splitting` iteration as its workspace."""
        splitting = Splitting.of(task.problem, task.workspace, task.key, self.matches_moments)
        return task.with_workspace(splitting)

    def init(self, task: Task) -> SplitState:
        return task.workspace.begin(task.start)

    def step(self, task: Task, state: SplitState) -> SplitState:
        return task.workspace.step(state, self.dampings(task.options.damping)[0])

    def view(self, task: Task, state: SplitState) -> View:
        return task.workspace.view(state)

    def postprocess(self, task: Task, state: SplitState, status: Status) -> Outcome:
        splitting: Splitting = task.workspace
        model, linear, view = splitting.model, splitting.linear_step, splitting.view(state)
        is_wild = splitting.is_wild(state.estimate) if model.is_convex else jnp.array(True)
        if self.can_explode:
            fitted = linear.times(state.signal.point)
            has_grown = has_exploded(model, task.y, linear.norms, state.estimate, fitted)
            is_lost = is_wild & has_grown & (status == Status.out_of_steps)
            status = Status.where(is_lost, Status.diverged, status)
        # A gap is relative to the objective, and so can stay small in a run that explodes.
        least_gap = jnp.where(is_wild, jnp.inf, 0 * state.change) if model.is_convex else None
        variance = model.readout(view).variance if isinstance(model.input, AbstractPrior) else None
        readout = Readout(state.estimate, variance, cavity=splitting.cavity(state))
        return Outcome(readout, checked_for_misfit(status, model, view), least_gap=least_gap)

    def geometry(self, task: Task) -> Geometry:
        return Geometry(task.workspace.norms, task.workspace.conditioning())


class AbstractScalarSplittingSolver(AbstractSplittingSolver):
    """These solvers give all entries one precision, so that one factorisation serves all steps."""

    may_factorise: bool = eqx.field(static=True, default=True, kw_only=True)
    """If this is false, or the matrix is too large, conjugate gradients take the linear steps."""
    family: ClassVar[str | None] = "scalar splitting"

    def linear_step(self, problem: Problem) -> AbstractLinearStep:
        return scalar_linear_step(problem, self.may_factorise)


def scalar_linear_step(problem: Problem, may_factorise: bool) -> AbstractLinearStep:
    """Return the quickest linear step for precisions that all entries share.

    That is a fast operator's own transform, or else a singular value decomposition if one is
    allowed and affordable, or else conjugate gradients.
    """
    model, matrix = glm_of(problem), matrix_of(problem)
    # A function needs white noise, and a prior of rows one precision for all.
    evenly = not isinstance(model.input, AbstractInput) or bool(
        model.column_count and isinstance(model.input, AbstractPrior)
    )
    is_widened = model.is_convex and not is_transforming() and fits_in_float64(problem)
    entries, dtype = math.prod(matrix.shape), np.dtype(float) if is_widened else problem.dtype
    if isinstance(matrix, AbstractFast):
        return _diagonalise(cast(matrix, dtype))
    if is_transforming():
        return _factorise(matrix, dtype, evenly)
    may_factorise &= entries * min(matrix.shape) <= _MOST_FLOPS
    may_factorise &= resources.fits(3 * entries, float) and not isinstance(matrix, Sharded)
    may_factorise &= entries <= _MOST_DENSIFIED or not isinstance(matrix, Sparse | AbstractOperator)
    if may_factorise:
        return _kept_factors(matrix, np.dtype(float), evenly)
    return _sample_spectrum(cast(matrix, dtype), evenly)
