"""Array helpers that every layer shares."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool

Tree = TypeVar("Tree")


def contract(left: Array, right: Array, axes: Any = 1) -> Array:
    """`tensordot` at full precision: a GPU's default rounds float32 to 10 bits."""
    return jnp.tensordot(left, right, axes, precision="highest")


def divide(numerator: ArrayLike, denominator: ArrayLike) -> Array:
    """The quotient, or 0 where the denominator is 0, with finite gradients. NaN passes through."""
    vanishes = jnp.equal(denominator, 0)
    numerator = float(numerator) if isinstance(numerator, int) else numerator
    return jnp.where(vanishes, 0, _quotient(numerator, jnp.where(vanishes, 1, denominator)))


@jax.custom_jvp
def _quotient(numerator: Any, denominator: Array) -> Array:
    """JAX's own derivative squares the denominator, which underflows at 1e-20."""
    return numerator / denominator


_quotient.defjvps(
    lambda tangent, quotient, _, denominator: jnp.broadcast_to(
        tangent / denominator, quotient.shape
    ),
    lambda tangent, quotient, _, denominator: -quotient * tangent / denominator,
)


def safe_sqrt(value: ArrayLike) -> Array:
    """The square root, or 0 at and below 0, with finite gradients. NaN passes through."""
    vanishes = jnp.less_equal(value, 0)
    return jnp.where(vanishes, 0, jnp.sqrt(jnp.where(vanishes, 1, value)))


@jax.custom_jvp
def matrix_root(matrix: Array) -> Array:
    """Of a positive semi-definite matrix. Its derivative allows equal eigenvalues."""
    values, vectors = jnp.linalg.eigh(matrix)
    return contract(vectors * safe_sqrt(values)[None], vectors.T)


@matrix_root.defjvp
def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    values, vectors = jnp.linalg.eigh(primals[0])
    turned = contract(contract(vectors.T, tangents[0]), vectors)
    turned *= divide(1, safe_sqrt(values)[None] + safe_sqrt(values)[:, None])
    return matrix_root(*primals), contract(contract(vectors, turned), vectors.T)


def squared(values: Array) -> Array:
    """|values|², which for complex values is real."""
    return values.real**2 + values.imag**2 if jnp.iscomplexobj(values) else values**2


def norm(values: Array) -> Array:
    """Euclidean, over all entries."""
    return safe_sqrt(contract(jnp.conj(values), values, values.ndim).real)


def or_one(scale: Array) -> Array:
    """For data or a matrix of zeros, which have no scale."""
    return jnp.where(scale > 0, scale, 1)


def by_row(values: Array, like: Array) -> Array:
    """One value a row, ready to broadcast against the columns of `like`."""
    return values.reshape((-1,) + (1,) * (like.ndim - 1))


def derivative_of_sum(function: Callable[[Array], Array], x: Array) -> Array:
    """The direction of steepest ascent, also for complex `x`."""
    return jnp.conj(jax.grad(lambda x: function(x).sum())(x))


def complex_of(dtype: Any) -> Any:
    return np.result_type(dtype, np.complex64)


def cast(tree: Tree, dtype: Any, xp: Any = jnp) -> Tree:
    """Give every floating array in `tree` the precision of the real `dtype`."""

    def convert(x: Any) -> Any:
        if not eqx.is_inexact_array(x):
            return x
        return xp.asarray(x, complex_of(dtype) if jnp.iscomplexobj(x) else dtype)

    return jax.tree.map(convert, tree)


def held(tree: Tree) -> Tree:
    """Return `tree` with no gradient through its arrays. Its other leaves may be anything."""
    return jax.tree.map(lambda x: jax.lax.stop_gradient(x) if isinstance(x, jax.Array) else x, tree)


def widest_dtype(tree: Any) -> Any:
    """The real dtype of the most precise floating array in `tree`; float64 if there is none."""
    dtypes = [jnp.finfo(x.dtype).dtype for x in jax.tree.leaves(tree) if eqx.is_inexact_array(x)]
    return max(dtypes, key=lambda dtype: dtype.itemsize, default=np.dtype(float))


def working_dtype(tree: Any) -> Any:
    """`widest_dtype`, as far as JAX has it enabled."""
    return jax.dtypes.canonicalize_dtype(widest_dtype(tree))


def with_leaves(tree: Any, places: Iterable[int], values: Iterable[Any]) -> Any:
    """`tree`, with `values` at these `places` among its leaves."""
    leaves, structure = jax.tree.flatten(tree)
    new = dict(zip(places, values, strict=True))
    return structure.unflatten(new.get(place, leaf) for place, leaf in enumerate(leaves))


def select(condition: Bool[Array, ""], new: Tree, old: Tree) -> Tree:
    return jax.tree.map(lambda a, b: a if a is b else jax.lax.select(condition, a, b), new, old)


@jax.custom_batching.custom_vmap
def any_in_batch(condition: Bool[Array, ""]) -> Bool[Array, ""]:
    """`condition`, reduced by `any` over every enclosing `vmap`.

    `lax.cond` on a batched predicate runs both branches; on this one it can still skip work.
    """
    return condition


@any_in_batch.def_vmap
def _(axis_size: int, in_batched: Any, condition: Array) -> tuple[Array, bool]:
    return any_in_batch(jnp.any(condition)), False


@jax.custom_batching.custom_vmap
def only_in_batch(condition: Bool[Array, ""]) -> Bool[Array, ""]:
    """`condition` under a `vmap`, and otherwise a constant False that compiles to nothing."""
    return jnp.array(False)


@only_in_batch.def_vmap
def _(axis_size: int, in_batched: Any, condition: Array) -> tuple[Array, bool]:
    return condition, in_batched[0]


def times_rows(vectors: Array, matrices: Array) -> Array:
    """Each row of `vectors` times one q×q matrix, or times its own: [q, q] or [rows, q, q]."""
    if matrices.ndim == 2:
        return contract(vectors, matrices)
    return jnp.sum(vectors[:, :, None] * matrices, axis=1)


def solve_rows(matrices: Array, vectors: Array) -> Array:
    """Divide each row by a positive definite matrix, shared or its own, as in `times_rows`."""
    if matrices.ndim == 2:
        return contract(vectors, jnp.linalg.inv(matrices))
    # Gauss-Jordan over all rows at once, which is far quicker than a LAPACK call for each.
    system, right = jnp.moveaxis(matrices, 0, 2), vectors.T
    for pivot in range(len(system)):
        is_pivot, scale = (np.arange(len(system)) == pivot)[:, None], 1 / system[pivot, pivot][None]
        multiples = jnp.where(is_pivot, 0, system[:, pivot] * scale)
        right = right - multiples * right[pivot][None]
        system = system - multiples[:, None] * system[pivot][None]
    return right.T / jnp.diagonal(system)


def add_to_diagonal(matrices: Array, value: ArrayLike) -> Array:
    identity = jnp.eye(matrices.shape[-1], dtype=matrices.dtype)
    return matrices + value * identity.reshape((1,) * (matrices.ndim - 2) + identity.shape)


def invertible(covariances: Array) -> Array:
    """Add to each q×q covariance along the directions in which it is too small to be inverted.

    Every eigenvalue of its correlation matrix becomes at least √ε, for the precision's ε. That
    balances the bias against the rounding error that the inverse magnifies. Units play no part.
    """
    fixed = jax.lax.stop_gradient(covariances)
    scale = jnp.sqrt(or_one(jnp.diagonal(fixed, axis1=-2, axis2=-1)))
    values, vectors = jnp.linalg.eigh(fixed / scale[..., None] / scale[..., None, :])
    shortfall = jnp.maximum(jnp.finfo(fixed.dtype).eps ** 0.5 - values, 0)
    added = scale[..., None] * vectors * jnp.sqrt(shortfall)[..., None, :]
    return covariances + jnp.matmul(added, added.mT, precision="highest")


def last_axis(value: ArrayLike, like: Array) -> Array:
    """`value`, a scalar or one for each row, ready to broadcast against `like`: [rows, nodes]."""
    value = jnp.asarray(value, like.dtype)
    return value[..., None] if value.ndim else value
