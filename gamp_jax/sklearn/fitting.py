"""An estimator's fits along a path of penalties, by the solvers and the fallback of `solve`."""

from typing import NamedTuple

import numpy as np
from jaxtyping import PyTree
from sklearn.exceptions import ConvergenceWarning

from gamp_jax import losses, models, penalties
from gamp_jax._utils import checks
from gamp_jax.engine.status import Status
from gamp_jax.models.base import Problem
from gamp_jax.models.readouts import WarmStart
from gamp_jax.run.results import DivergenceError, Solution
from gamp_jax.run.trajectory import MOST_STEPS
from gamp_jax.sklearn.samples import Samples
from gamp_jax.solvers.base import AbstractHostSolver
from gamp_jax.solvers.convex.regression import Regression
from gamp_jax.solvers.fallback import Fallback
from gamp_jax.solvers.request import Request


class Fit(NamedTuple):
    """A `Fit` is the answer at one penalty."""

    weights: np.ndarray
    """These have the shape [features], or [features, k] for k targets or classes."""
    intercept: np.ndarray | float
    """This is the intercept for centred samples, and for least squares centred targets too."""
    steps: np.ndarray
    gap: np.ndarray
    method: str


class Fitter:
    """A `Fitter` fits the same samples at one penalty after another, each time from the last fit.

    Args:
        samples: the weighted and centred samples.
        y: the targets, labels ±1 or one-hot labels.
        steps: the estimator's `max_iter`.
        tolerance: the estimator's `tol`.
    """

    def __init__(
        self,
        samples: Samples,
        y: np.ndarray,
        steps: int | None = None,
        tolerance: float | None = None,
    ) -> None:
        self._samples, self._y, self._data = samples, y, samples.regression_data(y)
        self._steps = None if steps is None else min(checks.count("max_iter", steps), MOST_STEPS)
        self._tolerance = (
            None if tolerance is None else float(checks.non_negative("tol", tolerance))
        )
        self._problem: Problem | None = None
        self._host_state: PyTree = None
        """This is where a host solver last ended on the samples."""
        self._start: WarmStart | None = None
        """This is where a solver last ended on the compiled problem, which has other columns."""

    def __call__(self, l1: float, l2: float) -> Fit:
        """Return the fit that minimises Σ loss + `l1` ‖w‖₁ + `l2` ‖w‖²/2."""
        samples, regression = self._samples, None
        # Once a compiled solver has been needed, the path keeps to the compiled problem.
        is_compiled = self._problem is not None or (self._y.ndim == 1 and samples.suits_amp)
        if not is_compiled:
            is_batch = samples.is_linear and l1 > 0 and self._y.ndim == 2
            regression = Regression(self._data, l1, l2, is_batch, self._tolerance, self._host_state)
        request = Request(
            lambda: self._problem_at(l1, l2),
            steps=self._steps,
            tolerance=self._tolerance,
            start=self._start,
            stated_regression=regression,
        )
        found = Fallback().run(request)
        solution = _reported(found.solution)
        weights = np.asarray(solution.estimate)
        weights = weights.T if np.ndim(solution.steps) else weights
        if is_compiled or not isinstance(found.solver, AbstractHostSolver):
            self._start = WarmStart(solution.estimate, solution.cavity)
            weights, intercept = samples.unpadded(weights)
        else:
            self._host_state = found.state
            intercept = 0.0 if solution.intercept is None else np.asarray(solution.intercept)
        steps, gap = np.asarray(solution.steps), np.asarray(solution.gap)
        return Fit(weights, intercept, steps, gap, solution.method)

    def _problem_at(self, l1: float, l2: float) -> Problem:
        """Return the problem at these strengths, of one form for all, so a path compiles once."""
        samples, y = self._samples, self._samples.padded(self._y)
        penalty, loss = penalties.ElasticNet(l1, l2), losses.Square()
        if samples.intercept_level:
            is_feature = np.arange(samples.matrix.shape[1]) != samples.features
            penalty = penalties.Weighted(penalty, is_feature)
        if not samples.is_linear:
            y[samples.rows :] = y[0]  # A row of padding has no weight, but needs a label.
            loss = losses.Logistic() if y.ndim == 1 else losses.CrossEntropy()
            if np.any((weights := samples.padded(samples.weights)) != 1):
                loss = losses.Weighted(loss, weights)
        model, known = models.GLM(denoiser=penalty, loss=loss), self._problem
        self._problem = known.with_model(model) if known else model.observe(samples.matrix, y)
        return self._problem


def _reported(solution: Solution) -> Solution:
    """Return `solution`, after scikit-learn's warning if it has not converged."""
    if np.all(solution.converged):
        return solution
    if np.any(solution.diverged):
        raise DivergenceError("The solver diverged. Check the scale of the samples and targets.")
    cause = "it ran out of steps"
    if np.any(solution.status == Status.unbounded):
        cause = "no finite optimum exists, as the classes are separable. Add a penalty"
    checks.warn(f"The solver did not converge: {cause}.", ConvergenceWarning)
    return solution
