"""This module holds `threshold`, which finds where a family of models changes phase.

Iterating at each parameter crawls near a transition, and cannot tell a jump from a steep slope. So
the curve of fixed points is traced the other way round: for each error, the search finds the
parameter at which that error is a fixed point. Transitions are the folds and the ends of this
curve.
"""

from __future__ import annotations  # So that help() shows the short names of types.

from collections.abc import Callable
from typing import Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike

from gamp_jax._backend import as_pytree, compiled, in_double_precision, is_transforming
from gamp_jax._utils import checks
from gamp_jax._utils.numerics import cast
from gamp_jax.autodiff.discontinuities import discontinuous, hoisted
from gamp_jax.models.base import AbstractModel
from gamp_jax.models.glm import GLM
from gamp_jax.theory.bayes import BayesMap, bayes_map, has_bayes_map
from gamp_jax.theory.donoho_tanner import least_alpha
from gamp_jax.theory.ensembles import ensemble_obstacle
from gamp_jax.theory.newton import newton_fixed_point
from gamp_jax.theory.nodes import log_ratio_bounds
from gamp_jax.theory.roots import Root, find_root

Kind = Literal["algorithmic", "information", "spinodal", "weak", "donoho_tanner"]
"""`threshold` can find each of these transitions, and its docstring defines them."""
Build = Callable[[Array], AbstractModel]
"""A `Build` makes a model from the value of a parameter."""
Family = Callable[[Array], BayesMap]
"""A `Family` gives the state evolution at a position in the bracket, from 0 to 1."""


def threshold(
    build: Build, bracket: tuple[ArrayLike, ArrayLike], *, kind: Kind = "algorithmic"
) -> Array:
    """Return the value of a parameter at which the model `build(parameter)` changes phase.

    With no threshold in the bracket this raises a `ValueError`, or under a transform returns NaN.

    Args:
        build: a function from a number to a model. The number must make the problem steadily
            easier, or steadily harder. For every kind but the last, the model must be a
            Bayes-optimal chain of real scalars.
        bracket: the two values of the parameter between which to search.
        kind: the transition to find.
            `"algorithmic"`: AMP's error jumps, or reaches 0.
            `"information"`: the best possible error jumps, or reaches 0.
            `"spinodal"`: the fixed point of low error appears.
            `"weak"`: AMP starts to do better than chance.
            `"donoho_tanner"`: L1 minimisation recovers a noiseless GLM's sparse signal.
    """
    checks.choice("kind", kind, get_args(Kind))
    checks.instance("build", build, Callable, "a function from a number to a model")
    ends = checks.vector("bracket", bracket, 2)
    checks.require("bracket", ends, lambda x: x[0] != x[::-1][0], "two different numbers")
    for end in ends:
        _check_model(build(end), kind)
    build = as_pytree(build)

    def search(dtype: DTypeLike) -> Array:
        return _search(build, jnp.asarray(ends, dtype), kind)

    dtype = jax.dtypes.canonicalize_dtype(float)
    if is_transforming():
        searched, inputs = hoisted(lambda: search(dtype))
        found = searched(discontinuous("a threshold is found by a search", inputs))
        return jnp.where(jnp.isinf(found), jnp.nan, found)
    found = in_double_precision(search, dtype)
    if np.isinf(found):
        raise ValueError(
            f"State evolution did not converge at some parameter between {ends[0]:g} and "
            f"{ends[1]:g}, so the {kind} threshold is unknown. Try a narrower bracket."
        )
    if np.isnan(found):
        raise ValueError(
            f"There is no {kind} threshold between {ends[0]:g} and {ends[1]:g}. Widen the "
            "bracket, or check that this model has such a transition."
        )
    return found


def _check_model(model: AbstractModel, kind: Kind) -> None:
    """Raise unless this kind of threshold can be computed for the model."""
    checks.instance("What build returns", model, AbstractModel, "a model")
    model.sizes()
    if kind == "donoho_tanner":
        if not isinstance(model, GLM) or model.column_count is not None:
            raise ValueError("The Donoho-Tanner threshold is that of a GLM with one column.")
        if not model.ensemble.is_iid:
            raise ValueError(
                "The Donoho-Tanner threshold is that of a matrix with independent entries of one "
                f"variance, not of a {type(model.ensemble).__name__} ensemble."
            )
    elif not has_bayes_map(model):
        raise ValueError(
            f"The {kind} threshold needs a Bayes-optimal chain of real scalars, whose "
            "matrices have no covariances." + ensemble_obstacle(model.outline())
        )


@compiled
def _search(build: Build, ends: Array, kind: Kind) -> Array:
    """Return the threshold between the two `ends` of the bracket.

    The result is NaN if there is none, and ∞ if it would rest on a search that did not converge.
    """

    def parameter(position: Array) -> Array:
        """Map 0 to 1 onto the bracket: geometrically if it can, as noise may span decades."""
        is_positive = jnp.all(ends > 0)
        low, high = jnp.where(is_positive, jnp.log(jnp.where(is_positive, ends, 1)), ends)
        value = low + position * (high - low)
        return jnp.where(is_positive, jnp.exp(jnp.where(is_positive, value, 0)), value)

    def family(position: Array) -> BayesMap:
        return bayes_map(build(parameter(position)), ends.dtype)

    def margin(position: Array, _: None) -> tuple[Array, None]:
        model = cast(build(parameter(position)), ends.dtype)
        assert isinstance(model, GLM)
        assert model.prior is not None
        assert model.alpha is not None
        needed = least_alpha(model.prior.non_zero_share(), model.is_complex)
        return jnp.subtract(model.alpha, needed), None

    if kind == "donoho_tanner":
        return parameter(find_root(margin, ends.dtype).position)
    low, high = log_ratio_bounds(ends.dtype)
    if kind == "weak":
        root = _position_for_error(family, jnp.asarray(high - 2, ends.dtype))
        return jnp.where(root.is_sound, parameter(root.position), jnp.inf)

    # The curve, from no information to exact recovery, as ease: 0 at the hard end of the bracket.
    ratios = jnp.sinh(
        jnp.linspace(np.arcsinh(high - 2), np.arcsinh(0.7 * low), 44, dtype=ends.dtype)
    )
    roots = _curve(family, ratios)
    rises = roots.fall[jnp.argmin(jnp.abs(ratios))] > 0

    def oriented(position: Array) -> Array:
        return jnp.where(rises, position, 1 - position)

    def ease_of(roots: Root) -> Array:
        return jnp.where(
            jnp.isnan(roots.position),
            (roots.at_zero > 0).astype(ends.dtype),
            oriented(roots.position),
        )

    ease = ease_of(roots)
    drops = lax.cummax(ease) - ease
    trough = len(ease) - 1 - jnp.argmax(drops[::-1])
    peak = jnp.argmax(jnp.where(jnp.arange(len(ease)) <= trough, ease, -1))
    is_folded = drops[trough] > 10 * jnp.finfo(ends.dtype).eps ** 0.5

    if kind == "information":
        root = _energy_crossing(lambda s: family(oriented(s)), (ratios[peak] + ratios[trough]) / 2)
        folded, is_sound = root.position, root.is_sound
    else:
        index, sign = (peak, 1) if kind == "algorithmic" else (trough, -1)

        def refine(span: Array, _: None) -> tuple[Array, tuple[Array, Array]]:
            grid = jnp.linspace(span[0], span[1], 7)
            curve = _curve(family, grid)
            values = sign * ease_of(curve)
            return _either_side(grid, jnp.argmax(values)), (sign * values.max(), curve.is_sound)

        folds, sound = lax.scan(refine, _either_side(ratios, index), length=3)[1]
        folded, is_sound = folds[-1], sound.all()
    # With no fold, only a curve that levels off ends in exact recovery; another just goes on.
    before, last = (parameter(oriented(x)) for x in ease[-2:])
    levels_off = jnp.abs(before - last) < 0.02 * jnp.abs(last)
    found = jnp.where(is_folded, folded, jnp.where(levels_off, ease[-1], jnp.nan))
    found = jnp.where((found > 0) & (found < 1), parameter(oriented(found)), jnp.nan)
    return jnp.where(roots.is_sound.all() & (is_sound | ~is_folded), found, jnp.inf)


def _either_side(values: Array, index: Array) -> Array:
    """Return the two neighbours of `values[index]`. At an end, the value is its own neighbour."""
    return values[jnp.clip(index + jnp.array([-1, 1]), 0, len(values) - 1)]


def _curve(family: Family, ratios: Array) -> Root:
    """Return the position in the bracket at which each of `ratios` is a fixed log(error/power)."""
    return lax.map(lambda ratio: _position_for_error(family, ratio), ratios)


def _position_for_error(family: Family, ratio: Array) -> Root:
    """Find the position in the bracket at which log(error/power) = `ratio` is a fixed point.

    The entry `BayesMap.middle` is held at `ratio` while any others converge, and the root is where
    a step would not move it.
    """

    def drift(position: Array, others: Array) -> tuple[Array, Array]:
        bayes = family(position)
        held, (low, high), is_settled = bayes.middle, bayes.bounds, True

        def update(others: Array) -> Array:
            return bayes.update(jnp.insert(others, held, ratio))

        if len(others) > 0:
            # A last Newton step of this length leaves about its square.
            length = jnp.finfo(ratio.dtype).eps ** 0.25
            others, is_settled, *_ = newton_fixed_point(
                lambda x: jnp.delete(update(x), held), others, low, high + 4, length
            )
        return jnp.where(is_settled, update(others)[held] - ratio, jnp.nan), others

    return find_root(drift, ratio.dtype, jnp.full_like(family(0 * ratio).start(False)[1:], ratio))


def _energy_crossing(family: Family, divider: Array) -> Root:
    """Find the position at which the fixed point of low error gets the lowest free energy.

    A fixed point has low error if its log(error/power) is below `divider`.
    """

    def is_good(ease: Array, _: None) -> tuple[Array, None]:
        bayes = family(ease)

        def branch(informed: Array) -> tuple[Array, Array, Array]:
            point, is_settled, *_ = newton_fixed_point(
                bayes.update, bayes.start(informed), *bayes.bounds
            )
            return point[bayes.middle] < divider, bayes.potentials(point)[0], is_settled

        beyond, energies, settled = lax.map(branch, jnp.array([False, True]))
        is_lowest = beyond[1] & (beyond[0] | ~(energies[1] >= energies[0]))
        return jnp.where(
            settled.all(), jnp.where(is_lowest, 1, -jnp.ones_like(ease)), jnp.nan
        ), None

    return find_root(is_good, divider.dtype, is_sign=True)
