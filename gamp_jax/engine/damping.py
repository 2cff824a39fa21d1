"""Damping keeps a share of each old variable: a fixed share, or one that oscillation sets.

At finite size a matrix can have a singular value just past the edge of its large-size spectrum, and
the iteration then oscillates with period two. A little damping cures that. A run that follows a
steadily converging state evolution never triggers it.
"""

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from gamp_jax._utils import checks
from gamp_jax.engine.vertex import Rows
from gamp_jax.ranges import Fraction

_REVERSAL = 0.7
"""An update counts as a flip only if its cosine with the last update is below minus this."""
_PERSISTENCE = 0.85
"""An update counts as a flip only if it has at least this share of the last update's norm."""
_PATIENCE = 2
"""This many flips bring no damping, since a transient may overshoot at infinite size too."""
_INCREMENT = 0.1
"""Each further flip adds this much to the damping."""
_MOST = 0.7
"""Flips never raise the damping above this."""


class Damping(eqx.Module):
    """A `Damping` says how much of its old value a variable keeps: x ← x + share·(x_old − x)."""

    share: Fraction | None = None
    """A variable keeps this share of its old value. None leaves damping out of the program."""
    adaptive: bool = eqx.field(static=True, default=False)
    """If this is True, an `OscillationDetector` on the estimate sets the share instead."""

    @classmethod
    def of(cls, damping: ArrayLike | None) -> "Damping":
        """Check a user's `damping=`, and return it as a `Damping`.

        None gives adaptive damping. A damping of 0 is left out of the compiled program.
        """
        if damping is None:
            return cls(adaptive=True)
        share = checks.rate("damping", damping)
        return cls(share if checks.is_traced(share) or share > 0 else None)

    def kept(self, step: Array, detector: "OscillationDetector | None") -> Array | None:
        """Return the share that a variable keeps at this step, or None if there is no damping.

        Step 0 keeps nothing, since the start was produced by no message.
        """
        if self.adaptive and detector is not None:
            return detector.damping
        return None if self.share is None else jnp.where(step == 0, 0, self.share)


class OscillationDetector(eqx.Module):
    """An `OscillationDetector` counts the steps at which the estimate's update turns back."""

    flips: Float[Array, ""]
    """So many updates have reversed the one before without shrinking much."""
    update: Array
    """The estimate last changed by this much."""
    power: Float[Array, ""]
    """The last update has this mean square."""

    @property
    def damping(self) -> Float[Array, ""]:
        """The flips so far call for this share of damping."""
        return jnp.clip(_INCREMENT * (self.flips - _PATIENCE), 0, _MOST)

    @classmethod
    def start(cls, estimate: Array) -> "OscillationDetector":
        """Return a detector that has seen no update of an array like `estimate`."""
        zero = jnp.zeros((), estimate.real.dtype)
        return cls(zero, jnp.zeros_like(estimate), zero)

    def see(self, update: Array, rows: Rows) -> "OscillationDetector":
        """Return the detector after the estimate, which has these `rows`, has moved by `update`."""
        update = lax.stop_gradient(update)
        power = lax.stop_gradient(rows.power(update))
        agreement = jnp.sum(rows.mean((jnp.conj(update) * self.update).real))
        flips = agreement < -_REVERSAL * jnp.sqrt(power) * jnp.sqrt(self.power)
        flips &= power > _PERSISTENCE**2 * self.power
        return OscillationDetector(self.flips + flips.astype(power.dtype), update, power)
