"""A structured matrix is a sum of terms, A = Σ_t L_t G_t R_t, with independent plain G_t.

R_t² and L_t² are covariances on the source's and on the target's rows. Every term t then has its
own coefficients, b_t from Tr(R_t² ∂f/∂x) and κ_t from ⟨m, R_t² m⟩, and its Onsager term is L_t² m
b_t. A variance profile has a term for each block of columns, and a mixture one for each cluster.
"""

import abc
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from gamp_jax._utils.numerics import contract, safe_sqrt


class AbstractSide(eqx.Module):
    """A side holds one covariance for each term, on the rows of one end of an edge."""

    mixes_rows: ClassVar[bool] = False
    """This is True if the covariances have entries off their diagonals."""

    @property
    @abc.abstractmethod
    def terms(self) -> int:
        """The side holds this many covariances."""

    @abc.abstractmethod
    def by_row(self, rows: int) -> Float[Array, "terms rows"]:
        """Return the diagonal of each covariance, for a vertex with this many rows."""

    @abc.abstractmethod
    def each(
        self, parts: Float[Array, "terms rows ..."], half: bool
    ) -> Float[Array, "terms rows ..."]:
        """Multiply each of the `parts` by its term's covariance, or if `half` by its root."""

    @abc.abstractmethod
    def levels(self) -> Float[Array, " terms"]:
        """Return the mean of each covariance's diagonal."""

    @abc.abstractmethod
    def localise(self, coefficients: Float[Array, "terms ..."], rows: int) -> Array:
        """Turn a coefficient for each term, b_t or κ_t, into the form that a rule reads in `At`."""

    @abc.abstractmethod
    def whiten(self, x: Float[Array, "rows columns"]) -> Array:
        """Multiply `x` by the pseudo-inverse of the square root of the only term's covariance."""

    def spread(
        self, x: Float[Array, "rows ..."], half: bool = False
    ) -> Float[Array, "terms rows ..."]:
        """Multiply `x` by every covariance, or if `half` by every square root, and stack these."""
        return self.each(jnp.broadcast_to(x, (self.terms, *x.shape)), half)

    def combine(self, parts: Float[Array, "terms rows ..."], half: bool = False) -> Array:
        """Return the sum over terms of `each(parts, half)`."""
        return self.each(parts, half).sum(axis=0)


class Structure(eqx.Module):
    """A `Structure` holds the covariances R_t² of an edge's source and L_t² of its target."""

    source: AbstractSide
    target: AbstractSide

    def reversed(self) -> "Structure":
        """Return the structure of the transposed matrix."""
        return Structure(self.target, self.source)

    def colour(self, values: Float[Array, "target source"]) -> Float[Array, "target source"]:
        """Return Σ_t L_t G R_t, where G is `values`, with independent entries of variance 1.

        One G can serve all terms only if they do not overlap.
        """
        source, target = self.source, self.target
        if not (source.mixes_rows or target.mixes_rows):
            rows, columns = values.shape
            return values * safe_sqrt(contract(target.by_row(rows).T, source.by_row(columns)))

        def add(total: Array, term: Structure) -> tuple[Array, None]:
            term = jax.tree.map(lambda x: x[None], term)
            right = term.source.each(values.T[None], half=True)[0].T
            return total + term.target.each(right[None], half=True)[0], None

        return jax.lax.scan(add, jnp.zeros_like(values), self)[0]
