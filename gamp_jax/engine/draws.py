"""Sources of standard normals: independent ones at finite size, and quasi-random in the limit."""

import functools
from collections import Counter
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, UInt32

from gamp_jax._backend import devices, normals
from gamp_jax.engine.network import Network
from gamp_jax.engine.vertex import Rows, Vertex


class Draws:
    """A `Draws` hands out fresh keys and independent normals while one run is being traced.

    Args:
        key: is the source of all the run's randomness.
        network: says how many keys are needed, and whether variables are complex.
        counts: holds the number of rows of each vertex.
        dtype: is the real dtype of the run.
        live: holds the true number of rows of each vertex whose count includes padding. If it is
            given, no draw depends on the padding.
        is_sharded: says whether rows are split over all devices.
    """

    weighted = False
    """This is True if rows are samples, which may carry weights."""

    def __init__(
        self,
        key: Array,
        network: Network,
        counts: dict[Vertex, int],
        dtype: DTypeLike,
        live: dict[Vertex, Array] | None = None,
        is_sharded: bool = False,
    ) -> None:
        self.counts, self.dtype, self.parts = counts, dtype, 1 + network.is_complex
        self._live, self.is_padded, self.is_sharded = live, live is not None, is_sharded
        # One split with keys to spare: each further split would be compiled on its own.
        self._keys = jax.random.split(key, 8 * len(network.edges) + 8)
        self._used = 0

    def key(self) -> Array:
        """Return a random key that has not been handed out before."""
        self._used += 1
        return lax.index_in_dim(self._keys, self._used - 1, keepdims=False)

    def normals(self, vertex: Vertex, count: int) -> Float[Array, "count rows"]:
        """Return `count` real standard normals for each row of `vertex`."""
        shape = (count, self.counts[vertex])
        if count == 0:
            return jnp.zeros(shape, self.dtype)
        return self.split(draw_table(normals, self.key(), shape, self.dtype, self.is_padded), 1)

    def split(self, values: Array, axis: int) -> Array:
        """Split `values` over the devices along `axis`, if the run is sharded."""
        return sharded(values, axis) if self.is_sharded else values

    def rows(self) -> dict[Vertex, Rows]:
        """Return the `Rows` of each vertex, in which any padding has the weight 0."""
        live = self._live or {}
        return {
            v: Rows.padded(n, live[v]) if v in live else Rows(n) for v, n in self.counts.items()
        }

    def noise(self, vertex: Vertex, count: int) -> Array:
        """Return `count` normals of variance 1 for each row of `vertex`, complex if the run is."""
        return self.as_variables(self.normals(vertex, self.parts * count))

    def as_variables(self, values: Array) -> Array:
        """Return real normals as they are, or in a complex run joined in pairs of rows."""
        return values if self.parts == 1 else paired(values)


class SobolDraws(Draws):
    """A `SobolDraws` hands out quasi-random normals, whose means converge faster than plain ones.

    Each vertex takes successive coordinates of one Sobol sequence, under a random shift. The
    leading coordinates are the most even, so ask first for what matters most. The argument `bits`
    holds as many random words as `bits_needed` says, and the others are those of `Draws`.
    """

    weighted = True

    def __init__(
        self,
        bits: UInt32[Array, " bits"],
        network: Network,
        counts: dict[Vertex, int],
        dtype: DTypeLike,
    ) -> None:
        super().__init__(
            jax.random.wrap_key_data(bits[:2], impl="threefry2x32"), network, counts, dtype
        )
        self._shifts = bits[2:]
        self._rowwise = {vertex: network.is_rowwise(vertex) for vertex in counts}
        self._taken: Counter[Vertex] = Counter()

    @staticmethod
    def bits_needed(network: Network, sends: int) -> int:
        """Return how many random 32-bit words a run with `sends` messages an edge needs.

        Two words make a key. Each Sobol coordinate of the teacher and of the messages takes one as
        its shift, and three spare messages an edge cover the teacher's product and the start.
        """
        slots = (sends + 3) * sum(
            network.column_count(e) * network.noise_copies(e) for e in network.edges
        )
        teacher = sum(network.normals(teacher_step) for teacher_step in network.teacher)
        return 2 + (1 + network.is_complex) * (teacher + slots)

    def normals(self, vertex: Vertex, count: int) -> Float[Array, "count rows"]:
        rows, used = self.counts[vertex], self._taken.total()
        first, self._taken[vertex] = self._taken[vertex], self._taken[vertex] + count
        if count == 0:
            return jnp.zeros((0, rows), self.dtype)
        outer, inner = (table[first:] for table in _sobol_tables(first + count, rows))
        shifted = self._shifts[used : used + count, None] ^ inner
        points = (outer[:, :, None] ^ shifted[:, None, :]).reshape(count, -1)[:, :rows]
        if not self._rowwise[vertex]:
            # Neighbours in a Sobol sequence repel each other, which a rule that mixes would see.
            points = points[:, np.random.default_rng(0).permutation(rows).astype(np.int32)]
        # The top 24 bits, which float32 holds exactly, give a point strictly within (−1, 1).
        centred = ((points >> 8).astype(self.dtype) - (2**23 - 0.5)) / 2**23
        return 2**0.5 * lax.erf_inv(centred)


def draw_table(
    draw: Callable[[Array, tuple[int, int], DTypeLike], Array],
    key: Array,
    shape: tuple[int, int],
    dtype: DTypeLike,
    is_padded: bool,
) -> Array:
    """Return a table of independent entries, from `draw(key, shape, dtype)`.

    If `is_padded`, each row has a key of its own, so that no entry depends on the table's shape.
    """
    if not is_padded:
        return draw(key, shape, dtype)
    return jax.vmap(lambda key: draw(key, (1, shape[1]), dtype)[0])(jax.random.split(key, shape[0]))


def paired(values: Array) -> Array:
    """Join each two consecutive rows of real `values` into a complex row of the same variance."""
    return lax.complex(values[::2], values[1::2]) / 2**0.5


def sharded(values: Array, axis: int) -> Array:
    """Return `values`, split over all devices along `axis`."""
    return lax.with_sharding_constraint(values, devices.along(axis % values.ndim))


@functools.lru_cache(maxsize=64)
def _sobol_tables(dimensions: int, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Return two small tables from which `rows` Sobol points of these dimensions follow.

    With s columns in `inner`, point i·s + j is outer[:, i] XOR inner[:, j], up to a shift that is
    the same for all points. So the compiled program holds about 2√rows numbers a coordinate, and
    not `rows`.
    """
    from scipy.stats import qmc  # Slow to import, and `solve` does not need it.

    if dimensions > qmc.Sobol.MAXDIM:
        raise ValueError(
            f"This state evolution needs {dimensions} Sobol coordinates at one vertex, and the "
            f"limit is {qmc.Sobol.MAXDIM}. Use fewer steps."
        )
    sequence = qmc.Sobol(dimensions, bits=32, rng=0)
    stride = 2 ** ((rows.bit_length() + 1) // 2)
    inner = sequence.random(stride)
    outer = [inner[:1]]
    for _ in range(stride, rows, stride):
        outer.append(sequence.random(stride)[:1].copy())
    outer, inner = ((x.T * 2**32).astype(np.uint32) for x in (np.concatenate(outer), inner))
    return outer, inner
