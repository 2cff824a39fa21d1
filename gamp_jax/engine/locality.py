"""These functions read from a jaxpr how a user's function treats the rows of a vertex."""

from collections.abc import Callable, Iterable
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jaxtyping import Array, PyTree

from gamp_jax._utils.jaxprs import all_equations
from gamp_jax.engine.vertex import At, Rows, Vertex

_MIXING = ("sort", "cum", "rev", "fft", "conv_", "reduce_window", "gather", "scatter", "dynamic")
_MIXING += ("pad", "iota", "scan", "pure_callback", "io_callback", "ffi_call", "pallas_call")
"""The primitives whose names start so can mix rows, or tell them apart, and keep their number."""


def is_entrywise(function: Callable[[At], PyTree], at: At) -> bool:
    """Say whether `function` provably treats each row alone, and alike for any number of rows.

    It is traced for the rows of `at` and for twice as many. The two programs must differ only in
    the first axes of their arrays, and no operation may remove that axis or work along it.
    """
    rows = at.rows.count

    def doubled(x: Array) -> Array:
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


def ignores_weights(function: Callable[[dict[Vertex, At]], PyTree], view: dict[Vertex, At]) -> bool:
    """Say whether `function` reduces the rows of some array without the weights of those rows."""
    counts = {at.rows.count for at in view.values()}

    def with_weights(weights: dict[Vertex, Array]) -> PyTree:
        return function(
            {v: replace(at, rows=replace(at.rows, weights=weights[v])) for v, at in view.items()}
        )

    def has_rows(variables: Iterable[core.Var | core.Literal]) -> bool:
        return any(counts.intersection(_shape(variable)) for variable in variables)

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


def _keeps_rows_apart(short: core.JaxprEqn, long: core.JaxprEqn, rows: int) -> bool:
    """Say whether an operation, traced for `rows` and for twice as many, treats each row alone."""
    if short.primitive is not long.primitive or len(short.invars) != len(long.invars):
        return False
    has_rows = []
    for a, b in zip([*short.invars, *short.outvars], [*long.invars, *long.outvars], strict=True):
        has_rows.append(_shape(a) != _shape(b))
        if has_rows[-1] and (_shape(a)[0] != rows or _shape(a)[1:] != _shape(b)[1:]):
            return False
        if isinstance(a, core.Literal) and not (
            isinstance(b, core.Literal) and np.array_equal(a.val, b.val, equal_nan=True)
        ):
            return False
    keeps_axis = any(has_rows[len(short.invars) :])
    return not any(has_rows) or (keeps_axis and not short.primitive.name.startswith(_MIXING))


def _shape(variable: core.Var | core.Literal) -> tuple[int, ...]:
    """Return the shape of the array for which a variable of a jaxpr stands."""
    return getattr(variable.aval, "shape", ())
