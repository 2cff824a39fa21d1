"""This module computes the curves that plots of a Bayes-optimal model show."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array

from gamp_jax._backend import compiled, in_double_precision
from gamp_jax._utils import checks
from gamp_jax.models.base import AbstractModel
from gamp_jax.run import sampling
from gamp_jax.theory.bayes import bayes_map, has_bayes_map
from gamp_jax.theory.ensembles import ensemble_obstacle


def landscape(model: AbstractModel) -> tuple[np.ndarray, np.ndarray]:
    """Return a rising grid of mean squared errors, and the replica potential at each of them.

    The stationary points of the potential are the fixed points of state evolution.
    """
    model = _checked(model, "A free-energy landscape")
    errors, energies = in_double_precision(lambda dtype: _landscape(model, dtype), np.float32)
    return np.asarray(errors), np.asarray(energies)


def block_errors(model: AbstractModel, steps: int) -> np.ndarray:
    """Return the mean squared error of each block of the signal at each step: [steps, blocks]."""
    model, steps = _checked(model, "A wave"), checks.count("steps", steps)
    return np.asarray(
        in_double_precision(lambda dtype: _block_errors(model, steps, dtype), np.float32)
    )


def _checked(model: AbstractModel, job: str) -> AbstractModel:
    """Return the model with its ratios as arrays, or raise if quadrature cannot serve `job`."""
    checks.instance("model", model, AbstractModel, "a model")
    model = sampling.with_traced_ratios(model)
    if not has_bayes_map(model):
        raise ValueError(
            f"{job} needs a Bayes-optimal chain of real scalars, with no covariances."
            + ensemble_obstacle(model.outline())
        )
    return model


@compiled
def _landscape(model: AbstractModel, dtype: DTypeLike) -> tuple[Array, Array]:
    """Compute `landscape` in `dtype`, on errors that crowd towards 0 and the prior's variance."""
    bayes = bayes_map(model, dtype)
    if len(bayes.start(False)) != 1 or bayes.tracked() != [model.signal]:
        raise ValueError("A landscape needs one unknown error: a GLM with no profile, or a spike.")
    (prior_error,), (power,) = bayes.priors[model.signal].error, bayes.priors[model.signal].total
    errors = prior_error * jax.nn.sigmoid(jnp.sinh(jnp.linspace(-3, 2.7, 301, dtype=dtype)))
    points = jnp.log(errors / (power - errors))[:, None]
    return errors, jax.lax.map(lambda point: bayes.step(point).free_energy, points)


@compiled
def _block_errors(model: AbstractModel, steps: int, dtype: DTypeLike) -> Array:
    """Compute `block_errors` in `dtype`, from the uninformed start."""
    bayes = bayes_map(model, dtype)

    def advance(point: Array, _: None) -> tuple[Array, Array]:
        errors = bayes.step(point).estimates[model.signal].error
        return jnp.clip(bayes.update(point), *bayes.bounds), errors

    return jax.lax.scan(advance, bayes.start(False), length=steps)[1]
