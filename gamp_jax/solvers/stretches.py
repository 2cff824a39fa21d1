"""One compiled stretch of VAMP or ADMM steps, with its verdict."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from gamp_jax._backend import compiled
from gamp_jax._utils.numerics import any_in_batch, cast, select
from gamp_jax.autodiff.discontinuities import without_gradient
from gamp_jax.autodiff.implicit import ending_in, implicit
from gamp_jax.engine.loop import checkpointed_scan, spoil
from gamp_jax.engine.status import Status
from gamp_jax.factors.base import AbstractPrior
from gamp_jax.models.base import Problem
from gamp_jax.models.glm import OUTPUT, SIGNAL
from gamp_jax.models.readouts import WarmStart
from gamp_jax.operators.functions import Functions
from gamp_jax.run.results import Solution
from gamp_jax.run.trajectory import Options, as_floats
from gamp_jax.solvers.certificates import certified, checked_for_misfit, has_exploded
from gamp_jax.solvers.convex.duality import Geometry
from gamp_jax.solvers.linear_step import AbstractLinearStep, Factorised, FromFactors
from gamp_jax.solvers.splitting import Control, Split, Splitting


class Stretch(NamedTuple):
    solution: Solution
    state: Split
    change: Array


class _Carry(NamedTuple):
    state: Split
    steps: Array
    change: Array
    recorded: Any


@compiled
def first_state(
    problem: Problem, spectrum: AbstractLinearStep, start: WarmStart | None, key: Array | None
) -> Split:
    problem, start = cast((problem, start), spectrum.norms.dtype)
    return problem.for_each(lambda one, start: Splitting.of(one, spectrum, key).begin(start), start)


def run_stretch(
    problem: Problem,
    spectrum: AbstractLinearStep,
    state: Split,
    control: Control,
    key: Array | None,
    options: Options,
) -> Stretch:
    """Take up to `options.steps` steps, and judge the result. `options.tolerance` must be set."""
    model: Any = problem.model
    stretch, leeway = _run_each(
        replace(problem, edge_matrices={}), spectrum, state, control, key, options
    )
    if not model.is_convex:
        return stretch
    matrix = problem.edge_matrices[SIGNAL, OUTPUT].matrix
    if isinstance(matrix, Functions) and isinstance(spectrum, Factorised):
        matrix = FromFactors(spectrum)  # The functions may be in float32.
    geometry = Geometry(spectrum.norms, leeway, control.is_polished)
    return stretch._replace(solution=certified(problem, matrix, geometry, stretch.solution))


@compiled
def _run_each(
    problem: Problem,
    spectrum: AbstractLinearStep,
    state: Split,
    control: Control,
    key: Array | None,
    options: Options,
) -> tuple[Stretch, Array | None]:
    problem, control, options = cast((problem, control, options), spectrum.norms.dtype)
    run = partial(_run, spectrum=spectrum, control=control, key=key, options=options)
    return problem.for_each(run, state), spectrum.leeway()


def _run(
    problem: Problem,
    first: Split,
    spectrum: AbstractLinearStep,
    control: Control,
    key: Array | None,
    options: Options,
) -> Stretch:
    splitting = Splitting.of(problem, spectrum, key)
    model, dtype, tolerance = splitting.model, splitting.dtype, jnp.asarray(options.tolerance)

    def record(state: Split, count: Array) -> Any:
        view = splitting.view(state, count)
        return model.metrics(view)[0], as_floats(options.record, view, dtype)

    def is_running(carry: _Carry) -> Array:
        return (carry.change >= tolerance) & (carry.steps < options.steps)

    def advance(old: _Carry) -> _Carry:
        state, change = splitting.step(old.state, control, control.taken + old.steps)
        recorded = jax.tree.map(partial(spoil, jnp.isnan(change)), record(state, old.steps + 1))
        return select(is_running(old), _Carry(state, old.steps + 1, change, recorded), old)

    def body(carry: _Carry, _: None) -> tuple[_Carry, Any]:
        carry = lax.cond(any_in_batch(is_running(carry)), advance, lambda same: same, carry)
        return carry, carry.recorded

    def run() -> tuple[_Carry, Any]:
        zero = jnp.int32(0)
        blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(record, first, zero))
        carry = _Carry(first, zero, jnp.full((), jnp.inf, dtype), blank)
        carry, records = checkpointed_scan(body, carry, options.steps)
        return carry, jax.tree.map(lambda series: series[: options.steps], records)

    (state, count, change, _), records = without_gradient(run) if options.implicit else run()
    is_settled, diverged = change < tolerance, jnp.isnan(change)
    if options.implicit:
        state = implicit(lambda state: splitting.step(state, control, count)[0], state, is_settled)
        records = jax.tree.map(partial(ending_in, count), records, record(state, count))
    is_wild = splitting.is_wild(state.estimate) if model.is_convex else jnp.array(True)
    fitted = spectrum.times(state.signal.point)
    has_grown = has_exploded(model, splitting.y, spectrum.norms, state.estimate, fitted)
    diverged |= control.is_vamp & is_wild & has_grown & ~is_settled  # ADMM always comes back.
    status = Status.where(is_settled, Status.converged, Status.out_of_steps)
    status = Status.where(diverged, Status.diverged, status)
    view, cavity = splitting.view(state, count), splitting.cavity(state)
    status = checked_for_misfit(status, model, view)
    # A gap is relative to the objective, and so can stay small in a run that explodes.
    gap = jnp.where(is_wild, jnp.inf, 0 * change) if model.is_convex else None
    is_lost = diverged & (jnp.arange(options.steps, dtype=count.dtype) >= count - 1)
    records = jax.tree.map(lambda series: jax.vmap(spoil)(is_lost, series), records)
    is_bayesian = isinstance(model.input, AbstractPrior)
    solution = Solution.of_glm(
        metrics=records[0],
        record=records[1],
        status=status,
        steps=count,
        estimate=spoil(diverged, state.estimate),
        approximate_variance=model.readout(view).variance if is_bayesian else None,
        gap=gap,
        cavity=cavity,
        method="vamp",
    )
    return Stretch(solution, splitting.rebalanced(first, state, control), change)
