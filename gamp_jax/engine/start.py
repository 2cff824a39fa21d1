"""The state from which a run begins, with the spectral start for symmetric problems."""

from dataclasses import replace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from gamp_jax.engine.draws import Draws
from gamp_jax.engine.instance import draw_start
from gamp_jax.engine.iteration import Field, Iteration, State
from gamp_jax.engine.loop import iterate
from gamp_jax.engine.network import Message, Spectral
from gamp_jax.engine.rules import Rule
from gamp_jax.engine.transports.limit import AbstractLimit
from gamp_jax.engine.vertex import At, reverse
from gamp_jax.numerics import divide, root

_SETTLED = 1e-2
"""The relative change of direction that ends the warm-up. The overlap's is about its square."""


def begin(iteration: Iteration, memory: Any, draws: Draws) -> tuple[State, Any]:
    """Return the state at step 0, and the transport's memory."""
    state = iteration.init(draw_start(iteration.network, draws), draws.key())
    spectral = iteration.network.spectral
    if spectral is None:
        return state, memory
    if isinstance(iteration.transport, AbstractLimit):
        return _settled_in_the_limit(iteration.transport, state, spectral), memory
    noise = draws.normals(spectral.edge[0], 1)[0]
    return _warm_up(iteration, _with_message(state, spectral, noise), memory, spectral)


def _warm_up(
    iteration: Iteration, state: State, memory: Any, spectral: Spectral
) -> tuple[State, Any]:
    """Run the linearised rules from noise, with no truth, until the direction settles."""
    rules = {
        edge: Rule(eqx.Partial(_linearised, rule), rule.rowwise, "smooth")
        for edge, rule in iteration.network.rules.items()
    }
    linear = Iteration(
        replace(iteration.network, rules=rules), iteration.instance, iteration.transport
    )
    rows = iteration.instance.rows[spectral.edge[0]]

    def normalise(state: State) -> State:
        new, old = state.message(spectral.edge), state.fields[spectral.edge].message
        scale = divide(1, root(rows.power(new)))
        change = root(rows.power(scale * new - old))
        return replace(_rescaled(state, scale), change=jax.lax.stop_gradient(change))

    active = spectral.power > 0
    progress, memory, _ = iterate(
        linear,
        state,
        memory,
        steps=spectral.steps,
        tolerance=_SETTLED,
        adjust=normalise,
        running=active,
    )
    settled = _rescaled(progress.state, jnp.where(active, root(spectral.power), 1))
    return replace(settled, step=state.step, change=state.change), memory


def _settled_in_the_limit(limit: AbstractLimit, state: State, spectral: Spectral) -> State:
    """The warm-up's fixed point: a message whose overlap with the truth equals its power."""
    vertex = spectral.edge[0]
    truth = limit.instance.truth[vertex]
    share = divide(spectral.power, limit.instance.rows[vertex].power(truth))
    # At a fixed point, the message's noise is that of the variable which comes back.
    noise = limit.noise[reverse(spectral.edge)][0]
    message = share * truth + root(spectral.power * (1 - share)) * noise
    return _with_message(state, spectral, message)


def _linearised(rule: Rule, at: At) -> Array:
    """The rule's linear part at the point where the fields carry no information."""
    zeros, no_variance = jax.tree.map(jnp.zeros_like, (at.x, at.variance))
    around_zero = replace(at, variance=no_variance, marker=None)
    return jax.jvp(lambda x: rule.function(replace(around_zero, x=x)), (zeros,), (at.x,))[1]


def _with_message(state: State, spectral: Spectral, value: Array) -> State:
    plain = state.pending[spectral.edge]
    message = Message(jnp.where(spectral.power > 0, value, plain.value), plain.slope)
    return replace(state, pending=state.pending | {spectral.edge: message})


def _rescaled(state: State, scale: Array) -> State:
    """Scale each variable with the message that produced it, so Onsager terms stay exact."""
    fields = {
        edge: Field(scale * f.x, f.onsager, scale**2 * f.variance, f.change, scale * f.message)
        for edge, f in state.fields.items()
    }
    pending = {edge: Message(scale * m.value, m.slope) for edge, m in state.pending.items()}
    return replace(state, fields=fields, pending=pending)
