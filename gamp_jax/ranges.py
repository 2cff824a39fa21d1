"""The values that a parameter may take, declared by annotating its field.

Tuning keeps within these ranges, and so do finite differences. A field with no range may hold
any real number.
"""

import dataclasses
import re
from collections.abc import Iterator
from typing import Annotated, Literal, NamedTuple, TypeVar, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, PyTree

Tree = TypeVar("Tree")
Kind = Literal[
    "real", "location", "positive", "fraction", "probabilities", "increasing", "constant"
]


class Range(NamedTuple):
    """A `Range` says which values one parameter may take, and how to move it among them."""

    kind: Kind = "real"
    owner: object = None
    """This is the Module of which the parameter is a field."""

    def unit(self, value: Array) -> Array:
        """Return a typical size for a change of an unbounded `value`, or 1 if there is none.

        That is its largest magnitude, plus for a location its owner's standard deviation.
        """
        size = jnp.abs(value).max()
        for name in ("variance", "variances") if self.kind == "location" else ():
            if (variance := getattr(self.owner, name, None)) is not None:
                size += jnp.sqrt(jnp.asarray(variance, size.dtype).max())
        return jnp.where(size > 0, size, 1)

    def can_move(self, value: Array | np.ndarray | float) -> bool:
        """Return whether tuning could change any entry of the concrete `value`.

        A constant cannot change, nor can an entry that is at an end of its range.
        """
        if self.kind == "fraction":
            return bool(np.any((value > 0) & (value < 1)))
        return self.kind != "constant" and (self.kind != "positive" or bool(np.any(value)))

    def room(self, value: Array) -> tuple[Array, Array]:
        """Return how far each entry may move down, and up, before it leaves the range."""
        below = above = jnp.full_like(value, jnp.inf)
        if self.kind == "increasing" and value.ndim:
            return jnp.diff(value, prepend=-jnp.inf), jnp.diff(value, append=jnp.inf)
        if self.kind in ("positive", "fraction", "probabilities"):
            below = value
        return below, 1 - value if self.kind == "fraction" else above

    def scale(self, value: Array) -> Array:
        """Return a first guess, for each entry, at the size of a change that matters."""
        room = jnp.minimum(*self.room(value))
        size = jnp.abs(value) if self.kind in ("real", "constant") else self.unit(value)
        size = jnp.where(jnp.isfinite(room), room, size)
        return jnp.where(size > 0, size, 1)

    def coordinates(self, value: Array) -> Array:
        """Return the free coordinates, which are unbounded, that `moved` maps back to `value`."""
        return value if self.kind == "real" else jnp.zeros_like(value)

    def moved(self, value: Array, free: Array) -> Array:
        """Return the parameter at the `free` coordinates, given the `value` at which it began.

        The result is within the range for any coordinates: a positive one is value·exp(free).
        """
        if self.kind == "real":
            return free
        if self.kind == "location":
            return value + self.unit(value) * free
        grown = value * jnp.exp(free)
        if self.kind == "fraction":
            return grown / (1 - value + grown)
        if self.kind == "probabilities":
            return grown / grown.sum()
        if self.kind == "increasing":
            first = value[:1] + self.unit(value) * free[:1]
            return jnp.cumsum(jnp.concatenate([first, jnp.diff(value) * jnp.exp(free[1:])]))
        return grown


Location = Annotated[Array, Range("location")]
"""A `Location` is any real number, in the units of its factor's variable."""
Positive = Annotated[Array, Range("positive")]
"""A `Positive` parameter is above 0. An entry that is exactly 0 stays there."""
Ratio = Annotated[ArrayLike, Range("positive")]
"""A `Ratio` of two dimensions is above 0. It may be a Python float, since it sets shapes."""
Fraction = Annotated[Array, Range("fraction")]
"""A `Fraction` lies from 0 to 1. An entry at either end stays there."""
Probabilities = Annotated[Array, Range("probabilities")]
"""`Probabilities` are not negative, and their sum is 1."""
Increasing = Annotated[Array, Range("increasing")]
"""An `Increasing` vector has each entry above the one before it."""
Constant = Annotated[Array, Range("constant")]
"""A `Constant` is not a parameter, so tuning leaves it alone."""


def ranges(tree: PyTree, found: Range = Range()) -> Iterator[Range]:  # noqa: B008
    """Yield the declared range of each leaf of `tree`, in the order of its leaves.

    `found` is the range of the field that holds `tree`, which passes to the leaves of a container.
    """
    if jax.tree_util.all_leaves([tree]):
        yield found
        return
    fields = dataclasses.fields(tree) if dataclasses.is_dataclass(tree) else ()
    kinds: dict[str, Kind | None] = {field.name: _declared(field.type) for field in fields}
    for path, child in jax.tree.leaves_with_path(tree, lambda node: node is not tree):
        kind = kinds.get(getattr(path[0], "name", ""))
        yield from ranges(child, Range(kind, tree) if kind else Range() if fields else found)


def _declared(annotation: object) -> Kind | None:
    """Return the kind of range in a field's annotation, or None if it declares none.

    The annotation may be like `Positive`, `Positive | None` or `tuple[Positive, ...]`.
    """
    if isinstance(annotation, str):  # Under `from __future__ import annotations`.
        found = re.search(
            r"\b(Location|Positive|Fraction|Probabilities|Increasing|Constant)\b", annotation
        )
        return cast(Kind, found[1].lower()) if found else None
    for mark in getattr(annotation, "__metadata__", ()):
        if isinstance(mark, Range):
            return mark.kind
    for inner in getattr(annotation, "__args__", ()):
        if kind := _declared(inner):
            return kind
    return None


def with_ordered_ends(tree: Tree) -> Tree:
    """Return `tree` with `low` below `high` in each Module that declares both as `Location`."""

    def has_ends(node: object) -> bool:
        fields = dataclasses.fields(node) if dataclasses.is_dataclass(node) else ()
        return {"low", "high"} <= {f.name for f in fields if _declared(f.type) == "location"}

    def order(node: PyTree) -> PyTree:
        if not has_ends(node):
            return node
        ends = jnp.minimum(node.low, node.high), jnp.maximum(node.low, node.high)
        return eqx.tree_at(lambda n: (n.low, n.high), node, ends)

    return jax.tree.map(order, tree, is_leaf=has_ends)
