"""Expectation propagation as a solver."""

from collections.abc import Iterator
from typing import ClassVar

import jax

from gamp_jax._backend import compiled
from gamp_jax.models.base import Problem
from gamp_jax.solvers.glms import is_scalar_bayesian_glm, matrix_of
from gamp_jax.solvers.linear_step import EntrywiseStep
from gamp_jax.solvers.request import Request
from gamp_jax.solvers.run import Run
from gamp_jax.solvers.schedules import damp_until_settled
from gamp_jax.solvers.splitting_solver import AbstractSplittingSolver
from gamp_jax.transports import resources

_scale_columns = compiled(EntrywiseStep.of)


class EP(AbstractSplittingSolver):
    """Expectation propagation gives each entry of a Bayesian GLM a precision of its own.

    That suits small, sparse or uneven matrices, and costs a d×d factorisation at every step.
    """

    name: ClassVar[str] = "ep"
    requirement: ClassVar[str] = (
        "EP needs a GLM with a prior and a channel, on one real column, and no summary= or "
        "covariance=."
    )
    default_dampings: ClassVar[tuple[float, ...]] = 0.6, 0.8, 0.9, 0.95

    def supports(self, request: Request) -> bool:
        return is_scalar_bayesian_glm(request.problem.model)

    def linear_step(self, problem: Problem) -> EntrywiseStep:
        matrix = matrix_of(problem)
        resources.reserve(sum(matrix.shape) * matrix.shape[1], float, "Expectation propagation")
        return _scale_columns(matrix, jax.dtypes.canonicalize_dtype(float))

    def schedule(self, run: Run) -> Iterator[int]:
        """Yield chunks until the run settles, with more damping after each that goes badly."""
        return damp_until_settled(self, run)
