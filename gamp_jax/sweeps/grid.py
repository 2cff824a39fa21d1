"""A grid lists the points of a sweep, and builds the model at each."""

import hashlib
import inspect
import math
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array

from gamp_jax._utils import checks
from gamp_jax.models.base import AbstractModel
from gamp_jax.run import sampling
from gamp_jax.sweeps.columns import RESERVED

SIZE = "size"
"""An axis of this name sets the size of the trials, whether or not `build` takes it."""
_MOST_POINTS = 10**6
"""A larger grid is refused, since the model at every point is built before any run."""


class Grid:
    """A `Grid` holds the checked axes of a sweep, and the function that builds a point's model.

    Points are numbered from 0 to `count` − 1, with the last axis varying fastest.
    """

    def __init__(self, build: Callable[..., AbstractModel], axes: Mapping[str, object]) -> None:
        checks.instance("build", build, Callable, "a function from the parameters to a model")
        checks.instance("grid", axes, Mapping, "a dictionary from names to lists of values")
        self.build, self.axes = build, {name: _checked_axis(name, axes[name]) for name in axes}
        self.shape = tuple(len(values) for values in self.axes.values())
        self.count = math.prod(self.shape)
        checks.require(
            "The number of points",
            self.count,
            lambda n: n <= _MOST_POINTS,
            f"at most {_MOST_POINTS:,}",
        )
        signature = inspect.signature(build)
        self.arguments = [n for n in self.axes if n != SIZE or SIZE in signature.parameters]
        """`build` takes the values on these axes: all of them, but `size` only if it names it."""
        try:
            signature.bind(**dict.fromkeys(self.arguments))
        except TypeError as error:
            raise TypeError(f"build cannot take the grid's {self.arguments}: {error}.") from None

    def point(self, index: int) -> dict[str, Any]:
        """Return the value on each axis at the point `index`, as a Python number or string."""
        places = np.unravel_index(index, self.shape)
        return {
            n: values[i].item() for (n, values), i in zip(self.axes.items(), places, strict=True)
        }

    def model(self, index: int) -> AbstractModel:
        """Build the model at the point `index`, and check that it has a teacher to draw from."""
        point = self.point(index)
        with self.naming_point_in_errors(index):
            model = self.build(**{name: point[name] for name in self.arguments})
            checks.instance("What build returns", model, AbstractModel, "a model or a Graph")
            model.sizes()
        return model

    @contextmanager
    def naming_point_in_errors(self, index: int) -> Iterator[None]:
        """Add a note that names the point `index` to a `ValueError` or `TypeError` in the block."""
        try:
            yield
        except (ValueError, TypeError) as error:
            error.add_note(f"At the grid's point {self.point(index)}.")
            raise

    def label(self, index: int) -> np.ndarray:
        """Return two 32-bit integers that depend only on a point's values, for its random key."""
        values = [(n, v if isinstance(v, str) else float(v)) for n, v in self.point(index).items()]
        return np.frombuffer(hashlib.sha256(repr(sorted(values)).encode()).digest()[:8], "<u4")

    def traced_arguments(self, dtype: DTypeLike) -> list[str] | None:
        """Return the arguments of `build` other than `size`, if it can take them all as tracers.

        One compiled program then serves many points. The result is None if an axis does not hold
        floats, or if `build` cannot be traced on scalars of this `dtype`.
        """
        names = [name for name in self.arguments if name != SIZE]
        if any(self.axes[name].dtype.kind != "f" for name in names):
            return None
        fixed = {SIZE: self.point(0)[SIZE]} if SIZE in self.arguments else {}
        try:
            eqx.filter_eval_shape(
                ModelSource(self.build, fixed), dict.fromkeys(names, np.zeros((), dtype))
            )
        except (TypeError, ValueError):  # It branches on a value, or calls NumPy.
            return None
        return names


class ModelSource(eqx.Module):
    """A `ModelSource` makes the model from a point's values, within a compiled program."""

    source: Callable[..., AbstractModel] | AbstractModel
    """This is `build`, or one point's finished model if `build` cannot be traced."""
    fixed: dict[str, int | None]
    """`build` takes these arguments as constants. Only `size` can be among them."""

    def __call__(self, values: Mapping[str, np.ndarray | Array]) -> AbstractModel:
        if isinstance(self.source, AbstractModel):
            return self.source
        return self.source(**self.fixed, **values)

    @classmethod
    def of(cls, model: AbstractModel) -> "ModelSource":
        """Return a source that gives `model` whatever the point's values."""
        return cls(with_array_ratios(model), {})


def with_array_ratios(model: AbstractModel) -> AbstractModel:
    """Return the model on the host, with its ratios of sizes as arrays and not Python floats.

    Models that differ only in their numbers then share a compiled program.
    """
    return jax.device_get(sampling.with_traced_ratios(model))


def _checked_axis(name: str, given: object) -> np.ndarray:
    """Return the values of one axis as a vector, and refuse any that the table could not store.

    Floats are rounded to 12 digits, or to 6 if they came in less than double precision.
    """
    if (
        not (isinstance(name, str) and re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII))
        or name in RESERVED
    ):
        raise ValueError(f"An axis of the grid cannot be called {name!r}.")
    is_nested = isinstance(given, list | tuple) and any(np.ndim(value) for value in given)
    values = np.array([]) if is_nested else np.atleast_1d(np.asarray(given))
    if values.ndim > 1 or values.size == 0 or values.dtype.kind not in "biufU":
        raise ValueError(
            f"The axis {name} must be a list of numbers or of names, not {given!r:.80}."
        )
    if values.dtype.kind == "f":
        # Rounded, so that table.sel(alpha=0.3) finds the point that linspace made.
        digits = 6 if values.dtype.itemsize < 8 else 12
        values = np.array([float(f"{value:.{digits}g}") for value in checks.finite(name, values)])
    if name == SIZE:
        checks.require(
            name,
            checks.finite(name, values),
            lambda n: (n >= 1) & (n % 1 == 0),
            "whole and positive",
        )
        values = values.astype(int)
    if values.dtype.kind in "iu":
        checks.require(name, values, lambda n: np.abs(n) < 2**31, "below 2³¹")
        values = values.astype(int)  # NetCDF 3 has no unsigned types.
    if len(np.unique(values)) < len(values):
        raise ValueError(f"The axis {name} repeats a value.")
    return values
