"""`fixed_point`, `free_energy` and `mutual_information`."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array

from gamp_jax import checks, sampling
from gamp_jax.compiling import compiled
from gamp_jax.engine.ensembles import Independent
from gamp_jax.engine.loop import spoil
from gamp_jax.engine.status import Status
from gamp_jax.functions import captured
from gamp_jax.models.base import AbstractModel
from gamp_jax.numerics import cast, root, working_dtype
from gamp_jax.results import FixedPoint
from gamp_jax.theory.bayes import BayesMap, has_scalar_blocks
from gamp_jax.theory.mismatched import MismatchedMap, is_one_scalar_edge
from gamp_jax.theory.sampled import sampled_fixed_point, sampled_free_energy
from gamp_jax.theory.settle import Settled, settle_implicitly

Start = Literal["uninformed", "informed"]


def fixed_point(
    model: AbstractModel, *, start: Start = "uninformed", samples: int | None = None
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
    network = model.outline()
    if model.is_bayes_optimal and has_scalar_blocks(network):
        return _bayes_fixed_point(model, jnp.array(informed), captured(model))
    if is_one_scalar_edge(network):
        return _mismatched_fixed_point(model, informed, captured(model))
    return sampled_fixed_point(
        model, informed, samples and checks.count("samples", samples, least=256)
    )


def free_energy(model: AbstractModel, *, start: Start | None = None) -> Array:
    """−E log P(data | matrices), divided by `size`; for a spike, relative to pure noise.

    It is the lower of the values at the two fixed points, unless `start` picks one.
    """
    return _free_energy_and_offset(model, start)[0]


def mutual_information(model: AbstractModel) -> Array:
    """Between the unknowns and the data, in nats, divided by `size`. It may be infinite."""
    energy, offset = _free_energy_and_offset(model, None)
    return jnp.where(jnp.isposinf(offset), jnp.inf, energy + offset)


def bayes_map(model: AbstractModel, dtype: Any = None) -> BayesMap:
    dtype = dtype or working_dtype(model)
    model = cast(model, dtype)
    return BayesMap(model.network(), model.sizes(), dtype)


def _checked(model: AbstractModel) -> AbstractModel:
    checks.instance("model", model, AbstractModel, "a model or a Graph")
    return sampling.with_traced_ratios(model)


def _is_informed(start: Start) -> bool:
    if start not in ("uninformed", "informed"):
        raise ValueError(f"start must be 'uninformed' or 'informed', not {start!r}.")
    return start == "informed"


def _free_energy_and_offset(model: AbstractModel, start: Start | None) -> tuple[Array, Array]:
    model, starts = _checked(model), [False, True] if start is None else [_is_informed(start)]
    network = model.outline()
    if not model.is_bayes_optimal:
        raise ValueError(
            "A free energy needs a Bayes-optimal model: one with no denoiser= or loss=."
        )
    if has_scalar_blocks(network):
        return _bayes_free_energy(model, jnp.array(starts), captured(model))
    if any(type(matrix.ensemble) is not Independent for matrix in network.matrices.values()):
        raise ValueError(
            "A free energy needs matrices with no covariances, and profiles that cut each vertex "
            "into the same blocks from both sides."
        )
    energies, offsets = zip(
        *(sampled_free_energy(model, informed) for informed in starts), strict=True
    )
    return jnp.min(jnp.stack(energies)), offsets[0]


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
def _bayes_fixed_point(model: AbstractModel, informed: Array, _: Any) -> FixedPoint:
    bayes = bayes_map(model)
    settled = settle_implicitly(bayes.update, bayes.start(informed), *bayes.bounds)
    estimates, layers = bayes.sweep(settled.point).estimates, {}
    is_blind = jnp.all(settled.point >= bayes.bounds[1] - 1e-3)
    for plant in bayes.network.teacher:
        if not plant.observed:
            power, error = (x.mean() for x in estimates[plant.vertex])
            overlap = jnp.where(is_blind, 0, root(power / (power + error)))
            layers[plant.vertex] = {
                "mse": error + jnp.where(is_blind, power, 0),
                "overlap": overlap,
            }
            if len(blocks := estimates[plant.vertex].error) > 1:
                layers[plant.vertex]["block_mse"] = blocks
    metrics, last = dict(layers[model.signal]), bayes.network.teacher[-1]
    if len(layers) == 1 and last.observed and "block_mse" not in metrics:
        error = last.law.test_error(metrics["overlap"], bayes.priors[model.signal].total[0])
        metrics |= {} if error is None else {"test_error": error}
    return _result(settled, metrics, tuple(layers.values()) if len(layers) > 1 else ())


@compiled
def _bayes_free_energy(model: AbstractModel, informed: Array, _: Any) -> tuple[Array, Array]:
    bayes = bayes_map(model)

    def energy(informed: Array) -> Array:
        settled = settle_implicitly(bayes.update, bayes.start(informed), *bayes.bounds)
        return bayes.free_energy(settled.point)

    return jnp.min(jax.lax.map(energy, informed)), bayes.information_offset()


@compiled
def _mismatched_fixed_point(model: AbstractModel, informed: bool, _: Any) -> FixedPoint:
    model = cast(model, working_dtype(model))
    mismatched = MismatchedMap(model.network(), model.sizes())
    settled = settle_implicitly(mismatched.update, mismatched.start(informed), *mismatched.bounds)
    # At the upper bound of its power the estimate has no finite limit.
    is_bounded = settled.point[1] < mismatched.bounds[1][1] - 1e-3
    settled = settled._replace(point=jnp.where(is_bounded, settled.point, jnp.nan))
    return _result(settled, *model.metrics(mismatched.sweep(settled.point, fine=True)[1]))
