"""This module gives a model's chosen parameters coordinates that keep them within their ranges."""

from collections.abc import Callable
from typing import Any, NoReturn

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, PyTree

from gamp_jax._utils import checks
from gamp_jax._utils.numerics import with_leaves
from gamp_jax.ranges import Range, ranges, with_ordered_ends

Where = Callable[[Any], PyTree]
"""A `Where` picks parts of a model, as `lambda m: m.prior.rho` does."""


class Parameters(eqx.Module):
    """`Parameters` hold a model, and the leaves of it that `where` picks and that can move.

    Each such leaf has "free coordinates", which may take any real value, such as the logarithm of a
    variance. The annotation of its field, from `gamp_jax.ranges`, says which they are.
    """

    model: PyTree
    chosen: tuple[int, ...] = eqx.field(static=True)
    """The parameters have these indices among the model's leaves."""

    def __init__(self, model: PyTree, where: Where) -> None:
        checks.instance("where", where, Callable, "a function such as lambda model: model.denoiser")
        leaves, structure = jax.tree.flatten(model)
        picked = jax.tree.leaves(where(structure.unflatten(map(_LeafIndex, range(len(leaves))))))
        found = list(ranges(model))
        self.model = model
        self.chosen = tuple(
            index
            for index in sorted({leaf.index for leaf in picked if isinstance(leaf, _LeafIndex)})
            if _is_number(leaves[index]) and found[index].can_move(leaves[index])
        )
        if not self.chosen:
            raise ValueError(
                "There is nothing to tune. Give the model a denoiser= that holds arrays, or pick "
                "other parts with where=. A plain function has none, and a positive parameter "
                "cannot leave exactly 0."
            )

    def start(self, dtype: DTypeLike) -> list[Array]:
        """Return the free coordinates of the model as it is: one array for each chosen leaf."""
        return [found.coordinates(jnp.asarray(value, dtype)) for value, found in self._chosen()]

    def at(self, free: list[Array]) -> PyTree:
        """Return the model with its chosen leaves moved to these free coordinates."""
        moved = [
            found.moved(jnp.asarray(value, place.dtype), place)
            for (value, found), place in zip(self._chosen(), free, strict=True)
        ]
        return with_ordered_ends(with_leaves(self.model, self.chosen, moved))

    def on_host(self, free: list[Array]) -> PyTree:
        """Return the model at these free coordinates, with each leaf of the type that the user
        gave.
        """
        return jax.tree.map(
            lambda old, new: old if old is new else of_same_type(old, new),
            self.model,
            self.at(free),
        )

    def _chosen(self) -> list[tuple[ArrayLike, Range]]:
        """Return the value and the range of each chosen leaf."""
        pairs = list(zip(jax.tree.leaves(self.model), ranges(self.model), strict=True))
        return [pairs[index] for index in self.chosen]


def of_same_type(old: object, new: Array) -> ArrayLike:
    """Return `new` as a Python float or a NumPy array if `old` is one, and otherwise as it is."""
    if isinstance(old, float):
        return float(new)
    return np.asarray(new, old.dtype) if isinstance(old, np.ndarray | np.generic) else new


class _LeafIndex:
    """A `_LeafIndex` stands in for one leaf of a model, to show whether `where` picks that leaf."""

    def __init__(self, index: int) -> None:
        self.index = index

    def __getitem__(self, _: object) -> NoReturn:
        raise TypeError("where= must pick whole arrays, and not some of their entries.")


def _is_number(leaf: object) -> bool:
    """Return whether a leaf is a float or an array of floats, so that it can have a gradient."""
    return eqx.is_inexact_array(leaf) or isinstance(leaf, float)
