"""These functions measure the errors of an estimate, as averages over the rows of its vertex."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from gamp_jax._utils.numerics import contract, divide, safe_sqrt, squared
from gamp_jax.engine.vertex import At, Vertex
from gamp_jax.factors.base import AbstractLoss, AbstractOutput, AbstractPrior


def cosine(at: At, estimate: Array, truth: Array) -> Array:
    """Return the cosine of the angle between `estimate` and `truth`, or its modulus if complex."""
    norms = safe_sqrt(at.rows.power(estimate)) * safe_sqrt(at.rows.power(truth))
    product = jnp.sum(at.mean(jnp.conj(estimate) * truth))
    return jnp.clip(
        divide(safe_sqrt(squared(product)) if jnp.iscomplexobj(product) else product, norms), -1, 1
    )


def estimate_metrics(
    at: At, estimate: Array, is_symmetric: Array | bool = False, prior: AbstractPrior | None = None
) -> dict[str, Array]:
    """Return an estimate's `sparsity`, and its `mse` and `overlap` if the truth is known.

    `sparsity` is the share of entries that are not 0. If `is_symmetric`, the estimate is first
    aligned with the truth, under the symmetries that `prior` has.
    """
    metrics = {"sparsity": jnp.mean(at.mean(estimate != 0))}
    if at.truth is None:
        return metrics
    if is_symmetric is not False:
        estimate = jnp.where(is_symmetric, _aligned(at, estimate, at.truth, prior), estimate)
    mse = at.rows.power(estimate - at.truth) / (estimate.size // len(estimate))
    return metrics | {"mse": mse, "overlap": jnp.abs(cosine(at, estimate, at.truth))}


def score_power_ratio(at: At, child: Vertex) -> Array:
    """Return the noise variance of the field from `child`, over the field's precision.

    Under a true model the ratio is 1, by the Nishimori identity.
    """
    noise, precision = at.variance[child], -at.onsager[child]
    if at.x[child].ndim == 2:
        noise, precision = (jnp.trace(x, axis1=-2, axis2=-1) for x in (noise, precision))
    return divide(jnp.mean(noise), jnp.abs(jnp.mean(precision)))


def training_metrics(
    at: At, loss: AbstractOutput, y: Array, fitted: Array, has_labels: bool
) -> dict[str, Array]:
    """Return the `train_loss` of the `fitted` values, and with labels their `train_error`.

    A student with a channel in place of a loss has neither. The error also needs a label for each
    entry of `fitted`: a sign, or a one-hot row.
    """
    if not isinstance(loss, AbstractLoss):
        return {}
    metrics = {"train_loss": jnp.sum(at.mean(loss.value(y, fitted)))}
    if not has_labels or y.shape != fitted.shape:
        return metrics
    if fitted.ndim == 1:
        return metrics | {"train_error": at.mean(y * fitted <= 0)}
    return metrics | {"train_error": at.mean(jnp.argmax(fitted, 1) != jnp.argmax(y, 1))}


def _aligned(at: At, estimate: Array, truth: Array, prior: AbstractPrior | None) -> Array:
    """Return `estimate` under the sign, phase, rotation or exchange of columns that fits best.

    Columns are rotated if the prior is isotropic, and otherwise exchanged and flipped in sign.
    """
    overlaps = lax.stop_gradient(at.rows.gram(estimate, truth))
    if jnp.iscomplexobj(estimate):
        return estimate * jnp.exp(1j * jnp.angle(overlaps))
    if estimate.ndim == 1:
        return jnp.where(overlaps < 0, -estimate, estimate)
    if prior is not None and prior.is_isotropic:
        left, _, right = jnp.linalg.svd(overlaps)
        return contract(estimate, contract(left, right))

    from optax.assignment import hungarian_algorithm  # Slow to import, and seldom needed.

    with jax.numpy_dtype_promotion("standard"):
        pairs = hungarian_algorithm(-jnp.abs(jnp.nan_to_num(overlaps)))
    signs = jnp.where(overlaps[pairs] < 0, -1, jnp.ones(len(overlaps), overlaps.dtype))
    return contract(estimate, jnp.zeros_like(overlaps).at[pairs].set(signs))
