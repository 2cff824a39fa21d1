"""This module turns runs of a model into a loss that `tune` can descend."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from gamp_jax._utils import checks
from gamp_jax.models.base import AbstractModel, Problem
from gamp_jax.run.results import AbstractResult, FixedPoint
from gamp_jax.run.simulation import simulate
from gamp_jax.run.state_evolution import state_evolution
from gamp_jax.solvers.solve import solve
from gamp_jax.theory.fixed_points import fixed_point

Objective = str | Callable[[Any], Array] | None
"""An objective is a metric's name, a function of one run's result, or None for the default."""


class RunLoss(eqx.Module):
    """A `RunLoss` maps a model and a random key to the loss to descend, and the value to show.

    For a metric, the loss is the mean over runs of its logarithm (of 1 − overlap for `overlap`),
    and the value is its median. For a function of the result, both are the function's mean.
    """

    through: Problem | str
    """The runs solve this problem, or are `"state_evolution"`, `"fixed_point"` or `"simulation"`.
    """
    objective: Objective
    options: dict[str, Any]
    """Each run gets these keyword arguments."""
    trials: int
    """One call takes this many simulations, or at most this many right-hand sides of a problem."""

    def __call__(self, model: AbstractModel, key: Array) -> tuple[Array, Array]:
        if isinstance(self.through, Problem):
            values = self._solve(replace(self.through, model=model), key)
        elif self.through == "simulation":
            values = jax.vmap(self._value)(simulate(model, key, trials=self.trials, **self.options))
        elif self.through == "fixed_point":
            point = fixed_point(model, **{k: v for k, v in self.options.items() if k != "steps"})
            values = jnp.where(point.converged, self._value(point), jnp.nan)
        else:
            values = self._value(state_evolution(model, key=key, **self.options))
        if callable(self.objective):
            return jnp.mean(values), jnp.mean(values)
        # A logarithm has no scale, and lets no single failed run outweigh the rest. This one
        # also goes on falling below 0, where a risk estimate may be.
        tiny = jnp.finfo(values.dtype).tiny ** 0.8
        errors = 1 - values if self.objective == "overlap" else values
        logs = jnp.sign(errors) * (jnp.log(jnp.abs(errors) + tiny) - jnp.log(tiny))
        return jnp.mean(logs), jnp.median(values)

    def _solve(self, problem: Problem, key: Array) -> Array:
        """Return the objective after all the steps, for a random batch of the right-hand sides."""
        if problem.count and problem.count > self.trials:
            chosen = jax.random.choice(key, problem.count, (self.trials,), replace=False)
            instance = jax.tree.map(lambda x: x[chosen], problem.instance)
            problem = replace(problem, instance=instance, count=self.trials)
        run = partial(solve, key=key, tolerance=0, gradient="unrolled", **self.options)
        return problem.for_each(lambda one: self._value(run(one)))

    def _value(self, result: AbstractResult | FixedPoint) -> Array:
        """Return one run's objective: the user's function of it, or a metric at its last step."""
        if callable(self.objective):
            value = jnp.asarray(self.objective(result))
            checks.shape("What objective returns, one number,", value, ())
            return value
        names = [self.objective] if self.objective else ["mse", "test_error", "sure"]
        if (name := next((name for name in names if name in result.metrics), None)) is None:
            raise ValueError(
                f"These runs have no metric {' or '.join(names)}, only {list(result.metrics)}. "
                "Give objective=, or the truth behind the data. With no truth, sure needs a linear "
                "model and a matrix of independent, centred entries."
            )
        return jnp.ravel(result.metrics[name])[-1]
