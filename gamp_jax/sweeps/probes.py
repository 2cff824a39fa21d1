"""How a checkpoint knows the user's functions in a sweep.

Their text shows neither what they call nor what they read. So it knows them by their traces, with
their constants within a tolerance. Those change with the version of JAX or of this library, and so
it also knows what the functions give on fixed probe rows.
"""

import hashlib
import math
import operator
import sys
import zlib
from collections import defaultdict
from collections.abc import Hashable
from contextlib import suppress
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gamp_jax._backend import compiled, holds_users_code
from gamp_jax._backend.tracing.keys import as_text
from gamp_jax._backend.tracing.outlines import Outline, Slot, split
from gamp_jax._backend.tracing.recording import Opaque, record, traced_call, with_stand_ins
from gamp_jax._backend.tracing.traces import trace
from gamp_jax._utils import checks
from gamp_jax._utils.files import source_digest
from gamp_jax._utils.numerics import cast
from gamp_jax.models.base import AbstractModel
from gamp_jax.run.simulation import Layout, run_trial
from gamp_jax.run.trajectory import Observable, Options
from gamp_jax.sweeps.grid import SIZE, Grid

Probes = dict[str, list[float]]
"""For each way in which a trial calls a function, summaries over all points of its results and of
its constants. The latter are named after its trace. One empty entry names the code's versions."""

_SIZE = 1024
"""Stands for the size of a sweep that has none."""
_ENTRIES, _MOST_ROUNDS = 2**15, 256
"""A function is called on new probes until it has seen about this many entries."""
_BUCKETS = 16
_TOLERANCE = 1e-4


def probes(grid: Grid, observable: Observable | None, size: int | None, steps: int) -> Probes:
    """Return the probes of the functions in every model of the `grid`, and of the `observable`."""
    prober, totals = _Prober(observable, steps), defaultdict(partial(np.zeros, ()))
    for index in range(grid.count):
        if holds_users_code((model := grid.model(index), observable)):
            with grid.blaming(index):
                for name, summary in prober.at(model, grid.point(index).get(SIZE, size)).items():
                    totals[name] = totals[name] + summary
    return {name: np.ravel(total).tolist() for name, total in totals.items()} | {_versions(): []}


def are_alike(stored: Probes, current: Probes, points: int) -> bool:
    """Return whether the functions agree. Under other versions, only what both saw can count."""
    if _versions() in stored and stored.keys() != current.keys():
        return False
    slack = _TOLERANCE * points**0.5
    shared = stored.keys() & current.keys()
    return all(np.allclose(stored[n], current[n], _TOLERANCE / 10, slack) for n in shared)


def _versions() -> str:
    python = "{}.{}".format(*sys.version_info)
    return f"gamp_jax {source_digest()[:12]}, jax {jax.__version__}, Python {python}"


def _named(label: str, results: Any) -> dict[str, np.ndarray]:
    """Return the summary of `results`, under a name that only summaries of its length have."""
    summary = _summary(results)
    return {hashlib.sha256(f"{label} {len(summary)}".encode()).hexdigest()[:12]: summary}


class _Prober:
    """Probes one model after another, and reuses what they share."""

    def __init__(self, observable: Observable | None, steps: int) -> None:
        self._observable, self._steps = observable, steps
        self._calls: dict[Hashable, tuple[Outline, ...]] = {}
        self._programs: dict[Hashable, Any] = {}
        self._last: tuple[Hashable, list[Any], dict[str, np.ndarray]] = None, [], {}

    def at(self, model: AbstractModel, size: int | None) -> dict[str, np.ndarray]:
        options = Options(model, 1, None, None, self._observable, None, False)
        hidden, functions = with_stand_ins((model, options))
        form, found = (jax.tree.structure(hidden), size), None
        if form == self._last[0] and all(map(operator.is_, functions, self._last[1])):
            return self._last[2]
        if form in self._calls:
            with suppress(TypeError, ValueError):  # This point's functions need other shapes.
                found = self._summaries(self._calls[form], functions)
        if found is None:
            size = size or (None if model.lengths() else _SIZE)
            layout = Layout.of(model, *model.dimensions(size), 1, "auto")
            try:
                recording = record(
                    partial(_trial, layout=layout), split(hidden)[0], functions, False
                )
            except Opaque:
                return self._whole_trial(model, options, layout)
            self._calls[form] = tuple(recording.calls)
            found = self._summaries(self._calls[form], functions)
        self._last = form, functions, found
        return found

    def _whole_trial(
        self, model: AbstractModel, options: Options, layout: Layout
    ) -> dict[str, np.ndarray]:
        """Stand a whole trial for functions that cannot be traced by themselves."""
        traced, constants = trace(_trial, split((model, options, layout))[0])
        found = _named("trial", compiled(_trial)(model, options, layout))
        return found | _named(as_text(traced.key), constants)

    def _summaries(self, calls: tuple[Outline, ...], functions: list[Any]) -> dict[str, np.ndarray]:
        found = {}
        for call in calls:
            traced, constants = traced_call(call, functions)
            if traced.key not in self._programs:
                self._programs[traced.key] = jax.jit(partial(_each_round, traced.with_safe_sums()))
            leaves = jax.tree.leaves_with_path(
                call.filled(slot.abstract() for slot in call.slots())
            )
            named = [(jax.tree_util.keystr(path), leaf) for path, leaf in leaves]
            places = [name for name, leaf in named if isinstance(leaf, jax.ShapeDtypeStruct)]
            largest = max((math.prod(slot.shape) for slot in call.slots()), default=_ENTRIES)
            rounds = int(np.clip(_ENTRIES // max(largest, 1), 2, _MOST_ROUNDS))
            rows = list(map(partial(_probe_rows, rounds, self._steps), places, call.slots()))
            results = self._programs[traced.key](constants, rows)
            label = repr([(name, getattr(leaf, "shape", leaf)) for name, leaf in named])
            fixed = [x for x in traced.result.leaves if type(x) is not Slot]
            found |= _named(label, [results, fixed]) | _named(
                label + as_text(traced.key), constants
            )
        return found


def _trial(model: AbstractModel, options: Options, layout: Layout) -> Any:
    run = run_trial(*cast((model, options), layout.dtype), jax.random.key(0), layout)
    return run.metrics, run.record


def _each_round(traced: Any, constants: list[Any], rows: list[Any]) -> list[Any]:
    if not rows:
        return traced.evaluate(constants)
    return jax.lax.map(lambda arrays: traced.evaluate([*constants, *arrays]), rows)


def _probe_rows(rounds: int, steps: int, place: str, slot: Slot) -> Any:
    """Return an argument's value in each round. It depends on its `place` and its shape alone.

    Floats range from 1/4096 to 64 in size, and have few bits, so that none falls within rounding
    of a threshold. Since any of them may be a variance, they are positive in every other round.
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


def _summary(results: Any) -> np.ndarray:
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
