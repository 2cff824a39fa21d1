"""What a compiled solver's `init`, `step` and `terminate` receive."""

from dataclasses import replace

import equinox as eqx
import numpy as np
from jaxtyping import Array, ArrayLike, PyTree

from gamp_jax.engine.damping import Damping
from gamp_jax.engine.loop import default_tolerance
from gamp_jax.models.base import Problem
from gamp_jax.models.glm import GLM, OUTPUT, SIGNAL
from gamp_jax.models.readouts import WarmStart
from gamp_jax.operators.matrix import AbstractMatrix
from gamp_jax.run.trajectory import Options
from gamp_jax.solvers.glms import glm_of, matrix_of


class Task(eqx.Module):
    """A `Task` is the pytree that a solver works on: a problem with the options of its run.

    Within `init`, `step` and `terminate` it has one right-hand side, and all its arrays have the
    precision `dtype`. The driver maps over several right-hand sides.
    """

    problem: Problem
    options: Options
    start: WarmStart | None
    """If the run has a warm start, `start.estimate` is the estimate to begin from."""
    key: Array | None
    """This is the user's random key, if one was given."""
    dtype: np.dtype = eqx.field(static=True)
    """This is the real floating type in which the steps are taken."""
    workspace: PyTree = None
    """This holds whatever the solver's `prepare` and `bind` computed, such as a factorisation."""

    @property
    def model(self) -> GLM:
        """Return the GLM. Its `input` is the prior or penalty, and `output` the channel or loss."""
        return glm_of(self.problem)

    @property
    def matrix(self) -> AbstractMatrix:
        """Return the GLM's matrix A, with `shape`, `times`, `adjoint_times` and `to_array`."""
        return matrix_of(self.problem)

    @property
    def y(self) -> Array:
        """Return the GLM's observations."""
        return self.problem.instance.data[OUTPUT]

    @property
    def signal_shape(self) -> tuple[int, ...]:
        """Return the shape of the GLM's signal: (d,), or (d, q) if it has q columns."""
        return self.problem.instance.rows[SIGNAL].count, *self.model.row_shape

    @property
    def tolerance(self) -> Array | float:
        """Return the relative change below which the run has settled."""
        given = self.options.tolerance
        return default_tolerance(self.dtype) if given is None else given

    def with_workspace(self, workspace: PyTree) -> "Task":
        """Return the task with this `workspace`, as a solver's `prepare` does."""
        return replace(self, workspace=workspace)

    def with_tolerance(self, tolerance: ArrayLike | None) -> "Task":
        """Return the task with another tolerance, where None stands for the default."""
        return replace(self, options=replace(self.options, tolerance=tolerance))

    def with_damping(self, share: ArrayLike) -> "Task":
        """Return the task with a fixed damping: the `share` of its old value that a step keeps."""
        share = share if isinstance(share, Array) else np.asarray(share, self.dtype)
        return replace(self, options=replace(self.options, damping=Damping(share)))  # pyright: ignore[reportArgumentType]
