"""The two kinds of covariance on the rows of a vertex: diagonal ones, and full matrices."""

from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from gamp_jax._utils.numerics import contract, divide, matrix_root, safe_sqrt
from gamp_jax.engine.matrix_structure import AbstractSide
from gamp_jax.ranges import Constant, Positive

_LEAST_ROOT = 1e-3
"""Whitening takes an eigenvalue of a covariance's root for 0 below this share of the largest."""


class Diagonal(AbstractSide):
    """A `Diagonal` cuts the rows into equal blocks, and gives each a variance for each term."""

    variances: Positive
    """The variances have the shape [terms, blocks]."""

    @property
    def terms(self) -> int:
        return len(self.variances)

    def by_row(self, rows: int) -> Float[Array, "terms rows"]:
        blocks = self.variances.shape[1]
        if rows % blocks == 0:
            return jnp.repeat(self.variances, rows // blocks, axis=1)
        return self.variances[:, block_of_row(rows, blocks)]

    def each(self, parts: Array, half: bool) -> Array:
        side = Diagonal(safe_sqrt(self.variances)) if half else self
        return parts * side.by_row(parts.shape[1]).reshape(
            parts.shape[:2] + (1,) * (parts.ndim - 2)
        )

    def levels(self) -> Array:
        return self.variances.mean(axis=1)

    def whiten(self, x: Array) -> Array:
        return divide(x, jnp.sqrt(self.by_row(len(x)).T))

    def localise(self, coefficients: Array, rows: int) -> Array:
        """Return Σ_t variance_t·coefficient_t for each row, or just once if there is one block."""
        is_uniform = self.variances.shape[1] == 1
        return contract(self.variances[:, 0] if is_uniform else self.by_row(rows).T, coefficients)


class Full(AbstractSide):
    """A `Full` holds a covariance matrix of d coordinates for each term.

    In the limit a vertex may have more than d rows. Each coordinate then has a run of consecutive
    rows, which are its replicas.
    """

    covariances: Constant
    """The covariances have the shape [terms, d, d]."""
    roots: Constant
    """These are the symmetric square roots of the covariances."""
    norms: Constant
    """These are the largest eigenvalues of the covariances."""
    mixes_rows: ClassVar[bool] = True

    @classmethod
    def of(cls, covariances: Array | np.ndarray) -> "Full":
        """Return the side with these covariances, [terms, d, d], after finding their roots.

        NumPy input is factorised in NumPy, and so may keep double precision.
        """
        if isinstance(covariances, jax.Array):
            norms = jnp.linalg.eigvalsh(jax.lax.stop_gradient(covariances))[:, -1]
            return cls(covariances, jax.vmap(matrix_root)(covariances), norms)
        values, vectors = np.linalg.eigh(covariances)
        roots = (vectors * np.sqrt(values.clip(0))[:, None]) @ vectors.mT
        return cls(covariances, roots, values[:, -1])  # pyright: ignore[reportArgumentType]

    @property
    def terms(self) -> int:
        return len(self.covariances)

    def by_row(self, rows: int) -> Array:
        return Diagonal(jnp.diagonal(self.covariances, axis1=1, axis2=2)).by_row(rows)

    def each(self, parts: Array, half: bool) -> Array:
        matrices = self.roots if half else self.covariances
        stacked = parts.reshape(*matrices.shape[:2], -1)
        return jnp.matmul(matrices, stacked, precision="highest").reshape(parts.shape)

    def levels(self) -> Array:
        return jnp.diagonal(self.covariances, axis1=1, axis2=2).mean(axis=1)

    def whiten(self, x: Array) -> Array:
        return contract(jnp.linalg.pinv(self.roots[0], _LEAST_ROOT, hermitian=True), x)

    def localise(self, coefficients: Array, rows: int) -> Array:
        """Return the coefficients as they are, since the rule must apply the covariances itself.

        With one term, the axis of terms is dropped.
        """
        return coefficients[0] if self.terms == 1 else coefficients


def block_of_row(rows: int, blocks: int) -> Array:
    """Return the block of each row, when `rows` are cut into `blocks` nearly equal runs.

    The lengths of the runs differ by at most 1.
    """
    places = jnp.arange(rows, dtype=jnp.int32)
    if rows * blocks < 2**31:
        return places * blocks // rows
    starts = jnp.array([-(-block * rows // blocks) for block in range(1, blocks)], jnp.int32)
    return jnp.searchsorted(starts, places, "right")
