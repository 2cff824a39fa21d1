"""Figures. Each is drawn on matplotlib axes, by default the current ones, which it returns."""

from gamp_jax.plot.runs import estimate, trajectory
from gamp_jax.plot.theory import fixed_points

__all__ = ["estimate", "fixed_points", "trajectory"]
