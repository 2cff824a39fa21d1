"""Curves of a Bayes-optimal model's quadrature: its free energy, and its blocks' errors."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from gamp_jax._backend import compiled, in_double_precision
from gamp_jax._utils import checks
from gamp_jax.models.base import AbstractModel
from gamp_jax.run import sampling
from gamp_jax.theory.bayes import bayes_map, has_bayes_map


def landscape(model: AbstractModel) -> tuple[np.ndarray, np.ndarray]:
    """Rising errors, and a potential at each whose stationary points are the fixed points."""
    model = _checked(model, "A free-energy landscape")
    errors, energies = in_double_precision(lambda dtype: _landscape(model, dtype), np.float32)
    return np.asarray(errors), np.asarray(energies)


def block_errors(model: AbstractModel, steps: int) -> np.ndarray:
    """[steps, blocks]."""
    model, steps = _checked(model, "A wave"), checks.count("steps", steps)
    return np.asarray(
        in_double_precision(lambda dtype: _block_errors(model, steps, dtype), np.float32)
    )


def _checked(model: AbstractModel, job: str) -> AbstractModel:
    checks.instance("model", model, AbstractModel, "a model")
    model = sampling.with_traced_ratios(model)
    if not has_bayes_map(model):
        raise ValueError(f"{job} needs a Bayes-optimal chain of real scalars, with no covariances.")
    return model


@compiled
def _landscape(model: AbstractModel, dtype: Any) -> tuple[Array, Array]:
    bayes = bayes_map(model, dtype)
    if len(bayes.start(False)) != 1 or bayes.carried() != [model.signal]:
        raise ValueError("A landscape needs one unknown error: a GLM with no profile, or a spike.")
    (prior_error,), (power,) = bayes.priors[model.signal].error, bayes.priors[model.signal].total
    errors = prior_error * jax.nn.sigmoid(jnp.sinh(jnp.linspace(-3, 2.7, 301, dtype=dtype)))
    points = jnp.log(errors / (power - errors))[:, None]
    return errors, jax.lax.map(lambda point: bayes.sweep(point).free_energy, points)


@compiled
def _block_errors(model: AbstractModel, steps: int, dtype: Any) -> Array:
    bayes = bayes_map(model, dtype)

    def advance(point: Array, _: None) -> tuple[Array, Array]:
        errors = bayes.sweep(point).estimates[model.signal].error
        return jnp.clip(bayes.update(point), *bayes.bounds), errors

    return jax.lax.scan(advance, bayes.start(False), length=steps)[1]
