"""All the devices of all processes, as one axis along which trials or rows are spread."""

import math
import os
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from gamp_jax._backend import quotas

AXIS = "devices"
ALIGNMENT = 64
"""XLA on CPU shares a NumPy buffer only if it starts at a multiple of this many bytes."""


def mesh() -> Mesh:
    return Mesh(np.array(jax.devices()), (AXIS,))


def along(axis: int | None) -> NamedSharding:
    """Split along this axis of an array; for None, a copy on every device."""
    return NamedSharding(mesh(), PartitionSpec(*([] if axis is None else [None] * axis + [AXIS])))


def spread(values: Any, axis: int | None = 0) -> Array:
    """A host array that every process holds, with each device reading only its own part."""
    return jax.make_array_from_callback(values.shape, along(axis), lambda index: values[index])


def cores() -> int:
    """Return the number of CPU cores that this process can keep busy."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return math.ceil(min(count or 1, quotas.cgroup_cores()))
