"""The memory and the cores that a container, a batch job or `ulimit` leaves to this process."""

import functools
import math
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

_PROCESS = Path("/proc/self")


def memory_bytes() -> float:
    """Return the least of the machine's memory, the cgroups' limits, and what `ulimit` leaves."""
    if sys.platform == "win32":
        return 2**40
    import resource

    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), _cgroup_bytes()]
    # These two count mapped addresses, of which JAX's threads take gigabytes before any work.
    for kind, used in ((resource.RLIMIT_AS, "VmSize"), (resource.RLIMIT_DATA, "VmData")):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            found = re.search(rf"{used}:\s*(\d+) kB", _text(_PROCESS / "status"))
            limits.append(max(limit - (1024 * int(found[1]) if found else 0), 0))
    return min(limits)


@functools.cache
def cgroup_cores() -> float:
    """Return the CPU time that the cgroups allow, in cores. With no quota it is infinite."""
    shares = [math.inf]
    for folder in _cgroups("cpu"):
        names = "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"  # Of version 2, and of 1.
        words = " ".join(_text(folder / name) for name in names).split()
        if len(words) == 2 and all(word.isdigit() for word in words):  # Not "max" or "-1".
            shares.append(int(words[0]) / int(words[1]))
    return min(shares)


@functools.cache
def _cgroup_bytes() -> float:
    """Return the memory that the cgroups allow, in bytes. With no limit it is infinite."""
    names = "memory.max", "memory.limit_in_bytes"  # Of version 2, and of 1.
    limits = [_text(folder / name).strip() for folder in _cgroups("memory") for name in names]
    return min((int(limit) for limit in limits if limit.isdigit()), default=math.inf)


def _cgroups(controller: str) -> Iterator[Path]:
    """Yield the folders of the process's cgroups and of their ancestors, whose limits all hold."""
    groups = {
        "cgroup" if names else "cgroup2": Path(path)
        for names, path in re.findall(r"^\d+:([^:]*):(.*)$", _text(_PROCESS / "cgroup"), re.M)
        if not names or controller in names.split(",")
    }
    pattern = r"^\S+ \S+ \S+ (\S+) (\S+) .* - (cgroup2?) \S+ (\S+)$"
    for root, mount, kind, options in re.findall(pattern, _text(_PROCESS / "mountinfo"), re.M):
        if kind in groups and (kind == "cgroup2" or controller in options.split(",")):
            # A container may see only its own branch of the tree, mounted as the top.
            inner = groups[kind].relative_to(root) if groups[kind].is_relative_to(root) else Path()
            yield from (Path(mount) / folder for folder in (inner, *inner.parents))


def _text(path: Path) -> str:
    """Return the text of a file, or an empty string if it cannot be read."""
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
