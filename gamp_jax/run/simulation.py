"""`simulate` draws random problems from a model, and runs AMP on each of them."""

from __future__ import annotations  # So that help() shows the short names of types.

from dataclasses import replace
from typing import Literal

import equinox as eqx
import jax
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike

from gamp_jax._backend import compiled, devices, has_kernels, is_transforming, side_by_side
from gamp_jax._utils import checks
from gamp_jax._utils.numerics import cast, working_dtype
from gamp_jax.autodiff.finite_differences import with_right_gradients
from gamp_jax.engine.draws import Draws
from gamp_jax.engine.iteration import Iteration
from gamp_jax.engine.network import Network
from gamp_jax.engine.vertex import Vertex
from gamp_jax.models.base import AbstractModel
from gamp_jax.models.interpolation import drawn_network
from gamp_jax.run.results import Simulation
from gamp_jax.run.trajectory import Observable, Options, follow
from gamp_jax.transports import resources
from gamp_jax.transports.lazy import Lazy, with_kernels
from gamp_jax.transports.stored import draw_stored

_LEAST_FOR_KERNELS = 2**19
"""A trial that holds fewer numbers than this stays in cache, and is not worth loading numba for."""


class Layout(eqx.Module):
    """A `Layout` says how large one trial is, and how it is held in memory."""

    counts: dict[Vertex, int]
    """Each vertex has this many rows, padding included."""
    size: float
    """The variances of the matrices' entries are divided by this size."""
    sends: int | None
    """Each lazy edge has room for this many messages. None means that matrices are stored."""
    entries: int
    """The trial holds about this many real numbers."""
    dtype: DTypeLike
    """The trial computes in this real dtype."""
    is_sharded: bool
    """This is True if the trial's rows are split over all devices."""
    cores: int = 0
    """The CPU kernels of a lazy trial use this many cores. With 0, XLA makes its products."""

    @classmethod
    def of(
        cls,
        model: AbstractModel,
        counts: dict[Vertex, int],
        size: float,
        steps: int,
        transport: str,
        keeps_path: bool = False,
        shard: bool | None = None,
    ) -> Layout:
        """Plan a trial of `steps` steps, or raise a `MemoryError` if it cannot fit.

        `transport` and `shard` are as in `simulate`. `keeps_path` says that the variables of every
        step are kept, as covariances and summaries need.
        """
        network, dtype = model.outline(), working_dtype(model)
        sends = _sends(network, steps)
        lazy = chosen_transport(network, counts, steps, transport) == "lazy"
        bases = resources.basis_entries(network, counts, sends)
        entries = (
            bases if lazy else resources.stored_entries(network, counts)
        ) + keeps_path * bases
        job = f"A simulation of size {size:g} and {steps} steps"
        is_sharded = resources.should_shard(entries, dtype, job, shard)
        return cls(counts, size, sends if lazy else None, entries, dtype, is_sharded)


def chosen_transport(network: Network, counts: dict[Vertex, int], steps: int, asked: str) -> str:
    """Return "lazy" or "stored": the transport that was `asked` for, or for "auto" the cheaper.

    If an ensemble cannot be lazy, "auto" gives "stored", and "lazy" raises a `ValueError`.
    """
    checks.choice("transport", asked, ("auto", "lazy", "stored"))
    refusal = network.refusal("lazy")
    if asked == "lazy" and refusal:
        raise ValueError(refusal)
    if asked != "auto":
        return asked
    is_lazy = not refusal and resources.lazy_is_cheaper(network, counts, _sends(network, steps))
    return "lazy" if is_lazy else "stored"


def _sends(network: Network, steps: int) -> int:
    """Return how many messages may cross each edge in `steps` steps and any warm-up before them."""
    return steps + (network.spectral.steps + 1 if network.spectral else 0)


def simulate(
    model: AbstractModel,
    key: Array,
    *,
    size: int | None = None,
    trials: int = 1,
    steps: int,
    damping: ArrayLike | None = None,
    tolerance: ArrayLike | None = None,
    record: Observable | None = None,
    summary: Observable | None = None,
    covariance: bool | None = None,
    transport: Literal["auto", "lazy", "stored"] = "auto",
    shard: bool | None = None,
) -> Simulation:
    """Draw `trials` independent problems from `model`, and run AMP on each.

    A run that diverges raises nothing: its `status` says so, and its measurements are NaN from then
    on.

    Args:
        model: is a model with a teacher, or a `Graph`.
        key: is a random key such as `jax.random.key(0)`. Trial i depends only on it and on i.
        size: is the dimension d of the signal, of which the other dimensions are multiples. It may
            be left out if arrays in the model fix it.
        trials: is the number of problems.
        steps: is the most steps that a trial takes. One that converges earlier repeats its last
            measurements.
        damping: is the share of its old value that each variable keeps, from 0 to below 1. By
            default there is none until a model's estimate starts to flip between two states,
            unless the model sets a damping of its own.
        tolerance: stops a trial once the relative change of its estimate is below this, and 0 never
            stops it. The default is 2e-6 in float32 and 1e-10 in float64. A `Graph` whose rules
            read the step or a key stops early only if a tolerance is given.
        record: is a function of the dictionary vertex → `At`, and is evaluated after each step.
        summary: is a function of the whole trajectory. It gets the same dictionary, with a leading
            axis of steps on `x`, `message`, `onsager` and `variance`.
        covariance: says whether to measure the covariance of each edge's variable between all pairs
            of steps. By default only a `Graph` does.
        transport: is `"stored"` to draw matrices in full, or `"lazy"` to draw them only along the
            directions that the run asks for. Both give the same law. `"auto"` takes the cheaper
            one that the model's ensembles allow.
        shard: says whether to split a trial's rows over all devices. By default they are split if
            one device cannot hold the trial.

    Returns:
        A `Simulation`, whose arrays have a leading axis of trials. Its metrics and its record
        have a second axis of steps.
    """
    options = Options.of(model, steps, damping, tolerance, record, summary, covariance)
    trials = checks.count("trials", trials)
    layout = Layout.of(model, *model.dimensions(size), steps, transport, options.keeps_path, shard)
    key, indices = checks.key(key), np.arange(trials, dtype=np.uint32)
    if not (is_transforming() or layout.is_sharded) and jax.default_backend() == "cpu":
        return _simulate_on_cores(model, key, options, layout, indices)
    batch = 1 if layout.is_sharded else resources.batch_size(trials, layout.entries, layout.dtype)
    plan, rows = (key, options, layout, indices, batch), max(layout.counts.values())
    return with_right_gradients(lambda: _simulate(model, *plan), (model, options), trials * rows)


def _simulate_on_cores(
    model: AbstractModel, key: Array, options: Options, layout: Layout, indices: np.ndarray
) -> Simulation:
    """Run the trials with these `indices` on a CPU, where each core takes trials of its own.

    A trial then stays in its core's cache. Any cores that are left over help with lazy products.
    """
    threads = min(resources.threads(layout.entries, layout.dtype), len(indices))
    if has_kernels() and layout.entries >= _LEAST_FOR_KERNELS:
        layout = replace(layout, cores=devices.cores() // threads)
    if threads == 1:
        return _simulate(model, key, options, layout, indices, 1)
    shares = np.resize(indices, (threads, -(-len(indices) // threads)))
    parts = side_by_side(_run_trials, [(model, key, options, layout, some, 1) for some in shares])
    return jax.device_put(jax.tree.map(lambda *x: np.concatenate(x)[: len(indices)], *parts))


def run_trial(
    model: AbstractModel,
    options: Options,
    key: Array,
    layout: Layout,
    live: dict[Vertex, Array] | None = None,
) -> Simulation:
    """Draw one problem from `model` with this `key`, run AMP on it, and return its measurements.

    `live` holds the true number of rows of each vertex that the layout pads.
    """
    network = drawn_network(model)
    draws = Draws(key, network, layout.counts, layout.dtype, live, layout.is_sharded)
    if layout.sends is None:
        (transport, instance), memory = draw_stored(network, draws, layout.size), None
    else:
        sizes = {vertex: rows.size / layout.size for vertex, rows in draws.rows().items()}
        transport, memory = Lazy.draw(network, draws, sizes, layout.sends)
        instance, memory = transport.instance, with_kernels(memory, layout.cores)
    iteration = Iteration(network, instance, transport, options.damping)
    progress, measured = follow(model, iteration, memory, draws, options)
    return Simulation(**measured.parts(), status=progress.status, steps=progress.steps)


def _run_trials(
    model: AbstractModel,
    key: Array,
    options: Options,
    layout: Layout,
    indices: Array | np.ndarray,
    batch: int,
) -> Simulation:
    """Run the trials with these `indices`, `batch` at a time, and stack their results."""
    model, options = cast((model, options), layout.dtype)
    # Trial i depends only on the key and on i.
    keys = jax.vmap(jax.random.fold_in, (None, 0))(key, indices)
    runs = resources.map_in_batches(lambda key: run_trial(model, options, key, layout), keys, batch)
    return lax.with_sharding_constraint(runs, devices.along(None)) if layout.is_sharded else runs


_simulate = compiled(_run_trials)
