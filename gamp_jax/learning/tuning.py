"""This module holds `tune`, which descends a loss in the chosen parameters of a model."""

from __future__ import annotations  # So that help() shows the short names of types.

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from types import FrameType
from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.tree_util import Partial
from jaxtyping import Array, PyTree
from tqdm import tqdm

from gamp_jax._backend import compiled, users_code_traced_once
from gamp_jax._utils import checks
from gamp_jax._utils.numerics import cast, working_dtype
from gamp_jax._utils.progress import progress_bar
from gamp_jax.autodiff.discontinuities import with_plain_refusals
from gamp_jax.learning.objectives import Objective, RunLoss
from gamp_jax.learning.parameters import Parameters, Where
from gamp_jax.models.base import Problem
from gamp_jax.run.results import ConvergenceWarning

_SOURCES = ("state_evolution", "fixed_point", "simulation")
"""`through=` may name one of these. The first is the default."""
_UNUSED = {
    "a problem": ("size", "samples"),
    "a function": ("objective", "size", "samples", "damping"),
    "simulation": ("samples",),
}
"""Each way of tuning refuses these arguments of `tune`, which it would ignore."""
Loss = Callable[[PyTree, Array], tuple[Array, Array]]
"""A `Loss` maps a model and a random key to the number to descend, and the one to show."""
_DIRECTION = optax.chain(optax.clip_by_global_norm(10.0), optax.scale_by_adam(b2=0.99))
"""This gives the direction of the default optimiser: Adam's, from a clipped gradient."""


class Tuned(eqx.Module):
    """A `Tuned` holds the result of `tune`."""

    model: PyTree
    """This is the model after the last update. If the loss stopped being finite, it is the last
    model whose loss was finite, if there was one."""
    history: np.ndarray
    """The objective had these values before each update. For a metric of several runs, each value
    is their median."""
    status: Literal["finished", "not finite", "interrupted"] = eqx.field(static=True)
    """The tuning ended in this way."""
    message: str = eqx.field(static=True)
    """This sentence says why the tuning ended, and what to try if it failed."""


def tune(
    model: PyTree,
    where: Where | None = None,
    *,
    through: str | Callable[[PyTree, Array], Array] | None = None,
    objective: Objective = None,
    optimiser: optax.GradientTransformation | optax.MultiSteps | None = None,
    iterations: int = 300,
    steps: int = 10,
    trials: int = 8,
    size: int | None = None,
    samples: int | None = None,
    damping: float | None = None,
    key: Array | None = None,
    progress: bool | None = None,
) -> Tuned:
    """Tune some of a model's parameters by gradient descent, keeping each within its range.

    Ctrl-C ends the tuning after the current iteration, with the status `"interrupted"`. During the
    first iteration it raises `KeyboardInterrupt`, since there is no tuned model to return.

    Args:
        model: a model, or a problem from `observe`. A problem is tuned on its own data: on batches
            of its right-hand sides if it has many, and by the metric `sure` if it has no truth.
        where: a function that picks the parts to tune, such as `lambda m: m.denoiser.lam`. By
            default the whole denoiser is tuned.
        through: the source of the loss. It is `"state_evolution"` (the default), `"fixed_point"`,
            `"simulation"`, or a function `(model, key) -> loss`. Each iteration has fresh samples
            or matrices.
        objective: the name of a metric, whose logarithm at the last step is descended, or a
            function of one run's result. By default it is `mse`, or else `test_error` or `sure`.
        optimiser: an optax optimiser. By default it is Adam, with a rate that falls from 0.03 to 0.
        iterations: the number of updates by the optimiser.
        steps: the number of steps of AMP in each run.
        trials: the number of simulations, or of right-hand sides, in each iteration.
        size: the dimension of each run, as in `simulate` and `state_evolution`.
        samples: the number of samples for each vertex. State evolution takes 4096 by default.
        damping: the share of its old value that each variable keeps in a step of a run.
        key: draws the samples, matrices and batches. By default it is a fixed one.
        progress: whether to show a bar. By default one shows on a terminal or in a notebook.

    Returns:
        A `Tuned`, with the tuned model and the history of the objective.
    """
    iterations, trials = checks.count("iterations", iterations), checks.count("trials", trials)
    optimiser = adam(0.03, iterations) if optimiser is None else optimiser
    if isinstance(optimiser, optax.MultiSteps):
        optimiser = optimiser.gradient_transformation()
    checks.instance("optimiser", optimiser, optax.GradientTransformation, "an optax optimiser")
    checks.instance("objective", objective, str | Callable | None, "a metric's name or a function")
    options: dict[str, Any] = {"steps": checks.count("steps", steps), "damping": damping}
    source = "a function" if callable(through) else through
    source = "a problem" if isinstance(model, Problem) else source
    given = {"objective": objective, "size": size, "samples": samples, "damping": damping}
    for name in _UNUSED.get(str(source), ()):
        if given[name] is not None:
            raise TypeError(f"Tuning through {source} takes no {name}=.")
    if isinstance(model, Problem):
        if through is not None:
            raise TypeError("A problem is tuned through its own data, so leave out through=.")
        problem = cast(replace(model, model=None), model.dtype)
        model, loss = model.model, RunLoss(problem, objective, options, trials)
    elif callable(through):
        loss = _UsersLoss(through)
    else:
        through = through or _SOURCES[0]
        checks.choice("through, unless it is a function,", through, _SOURCES)
        if through == "state_evolution":
            options["samples"] = 4096 if samples is None else samples
        elif through == "fixed_point":
            options["samples"] = samples
        loss = RunLoss(through, objective, options | {"size": size}, trials)
    parameters = Parameters(model, where or (lambda m: getattr(m, "denoiser", None)))
    key = jax.random.key(0) if key is None else checks.key(key)
    with progress_bar(progress, desc="Tuning", total=iterations) as bar, users_code_traced_once():
        tuned = _descend(parameters, loss, optimiser, iterations, key, bar)
    if isinstance(loss, RunLoss) and not callable(objective) and np.any(tuned.history[-1:] < 0):
        message = "The risk estimate is below 0: the denoiser fits the noise. Tune less of it."
        checks.warn(message, ConvergenceWarning)
    return tuned


def adam(rate: float, iterations: int) -> optax.GradientTransformation:
    """Return Adam with a short warm-up to `rate`, and a cosine decay to 0 over `iterations`.

    Both settings are kept in the optimiser's state, so that all values share one compiled program.
    """

    def init(params: optax.Params) -> optax.OptState:
        dtype = working_dtype(params)
        return _DIRECTION.init(params), *(jnp.asarray(x, dtype) for x in (rate, iterations, 0))

    return optax.GradientTransformation(init, _adam_update)


def _adam_update(
    updates: optax.Updates, state: PyTree, params: optax.Params | None = None
) -> tuple[optax.Updates, optax.OptState]:
    """Return the updates and the next state of the optimiser that `adam` makes."""
    inner, rate, iterations, count = state
    updates, inner = _DIRECTION.update(updates, inner)
    share = jnp.minimum(
        20 * (count + 1) / iterations, jnp.cos(jnp.pi / 2 * count / iterations) ** 2
    )
    return optax.tree.scale(-rate * share, updates), (inner, rate, iterations, count + 1)


class _UsersLoss(eqx.Module):
    """A `_UsersLoss` makes a `Loss` of the user's function, whose value is descended and shown."""

    function: Callable[[PyTree, Array], Array]

    def __call__(self, model: PyTree, key: Array) -> tuple[Array, Array]:
        loss = self.function(model, key)
        return loss, loss


def _descend(
    parameters: Parameters,
    loss: Loss,
    optimiser: optax.GradientTransformation,
    iterations: int,
    key: Array,
    bar: tqdm,
) -> Tuned:
    """Run the optimiser on the parameters, and show its progress on `bar`.

    It stops after `iterations` updates, at a value that is not finite, or at Ctrl-C.
    """
    last = free = parameters.start(working_dtype(parameters.model))
    state, history = optimiser.init(free), []
    optimiser = optimiser._replace(init=None)  # A new `init` need not compile again.
    status, message = "finished", f"Took {iterations} iterations."
    try:
        with _deferred_interrupt() as presses:
            for index in range(iterations):
                count = np.array(index, np.uint32)
                parts = parameters, loss, optimiser, free, state, key, count
                new, state, value, is_finite = with_plain_refusals(partial(_update, *parts))
                value = float(value)
                if presses:
                    raise KeyboardInterrupt
                history.append(value)
                if not is_finite:
                    free, status = last, "not finite"
                    remedy = "a lower rate" if index else "another starting value"
                    message = (
                        "The loss, its gradient or a parameter was not finite at iteration "
                        f"{index + 1}. Try {remedy}, fewer steps or damping."
                    )
                    break
                last, free = free, new
                bar.set_postfix_str(f"objective {history[-1]:.4g}", refresh=False)
                bar.update()
    except KeyboardInterrupt:
        if not history:
            raise
        status, message = "interrupted", f"Interrupted after {len(history)} iterations."
    return Tuned(parameters.on_host(free), np.array(history), status, message)


@contextmanager
def _deferred_interrupt() -> Iterator[list[int]]:
    """Yield a list in which a first Ctrl-C is noted and not raised. A second one is raised.

    An interrupted compilation goes on in its own thread, and can crash the process as it exits.
    """
    presses: list[int] = []

    def note(number: int, _: FrameType | None) -> None:
        presses.append(number)
        if len(presses) > 1:
            raise KeyboardInterrupt

    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield presses
        return
    signal.signal(signal.SIGINT, note)
    try:
        yield presses
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def _losses(
    parameters: Parameters, loss: Loss, key: Array, free: list[Array]
) -> tuple[Array, Array]:
    """Return the loss at the `free` coordinates, and the objective that the history shows."""
    return loss(parameters.at(free), key)


def _value(parameters: Parameters, loss: Loss, key: Array, free: list[Array]) -> Array:
    """Return the loss alone at the `free` coordinates, for an optimiser with a line search."""
    return _losses(parameters, loss, key, free)[0]


@compiled
def _update(
    parameters: Parameters,
    loss: Loss,
    optimiser: optax.GradientTransformation,
    free: list[Array],
    state: optax.OptState,
    key: Array,
    count: np.ndarray,
) -> tuple[list[Array], optax.OptState, Array, Array]:
    """Take update number `count` of the optimiser, from the `free` coordinates and its `state`.

    Returns:
        The new coordinates, the new state, the objective to show from before the update, and
            whether the loss, its gradient and the new parameters are all finite.
    """
    given = parameters, loss, jax.random.fold_in(key, count)
    (value, shown), gradient = jax.value_and_grad(partial(_losses, *given), has_aux=True)(free)
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        updates, state = optax.with_extra_args_support(optimiser).update(
            gradient, state, free, value=value, grad=gradient, value_fn=Partial(_value, *given)
        )
    new: PyTree = optax.apply_updates(free, updates)
    moved = jax.tree.leaves(parameters.at(new))
    watched = value, *gradient, *(moved[index] for index in parameters.chosen)
    is_finite = jnp.all(jnp.array([jnp.isfinite(x).all() for x in watched]))
    return new, state, shown, is_finite
