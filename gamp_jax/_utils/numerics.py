"""Array helpers that every layer shares."""

from collections.abc import Callable, Iterable, Sequence
from types import ModuleType
from typing import TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Bool, PyTree

Tree = TypeVar("Tree")
Axes = int | Sequence[int] | Sequence[Sequence[int]]


def contract(left: Array, right: Array, axes: Axes = 1) -> Array:
    """Return `tensordot(left, right, axes)` at full precision: by default, a matrix product.

    JAX's own default would let a GPU round float32 to 10 bits.
    """
    return jnp.tensordot(left, right, axes, precision="highest")


def divide(numerator: ArrayLike, denominator: ArrayLike) -> Array:
    """Return the quotient, or 0 where the denominator is 0.

    The gradients are finite there too. NaN passes through.
    """
    vanishes = jnp.equal(denominator, 0)
    numerator = float(numerator) if isinstance(numerator, int) else numerator
    return jnp.where(vanishes, 0, _quotient(numerator, jnp.where(vanishes, 1, denominator)))


@jax.custom_jvp
def _quotient(numerator: ArrayLike, denominator: Array) -> Array:
    """Return numerator/denominator, with a derivative that does not square the denominator.

    JAX's own derivative does, and so underflows in float32 at a denominator of 1e-20.
    """
    return numerator / denominator  # pyright: ignore[reportReturnType]


_quotient.defjvps(
    lambda tangent, quotient, _, denominator: jnp.broadcast_to(
        tangent / denominator, quotient.shape
    ),
    lambda tangent, quotient, _, denominator: -quotient * tangent / denominator,
)


def safe_sqrt(value: ArrayLike) -> Array:
    """Return the square root, or 0 at and below 0, with finite gradients. NaN passes through."""
    vanishes = jnp.less_equal(value, 0)
    return jnp.where(vanishes, 0, jnp.sqrt(jnp.where(vanishes, 1, value)))


@jax.custom_jvp
def matrix_root(matrix: Array) -> Array:
    """Return the symmetric square root of a positive semi-definite matrix.

    Unlike that of `eigh`, its derivative is finite where eigenvalues are equal.
    """
    values, vectors = jnp.linalg.eigh(matrix)
    return contract(vectors * safe_sqrt(values)[None], vectors.T)


@matrix_root.defjvp
def _matrix_root_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """Return the root R and its tangent, which solves R dR + dR R = dM in M's eigenbasis."""
    values, vectors = jnp.linalg.eigh(primals[0])
    turned = contract(contract(vectors.T, tangents[0]), vectors)
    turned *= divide(1, safe_sqrt(values)[None] + safe_sqrt(values)[:, None])
    return matrix_root(*primals), contract(contract(vectors, turned), vectors.T)


def squared(values: Array) -> Array:
    """Return |values|² entry by entry, which is real for complex values too."""
    return values.real**2 + values.imag**2 if jnp.iscomplexobj(values) else values**2


def norm(values: Array) -> Array:
    """Return the Euclidean norm over all entries, with a finite gradient at 0."""
    return safe_sqrt(contract(jnp.conj(values), values, values.ndim).real)


def or_one(scale: Array) -> Array:
    """Return `scale` where it is positive and 1 elsewhere, so that it is safe to divide by."""
    return jnp.where(scale > 0, scale, 1)


def by_row(values: Array, like: Array) -> Array:
    """Reshape `values`, one for each row of `like`, to broadcast against its other axes."""
    return values.reshape((-1,) + (1,) * (like.ndim - 1))


def derivative_of_sum(function: Callable[[Array], Array], x: Array) -> Array:
    """Return the gradient of `function(x).sum()`, which is f′(x) for an entrywise function.

    For complex `x` it is the direction of steepest ascent, the conjugate of `jax.grad`'s result.
    """
    return jnp.conj(jax.grad(lambda x: function(x).sum())(x))


def complex_of(dtype: DTypeLike) -> np.dtype:
    """Return the complex dtype that has the precision of `dtype`."""
    return np.result_type(dtype, np.complex64)


def cast(tree: Tree, dtype: DTypeLike, xp: ModuleType = jnp) -> Tree:
    """Return `tree` with every floating array in the precision of the real `dtype`.

    Complex arrays stay complex. The arrays are made by `xp`, which is `jax.numpy` or `numpy`.
    """

    def convert(x: Array) -> Array:
        if not eqx.is_inexact_array(x):
            return x
        return xp.asarray(x, complex_of(dtype) if jnp.iscomplexobj(x) else dtype)

    return jax.tree.map(convert, tree)


def held(tree: Tree) -> Tree:
    """Return `tree` with no gradient through its arrays. Its other leaves may be anything."""
    return jax.tree.map(lambda x: jax.lax.stop_gradient(x) if isinstance(x, jax.Array) else x, tree)


def widest_dtype(tree: PyTree) -> np.dtype:
    """Return the real dtype of the most precise floating array in `tree`, or else float64."""
    dtypes = [jnp.finfo(x.dtype).dtype for x in jax.tree.leaves(tree) if eqx.is_inexact_array(x)]
    return max(dtypes, key=lambda dtype: dtype.itemsize, default=np.dtype(float))


def working_dtype(tree: PyTree) -> np.dtype:
    """Return the real dtype in which to compute with the arrays of `tree`.

    That is their widest, except that float64 becomes float32 outside JAX's 64-bit mode.
    """
    return jax.dtypes.canonicalize_dtype(widest_dtype(tree))


def with_leaves(tree: Tree, places: Iterable[int], values: Iterable[object]) -> Tree:
    """Return `tree` with `values` in place of the leaves whose indices are `places`."""
    leaves, structure = jax.tree.flatten(tree)
    new = dict(zip(places, values, strict=True))
    return structure.unflatten(new.get(place, leaf) for place, leaf in enumerate(leaves))


def select(condition: Bool[Array, ""], new: Tree, old: Tree) -> Tree:
    """Return the pytree `new` if `condition` holds and `old` otherwise, chosen leaf by leaf."""
    return jax.tree.map(lambda a, b: a if a is b else jax.lax.select(condition, a, b), new, old)


@jax.custom_batching.custom_vmap
def any_in_batch(condition: Bool[Array, ""]) -> Bool[Array, ""]:
    """Return whether `condition` holds for any member of the enclosing `vmap`s.

    Outside a `vmap` that is `condition` itself. `lax.cond` on a batched predicate runs both
    branches, whereas on this one it can still skip work.
    """
    return condition


@any_in_batch.def_vmap
def _reduce_over_batch(
    axis_size: int, in_batched: list[bool], condition: Array
) -> tuple[Array, bool]:
    """Return one unbatched answer for the whole batch."""
    return any_in_batch(jnp.any(condition)), False


@jax.custom_batching.custom_vmap
def only_in_batch(condition: Bool[Array, ""]) -> Bool[Array, ""]:
    """Return `condition` under a `vmap`, and elsewhere a False that compiles to nothing."""
    return jnp.array(False)


@only_in_batch.def_vmap
def _keep_in_batch(axis_size: int, in_batched: list[bool], condition: Array) -> tuple[Array, bool]:
    """Return `condition` as it is, batched or not."""
    return condition, in_batched[0]


def times_rows(vectors: Array, matrices: Array) -> Array:
    """Multiply each row of `vectors` by a q×q matrix.

    `matrices` is [q, q] if all rows share one, and [rows, q, q] if each has its own.
    """
    if matrices.ndim == 2:
        return contract(vectors, matrices)
    return jnp.sum(vectors[:, :, None] * matrices, axis=1)


def solve_rows(matrices: Array, vectors: Array) -> Array:
    """Multiply each row of `vectors` by the inverse of a positive definite q×q matrix.

    `matrices` is [q, q] if all rows share one, and [rows, q, q] if each has its own.
    """
    if matrices.ndim == 2:
        return contract(vectors, jnp.linalg.inv(matrices))
    # Gauss-Jordan over all rows at once, which for small q is far quicker than LAPACK on each.
    system, right = jnp.moveaxis(matrices, 0, 2), vectors.T
    for pivot in range(len(system)):
        is_pivot, scale = (np.arange(len(system)) == pivot)[:, None], 1 / system[pivot, pivot][None]
        multiples = jnp.where(is_pivot, 0, system[:, pivot] * scale)
        right = right - multiples * right[pivot][None]
        system = system - multiples[:, None] * system[pivot][None]
    return right.T / jnp.diagonal(system)


def add_to_diagonal(matrices: Array, value: ArrayLike) -> Array:
    """Return M + value·I for each square matrix M on the last two axes of `matrices`."""
    identity = jnp.eye(matrices.shape[-1], dtype=matrices.dtype)
    return matrices + value * identity.reshape((1,) * (matrices.ndim - 2) + identity.shape)


def invertible(covariances: Array) -> Array:
    """Return each q×q covariance, enlarged in the directions where it is all but singular.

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
    """Return `value`, a scalar or one for each row, shaped to broadcast against `like`.

    `like` is [rows, nodes], and the result has its dtype.
    """
    value = jnp.asarray(value, like.dtype)
    return value[..., None] if value.ndim else value
