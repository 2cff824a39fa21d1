"""`sweep`: trials and predictions over a grid."""

import hashlib
import os
from collections.abc import Callable, Generator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, as_completed, wait
from contextlib import closing
from contextvars import copy_context
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import jax
import numpy as np
import xarray as xr
from jaxtyping import Array

from gamp_jax._backend import functions_held, is_users
from gamp_jax._utils import checks
from gamp_jax._utils.progress import progress_bar
from gamp_jax.models.base import AbstractModel
from gamp_jax.run.trajectory import Observable, Options
from gamp_jax.sweeps.batches import Settings, Trial, blank_results, chunks, run_batch
from gamp_jax.sweeps.checkpoints import Checkpoint
from gamp_jax.sweeps.columns import NOT_RUN, THEORY
from gamp_jax.sweeps.grid import Grid
from gamp_jax.sweeps.integers import joined, with_split_integers
from gamp_jax.sweeps.plan import Group, Plan
from gamp_jax.sweeps.table import Table


def sweep(
    build: Callable[..., AbstractModel],
    grid: Mapping[str, Any],
    key: Array | None = None,
    *,
    size: int | None = None,
    trials: int = 0,
    steps: int,
    theory: Literal["state_evolution", "fixed_point"] | None = "state_evolution",
    record: Observable | None = None,
    history: bool = False,
    damping: float | None = None,
    tolerance: float | None = None,
    samples: int | None = None,
    transport: Literal["auto", "lazy", "stored"] = "auto",
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool | None = None,
) -> xr.Dataset:
    """Simulate and predict `build(**point)` at every point of a grid, on all devices.

    `simulate` and `state_evolution` explain the options not listed here.

    Args:
        grid: the values of each parameter. An axis called `size` sets the size.
        key: with a point's values and a trial's index, it decides that trial.
        trials: at each point. With none, only the theory is computed.
        theory: what `theory_…` holds: the prediction after `steps`, the fixed point, or nothing.
        record: your own metrics: returns an array, or a dictionary of them by name.
        history: whether to keep every step, and not only the last.
        samples: for the theory. State evolution takes 2¹⁵ by default.
        checkpoint: a NetCDF file that is renewed after each batch, and from which a later call
            goes on. That call may ask for more trials. One sweep at a time may use a file.
        progress: whether to show a bar. By default, on a terminal or in a notebook.
    """
    points, trials = Grid(build, grid), checks.count("trials", trials, least=0)
    if theory is not None:
        checks.choice("theory", theory, ("state_evolution", "fixed_point"))
    if not trials and theory is None:
        raise ValueError("With no trials and no theory there is nothing to do. Give trials.")
    if not trials and key is not None:
        raise ValueError("Give trials=. For the theory alone, leave out the key.")
    if record is not None and theory == "fixed_point":
        raise ValueError("A fixed point has no record. Use state evolution, or theory=None.")
    # These are not refused, since a checkpoint resumes only under its own options.
    for is_idle, option in (
        (samples is not None and theory is None, "samples= does nothing with no theory"),
        (transport != "auto" and not trials, "transport= does nothing with no trials"),
        (history and theory == "fixed_point" and not trials, "a fixed point has no history"),
    ):
        if is_idle:
            checks.warn(f"In this sweep {option}.", UserWarning)
    seed = np.zeros(2, np.uint32) if key is None and not trials else _seed(checks.key(key))
    checked = Options(points.model(0), steps, damping, tolerance, record, None, False)
    damping = None if damping is None else float(damping)
    plan = Plan(points, size, trials > 0, progress)
    baked = None if is_users(build) else plan.fingerprint
    settings = Settings(checked.steps, damping, checked.tolerance, record, bool(history), baked)
    configuration = {
        "grid": [[name, values.tolist()] for name, values in points.axes.items()],
        "seed": seed.tolist(),
        "size": size and int(size),
        "transport": transport,
        "steps": checked.steps,
        "theory": theory,
        "history": bool(history),
        "damping": damping,
        "tolerance": None if tolerance is None else float(tolerance),
        "samples": samples and checks.count("samples", samples, least=256),
        "precision": str(plan.dtype),
        "record": record is not None,
        "models": plan.fingerprint,
    }
    table = Table(points, trials, configuration, record)
    with Checkpoint(checkpoint) as file, functions_held():
        file.resume(table)
        groups = [*(plan.predictions(settings, theory, samples) if theory else ())]
        if trials:
            exact = replace(settings, record=record and partial(with_split_integers, record))
            groups += plan.trials(exact, transport, trials)
        _fill(table, file, plan, groups, trials, seed, progress)
    found = table.dataset()
    if table.trials > trials:
        return found.isel(trial=slice(trials)) if trials else found.drop_dims("trial")
    return found


def _fill(
    table: Table,
    file: Checkpoint,
    plan: Plan,
    groups: list[Group],
    trials: int,
    seed: np.ndarray,
    progress: bool | None,
) -> None:
    """Make the runs that the table lacks, and save it after each batch."""
    held = set(table.columns)
    for group in progress_bar(progress, iterable=groups, desc="Tracing", leave=False):
        first = plan.items(group, group.points[:1], np.zeros(1, int))
        table.declare(joined(blank_results(group.job, first, seed, group.together)))
    # A result that the file lacks stays NaN for its trials, but the theory is computed again.
    if any(name.startswith(THEORY) for name in table.columns.keys() - held):
        table.forget_theory()
    file.create(table)
    todo = [_missing(table, group, trials) for group in groups]
    total = sum(len(g.points) * (trials if isinstance(g.job, Trial) else 1) for g in groups)
    done = total - sum(map(len, todo))
    with (
        progress_bar(progress, desc="Sweeping", total=total, initial=done, unit="run") as bar,
        closing(_batches(plan, groups, todo, seed)) as batches,
    ):
        for group, runs, results in batches:
            index = tuple(runs.T) if isinstance(group.job, Trial) else runs[:, 0]
            for name, values in joined(results).items():
                table.columns[name][index] = values[np.argsort(group.dealing)[: len(runs)]]
            file.save(table)
            bar.update(len(runs))


def _seed(key: Array) -> np.ndarray:
    """64 bits, from a key of any generator."""
    data = np.asarray(jax.random.key_data(key), "<u4")
    return np.frombuffer(hashlib.sha256(data.tobytes()).digest()[:8], "<u4")


def _missing(table: Table, group: Group, trials: int) -> np.ndarray:
    """The point and the trial of each run that is still to do."""
    if isinstance(group.job, Trial):
        statuses = table.columns["status"][group.points, :trials]
    else:
        statuses = table.columns[THEORY + "status"][group.points, None]
    rows, columns = np.nonzero(statuses == NOT_RUN)
    return np.column_stack([group.points[rows], columns]).astype(np.int32)


def _batches(
    plan: Plan, groups: list[Group], todo: list[np.ndarray], seed: np.ndarray
) -> Generator[tuple[Group, np.ndarray, dict[str, np.ndarray]], None, None]:
    """One CPU device gives each core its own batch, since a small trial cannot use two."""
    has_x64 = jax.enable_x64.value

    def run(group: Group, runs: np.ndarray) -> Any:
        with jax.enable_x64(has_x64):
            items = plan.items(group, runs[:, 0], runs[:, 1])
            options = group.together, group.is_spread, group.threads > 1
            return group, runs, run_batch(group.job, items, seed, *options)

    for group, missing in zip(groups, todo, strict=True):
        if group.threads == 1:
            yield from (run(group, runs) for runs in chunks(missing, group.length))
            continue
        # A small first batch compiles the program once, for all threads.
        yield from (run(group, runs) for runs in chunks(missing[:1], 1))
        length = min(group.length, -(-len(missing) // group.threads))
        pool = ThreadPoolExecutor(group.threads)
        try:
            flying: set[Future[Any]] = set()
            for runs in chunks(missing[1:], max(length, 1)):
                flying.add(pool.submit(copy_context().run, run, group, runs))
                if len(flying) > group.threads:  # One waits, so that no core idles during a write.
                    done, flying = wait(flying, return_when=FIRST_COMPLETED)
                    yield from (future.result() for future in done)
            yield from (future.result() for future in as_completed(flying))
        finally:
            pool.shutdown(cancel_futures=True)
