"""The metrics and records of a run that was made in several parts."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from gamp_jax.run.results import Solution


class History(NamedTuple):
    steps: Any
    series: Any
    """The metrics and the record, with an entry for each step that was taken."""

    @classmethod
    def of(cls, solution: Solution) -> "History":
        steps, series = jax.device_get((solution.steps, (solution.metrics, solution.record)))
        taken = range(np.max(steps))
        return cls(steps, jax.tree.map(lambda x: np.take(x, taken, np.ndim(steps)), series))


def after(earlier: Sequence[History], last: Solution) -> Solution:
    """Return `last`, with the steps of the `earlier` parts put before its own."""
    steps, series = zip(*earlier, History.of(last), strict=True)
    metrics, record = jax.tree.map(lambda *x: np.concatenate(x, np.ndim(steps[0])), *series)
    return replace(last, metrics=metrics, record=record, steps=sum(steps))
