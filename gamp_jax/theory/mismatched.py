"""State evolution by quadrature, for any row-wise rules on one teacher edge.

The estimate is described by its power q, its slope V, and the share of the truth's power that it
does not explain. The unknowns are logarithms of these. That of q is in units of the typical error,
since near exact recovery a change of q by that much is a large one.
"""

from dataclasses import replace
from typing import Any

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
from gamp_jax.factors.label_channels import AbstractFinite
from gamp_jax.theory.nodes import (
    log_ratio,
    log_ratio_bounds,
    mean_nodes,
    observation_nodes,
    resolvable_noise,
)
from gamp_jax.theory.settle import Settled, approach, settle_implicitly, spectral_radius

_LINEAR = 8
"""Up to this many units, the second unknown is about proportional to log q."""
_PATIENCE = 150
"""Newton's method crosses the whole range of three unknowns in fewer steps than this."""
_RUNAWAY = 5
"""With log(q / the truth's power) above this, an estimate that has not settled has run off."""


def is_one_scalar_edge(network: Network) -> bool:
    plain = all(m.ensemble.is_iid and m.spike is None for m in network.matrices.values())
    rowwise = all(rule.rowwise for rule in network.rules.values())
    is_scalar = not (network.columns or network.is_complex or network.weighted)
    return plain and rowwise and len(network.teacher) == len(network.edges) == 2 and is_scalar


class MismatchedMap(eqx.Module):
    network: Network
    sizes: dict[Vertex, Any]
    fineness: int = eqx.field(static=True, default=1)
    """How many times the usual nodes each variable gets."""

    @property
    def power(self) -> Array:
        mean, variance = self.network.teacher[0].law.moments()
        return mean**2 + variance

    @property
    def bounds(self) -> tuple[Array, Array]:
        low, high = log_ratio_bounds(self.power.dtype)
        lows, highs = [low, 5 * low, 2 * low], [high, -5 * low, -2 * low]
        return jnp.array(lows, self.power.dtype), jnp.array(highs, self.power.dtype)

    def start(self, informed: bool) -> Array:
        (first,) = self.network.first_messages.values()
        slope = jnp.log(jnp.where(first.slope > 0, first.slope, 1)).astype(self.power.dtype)
        point = jnp.array([-12.0, 0.0, -12.0] if informed else [3.0, -3.0, 0.0], slope.dtype)
        return point.at[2].add(slope)

    def log_power(self, point: Array) -> Array:
        """Return log(q / the truth's power) at `point`."""
        unit, most = _unit(point[0]), -log_ratio_bounds(point.dtype)[0]
        return jnp.clip(unit * jnp.sinh(point[1] / _LINEAR), -most, most)

    def blur(self, point: Array) -> Array:
        """Return the rounding error of a step close to exact recovery, and 0 elsewhere.

        It is infinite once the error is too small to follow any further.
        """
        precision = jnp.finfo(point.dtype).eps
        error = sigmoid(point[0]) + self.log_power(point) ** 2 / 4
        is_exact = jnp.log(error) < 0.8 * log_ratio_bounds(point.dtype)[0]
        blur = jnp.where(is_exact, jnp.inf, precision**0.7 / jnp.sqrt(error))
        return jnp.where(error < precision**0.575, blur, 0)

    def settle(self, informed: bool, damping: Array, tolerance: Array) -> tuple[Settled, Status]:
        """Find the fixed point, and say whether state evolution comes to rest there."""
        start, bounds = self.start(informed), self.bounds

        def update(point: Array) -> Array:
            return jnp.clip(self.update(point), *bounds)

        near, cycles = without_gradient(
            lambda: approach(update, start, damping, lambda point: self.blur(point) > 0)
        )
        start = jnp.where(cycles | jnp.any(jnp.isnan(near)), start, near)
        settled = settle_implicitly(
            self.update, start, *bounds, tolerance=tolerance, blur=self.blur, patience=_PATIENCE
        )
        return settled, self._status(settled, damping, cycles)

    def _status(self, settled: Settled, damping: Array, cycles: Array) -> Status:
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

    def chaos(self, view: dict[Vertex, At]) -> Array:
        """Return the factor by which a step multiplies the distance² between two close runs."""
        factor = jnp.ones_like(self.power)
        for edge, rule in self.network.rules.items():
            if rule.regularity == "jumps":
                return jnp.inf * factor
            at = view[edge[0]]
            gain = self.network.matrix(edge).variance * self.sizes[edge[0]]
            factor *= gain * at.mean(_with_slopes(rule, at)[1] ** 2)
        return factor

    def update(self, point: Array) -> Array:
        # Short strides: far from the fixed point, a threshold can silence the whole estimate.
        def stride(point: Array) -> Array:
            return point + 3 * jnp.tanh((self.sweep(point, fine=False)[0] - point) / 3)

        if any(rule.regularity == "jumps" for rule in self.network.rules.values()):
            return with_differenced_jacobian(stride, point)
        return stride(point)

    def sweep(self, point: Array, fine: bool) -> tuple[Array, dict[Vertex, At]]:
        """The next point and both vertices. `fine` resolves metrics that are step functions."""
        source, output = self.network.teacher
        forward, backward = (source.vertex, output.vertex), (output.vertex, source.vertex)
        gain, back_gain = (self.network.matrix(forward).variance * self.sizes[v] for v in forward)
        power, slope = self.power * jnp.exp(self.log_power(point)), jnp.exp(point[2])
        explained, unexplained = (gain * self.power * sigmoid(t) for t in (-point[0], point[0]))
        stretch = jnp.sqrt(gain * power / explained)

        # The output: z has mean `centre` given ω, which is a multiple of it.
        rule, channel = self.network.rules[backward], output.law
        splits = (4, 2) if rule.regularity == "smooth" else (4, 8)
        if isinstance(channel, AbstractFinite):
            splits = (512 if fine else 32, 1)
        centre, weights = mean_nodes(channel, explained, unexplained, splits[0] * self.fineness)
        y, chances = channel.outcomes(centre, unexplained, splits[1] * self.fineness)
        centre, y, weights = (
            x.ravel()
            for x in (jnp.broadcast_to(centre[:, None], y.shape), y, weights[:, None] * chances)
        )
        top = _at(source.vertex, stretch * centre, gain * slope, gain * power, weights, y)
        score, slopes = _with_slopes(rule, top)
        score_slope = top.mean(slopes)
        signal = top.mean(score * jnp.where(weights > 0, channel.score(y, centre, unexplained), 0))
        if rule.regularity != "smooth":  # Stein's identity has a continuous integrand.
            by_parts = (top.mean(score * centre) / explained - signal) / stretch
            score_slope = jnp.where(self.log_power(point) > -10, by_parts, score_slope)
        signal, variance = back_gain * signal, back_gain * top.mean(score**2)

        # The source: its field is `signal` times the truth, plus noise.
        rule, prior = self.network.rules[forward], source.law
        noise = resolvable_noise(signal * (signal / variance), self.power)
        coarse, finest = (2, 16) if rule.regularity == "smooth" else (32, 4096)
        split = (finest if fine else coarse) * self.fineness
        observed, weights, _ = observation_nodes(prior, noise, split)
        tilt = observed / noise, 1 / noise
        truth, doubt = prior.posterior(*tilt)
        bottom = _at(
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
        unexplained = bottom.mean((truth - fit * estimate) ** 2 + doubt)
        low, high = log_ratio_bounds(power.dtype)
        error = jnp.clip(log_ratio(unexplained, fit**2 * power), low, high)
        # The truth's power as these nodes see it, or their error would pass for a bias.
        size = jnp.clip(log_ratio(power, unexplained + fit**2 * power), low, -low) / _unit(error)
        new = [error, _LINEAR * jnp.arcsinh(size), log_ratio(slope, jnp.ones_like(slope))]

        # Metrics are quadratic in the truth, so two points a node represent its posterior.
        # An index and not a tile: see `compiled`.
        index = jnp.arange(2 * len(weights), dtype=jnp.int32) % len(weights)
        field, onsager = (signal * observed)[index], back_gain * score_slope
        bottom = _at(output.vertex, field, onsager, variance, weights[index], None)
        truths = jnp.concatenate([truth - safe_sqrt(doubt), truth + safe_sqrt(doubt)])
        view = {
            source.vertex: replace(bottom, message={output.vertex: estimate[index]}, truth=truths),
            output.vertex: replace(top, message={source.vertex: score}),
        }
        return jnp.stack(new), view


def _unit(error: Array) -> Array:
    """Return the scale of log q that matters at this log(unexplained / explained)."""
    return _LINEAR * jnp.sqrt(sigmoid(error) + jnp.finfo(error.dtype).eps ** 0.7)


def _at(
    neighbour: Vertex, x: Array, onsager: Array, variance: Array, weights: Array, data: Any
) -> At:
    rows = Rows(len(x), weights / weights.mean(), is_exact=True)
    return At.of_one(neighbour, x, onsager, variance, rows, data)


def _message(rule: Rule, at: At) -> Array:
    """By way of the engine, which marks any jump for the sake of gradients."""
    ((neighbour, x),) = at.x.items()

    def function(x: Array, marker: Array | None) -> Array:
        return rule.function(replace(at, x={neighbour: x}, marker=marker))

    variance, signs = at.variance[neighbour], probe_signs(jax.random.key(0), 0, x)
    return message_and_slope(function, rule, x, variance, at.rows, signs)[0]


def _with_slopes(rule: Rule, at: At) -> tuple[Array, Array]:
    primals = at.x, jnp.ones((), next(iter(at.x.values())).dtype)
    return jax.jvp(
        lambda x, marker: rule.function(replace(at, x=x, marker=marker)),
        primals,
        jax.tree.map(jnp.ones_like, primals),
    )
