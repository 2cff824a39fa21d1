"""A plan decides which points of a sweep share a compiled program, and how long a batch is."""

import hashlib
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np

from gamp_jax._utils.numerics import working_dtype
from gamp_jax._utils.progress import progress_bar
from gamp_jax.engine.network import Network
from gamp_jax.engine.vertex import Vertex
from gamp_jax.run import sampling
from gamp_jax.run.simulation import Layout, chosen_transport
from gamp_jax.sweeps.fingerprints import digest
from gamp_jax.sweeps.grid import SIZE, Grid, ModelSource, with_array_ratios
from gamp_jax.sweeps.jobs import AbstractJob, RunInput, SweepOptions, TheoryJob, TrialJob
from gamp_jax.theory.fixed_points import has_quadrature
from gamp_jax.transports import resources

_WORK_PER_BATCH = 2e9
"""A batch reads about this many numbers on one core, which takes about a second."""
_LONGEST_BATCH = 512
"""A device takes at most this many runs in turn within a batch, however small they are."""
_THEORY_SAMPLES = 2**15
"""State evolution takes this many samples by default, scaled by the model's `sample_share`."""
_THEORY_ENTRIES = 2**25
"""A prediction is assumed to hold this many numbers, to decide how many fit in memory at once."""


class RunGroup(NamedTuple):
    """A `RunGroup` holds the points that share one compiled job, and says how to batch them."""

    job: AbstractJob
    points: np.ndarray
    """These are the indices of the points in the grid."""
    traced: list[str]
    """The values on these axes are arguments of the program."""
    padded: list[Vertex]
    """These vertices are padded to the most rows that any of the points needs."""
    together: int
    """Each device takes this many runs at once, under `vmap`."""
    length: int
    """A batch has this many runs, over all devices."""
    is_spread: bool
    """The runs of a batch are split over all devices if this is true."""
    threads: int
    """This many batches run side by side, each on its own CPU core."""

    @property
    def run_order(self) -> np.ndarray:
        """Return the index of the run that goes in each place of a batch.

        Runs are dealt to the devices in turn, so that they get equal shares of a batch that is not
        full.
        """
        devices = jax.device_count() if self.is_spread else 1
        return np.arange(self.length).reshape(-1, devices).T.ravel()


class Plan:
    """A `Plan` sorts the points of a grid into groups that each need one compiled program.

    Its constructor builds and checks every point's model, so that a mistake shows before any long
    work.
    """

    def __init__(
        self, grid: Grid, size: int | None, has_trials: bool, progress: bool | None
    ) -> None:
        if size is not None and SIZE in grid.axes:
            raise ValueError("Give size as an axis of the grid or as size=, not both.")
        self.grid, self.dtype = grid, working_dtype(grid.model(0))
        self.traced = grid.traced_arguments(self.dtype)
        """`build` takes these axes as tracers. If this is None, each point brings its own model."""
        self.sizes: list[int | None] = []
        """Each point was given this size, or None if the model's own arrays imply one."""
        self.labels = np.empty((grid.count, 2), np.uint32)
        """Each point has this `Grid.label`, which decides its random key."""
        self.counts: list[dict[Vertex, int]] = []
        """Each point's vertices have these numbers of rows. They are empty with no trials."""
        self.scales: list[float] = []
        """Each point's trials have this size, whether given or implied. It is 0 with no trials."""
        # A traced `build` has one form, so its first model's outline stands for all.
        first, is_uniform = grid.model(0), self.traced is not None and SIZE not in grid.arguments
        fingerprint, kinds, dimensions = hashlib.sha256(), {}, {}
        indices = range(grid.count)
        for index in progress_bar(progress, iterable=indices, desc="Checking models", leave=False):
            model, size = grid.model(index), grid.point(index).get(SIZE, size)
            fingerprint.update(digest(model))
            counts, scale = {}, 0.0
            if has_trials:
                ratios = (float(np.asarray(ratio)) for ratio in model.sizes().values())
                shape = (size, *ratios) if is_uniform else index
                if shape not in dimensions:
                    like = first if is_uniform else with_array_ratios(model)
                    with grid.naming_point_in_errors(index):
                        dimensions[shape] = model.dimensions(size, like)
                counts, scale = dimensions[shape]
            self.sizes.append(size)
            self.labels[index] = grid.label(index)
            self.counts.append(counts)
            self.scales.append(scale)
            form = None if self.traced is not None else jax.tree.structure(model)
            kinds.setdefault((scale or size, form), []).append(index)
        self.fingerprint, self._alike = fingerprint.hexdigest(), list(kinds.values())
        """`fingerprint` digests all models. `_alike` groups points of equal size and structure."""

    def predictions(
        self, settings: SweepOptions, kind: str, samples: int | None
    ) -> Iterator[RunGroup]:
        """Yield the groups that compute the theory at every point.

        `kind` and `samples` are the arguments `theory` and `samples` of `sweep`.
        """
        for points in self._alike:
            model = self.grid.model(points[0])
            usual = round(_THEORY_SAMPLES * max(model.sample_share(), 1 / 4))
            count = samples or (usual if kind == "state_evolution" else None)
            length = _runs_per_batch(100 * (count or 2**20) * settings.steps)
            is_double = kind == "fixed_point" and has_quadrature(with_array_ratios(model))
            for source, shared in self._sources(points):
                for whole, alike in self._by_whole_counts(shared).items():
                    job = TheoryJob(
                        source, settings, kind, count, whole, self.dtype, is_double=is_double
                    )
                    yield self._group(job, alike, [], 1, length, jax.device_count() > 1)

    def trials(self, settings: SweepOptions, transport: str, trials: int) -> Iterator[RunGroup]:
        """Yield the groups that run `trials` trials at every point.

        Points that differ only in the rows of vertices that can be padded, as along an axis of α =
        n/d, share a layout with the most rows that any of them needs.
        """
        for points in self._alike:
            model = with_array_ratios(self.grid.model(points[0]))
            network, alike = model.outline(), {}
            free = [
                v
                for v in network.vertices
                if _can_be_padded(network, v) and v not in model.lengths()
            ]
            for index in points:
                shape = tuple(n for v, n in self.counts[index].items() if v not in free)
                alike.setdefault(shape, []).append(index)
            for indices in alike.values():
                counts = {v: max(self.counts[i][v] for i in indices) for v in network.vertices}
                padded = [v for v in free if any(self.counts[i][v] < counts[v] for i in indices)]
                # From the size alone, so that no trial depends on the grid's other points.
                size = self.scales[indices[0]]
                chosen = chosen_transport(
                    network, dict.fromkeys(counts, int(size)), settings.steps, transport
                )
                layout = Layout.of(model, counts, size, settings.steps, chosen)
                is_spread = jax.device_count() > 1 and not layout.is_sharded
                runs = trials * (len(indices) if self.traced is not None else 1)
                share = -(-runs // jax.device_count())
                together = 1
                if not layout.is_sharded:
                    together = resources.most_at_once(share, layout.entries, self.dtype)
                rounds = max(1, _runs_per_batch(4 * layout.entries * settings.steps) // together)
                for source, shared in self._sources(indices):
                    job = TrialJob(source, settings, layout)
                    yield self._group(job, shared, padded, together, rounds * together, is_spread)

    def items(self, group: RunGroup, points: np.ndarray, trials: np.ndarray) -> RunInput:
        """Return the inputs of one batch, whose k-th run is trial `trials[k]` of `points[k]`.

        The runs stand in the group's `run_order`. Copies of the first run, marked as unwanted, fill
        the batch up to its fixed length.
        """
        order = group.run_order
        is_wanted = order < len(points)
        points, trials = (x[np.where(is_wanted, order, 0)] for x in (points, trials))
        places = dict(
            zip(self.grid.axes, np.unravel_index(points, self.grid.shape or (1,)), strict=False)
        )
        dtype = np.float64 if group.job.is_double else self.dtype
        return RunInput(
            {name: self.grid.axes[name][places[name]].astype(dtype) for name in group.traced},
            {v: np.array([self.counts[i][v] for i in points], self.dtype) for v in group.padded},
            np.column_stack([self.labels[points], trials]).astype(np.uint32),
            is_wanted,
        )

    def _by_whole_counts(
        self, points: list[int]
    ) -> dict[tuple[tuple[Vertex, int], ...], list[int]]:
        """Group points by the numbers of rows of the vertices whose rules need whole vectors.

        The points must share one `ModelSource`. A key of the result is a `TheoryJob.whole`.
        """
        first, size, alike = self.grid.model(points[0]), self.sizes[points[0]], {}
        with self.grid.naming_point_in_errors(points[0]):
            vertices = sampling.whole_counts(first, size)
        if not vertices:
            return {(): points}
        for index in points:
            with self.grid.naming_point_in_errors(index):
                counts = self.counts[index] or self.grid.model(index).dimensions(size, first)[0]
            alike.setdefault(tuple((v, counts[v]) for v in vertices), []).append(index)
        return alike

    def _sources(self, points: list[int]) -> Iterator[tuple[ModelSource, list[int]]]:
        """Yield each `ModelSource` that the points need, with the points that it serves.

        One source serves all the points if `build` can be traced, and otherwise each has its own.
        """
        if self.traced is None:
            yield from ((ModelSource.of(self.grid.model(index)), [index]) for index in points)
        else:
            fixed = {SIZE: self.sizes[points[0]]} if SIZE in self.grid.arguments else {}
            yield ModelSource(self.grid.build, fixed), points

    def _group(
        self,
        job: AbstractJob,
        points: list[int],
        padded: list[Vertex],
        together: int,
        length: int,
        is_spread: bool,
    ) -> RunGroup:
        """Return the `RunGroup` of a job whose batches have `length` runs on each device."""
        length *= jax.device_count() if is_spread else 1
        entries = job.layout.entries if isinstance(job, TrialJob) else _THEORY_ENTRIES
        threads = resources.threads(entries, self.dtype)
        return RunGroup(
            job, np.array(points), self.traced or [], padded, together, length, is_spread, threads
        )


def _runs_per_batch(work: float) -> int:
    """Return how many runs make about a second's work, if each reads `work` numbers."""
    return int(np.clip(_WORK_PER_BATCH // work, 1, _LONGEST_BATCH))


def _can_be_padded(network: Network, vertex: Vertex) -> bool:
    """Return whether extra rows of weight 0 at `vertex` would leave a run's results as they are.

    That holds if the vertex's rows are alike, no rule mixes them, and its matrices have independent
    entries of one variance.
    """
    matrices = [network.matrix(edge) for edge in network.edges if vertex in edge]
    is_alike = network.is_rowwise(vertex) and vertex not in dict(network.weighted)
    return is_alike and all(m.ensemble.is_iid for m in matrices)
