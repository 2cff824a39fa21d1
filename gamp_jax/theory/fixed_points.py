"""`fixed_point`, `free_energy` and `mutual_information`."""

from functools import partial
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from gamp_jax import checks, sampling
from gamp_jax.compiling import compiled
from gamp_jax.differences import with_right_gradients
from gamp_jax.engine.ensembles import Independent
from gamp_jax.engine.loop import spoil
from gamp_jax.engine.status import Status
from gamp_jax.models.base import AbstractModel
from gamp_jax.models.interpolation import drawn_network
from gamp_jax.numerics import cast, root, working_dtype
from gamp_jax.precision import in_double_precision
from gamp_jax.results import FixedPoint
from gamp_jax.theory.bayes import bayes_map, has_bayes_map, is_chain
from gamp_jax.theory.mismatched import MismatchedMap, is_one_scalar_edge
from gamp_jax.theory.sampled import sampled_fixed_point, sampled_free_energy
from gamp_jax.theory.settle import Settled, settle_implicitly

Origin = Literal["uninformed", "informed"]
_NODES = 2**22
"""The samples that quadrature is worth, for the step of a difference."""


def fixed_point(
    model: AbstractModel, *, start: Origin = "uninformed", samples: int | None = None
) -> FixedPoint:
    """Where state evolution ends.

    Models of scalar variables with row-wise rules are integrated by quadrature. Others are
    sampled, and are less accurate.

    Args:
        start: `"uninformed"` is what AMP reaches, from an infinitesimal overlap if symmetry
            needs one. `"informed"` starts at the truth; it differs in a hard phase.
        samples: for each vertex, if the model is sampled.
    """
    model, informed = _checked(model), _is_informed(start)
    network, dtype = model.outline(), working_dtype(model)
    if samples is not None:
        checks.count("samples", samples, least=256)
    if has_bayes_map(model):
        integrate = partial(_bayes_fixed_point, model, np.array(informed))
    elif is_one_scalar_edge(network):
        integrate = partial(_mismatched_fixed_point, model, informed)
    else:
        return sampled_fixed_point(model, informed, samples)
    return with_right_gradients(lambda: in_double_precision(integrate, dtype), model, _NODES)


def free_energy(model: AbstractModel, *, start: Origin | None = None) -> Array:
    """−E log P(data | matrices), divided by `size`; for a spike, relative to pure noise.

    It is the lower of the values at the two fixed points, unless `start` picks one.
    """
    return _potentials(model, start)[0]


def mutual_information(model: AbstractModel) -> Array:
    """Between the unknowns and the data, in nats, divided by `size`. It may be infinite."""
    return _potentials(model, None)[1]


def _checked(model: AbstractModel) -> AbstractModel:
    checks.instance("model", model, AbstractModel, "a model or a Graph")
    return sampling.with_traced_ratios(model)


def _is_informed(start: Origin) -> bool:
    checks.choice("start", start, get_args(Origin))
    return start == "informed"


def _potentials(model: AbstractModel, start: Origin | None) -> tuple[Array, Array]:
    model, starts = _checked(model), [False, True] if start is None else [_is_informed(start)]
    network = model.outline()
    if not model.is_bayes_optimal:
        raise ValueError(
            "A free energy needs a Bayes-optimal model: one with no denoiser= or loss=."
        )
    if network.is_complex or not is_chain(network):
        raise ValueError("A free energy needs a real model whose graph is a chain.")
    if has_bayes_map(model):
        integrate = partial(_bayes_potentials, model, np.array(starts))
        energies, informations = in_double_precision(integrate, working_dtype(model))
    elif all(type(matrix.ensemble) is Independent for matrix in network.matrices.values()):
        energies, informations = jnp.array([sampled_free_energy(model, s) for s in starts]).T
    else:
        raise ValueError(
            "A free energy needs matrices with no covariances, and profiles that cut each vertex "
            "into the same blocks from both sides."
        )
    if not checks.is_traced(energies) and np.isnan(energies).any():
        raise ValueError(
            "The free energy could not be resolved. Noise must be above 1e-17 of the signal's "
            "power, or exactly 0 in a model with one column."
        )
    return energies.min(), informations.min()


def _result(settled: Settled, metrics: dict[str, Array], layers: Any) -> FixedPoint:
    diverged = ~jnp.all(jnp.isfinite(settled.point))
    status = Status.where(settled.converged, Status.converged, Status.out_of_steps)
    metrics, layers = jax.tree.map(lambda x: spoil(diverged, x), (metrics, layers))
    return FixedPoint(
        metrics=metrics,
        layers=layers,
        covariance=None,
        status=Status.where(diverged, Status.diverged, status),
        steps=settled.steps,
    )


@compiled
def _bayes_fixed_point(model: AbstractModel, informed: Any, dtype: Any) -> FixedPoint:
    bayes = bayes_map(model, dtype)
    settled = settle_implicitly(bayes.update, bayes.start(informed), *bayes.bounds)
    # An overlap at its lower bound is really 0, or faint enough to follow from 0 in one sweep.
    point = jnp.where(settled.point >= bayes.bounds[1] - 1e-3, 2 * bayes.bounds[1], settled.point)
    estimates, layers = bayes.sweep(point).estimates, {}
    for plant in bayes.network.teacher:
        if not plant.observed:
            power, error = (x.mean() for x in estimates[plant.vertex])
            layers[plant.vertex] = {"mse": error, "overlap": root(power / (power + error))}
            if len(blocks := estimates[plant.vertex].error) > 1:
                layers[plant.vertex]["block_mse"] = blocks
    metrics, last = dict(layers[model.signal]), bayes.network.teacher[-1]
    if len(layers) == 1 and last.observed and "block_mse" not in metrics:
        error = last.law.test_error(metrics["overlap"], bayes.priors[model.signal].total[0])
        metrics |= {} if error is None else {"test_error": error}
    return _result(settled, metrics, tuple(layers.values()) if len(layers) > 1 else ())


@compiled
def _bayes_potentials(model: AbstractModel, informed: Any, dtype: Any) -> tuple[Array, Array]:
    bayes = bayes_map(model, dtype)

    def at_fixed_point(informed: Array) -> tuple[Array, Array]:
        settled = settle_implicitly(bayes.update, bayes.start(informed), *bayes.bounds)
        return bayes.potentials(settled.point)

    return jax.lax.map(at_fixed_point, informed)


@compiled
def _mismatched_fixed_point(model: AbstractModel, informed: bool, dtype: Any) -> FixedPoint:
    model = cast(model, dtype)
    mismatched = MismatchedMap(drawn_network(model), model.sizes())
    settled = settle_implicitly(mismatched.update, mismatched.start(informed), *mismatched.bounds)
    # At the upper bound of its power the estimate has no finite limit.
    is_bounded = settled.point[1] < mismatched.bounds[1][1] - 1e-3
    settled = settled._replace(point=jnp.where(is_bounded, settled.point, jnp.nan))
    return _result(settled, *model.metrics(mismatched.sweep(settled.point, fine=True)[1]))
