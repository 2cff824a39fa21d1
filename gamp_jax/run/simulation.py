"""`simulate` and `state_evolution`: choose a transport and call the engine."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal

import equinox as eqx
import jax
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike

from gamp_jax._backend import compiled, devices, has_kernels, is_transforming, side_by_side
from gamp_jax._utils import checks
from gamp_jax._utils.numerics import cast, working_dtype
from gamp_jax.autodiff.finite_differences import with_right_gradients
from gamp_jax.engine.damping import Damping
from gamp_jax.engine.draws import Draws
from gamp_jax.engine.iteration import Iteration
from gamp_jax.engine.locality import ignores_weights
from gamp_jax.engine.network import Network
from gamp_jax.engine.status import worst_status
from gamp_jax.engine.vertex import Vertex
from gamp_jax.models.base import AbstractModel
from gamp_jax.models.interpolation import drawn_network
from gamp_jax.run import sampling
from gamp_jax.run.results import Prediction, Simulation
from gamp_jax.run.trajectory import Observable, Options, follow, per_step
from gamp_jax.transports import resources
from gamp_jax.transports.lazy import Lazy, with_kernels
from gamp_jax.transports.stored import draw_stored

_REPLICAS = 8
_MOST_REPLICAS = 512
_LEAST_FOR_KERNELS = 2**19
"""Numbers in a trial's bases. Fewer stay in cache, and are not worth loading numba for."""


class Layout(eqx.Module):
    """How one trial is held."""

    counts: dict[Vertex, int]
    size: float
    sends: int | None
    """The messages that each lazy edge has room for; None if matrices are stored."""
    entries: int
    dtype: Any
    is_sharded: bool
    cores: int = 0
    """For the CPU kernels of one lazy trial; 0 leaves its products to XLA."""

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
    ) -> "Layout":
        network, dtype = model.outline(), working_dtype(model)
        sends, lazy = (
            _sends(network, steps),
            chosen_transport(network, counts, steps, transport) == "lazy",
        )
        bases = resources.basis_entries(network, counts, sends)
        entries = (
            bases if lazy else resources.stored_entries(network, counts)
        ) + keeps_path * bases
        job = f"A simulation of size {size:g} and {steps} steps"
        is_sharded = resources.should_shard(entries, dtype, job, shard)
        return cls(counts, size, sends if lazy else None, entries, dtype, is_sharded)


def chosen_transport(network: Network, counts: dict[Vertex, int], steps: int, asked: str) -> str:
    checks.choice("transport", asked, ("auto", "lazy", "stored"))
    is_gaussian = all(m.ensemble.entries == "gaussian" for m in network.matrices.values())
    if asked == "lazy" and not is_gaussian:
        raise ValueError("Only Gaussian entries can be lazy: use transport='stored'.")
    if asked != "auto":
        return asked
    is_lazy = is_gaussian and resources.lazy_is_cheaper(network, counts, _sends(network, steps))
    return "lazy" if is_lazy else "stored"


def _sends(network: Network, steps: int) -> int:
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
    """Draw `trials` independent problems of dimension `size`, and run AMP on each.

    `transport` says whether matrices are drawn in full or only along the directions that the run
    asks for. Both give the same law, and `"auto"` takes the cheaper. `shard` splits a trial's
    rows over all devices: by default, if one cannot hold it. `solve` explains the other options.
    Divergence never raises: see `.status`.
    """
    options = Options(model, steps, damping, tolerance, record, summary, covariance)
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
    """Each core takes trials of its own, which stay in its cache."""
    threads = min(resources.threads(layout.entries, layout.dtype), len(indices))
    if has_kernels() and layout.entries >= _LEAST_FOR_KERNELS:
        layout = replace(layout, cores=devices.cores() // threads)
    if threads == 1:
        return _simulate(model, key, options, layout, indices, 1)
    shares = np.resize(indices, (threads, -(-len(indices) // threads)))
    parts = side_by_side(_run_trials, [(model, key, options, layout, some, 1) for some in shares])
    return jax.device_put(jax.tree.map(lambda *x: np.concatenate(x)[: len(indices)], *parts))


def state_evolution(
    model: AbstractModel,
    *,
    steps: int,
    damping: ArrayLike | None = None,
    tolerance: ArrayLike | None = None,
    record: Observable | None = None,
    summary: Observable | None = None,
    covariance: bool | None = None,
    samples: int | None = None,
    size: int | None = None,
    key: Array | None = None,
) -> Prediction:
    """Predict a run at infinite size, by sending Gaussian samples through the model's rules.

    The samples are split among independent replicas, whose spread gives `.standard_error`.
    `solve` explains the options not listed here, except that all steps are taken unless a
    `tolerance` is given.

    Args:
        samples: for each vertex, over all replicas. By default 2¹⁸, or 2²⁰ when the run needs the
            joint law of all steps: with damping, covariances or a summary.
        size: for rules that need whole vectors of a given length, such as an image's. Each
            replica then has the rows of a problem of this size. Arrays in a `Graph` imply it.
        key: shifts the quasi-random samples. By default a fixed one.
    """
    options = Options(model, steps, damping, tolerance, record, summary, covariance)
    whole = model.dimensions(size)[0] if size is not None or model.has_whole_vectors() else {}
    return predict(model, options, samples, whole, key)


def predict(
    model: AbstractModel,
    options: Options,
    samples: int | None,
    whole: dict[Vertex, int],
    key: Array | None = None,
) -> Prediction:
    """Do the work of `state_evolution`, given the rows of each vertex that needs whole vectors."""
    steps, is_usual = options.steps, samples is None
    options = eqx.tree_at(lambda o: o.damping, options, Damping(options.damping.share))
    joint = options.keeps_path or options.damping.share is not None
    traced, replicas = sampling.with_traced_ratios(model), _REPLICAS
    usual = round((2**20 if joint else 2**18) * traced.sample_share())
    samples = checks.count("samples", usual if samples is None else samples, least=32 * _REPLICAS)
    if whole:
        counts = sampling.counts_beside(traced, whole)
        replicas = max(samples // max(counts.values()), _REPLICAS)
        replicas = min(replicas, _MOST_REPLICAS) if is_usual else replicas
    else:
        counts = sampling.sample_counts(traced, samples // replicas)
    network, dtype = traced.outline(), working_dtype(model)
    sends = sampling.sends_needed(network, steps, joint)
    entries = 2 * resources.basis_entries(network, counts, sends)
    resources.reserve(entries, dtype, f"State evolution with {samples} samples and {steps} steps")
    batch = resources.batch_size(replicas, entries, dtype)
    bits = sampling.random_bits(network, sends, replicas, key)
    plan = bits, options, counts, sends, joint, batch
    return with_right_gradients(lambda: _predict(traced, *plan), (traced, options), samples)


def run_trial(
    model: AbstractModel,
    options: Options,
    key: Array,
    layout: Layout,
    live: dict[Vertex, Array] | None = None,
) -> Simulation:
    """`live` holds the true number of rows of each vertex that the layout pads."""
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
    model: AbstractModel, key: Array, options: Options, layout: Layout, indices: Any, batch: int
) -> Simulation:
    model, options = cast((model, options), layout.dtype)
    # Trial i depends only on the key and on i.
    keys = jax.vmap(jax.random.fold_in, (None, 0))(key, indices)
    runs = _in_batches(lambda key: run_trial(model, options, key, layout), keys, batch)
    return lax.with_sharding_constraint(runs, devices.along(None)) if layout.is_sharded else runs


_simulate = compiled(_run_trials)


@compiled
def _predict(
    model: AbstractModel,
    bits: Array | np.ndarray,
    options: Options,
    counts: dict[Vertex, int],
    sends: int,
    joint: bool,
    batch: int,
) -> Prediction:
    dtype = working_dtype(model)
    model, options = cast((model, options), dtype)

    weighted = not _averages_plainly(model, options, counts)

    def replica(bits: Array) -> Any:
        iteration, memory, draws = sampling.limit_iteration(
            model, bits, counts, sends, joint, options.damping, weighted
        )
        progress, measured = follow(model, iteration, memory, draws, options, stop_early=False)
        return measured, progress.status, progress.steps

    measured, statuses, steps = _in_batches(replica, bits, batch)
    status = worst_status(statuses)
    mean = jax.tree.map(lambda x: x.mean(axis=0), measured)
    error = jax.tree.map(lambda x: x.std(axis=0, ddof=1) / len(bits) ** 0.5, measured)
    return Prediction(
        **mean.parts(), status=status, steps=steps.max(), standard_error=lax.stop_gradient(error)
    )


def _averages_plainly(model: AbstractModel, options: Options, counts: dict[Vertex, int]) -> bool:
    """Say whether the record or the summary needs samples of equal weight, as `jnp.mean` does."""
    if options.record is None and options.summary is None:
        return False
    view = sampling.first_view(model, counts)[1]

    def summarise(view: Any) -> Any:
        assert options.summary is not None
        paths = {v: per_step(at) for v, at in view.items()}
        paths = jax.tree.map(lambda x: lax.broadcast(x, (options.steps,)), paths)
        return options.summary({v: replace(at, **paths[v]) for v, at in view.items()})

    observables = options.record, options.summary and summarise
    return any(ignores_weights(function, view) for function in observables if function is not None)


def _in_batches(run: Callable[[Array], Any], inputs: Any, batch: int) -> Any:
    return lax.map(run, inputs, batch_size=None if batch == 1 else batch)
