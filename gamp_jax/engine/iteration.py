"""One step of the iteration, the same for every transport.

    m_e = f_e(variables at the source of e)
    b_e = gain_e · mean(∂f_e/∂x_ē)
    x_e = A_e m_e − b_e · (the message that produced x_ē)

Because the Onsager term uses the message behind the variable that the rule read, every order of
updates is valid, and so is damping a variable together with that message.
"""

from dataclasses import replace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from gamp_jax._utils import checks
from gamp_jax._utils.numerics import contract, divide
from gamp_jax.engine.damping import Damping, OscillationDetector
from gamp_jax.engine.instance import Instance
from gamp_jax.engine.network import Message, Network
from gamp_jax.engine.onsager import message_and_slope, probe_signs
from gamp_jax.engine.rules import reads
from gamp_jax.engine.structure import Structure
from gamp_jax.engine.transport import AbstractTransport
from gamp_jax.engine.vertex import At, Edge, Vertex, reverse


class Field(eqx.Module):
    """What has arrived on an edge; `At` explains the first four."""

    x: Array
    onsager: Array
    variance: Array
    change: Float[Array, ""]
    message: Array
    """The message that produced `x`."""


class State(eqx.Module):
    fields: dict[Edge, Field]
    pending: dict[Edge, Message]
    """The messages that the next step sends first."""
    step: Int[Array, ""]
    key: Array
    change: Float[Array, ""]
    """The largest relative change, in root mean square, of a message that must settle."""
    detector: OscillationDetector | None = None

    def message(self, edge: Edge) -> Array:
        """The latest message on `edge`."""
        return self.pending[edge].value if edge in self.pending else self.fields[edge].message


class Iteration(eqx.Module):
    """A network, an instance and a transport: all that stays the same during a run."""

    network: Network
    instance: Instance
    transport: AbstractTransport
    damping: Damping = eqx.field(default_factory=Damping)

    def init(self, start: dict[Edge, Array], key: Array) -> State:
        network, fields = self.network, {}
        for edge, x in start.items():
            shape, terms = network.row_shape(edge), ()
            variance = self.instance.rows[edge[1]].gram(x, x).real
            if structure := self.transport.structures.get(edge):
                terms = (structure.source.terms,)
                variance = jax.lax.broadcast(variance / structure.target.levels().sum(), terms)
            fields[edge] = Field(
                x=x,
                onsager=jnp.zeros(terms + network.row_shape(reverse(edge)) + shape, variance.dtype),
                variance=variance,
                change=self.instance.rows[edge[1]].power(x),
                message=jnp.zeros((self.instance.rows[edge[0]].count, *shape), x.dtype),
            )
        dtype = fields[network.edges[0]].variance.dtype
        state = State(fields, {}, jnp.zeros((), jnp.int32), key, jnp.full((), jnp.inf, dtype))
        pending = {}
        for edge in network.phases[0]:
            if first := network.first_messages.get(edge):
                like = fields[edge]
                value = jnp.broadcast_to(jnp.asarray(first.value, like.x.dtype), like.message.shape)
                slope = jnp.asarray(first.slope, dtype)
                if structure := self.transport.structures.get(edge):
                    slope = contract(structure.source.levels(), slope, 0)
                pending[edge] = Message(value, slope)
            else:
                pending[edge] = self._evaluate(state, edge)
        detector = (
            OscillationDetector.start(fields[network.estimates[0]].message)
            if network.estimates
            else None
        )
        return replace(state, pending=pending, detector=detector)

    def step(self, state: State, memory: Any) -> tuple[State, Any]:
        """Update every edge once, and evaluate the messages that the next step sends first."""
        phases, messages, changes = self.network.phases, state.pending, []
        for index in range(1, len(phases) + 1):
            fields = dict(state.fields)
            for edge, message in messages.items():
                fields[edge], memory = self._send(state, memory, edge, message)
            state = replace(state, fields=fields, step=state.step + index // len(phases))
            messages = {edge: self._evaluate(state, edge) for edge in phases[index % len(phases)]}
            for edge, message in messages.items():
                if edge in (self.network.estimates or self.network.edges):
                    rows, old = self.instance.rows[edge[0]], fields[edge].message
                    moved = rows.power(message.value - old)
                    changes.append(divide(moved, moved + rows.power(message.value)))
                    if (
                        self.damping.adaptive
                        and state.detector
                        and edge == self.network.estimates[0]
                    ):
                        state = replace(
                            state, detector=state.detector.see(message.value - old, rows)
                        )
        change = jnp.sqrt(jax.lax.stop_gradient(jnp.max(jnp.stack(changes))))
        return replace(state, pending=messages, change=change), memory

    def view(self, state: State) -> dict[Vertex, At]:
        """Every vertex as a record sees it, with its messages and its truth."""
        return {
            vertex: replace(
                self._at(state, vertex),
                message={w: state.message((v, w)) for v, w in self.network.edges if v == vertex},
                slope={w: m.slope for (v, w), m in state.pending.items() if v == vertex},
                truth=self.instance.truth.get(vertex),
            )
            for vertex in self.network.vertices
        }

    def is_autonomous(self, state: State) -> bool:
        """Whether no rule reads the step, a key or a change. If one does, a pause is no end."""

        def messages(step: Array, key: Array, changes: dict[Edge, Array]) -> list[Array]:
            fields = {e: replace(field, change=changes[e]) for e, field in state.fields.items()}
            probed = replace(state, step=step, fields=fields)
            return [
                rule.function(replace(self._at(probed, source), key=key))
                for (source, _), rule in self.network.rules.items()
            ]

        return not reads(
            messages, state.step, state.key, {e: f.change for e, f in state.fields.items()}
        )

    def _at(self, state: State, vertex: Vertex) -> At:
        arrived = {source: f for (source, target), f in state.fields.items() if target == vertex}
        rows = self.instance.rows[vertex]

        def local(source: Vertex, coefficient: Array) -> Array:
            structure = self.transport.structures.get((source, vertex))
            return structure.target.localise(coefficient, rows.count) if structure else coefficient

        return At(
            x={source: field.x for source, field in arrived.items()},
            onsager={source: local(source, field.onsager) for source, field in arrived.items()},
            variance={source: local(source, field.variance) for source, field in arrived.items()},
            change={source: field.change for source, field in arrived.items()},
            step=state.step,
            data=self.instance.data.get(vertex),
            rows=rows,
        )

    def _evaluate(self, state: State, edge: Edge) -> Message:
        source, target = edge
        rule, edges = self.network.rules[edge], self.network.edges
        step = state.step if self.transport.has_history else 0
        draw = step * len(edges) + edges.index(edge)
        at = replace(self._at(state, source), key=jax.random.fold_in(state.key, draw))
        like = state.fields[edge].message

        def function(x: Array, marker: Array | None) -> Array:
            try:
                message = rule.function(replace(at, x=at.x | {target: x}, marker=marker))
            except Exception as error:
                error.add_note(f"In the rule of edge {edge}, whose neighbours are {list(at.x)}.")
                raise
            name = f"The message of edge {edge}"
            message = (checks.numeric_array if self.network.is_complex else checks.real_array)(
                name, message
            )
            checks.shape(name, message, like.shape)
            return jnp.asarray(message, like.dtype)

        read, structure = state.fields[reverse(edge)], self.transport.structures.get(edge)
        side, variance = structure and structure.source, read.variance
        if side is not None:
            variance = contract(self.transport.structures[reverse(edge)].target.levels(), variance)
        signs = probe_signs(state.key, draw, read.x)
        value, slope = message_and_slope(function, rule, read.x, variance, at.rows, signs, side)
        # At a zero start the slope may not exist, as for a norm. It multiplies no message yet.
        return Message(value, jnp.where(jnp.isnan(slope) & jnp.all(variance == 0), 0, slope))

    def _send(self, state: State, memory: Any, edge: Edge, message: Message) -> tuple[Field, Any]:
        old, gain = state.fields[edge], self.transport.gains[edge]
        value = self.instance.rows[edge[0]].masked(message.value)
        onsager, structure = gain * message.slope, self.transport.structures.get(edge)
        echo = onsager_term(state.fields[reverse(edge)].message, onsager, structure)
        x, memory = self.transport.send(memory, edge, value, echo)
        if (kept := self.damping.kept(state.step, state.detector)) is not None:
            x, onsager, value = jax.tree.map(
                lambda new, old: new + kept * (old - new),
                (x, onsager, value),
                (old.x, old.onsager, old.message),
            )
        source, target = (self.instance.rows[vertex] for vertex in edge)
        if structure is None:
            power = source.gram(value, value)
        else:
            power = jax.vmap(source.gram, (None, 0))(value, structure.source.spread(value))
        return Field(x, onsager, gain * power.real, target.power(x - old.x), value), memory


def onsager_term(echoed: Array, coefficient: Array, structure: Structure | None) -> Array:
    if structure is None:
        return contract(echoed, coefficient, echoed.ndim - 1)
    return structure.target.combine(jax.vmap(lambda b: onsager_term(echoed, b, None))(coefficient))
