"""Damping: a fixed share, or one that switches itself on when a run flips between two states.

At finite size a matrix can have a singular value just past the edge of its large-size spectrum,
and the iteration then oscillates with period two. A little damping cures that. A run that
follows a steadily converging state evolution never triggers it.
"""

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from gamp_jax._utils import checks
from gamp_jax.engine.vertex import Rows
from gamp_jax.ranges import Fraction

_REVERSAL = 0.7
"""An update flips if its cosine with the last one is below minus this ..."""
_PERSISTENCE = 0.85
"""... and it is at least this share of the last one's size."""
_PATIENCE = 2
"""This many flips pass: a transient may overshoot at infinite size too."""
_INCREMENT, _MOST = 0.1, 0.7


class Damping(eqx.Module):
    share: Fraction | None = None
    """The share of its old value that a variable keeps."""
    adaptive: bool = eqx.field(static=True, default=False)
    """Whether a `OscillationDetector` on the estimate sets the share instead."""

    @classmethod
    def of(cls, damping: ArrayLike | None) -> "Damping":
        """From a user's `damping=`. At 0 it is left out of the compiled program."""
        if damping is None:
            return cls(adaptive=True)
        share = checks.rate("damping", damping)
        return cls(share if checks.is_traced(share) or share > 0 else None)

    def kept(self, step: Array, detector: "OscillationDetector | None") -> Array | None:
        if self.adaptive and detector is not None:
            return detector.damping
        return None if self.share is None else jnp.where(step == 0, 0, self.share)


class OscillationDetector(eqx.Module):
    flips: Float[Array, ""]
    update: Array
    """The estimate's last update."""
    power: Float[Array, ""]

    @property
    def damping(self) -> Float[Array, ""]:
        return jnp.clip(_INCREMENT * (self.flips - _PATIENCE), 0, _MOST)

    @classmethod
    def start(cls, estimate: Array) -> "OscillationDetector":
        zero = jnp.zeros((), estimate.real.dtype)
        return cls(zero, jnp.zeros_like(estimate), zero)

    def see(self, update: Array, rows: Rows) -> "OscillationDetector":
        update = lax.stop_gradient(update)
        power = lax.stop_gradient(rows.power(update))
        agreement = jnp.sum(rows.mean((jnp.conj(update) * self.update).real))
        flips = agreement < -_REVERSAL * jnp.sqrt(power) * jnp.sqrt(self.power)
        flips &= power > _PERSISTENCE**2 * self.power
        return OscillationDetector(self.flips + flips.astype(power.dtype), update, power)
