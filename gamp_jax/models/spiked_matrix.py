"""These functions measure a user's spiked matrix, and bring it to the law that AMP assumes.

The data are taken to be Y_ij = a_i + b_j + r_i c_j (√(snr/d) g_i h_j u_i·v_j + W_ij), with offsets
a and b, noise levels r and c, and gains g and h. Where only the noise is uneven, the gains are 1/r
and 1/c. Where whole rows or columns are in units of their own, the gains are 1.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from gamp_jax._backend import compiled
from gamp_jax._utils.lanczos import lanczos
from gamp_jax._utils.numerics import contract, divide, norm, or_one, safe_sqrt
from gamp_jax.operators.dense import Dense
from gamp_jax.operators.matrix import AbstractMatrix

_ROUNDS, _POWER_STEPS, _LANCZOS_PRODUCTS = 4, 12, 16
"""These count the refits of the noise, the power steps in each, and the products in Lanczos."""
_EXPONENTS, _PREFERENCES = (-1.0, 0.0, 1.0), (4.0, 0.0, 0.0)
"""A gain is one of these powers of the noise level. The last is that of counts, as in a graph.
The first is taken unless the data favour another by this many nats."""
_STRONG = 0.05
"""A spike with this much of the noise's power is fitted before the noise is measured."""

Sides = tuple[Array, ...]
"""This pair holds one number for each row, and one for each column."""


class Expected(NamedTuple):
    """`Expected` holds what a model says of its matrix, in units where the noise has variance 1."""

    mean: Array
    """The entries have this mean."""
    diagonal: Array
    """The diagonal of a symmetric matrix has this mean."""
    power: Array
    """The entries have this mean square."""
    spreads: tuple[Array, Array]
    """The spike adds these variances to the means of rows and of columns, over the noise's."""
    kurtoses: tuple[Array, Array]
    """E[u⁴]/E[u²]² and E[v⁴]/E[v²]² say how much of the spike a few entries may hold."""


class Standardised(NamedTuple):
    """A `Standardised` holds a spiked matrix in AMP's units, and the gains of its spike's rows."""

    values: Float[Array, "n d"]
    """This is the matrix with no offsets, and with noise of variance 1."""
    gains: Sides


@compiled
def looks_plain(
    matrix: AbstractMatrix,
    diagonal: Array | None,
    mean_square: Array,
    expected: Expected,
    is_symmetric: bool,
) -> Bool[Array, ""]:
    """Return whether the spike is weak, and rows and columns have the expected means and sizes."""
    noise = or_one(mean_square) / expected.power
    is_plain = (expected.power < 1 + _STRONG) & _is_centred(matrix, noise, expected, is_symmetric)
    is_plain &= ~_is_uneven(matrix.column_squares(), matrix.shape[0])
    if not is_symmetric:
        is_plain &= ~_is_uneven(matrix.row_squares(), matrix.shape[1])
    if diagonal is not None:
        is_plain &= ~_is_odd(diagonal / safe_sqrt(noise) - expected.diagonal)
    return is_plain | (mean_square == 0)


@compiled
def noise_beside_spike(
    matrix: AbstractMatrix, mean_square: Array, expected: Expected, is_symmetric: bool, rank: int
) -> tuple[Bool[Array, ""], Array]:
    """Return whether the matrix is a plausible spike plus even noise, and the noise's variance.

    A strong or sparse spike makes rows uneven, and its power strays far from the prior's mean. So
    its singular vectors are fitted, and the noise is judged by what they leave.
    """
    values = matrix.to_array()
    rows, size = values.shape
    start = jax.random.normal(jax.random.key(0), (size, rank), values.dtype)
    left, right = _low_rank(values, start, False, 2 * _POWER_STEPS)
    residual = values - contract(left, right.T)
    noise = jnp.sum(residual**2) / max((rows - rank) * (size - rank + is_symmetric), 1)
    total, energy = or_one(mean_square) / expected.power, size * (expected.power - 1)
    fits = (noise > 0) & _is_centred(matrix, total, expected, is_symmetric)
    # A huge row or entry has singular vectors too, but no draw from the priors looks like them.
    most = 30 * (energy * rows + (rows**0.5 + size**0.5) ** 2) * noise
    fits &= (jnp.sum(left**2) < most) | jnp.isinf(expected.spreads[0])
    for axis, vectors, kurtosis in zip((1, 0), (left, right), expected.kurtoses, strict=True):
        squares = jnp.sum(vectors**2, axis=1)
        fits &= squares.max() <= 12 * jnp.maximum(kurtosis, 3) * squares.mean()
        # A sparse spike that is too weak for the fit still shows in its largest rows.
        hidden = jnp.clip(8 * (kurtosis - 3) * energy / size, 0, 1.5)
        if axis == 1 or not is_symmetric:
            fits &= ~_is_uneven(jnp.sum(residual**2, axis), values.shape[axis], hidden)
        else:
            fits &= ~_is_odd(divide(jnp.diagonal(residual), safe_sqrt(noise)), hidden)
    return fits, noise


@compiled
def standardised(
    matrix: AbstractMatrix, expected: Expected, is_symmetric: bool, rank: int, may_scale: bool
) -> Standardised:
    """Return the matrix less its offsets, divided by its noise levels, and the spike's gains.

    The levels are measured with a spike of this `rank` left out. Columns are only rescaled if
    `may_scale`, since their prior must then allow for gains.
    """
    given = matrix.to_array()
    (rows, size), dtype = given.shape, given.dtype
    on_diagonal = jnp.eye(rows, size, dtype=bool) & is_symmetric
    # A constant row or column, such as that of a node with no edges, says nothing. Its level is 0.
    highest, lowest = (jnp.where(on_diagonal, end, given) for end in (-jnp.inf, jnp.inf))
    levels = tuple((highest.max(axis) > lowest.min(axis)).astype(dtype) for axis in (1, 0))
    alive = or_one(levels[0].mean()), or_one(levels[1].mean())
    # A few huge entries on a diagonal must not pass for a mean.
    bare = jnp.where(on_diagonal, 0, given)
    given -= bare.sum() / (rows * size - is_symmetric * size)
    diagonal, given = jnp.diagonal(given), jnp.where(on_diagonal, 0, given)

    def whitened(levels: Sides, is_rough: bool = True) -> Array:
        """Return the matrix divided by these noise `levels`, less the offsets of its sides.

        Unless `is_rough`, a side's means stay if noise alone could explain them.
        """
        weights = [divide(1, level) for level in levels]
        values = given * weights[0][:, None] * weights[1][None]
        units = [weight * divide(1, norm(weight)) for weight in weights]
        means = contract(values, units[1]), contract(units[0], values)
        both = contract(units[0], means[0])
        parts = [mean - both * unit for mean, unit in zip(means, units, strict=True)]
        # The means of a side stay if they hold part of the spike, or are only noise.
        parts = [
            jnp.where((spread < 0.1) & (is_rough | _has_offsets(part, spread, expected)), part, 0)
            for spread, part in zip(expected.spreads, parts, strict=True)
        ]
        values -= jnp.outer(parts[0] + both * units[0], units[1]) + jnp.outer(units[0], parts[1])
        return jnp.where(on_diagonal, 0, values)

    def rescaled(levels: Sides, squares: Array) -> Sides:
        """Return the noise `levels`, corrected by the whitened matrix's squared entries."""
        by_row = squares.mean(axis=1) / alive[1]
        if is_symmetric:
            total = by_row.mean() / alive[0]
            return (
                levels[0] * safe_sqrt(divide(by_row if may_scale else total, safe_sqrt(total))),
            ) * 2
        by_column = divide(squares, by_row[:, None]).mean(axis=0) / alive[0]
        return levels[0] * safe_sqrt(by_row), levels[1] * (safe_sqrt(by_column) if may_scale else 1)

    def refine(state: tuple, _: None) -> tuple[tuple, None]:
        levels, right, _ = state
        values = whitened(levels)
        left, right = _low_rank(values, right, is_symmetric)
        residual = jnp.where(on_diagonal, 0, values - contract(left, right.T))
        return (rescaled(levels, residual**2), right, left), None

    levels = jax.lax.fori_loop(0, 3, lambda _, old: rescaled(old, whitened(old) ** 2), levels)
    start = jax.random.normal(jax.random.key(0), (size, rank), dtype)
    state = levels, start, jnp.zeros((rows, rank), dtype)
    levels, right, left = jax.lax.scan(refine, state, length=_ROUNDS)[0]
    levels = tuple(
        jnp.where(_is_uneven(level**2, terms), level, safe_sqrt(jnp.mean(level**2)))
        for level, terms in zip(levels, (size, rows), strict=True)
    )
    values = whitened(levels, False)
    sharpness = safe_sqrt(1 - divide((rows**0.5 + size**0.5) ** 2, jnp.sum(left**2, axis=0).max()))
    share = jnp.clip(2 * sharpness / (1 + sharpness), 0, 0.99)
    gains = _gains(levels[0], left, share), _gains(levels[1], right, share)
    gains = (gains[1],) * 2 if is_symmetric else gains
    values += expected.mean * jnp.outer(gains[0], gains[1])
    if is_symmetric:
        diagonal = divide(diagonal, levels[0] ** 2) + expected.mean
        left, right = _low_rank(jnp.where(on_diagonal, 0, values), right, True)
        fitted = jnp.sum(left * right, axis=1)
        diagonal = jnp.where(_is_odd(diagonal - fitted), fitted, diagonal)
        values = jnp.where(on_diagonal, diagonal[None], values)
    return Standardised(values, gains)


def leftover(matrix: AbstractMatrix, found: Float[Array, "d rank"], is_symmetric: bool) -> Array:
    """Return a lower bound on the norm of the matrix outside the span of `found`, by Lanczos."""
    left, singular, _ = jnp.linalg.svd(found, full_matrices=False)
    known = Dense(jnp.where((singular > 1e-3 * singular[0])[None], left, 0))

    def outside(x: Array) -> Array:
        return x - known.times(known.transpose_times(x))

    def times(x: Array) -> Array:
        image = matrix.times(x)
        return outside(image if is_symmetric else matrix.transpose_times(image))

    start = outside(jax.random.normal(jax.random.key(1), (len(found),), found.dtype))
    steps = _LANCZOS_PRODUCTS // (1 if is_symmetric else 2)
    largest = jnp.abs(lanczos(times, divide(start, norm(start)), steps)[0]).max()
    return largest if is_symmetric else safe_sqrt(largest)


def _is_centred(
    matrix: AbstractMatrix, noise: Array, expected: Expected, is_symmetric: bool
) -> Array:
    """Return whether the noise and a spike from the priors explain the means of the matrix."""
    rows, size = matrix.shape
    sums = [matrix.times(jnp.ones(size, matrix.dtype))]
    if not is_symmetric:
        sums.append(matrix.transpose_times(jnp.ones(rows, matrix.dtype)))
    offset = sums[0].mean() / size / safe_sqrt(noise) - expected.mean
    of_spike = 6 * safe_sqrt(expected.spreads[0] + expected.spreads[1]) + 20 * safe_sqrt(
        expected.power - 1
    )
    # An offset this small adds a singular value of a fifth of the least that AMP can detect.
    harmless = 0.2 / (rows * size) ** 0.25
    is_centred = jnp.abs(offset) < jnp.maximum(harmless, (6 + of_spike) / (rows * size) ** 0.5)
    for totals, spread, terms in zip(sums, expected.spreads, (size, rows), strict=False):
        means = (totals - totals.mean()) / safe_sqrt(terms * noise)
        is_centred &= ~_has_offsets(means, spread, expected)
    return is_centred


def _has_offsets(means: Array, spread: Array, expected: Expected) -> Array:
    """Return whether centred means, in units of their noise, vary more than the model allows."""
    allowed = 1 + spread + 12 * (expected.power - 1)
    return jnp.mean(means**2) > allowed * (1 + 6 * (2 / len(means)) ** 0.5)


def _is_uneven(squares: Array, terms: int, hidden: Array | float = 0) -> Array:
    """Return whether mean squares of `terms` entries each vary more than Gaussian noise does.

    A spike may add `hidden` times the noise's variance to a few of them.
    """
    ratios, tail = divide(squares, squares.mean()), (math.log(len(squares)) + 9) / terms
    is_spread = ratios.var() > 0.01 + hidden**2 / len(squares) + 2 / terms * (
        1 + 6 * (2 / len(squares)) ** 0.5
    )
    return is_spread | (ratios.max() > hidden + max(1.5, 1 + 2 * tail**0.5 + 2 * tail))


def _is_odd(excess: Array, hidden: Array | float = 0) -> Array:
    """Return whether a diagonal's `excess` over the spike's moves eigenvalues more than noise.

    A spike may add `hidden` times √d to a few entries.
    """
    size = len(excess)
    is_shifted = jnp.abs(excess.mean()) > 0.02 * size**0.5 + (50 / size) ** 0.5
    return is_shifted | (jnp.abs(excess).max() > 7 + (0.2 + hidden) * size**0.5)


def _low_rank(
    values: Array, right: Array, lacks_diagonal: bool, steps: int = _POWER_STEPS
) -> tuple[Array, Array]:
    """Return L and an orthonormal R, improved from `right`, such that L Rᵀ is close to `values`.

    If the matrix has zeros in place of its diagonal, the fit's own diagonal stands in for it.
    """
    matrix = Dense(values)

    def advance(_: int, fit: tuple[Array, Array]) -> tuple[Array, Array]:
        left, right = fit
        fill = jnp.sum(left * right, axis=1, keepdims=True) if lacks_diagonal else None
        image = matrix.transpose_times(left)
        right = jnp.linalg.qr(image if fill is None else image + fill * left)[0]
        image = matrix.times(right)
        return image if fill is None else image + fill * right, right

    right = jnp.linalg.qr(right)[0]
    return jax.lax.fori_loop(0, steps, advance, (matrix.times(right), right))


def _gains(levels: Array, vectors: Array, share: Array) -> Array:
    """Return the power of the noise levels that best explains the sizes of the spike's entries.

    The spike makes up this `share` of the leading singular `vectors`, and noise the rest.
    """
    levels = divide(levels, safe_sqrt(jnp.mean(levels**2)))
    squares = divide(vectors**2, jnp.mean(vectors**2, axis=0)[None]).mean(axis=1)
    gains = jnp.stack([jnp.where(levels > 0, or_one(levels) ** p, 0) for p in _EXPONENTS])
    variances = 1 - share + share * divide(gains**2, jnp.mean(gains**2, axis=1)[:, None])
    scores = -jnp.sum(squares[None] / variances + jnp.log(variances), axis=1) / 2
    return gains[jnp.argmax(scores + jnp.array(_PREFERENCES, levels.dtype))]
