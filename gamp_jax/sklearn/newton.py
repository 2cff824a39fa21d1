"""Ridge and logistic regression on the host, by Newton's method. It compiles nothing.

A step comes from conjugate gradients or, with an L1 term, from coordinate descent. Scores are
z = (A − ones · meansᵀ) W + ones · bᵀ, with a column for each target or class.
"""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from gamp_jax._backend import cpu
from gamp_jax.solvers.convex.coordinate_descent import Descended, Descent
from gamp_jax.solvers.convex.duality import ACCEPTED_GAP
from gamp_jax.solvers.convex.gap_scale import gap_scale, typical
from gamp_jax.solvers.convex.working_set import (
    MOST_COLUMNS,
    WorkingSet,
    blas_threads,
    shifted_factor,
)

_AIM = 1e-18
"""With an L2 term the gap is the square of the weights' error."""
_MOST_STEPS, _MOST_PRODUCTS = 100, 1000


class Expansion(NamedTuple):
    """Of a loss about some scores."""

    terms: np.ndarray
    """The loss on each row."""
    slopes: np.ndarray
    curvatures: np.ndarray
    shares: np.ndarray | None = None
    """If classes compete, a row's Hessian is diag(`curvatures`) − `curvatures` · `shares`ᵀ."""

    @property
    def value(self) -> float:
        return float(self.terms.sum())


Loss = Callable[[np.ndarray], Expansion]


def square(y: np.ndarray) -> Loss:
    return lambda z: Expansion(np.sum((z - y) ** 2, axis=1) / 2, z - y, np.ones((len(y), 1)))


def logistic(y: np.ndarray, weights: np.ndarray) -> Loss:
    """`y` is one column of ±1, or is one-hot."""
    weights = weights[:, None]

    def binary(z: np.ndarray) -> Expansion:
        miss, terms = special.expit(-y * z), -weights * special.log_expit(y * z)
        return Expansion(terms[:, 0], -weights * y * miss, weights * miss * special.expit(y * z))

    def multinomial(z: np.ndarray) -> Expansion:
        shares = np.exp(logs := special.log_softmax(z, axis=1))
        terms = -np.sum(weights * y * logs, axis=1)
        return Expansion(terms, weights * (shares - y), weights * shares, shares)

    return binary if y.shape[1] == 1 else multinomial


class Newton:
    """Each call goes on from the last answer, `weights`: W with b as its last row.

    `ones` is 0 if there is no intercept, and `means` is the regression of the columns on it.
    """

    def __init__(self, matrix: Any, ones: np.ndarray, means: np.ndarray, columns: int) -> None:
        self._matrix, self._ones, self._means = matrix, ones.astype(float), means.astype(float)
        self._transposed, self._is_dense = matrix.T, isinstance(matrix, np.ndarray)
        self.weights = np.zeros((len(means) + 1, columns))
        self._is_penalised = (np.arange(len(self.weights)) < len(means))[:, None]
        self._gram: Any = None

    def minimise(
        self, loss: Loss, l1: float, l2: float, aim: float | None, most: int | None, is_square: bool
    ) -> Descended:
        """`l1` needs one column, and one of the strengths must be positive."""
        goal = (_AIM if l2 else _AIM**0.5) if aim is None else aim
        steps, gap, before = 0, np.inf, np.inf
        if l1 and not self._is_dense:  # Each step gathers columns.
            self._matrix = self._matrix.tocsc()
        with blas_threads(self._matrix), np.errstate(over="ignore", divide="ignore"):
            is_direct = is_square and self._is_dense and min(self._matrix.shape) <= MOST_COLUMNS
            solve = self._factorised(l2) if is_direct else None
            origin = loss(np.zeros((len(self._ones), self.weights.shape[1])))
            usual = 0.0 if is_square else typical(origin.terms)
            while True:
                at = loss(scores := self._scores(self.weights))
                value, gradient = at.value + self._penalty(l1, l2), self._pulls(at.slopes)
                gradient += l2 * self._is_penalised * self.weights
                rise = abs(np.vdot(at.slopes - origin.slopes, scores))
                scale = gap_scale(at.terms, self._terms(l1, l2), rise, len(gradient), usual)
                before, gap = gap, self._gap(at, scale, gradient, l1, l2)
                is_stalled = before / 2 < gap < 1e-3 * ACCEPTED_GAP
                if before / 2 < gap < 0.1 and not is_stalled and self._widen():
                    gap = np.inf
                    continue
                if not gap > goal or is_stalled or steps == (most or _MOST_STEPS):
                    break
                if l1:
                    step = self._descended(at, scores, l1, l2, gap)
                else:
                    accuracy = min(0.1, max(gap**0.25, 0.1 * (goal / gap) ** 0.5))
                    step = self._conjugate(at, gradient, l2, accuracy, solve)
                if not self._advance(loss, scores, step, value, l1, l2) and not self._widen():
                    break
                steps += 1
        return Descended(self.weights.copy(), gap, steps, gap <= max(goal, ACCEPTED_GAP))

    def _widen(self) -> bool:
        """Go on in float64, if that is a change."""
        if self._matrix.dtype == float:
            return False
        self._matrix = self._matrix.astype(float)
        self._transposed = self._matrix.T
        return True

    def _scores(self, weights: np.ndarray) -> np.ndarray:
        offsets = weights[-1] - self._means @ weights[:-1]
        return self._product(self._matrix, weights[:-1]) + self._ones[:, None] * offsets

    def _pulls(self, values: np.ndarray) -> np.ndarray:
        """The transpose of `_scores`."""
        totals, pulls = self._ones @ values, np.empty_like(self.weights)
        pulls[:-1] = self._product(self._transposed, values)
        pulls[:-1] -= self._means[:, None] * totals
        pulls[-1] = totals
        return pulls

    def _product(self, matrix: Any, values: np.ndarray) -> np.ndarray:
        values = values.astype(matrix.dtype, copy=False)
        # BLAS is twice as quick with the thin factor on the left.
        return (values.T.copy() @ matrix.T).T if self._is_dense else matrix @ values

    def _penalty(self, l1: float, l2: float, step: Any = 0.0) -> float:
        return float(self._terms(l1, l2, step).sum())

    def _terms(self, l1: float, l2: float, step: Any = 0.0) -> np.ndarray:
        """Return the penalty on each row of the weights, after a `step`."""
        weights = (self.weights + step)[:-1]
        return np.sum(l1 * np.abs(weights) + l2 * weights**2 / 2, axis=1)

    def _gap(
        self, at: Expansion, scale: float, gradient: np.ndarray, l1: float, l2: float
    ) -> float:
        """From the least subgradient, and for the intercepts from their curvature."""
        weights, slopes = self.weights[:-1], gradient[:-1]
        excess = np.where(
            weights == 0, np.maximum(np.abs(slopes) - l1, 0), slopes + l1 * np.sign(weights)
        )
        curvatures = self._ones**2 @ at.curvatures
        free = np.sum(gradient[-1] ** 2 / np.maximum(curvatures, np.finfo(float).tiny))

        def relative(excess: float) -> float:
            return excess / np.float64(scale) if excess else 0.0

        by_l2 = relative(np.vdot(excess, excess) / (2 * l2)) if l2 else np.inf
        by_l1 = 2 / l1 * np.abs(excess).max() if l1 else np.inf
        return float(min(by_l1, by_l2) + relative(free))

    def _advance(
        self, loss: Loss, scores: np.ndarray, step: np.ndarray, value: float, l1: float, l2: float
    ) -> bool:
        change = self._scores(step)
        for length in 0.5 ** np.arange(30):
            new = loss(scores + length * change).value + self._penalty(l1, l2, length * step)
            if new <= value * (1 + 1e-14):
                self.weights += length * step
                return bool(step.any())
        return False

    def _conjugate(
        self, at: Expansion, gradient: np.ndarray, l2: float, accuracy: float, solve: Any
    ) -> np.ndarray:
        ridge = l2 * self._is_penalised
        if solve is None:
            diagonal = self._column_squares * at.curvatures.mean(axis=0) + ridge
            solve = partial(_scaled, 1 / np.where(diagonal > 0, diagonal, np.inf), at)
        step, residual = np.zeros_like(gradient), -gradient
        direction = solve(residual)
        size = first = np.vdot(residual, direction)
        for _ in range(_MOST_PRODUCTS):
            change = self._scores(direction)
            if at.shares is not None:
                change -= np.sum(at.shares * change, axis=1, keepdims=True)
            image = self._pulls(at.curvatures * change) + ridge * direction
            if not (curvature := np.vdot(direction, image)) > 0:
                break
            step += size / curvature * direction
            residual -= size / curvature * image
            scaled = solve(residual)
            size, last = np.vdot(residual, scaled), size
            if size <= accuracy**2 * first:
                break
            direction = scaled + size / last * direction
        return step

    @cached_property
    def _column_squares(self) -> np.ndarray:
        matrix, count = self._matrix, self._ones @ self._ones
        squares = (
            np.einsum("ij,ij->j", matrix, matrix) if self._is_dense else matrix.power(2).sum(0)
        )
        squares = np.asarray(squares, float).ravel()
        return np.append(np.maximum(squares - count * self._means**2, 1e-10 * squares), count)[
            :, None
        ]

    def _factorised(self, l2: float) -> Callable[[np.ndarray], np.ndarray] | None:
        """The inverse Hessian of least squares, through the Gram matrix of the shorter side."""
        (rows, size), count = self._matrix.shape, self._ones @ self._ones
        if self._gram is None:
            matrix, means, ones = self._matrix.astype(float, copy=False), self._means, self._ones
            if size <= rows:
                self._gram = matrix.T @ matrix - count * np.outer(means, means)
            else:
                cross = np.outer(matrix @ means - means @ means / 2 * ones, ones)
                self._gram = matrix @ matrix.T - cross - cross.T
        if (factor := shifted_factor(self._gram.copy(), l2)) is None:
            return None

        def solve(values: np.ndarray) -> np.ndarray:
            solved = values * self._is_penalised
            if size <= rows:
                solved[:-1] = cpu.solve_columns(factor, values[:-1])
            else:
                solved = (
                    solved - self._pulls(cpu.solve_columns(factor, self._scores(solved)))
                ) / l2
            solved[-1] = values[-1] / (count or np.inf)
            return solved

        return solve

    def _descended(
        self, at: Expansion, scores: np.ndarray, l1: float, l2: float, gap: float
    ) -> np.ndarray:
        """To the minimiser of the loss's expansion plus the penalty."""
        curvatures, old = at.curvatures[:, 0], self.weights[:, 0]
        roots = np.sqrt(np.maximum(curvatures, 1e-9 * curvatures.max()))
        free, targets = roots * self._ones, roots * scores[:, 0] - at.slopes[:, 0] / roots
        norm = np.linalg.norm(free)
        columns = WorkingSet(self._matrix, free / norm if norm else None, roots)
        # Descent's gap is relative to an objective of which the penalty may be a small share.
        share = min(l1 * np.abs(old[:-1]).sum() / (targets @ targets), 1) or 1e-3
        aim = 1e-2 * share * min(gap, 1)
        new = Descent(columns, targets, old[:-1]).minimise(l1, l2, aim).weights
        new = np.append(new, 0)[:, None]
        new[-1] = free @ (targets - roots * self._scores(new)[:, 0]) / norm**2 if norm else 0
        return new - self.weights


def _scaled(scales: np.ndarray, at: Expansion, values: np.ndarray) -> np.ndarray:
    """A shift common to all classes changes no probability, and the minimiser has none."""
    scaled = scales * values
    return scaled if at.shares is None else scaled - scaled.mean(axis=1, keepdims=True)
