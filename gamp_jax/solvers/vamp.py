"""Vector AMP (Schniter, Rangan and Fletcher) as a solver."""

from collections.abc import Iterator
from typing import ClassVar

from gamp_jax.solvers.request import Request
from gamp_jax.solvers.run import Run
from gamp_jax.solvers.schedules import damp_until_settled, minimise_while_gap_falls
from gamp_jax.solvers.splitting_solver import AbstractScalarSplittingSolver


class VAMP(AbstractScalarSplittingSolver):
    """Vector AMP solves any GLM on an ill-conditioned matrix, from one factorisation of it."""

    name: ClassVar[str] = "vamp"
    requirement: ClassVar[str] = "VAMP needs a GLM, and no summary= or covariance=."
    default_dampings: ClassVar[tuple[float, ...]] = 0.3, 0.6, 0.8, 0.9, 0.95

    def supports(self, request: Request) -> bool:
        return True

    def schedule(self, run: Run) -> Iterator[int]:
        """Yield chunks until a convex run first stalls, or for any other with rising damping."""
        if not run.task.model.is_convex:
            return damp_until_settled(self, run)
        return minimise_while_gap_falls(
            self, run, patience=1, gives_up=lambda run: not run.allowance.is_owed
        )
