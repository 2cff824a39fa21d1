"""What a run will cost, and how many fit on the device at once."""

from typing import Any

import jax
import numpy as np

from gamp_jax._backend import devices, quotas
from gamp_jax.engine.network import Network
from gamp_jax.engine.vertex import Vertex

_HEADROOM = 3
"""Peak memory as a multiple of what a run holds: drawing normals needs scratch space."""


def stored_entries(network: Network, counts: dict[Vertex, int]) -> int:
    entries = sum(counts[source] * counts[target] for source, target in network.matrices)
    return (1 + network.is_complex) * entries


def basis_entries(network: Network, counts: dict[Vertex, int], sends: int) -> int:
    """The numbers in the bases of a lazy or limit run with room for `sends` messages an edge."""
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
    """Compare memory reads. Drawing a normal costs about as much as 30 of them."""
    lazy = 4 * sends * basis_entries(network, counts, sends)
    return lazy < (2 * sends + 30) * stored_entries(network, counts)


def reserve(entries: int, dtype: Any, job: str, device_count: int = 1) -> None:
    """Refuse a job that holds `entries` numbers if it cannot fit."""
    needed, available = _peak_bytes(entries, dtype), device_count * _device_bytes()
    if needed > available:
        holder = "the device has" if device_count == 1 else f"the {device_count} devices have"
        raise MemoryError(
            f"{job} needs about {needed / 1e9:,.1f} GB, and {holder} {available / 1e9:,.1f} GB "
            "for this process. Use a smaller size or fewer steps."
        )


def should_shard(entries: int, dtype: Any, job: str, shard: bool | None) -> bool:
    """Whether to split a job's rows over all devices: by default, if one cannot hold it."""
    is_sharded = jax.device_count() > 1 and (not fits(entries, dtype) if shard is None else shard)
    reserve(entries, dtype, job, jax.device_count() if is_sharded else 1)
    return is_sharded


def fits(entries: int, dtype: Any) -> bool:
    return _peak_bytes(entries, dtype) <= _device_bytes()


def most_at_once(runs: int, entries: int, dtype: Any) -> int:
    """How many of `runs` independent runs to `vmap` on one device.

    A CPU is fastest on one at a time, which stays in cache and can stop by itself.
    """
    if jax.default_backend() == "cpu":
        return 1
    return int(np.clip(_device_bytes() // _peak_bytes(entries, dtype), 1, runs))


def batch_size(runs: int, entries: int, dtype: Any) -> int:
    """The same, as a divisor of `runs`."""
    most = most_at_once(runs, entries, dtype)
    return max(size for size in range(1, most + 1) if runs % size == 0)


def threads(entries: int, dtype: Any) -> int:
    """How many runs a lone CPU device should take side by side."""
    if jax.default_backend() != "cpu" or jax.device_count() > 1:
        return 1
    return int(np.clip(_device_bytes() // _peak_bytes(entries, dtype), 1, devices.cores()))


def _peak_bytes(entries: int, dtype: Any) -> int:
    return _HEADROOM * entries * np.dtype(dtype).itemsize


def _device_bytes() -> float:
    if statistics := jax.local_devices()[0].memory_stats():
        return statistics["bytes_limit"]
    return quotas.memory_bytes() / jax.local_device_count()
