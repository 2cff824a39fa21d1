"""Products of a vector with the leading rows of a matrix, within a compiled program.

They have no derivative. A result does not depend on the number of cores.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from gamp_jax._backend import devices
from gamp_jax._backend.cpu.bridge import Kernel, Pointer, buffer, call
from gamp_jax._backend.cpu.kernel_cache import carray, jitted

_LEAST_PART = 2**19
"""A thread is woken only for at least this many bytes of the matrix."""
_STRIP = 8192
"""This many columns are summed at a time, so that their sums stay in the nearest cache."""


def leading_rows_times(matrix: Array, vector: Array, rows: ArrayLike, cores: int) -> Array:
    """Return `matrix @ vector` from the first `rows` rows alone, with 0 for all the others.

    It runs on at most `cores` threads. `rows` may be traced.
    """
    return _product(_times, len(matrix), matrix, vector, rows, cores)


def leading_rows_transpose_times(
    matrix: Array, vector: Array, rows: ArrayLike, cores: int
) -> Array:
    """Return `vector[:rows] @ matrix[:rows]`, skipping the rows where the vector is 0.

    It runs on at most `cores` threads. `rows` may be traced.
    """
    return _product(_transpose_times, matrix.shape[1], matrix, vector, rows, cores)


def streamed_product(matrix: Array, vector: Array, transposed: bool) -> Array:
    """Return A x, or if `transposed` Aᵀ x, from a kernel that reads A once on all the cores.

    The product is in the dtype of the matrix, or in float32 if that is int8.
    """
    vector = vector.astype(np.float32 if matrix.dtype == np.int8 else matrix.dtype)
    multiply = leading_rows_transpose_times if transposed else leading_rows_times
    return multiply(matrix, vector, len(matrix), devices.cores())


def _product(
    kernel: Kernel, length: int, matrix: Array, vector: Array, rows: ArrayLike, cores: int
) -> Array:
    """Run a product's `kernel` on up to `cores` threads, and return its vector of this `length`."""
    result = jax.ShapeDtypeStruct((length,), vector.dtype)
    parts = int(np.clip(matrix.size * matrix.dtype.itemsize // _LEAST_PART, 1, cores))
    return call(kernel, parts, result, matrix, vector, jnp.asarray(rows, np.int32))


@jitted
def _operands(
    frame: int, entries: Pointer, numbers: Pointer
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the leading rows of the matrix, the vector and the result, from XLA's call frame.

    The null pointers `entries` and `numbers` carry the dtypes of the matrix and of the vector.
    """
    (matrix, shape), vector, result = buffer(frame, 0), buffer(frame, 1), buffer(frame, 3)
    rows = min(carray(buffer(frame, 2)[0], 1, np.int32)[0], shape[0])
    return (
        carray(matrix, (rows, shape[1]), carray(entries, 0).dtype),
        carray(vector[0], vector[1][0], carray(numbers, 0).dtype),
        carray(result[0], result[1][0], carray(numbers, 0).dtype),
    )


@jitted
def _rows(matrix: np.ndarray, at: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return the eight rows of `matrix` whose indices come first in `at`.

    Eight rows at a time share each read of the vector, and keep the memory busy.
    """
    return (
        matrix[at[0]], matrix[at[1]], matrix[at[2]], matrix[at[3]],
        matrix[at[4]], matrix[at[5]], matrix[at[6]], matrix[at[7]],
    )  # fmt: skip


def _times(frame: int, part: int, parts: int, entries: Pointer, numbers: Pointer) -> bool:
    """Compute one thread's share of A x: every `parts`-th group of eight rows, from `part` on."""
    matrix, vector, result = _operands(frame, entries, numbers)
    end, real = len(matrix), result.dtype.type
    if part == 0:
        result[end:] = 0
    at = np.empty(8, np.int64)
    for row in range(8 * part, end, 8 * parts):
        for k in range(8):
            at[k] = min(row + k, end - 1)
        a, b, c, d, e, f, g, h = _rows(matrix, at)
        s = t = u = v = w = x = y = z = real(0)
        for i in range(len(vector)):
            s += real(a[i]) * vector[i]
            t += real(b[i]) * vector[i]
            u += real(c[i]) * vector[i]
            v += real(d[i]) * vector[i]
            w += real(e[i]) * vector[i]
            x += real(f[i]) * vector[i]
            y += real(g[i]) * vector[i]
            z += real(h[i]) * vector[i]
        for k in range(min(8, end - row)):
            result[row + k] = (s, t, u, v, w, x, y, z)[k]
    return True


def _transpose_times(frame: int, part: int, parts: int, entries: Pointer, numbers: Pointer) -> bool:
    """Compute one thread's share of Aᵀ x: the block of columns with the index `part`."""
    matrix, vector, result = _operands(frame, entries, numbers)
    rows, real, share = len(matrix), result.dtype.type, -(-len(result) // (64 * parts)) * 64
    first, end = part * share, min((part + 1) * share, len(result))
    # Only rows with a weight are read, and last first: `_times` has left those in cache.
    used, weights, count = np.zeros(rows + 8, np.int64), np.zeros(rows + 8, result.dtype), 0
    for row in range(rows - 1, -1, -1):
        if vector[row] != 0:
            used[count], weights[count] = row, vector[row]
            count += 1
    for left in range(first, end, _STRIP):
        total = result[left : min(left + _STRIP, end)]
        total[:] = 0
        for place in range(0, count, 8):
            a, b, c, d, e, f, g, h = _rows(matrix, used[place:])
            s, t, u, v, w, x, y, z = weights[place : place + 8]
            for i in range(len(total)):
                k = np.uint64(left + i)
                total[i] += (
                    real(a[k]) * s + real(b[k]) * t + real(c[k]) * u + real(d[k]) * v
                    + real(e[k]) * w + real(f[k]) * x + real(g[k]) * y + real(h[k]) * z
                )  # fmt: skip
    return True
