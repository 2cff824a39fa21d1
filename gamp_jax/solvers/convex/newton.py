"""Newton's method for ridge and logistic regression, on the host.

A step comes from conjugate gradients or, with an L1 term, from coordinate descent.
"""

from collections.abc import Callable
from functools import partial
from typing import ClassVar, NamedTuple

import numpy as np
import scipy

from gamp_jax.engine.status import Status
from gamp_jax.solvers.base import AbstractHostSolver
from gamp_jax.solvers.convex.descent import LeastSquares
from gamp_jax.solvers.convex.duality import ACCEPTED_GAP
from gamp_jax.solvers.convex.elastic_net_gap import elastic_net_gap
from gamp_jax.solvers.convex.gap_scale import typical
from gamp_jax.solvers.convex.regression import HostFit, HostTask, Regression, RegressionData
from gamp_jax.solvers.convex.working_set import MOST_COLUMNS, WorkingSet
from gamp_jax.solvers.request import Request

_AIM = 1e-18
"""With an L2 term the gap is the square of the weights' error, and by default ends below this."""
_MOST_PRODUCTS = 1000
"""Conjugate gradients take at most this many products for one Newton step."""

LinearMap = Callable[[np.ndarray], np.ndarray]


class Expansion(NamedTuple):
    """An `Expansion` holds the value and two derivatives of the loss at some fitted values z."""

    terms: np.ndarray
    """These are the losses on each row."""
    slopes: np.ndarray
    curvatures: np.ndarray
    shares: np.ndarray | None = None
    """If classes compete, a row's Hessian is diag(`curvatures`) − `curvatures` · `shares`ᵀ."""

    @classmethod
    def at(cls, data: RegressionData, z: np.ndarray) -> "Expansion":
        """Return the expansion of the data's loss at `z`, which has the shape [n, k]."""
        y = data.targets.reshape(z.shape)
        if data.family == "gaussian":
            return cls(np.sum((z - y) ** 2, axis=1) / 2, z - y, np.ones((len(y), 1)))
        weights = 1.0 if data.row_weights is None else data.row_weights[:, None]
        if data.family == "binomial":
            miss, terms = scipy.special.expit(-y * z), -weights * scipy.special.log_expit(y * z)
            return cls(
                terms[:, 0], -weights * y * miss, weights * miss * scipy.special.expit(y * z)
            )
        shares = np.exp(logs := scipy.special.log_softmax(z, axis=1))
        terms = -np.sum(weights * y * logs, axis=1)
        return cls(terms, weights * (shares - y), weights * shares, shares)


class Point(NamedTuple):
    """A `Point` holds some coefficients, and all that one pass over the matrix says of them."""

    coefficients: np.ndarray
    """These are the weights W, with the intercepts b as a last row."""
    fitted: np.ndarray
    loss: Expansion
    gradient: np.ndarray
    """This is the gradient of the loss and of the L2 term in the coefficients."""
    gap: float


class NewtonState(NamedTuple):
    """A `NewtonState` holds the present point, and what stays the same during a fit."""

    point: Point
    origin: Expansion
    """This is the loss at z = 0, against which the fit's progress is measured."""
    usual_loss: float
    """A loss of this size is never taken for an outlier's."""
    exact_solver: LinearMap | None
    """For least squares on a dense matrix of moderate size, this divides by the Hessian."""
    steps: int = 0
    is_stuck: bool = False
    """This says whether rounding errors allow no more progress."""


class Newton(AbstractHostSolver[NewtonState]):
    """Newton's method solves ridge and logistic regression on any stored matrix, on the host."""

    name: ClassVar[str] = "newton"
    requirement: ClassVar[str] = (
        "Newton's method needs Square or CrossEntropy with a positive L2, or Logistic with a "
        "positive L1, L2 or ElasticNet, on a real array or a sparse matrix with one right-hand "
        "side. It takes no record= or damping=, and runs under no transform."
    )
    usual_steps: ClassVar[int] = 100

    def supports(self, request: Request) -> bool:
        if (regression := request.regression) is None or regression.is_batch:
            return False
        return regression.data.family == "binomial" if regression.l1 else regression.l2 > 0

    def init(self, task: HostTask) -> NewtonState:
        regression, data = task.regression, task.regression.data
        predictor, is_square = data.predictor, data.family == "gaussian"
        coefficients = np.zeros((len(predictor.is_penalised), data.targets[0].size))
        if isinstance(regression.previous, NewtonState):
            coefficients = regression.previous.point.coefficients
        elif task.start is not None:
            coefficients[:-1] = task.start.reshape(len(task.start), -1)
        if regression.l1:
            predictor.store_by_columns()
        is_direct = is_square and predictor.is_dense and min(data.matrix.shape) <= MOST_COLUMNS
        exact_solver = predictor.ridge_solver(regression.l2) if is_direct else None
        origin = Expansion.at(data, np.zeros((len(data.targets), coefficients.shape[1])))
        usual = 0.0 if is_square else float(typical(origin.terms))
        point = _measured(regression, coefficients, origin, usual)
        return NewtonState(point, origin, usual, exact_solver)

    def step(self, task: HostTask, state: NewtonState) -> NewtonState:
        """Return the state after a Newton step with a line search.

        A float32 matrix is copied to float64 once the steps stop halving the gap.
        """
        regression, predictor, old = task.regression, task.regression.data.predictor, state.point
        with np.errstate(all="ignore"):  # A step that is not finite fails the line search.
            if regression.l1:
                direction = _proximal_direction(regression, old)
            else:
                accuracy = min(0.1, max(old.gap**0.25, 0.1 * (_aim(regression) / old.gap) ** 0.5))
                direction = _newton_direction(regression, old, accuracy, state.exact_solver)
            moved = _line_search(regression, old, direction)
        if moved is None and not predictor.widen():
            return state._replace(is_stuck=True)
        coefficients = old.coefficients if moved is None else moved
        new = _measured(regression, coefficients, state.origin, state.usual_loss)
        is_slow = old.gap / 2 < new.gap
        is_stuck = is_slow and new.gap < 1e-3 * ACCEPTED_GAP
        if is_slow and not is_stuck and new.gap < 0.1 and predictor.widen():
            new = _measured(regression, coefficients, state.origin, state.usual_loss)
        return state._replace(point=new, steps=state.steps + 1, is_stuck=is_stuck)

    def terminate(self, task: HostTask, state: NewtonState) -> tuple[bool, Status]:
        gap = state.point.gap
        is_over = (
            not gap > _aim(task.regression) or state.is_stuck or state.steps >= task.most_steps
        )
        is_certified = gap <= task.regression.accepted_gap
        return is_over, Status.converged if is_certified else Status.out_of_steps

    def postprocess(self, task: HostTask, state: NewtonState) -> HostFit:
        point, shape = state.point, task.regression.data.targets.shape
        coefficients = point.coefficients.reshape(-1, *shape[1:])
        ends = np.asarray(point.gap), np.asarray(state.steps, np.int32)
        return HostFit(coefficients[:-1], coefficients[-1], point.fitted.reshape(shape), *ends)


def _aim(regression: Regression) -> float:
    """Return the duality gap at which to stop. By default the weights then have nine digits."""
    if regression.aim is not None:
        return regression.aim
    return _AIM if regression.l2 else _AIM**0.5


def _measured(
    regression: Regression, coefficients: np.ndarray, origin: Expansion, usual_loss: float
) -> Point:
    """Return the point at `coefficients`, with its gradient and its duality gap.

    The intercepts have no penalty, so their part of the gap is estimated from their curvature.
    """
    data, l1, l2 = regression.data, regression.l1, regression.l2
    with np.errstate(over="ignore", divide="ignore"):
        loss = Expansion.at(data, fitted := data.predictor.times(coefficients))
        slopes = data.predictor.transpose_times(loss.slopes)
        bounds = elastic_net_gap(
            coefficients[:-1],
            -slopes[:-1],
            l1,
            l2,
            losses=loss.terms,
            rise=float(abs(np.vdot(loss.slopes - origin.slopes, fitted))),
            is_square=data.family == "gaussian",
            usual_loss=usual_loss,
        )
        curvatures = np.maximum(data.predictor.ones**2 @ loss.curvatures, np.finfo(float).tiny)
        free = np.sum(slopes[-1] ** 2 / curvatures)
        gap = min(bounds.by_l1, bounds.by_l2) + (
            float(free / np.float64(bounds.scale)) if free else 0.0
        )
    return Point(
        coefficients, fitted, loss, slopes + l2 * data.predictor.is_penalised * coefficients, gap
    )


def _line_search(regression: Regression, at: Point, direction: np.ndarray) -> np.ndarray | None:
    """Return the coefficients after the longest of 1, 1/2, 1/4, … of a step that does no harm.

    A step does harm if it raises the objective. If all do, or the step is 0, None is returned.
    """

    def objective(loss: Expansion, coefficients: np.ndarray) -> float:
        weights = coefficients[:-1]
        penalties = regression.l1 * np.abs(weights) + regression.l2 * weights**2 / 2
        return loss.terms.sum() + penalties.sum()

    change, old = regression.data.predictor.times(direction), objective(at.loss, at.coefficients)
    for length in 0.5 ** np.arange(30) if direction.any() else ():
        moved = at.coefficients + length * direction
        loss = Expansion.at(regression.data, at.fitted + length * change)
        if objective(loss, moved) <= old * (1 + 1e-14):
            return moved
    return None


def _newton_direction(
    regression: Regression, at: Point, accuracy: float, precondition: LinearMap | None
) -> np.ndarray:
    """Return −H⁻¹ g for the Hessian H and the gradient g, by conjugate gradients.

    They stop at the relative residual `accuracy`. By default H's diagonal preconditions them.
    """
    predictor, loss = regression.data.predictor, at.loss
    ridge = regression.l2 * predictor.is_penalised
    if precondition is None:
        diagonal = predictor.column_squares * loss.curvatures.mean(axis=0) + ridge
        precondition = partial(_scaled, 1 / np.where(diagonal > 0, diagonal, np.inf), loss)

    def hessian_times(direction: np.ndarray) -> np.ndarray:
        change = predictor.times(direction)
        if loss.shares is not None:
            change -= np.sum(loss.shares * change, axis=1, keepdims=True)
        return predictor.transpose_times(loss.curvatures * change) + ridge * direction

    def flattened(function: LinearMap) -> "scipy.sparse.linalg.LinearOperator":
        def times(vector: np.ndarray) -> np.ndarray:
            return function(vector.reshape(at.gradient.shape)).ravel()

        return scipy.sparse.linalg.LinearOperator((at.gradient.size,) * 2, times, dtype=float)  # pyright: ignore[reportCallIssue]

    hessian, inverse = flattened(hessian_times), flattened(precondition)
    step, _ = scipy.sparse.linalg.cg(
        hessian, -at.gradient.ravel(), rtol=accuracy, maxiter=_MOST_PRODUCTS, M=inverse
    )
    return step.reshape(at.gradient.shape)


def _scaled(scales: np.ndarray, loss: Expansion, values: np.ndarray) -> np.ndarray:
    """Return `scales` times `values`, less their mean over classes if classes compete.

    A shift common to all classes changes no probability, and the minimiser has none.
    """
    scaled = scales * values
    return scaled if loss.shares is None else scaled - scaled.mean(axis=1, keepdims=True)


def _proximal_direction(regression: Regression, at: Point) -> np.ndarray:
    """Return the step to the minimiser of the penalty plus the loss's second-order expansion.

    That is an elastic net with weighted rows, which coordinate descent solves.
    """
    predictor, l1 = regression.data.predictor, regression.l1
    curvatures, old = at.loss.curvatures[:, 0], at.coefficients[:-1, 0]
    roots = np.sqrt(np.maximum(curvatures, 1e-9 * curvatures.max()))
    free, targets = roots * predictor.ones, roots * at.fitted[:, 0] - at.loss.slopes[:, 0] / roots
    norm = np.linalg.norm(free)
    columns = WorkingSet(predictor.matrix, free / norm if norm else None, roots)
    # Descent's gap is relative to an objective of which the penalty may be a small share.
    share = min(l1 * np.abs(old).sum() / (targets @ targets), 1) or 1e-3
    aim = 1e-2 * share * min(at.gap, 1)
    weights = LeastSquares(columns, targets, l1, regression.l2, aim).minimise(old).weights
    new = np.append(weights, 0)[:, None]
    new[-1] = free @ (targets - roots * predictor.times(new)[:, 0]) / norm**2 if norm else 0
    return new - at.coefficients
