"""The kernel that rounds a matrix to int8 and transposes it, in one pass."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from gamp_jax._backend.cpu.kernel_cache import jitted
from gamp_jax._backend.devices import ALIGNMENT

_WORD, _TILE, _STRIP = 8, 256, 1024
"""Eight rows' levels make a word. A tile of so many rows and columns stays in cache."""


def int8_columns(
    matrix: np.ndarray, unit: float, cores: int
) -> tuple[np.ndarray, np.ndarray, float]:
    """Round `matrix` to multiples of `unit`, clipped to ±127, and return them by columns.

    Columns are padded with zeros. NumPy allocates them, since it asks for large pages, and they are
    aligned, so that XLA shares them.

    Returns:
        The multiples as int8, [columns, padded rows]; the exact squared norm of each column; and
            the sum of the squared errors of all entries, in units of `unit`².
    """
    rows, columns = matrix.shape
    length = -(-rows // ALIGNMENT) * ALIGNMENT
    spare = np.empty(columns * length + ALIGNMENT, np.int8)
    levels = spare[-spare.ctypes.data % ALIGNMENT :][: columns * length].reshape(columns, length)
    words, scale = levels.view(np.uint64), matrix.dtype.type(1 / unit)
    squares = np.zeros(columns, matrix.dtype)
    strips = range(0, columns, _STRIP)
    with ThreadPoolExecutor(cores) as pool:
        errors = pool.map(lambda left: _round(matrix, words, squares, scale, left), strips)
        return levels, squares, sum(errors)


@jitted
def _round(
    matrix: np.ndarray, words: np.ndarray, squares: np.ndarray, scale: np.floating, left: int
) -> float:
    """Round the strip of columns that starts at `left`, and return its squared error.

    The entries times `scale` go into `words`, transposed and eight to a word. The columns' squared
    norms are added to `squares`.
    """
    width, count = min(_STRIP, matrix.shape[1] - left), words.shape[1]
    tile, total = np.empty((_TILE // _WORD, _STRIP + 8), np.uint64), 0.0
    levels = np.empty((_WORD, width), np.uint8)
    for first in range(0, count, len(tile)):
        height = min(len(tile), count - first)
        for word in range(height):
            for byte in range(_WORD):
                row = (first + word) * _WORD + byte
                if row < len(matrix):
                    given = matrix[row, left : left + width]
                    total += _round_row(given, levels[byte], squares[left:], scale)
                else:
                    levels[byte] = 0
            for column in range(width):
                packed = np.uint64(0)
                for byte in range(_WORD):
                    packed |= np.uint64(levels[byte, column]) << np.uint64(8 * byte)
                tile[word, column] = packed
        for column in range(width):
            target = words[left + column, first : first + height]
            for word in range(height):
                target[word] = tile[word, column]
    return total


@jitted
def _round_row(
    given: np.ndarray, levels: np.ndarray, squares: np.ndarray, scale: np.floating
) -> float:
    """Round the row `given` times `scale` into `levels`, and return the squared error.

    The squares of the given entries are added to `squares`.
    """
    error, most = np.float32(0), np.float32(127)
    for column in range(len(given)):
        value = np.float32(given[column] * scale)
        level = np.rint(min(max(value, -most), most))
        levels[column] = np.int32(level)
        squares[column] += given[column] * given[column]
        error += (value - level) ** 2
    return error  # pyright: ignore[reportReturnType]
