"""A job says how to compute one trial or one prediction of a sweep, inside a compiled program."""

import abc
import re
from contextlib import AbstractContextManager
from typing import Generic, NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array

from gamp_jax._utils.numerics import cast
from gamp_jax.engine.status import status_code
from gamp_jax.engine.vertex import At, Vertex
from gamp_jax.models.base import AbstractModel
from gamp_jax.models.graph import Graph
from gamp_jax.run.results import FixedPoint, Measurements
from gamp_jax.run.simulation import Layout, run_trial
from gamp_jax.run.state_evolution import predict
from gamp_jax.run.trajectory import Observable, Options
from gamp_jax.sweeps.columns import RESERVED, THEORY, UNCERTAINTY
from gamp_jax.sweeps.grid import ModelSource
from gamp_jax.theory.fixed_points import find_fixed_point

Values = TypeVar("Values", np.ndarray, Array)
"""A batch is made of NumPy arrays, which a compiled job sees as JAX arrays."""


class RunInput(NamedTuple, Generic[Values]):
    """A `RunInput` holds what differs between the runs of one job.

    In a batch, each array has a leading axis of runs.
    """

    values: dict[str, Values]
    """These are the point's values, on the axes that are arguments of the program."""
    counts: dict[Vertex, Values]
    """Each padded vertex has this many true rows, and its other rows have weight 0."""
    label: Values
    """These integers decide the run's random key: two for its point, then its trial's index."""
    is_wanted: Values
    """This is false for a run that only fills up a batch, whose work may be skipped."""


class SweepOptions(eqx.Module):
    """`SweepOptions` holds the arguments of `sweep` that all runs share, and `sweep` explains."""

    steps: int
    damping: float | None
    tolerance: Array | None
    record: Observable | None
    history: bool
    fingerprint: str | None = eqx.field(static=True)
    """This digest of the models forces a new trace when they change.

    It is set only for the command's `build`, which reads files and is traced once. A user's `build`
    is traced at each call, and has None.
    """

    def observable(self, model: AbstractModel) -> Observable | None:
        """Return the function to record at each step: the user's, or for a `Graph` a default."""
        return self.record or (_mean_squares if isinstance(model, Graph) else None)

    def columns(self, measured: Measurements | FixedPoint) -> dict[str, Array]:
        """Return the metrics, layers' metrics and records of one run, by their names in the table.

        Each is the value at the last step, or with `history` the values at every step. A record
        that the table could not name or store is refused.
        """
        series = dict(measured.metrics)
        for index, layer in enumerate(measured.layers):
            series |= {f"layer{index}_{name}": values for name, values in layer.items()}
        recorded = getattr(measured, "record", None)
        recorded = {} if recorded is None else recorded
        named = recorded if isinstance(recorded, dict) else {"record": recorded}
        for name, values in named.items():
            is_word = isinstance(name, str) and name.isidentifier() and name.isascii()
            if not is_word or name in (*series, *RESERVED) or name.startswith(THEORY):
                raise ValueError(f"record cannot call a value {name!r}.")
            if not eqx.is_array(values) or jnp.iscomplexobj(values):
                raise TypeError(
                    "In a sweep, record must return a real array or a dictionary of them."
                )
        is_last = not self.history and hasattr(measured, "record")
        return {name: x[-1] if is_last else x for name, x in (series | named).items()}


class AbstractJob(eqx.Module):
    """A job maps a `RunInput` to the results of one run, by their names in the table."""

    source: ModelSource
    settings: SweepOptions
    is_double: bool = eqx.field(static=True, default=False, kw_only=True)
    """The job runs in float64 if this is true, whatever JAX's mode, as quadrature does."""

    def precision(self) -> AbstractContextManager[object]:
        """Return the context in which to trace and run this job."""
        return jax.enable_x64(self.is_double or jax.enable_x64.value)

    @abc.abstractmethod
    def __call__(self, item: RunInput[Array], key: Array) -> dict[str, Array]:
        """Return the results of the run `item`. The `key` is the one that all runs share."""


class TrialJob(AbstractJob):
    """A `TrialJob` draws one random problem at a point of the grid, and runs AMP on it."""

    layout: Layout
    """This gives the rows of each vertex after padding, and says how matrices are held."""

    def __call__(self, item: RunInput[Array], key: Array) -> dict[str, Array]:
        model, settings = self.source(item.values), self.settings
        damping, record = settings.damping, settings.observable(model)
        options = Options.of(
            model, settings.steps, damping, settings.tolerance, record, None, False
        )
        for word in item.label:
            key = jax.random.fold_in(key, word)
        run = run_trial(*cast((model, options), self.layout.dtype), key, self.layout, item.counts)
        return settings.columns(run) | {"status": status_code(run.status), "steps": run.steps}


class TheoryJob(AbstractJob):
    """A `TheoryJob` computes state evolution, or its fixed point, at a point of the grid."""

    kind: str
    """This is `"state_evolution"` or `"fixed_point"`."""
    samples: int | None
    """The theory takes this many samples for each vertex, or its own default if this is None."""
    whole: tuple[tuple[Vertex, int], ...] = eqx.field(static=True)
    """These pairs give the number of rows of each vertex whose rules need whole vectors."""
    dtype: DTypeLike = eqx.field(static=True)
    """The results are cast to this precision."""

    def __call__(self, item: RunInput[Array], key: Array) -> dict[str, Array]:
        model, settings = self.source(item.values), self.settings
        damping, tolerance, whole = settings.damping, settings.tolerance, dict(self.whole)
        if self.kind == "fixed_point":
            model = cast(model, np.float64) if self.is_double else model
            theory = find_fixed_point(model, "uninformed", damping, tolerance, self.samples, whole)
            found = settings.columns(theory)
            found |= {
                _power_name(*edge): jnp.trace(jnp.atleast_2d(x))
                for edge, x in (theory.covariance or {}).items()
            }
        else:
            record = settings.observable(model)
            options = Options.of(model, settings.steps, damping, tolerance, record, None, False)
            theory = predict(model, options, self.samples, whole)
            errors = settings.columns(theory.standard_error)
            if taken := [name for name in errors if name + UNCERTAINTY in errors]:
                raise ValueError(f"record cannot call a value {taken[0] + UNCERTAINTY!r}.")
            found = settings.columns(theory) | {name + UNCERTAINTY: x for name, x in errors.items()}
        found["status"] = status_code(theory.status)
        return {THEORY + name: x for name, x in cast(found, self.dtype).items()}


def _mean_squares(view: dict[Vertex, At]) -> dict[str, Array]:
    """Return the mean square of each variable, which a `Graph` reports as it has no metrics."""
    return {_power_name(v, w): at.rows.power(x) for w, at in view.items() for v, x in at.x.items()}


def _power_name(source: Vertex, target: Vertex) -> str:
    """Return the table's name for the mean square of an edge's variable, such as `power_a_b`."""
    return re.sub(r"\W", "_", f"power_{source}_{target}", flags=re.ASCII)
