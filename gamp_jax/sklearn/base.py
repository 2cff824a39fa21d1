"""What the estimators share: checking their data, and solving along a path."""

import warnings
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_is_fitted, validate_data

from gamp_jax import checks, losses, models, penalties
from gamp_jax.engine.status import Status
from gamp_jax.results import DivergenceError, Solution
from gamp_jax.sklearn.samples import Samples
from gamp_jax.solvers.descent import Descent
from gamp_jax.solvers.ladder import solve


class Fit(NamedTuple):
    estimate: Any
    steps: Any
    gap: Any
    method: str


def fits(
    data: Samples,
    y: np.ndarray,
    loss: Any,
    strengths: Iterable[tuple[float, float]],
    steps: int | None = None,
    tolerance: float | None = None,
) -> Iterator[Fit]:
    """For each pair of L1 and L2 strengths, starting from the fit for the last."""
    steps = None if steps is None else checks.count("max_iter", steps)
    tolerance = None if tolerance is None else float(checks.non_negative("tol", tolerance))
    descents: list[Descent] = []
    problem = solution = None
    for l1, l2 in strengths:
        if data.is_linear and l1 > 0 and problem is None:
            if not descents:
                columns = data.working_set()
                descents = [Descent(columns, target) for target in np.atleast_2d(y.T)]
            found = [descent.minimise(l1, l2, tolerance, steps) for descent in descents]
            weights, gap, sweeps, converged = (
                np.array(part) if y.ndim == 2 else part[0] for part in zip(*found, strict=True)
            )
            if np.all(converged) or np.max(sweeps) == steps:
                _warn_unless(np.all(converged), "it ran out of steps")
                yield Fit(weights.T, sweeps, gap, "descent")
                continue
        model = stated(data, l1, l2, loss)
        problem = (
            problem.with_model(model) if problem else model.observe(data.matrix, data.padded(y))
        )
        solution = solve(problem, start=solution, throw=False, steps=steps, tolerance=tolerance)
        yield Fit(reported(solution).estimate, solution.steps, solution.gap, solution.method)


def stated(data: Samples, l1: float, l2: float, loss: Any) -> models.GLM:
    """The model, of one form for all strengths, so that a path compiles once."""
    penalty: Any = penalties.ElasticNet(l1, l2)
    if data.level:
        penalty = penalties.Weighted(penalty, np.arange(data.matrix.shape[1]) != data.features)
    if not data.is_linear and np.any((weights := data.padded(data.weights)) != 1):
        loss = losses.Weighted(loss, weights)
    return models.GLM(denoiser=penalty, loss=loss)


class AbstractEstimator(BaseEstimator):
    coef_: np.ndarray
    intercept_: Any

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _validated(self, X: Any, y: Any, **options: Any) -> Any:
        checks.instance("fit_intercept", vars(self)["fit_intercept"], bool | np.bool_, "a boolean")
        formats = ["csr", "csc", "coo"] if self.__sklearn_tags__().input_tags.sparse else False
        # `Samples` checks that X is finite, in a pass that it makes anyway.
        options |= {"dtype": [np.float64, np.float32], "ensure_all_finite": False}
        return validate_data(self, X, y, accept_sparse=formats, **options)

    def _scores(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        samples: Any = validate_data(self, X, accept_sparse=["csr", "csc", "coo"], reset=False)
        return samples @ self.coef_.T + self.intercept_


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
        warnings.warn(f"The solver did not converge: {cause}.", ConvergenceWarning, stacklevel=5)
