"""What a caller asks of a solver, from which the fallback policy chooses one."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Array, ArrayLike

from gamp_jax._backend import is_transforming
from gamp_jax.factors.base import AbstractInput
from gamp_jax.models.base import Problem
from gamp_jax.models.glm import GLM
from gamp_jax.models.readouts import WarmStart
from gamp_jax.run.trajectory import Observable, Options
from gamp_jax.solvers.convex.regression import Regression


@dataclass(frozen=True, eq=False)
class Request:
    """A `Request` is one call of `solve`, or one fit of an estimator, before a solver is chosen.

    A solver's `supports` reads `problem` from it. The other fields are `solve`'s arguments.
    """

    observe: Callable[[], Problem]
    """This makes the problem. It is called only if a solver needs that, since it compiles."""
    steps: int | None = None
    damping: ArrayLike | None = None
    tolerance: ArrayLike | None = None
    record: Observable | None = None
    summary: Observable | None = None
    covariance: bool | None = None
    start: WarmStart | None = None
    key: Array | None = None
    implicit: bool = False
    """This says whether gradients are those of the fixed point, and not of the steps to it."""
    stated_regression: Regression | None = None
    """An estimator states its problem for the host's solvers itself, which compiles nothing."""

    @cached_property
    def problem(self) -> Problem:
        """Return the problem to solve."""
        return self.observe()

    @cached_property
    def options(self) -> Options:
        """Return the checked options. Their `steps` is 1, as the driver sets that for a chunk."""
        given = self.damping, self.tolerance, self.record, self.summary, self.covariance
        return Options.of(self.problem.model, 1, *given)

    @cached_property
    def regression(self) -> Regression | None:
        """Return the problem as the host's solvers take it, or None if they cannot serve the call.

        They run in NumPy, so they take no transform. They have no damping, and record nothing.
        """
        if self.stated_regression is not None:
            return self.stated_regression
        if is_transforming() or self.damping is not None or self.record is not None:
            return None
        return None if self.options.keeps_path else Regression.of(self.problem, self.tolerance)

    @property
    def should_settle(self) -> bool:
        """Return whether a run that does not settle has failed, so that something else is tried.

        That is so for a GLM with a prior or a penalty, unless exactly `steps` steps were asked for.
        A denoiser that is a function, or any other model, may rightly move for ever.
        """
        if self.stated_regression is not None:
            return True
        model = self.problem.model
        is_fixed = self.steps is not None and self.tolerance is not None
        if is_fixed and np.all(np.asarray(self.tolerance) == 0):
            return False
        return isinstance(model, GLM) and isinstance(model.input, AbstractInput)
