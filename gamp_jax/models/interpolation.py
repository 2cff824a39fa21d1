"""A penalty of strength 0 with fewer rows than unknowns, as the limit of a vanishing strength.

Many estimates then fit the data exactly, and plain AMP diverges. The limit picks the one of least
penalty: for `L2` the least-norm solution, and for `L1` basis pursuit.
"""

from dataclasses import replace
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array

from gamp_jax._utils.numerics import add_to_diagonal, or_one, safe_sqrt, squared, working_dtype
from gamp_jax.engine.network import Message, Network
from gamp_jax.factors import channels
from gamp_jax.factors.losses import Hinge, Huber, Quantile, Square
from gamp_jax.factors.penalties import L1, L2, ElasticNet, GroupL1
from gamp_jax.factors.weighted import unweighted
from gamp_jax.models.base import AbstractModel
from gamp_jax.models.glm import GLM
from gamp_jax.models.mixture import GaussianMixture

_NORMS = L1 | L2 | GroupL1 | ElasticNet
_ATTAINING = Square | Huber | Quantile | Hinge | channels.Gaussian
"""These losses attain their minimum. Under one such as `Logistic`, the limit is infinite."""


def drawn_network(model: AbstractModel) -> Network:
    """Return the network that runs on data drawn from the model's teacher.

    It is `model.network()`, unless the student has no penalty and too few rows. Then the strength
    is one rounding error of the loss's pull, and the first variance V is as large as that implies.
    From V = 0 the error would swell by the inverse of the strength before it fell.
    """
    if not isinstance(model, GLM | GaussianMixture):
        return model.network()
    penalty, _ = unweighted(model.denoiser)
    loss, weights = unweighted(model.output if isinstance(model, GLM) else model.loss)
    if not (isinstance(penalty, _NORMS) and isinstance(loss, _ATTAINING)):
        return model.network()

    size = _typical_size(model)
    rounding = jnp.finfo(size.dtype).eps
    pull = jnp.abs(loss.score(size[None], 0 * size[None], rounding * jnp.ones_like(size)))[0]
    pull *= rounding * jnp.mean(jnp.asarray(weights, size.dtype))
    rows = jnp.mean(jnp.asarray(weights) > 0, dtype=size.dtype) * jnp.asarray(
        model.alpha, size.dtype
    )
    name = "l2" if isinstance(penalty, ElasticNet) else "lam"
    is_free = (getattr(penalty, name) == 0) & (getattr(penalty, "l1", 0) == 0) & (rows < 1)
    faint = pull if isinstance(penalty, L1 | GroupL1) else pull / size
    network = eqx.tree_at(
        lambda m: getattr(unweighted(m.denoiser)[0], name),
        model,
        getattr(penalty, name) + jnp.where(is_free, faint, 0),
    ).network()

    ((edge, first),) = network.first_messages.items()
    slope, added = jnp.asarray(first.slope, size.dtype), jnp.where(is_free, size / pull, 0)
    variance = add_to_diagonal(slope, added) if slope.ndim else slope + added
    return replace(network, first_messages={edge: Message(first.value, variance)})


def _typical_size(model: Any) -> Array:
    """Return the root mean square of the signal's entries, or 1 where the targets are labels."""
    if not isinstance(model, GLM) or model.channel.classifies:  # pyright: ignore[reportOptionalMemberAccess]
        return jnp.ones((), working_dtype(model))
    mean, variance = model.prior.moments()  # pyright: ignore[reportOptionalMemberAccess]
    power = jnp.mean(squared(mean)) + jnp.mean(jnp.diag(jnp.atleast_2d(variance)))
    return or_one(safe_sqrt(power))
