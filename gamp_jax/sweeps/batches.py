"""One compiled program runs a batch of a sweep's trials or predictions, over all devices."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import multihost_utils
from jax.sharding import PartitionSpec
from jaxtyping import Array

from gamp_jax._backend import compiled, devices, result_shapes
from gamp_jax._utils.numerics import any_in_batch
from gamp_jax.sweeps.jobs import AbstractJob, RunInput, TrialJob


def run_batch(
    job: AbstractJob,
    items: RunInput,
    seed: np.ndarray,
    together: int,
    is_spread: bool,
    is_serial: bool,
) -> dict[str, np.ndarray]:
    """Run `job` on each of the `items`, and return the results to the host of every process.

    Args:
        job: the trial or the prediction to compute.
        items: the inputs of the runs, along a leading axis that the results have too.
        seed: the data of the sweep's random key, as two 32-bit integers.
        together: the number of runs that each device takes at once, under `vmap`.
        is_spread: whether to split the batch over all devices.
        is_serial: whether to keep to one CPU core, because the others have batches of their own.
    """
    run = compiled(_run, isinstance(job, TrialJob), is_serial)
    with job.precision():
        if not is_spread:
            return jax.device_get(run(job, items, seed, together, False))
        items, copies = jax.tree.map(devices.spread, items), devices.spread(seed, None)
        results = run(job, items, copies, together, True)
        return multihost_utils.process_allgather(results, tiled=True)


def shapes_of_results(
    job: AbstractJob, items: RunInput, seed: np.ndarray, together: int
) -> dict[str, jax.ShapeDtypeStruct]:
    """Return the shape and the dtype of each result of one run, without running it."""
    with job.precision():
        shapes = result_shapes(_run, job, items, seed, together, False)
    return {name: jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for name, x in shapes.items()}


def _run(
    job: AbstractJob, items: RunInput, seed: np.ndarray | Array, together: int, is_spread: bool
) -> dict[str, Array]:
    """Map `job` over a batch. This is the function that `run_batch` compiles.

    Runs that only fill up the batch give zeros, unless they share a `vmap` with a wanted run.
    """

    def on_one_device(items: RunInput, seed: Array) -> dict[str, Array]:
        one = jax.jit(lambda item: job(item, jax.random.wrap_key_data(seed, impl="threefry2x32")))
        shapes = jax.eval_shape(one, jax.tree.map(lambda x: x[0], items))

        def run(item: RunInput) -> dict[str, Array]:
            return lax.cond(
                any_in_batch(item.is_wanted),
                lambda: one(item),
                lambda: jax.tree.map(jnp.zeros_like, shapes),
            )

        return lax.map(run, items, batch_size=None if together == 1 else together)

    split, program = PartitionSpec(devices.AXIS), on_one_device
    if is_spread:
        specs = {"in_specs": (split, PartitionSpec()), "out_specs": split}
        program = jax.shard_map(on_one_device, mesh=devices.mesh(), check_vma=False, **specs)
    return program(items, jnp.asarray(seed))


def in_batches(indices: np.ndarray, length: int) -> Iterator[np.ndarray]:
    """Yield consecutive slices of `indices`, each with at most `length` rows."""
    return (indices[start : start + length] for start in range(0, len(indices), length))
