"""A matrix that a user's functions apply, and other libraries' operators as such functions."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import Partial
from jax.typing import DTypeLike
from jaxtyping import Array

from gamp_jax._backend import as_pytree, compiled, is_transforming, keeping_precision
from gamp_jax._utils import checks
from gamp_jax._utils.numerics import complex_of, squared
from gamp_jax.operators.base import AbstractOperator
from gamp_jax.operators.changes import AbstractMutable

VectorFunction = Callable[[Any], Any]
"""A `VectorFunction` is a user's map between vectors, which may be JAX's, NumPy's or others'."""

_PROBES = 16
"""The norms of the columns are estimated from this many vectors of random signs."""
_MISMATCH = 1e-3
"""Beyond this relative error, functions are not linear, or not each other's adjoints."""


class Functions(AbstractOperator, AbstractMutable):
    """This operator is the n×d matrix A for which `forward(x)` is A x.

    Args:
        adjoint: gives Aᴴ y. If `forward` is written in JAX it may be left out. Functions that JAX
            cannot trace, such as NumPy's, are called on the host, and have no gradients.
        dtype: is that of the functions' arguments. If it is real, they get the real and the
            imaginary part of a complex vector in turn. The matrix is complex if their values are.
    """

    functions: tuple[VectorFunction, VectorFunction | None]
    unit: Array
    """This is the number 1 in the matrix's dtype, so that `cast` can change that dtype."""
    checksum: Array | None
    size: tuple[int, int] = eqx.field(static=True)
    vectors: np.dtype = eqx.field(static=True)
    """The functions get vectors of this dtype."""

    def __init__(
        self,
        forward: VectorFunction,
        adjoint: VectorFunction | None = None,
        *,
        shape: tuple[int, int],
        dtype: DTypeLike = np.float32,
    ) -> None:
        checks.instance("forward", forward, Callable, "a function")
        checks.instance("adjoint", adjoint, Callable | None, "a function")
        self.size = checks.count("The rows", shape[0]), checks.count("The columns", shape[1])
        self.vectors = dtype = checks.numeric_array("dtype", np.ones(0, dtype)).dtype
        pairs = [(f, n) for f, n in zip((forward, adjoint), self.size[::-1], strict=True) if f]
        traced = [_traced_image(function, length, dtype) for function, length in pairs]
        images = [image for image in traced if image is not None]
        if on_host := len(images) < len(pairs):
            images = [np.asarray(function(np.ones(length, dtype))) for function, length in pairs]
            if adjoint is None:
                raise TypeError("JAX cannot trace forward, so the operator also needs its adjoint.")
        for image, length in zip(images, self.size, strict=False):
            checks.shape(f"For a {shape[0]}×{shape[1]} operator, an image", image, (length,))
        is_complex = any(np.issubdtype(image.dtype, np.complexfloating) for image in images)
        self.unit = np.ones((), complex_of(dtype) if is_complex else dtype)  # pyright: ignore[reportAttributeAccessIssue]
        if on_host and adjoint is not None:
            forward = partial(_on_host, forward, self.size[0], self.unit.dtype)
            adjoint = partial(_on_host, adjoint, self.size[1], self.unit.dtype)
        self.functions, self.checksum = (as_pytree(forward), as_pytree(adjoint)), None

    @property
    def shape(self) -> tuple[int, int]:
        return self.size

    @property
    def dtype(self) -> np.dtype:
        return self.unit.dtype

    def forward(self, x: Array) -> Array:
        return self._call(self.functions[0], x)

    def adjoint(self, y: Array) -> Array:
        if self.functions[1] is not None:
            return self._call(self.functions[1], y)
        # A vector-Jacobian product also goes through loops, which a linear transpose does not.
        y = y.astype(self._result_dtype(y))
        pull_back = jax.vjp(self.forward, jnp.zeros(self.size[1], y.dtype))[1]
        return jnp.conj(pull_back(jnp.conj(y))[0])

    def column_squares(self) -> Array:
        """Return an estimate of the mean over all columns, for each column."""
        signs = np.random.default_rng(0).choice(np.array([-1, 1], np.int8), (_PROBES, self.size[0]))
        powers = lax.map(lambda y: jnp.mean(squared(self.adjoint(y.astype(self.dtype)))), signs)
        return jnp.full(self.size[1], powers.mean())

    def _result_dtype(self, x: Array) -> np.dtype:
        """Return the dtype of A x: that of `x`, made complex if the matrix is."""
        return complex_of(x.dtype) if self.dtype.kind == "c" else x.dtype

    def _call(self, function: VectorFunction, x: Array) -> Array:
        """Apply a user's `function` to `x` in the function's own dtype, and convert the result."""
        if jnp.iscomplexobj(x) and self.vectors.kind != "c":
            real, imaginary = (self._call(function, part) for part in (x.real, x.imag))
            return real.astype(x.dtype) + 1j * imaginary.astype(x.dtype)
        given = x.astype(jax.dtypes.canonicalize_dtype(self.vectors))
        with _precision_of(given.dtype):
            image = function(given)
        return jnp.asarray(image, self._result_dtype(x))


def _precision_of(dtype: DTypeLike) -> AbstractContextManager[object]:
    """Return a context with the 64-bit mode in which a function of this `dtype` was written."""
    return jax.enable_x64(jnp.finfo(dtype).bits == 64)


def _traced_image(
    function: VectorFunction, length: int, dtype: DTypeLike
) -> jax.ShapeDtypeStruct | None:
    """Return the shape and dtype of a function's value, or None if JAX cannot trace it."""
    try:
        with _precision_of(dtype):
            return jax.eval_shape(lambda x: function(x), jax.ShapeDtypeStruct((length,), dtype))
    except (TypeError, ValueError, AttributeError, IndexError):
        return None


def _on_host(function: VectorFunction, length: int, dtype: np.dtype, x: Array) -> Array:
    """Apply a NumPy `function` to `x` from within a program, for a vector of this `length`."""
    given, dtype = x.dtype, jax.dtypes.canonicalize_dtype(dtype)

    # As bytes, since a callback's thread would round float64 outside JAX's 64-bit mode.
    def on_bytes(raw: Array) -> np.ndarray:
        return np.ascontiguousarray(function(np.array(raw).view(given)), dtype).view(np.uint8)

    result = jax.ShapeDtypeStruct((length * dtype.itemsize,), np.uint8)
    raw = jax.pure_callback(on_bytes, result, x.view(np.uint8), vmap_method="sequential")
    return raw.view(dtype)


def as_functions(name: str, values: Any, y: Array | None = None) -> Functions | None:
    """Return an operator of lineax or SciPy, or a pair of functions, as `Functions`.

    For anything else return None. A pair takes its rows and its precision from `y`.
    """
    if isinstance(values, Functions):
        return values
    if hasattr(values, "in_structure"):  # From lineax.
        vector = values.in_structure()
        checks.shape(f"The input of {name.lower()}", vector, (None,))
        shape = values.out_size(), values.in_size()
        return Functions(Partial(type(values).mv, values), shape=shape, dtype=vector.dtype)
    if hasattr(values, "rmatvec"):  # From SciPy or PyLops.
        try:
            return Functions(values.matvec, values.rmatvec, shape=values.shape, dtype=values.dtype)
        except NotImplementedError:
            raise TypeError(f"{name} is a LinearOperator that also needs its rmatvec.") from None
    if not (isinstance(values, tuple | list) and len(values) == 2 and all(map(callable, values))):
        return None
    if y is None:
        raise TypeError(f"{name} needs its shape: wrap it in gamp_jax.operators.Functions.")
    # Real vectors come first, since a real operator may drop the imaginary part of any other.
    dtypes = y.real.dtype, np.float32, y.dtype, np.complex64
    images = (_traced_image(values[1], len(y), dtype) for dtype in dtypes)
    image = next((image for image in images if image is not None), None)
    image = np.asarray(values[1](np.ones(len(y), dtypes[0]))) if image is None else image
    checks.shape(f"An image of the adjoint of {name.lower()}", image, (None,))
    return Functions(*values, shape=(len(y), image.shape[0]), dtype=image.dtype)


@keeping_precision
def check_linear(name: str, operator: Functions) -> None:
    """Raise a `ValueError` unless the functions are linear, and each other's adjoints."""
    if is_transforming():
        return
    rng = np.random.default_rng(0)
    vectors = [rng.standard_normal((2, length)) for length in operator.shape[::-1]]
    is_complex = operator.dtype.kind == "c"
    x, y = ((v[0] + 1j * v[1] if is_complex else v[0]).astype(operator.dtype) for v in vectors)
    factor = np.array(-2j if is_complex else -2, operator.dtype)
    image, moved, scaled, back = jax.device_get(_images(operator, x, y, factor))
    allowed = _MISMATCH * np.linalg.norm(image)
    if np.linalg.norm(scaled - factor * image - moved) > 3 * allowed:
        raise ValueError(
            f"{name} has a forward function that is not linear.{_REAL_SIGNAL * is_complex}"
        )
    # With random vectors both products are about as large as the image's norm.
    if abs(np.vdot(y, image) - np.vdot(back, x)) > allowed:
        raise ValueError(
            f"{name} has an adjoint that is not the transpose of its forward function."
            + _REAL_SIGNAL * is_complex
        )


_REAL_SIGNAL = (
    " A complex operator may not take real parts: for a real signal, stack the real and the "
    "imaginary parts of its values and of y."
)


@compiled
def _images(operator: Functions, x: Array, y: Array, factor: np.ndarray) -> tuple[Array, ...]:
    """Return A x, A z, A (factor·x + z) and Aᴴ y, for a second vector z that is made from x."""
    other = jnp.flip(x) + 1
    images = lax.map(operator.forward, jnp.stack([x, other, factor * x + other]))
    return *images, operator.adjoint(y)
