"""A penalised regression in NumPy, as coordinate descent and Newton's method take it.

These two solvers run on the host and compile no JAX program, so the estimators answer at once.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import ArrayLike, PyTree

from gamp_jax._backend import holds_users_code
from gamp_jax.models.base import Problem
from gamp_jax.models.glm import GLM, OUTPUT
from gamp_jax.operators.matrix import HostMatrix
from gamp_jax.solvers.convex.duality import ACCEPTED_GAP
from gamp_jax.solvers.convex.linear_predictor import LinearPredictor
from gamp_jax.solvers.convex.working_set import WorkingSet
from gamp_jax.solvers.glms import matrix_of

Family = Literal["gaussian", "binomial", "multinomial"]


@dataclass(frozen=True, eq=False)
class RegressionData:
    """`RegressionData` holds a matrix and its targets, and what all fits to them can share.

    The fitted values are z = (A − `ones` · `means`ᵀ) W + `ones` · bᵀ, with an intercept b.
    """

    load_matrix: Callable[[], HostMatrix]
    """This returns A. It is called only once a solver runs, since it may copy A from a device."""
    targets: np.ndarray
    """These are numbers, labels ±1 or one-hot labels, with the shape [n] or [n, k]."""
    family: Family = "gaussian"
    """The loss is the square, the logistic loss or the cross-entropy."""
    row_weights: np.ndarray | None = None
    """These weigh each row's loss on labels. For the square, scale the rows instead."""
    ones: np.ndarray | None = None
    """This is the intercept's column, if there is an intercept."""
    means: np.ndarray | None = None
    """These are the coefficients of the regression of A's columns on `ones`."""

    @cached_property
    def matrix(self) -> HostMatrix:
        """Return the matrix A."""
        return self.load_matrix()

    @cached_property
    def working_set(self) -> WorkingSet:
        """Return the columns that descent has gathered so far, for all targets and penalties."""
        if self.ones is None:
            return WorkingSet(self.matrix)
        ones = self.ones.astype(float)
        return WorkingSet(self.matrix, ones / np.linalg.norm(ones))

    @cached_property
    def predictor(self) -> LinearPredictor:
        """Return the map from weights and intercepts to fitted values, for Newton's method."""
        rows, size = self.matrix.shape
        ones = np.zeros(rows) if self.ones is None else self.ones
        return LinearPredictor(
            self.matrix, ones, np.zeros(size) if self.means is None else self.means
        )


@dataclass(frozen=True, eq=False)
class Regression:
    """A `Regression` is the problem of minimising Σ loss(y, z) + `l1` ‖W‖₁ + `l2` ‖W‖²/2."""

    data: RegressionData
    l1: float
    l2: float
    is_batch: bool = False
    """This says whether each column of the targets is a problem with a result of its own."""
    aim: float | None = None
    """The fit stops at this duality gap. By default each solver aims far below the accepted gap."""
    previous: PyTree = None
    """This is the last state of a fit to the same data, from which the same solver goes on."""

    @classmethod
    def of(cls, problem: Problem, tolerance: ArrayLike | None) -> "Regression | None":
        """Return a GLM's problem as a regression, or None if the host's solvers cannot take it.

        They need a stored real matrix, an elastic net, and a loss of one of their three families.
        Whatever the user's `tolerance`, they go on to the accepted duality gap.
        """
        model = problem.model
        if not (isinstance(model, GLM) and model.is_convex) or model.is_complex:
            return None
        (penalty, loss), matrix = model.objective_terms(), matrix_of(problem)
        if holds_users_code((penalty, loss)) or not matrix.is_stored:
            return None
        if loss.family is None or (strengths := penalty.elastic_net()) is None:
            return None
        y = np.asarray(problem.instance.data[OUTPUT])
        data = RegressionData(matrix.on_host, y.T if problem.count else y, loss.family)
        aim = None if tolerance is None else min(float(np.asarray(tolerance)), ACCEPTED_GAP)
        return cls(data, float(strengths[0]), float(strengths[1]), problem.count is not None, aim)

    @property
    def accepted_gap(self) -> float:
        """Return the duality gap below which a fit has converged."""
        return max(self.aim or 0.0, ACCEPTED_GAP)


class HostTask(NamedTuple):
    """A `HostTask` is what a host solver's `init`, `step` and `terminate` receive."""

    regression: Regression
    most_steps: int
    start: np.ndarray | None = None
    """These are the weights to start from. For a batch they lead with its axis."""


class HostFit(NamedTuple):
    """A `HostFit` is a host solver's answer. For a batch, each array leads with its axis."""

    weights: np.ndarray
    intercept: np.ndarray | None
    """This is the intercept b, unless it was projected out."""
    fitted: np.ndarray
    """These are the fitted values z."""
    gap: np.ndarray
    steps: np.ndarray
