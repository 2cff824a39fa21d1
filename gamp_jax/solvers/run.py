"""The host's account of one solver's run, which is taken in compiled chunks of steps."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, PyTree

from gamp_jax.engine.status import Status, has_status
from gamp_jax.models.readouts import WarmStart
from gamp_jax.run.results import Solution
from gamp_jax.run.trajectory import Options
from gamp_jax.solvers.task import Task


class Allowance(NamedTuple):
    """An `Allowance` says how many steps a solver may take."""

    steps: int | None = None
    """These are the steps that remain of the user's `steps=`, if that was given."""
    has_successor: bool = False
    """This says whether another solver takes over if this one does not settle."""

    @property
    def is_owed(self) -> bool:
        """Return whether the user gave steps that no other solver would use, so none gives up."""
        return self.steps is not None and not self.has_successor

    def patience(self, usual: int) -> int:
        """Return the steps after which to give up, for a solver that by default takes `usual`.

        A solver with a successor hands over at the same step whatever the user's limit is.
        """
        if self.steps is None:
            return usual
        return self.steps if self.is_owed else min(usual, self.steps)


@dataclass(eq=False)
class Run:
    """A `Run` is what the driver updates after each chunk, and a solver's `schedule` may adjust."""

    task: Task
    asked: Options
    """These are the user's options. A schedule may change those of the task."""
    allowance: Allowance
    dtype: np.dtype
    """This is the precision of the data, to which the answer is rounded."""
    keeps_precision: bool = False
    """If this is true, the answer keeps the precision of the steps instead."""
    state: PyTree = None
    """The next chunk goes on from this state. If it is None, that chunk begins with `init`."""
    chunks: list[Solution] = field(default_factory=list)
    """These are the results of the chunks that count. One that exploded is dropped by the next."""
    change: np.ndarray = field(default_factory=lambda: np.array(np.inf))
    """This is the relative change in the last step, for each right-hand side."""
    length: int = 0
    """This is the most steps that the last chunk had room for."""
    taken: int = 0
    """This is the number of steps in the chunks that did not explode."""
    has_exploded: bool = False
    """This says whether the last chunk exploded. The state is then the one before that chunk."""
    bears_losses: bool = False
    """If this is true, a chunk has exploded only if all its right-hand sides have."""
    is_polished: bool = False
    """This says whether Newton steps have removed all slopes that rounding errors could hide."""

    @property
    def last(self) -> Solution:
        """Return the result of the last chunk, whose status, gap and steps are on the host."""
        return self.chunks[-1]

    @property
    def is_unfinished(self) -> bool:
        """Return whether some right-hand side has not settled, or has no certificate."""
        return bool(np.any(has_status(self.last.status, Status.out_of_steps)))

    @property
    def is_spent(self) -> bool:
        """Return whether the run has taken all the steps that the user allows."""
        return self.allowance.steps is not None and self.taken >= self.allowance.steps

    def worst(self, values: np.ndarray | Array) -> float:
        """Return the largest of `values`, over the right-hand sides that have not diverged."""
        return float(np.max(np.asarray(values), where=~self.last.diverged, initial=0))

    def add(
        self, chunk: Solution, state: PyTree, length: int, change: np.ndarray, exploded: np.ndarray
    ) -> None:
        """Take note of a chunk that had room for `length` steps, and ended at `state`.

        `change` is the relative change in its last step, and `exploded` marks the right-hand sides
        that blew up. After an explosion the run keeps the state from before the chunk.
        """
        has_exploded = bool(np.all(exploded) if self.bears_losses else np.any(exploded))
        if self.has_exploded:
            self.chunks.pop()
        elif self.chunks:  # Of an earlier chunk only the history is needed.
            self.chunks[-1] = replace(self.last, estimate=None, cavity=None)
        self.chunks.append(chunk)
        self.length, self.change, self.has_exploded = length, change, has_exploded
        if not has_exploded:
            self.state, self.taken = state, self.taken + int(np.max(chunk.steps))

    def restart(self, task: Task) -> None:
        """Make the next chunk begin afresh on `task`, from the estimate of the last one.

        That chunk must not have exploded.
        """
        self.task = replace(task, start=WarmStart(self.last.estimate, self.last.cavity))
        self.state = None

    def joined(self, length: int | None) -> Solution:
        """Return the last chunk's result, with a metric and a record for each step of all chunks.

        If a `length` is given, the last entry is repeated up to that. A summary and covariances
        are those of the first chunk, which is AMP's own path.
        """
        steps = [np.asarray(chunk.steps) for chunk in self.chunks]
        axis = steps[0].ndim

        def join(*series: np.ndarray) -> np.ndarray:
            pairs = zip(series, steps, strict=True)
            whole = np.concatenate([np.take(x, range(n.max()), axis) for x, n in pairs], axis)
            return whole if length is None else np.take(whole, range(length), axis, mode="clip")

        histories = jax.device_get([(chunk.metrics, chunk.record) for chunk in self.chunks])
        (metrics, record), first = jax.tree.map(join, *histories), self.chunks[0]
        whole = replace(self.last, metrics=metrics, record=record, steps=sum(steps))
        return replace(whole, summary=first.summary, covariance=first.covariance)
