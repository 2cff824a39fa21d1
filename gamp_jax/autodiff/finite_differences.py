"""Gradients of an entry point: by autodiff where that is right, and otherwise by differences.

A parameter is rough if it reaches a value marked `discontinuous`. Autodiff would miss the rows that
cross the jump, so the run is repeated on either side of it, with the same random numbers. The
same is done for metrics that count rows, and for a user's records that are step functions, but
only if the result depends on them.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.flatten_util import ravel_pytree
from jaxtyping import Array

from gamp_jax._backend import is_transforming
from gamp_jax._utils import checks
from gamp_jax._utils.numerics import contract, with_leaves
from gamp_jax.autodiff.discontinuities import (
    AT_ZERO,
    DRAWN,
    GradientError,
    fail_if,
    hoisted,
    with_plain_refusals,
    withheld,
)
from gamp_jax.autodiff.step_functions import marked_steps
from gamp_jax.autodiff.step_size import FEWEST_ROWS, Axis, Sizes, difference
from gamp_jax.ranges import Kind, Range, ranges

Result = TypeVar("Result")

MOST_DIFFERENCES = 64
"""Each number costs two more runs."""
COUNTS = ("sparsity", "train_error")
"""The metrics that are step functions, whose gradients need differences."""
_IS_COUNT = re.compile(rf"\.(metrics|layers\[\d+\])\['({'|'.join(COUNTS)})'\]")
_OWN = (".record", ".summary")
_TOO_MANY = f"Differences can, but for at most {MOST_DIFFERENCES} numbers at once."


def with_right_gradients(run: Callable[[], Result], parameters: Any, rows: int) -> Result:
    """The result of `run`, which reads `parameters` and averages over about `rows` rows."""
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
    def __init__(self, evaluate: Callable[[Any], Any], kinds: list[Kind], rows: int) -> None:
        self.evaluate, self.kinds, self.rows = evaluate, kinds, rows

    def __call__(self, primals: Any, tangents: Any) -> tuple[Any, Any]:
        (values, units), (tangents, _) = primals, tangents
        values = [jnp.asarray(value) for value in values]
        moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero)]
        tangents = [  # An atom among a mixture's variances is a constant.
            jnp.where(values[i] == 0, 0, tangent)
            if i in moving and self.kinds[i] == "positive" and values[i].ndim
            else tangent
            for i, tangent in enumerate(tangents)
        ]
        causes = self._rough(values, moving)
        rough, drawn = list(causes), [i for i in causes if DRAWN in str(causes[i])]
        smooth = [i for i in moving if i not in rough]
        along = [tangents[i] for i in smooth]
        result, derivative = with_plain_refusals(lambda: self._autodiff(values, smooth, along))
        if not checks.is_traced(diverged := result.diverged) and np.any(diverged):
            raise GradientError("The run diverged, so it has no gradient. See its .status.")

        if rough:
            floats = partial(eqx.filter, filter_spec=eqx.is_inexact_array)
            along = [tangents[i] for i in rough]
            missed = with_plain_refusals(
                lambda: self._differences(rough, floats, result, values, units, along, drawn)
            )
            derivative = eqx.apply_updates(derivative, missed)
        if smooth:
            derivative = self._with_counts(result, derivative, values, units, moving, tangents)
        return result, derivative

    def _with_counts(
        self,
        result: Any,
        derivative: Any,
        values: Any,
        units: Any,
        moving: list[int],
        tangents: Any,
    ) -> Any:
        """`derivative`, with that of the metrics and records that are step functions put right."""
        paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(derivative)]
        stepped: set[str] = set()
        if any(path.startswith(_OWN) for path in paths):
            marked = marked_steps(jax.make_jaxpr(self.evaluate)(values).jaxpr)
            stepped = {field + path for field in _OWN for path in marked}
        places = [i for i, path in enumerate(paths) if _IS_COUNT.fullmatch(path) or path in stepped]
        if not places:
            return derivative

        def counts(result: Any) -> list[Array]:
            return [jax.tree.leaves(result)[place] for place in places]

        along = [tangents[i] for i in moving]
        if _size(values, moving) <= MOST_DIFFERENCES:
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

    def _partly(self, values: Sequence[Any], chosen: list[int]) -> Callable[[Any], Any]:
        return lambda changed: self.evaluate(with_leaves(values, chosen, changed))

    def _autodiff(self, values: Any, chosen: list[int], along: list[Array]) -> tuple[Any, Any]:
        return jax.jvp(self._partly(values, chosen), ([values[i] for i in chosen],), (along,))

    def _rough(self, values: Any, moving: list[int]) -> dict[int, GradientError]:
        """The `moving` values that autodiff cannot follow, each with the reason."""

        def objection(chosen: list[int]) -> GradientError | None:
            try:
                jax.eval_shape(lambda v: self._autodiff(v, chosen, [v[i] for i in chosen]), values)
            except GradientError as error:
                return error
            return None

        if (cause := objection(moving)) is None:
            return {}
        causes = {i: cause if len(moving) == 1 else objection([i]) for i in moving}
        rough = {i: error for i, error in causes.items() if error}
        if _size(values, rough) > MOST_DIFFERENCES:
            raise GradientError(f"{cause} {_TOO_MANY} Here there are {_size(values, rough)}.")
        return rough

    def _differences(
        self,
        chosen: list[int],
        part: Callable[[Any], Any],
        result: Any,
        values: Any,
        units: Any,
        along: Any,
        drawn: Sequence[int] = (),
    ) -> Any:
        """The derivative of `part(result)` along the tangents of the `chosen` values.

        Those that are `drawn` move a teacher's discrete draw.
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

        def run(index: Array, moved: Array) -> tuple[Any, Sizes]:
            changed = []
            for i, value in zip(chosen, unravel(centre.at[index].set(moved)), strict=True):
                value = lax.complex(*value) if jnp.iscomplexobj(values[i]) else value
                changed.append(value / value.sum() if self.kinds[i] == "probabilities" else value)
            other = self._partly(values, chosen)(changed)
            return part(other), _sizes(other)

        def slope(numbered: tuple[Array, Axis]) -> Any:
            index, axis = numbered
            return difference(partial(run, index), (part(result), _sizes(result)), axis, self.rows)

        slopes = lax.map(slope, (np.arange(len(centre), dtype=np.int32), flat))
        weights = ravel_pytree([_as_real(tangent) for tangent in along])[0]
        return jax.tree.map(lambda slopes: contract(weights.astype(slopes.dtype), slopes), slopes)


def _as_real(value: Array) -> Array:
    return jnp.stack([value.real, value.imag]) if jnp.iscomplexobj(value) else value


def _sizes(result: Any) -> Sizes:
    """The mean magnitude of each measurement, by which a difference judges its step."""

    def of(*fields: str) -> Array:
        leaves = jax.tree.leaves_with_path([getattr(result, field, None) for field in fields])
        # An overlap may be mere noise, and the error beside it says the same.
        sizes = [
            jnp.abs(leaf).mean().astype(float)
            for path, leaf in leaves
            if eqx.is_inexact_array(leaf) and "overlap" not in jax.tree_util.keystr(path)
        ]
        return jnp.array(sizes, float)

    return Sizes(of("metrics", "layers", "covariance", "estimate"), of("record", "summary"))


def _size(values: Any, chosen: Iterable[int]) -> int:
    return sum(values[i].size for i in chosen)
