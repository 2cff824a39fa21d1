"""Plain AMP on a problem's stored matrices."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from gamp_jax._backend import compiled, has_kernels, kept_with_its_matrix
from gamp_jax._utils.numerics import cast, safe_sqrt
from gamp_jax.autodiff.discontinuities import without_gradient
from gamp_jax.engine.loop import spoil
from gamp_jax.engine.start import WarmMessage
from gamp_jax.engine.status import Status
from gamp_jax.engine.vertex import Edge
from gamp_jax.models.base import Problem
from gamp_jax.models.glm import GLM, OUTPUT, SIGNAL
from gamp_jax.models.readouts import WarmStart
from gamp_jax.operators.int8 import Int8Copy
from gamp_jax.operators.streamed import streamed
from gamp_jax.run.results import Solution
from gamp_jax.run.trajectory import Options, follow, stored_draws, stored_iteration
from gamp_jax.solvers.certificates import certified, checked_for_misfit, has_exploded
from gamp_jax.solvers.convex.duality import Geometry
from gamp_jax.transports.int8 import Int8Transport

_LEAST_STEPS = 16
"""With fewer, rounding the matrix does not pay."""
_LEAST_BATCH = 8
"""Fewer right-hand sides are quicker one at a time."""


def run_amp(
    problem: Problem, start: WarmStart | None, key: Array | None, options: Options
) -> Solution:
    coarse = _coarse_matrices(problem, options)
    if getattr(problem.model, "is_complex", False) and problem.count is None and has_kernels():
        problem = replace(problem, edge_matrices=streamed(problem.edge_matrices))
    solution, norms = _run_each(problem, start, key, options, coarse)
    if norms is None:
        return solution
    return certified(
        problem, problem.edge_matrices[SIGNAL, OUTPUT].matrix, Geometry(norms), solution
    )


def _coarse_matrices(problem: Problem, options: Options) -> dict[Edge, Int8Copy]:
    """Return 8-bit copies of the large matrices, if the run settles and nothing watches its way.

    Errors against a truth are compared with state evolution, so they must be AMP's own.
    """
    is_watched = options.keeps_path or options.record is not None or bool(problem.instance.truth)
    if is_watched or options.steps < _LEAST_STEPS or not has_kernels():
        return {}
    is_batched = (problem.count or 1) >= _LEAST_BATCH
    large = {
        e: edge_matrix.matrix
        for e, edge_matrix in problem.edge_matrices.items()
        if Int8Copy.suits(edge_matrix.matrix)
    }
    if not large or any(matrix.dtype != problem.dtype for matrix in large.values()):
        return {}
    network = problem.model.outline()
    if not network.estimates or network.columns or network.is_complex:
        return {}
    found = {edge: _coarsened(matrix, is_batched) for edge, matrix in large.items()}
    return {edge: coarse for edge, coarse in found.items() if coarse is not None}


_coarsened = kept_with_its_matrix(Int8Copy.of)


@partial(compiled, is_memory_bound=True)
def _run_each(
    problem: Problem,
    start: WarmStart | None,
    key: Array | None,
    options: Options,
    coarse: dict[Edge, Int8Copy],
) -> tuple[Solution, Array | None]:
    """Return the solution and, for a convex GLM's certificate, the norms of the columns."""
    problem, start, options = cast((problem, start, options), problem.dtype)
    solution = problem.for_each(partial(_run, key=key, options=options, coarse=coarse), start)
    if not (isinstance(problem.model, GLM) and problem.model.is_convex):
        return solution, None
    matrix = problem.edge_matrices[SIGNAL, OUTPUT].matrix
    matrix = next((c.matrix for c in coarse.values() if c.knows_columns), matrix)
    return solution, safe_sqrt(without_gradient(matrix.column_squares))


def _run(
    problem: Problem,
    start: WarmStart | None,
    key: Array | None,
    options: Options,
    coarse: dict[Edge, Int8Copy],
) -> Solution:
    model, iteration = stored_iteration(problem, options.damping)
    draws, warm, memory = stored_draws(problem, iteration, key), None, None
    if coarse:
        plain: Any = iteration.transport
        transport = Int8Transport(plain, coarse, getattr(model, "is_convex", False))
        iteration = replace(iteration, transport=transport)
        memory = transport.first_memory(problem.dtype, is_cold=start is None)
    if start is not None:
        warm = WarmMessage(start.estimate, None, None)
        if (cavity := start.cavity) is not None and not iteration.transport.structures:
            variance = cavity.variance if cavity.field.ndim == 2 else jnp.mean(cavity.variance)
            warm = WarmMessage(
                start.estimate, variance / iteration.transport.gains[SIGNAL, OUTPUT], cavity.score
            )
    progress, measured = follow(
        model,
        iteration,
        memory,
        draws,
        options,
        assess=model.assess,
        adjust=model.adjust,
        warm=warm,
    )
    view = iteration.view(progress.state)
    readout: Any = model.readout(view)
    status = progress.status
    if isinstance(model, GLM):
        edge_matrix = problem.edge_matrices[SIGNAL, OUTPUT]
        norms = jnp.full(
            edge_matrix.matrix.shape[1],
            safe_sqrt(edge_matrix.matrix.shape[0] * edge_matrix.variance),
        )
        is_wild = has_exploded(model, view[OUTPUT].data, norms, readout.estimate, None)
        status = Status.where(is_wild & (status == Status.out_of_steps), Status.diverged, status)
    readout = jax.tree.map(partial(spoil, status == Status.diverged), readout)
    status = checked_for_misfit(status, model, view)
    layers = tuple(
        metrics | {"estimate": layer.estimate, "variance": layer.variance}
        for metrics, layer in zip(measured.layers, readout.layers, strict=True)
    )
    return Solution(
        **replace(measured, layers=layers).parts(),
        status=status,
        steps=progress.steps,
        estimate=readout.estimate,
        approximate_variance=readout.variance,
        intercept=readout.intercept,
        not_finite=progress.not_finite,
        gap=None,
        cavity=readout.cavity,
    )
