"""`sweep` runs trials and predictions over a grid of parameters, and collects them in a table."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable, Generator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, as_completed, wait
from contextlib import closing
from contextvars import copy_context
from dataclasses import replace
from functools import partial
from typing import Literal

import jax
import numpy as np
import xarray as xr
from jaxtyping import Array
from numpy.typing import ArrayLike

from gamp_jax._backend import is_users, users_code_traced_once
from gamp_jax._utils import checks
from gamp_jax._utils.progress import progress_bar
from gamp_jax.models.base import AbstractModel
from gamp_jax.run.trajectory import Observable, Options
from gamp_jax.sweeps.batches import in_batches, run_batch, shapes_of_results
from gamp_jax.sweeps.checkpoints import Checkpoint
from gamp_jax.sweeps.columns import NOT_RUN, THEORY
from gamp_jax.sweeps.exact_integers import with_joined_integers, with_split_integers
from gamp_jax.sweeps.grid import Grid
from gamp_jax.sweeps.jobs import SweepOptions, TrialJob
from gamp_jax.sweeps.plan import Plan, RunGroup
from gamp_jax.sweeps.table import ResultTable

FinishedBatch = tuple[RunGroup, np.ndarray, dict[str, np.ndarray]]
"""A finished batch has its group, its rows (point, trial), and its results in `run_order`."""


def sweep(
    build: Callable[..., AbstractModel],
    grid: Mapping[str, ArrayLike | Sequence[object]],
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

    Args:
        build: a function that takes one value from each axis of the grid, by name, and returns a
            model.
        grid: a list of numbers or of names for each argument of `build`. Every combination of them
            is a point. An axis called `size` sets the size, and `build` need not take it.
        key: the random key of the trials. A trial depends only on this key, the values of its
            point, and its own index. Leave the key out if there are no trials.
        size: the dimension of each trial, as in `simulate`, unless the grid has an axis `size`.
        trials: the number of trials at each point. With none, only the theory is computed.
        steps: the most steps that a trial takes, and the number that state evolution predicts.
        theory: `"state_evolution"` predicts the metrics after `steps` steps, `"fixed_point"`
            predicts them at convergence, and None predicts nothing.
        record: a function that computes your own metrics, from the dictionary vertex → `At` after
            each step. It returns a real array, or a dictionary of them by name. It cannot be
            combined with `theory="fixed_point"`.
        history: whether to keep the values at every step, along an axis `step`, and not only the
            last.
        damping: the share of its old value that each variable keeps, in the trials and in the
            theory.
        tolerance: a run stops once the relative change of its estimate is below this.
        samples: the number of samples for the theory. State evolution takes 2¹⁵ by default.
        transport: `"stored"` draws each matrix in full, and `"lazy"` only along the directions that
            a run asks for. Both give the same law, and `"auto"` takes the cheaper.
        checkpoint: a NetCDF file that is written after each batch of runs, and from which a later
            call goes on. That call may ask for more trials. One sweep at a time may use a file.
        progress: whether to show a progress bar. By default it shows on a terminal or in a
            notebook.

    Returns:
        An xarray Dataset with the grid's axes. Each metric, such as `mse`, and `status`,
        `converged` and `steps` also have an axis `trial`. Predictions have names such as
        `theory_mse`, and `theory_mse_uncertainty` is the standard error of state evolution.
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
    checked = Options.of(points.model(0), steps, damping, tolerance, record, None, False)
    damping = None if damping is None else float(damping)
    plan = Plan(points, size, trials > 0, progress)
    fingerprint = None if is_users(build) else plan.fingerprint
    settings = SweepOptions(
        checked.steps, damping, checked.tolerance, record, bool(history), fingerprint
    )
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
    table = ResultTable(points, trials, configuration, record)
    with Checkpoint(checkpoint) as file, users_code_traced_once():
        file.resume(table)
        groups = [*(plan.predictions(settings, theory, samples) if theory else ())]
        if trials:
            exact = replace(settings, record=record and partial(with_split_integers, record))
            groups += plan.trials(exact, transport, trials)
        _fill_table(table, file, plan, groups, trials, seed, progress)
    found = table.dataset()
    if table.trials > trials:
        return found.isel(trial=slice(trials)) if trials else found.drop_dims("trial")
    return found


def _fill_table(
    table: ResultTable,
    file: Checkpoint,
    plan: Plan,
    groups: list[RunGroup],
    trials: int,
    seed: np.ndarray,
    progress: bool | None,
) -> None:
    """Make the runs of the `groups` that the table lacks, and save the table after each batch."""
    held = set(table.columns)
    for group in progress_bar(progress, iterable=groups, desc="Tracing", leave=False):
        first = plan.items(group, group.points[:1], np.zeros(1, int))
        table.declare(
            with_joined_integers(shapes_of_results(group.job, first, seed, group.together))
        )
    # A result that the file lacks stays NaN for its trials, but the theory is computed again.
    if any(name.startswith(THEORY) for name in table.columns.keys() - held):
        table.forget_theory()
    file.create(table)
    todo = [_missing_runs(table, group, trials) for group in groups]
    total = sum(len(g.points) * (trials if isinstance(g.job, TrialJob) else 1) for g in groups)
    done = total - sum(map(len, todo))
    with (
        progress_bar(progress, desc="Sweeping", total=total, initial=done, unit="run") as bar,
        closing(_run_batches(plan, groups, todo, seed)) as batches,
    ):
        for group, runs, results in batches:
            index = tuple(runs.T) if isinstance(group.job, TrialJob) else runs[:, 0]
            for name, values in with_joined_integers(results).items():
                table.columns[name][index] = values[np.argsort(group.run_order)[: len(runs)]]
            file.save(table)
            bar.update(len(runs))


def _seed(key: Array) -> np.ndarray:
    """Return two 32-bit integers that stand for a random key, whichever generator it is of."""
    data = np.asarray(jax.random.key_data(key), "<u4")
    return np.frombuffer(hashlib.sha256(data.tobytes()).digest()[:8], "<u4")


def _missing_runs(table: ResultTable, group: RunGroup, trials: int) -> np.ndarray:
    """Return a row (point, trial) for each run of the group that the table does not hold yet.

    A prediction counts as trial 0 of its point.
    """
    if isinstance(group.job, TrialJob):
        statuses = table.columns["status"][group.points, :trials]
    else:
        statuses = table.columns[THEORY + "status"][group.points, None]
    rows, columns = np.nonzero(statuses == NOT_RUN)
    return np.column_stack([group.points[rows], columns]).astype(np.int32)


def _run_batches(
    plan: Plan, groups: list[RunGroup], todo: list[np.ndarray], seed: np.ndarray
) -> Generator[FinishedBatch, None, None]:
    """Run each group's rows (point, trial) of `todo` in batches, and yield each batch as it ends.

    A lone CPU device gives each core its own batch, since a small trial cannot use two. The batches
    may then end in any order.
    """
    has_x64 = jax.enable_x64.value

    def run(group: RunGroup, runs: np.ndarray) -> FinishedBatch:
        with jax.enable_x64(has_x64):
            items = plan.items(group, runs[:, 0], runs[:, 1])
            options = group.together, group.is_spread, group.threads > 1
            return group, runs, run_batch(group.job, items, seed, *options)

    for group, missing in zip(groups, todo, strict=True):
        if group.threads == 1:
            yield from (run(group, runs) for runs in in_batches(missing, group.length))
            continue
        # A small first batch compiles the program once, for all threads.
        yield from (run(group, runs) for runs in in_batches(missing[:1], 1))
        length = min(group.length, -(-len(missing) // group.threads))
        pool = ThreadPoolExecutor(group.threads)
        try:
            pending: set[Future[FinishedBatch]] = set()
            for runs in in_batches(missing[1:], max(length, 1)):
                pending.add(pool.submit(copy_context().run, run, group, runs))
                if len(pending) > group.threads:  # One waits, so that no core idles during a write.
                    done, pending = wait(pending, return_when=FIRST_COMPLETED)
                    yield from (future.result() for future in done)
            yield from (future.result() for future in as_completed(pending))
        finally:
            pool.shutdown(cancel_futures=True)
