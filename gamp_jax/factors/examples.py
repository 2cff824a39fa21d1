"""This module lets a teacher draw its signal from the user's own examples, such as images."""

from typing import ClassVar

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from gamp_jax._utils import checks
from gamp_jax.factors.base import AbstractPrior
from gamp_jax.factors.discrete import uniform_from
from gamp_jax.factors.shortcuts import shortcut
from gamp_jax.ranges import Constant

_TEACHER_ONLY = "Examples is a teacher only, and has no density."


class Examples(AbstractPrior):
    """The whole signal is one of `signals`, [count, ...], flattened and picked at random.

    The signals' length sets the model's size. This prior is a teacher only.
    """

    signals: Constant
    teacher_only: ClassVar[str | None] = shortcut(
        "Examples is a teacher only: give the student as denoiser=."
    )

    def __init__(self, signals: ArrayLike) -> None:
        signals = checks.finite("signals", signals)
        if signals.ndim < 2 or signals.size == 0:
            raise ValueError(f"signals must be [count, ...], not of shape {signals.shape}.")
        self.signals = signals.reshape(len(signals), -1)

    @property
    def signal_length(self) -> int:
        return self.signals.shape[1]

    def moments(self) -> tuple[Array, Array]:
        return jnp.mean(self.signals), jnp.var(self.signals)

    def draw(self, normals: Array, weighted: bool) -> tuple[Array, None]:
        count = len(self.signals)
        index = jnp.minimum((count * uniform_from(normals[0, 0])).astype(jnp.int32), count - 1)
        return jnp.resize(self.signals[index], normals.shape[1:]), None

    def posterior(self, field: Array, precision: Array) -> tuple[Array, Array]:
        raise TypeError(_TEACHER_ONLY)

    def log_density(self, observed: Array, noise: Array) -> Array:
        raise TypeError(_TEACHER_ONLY)
