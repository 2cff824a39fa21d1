"""Gradients of an entry point: by autodiff where that is right, and otherwise by differences.

If a parameter reaches a value that is marked `discontinuous`, autodiff would miss the rows that
cross the jump. So the run is repeated on either side of that parameter, with the same random
numbers. The same is done for metrics that count rows, and for a user's records that are step
functions, but only if the result depends on them.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Protocol, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.flatten_util import ravel_pytree
from jax.tree_util import DictKey, GetAttrKey
from jaxtyping import Array, PyTree

from gamp_jax._backend import is_transforming
from gamp_jax._utils import checks
from gamp_jax._utils.numerics import contract, with_leaves
from gamp_jax.autodiff.discontinuities import (
    AT_ZERO,
    GradientError,
    fail_if,
    hoisted,
    moves_a_draw,
    with_plain_refusals,
    withheld,
)
from gamp_jax.autodiff.step_functions import KeyPath, marked_steps
from gamp_jax.autodiff.step_size import FEWEST_ROWS, Axis, Sizes, difference
from gamp_jax.ranges import Kind, Range, ranges


class Outcome(Protocol):
    """An `Outcome` is a pytree that an entry point returns, such as a `Solution`."""

    @property
    def diverged(self) -> Array:
        """Return whether each run diverged."""
        ...


Result = TypeVar("Result", bound=Outcome)
Tree = TypeVar("Tree")

MOST_DIFFERENCES = 64
"""Differences are taken in at most this many numbers, since each costs two more runs."""
COUNTS = ("sparsity", "train_error")
"""These metrics count rows. So they are step functions, whose gradients need differences."""
_METRIC_FIELDS = GetAttrKey("metrics"), GetAttrKey("layers")
"""These fields of a result hold dictionaries of the model's metrics."""
_RECORD_FIELDS = GetAttrKey("record"), GetAttrKey("summary")
"""These fields of a result hold what the user's own functions returned."""
_ESTIMATE_FIELDS = GetAttrKey("covariance"), GetAttrKey("estimate")
"""These fields of a result hold its other measurements."""
_OVERLAP = DictKey("overlap")
"""An overlap may be mere noise, and the error beside it says the same, so it judges no step."""
_TOO_MANY = f"Differences can, but for at most {MOST_DIFFERENCES} numbers at once."


def with_right_gradients(run: Callable[[], Result], parameters: PyTree, rows: int) -> Result:
    """Return the result of `run`, with finite differences wherever autodiff would be wrong.

    The derivative covers every traced value that `run` closes over. The fields of `parameters`
    declare the ranges within which those may be moved. The result averages over about this many
    `rows`, which sets the step of a difference.
    """
    if not is_transforming():
        return run()
    evaluate, values = hoisted(run)
    known = dict(zip(map(id, jax.tree.leaves(parameters)), ranges(parameters), strict=True))
    found = [known.get(id(value), Range()) for value in values]
    units = [
        r.scale(jnp.real(value)) if eqx.is_inexact_array(value) else None
        for r, value in zip(found, values, strict=True)
    ]
    derivative = _Derivative(evaluate, [r.kind for r in found], rows)
    function = jax.custom_jvp(lambda values, _: evaluate(values))
    function.defjvp(derivative, symbolic_zeros=True)
    return function(values, lax.stop_gradient(units))


class _Derivative:
    """A `_Derivative` is the rule for the derivative of a run, as `jax.custom_jvp` takes it.

    `evaluate` maps the run's traced `values` to its result, and `kinds` names the range of each.
    Throughout, `units` are the sizes of changes that matter, `moving` and `chosen` are indices of
    values, and `along` holds the tangents of the chosen ones.
    """

    def __init__(
        self, evaluate: Callable[[Sequence[Array]], PyTree], kinds: list[Kind], rows: int
    ) -> None:
        self.evaluate, self.kinds, self.rows = evaluate, kinds, rows

    def __call__(self, primals: PyTree, tangents: PyTree) -> tuple[PyTree, PyTree]:
        (values, units), (tangents, _) = primals, tangents
        values = [jnp.asarray(value) for value in values]
        moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero)]
        tangents = [  # An atom among a mixture's variances is a constant.
            jnp.where(values[i] == 0, 0, tangent)
            if i in moving and self.kinds[i] == "positive" and values[i].ndim
            else tangent
            for i, tangent in enumerate(tangents)
        ]
        causes = self._discontinuous_values(values, moving)
        differenced, drawn = list(causes), [i for i in causes if moves_a_draw(causes[i])]
        smooth = [i for i in moving if i not in differenced]
        along = [tangents[i] for i in smooth]
        result, derivative = with_plain_refusals(lambda: self._autodiff(values, smooth, along))
        if not checks.is_traced(diverged := result.diverged) and np.any(diverged):
            raise GradientError("The run diverged, so it has no gradient. See its .status.")

        if differenced:
            floats = partial(eqx.filter, filter_spec=eqx.is_inexact_array)
            along = [tangents[i] for i in differenced]
            missed = with_plain_refusals(
                lambda: self._differences(differenced, floats, result, values, units, along, drawn)
            )
            derivative = eqx.apply_updates(derivative, missed)
        if smooth:
            derivative = self._with_counts(result, derivative, values, units, moving, tangents)
        return result, derivative

    def _with_counts(
        self,
        result: Outcome,
        derivative: Tree,
        values: list[Array],
        units: list[Array],
        moving: list[int],
        tangents: list[Array],
    ) -> Tree:
        """Return `derivative`, with finite differences for the results that are step functions.

        If too many numbers are `moving` for that, the derivatives of those results are withheld.
        """
        paths = [path for path, _ in jax.tree.leaves_with_path(derivative)]
        stepped: set[KeyPath] = set()
        if any(path[0] in _RECORD_FIELDS for path in paths):
            marked = marked_steps(jax.make_jaxpr(self.evaluate)(values).jaxpr)
            stepped = {(field, *path) for path in marked for field in _RECORD_FIELDS}
        places = [i for i, path in enumerate(paths) if _is_count(path) or path in stepped]
        if not places:
            return derivative

        def counts(result: PyTree) -> list[Array]:
            return [jax.tree.leaves(result)[place] for place in places]

        along = [tangents[i] for i in moving]
        if _entry_count(values, moving) <= MOST_DIFFERENCES:
            # Under a checkpoint these runs wait for the backward pass, which may not need them.
            lazily = jax.checkpoint(partial(self._differences, moving, counts))  # pyright: ignore[reportPrivateImportUsage]
            counted = lazily(result, values, units, along)
        else:
            message = (
                f"Autodiff cannot follow {', '.join(COUNTS)}, or a record or summary that rounds "
                f"or compares (maximum, minimum, abs and clip are fine). {_TOO_MANY}"
            )
            nothing = sum(jnp.sum(0 * tangent).real.astype(float) for tangent in along)
            counted = [
                withheld(message, jnp.array(True), jnp.full_like(count, nothing))
                for count in counts(derivative)
            ]
        return with_leaves(derivative, places, counted)

    def _as_function_of(
        self, values: Sequence[Array], chosen: list[int]
    ) -> Callable[[list[Array]], PyTree]:
        """Return the run as a function of the `chosen` values, with the others held fixed."""
        return lambda changed: self.evaluate(with_leaves(values, chosen, changed))

    def _autodiff(
        self, values: list[Array], chosen: list[int], along: list[Array]
    ) -> tuple[Outcome, PyTree]:
        """Return the result, and its derivative in the `chosen` values by forward-mode autodiff."""
        return jax.jvp(
            self._as_function_of(values, chosen), ([values[i] for i in chosen],), (along,)
        )

    def _discontinuous_values(
        self, values: list[Array], moving: list[int]
    ) -> dict[int, GradientError]:
        """Return the indices of the `moving` values that autodiff refuses, each with its error.

        Raise a `GradientError` if they hold more than `MOST_DIFFERENCES` numbers.
        """

        def objection(chosen: list[int]) -> GradientError | None:
            try:
                jax.eval_shape(lambda v: self._autodiff(v, chosen, [v[i] for i in chosen]), values)
            except GradientError as error:
                return error
            return None

        if (cause := objection(moving)) is None:
            return {}
        causes = {i: cause if len(moving) == 1 else objection([i]) for i in moving}
        differenced = {i: error for i, error in causes.items() if error}
        if _entry_count(values, differenced) > MOST_DIFFERENCES:
            raise GradientError(
                f"{cause} {_TOO_MANY} Here there are {_entry_count(values, differenced)}."
            )
        return differenced

    def _differences(
        self,
        chosen: list[int],
        part: Callable[[Outcome], Tree],
        result: Outcome,
        values: list[Array],
        units: list[Array],
        along: list[Array],
        drawn: Sequence[int] = (),
    ) -> Tree:
        """Return the derivative of `part(result)` in the `chosen` values, by finite differences.

        One difference is taken for each real number, and they are weighted by the tangents `along`.
        The values that are `drawn` move a teacher's discrete draw, and so may need a longer step.
        """
        given, axes = [values[i] for i in chosen], []
        for i, value in zip(chosen, map(_as_real, given), strict=True):
            kind = "real" if jnp.iscomplexobj(values[i]) else self.kinds[i]
            scale = jnp.broadcast_to(units[i].astype(value.dtype), value.shape)
            if kind == "positive":
                scale = scale if value.ndim else fail_if(AT_ZERO, value == 0, scale)
                scale = jnp.where(value == 0, 0, scale)
            # A rare outcome's probability must move far enough for some rows to change.
            is_chance = i in drawn and kind in ("fraction", "probabilities")
            least = jnp.full_like(value, is_chance * min(FEWEST_ROWS / self.rows, 0.05))
            axes.append(Axis(value, scale, *Range(kind).room(value), least))
        centre, unravel = ravel_pytree([axis.value for axis in axes])
        flat = Axis(*(ravel_pytree(field)[0] for field in zip(*axes, strict=True)))

        def run(index: Array, moved: Array) -> tuple[Tree, Sizes]:
            changed = []
            for i, value in zip(chosen, unravel(centre.at[index].set(moved)), strict=True):
                value = lax.complex(*value) if jnp.iscomplexobj(values[i]) else value
                changed.append(value / value.sum() if self.kinds[i] == "probabilities" else value)
            other = self._as_function_of(values, chosen)(changed)
            return part(other), _sizes(other)

        def slope(numbered: tuple[Array, Axis]) -> Tree:
            index, axis = numbered
            return difference(partial(run, index), (part(result), _sizes(result)), axis, self.rows)

        slopes = lax.map(slope, (np.arange(len(centre), dtype=np.int32), flat))
        weights = ravel_pytree([_as_real(tangent) for tangent in along])[0]
        return jax.tree.map(lambda slopes: contract(weights.astype(slopes.dtype), slopes), slopes)


def _as_real(value: Array) -> Array:
    """Return a real array as it is, and a complex one as its two parts stacked on a new axis."""
    return jnp.stack([value.real, value.imag]) if jnp.iscomplexobj(value) else value


def _sizes(result: Outcome) -> Sizes:
    """Return the mean magnitude of each measurement, by which a difference judges its step."""

    leaves = jax.tree.leaves_with_path(result)

    def of(*fields: object) -> Array:
        sizes = [
            jnp.abs(leaf).mean().astype(float)
            for path, leaf in leaves
            if path[0] in fields and eqx.is_inexact_array(leaf) and _OVERLAP not in path
        ]
        return jnp.array(sizes, float)

    return Sizes(of(*_METRIC_FIELDS, *_ESTIMATE_FIELDS), of(*_RECORD_FIELDS))


def _is_count(path: KeyPath) -> bool:
    """Return whether the leaf at this `path` within a result is one of the `COUNTS`."""
    return path[0] in _METRIC_FIELDS and path[-1] in map(DictKey, COUNTS)


def _entry_count(values: Sequence[Array], chosen: Iterable[int]) -> int:
    """Return the number of entries in the `values` whose indices are `chosen`."""
    return sum(values[i].size for i in chosen)
