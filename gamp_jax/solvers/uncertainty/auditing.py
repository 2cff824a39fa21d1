"""The audit of a run: whether its data have the law under which its variances hold."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from gamp_jax._backend import compiled, is_transforming, keeping_precision
from gamp_jax._utils import checks
from gamp_jax._utils.numerics import cast, contract, divide, held
from gamp_jax.engine.status import Status
from gamp_jax.engine.structure import Full
from gamp_jax.ensembles.laws import Correlated, Independent
from gamp_jax.models.base import Problem
from gamp_jax.models.glm import GLM, OUTPUT, SIGNAL
from gamp_jax.models.multilayer import Multilayer
from gamp_jax.models.readouts import Readout
from gamp_jax.models.spiked import Spiked
from gamp_jax.operators.base import AbstractFast
from gamp_jax.operators.design import Design
from gamp_jax.operators.flaws import Flaw, flaw_of, is_affordable
from gamp_jax.operators.matrix import AbstractMatrix, Dense, check_unchanged
from gamp_jax.run.audits import Audit, Backlog, Layer, Review
from gamp_jax.run.results import Solution
from gamp_jax.solvers.uncertainty.corrections import (
    Solver,
    allows_for_norms,
    correct,
    for_own_norms,
)

_LONG_RUN = 100
"""A spike that does not fit after this many steps is not going to."""
_OF_DESIGN = {"small": Flaw.SMALL, "transform": Flaw.TRANSFORM}

_backlog = Backlog()

Stated = list[tuple[AbstractMatrix, Independent]]


def audited(solution: Solution, problem: Problem, design: Design, solve: Solver) -> Solution:
    """Return a run's result with its audit. With many right-hand sides, estimates are columns."""
    model, stated, found = problem.model, _stated_matrices(problem, design), 0
    if isinstance(model, Spiked):
        solution, found = _judged_spike(solution, problem)
    is_mended = False
    if is_transforming() and solution.approximate_variance is not None:
        flaw, is_mended = _worst_flaw(held(stated), design), allows_for_norms(problem)
        if is_mended:
            variances = for_own_norms(problem, solution), solution.approximate_variance
            solution = replace(
                solution, approximate_variance=jnp.where(_is_of_norms(flaw), *variances)
            )
        found = jnp.maximum(found, _mended(flaw) if is_mended else flaw)
    xp = jnp if checks.is_traced((solution.status, found)) else np
    found = xp.where(solution.status == Status.ambiguous, int(Flaw.DEPENDENT), found)
    found = xp.where(solution.status == Status.misfit, int(Flaw.MISFIT), found).astype(np.int32)
    if problem.count is not None:
        estimate, variance, found = jax.tree.map(
            np.transpose, (solution.estimate, solution.approximate_variance, found[:, None])
        )
        solution = replace(solution, estimate=estimate, approximate_variance=variance)
    examine = partial(_examine, [] if checks.is_traced(stated) else stated, design, is_mended)
    if is_transforming() or solution.approximate_variance is None:
        audit = Audit(found, Review(examine))
    else:
        audit = Audit(found, Review(examine, partial(correct, problem, solution, solve)))
    if not is_transforming():
        _backlog.add(
            audit.review, [edge_matrix.matrix for edge_matrix in problem.edge_matrices.values()]
        )
    layers = tuple(Layer(dict(layer), audit) for layer in solution.layers)
    return replace(solution, design=design, audit=audit, layers=layers)


def _judged_spike(solution: Solution, problem: Problem) -> tuple[Solution, Array]:
    """Return the result with the status that its fit deserves, and its flaw."""
    model: Any = problem.model
    factors = [Readout(solution.estimate, solution.approximate_variance)]
    if model.left is not None:
        factors.append(Readout(solution.layers[-1]["estimate"], solution.layers[-1]["variance"]))
    run = solution.status, solution.steps, solution.metrics["surprise"], factors
    status, flaw = _spike_verdict(problem, *run)
    solution = replace(solution, status=status)
    if model.left is None and model.rank is None and problem.design != "independent":
        variance: Any = solution.approximate_variance
        variance = _with_unknown_noise(model.snr, solution.estimate, variance)
        solution = replace(solution, approximate_variance=variance)
    return solution, flaw


@compiled
def _with_unknown_noise(snr: Array, estimate: Array, variance: Array) -> Array:
    """Return a symmetric spike's variances, given that the level of its noise was measured.

    That level has a relative error of 1/d, and the scale of v half of it. An entry follows the
    scale as far as its prior lets it, which is its precision times its variance.
    """
    freedom = cast(snr, variance.dtype) * jnp.mean(estimate**2) * variance
    return variance + (jnp.minimum(freedom, 1) * estimate / (2 * len(estimate))) ** 2


@compiled
def _spike_verdict(
    problem: Problem, status: Status, steps: Array, surprises: Array, factors: list[Readout]
) -> tuple[Status, Array]:
    problem, factors = held(cast((problem, factors), problem.dtype))
    model: Any = problem.model
    has_missed, is_rescaled = model.verdict(problem, factors)
    is_over = (status == Status.converged) | (status == Status.out_of_steps) & (steps >= _LONG_RUN)
    is_misfit = (surprises[-1] > 1) | has_missed
    flaw = jnp.where(is_misfit, int(Flaw.MISFIT), jnp.where(is_rescaled, int(Flaw.RESCALED), 0))
    return Status.where(is_misfit & is_over, Status.misfit, status), flaw.astype(jnp.int32)


def _stated_matrices(problem: Problem, design: Design) -> Stated:
    """Return the matrices that AMP takes for random, each with the ensemble that it should have."""
    model: Any = problem.model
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
def _examine(stated: Stated, design: Design, is_mended: bool) -> Flaw:
    check_unchanged(stated)
    flaw = _worst_flaw(stated, design)
    return Flaw(int(_mended(flaw) if is_mended else flaw))


def _is_of_norms(flaw: Any) -> Any:
    return (flaw == int(Flaw.OUTLYING)) | (flaw == int(Flaw.UNEVEN))


def _mended(flaw: Any) -> Array:
    """Return what is left of a flaw once the variances allow for the sizes of the columns."""
    left = jnp.where(flaw == int(Flaw.UNEVEN), jnp.int32(Flaw.RESCALED), 0)
    return jnp.where(_is_of_norms(flaw), left, flaw)


def _worst_flaw(stated: Stated, design: Design) -> Any:
    if design in _OF_DESIGN or not stated:
        return np.int32(_OF_DESIGN.get(design, Flaw.NONE))
    is_thorough = not is_transforming()

    def examine(matrix: AbstractMatrix, ensemble: Independent) -> Any:
        if isinstance(matrix, AbstractFast):
            return np.int32(Flaw.NONE if getattr(matrix, "is_scrambled", False) else Flaw.TRANSFORM)
        if ensemble.is_iid:
            return flaw_of(matrix, is_thorough)
        if is_affordable(matrix, is_thorough):
            return flaw_of(_whitened(matrix, ensemble), is_thorough)
        return np.int32(Flaw.NONE)

    flaws = [examine(*pair) for pair in stated]
    return (jnp if checks.is_traced(flaws) else np).stack(flaws).max()


@compiled
def _whitened(matrix: AbstractMatrix, ensemble: Independent) -> Dense:
    """Undo a stated structure, and put fresh noise where it allows no entries."""
    values = matrix.to_array()
    structure: Any = cast(ensemble, values.dtype).structure(None)
    noise = jax.random.normal(jax.random.key(0), values.shape, values.dtype)
    if not isinstance(ensemble, Correlated):
        deviations = structure.colour(jnp.ones_like(values))
        white, missing = divide(values, deviations), jnp.where(deviations > 0, 0, noise)
        share = jnp.mean(deviations > 0, dtype=values.dtype)
        return Dense(white + missing * jnp.sqrt(jnp.mean(white**2) / share))

    def undo(side: Any, x: Array) -> Array:
        if isinstance(side, Full):
            return contract(jnp.linalg.pinv(side.roots[0], 1e-3, hermitian=True), x)
        return divide(x, jnp.sqrt(side.by_row(len(x)).T))

    white, kept = (
        undo(structure.source, undo(structure.target, x).T).T
        for x in (values, structure.colour(noise))
    )
    return Dense(white + (noise - kept) * jnp.sqrt(jnp.sum(white**2) / jnp.sum(kept**2)))
