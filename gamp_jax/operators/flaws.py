"""A look at every column of a matrix, for the flaws that a sample of its rows does not show.

A few repeated or dependent columns hardly change the matrix as a whole, but AMP's variances for
those coordinates are far too small. Throughout, Ã is the n×d matrix with columns scaled to norm 1.
"""

import enum
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from jax.scipy.sparse.linalg import cg
from jaxtyping import Array, Float, Int
from scipy import special

from gamp_jax._backend import compiled
from gamp_jax._utils.numerics import add_to_diagonal, contract, divide, safe_sqrt, squared
from gamp_jax.operators.base import AbstractOperator
from gamp_jax.operators.dense import Dense, as_matrix
from gamp_jax.operators.design import LEAST_SIDE
from gamp_jax.operators.matrix import AbstractMatrix


class Flaw(enum.IntEnum):
    """A `Flaw` is a reason why AMP's theory may not hold for a run.

    Of several, the one with the largest value is reported.
    """

    NONE = 0
    RESCALED = enum.auto()
    """Noise or columns are uneven. The variances allow for that, and state evolution does not."""
    OUTLYING = enum.auto()
    """Some columns are too large or small for their own variances, but not for state evolution."""
    UNEVEN = enum.auto()
    """Some column's squared norm is 8 or more times the mean, or at most an eighth of it."""
    CORRELATED = enum.auto()
    """The columns as a whole are more correlated than independent ones would be."""
    DEPENDENT = enum.auto()
    """Some columns nearly repeat others, or are nearly combinations of them."""
    TRANSFORM = enum.auto()
    """The matrix is a fast transform with no random signs."""
    SMALL = enum.auto()
    """The matrix has fewer than `LEAST_SIDE` rows or columns."""
    MISFIT = enum.auto()
    """The residuals do not fit the model."""


_RIDGE = 0.01
"""This is added to the diagonal of ÃᴴÃ, so that a wide matrix has an inverse too."""
_BLOCK = 512
"""This many columns are compared with the others at a time, which bounds the memory."""
_PROBES = 32
"""A thorough look at a large matrix multiplies it by this many random vectors."""
_PARTNERS = 8
"""Each column is regressed on this many others, which are those closest to it."""
_MOST_SKETCHED, _MOST_COMPARISON_FLOPS = 2**25, 3e11
"""These bound the entries of a large matrix's sketch, and the work of comparing its columns."""


def is_affordable(matrix: AbstractMatrix, is_thorough: bool = True) -> bool:
    """Return whether the matrix can be made dense, and all its columns compared."""
    rows, size = matrix.shape
    return rows * size <= 2**26 and rows * size**2 <= (2e11 if is_thorough else 1e9)


def flaw_of(matrix: AbstractMatrix, is_thorough: bool) -> Int[Array, ""]:
    """Return the worst `Flaw` of a matrix. Unless it `is_thorough`, the look costs about a run."""
    if min(matrix.shape) < LEAST_SIDE:
        return jnp.int32(Flaw.SMALL)
    if is_affordable(matrix, is_thorough):
        return _flaw_of_entries(matrix)
    return _flaw_of_products(matrix, is_thorough)


def flaw_of_array(matrix: np.ndarray) -> Flaw:
    """Return the worst `Flaw` of a NumPy array, after a thorough look."""
    return Flaw(int(flaw_of(as_matrix(matrix), is_thorough=True)))


@compiled
def _flaw_of_entries(matrix: AbstractMatrix) -> Int[Array, ""]:
    """Return the worst flaw of a matrix, from the exact inner products of all its columns."""
    values = matrix.to_array()
    (rows, size), squares = values.shape, squared(values).sum(axis=0)
    unit = values * divide(1, safe_sqrt(squares))[None]
    partners, cosines, power = _closest_columns(unit)
    # Sparse or heavy-tailed columns agree by chance more than Gaussian ones, so the variance of
    # each cosine is measured from the squared entries.
    spread = rows * jnp.sum(squared(unit * unit[:, partners[:, 0]]), axis=0) / (1 + 2 * cosines**2)
    chance = _chance_cosine(rows, size)
    bounds = jnp.clip(chance * safe_sqrt(jnp.maximum(spread, 1)), 0.25, max(chance, 0.7))
    freedom = abs(rows - size) + 2 * _RIDGE**0.5 * min(rows, size)
    inflation = jnp.max(_ridge_variances(unit), where=squares > 0, initial=0)
    is_dependent = jnp.any(cosines > bounds) | (
        inflation > _usual_variance(rows, size) * max(1.6, math.exp(4.5 * (2 / freedom) ** 0.5))
    )
    if rows < 2 * size:  # In a taller matrix, the ridge variances show every combination.
        is_dependent |= jnp.any(_is_combination(unit, partners) & (squares > 0))
    return _worst(squares, power, rows, is_dependent)


@compiled
def _flaw_of_products(matrix: AbstractMatrix, is_thorough: bool) -> Int[Array, ""]:
    """Return the worst flaw of a large matrix, from its products with random vectors.

    A look that is not thorough takes three products, and misses dependences among few columns.
    """
    (rows, size), keys = matrix.shape, jax.random.split(jax.random.key(0), 4)
    squares = matrix.column_squares()
    if isinstance(matrix, AbstractOperator):  # Its norms are only estimates.
        squares = jnp.full_like(squares, squares.mean())
    scales = divide(1, safe_sqrt(squares))[:, None]

    def normals(key: Array, *shape: int) -> Array:
        return jax.random.normal(key, shape, matrix.dtype)

    def gram_times(x: Array) -> Array:
        return scales * matrix.adjoint_times(matrix.times(scales * x))

    probes = jnp.where(scales > 0, normals(keys[0], size, _PROBES if is_thorough else 4), 0)
    power = jnp.mean(squared(gram_times(probes) - probes))
    # The sampling error of the probes is not held against the matrix.
    power /= 1 + 4 * (2 / min(rows, size) / probes.shape[1]) ** 0.5
    if not is_thorough:
        return _worst(squares, power, rows, jnp.array(False))
    depth = min(max(_MOST_SKETCHED // max(rows, size), 16), 256)
    sketch = matrix.adjoint_times(normals(keys[1], rows, depth))
    is_dependent = _closest_in_order(sketch) > max(_chance_cosine(depth, size), 0.8)
    if 2 * rows > size:  # In a wider matrix, a dependence among many columns changes little.
        # The solutions have the covariance (ÃᴴÃ + ridge)⁻¹.
        noise = scales * matrix.adjoint_times(normals(keys[2], rows, _PROBES))
        noise += _RIDGE**0.5 * probes
        draws = cg(lambda x: gram_times(x) + _RIDGE * x, noise, tol=1e-3, maxiter=200)[0]
        chance = float(special.chdtri(_PROBES, 1e-4 / size)) / _PROBES
        is_dependent |= squared(draws).mean(axis=1).max() > chance * _usual_variance(rows, size)
    return _worst(squares, power, rows, is_dependent)


def _worst(squares: Array, power: Array, rows: int, is_dependent: Array) -> Int[Array, ""]:
    """Return the worst `Flaw` that these measurements of a matrix show.

    `squares` holds the columns' squared norms. `power` is the mean over columns of the sum of
    squared cosines with the others, which for independent entries is about d/n.
    """
    size = len(squares)
    spread = jnp.maximum(squares.max() / squares.mean(), squares.mean() / squares.min())
    findings = {
        Flaw.DEPENDENT: is_dependent,
        Flaw.CORRELATED: power > (1.1 + 12 / size) * (size - 1) / rows,
        Flaw.UNEVEN: ~(spread < 8),
        Flaw.OUTLYING: spread > 1.7,
    }
    flaws = [jnp.where(found, jnp.int32(flaw), 0) for flaw, found in findings.items()]
    return jnp.stack(flaws).max()


def _chance_cosine(rows: int, size: int) -> float:
    """Return the cosine that some pair of `size` Gaussian vectors exceeds once in 10,000 times."""
    ratio = -float(special.stdtrit(rows - 1, 1e-4 / size**2))
    return ratio / (ratio**2 + rows - 1) ** 0.5


def _closest_columns(unit: Float[Array, "n d"]) -> tuple[Array, Array, Array]:
    """Return each column's closest others, its largest cosine, and the mean of Σ cosine²."""
    places = jnp.arange(unit.shape[1], dtype=jnp.int32)

    def compare(place: Array) -> tuple[Array, Array, Array]:
        squares = jnp.where(places == place, 0, squared(contract(jnp.conj(unit[:, place]), unit)))
        closest = jax.lax.top_k(squares.at[place].set(-1), _PARTNERS)[1]
        return closest, safe_sqrt(squares.max()), squares.sum()

    partners, cosines, sums = jax.lax.map(compare, places, batch_size=min(_BLOCK, len(places)))
    return partners, cosines, sums.mean()


def _is_combination(unit: Float[Array, "n d"], partners: Int[Array, "d k"]) -> Array:
    """Return whether each column is all but a combination of its partners, as a dummy is."""
    (rows, size), count = unit.shape, partners.shape[1]
    rarity = 1e-4 / size / math.comb(size, count)
    chance = float(special.betaincinv((rows - count) / 2, count / 2, rarity))

    def unexplained(pair: tuple[Array, Array]) -> Array:
        others = Dense(unit[:, pair[1]])
        gram, pull = others.adjoint_times(others.values), others.adjoint_times(pair[0])
        fit = others.times(jnp.linalg.solve(add_to_diagonal(gram, 1e-4), pull))
        return squared(pair[0] - fit).sum()

    shares = jax.lax.map(unexplained, (unit.T, partners), batch_size=min(_BLOCK, size))
    return shares < min(max(chance, 1e-5), 0.1)


def _closest_in_order(sketch: Float[Array, "d depth"]) -> Array:
    """Return the largest cosine of two rows, among as many pairs as can be afforded.

    The rows are sorted by their first entry, which keeps those that repeat each other close.
    """
    size, depth = sketch.shape
    unit = sketch * divide(1, safe_sqrt(squared(sketch).sum(axis=1)))[:, None]
    width = min(size, max(2 * _BLOCK, int(_MOST_COMPARISON_FLOPS / size / depth)))
    unit = unit[jnp.argsort(jnp.abs(unit[:, 0]))]
    padded = jnp.pad(unit, ((0, width + _BLOCK), (0, 0)))

    def compare(start: Array) -> Array:
        window = jax.lax.dynamic_slice_in_dim(padded, start, width + _BLOCK)
        products = contract(jnp.conj(window[:_BLOCK]), window, (1, 1))
        return jnp.abs(jnp.triu(products, 1)).max()

    return jax.lax.map(compare, jnp.arange(0, size, _BLOCK, dtype=jnp.int32)).max()


def _ridge_variances(unit: Float[Array, "n d"]) -> Array:
    """Return the diagonal of (ÃᴴÃ + ridge)⁻¹, by way of the smaller Gram matrix."""
    rows, size = unit.shape
    side = Dense(jnp.conj(unit.T) if rows < size else unit)
    factor = jnp.linalg.cholesky(add_to_diagonal(side.adjoint_times(side.values), _RIDGE))
    target = unit if rows < size else jnp.eye(size, dtype=unit.dtype)
    sums = squared(solve_triangular(factor, target, lower=True)).sum(axis=0)
    return (1 - sums) / _RIDGE if rows < size else sums


def _usual_variance(rows: int, size: int) -> float:
    """Return an entry of the diagonal of (ÃᴴÃ + ridge)⁻¹ for a matrix of independent entries.

    It comes from the law of Marchenko and Pastur.
    """
    ratio = size / rows
    slope = _RIDGE + 1 - ratio
    return 2 / (slope + (slope**2 + 4 * _RIDGE * ratio) ** 0.5)
