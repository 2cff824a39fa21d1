"""`fixed_point`, `free_energy` and `mutual_information`."""

import math
from functools import partial
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from gamp_jax._backend import compiled, in_double_precision
from gamp_jax._utils import checks
from gamp_jax._utils.numerics import cast, safe_sqrt, working_dtype
from gamp_jax.autodiff.discontinuities import without_gradient
from gamp_jax.autodiff.finite_differences import with_right_gradients
from gamp_jax.engine.loop import spoil
from gamp_jax.engine.status import Status
from gamp_jax.engine.vertex import Vertex
from gamp_jax.models.base import AbstractModel
from gamp_jax.models.interpolation import drawn_network
from gamp_jax.run import sampling
from gamp_jax.run.results import FixedPoint
from gamp_jax.run.trajectory import damping_for
from gamp_jax.theory.bayes import bayes_map, has_bayes_map, is_chain
from gamp_jax.theory.mismatched import MismatchedMap, is_one_scalar_edge
from gamp_jax.theory.sampled import sampled_fixed_point, sampled_free_energy
from gamp_jax.theory.settle import settle_implicitly
from gamp_jax.transports import resources

Origin = Literal["uninformed", "informed"]
_NODES = 2**22
"""The samples that quadrature is worth, for the step of a difference."""
_USUAL_SAMPLES = 2**16
"""The usual nodes are more accurate than this many samples, even for a rule that jumps."""


def fixed_point(
    model: AbstractModel,
    *,
    start: Origin = "uninformed",
    damping: ArrayLike | None = None,
    tolerance: ArrayLike | None = None,
    samples: int | None = None,
    size: int | None = None,
) -> FixedPoint:
    """Find where state evolution ends.

    Models of scalar variables with row-wise rules are integrated by quadrature. Others are
    sampled, and are less accurate. The status is `converged` only if state evolution comes to rest
    at the point. It is `unstable` for a fixed point that the iteration swings around or leaves.

    Args:
        start: `"uninformed"` is what AMP reaches, from an infinitesimal overlap if symmetry
            needs one. `"informed"` starts at the truth; it differs in a hard phase.
        damping: that of the iteration, by default the model's own. It moves no fixed point, but
            decides whether one is stable.
        tolerance: the relative change at which to stop, if above the least that can be resolved.
        samples: for each vertex. Quadrature refines its nodes for more than 2¹⁶.
        size: for rules that need whole vectors of a given length, as in `state_evolution`.
    """
    checks.instance("model", model, AbstractModel, "a model or a Graph")
    whole = sampling.whole_counts(model, size)
    return find_fixed_point(model, start, damping, tolerance, samples, whole)


def find_fixed_point(
    model: AbstractModel,
    start: Origin,
    damping: ArrayLike | None,
    tolerance: ArrayLike | None,
    samples: int | None,
    whole: dict[Vertex, int],
) -> FixedPoint:
    """Do the work of `fixed_point`, given the rows of each vertex that needs whole vectors."""
    model, informed = _checked(model), _is_informed(start)
    if informed and model.signal is None and not model.is_convex:
        raise ValueError(
            f"start='informed' begins at the true signal, and a {type(model).__name__} has none. "
            "Give the graph the variables to begin from, as its own start=."
        )
    if samples is not None:
        checks.count("samples", samples, least=256)
    kept = damping_for(model, damping)
    tolerance = checks.non_negative("tolerance", 0.0 if tolerance is None else tolerance)
    if not has_quadrature(model):
        return sampled_fixed_point(model, informed, kept, tolerance, samples, whole)
    fineness, dtype = math.ceil(((samples or 1) / _USUAL_SAMPLES) ** 0.5), working_dtype(model)
    if fineness > 1:
        resources.reserve(2**21 * fineness**2, np.float64, f"Quadrature worth {samples} samples")
    if has_bayes_map(model):
        integrate = partial(_bayes_fixed_point, model, np.array(informed))
    else:
        integrate = partial(_mismatched_fixed_point, model, informed, kept.share)
    integrate = partial(integrate, tolerance, fineness)
    return with_right_gradients(lambda: in_double_precision(integrate, dtype), model, _NODES)


def has_quadrature(model: AbstractModel) -> bool:
    """Say whether the model's fixed point is found by quadrature, and not from samples."""
    return has_bayes_map(model) or is_one_scalar_edge(model.outline())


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
        energies, informations, settled = in_double_precision(integrate, working_dtype(model))
    elif all(matrix.ensemble.is_iid for matrix in network.matrices.values()):
        found = [sampled_free_energy(model, informed) for informed in starts]
        energies, informations, settled = map(jnp.stack, zip(*found, strict=True))
    else:
        raise ValueError(
            "A free energy needs matrices with no covariances, and profiles that cut each vertex "
            "into the same blocks from both sides."
        )
    if not checks.is_traced(settled) and not np.all(settled):
        which = "informed" if starts[np.argmin(settled)] else "uninformed"
        raise ValueError(
            f"State evolution from the {which} start does not converge, so there is no fixed "
            "point at which to take the free energy."
        )
    if not checks.is_traced(energies) and np.isnan(energies).any():
        raise ValueError(
            "The free energy could not be resolved. Noise must be above 1e-17 of the signal's "
            "power, or exactly 0 in a model with one column."
        )
    return spoil(~settled.all(), energies.min()), spoil(~settled.all(), informations.min())


def _result(status: Status, steps: Array, metrics: dict[str, Array], layers: Any) -> FixedPoint:
    metrics, layers = jax.tree.map(partial(spoil, status == Status.diverged), (metrics, layers))
    return FixedPoint(metrics=metrics, layers=layers, covariance=None, status=status, steps=steps)


@compiled
def _bayes_fixed_point(
    model: AbstractModel, informed: Any, tolerance: Array, fineness: int, dtype: Any
) -> FixedPoint:
    bayes, tolerance = bayes_map(model, dtype, fineness), cast(tolerance, dtype)
    settled = settle_implicitly(
        bayes.update, bayes.start(informed), *bayes.bounds, tolerance=tolerance
    )
    # This map is monotone, so the point is stable under any damping.
    status = Status.where(settled.converged, Status.converged, Status.out_of_steps)
    status = Status.where(jnp.all(jnp.isfinite(settled.point)), status, Status.diverged)
    # An overlap at its lower bound is really 0, or faint enough to follow from 0 in one sweep.
    point = jnp.where(settled.point >= bayes.bounds[1] - 1e-3, 2 * bayes.bounds[1], settled.point)
    estimates, layers = bayes.sweep(point).estimates, {}
    for teacher_step in bayes.network.teacher:
        if not teacher_step.observed:
            power, error = (x.mean() for x in estimates[teacher_step.vertex])
            layers[teacher_step.vertex] = {
                "mse": error,
                "overlap": safe_sqrt(power / (power + error)),
            }
            if len(blocks := estimates[teacher_step.vertex].error) > 1:
                layers[teacher_step.vertex]["block_mse"] = blocks
    metrics, last = dict(layers[model.signal]), bayes.network.teacher[-1]
    if len(layers) == 1 and last.observed and "block_mse" not in metrics:
        error = last.law.test_error(metrics["overlap"], bayes.priors[model.signal].total[0])
        metrics |= {} if error is None else {"test_error": error}
    return _result(
        status, settled.steps, metrics, tuple(layers.values()) if len(layers) > 1 else ()
    )


@compiled
def _bayes_potentials(model: AbstractModel, informed: Any, dtype: Any) -> tuple[Array, ...]:
    bayes = bayes_map(model, dtype)

    def at_fixed_point(informed: Array) -> tuple[Array, ...]:
        settled = settle_implicitly(bayes.update, bayes.start(informed), *bayes.bounds)
        return *bayes.potentials(settled.point), settled.converged

    return jax.lax.map(at_fixed_point, informed)


@compiled
def _mismatched_fixed_point(
    model: AbstractModel,
    informed: bool,
    damping: Array | None,
    tolerance: Array,
    fineness: int,
    dtype: Any,
) -> FixedPoint:
    model, damping, tolerance = cast((model, damping, tolerance), dtype)
    mismatched = MismatchedMap(drawn_network(model), model.sizes(), fineness)
    share = jnp.zeros((), dtype) if damping is None else damping
    settled, status = mismatched.settle(informed, share, tolerance)
    view = mismatched.sweep(settled.point, fine=True)[1]
    if damping is not None and not model.is_convex:
        # Damping averages the iterates, which keeps their law only if they come to rest.
        is_restless = (damping > 0) & (without_gradient(lambda: mismatched.chaos(view)) > 1)
        status = Status.where(is_restless & (status == Status.converged), Status.unstable, status)
    return _result(status, settled.steps, *model.metrics(view))
