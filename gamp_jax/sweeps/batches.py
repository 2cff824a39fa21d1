"""The compiled work of a sweep: a batch of trials or of predictions, over all devices."""

import abc
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import multihost_utils
from jax.sharding import PartitionSpec
from jaxtyping import Array

from gamp_jax._backend import compiled, devices, result_shapes
from gamp_jax._utils.numerics import any_in_batch, cast
from gamp_jax.engine.status import status_code
from gamp_jax.engine.vertex import At, Vertex
from gamp_jax.models.base import AbstractModel
from gamp_jax.models.graph import Graph
from gamp_jax.run.simulation import Layout, predict, run_trial
from gamp_jax.run.trajectory import Observable, Options
from gamp_jax.sweeps.columns import RESERVED, THEORY, UNCERTAINTY
from gamp_jax.sweeps.grid import Family
from gamp_jax.theory.fixed_points import find_fixed_point


class Item(NamedTuple):
    """One run. In a batch, each field has a leading axis."""

    values: dict[str, Any]
    counts: dict[Vertex, Any]
    """The rows of each padded vertex."""
    label: Any
    """Of its point, and then its trial's index."""
    is_wanted: Any


class Settings(eqx.Module):
    steps: int
    damping: Any
    tolerance: Any
    record: Observable | None
    history: bool
    fingerprint: str | None = eqx.field(static=True)
    """That of the models, if `build` is the command's, which reads files and is traced once."""

    def observable(self, model: AbstractModel) -> Observable | None:
        return self.record or (_powers if isinstance(model, Graph) else None)

    def columns(self, measured: Any) -> dict[str, Array]:
        """By name: the last step's values, or with `history` every step's."""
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
    family: Family
    settings: Settings
    is_wide: bool = eqx.field(static=True, default=False, kw_only=True)
    """Whether it runs in float64 whatever JAX's mode, as quadrature does."""

    def precision(self) -> AbstractContextManager[Any]:
        """Return the context in which to trace and run this job."""
        return jax.enable_x64(self.is_wide or jax.enable_x64.value)

    @abc.abstractmethod
    def __call__(self, item: Item, key: Any) -> dict[str, Array]: ...


class Trial(AbstractJob):
    layout: Layout

    def __call__(self, item: Item, key: Any) -> dict[str, Array]:
        model, settings = self.family(item.values), self.settings
        damping, record = settings.damping, settings.observable(model)
        options = Options(model, settings.steps, damping, settings.tolerance, record, None, False)
        for word in item.label:
            key = jax.random.fold_in(key, word)
        run = run_trial(*cast((model, options), self.layout.dtype), key, self.layout, item.counts)
        return settings.columns(run) | {"status": status_code(run.status), "steps": run.steps}


class Theory(AbstractJob):
    kind: str
    samples: int | None
    whole: tuple[tuple[Vertex, int], ...] = eqx.field(static=True)
    """The rows of each vertex whose rules need whole vectors."""
    dtype: Any = eqx.field(static=True)
    """That of the results."""

    def __call__(self, item: Item, key: Any) -> dict[str, Array]:
        model, settings = self.family(item.values), self.settings
        damping, tolerance, whole = settings.damping, settings.tolerance, dict(self.whole)
        if self.kind == "fixed_point":
            model = cast(model, np.float64) if self.is_wide else model
            theory = find_fixed_point(model, "uninformed", damping, tolerance, self.samples, whole)
            found = settings.columns(theory)
            found |= {
                _power_name(*edge): jnp.trace(jnp.atleast_2d(x))
                for edge, x in (theory.covariance or {}).items()
            }
        else:
            record = settings.observable(model)
            options = Options(model, settings.steps, damping, tolerance, record, None, False)
            theory = predict(model, options, self.samples, whole)
            errors = settings.columns(theory.standard_error)
            if taken := [name for name in errors if name + UNCERTAINTY in errors]:
                raise ValueError(f"record cannot call a value {taken[0] + UNCERTAINTY!r}.")
            found = settings.columns(theory) | {name + UNCERTAINTY: x for name, x in errors.items()}
        found["status"] = status_code(theory.status)
        return {THEORY + name: x for name, x in cast(found, self.dtype).items()}


def run_batch(
    job: AbstractJob, items: Item, key: Any, together: int, is_spread: bool, is_serial: bool
) -> Any:
    """On the host of every process. `together` items run at once on each device."""
    run = compiled(_run, isinstance(job, Trial), is_serial)
    with job.precision():
        if not is_spread:
            return jax.device_get(run(job, items, key, together, False))
        items, key = jax.tree.map(devices.spread, items), devices.spread(key, None)
        return multihost_utils.process_allgather(run(job, items, key, together, True), tiled=True)


def blank_results(job: AbstractJob, items: Item, key: Any, together: int) -> dict[str, Any]:
    """Return the shape of each result of one run."""
    with job.precision():
        shapes = result_shapes(_run, job, items, key, together, False)
    return {name: jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for name, x in shapes.items()}


def _run(job: AbstractJob, items: Item, key: Any, together: int, is_spread: bool) -> Any:
    def on_one_device(items: Item, key: Array) -> Any:
        one = jax.jit(lambda item: job(item, jax.random.wrap_key_data(key, impl="threefry2x32")))
        shapes = jax.eval_shape(one, jax.tree.map(lambda x: x[0], items))

        def run(item: Item) -> Any:
            return lax.cond(
                any_in_batch(item.is_wanted),
                lambda: one(item),
                lambda: jax.tree.map(jnp.zeros_like, shapes),
            )

        return lax.map(run, items, batch_size=None if together == 1 else together)

    if not is_spread:
        return on_one_device(items, key)
    split = PartitionSpec(devices.AXIS)
    specs = {"in_specs": (split, PartitionSpec()), "out_specs": split}
    return jax.shard_map(on_one_device, mesh=devices.mesh(), check_vma=False, **specs)(items, key)


def chunks(indices: np.ndarray, length: int) -> Iterator[np.ndarray]:
    return (indices[start : start + length] for start in range(0, len(indices), length))


def _powers(view: dict[Vertex, At]) -> dict[str, Array]:
    """A graph has no metrics, so it reports the mean square of each variable."""
    return {_power_name(v, w): at.rows.power(x) for w, at in view.items() for v, x in at.x.items()}


def _power_name(source: Vertex, target: Vertex) -> str:
    return re.sub(r"\W", "_", f"power_{source}_{target}", flags=re.ASCII)
