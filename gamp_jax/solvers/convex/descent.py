"""Coordinate descent for a LASSO or an elastic net, on the few columns that it needs.

Each step of the solver makes one pass over the matrix, to certify the weights and to find the
columns that should join the working set. It then runs epochs of coordinate descent, which read only
that set's Gram matrix. They correct a gradient that was computed from the data, so the Gram
matrix's own rounding does not limit the answer.
"""

from typing import ClassVar, NamedTuple

import numpy as np

from gamp_jax._backend import cpu
from gamp_jax.engine.status import Status, host_status
from gamp_jax.solvers.base import AbstractHostSolver
from gamp_jax.solvers.convex.elastic_net_gap import elastic_net_gap
from gamp_jax.solvers.convex.regression import HostFit, HostTask
from gamp_jax.solvers.convex.working_set import MOST_COLUMNS, WorkingSet, shifted_factor
from gamp_jax.solvers.request import Request

_AIM = 1e-9
"""By default descent stops at this duality gap."""
_FIRST_COLUMNS = 128
"""The working set grows by at least this many columns at a time, if so many are wanted."""
_MOST_ROUNDS = 200
"""This limits the passes over the matrix, and the Newton steps between two passes."""
_MOST_STALLS = 3
"""Descent gives up after this many passes in a row that do not halve the gap."""
_NEAR = 0.96
"""A column a whose pull aᵀ(y − A w) is this share of the penalty is likely to be needed soon."""


class Iterate(NamedTuple):
    """An `Iterate` holds the weights for one target y, and how far descent has come with them."""

    weights: np.ndarray
    residual: np.ndarray
    """This is y − A w."""
    pulls: np.ndarray
    """These are Aᵀ(y − A w), which at the minimiser the penalty balances."""
    gap: float
    least_gap: float = np.inf
    """This is the least gap before the present one."""
    epochs: int = 0
    passes: int = 0
    stalls: int = 0


class LeastSquares(NamedTuple):
    """This is the problem of minimising ‖y − A w‖²/2 + l1 ‖w‖₁ + l2 ‖w‖²/2, where l1 > 0."""

    columns: WorkingSet
    y: np.ndarray
    l1: float
    l2: float
    aim: float = _AIM
    """Descent stops at this duality gap."""
    most_epochs: int = 100_000

    def minimise(self, start: Iterate | np.ndarray | None = None) -> Iterate:
        """Descend from `start` until `is_finished`, as another solver's inner loop does."""
        at = self.begin(start)
        while not self.is_finished(at):
            at = self.advance(at)
        return at

    def begin(self, start: Iterate | np.ndarray | None) -> Iterate:
        """Return the first iterate: at 0, at given weights, or where another penalty's fit ended.

        Of weights with many non-zeros, only the largest find room in the working set.
        """
        if isinstance(start, Iterate):
            return self._with_gap(start.weights, start.residual, start.pulls)
        columns, weights = self.columns, np.zeros(self.columns.matrix.shape[1])
        if start is not None:
            room = max(MOST_COLUMNS // 2 - len(columns.indices), 0)
            new = np.setdiff1d(np.flatnonzero(start), columns.indices)
            columns.add(np.sort(new[np.argsort(-np.abs(start[new]))[:room]]))
            weights[columns.indices] = start[columns.indices]
        return self._measured(weights)

    def is_finished(self, at: Iterate) -> bool:
        """Return whether the gap is below the aim, the epochs are spent, or nothing helps."""
        is_stuck = at.stalls >= _MOST_STALLS or at.passes >= _MOST_ROUNDS
        return not at.gap > self.aim or at.epochs >= self.most_epochs or is_stuck

    def advance(self, at: Iterate) -> Iterate:
        """Return the iterate after growing the working set, descending on it, and a new pass."""
        if (outside := self._admit_columns(at)) is None:
            return at._replace(stalls=_MOST_STALLS)
        # Accuracy is wasted while columns that are left out still pull harder.
        slack = max(0.3 * outside, 0.3 * self.aim * self.l1 / 10**at.stalls)
        if at.stalls:
            self.columns.widen()
        weights, epochs = self._descend(at, slack)
        new, least = self._measured(weights), min(at.gap, at.least_gap)
        stalls = 0 if new.gap < least / 2 or outside else at.stalls + 1
        return Iterate(*new[:4], least, at.epochs + epochs, at.passes + 1, stalls)

    def _measured(self, weights: np.ndarray) -> Iterate:
        """Return the iterate at `weights`, from one pass over the matrix."""
        residual = self.columns.residual(self.y, weights[self.columns.indices])
        return self._with_gap(weights, residual, self.columns.pulls(residual))

    def _with_gap(self, weights: np.ndarray, residual: np.ndarray, pulls: np.ndarray) -> Iterate:
        """Return a new iterate of these parts, with its duality gap for this problem's penalty."""
        fitted, losses = self.y - residual, residual**2 / 2
        gap = elastic_net_gap(
            weights,
            pulls,
            self.l1,
            self.l2,
            losses=losses,
            rise=float(fitted @ fitted),
            is_square=True,
        )
        return Iterate(weights, residual, pulls, gap.by_l1)

    def _admit_columns(self, at: Iterate) -> float | None:
        """Add the columns that pull hardest to the working set.

        Return the most by which a column that is still left out pulls harder than the penalty, or
        None if one does and the set is full.
        """
        columns, sizes = self.columns, np.abs(at.pulls)
        sizes[columns.indices] = 0
        if not sizes.max() > self.l1:
            return 0.0
        if not (room := MOST_COLUMNS - len(columns.indices)):
            return None
        wanted = np.flatnonzero(sizes > _NEAR * self.l1)
        least = max(_FIRST_COLUMNS, min(*columns.matrix.shape, MOST_COLUMNS) // 16)
        count = min(max(least, int(0.4 * np.count_nonzero(at.weights))), room)
        wanted = wanted[np.argsort(-sizes[wanted], kind="stable")]
        columns.add(np.sort(wanted[:count]))
        return max(float(sizes[wanted[count]]) - self.l1, 0.0) if len(wanted) > count else 0.0

    def _descend(self, at: Iterate, slack: float) -> tuple[np.ndarray, int]:
        """Return weights that are optimal on the working set to within `slack`, and their epochs.

        A Newton step on the support follows whenever the epochs have cost as much as one.
        """
        indices, gram, l1, l2 = self.columns.indices, self.columns.gram, self.l1, self.l2
        weights, pulls = at.weights[indices], at.pulls[indices]
        rounding = 8 * np.finfo(float).eps * gram.diagonal()[: len(indices)]
        taken, most = 0, self.most_epochs - at.epochs
        for _ in range(_MOST_ROUNDS):
            slack = max(slack, np.max(rounding * np.abs(weights), initial=0))
            allowed = min(21 + np.count_nonzero(weights) // 50 * 5, most - taken)
            taken += (
                epochs := cpu.coordinate_descent_passes(
                    gram, weights, pulls, l1, l2, slack, allowed
                )
            )
            if epochs < allowed or taken == most:
                break
            if self.columns.widen():  # Slow progress is a sign of an ill-conditioned system.
                break
            support = np.flatnonzero(weights)
            system = gram[support].take(support, 1)
            if (factor := shifted_factor(system, 1e-11 * system.diagonal() + l2)) is not None:
                cpu.newton_step_on_support(gram, factor, support, weights, pulls, l1, l2)
        whole = at.weights.copy()
        whole[indices] = weights
        return whole, taken


class DescentState(NamedTuple):
    """Descent finishes the targets one after another, since they share a working set."""

    iterates: tuple[Iterate, ...]
    """These are the iterates of the targets begun so far. The last is the present one."""


class Descent(AbstractHostSolver[DescentState]):
    """Coordinate descent solves a LASSO or an elastic net on any stored matrix, on the host.

    It needs a few passes over the matrix, and the Gram matrix of at most 8,192 of its columns. Its
    `steps` count epochs, each of which updates every weight in that working set once.
    """

    name: ClassVar[str] = "descent"
    requirement: ClassVar[str] = (
        "Descent needs Square with a positive L1 or ElasticNet, on a real array or a sparse "
        "matrix. It takes no record= or damping=, and runs under no transform."
    )
    usual_steps: ClassVar[int] = 100_000

    def supports(self, request: Request) -> bool:
        if (regression := request.regression) is None:
            return False
        is_separate = regression.is_batch or regression.data.targets.ndim == 1
        return regression.data.family == "gaussian" and regression.l1 > 0 and is_separate

    def init(self, task: HostTask) -> DescentState:
        return DescentState((_begin(task, 0),))

    def step(self, task: HostTask, state: DescentState) -> DescentState:
        *finished, at = state.iterates
        if (problem := _problem(task, len(finished))).is_finished(at):
            return DescentState((*finished, at, _begin(task, len(state.iterates))))
        return DescentState((*finished, problem.advance(at)))

    def terminate(self, task: HostTask, state: DescentState) -> tuple[bool, Status]:
        regression, count = task.regression, len(state.iterates)
        is_last = count == regression.data.targets[0].size
        if not (is_last and _problem(task, count - 1).is_finished(state.iterates[-1])):
            return False, Status.out_of_steps
        gaps = np.reshape([at.gap for at in state.iterates], regression.data.targets.shape[1:])
        return True, host_status(
            gaps <= regression.accepted_gap, Status.converged, Status.out_of_steps
        )

    def postprocess(self, task: HostTask, state: DescentState) -> HostFit:
        targets = task.regression.data.targets
        parts = [(at.weights, at.residual, at.gap, np.int32(at.epochs)) for at in state.iterates]
        weights, residual, gap, epochs = (
            np.reshape(part, targets.shape[1:] + np.shape(part[0]))
            for part in zip(*parts, strict=True)
        )
        return HostFit(weights, None, targets.T - residual, gap, epochs)


def _problem(task: HostTask, index: int) -> LeastSquares:
    """Return the least-squares problem of the task's target number `index`."""
    regression, data = task.regression, task.regression.data
    y = np.asarray(np.atleast_2d(data.targets.T)[index], float)
    aim = _AIM if regression.aim is None else regression.aim
    return LeastSquares(data.working_set, y, regression.l1, regression.l2, aim, task.most_steps)


def _begin(task: HostTask, index: int) -> Iterate:
    """Return the first iterate for target number `index`, from the previous fit or the start."""
    if isinstance(previous := task.regression.previous, DescentState):
        return _problem(task, index).begin(previous.iterates[index])
    start = None if task.start is None else np.atleast_2d(task.start)[index]
    return _problem(task, index).begin(start)
