"""The values that a parameter may take, declared by annotating its field.

Tuning keeps within these ranges, and finite differences take their steps from them. A field with
no range may hold any real number.
"""

import dataclasses
from collections.abc import Iterator
from typing import Annotated, Any, Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

Kind = Literal[
    "real", "location", "positive", "fraction", "probabilities", "increasing", "constant"
]

Location = Annotated[Array, "location"]
"""Any real number, in the units of its factor's variable."""
Positive = Annotated[Array, "positive"]
"""Above 0. An entry that is exactly 0 stays there."""
Ratio = Annotated[ArrayLike, "positive"]
"""Of dimensions. It may be a Python float, since it sets shapes."""
Fraction = Annotated[Array, "fraction"]
"""From 0 to 1. An entry at either end stays there."""
Probabilities = Annotated[Array, "probabilities"]
Increasing = Annotated[Array, "increasing"]
Constant = Annotated[Array, "constant"]
"""Not a parameter: tuning leaves it alone."""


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
    if marks := getattr(annotation, "__metadata__", None):
        return marks[0]
    return next(filter(None, map(_declared, getattr(annotation, "__args__", ()))), None)


def with_ordered_ends(tree: Any) -> Any:
    """`tree`, with `low` below `high` in each Module that has both."""

    def has_ends(node: Any) -> bool:
        return dataclasses.is_dataclass(node) and hasattr(node, "low") and hasattr(node, "high")

    def order(node: Any) -> Any:
        if not has_ends(node):
            return node
        ends = jnp.minimum(node.low, node.high), jnp.maximum(node.low, node.high)
        return eqx.tree_at(lambda n: (n.low, n.high), node, ends)

    return jax.tree.map(order, tree, is_leaf=has_ends)
