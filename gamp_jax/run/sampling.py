"""How the limit's samples are laid out, and one replica's transport."""

import math
from dataclasses import replace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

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
from gamp_jax.transports.limit import JointLimit, MarginalLimit


def with_traced_ratios(model: AbstractModel) -> Any:
    """In the limit no shape depends on a ratio of sizes, so a new one need not compile again."""
    model.sizes()
    if not model.ratios():
        return model
    dtype = working_dtype(model)

    def as_array(ratio: Any) -> Any:
        return (
            ratio
            if eqx.is_inexact_array(ratio)
            else (jnp if checks.is_traced(ratio) else np).asarray(ratio, dtype)
        )

    return eqx.tree_at(lambda m: m.ratios(), model, replace_fn=as_array)


def sample_counts(model: AbstractModel, rows: int) -> dict[Vertex, int]:
    """About `rows` for each vertex. Given coordinates are each repeated a power of two times."""
    counts = dict.fromkeys(model.sizes(), rows)
    lengths, weighted = model.lengths(), dict(model.outline().weighted)
    for vertex in lengths | weighted:
        length = math.lcm(lengths.get(vertex, 1), weighted.get(vertex, 1))
        counts[vertex] = length * 2 ** max(0, round(np.log2(rows / length)))
    return counts


def whole_counts(model: AbstractModel, size: int | None) -> dict[Vertex, int]:
    """Return the rows of a problem of this size, at each vertex whose rules may depend on them."""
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
    """Return `whole`, and about as many rows for each other vertex."""
    return sample_counts(model, max(whole.values())) | whole


def sends_needed(network: Network, steps: int, joint: bool) -> int:
    """The slots for messages. A warm-up leaves its last one behind."""
    return steps + (network.spectral is not None) if joint else 1


def random_bits(network: Network, sends: int, replicas: int, key: Array | None) -> Any:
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
) -> tuple[Iteration, Any, SobolDraws]:
    network = drawn_network(model)
    draws = SobolDraws(bits, network, counts, working_dtype(model))
    draws.weighted = weighted
    transport, memory = (JointLimit if joint else MarginalLimit).draw(
        network, draws, model.sizes(), sends
    )
    return Iteration(network, transport.instance, transport, damping), memory, draws
