"""Clocks and memory gauges."""

import contextlib
import functools
import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np


def timed(job):
    """The seconds that one call takes, and its result."""
    began = time.perf_counter()
    result = jax.block_until_ready(job())
    return time.perf_counter() - began, result


def samples(jobs, repeats):
    """The seconds of each run of each job. They take turns, so that all meet the same load."""
    times = [[] for _ in jobs]
    for _ in range(repeats):
        for job, spent in zip(jobs, times, strict=True):
            time.sleep(0.2 * (repeats > 1))  # BLAS threads spin for a while, and slow the next job.
            spent.append(timed(job)[0])
    return times


def medians(jobs, repeats):
    return [statistics.median(spent) for spent in samples(jobs, repeats)]


def is_on_gpu():
    return jax.default_backend() != "cpu"


@functools.cache
def bandwidth():
    """Bytes a second, at the best of several products with a matrix of 512 MB."""
    matrix = (jnp if is_on_gpu() else np).ones((2**13, 2**14), np.float32)
    return matrix.nbytes / min(timed(lambda: matrix @ matrix[0])[0] for _ in range(8))


def in_fresh_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def peak_bytes():
    """The most memory that this process has held: on its accelerator, or else resident (Linux)."""
    if device := jax.local_devices()[0].memory_stats():
        return device["peak_bytes_in_use"]
    return _resident("VmHWM")


class Gauge:
    """What is added to the peak memory from now on."""

    def __init__(self):
        device = jax.local_devices()[0].memory_stats()
        self.before = device["bytes_in_use"] if device else resident_bytes()
        with contextlib.suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak so far.

    def added(self):
        return peak_bytes() - self.before


def resident_bytes():
    return _resident("VmRSS")


def _resident(name):
    status = Path("/proc/self/status")
    return 1024 * int(status.read_text().split(f"{name}:")[1].split()[0]) if status.exists() else 0
