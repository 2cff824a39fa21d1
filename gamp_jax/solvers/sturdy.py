"""The sturdy methods under the host's control, which changes course when progress stalls."""

import math
from dataclasses import replace
from typing import Any

import equinox as eqx
import jax
import numpy as np

from gamp_jax import resources
from gamp_jax.compiling import compiled, is_transforming
from gamp_jax.engine.loop import default_tolerance
from gamp_jax.engine.status import Status
from gamp_jax.factors.base import AbstractInput, AbstractPrior
from gamp_jax.matrices.functions import Functions
from gamp_jax.matrices.matrix import AbstractMatrix, Sharded, kept_with_its_matrix
from gamp_jax.matrices.operators import AbstractFast, AbstractOperator, Sparse
from gamp_jax.models.base import Problem
from gamp_jax.models.glm import OUTPUT, SIGNAL
from gamp_jax.models.readouts import Start
from gamp_jax.numerics import cast
from gamp_jax.results import Solution
from gamp_jax.solvers import multipliers
from gamp_jax.solvers.certificates import ACCEPTED_GAP, ROUNDING, accepted_gap
from gamp_jax.solvers.spectra import (
    AbstractShared,
    Diagonalised,
    Entrywise,
    Factorised,
    Iterative,
    Spectrum,
)
from gamp_jax.solvers.splitting import Control
from gamp_jax.solvers.stretches import Stretch, first_state, run_stretch
from gamp_jax.trajectory import Options

STRETCH = 100
_MOST_STRETCHES = {"vamp": 50, "admm": 300}
_DAMPINGS = (0.3, 0.6, 0.8, 0.9, 0.95)
_RELAXED = 0.2
"""ADMM's damping, which is over-relaxation by 1.6."""
_CANCELLING, _MOST_LEAP_FLOPS = 1e3, 1e10
_MOST_FLOPS, _MOST_DENSIFIED = 5e11, 2**24
_factorise, _diagonalise = compiled(Factorised.of), compiled(Diagonalised.of)
_survey, _scale = compiled(Iterative.of), compiled(Entrywise.of)
_leeway = compiled(AbstractShared.leeway)
_kept_factors = kept_with_its_matrix(_factorise)
"""So that a path of penalties needs them once."""


def can_widen(problem: Problem) -> bool:
    """To float64, as a certificate may need. A user's functions keep their own precision."""
    matrix = problem.links[SIGNAL, OUTPUT].matrix
    held = sum(leaf.size for leaf in jax.tree.leaves(matrix) if eqx.is_array(leaf))
    return not isinstance(matrix, Functions) and resources.fits(held, float)


def factorisation_flops(problem: Problem) -> int:
    """Of a step that factorises a GLM's matrix afresh, for all its right-hand sides."""
    model: Any = problem.model
    rows, size = problem.links[SIGNAL, OUTPUT].matrix.shape
    return (rows + size) * size**2 * (model.column_count or 1) ** 3 * (problem.count or 1)


def can_leap(problem: Problem) -> bool:
    """Whether the method of multipliers can take a convex problem."""
    model: Any = problem.model
    if model.is_complex or factorisation_flops(problem) > _MOST_LEAP_FLOPS:
        return False
    entries = math.prod(problem.links[SIGNAL, OUTPUT].matrix.shape) * (model.column_count or 1) ** 2
    return can_widen(problem) and resources.fits(entries * (problem.count or 1), float)


def spectrum_of(problem: Problem, method: str, may_factorise: bool = True) -> Spectrum:
    model: Any = problem.model
    matrix: AbstractMatrix = problem.links[SIGNAL, OUTPUT].matrix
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
    problem: Problem, spectrum: Spectrum, start: Start | None, options: Options, method: str
) -> Solution:
    """All of `options.steps` at one setting."""
    usual = {"vamp": _DAMPINGS[0], "ep": _DAMPINGS[1], "admm": _RELAXED}[method]
    share = options.damping.share
    damping = usual if options.damping.adaptive else 0.0 if share is None else share
    control = Control.of(
        damping, method != "admm", 0.0, int(start is not None and start.cavity is not None)
    )
    state = first_state(problem, spectrum, start)
    stretch = run_stretch(problem, spectrum, state, control, _tolerant(options, problem.dtype))
    return replace(stretch.solution, method=method)


def persevere(
    problem: Problem,
    spectrum: Spectrum,
    start: Start | None,
    options: Options,
    methods: tuple[str, ...],
    dtype: Any,
) -> tuple[Solution, Any]:
    """Stretch after stretch, until the run is done or nothing helps. `dtype` is the data's.

    Also return the dtype for the answer: if columns cancel, rounding the weights would spoil it.
    """
    model: Any = problem.model
    course = _Course(problem, spectrum, start, _tolerant(options, dtype))
    if not isinstance(model.input, AbstractInput):  # It may never settle.
        course.take("vamp", _DAMPINGS[0])
    elif not model.is_convex:
        dampings = _DAMPINGS[methods[0] == "ep" :]
        _settle(
            course,
            methods[0],
            dampings if options.damping.adaptive else [options.damping.share or 0.0],
        )
    else:
        _minimise(course, methods, min(1e-3 * accepted_gap(dtype), 1e-7))
    return course.solution(), spectrum.norms.dtype if course.cancellation() > _CANCELLING else dtype


class _Course:
    """The stretches so far."""

    def __init__(
        self, problem: Problem, spectrum: Any, start: Start | None, options: Options
    ) -> None:
        self.problem, self.spectrum, self.options = problem, spectrum, options
        self.state, self.taken = first_state(problem, spectrum, start), 0
        self.last: Any = None
        self._histories: list[Any] = []

    def take(self, method: str, damping: Any, rebalancing: float = 0.0) -> Stretch:
        control = Control.of(damping, method in ("vamp", "ep"), rebalancing, self.taken)
        stretch = run_stretch(self.problem, self.spectrum, self.state, control, self.options)
        if self.last is not None and not np.any(self.last.diverged):
            self._histories.append(_history(self.last))
        self.last = replace(stretch.solution, method=method)
        if not np.any(self.last.diverged):
            self.state, self.taken = stretch.state, self.taken + int(np.max(self.last.steps))
        return stretch

    def leap(self) -> None:
        """To where the method of multipliers ends."""
        start = multipliers.minimiser(self.problem, self.spectrum, self.state)
        self.state = first_state(self.problem, self.spectrum, start)

    def cancellation(self) -> float:
        """How many times as large as their sum the columns' terms are."""
        terms, total = (np.linalg.norm(s.point) for s in (self.state.signal, self.state.output))
        return float(terms / total) if total else 0.0

    def is_blurred(self) -> bool:
        """Whether the slope that the certificate puts down to rounding could hide a real fall."""
        if (cancellation := self.cancellation()) < _CANCELLING:
            return False
        return bool(ROUNDING * cancellation * np.max(_leeway(self.spectrum)) > ACCEPTED_GAP**0.5)

    def tighten(self) -> None:
        self.options = eqx.tree_at(
            lambda o: o.tolerance, self.options, replace_fn=lambda t: np.asarray(t / 100)
        )

    def solution(self) -> Solution:
        """The last stretch's, with the history of all that counted."""
        steps, series = zip(*self._histories, _history(self.last), strict=True)
        metrics, record = jax.tree.map(
            lambda *parts: np.concatenate(parts, np.ndim(steps[0])), *series
        )
        return replace(self.last, metrics=metrics, record=record, steps=sum(steps))


def _history(solution: Solution) -> Any:
    steps, series = jax.device_get((solution.steps, (solution.metrics, solution.record)))
    return steps, jax.tree.map(lambda x: np.take(x, range(np.max(steps)), np.ndim(steps)), series)


def _settle(course: _Course, method: str, dampings: Any) -> None:
    """Damp more whenever a stretch leaves the change large, or hardly smaller."""
    level, before = 0, np.inf
    for _ in range(_MOST_STRETCHES["vamp"]):
        change = np.max(course.take(method, dampings[level]).change)
        if not np.any((course.last.status == Status.out_of_steps) | course.last.diverged):
            return
        if not change < min(0.7 * before, 0.03):
            level, change = level + 1, np.inf
            if level == len(dampings):
                return
        before = change


def _minimise(course: _Course, methods: tuple[str, ...], aim: float) -> None:
    """Each method while it keeps halving the gap. ADMM finishes for the method of multipliers."""
    for method in methods:
        if method == "multipliers":
            course.leap()
        is_done = _descend(course, method, aim, is_last=method == methods[-1])
        if is_done and not ("multipliers" in methods and course.is_blurred()):
            return


def _descend(course: _Course, method: str, aim: float, is_last: bool) -> bool:
    """Return whether the run has its verdict. If not, leave the course at its best state."""
    gaps, best, is_vamp = [np.inf], course.state, method == "vamp"
    for index in range(_MOST_STRETCHES["vamp" if is_vamp else "admm"]):
        settings = (_DAMPINGS[0], 0.0) if is_vamp else (_RELAXED, 0.5 * 0.9**index)
        is_wild = np.asarray(course.take(method, *settings).is_wild)
        last, patience = course.last, 1 if is_vamp else 10
        if np.any(is_wild) and is_vamp:
            break
        if np.all(last.converged & (last.gap <= aim) | (last.status == Status.unbounded)):
            return True
        if np.max(last.steps) < STRETCH:  # Settled too soon for the certificate.
            course.tighten()
        gaps.append(float(np.max(last.gap)))
        best = course.state if gaps[-1] <= min(gaps[:-1]) and not np.any(is_wild) else best
        is_stalled = not min(gaps[-patience:]) < min(gaps[:-patience], default=np.inf) / 2
        if is_stalled and gaps[-1] <= accepted_gap(last.gap.dtype):
            is_short = last.status == Status.out_of_steps
            course.last = replace(
                last, status=Status.where(is_short, Status.converged, last.status)
            )
            return True
        if np.isnan(gaps[-1]) or (is_stalled and (is_vamp or not is_last)):
            break
    course.state = best
    return False


def _tolerant(options: Options, dtype: Any) -> Options:
    """With a tolerance, and with the damping left to `Control`."""
    tolerance = (
        np.asarray(default_tolerance(dtype)) if options.tolerance is None else options.tolerance
    )
    return eqx.tree_at(lambda o: o.tolerance, options, tolerance, is_leaf=lambda x: x is None)
