"""This module audits a run: it checks that the data have the law under which its variances hold."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from gamp_jax._backend import compiled, is_transforming, keeping_precision
from gamp_jax._utils import checks
from gamp_jax._utils.numerics import cast, held
from gamp_jax.engine.ensemble import AbstractEnsemble
from gamp_jax.engine.status import Status
from gamp_jax.ensembles.laws import Independent
from gamp_jax.models.base import AbstractModel, Problem
from gamp_jax.models.glm import GLM, OUTPUT, SIGNAL
from gamp_jax.models.multilayer import Multilayer
from gamp_jax.models.readouts import Readout
from gamp_jax.models.spiked import Spiked
from gamp_jax.operators.base import AbstractFast
from gamp_jax.operators.changes import check_unchanged
from gamp_jax.operators.dense import Dense
from gamp_jax.operators.design import Design
from gamp_jax.operators.flaws import Flaw, flaw_of, is_affordable
from gamp_jax.operators.matrix import AbstractMatrix
from gamp_jax.run.audits import Audit, Backlog, Layer, Review
from gamp_jax.run.results import Solution
from gamp_jax.solvers.uncertainty.corrections import (
    SolveFunction,
    can_correct_for_norms,
    corrected_variances,
    errors_for_column_norms,
)

_LONG_RUN = 100
"""A spike that does not fit after this many steps is not going to."""
_OF_DESIGN = {"small": Flaw.SMALL, "transform": Flaw.TRANSFORM}
"""These designs imply a flaw, with no further look at the matrix."""

_backlog = Backlog()
"""This backlog tracks the reviews of all results in the process."""

StatedMatrices = list[tuple[AbstractMatrix, AbstractEnsemble]]
"""Each matrix is paired with the ensemble from which the model says that it comes."""


def audited(solution: Solution, problem: Problem, design: Design, solve: SolveFunction) -> Solution:
    """Return the solution with an `Audit`, which decides whether its variances may be read.

    The costly look at the matrices waits until then, except under a transform. A spiked model's
    status is judged here too. With many right-hand sides, the estimates become columns.

    Args:
        solution: the solver's result for `problem`.
        problem: the problem that was solved.
        design: what `observe` found out about the matrix.
        solve: the public `solve`, with which a correction may run the problem again.
    """
    model, stated, found = problem.model, _stated_matrices(problem, design), 0
    if isinstance(model, Spiked):
        solution, found = _judged_spike(solution, problem, model)
    is_corrected = False
    if is_transforming() and solution.approximate_variance is not None:
        flaw, is_corrected = _worst_flaw(held(stated), design), can_correct_for_norms(problem)
        if is_corrected:
            variances = errors_for_column_norms(problem, solution), solution.approximate_variance
            solution = replace(
                solution, approximate_variance=jnp.where(_concerns_norms(flaw), *variances)
            )
        found = jnp.maximum(found, _flaw_after_correction(flaw) if is_corrected else flaw)
    xp = jnp if checks.is_traced((solution.status, found)) else np
    found = xp.where(solution.status == Status.ambiguous, int(Flaw.DEPENDENT), found)
    found = xp.where(solution.status == Status.misfit, int(Flaw.MISFIT), found).astype(np.int32)
    if problem.count is not None:
        estimate, variance, found = jax.tree.map(
            np.transpose, (solution.estimate, solution.approximate_variance, found[:, None])
        )
        solution = replace(solution, estimate=estimate, approximate_variance=variance)
    examine = partial(_examine, [] if checks.is_traced(stated) else stated, design, is_corrected)
    if (cause := _unknown_law(model)) is not None:
        examine = partial(Flaw, Flaw.CORRELATED)
    if is_transforming() or solution.approximate_variance is None:
        review = Review(examine)
    else:
        review = Review(examine, partial(corrected_variances, problem, solution, solve))
    audit = Audit(found, review, cause)
    if not is_transforming():
        _backlog.add(
            audit.review, [edge_matrix.matrix for edge_matrix in problem.edge_matrices.values()]
        )
    layers = tuple(Layer(dict(layer), audit) for layer in solution.layers)
    return replace(solution, design=design, audit=audit, layers=layers)


def _judged_spike(solution: Solution, problem: Problem, model: Spiked) -> tuple[Solution, Array]:
    """Return a spiked model's solution with the status that its fit deserves, and its `Flaw`.

    If the level of a symmetric matrix's noise was measured, the variances are widened for that.
    """
    factors = [Readout(solution.estimate, solution.approximate_variance)]
    if model.left is not None:
        factors.append(Readout(solution.layers[-1]["estimate"], solution.layers[-1]["variance"]))
    run = solution.status, solution.steps, solution.metrics["nishimori_gap"], factors
    status, flaw = _spike_verdict(problem, *run)
    solution = replace(solution, status=status)
    if model.left is None and model.rank is None and problem.design != "independent":
        assert solution.approximate_variance is not None
        variance = _with_unknown_noise(model.snr, solution.estimate, solution.approximate_variance)
        solution = replace(solution, approximate_variance=variance)
    return solution, flaw


@compiled
def _with_unknown_noise(snr: Array, estimate: Array, variance: Array) -> Array:
    """Return a symmetric spike's variances, widened because the level of its noise was measured.

    That level has a relative error of 1/d, and the scale of v half of it. An entry follows the
    scale as far as its prior lets it, which is its precision times its variance.
    """
    freedom = cast(snr, variance.dtype) * jnp.mean(estimate**2) * variance
    return variance + (jnp.minimum(freedom, 1) * estimate / (2 * len(estimate))) ** 2


@compiled
def _spike_verdict(
    problem: Problem, status: Status, steps: Array, residual_ratios: Array, factors: list[Readout]
) -> tuple[Status, Array]:
    """Return the status and the `Flaw` of a spiked model's run, which ended on these `factors`.

    The fit is a misfit if the last of the `residual_ratios` is above 1, or a spike was missed. The
    status says so only if the run has converged, or has taken `_LONG_RUN` steps.
    """
    problem, factors = held(cast((problem, factors), problem.dtype))
    assert isinstance(problem.model, Spiked)
    has_missed, is_rescaled = problem.model.verdict(problem, factors)
    is_over = (status == Status.converged) | (status == Status.out_of_steps) & (steps >= _LONG_RUN)
    is_misfit = (residual_ratios[-1] > 1) | has_missed
    flaw = jnp.where(is_misfit, int(Flaw.MISFIT), jnp.where(is_rescaled, int(Flaw.RESCALED), 0))
    return Status.where(is_misfit & is_over, Status.misfit, status), flaw.astype(jnp.int32)


def _unknown_law(model: AbstractModel) -> str | None:
    """Return why a matrix cannot be checked against the model's ensemble, or None if all can.

    Such a matrix is treated as one with correlated columns, so AMP's own variances are withheld.
    """
    for part in jax.tree.leaves(model, lambda part: isinstance(part, AbstractEnsemble)):
        is_structured = isinstance(part, AbstractEnsemble) and not part.is_iid
        if is_structured and type(part).whiten is AbstractEnsemble.whiten:
            return (
                f"the ensemble {type(part).__name__} neither declares is_iid nor defines whiten, "
                "and so its matrix cannot be checked"
            )
    return None


def _stated_matrices(problem: Problem, design: Design) -> StatedMatrices:
    """Return the matrices that AMP takes for random, each with the ensemble that it should have."""
    model = problem.model
    if isinstance(model, GLM):
        return [(problem.edge_matrices[SIGNAL, OUTPUT].matrix, model.ensemble)]
    if isinstance(model, Spiked | Multilayer):
        layered = model if isinstance(model, Multilayer) else model.prior
        ensembles = layered.ensembles if isinstance(layered, Multilayer) else ()
        order = [edge for edge in model.outline().edges if edge in problem.edge_matrices]
        return [
            (problem.edge_matrices[e].matrix, law) for e, law in zip(order, ensembles, strict=False)
        ]
    edge_matrices = problem.edge_matrices.values() if design == "independent" else ()
    return [(edge_matrix.matrix, Independent()) for edge_matrix in edge_matrices]


@keeping_precision
def _examine(stated: StatedMatrices, design: Design, is_corrected: bool) -> Flaw:
    """Return the worst flaw of the matrices, or raise if one has changed since it was observed.

    `is_corrected` says that the variances already allow for the norms of the columns.
    """
    check_unchanged(stated)
    flaw = _worst_flaw(stated, design)
    return Flaw(int(_flaw_after_correction(flaw) if is_corrected else flaw))


def _concerns_norms(flaw: Array | np.int32) -> Array | np.bool_:
    """Return whether the flaw is only that the columns differ in norm."""
    return (flaw == int(Flaw.OUTLYING)) | (flaw == int(Flaw.UNEVEN))


def _flaw_after_correction(flaw: Array | np.int32) -> Array:
    """Return what is left of a flaw once the variances allow for the norms of the columns."""
    left = jnp.where(flaw == int(Flaw.UNEVEN), jnp.int32(Flaw.RESCALED), 0)
    return jnp.where(_concerns_norms(flaw), left, flaw)


def _worst_flaw(stated: StatedMatrices, design: Design) -> Array | np.int32:
    """Return the worst `Flaw` of the matrices, each judged against its stated ensemble.

    Under a transform the look is less thorough, and costs about as much as a run.
    """
    if design in _OF_DESIGN or not stated:
        return np.int32(_OF_DESIGN.get(design, Flaw.NONE))
    is_thorough = not is_transforming()

    def examine(matrix: AbstractMatrix, ensemble: AbstractEnsemble) -> Array | np.int32:
        if isinstance(matrix, AbstractFast):
            return np.int32(Flaw.NONE if getattr(matrix, "is_scrambled", False) else Flaw.TRANSFORM)
        if ensemble.is_iid:
            return flaw_of(matrix, is_thorough)
        if is_affordable(matrix, is_thorough):
            white = _whitened(matrix, ensemble)
            return np.int32(Flaw.CORRELATED) if white is None else flaw_of(white, is_thorough)
        return np.int32(Flaw.NONE)

    flaws = [examine(*pair) for pair in stated]
    return (jnp if checks.is_traced(flaws) else np).stack(flaws).max()


@compiled
def _whitened(matrix: AbstractMatrix, ensemble: AbstractEnsemble) -> Dense | None:
    """Return the matrix with its ensemble's structure undone, or None if that cannot be done."""
    white = ensemble.whiten(matrix.to_array())
    return None if white is None else Dense(white)
