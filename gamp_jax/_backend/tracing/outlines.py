"""A pytree split into its arrays and a hashable outline of all the rest."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np


class Slot(NamedTuple):
    """The place of an array in an outline."""

    shape: tuple[int, ...]
    dtype: Any
    weak_type: bool

    def abstract(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.shape, self.dtype, weak_type=self.weak_type)


@jax.tree_util.register_static
@dataclass(frozen=True)
class Outline:
    """A pytree with a `Slot` for each array. Trees with equal outlines can share a program."""

    structure: Any
    leaves: tuple[Any, ...]
    types: tuple[type, ...]
    """The type of each leaf, since Python takes 1, 1.0 and True for equal."""

    @classmethod
    def of(cls, leaves: Iterable[Any], structure: Any) -> tuple["Outline", list[Any]]:
        """Return the outline of a flattened tree, and the tree's arrays."""
        kept, arrays = [], []
        for leaf in leaves:
            if eqx.is_array(leaf):
                arrays.append(renewed(leaf))
                kind = jax.typeof(leaf)
                leaf = Slot(kind.shape, kind.dtype, kind.weak_type)
            kept.append(leaf)
        return cls(structure, tuple(kept), tuple(map(type, kept))), arrays

    def filled(self, arrays: Iterable[Any]) -> Any:
        """Return the tree with `arrays` in its slots."""
        given = iter(arrays)
        return self.structure.unflatten(next(given) if type(x) is Slot else x for x in self.leaves)

    def slots(self) -> list[Slot]:
        return [leaf for leaf in self.leaves if type(leaf) is Slot]


def split(tree: Any) -> tuple[Outline, list[Any]]:
    """Return the outline of `tree`, and its arrays."""
    return Outline.of(*jax.tree.flatten(tree))


def renewed(array: Any) -> Any:
    """Return a new view of a NumPy array, and any other array as it is.

    JAX 0.10 and 0.11 remember what they once converted a NumPy array to, and use that for the same
    object even after its entries or the 64-bit mode have changed.
    """
    return array.view() if type(array) is np.ndarray else array
