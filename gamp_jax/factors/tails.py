"""These functions describe a Gaussian that is cut to a half-line or to an interval.

They are accurate in float32 however far out the cut is. The half-line functions describe a standard
normal t given t > −u. Each has its derivative in closed form, since autodiff of the formulas
cancels in the tail.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from gamp_jax._utils.quadrature import legendre


class _HalfLine(NamedTuple):
    """A `_HalfLine` describes a standard normal t given t > −u, with density φ and integral Φ."""

    log_mass: Array
    """This is log Φ(u)."""
    log_ratio: Array
    """This is log(Φ(u)/φ(u))."""
    mean: Array
    """The mean of t is φ(u)/Φ(u)."""
    gap: Array
    """The mean distance from the cut is the mean of t plus u."""
    variance: Array


@jax.jit  # Here and below, so that a rule and its derivatives trace it once.
def _half_line(u: Array) -> _HalfLine:
    """Return the mass and the moments of a standard normal t given t > −u.

    Far in the tail, a continued fraction replaces `erfc`. Where that starts, and how deep it goes,
    depend on the precision.
    """
    switch, depth = (-3.0, 24) if u.dtype.itemsize < 8 else (-10.0, 12)
    is_far = u < switch
    near = jnp.where(is_far, switch, u)
    mass = lax.erfc(-near / 2**0.5) / 2
    mean = jnp.exp(-(near**2) / 2) / (2 * jnp.pi) ** 0.5 / mass
    # Further out, Laplace's continued fraction. JAX's erfcx has holes in float32.
    far = jnp.where(is_far, -u, -switch)
    rest = jnp.zeros_like(far)
    for term in range(depth, 1, -1):
        rest = term / (far + rest)
    gap = 1 / (far + rest)
    log = jnp.log(jnp.where(is_far, far + gap, mass))
    minus_log_pdf = (u**2 + jnp.log(2 * jnp.pi)) / 2
    return _HalfLine(
        log_mass=jnp.where(is_far, -log - minus_log_pdf, log),
        log_ratio=jnp.where(is_far, -log, log + minus_log_pdf),
        mean=jnp.where(is_far, far + gap, mean),
        gap=jnp.where(is_far, gap, mean + near),
        variance=jnp.where(is_far, gap * (rest - gap), 1 - mean * (mean + near)),
    )


@jax.custom_jvp
def log_mass(u: Array) -> Array:
    """Return log Φ(u), the log-probability that a standard normal exceeds −u."""
    return _half_line(u).log_mass


@jax.custom_jvp
def log_ratio(u: Array) -> Array:
    """Return log(Φ(u)/φ(u)), for the standard normal's distribution function Φ and density φ."""
    return _half_line(u).log_ratio


@jax.custom_jvp
def mills_ratio(u: Array) -> Array:
    """Return the inverse Mills ratio φ(u)/Φ(u), the mean of a standard normal t given t > −u."""
    return _half_line(u).mean


@jax.custom_jvp
def mean_gap(u: Array) -> Array:
    """Return E[t + u] for a standard normal t given t > −u: its mean distance from the cut."""
    return _half_line(u).gap


def tail_variance(u: Array) -> Array:
    """Return the variance of a standard normal t given t > −u."""
    return _half_line(u).variance


log_mass.defjvps(lambda tangent, _, u: mills_ratio(u) * tangent)
log_ratio.defjvps(lambda tangent, _, u: mean_gap(u) * tangent)
mills_ratio.defjvps(lambda tangent, ratio, u: -ratio * mean_gap(u) * tangent)
mean_gap.defjvps(lambda tangent, _, u: tail_variance(u) * tangent)


class Cut(NamedTuple):
    """A `Cut` holds the log-mass of a law on an interval, and its mean and variance there."""

    log_mass: Array
    mean: Array
    variance: Array


def cut_normal(low: Array | None, high: Array | None) -> Cut:
    """Return the mass and the moments of a standard normal between `low` and `high`.

    An end that is None is no bound.
    """
    if low is None and high is None:
        return Cut(0.0, 0.0, 1.0)  # pyright: ignore[reportArgumentType]
    if low is None or high is None:
        sign, u = (1, -low) if low is not None else (-1, jnp.asarray(high))
        return Cut(log_mass(u), sign * mills_ratio(u), tail_variance(u))
    mode, cut = tilted_interval(low, high, jnp.zeros_like(low), jnp.ones_like(low))
    return cut._replace(log_mass=cut.log_mass - (mode**2 + jnp.log(2 * jnp.pi)) / 2)


@jax.jit
def tilted_interval(low: Array, high: Array, field: Array, precision: Array) -> tuple[Array, Cut]:
    """Return the mode of the law ∝ exp(B x − a x²/2) on an interval, and its mass and moments.

    The mass is relative to the height at the mode. All come from quadrature where the mass lies,
    since the closed form cancels on a narrow interval.
    """
    low, high, field, precision = jnp.broadcast_arrays(low, high, field, precision)
    drop, order = (18, 24) if field.dtype.itemsize < 8 else (36, 44)
    tiny = jnp.finfo(field.dtype).tiny ** 0.8
    mode = lax.stop_gradient(jnp.clip(field / jnp.maximum(precision, tiny), low, high))
    slope = field - precision * mode
    steepness = jnp.abs(slope) + jnp.hypot(slope, jnp.sqrt(2 * drop * precision))
    reach = lax.stop_gradient(2 * drop / (steepness + tiny))
    ends = jnp.stack([jnp.maximum(low - mode, -reach), jnp.minimum(high - mode, reach)], axis=-1)
    scale = lax.stop_gradient(ends[..., 1] - ends[..., 0])
    nodes, weights = legendre(ends / scale[..., None], order)
    bend = (precision * scale * scale / 2)[..., None]
    weights *= jnp.exp(((slope * scale)[..., None] - bend * nodes) * nodes)
    mass = weights.sum(axis=-1)
    mean = jnp.sum(weights * nodes, axis=-1) / mass
    variance = jnp.sum(weights * (nodes - mean[..., None]) ** 2, axis=-1) / mass
    return mode, Cut(jnp.log(mass * scale), mode + scale * mean, scale**2 * variance)
