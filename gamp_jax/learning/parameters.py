"""The chosen leaves of a model, in coordinates that keep them within their ranges."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from gamp_jax._utils import checks
from gamp_jax._utils.numerics import with_leaves
from gamp_jax.ranges import Range, ranges, with_ordered_ends

Where = Callable[[Any], Any]


class Parameters(eqx.Module):
    model: Any
    chosen: tuple[int, ...] = eqx.field(static=True)
    """Among the model's leaves."""

    def __init__(self, model: Any, where: Where) -> None:
        checks.instance("where", where, Callable, "a function such as lambda model: model.denoiser")
        leaves, structure = jax.tree.flatten(model)
        marks = jax.tree.leaves(where(structure.unflatten(map(_Mark, range(len(leaves))))))
        found = list(ranges(model))
        self.model = model
        self.chosen = tuple(
            index
            for index in sorted({mark.index for mark in marks if isinstance(mark, _Mark)})
            if _is_number(leaves[index]) and found[index].can_move(leaves[index])
        )
        if not self.chosen:
            raise ValueError(
                "There is nothing to tune. Give the model a denoiser= that holds arrays, or pick "
                "other parts with where=. A plain function has none, and a positive parameter "
                "cannot leave exactly 0."
            )

    def start(self, dtype: Any) -> list[Array]:
        """The free coordinates of the model as it is."""
        return [found.coordinates(jnp.asarray(value, dtype)) for value, found in self._chosen()]

    def at(self, free: list[Array]) -> Any:
        """The model at these free coordinates."""
        moved = [
            found.moved(jnp.asarray(value, place.dtype), place)
            for (value, found), place in zip(self._chosen(), free, strict=True)
        ]
        return with_ordered_ends(with_leaves(self.model, self.chosen, moved))

    def on_host(self, free: list[Array]) -> Any:
        """`at`, with each leaf of the type that the user gave."""
        return jax.tree.map(
            lambda old, new: old if old is new else of_same_type(old, new),
            self.model,
            self.at(free),
        )

    def _chosen(self) -> list[tuple[Any, Range]]:
        pairs = list(zip(jax.tree.leaves(self.model), ranges(self.model), strict=True))
        return [pairs[index] for index in self.chosen]


def of_same_type(old: Any, new: Any) -> Any:
    """`new`, as the type of leaf that `old` is."""
    if isinstance(old, float):
        return float(new)
    return np.asarray(new, old.dtype) if isinstance(old, np.ndarray | np.generic) else new


class _Mark:
    def __init__(self, index: int) -> None:
        self.index = index

    def __getitem__(self, _: Any) -> Any:
        raise TypeError("where= must pick whole arrays, and not some of their entries.")


def _is_number(leaf: Any) -> bool:
    return eqx.is_inexact_array(leaf) or isinstance(leaf, float)
