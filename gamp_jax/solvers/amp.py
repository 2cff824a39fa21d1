"""Plain AMP on a problem's stored matrices."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from gamp_jax.compiling import compiled
from gamp_jax.engine.loop import spoil
from gamp_jax.engine.start import Warm
from gamp_jax.gradients import without_gradient
from gamp_jax.models.base import Problem, Start
from gamp_jax.models.glm import GLM, OUTPUT, SIGNAL
from gamp_jax.numerics import cast
from gamp_jax.results import Solution
from gamp_jax.solvers.certificates import certified, duality_gap, fitted
from gamp_jax.trajectory import Options, follow, stored_draws, stored_iteration


@partial(compiled, is_memory_bound=True)
def run_amp(problem: Problem, start: Start | None, key: Array | None, options: Options) -> Solution:
    problem, start, options = cast((problem, start, options), problem.dtype)
    return problem.for_each(partial(_run, key=key, options=options), start)


def _run(problem: Problem, start: Start | None, key: Array | None, options: Options) -> Solution:
    model, iteration = stored_iteration(problem, options.damping)
    draws, warm = stored_draws(problem, iteration, key), None
    if start is not None:
        warm = Warm(start.estimate, None, None)
        if (cavity := start.cavity) is not None and not iteration.transport.structures:
            variance = cavity.variance if cavity.field.ndim == 2 else jnp.mean(cavity.variance)
            warm = Warm(
                start.estimate, variance / iteration.transport.gains[SIGNAL, OUTPUT], cavity.score
            )
    progress, measured = follow(
        model, iteration, None, draws, options, assess=model.assess, warm=warm
    )
    view, status, gap = iteration.view(progress.state), progress.status, None
    readout: Any = jax.tree.map(lambda x: spoil(progress.diverged, x), model.readout(view))
    if isinstance(model, GLM) and model.is_convex and readout.cavity is not None:
        link, y = problem.links[SIGNAL, OUTPUT], problem.instance.data[OUTPUT]
        gap, recedes = without_gradient(
            lambda: duality_gap(model, link.matrix, y, readout.estimate, readout.cavity)
        )
        status = certified(status, gap, recedes)
    elif (surprise := model.surprise(view)) is not None:
        status = fitted(status, surprise, view[OUTPUT])
    layers = tuple(
        metrics | {"estimate": layer.estimate, "variance": layer.variance}
        for metrics, layer in zip(measured.layers, readout.layers, strict=True)
    )
    return Solution(
        **replace(measured, layers=layers).parts(),
        status=status,
        steps=progress.steps,
        estimate=readout.estimate,
        approximate_variance=readout.variance,
        intercept=readout.intercept,
        not_finite=progress.not_finite,
        gap=gap,
        cavity=readout.cavity,
    )
