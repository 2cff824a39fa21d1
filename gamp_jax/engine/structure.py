"""The second moments of a structured matrix: A = Σ_t L_t G_t R_t, with independent G_t.

R_t² and L_t² are covariances on the source's and on the target's rows. Every term t then has its
own coefficients, b_t from Tr(R_t² ∂f/∂x) and κ_t from ⟨m, R_t² m⟩, and its Onsager term is
L_t² m b_t. A variance profile has a term for each block of columns, and a mixture one for each
cluster.
"""

import abc
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from gamp_jax._utils.numerics import contract, divide, matrix_root, safe_sqrt
from gamp_jax.ranges import Constant, Positive


class AbstractSide(eqx.Module):
    """One covariance for each term, on the rows of one vertex."""

    mixes_rows: ClassVar[bool] = False
    """Whether the covariances have entries off their diagonals."""

    @property
    @abc.abstractmethod
    def terms(self) -> int: ...

    @abc.abstractmethod
    def each(
        self, parts: Float[Array, "terms rows ..."], half: bool
    ) -> Float[Array, "terms rows ..."]:
        """Each part times its term's covariance or, if `half`, the covariance's square root."""

    @abc.abstractmethod
    def levels(self) -> Float[Array, " terms"]:
        """The mean of each covariance's diagonal."""

    @abc.abstractmethod
    def localise(self, coefficients: Float[Array, "terms ..."], rows: int) -> Array:
        """The terms' coefficients as a rule reads them."""

    @abc.abstractmethod
    def whiten(self, x: Float[Array, "rows columns"]) -> Array:
        """Multiply `x` by the pseudo-inverse of the square root of the only term's covariance."""

    def spread(
        self, x: Float[Array, "rows ..."], half: bool = False
    ) -> Float[Array, "terms rows ..."]:
        return self.each(jnp.broadcast_to(x, (self.terms, *x.shape)), half)

    def combine(self, parts: Float[Array, "terms rows ..."], half: bool = False) -> Array:
        return self.each(parts, half).sum(axis=0)


class Diagonal(AbstractSide):
    """Variances for equal runs of consecutive rows."""

    variances: Positive
    """[terms, blocks]."""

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
        """Summed over terms, for each row; or once, if all rows are alike."""
        is_uniform = self.variances.shape[1] == 1
        return contract(self.variances[:, 0] if is_uniform else self.by_row(rows).T, coefficients)


class Full(AbstractSide):
    """Covariances of d coordinates. With more rows, each coordinate has a run of replicas."""

    covariances: Constant
    """[terms, d, d], like their square roots."""
    roots: Constant
    norms: Constant
    """The largest eigenvalue of each."""
    mixes_rows: ClassVar[bool] = True

    @classmethod
    def of(cls, covariances: Any) -> "Full":
        """Works in NumPy on NumPy input, and so in double precision."""
        if isinstance(covariances, jax.Array):
            norms = jnp.linalg.eigvalsh(jax.lax.stop_gradient(covariances))[:, -1]
            return cls(covariances, jax.vmap(matrix_root)(covariances), norms)
        values, vectors = np.linalg.eigh(covariances)
        roots = (vectors * np.sqrt(values.clip(0))[:, None]) @ vectors.mT
        return cls(covariances, roots, values[:, -1])  # pyright: ignore[reportArgumentType]

    @property
    def terms(self) -> int:
        return len(self.covariances)

    def each(self, parts: Array, half: bool) -> Array:
        matrices = self.roots if half else self.covariances
        stacked = parts.reshape(*matrices.shape[:2], -1)
        return jnp.matmul(matrices, stacked, precision="highest").reshape(parts.shape)

    def levels(self) -> Array:
        return jnp.diagonal(self.covariances, axis1=1, axis2=2).mean(axis=1)

    def whiten(self, x: Array) -> Array:
        return contract(jnp.linalg.pinv(self.roots[0], 1e-3, hermitian=True), x)

    def localise(self, coefficients: Array, rows: int) -> Array:
        """As they are: the rule must apply the covariances itself."""
        return coefficients[0] if self.terms == 1 else coefficients


class Structure(eqx.Module):
    source: AbstractSide
    target: AbstractSide

    def reversed(self) -> "Structure":
        return Structure(self.target, self.source)

    def colour(self, values: Float[Array, "target source"]) -> Float[Array, "target source"]:
        """Give independent entries of variance 1 this structure. Terms must not overlap."""
        source, target = self.source, self.target
        if isinstance(source, Diagonal) and isinstance(target, Diagonal):
            rows, columns = values.shape
            return values * safe_sqrt(contract(target.by_row(rows).T, source.by_row(columns)))

        def add(total: Array, term: Structure) -> tuple[Array, None]:
            term = jax.tree.map(lambda x: x[None], term)
            right = term.source.each(values.T[None], half=True)[0].T
            return total + term.target.each(right[None], half=True)[0], None

        return jax.lax.scan(add, jnp.zeros_like(values), self)[0]


def block_of_row(rows: int, blocks: int) -> Array:
    """Cuts `rows` into runs whose lengths differ by at most 1."""
    places = jnp.arange(rows, dtype=jnp.int32)
    if rows * blocks < 2**31:
        return places * blocks // rows
    starts = jnp.array([-(-block * rows // blocks) for block in range(1, blocks)], jnp.int32)
    return jnp.searchsorted(starts, places, "right")
