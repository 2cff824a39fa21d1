"""The cache in which a process keeps its compiled programs, within a bound.

`tracing/resolving.py` makes the keys, and holds the instances.
"""

import gc
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Generic, TypeVar

import jax

Value = TypeVar("Value")

_MOST_PROGRAMS = 128
_LEAST_PROGRAMS = 8
"""One call of an entry point may use this many in turn."""
_LEAST_FREE_MAPS = 2000
"""A program's machine code takes up to about a thousand of the process's memory maps."""
_EVICTIONS_PER_CLEARING = 512
"""JAX's own caches are cleared each time that this many programs have been dropped."""


class ProgramCache(Generic[Value]):
    """A `ProgramCache` keeps the entries that were used most recently. Threads may share it.

    Linux allows a process 65,530 memory maps, and XLA ends it with a segmentation fault when they
    run out. So programs are also dropped when few maps are left.
    """

    def __init__(self) -> None:
        self._entries: OrderedDict[Hashable, Value] = OrderedDict()
        self._lock, self._evictions = threading.RLock(), 0

    def get(self, key: Hashable) -> Value | None:
        """Return the entry for `key`, or None."""
        with self._lock:
            if (found := self._entries.get(key)) is not None:
                self._entries.move_to_end(key)
            return found

    def put(self, key: Hashable, value: Value) -> Value:
        """Store `value` under `key`, dropping old entries if need be, and return it."""
        with self._lock:
            self._make_room()
            self._entries[key] = value
            return value

    def get_or_make(self, key: Hashable, make: Callable[[], Value]) -> Value:
        """Return the entry for `key`. If there is none, store and return the result of `make`."""
        with self._lock:
            return self.get(key) or self.put(key, make())

    def _make_room(self) -> None:
        """Drop old entries, or all of JAX's caches, so that one more program will fit."""
        self._keep(_MOST_PROGRAMS - 1)
        used, allowed = memory_maps()
        if used > allowed * 3 / 4 and len(self._entries) > 2 * _LEAST_PROGRAMS:
            self._keep(len(self._entries) // 2)
            gc.collect()
            used, allowed = memory_maps()
        # JAX itself keeps a small program for each eager operation on each shape, by the thousand.
        if allowed - used < _LEAST_FREE_MAPS or self._evictions >= _EVICTIONS_PER_CLEARING:
            self._evictions = 0
            jax.clear_caches()
            gc.collect()

    def _keep(self, count: int) -> None:
        """Drop all but the `count` entries that were used most recently."""
        while len(self._entries) > count:
            self._entries.popitem(last=False)
            self._evictions += 1


def memory_maps() -> tuple[int, float]:
    """Return the number of memory maps that this process has, and the number that it may have."""
    try:
        used = Path("/proc/self/maps").read_bytes().count(b"\n")
        return used, int(Path("/proc/sys/vm/max_map_count").read_text())
    except OSError:  # Only Linux has the limit.
        return 0, float("inf")
