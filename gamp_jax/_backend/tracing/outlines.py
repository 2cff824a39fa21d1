"""A pytree split into its arrays and a hashable outline of all the rest."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, PyTree

Leaf = TypeVar("Leaf")


class Slot(NamedTuple):
    """A `Slot` stands for an array in an outline, and keeps all of it but its entries."""

    shape: tuple[int, ...]
    dtype: np.dtype
    weak_type: bool

    def abstract(self) -> jax.ShapeDtypeStruct:
        """Return the abstract array with which JAX can trace in place of this slot."""
        return jax.ShapeDtypeStruct(self.shape, self.dtype, weak_type=self.weak_type)


@jax.tree_util.register_static
@dataclass(frozen=True)
class Outline:
    """An `Outline` is a pytree with a `Slot` for each array.

    Trees with equal outlines can share a compiled program.
    """

    structure: Any
    """This is JAX's `PyTreeDef`, which JAX does not export as a type."""
    leaves: tuple[object, ...]
    types: tuple[type, ...]
    """The leaves' types are compared too, since Python takes 1, 1.0 and True for equal."""

    @classmethod
    def of(cls, leaves: Iterable[PyTree], structure: Any) -> tuple["Outline", list[Array]]:
        """Return the outline of a flattened tree, and the tree's arrays."""
        kept, arrays = [], []
        for leaf in leaves:
            if eqx.is_array(leaf):
                arrays.append(renewed(leaf))
                kind = jax.typeof(leaf)
                leaf = Slot(kind.shape, kind.dtype, kind.weak_type)
            kept.append(leaf)
        return cls(structure, tuple(kept), tuple(map(type, kept))), arrays

    def filled(self, arrays: Iterable[object]) -> PyTree:
        """Return the tree with `arrays` in its slots."""
        given = iter(arrays)
        return self.structure.unflatten(next(given) if type(x) is Slot else x for x in self.leaves)

    def slots(self) -> list[Slot]:
        """Return the slots, in the order of the tree's arrays."""
        return [leaf for leaf in self.leaves if type(leaf) is Slot]


def split(tree: PyTree) -> tuple[Outline, list[Array]]:
    """Return the outline of `tree`, and its arrays."""
    return Outline.of(*jax.tree.flatten(tree))


def renewed(array: Leaf) -> Leaf:
    """Return a new view of a NumPy array, and any other array as it is.

    JAX 0.10 and 0.11 remember what they once converted a NumPy array to, and use that for the same
    object even after its entries or the 64-bit mode have changed.
    """
    return array.view() if type(array) is np.ndarray else array
