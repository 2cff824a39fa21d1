"""`tune`: descend a loss in the chosen parameters of a model."""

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
from jaxtyping import Array

from gamp_jax._backend import compiled, functions_held
from gamp_jax._utils import checks
from gamp_jax._utils.numerics import cast, working_dtype
from gamp_jax._utils.progress import progress_bar
from gamp_jax.autodiff.discontinuities import with_plain_refusals
from gamp_jax.learning.objectives import Objective, Runs
from gamp_jax.learning.parameters import Parameters, Where
from gamp_jax.models.base import Problem
from gamp_jax.run.results import ConvergenceWarning

_SOURCES = ("state_evolution", "fixed_point", "simulation")
_UNUSED = {
    "a problem": ("size", "samples"),
    "a function": ("objective", "size", "samples", "damping"),
    "simulation": ("samples",),
}
_DIRECTION = optax.chain(optax.clip_by_global_norm(10.0), optax.scale_by_adam(b2=0.99))


class Tuned(eqx.Module):
    model: Any
    """After the last update or, if the loss was not finite, the last for which it was, if any."""
    history: np.ndarray
    """The objective before each update; of several runs, the median metric."""
    status: Literal["finished", "not finite", "interrupted"] = eqx.field(static=True)
    message: str = eqx.field(static=True)


def tune(
    model: Any,
    where: Where | None = None,
    *,
    through: str | Callable[[Any, Array], Array] | None = None,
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
    """Tune some of a model's parameters by gradient, keeping each within its range.

    Ctrl-C ends the tuning after the current iteration, with the status `"interrupted"`. During the
    first iteration it raises `KeyboardInterrupt`, since there is no tuned model to return.

    Args:
        model: a model, or a problem from `observe`, which is then tuned on its own data: on
            batches of its columns if it has many, and by the metric `sure` if it has no truth.
        where: picks the parts to tune, such as `lambda m: m.denoiser.lam`. By default the denoiser.
        through: `"state_evolution"`, the default, `"fixed_point"`, `"simulation"`, or a function
            `(model, key) -> loss`. Each iteration has fresh samples or matrices.
        objective: the name of a metric, whose logarithm at the last step is descended, or a
            function of one run's result. By default `mse`, or else `test_error` or `sure`.
        optimiser: from optax. By default Adam, with a rate that falls from 0.03 to 0.
        iterations: of the optimiser.
        steps, size, samples, damping: of each run. State evolution takes 4096 samples by default.
        trials: the simulations, or vectors of data, in each iteration.
        progress: whether to show a bar. By default, on a terminal or in a notebook.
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
        model, loss = model.model, Runs(problem, objective, options, trials)
    elif callable(through):
        loss = _Own(through)
    else:
        through = through or _SOURCES[0]
        checks.choice("through, unless it is a function,", through, _SOURCES)
        if through == "state_evolution":
            options["samples"] = 4096 if samples is None else samples
        elif through == "fixed_point":
            options["samples"] = samples
        loss = Runs(through, objective, options | {"size": size}, trials)
    parameters = Parameters(model, where or (lambda m: getattr(m, "denoiser", None)))
    key = jax.random.key(0) if key is None else checks.key(key)
    with progress_bar(progress, desc="Tuning", total=iterations) as bar, functions_held():
        tuned = _descend(parameters, loss, optimiser, iterations, key, bar)
    if isinstance(loss, Runs) and not callable(objective) and np.any(tuned.history[-1:] < 0):
        message = "The risk estimate is below 0: the denoiser fits the noise. Tune less of it."
        checks.warn(message, ConvergenceWarning)
    return tuned


def adam(rate: float, iterations: int) -> optax.GradientTransformation:
    """With a short warm-up and a cosine decay. Its settings are state, so all share one program."""

    def init(params: Any) -> Any:
        dtype = working_dtype(params)
        return _DIRECTION.init(params), *(jnp.asarray(x, dtype) for x in (rate, iterations, 0))

    return optax.GradientTransformation(init, _scheduled)


def _scheduled(updates: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
    inner, rate, iterations, count = state
    updates, inner = _DIRECTION.update(updates, inner)
    share = jnp.minimum(
        20 * (count + 1) / iterations, jnp.cos(jnp.pi / 2 * count / iterations) ** 2
    )
    return optax.tree.scale(-rate * share, updates), (inner, rate, iterations, count + 1)


class _Own(eqx.Module):
    function: Callable[[Any, Array], Array]

    def __call__(self, model: Any, key: Array) -> tuple[Array, Array]:
        loss = self.function(model, key)
        return loss, loss


def _descend(
    parameters: Parameters, loss: Any, optimiser: Any, iterations: int, key: Array, bar: Any
) -> Tuned:
    last = free = parameters.start(working_dtype(parameters.model))
    state, history = optimiser.init(free), []
    optimiser = optimiser.__class__(None, optimiser.update)  # A new `init` need not compile again.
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
    parameters: Parameters, loss: Any, key: Array, free: list[Array]
) -> tuple[Array, Array]:
    """Return the loss at the `free` coordinates, and the objective that the history shows."""
    return loss(parameters.at(free), key)


def _value(*parts: Any) -> Array:
    return _losses(*parts)[0]


@compiled
def _update(
    parameters: Parameters,
    loss: Any,
    optimiser: Any,
    free: list[Array],
    state: Any,
    key: Array,
    count: Any,
) -> tuple[list[Array], Any, Array, Array]:
    given = parameters, loss, jax.random.fold_in(key, count)
    (value, shown), gradient = jax.value_and_grad(partial(_losses, *given), has_aux=True)(free)
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        updates, state = optax.with_extra_args_support(optimiser).update(
            gradient, state, free, value=value, grad=gradient, value_fn=Partial(_value, *given)
        )
    new: Any = optax.apply_updates(free, updates)
    moved = jax.tree.leaves(parameters.at(new))
    watched = value, *gradient, *(moved[index] for index in parameters.chosen)
    is_finite = jnp.all(jnp.array([jnp.isfinite(x).all() for x in watched]))
    return new, state, shown, is_finite
