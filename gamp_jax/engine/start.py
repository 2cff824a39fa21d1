"""`begin` makes the state at step 0: a plain start, a warm start, or a spectral start."""

from dataclasses import replace
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from gamp_jax._utils.numerics import contract, divide, matrix_root, safe_sqrt
from gamp_jax.engine.draws import Draws
from gamp_jax.engine.instance import draw_start
from gamp_jax.engine.iteration import Field, Iteration, State
from gamp_jax.engine.loop import iterate
from gamp_jax.engine.network import Message, Spectral
from gamp_jax.engine.rules import Rule
from gamp_jax.engine.vertex import At, Rows, reverse

_SETTLED = 1e-2
"""The warm-up ends when its direction changes by less than this share in a step. The overlap with
the truth then changes by about the square of this."""
_SETTLED_IN_THE_LIMIT = 1e-5
"""This takes the place of `_SETTLED` in state evolution."""
_DRIFT = 1e-3
"""A step shrinks what is unsettled by some share. A change below this fraction of that share, if it
has stopped falling, is rounding error or a slow turn among equal columns, and ends the warm-up."""
_NUDGE = 1e-2
"""A nudge adds noise to the first message, with this share of the prior's deviation."""


class WarmMessage(NamedTuple):
    """A `WarmMessage` is a warm start for a network whose step begins with a single edge."""

    value: Array
    """This is the first message on that edge."""
    slope: Array | None
    """This is the message's slope. None keeps the slope of the usual first message."""
    answer: Array | None
    """This message on the reverse edge led to `value`, and enters its Onsager term. None means
    0."""


def begin(
    iteration: Iteration, memory: PyTree, draws: Draws, warm: WarmMessage | None = None
) -> tuple[State, PyTree]:
    """Return the state at step 0, and the transport's memory.

    A `warm` start replaces the first message. Otherwise, if symmetry makes the usual start a fixed
    point, a warm-up finds the direction in which to leave it, as `network.spectral` describes.
    """
    network, transport = iteration.network, iteration.transport
    state = iteration.init(draw_start(network, draws), draws.key())
    if warm is not None:
        ((edge, usual),) = state.pending.items()
        first = Message(warm.value, usual.slope if warm.slope is None else warm.slope)
        back = state.fields[reverse(edge)]
        back = back if warm.answer is None else replace(back, message=warm.answer)
        fields = state.fields | {reverse(edge): back}
        return replace(state, fields=fields, pending={edge: first}), memory
    if (spectral := network.spectral) is None:
        return state, memory
    edge, plain = spectral.edge, state.pending[spectral.edge]
    seed = draws.noise(edge[0], network.column_count(edge)).T.reshape(plain.value.shape)
    if transport.is_limit:
        # At finite size noise has a small overlap with the truth, which here must be put in.
        seed += (iteration.instance.truth[edge[0]] - plain.value) / safe_sqrt(spectral.variance)
    nudged = (
        plain.value + jnp.where(spectral.nudged, _NUDGE * safe_sqrt(spectral.variance), 0) * seed
    )
    first = Message(jnp.where(spectral.active, seed, nudged), plain.slope)
    state = replace(state, pending=state.pending | {edge: first})
    limits = (spectral.steps, _SETTLED)
    if transport.is_limit:  # Steps are cheap there, and the direction must be more exact.
        limits = (4 * spectral.steps, _SETTLED_IN_THE_LIMIT)
    quick, warmed = transport.for_warm_up(network, memory)
    state, warmed = _warm_up(replace(iteration, transport=quick), state, warmed, spectral, *limits)
    return state, transport.after_warm_up(memory, warmed)


def _warm_up(
    iteration: Iteration,
    state: State,
    memory: PyTree,
    spectral: Spectral,
    steps: int,
    tolerance: float,
) -> tuple[State, PyTree]:
    """Find the spectral start by power iteration, and return it with the transport's memory.

    The linearised rules run, with the message renormalised after each step, until its direction
    changes by less than `tolerance` or `steps` have passed. The result then gets its sign and
    scale.
    """
    network, edge = iteration.network, spectral.edge
    rules = {
        edge: Rule(eqx.Partial(_linearised, rule), rule.rowwise, "smooth")
        for edge, rule in network.rules.items()
    }
    linear = Iteration(
        replace(network, rules=rules, estimates=()), iteration.instance, iteration.transport
    )
    rows, columns = iteration.instance.rows[edge[0]], network.column_count(edge)

    def decay(state: State) -> Array:
        return safe_sqrt(rows.power(state.fields[edge].message) / columns) ** (
            1 / len(network.phases)
        )

    def normalise(state: State, last: State) -> State:
        old = state.fields[edge].message
        state = _rescaled(state, _whitener(state.message(edge), rows))
        change = jax.lax.stop_gradient(safe_sqrt(rows.power(state.message(edge) - old) / columns))
        drifts = (change < _DRIFT * (1 - decay(state))) & (change > 0.999 * last.change)
        return replace(state, change=jnp.where(drifts, jnp.minimum(change, tolerance / 2), change))

    progress, memory, _ = iterate(
        linear,
        state,
        memory,
        steps=steps,
        tolerance=tolerance,
        adjust=normalise,
        running=spectral.active,
    )
    settled = progress.state
    # On one loop, an overlap that grows γ-fold a step settles at a squared cosine of 1 − 1/γ, so
    # this is the Bayes-optimal scale. On longer cycles it is a fair one. With no growth it is 0.
    scale = _sign(iteration, settled, spectral) * safe_sqrt(
        spectral.variance * (1 - decay(settled))
    )
    settled = _rescaled(settled, jnp.where(spectral.active, scale, 1))
    return replace(settled, step=state.step, change=state.change), memory


def _sign(iteration: Iteration, state: State, spectral: Spectral) -> Array:
    """Return the sign, ±1, under which the messages' odd moments best match those of the priors."""
    evidence = jnp.zeros_like(spectral.variance)
    for edge, (mean, skewness) in spectral.odd_moments.items():
        rows, message = iteration.instance.rows[edge[0]], state.message(edge)
        unit = message * divide(1, safe_sqrt(jnp.mean(rows.mean(message**2))))
        evidence += jnp.sum(rows.mean(mean * unit + skewness * (unit**3 - 3 * unit) / 6))
    return jnp.where(evidence < 0, -1, jnp.ones_like(evidence))


def _linearised(rule: Rule, at: At) -> Array:
    """Apply to `at.x` the rule's linear part at x = 0, where the fields carry no information."""
    zeros, no_variance, still = jax.tree.map(jnp.zeros_like, (at.x, at.variance, at.change))
    around_zero = replace(at, variance=no_variance, change=still, marker=None)
    return jax.jvp(lambda x: rule.function(replace(around_zero, x=x)), (zeros,), (at.x,))[1]


def _whitener(message: Array, rows: Rows) -> Array:
    """Return the number, or symmetric q×q matrix, that makes `message`'s columns orthonormal."""
    gram = rows.gram(message, message).real
    if message.ndim == 1:
        return divide(1, safe_sqrt(gram))
    return jnp.linalg.pinv(matrix_root(gram), hermitian=True)


def _rescaled(state: State, scale: Array) -> State:
    """Return `state` with every variable and message multiplied by `scale`, a number or q×q.

    A variable is scaled with the message that produced it, so Onsager terms stay exact.
    """

    def times(x: Array) -> Array:
        return contract(x, scale, min(scale.ndim, 1))

    fields = {
        edge: Field(times(f.x), f.onsager, times(times(f.variance).T).T, f.change, times(f.message))
        for edge, f in state.fields.items()
    }
    pending = {edge: Message(times(m.value), m.slope) for edge, m in state.pending.items()}
    return replace(state, fields=fields, pending=pending)
