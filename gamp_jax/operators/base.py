"""The abstract kinds of operator: a matrix that is applied, and whose entries are not stored."""

import abc
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike

from gamp_jax._backend import keeping_precision, portable
from gamp_jax._utils import checks
from gamp_jax._utils.numerics import cast, working_dtype
from gamp_jax.operators.matrix import AbstractMatrix


class AbstractOperator(AbstractMatrix):
    """An `AbstractOperator` is a matrix known by its action on one vector.

    It takes its precision from the data.
    """

    @abc.abstractmethod
    def forward(self, x: Array) -> Array:
        """Return A x, for one vector x."""

    @abc.abstractmethod
    def adjoint(self, y: Array) -> Array:
        """Return Aᴴ y, the product of the conjugate transpose with one vector y."""

    def times(self, x: Array) -> Array:
        return on_columns(self.forward, x)

    def transpose_times(self, x: Array) -> Array:
        return jnp.conj(on_columns(self.adjoint, jnp.conj(x)))

    def __matmul__(self, x: ArrayLike) -> Array:
        """Return A x for a flat vector x, or a matrix of such columns, in the precision of x."""
        x = checks.numeric_array("x", x)
        checks.shape("x", x, (self.shape[1], *x.shape[1:2]))
        return portable(self._times_in_precision_of(x))

    @keeping_precision
    def _times_in_precision_of(self, x: Array) -> Array:
        """Return A x in the precision of `x`, whatever JAX's 64-bit mode."""
        return (cast(self, working_dtype(x)) if isinstance(self, AbstractFast) else self).times(
            jnp.asarray(x)
        )


class AbstractFast(AbstractOperator):
    """An `AbstractFast` operator has A Aᴴ = U diag(λ) Uᴴ, for a U that is quick to apply.

    So VAMP needs no factorisation of it.
    """

    @abc.abstractmethod
    def eigenvalues(self) -> Array:
        """Return the eigenvalues λ of A Aᴴ, as a flat vector."""

    @abc.abstractmethod
    def filtered(self, gains: Array, y: Array) -> Array:
        """Return U diag(`gains`) Uᴴ y, where the `gains` are a function of the eigenvalues."""

    def column_squares(self) -> Array:
        return jnp.full(self.shape[1], self.eigenvalues().sum() / self.shape[1])


def on_columns(function: Callable[[Array], Array], x: Array) -> Array:
    """Apply a function of a vector to `x`, or to each of its columns."""
    if x.ndim == 1:
        return function(x)
    # Held flat, or XLA on a CPU may pass a reader's layout back to an FFT, which then fails.
    images = lax.optimization_barrier(jax.vmap(function)(x.T).ravel())
    return images.reshape(x.shape[1], -1).T
