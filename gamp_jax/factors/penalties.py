"""Penalties on the weights, in the objective Σ loss(y, A w) + penalty(w)."""

from typing import ClassVar

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from gamp_jax import checks
from gamp_jax.engine.rules import Regularity
from gamp_jax.factors.base import AbstractPenalty
from gamp_jax.numerics import divide


class L1(AbstractPenalty):
    """`lam` · ‖w‖₁."""

    lam: Array
    regularity: ClassVar[Regularity] = "continuous"

    def __init__(self, lam: ArrayLike) -> None:
        self.lam = checks.non_negative("lam", lam)

    def value(self, weights: Array) -> Array:
        return self.lam * jnp.abs(weights)

    def denoise(self, field: Array, precision: Array) -> Array:
        shrunk = jnp.where(jnp.abs(field) < self.lam, 0, field - jnp.sign(field) * self.lam)
        return divide(shrunk, precision)


class L2(AbstractPenalty):
    """`lam`/2 · ‖w‖²."""

    lam: Array

    def __init__(self, lam: ArrayLike) -> None:
        self.lam = checks.non_negative("lam", lam)

    def value(self, weights: Array) -> Array:
        return self.lam * weights**2 / 2

    def denoise(self, field: Array, precision: Array) -> Array:
        return divide(field, precision + self.lam)
