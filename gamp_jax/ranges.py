"""The values that a parameter may take, declared by annotating its field.

Tuning keeps within these ranges, and so do finite differences. A field with no range may hold
any real number.
"""

import dataclasses
import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

Kind = Literal[
    "real", "location", "positive", "fraction", "probabilities", "increasing", "constant"
]


class Range(NamedTuple):
    kind: Kind = "real"
    owner: Any = None
    """The Module whose field it is."""

    def unit(self, value: Array) -> Array:
        """A typical size for a change of `value`, if it is any real number."""
        size = jnp.abs(value).max()
        for name in ("variance", "variances") if self.kind == "location" else ():
            if (variance := getattr(self.owner, name, None)) is not None:
                size += jnp.sqrt(jnp.asarray(variance, size.dtype).max())
        return jnp.where(size > 0, size, 1)

    def can_move(self, value: Any) -> bool:
        if self.kind == "fraction":
            return bool(np.any((value > 0) & (value < 1)))
        return self.kind != "constant" and (self.kind != "positive" or bool(np.any(value)))

    def room(self, value: Array) -> tuple[Array, Array]:
        """How far each entry may move down, and up, before it leaves the range."""
        below = above = jnp.full_like(value, jnp.inf)
        if self.kind == "increasing" and value.ndim:
            return jnp.diff(value, prepend=-jnp.inf), jnp.diff(value, append=jnp.inf)
        if self.kind in ("positive", "fraction", "probabilities"):
            below = value
        return below, 1 - value if self.kind == "fraction" else above

    def scale(self, value: Array) -> Array:
        """A first guess, for each entry, at the size of a change that matters."""
        room = jnp.minimum(*self.room(value))
        size = jnp.abs(value) if self.kind in ("real", "constant") else self.unit(value)
        size = jnp.where(jnp.isfinite(room), room, size)
        return jnp.where(size > 0, size, 1)

    def coordinates(self, value: Array) -> Array:
        """Where `value` lies in free coordinates, which are unbounded."""
        return value if self.kind == "real" else jnp.zeros_like(value)

    def moved(self, value: Array, free: Array) -> Array:
        """The parameter at these free coordinates, if it began at `value`."""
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
"""Any real number, in the units of its factor's variable."""
Positive = Annotated[Array, Range("positive")]
"""Above 0. An entry that is exactly 0 stays there."""
Ratio = Annotated[ArrayLike, Range("positive")]
"""Of dimensions. It may be a Python float, since it sets shapes."""
Fraction = Annotated[Array, Range("fraction")]
"""From 0 to 1. An entry at either end stays there."""
Probabilities = Annotated[Array, Range("probabilities")]
Increasing = Annotated[Array, Range("increasing")]
Constant = Annotated[Array, Range("constant")]
"""Not a parameter: tuning leaves it alone."""


def ranges(tree: Any, found: Range = Range()) -> Iterator[Range]:  # noqa: B008
    """The range of each leaf of `tree`."""
    if jax.tree_util.all_leaves([tree]):
        yield found
        return
    fields = dataclasses.fields(tree) if dataclasses.is_dataclass(tree) else ()
    kinds = {field.name: _declared(field.type) for field in fields}
    for path, child in jax.tree.leaves_with_path(tree, lambda node: node is not tree):
        kind = kinds.get(getattr(path[0], "name", ""))
        yield from ranges(child, Range(kind, tree) if kind else Range() if fields else found)


def _declared(annotation: Any) -> Any:
    """The kind within `Positive`, `Positive | None` or `tuple[Positive, ...]`."""
    if isinstance(annotation, str):  # Under `from __future__ import annotations`.
        found = re.search(
            r"\b(Location|Positive|Fraction|Probabilities|Increasing|Constant)\b", annotation
        )
        return found and found[1].lower()
    for mark in getattr(annotation, "__metadata__", ()):
        if isinstance(mark, Range):
            return mark.kind
    return next(filter(None, map(_declared, getattr(annotation, "__args__", ()))), None)


def with_ordered_ends(tree: Any) -> Any:
    """`tree`, with `low` below `high` in each Module that declares both as `Location`."""

    def has_ends(node: Any) -> bool:
        fields = dataclasses.fields(node) if dataclasses.is_dataclass(node) else ()
        return {"low", "high"} <= {f.name for f in fields if _declared(f.type) == "location"}

    def order(node: Any) -> Any:
        if not has_ends(node):
            return node
        ends = jnp.minimum(node.low, node.high), jnp.maximum(node.low, node.high)
        return eqx.tree_at(lambda n: (n.low, n.high), node, ends)

    return jax.tree.map(order, tree, is_leaf=has_ends)
