"""These functions estimate what a run will cost, and how many runs fit on the device at once.

Throughout, `entries` is the count of real numbers that one run holds, and `counts` gives the rows
of each vertex.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array

from gamp_jax._backend import devices, quotas
from gamp_jax.engine.network import Network
from gamp_jax.engine.vertex import Vertex

Result = TypeVar("Result")

_HEADROOM = 3
"""A run's peak memory is this many times what it holds: drawing normals needs scratch space."""


def stored_entries(network: Network, counts: dict[Vertex, int]) -> int:
    """Return the count of real numbers in all of the network's matrices, if they are stored."""
    entries = sum(counts[source] * counts[target] for source, target in network.matrices)
    return (1 + network.is_complex) * entries


def basis_entries(network: Network, counts: dict[Vertex, int], sends: int) -> int:
    """Return the count of real numbers in the bases and the noise of a lazy or limit run.

    Each edge has room for `sends` messages, and for the teacher's.
    """
    return (
        (1 + network.is_complex)
        * (sends + 1)
        * sum(
            network.column_count(edge)
            * (
                network.matrix(edge).ensemble.terms * counts[edge[0]]
                + network.noise_copies(edge) * counts[edge[1]]
            )
            for edge in network.edges
        )
    )


def lazy_is_cheaper(network: Network, counts: dict[Vertex, int], sends: int) -> bool:
    """Say whether `sends` messages an edge read less memory with lazy matrices than stored ones.

    A lazy step reads its bases about four times, and a stored step reads each matrix twice. Drawing
    a stored entry costs about as much as 30 reads.
    """
    lazy = 4 * sends * basis_entries(network, counts, sends)
    return lazy < (2 * sends + 30) * stored_entries(network, counts)


def reserve(entries: int, dtype: DTypeLike, job: str, device_count: int = 1) -> None:
    """Raise a `MemoryError` that begins with `job`, unless `entries` numbers fit on the devices."""
    needed, available = _peak_bytes(entries, dtype), device_count * _device_bytes()
    if needed > available:
        holder = "the device has" if device_count == 1 else f"the {device_count} devices have"
        raise MemoryError(
            f"{job} needs about {needed / 1e9:,.1f} GB, and {holder} {available / 1e9:,.1f} GB "
            "for this process. Use a smaller size or fewer steps."
        )


def should_shard(entries: int, dtype: DTypeLike, job: str, shard: bool | None) -> bool:
    """Say whether to split a job's rows over all devices, and raise if it cannot fit even so.

    `shard` is the user's choice. With None, the job is split if one device cannot hold it.
    """
    is_sharded = jax.device_count() > 1 and (not fits(entries, dtype) if shard is None else shard)
    reserve(entries, dtype, job, jax.device_count() if is_sharded else 1)
    return is_sharded


def fits(entries: int, dtype: DTypeLike) -> bool:
    """Say whether one device has the memory for a run that holds `entries` numbers."""
    return _peak_bytes(entries, dtype) <= _device_bytes()


def most_at_once(runs: int, entries: int, dtype: DTypeLike) -> int:
    """Return how many of `runs` independent runs to `vmap` together on one device.

    A CPU is fastest on one at a time, which stays in cache and can stop by itself.
    """
    if jax.default_backend() == "cpu":
        return 1
    return int(np.clip(_device_bytes() // _peak_bytes(entries, dtype), 1, runs))


def batch_size(runs: int, entries: int, dtype: DTypeLike) -> int:
    """Return the largest divisor of `runs` that is no more than `most_at_once`."""
    most = most_at_once(runs, entries, dtype)
    return max(size for size in range(1, most + 1) if runs % size == 0)


def map_in_batches(
    run: Callable[[Array], Result], inputs: Array | np.ndarray, batch: int
) -> Result:
    """Apply `run` to each of the `inputs`, `batch` at a time, and stack the results."""
    return jax.lax.map(run, inputs, batch_size=None if batch == 1 else batch)


def threads(entries: int, dtype: DTypeLike) -> int:
    """Return how many runs a lone CPU device should take side by side, or 1 on other devices."""
    if jax.default_backend() != "cpu" or jax.device_count() > 1:
        return 1
    return int(np.clip(_device_bytes() // _peak_bytes(entries, dtype), 1, devices.cores()))


def _peak_bytes(entries: int, dtype: DTypeLike) -> int:
    """Return the most bytes that a run needs at once, if it holds `entries` numbers."""
    return _HEADROOM * entries * np.dtype(dtype).itemsize


def _device_bytes() -> float:
    """Return the bytes of memory that this process may use on one device."""
    if statistics := jax.local_devices()[0].memory_stats():
        return statistics["bytes_limit"]
    return quotas.memory_bytes() / jax.local_device_count()
