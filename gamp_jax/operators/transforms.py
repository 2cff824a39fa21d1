"""The fast operators: rows of orthonormal transforms, and convolutions."""

import abc
import math
from collections.abc import Sequence
from types import ModuleType
from typing import cast

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.fft import dctn, idctn
from jaxtyping import Array, ArrayLike

from gamp_jax._utils import checks
from gamp_jax._utils.numerics import complex_of, contract, squared
from gamp_jax.operators.base import AbstractFast


class AbstractSubsampled(AbstractFast):
    """An `AbstractSubsampled` operator is A = S T D, for an orthonormal transform T.

    D multiplies each entry by one of the `signs`, and S selects the rows that are `kept`.
    """

    signs: Array
    kept: Array
    is_scrambled: bool = eqx.field(static=True)
    """This is True if the signs are random, and False if they are all 1."""

    def __init__(
        self, shape: int | Sequence[int], rows: int | ArrayLike, key: Array | None = None
    ) -> None:
        """Keep some rows of the orthonormal transform of a flattened array of this `shape`.

        Args:
            rows: is the number to draw at random, their indices, or a mask of the array's shape.
            key: draws the rows, and flips the sign of each entry of the signal at random first.
                That makes the transform act like a random matrix on any signal.
        """
        sides = _sides(shape)
        size, self.is_scrambled = math.prod(sides), key is not None
        rng = key is not None and checks.host_generator(key)
        if np.ndim(rows) == 0:
            checks.require(
                "rows", checks.count("rows", rows), lambda n: n <= size, f"at most {size}"
            )
            if not rng:
                raise TypeError("To draw rows at random, give key=.")
            rows = np.sort(rng.choice(size, np.asarray(rows).item(), replace=False))
        elif np.asarray(rows).dtype == bool:
            checks.shape("The mask of rows", np.asarray(rows), sides)
            rows = np.flatnonzero(rows)
        kept = np.asarray(checks.vector("rows", rows))
        checks.count("The number of rows", len(kept))
        wanted = f"whole numbers from 0 to {size - 1}"
        checks.require("rows", kept, lambda i: (i >= 0) & (i < size) & (i % 1 == 0), wanted)
        if len(np.unique(kept)) < len(kept):
            raise ValueError("rows must not repeat an index.")
        signs = rng.choice([-1.0, 1.0], sides) if rng else np.ones(sides)
        self.signs, self.kept = checks.finite("signs", signs), jnp.asarray(kept, jnp.int32)

    @abc.abstractmethod
    def transform(self, x: Array, inverse: bool) -> Array:
        """Return T x, or if `inverse` Tᴴ x, for an array `x` in the shape of `signs`."""

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.kept), self.signs.size

    def forward(self, x: Array) -> Array:
        return self.transform(self._flipped(x), False).ravel()[self.kept]

    def adjoint(self, y: Array) -> Array:
        whole = jnp.zeros(self.signs.size, y.dtype).at[self.kept].set(y, unique_indices=True)
        return self._flipped(self.transform(whole.reshape(self.signs.shape), True)).ravel()

    def eigenvalues(self) -> Array:
        return jnp.ones_like(self.signs, shape=len(self.kept))

    def filtered(self, gains: Array, y: Array) -> Array:
        return gains[0] * y

    def _flipped(self, x: Array) -> Array:
        """Return D x: `x` in the array's own shape, with each entry multiplied by its sign."""
        return x.reshape(self.signs.shape) * jnp.asarray(self.signs, x.dtype)


class DCT(AbstractSubsampled):
    """A `DCT` keeps some rows of the orthonormal cosine transform (type II) along every axis."""

    def transform(self, x: Array, inverse: bool) -> Array:
        if jnp.iscomplexobj(x):
            return lax.complex(self.transform(x.real, inverse), self.transform(x.imag, inverse))
        return (idctn if inverse else dctn)(x, norm="ortho")


class FFT(AbstractSubsampled):
    """An `FFT` keeps some rows of the unitary Fourier transform along every axis.

    The problem is then complex.
    """

    @property
    def dtype(self) -> np.dtype:
        return complex_of(self.signs.dtype)

    def transform(self, x: Array, inverse: bool) -> Array:
        return (jnp.fft.ifftn if inverse else jnp.fft.fftn)(x, norm="ortho")


class Hadamard(AbstractSubsampled):
    """A `Hadamard` operator keeps some rows of Sylvester's orthonormal Hadamard matrix.

    The size must be a power of two.
    """

    def __check_init__(self) -> None:
        checks.require("The size", self.signs.size, lambda n: n & (n - 1) == 0, "a power of two")

    def transform(self, x: Array, inverse: bool) -> Array:
        # The matrix is a Kronecker product, applied up to 64 rows at a time.
        flat, left = x.ravel(), x.size
        while left > 1:
            index = np.arange(min(left, 64))
            factor = (-1.0) ** np.bitwise_count(index[:, None] & index) / len(index) ** 0.5
            flat = contract(flat.reshape(len(index), -1).T, jnp.asarray(factor, x.dtype)).ravel()
            left //= len(index)
        return flat.reshape(x.shape)


class Convolution(AbstractFast):
    """A `Convolution` convolves an array of this `shape` circularly with `kernel`.

    The kernel's middle entry is its origin.
    """

    kernel: Array
    """The kernel is padded to the array's shape, with its middle at index 0."""

    def __init__(self, kernel: ArrayLike, shape: int | Sequence[int]) -> None:
        values, sides = checks.finite("kernel", kernel, allow_complex=True), _sides(shape)
        if values.ndim != len(sides) or np.any(np.array(values.shape) > sides):
            raise ValueError(f"A kernel of shape {values.shape} does not fit in shape {sides}.")
        xp = cast(ModuleType, jnp if checks.is_traced(values) else np)
        padded = xp.pad(values, [(0, n - k) for n, k in zip(sides, values.shape, strict=True)])
        self.kernel = xp.roll(padded, [-(k // 2) for k in values.shape], tuple(range(len(sides))))

    @property
    def shape(self) -> tuple[int, int]:
        return self.kernel.size, self.kernel.size

    def forward(self, x: Array) -> Array:
        return self.filtered(jnp.fft.fftn(self.kernel), x)

    def adjoint(self, y: Array) -> Array:
        return self.filtered(jnp.conj(jnp.fft.fftn(self.kernel)), y)

    def eigenvalues(self) -> Array:
        return squared(jnp.fft.fftn(self.kernel)).ravel()

    def filtered(self, gains: Array, y: Array) -> Array:
        spectrum = jnp.fft.fftn(y.reshape(self.kernel.shape))
        image = jnp.fft.ifftn(gains.reshape(spectrum.shape).astype(spectrum.dtype) * spectrum)
        is_complex = jnp.iscomplexobj(y) or jnp.iscomplexobj(self.kernel)
        return (image if is_complex else image.real).ravel()


def _sides(shape: int | Sequence[int]) -> tuple[int, ...]:
    """Return a user's `shape`, which may be a single number, as a tuple of positive integers."""
    return tuple(checks.count("shape", side) for side in np.atleast_1d(shape).ravel().tolist())
