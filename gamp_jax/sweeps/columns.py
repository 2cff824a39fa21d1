"""The code that writes a sweep's table and the code that reads it share these names and codes."""

from gamp_jax.engine.status import STATUS_NAMES

THEORY = "theory_"
"""This prefix marks a prediction, as in `theory_mse`."""
UNCERTAINTY = "_uncertainty"
"""This suffix marks the standard error of a prediction, as in `theory_mse_uncertainty`."""
RESERVED = ("trial", "step", "steps", "status", "converged")
"""The table uses these names itself, so no axis of the grid and no record may take one."""
NOT_RUN = -1
"""A run that has not been made yet has this status code."""
CONVERGED, DIVERGED = (STATUS_NAMES.index(name) for name in ("converged", "diverged"))
"""These are the status codes of a run that converged, and of one that diverged."""
