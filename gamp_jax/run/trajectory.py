"""One run of a model on a transport, from its start to its measurements."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from gamp_jax._backend import is_transforming
from gamp_jax._utils import checks
from gamp_jax._utils.numerics import cast
from gamp_jax.autodiff.discontinuities import without_gradient
from gamp_jax.autodiff.implicit import ending_in, implicit
from gamp_jax.autodiff.step_functions import with_steps_marked
from gamp_jax.engine.damping import Damping
from gamp_jax.engine.draws import Draws
from gamp_jax.engine.iteration import Iteration, State
from gamp_jax.engine.loop import Progress, default_tolerance, iterate
from gamp_jax.engine.start import WarmMessage, begin
from gamp_jax.engine.status import Status
from gamp_jax.engine.vertex import At, Edge, Vertex
from gamp_jax.models.base import AbstractModel, Problem
from gamp_jax.models.graph import Graph
from gamp_jax.operators.matrix import check_unchanged
from gamp_jax.run.results import Measurements
from gamp_jax.transports.stored import Stored

Observable = Callable[[dict[Any, At]], Any]
_MOST_STEPS = 1_000_000


class Options(eqx.Module):
    """The options that the three functions share; `solve` explains them."""

    steps: int = eqx.field(static=True)
    damping: Damping
    tolerance: Array | None
    record: Observable | None
    summary: Observable | None
    covariance: bool = eqx.field(static=True)
    implicit: bool = eqx.field(static=True)
    """Whether gradients are those of the fixed point, and not of the steps that led to it."""

    def __init__(
        self,
        model: AbstractModel,
        steps: int,
        damping: ArrayLike | None,
        tolerance: ArrayLike | None,
        record: Observable | None,
        summary: Observable | None,
        covariance: bool | None,
        implicit: bool = False,
    ) -> None:
        checks.instance("model", model, AbstractModel, "a model or a Graph")
        self.steps = checks.count("steps", steps)
        checks.require("steps", steps, lambda x: x <= _MOST_STEPS, f"at most {_MOST_STEPS:,}")
        self.damping = damping_for(model, damping)
        self.tolerance = None if tolerance is None else checks.non_negative("tolerance", tolerance)
        for name, function in (("record", record), ("summary", summary)):
            checks.instance(name, function, Callable | None, "a function")
        self.record, self.summary = record, summary
        self.implicit = implicit and is_transforming()
        self.covariance = isinstance(model, Graph) if covariance is None else bool(covariance)

    @property
    def keeps_path(self) -> bool:
        return self.covariance or self.summary is not None


def damping_for(model: AbstractModel, damping: ArrayLike | None) -> Damping:
    return Damping.of(model.default_damping() if damping is None else damping)


def may_stop(model: AbstractModel, iteration: Iteration, state: State) -> bool:
    """Say whether a pause is the end. It need not be in a graph whose rules read the step."""
    return not isinstance(model, Graph) or iteration.is_autonomous(state)


def checked(problem: Problem, key: Array | None) -> tuple[Problem, Array | None]:
    checks.instance("problem", problem, Problem, "from model.observe(...) or model.sample(...)")
    check_unchanged(problem.edge_matrices)
    return problem, None if key is None else checks.key(key)


def stored_iteration(problem: Problem, damping: Damping) -> tuple[AbstractModel, Iteration]:
    """The problem's model and iteration, in the precision of its matrices."""
    problem, damping = cast((problem, damping), problem.dtype)
    network = problem.model.network()
    sizes = {vertex: rows.size for vertex, rows in problem.instance.rows.items()}
    transport = Stored(problem.edge_matrices, network.structures(problem.instance.data), sizes)
    return problem.model, Iteration(network, problem.instance, transport, damping)


def stored_draws(problem: Problem, iteration: Iteration, key: Array | None) -> Draws:
    counts = {vertex: rows.count for vertex, rows in problem.instance.rows.items()}
    return Draws(
        jax.random.key(0) if key is None else key, iteration.network, counts, problem.dtype
    )


def follow(
    model: AbstractModel,
    iteration: Iteration,
    memory: Any,
    draws: Draws,
    options: Options,
    stop_early: bool = True,
    assess: Callable[[dict[Vertex, At]], dict[str, Array]] = lambda view: {},
    warm: WarmMessage | None = None,
    adjust: Callable[[Iteration, State], State] = lambda iteration, state: state,
) -> tuple[Progress, Measurements]:
    """Start, iterate and measure. `assess` gives metrics beyond the model's own.

    `adjust` acts on the state after each step.
    """

    def record(state: State) -> Any:
        view = iteration.view(state)
        path = {v: per_step(at) for v, at in view.items()} if options.keeps_path else None
        metrics, layers = model.metrics(view)
        metrics = metrics | assess(view), layers
        return metrics, as_floats(options.record, view, draws.dtype), path

    def run() -> tuple[Progress, Any]:
        state, filled = begin(iteration, memory, draws, warm)
        tolerance, stops = options.tolerance, True
        if tolerance is None:
            tolerance = default_tolerance(draws.dtype)
            stops = stop_early and may_stop(model, iteration, state)
        progress, _, records = iterate(
            iteration,
            state,
            filled,
            steps=options.steps,
            tolerance=tolerance,
            stop_early=stops,
            record=record,
            adjust=lambda state, _: adjust(iteration, state),
        )
        return progress, records

    progress, records = without_gradient(run) if options.implicit else run()
    if options.implicit:
        progress = replace(progress, state=settled_state(iteration, progress, memory))
        records = jax.tree.map(partial(ending_in, progress.steps), records, record(progress.state))
    (metrics, recorded, stacked), state = records, progress.state
    covariance = summary = None
    if options.keeps_path:
        path = {v: replace(at, **stacked[v]) for v, at in iteration.view(state).items()}
        summary = as_floats(options.summary, path, draws.dtype)
        if options.covariance:
            covariance = {edge: _covariance(path, edge) for edge in iteration.network.edges}
    return progress, Measurements(metrics[0], metrics[1], covariance, recorded, summary)


def per_step(at: At) -> dict[str, Any]:
    """Return the fields of a vertex that a summary gets for every step."""
    names = ("x", "onsager", "variance", "change", "step", "message")
    return {name: getattr(at, name) for name in names}


def as_floats(function: Observable | None, view: dict[Vertex, At], dtype: Any) -> Any:
    """Whole numbers and booleans become floats, which can be averaged and can be NaN."""

    def as_float(value: ArrayLike) -> Array:
        return jnp.asarray(value, None if jnp.iscomplexobj(value) else dtype)

    if function is None:
        return None
    return with_steps_marked(lambda: jax.tree.map(as_float, function(view)))


def _covariance(path: dict[Vertex, At], edge: Edge) -> Array:
    at = path[edge[1]]
    x = jnp.swapaxes(at.x[edge[0]], 0, 1)
    gram = at.rows.gram(x, x)
    return gram if x.ndim == 2 else gram.transpose(0, 2, 1, 3)


def settled_state(iteration: Iteration, progress: Progress, memory: Any) -> State:
    """`progress.state`, with its implicit derivative. `memory` is that before the first step."""
    state = progress.state

    def step(moving: Any) -> Any:
        return _moving(iteration.step(_with_moving(state, moving), memory)[0])

    moving = implicit(step, _moving(state), progress.status == Status.converged)
    return _with_moving(state, moving)


def _moving(state: State) -> Any:
    """The rest only counts steps, or measures changes, which vanish at a fixed point."""
    return {
        edge: replace(field, change=None) for edge, field in state.fields.items()
    }, state.pending


def _with_moving(state: State, moving: Any) -> State:
    fields = {edge: replace(f, change=state.fields[edge].change) for edge, f in moving[0].items()}
    return replace(state, fields=fields, pending=moving[1])
