"""`solve`'s way into coordinate descent: from a problem to the host, and back to a `Solution`."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jaxtyping import Array

from gamp_jax._backend import compiled, kept_with_its_matrix
from gamp_jax._utils.numerics import cast
from gamp_jax.engine.status import Status
from gamp_jax.engine.vertex import At, Rows
from gamp_jax.factors.losses import Square
from gamp_jax.factors.penalties import L1, ElasticNet
from gamp_jax.models.base import Problem
from gamp_jax.models.glm import GLM, OUTPUT, SIGNAL
from gamp_jax.models.readouts import WarmStart
from gamp_jax.operators.dense import Borrowed
from gamp_jax.operators.matrix import (
    AbstractMatrix,
    Dense,
    Transposed,
)
from gamp_jax.operators.sparse import Sparse
from gamp_jax.run.results import Solution
from gamp_jax.solvers.convex.coordinate_descent import Descent
from gamp_jax.solvers.convex.duality import ACCEPTED_GAP
from gamp_jax.solvers.convex.working_set import WorkingSet


def suits(problem: Problem) -> bool:
    """Whether descent can solve it."""
    model = problem.model
    if not isinstance(model, GLM) or type(model.output) is not Square:
        return False
    is_stored = isinstance(
        problem.edge_matrices[SIGNAL, OUTPUT].matrix, Dense | Borrowed | Transposed | Sparse
    )
    return is_stored and not (model.column_count or model.is_complex) and _strengths(model)[0] > 0


def _strengths(model: Any) -> tuple[float, float]:
    """Of ‖w‖₁ and ‖w‖²/2. Both are 0 for a penalty that descent does not know."""
    if type(penalty := model.input) is ElasticNet:
        return float(penalty.l1), float(penalty.l2)
    return float(penalty.lam) if type(penalty) is L1 else 0.0, 0.0


def run_descent(problem: Problem, start: WarmStart | None, steps: int | None, aim: Any) -> Solution:
    """`steps` counts sweeps, and `aim` is the duality gap at which to stop."""
    (l1, l2), y = _strengths(problem.model), np.asarray(problem.instance.data[OUTPUT])
    if aim is not None and steps is None:  # Like AMP, it goes on until it has a certificate.
        aim = min(float(aim), ACCEPTED_GAP)
    columns, fits = WorkingSet(_on_host(problem.edge_matrices[SIGNAL, OUTPUT].matrix)), []
    starts = [None] * y.size if start is None else np.atleast_2d(start.estimate)
    for target, first in zip(np.atleast_2d(y), starts, strict=False):
        descent = Descent(columns, target, first)
        weights, gap, sweeps, _ = descent.minimise(l1, l2, aim, steps)
        fits.append((weights, gap, sweeps, gap <= ACCEPTED_GAP, descent.residual))
    parts = [np.reshape(part, y.shape[:-1] + np.shape(part[0])) for part in zip(*fits, strict=True)]
    return _as_solution(replace(problem, edge_matrices={}), *cast(parts, problem.dtype, np))


@kept_with_its_matrix
def _on_host(matrix: AbstractMatrix) -> Any:
    if isinstance(matrix, Sparse):
        entries, *places = jax.device_get((matrix.entries, matrix.row_of, matrix.column_of))
        return scipy.sparse.csc_array((entries, tuple(places)), matrix.shape)
    return np.asarray(matrix.values if isinstance(matrix, Dense) else _in_full(matrix))


@compiled
def _in_full(matrix: AbstractMatrix) -> Array:
    return matrix.to_array()


@compiled
def _as_solution(problem: Problem, *parts: Any) -> Solution:
    def one(
        problem: Problem,
        estimate: Array,
        gap: Array,
        sweeps: Array,
        is_done: Array,
        residual: Array,
    ) -> Solution:
        given: tuple[Any, ...] = problem.model, problem.y, problem.truth
        model, y, truth = cast(given, estimate.dtype)
        zero = jnp.zeros_like(gap)
        signal = At.of_one(OUTPUT, estimate, zero, zero, Rows(len(estimate)))
        output = At.of_one(SIGNAL, y - residual, zero, zero, Rows(len(y)), y)
        view = {
            SIGNAL: replace(signal, message={OUTPUT: estimate}, truth=truth),
            OUTPUT: replace(output, message={SIGNAL: residual}),
        }
        metrics = {name: x[None] for name, x in model.unstructured().metrics(view)[0].items()}
        status = Status.where(is_done, Status.converged, Status.out_of_steps)
        return Solution.of_glm(
            metrics=metrics,
            status=status,
            steps=sweeps.astype(np.int32),
            estimate=estimate,
            gap=gap,
            method="descent",
        )

    return problem.for_each(one, *parts)
