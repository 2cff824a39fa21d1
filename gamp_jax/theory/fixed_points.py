"""This module holds `fixed_point`, `free_energy` and `mutual_information`.

Each chooses between quadrature, where the model allows it, and samples.
"""

from __future__ import annotations  # So that help() shows the short names of types.

import math
from functools import partial
from typing import Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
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
from gamp_jax.theory.ensembles import ensemble_obstacle, is_plain_iid
from gamp_jax.theory.mismatched import MismatchedMap, is_one_scalar_edge
from gamp_jax.theory.newton import implicit_fixed_point
from gamp_jax.theory.sampled import sampled_fixed_point, sampled_free_energy
from gamp_jax.transports import resources

Origin = Literal["uninformed", "informed"]
"""State evolution starts either with no knowledge of the signal, or at the truth."""
_QUADRATURE_SAMPLES = 2**22
"""Quadrature counts as this many samples when the step of a finite difference is chosen."""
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
    """Return the fixed point at which state evolution ends, with the model's metrics there.

    Models of scalar variables with row-wise rules are integrated by quadrature. Others are sampled,
    and are less accurate.

    Args:
        model: a model with its teacher and its sizes, or a `Graph`.
        start: `"uninformed"` gives the fixed point that AMP reaches, from an infinitesimal overlap
            if symmetry needs one. `"informed"` starts at the truth, and differs in a hard phase.
        damping: the share of its old value that each variable keeps in a step, by default the
            model's own. It moves no fixed point, but decides whether one is stable.
        tolerance: the search stops once the relative change is below this, or below the least that
            can be resolved.
        samples: the number of samples for each vertex. Quadrature refines its nodes if more than
            2¹⁶ are asked for.
        size: the dimension of the problem, for rules that need whole vectors of a given length, as
            in `state_evolution`.

    Returns:
        A `FixedPoint`. Its status is `converged` only if state evolution comes to rest at the
            point, and `unstable` if the iteration swings around the point or leaves it.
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
    """Return what `fixed_point` does, with `whole` in place of its `size`.

    `whole` gives the number of rows of each vertex whose rules need whole vectors.
    """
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
    return with_right_gradients(
        lambda: in_double_precision(integrate, dtype), model, _QUADRATURE_SAMPLES
    )


def has_quadrature(model: AbstractModel) -> bool:
    """Return whether the model's fixed point is found by quadrature, and not from samples."""
    return has_bayes_map(model) or is_one_scalar_edge(model.outline())


def free_energy(model: AbstractModel, *, start: Origin | None = None) -> Array:
    """Return the free energy −E log P(data | matrices) in nats, divided by the problem's size.

    For a spiked matrix it is relative to that of pure noise.

    Args:
        model: a real Bayes-optimal model whose graph is a chain.
        start: `"uninformed"` or `"informed"` picks the fixed point at which the potential is taken,
            as in `fixed_point`. By default the lower of the two values is returned.
    """
    return _potentials(model, start)[0]


def mutual_information(model: AbstractModel) -> Array:
    """Return the mutual information of the unknowns and the data in nats, divided by the size.

    It may be infinite, as when noiseless data determine a continuous signal.

    Args:
        model: a real Bayes-optimal model whose graph is a chain.
    """
    return _potentials(model, None)[1]


def _checked(model: AbstractModel) -> AbstractModel:
    """Check that `model` is a model, and return it with its ratios of sizes as arrays."""
    checks.instance("model", model, AbstractModel, "a model or a Graph")
    return sampling.with_traced_ratios(model)


def _is_informed(start: Origin) -> bool:
    """Check the argument `start`, and return whether it asks to start at the truth."""
    checks.choice("start", start, get_args(Origin))
    return start == "informed"


def _potentials(model: AbstractModel, start: Origin | None) -> tuple[Array, Array]:
    """Return the free energy and the mutual information at the fixed point reached from `start`.

    With no `start`, each is the lower of its values from both starts. If state evolution does not
    converge this raises a `ValueError`, or under a transform returns NaN.
    """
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
    elif all(is_plain_iid(matrix.ensemble) for matrix in network.matrices.values()):
        found = [sampled_free_energy(model, informed) for informed in starts]
        energies, informations, settled = map(jnp.stack, zip(*found, strict=True))
    else:
        raise ValueError(
            "A free energy needs matrices with no covariances, and profiles that cut each vertex "
            "into the same blocks from both sides." + ensemble_obstacle(network)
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


def _result(
    status: Status, steps: Array, metrics: dict[str, Array], layers: tuple[dict[str, Array], ...]
) -> FixedPoint:
    """Return a `FixedPoint` with these parts, whose metrics are NaN if the search diverged."""
    metrics, layers = jax.tree.map(partial(spoil, status == Status.diverged), (metrics, layers))
    return FixedPoint(metrics=metrics, layers=layers, covariance=None, status=status, steps=steps)


@compiled
def _bayes_fixed_point(
    model: AbstractModel, informed: np.ndarray, tolerance: Array, fineness: int, dtype: DTypeLike
) -> FixedPoint:
    """Return the fixed point of a Bayes-optimal chain, by quadrature in `dtype`.

    `informed` is a boolean array, so that both starts share one compiled program.
    """
    bayes, tolerance = bayes_map(model, dtype, fineness), cast(tolerance, dtype)
    settled = implicit_fixed_point(
        bayes.update, bayes.start(jnp.asarray(informed)), *bayes.bounds, tolerance=tolerance
    )
    # This map is monotone, so the point is stable under any damping.
    status = Status.where(settled.converged, Status.converged, Status.out_of_steps)
    status = Status.where(jnp.all(jnp.isfinite(settled.point)), status, Status.diverged)
    # An overlap at its lower bound is really 0, or faint enough to follow from 0 in one step.
    point = jnp.where(settled.point >= bayes.bounds[1] - 1e-3, 2 * bayes.bounds[1], settled.point)
    estimates, layers = bayes.step(point).estimates, {}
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
def _bayes_potentials(
    model: AbstractModel, informed: np.ndarray, dtype: DTypeLike
) -> tuple[Array, ...]:
    """Return the free energy, the mutual information and whether the search converged.

    Each is an array with one entry for each start in `informed`, a vector of booleans.
    """
    bayes = bayes_map(model, dtype)

    def at_fixed_point(informed: Array) -> tuple[Array, ...]:
        settled = implicit_fixed_point(bayes.update, bayes.start(informed), *bayes.bounds)
        return *bayes.potentials(settled.point), settled.converged

    return jax.lax.map(at_fixed_point, informed)


@compiled
def _mismatched_fixed_point(
    model: AbstractModel,
    informed: bool,
    damping: Array | None,
    tolerance: Array,
    fineness: int,
    dtype: DTypeLike,
) -> FixedPoint:
    """Return the fixed point of a scalar GLM with any student, by quadrature in `dtype`."""
    model, damping, tolerance = cast((model, damping, tolerance), dtype)
    mismatched = MismatchedMap(drawn_network(model), model.sizes(), fineness)
    share = jnp.zeros((), dtype) if damping is None else damping
    settled, status = mismatched.fixed_point(informed, share, tolerance)
    view = mismatched.step(settled.point, fine=True)[1]
    if damping is not None and not model.is_convex:
        # Damping averages the iterates, which keeps their law only if they come to rest.
        is_chaotic = (damping > 0) & (
            without_gradient(lambda: mismatched.separation_rate(view)) > 1
        )
        status = Status.where(is_chaotic & (status == Status.converged), Status.unstable, status)
    return _result(status, settled.steps, *model.metrics(view))
