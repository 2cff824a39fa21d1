"""This module treats a penalty of strength 0, with too few rows, as a vanishing strength.

With fewer rows than unknowns, many estimates fit the data exactly, and plain AMP diverges. The
limit picks the one of least penalty: for `L2` the least-norm solution, and for `L1` basis pursuit.
It is finite only for a loss that attains its minimum.
"""

from dataclasses import replace

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array

from gamp_jax._utils.numerics import add_to_diagonal, or_one, safe_sqrt, squared, working_dtype
from gamp_jax.engine.network import Message, Network
from gamp_jax.factors.base import AbstractPenalty
from gamp_jax.models.base import AbstractModel
from gamp_jax.models.glm import GLM
from gamp_jax.models.mixture import GaussianMixture


def drawn_network(model: AbstractModel) -> Network:
    """Return the network that runs on data drawn from the model's teacher.

    It is `model.network()`, unless the student has no penalty and too few rows. Then the strength
    is one rounding error of the loss's pull, and the first variance V is as large as that implies.
    From V = 0 the error would swell by the inverse of the strength before it fell.
    """
    if not isinstance(model, GLM | GaussianMixture):
        return model.network()
    output = model.output if isinstance(model, GLM) else model.loss
    if not isinstance(model.denoiser, AbstractPenalty):
        return model.network()
    penalty, loss = model.denoiser.unweighted(), output.unweighted()
    if not (penalty.is_norm and loss.attains_minimum):
        return model.network()

    weights = 1.0 if (given := output.row_weights()) is None else given
    size = _typical_size(model)
    rounding = jnp.finfo(size.dtype).eps
    pull = jnp.abs(loss.score(size[None], 0 * size[None], rounding * jnp.ones_like(size)))[0]
    pull *= rounding * jnp.mean(jnp.asarray(weights, size.dtype))
    rows = jnp.mean(jnp.asarray(weights) > 0, dtype=size.dtype) * jnp.asarray(
        model.alpha, size.dtype
    )
    is_free = jnp.all(penalty.value(jnp.ones(1, size.dtype)) == 0) & (rows < 1)
    faint = penalty.strengthened(jnp.where(is_free, pull, 0), size)
    network = eqx.tree_at(lambda m: m.denoiser.unweighted(), model, faint).network()

    ((edge, first),) = network.first_messages.items()
    slope, added = jnp.asarray(first.slope, size.dtype), jnp.where(is_free, size / pull, 0)
    variance = add_to_diagonal(slope, added) if slope.ndim else slope + added
    return replace(network, first_messages={edge: Message(first.value, variance)})


def _typical_size(model: GLM | GaussianMixture) -> Array:
    """Return the root mean square of the signal's entries, or 1 where the targets are labels."""
    if (
        not isinstance(model, GLM)
        or model.prior is None
        or model.channel is None
        or model.channel.classifies
    ):
        return jnp.ones((), working_dtype(model))
    mean, variance = model.prior.moments()
    power = jnp.mean(squared(mean)) + jnp.mean(jnp.diag(jnp.atleast_2d(variance)))
    return or_one(safe_sqrt(power))
