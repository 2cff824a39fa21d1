"""Figures. Each is drawn on matplotlib axes, by default the current ones, which it returns."""

from gamp_jax.plot.diagram import graph
from gamp_jax.plot.runs import estimate, quantiles, trajectory
from gamp_jax.plot.tables import learning_curve, phase_diagram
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
