"""This module holds the vertices of a spike, and tests the fields that reach them."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array

from gamp_jax._utils.numerics import by_row, contract, divide, held, matrix_root, safe_sqrt
from gamp_jax.engine.rules import Rule
from gamp_jax.engine.vertex import At, Edge, Vertex
from gamp_jax.factors.base import AbstractPrior
from gamp_jax.models.vertices import AbstractUnknown, Source

_DEVIATIONS = 4.5
"""A field's power may stray by this many standard errors before it counts as a misfit."""
_SLOW = 10
"""The scale of u against v is solved for once AMP would take about this many steps to move it."""


class SpikeSource(Source):
    """This is the vertex of a spike's u or v, whose rows may have gains g as their side data.

    With gains, the matrix holds g_i v_i in place of v_i.
    """

    def rules(self) -> dict[Edge, Rule]:
        return {
            edge: Rule(self.message, rule.rowwise, rule.regularity, symmetric=rule.symmetric)
            for edge, rule in super().rules().items()
        }

    def message(self, at: At) -> Array:
        """Return the estimate times the rows' gains, which is what the matrix multiplies."""
        estimate = self.estimate(at)
        return estimate if at.data is None else by_row(at.data, estimate) * estimate

    def tilt(self, at: At) -> tuple[Array, Array]:
        field, precision = super().tilt(at)
        if at.data is None:
            return field, precision
        return by_row(at.data, field) * field, contract(at.data**2, precision, 0)

    def posterior(self, at: At) -> tuple[Array, Array | None]:
        assert self.prior is not None
        return posterior_by_row(self.prior, *self.tilt(at))


def posterior_by_row(prior: AbstractPrior, field: Array, precision: Array) -> tuple[Array, Array]:
    """Return a prior's posterior mean and variance, also if each row has its own q×q precision."""
    if precision.ndim < 3:
        return prior.posterior(field, precision)
    mean, variance = jax.vmap(prior.posterior)(field[:, None], precision)
    return mean[:, 0], variance[:, 0]


def second_moment(prior: AbstractPrior) -> Array:
    """Return E[v vᵀ] as a q×q matrix."""
    mean, variance = prior.moments()
    return jnp.atleast_2d(variance) + jnp.outer(mean, mean)


def kurtosis(prior: AbstractPrior) -> Array:
    """Return E[v⁴]/E[v²]² for a prior's first column, from the cumulants that its tilts show."""
    mean, variance = prior.moments()
    zero = jnp.zeros((), variance.dtype)
    direction = jnp.eye(1, prior.columns, dtype=zero.dtype) if prior.columns else zero[None] + 1

    def second(field: Array) -> Array:
        return prior.posterior(field * direction, jnp.zeros_like(variance))[1].ravel()[0]

    third, fourth = jax.jvp(lambda x: jax.jvp(second, (x,), (zero + 1,))[1], (zero,), (zero + 1,))
    mean, spread = jnp.ravel(mean)[0], jnp.ravel(variance)[0]
    moment = fourth + 4 * third * mean + 3 * spread**2 + 6 * spread * mean**2 + mean**4
    ratio = divide(moment, (spread + mean**2) ** 2)
    return jnp.where(jnp.isfinite(ratio), jnp.maximum(ratio, 1), 3)


def balance(pair: Sequence[AbstractUnknown], view: dict[Vertex, At]) -> tuple[Array, Array]:
    """Return the Newton step in t towards the likeliest pair eᵗ v, e⁻ᵗ u, and the variance of t.

    `pair` holds the vertices of v and of u. The matrix is the same for every t, so only the priors
    decide t. With a strong spike AMP moves t very slowly, and its variances leave t out. With a
    weak one, both results are 0.
    """
    sides = [(v.prior, *v.tilt(view[v.name])) for v in pair if v.prior is not None]

    def slope(t: Array, sides: list[tuple[AbstractPrior, Array, Array]]) -> Array:
        pulls = []
        for (prior, field, precision), factor in zip(sides, (jnp.exp(-t), jnp.exp(t)), strict=True):
            field, precision = factor * field, factor**2 * precision
            mean, variance = prior.posterior(field, precision)
            pulls.append(jnp.sum((field - precision * mean) * mean - precision * variance))
        return pulls[1] - pulls[0]

    zero, fixed = jnp.zeros((), sides[0][1].dtype), held(sides)
    curvature = -jax.jvp(lambda t: slope(t, fixed), (zero,), (zero + 1,))[1]
    stiffness = sum(jnp.sum(a * prior.posterior(b, a)[0] ** 2) for prior, b, a in fixed)
    is_slow = (curvature > 1) & (stiffness > _SLOW * curvature)
    variance = jnp.where(is_slow, divide(1, curvature), 0)
    step = jnp.clip(slope(zero, sides) * variance, -0.3, 0.3)
    # A step within rounding error would keep the run from settling, but its derivative counts.
    rounding = 4 * jnp.finfo(zero.dtype).eps * stiffness / min(len(b) for _, b, _ in sides) ** 0.5
    is_rounding = jnp.abs(step) < rounding * variance
    return step - held(jnp.where(is_rounding, step, 0)), variance


def nishimori_gap(vertex: AbstractUnknown, at: At) -> Array:
    """Return how far a vertex's field is from its law under the model. Over 1 is too far.

    If the model is true, the field is B = a v + √a z with precision a and standard normal z. So
    E[B Bᵀ] = a + a E[v vᵀ] a, which tests the snr and the rank. Under the posterior,
    E[(B − a v)(B − a v)ᵀ] = a, which tests the shape of the prior.
    """
    (field, precision), (estimate, variance) = vertex.tilt(at), vertex.posterior(at)
    assert variance is not None
    count, columns = len(field), field.size // len(field)
    field, estimate = (x.reshape(count, columns, 1) for x in (field, estimate))
    precision, variance = (
        jnp.broadcast_to(jnp.reshape(x, (-1, columns, columns)), (count, columns, columns))
        for x in (precision, variance)
    )
    prior = vertex.prior
    moment = (
        second_moment(prior)
        if prior is not None
        else jnp.mean(variance + estimate * estimate.mT, axis=0)
    )
    unit = _root(moment)[None]

    def excess(observed: Array, expected: Array, is_noise: bool) -> Array:
        """Return the log-ratio of `observed` to `expected` second moments, over what is allowed.

        `is_noise` says that they are those of the field's noise, and not of the whole field.
        """
        # In units of the prior, in which a field far weaker than 1 says nothing of the signal.
        faint = 0.05 * jnp.eye(columns, dtype=field.dtype)
        observed, expected = (_times(unit, x, unit) + faint[None] for x in (observed, expected))
        whiten = jnp.linalg.inv(_root(expected.mean(axis=0)))[None]
        ratios = _times(whiten, observed, whiten)
        sizes = jnp.trace(ratios, axis1=1, axis2=2) / columns
        errors = jnp.clip(divide(sizes.var(), sizes.mean() ** 2) * columns, 2, 0.02 * count + 2)
        if prior is not None and not is_noise:
            strength = jnp.trace(_times(unit, precision, unit).mean(axis=0)) / columns
            # The power of a sparse signal rests on a few entries, and near the threshold a small
            # change in the leading singular value is a large one in the overlap.
            tails = (kurtosis(prior) - 3) * (strength / (1 + strength)) ** 2
            errors = jnp.maximum(errors, 2 + tails + 2 / (strength + count ** (-1 / 3)))
        sampling = (_DEVIATIONS + 1.5 * (columns**0.5 - 1)) * safe_sqrt(errors / count)
        # A mismatch that changes the error by little is let pass, however significant.
        harmless = 0.25 if is_noise else jnp.minimum(0.25, _harmless(unit, precision))
        logs = jnp.log(jnp.linalg.eigvalsh(ratios.mean(axis=0)))
        if is_noise:  # Less noise than stated, as in a sparse graph, does less harm than more.
            logs = jnp.maximum(logs, -logs / 2.5)
        return jnp.abs(logs).max() / jnp.maximum(sampling, harmless)

    noise = field - _times(precision, estimate)
    shape = excess(noise * noise.mT + _times(precision, variance, precision), precision, True)
    if prior is None:
        return shape
    power = precision + _times(precision, moment[None], precision)
    return jnp.maximum(shape, excess(field * field.mT, power, False))


def _harmless(unit: Array, precision: Array) -> Array:
    """Return the relative error of a field's power that adds a quarter to a Gaussian's variance.

    `unit` is the square root of the prior's second moment, and `precision` is each row's a.
    """
    return jax.lax.rsqrt(1 + jnp.trace(_times(unit, precision, unit).mean(axis=0)))


def _root(matrix: Array) -> Array:
    """Return the square root of a positive semi-definite q×q matrix, cheaply if q is 1."""
    return safe_sqrt(matrix) if len(matrix) == 1 else matrix_root(matrix)


def _times(first: Array, *others: Array) -> Array:
    """Return the product of small matrices, [rows or 1, q, ·], for each row."""
    for other in others:
        first = jnp.sum(first[:, :, :, None] * other[:, None], axis=2)
    return first
