"""This module computes state evolution by quadrature for a scalar GLM with any row-wise student.

Three numbers describe the estimate: its power q, its mean derivative V, and the part of the truth's
power that its best multiple leaves unexplained. The map acts on a "point" with the entries

    0: log(unexplained power / explained power),
    1: log(q / the truth's power), in the units of `_power_unit` and compressed by arcsinh,
    2: log V.

The unit of entry 1 follows the typical error, since near exact recovery a change of q by that much
is a large one.
"""

from dataclasses import replace

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.nn import sigmoid
from jaxtyping import Array

from gamp_jax._utils.numerics import divide, safe_sqrt
from gamp_jax.autodiff.discontinuities import with_differenced_jacobian, without_gradient
from gamp_jax.engine.network import Network
from gamp_jax.engine.onsager import message_and_slope, probe_signs
from gamp_jax.engine.rules import Rule
from gamp_jax.engine.status import Status
from gamp_jax.engine.vertex import At, Rows, Vertex
from gamp_jax.ranges import Ratio
from gamp_jax.theory.ensembles import is_plain_iid
from gamp_jax.theory.newton import (
    NewtonResult,
    implicit_fixed_point,
    iterate_plainly,
    spectral_radius,
)
from gamp_jax.theory.nodes import (
    log_ratio,
    log_ratio_bounds,
    mean_nodes,
    observation_nodes,
    resolvable_noise,
)

_LINEAR = 8
"""Up to this size, entry 1 of a point is about proportional to log q."""
_PATIENCE = 150
"""Newton's method crosses the whole range of three unknowns in fewer steps than this."""
_RUNAWAY = 5
"""With log(q / the truth's power) above this, an estimate that has not settled has run off."""


def is_one_scalar_edge(network: Network) -> bool:
    """Return whether a `MismatchedMap` can describe the network.

    That needs one signal and one output, both real scalars with row-wise rules and no weights,
    joined by a matrix with iid entries and no spike.
    """
    plain = all(is_plain_iid(m.ensemble) and m.spike is None for m in network.matrices.values())
    rowwise = all(rule.rowwise for rule in network.rules.values())
    is_scalar = not (network.columns or network.is_complex or network.weighted)
    return plain and rowwise and len(network.teacher) == len(network.edges) == 2 and is_scalar


class MismatchedMap(eqx.Module):
    """A `MismatchedMap` is one step of a scalar GLM's state evolution, from point to point."""

    network: Network
    sizes: dict[Vertex, Ratio]
    """Each vertex has this dimension, as a multiple of the problem's size."""
    fineness: int = eqx.field(static=True, default=1)
    """Each variable gets this many times the usual number of quadrature nodes."""

    @property
    def power(self) -> Array:
        """Return the power E[x²] of the true signal."""
        mean, variance = self.network.teacher[0].law.moments()
        return mean**2 + variance

    @property
    def bounds(self) -> tuple[Array, Array]:
        """Return the least and the greatest value of each entry of a point."""
        low, high = log_ratio_bounds(self.power.dtype)
        lows, highs = [low, 5 * low, 2 * low], [high, -5 * low, -2 * low]
        return jnp.array(lows, self.power.dtype), jnp.array(highs, self.power.dtype)

    def start(self, informed: bool) -> Array:
        """Return the first point: close to the truth if `informed`, and otherwise far from it."""
        (first,) = self.network.first_messages.values()
        slope = jnp.log(jnp.where(first.slope > 0, first.slope, 1)).astype(self.power.dtype)
        point = jnp.array([-12.0, 0.0, -12.0] if informed else [3.0, -3.0, 0.0], slope.dtype)
        return point.at[2].add(slope)

    def log_power(self, point: Array) -> Array:
        """Return log(q / the truth's power) at `point`."""
        unit, most = _power_unit(point[0]), -log_ratio_bounds(point.dtype)[0]
        return jnp.clip(unit * jnp.sinh(point[1] / _LINEAR), -most, most)

    def rounding_error(self, point: Array) -> Array:
        """Return the rounding error of a step close to exact recovery, and 0 elsewhere.

        It is infinite once the estimate's error is too small to follow any further.
        """
        precision = jnp.finfo(point.dtype).eps
        error = sigmoid(point[0]) + self.log_power(point) ** 2 / 4
        is_exact = jnp.log(error) < 0.8 * log_ratio_bounds(point.dtype)[0]
        rounding = jnp.where(is_exact, jnp.inf, precision**0.7 / jnp.sqrt(error))
        return jnp.where(error < precision**0.575, rounding, 0)

    def fixed_point(
        self, informed: bool, damping: Array, tolerance: Array
    ) -> tuple[NewtonResult, Status]:
        """Return the fixed point, and a status that says whether state evolution comes to rest
        there.

        Plain iteration with this `damping` picks the basin, and Newton's method finishes.
        """
        start, bounds = self.start(informed), self.bounds

        def update(point: Array) -> Array:
            return jnp.clip(self.update(point), *bounds)

        near, cycles = without_gradient(
            lambda: iterate_plainly(
                update, start, damping, lambda point: self.rounding_error(point) > 0
            )
        )
        start = jnp.where(cycles | jnp.any(jnp.isnan(near)), start, near)
        settled = implicit_fixed_point(
            self.update,
            start,
            *bounds,
            tolerance=tolerance,
            rounding_error=self.rounding_error,
            patience=_PATIENCE,
        )
        return settled, self._status(settled, damping, cycles)

    def _status(self, settled: NewtonResult, damping: Array, cycles: Array) -> Status:
        """Return the status of a search, from the point at which it ended and the Jacobian there.

        `cycles` says whether plain iteration was caught in a cycle, which makes the point
        `unstable`.
        """
        point, precision = settled.point, jnp.finfo(settled.point.dtype).eps
        # A drift that only slows down, as when V grows by 1 a step, ends where rounding hides it.
        is_stable = spectral_radius(settled.jacobian, damping) < 1 - 30 * precision ** (2 / 3)
        is_stable &= point[2] < self.bounds[1][2] - 1e-3
        most = jnp.where(is_stable, -log_ratio_bounds(point.dtype)[0] - 1e-3, _RUNAWAY)
        is_neutral = spectral_radius(settled.jacobian, 0 * damping) < 1 + precision ** (1 / 3)
        runs_off = (self.log_power(point) > most) & (is_neutral | ~settled.converged)
        status = Status.where(is_stable & ~cycles, Status.converged, Status.unstable)
        status = Status.where(settled.converged, status, Status.out_of_steps)
        return Status.where(runs_off | ~jnp.all(jnp.isfinite(point)), Status.diverged, status)

    def separation_rate(self, view: dict[Vertex, At]) -> Array:
        """Return the factor by which a step multiplies the squared distance between two close runs.

        It is the product of gain · E[f′²] over both rules f, at the vertices in `view`. Above 1 the
        iteration is chaotic. It is infinite if a rule is discontinuous.
        """
        factor = jnp.ones_like(self.power)
        for edge, rule in self.network.rules.items():
            if rule.regularity == "jumps":
                return jnp.inf * factor
            at = view[edge[0]]
            gain = self.network.matrix(edge).variance * self.sizes[edge[0]]
            factor *= gain * at.mean(_with_slopes(rule, at)[1] ** 2)
        return factor

    def update(self, point: Array) -> Array:
        """Return the point after one step from `point`, with each entry's move limited to 3."""

        # Steps are short, since far from the end a threshold can silence the whole estimate.
        def short_step(point: Array) -> Array:
            return point + 3 * jnp.tanh((self.step(point, fine=False)[0] - point) / 3)

        if any(rule.regularity == "jumps" for rule in self.network.rules.values()):
            return with_differenced_jacobian(short_step, point)
        return short_step(point)

    def step(self, point: Array, fine: bool) -> tuple[Array, dict[Vertex, At]]:
        """Return the point after one step of state evolution, and what arrived at both vertices.

        With `fine` the quadrature has enough nodes to resolve metrics that are step functions.
        """
        source, output = self.network.teacher
        forward, backward = (source.vertex, output.vertex), (output.vertex, source.vertex)
        gain, back_gain = (self.network.matrix(forward).variance * self.sizes[v] for v in forward)
        power, slope = self.power * jnp.exp(self.log_power(point)), jnp.exp(point[2])
        explained, unexplained = (gain * self.power * sigmoid(t) for t in (-point[0], point[0]))
        dilation = jnp.sqrt(gain * power / explained)

        # The output: z has mean `centre` given ω, which is a multiple of it.
        rule, channel = self.network.rules[backward], output.law
        splits = (4, 2) if rule.regularity == "smooth" else (4, 8)
        if channel.has_finite_outcomes:
            splits = (512 if fine else 32, 1)
        centre, weights = mean_nodes(channel, explained, unexplained, splits[0] * self.fineness)
        y, chances = channel.outcomes(centre, unexplained, splits[1] * self.fineness)
        centre, y, weights = (
            x.ravel()
            for x in (jnp.broadcast_to(centre[:, None], y.shape), y, weights[:, None] * chances)
        )
        top = _vertex_at(source.vertex, dilation * centre, gain * slope, gain * power, weights, y)
        score, slopes = _with_slopes(rule, top)
        score_slope = top.mean(slopes)
        signal = top.mean(score * jnp.where(weights > 0, channel.score(y, centre, unexplained), 0))
        if rule.regularity != "smooth":  # Stein's identity has a continuous integrand.
            by_parts = (top.mean(score * centre) / explained - signal) / dilation
            score_slope = jnp.where(self.log_power(point) > -10, by_parts, score_slope)
        signal, variance = back_gain * signal, back_gain * top.mean(score**2)

        # The source: its field is `signal` times the truth, plus noise.
        rule, prior = self.network.rules[forward], source.law
        noise = resolvable_noise(signal * (signal / variance), self.power)
        usual, finest = (2, 16) if rule.regularity == "smooth" else (32, 4096)
        split = (finest if fine else usual) * self.fineness
        observed, weights, _ = observation_nodes(prior, noise, split)
        tilt = observed / noise, 1 / noise
        truth, posterior_variance = prior.posterior(*tilt)
        bottom = _vertex_at(
            output.vertex, signal * observed, back_gain * score_slope, variance, weights, None
        )
        if rule.regularity == "smooth":
            estimate, slopes = _with_slopes(rule, bottom)
            slope = bottom.mean(slopes)
        else:
            estimate = _message(rule, bottom)
            slope = bottom.mean(estimate * prior.residual(*tilt)) / signal
        power = bottom.mean(estimate**2)
        fit = divide(bottom.mean(estimate * truth), power)
        unexplained = bottom.mean((truth - fit * estimate) ** 2 + posterior_variance)
        low, high = log_ratio_bounds(power.dtype)
        error = jnp.clip(log_ratio(unexplained, fit**2 * power), low, high)
        # The truth's power as these nodes see it, or their error would pass for a bias.
        size = jnp.clip(log_ratio(power, unexplained + fit**2 * power), low, -low) / _power_unit(
            error
        )
        new = [error, _LINEAR * jnp.arcsinh(size), log_ratio(slope, jnp.ones_like(slope))]

        # Metrics are quadratic in the truth, so two points a node represent its posterior.
        # An index and not a tile: see `compiled`.
        index = jnp.arange(2 * len(weights), dtype=jnp.int32) % len(weights)
        field, onsager = (signal * observed)[index], back_gain * score_slope
        bottom = _vertex_at(output.vertex, field, onsager, variance, weights[index], None)
        truths = jnp.concatenate(
            [truth - safe_sqrt(posterior_variance), truth + safe_sqrt(posterior_variance)]
        )
        view = {
            source.vertex: replace(bottom, message={output.vertex: estimate[index]}, truth=truths),
            output.vertex: replace(top, message={source.vertex: score}),
        }
        return jnp.stack(new), view


def _power_unit(error: Array) -> Array:
    """Return the size of a change of log q that matters, if entry 0 of the point is `error`."""
    return _LINEAR * jnp.sqrt(sigmoid(error) + jnp.finfo(error.dtype).eps ** 0.7)


def _vertex_at(
    neighbour: Vertex, x: Array, onsager: Array, variance: Array, weights: Array, data: Array | None
) -> At:
    """Return what a rule sees at a vertex whose rows are quadrature nodes with these `weights`."""
    rows = Rows(len(x), weights / weights.mean(), is_exact=True)
    return At.of_one(neighbour, x, onsager, variance, rows, data)


def _message(rule: Rule, at: At) -> Array:
    """Return the rule's message at the vertex `at`.

    It is computed by the engine, which marks any discontinuity for the sake of gradients.
    """
    ((neighbour, x),) = at.x.items()

    def function(x: Array, marker: Array | None) -> Array:
        return rule.function(replace(at, x={neighbour: x}, marker=marker))

    variance, signs = at.variance[neighbour], probe_signs(jax.random.key(0), 0, x)
    return message_and_slope(function, rule, x, variance, at.rows, signs)[0]


def _with_slopes(rule: Rule, at: At) -> tuple[Array, Array]:
    """Return a row-wise rule's message at the vertex `at`, and its derivative in each row."""
    primals = at.x, jnp.ones((), next(iter(at.x.values())).dtype)
    return jax.jvp(
        lambda x, marker: rule.function(replace(at, x=x, marker=marker)),
        primals,
        jax.tree.map(jnp.ones_like, primals),
    )
