"""One step of the AMP iteration, which is the same for every transport.

    m_e = f_e(variables at the source of e)
    b_e = gain_e · mean(∂f_e/∂x_ē)
    x_e = A_e m_e − b_e · (the message that produced x_ē)

Here ē is the reverse of the edge e. `onsager.py` computes the derivative, b and the term that is
subtracted. Each edge's ensemble may put another correction in their place.

Because the Onsager term uses the message behind the variable that the rule read, every order of
updates is valid, and so is damping a variable together with that message.
"""

from dataclasses import replace

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree

from gamp_jax._utils import checks
from gamp_jax._utils.numerics import contract, divide
from gamp_jax.engine.damping import Damping, OscillationDetector
from gamp_jax.engine.ensemble import Outgoing
from gamp_jax.engine.instance import Instance
from gamp_jax.engine.network import Message, Network
from gamp_jax.engine.onsager import message_and_slope, probe_signs
from gamp_jax.engine.rules import reads
from gamp_jax.engine.transport import AbstractTransport
from gamp_jax.engine.vertex import At, Edge, Vertex, reverse


class Field(eqx.Module):
    """A `Field` holds what last arrived on one edge."""

    x: Array
    """The variable x has the rows of the edge's target."""
    onsager: Array
    """The Onsager term that was subtracted to make `x` had this coefficient b."""
    variance: Array
    """The noise in `x` has this variance κ. With a structure, κ and b have one entry a term."""
    change: Float[Array, ""]
    """The last update of `x` had this mean square."""
    message: Array
    """This message produced `x`."""


class State(eqx.Module):
    """A `State` holds all that changes from step to step, apart from the transport's memory."""

    fields: dict[Edge, Field]
    """Each edge has its latest field here."""
    pending: dict[Edge, Message]
    """The next step sends these messages first."""
    step: Int[Array, ""]
    """This many steps have been taken."""
    key: Array
    """The keys of the rules and the signs of the probes derive from this key and the step."""
    change: Float[Array, ""]
    """This is the largest relative change, in root mean square, of a message that must settle."""
    detector: OscillationDetector | None = None
    """The detector watches the first estimate for oscillation, if the network has an estimate."""

    def message(self, edge: Edge) -> Array:
        """Return the latest message on `edge`, whether or not it has been sent yet."""
        return self.pending[edge].value if edge in self.pending else self.fields[edge].message


class Iteration(eqx.Module):
    """An `Iteration` takes AMP steps. It holds all that stays the same during a run."""

    network: Network
    instance: Instance
    transport: AbstractTransport
    damping: Damping = eqx.field(default_factory=Damping)

    def init(self, start: dict[Edge, Array], key: Array) -> State:
        """Return the state at step 0, given the first variable x⁰ of each edge in `start`.

        No message produced x⁰, so its Onsager coefficient is 0. The first messages come from
        `network.first_messages`, or else from the rules.
        """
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

    def step(self, state: State, memory: PyTree) -> tuple[State, PyTree]:
        """Update every edge once, and return the new state and the transport's new memory.

        The step ends by evaluating the messages that the next step sends first.
        """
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
        """Return every vertex as metrics and records see it, with its messages and its truth."""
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
        """Say whether all rules ignore `at.step`, `at.key` and `at.change`.

        If a rule reads one of them, a run that has paused may still move again.
        """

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
        """Return what has arrived at `vertex`, as its rules see it but with no key."""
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
        """Apply the rule of `edge`, and return its message with the slope for the Onsager term.

        A message of the wrong shape raises a `ValueError` that names the edge.
        """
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
        slope = jnp.where(jnp.isnan(slope) & jnp.all(variance == 0), 0, slope)
        outgoing = self._outgoing(state, edge, value, slope)
        value = self.network.matrix(edge).ensemble.corrected_message(outgoing)
        checks.shape(f"The corrected_message of edge {edge}", value, like.shape)
        return Message(value, slope)

    def _outgoing(self, state: State, edge: Edge, message: Array, slope: Array) -> Outgoing:
        """Return all that the ensemble of `edge` needs to correct a message with this slope."""
        read, structure = state.fields[reverse(edge)], self.transport.structures.get(edge)
        gain = self.transport.gains[edge]
        return Outgoing(message, slope, gain, structure, read.x, read.onsager, read.message)

    def _send(
        self, state: State, memory: PyTree, edge: Edge, message: Message
    ) -> tuple[Field, PyTree]:
        """Send `message` across `edge`. Return the field that arrives, and the new memory.

        The field's variable is A m less the Onsager term, and is damped together with m and b.
        """
        old, gain = state.fields[edge], self.transport.gains[edge]
        value = self.instance.rows[edge[0]].masked(message.value)
        outgoing = self._outgoing(state, edge, value, message.slope)
        both = self.network.matrix(edge).ensemble.onsager_term(outgoing)
        checks.instance(f"The onsager_term of edge {edge}", both, tuple, "a term and a coefficient")
        term, onsager = both
        checks.shape(f"The Onsager term of edge {edge}", term, old.x.shape)
        checks.shape(f"The Onsager coefficient of edge {edge}", onsager, old.onsager.shape)
        x, memory = self.transport.send(memory, edge, value, term)
        if (kept := self.damping.kept(state.step, state.detector)) is not None:
            x, onsager, value = jax.tree.map(
                lambda new, old: new + kept * (old - new),
                (x, onsager, value),
                (old.x, old.onsager, old.message),
            )
        source, target = (self.instance.rows[vertex] for vertex in edge)
        if (structure := outgoing.structure) is None:
            power = source.gram(value, value)
        else:
            power = jax.vmap(source.gram, (None, 0))(value, structure.source.spread(value))
        return Field(x, onsager, gain * power.real, target.power(x - old.x), value), memory
