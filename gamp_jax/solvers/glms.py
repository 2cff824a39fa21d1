"""The parts of a generalised linear problem, for the solvers that take no other model."""

import math
from dataclasses import replace

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from gamp_jax._utils.numerics import derivative_of_sum, or_one, squared
from gamp_jax.engine.vertex import At, Rows
from gamp_jax.factors.base import AbstractChannel, AbstractLoss, AbstractPrior
from gamp_jax.models.base import AbstractModel, Problem
from gamp_jax.models.glm import GLM, OUTPUT, SIGNAL
from gamp_jax.operators.functions import Functions
from gamp_jax.operators.matrix import AbstractMatrix
from gamp_jax.run.trajectory import View
from gamp_jax.solvers.convex.gap_scale import typical
from gamp_jax.transports import resources


def glm_of(problem: Problem) -> GLM:
    """Return the model of a problem, and raise a `TypeError` unless it is a `GLM`."""
    if not isinstance(model := problem.model, GLM):
        raise TypeError(f"This solver needs a GLM, not a {type(model).__name__}.")
    return model


def matrix_of(problem: Problem) -> AbstractMatrix:
    """Return the matrix A of a GLM's problem."""
    return problem.edge_matrices[SIGNAL, OUTPUT].matrix


def without_matrices(problem: Problem) -> Problem:
    """Return the problem without its matrices and their design, so more calls share a program."""
    return replace(problem, edge_matrices={}, design="unchecked")


def is_convex_glm(model: AbstractModel) -> bool:
    """Return whether a model is a GLM with a penalty and a loss, and so has a duality gap."""
    return isinstance(model, GLM) and model.is_convex


def is_scalar_bayesian_glm(model: AbstractModel) -> bool:
    """Return whether a model is a GLM with a prior and a channel, on one real column."""
    if not isinstance(model, GLM) or model.column_count or model.is_complex:
        return False
    return isinstance(model.input, AbstractPrior) and isinstance(model.output, AbstractChannel)


def row_width(problem: Problem) -> int:
    """Return how many real numbers one row of a GLM's signal holds."""
    model = glm_of(problem)
    return 2 if model.is_complex else model.column_count or 1


def factorisation_flops(problem: Problem) -> int:
    """Return the cost (n + d) d² q³ k of factorising a GLM's matrix for k right-hand sides."""
    rows, size = matrix_of(problem).shape
    return (rows + size) * size**2 * row_width(problem) ** 3 * (problem.count or 1)


def fits_in_float64(problem: Problem) -> bool:
    """Return whether a GLM's matrix can be copied to float64. A user's functions cannot be."""
    matrix = matrix_of(problem)
    entries = sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(matrix) if eqx.is_array(leaf))
    return not isinstance(matrix, Functions) and resources.fits(entries, float)


def typical_curvature(model: GLM, y: Array) -> Float[Array, ""]:
    """Return a guess at the curvature in z of a GLM's loss, or of its channel's log-likelihood.

    For a loss, no outlier in `y` moves the guess.
    """
    output = model.output
    if not isinstance(output, AbstractLoss):
        return 1 / or_one(jnp.nanmean(squared(y)))
    if output.regularity == "smooth":
        return jnp.ones((), y.real.dtype)
    zeros = jnp.zeros((len(y), *model.row_shape), y.dtype)
    slopes = derivative_of_sum(lambda z: output.value(y, z), zeros)
    slope, size = (or_one(typical(jnp.abs(x).ravel(), xp=jnp)) for x in (slopes, y))
    return jax.lax.stop_gradient(slope / size)


def view_of_estimate(problem: Problem, estimate: Array, fitted: Array) -> View:
    """Return the two vertices of a GLM as a record sees them, for a solver that has no fields.

    `fitted` is A times `estimate`. The output's message is minus the slope of the loss there, or 0
    for a channel, and all Onsager coefficients and variances are 0.
    """
    output, y = glm_of(problem).output, problem.instance.data[OUTPUT]
    zero, score = jnp.zeros((), estimate.real.dtype), jnp.zeros_like(fitted)
    if isinstance(output, AbstractLoss):
        score = -derivative_of_sum(lambda z: output.value(y, z), fitted)
    signal = At.of_one(OUTPUT, estimate, zero, zero, Rows(len(estimate)))
    top = At.of_one(SIGNAL, fitted, zero, zero, Rows(len(y)), y)
    return {
        SIGNAL: replace(signal, message={OUTPUT: estimate}, truth=problem.truth),
        OUTPUT: replace(top, message={SIGNAL: score}),
    }
