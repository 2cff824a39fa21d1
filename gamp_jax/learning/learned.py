"""What `learn` and `recover` return."""

from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import Array

from gamp_jax.models.glm import GLM
from gamp_jax.run.results import Solution


class Learned(eqx.Module):
    """A learned model and its estimate, both in the units of the matrix as it was given."""

    model: GLM
    """The learned prior and channel. Those of a table summarise its fit."""
    solution: Solution
    """The estimate, with its status and the method that gave it."""
    history: np.ndarray
    """The log-likelihood in nats that each iteration of EM gained. For a table it is that of
    held-out rows, gained by the best convex fit over no fit, and by the final fit over that."""
    converged: bool = eqx.field(static=True)
    """Whether the fit settled, and passed the check of its error on new rows."""
    intercept: Any = None
    """The constant b of y = A x + b, or one for each right-hand side. None if none was fitted."""
    test_error: Any = None
    """The estimated mean squared error in y on new rows, for each right-hand side. None unless
    the channel is Gaussian."""

    @property
    def estimate(self) -> Array:
        return self.solution.estimate
