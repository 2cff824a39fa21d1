"""Find out what users' functions compute, in a form that another process can compare."""

import operator
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import partial

import jax
import numpy as np
from jaxtyping import Array, ArrayLike, PyTree

from gamp_jax._backend.compiling import compiled
from gamp_jax._backend.tracing.keys import as_text
from gamp_jax._backend.tracing.outlines import Outline, Slot, split
from gamp_jax._backend.tracing.recording import (
    Opaque,
    UsersFunctions,
    record,
    traced_call,
    with_stand_ins,
)
from gamp_jax._backend.tracing.traces import Trace, trace

Summaries = dict[str, np.ndarray]


class Prober:
    """A `Prober` summarises each call that `function` makes to users' code in its arguments.

    A call has two summaries. One is of its results on probe inputs, and is labelled by the shapes
    of those inputs. The other is of its constants, and is labelled by its trace too. If the calls
    cannot be traced by themselves, the whole of `function` is run and summarised instead.

    Checkpoints store digests of the labels, so a label's text must never change.

    Args:
        name: labels the result of the whole `function`.
        make_inputs: takes the path and the shape of each array argument of a call. It returns the
            values of each, stacked along a first axis of rounds. The call is made once a round.
        summarise: takes a label and a pytree of values, and returns their summary under a name.
    """

    def __init__(
        self,
        function: Callable[..., PyTree],
        name: str,
        make_inputs: Callable[[list[tuple[str, jax.ShapeDtypeStruct]]], list[ArrayLike]],
        summarise: Callable[[str, PyTree], Summaries],
    ) -> None:
        self._function, self._name = function, name
        self._make_inputs, self._summarise = make_inputs, summarise
        self._calls: dict[Hashable, tuple[Outline, ...]] = {}
        self._programs: dict[Hashable, Callable[..., list[Array]]] = {}
        self._last: tuple[Hashable, UsersFunctions, Summaries] = None, [], {}

    def summaries(
        self, arguments: tuple[PyTree, ...], size: Hashable, make_layout: Callable[[], PyTree]
    ) -> Summaries:
        """Return the summaries of the users' code in `function(*arguments, make_layout())`.

        The layout sets the shapes, and holds no code of the user's. It is made, and `function` is
        traced, only if the calls found earlier for this structure and `size` will not serve.
        """
        hidden, functions = with_stand_ins(arguments)
        form, found = (jax.tree.structure(hidden), size), None
        if form == self._last[0] and all(map(operator.is_, functions, self._last[1])):
            return self._last[2]
        if form in self._calls:
            with suppress(TypeError, ValueError):  # These functions need other shapes.
                found = self._of_calls(self._calls[form], functions)
        if found is None:
            layout = make_layout()
            try:
                recording = record(
                    lambda *args: self._function(*args, layout), split(hidden)[0], functions, False
                )
            except Opaque:
                return self._of_whole(*arguments, layout)
            self._calls[form] = tuple(recording.calls)
            found = self._of_calls(self._calls[form], functions)
        self._last = form, functions, found
        return found

    def _of_whole(self, *arguments: PyTree) -> Summaries:
        """Return the summaries of the result and of the constants of `function(*arguments)`."""
        traced, constants = trace(self._function, split(arguments)[0])
        found = self._summarise(self._name, compiled(self._function)(*arguments))
        return found | self._summarise(as_text(traced.key), constants)

    def _of_calls(self, calls: tuple[Outline, ...], functions: UsersFunctions) -> Summaries:
        """Return the summaries of the results and of the constants of each recorded call."""
        found = {}
        for call in calls:
            traced, constants = traced_call(call, functions)
            if traced.key not in self._programs:
                self._programs[traced.key] = jax.jit(partial(_each_round, traced.with_safe_sums()))
            abstract = call.filled(slot.abstract() for slot in call.slots())
            leaves = jax.tree.leaves_with_path(abstract)
            named = [(jax.tree_util.keystr(path), leaf) for path, leaf in leaves]
            arrays = [(name, x) for name, x in named if isinstance(x, jax.ShapeDtypeStruct)]
            results = self._programs[traced.key](constants, self._make_inputs(arrays))
            label = repr([(name, getattr(leaf, "shape", leaf)) for name, leaf in named])
            fixed = [x for x in traced.result.leaves if type(x) is not Slot]
            found |= self._summarise(label, [results, fixed])
            found |= self._summarise(label + as_text(traced.key), constants)
        return found


def _each_round(traced: Trace, constants: list[Array], inputs: list[Array]) -> list[Array]:
    """Return the results of a traced call for each entry along the first axis of its `inputs`."""
    if not inputs:
        return traced.evaluate(constants)
    return jax.lax.map(lambda arrays: traced.evaluate([*constants, *arrays]), inputs)
