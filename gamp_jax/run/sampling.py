"""These functions lay out the samples of the limit, and build the iteration of one replica.

A replica is one run of state evolution on its own randomly shifted Sobol points.
"""

import math
from dataclasses import replace
from typing import TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from gamp_jax._utils import checks
from gamp_jax._utils.numerics import cast, working_dtype
from gamp_jax.engine.damping import Damping
from gamp_jax.engine.draws import SobolDraws
from gamp_jax.engine.instance import draw_start
from gamp_jax.engine.iteration import Iteration
from gamp_jax.engine.locality import is_entrywise
from gamp_jax.engine.network import Network
from gamp_jax.engine.vertex import At, Vertex
from gamp_jax.factors.base import AbstractInput
from gamp_jax.models.base import AbstractModel
from gamp_jax.models.interpolation import drawn_network
from gamp_jax.transports.limit import JointLimit, MarginalLimit, Memory

Model = TypeVar("Model", bound=AbstractModel)


def with_traced_ratios(model: Model) -> Model:
    """Return `model` with its ratios of sizes, such as `alpha`, as arrays.

    In the limit no shape depends on a ratio, so a new value then need not compile again. A model
    with no teacher raises a `ValueError`.
    """
    model.sizes()
    if not model.ratios():
        return model
    dtype = working_dtype(model)

    def as_array(ratio: ArrayLike) -> ArrayLike:
        return (
            ratio
            if eqx.is_inexact_array(ratio)
            else (jnp if checks.is_traced(ratio) else np).asarray(ratio, dtype)
        )

    return eqx.tree_at(lambda m: m.ratios(), model, replace_fn=as_array)


def sample_counts(model: AbstractModel, rows: int) -> dict[Vertex, int]:
    """Return the number of samples for each vertex, which is `rows` or close to it.

    If the model fixes a vertex's coordinates or weights, each is repeated a power of two times.
    """
    counts = dict.fromkeys(model.sizes(), rows)
    lengths, weighted = model.lengths(), dict(model.outline().weighted)
    for vertex in lengths | weighted:
        length = math.lcm(lengths.get(vertex, 1), weighted.get(vertex, 1))
        counts[vertex] = length * 2 ** max(0, round(np.log2(rows / length)))
    return counts


def whole_counts(model: AbstractModel, size: int | None) -> dict[Vertex, int]:
    """Return the rows at this `size` of each vertex whose rules may need whole vectors.

    The limit must give such a vertex exactly that many rows. Other vertices are left out.
    """
    if model.has_whole_vectors():
        return model.dimensions(size)[0]
    if size is None:
        return {}
    checks.count("size", size)
    traced, whole = with_traced_ratios(model), {}
    # A factor mixes rows only through a covariance, whose coordinates the limit can repeat.
    has_factors = model.is_convex or isinstance(getattr(model, "input", None), AbstractInput)
    if has_factors or all(rule.rowwise for rule in traced.outline().rules.values()):
        return {}
    counts = model.dimensions(size)[0]

    def inspect(model: AbstractModel) -> None:
        iteration, view = first_view(cast(model, working_dtype(model)), counts)
        for (vertex, _), rule in iteration.network.rules.items():
            at = replace(view[vertex], key=jax.random.key(0))
            if not (rule.rowwise or is_entrywise(rule.function, at)):
                whole[vertex] = counts[vertex]

    eqx.filter_eval_shape(inspect, traced)
    return whole


def first_view(
    model: AbstractModel, counts: dict[Vertex, int]
) -> tuple[Iteration, dict[Vertex, At]]:
    """Return a replica's iteration and its vertices before the first step, for their shapes."""
    bits = jnp.asarray(random_bits(model.outline(), 1, 1, None)[0])
    iteration, _, draws = limit_iteration(model, bits, counts, 1, False, Damping())
    state = iteration.init(draw_start(iteration.network, draws), draws.key())
    return iteration, iteration.view(state)


def counts_beside(model: AbstractModel, whole: dict[Vertex, int]) -> dict[Vertex, int]:
    """Return the rows of all vertices: those in `whole`, and about as many for each other one."""
    return sample_counts(model, max(whole.values())) | whole


def sends_needed(network: Network, steps: int, joint: bool) -> int:
    """Return for how many messages each edge of the limit needs room.

    The `joint` law keeps every step's message, and the last one of a warm-up. The marginal law
    keeps one.
    """
    return steps + (network.spectral is not None) if joint else 1


def random_bits(
    network: Network, sends: int, replicas: int, key: Array | None
) -> Array | np.ndarray:
    """Return the random words from which each replica makes its `SobolDraws`, [replicas, words].

    With no `key` they are the same at every call.
    """
    shape = (replicas, SobolDraws.bits_needed(network, sends))
    if key is None:  # From the host, since compiling a generator takes longer than the run.
        return np.random.default_rng(0).integers(2**32, size=shape, dtype=np.uint32)
    return jax.random.bits(checks.key(key), shape, jnp.uint32)


def limit_iteration(
    model: AbstractModel,
    bits: Array,
    counts: dict[Vertex, int],
    sends: int,
    joint: bool,
    damping: Damping,
    weighted: bool = True,
) -> tuple[Iteration, Memory, SobolDraws]:
    """Return the iteration of one replica, its transport's first memory, and its draws.

    Args:
        model: is the model whose limit is sampled.
        bits: holds the replica's row of `random_bits`.
        counts: holds the number of samples at each vertex.
        sends: is the number of messages for which each edge has room.
        joint: asks for the joint law of all steps, and not only for the law of each.
        damping: damps the iteration.
        weighted: allows samples of unequal weights, which are more accurate.
    """
    network = drawn_network(model)
    draws = SobolDraws(bits, network, counts, working_dtype(model))
    draws.weighted = weighted
    transport, memory = (JointLimit if joint else MarginalLimit).draw(
        network, draws, model.sizes(), sends
    )
    return Iteration(network, transport.instance, transport, damping), memory, draws
