"""Clocks and memory gauges."""

import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import jax


def timed(job):
    """The seconds that one call takes, and its result."""
    began = time.perf_counter()
    result = jax.block_until_ready(job())
    return time.perf_counter() - began, result


def medians(jobs, repeats):
    """The median seconds of each job, taking turns so that all meet the same load."""
    times = [[] for _ in jobs]
    for _ in range(repeats):
        for job, samples in zip(jobs, times, strict=True):
            time.sleep(0.2)  # BLAS threads spin for a while, and would slow the next job.
            samples.append(timed(job)[0])
    return [statistics.median(samples) for samples in times]


def in_fresh_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def peak_bytes():
    """The most memory that this process has held: on its accelerator, or else resident (Linux)."""
    if device := jax.local_devices()[0].memory_stats():
        return device["peak_bytes_in_use"]
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
