"""The four kinds of factor.

On the input side a field (B) and a precision (a) tilt a variable by exp(B x − a x²/2). On the
output side z has a mean (ω) and a variance (V), and the message is the score g = (ẑ − ω)/V.
Methods act on each row by itself.
"""

import abc
from typing import Any, ClassVar

import equinox as eqx
import jax
from jaxtyping import Array, Float

from gamp_jax import checks
from gamp_jax.engine.rules import Regularity
from gamp_jax.engine.vertex import At
from gamp_jax.numerics import cast, working_dtype


class AbstractInput(eqx.Module):
    """What the student believes about the signal."""

    regularity: ClassVar[Regularity] = "smooth"

    @abc.abstractmethod
    def denoise(self, field: Array, precision: Array) -> Array:
        """The estimate of x."""


class AbstractPenalty(AbstractInput):
    """Its message is the minimiser of penalty(w) + a w²/2 − B w."""

    @abc.abstractmethod
    def value(self, weights: Array) -> Array:
        """The penalty on each coordinate."""


class AbstractPrior(AbstractInput):
    """Its message is the posterior mean."""

    normals: eqx.AbstractClassVar[int]
    """How many standard normals `draw` takes for each row."""

    @abc.abstractmethod
    def posterior(self, field: Array, precision: Array) -> tuple[Array, Array]:
        """The mean and variance of the tilted law. At precision 0 they are the prior's."""

    @abc.abstractmethod
    def moments(self) -> tuple[Array, Array]:
        """The prior's mean and variance."""

    @abc.abstractmethod
    def draw(
        self, normals: Float[Array, "normals rows"], weighted: bool
    ) -> tuple[Array, Array | None]:
        """Map standard normals to samples, with weights for them only if `weighted`."""

    def denoise(self, field: Array, precision: Array) -> Array:
        return self.posterior(field, precision)[0]

    def sample(self, key: Array, size: int) -> Array:
        """Draw `size` independent values."""
        dtype = working_dtype(self)
        normals = jax.random.normal(checks.key(key), (self.normals, size), dtype)
        return cast(self, dtype).draw(normals, False)[0]


class AbstractOutput(eqx.Module):
    """What the student believes about the observations."""

    regularity: ClassVar[Regularity] = "smooth"
    classifies: ClassVar[bool] = False
    """Whether observations are labels, −1 or +1."""

    @abc.abstractmethod
    def score(self, y: Array, mean: Array, variance: Array) -> Array:
        """g = (ẑ − ω)/V, in a form that does not cancel as V goes to 0."""

    def usable_variance(self, y: Array, mean: Array, variance: Array, at: At) -> Array:
        """V, raised to the least value that these rows can resolve."""
        return variance

    def check(self, y: Any) -> None:
        """Raise a `ValueError` if `y` holds a value that this factor cannot explain."""
        if self.classifies:
            wanted = f"labels −1 or +1 for {type(self).__name__} (for 0/1 labels pass 2 * y - 1)"
            checks.require("y", y, lambda y: abs(y) == 1, wanted)


class AbstractLoss(AbstractOutput):
    """ẑ is the minimiser of loss(y, z) + (z − ω)²/(2V)."""

    @abc.abstractmethod
    def value(self, y: Array, z: Array) -> Array:
        """The loss on each row."""


class AbstractChannel(AbstractOutput):
    """A law P(y | z). ẑ is the posterior mean of z."""

    normals: eqx.AbstractClassVar[int]
    """How many standard normals `draw` takes for each row."""

    @abc.abstractmethod
    def draw(
        self, normals: Float[Array, "normals rows"], z: Array, weighted: bool
    ) -> tuple[Array, Array | None]:
        """Map standard normals to observations of `z`, with weights only if `weighted`."""

    def test_error(self, cosine: Array, teacher_variance: Array) -> Array | None:
        """The chance that sign(ω) misses a fresh label, if z and ω have this cosine."""
        return None
