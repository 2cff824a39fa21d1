"""The options that all runs share, and the way from a run's start to its measurements."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, PyTree

from gamp_jax._utils import checks
from gamp_jax.autodiff.step_functions import with_steps_marked
from gamp_jax.engine.damping import Damping
from gamp_jax.engine.draws import Draws
from gamp_jax.engine.iteration import Iteration, State
from gamp_jax.engine.loop import Progress, default_tolerance, iterate
from gamp_jax.engine.start import begin
from gamp_jax.engine.vertex import At, Edge, Vertex
from gamp_jax.models.base import AbstractModel
from gamp_jax.models.graph import Graph
from gamp_jax.run.results import Measurements

View = dict[Vertex, At]
"""A view shows every vertex of a graph at one step."""
Observable = Callable[[View], PyTree]
"""An observable is a user's `record=` or `summary=`."""
Metrics = tuple[dict[str, Array], tuple[dict[str, Array], ...]]
"""These are the metrics of a model at one step, and those of each of its layers."""

MOST_STEPS = 1_000_000
"""A user may ask for at most this many steps, since each has an entry in every metric."""


class Options(eqx.Module):
    """`Options` holds the checked arguments that `solve`, `simulate` and the theory share."""

    steps: int = eqx.field(static=True)
    damping: Damping
    tolerance: Array | None
    record: Observable | None
    summary: Observable | None
    covariance: bool = eqx.field(static=True)

    @classmethod
    def of(
        cls,
        model: AbstractModel,
        steps: int,
        damping: ArrayLike | None = None,
        tolerance: ArrayLike | None = None,
        record: Observable | None = None,
        summary: Observable | None = None,
        covariance: bool | None = None,
    ) -> "Options":
        """Check a user's arguments, and fill in the defaults that depend on the model."""
        checks.instance("model", model, AbstractModel, "a model or a Graph")
        for name, function in (("record", record), ("summary", summary)):
            checks.instance(name, function, Callable | None, "a function")
        return cls(
            checked_steps(steps),
            damping_for(model, damping),
            None if tolerance is None else checks.non_negative("tolerance", tolerance),
            record,
            summary,
            isinstance(model, Graph) if covariance is None else bool(covariance),
        )

    @property
    def keeps_path(self) -> bool:
        """Return whether the run must keep every step's variables, for a summary or covariances."""
        return self.covariance or self.summary is not None


def damping_for(model: AbstractModel, damping: ArrayLike | None) -> Damping:
    """Return the damping of a run: the user's if one is given, and otherwise the model's own."""
    return Damping.of(model.default_damping() if damping is None else damping)


def checked_steps(steps: int) -> int:
    """Return a user's `steps=` as a whole number, or raise if it is out of range."""
    count = checks.count("steps", steps)
    checks.require("steps", steps, lambda x: x <= MOST_STEPS, f"at most {MOST_STEPS:,}")
    return count


class StepRecord(NamedTuple):
    """A `StepRecord` holds all that a run keeps of one step, or of all steps when stacked."""

    metrics: Metrics
    record: PyTree
    """This is what the user's `record=` returned."""
    path: dict[Vertex, dict[str, PyTree]] | None
    """These are the variables of each vertex, if the run keeps its path."""

    @classmethod
    def of(cls, view: View, metrics: Metrics, options: Options, dtype: DTypeLike) -> "StepRecord":
        """Return the record of the step that `view` shows."""
        path = {v: per_step(at) for v, at in view.items()} if options.keeps_path else None
        return cls(metrics, as_floats(options.record, view, dtype), path)

    def measurements(self, last: View, options: Options, dtype: DTypeLike) -> Measurements:
        """Return a run's measurements, from its stacked records and the view of its `last` step."""
        covariance = summary = None
        if self.path is not None:
            path = {v: replace(at, **self.path[v]) for v, at in last.items()}
            summary = as_floats(options.summary, path, dtype)
            if options.covariance:
                edges = [(source, v) for v, at in path.items() for source in at.x]
                covariance = {edge: _covariance(path, edge) for edge in edges}
        return Measurements(*self.metrics, covariance, self.record, summary)


def may_stop(model: AbstractModel, iteration: Iteration, state: State) -> bool:
    """Return whether a pause is the end of a run. It need not be if a rule reads the step."""
    return not isinstance(model, Graph) or iteration.is_autonomous(state)


def follow(
    model: AbstractModel,
    iteration: Iteration,
    memory: PyTree,
    draws: Draws,
    options: Options,
    stop_early: bool = True,
) -> tuple[Progress, Measurements]:
    """Run AMP from the model's start, and return where it ended and what it measured on the way.

    `memory` is the transport's. With `stop_early` false, only a user's tolerance ends the run
    before its last step.
    """

    def record(state: State) -> StepRecord:
        view = iteration.view(state)
        return StepRecord.of(view, model.metrics(view), options, draws.dtype)

    state, memory = begin(iteration, memory, draws)
    tolerance, stops = options.tolerance, True
    if tolerance is None:
        tolerance = default_tolerance(draws.dtype)
        stops = stop_early and may_stop(model, iteration, state)
    progress, _, records = iterate(
        iteration,
        state,
        memory,
        steps=options.steps,
        tolerance=tolerance,
        stop_early=stops,
        record=record,
    )
    return progress, records.measurements(iteration.view(progress.state), options, draws.dtype)


def per_step(at: At) -> dict[str, PyTree]:
    """Return the fields of a vertex that a summary gets for every step."""
    names = ("x", "onsager", "variance", "change", "step", "message")
    return {name: getattr(at, name) for name in names}


def as_floats(function: Observable | None, view: View, dtype: DTypeLike) -> PyTree:
    """Return `function(view)` with whole numbers and booleans as floats, which can be averaged."""

    def as_float(value: ArrayLike) -> Array:
        return jnp.asarray(value, None if jnp.iscomplexobj(value) else dtype)

    if function is None:
        return None
    return with_steps_marked(lambda: jax.tree.map(as_float, function(view)))


def _covariance(path: View, edge: Edge) -> Array:
    """Return the mean over rows of xˢ xʳ for all pairs of steps, for the variable x of `edge`."""
    at = path[edge[1]]
    x = jnp.swapaxes(at.x[edge[0]], 0, 1)
    gram = at.rows.gram(x, x)
    return gram if x.ndim == 2 else gram.transpose(0, 2, 1, 3)
