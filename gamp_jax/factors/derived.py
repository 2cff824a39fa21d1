"""Factors derived from a user's own log-density, penalty or loss: a plain JAX function.

Each function acts entry by entry on arrays. It may be an equinox Module, whose arrays then get
gradients.
"""

import abc
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import gammaln
from jaxtyping import Array, ArrayLike

from gamp_jax import checks
from gamp_jax.engine.rules import Regularity, proven_regularity
from gamp_jax.factors.base import AbstractChannel, AbstractLoss, AbstractPenalty, AbstractPrior
from gamp_jax.factors.discrete import uniform_from
from gamp_jax.factors.implicit import derivative, proximal_penalty, proximal_score
from gamp_jax.factors.integration import extent, integrate_likelihood, split_at, weigh, zoom
from gamp_jax.factors.losses import PoissonLoss
from gamp_jax.gradients import hoisted, sampled
from gamp_jax.numerics import last_axis, working_dtype
from gamp_jax.quadrature import Landmark, legendre, normal_log_density, panels
from gamp_jax.ranges import Positive


class FromPenalty(AbstractPenalty):
    """Σ `function`(w), for a finite convex function of one weight. It may have kinks."""

    function: Callable[[Array], Array]

    def value(self, weights: Array) -> Array:
        return self.function(weights)

    def shrink(self, field: Array, precision: Array) -> Array:
        return proximal_penalty(self.function, field, precision)


class FromLoss(AbstractLoss):
    """`function`(y, z), finite and convex in z. It may have kinks."""

    function: Callable[[Array, Array], Array]
    regularity: ClassVar[Regularity] = "continuous"

    def value(self, y: Array, z: Array) -> Array:
        return self.function(y, z)

    def score(self, y: Array, mean: Array, variance: Array) -> Array:
        return proximal_score(lambda z: self.function(y, z), mean, variance)


class FromLogDensity(AbstractPrior):
    """The density ∝ exp(`function`(x)), which needs a finite variance.

    Args:
        support: the interval on which the density is positive.
        kinks: where the function has a kink or a jump. Its peak is found without this.
    """

    function: Callable[[Array], Array]
    support: tuple[float, float] = eqx.field(static=True)
    kinks: tuple[float, ...] = eqx.field(static=True)

    def __init__(
        self,
        function: Callable[[Array], Array],
        support: tuple[float, float] = (-np.inf, np.inf),
        kinks: Sequence[float] = (),
    ) -> None:
        checks.instance("function", function, Callable, "a function of x")
        self.function, self.kinks = function, tuple(map(float, kinks))
        self.support = float(support[0]), float(support[1])
        checks.require(
            "The length of the support", support[1] - support[0], lambda x: x > 0, "positive"
        )
        peak, (low, high), _ = self._survey()
        wanted = "finite: the function must fall off within the support, and not be NaN"
        checks.require("The density's extent", high - low + abs(peak), lambda x: x < 1e12, wanted)

    def landmarks(self) -> list[Landmark]:
        peak, (low, high), core = self._survey()
        sharp = [peak, *self.kinks, *(end for end in self.support if np.isfinite(end))]
        broad = [Landmark(peak, core**2), Landmark((low + high) / 2, ((high - low) / 16) ** 2)]
        return [Landmark(point, 0.0) for point in sharp] + broad

    def posterior(self, field: Array, precision: Array) -> tuple[Array, Array]:
        centre, offsets, _, shares = self._integrate(field, precision)
        mean = jnp.sum(shares * offsets, axis=-1)
        return centre + mean, jnp.sum(shares * (offsets - mean[..., None]) ** 2, axis=-1)

    def log_density(self, observed: Array, noise: Array) -> Array:
        centre, _, log_mass, _ = self._integrate(observed / noise, 1 / noise)
        zero = jnp.zeros((), observed.dtype)
        return (
            normal_log_density(observed, centre, noise) + log_mass - self._integrate(zero, zero)[2]
        )

    def draw(self, normals: Array, weighted: bool) -> tuple[Array, None]:
        peak, (low, high), core = self._survey()
        ends = jnp.arcsinh((jnp.stack([low, high]) - peak) / core)
        edges = peak + core * jnp.sinh(jnp.linspace(ends[0], ends[1], 4097))
        _, masses = weigh(self.function((edges[1:] + edges[:-1]) / 2), jnp.diff(edges))
        below = jnp.cumsum(jnp.pad(masses, (1, 0)))
        return jnp.interp(uniform_from(normals[0]), below, edges), None

    def _survey(self) -> tuple[Array, tuple[Array, Array], Array]:
        """The density's peak, the interval that holds its mass, and the width of its core."""
        grid = np.geomspace(1e-12, 1e12, 1000)
        grid = jnp.asarray(np.concatenate([-grid[::-1], [0], grid]), working_dtype(self))

        def around(centre: Array) -> tuple[Array, Array]:
            nodes = jnp.clip(centre + grid, *self.support)
            logs = lax.stop_gradient(self.function(nodes))
            return nodes, jnp.where(jnp.isnan(logs), -jnp.inf, logs)

        def climb(_: int, peak: Array) -> Array:
            nodes, logs = around(peak)
            distances = jnp.where(logs == logs.max(), jnp.abs(nodes - peak), jnp.inf)
            return nodes[jnp.argmin(distances)]

        peak = lax.fori_loop(0, 8, climb, jnp.zeros((), grid.dtype))
        nodes, logs = around(peak)

        def within(drop: float) -> tuple[Array, Array]:
            is_high = (logs >= logs.max() - drop).astype(grid.dtype)
            return extent(nodes, jnp.convolve(is_high, jnp.ones(3, grid.dtype), "same") > 0)

        low, high = within(1)
        return peak, within(40), (high - low) / 2

    def _integrate(self, field: Array, precision: Array) -> tuple[Array, Array, Array, Array]:
        """A centre, nodes as offsets from it, the log-mass of the tilt about it, and the shares."""
        peak, (low, high), core = self._survey()
        field, precision = jnp.broadcast_arrays(field, precision)
        width, (b, a) = high - low, lax.stop_gradient((field, precision))
        is_sharp = a * width**2 > 1
        a = jnp.where(is_sharp, a, 1)
        centre = jnp.where(is_sharp, jnp.clip(b / a, *self.support), peak)
        # The prior pulls the peak from the observation by at most its slope over the precision.
        pull = jnp.nan_to_num(jnp.abs(lax.stop_gradient(derivative(self.function)(centre))) / a)
        reach = jnp.where(
            is_sharp,
            9 / jnp.sqrt(a) + 2 * jnp.minimum(pull, jnp.abs(centre - peak) + width),
            2 * width,
        )
        slope = (field - precision * centre)[..., None]

        def log_tilted(offsets: Array) -> Array:
            tilt = (slope - precision[..., None] * offsets / 2) * offsets
            return self.function(jnp.clip(centre[..., None] + offsets, *self.support)) + tilt

        ends = (
            jnp.maximum(self.support[0] - centre, -reach),
            jnp.minimum(self.support[1] - centre, reach),
        )
        points = [*self.kinks, *(peak + k * core for k in (-8, -2, 0, 2, 8))]
        offsets, weights = legendre(
            split_at(*zoom(log_tilted, *ends), [p - centre for p in points]), 14
        )
        return centre, offsets, *weigh(log_tilted(offsets), weights)


class AbstractLikelihood(AbstractChannel):
    """A channel known by its log-likelihood, whose posterior comes from quadrature."""

    @abc.abstractmethod
    def log_likelihood(self, y: Array, z: Array) -> Array: ...

    @abc.abstractmethod
    def panel_edges(self, y: Array, mean: Array, deviation: Array) -> tuple[Array, Array | bool]:
        """Edges in t = (z − ω)/√V that cover the posterior, and whether it has no kink."""

    def log_evidence(self, y: Array, mean: Array, variance: Array) -> Array:
        return self._integrate(y, mean, variance)[0]

    def score(self, y: Array, mean: Array, variance: Array) -> Array:
        return self._integrate(y, mean, variance)[1]

    def _integrate(self, y: Array, mean: Array, variance: Array) -> tuple[Array, Array]:
        y, mean, variance = jnp.broadcast_arrays(y, mean, variance)
        edges, is_smooth = self.panel_edges(*lax.stop_gradient((y, mean, jnp.sqrt(variance))))

        def log_likelihood(z: Array) -> Array:
            return self.log_likelihood(jnp.broadcast_to(y[..., None], z.shape), z)

        return integrate_likelihood(log_likelihood, mean, variance, edges, 14, is_smooth)


class FromLogLikelihood(AbstractLikelihood):
    """The channel with log P(y | z) = `function`(y, z).

    Args:
        sample: `(z, normal) -> y`, which turns a standard normal into a draw of y. Only a
            teacher needs it.
        kinks: values of z at which the function has a kink or a jump. z = y is always one.
    """

    function: Callable[[Array, Array], Array]
    sample: Callable[[Array, Array], Array] | None
    points: tuple[float, ...] = eqx.field(static=True)

    @property
    def may_be_even(self) -> bool:
        return True

    def __init__(
        self,
        function: Callable[[Array, Array], Array],
        sample: Callable[[Array, Array], Array] | None = None,
        kinks: Sequence[float] = (),
    ) -> None:
        checks.instance("function", function, Callable, "a function of y and z")
        self.function, self.sample, self.points = function, sample, tuple(map(float, kinks))

    def kinks(self) -> list[Any]:
        return list(self.points)

    def log_likelihood(self, y: Array, z: Array) -> Array:
        return self.function(y, z)

    def draw(self, normals: Array, z: Array, weighted: bool) -> tuple[Array, None]:
        if self.sample is None:
            raise TypeError("To be a teacher, FromLogLikelihood needs sample=.")
        sample, both = self.sample, jnp.stack([z, normals[0]])
        y = jnp.asarray(sample(*both), z.dtype)
        if proven_regularity(lambda both: sample(*both), both) is None:
            y = sampled("an observation", (y, hoisted(lambda: sample(*both))[1]))[0]
        return y, None

    def panel_edges(self, y: Array, mean: Array, deviation: Array) -> tuple[Array, Array]:
        def log_posterior(t: Array) -> Array:
            z = mean[..., None] + deviation[..., None] * t
            return self.function(jnp.broadcast_to(y[..., None], z.shape), z) - t**2 / 2

        pull = deviation * derivative(lambda z: self.function(y, z))(mean)
        reach = 9 + jnp.minimum(jnp.nan_to_num(jnp.abs(pull)), 100)
        low, high = zoom(log_posterior, -reach, reach)
        points = [(z - mean) / deviation for z in (y, *self.points)]
        is_smooth = jnp.all(jnp.stack([(t < low) | (t > high) for t in points]), axis=0)
        return split_at(low, high, points), is_smooth

    def outcomes(self, mean: Array, variance: Array, split: int) -> tuple[Array, Array]:
        t, weights = legendre(jnp.array([-6.5, -3, 0, 3, 6.5], mean.dtype), 6, split)
        weights *= jnp.exp(-(t**2) / 2)
        weights = jnp.outer(weights, weights).ravel() / weights.sum() ** 2
        z = mean[:, None] + jnp.sqrt(variance) * jnp.repeat(t, len(t))[None]
        y = self.draw(jnp.tile(t, (1, len(mean), len(t))), z, False)[0]
        return y, jnp.broadcast_to(weights, y.shape)


class Poisson(AbstractLikelihood):
    """y is a count with mean `scale` · exp(z)."""

    scale: Positive

    def __init__(self, scale: ArrayLike = 1.0) -> None:
        self.scale = checks.positive("scale", scale)

    def encode(self, y: Any) -> Array:
        y = checks.finite("y", y)
        checks.require("y", y, lambda y: (y >= 0) & (y == np.round(y)), "counts: 0, 1, 2, …")
        return y

    def log_likelihood(self, y: Array, z: Array) -> Array:
        # Relative to its peak, so that large counts do not cancel.
        level = jnp.maximum(y, 1)
        excess = jnp.minimum(z + jnp.log(self.scale / level), 40)
        peak = y * jnp.log(level) - level - gammaln(y + 1)
        return y * excess - level * jnp.expm1(excess) + lax.stop_gradient(peak)

    def draw(self, normals: Array, z: Array, weighted: bool) -> tuple[Array, None]:
        rate, uniform = sampled("a count", self.scale * jnp.exp(z)), uniform_from(normals[0])
        small, normal = jnp.minimum(rate, 40), normals[0]

        def count(index: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
            chance, total, passed = carry
            passed += (total + chance < uniform - 1e-6).astype(z.dtype)
            return chance * small / (index + 1).astype(z.dtype), total + chance, passed

        exact = lax.fori_loop(
            jnp.int32(0), jnp.int32(90), count, (jnp.exp(-small), 0 * small, 0 * small)
        )[2]
        # Above a rate of 40, Cornish and Fisher's quantile is off by less than 1e-4 in probability.
        deviation = jnp.sqrt(rate)
        guess = (
            rate
            + deviation * normal
            + (normal**2 - 1) / 6
            - (normal**3 + 2 * normal) / (72 * deviation)
        )
        return jnp.where(rate < 40, exact, jnp.round(guess)), None

    def panel_edges(self, y: Array, mean: Array, deviation: Array) -> tuple[Array, bool]:
        shifted = mean + jnp.log(self.scale)
        mode = deviation * PoissonLoss().score(y, shifted, deviation**2)
        # The posterior is narrower than its curvature at the mode says on the right, and wider
        # on the left, where it falls at least as fast as the Gaussian.
        bend = deviation * jnp.exp(shifted + deviation * mode)
        width = 1 / jnp.sqrt(1 + deviation * bend)
        left, right = (
            jnp.minimum(8, 8 * width + 30 / bend),
            jnp.minimum(8 * width, 8 / deviation + 3 * width),
        )
        offsets = [-left, -jnp.minimum(left / 2, 3 * width), 0 * left, right / 3, right]
        return mode[..., None] + jnp.stack(offsets, axis=-1), True

    def outcomes(self, mean: Array, variance: Array, split: int) -> tuple[Array, Array]:
        # Small counts are summed. Over large ones the law is smooth, and a sum is an integral.
        log_rate, small = mean + jnp.log(self.scale), 24
        marks = [Landmark(log_rate, variance + jnp.minimum(jnp.exp(-log_rate), 0.1))]
        logs, weights = legendre(jnp.maximum(panels(marks, mean), np.log(small - 0.5)), 5, split)
        counts = jnp.tile(jnp.arange(small, dtype=mean.dtype), (len(mean), 1))
        y = jnp.concatenate([counts, jnp.exp(logs)], axis=1)
        weights = jnp.concatenate([jnp.ones_like(counts), weights * jnp.exp(logs)], axis=1)
        weights *= jnp.exp(self.log_evidence(y, mean[:, None], last_axis(variance, y)))
        return y, weights / weights.sum(axis=1, keepdims=True)
