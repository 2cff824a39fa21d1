"""A LASSO or an elastic net on the host, by descent on the few columns that it needs.

Each round makes one pass over the matrix, to certify the weights and to find the columns that
should join the working set. Between passes only that set's Gram matrix is read. It corrects a
gradient that was computed from the data, so its own rounding does not limit the answer.
"""

from typing import Any, NamedTuple

import numpy as np

from gamp_jax._backend import cpu
from gamp_jax.solvers.convex.duality import ACCEPTED_GAP
from gamp_jax.solvers.convex.gap_scale import gap_scale
from gamp_jax.solvers.convex.working_set import (
    MOST_COLUMNS,
    WorkingSet,
    blas_threads,
    shifted_factor,
)

_FIRST_COLUMNS = 128
_AIM = 1e-9
_MOST_ROUNDS, _MOST_SWEEPS = 200, 100_000
_NEAR = 0.96
"""A column whose pull is this share of the penalty is likely to be needed soon."""


class Descended(NamedTuple):
    weights: np.ndarray
    gap: Any
    """The duality gap, relative to `gap_scale`."""
    steps: Any
    converged: Any


class Descent:
    """Minimises ‖y − A w‖²/2 + l1 ‖w‖₁ + l2 ‖w‖²/2, each time from the last weights."""

    def __init__(self, columns: WorkingSet, y: np.ndarray, start: Any = None) -> None:
        self._columns, self._y = columns, np.asarray(y, float)
        self._weights = np.zeros(columns.matrix.shape[1])
        if start is not None:  # Of a dense start, only the largest weights find room.
            room = max(MOST_COLUMNS // 2 - len(columns.indices), 0)
            new = np.setdiff1d(np.flatnonzero(start), columns.indices)
            columns.add(np.sort(new[np.argsort(-np.abs(np.asarray(start)[new]))[:room]]))
            self._weights[columns.indices] = np.asarray(start)[columns.indices]
        self._measure()

    def minimise(
        self, l1: float, l2: float, aim: float | None = None, most: int | None = None
    ) -> Descended:
        """Until the gap is below `aim`, `most` sweeps are taken, or nothing helps. `l1` > 0."""
        aim, most = _AIM if aim is None else float(aim), _MOST_SWEEPS if most is None else most
        with blas_threads(self._columns.matrix):
            gap, sweeps = self._descend(l1, l2, aim, most)
        return Descended(self._weights.copy(), gap, sweeps, gap <= max(aim, ACCEPTED_GAP))

    def _descend(self, l1: float, l2: float, aim: float, most: int) -> tuple[float, int]:
        sweeps = stalls = 0
        gap = best = self._gap(l1, l2)
        for _ in range(_MOST_ROUNDS):
            if not gap > aim or sweeps >= most or stalls == 3:
                break
            if (outside := self._admit(l1)) is None:
                break
            # Accuracy is wasted while columns that are left out still pull harder.
            slack = max(0.3 * outside, 0.3 * aim * l1 / 10**stalls)
            if stalls:
                self._columns.widen()
            sweeps += self._improve(l1, l2, slack, most - sweeps)
            self._measure()
            gap = self._gap(l1, l2)
            stalls, best = 0 if gap < best / 2 or outside else stalls + 1, min(gap, best)
        return gap, sweeps

    def _measure(self) -> None:
        self.residual = self._columns.residual(self._y, self._weights[self._columns.indices])
        self._pulls = self._columns.pulls(self.residual)

    def _gap(self, l1: float, l2: float) -> float:
        """Against the residual, shrunk until it is feasible for the dual problem."""
        weights, pulls = self._weights, self._pulls - l2 * self._weights
        share = l1 / max(np.abs(pulls).max(), l1)
        losses, ridge = self.residual**2 / 2, l2 * weights**2 / 2
        smooth, norms = losses.sum() + ridge.sum(), l1 * np.abs(weights)
        fitted = self._y - self.residual
        scale = gap_scale(losses, norms + ridge, fitted @ fitted, int(np.count_nonzero(weights)))
        # The first part is in proportion to the loss, however large that is.
        shrinking = (1 - share) ** 2 * smooth / (smooth + norms.sum()) if share < 1 else 0.0
        slack = abs(np.sum(norms - share * pulls * weights))
        return float(shrinking + slack / scale if slack else shrinking)

    def _admit(self, l1: float) -> float | None:
        """Grow the set. Return the largest excess pull that is left out, or None if it is full."""
        columns, sizes = self._columns, np.abs(self._pulls)
        sizes[columns.indices] = 0
        if not sizes.max() > l1:
            return 0.0
        if not (room := MOST_COLUMNS - len(columns.indices)):
            return None
        wanted = np.flatnonzero(sizes > _NEAR * l1)
        least = max(_FIRST_COLUMNS, min(*columns.matrix.shape, MOST_COLUMNS) // 16)
        count = min(max(least, int(0.4 * np.count_nonzero(self._weights))), room)
        wanted = wanted[np.argsort(-sizes[wanted], kind="stable")]
        columns.add(np.sort(wanted[:count]))
        return max(float(sizes[wanted[count]]) - l1, 0.0) if len(wanted) > count else 0.0

    def _improve(self, l1: float, l2: float, slack: float, most: int) -> int:
        """Sweeps, with a Newton step whenever they have cost as much as one."""
        indices, gram, taken = self._columns.indices, self._columns.gram, 0
        weights, pulls = self._weights[indices], self._pulls[indices]
        rounding = 8 * np.finfo(float).eps * gram.diagonal()[: len(indices)]
        for _ in range(_MOST_ROUNDS):
            slack = max(slack, np.max(rounding * np.abs(weights), initial=0))
            allowed = min(21 + np.count_nonzero(weights) // 50 * 5, most - taken)
            taken += (sweeps := cpu.sweep(gram, weights, pulls, l1, l2, slack, allowed))
            if sweeps < allowed or taken == most:
                break
            if self._columns.widen():  # Slow progress is a sign of an ill-conditioned system.
                break
            support = np.flatnonzero(weights)
            system = gram[support].take(support, 1)
            if (factor := shifted_factor(system, 1e-11 * system.diagonal() + l2)) is not None:
                cpu.newton(gram, factor, support, weights, pulls, l1, l2)
        self._weights[indices] = weights
        return taken
