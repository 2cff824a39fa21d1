"""This module finds the fixed points that quadrature cannot reach.

It runs the engine's state evolution on one fixed set of samples, until nothing moves.
"""

from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, PyTree

from gamp_jax._backend import compiled, is_transforming
from gamp_jax._utils.numerics import (
    add_to_diagonal,
    cast,
    contract,
    matrix_root,
    select,
    working_dtype,
)
from gamp_jax._utils.quadrature import normal_log_density
from gamp_jax.autodiff.discontinuities import without_gradient
from gamp_jax.autodiff.finite_differences import with_right_gradients
from gamp_jax.engine.damping import Damping
from gamp_jax.engine.iteration import Iteration, State
from gamp_jax.engine.loop import Progress, iterate, settled_state, spoil
from gamp_jax.engine.network import Message, Network
from gamp_jax.engine.start import begin
from gamp_jax.engine.status import Status, worst_status
from gamp_jax.engine.vertex import At, Vertex
from gamp_jax.models.base import AbstractModel
from gamp_jax.run import sampling
from gamp_jax.run.results import FixedPoint
from gamp_jax.run.trajectory import damping_for, may_stop
from gamp_jax.theory.bayes import spike_weights
from gamp_jax.theory.stability import ignore_jitter, separation_rate
from gamp_jax.transports import resources
from gamp_jax.transports.limit import MarginalLimit

_MOST_STEPS = 1000
"""An attempt to reach the fixed point takes at most this many steps."""
_CLOSE = 1e-3
"""A run that still moves by less than this share is at rest, as far as samples can tell."""
_GRADIENT_DAMPING = 0.2
"""The linearised iteration gets at least this much, so that modes which flip die out quickly."""
_LAST_STEP_FACTOR = 16
"""Training errors average a step function, so a last step takes this many times the samples."""


class _Plan(NamedTuple):
    """A `_Plan` holds the settings of a sampled search, which are chosen before it is compiled."""

    bits: PyTree
    """Each replica, an independent set of samples, is drawn from one row of these random bits."""
    counts: dict[Vertex, int]
    """Each vertex has this many samples in one replica."""
    damping: Array | np.ndarray
    tolerance: ArrayLike
    may_be_chaotic: bool
    """This is True if damping could hide chaos: the model is neither convex nor Bayes-optimal."""
    is_transformed: bool
    """This is True under a JAX transform, where the fixed point needs its implicit gradient."""


def sampled_fixed_point(
    model: AbstractModel,
    informed: bool,
    damping: Damping,
    tolerance: ArrayLike,
    samples: int | None,
    whole: dict[Vertex, int],
) -> FixedPoint:
    """Return the fixed point of state evolution on samples.

    The arguments are those of `find_fixed_point`, once they have been checked.
    """
    plan = _plan(model, damping, tolerance, samples, whole)
    return with_right_gradients(
        lambda: _fixed_point(model, plan, informed),
        model,
        len(plan.bits) * max(plan.counts.values()),
    )


def sampled_free_energy(model: AbstractModel, informed: bool) -> tuple[Array, Array, Array]:
    """Return the free energy, the mutual information, and whether their fixed point converged.

    The model is Bayes-optimal and has columns. Its run starts at the truth if `informed`.
    """
    return _free_energy(model, _plan(model, damping_for(model, None), 0.0, None, {}), informed)


def _plan(
    model: AbstractModel,
    damping: Damping,
    tolerance: ArrayLike,
    samples: int | None,
    whole: dict[Vertex, int],
) -> _Plan:
    """Choose the numbers of samples and of replicas, and raise if they do not fit in memory.

    If `whole` fixes the rows of some vertices, replicas make up the number of `samples`.
    """
    network = model.outline()
    wanted = {vertex: samples or _usual_rows(network, vertex) for vertex in network.vertices}
    counts, replicas = {v: sampling.sample_counts(model, n)[v] for v, n in wanted.items()}, 1
    if whole:
        counts = sampling.counts_beside(model, whole)
        replicas = max(max(wanted.values()) // max(counts.values()), 1)
    entries = 8 * resources.basis_entries(network, counts, 1)
    resources.reserve(entries, working_dtype(model), "This fixed point")
    return _Plan(
        sampling.random_bits(network, 1, replicas, None),
        counts,
        np.zeros(()) if damping.share is None else damping.share,
        tolerance,
        damping.share is not None and not (model.is_convex or model.is_bayes_optimal),
        is_transforming(),
    )


def _usual_rows(network: Network, vertex: Vertex) -> int:
    """Return a vertex's default number of samples: as many as keep a fixed point within seconds."""
    columns = max(network.column_count(edge) for edge in network.edges)
    if any(matrix.ensemble.mixes_rows for matrix in network.matrices.values()):
        return 2**14 if columns <= 4 else 2**13
    if vertex in network.replicated:
        # Noise that is matched to given coordinates needs few samples, unless a rule has kinks.
        return 2**14 if _is_smooth(network) else 2**20 if columns == 1 else 2**15
    return 2**17 if columns == 1 else 2**16 if columns <= 4 else 2**13


def _is_smooth(network: Network) -> bool:
    """Return whether every rule of the network has a continuous derivative."""
    return all(rule.regularity == "smooth" for rule in network.rules.values())


def _run_to_rest(model: AbstractModel, plan: _Plan, informed: bool) -> tuple[Iteration, Progress]:
    """Run one replica's state evolution to its end, and return the iteration and its progress.

    If the run does not converge, a second one with more damping finds the point. The status is then
    `unstable` if the first run diverged or was still far from rest.
    """
    iteration, memory, draws = sampling.limit_iteration(
        model, plan.bits, plan.counts, 1, False, Damping()
    )
    informed = informed and model.signal is not None
    if informed:
        iteration = replace(iteration, network=replace(iteration.network, spectral=None))
    precision = float(jnp.finfo(draws.dtype).eps)
    least = max(100 * precision, 1e-7)
    if not _is_smooth(iteration.network):  # One sample crossing a kink moves a slope this much.
        least = max(least, 1 / min(plan.counts.values()))
    tolerance = jnp.maximum(plan.tolerance, least)

    def run() -> tuple[Progress, Array, Status]:
        state, filled = begin(iteration, memory, draws)
        if informed:
            truth = iteration.instance.truth
            pending = {e: Message(truth[e[0]], 1e-6 * m.slope) for e, m in state.pending.items()}
            state = replace(state, pending=pending)
        follow = partial(
            iterate,
            steps=_MOST_STEPS,
            tolerance=tolerance,
            stop_early=may_stop(model, iteration, state),
            adjust=partial(ignore_jitter, iteration, max(3 * precision**0.5, 10 * least)),
        )

        def attempt(is_needed: Array, share: Array) -> tuple[Array, Progress]:
            damped = replace(iteration, damping=Damping(share))
            found = follow(damped, state, filled, running=is_needed)[0]
            return found.status != Status.converged, found

        shares = jnp.stack([plan.damping, (1 + plan.damping) / 2])
        both = lax.scan(attempt, jnp.array(True), shares)[1]
        first, second = (jax.tree.map(itemgetter(index), both) for index in (0, 1))
        is_second = second.status == Status.converged
        progress, share = select(is_second, (second, shares[1]), (first, shares[0]))
        swings = is_second & (first.diverged | (first.state.change > max(_CLOSE, 10 * least)))
        if plan.may_be_chaotic:
            # Damping averages the iterates, which keeps their law only if they come to rest.
            is_chaotic = (plan.damping > 0) & (
                separation_rate(iteration, progress.state, filled) > 1
            )
            swings |= is_chaotic & (progress.status == Status.converged)
        return progress, share, Status.where(swings, Status.unstable, progress.status)

    progress, share, status = without_gradient(run) if plan.is_transformed else run()
    if plan.is_transformed:
        damped = replace(iteration, damping=Damping(jnp.maximum(share, _GRADIENT_DAMPING)))
        progress = replace(progress, state=settled_state(damped, progress, memory))
    return iteration, replace(progress, status=status)


@compiled
def _fixed_point(model: AbstractModel, plan: _Plan, informed: bool) -> FixedPoint:
    """Return the mean of the replicas' fixed points, with the worst of their statuses."""
    model, plan = cast((model, plan), working_dtype(model))
    if len(plan.bits) == 1:
        return _replica(model, plan._replace(bits=plan.bits[0]), informed)
    found = lax.map(lambda bits: _replica(model, plan._replace(bits=bits), informed), plan.bits)
    metrics, layers, covariance = jax.tree.map(
        lambda x: x.mean(axis=0), (found.metrics, found.layers, found.covariance)
    )
    return FixedPoint(
        metrics=metrics,
        layers=layers,
        covariance=covariance,
        status=worst_status(found.status),
        steps=found.steps.max(),
    )


def _replica(model: AbstractModel, plan: _Plan, informed: bool) -> FixedPoint:
    """Return the fixed point on the one set of samples that `plan.bits` gives."""
    iteration, progress = _run_to_rest(model, plan, informed)
    view = iteration.view(progress.state)
    metrics, layers = model.metrics(view)
    if "train_error" in metrics and iteration.network.replicated:
        finer, state = _last_step(model, plan, progress.state)
        training = model.metrics(finer.view(state))[0]
        metrics |= {name: training[name] for name in ("train_error", "train_loss")}
    covariance = None
    if not metrics:
        covariance = {
            (v, w): view[w].rows.gram(view[w].x[v], view[w].x[v])
            for v, w in iteration.network.edges
        }
    metrics, layers, covariance = jax.tree.map(
        lambda x: spoil(progress.diverged, x), (metrics, layers, covariance)
    )
    return FixedPoint(
        metrics=metrics,
        layers=layers,
        covariance=covariance,
        status=progress.status,
        steps=progress.steps,
    )


def _last_step(model: AbstractModel, plan: _Plan, settled: State) -> tuple[Iteration, State]:
    """Send the converged message once more, to many more samples of the output.

    Return the iteration on those samples, and its state after that step.
    """
    ((edge, _),) = settled.pending.items()
    counts = plan.counts | {edge[1]: plan.counts[edge[1]] * _LAST_STEP_FACTOR}
    finer, memory, draws = sampling.limit_iteration(model, plan.bits, counts, 1, False, Damping())
    state = replace(begin(finer, memory, draws)[0], pending=settled.pending, step=settled.step)
    return finer, finer.step(state, memory)[0]


@compiled
def _free_energy(model: AbstractModel, plan: _Plan, informed: bool) -> tuple[Array, Array, Array]:
    """Compute `sampled_free_energy` from the terms of `BayesMap.step`, with q×q matrices for
    numbers.
    """
    model, plan = cast((model, plan), working_dtype(model))
    iteration, progress = _run_to_rest(model, plan._replace(bits=plan.bits[0]), informed)
    network, view, sizes = iteration.network, iteration.view(progress.state), model.sizes()
    energy = offset = jnp.zeros((), plan.damping.dtype)
    errors, powers = {}, {}
    assert isinstance(iteration.transport, MarginalLimit)
    for teacher_step in network.teacher:
        at, size = view[teacher_step.vertex], sizes[teacher_step.vertex]
        (neighbour,) = at.x
        if teacher_step.observed:
            if (channel_noise := teacher_step.law.gaussian_noise()) is None:
                raise ValueError("With columns, a free energy needs a Gaussian channel.")
            total = add_to_diagonal(at.onsager[neighbour], channel_noise)
            energy += size * jnp.linalg.slogdet(2 * jnp.pi * jnp.e * total)[1] / 2
            offset -= size * len(total) * teacher_step.law.noise_entropy(total[0, 0])
            continue
        spike, truth = network.matrix((teacher_step.vertex, neighbour)).spike, jnp.asarray(at.truth)
        mean, variance = teacher_step.law.moments()
        powers[teacher_step.vertex] = variance + jnp.outer(mean, mean)
        precision = -at.onsager[neighbour]
        if spike is not None:  # The estimate is aligned with the truth only up to symmetry.
            precision = (
                spike**2
                * sizes[neighbour]
                * _explained_moment(view[neighbour], teacher_step.vertex)
            )
        floor = 1e-6 / jnp.trace(variance)
        noise = jnp.linalg.inv(add_to_diagonal((precision + precision.T) / 2, floor))
        normals = iteration.transport.noise[neighbour, teacher_step.vertex][-len(noise) :].T
        observed = truth + contract(normals, matrix_root(noise))
        own = normal_log_density(normals, 0.0, 1.0).sum(axis=1) - jnp.linalg.slogdet(noise)[1] / 2
        logs = teacher_step.law.log_density(observed, noise)
        energy += size * at.mean(own - logs)
        errors[teacher_step.vertex] = powers[teacher_step.vertex] - _explained_moment(at, neighbour)
        if spike is None:
            energy -= size * jnp.sum(precision * view[neighbour].onsager[teacher_step.vertex]) / 2
    for (v, w), weight in spike_weights(network, sizes).items():
        offset += weight * jnp.sum(powers[v] * powers[w])
        energy += weight * jnp.sum(errors[v] * errors[w] - powers[v] * powers[w])
    energy = spoil(jnp.isinf(offset), energy)
    return energy, energy + offset, progress.status == Status.converged


def _explained_moment(at: At, neighbour: Vertex) -> Array:
    """Return the second moment of the best linear fit of the truth by the message to `neighbour`.

    With a message m and truth x, that is E[x mᵀ] E[m mᵀ]⁺ E[m xᵀ].
    """
    message = at.message[neighbour]
    overlap = at.rows.gram(message, jnp.asarray(at.truth))
    return contract(overlap.T, contract(jnp.linalg.pinv(at.rows.gram(message, message)), overlap))
