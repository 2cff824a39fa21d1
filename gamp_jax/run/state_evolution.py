"""`state_evolution` predicts a run of AMP at infinite size."""

from __future__ import annotations  # So that help() shows the short names of types.

from dataclasses import replace

import equinox as eqx
import jax
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, PyTree

from gamp_jax._backend import compiled
from gamp_jax._utils import checks
from gamp_jax._utils.numerics import cast, working_dtype
from gamp_jax.autodiff.finite_differences import with_right_gradients
from gamp_jax.engine.damping import Damping
from gamp_jax.engine.locality import ignores_weights
from gamp_jax.engine.status import Status, worst_status
from gamp_jax.engine.vertex import At, Vertex
from gamp_jax.models.base import AbstractModel
from gamp_jax.run import sampling
from gamp_jax.run.results import Measurements, Prediction
from gamp_jax.run.trajectory import Observable, Options, follow, per_step
from gamp_jax.transports import resources

_REPLICAS = 8
"""The samples are split among at least this many independent replicas."""
_MOST_REPLICAS = 512
"""Short whole vectors get at most this many replicas, unless the user sets `samples`."""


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
    """Predict a run of AMP at infinite size, by sending Gaussian samples through the rules.

    The samples are split among independent replicas, whose spread gives `.standard_error`.

    Args:
        model: is a model with a teacher, or a `Graph`.
        steps: is the number of steps to predict.
        damping: is the share of its old value that each variable keeps, from 0 to below 1. By
            default there is none, unless the model sets a damping of its own.
        tolerance: stops the prediction once the relative change of the estimate is below this, and
            later steps repeat the last values. By default all steps are taken.
        record: is a function of the dictionary vertex → `At`, and is evaluated after each step.
            Rows are samples here, which it should average with `at.mean`.
        summary: is a function of the whole trajectory. It gets the same dictionary, with a leading
            axis of steps on `x`, `message`, `onsager` and `variance`.
        covariance: says whether to predict the covariance of each edge's variable between all pairs
            of steps. By default only a `Graph` does.
        samples: is the number of samples at each vertex, over all replicas. The default is 2¹⁸, or
            2²⁰ when the run needs the joint law of all steps: with damping, covariances or a
            summary. Some models scale it, such as those whose profile has many blocks.
        size: is for rules that need whole vectors of a given length, such as an image's. Each
            replica then has the rows of a problem of this size. Arrays in a `Graph` imply it.
        key: is a random key that shifts the quasi-random samples. By default it is a fixed one.

    Returns:
        A `Prediction`, whose metrics and record have a leading axis of steps.
    """
    options = Options.of(model, steps, damping, tolerance, record, summary, covariance)
    whole = model.dimensions(size)[0] if size is not None or model.has_whole_vectors() else {}
    return predict(model, options, samples, whole, key)


def predict(
    model: AbstractModel,
    options: Options,
    samples: int | None,
    whole: dict[Vertex, int],
    key: Array | None = None,
) -> Prediction:
    """Plan the samples and replicas of `state_evolution`, run them, and return the prediction.

    `whole` holds the rows of each vertex that needs whole vectors. `samples` and `key` are as in
    `state_evolution`.
    """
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
    """Run a replica for each row of `bits`, and return their mean with its standard error.

    `batch` replicas run at a time. `sampling.limit_iteration` explains the other arguments.
    """
    dtype = working_dtype(model)
    model, options = cast((model, options), dtype)

    weighted = not _averages_plainly(model, options, counts)

    def replica(bits: Array) -> tuple[Measurements, Status, Array]:
        iteration, memory, draws = sampling.limit_iteration(
            model, bits, counts, sends, joint, options.damping, weighted
        )
        progress, measured = follow(model, iteration, memory, draws, options, stop_early=False)
        return measured, progress.status, progress.steps

    measured, statuses, steps = resources.map_in_batches(replica, bits, batch)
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

    def summarise(view: dict[Vertex, At]) -> PyTree:
        assert options.summary is not None
        paths = {v: per_step(at) for v, at in view.items()}
        paths = jax.tree.map(lambda x: lax.broadcast(x, (options.steps,)), paths)
        return options.summary({v: replace(at, **paths[v]) for v, at in view.items()})

    observables = options.record, options.summary and summarise
    return any(ignores_weights(function, view) for function in observables if function is not None)
