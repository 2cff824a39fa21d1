"""The implicit gradient of a state, only some parts of which solve a fixed-point equation."""

from collections.abc import Callable
from typing import TypeVar

import equinox as eqx
from jaxtyping import Array

from gamp_jax.autodiff.implicit import implicit

State = TypeVar("State")


def with_implicit_gradient(
    step: Callable[[State], State],
    state: State,
    variables: Callable[[State], State],
    is_settled: Array,
) -> State:
    """Return `state`, a fixed point of `step`, with the gradient of that fixed point.

    `variables` returns a state with None in place of each part that is no unknown of the equation,
    such as a count of steps. Differentiating fails when the program runs, unless `is_settled`.
    """

    def step_variables(values: State) -> State:
        return variables(step(eqx.combine(values, state)))

    return eqx.combine(implicit(step_variables, variables(state), is_settled), state)
