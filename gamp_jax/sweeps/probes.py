"""How a checkpoint knows the user's functions in a sweep.

Their text shows neither what they call nor what they read. So it knows them by their traces, with
their constants within a tolerance. Those change with the version of JAX or of this library, and so
it also knows what the functions give on fixed probe rows.
"""

import hashlib
import math
import sys
import zlib
from collections import defaultdict
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike, PyTree

from gamp_jax._backend import Prober, holds_users_code
from gamp_jax._utils import checks
from gamp_jax._utils.files import source_digest
from gamp_jax._utils.numerics import cast
from gamp_jax.models.base import AbstractModel
from gamp_jax.run.simulation import Layout, run_trial
from gamp_jax.run.trajectory import Observable, Options
from gamp_jax.sweeps.grid import SIZE, Grid

Probes = dict[str, list[float]]
"""`Probes` hold summaries of each way in which a trial calls a function, summed over the grid.

Each call has one summary of its results, and one of its constants that is named after its trace.
One empty entry names the code's versions.
"""

_SIZE = 1024
"""Functions are probed at this size if the sweep has none."""
_ENTRIES, _MOST_ROUNDS = 2**15, 256
"""A function is called on new probes until it has seen about this many entries."""
_BUCKETS = 16
"""A summary adds up a result's entries in this many interleaved groups."""
_TOLERANCE = 1e-4
"""Two summaries of one point agree if they differ by no more than about this much."""


def probes(grid: Grid, observable: Observable | None, size: int | None, steps: int) -> Probes:
    """Return the probes of the functions in every model of the `grid`, and of the `observable`."""
    prober = Prober(_trial, "trial", partial(_probe_inputs, steps), _named)
    totals = defaultdict(partial(np.zeros, ()))
    for index in range(grid.count):
        if holds_users_code((model := grid.model(index), observable)):
            with grid.naming_point_in_errors(index):
                options = Options.of(model, 1, None, None, observable, None, False)
                own_size = grid.point(index).get(SIZE, size)
                layout = partial(_layout, model, own_size)
                for name, summary in prober.summaries((model, options), own_size, layout).items():
                    totals[name] = totals[name] + summary
    return {name: np.ravel(total).tolist() for name, total in totals.items()} | {_versions(): []}


def are_alike(stored: Probes, current: Probes, points: int) -> bool:
    """Return whether the `stored` and the `current` probes show the same functions.

    Each is a sum over this many `points`. If other versions of the code made the stored ones, only
    the entries that both have can count.
    """
    if _versions() in stored and stored.keys() != current.keys():
        return False
    slack = _TOLERANCE * points**0.5
    shared = stored.keys() & current.keys()
    return all(np.allclose(stored[n], current[n], _TOLERANCE / 10, slack) for n in shared)


def _versions() -> str:
    """Return the name of the entry that gives the versions of the library, JAX and Python."""
    python = "{}.{}".format(*sys.version_info)
    return f"gamp_jax {source_digest()[:12]}, jax {jax.__version__}, Python {python}"


def _named(label: str, results: PyTree) -> dict[str, np.ndarray]:
    """Return the summary of `results`, under a name that only summaries of its length have."""
    summary = _summary(results)
    return {hashlib.sha256(f"{label} {len(summary)}".encode()).hexdigest()[:12]: summary}


def _layout(model: AbstractModel, size: int | None) -> Layout:
    """Return the layout of a one-step trial of `model` at this `size`."""
    size = size or (None if model.lengths() else _SIZE)
    return Layout.of(model, *model.dimensions(size), 1, "auto")


def _trial(model: AbstractModel, options: Options, layout: Layout) -> PyTree:
    """Run one trial with a fixed key, and return its metrics and its record."""
    run = run_trial(*cast((model, options), layout.dtype), jax.random.key(0), layout)
    return run.metrics, run.record


def _probe_inputs(steps: int, arguments: list[tuple[str, jax.ShapeDtypeStruct]]) -> list[ArrayLike]:
    """Return the values, [rounds, ...], of a call's arrays, given their paths and shapes."""
    largest = max((math.prod(slot.shape) for _, slot in arguments), default=_ENTRIES)
    rounds = int(np.clip(_ENTRIES // max(largest, 1), 2, _MOST_ROUNDS))
    return [_probe_rows(rounds, steps, place, slot) for place, slot in arguments]


def _probe_rows(rounds: int, steps: int, place: str, slot: jax.ShapeDtypeStruct) -> ArrayLike:
    """Return fixed test values, of shape [rounds, *slot.shape], for one argument of a function.

    `place` is the argument's path in the call, and the values depend only on that and on the shape.
    A scalar float is always positive, and a square matrix of floats is diagonal and positive.

    Floats range from 1/4096 to 64 in size, and have few bits, so that none falls within rounding
    of a threshold. Since any of them may be a variance, they are positive in every other round.
    Integers cover the indices of the `steps`. The multipliers below only scatter the values, but
    checkpoints depend on them.
    """
    shape = (rounds, *slot.shape)
    if jnp.issubdtype(slot.dtype, jax.dtypes.prng_key):
        return jax.random.split(jax.random.key(0, dtype=slot.dtype), shape)
    index = zlib.crc32(place.encode()) % 2**16 + np.arange(min(math.prod(shape), 2**16 + 1))
    if not jnp.issubdtype(slot.dtype, jnp.inexact):
        return np.resize(index % max(steps, 16), shape).astype(slot.dtype)
    values = np.ldexp(1 + (2 * (index * 1237 % 2003) + 1) / 2**12, index * 389 % 1009 % 18 - 12)
    is_positive = (np.arange(rounds) % 2 == 0).reshape(-1, *[1] * len(slot.shape)) | (
        not slot.shape
    )
    signs = np.resize(np.where(index * 761 % 1999 % 2, 1, -1).astype(np.int8), shape)
    values = np.resize(values.astype(slot.dtype), shape) * np.where(is_positive, np.int8(1), signs)
    if len(slot.shape) == 2 and slot.shape[0] == slot.shape[1]:
        values = np.abs(values) * np.eye(slot.shape[0], dtype=slot.dtype)
    return values + 1j * np.roll(values, 1) if np.iscomplexobj(values) else values


def _summary(results: PyTree) -> np.ndarray:
    """Return a few numbers for each result, which a change in any of its entries would move."""
    parts = [np.zeros(0)]
    for leaf in jax.tree.leaves(results):
        if checks.is_key(leaf) or np.asarray(leaf).dtype.kind not in "biufc":
            continue
        values = np.asarray(leaf).ravel()
        values = (
            np.concatenate([np.real(values), np.imag(values)])
            if np.iscomplexobj(values)
            else values
        )
        values = np.nan_to_num(values.astype(float), nan=0, posinf=0, neginf=0)
        scale = np.median(np.abs(values[values != 0])) if values.any() else 1.0
        values = np.arcsinh(values / scale) / max(len(values), 1) ** 0.5
        buckets = np.arange(len(values)) % _BUCKETS
        parts += [[np.log(scale), np.abs(values).sum()], np.bincount(buckets, values)]
    return np.concatenate(parts)
