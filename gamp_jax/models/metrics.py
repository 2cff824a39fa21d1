"""Errors of an estimate, as averages over the rows of its vertex."""

import jax.numpy as jnp
from jaxtyping import Array

from gamp_jax.engine.vertex import At
from gamp_jax.numerics import divide, root


def cosine(at: At, estimate: Array, truth: Array) -> Array:
    norms = root(at.rows.power(estimate)) * root(at.rows.power(truth))
    return divide(at.mean(estimate * truth), norms)


def estimate_metrics(at: At, estimate: Array, up_to_sign: Array | bool = False) -> dict[str, Array]:
    """`sparsity`, and where the truth is known `mse` and `overlap`."""
    metrics = {"sparsity": at.mean(estimate != 0)}
    if at.truth is None:
        return metrics
    alignment = cosine(at, estimate, at.truth)
    if up_to_sign is not False:
        estimate = jnp.where(up_to_sign & (alignment < 0), -estimate, estimate)
    return metrics | {"mse": at.rows.power(estimate - at.truth), "overlap": jnp.abs(alignment)}
