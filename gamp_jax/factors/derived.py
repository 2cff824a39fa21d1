"""These factors are derived from a log-density, a penalty or a loss that is a JAX function.

Each function acts entry by entry on arrays. It may be an equinox Module, whose arrays then get
gradients.
"""

import abc
from collections.abc import Callable, Sequence
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import gammaln
from jaxtyping import Array, ArrayLike

from gamp_jax._backend import is_transforming
from gamp_jax._utils import checks
from gamp_jax._utils.numerics import divide, last_axis, working_dtype
from gamp_jax._utils.quadrature import (
    Landmark,
    legendre,
    normal_lattice,
    normal_log_density,
    panels,
)
from gamp_jax.autodiff.discontinuities import hoisted, sampled, without_gradient
from gamp_jax.engine.rules import Regularity, proven_regularity
from gamp_jax.factors.base import (
    AbstractChannel,
    AbstractLoss,
    AbstractPenalty,
    AbstractPrior,
    Number,
)
from gamp_jax.factors.convexity import is_not_convex
from gamp_jax.factors.discrete import uniform_from
from gamp_jax.factors.histogram import Histogram, check_density
from gamp_jax.factors.implicit import proximal_penalty, proximal_score
from gamp_jax.factors.integration import integrate_likelihood
from gamp_jax.factors.losses import PoissonLoss
from gamp_jax.factors.refusals import refused
from gamp_jax.factors.subdivision import Tilt, widest
from gamp_jax.factors.tilted import Integrand, Moments
from gamp_jax.ranges import Positive

_NOT_CONVEX = (
    "must be convex, but its slope falls or its value jumps somewhere. A local minimum could "
    "not be told from the answer."
)
_PENALTY_NOT_CONVEX = (
    f"The function of penalties.FromFunction {_NOT_CONVEX} Pass its thresholding rule as "
    "denoiser=, or state a prior with priors.FromLogDensity."
)
_LOSS_NOT_CONVEX = (
    f"The function of losses.FromFunction {_NOT_CONVEX} State the noise as a channel, with "
    "channels.FromLogLikelihood."
)


class FromPenalty(AbstractPenalty):
    """The penalty is Σ_j `function`(w_j), for a finite convex function. It may have kinks."""

    function: Callable[[Array], Array]

    def __check_init__(self) -> None:
        checks.instance("function", self.function, Callable, "a function of w")
        if not is_transforming():
            has_failed = jax.jit(lambda: self._is_not_convex(working_dtype(self)))()
            refused(has_failed, None, _PENALTY_NOT_CONVEX)

    def value(self, weights: Array) -> Array:
        return self.function(weights)

    def shrink(self, field: Array, precision: Array) -> Array:
        # The function may have changed since it was made, or have been made under a transform.
        point = proximal_penalty(self.function, field, precision)
        return refused(self._is_not_convex(field.dtype), point, _PENALTY_NOT_CONVEX)

    def _is_not_convex(self, dtype: np.dtype) -> Array:
        """Return whether the function fails the test of convexity around 0, in this `dtype`."""
        return without_gradient(lambda: is_not_convex(self.function, jnp.zeros(1, dtype)))


class FromLoss(AbstractLoss):
    """The loss is `function`(y, z), which must be finite and convex in z. It may have kinks."""

    function: Callable[[Array, Array], Array]
    regularity: ClassVar[Regularity] = "continuous"

    def value(self, y: Array, z: Array) -> Array:
        return self.function(y, z)

    def score(self, y: Array, mean: Array, variance: Array) -> Array:
        score = proximal_score(lambda z: self.function(y, z), mean, variance)
        return refused(self._is_not_convex(y), score, _LOSS_NOT_CONVEX)

    def encode(self, y: ArrayLike) -> Array:
        y = super().encode(y)
        if not is_transforming() and y.size:
            refused(jax.jit(lambda y: self._is_not_convex(y))(y), None, _LOSS_NOT_CONVEX)
        return y

    def _is_not_convex(self, y: Array) -> Array:
        """Return whether the loss fails the test of convexity in z, for four of the observations.

        They are the least, the greatest, the first and the middle entry of y.
        """

        def examine() -> Array:
            some = jnp.stack([y.min(), y.max(), y.ravel()[0], y.ravel()[y.size // 2]])
            return is_not_convex(
                lambda z: self.function(jnp.broadcast_to(jnp.tile(some, 2)[:, None], z.shape), z),
                jnp.pad(some, (0, len(some))),
            )

        return without_gradient(examine)


class FromLogDensity(AbstractPrior):
    """x has the density ∝ exp(`function`(x)), which needs a finite variance.

    Args:
        support: the interval outside which the density is 0.
        kinks: points at which the quadrature must look. Peaks, kinks and jumps are found without
            this, unless the function hides them inside a JAX loop or a callback.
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
        if not is_transforming():
            dtype = working_dtype(self)
            check_density(*jax.jit(lambda: self._histogram(dtype)[1:])())

    def landmarks(self) -> list[Landmark]:
        return self._histogram(working_dtype(self)).landmarks()

    def posterior(self, field: Array, precision: Array) -> tuple[Array, Array]:
        tilt, moments = self._integrate(field, precision)
        return tilt.anchor + tilt.unit * moments.mean, tilt.unit**2 * moments.variance

    def log_density(self, observed: Array, noise: Array) -> Array:
        observed, noise = jnp.broadcast_arrays(observed, noise)
        # One more row, with no tilt, gives the density's own mass.
        rows = (jnp.pad(x.ravel(), (0, 1)) for x in (observed / noise, 1 / noise))
        tilt, moments = self._integrate(*rows)
        anchor, logs = (x[:-1].reshape(noise.shape) for x in (tilt.anchor, moments.log_mass))
        return normal_log_density(observed, anchor, noise) + (logs - moments.log_mass[-1])

    def draw(self, normals: Array, weighted: bool) -> tuple[Array, None]:
        return self._histogram(normals.dtype).quantiles(normals[0]), None

    def _integrand(self, dtype: np.dtype) -> tuple[Integrand, Array]:
        """Return the log-density as an `Integrand`, and the highest x that a quick climb finds."""
        grid = np.geomspace(1 / widest(dtype), widest(dtype), 500)
        grid = jnp.asarray(np.concatenate([[0], grid, -grid]), dtype)

        def climb(_: int, best: tuple[Array, Array]) -> tuple[Array, Array]:
            nodes = jnp.clip(best[0] + grid, *self.support)
            logs = self._finite_logs(nodes)
            return nodes[logs.argmax()], logs.max()

        zero = jnp.zeros((), dtype)
        peak, height = without_gradient(lambda: lax.fori_loop(0, 6, climb, (zero, zero)))
        ceiling = jnp.maximum(height, 0)
        return Integrand(lambda _, x: self.function(x), self.kinks, self.support, ceiling), peak

    def _finite_logs(self, x: Array) -> Array:
        """Return the log-density at `x`, with −∞ wherever it is not finite."""
        logs = jnp.asarray(self.function(x), x.dtype)
        return jnp.where(jnp.isfinite(logs), logs, -jnp.inf)

    def _histogram(self, dtype: np.dtype) -> Histogram:
        """Return a fine histogram of the density, with no tilt, in this `dtype`."""
        return Histogram.of(*self._integrand(dtype))

    def _integrate(self, field: Array, precision: Array) -> tuple[Tilt, Moments]:
        """Return the tilt (B, a) in each row's own units, and the posterior's moments in them."""
        field, precision = jnp.broadcast_arrays(field, precision)
        integrand, peak = self._integrand(field.dtype)
        b, a = lax.stop_gradient((field, precision))
        # The tilt is measured from the observation or from the peak, whichever is likelier.
        observed, limit = jnp.where(a > 0, b / a, jnp.inf), widest(field.dtype)
        nearest = jnp.clip(jnp.clip(observed, -limit, limit), *self.support)
        logs = without_gradient(lambda: self._finite_logs(jnp.append(nearest.ravel(), peak)))
        gain = (b - a * (nearest + peak) / 2) * (nearest - peak)
        loss = logs[-1] - logs[:-1].reshape(b.shape)
        is_nearer = gain > jnp.where(loss < jnp.inf, loss, 100)
        anchor, unit = jnp.where(is_nearer, nearest, peak), jnp.minimum(lax.rsqrt(a), 1)
        slope = unit * field - (unit * precision) * anchor
        slope -= lax.stop_gradient(jnp.where(anchor == observed, slope, 0))
        tilt = Tilt(anchor, unit, slope, unit * precision * unit)
        return tilt, integrand.moments(jnp.zeros_like(anchor), tilt)


class AbstractLikelihood(AbstractChannel):
    """Such a channel is known by its log-likelihood, and its posterior comes from quadrature."""

    @abc.abstractmethod
    def log_likelihood(self, y: Array, z: Array) -> Array:
        """Return log P(y | z), entry by entry."""

    def log_evidence(self, y: Array, mean: Array, variance: Array) -> Array:
        return self._integrate(*jnp.broadcast_arrays(y, mean, variance))[0]

    def score(self, y: Array, mean: Array, variance: Array) -> Array:
        return self._integrate(*jnp.broadcast_arrays(y, mean, variance))[1]

    def _integrate(self, y: Array, mean: Array, variance: Array) -> tuple[Array, Array]:
        """Return the log-evidence and the score for z ~ N(ω, V), by adaptive quadrature.

        The score is E[z − ω]/V, and by Stein's identity also the mean slope of the log-likelihood.
        The first cancels where the likelihood is gentle, and the second fails elsewhere.
        """
        deviation = jnp.sqrt(variance)
        unit = lax.stop_gradient(deviation)
        ratio = divide(unit, deviation)
        tilt = Tilt(mean, unit, jnp.zeros_like(mean), ratio**2)
        integrand = Integrand(self.log_likelihood, self.kinks())
        moments = integrand.moments(y.astype(mean.dtype), tilt, with_slope=True)
        score = jnp.where(moments.is_gentle, moments.slope, moments.mean * ratio**2 / unit)
        return moments.log_mass - jnp.log((2 * np.pi) ** 0.5 * deviation), score


class FromLogLikelihood(AbstractLikelihood):
    """The observation has the log-likelihood log P(y | z) = `function`(y, z).

    Args:
        sample: `(z, normal) -> y`, which turns a standard normal into a draw of y. Only a
            teacher needs it.
        kinks: values of z at which the quadrature must look. Peaks, kinks and jumps are found
            without this, unless the function hides them inside a JAX loop or a callback.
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

    @property
    def can_draw(self) -> bool:
        return self.sample is not None

    def kinks(self) -> list[Number]:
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

    def outcomes(self, mean: Array, variance: Array, split: int) -> tuple[Array, Array]:
        normals, weights = (jnp.asarray(x, mean.dtype) for x in normal_lattice(576 * split**2))
        z = mean[:, None] + jnp.sqrt(variance) * normals[0][None]
        y = self.draw(jnp.broadcast_to(normals[1], (1, *z.shape)), z, False)[0]
        return y, jnp.broadcast_to(weights, y.shape)


class Poisson(AbstractLikelihood):
    """The observation y is a Poisson count with mean `scale` · exp(z)."""

    scale: Positive

    def __init__(self, scale: ArrayLike = 1.0) -> None:
        self.scale = checks.positive("scale", scale)

    def encode(self, y: ArrayLike) -> Array:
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

    def _integrate(self, y: Array, mean: Array, variance: Array) -> tuple[Array, Array]:
        """Return the log-evidence and the score, on fixed panels around the posterior's peak."""
        edges = self._panel_edges(*lax.stop_gradient((y, mean, jnp.sqrt(variance))))

        def log_likelihood(z: Array) -> Array:
            return self.log_likelihood(jnp.broadcast_to(y[..., None], z.shape), z)

        return integrate_likelihood(log_likelihood, mean, variance, edges, 14)

    def _panel_edges(self, y: Array, mean: Array, deviation: Array) -> Array:
        """Return five edges in t = (z − ω)/√V, whose panels cover each row's posterior.

        The posterior has one peak, which the proximal step of the Poisson loss gives.
        """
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
        return mode[..., None] + jnp.stack(offsets, axis=-1)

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
