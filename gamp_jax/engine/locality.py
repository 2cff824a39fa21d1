"""How a user's function treats the rows of a vertex, read from what it traces to."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from gamp_jax._utils.jaxprs import all_equations
from gamp_jax.engine.vertex import At, Rows, Vertex

_MIXING = ("sort", "cum", "rev", "fft", "conv_", "reduce_window", "gather", "scatter", "dynamic")
_MIXING += ("pad", "iota", "scan", "pure_callback", "io_callback", "ffi_call", "pallas_call")
"""The primitives whose names start so can mix rows, or tell them apart, and keep their number."""


def is_entrywise(function: Callable[[At], Any], at: At) -> bool:
    """Say whether `function` provably treats each row alone, and alike for any number of rows.

    It is traced for the rows of `at` and for twice as many. The two programs must differ only in
    the first axes of their arrays, and no operation may remove that axis or work along it.
    """
    rows = at.rows.count

    def doubled(x: Any) -> Any:
        return jnp.concatenate([x, x]) if jnp.shape(x)[:1] == (rows,) else x

    at = replace(at, rows=Rows(rows))
    short = jax.make_jaxpr(function)(at).jaxpr
    try:
        long = jax.make_jaxpr(function)(replace(jax.tree.map(doubled, at), rows=Rows(2 * rows)))
    except Exception:  # A user's function refuses another length in whatever way it likes.
        return False
    first, second = list(all_equations(short)), list(all_equations(long.jaxpr))
    return len(first) == len(second) and all(
        _keeps_rows_apart(*pair, rows) for pair in zip(first, second, strict=True)
    )


def ignores_weights(function: Callable[[dict[Vertex, At]], Any], view: dict[Vertex, At]) -> bool:
    """Say whether `function` reduces the rows of some array without the weights of those rows."""
    counts = {at.rows.count for at in view.values()}

    def with_weights(weights: dict[Vertex, Any]) -> Any:
        return function(
            {v: replace(at, rows=replace(at.rows, weights=weights[v])) for v, at in view.items()}
        )

    def has_rows(variables: Any) -> bool:
        return any(counts.intersection(variable.aval.shape) for variable in variables)

    ones = {
        v: jnp.ones(at.rows.count, next(iter(at.change.values())).dtype) for v, at in view.items()
    }
    jaxpr = jax.make_jaxpr(with_weights)(ones).jaxpr
    weighted = set(map(id, jaxpr.invars))
    for equation in jaxpr.eqns:
        with_rows = [variable for variable in equation.invars if has_rows([variable])]
        if weighted.intersection(map(id, with_rows)):
            weighted.update(map(id, equation.outvars))
        elif with_rows and not has_rows(equation.outvars):
            return True
    return False


def _keeps_rows_apart(short: Any, long: Any, rows: int) -> bool:
    """Say whether an operation, traced for `rows` and for twice as many, treats each row alone."""
    if short.primitive is not long.primitive or len(short.invars) != len(long.invars):
        return False
    has_rows = []
    for a, b in zip([*short.invars, *short.outvars], [*long.invars, *long.outvars], strict=True):
        has_rows.append(a.aval.shape != b.aval.shape)
        if has_rows[-1] and (a.aval.shape[0] != rows or a.aval.shape[1:] != b.aval.shape[1:]):
            return False
        if isinstance(a, core.Literal) and not np.array_equal(a.val, b.val, equal_nan=True):
            return False
    keeps_axis = any(has_rows[len(short.invars) :])
    return not any(has_rows) or (keeps_axis and not short.primitive.name.startswith(_MIXING))
