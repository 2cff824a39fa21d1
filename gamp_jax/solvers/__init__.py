"""The solvers behind `gj.solve`, for its `method=`, and the base class for a solver of your own."""

from gamp_jax.models.readouts import Readout
from gamp_jax.solvers.amp import AMP
from gamp_jax.solvers.base import AbstractSolver, Outcome
from gamp_jax.solvers.convex.admm import ADMM, Multipliers
from gamp_jax.solvers.convex.descent import Descent
from gamp_jax.solvers.convex.newton import Newton
from gamp_jax.solvers.ep import EP
from gamp_jax.solvers.fallback import Fallback
from gamp_jax.solvers.request import Request
from gamp_jax.solvers.run import Run
from gamp_jax.solvers.task import Task
from gamp_jax.solvers.vamp import VAMP

__all__ = [
    "ADMM",
    "AMP",
    "EP",
    "VAMP",
    "AbstractSolver",
    "Descent",
    "Fallback",
    "Multipliers",
    "Newton",
    "Outcome",
    "Readout",
    "Request",
    "Run",
    "Task",
]
