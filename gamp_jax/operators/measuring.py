"""Take a matrix in whatever form a user holds it, and check it."""

import operator
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Float

from gamp_jax._backend import compiled
from gamp_jax._utils import checks
from gamp_jax._utils.numerics import cast, divide, working_dtype
from gamp_jax.operators.base import AbstractFast
from gamp_jax.operators.centred import CentredArray
from gamp_jax.operators.changes import with_checksums
from gamp_jax.operators.dense import as_matrix
from gamp_jax.operators.design import Readable
from gamp_jax.operators.functions import Functions, as_functions, check_linear
from gamp_jax.operators.matrix import AbstractMatrix, Transposed
from gamp_jax.operators.sparse import Sparse


def readable(name: str, values: Any, y: Array | None = None) -> Readable:
    """Return a matrix in a form whose rows can be indexed, with no copy of a dense one.

    That is an array of floats, a SciPy matrix or an operator. A fast operator takes the precision
    of `y`, and a pair of functions its rows too.
    """
    if (functions := as_functions(name, values, y)) is not None:
        return functions
    if isinstance(values, AbstractFast) and y is not None:
        return cast(values, working_dtype(y))
    if isinstance(values, AbstractMatrix | CentredArray):
        return values
    if hasattr(values, "tocsr"):
        return values.tocsr()
    if hasattr(values, "nse"):  # From jax.experimental.sparse.
        checks.shape(name, jax.ShapeDtypeStruct(values.shape, float), (None, None))
        return Functions(Partial(operator.matmul, values), shape=values.shape, dtype=values.dtype)
    values = checks.numeric_array(name, values)
    checks.shape(name, values, (None, None))
    return values


def transposed(name: str, values: object) -> Readable:
    """Return the transpose of a user's matrix, in a form that `measure` takes."""
    matrix = readable(name, values)
    return Transposed(measure(name, matrix)[0]) if isinstance(matrix, AbstractMatrix) else matrix.T


def _on_device(name: str, values: Readable) -> AbstractMatrix:
    """Return a readable matrix as an `AbstractMatrix`, whose products run on the device."""
    if isinstance(values, AbstractMatrix):
        return values
    if isinstance(values, CentredArray):
        return values.on_device()
    return Sparse.of(name, values) if hasattr(values, "tocsr") else as_matrix(values)


def measure(name: str, values: object, allow_complex: bool = False) -> tuple[AbstractMatrix, Array]:
    """Check a user's matrix, and return it as an `AbstractMatrix` with its mean square entry.

    It is refused if it is empty, not finite, too large or small in scale for its dtype, or complex
    without `allow_complex`. Functions are refused unless they are linear.
    """
    matrix = _on_device(name, given := readable(name, values))
    is_array = eqx.is_array(given)
    if 0 in matrix.shape:
        raise ValueError(f"{name} is empty: its shape is {matrix.shape}.")
    if jnp.issubdtype(matrix.dtype, jnp.complexfloating) and not allow_complex:
        raise TypeError(f"{name} is complex, and only a GLM takes complex data.")
    if isinstance(matrix, Functions):
        check_linear(name, matrix)
    if is_array or isinstance(matrix, Functions):  # The estimators' centred arrays die with a fit.
        matrix = with_checksums(matrix)
    mean_square = mean_square_of(matrix)
    if not checks.is_traced(mean_square):
        if not np.isfinite(mean_square) and is_array:
            checks.finite(name, given, allow_complex)
        if np.isnan(mean_square):
            raise ValueError(f"{name} gives NaN when it is applied.")
        if float(mean_square) != 0 or (is_array and np.any(given)):
            checks.scale(name, float(mean_square) ** 0.5, mean_square.dtype)
    return matrix, mean_square


@partial(compiled, fuses_sums=True)
def mean_square_of(matrix: AbstractMatrix) -> Float[Array, ""]:
    """Return the mean of |Aᵢⱼ|² over all entries of the matrix."""
    return matrix.sum_of_squares() / float(matrix.shape[0] * matrix.shape[1])


def check_symmetric(name: str, matrix: AbstractMatrix) -> None:
    """Raise a `ValueError` unless A x and Aᵀ x agree on a random x. A traced matrix passes."""
    if checks.is_traced(matrix) or checks.is_traced(gap := _asymmetry(matrix)):
        return
    if float(gap) > 1e-4:
        raise ValueError(
            f"{name} must be symmetric, but it differs from its transpose by about "
            f"{float(gap):.2g} of its norm."
        )


@compiled
def _asymmetry(matrix: AbstractMatrix) -> Float[Array, ""]:
    """Return ‖A x − Aᵀ x‖/‖A x‖, for one fixed Gaussian vector x."""
    probe = jax.random.normal(jax.random.key(0), matrix.shape[:1], working_dtype(matrix))
    product = matrix.times(probe)
    gap = jnp.linalg.norm(product - matrix.transpose_times(probe))
    return divide(gap, jnp.linalg.norm(product))
