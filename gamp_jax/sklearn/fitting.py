"""Fits along a path of penalties, each by the quickest method that certifies it."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from gamp_jax import losses, models, penalties
from gamp_jax._utils import checks
from gamp_jax.engine.status import Status
from gamp_jax.models.base import Problem
from gamp_jax.run.results import DivergenceError, Solution
from gamp_jax.sklearn import newton
from gamp_jax.sklearn.samples import Samples
from gamp_jax.solvers.convex.coordinate_descent import Descended, Descent
from gamp_jax.solvers.solve import solve


class Fit(NamedTuple):
    weights: np.ndarray
    intercept: Any
    """For centred samples, and centred targets of least squares."""
    steps: Any
    gap: Any
    method: str


class Fitter:
    """Each fit starts from the last. `y` holds targets, labels ±1 or one-hot labels."""

    def __init__(
        self, data: Samples, y: np.ndarray, steps: Any = None, tolerance: Any = None
    ) -> None:
        self._data, self._y = data, y
        self._steps = None if steps is None else checks.count("max_iter", steps)
        self._tolerance = (
            None if tolerance is None else float(checks.non_negative("tol", tolerance))
        )
        self._problem: Problem | None = None
        self._solution: Solution | None = None

    def __call__(self, l1: float, l2: float) -> Fit:
        """For these strengths of ‖w‖₁ and ‖w‖²/2, beside the summed loss."""
        fit = None
        if self._problem is None and self._data.is_linear and l1:
            fit = self._by_descent(l1, l2)
        elif self._problem is None and self._suits_newton(l1, l2):
            fit = self._by_newton(l1, l2)
        return fit or self._by_solve(l1, l2)

    def _suits_newton(self, l1: float, l2: float) -> bool:
        is_possible = self._y.ndim == 1 if l1 else l2 > 0
        return is_possible and (
            self._data.is_linear or self._y.ndim == 2 or not self._data.suits_amp
        )

    @cached_property
    def _descents(self) -> list[Descent]:
        columns = self._data.working_set()
        return [Descent(columns, target) for target in np.atleast_2d(self._y.T)]

    @cached_property
    def _newton(self) -> newton.Newton:
        return self._data.newton(self._y.size // len(self._y))

    def _by_descent(self, l1: float, l2: float) -> Fit | None:
        each = [
            descent.minimise(l1, l2, self._tolerance, self._steps) for descent in self._descents
        ]
        found = Descended(*map(np.array, zip(*each, strict=True))) if self._y.ndim == 2 else each[0]
        return self._if_final(found, found.weights.T, 0.0, "descent")

    def _by_newton(self, l1: float, l2: float) -> Fit | None:
        y, is_linear = self._y.reshape(len(self._y), -1), self._data.is_linear
        loss = newton.square(y) if is_linear else newton.logistic(y, self._data.weights)
        found = self._newton.minimise(loss, l1, l2, self._tolerance, self._steps, is_linear)
        weights = found.weights.reshape(-1, *self._y.shape[1:])
        return self._if_final(found, weights[:-1], weights[-1], "newton")

    def _if_final(self, found: Descended, weights: Any, intercept: Any, method: str) -> Fit | None:
        if not (converged := np.all(found.converged)) and np.max(found.steps) != self._steps:
            return None
        _warn_unless(converged, "it ran out of steps")
        return Fit(weights, intercept, found.steps, found.gap, method)

    def _by_solve(self, l1: float, l2: float) -> Fit:
        data, y, loss = self._data, self._data.padded(self._y), losses.Square()
        if not data.is_linear:  # A row of padding has no weight, but needs a label.
            y[data.rows :], loss = y[0], losses.Logistic() if y.ndim == 1 else losses.CrossEntropy()
        model, problem = stated(data, l1, l2, loss), self._problem
        self._problem = problem.with_model(model) if problem else model.observe(data.matrix, y)
        options = {"steps": self._steps, "tolerance": self._tolerance, "throw": False}
        self._solution = found = reported(solve(self._problem, start=self._solution, **options))
        return Fit(*data.unpadded(found.estimate), found.steps, found.gap, found.method)


def stated(data: Samples, l1: float, l2: float, loss: Any) -> models.GLM:
    """The model, of one form for all strengths, so that a path compiles once."""
    penalty: Any = penalties.ElasticNet(l1, l2)
    if data.level:
        penalty = penalties.Weighted(penalty, np.arange(data.matrix.shape[1]) != data.features)
    if not data.is_linear and np.any((weights := data.padded(data.weights)) != 1):
        loss = losses.Weighted(loss, weights)
    return models.GLM(denoiser=penalty, loss=loss)


def reported(solution: Solution) -> Solution:
    """`solution`, after scikit-learn's warning if it has not converged."""
    if np.any(solution.diverged):
        raise DivergenceError("The solver diverged. Check the scale of the samples and targets.")
    cause = "it ran out of steps"
    if np.any(solution.status == Status.unbounded):
        cause = "no finite optimum exists, as the classes are separable. Add a penalty"
    _warn_unless(np.all(solution.converged), cause)
    return solution


def _warn_unless(converged: Any, cause: str) -> None:
    if not converged:
        checks.warn(f"The solver did not converge: {cause}.", ConvergenceWarning)
