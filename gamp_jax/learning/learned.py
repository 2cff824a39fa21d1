"""This module defines the result of `learn` and `recover`."""

from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import Array

from gamp_jax.models.glm import GLM
from gamp_jax.run.results import Solution


class Learned(eqx.Module):
    """A `Learned` holds a fitted model and its estimate, in the units of the matrix as given."""

    model: GLM
    """This model has the learned prior and channel. For a table they summarise the fit."""
    solution: Solution
    """This holds the estimate, with its status and the method that gave it."""
    history: np.ndarray
    """Each iteration of EM gained this log-likelihood, in nats. A table has two entries, both on
    held-out rows: the gain of the best convex fit over no fit, and that of the final fit over the
    convex one."""
    converged: bool = eqx.field(static=True)
    """This is True if the fit converged, and passed the check of its error on new rows."""
    intercept: Any = None
    """This is the constant b of y = A x + b, for each right-hand side, or None if none was fitted.
    """
    test_error: Any = None
    """This estimates the mean squared error in y on new rows, for each right-hand side. It is None
    unless the channel is Gaussian."""

    @property
    def estimate(self) -> Array:
        """Return the estimate of the signal, which is that of `solution`."""
        return self.solution.estimate


def predicts_better(first: Learned, second: Learned) -> bool:
    """Return whether `first` is estimated to have the lower error on new rows, over all of y."""
    if first.test_error is None or second.test_error is None:
        return False
    return bool(np.sum(first.test_error - second.test_error) < 0)
