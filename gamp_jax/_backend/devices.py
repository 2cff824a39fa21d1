"""All the devices of all processes, as one axis along which trials or rows are spread."""

import math
import os

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from gamp_jax._backend import quotas

AXIS = "devices"
"""The one axis of the mesh of devices has this name."""
ALIGNMENT = 64
"""XLA on CPU shares a NumPy buffer only if it starts at a multiple of this many bytes."""


def mesh() -> Mesh:
    """Return the one-dimensional mesh of all the devices of all processes."""
    return Mesh(np.array(jax.devices()), (AXIS,))


def along(axis: int | None) -> NamedSharding:
    """Return the sharding that splits this `axis` of an array over all devices.

    For None, every device holds a whole copy.
    """
    return NamedSharding(mesh(), PartitionSpec(*([] if axis is None else [None] * axis + [AXIS])))


def spread(values: Array | np.ndarray, axis: int | None = 0) -> Array:
    """Return `values` split over all devices along `axis`, or for None copied to each.

    Every process must pass the same array. Each device reads only its own part.
    """
    return jax.make_array_from_callback(values.shape, along(axis), lambda index: values[index])


def cores() -> int:
    """Return the number of CPU cores that this process can keep busy."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return math.ceil(min(count or 1, quotas.cgroup_cores()))
