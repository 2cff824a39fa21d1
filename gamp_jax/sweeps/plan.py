"""Which points of a sweep share a compiled program, and how many runs make a batch."""

import hashlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from gamp_jax._utils.numerics import working_dtype
from gamp_jax._utils.progress import progress_bar
from gamp_jax.engine.network import Network
from gamp_jax.engine.vertex import Vertex
from gamp_jax.run import sampling
from gamp_jax.run.simulation import Layout, chosen_transport
from gamp_jax.sweeps.batches import AbstractJob, Item, Settings, Theory, Trial
from gamp_jax.sweeps.fingerprints import digest
from gamp_jax.sweeps.grid import SIZE, Family, Grid
from gamp_jax.theory.fixed_points import has_quadrature
from gamp_jax.transports import resources

_WORK = 2e9
"""The numbers that a batch reads on one core, which takes about a second."""
_MOST_IN_TURN = 512
_THEORY_SAMPLES = 2**15


class Group(NamedTuple):
    job: AbstractJob
    points: np.ndarray
    traced: list[str]
    """The axes whose values are arguments of the program."""
    padded: list[Vertex]
    together: int
    """Runs at once on a device."""
    length: int
    """Of a batch."""
    is_spread: bool
    threads: int

    @property
    def dealing(self) -> np.ndarray:
        """The run in each place of a batch. Runs are dealt in turn, so devices get equal shares."""
        devices = jax.device_count() if self.is_spread else 1
        return np.arange(self.length).reshape(-1, devices).T.ravel()


class Plan:
    """Every point's model is built and checked here, before any long work."""

    def __init__(
        self, grid: Grid, size: int | None, has_trials: bool, progress: bool | None
    ) -> None:
        if size is not None and SIZE in grid.axes:
            raise ValueError("Give size as an axis of the grid or as size=, not both.")
        self.grid, self.dtype = grid, working_dtype(grid.model(0))
        self.traced = grid.traced_arguments(self.dtype)
        """None if `build` cannot be traced, so that each point brings its own model."""
        self.sizes: list[int | None] = []
        self.labels = np.empty((grid.count, 2), np.uint32)
        self.counts: list[dict[Vertex, int]] = []
        self.scales: list[float] = []
        # A traced `build` has one form, so its first model's outline stands for all.
        first, is_uniform = grid.model(0), self.traced is not None and SIZE not in grid.arguments
        fingerprint, kinds, dimensions = hashlib.sha256(), {}, {}
        indices = range(grid.count)
        for index in progress_bar(progress, iterable=indices, desc="Checking models", leave=False):
            model, size = grid.model(index), grid.point(index).get(SIZE, size)
            fingerprint.update(digest(model))
            counts, scale = {}, 0.0
            if has_trials:
                shape = (size, *map(float, model.sizes().values())) if is_uniform else index
                if shape not in dimensions:
                    like = first if is_uniform else Family.of(model).source
                    with grid.blaming(index):
                        dimensions[shape] = model.dimensions(size, like)
                counts, scale = dimensions[shape]
            self.sizes.append(size)
            self.labels[index] = grid.label(index)
            self.counts.append(counts)
            self.scales.append(scale)
            form = None if self.traced is not None else jax.tree.structure(model)
            kinds.setdefault((scale or size, form), []).append(index)
        self.fingerprint, self._kinds = fingerprint.hexdigest(), list(kinds.values())

    def predictions(self, settings: Settings, kind: str, samples: int | None) -> Iterator[Group]:
        for points in self._kinds:
            model = self.grid.model(points[0])
            usual = round(_THEORY_SAMPLES * max(model.sample_share(), 1 / 4))
            count = samples or (usual if kind == "state_evolution" else None)
            length = _in_turn(100 * (count or 2**20) * settings.steps)
            is_wide = kind == "fixed_point" and has_quadrature(Family.of(model).source)
            for family, shared in self._families(points):
                for whole, alike in self._by_whole_counts(shared).items():
                    job = Theory(family, settings, kind, count, whole, self.dtype, is_wide=is_wide)
                    yield self._group(job, alike, [], 1, length, jax.device_count() > 1)

    def trials(self, settings: Settings, transport: str, trials: int) -> Iterator[Group]:
        for points in self._kinds:
            model = Family.of(self.grid.model(points[0])).source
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
                rounds = max(1, _in_turn(4 * layout.entries * settings.steps) // together)
                for family, shared in self._families(indices):
                    job = Trial(family, settings, layout)
                    yield self._group(job, shared, padded, together, rounds * together, is_spread)

    def items(self, group: Group, points: np.ndarray, trials: np.ndarray) -> Item:
        """A whole batch. Unwanted copies of a run fill it up."""
        order = group.dealing
        is_wanted = order < len(points)
        points, trials = (x[np.where(is_wanted, order, 0)] for x in (points, trials))
        places = dict(
            zip(self.grid.axes, np.unravel_index(points, self.grid.shape or (1,)), strict=False)
        )
        dtype = np.float64 if group.job.is_wide else self.dtype
        return Item(
            {name: self.grid.axes[name][places[name]].astype(dtype) for name in group.traced},
            {v: np.array([self.counts[i][v] for i in points], self.dtype) for v in group.padded},
            np.column_stack([self.labels[points], trials]).astype(np.uint32),
            is_wanted,
        )

    def _by_whole_counts(self, points: list[int]) -> dict[Any, list[int]]:
        """Sort one family's points by the rows of the vertices whose rules need whole vectors."""
        first, size, alike = self.grid.model(points[0]), self.sizes[points[0]], {}
        with self.grid.blaming(points[0]):
            vertices = sampling.whole_counts(first, size)
        if not vertices:
            return {(): points}
        for index in points:
            with self.grid.blaming(index):
                counts = self.counts[index] or self.grid.model(index).dimensions(size, first)[0]
            alike.setdefault(tuple((v, counts[v]) for v in vertices), []).append(index)
        return alike

    def _families(self, points: list[int]) -> Iterator[tuple[Family, list[int]]]:
        if self.traced is None:
            yield from ((Family.of(self.grid.model(index)), [index]) for index in points)
        else:
            fixed = {SIZE: self.sizes[points[0]]} if SIZE in self.grid.arguments else {}
            yield Family(self.grid.build, fixed), points

    def _group(
        self,
        job: Any,
        points: list[int],
        padded: list[Vertex],
        together: int,
        length: int,
        is_spread: bool,
    ) -> Group:
        length *= jax.device_count() if is_spread else 1
        entries = job.layout.entries if isinstance(job, Trial) else 2**25
        threads = resources.threads(entries, self.dtype)
        return Group(
            job, np.array(points), self.traced or [], padded, together, length, is_spread, threads
        )


def _in_turn(work: float) -> int:
    return int(np.clip(_WORK // work, 1, _MOST_IN_TURN))


def _can_be_padded(network: Network, vertex: Vertex) -> bool:
    """Extra rows of weight 0 change nothing, if rows are alike and no rule mixes them."""
    matrices = [network.matrix(edge) for edge in network.edges if vertex in edge]
    is_alike = network.is_rowwise(vertex) and vertex not in dict(network.weighted)
    return is_alike and all(m.ensemble.is_iid for m in matrices)
