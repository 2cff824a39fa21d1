"""The points of a sweep, and the model at each."""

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

from gamp_jax._utils import checks
from gamp_jax.models.base import AbstractModel
from gamp_jax.run import sampling
from gamp_jax.sweeps.columns import RESERVED

SIZE = "size"
_MOST_POINTS = 10**6


class Grid:
    def __init__(self, build: Callable[..., AbstractModel], axes: Mapping[str, Any]) -> None:
        checks.instance("build", build, Callable, "a function from the parameters to a model")
        checks.instance("grid", axes, Mapping, "a dictionary from names to lists of values")
        self.build, self.axes = build, {name: _axis(name, axes[name]) for name in axes}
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
        try:
            signature.bind(**dict.fromkeys(self.arguments))
        except TypeError as error:
            raise TypeError(f"build cannot take the grid's {self.arguments}: {error}.") from None

    def point(self, index: int) -> dict[str, Any]:
        places = np.unravel_index(index, self.shape)
        return {
            n: values[i].item() for (n, values), i in zip(self.axes.items(), places, strict=True)
        }

    def model(self, index: int) -> AbstractModel:
        point = self.point(index)
        with self.blaming(index):
            model = self.build(**{name: point[name] for name in self.arguments})
            checks.instance("What build returns", model, AbstractModel, "a model or a Graph")
            model.sizes()
        return model

    @contextmanager
    def blaming(self, index: int) -> Iterator[None]:
        try:
            yield
        except (ValueError, TypeError) as error:
            error.add_note(f"At the grid's point {self.point(index)}.")
            raise

    def label(self, index: int) -> np.ndarray:
        """64 bits that depend on a point's values alone, for its random key."""
        values = [(n, v if isinstance(v, str) else float(v)) for n, v in self.point(index).items()]
        return np.frombuffer(hashlib.sha256(repr(sorted(values)).encode()).digest()[:8], "<u4")

    def traced_arguments(self, dtype: Any) -> list[str] | None:
        """The names that one compiled `build` can take as arrays, if it can take all but `size`."""
        names = [name for name in self.arguments if name != SIZE]
        if any(self.axes[name].dtype.kind != "f" for name in names):
            return None
        fixed = {SIZE: self.point(0)[SIZE]} if SIZE in self.arguments else {}
        try:
            eqx.filter_eval_shape(
                Family(self.build, fixed), dict.fromkeys(names, np.zeros((), dtype))
            )
        except (TypeError, ValueError):  # It branches on a value, or calls NumPy.
            return None
        return names


class Family(eqx.Module):
    """Makes the model from the values of a point, within a compiled program."""

    source: Any
    """`build`, or the model itself."""
    fixed: dict[str, Any]

    def __call__(self, values: dict[str, Any]) -> AbstractModel:
        if isinstance(self.source, AbstractModel):
            return self.source
        return self.source(**self.fixed, **values)

    @classmethod
    def of(cls, model: AbstractModel) -> "Family":
        """Models that differ only in their numbers share a compiled program."""
        return cls(jax.device_get(sampling.with_traced_ratios(model)), {})


def _axis(name: str, given: Any) -> np.ndarray:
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
