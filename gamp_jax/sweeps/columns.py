"""The names and codes in a sweep's table, for those who write it and those who read it."""

import jax.numpy as jnp
from jaxtyping import Array

from gamp_jax.engine.status import STATUS_NAMES, Status

THEORY = "theory_"
"""Goes before the name of a prediction."""
UNCERTAINTY = "_uncertainty"
"""Goes after it, for its standard error."""
RESERVED = ("trial", "step", "steps", "status", "converged")
NOT_RUN = -1
CONVERGED, DIVERGED = (STATUS_NAMES.index(name) for name in ("converged", "diverged"))


def status_code(status: Status) -> Array:
    """The place in `STATUS_NAMES` of a status, or of each in a batch."""
    flags = jnp.stack([status == getattr(Status, name) for name in STATUS_NAMES])
    return jnp.argmax(flags, axis=0).astype(jnp.int8)
