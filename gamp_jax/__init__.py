"""Approximate Message Passing on any graph: solved, simulated and predicted from one statement."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from gamp_jax import channels as channels
    from gamp_jax import denoisers as denoisers
    from gamp_jax import ensembles as ensembles
    from gamp_jax import losses as losses
    from gamp_jax import models as models
    from gamp_jax import operators as operators
    from gamp_jax import penalties as penalties
    from gamp_jax import plot as plot
    from gamp_jax import priors as priors
    from gamp_jax.engine.rules import Rule as Rule
    from gamp_jax.engine.status import Status as Status
    from gamp_jax.engine.vertex import At as At
    from gamp_jax.gradients import GradientError as GradientError
    from gamp_jax.learning.evidence import Learned as Learned
    from gamp_jax.learning.evidence import learn as learn
    from gamp_jax.learning.evidence import recover as recover
    from gamp_jax.learning.images import tune_on_images as tune_on_images
    from gamp_jax.learning.tuning import Tuned as Tuned
    from gamp_jax.learning.tuning import tune as tune
    from gamp_jax.matrices.matrix import shard as shard
    from gamp_jax.models.base import Problem as Problem
    from gamp_jax.models.graph import Graph as Graph
    from gamp_jax.results import ConvergenceWarning as ConvergenceWarning
    from gamp_jax.results import DivergenceError as DivergenceError
    from gamp_jax.results import FixedPoint as FixedPoint
    from gamp_jax.results import Prediction as Prediction
    from gamp_jax.results import Simulation as Simulation
    from gamp_jax.results import Solution as Solution
    from gamp_jax.run import simulate as simulate
    from gamp_jax.run import state_evolution as state_evolution
    from gamp_jax.solvers.intervals import Intervals as Intervals
    from gamp_jax.solvers.intervals import debias as debias
    from gamp_jax.solvers.ladder import solve as solve
    from gamp_jax.stepping import init as init
    from gamp_jax.stepping import step as step
    from gamp_jax.storage import load as load
    from gamp_jax.storage import save as save
    from gamp_jax.sweeps.sweep import sweep as sweep
    from gamp_jax.theory.fixed_points import fixed_point as fixed_point
    from gamp_jax.theory.fixed_points import free_energy as free_energy
    from gamp_jax.theory.fixed_points import mutual_information as mutual_information
    from gamp_jax.theory.thresholds import threshold as threshold

# Names load on first use, so that `gamp-jax --help` does not wait for JAX.
_SUBMODULES = (
    "channels",
    "denoisers",
    "ensembles",
    "losses",
    "models",
    "operators",
    "penalties",
    "plot",
    "priors",
)
_EXPORTS = {
    "engine.rules": ("Rule",),
    "engine.status": ("Status",),
    "engine.vertex": ("At",),
    "models.base": ("Problem",),
    "models.graph": ("Graph",),
    "results": (
        "ConvergenceWarning",
        "DivergenceError",
        "FixedPoint",
        "Prediction",
        "Simulation",
        "Solution",
    ),
    "run": ("simulate", "state_evolution"),
    "stepping": ("init", "step"),
    "theory.fixed_points": ("fixed_point", "free_energy", "mutual_information"),
    "theory.thresholds": ("threshold",),
    "gradients": ("GradientError",),
    "learning.tuning": (
        "Tuned",
        "tune",
    ),
    "learning.images": ("tune_on_images",),
    "storage": (
        "load",
        "save",
    ),
    "solvers.ladder": ("solve",),
    "learning.evidence": (
        "Learned",
        "learn",
        "recover",
    ),
    "solvers.intervals": (
        "Intervals",
        "debias",
    ),
    "sweeps.sweep": ("sweep",),
    "matrices.matrix": ("shard",),
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"{__name__}.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted([*_SUBMODULES, *_HOMES, "__version__"])
