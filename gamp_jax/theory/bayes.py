"""State evolution by quadrature, for any Bayes-optimal chain of scalar variables.

There the estimate is the posterior mean, so a message is described by two numbers a block: its
power q and its error E, which sum to the truth's power. The unknowns are log(E/q), which resolves
both a faint overlap and exact recovery. Each of q and E is summed directly, never as a difference.
"""

from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jax.nn import sigmoid
from jaxtyping import Array, Float

from gamp_jax._utils.numerics import cast, contract
from gamp_jax.engine.network import Network, TeacherStep
from gamp_jax.engine.vertex import Edge, Vertex, reverse
from gamp_jax.ensembles.laws import Independent, Profile
from gamp_jax.models.base import AbstractModel
from gamp_jax.theory.nodes import (
    log_ratio,
    log_ratio_bounds,
    mean_nodes,
    observation_nodes,
    resolvable_noise,
)


class Estimate(NamedTuple):
    power: Float[Array, " blocks"]
    error: Float[Array, " blocks"]

    @property
    def total(self) -> Float[Array, " blocks"]:
        """The truth's power."""
        return self.power + self.error


class Sweep(NamedTuple):
    estimates: dict[Vertex, Estimate]
    free_energy: Array
    energy_above: Array
    """The terms of the free energy that belong to the observations and their matrix."""


def _has_scalar_blocks(network: Network) -> bool:
    """Whether each vertex splits into blocks of alike scalars, the same for all its edges."""
    blocks: dict[Vertex, int] = {}
    for edge, matrix in network.matrices.items():
        if type(matrix.ensemble) not in (Independent, Profile):
            return False
        for vertex, count in zip(edge, matrix.ensemble.blocks(), strict=True):
            if blocks.setdefault(vertex, count) != count:
                return False
    return not (network.columns or network.is_complex)


def has_bayes_map(model: AbstractModel) -> bool:
    if not model.is_bayes_optimal:
        return False
    network = model.outline()
    return is_chain(network) and _has_scalar_blocks(network)


def is_chain(network: Network) -> bool:
    """Whether, besides its parent, each unknown has one neighbour, and each observation none."""
    return all(
        sum(v == teacher_step.vertex and w != teacher_step.parent for v, w in network.edges)
        == (not teacher_step.observed)
        for teacher_step in network.teacher
    )


def bayes_map(model: AbstractModel, dtype: Any, fineness: int = 1) -> "BayesMap":
    model = cast(model, dtype)
    return BayesMap(model.network(), model.sizes(), dtype, fineness)


def spike_weights(network: Network, sizes: dict[Vertex, Any]) -> dict[Edge, Array]:
    """The information in a spiked matrix for each unit of error on the spike's entries."""
    return {
        (v, w): matrix.spike**2 / matrix.variance * sizes[v] * sizes[w] / (4 if v == w else 2)
        for (v, w), matrix in network.matrices.items()
        if matrix.spike is not None
    }


class BayesMap(eqx.Module):
    network: Network
    sizes: dict[Vertex, Any]
    priors: dict[Vertex, Estimate]
    """The estimate of each unknown before any data."""
    fineness: int = eqx.field(static=True)
    """How many times the usual nodes each variable gets."""

    def __init__(
        self, network: Network, sizes: dict[Vertex, Any], dtype: Any, fineness: int = 1
    ) -> None:
        self.network, self.sizes, self.fineness, priors = network, sizes, fineness, {}
        for teacher_step in network.teacher:
            if teacher_step.parent is None:
                blocks = self._mixing(
                    (teacher_step.vertex, self._child(teacher_step.vertex))
                ).shape[1]
                mean, variance = (jnp.full(blocks, x, dtype) for x in teacher_step.law.moments())
            elif not teacher_step.observed:
                power = self._carry(
                    (teacher_step.parent, teacher_step.vertex), priors[teacher_step.parent].total
                )
                mean, variance, _ = teacher_step.law.layer(0 * power, 0 * power, 0 * power, power)
            else:
                continue
            priors[teacher_step.vertex] = Estimate(mean**2, variance)
        self.priors = priors

    @property
    def bounds(self) -> tuple[float, float]:
        return log_ratio_bounds(self.start(False).dtype)

    @property
    def middle(self) -> int:
        """The index of one unknown that stands for all: the first estimate's central block."""
        return len(self.priors[self.carried()[0]].error) // 2

    def start(self, informed: Array | bool) -> Array:
        """From a faint overlap or the priors' means, or from the truth."""
        blind = jnp.concatenate([log_ratio(*self.priors[v][::-1]) for v in self.carried()])
        return jnp.where(informed, log_ratio_bounds(blind.dtype)[0], jnp.minimum(blind, 9))

    def update(self, point: Array) -> Array:
        estimates = self.sweep(point).estimates
        return jnp.concatenate([log_ratio(*estimates[v][::-1]) for v in self.carried()])

    def sweep(self, point: Array) -> Sweep:
        """Visit the vertices from the observations back to the signal."""
        ratios = ravel_pytree([self.priors[v].error for v in self.carried()])[1](point)
        known = {
            v: Estimate(
                self.priors[v].total * sigmoid(-ratio), self.priors[v].total * sigmoid(ratio)
            )
            for v, ratio in zip(self.carried(), ratios, strict=True)
        }
        given = dict(known)
        precisions, energy, above = {}, jnp.zeros((), point.dtype), jnp.zeros((), point.dtype)
        for teacher_step in reversed(self.network.teacher):
            vertex, parent, inputs = teacher_step.vertex, teacher_step.parent, {}
            if parent is not None:
                inputs["forward"] = Estimate(
                    *(self._carry((parent, vertex), x) for x in known[parent])
                )
            if not teacher_step.observed:
                child = self._child(vertex)
                if (strength := self._spike_strength((vertex, child))) is not None:
                    precisions[vertex] = strength * self.sizes[child] * known[child].power
                inputs["noise"] = resolvable_noise(precisions[vertex], self.priors[vertex].total)
            estimate, score_power, entropy = jax.vmap(
                partial(_integrate, teacher_step, self.fineness)
            )(**inputs)
            energy += self.sizes[vertex] * entropy.mean()
            if parent is not None and score_power is not None:
                precisions[parent] = self._carry((vertex, parent), score_power)
                energy -= (
                    self.sizes[parent] * jnp.mean(precisions[parent] * known[parent].error) / 2
                )
            if estimate is None:
                above = energy
            else:
                known[vertex] = estimate
        for (v, w), weight in spike_weights(self.network, self.sizes).items():
            # With the estimates that the sweep read, the energy is stationary at a fixed point.
            left, right = ((known | given)[end].error for end in (v, w))
            errors = left * right - self.priors[v].total * self.priors[w].total
            energy += weight * errors.mean()
        return Sweep(known, energy, above)

    def potentials(self, point: Array) -> tuple[Array, Array]:
        """The free energy and the mutual information that this fixed point stands for.

        They are NaN if noise is too faint to resolve. Noiseless data that determine the last
        unknown have free energy −∞, and the information that all the unknowns hold.
        """
        at_floor = point <= self.bounds[0] + 1e-3
        sweeps = jax.vmap(self.sweep)(jnp.stack([point, jnp.where(at_floor, point + 2, point)]))
        energy, below = sweeps.free_energy, sweeps.free_energy - sweeps.energy_above
        slack = 3 * jnp.finfo(point.dtype).eps ** 0.4
        offset = self._information_offset()
        is_noiseless, is_exact = jnp.isposinf(offset), at_floor[self.middle]
        noisy = jnp.where(jnp.abs(energy[0] - energy[1]) > slack, jnp.nan, energy[0])
        held = jnp.where(is_exact & (jnp.abs(below[0] - below[1]) < slack), below[0], jnp.inf)
        return (
            jnp.where(is_noiseless, jnp.where(is_exact, -jnp.inf, energy[0]), noisy),
            jnp.where(is_noiseless, held, noisy + offset),
        )

    def _information_offset(self) -> Array:
        """The mutual information less the free energy."""
        offset = 0
        for teacher_step in self.network.teacher:
            if teacher_step.observed and teacher_step.parent is not None:
                power = self._carry(
                    (teacher_step.parent, teacher_step.vertex),
                    self.priors[teacher_step.parent].total,
                )
                offset -= (
                    self.sizes[teacher_step.vertex]
                    * jax.vmap(teacher_step.law.noise_entropy)(power).mean()
                )
        for (v, w), weight in spike_weights(self.network, self.sizes).items():
            offset += weight * jnp.mean(self.priors[v].total * self.priors[w].total)
        return jnp.asarray(offset)

    def _child(self, vertex: Vertex) -> Vertex:
        """The neighbour to which `vertex` sends its estimate."""
        parent = next(
            teacher_step.parent
            for teacher_step in self.network.teacher
            if teacher_step.vertex == vertex
        )
        return next(w for v, w in self.network.edges if v == vertex and w != parent)

    def carried(self) -> list[Vertex]:
        """The unknowns whose estimates a sweep reads before it has renewed them."""
        renewed, carried = set(), []
        for teacher_step in reversed(self.network.teacher):
            reads = [] if teacher_step.parent is None else [teacher_step.parent]
            if not teacher_step.observed:
                child = self._child(teacher_step.vertex)
                if self.network.matrix((teacher_step.vertex, child)).spike is not None:
                    reads.insert(0, child)
            carried += [vertex for vertex in reads if vertex not in renewed]
            renewed.add(teacher_step.vertex)
        return carried

    def _spike_strength(self, edge: Edge) -> Array | None:
        matrix = self.network.matrix(edge)
        return None if matrix.spike is None else matrix.spike**2 / matrix.variance

    def _mixing(self, edge: Edge) -> Array:
        """The variances of the edge's blocks, [target, source]."""
        if edge not in self.network.matrices:
            return self._mixing(reverse(edge)).T
        ensemble = self.network.matrices[edge].ensemble
        return ensemble.variances if isinstance(ensemble, Profile) else jnp.ones((1, 1))

    def _carry(self, edge: Edge, powers: Array) -> Array:
        """The variance in each block of the matrix times a message with these block powers."""
        gain = self.network.matrix(edge).variance * self.sizes[edge[0]]
        return gain * contract(self._mixing(edge).astype(powers.dtype), powers) / len(powers)


def _integrate(
    teacher_step: TeacherStep,
    split: int,
    forward: Estimate | None = None,
    noise: Array | None = None,
) -> tuple[Estimate | None, Array | None, Array]:
    """One block of a vertex: its estimate, its score's power, and its term of the free energy.

    `forward` gives ω's power and z's variance about it. `noise` is that with which the vertices
    above observe this one.
    """
    law = teacher_step.law
    if forward is None:
        assert noise is not None
        observed, weights, logs = observation_nodes(law, noise, split)
        mean, variance, score = *law.posterior(observed / noise, 1 / noise), None
    else:
        mean, weights = mean_nodes(law, *forward, split)
        if noise is None:
            if law.is_additive:
                mean, weights = jnp.zeros_like(mean[:1]), jnp.ones_like(mean[:1])
            y, chances = law.outcomes(mean, forward.error, split)
            score = law.score(y, jnp.broadcast_to(mean[:, None], y.shape), forward.error)
            score_power = jnp.sum(
                weights[:, None] * chances * jnp.where(chances > 0, score, 0) ** 2
            )
            return None, score_power, jnp.sum(weights * law.entropy(mean, forward.error))
        observed, chances, logs = law.blurred_outcomes(noise, mean, forward.error, split)
        weights, mean = weights[:, None] * chances, jnp.broadcast_to(mean[:, None], observed.shape)
        mean, variance, score = law.layer(observed / noise, 1 / noise, mean, forward.error)

    def average(values: Array) -> Array:
        return jnp.sum(weights * jnp.where(weights > 0, values, 0))

    information = -average(logs + jnp.log(2 * jnp.pi * jnp.e * noise) / 2)
    score_power = None if score is None else average(score**2)
    return Estimate(average(mean**2), average(variance)), score_power, information
