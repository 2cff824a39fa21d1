"""The base of all ensembles whose matrices are made of independent entries."""

import abc

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, PyTree

from gamp_jax._backend import normals
from gamp_jax._utils import checks
from gamp_jax.engine.basis import Basis
from gamp_jax.engine.draws import draw_table, paired, sharded
from gamp_jax.engine.ensemble import AbstractEnsemble, EdgeState, MatrixRequest, Unstored
from gamp_jax.engine.matrix_structure import Structure
from gamp_jax.ensembles import gaussian

_ENTRIES = ("gaussian", "rademacher", "uniform", "student")


class AbstractIndependent(AbstractEnsemble):
    """Such an ensemble draws independent entries, and then gives them its `structure`.

    The Onsager term makes the fields Gaussian, and state evolution is the same for every law of the
    entries that has a finite fourth moment. A subclass may override `draw` with such a law, of mean
    0 and variance 1. Only Gaussian entries can be lazy.
    """

    entries: str = eqx.field(static=True)
    degrees: float = eqx.field(static=True)

    def __init__(self, entries: str = "gaussian", degrees: float = 5.0) -> None:
        if entries not in _ENTRIES:
            raise ValueError(f"entries must be one of {_ENTRIES}, not {entries!r}.")
        self.entries = entries
        self.degrees = float(checks.number("degrees", degrees, lambda x: x > 2, "above 2"))

    @abc.abstractmethod
    def structure(self, data: PyTree) -> Structure | None:
        """Return the covariances of the matrix's rows and columns, or None to leave entries alike.

        `data` is the side data of the edge's target.
        """

    def check_loop(self, name: str) -> None:
        """Accept any loop, since `stored_matrix` makes independent entries symmetric."""

    def draw(self, key: Array, shape: tuple[int, int], dtype: DTypeLike) -> Array:
        """Return a table of independent real entries, of mean 0 and variance 1."""
        if self.entries == "gaussian":
            return normals(key, shape, dtype)
        if self.entries == "rademacher":
            return jax.random.rademacher(key, shape, dtype)
        if self.entries == "uniform":
            return jax.random.uniform(key, shape, dtype, -(3**0.5), 3**0.5)
        # Bailey's polar method, which unlike jax.random.t needs no rejection loop.
        radius, angle = jax.random.uniform(key, (2, *shape), dtype)
        spread = (self.degrees - 2) * jnp.expm1(-2 / self.degrees * jnp.log1p(-radius))
        return jnp.sqrt(spread) * jnp.cos(2 * jnp.pi * angle)

    def stored_matrix(self, key: Array, request: MatrixRequest) -> Array:
        """Draw the entries, mirror them on a loop, and give them the structure and the variance."""
        rows, columns = request.shape
        shape = ((1 + request.is_complex) * rows, columns)
        values = draw_table(self.draw, key, shape, request.dtype, request.is_padded)
        values = paired(values) if request.is_complex else values
        values = sharded(values, 0) if request.is_sharded else values
        if request.is_loop:  # A symmetric matrix has twice the variance on its diagonal.
            upper = jnp.triu(values, 1)
            values = upper + upper.T + jnp.diag(2**0.5 * jnp.diag(values))
        if request.structure is not None:
            values = request.structure.colour(values)
        return jnp.sqrt(request.variance) * values

    def lazy_product(
        self, edge: EdgeState, back: EdgeState | None, message: Array
    ) -> tuple[Array, Basis, PyTree]:
        if back is None:
            return *gaussian.fresh_product(edge, message), None
        return gaussian.conditioned_product(edge, back, message)

    def lazy_memory(self, edge: EdgeState, back: EdgeState) -> PyTree:
        return gaussian.first_memory(edge, back)

    def limit_product(
        self, edge: EdgeState, back: EdgeState | None, message: Array, term: Array | None
    ) -> tuple[Array, Basis]:
        """Sample a Gaussian field whose covariances are those of the messages.

        At infinite size the Onsager term cancels the matrix's memory exactly, so neither is
        computed. The exception is the reverse of an edge that carried the teacher, since no Onsager
        term removes the memory of that product.
        """
        if back is None or term is None or not back.taught:
            return gaussian.fresh_product(edge, message)
        product, basis = gaussian.regressed_product(edge, back, message)
        return product - term, basis

    def refusal(self, transport: Unstored) -> str | None:
        """Return why this ensemble cannot serve `transport`, or None if it can.

        Lazy products need Gaussian entries, and limit products need Onsager's correction. A
        subclass that defines the product itself is never refused.
        """
        name, base = type(self).__name__, AbstractIndependent
        if self._overrides(base, f"{transport}_product"):
            return None
        if transport == "lazy" and self.entries != "gaussian":
            return "Only Gaussian entries can be lazy: use transport='stored'."
        if transport == "lazy" and self._overrides(base, "draw", "stored_matrix"):
            return (
                f"The ensemble {name} draws its own entries and does not define lazy_product, so "
                "its matrices cannot be lazy: use transport='stored'."
            )
        if transport == "limit" and self._overrides(base, "corrected_message", "onsager_term"):
            return (
                f"The ensemble {name} has its own correction and does not define limit_product, "
                "which state evolution and fixed points need."
            )
        return None
