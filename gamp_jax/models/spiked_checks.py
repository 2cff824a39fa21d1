"""The judgement of a user's spiked matrix against its model, before a run and after it.

The statistics that these decisions rest on are computed in `spiked_matrix`.
"""

from collections.abc import Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from gamp_jax._backend import compiled
from gamp_jax._utils import checks
from gamp_jax._utils.numerics import any_in_batch, cast, contract, divide, held, safe_sqrt, select
from gamp_jax.factors.base import AbstractPrior
from gamp_jax.models.readouts import Readout
from gamp_jax.models.spiked_fields import kurtosis, second_moment
from gamp_jax.models.spiked_matrix import (
    Expected,
    Sides,
    Standardised,
    leftover,
    looks_plain,
    noise_beside_spike,
    standardised,
)
from gamp_jax.operators.dense import Dense
from gamp_jax.operators.design import LEAST_SIDE
from gamp_jax.operators.matrix import AbstractMatrix
from gamp_jax.transports import resources
from gamp_jax.transports.stored import EdgeMatrix

_LEAST_RATE = 1.5
"""A run has missed a spike that the model says it should see, if errors grow this much a step."""


class SpikeLaw(eqx.Module):
    """A `SpikeLaw` holds the law of the spike in Y = √(`snr`/d) u vᵀ + W."""

    snr: Array
    left: AbstractPrior | None
    """The rows of u have this prior. It is None for a symmetric matrix, in which u is v."""
    right: AbstractPrior | None
    """The rows of v have this prior. It is None for a generative prior, whose rows are coupled."""

    def kurtoses(self, dtype: np.dtype) -> tuple[Array, Array]:
        """Return the kurtoses of u and v. A generative prior counts as 6, which is a ReLU's."""
        left, right = (
            jnp.asarray(6 if prior is None else kurtosis(prior), dtype)
            for prior in (self.left or self.right, self.right)
        )
        return left, right


def standard_edge_matrix(
    law: SpikeLaw, stored: AbstractMatrix, diagonal: Array | None, mean_square: Array
) -> tuple[EdgeMatrix, Sides | None]:
    """Return the user's matrix as Y/√d with noise of variance 1/d, and any gains of its sides.

    A matrix that fits `law` is only rescaled. One with offsets or uneven noise is standardised in
    a copy, and the spike's rows and columns may then carry gains. `diagonal` is that of a
    symmetric matrix, if it can be read, and `mean_square` is the mean of the squared entries.
    """
    size, is_symmetric = stored.shape[1], law.left is None
    expected, scale = _expected(law, stored.shape, mean_square)
    variance = jnp.full_like(scale, 1 / size)
    if min(stored.shape) < LEAST_SIDE:
        return EdgeMatrix(stored, variance, scale), None
    looked_at = held((stored, diagonal, mean_square, expected))
    is_plain = looks_plain(*looked_at, is_symmetric)
    rank = 1 if law.right is None else law.right.columns or 1

    def refit() -> tuple[Array, Array]:
        fits, noise = noise_beside_spike(stored, mean_square, expected, is_symmetric, rank)
        return fits, safe_sqrt(divide(1 / size, noise))

    def standardise() -> Standardised:
        return standardised(stored, expected, is_symmetric, rank, law.right is not None)

    def keep(scale: Array) -> Standardised:
        ones = jnp.ones(stored.shape[0], scale.dtype), jnp.ones(size, scale.dtype)
        return Standardised(stored.to_array() * scale * size**0.5, ones)

    if checks.is_traced(is_plain):
        fits, refitted = jax.lax.cond(any_in_batch(~is_plain), refit, lambda: (is_plain, scale))
        kept, fits = keep(jnp.where(is_plain, scale, refitted)), fits | is_plain
        values, gains = jax.lax.cond(
            any_in_batch(~fits), lambda: select(fits, kept, standardise()), lambda: kept
        )
    elif is_plain:
        return EdgeMatrix(stored, variance, scale), None
    else:
        job = "Measuring the offsets and the noise of a spiked matrix"
        resources.reserve(2 * stored.shape[0] * size, scale.dtype, job)
        fits, scale = refit()
        if fits:
            return EdgeMatrix(stored, variance, scale), None
        values, gains = standardise()
        if not checks.is_traced(gains) and all(np.ptp(np.asarray(g)) == 0 for g in gains):
            gains = None
    return EdgeMatrix(Dense(values), variance, jnp.sqrt(variance)), gains


def judge_run(
    law: SpikeLaw,
    edge_matrix: EdgeMatrix,
    factors: Sequence[Readout],
    gains: Sequence[Array | None],
) -> tuple[Array, Array]:
    """Return whether a run missed a spike, and whether its rows or columns had unequal gains.

    `factors` holds the estimates of v and, for a rectangular matrix, of u. `gains` is in the same
    order. The run missed a spike if the matrix, outside the span of v, still has a singular value
    beyond those of noise. It also did if the model says that errors as large as these would shrink
    fast.
    """
    (rows, size), rate, is_rescaled = edge_matrix.matrix.shape, 1.0, jnp.array(False)
    found, is_symmetric = factors[0].estimate.reshape(size, -1), law.left is None
    for factor, gain in zip(factors, gains, strict=False):
        variance = factor.variance
        assert variance is not None
        if variance.ndim == 3:
            variance = jnp.trace(variance, axis1=1, axis2=2) / variance.shape[1]
        if gain is not None:
            variance, is_rescaled = gain**2 * variance, is_rescaled | (jnp.ptp(gain) > 0)
        rate *= law.snr * jnp.mean(variance**2) * len(variance) / size
    found = found if gains[0] is None else gains[0][:, None] * found
    # The rate of this draw differs from the model's by the squares of the norms of u and v.
    kurtoses = law.kurtoses(found.dtype)
    scatter = (kurtoses[1] - 1) / size + (0 if is_symmetric else (kurtoses[0] - 1) / rows)
    luck, ratio = jnp.exp(6 * safe_sqrt(scatter)), rows / size
    # So a run that found nothing may leave a spike of this squared strength.
    strength = rate * luck if is_symmetric else safe_sqrt(ratio * rate * luck)
    known, unknown = jnp.mean(found**2), jnp.mean(jnp.abs(jnp.asarray(factors[0].variance)))
    strength = jnp.maximum(jnp.where(known < 0.1 * unknown, strength, 0), ratio**0.5)
    # Such a spike has this singular value, give or take fluctuations on Tracy and Widom's scale.
    edge = safe_sqrt((1 + strength) * (ratio + strength) / strength)
    edge *= 1.02 + 2.2 * min(rows, size) ** (-2 / 3)
    stands_out = edge_matrix.scale * leftover(edge_matrix.matrix, found, is_symmetric) > edge
    is_stuck = (unknown > 0.1 * known) & (rate > luck * _LEAST_RATE ** len(factors))
    return stands_out | is_stuck, is_rescaled


@compiled
def _expected(law: SpikeLaw, shape: tuple[int, int], mean_square: Array) -> tuple[Expected, Array]:
    """Return what `law` says of its matrix, and the factor that would then make the matrix Y/√d.

    The spike of a generative prior is left out, and may have any mean.
    """
    law, (rows, size) = cast(law, mean_square.dtype), shape
    mean = diagonal = energy = jnp.zeros_like(mean_square)
    spreads = mean + jnp.inf, mean + jnp.inf
    if law.right is not None:
        priors = law.left or law.right, law.right
        (left, left_spread), (right, right_spread) = (
            (jnp.atleast_1d(m), jnp.atleast_2d(v)) for m, v in (p.moments() for p in priors)
        )
        moments, strength = [second_moment(prior) for prior in priors], safe_sqrt(law.snr / size)
        mean, diagonal = strength * contract(left, right), strength * jnp.trace(moments[1])
        energy = law.snr * jnp.sum(moments[0] * moments[1])
        spreads = (
            law.snr * contract(right, contract(left_spread, right)),
            law.snr * rows / size * contract(left, contract(right_spread, left)),
        )
    power = 1 + (energy + int(law.left is None)) / size
    expected = Expected(mean, diagonal, power, spreads, held(held(law).kurtoses(mean.dtype)))
    return expected, safe_sqrt(divide(power / size, mean_square))
