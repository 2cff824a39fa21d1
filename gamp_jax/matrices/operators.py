"""Matrices that are not stored densely: sparse ones, and those known by their action."""

import abc
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike

from gamp_jax import checks
from gamp_jax.functions import as_pytree
from gamp_jax.matrices.matrix import AbstractMatrix
from gamp_jax.numerics import cast, squared, working_dtype
from gamp_jax.precision import keeping_precision, portable

_PROBES = 16


class Sparse(AbstractMatrix):
    entries: Array
    row_of: Array
    column_of: Array
    size: tuple[int, int] = eqx.field(static=True)

    @classmethod
    def of(cls, name: str, matrix: Any) -> "Sparse":
        """From any of SciPy's sparse formats."""
        checks.shape(name, jax.ShapeDtypeStruct(matrix.shape, float), (None, None))
        matrix = matrix.tocoo(copy=True)
        matrix.sum_duplicates()
        entries = np.asarray(checks.numeric_array(name, matrix.data))
        for index in np.flatnonzero(~np.isfinite(entries))[:1]:
            where = f"{name}[{matrix.row[index]}, {matrix.col[index]}]"
            raise ValueError(f"{name} must be finite, but {where} is {entries[index]}.")
        rows, columns = (jnp.asarray(index, jnp.int32) for index in (matrix.row, matrix.col))
        return cls(jnp.asarray(entries), rows, columns, matrix.shape)

    @property
    def shape(self) -> tuple[int, int]:
        return self.size

    def times(self, x: Array) -> Array:
        return self._sum(x[self.column_of], self.row_of, self.size[0])

    def transpose_times(self, x: Array) -> Array:
        return self._sum(x[self.row_of], self.column_of, self.size[1])

    def column_squares(self) -> Array:
        return jax.ops.segment_sum(squared(self.entries), self.column_of, self.size[1])

    def to_array(self) -> Array:
        zeros = jnp.zeros(self.size, self.entries.dtype)
        return zeros.at[self.row_of, self.column_of].set(self.entries)

    def _sum(self, x: Array, segments: Array, count: int) -> Array:
        return jax.ops.segment_sum(
            (x.T * lax.broadcast_to_rank(self.entries, x.ndim)).T, segments, count
        )


class AbstractOperator(AbstractMatrix):
    """Known by its action on one vector. It takes its precision from the data."""

    @abc.abstractmethod
    def forward(self, x: Array) -> Array: ...

    @abc.abstractmethod
    def adjoint(self, y: Array) -> Array:
        """The conjugate transpose."""

    def times(self, x: Array) -> Array:
        return on_columns(self.forward, x)

    def transpose_times(self, x: Array) -> Array:
        return jnp.conj(on_columns(self.adjoint, jnp.conj(x)))

    def __matmul__(self, x: ArrayLike) -> Array:
        """The product with a flat vector, or with a matrix of such columns, in its precision."""
        x = checks.numeric_array("x", x)
        checks.shape("x", x, (self.shape[1], *x.shape[1:2]))
        return portable(self._times_in_kind(x))

    @keeping_precision
    def _times_in_kind(self, x: Array) -> Array:
        return (cast(self, working_dtype(x)) if isinstance(self, AbstractFast) else self).times(
            jnp.asarray(x)
        )


class Functions(AbstractOperator):
    """The n×d matrix for which `forward(x)` is A x.

    Args:
        adjoint: gives Aᴴ y. If `forward` is written in JAX it may be left out. Functions that JAX
            cannot trace, such as NumPy's, are called on the host, and have no gradients.
        dtype: of the vectors; complex if the matrix is.
    """

    functions: tuple[Any, Any]
    unit: Array
    size: tuple[int, int] = eqx.field(static=True)
    on_host: bool = eqx.field(static=True)

    def __init__(
        self,
        forward: Callable[[Any], Any],
        adjoint: Callable[[Any], Any] | None = None,
        *,
        shape: tuple[int, int],
        dtype: Any = np.float32,
    ) -> None:
        checks.instance("forward", forward, Callable, "a function")
        checks.instance("adjoint", adjoint, Callable | None, "a function")
        self.size = checks.count("The rows", shape[0]), checks.count("The columns", shape[1])
        self.functions, self.unit = (as_pytree(forward), as_pytree(adjoint)), np.ones((), dtype)  # pyright: ignore[reportAttributeAccessIssue]
        vectors = [np.ones(count, dtype) for count in self.size[::-1]]
        pairs = [(f, x) for f, x in zip((forward, adjoint), vectors, strict=True) if f]
        for (function, x), length in zip(pairs, self.size, strict=False):
            image = function(x)
            checks.shape(f"For a {shape[0]}×{shape[1]} operator, an image", image, (length,))
            if np.iscomplexobj(image) and not np.iscomplexobj(x):
                raise TypeError("The operator gives complex values, so its dtype must be complex.")
        self.on_host = not all(_is_traceable(*pair) for pair in pairs)
        if self.on_host and adjoint is None:
            raise TypeError("JAX cannot trace forward, so the operator also needs its adjoint.")

    @property
    def shape(self) -> tuple[int, int]:
        return self.size

    def forward(self, x: Array) -> Array:
        return self._call(self.functions[0], x, self.size[0])

    def adjoint(self, y: Array) -> Array:
        if self.functions[1] is not None:
            return self._call(self.functions[1], y, self.size[1])
        transpose = jax.linear_transpose(self.forward, jnp.zeros(self.size[1], y.dtype))
        return jnp.conj(transpose(jnp.conj(y))[0])

    def column_squares(self) -> Array:
        """Estimated for all columns together."""
        signs = np.random.default_rng(0).choice(np.array([-1, 1], np.int8), (_PROBES, self.size[0]))
        powers = lax.map(lambda y: jnp.mean(squared(self.adjoint(y.astype(self.dtype)))), signs)
        return jnp.full(self.size[1], powers.mean())

    @property
    def dtype(self) -> Any:
        return self.unit.dtype

    def _call(self, function: Any, x: Array, length: int) -> Array:
        given = x.astype(self.dtype)
        if not self.on_host:
            return jnp.asarray(function(given), x.dtype)

        # As bytes, since a callback's thread would round float64 outside JAX's 64-bit mode.
        def on_bytes(raw: Any) -> np.ndarray:
            image = function(np.array(raw).view(given.dtype))
            return np.ascontiguousarray(image, given.dtype).view(np.uint8)

        result = jax.ShapeDtypeStruct((length * given.dtype.itemsize,), np.uint8)
        raw = jax.pure_callback(on_bytes, result, given.view(np.uint8), vmap_method="sequential")
        return raw.view(given.dtype).astype(x.dtype)


class AbstractFast(AbstractOperator):
    """A Aᴴ is diagonal in a basis that is quick to reach, so VAMP needs no factorisation."""

    @abc.abstractmethod
    def eigenvalues(self) -> Array:
        """Of A Aᴴ, flat."""

    @abc.abstractmethod
    def filtered(self, gains: Array, y: Array) -> Array:
        """`y`, with its part along each eigenvector multiplied by a gain."""

    def column_squares(self) -> Array:
        return jnp.full(self.shape[1], self.eigenvalues().sum() / self.shape[1])


def on_columns(function: Callable[[Array], Array], x: Array) -> Array:
    return function(x) if x.ndim == 1 else jax.vmap(function, 1, 1)(x)


def _is_traceable(function: Callable[[Any], Any], x: np.ndarray) -> bool:
    try:
        jax.eval_shape(lambda x: function(x), x)
    except (TypeError, ValueError, AttributeError, IndexError):
        return False
    return True
