"""These functions draw runs, sweeps, fixed points and models with matplotlib.

Each function draws on the axes given as `ax=`, by default the current ones, and returns those axes.
"""

from gamp_jax.plot.graphs import graph
from gamp_jax.plot.runs import estimate, quantiles, trajectory
from gamp_jax.plot.sweeps import learning_curve, phase_diagram
from gamp_jax.plot.theory import fixed_points, free_energy, wave

__all__ = [
    "estimate",
    "fixed_points",
    "free_energy",
    "graph",
    "learning_curve",
    "phase_diagram",
    "quantiles",
    "trajectory",
    "wave",
]
