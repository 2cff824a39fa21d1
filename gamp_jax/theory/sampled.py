"""Fixed points that quadrature cannot reach: damped state evolution on one large set of samples."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from gamp_jax import resources, sampling
from gamp_jax.compiling import compiled, is_transforming
from gamp_jax.differences import with_right_gradients
from gamp_jax.engine.damping import Damping
from gamp_jax.engine.implicit import settled_state
from gamp_jax.engine.iteration import Iteration, State
from gamp_jax.engine.loop import Progress, iterate, spoil
from gamp_jax.engine.network import Message, Network
from gamp_jax.engine.start import begin
from gamp_jax.engine.structure import Full
from gamp_jax.engine.vertex import At, Vertex
from gamp_jax.gradients import without_gradient
from gamp_jax.models.base import AbstractModel
from gamp_jax.numerics import add_to_diagonal, cast, contract, matrix_root, working_dtype
from gamp_jax.quadrature import normal_log_density
from gamp_jax.results import FixedPoint
from gamp_jax.theory.bayes import spike_weights

_MOST_STEPS = 1000
_LAST_PASS = 16
"""Training errors average a step function, so a last pass takes this many times the samples."""


class _Plan(NamedTuple):
    bits: Any
    counts: dict[Vertex, int]
    damping: Array
    is_transformed: bool


def sampled_fixed_point(model: AbstractModel, informed: bool, samples: int | None) -> FixedPoint:
    plan = _plan(model, samples)
    return with_right_gradients(
        lambda: _fixed_point(model, plan, informed),
        model,
        max(plan.counts.values()),
    )


def sampled_free_energy(model: AbstractModel, informed: bool) -> tuple[Array, Array]:
    """The free energy of a Bayes-optimal model with columns, and the mutual information."""
    return _free_energy(model, _plan(model, None), informed)


def _plan(model: AbstractModel, samples: int | None) -> _Plan:
    network = model.outline()
    counts = {
        vertex: sampling.sample_counts(model, samples or _usual_rows(network, vertex))[vertex]
        for vertex in network.vertices
    }
    entries = 8 * resources.basis_entries(network, counts, 1)
    resources.reserve(entries, working_dtype(model), "This fixed point")
    damping = model.default_damping()
    damping = jnp.maximum(0.0 if damping is None else damping, 0.2)
    return _Plan(sampling.random_bits(network, 1, 1, None)[0], counts, damping, is_transforming())


def _usual_rows(network: Network, vertex: Vertex) -> int:
    """As many as keep a fixed point within seconds."""
    columns = max(network.column_count(edge) for edge in network.edges)
    if any(
        isinstance(part, Full)
        for part in jax.tree.leaves(network.matrices, lambda x: isinstance(x, Full))
    ):
        return 2**14 if columns <= 4 else 2**13
    if vertex in network.replicated:
        # Noise that is matched to given coordinates needs few samples, unless a rule has kinks.
        return 2**14 if _is_smooth(network) else 2**20 if columns == 1 else 2**15
    return 2**17 if columns == 1 else 2**16 if columns <= 4 else 2**13


def _is_smooth(network: Network) -> bool:
    return all(rule.regularity == "smooth" for rule in network.rules.values())


def _run(model: AbstractModel, plan: _Plan, informed: bool) -> tuple[Iteration, Progress]:
    iteration, memory, draws = sampling.limit_iteration(
        model, plan.bits, plan.counts, 1, False, Damping(plan.damping)
    )
    informed = informed and model.signal is not None
    if informed:
        iteration = replace(iteration, network=replace(iteration.network, spectral=None))
    tolerance = max(100 * float(jnp.finfo(draws.dtype).eps), 1e-7)
    if not _is_smooth(iteration.network):  # One sample crossing a kink moves a slope this much.
        tolerance = max(tolerance, 1 / min(plan.counts.values()))

    def run() -> Progress:
        state, filled = begin(iteration, memory, draws)
        if informed:
            truth = iteration.instance.truth
            pending = {e: Message(truth[e[0]], 1e-6 * m.slope) for e, m in state.pending.items()}
            state = replace(state, pending=pending)
        return iterate(iteration, state, filled, steps=_MOST_STEPS, tolerance=tolerance)[0]

    if not plan.is_transformed:
        return iteration, run()
    progress = without_gradient(run)
    return iteration, replace(progress, state=settled_state(iteration, progress, memory))


@compiled
def _fixed_point(model: AbstractModel, plan: _Plan, informed: bool) -> FixedPoint:
    model, plan = cast((model, plan), working_dtype(model))
    iteration, progress = _run(model, plan, informed)
    view = iteration.view(progress.state)
    metrics, layers = model.metrics(view)
    if "train_error" in metrics and iteration.network.replicated:
        finer, state = _last_pass(model, plan, progress.state)
        training = model.metrics(finer.view(state))[0]
        metrics |= {name: training[name] for name in ("train_error", "train_loss")}
    metrics, layers = jax.tree.map(lambda x: spoil(progress.diverged, x), (metrics, layers))
    covariance = None
    if not metrics:
        covariance = {
            (v, w): view[w].rows.gram(view[w].x[v], view[w].x[v])
            for v, w in iteration.network.edges
        }
    return FixedPoint(
        metrics=metrics,
        layers=layers,
        covariance=covariance,
        status=progress.status,
        steps=progress.steps,
    )


def _last_pass(model: AbstractModel, plan: _Plan, settled: State) -> tuple[Iteration, State]:
    """Send the settled message once more, to many more rows."""
    ((edge, _),) = settled.pending.items()
    counts = plan.counts | {edge[1]: plan.counts[edge[1]] * _LAST_PASS}
    finer, memory, draws = sampling.limit_iteration(model, plan.bits, counts, 1, False, Damping())
    state = replace(begin(finer, memory, draws)[0], pending=settled.pending, step=settled.step)
    return finer, finer.step(state, memory)[0]


@compiled
def _free_energy(model: AbstractModel, plan: _Plan, informed: bool) -> tuple[Array, Array]:
    """The terms of `BayesMap.sweep`, with q×q matrices in place of numbers."""
    model, plan = cast((model, plan), working_dtype(model))
    iteration, progress = _run(model, plan, informed)
    network, view, sizes = iteration.network, iteration.view(progress.state), model.sizes()
    energy = offset = jnp.zeros((), plan.damping.dtype)
    errors, powers = {}, {}
    for plant in network.teacher:
        at, size = view[plant.vertex], sizes[plant.vertex]
        (neighbour,) = at.x
        if plant.observed:
            total = add_to_diagonal(at.onsager[neighbour], plant.law.variance)
            energy += size * jnp.linalg.slogdet(2 * jnp.pi * jnp.e * total)[1] / 2
            offset -= size * len(total) * plant.law.noise_entropy(total[0, 0])
            continue
        spike, truth = network.matrix((plant.vertex, neighbour)).spike, jnp.asarray(at.truth)
        mean, variance = plant.law.moments()
        powers[plant.vertex] = variance + jnp.outer(mean, mean)
        precision = -at.onsager[neighbour]
        if spike is not None:  # The estimate is aligned with the truth only up to symmetry.
            precision = spike**2 * sizes[neighbour] * _explained(view[neighbour], plant.vertex)
        floor = 1e-6 / jnp.trace(variance)
        noise = jnp.linalg.inv(add_to_diagonal((precision + precision.T) / 2, floor))
        normals = iteration.transport.noise[neighbour, plant.vertex][-len(noise) :].T  # pyright: ignore[reportAttributeAccessIssue]
        observed = truth + contract(normals, matrix_root(noise))
        own = normal_log_density(normals, 0.0, 1.0).sum(axis=1) - jnp.linalg.slogdet(noise)[1] / 2
        logs = plant.law.log_density(observed, noise)
        energy += size * at.mean(own - logs)
        errors[plant.vertex] = powers[plant.vertex] - _explained(at, neighbour)
        if spike is None:
            energy -= size * jnp.sum(precision * view[neighbour].onsager[plant.vertex]) / 2
    for (v, w), weight in spike_weights(network, sizes).items():
        offset += weight * jnp.sum(powers[v] * powers[w])
        energy += weight * jnp.sum(errors[v] * errors[w] - powers[v] * powers[w])
    energy = spoil(progress.diverged | jnp.isinf(offset), energy)
    return energy, energy + offset


def _explained(at: At, neighbour: Vertex) -> Array:
    """The second moment of the best linear fit of the truth by the message to `neighbour`."""
    message = at.message[neighbour]
    overlap = at.rows.gram(message, jnp.asarray(at.truth))
    return contract(overlap.T, contract(jnp.linalg.pinv(at.rows.gram(message, message)), overlap))
