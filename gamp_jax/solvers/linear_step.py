"""The linear step of VAMP, ADMM and EP, for a matrix Ã whose columns are scaled to norm 1.

Given u and z, it finds the u + δ that minimises `ratio` ‖δ‖² + ‖z − Ã (u + δ)‖².
"""

import abc
from typing import ClassVar, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import solve_triangular
from jax.scipy.sparse.linalg import cg
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from gamp_jax._backend import computed_in_float64
from gamp_jax._utils.lanczos import lanczos
from gamp_jax._utils.numerics import by_row, cast, contract, divide, or_one, safe_sqrt, squared
from gamp_jax.operators.base import AbstractFast, on_columns
from gamp_jax.operators.dense import Dense
from gamp_jax.operators.matrix import AbstractMatrix

Pair = tuple[Array, Array]
_LANCZOS_STEPS, _LANCZOS_PROBES = 40, 8
"""The spectrum is sampled by this many steps of Lanczos's method, from this many vectors."""


class Correction(NamedTuple):
    """A `Correction` is the solution of one linear step."""

    step: Array
    """This is the change δ of the signal."""
    leftover: Array
    """This is z − Ã (u + δ), computed in a form that does not cancel."""
    guess: Array | None = None
    """Conjugate gradients should start their next solve from this vector."""


class AbstractLinearStep(eqx.Module):
    """A linear step holds the matrix in a form in which its regularised systems are quick."""

    norms: Float[Array, " d"]
    """The columns of A are divided by these norms to give Ã."""
    live_rows: Bool[Array, " n"]
    """This marks the rows of A that are not empty."""
    is_entrywise: ClassVar[bool] = False
    """This is true if every entry has a precision of its own."""

    @abc.abstractmethod
    def times(self, u: Array) -> Array:
        """Return the product Ã u."""

    @abc.abstractmethod
    def solve(self, u: Array, z: Array, sent: Pair, guess: Array | None) -> tuple[Correction, Pair]:
        """Return the correction to u, and the precisions that the matrix adds to u and to z.

        `sent` holds the precisions with which the factors sent u and z, whose quotient is `ratio`.
        """

    def first_guess(self, u: Array, z: Array) -> Array | None:
        """Return the vector from which the first iterative solve starts, if there is one."""
        return None

    def conditioning(self) -> Array | None:
        """Return how many times as far as z each entry of u may have to move, if that is known."""
        return None


class EntrywiseStep(AbstractLinearStep):
    """Every entry of u and z has its own precision, which costs a d×d factorisation a step."""

    matrix: Dense
    is_entrywise: ClassVar[bool] = True

    @classmethod
    def of(cls, matrix: AbstractMatrix, dtype: DTypeLike) -> "EntrywiseStep":
        """Return the step for a matrix, with a dense copy of it in the precision `dtype`."""
        norms, live_rows, values = _scaled(matrix, dtype, False)
        return cls(norms, live_rows, Dense(values))

    def times(self, u: Array) -> Array:
        return self.matrix.times(u)

    def solve(self, u: Array, z: Array, sent: Pair, guess: Array | None) -> tuple[Correction, Pair]:
        # The system squares the matrix's condition number, which float32 cannot bear.
        parts = self.matrix, u, z, sent
        return computed_in_float64(lambda parts: EntrywiseStep._solve(*parts), parts)

    @staticmethod
    def _solve(matrix: Dense, u: Array, z: Array, sent: Pair) -> tuple[Correction, Pair]:
        """Do the work of `solve` for the `matrix` Ã, by a Cholesky factorisation."""
        values, residual = matrix.values, z - matrix.times(u)
        system = contract(jnp.conj(values.T) * sent[1][None], values) + jnp.diag(sent[0])
        identity = jnp.eye(len(system), dtype=system.dtype)
        half = solve_triangular(jnp.linalg.cholesky(system), identity, lower=True)
        step = Dense(half).adjoint_times(contract(half, matrix.adjoint_times(sent[1] * residual)))
        variances = (
            squared(half).sum(axis=0),
            squared(contract(values, jnp.conj(half.T))).sum(axis=1),
        )
        columns, rows = (
            jnp.maximum(divide(1, variance) - precision, 1e-12 * precision)
            for variance, precision in zip(variances, sent, strict=True)
        )
        return Correction(step, residual - matrix.times(step)), (columns, rows)


class AbstractScalarStep(AbstractLinearStep):
    """All of u shares one precision, and all of z another. Only their ratio matters."""

    eigenvalues: Array
    """These are the eigenvalues of Ã Ãᴴ. Those left out are 0."""
    counts: Array
    """Each eigenvalue counts this many times."""

    @abc.abstractmethod
    def correct(self, u: Array, z: Array, ratio: Array, guess: Array | None) -> Correction:
        """Return the δ that minimises `ratio` ‖δ‖² + ‖z − Ã (u + δ)‖²."""

    def solve(self, u: Array, z: Array, sent: Pair, guess: Array | None) -> tuple[Correction, Pair]:
        ratio = sent[0] / sent[1]
        # The directions that the data decide, and those that remain of u's and of z's.
        taken = jnp.sum(self.counts * self.eigenvalues / (self.eigenvalues + ratio))
        taken = jnp.maximum(taken, jnp.finfo(taken.dtype).tiny ** 0.5)
        rest, rank = jnp.sum(self.counts * ratio / (self.eigenvalues + ratio)), self.counts.sum()
        sizes = (jnp.sum(live, dtype=rest.dtype) for live in (self.norms > 0, self.live_rows))
        columns, rows = (jnp.where(size - rank > 0.5, size - rank, 0) + rest for size in sizes)
        added = sent[0] * divide(taken, columns), sent[1] * rows / taken
        return self.correct(u, z, ratio, guess), added

    def conditioning(self) -> Array | None:
        return self.apparent_conditioning()

    def apparent_conditioning(self) -> Array:
        """Return for each column 1/σ, for the least singular value σ, or more if it is a large one.

        A wide matrix's eigenvalues miss the columns that cancel, but their size shows them.
        """
        null = (4 * jnp.finfo(self.norms.dtype).eps) ** 2 * self.eigenvalues.max()
        least = jnp.min(
            self.eigenvalues, where=(self.counts > 0) & (self.eigenvalues > null), initial=1
        )
        typical = jnp.exp(
            divide(jnp.log(or_one(self.norms)).sum(), jnp.sum(self.norms > 0, dtype=least.dtype))
        )
        return jnp.maximum(lax.rsqrt(least), self.norms / typical)


class SVDStep(AbstractScalarStep):
    """This step is exact, from the singular value decomposition of the matrix."""

    left: Dense
    right: Dense
    """The matrix Ã equals `left` · diag(√eigenvalues) · `right`."""

    @classmethod
    def of(cls, matrix: AbstractMatrix, dtype: DTypeLike, evenly: bool) -> "SVDStep":
        """Factorise a matrix in the precision `dtype`. If `evenly`, all columns share one norm."""
        norms, live_rows, values = _scaled(matrix, dtype, evenly)
        # A singular value decomposition, since the Gram matrix loses half of the digits.
        left, singular, right = jnp.linalg.svd(values, full_matrices=False)
        is_kept = singular > max(values.shape) * jnp.finfo(dtype).eps * singular[0]
        left = jnp.where(is_kept[None] & live_rows[:, None], left, 0)
        right = jnp.where(is_kept[:, None] & (norms > 0)[None], right, 0)
        parts = live_rows, singular**2, is_kept.astype(dtype)
        return cls(norms, *parts, Dense(left), Dense(right))

    def times(self, u: Array) -> Array:
        return self.left.times(by_row(safe_sqrt(self.eigenvalues), u) * self.right.times(u))

    def correct(self, u: Array, z: Array, ratio: Array, guess: Array | None) -> Correction:
        eigenvalues, along = by_row(self.eigenvalues, u), self.left.adjoint_times(z)
        dual = (along - safe_sqrt(eigenvalues) * self.right.times(u)) / (eigenvalues + ratio)
        # At full rank nothing lies outside the range, and rounding must not say otherwise.
        outside = (self.counts.sum() < self.live_rows.sum(dtype=ratio.dtype)).astype(ratio.dtype)
        leftover = outside * z + self.left.times(ratio * dual - outside * along)
        return Correction(self.right.adjoint_times(safe_sqrt(eigenvalues) * dual), leftover)


class FromFactors(AbstractMatrix):
    """This is the matrix A that a factorisation stands for, in the factors' precision."""

    factors: SVDStep

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.factors.live_rows), len(self.factors.norms)

    def times(self, x: Array) -> Array:
        return self.factors.times(by_row(self.factors.norms, x) * x)

    def transpose_times(self, x: Array) -> Array:
        along = by_row(safe_sqrt(self.factors.eigenvalues), x) * self.factors.left.transpose_times(
            x
        )
        return by_row(self.factors.norms, x) * self.factors.right.transpose_times(along)

    def column_squares(self) -> Array:
        return self.factors.norms**2


class AbstractOperatorStep(AbstractScalarStep):
    """These steps use only products with the matrix, and hold no copy of it."""

    matrix: eqx.AbstractVar[AbstractMatrix]

    def times(self, u: Array) -> Array:
        return self.matrix.times(u / by_row(self.norms, u))

    def adjoint_times(self, z: Array) -> Array:
        """Return the product Ãᴴ z."""
        return self.matrix.adjoint_times(z) / by_row(self.norms, z)


class FastTransformStep(AbstractOperatorStep):
    """This step is exact for a fast operator, whose own transform diagonalises A Aᴴ."""

    matrix: AbstractFast  # pyright: ignore[reportIncompatibleVariableOverride]

    @classmethod
    def of(cls, matrix: AbstractFast) -> "FastTransformStep":
        """Return the step for a fast operator, whose columns all share one norm."""
        norms = _norms(matrix.column_squares(), True)
        eigenvalues = matrix.eigenvalues() / norms[0] ** 2
        return cls(norms, jnp.ones(len(eigenvalues), bool), eigenvalues, eigenvalues**0, matrix)

    def correct(self, u: Array, z: Array, ratio: Array, guess: Array | None) -> Correction:
        def solve(residual: Array) -> Array:
            return self.matrix.filtered(1 / (self.eigenvalues + ratio), residual)

        dual = on_columns(solve, z - self.times(u))
        return Correction(self.adjoint_times(dual), ratio * dual)


class ConjugateGradientStep(AbstractOperatorStep):
    """This step solves with the smaller of Ã Ãᴴ and Ãᴴ Ã by conjugate gradients."""

    matrix: AbstractMatrix

    @classmethod
    def of(cls, matrix: AbstractMatrix, evenly: bool) -> "ConjugateGradientStep":
        """Return the step for a matrix, whose spectrum is sampled by Lanczos's method.

        If `evenly`, all columns share one norm.
        """
        norms = _norms(matrix.column_squares(), evenly)
        norms, (rows, size) = jnp.where(norms > 0, norms, 1), matrix.shape
        bare = cls(norms, jnp.ones(rows, bool), norms, norms, matrix)
        signs = np.random.default_rng(0).choice([-1, 1], (min(rows, size), _LANCZOS_PROBES))
        probes = jnp.asarray(signs / len(signs) ** 0.5, matrix.dtype)
        values, weights = lanczos(bare.gram_times, probes, min(_LANCZOS_STEPS, len(signs)))
        counts = weights.ravel() * len(signs) / _LANCZOS_PROBES
        return cls(norms, bare.live_rows, jnp.maximum(values.ravel(), 0), counts, matrix)

    def conditioning(self) -> None:
        """Return None, since a few of Lanczos's steps miss the least eigenvalues."""

    @property
    def is_wide(self) -> bool:
        """Return whether the matrix has no more rows than columns."""
        return self.matrix.shape[0] <= self.matrix.shape[1]

    def gram_times(self, x: Array) -> Array:
        """Return Ã Ãᴴ x for a wide matrix, and otherwise Ãᴴ Ã x."""
        return (
            self.times(self.adjoint_times(x)) if self.is_wide else self.adjoint_times(self.times(x))
        )

    def first_guess(self, u: Array, z: Array) -> Array:
        return jnp.zeros_like(z if self.is_wide else u)

    def correct(self, u: Array, z: Array, ratio: Array, guess: Array | None) -> Correction:
        assert guess is not None

        def system(x: Array) -> Array:
            return self.gram_times(x) + ratio * x

        residual = z - self.times(u)
        target = residual if self.is_wide else self.adjoint_times(residual)
        # Only the change is solved for, so a loose solve is still exact at a fixed point.
        found = guess + cg(system, target - system(guess), tol=1e-3, maxiter=200)[0]
        if self.is_wide:
            return Correction(self.adjoint_times(found), ratio * found, found)
        return Correction(found, residual - self.times(found), found)


def _scaled(matrix: AbstractMatrix, dtype: DTypeLike, evenly: bool) -> tuple[Array, Array, Array]:
    """Return the columns' norms, a mask of the rows that are not empty, and the entries of Ã."""
    values = cast(matrix.to_array(), dtype)
    norms = _norms(squared(values).sum(axis=0), evenly)
    return norms, jnp.any(values != 0, axis=1), values * divide(1, norms)[None]


def _norms(squares: Array, evenly: bool) -> Array:
    """Return the columns' norms from their `squares`, or if `evenly` their root mean square."""
    return safe_sqrt(jnp.full_like(squares, squares.mean()) if evenly else squares)
