"""The sturdy methods under the host's control, which changes course when progress stalls."""

import math
from dataclasses import replace
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array

from gamp_jax._backend import compiled, is_transforming, kept_with_its_matrix
from gamp_jax._utils.numerics import cast
from gamp_jax.engine.loop import default_tolerance
from gamp_jax.engine.status import Status
from gamp_jax.factors.base import AbstractInput, AbstractPrior
from gamp_jax.models.base import Problem
from gamp_jax.models.glm import OUTPUT, SIGNAL
from gamp_jax.models.readouts import WarmStart
from gamp_jax.operators.base import AbstractFast, AbstractOperator
from gamp_jax.operators.functions import Functions
from gamp_jax.operators.matrix import AbstractMatrix, Sharded
from gamp_jax.operators.sparse import Sparse
from gamp_jax.run.results import Solution
from gamp_jax.run.trajectory import Options
from gamp_jax.solvers.convex import multipliers
from gamp_jax.solvers.convex.duality import accepted_gap
from gamp_jax.solvers.histories import History, after
from gamp_jax.solvers.linear_step import (
    AbstractLinearStep,
    Diagonalised,
    Entrywise,
    Factorised,
    Iterative,
)
from gamp_jax.solvers.splitting import Control
from gamp_jax.solvers.stretches import Stretch, first_state, run_stretch
from gamp_jax.transports import resources

STRETCH = 100
_MOST_STRETCHES = {"vamp": 50, "admm": 300}
_DAMPINGS = (0.3, 0.6, 0.8, 0.9, 0.95)
_RELAXED = 0.2
"""ADMM's damping, which is over-relaxation by 1.6."""
_STILL = 8
"""A run whose relative change is below this many roundings has nothing more to gain."""
_CANCELLING, _MOST_LEAP_FLOPS = 1e3, 2e11
_MOST_FLOPS, _MOST_DENSIFIED = 5e11, 2**24
_factorise, _diagonalise = compiled(Factorised.of), compiled(Diagonalised.of)
_survey, _scale = compiled(Iterative.of), compiled(Entrywise.of)
_kept_factors = kept_with_its_matrix(_factorise)
"""So that a path of penalties needs them once."""


def can_widen(problem: Problem) -> bool:
    """To float64, as a certificate may need. A user's functions keep their own precision."""
    matrix = problem.edge_matrices[SIGNAL, OUTPUT].matrix
    held = sum(leaf.size for leaf in jax.tree.leaves(matrix) if eqx.is_array(leaf))
    return not isinstance(matrix, Functions) and resources.fits(held, float)


def factorisation_flops(problem: Problem) -> int:
    """Of a step that factorises a GLM's matrix afresh, for all its right-hand sides."""
    rows, size = problem.edge_matrices[SIGNAL, OUTPUT].matrix.shape
    return (rows + size) * size**2 * _width(problem) ** 3 * (problem.count or 1)


def _width(problem: Problem) -> int:
    """Return how many real numbers a row of a GLM's signal has."""
    model: Any = problem.model
    return 2 if model.is_complex else model.column_count or 1


def _leap_cost(problem: Problem) -> float:
    """Return about how many steps of ADMM take as long as the method of multipliers."""
    shape = problem.edge_matrices[SIGNAL, OUTPUT].matrix.shape
    step = shape[0] * min(shape) * _width(problem) * (problem.count or 1)
    return factorisation_flops(problem) / (4 * step)


def can_leap(problem: Problem) -> bool:
    """Whether the method of multipliers can take a convex problem."""
    if factorisation_flops(problem) > _MOST_LEAP_FLOPS:
        return False
    entries = math.prod(problem.edge_matrices[SIGNAL, OUTPUT].matrix.shape) * _width(problem) ** 2
    return can_widen(problem) and resources.fits(entries * (problem.count or 1), float)


def linear_step_for(
    problem: Problem, method: str, may_factorise: bool = True
) -> AbstractLinearStep:
    model: Any = problem.model
    matrix: AbstractMatrix = problem.edge_matrices[SIGNAL, OUTPUT].matrix
    # A function needs white noise, and a prior of rows one precision for all.
    evenly = not isinstance(model.input, AbstractInput) or bool(
        model.column_count and isinstance(model.input, AbstractPrior)
    )
    if method == "ep":
        resources.reserve(sum(matrix.shape) * matrix.shape[1], float, "Expectation propagation")
        return _scale(matrix, jax.dtypes.canonicalize_dtype(float))
    entries, widest = math.prod(matrix.shape), jax.dtypes.canonicalize_dtype(float)
    dtype = (
        widest
        if model.is_convex and can_widen(problem) and not is_transforming()
        else problem.dtype
    )
    if isinstance(matrix, AbstractFast):
        return _diagonalise(cast(matrix, dtype))
    if is_transforming():
        return _factorise(matrix, problem.dtype, evenly)
    may_factorise &= entries * min(matrix.shape) <= _MOST_FLOPS and resources.fits(
        3 * entries, float
    )
    may_factorise &= entries <= _MOST_DENSIFIED or not isinstance(matrix, Sparse | AbstractOperator)
    if not may_factorise or isinstance(matrix, Sharded):
        return _survey(cast(matrix, dtype), evenly)
    return _kept_factors(matrix, np.dtype(float), evenly)


def one_stretch(
    problem: Problem,
    spectrum: AbstractLinearStep,
    start: WarmStart | None,
    key: Array | None,
    options: Options,
    method: str,
) -> Solution:
    """Take all of `options.steps` at one setting."""
    taken = int(start is not None and start.cavity is not None)
    control = Control.of(_dampings(method, options)[0], method != "admm", 0.0, taken)
    state, options = first_state(problem, spectrum, start, key), _tolerant(options, problem.dtype)
    stretch = run_stretch(problem, spectrum, state, control, key, options)
    return replace(stretch.solution, method=method)


def persevere(
    problem: Problem,
    spectrum: AbstractLinearStep,
    start: WarmStart | None,
    key: Array | None,
    options: Options,
    methods: tuple[str, ...],
    dtype: Any,
) -> tuple[Solution, Any]:
    """Take stretch after stretch, until the run is done or nothing helps. `dtype` is the data's.

    Also return the dtype for the answer: if columns cancel, rounding the weights would spoil it.
    """
    model: Any = problem.model
    course = _Course(problem, spectrum, start, key, _tolerant(options, dtype))
    if not isinstance(model.input, AbstractInput):  # It may never settle.
        course.take("vamp", _dampings("vamp", options)[0])
    elif not model.is_convex:
        _settle(course, methods[0], _dampings(methods[0], options))
    else:
        aim = min(1e-3 * accepted_gap(dtype), 1e-7)
        for method in methods:  # ADMM finishes for the method of multipliers.
            if method == "multipliers":
                course.leap()
            if _minimise(course, method, options, aim, is_last=method == methods[-1]):
                break
    return course.solution(), spectrum.norms.dtype if course.cancellation() > _CANCELLING else dtype


def _dampings(method: str, options: Options) -> tuple[Any, ...]:
    """Return the user's damping, or else those that the method tries in turn."""
    if not options.damping.adaptive:
        return (0.0 if options.damping.share is None else options.damping.share,)
    return {"vamp": _DAMPINGS, "ep": _DAMPINGS[1:]}.get(method, (_RELAXED,))


class _Course:
    """The stretches so far."""

    def __init__(
        self,
        problem: Problem,
        spectrum: Any,
        start: WarmStart | None,
        key: Array | None,
        options: Options,
    ) -> None:
        self.problem, self.spectrum, self.key, self.options = problem, spectrum, key, options
        self.state, self.taken = first_state(problem, spectrum, start, key), 0
        self.last: Any = None
        self._histories: list[History] = []
        self._is_polished = False

    def take(self, method: str, damping: Any, rebalancing: float = 0.0) -> Stretch:
        is_vamp = method in ("vamp", "ep")
        control = Control.of(damping, is_vamp, rebalancing, self.taken, self._is_polished)
        parts = self.problem, self.spectrum, self.state, control, self.key, self.options
        stretch = run_stretch(*parts)
        if self.last is not None and not np.any(self.last.diverged):
            self._histories.append(History.of(self.last))
        self.last = replace(stretch.solution, method=method)
        if not np.any(self.last.diverged):
            self.state, self.taken = stretch.state, self.taken + int(np.max(self.last.steps))
        return stretch

    def leap(self) -> None:
        """Move the state to where the method of multipliers ends."""
        start = multipliers.minimiser(self.problem, self.spectrum, self.state)
        self.state = first_state(self.problem, self.spectrum, start, self.key)
        self._is_polished = True

    def cancellation(self) -> float:
        """Return how many times as large as their sum the columns' terms are."""
        terms, total = (np.linalg.norm(s.point) for s in (self.state.signal, self.state.output))
        return float(terms / total) if total else 0.0

    def tighten(self) -> None:
        self.options = eqx.tree_at(
            lambda o: o.tolerance, self.options, replace_fn=lambda t: np.asarray(t / 100)
        )

    def solution(self) -> Solution:
        """Return the last stretch's solution, with the history of all that counted."""
        return after(self._histories, self.last)


def _settle(course: _Course, method: str, dampings: tuple[Any, ...]) -> None:
    """Damp more whenever a stretch explodes, or leaves the change large or hardly smaller."""
    level, before = 0, np.inf
    for _ in range(_MOST_STRETCHES["vamp"]):
        change = np.max(course.take(method, dampings[level]).change)
        has_diverged = np.any(course.last.diverged)
        if not (has_diverged or np.any(course.last.status == Status.out_of_steps)):
            return
        if has_diverged or not change < min(0.7 * before, 0.03):
            level, change = level + 1, np.inf
            if level == len(dampings):
                return
        before = change


def _minimise(course: _Course, method: str, given: Options, aim: float, is_last: bool) -> bool:
    """Run a method while it makes progress, and return whether the run has its verdict.

    If it has none, the course is left at its best state. `given` are the user's options.
    """
    gaps, changes, best, is_vamp = [np.inf], [np.inf], course.state, method == "vamp"
    damping, patience = _dampings(method, given)[0], 1 if is_vamp else 10
    tolerance = np.inf if given.tolerance is None else given.tolerance

    def has_fallen(values: list[float], factor: float) -> bool:
        return min(values[-patience:]) < min(values[:-patience], default=np.inf) / factor

    for index in range(_MOST_STRETCHES["vamp" if is_vamp else "admm"]):
        stretch = course.take(method, damping, 0.0 if is_vamp else 0.5 * 0.9**index)
        last, gap, change = course.last, float(np.max(course.last.gap)), np.max(stretch.change)
        is_done = last.converged & (last.gap <= aim) & (change < tolerance)
        if np.all(is_done | (last.status == Status.unbounded)):
            return True
        if np.isnan(gap) or (is_vamp and np.isinf(gap)):
            break
        if np.max(last.steps) < STRETCH:  # Settled too soon for the certificate.
            course.tighten()
        best = course.state if gap <= min(gaps) and np.isfinite(gap) else best
        gaps.append(gap)
        changes.append(float(change))
        # Towards an exact fit the gap is relative to an objective that falls as fast.
        is_stalled = not (has_fallen(gaps, 2) or has_fallen(changes, 10))
        is_still = change < _STILL * np.finfo(last.gap.dtype).eps
        if (is_stalled or is_still) and gap <= accepted_gap(last.gap.dtype):
            is_short = last.status == Status.out_of_steps
            course.last = replace(
                last, status=Status.where(is_short, Status.converged, last.status)
            )
            return True
        should_leap = not is_last and course.taken > _leap_cost(course.problem)
        if is_stalled and (is_vamp or is_still or should_leap):
            break
    course.state = best
    return False


def _tolerant(options: Options, dtype: Any) -> Options:
    """Return the options with the default tolerance, if they have none."""
    tolerance = (
        np.asarray(default_tolerance(dtype)) if options.tolerance is None else options.tolerance
    )
    return eqx.tree_at(lambda o: o.tolerance, options, tolerance, is_leaf=lambda x: x is None)
