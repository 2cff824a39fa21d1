"""This module raises errors about a user's function, even from within a compiled program."""

from typing import TypeVar

import equinox as eqx
import numpy as np
from jaxtyping import Array, Bool

from gamp_jax._utils import checks

Tree = TypeVar("Tree")


def refused(conditions: Bool[Array, "..."], value: Tree, *messages: str) -> Tree:
    """Return `value`, or raise the message of the first condition that holds.

    A `ValueError` is raised at once if possible, and otherwise the program fails when it runs.
    """
    if checks.is_traced(conditions):
        return eqx.branched_error_if(value, conditions.any(), conditions.argmax(), messages)
    if np.any(conditions):
        raise ValueError(messages[np.argmax(conditions)])
    return value
