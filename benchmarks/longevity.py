"""A process that solves problems of ever new shapes keeps flat memory and flat memory maps."""

import sys

import numpy as np

import gamp_jax as gj
from benchmarks import task
from benchmarks.measuring import in_fresh_process, resident_bytes
from gamp_jax._backend.program_cache import memory_maps


def _gauges(count):
    """The memory maps and the resident bytes after each of `count` shapes."""
    rng, model, found = np.random.default_rng(0), task.model(noise=1e-2), []
    for index in range(count):
        matrix = rng.standard_normal((100 + index % 40, 200 + index // 40)) / 200**0.5
        y = matrix[:, :20].sum(axis=1) + 0.1 * rng.standard_normal(len(matrix))
        estimate = gj.solve(model.observe(matrix, y), throw=False).estimate
        assert np.isfinite(estimate).all()
        found.append((memory_maps()[0], resident_bytes()))
        if index % 50 == 49:
            print(f"{index + 1}: {found[-1][0]} maps, {found[-1][1] >> 20} MB", file=sys.stderr)
    return np.array(found)


def longevity(count=1000):
    first, second = (half.max(axis=0) for half in np.split(in_fresh_process(_gauges, count), 2))
    for name, unit, late, early in zip(("maps", "MB"), (1, 2**20), second, first, strict=True):
        job = f"{count:,} shapes in one process: the most {name} in the second half, and the first"
        growth = late / early
        yield job, f"{late // unit}", f"{early // unit}", f"{growth:.2f}×", "≤ 1.1×", growth <= 1.1
