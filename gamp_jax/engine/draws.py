"""Sources of standard normals: independent ones at finite size, quasi-random in the limit."""

import functools
from collections import Counter
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, UInt32

from gamp_jax._backend import devices, normals
from gamp_jax.engine.network import Network
from gamp_jax.engine.vertex import Rows, Vertex


class Draws:
    """Hands out fresh keys and independent normals while one run is being traced."""

    weighted = False
    """Whether rows are samples, which may carry weights."""

    def __init__(
        self,
        key: Array,
        network: Network,
        counts: dict[Vertex, int],
        dtype: Any,
        live: dict[Vertex, Array] | None = None,
        is_sharded: bool = False,
    ) -> None:
        """With `live`, some of the `counts` may be padded, and no draw depends on the padding."""
        self.counts, self.dtype, self.parts = counts, dtype, 1 + network.is_complex
        self._live, self._is_sharded = live, is_sharded
        # One split with keys to spare: each further split would be compiled on its own.
        self._keys = jax.random.split(key, 8 * len(network.edges) + 8)
        self._used = 0

    def key(self) -> Array:
        self._used += 1
        return lax.index_in_dim(self._keys, self._used - 1, keepdims=False)

    def normals(self, vertex: Vertex, count: int) -> Float[Array, "count rows"]:
        shape = (count, self.counts[vertex])
        if count == 0:
            return jnp.zeros(shape, self.dtype)
        return self.split(self.table(normals, self.key(), shape), 1)

    def table(self, draw: Callable[..., Array], key: Array, shape: tuple[int, int]) -> Array:
        """`draw(key, shape, dtype)`."""
        if self._live is None:
            return draw(key, shape, self.dtype)
        return jax.vmap(lambda key: draw(key, (1, shape[1]), self.dtype)[0])(
            jax.random.split(key, shape[0])
        )

    def split(self, values: Array, axis: int) -> Array:
        """Over the devices along its axis of rows, if the run is sharded."""
        if not self._is_sharded:
            return values
        return lax.with_sharding_constraint(values, devices.along(axis % values.ndim))

    def rows(self) -> dict[Vertex, Rows]:
        live = self._live or {}
        return {
            v: Rows.padded(n, live[v]) if v in live else Rows(n) for v, n in self.counts.items()
        }

    def noise(self, vertex: Vertex, count: int) -> Array:
        """Normals of variance 1, of the kind that the network's variables are."""
        return self.paired(self.normals(vertex, self.parts * count))

    def paired(self, values: Array) -> Array:
        return values if self.parts == 1 else lax.complex(values[::2], values[1::2]) / 2**0.5


class SobolDraws(Draws):
    """Each vertex takes successive coordinates of one Sobol sequence, under a random shift.

    The leading coordinates are the most even, so ask first for what matters most.
    """

    weighted = True

    def __init__(
        self, bits: UInt32[Array, " bits"], network: Network, counts: dict[Vertex, int], dtype: Any
    ) -> None:
        """`bits` are random, and as many as `bits_needed` says."""
        super().__init__(
            jax.random.wrap_key_data(bits[:2], impl="threefry2x32"), network, counts, dtype
        )
        self._shifts = bits[2:]
        self._rowwise = {vertex: network.is_rowwise(vertex) for vertex in counts}
        self._taken: Counter[Vertex] = Counter()

    @staticmethod
    def bits_needed(network: Network, sends: int) -> int:
        """A key, and a shift for each coordinate of the teacher, the start and the messages."""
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
        coarse, fine = (table[first:] for table in _sobol_tables(first + count, rows))
        shifted = self._shifts[used : used + count, None] ^ fine
        points = (coarse[:, :, None] ^ shifted[:, None, :]).reshape(count, -1)[:, :rows]
        if not self._rowwise[vertex]:
            # Neighbours in a Sobol sequence repel each other, which a rule that mixes would see.
            points = points[:, np.random.default_rng(0).permutation(rows).astype(np.int32)]
        centred = ((points >> 8).astype(self.dtype) - (2**23 - 0.5)) / 2**23
        return 2**0.5 * lax.erf_inv(centred)


@functools.lru_cache(maxsize=64)
def _sobol_tables(dimensions: int, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Point i·len(fine) + j is coarse[:, i] XOR fine[:, j], up to a shift that is the same for all.

    So the compiled program holds about 2√rows numbers a coordinate, not `rows`.
    """
    from scipy.stats import qmc  # Slow to import, and `solve` does not need it.

    if dimensions > qmc.Sobol.MAXDIM:
        raise ValueError(
            f"This state evolution needs {dimensions} Sobol coordinates at one vertex, and the "
            f"limit is {qmc.Sobol.MAXDIM}. Use fewer steps."
        )
    sequence = qmc.Sobol(dimensions, bits=32, rng=0)
    stride = 2 ** ((rows.bit_length() + 1) // 2)
    fine = sequence.random(stride)
    coarse = [fine[:1]]
    for _ in range(stride, rows, stride):
        coarse.append(sequence.random(stride)[:1].copy())
    coarse, fine = ((x.T * 2**32).astype(np.uint32) for x in (np.concatenate(coarse), fine))
    return coarse, fine
