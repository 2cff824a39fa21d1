"""This module computes state evolution by quadrature for a Bayes-optimal chain of scalars.

There the estimate is the posterior mean, so two numbers for each block of rows describe a message:
its power q and its mean squared error E, which sum to the truth's power. The map acts on a "point",
the vector of the values of log(E/q), which resolves both a faint overlap and exact recovery. Each
of q and E is integrated directly, and never found as a difference.
"""

from functools import partial
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jax.nn import sigmoid
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from gamp_jax._utils.numerics import cast, contract
from gamp_jax.engine.network import Network, TeacherStep
from gamp_jax.engine.vertex import Edge, Vertex, reverse
from gamp_jax.models.base import AbstractModel
from gamp_jax.ranges import Ratio
from gamp_jax.theory.ensembles import has_block_variances
from gamp_jax.theory.nodes import (
    log_ratio,
    log_ratio_bounds,
    mean_nodes,
    observation_nodes,
    resolvable_noise,
)


class Moments(NamedTuple):
    """`Moments` describe a posterior mean x̂ by its power q = E[x̂²] and error E = E[(x − x̂)²]."""

    power: Float[Array, " blocks"]
    error: Float[Array, " blocks"]

    @property
    def total(self) -> Float[Array, " blocks"]:
        """Return the power of the truth, q + E."""
        return self.power + self.error


class BayesStep(NamedTuple):
    """A `BayesStep` holds what one step of Bayes-optimal state evolution computes."""

    estimates: dict[Vertex, Moments]
    """Each unknown has these moments after the step."""
    free_energy: Array
    """The replica-symmetric potential has this value. It is stationary at a fixed point."""
    energy_above: Array
    """The observations and their matrix contribute this part of `free_energy`."""


def _has_scalar_blocks(network: Network) -> bool:
    """Return whether each vertex splits into blocks of identically distributed real scalars.

    Every matrix must have independent entries, whose variances cut a vertex into the same number of
    blocks on all of its edges.
    """
    blocks: dict[Vertex, int] = {}
    for edge, matrix in network.matrices.items():
        if not has_block_variances(matrix.ensemble):
            return False
        for vertex, count in zip(edge, matrix.ensemble.blocks(), strict=True):
            if blocks.setdefault(vertex, count) != count:
                return False
    return not (network.columns or network.is_complex)


def has_bayes_map(model: AbstractModel) -> bool:
    """Return whether a `BayesMap` can describe the model: a Bayes-optimal chain of real scalars."""
    if not model.is_bayes_optimal:
        return False
    network = model.outline()
    return is_chain(network) and _has_scalar_blocks(network)


def is_chain(network: Network) -> bool:
    """Return whether the graph is a chain.

    In a chain each unknown has one neighbour besides its parent, and each observation has none.
    """
    return all(
        sum(v == teacher_step.vertex and w != teacher_step.parent for v, w in network.edges)
        == (not teacher_step.observed)
        for teacher_step in network.teacher
    )


def bayes_map(model: AbstractModel, dtype: DTypeLike, fineness: int = 1) -> "BayesMap":
    """Return the model's state evolution as a `BayesMap` in `dtype`.

    Each variable gets `fineness` times the usual number of quadrature nodes.
    """
    model = cast(model, dtype)
    return BayesMap(model.network(), model.sizes(), dtype, fineness)


def spike_weights(network: Network, sizes: dict[Vertex, Ratio]) -> dict[Edge, Array]:
    """Return, for each spiked matrix, the information per unit of error on the spike's entries.

    For an edge (v, w) that is spike²/variance · size(v) · size(w)/2, and half as much if v = w.
    """
    return {
        (v, w): matrix.spike**2 / matrix.variance * sizes[v] * sizes[w] / (4 if v == w else 2)
        for (v, w), matrix in network.matrices.items()
        if matrix.spike is not None
    }


class BayesMap(eqx.Module):
    """A `BayesMap` is one step of Bayes-optimal state evolution, as a map from point to point.

    A point holds log(E/q) for each block of each unknown in `tracked()`.
    """

    network: Network
    sizes: dict[Vertex, Ratio]
    """Each vertex has this dimension, as a multiple of the problem's size."""
    priors: dict[Vertex, Moments]
    """The estimate of each unknown has these moments before any data are seen."""
    fineness: int = eqx.field(static=True)
    """Each variable gets this many times the usual number of quadrature nodes."""

    def __init__(
        self, network: Network, sizes: dict[Vertex, Ratio], dtype: DTypeLike, fineness: int = 1
    ) -> None:
        self.network, self.sizes, self.fineness, priors = network, sizes, fineness, {}
        for teacher_step in network.teacher:
            vertex, parent = teacher_step.vertex, teacher_step.parent
            if parent is None:
                blocks = self._block_variances((vertex, self._child(vertex))).shape[1]
                mean, variance = (jnp.full(blocks, x, dtype) for x in teacher_step.law.moments())
            elif not teacher_step.observed:
                power = self._field_variance((parent, vertex), priors[parent].total)
                mean, variance, _ = teacher_step.law.layer(0 * power, 0 * power, 0 * power, power)
            else:
                continue
            priors[vertex] = Moments(mean**2, variance)
        self.priors = priors

    @property
    def bounds(self) -> tuple[float, float]:
        """Return the lowest and highest value of a point's entries that the precision resolves."""
        return log_ratio_bounds(self.start(False).dtype)

    @property
    def middle(self) -> int:
        """Return the index of the entry that stands for a whole point.

        It is the central block of the first tracked unknown.
        """
        return len(self.priors[self.tracked()[0]].error) // 2

    def start(self, informed: Array | bool) -> Array:
        """Return the point at which state evolution starts.

        If `informed` it is the truth. Otherwise it is the priors' means, with an overlap of at
        least q/E = e⁻⁹ to break any symmetry.
        """
        blind = jnp.concatenate([log_ratio(*self.priors[v][::-1]) for v in self.tracked()])
        return jnp.where(informed, log_ratio_bounds(blind.dtype)[0], jnp.minimum(blind, 9))

    def update(self, point: Array) -> Array:
        """Return the point that one step of state evolution makes of `point`."""
        estimates = self.step(point).estimates
        return jnp.concatenate([log_ratio(*estimates[v][::-1]) for v in self.tracked()])

    def step(self, point: Array) -> BayesStep:
        """Take one step of state evolution from `point`, and compute the free energy on the way.

        The step visits the vertices from the observations back to the signal.
        """
        ratios = ravel_pytree([self.priors[v].error for v in self.tracked()])[1](point)
        known = {
            v: Moments(
                self.priors[v].total * sigmoid(-ratio), self.priors[v].total * sigmoid(ratio)
            )
            for v, ratio in zip(self.tracked(), ratios, strict=True)
        }
        given = dict(known)
        precisions, energy, above = {}, jnp.zeros((), point.dtype), jnp.zeros((), point.dtype)
        for teacher_step in reversed(self.network.teacher):
            vertex, parent, inputs = teacher_step.vertex, teacher_step.parent, {}
            if parent is not None:
                inputs["forward"] = Moments(
                    *(self._field_variance((parent, vertex), x) for x in known[parent])
                )
            if not teacher_step.observed:
                child = self._child(vertex)
                if (strength := self._spike_strength((vertex, child))) is not None:
                    precisions[vertex] = strength * self.sizes[child] * known[child].power
                inputs["noise"] = resolvable_noise(precisions[vertex], self.priors[vertex].total)
            estimate, score_power, entropy = jax.vmap(
                partial(_integrate_block, teacher_step, self.fineness)
            )(**inputs)
            energy += self.sizes[vertex] * entropy.mean()
            if parent is not None and score_power is not None:
                precisions[parent] = self._field_variance((vertex, parent), score_power)
                energy -= (
                    self.sizes[parent] * jnp.mean(precisions[parent] * known[parent].error) / 2
                )
            if estimate is None:
                above = energy
            else:
                known[vertex] = estimate
        for (v, w), weight in spike_weights(self.network, self.sizes).items():
            # With the estimates that the step read, the energy is stationary at a fixed point.
            left, right = ((known | given)[end].error for end in (v, w))
            errors = left * right - self.priors[v].total * self.priors[w].total
            energy += weight * errors.mean()
        return BayesStep(known, energy, above)

    def potentials(self, point: Array) -> tuple[Array, Array]:
        """Return the free energy and the mutual information at the fixed point `point`.

        Both are NaN if the noise is too faint to resolve. Noiseless data that determine the last
        unknown have free energy −∞, and their information is all that the unknowns hold.
        """
        at_floor = point <= self.bounds[0] + 1e-3
        steps = jax.vmap(self.step)(jnp.stack([point, jnp.where(at_floor, point + 2, point)]))
        energy, below = steps.free_energy, steps.free_energy - steps.energy_above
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
        """Return the mutual information minus the free energy, which does not depend on the point.

        It is minus the entropy of the observations' noise, plus a term for each spike.
        """
        offset = 0
        for teacher_step in self.network.teacher:
            if teacher_step.observed and teacher_step.parent is not None:
                vertex, parent = teacher_step.vertex, teacher_step.parent
                power = self._field_variance((parent, vertex), self.priors[parent].total)
                offset -= (
                    self.sizes[vertex] * jax.vmap(teacher_step.law.noise_entropy)(power).mean()
                )
        for (v, w), weight in spike_weights(self.network, self.sizes).items():
            offset += weight * jnp.mean(self.priors[v].total * self.priors[w].total)
        return jnp.asarray(offset)

    def _child(self, vertex: Vertex) -> Vertex:
        """Return the neighbour to which `vertex` sends its estimate."""
        parent = next(each.parent for each in self.network.teacher if each.vertex == vertex)
        return next(w for v, w in self.network.edges if v == vertex and w != parent)

    def tracked(self) -> list[Vertex]:
        """Return the unknowns that make up a point.

        They are those whose estimates a step reads before it has renewed them.
        """
        renewed, tracked = set(), []
        for teacher_step in reversed(self.network.teacher):
            reads = [] if teacher_step.parent is None else [teacher_step.parent]
            if not teacher_step.observed:
                child = self._child(teacher_step.vertex)
                if self.network.matrix((teacher_step.vertex, child)).spike is not None:
                    reads.insert(0, child)
            tracked += [vertex for vertex in reads if vertex not in renewed]
            renewed.add(teacher_step.vertex)
        return tracked

    def _spike_strength(self, edge: Edge) -> Array | None:
        """Return the signal-to-noise ratio spike²/variance of the edge, or None with no spike."""
        matrix = self.network.matrix(edge)
        return None if matrix.spike is None else matrix.spike**2 / matrix.variance

    def _block_variances(self, edge: Edge) -> Array:
        """Return the relative variance of each block of the edge's matrix, as [target, source]."""
        if edge not in self.network.matrices:
            return self._block_variances(reverse(edge)).T
        ensemble = self.network.matrices[edge].ensemble
        variances = None if ensemble.is_iid else ensemble.block_variances()
        return jnp.ones((1, 1)) if variances is None else variances

    def _field_variance(self, edge: Edge, powers: Array) -> Array:
        """Return the variance of A m in each block of the edge's target.

        A is the edge's matrix, and the message m has these `powers` in the blocks of the source.
        """
        gain = self.network.matrix(edge).variance * self.sizes[edge[0]]
        return (
            gain * contract(self._block_variances(edge).astype(powers.dtype), powers) / len(powers)
        )


def _integrate_block(
    teacher_step: TeacherStep,
    split: int,
    forward: Moments | None = None,
    noise: Array | None = None,
) -> tuple[Moments | None, Array | None, Array]:
    """Integrate over one block of a vertex by quadrature.

    Args:
        teacher_step: gives the vertex's prior or channel.
        split: multiplies the number of nodes.
        forward: the power of the mean ω that arrives from the parent, and the variance of z about
            it. It is None for a vertex with no parent.
        noise: the variance of the Gaussian noise through which the later vertices observe this one.
            It is None for an observed vertex.

    Returns:
        The moments of the estimate (None if the vertex is observed), the power E[g²] of the score
            (None if it has no parent), and the block's term of the free energy.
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
    return Moments(average(mean**2), average(variance)), score_power, information
