"""The losses that `tune` can descend: each is a function of a model and a random key."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from gamp_jax import checks
from gamp_jax.models.base import Problem
from gamp_jax.models.glm import GLM, OUTPUT, SIGNAL
from gamp_jax.models.multilayer import Multilayer
from gamp_jax.run import simulate, solve, state_evolution
from gamp_jax.theory.fixed_points import fixed_point

Objective = str | Callable[[Any], Array] | None


class Data(eqx.Module):
    """Measurements to tune on, all taken with one matrix.

    Args:
        matrix: as for `model.observe`.
        y: one vector of measurements, or several: [count, n].
        truth: the signals behind them. Without these, tuning descends the metric `sure`.
    """

    matrix: Any
    y: Any
    truth: Any = None


class Runs(eqx.Module):
    """The objective of some runs of a model. Returns the loss to descend, and the value to show."""

    through: Any
    objective: Objective
    options: dict[str, Any]
    trials: int

    def __call__(self, model: Any, key: Array) -> tuple[Array, Array]:
        if isinstance(self.through, Problem):
            values = self._solve(model, key)
        elif self.through == "simulation":
            values = jax.vmap(self._value)(simulate(model, key, trials=self.trials, **self.options))
        elif self.through == "fixed_point":
            values = self._value(fixed_point(model, samples=self.options.get("samples")))
        else:
            values = self._value(state_evolution(model, key=key, **self.options))
        if callable(self.objective):
            return jnp.mean(values), jnp.mean(values)
        # A logarithm has no scale, and lets no single failed run outweigh the rest. This one
        # also goes on falling below 0, where a risk estimate may be.
        tiny = jnp.finfo(values.dtype).tiny ** 0.8
        logs = jnp.sign(values) * (jnp.log(jnp.abs(values) + tiny) - jnp.log(tiny))
        return jnp.mean(logs), jnp.median(values)

    def _solve(self, model: Any, key: Array) -> Array:
        problem, stacked = self.through, (self.through.instance.data, self.through.instance.truth)
        if (count := len(problem.y)) > self.trials:
            chosen = jax.random.choice(key, count, (self.trials,), replace=False)
            stacked = jax.tree.map(lambda x: x[chosen], stacked)

        def run(data: Any, truth: Any) -> Array:
            instance = replace(problem.instance, data=data, truth=truth)
            one = replace(problem, model=model, instance=instance)
            return self._value(solve(one, key=key, tolerance=0, **self.options))

        return jax.vmap(run)(*stacked)

    def _value(self, result: Any) -> Array:
        if callable(self.objective):
            value = jnp.asarray(self.objective(result))
            checks.shape("What objective returns, one number,", value, ())
            return value
        names = [self.objective] if self.objective else ["mse", "test_error", "sure"]
        if (name := next((name for name in names if name in result.metrics), None)) is None:
            raise ValueError(
                f"These runs have no metric {' or '.join(names)}, only {list(result.metrics)}. "
                "Give objective=, or the truth behind the data."
            )
        return jnp.ravel(result.metrics[name])[-1]


def stacked_problem(model: Any, data: Data) -> Problem:
    """`model.observe`, with a leading axis on the measurements and the truth."""
    checks.instance("To tune on data, the model", model, GLM | Multilayer, "a GLM or a Multilayer")
    y: Any = checks.real_array("y", data.y)
    truth: ArrayLike | None = None if data.truth is None else checks.finite("truth", data.truth)
    if y.ndim == (2 if getattr(model, "width", None) else 1):
        y, truth = y[None], None if truth is None else truth[None]  # pyright: ignore[reportIndexIssue]
    first = model.observe(data.matrix, y[0])
    output = model.output if isinstance(model, GLM) else model.channels[-1]
    output.encode(y.reshape(-1, *y.shape[2:]))
    if truth is not None:
        shape = (len(y), first.instance.rows[SIGNAL].count, *y.shape[2:])
        checks.shape(f"For {len(y)} vectors of measurements, truth", truth, shape)
    truths = {} if truth is None else {SIGNAL: np.asarray(truth)}
    instance = replace(first.instance, data={OUTPUT: y}, truth=truths)
    return replace(first, instance=jax.device_put(instance))
