"""The names and codes in a sweep's table, for those who write it and those who read it."""

from gamp_jax.engine.status import STATUS_NAMES

THEORY = "theory_"
"""Goes before the name of a prediction."""
UNCERTAINTY = "_uncertainty"
"""Goes after it, for its standard error."""
RESERVED = ("trial", "step", "steps", "status", "converged")
NOT_RUN = -1
CONVERGED, DIVERGED = (STATUS_NAMES.index(name) for name in ("converged", "diverged"))
