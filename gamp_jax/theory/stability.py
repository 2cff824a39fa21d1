"""This module judges whether state evolution on samples has really come to rest.

A run that still moves may only jitter, and a damped run that stands still may hide chaos.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PyTree

from gamp_jax._utils.numerics import divide
from gamp_jax.engine.iteration import Iteration, State
from gamp_jax.engine.vertex import Edge
from gamp_jax.transports.limit import MarginalLimit

_TRANSIENT = 60
"""For this many steps, even a run that converges may turn back without slowing down."""


def ignore_jitter(iteration: Iteration, largest: float, state: State, last: State) -> State:
    """Return `state`, with its `change` set to 0 if the move from `last` is only jitter.

    Jitter is a late move, smaller than `largest`, that turns back and is no shorter than the one
    before. It comes from samples that cross a kink, or from rounding in a nearly singular inverse.
    """
    agreement = 0
    for edge, message in last.pending.items():
        moves = state.message(edge) - message.value, message.value - last.fields[edge].message
        rows = iteration.instance.rows[edge[0]]
        agreement += jnp.sum(rows.mean((jnp.conj(moves[0]) * moves[1]).real))
    is_jitter = (state.step > _TRANSIENT) & (agreement < 0)
    is_jitter &= (last.change <= state.change) & (state.change < largest)
    return replace(state, change=jnp.where(is_jitter, 0, state.change))


def separation_rate(iteration: Iteration, state: State, memory: PyTree) -> Array:
    """Return the factor by which four steps multiply the squared distance between two close runs.

    Above 1 the iteration is chaotic at `state`. The runs differ by noise that is independent of
    their fields, and power iteration finds its growth. The factor is infinite if a rule is
    discontinuous.
    """
    network, view, transport = iteration.network, iteration.view(state), iteration.transport
    assert isinstance(transport, MarginalLimit)
    if any(rule.regularity == "jumps" for rule in network.rules.values()):
        return jnp.array(jnp.inf)
    keys = jax.random.split(state.key, len(transport.noise))
    noise = {
        edge: jax.random.normal(key, old.shape, old.dtype)
        for key, (edge, old) in zip(keys, transport.noise.items(), strict=True)
    }
    transport = replace(transport, noise=noise, spikes={}, taught=())

    def messages(fields: dict[Edge, Array]) -> dict[Edge, Array]:
        return {
            (v, w): rule.function(
                replace(view[v], x={u: fields[u, v] for u in view[v].x}, key=state.key)
            )
            for (v, w), rule in network.rules.items()
        }

    fields = {edge: field.x for edge, field in state.fields.items()}

    def advance(gaps: dict[Edge, Array], _: None) -> tuple[dict[Edge, Array], Array]:
        sent = {
            edge: transport.send(memory, edge, gap, 0 * fields[edge])[0]
            for edge, gap in gaps.items()
        }
        gaps = jax.jvp(messages, (fields,), (sent,))[1]
        return gaps, jnp.stack([view[v].rows.power(gap) for (v, _), gap in gaps.items()]).sum()

    powers = lax.scan(advance, messages(fields), length=12)[1]
    return divide(powers[-1], powers[-5])
