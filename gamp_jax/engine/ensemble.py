"""The interface of an ensemble, which is the law of the random matrix on one edge."""

import abc
from typing import ClassVar, Literal, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PyTree

from gamp_jax._utils.numerics import complex_of
from gamp_jax.engine import onsager
from gamp_jax.engine.basis import Basis
from gamp_jax.engine.matrix_structure import Structure
from gamp_jax.engine.vertex import Rows
from gamp_jax.operators.matrix import AbstractMatrix

Unstored = Literal["lazy", "limit"]
"""These two transports multiply by a matrix that they never store."""


class MatrixRequest(NamedTuple):
    """A `MatrixRequest` describes the stored matrix that a run asks an ensemble to draw."""

    shape: tuple[int, int]
    """The matrix has a row for each row of the target, and a column for each of the source."""
    dtype: DTypeLike
    """This real dtype sets the precision, for a complex matrix too."""
    variance: Float[Array, ""]
    """The entries have this mean square, before any structure scales them."""
    structure: Structure | None
    """The ensemble's own `structure` returned this."""
    is_complex: bool
    """This is True if the entries must be complex."""
    is_loop: bool
    """This is True if the edge is its own reverse, so that the matrix must be symmetric."""
    is_padded: bool
    """This is True if the shape may include padding, on which no other entry should depend."""
    is_sharded: bool
    """This is True if the rows will be split over all devices."""


class Outgoing(NamedTuple):
    """An `Outgoing` holds a message that is about to cross an edge, and all that corrects it."""

    message: Array
    """The message m has the shape [source rows] or [source rows, q]."""
    slope: Array
    """The rule's derivative ∂f/∂x in `x` has this mean over the rows."""
    gain: Float[Array, ""]
    """The variance of an entry of the matrix, times the source's dimension, has this value."""
    structure: Structure | None
    """The matrix has this structure in the direction of the edge."""
    x: Array
    """The rule read this variable, which arrived on the reverse edge."""
    onsager: Array
    """This Onsager coefficient arrived with `x`."""
    earlier: Array
    """The target sent this message to produce `x`."""


class EdgeState(NamedTuple):
    """An `EdgeState` holds what a lazy or limit product needs to know of one directed edge.

    Each vector that crosses the edge has a slot of its own, in `noise` and in `basis`. The columns
    of a message count as separate vectors, and the teacher's come first.
    """

    source: Rows
    """Messages have these rows."""
    target: Rows
    """Products have these rows."""
    gain: Float[Array, ""]
    """A message of mean square 1 has a product of about this mean square."""
    structure: Structure | None
    """The matrix has this structure in the direction of the edge."""
    noise: Float[Array, "*copies slots target"]
    """These standard normals are all the randomness that products on this edge may use."""
    basis: Basis
    """The basis spans the vectors that have crossed the edge. `basis.filled` is the next slot."""
    memory: PyTree
    """A lazy ensemble keeps here whatever else it must remember. Otherwise this is None."""
    taught: int
    """The teacher's vectors filled this many slots."""
    is_transposed: bool
    """This is True on the reverse of the edge for which the ensemble was given."""
    is_loop: bool
    """This is True if the matrix is symmetric, so that the edge is its own reverse."""


class AbstractEnsemble(eqx.Module):
    """An ensemble is the law of the random matrix A that an edge shares with its reverse.

    A subclass must define `draw`. That is enough for `model.sample`, for `solve`, and for
    `simulate` with stored matrices, all of which then subtract the usual Onsager term. Nothing else
    is assumed, so each further ability needs a method of its own:

    | to have | define |
    |---|---|
    | a correction other than Onsager's | `corrected_message`, `onsager_term` or both |
    | stored products that are not those of an array | `stored_matrix` |
    | `simulate(transport="lazy")` | `lazy_product`, and `lazy_memory` if it needs one |
    | `state_evolution` and `fixed_point` | `limit_product` |
    | a loop, whose matrix is symmetric | `check_loop` |

    For a matrix that is made of independent entries, subclass `AbstractIndependent` instead.
    """

    is_iid: ClassVar[bool] = False
    """True declares independent entries of one variance, as the theory of plain AMP assumes."""
    splits_target: ClassVar[bool] = False
    """True says that the terms of the structure share out the target's rows, not the source's."""

    @abc.abstractmethod
    def draw(self, key: Array, shape: tuple[int, int], dtype: DTypeLike) -> Array:
        """Return a random matrix of this shape and dtype, whose entries have mean square 1."""

    def stored_matrix(self, key: Array, request: MatrixRequest) -> Array | AbstractMatrix:
        """Draw the matrix A of a stored run, whose entries have mean square `request.variance`.

        By default A is `draw` times that scale. An override may return an `AbstractMatrix`, whose
        own methods then make the products.
        """
        dtype = complex_of(request.dtype) if request.is_complex else request.dtype
        values = jnp.asarray(self.draw(key, request.shape, dtype), dtype)
        return jnp.sqrt(request.variance).astype(dtype) * values

    def corrected_message(self, outgoing: Outgoing) -> Array:
        """Return the vector that crosses the edge in place of the rule's output f.

        By default it is f itself. A Haar matrix needs the divergence-free f − s·x, where s is the
        slope. Records and the test of convergence see the corrected message.
        """
        return outgoing.message

    def onsager_term(self, outgoing: Outgoing) -> tuple[Array, Array]:
        """Return the term that is subtracted from the product A m, and its coefficient b.

        By default b is the gain times the slope, and the term is b times the message that the
        target sent earlier. The target's rules read b as `at.onsager`.
        """
        coefficient = onsager.onsager_coefficient(outgoing.slope, outgoing.gain)
        return onsager.onsager_term(outgoing.earlier, coefficient, outgoing.structure), coefficient

    def lazy_product(
        self, edge: EdgeState, back: EdgeState | None, message: Array
    ) -> tuple[Array, Basis, PyTree]:
        """Draw A·`message` from its exact law, given all earlier products with A and with Aᵀ.

        Return the product, `edge.basis` after it has absorbed the message, and the new value of
        `edge.memory`. The reverse edge is `back`. That is None for the teacher's product, which
        comes before all others and has no memory to read or to return.
        """
        raise NotImplementedError(self.refusal("lazy"))

    def lazy_memory(self, edge: EdgeState, back: EdgeState) -> PyTree:
        """Return the first value of `edge.memory` for `lazy_product`, after the teacher's product.

        It is any pytree of arrays, whose shapes must then stay the same. By default it is None.
        """
        return None

    def limit_product(
        self, edge: EdgeState, back: EdgeState | None, message: Array, term: Array | None
    ) -> tuple[Array, Basis]:
        """Sample the corrected product A·`message` − `term` from its law at infinite size.

        Return the samples, and `edge.basis` after it has absorbed the message. Rows are weighted
        samples here, so every average must go through `edge.source`. `term` is the Onsager term,
        which is not needed where it is known to cancel. It and the reverse edge `back` are None
        for the teacher's product.
        """
        raise NotImplementedError(self.refusal("limit"))

    def refusal(self, transport: Unstored) -> str | None:
        """Return the reason why the ensemble cannot serve this transport, or None if it can."""
        method = f"{transport}_product"
        if self._overrides(AbstractEnsemble, method):
            return None
        missing = f"The ensemble {type(self).__name__} does not define {method}"
        if transport == "lazy":
            return f"{missing}, so its matrices cannot be lazy: use transport='stored'."
        return f"{missing}, which state evolution and fixed points need."

    @property
    def corrects_messages(self) -> bool:
        """This is True if the vector that crosses the edge is not the rule's own output."""
        return self._overrides(AbstractEnsemble, "corrected_message")

    def _overrides(self, base: type, *methods: str) -> bool:
        """Say whether the ensemble's class replaces any of these methods of the class `base`."""
        return any(getattr(type(self), name) is not getattr(base, name) for name in methods)

    @property
    def terms(self) -> int:
        """The matrix is a sum of this many independent terms, which `structure` describes."""
        return 1

    @property
    def mixes_rows(self) -> bool:
        """This is True if `structure` holds a covariance with entries off its diagonal."""
        return False

    def structure(self, data: PyTree) -> Structure | None:
        """Return the covariances of the matrix's rows and columns, or None if it states none.

        `data` is the side data of the edge's target.
        """
        return None

    def block_variances(self) -> Float[Array, "target source"] | None:
        """Return the variance of each block, if entries are independent and alike within blocks.

        An ensemble of any other form returns None.
        """
        return None

    def whiten(self, values: Float[Array, "target source"]) -> Array | None:
        """Undo the ensemble's structure in the matrix `values`, or return None if that is unknown.

        If `values` is a draw from the ensemble, the result has independent entries of one variance.
        Fresh noise stands in for the part of it that the structure multiplies by zero.
        """
        return None

    def lengths(self) -> tuple[int | None, int | None]:
        """Return the dimensions of the source and of the target, with None for one that is free."""
        return None, None

    def blocks(self) -> tuple[int, int]:
        """Return the numbers of blocks into which the source's and the target's rows are cut."""
        return 1, 1

    def check_shape(self, name: str, shape: tuple[int, int]) -> None:
        """Raise a `ValueError` that begins with `name`, unless the matrix can have this shape."""
        sides = zip(("columns", "rows"), shape[::-1], self.lengths(), self.blocks(), strict=True)
        for side, count, length, blocks in sides:
            if count != (length or count):
                raise ValueError(f"{name} has {count} {side}, but their covariance has {length}.")
            if count < blocks:
                raise ValueError(f"{name} has {count} {side}, too few for {blocks} blocks.")

    def check_loop(self, name: str) -> None:
        """Raise a `ValueError` unless the ensemble suits a loop, whose matrix is symmetric."""
        raise ValueError(
            f"The matrix of {name} must be symmetric. To declare that {type(self).__name__} draws "
            "such a matrix, define its method check_loop."
        )
