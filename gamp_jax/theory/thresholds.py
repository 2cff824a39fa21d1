"""`threshold`: where a family of models changes phase.

Iterating at each parameter crawls near a transition, and cannot tell a jump from a steep slope.
So the curve of fixed points is traced the other way round: for each error, the parameter at which
that error is a fixed point. Transitions are the folds and the ends of this curve.
"""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.stats import norm
from jaxtyping import Array, ArrayLike

from gamp_jax import checks
from gamp_jax.compiling import compiled, is_transforming
from gamp_jax.functions import as_pytree, captured
from gamp_jax.models.base import AbstractModel
from gamp_jax.models.glm import GLM
from gamp_jax.numerics import cast, divide
from gamp_jax.theory.bayes import BayesMap, has_scalar_blocks
from gamp_jax.theory.fixed_points import bayes_map
from gamp_jax.theory.nodes import log_ratio_bounds
from gamp_jax.theory.settle import settle

Kind = Literal["algorithmic", "information", "spinodal", "weak", "donoho_tanner"]
Build = Callable[[Array], AbstractModel]
Family = Callable[[Array], BayesMap]
"""From a position in the bracket, 0 to 1."""


def threshold(
    build: Build, bracket: tuple[ArrayLike, ArrayLike], *, kind: Kind = "algorithmic"
) -> Array:
    """The value of a parameter, within `bracket`, at which `build(parameter)` changes phase.

    The parameter must make the problem steadily easier, or steadily harder. With no threshold in
    the bracket this raises a `ValueError`; under a transform it returns NaN.

    Args:
        kind: `"algorithmic"`: AMP's error jumps, or reaches 0.
            `"information"`: the best possible error does.
            `"spinodal"`: the fixed point of low error appears.
            `"weak"`: AMP starts to do better than chance.
            `"donoho_tanner"`: L1 minimisation recovers a noiseless GLM's sparse signal.
    """
    if kind not in get_args(Kind):
        raise ValueError(f"kind must be one of {get_args(Kind)}, not {kind!r}.")
    checks.instance("build", build, Callable, "a function from a number to a model")
    ends = checks.vector("bracket", bracket, 2)
    checks.require("bracket", ends, lambda x: x[0] != x[::-1][0], "two different numbers")
    for end in ends:
        _check_model(build(end), kind)
    build, dtype = as_pytree(build), jax.dtypes.canonicalize_dtype(float)
    if is_transforming():
        return _search(build, jnp.asarray(ends, dtype), kind, captured(build))
    with jax.enable_x64():  # Folds are flat, so finding one takes more digits than stating it.
        found = np.asarray(_search(build, jnp.asarray(ends, float), kind, captured(build)))
    if np.isnan(found):
        raise ValueError(
            f"There is no {kind} threshold between {ends[0]:g} and {ends[1]:g}. Widen the "
            "bracket, or check that this model has such a transition."
        )
    return jnp.asarray(found, dtype)


def _check_model(model: AbstractModel, kind: Kind) -> None:
    checks.instance("What build returns", model, AbstractModel, "a model")
    model.sizes()
    if kind == "donoho_tanner":
        if not isinstance(model, GLM) or model.width is not None:
            raise ValueError("The Donoho-Tanner threshold is that of a GLM with one column.")
    elif not (model.is_bayes_optimal and has_scalar_blocks(model.outline())):
        raise ValueError(
            f"The {kind} threshold needs a Bayes-optimal model of scalar variables, whose "
            "matrices have no covariances."
        )


@compiled
def _search(build: Build, ends: Array, kind: Kind, _: Any) -> Array:
    def parameter(position: Array) -> Array:
        return ends[0] + position * (ends[1] - ends[0])

    def family(position: Array) -> BayesMap:
        return bayes_map(build(parameter(position)), ends.dtype)

    if kind == "donoho_tanner":
        return parameter(
            _root(lambda s: _l1_margin(cast(build(parameter(s)), ends.dtype)), ends.dtype).position
        )
    low, high = log_ratio_bounds(ends.dtype)
    if kind == "weak":
        return parameter(
            _root(
                lambda s: _drift(family(s), jnp.asarray(high - 2, ends.dtype)), ends.dtype
            ).position
        )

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
            (roots.first > 0).astype(ends.dtype),
            oriented(roots.position),
        )

    ease = ease_of(roots)
    drops = lax.cummax(ease) - ease
    trough = len(ease) - 1 - jnp.argmax(drops[::-1])
    peak = jnp.argmax(jnp.where(jnp.arange(len(ease)) <= trough, ease, -1))
    is_folded = drops[trough] > 10 * jnp.finfo(ends.dtype).eps ** 0.5

    if kind == "information":
        folded = _crossing(lambda s: family(oriented(s)), (ratios[peak] + ratios[trough]) / 2)
    else:
        index, sign = (peak, 1) if kind == "algorithmic" else (trough, -1)
        span = ratios[jnp.clip(index + jnp.array([-1, 1]), 0, len(ratios) - 1)]

        def refine(span: Array, _: None) -> tuple[Array, Array]:
            grid = jnp.linspace(span[0], span[1], 7)
            values = sign * ease_of(_curve(family, grid))
            return grid[
                jnp.clip(jnp.argmax(values) + jnp.array([-1, 1]), 0, 6)
            ], sign * values.max()

        folded = lax.scan(refine, span, length=3)[1][-1]
    found = jnp.where(is_folded, folded, ease[-1])
    return jnp.where((found > 0) & (found < 1), parameter(oriented(found)), jnp.nan)


class Root(NamedTuple):
    position: Array
    """NaN if the function has one sign at both ends."""
    first: Array
    """The function at position 0."""
    fall: Array
    """That, less the function at position 1."""


def _root(function: Callable[[Array], Array], dtype: Any, halvings: int = 12) -> Root:
    """Bisect from 0 to 1, then interpolate. One loop, so that `function` is compiled once."""

    def probe(carry: tuple[Array, Array], index: Array) -> tuple[tuple[Array, Array], Array]:
        ends, values = carry
        position = jnp.where(index < 2, index.astype(dtype), ends.mean())
        value = function(position)
        side = jnp.where(index < 2, index == 1, (value > 0) != (values[0] > 0))
        replaced = jnp.array([False, True]) == side
        return (jnp.where(replaced, position, ends), jnp.where(replaced, value, values)), value

    start = jnp.zeros(2, dtype), jnp.zeros(2, dtype)
    (ends, values), seen = lax.scan(probe, start, jnp.arange(halvings + 2))
    position = ends[0] + (ends[1] - ends[0]) * divide(values[0], values[0] - values[1])
    return Root(
        jnp.where((seen[0] > 0) != (seen[1] > 0), position, jnp.nan), seen[0], seen[0] - seen[1]
    )


def _curve(family: Family, ratios: Array) -> Root:
    return lax.map(lambda ratio: _root(lambda s: _drift(family(s), ratio), ratios.dtype, 9), ratios)


def _drift(bayes: BayesMap, ratio: Array) -> Array:
    """How a sweep moves log(error/power) of one unknown, held at `ratio` as the rest settle."""
    point = jnp.full_like(bayes.start(False), ratio)
    if len(point) > 1:
        held = bayes.middle
        low, high = bayes.bounds
        point = settle(lambda x: bayes.update(x).at[held].set(ratio), point, low, high + 4).point
        return bayes.update(point)[held] - ratio
    return bayes.update(point)[0] - ratio


def _crossing(family: Family, divider: Array) -> Array:
    """Where the fixed point beyond the fold, below `divider`, gets the lowest free energy."""

    def is_good(ease: Array) -> Array:
        bayes = family(ease)

        def branch(informed: Array) -> tuple[Array, Array]:
            point = settle(bayes.update, bayes.start(informed), *bayes.bounds).point
            return point[bayes.middle] < divider, bayes.free_energy(point)

        beyond, energies = lax.map(branch, jnp.array([False, True]))
        return jnp.where(
            beyond[1] & (beyond[0] | (energies[1] < energies[0])), 1, -jnp.ones_like(ease)
        )

    return _root(is_good, divider.dtype, 18).position


def _l1_margin(model: Any) -> Array:
    """alpha, less what L1 minimisation needs: the statistical dimension of its descent cone."""
    density = model.prior.density()
    cut = jnp.linspace(0, 8, 8001, dtype=density.dtype)
    tail = (1 + cut**2) * norm.cdf(-cut) - cut * norm.pdf(cut)
    return model.alpha - jnp.min(density * (1 + cut**2) + 2 * (1 - density) * tail)
