"""The four kinds of factor.

On the input side a field (B) and a precision (a) tilt a variable by exp(B x − a x²/2). On the
output side z has a mean (ω) and a variance (V), and the message is the score g = (ẑ − ω)/V.

Methods act on each row by itself. For a vector, a and V are scalars or have one value a row. For
a variable with q columns they are q×q.
"""

import abc
from typing import Any, ClassVar, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from gamp_jax._utils import checks
from gamp_jax._utils.numerics import cast, contract, last_axis, squared, working_dtype
from gamp_jax._utils.quadrature import Landmark, legendre, panels
from gamp_jax.engine.rules import Regularity
from gamp_jax.engine.vertex import At
from gamp_jax.factors.coupled import coupled_step_by_row


class AbstractInput(eqx.Module):
    """What the student believes about the signal."""

    regularity: ClassVar[Regularity] = "smooth"

    @property
    def takes_complex(self) -> bool:
        return False

    @abc.abstractmethod
    def denoise(self, field: Array, precision: Array) -> Array:
        """The estimate of x."""


class AbstractPenalty(AbstractInput):
    """Its message is the minimiser of penalty(w) + a w²/2 − B w."""

    regularity: ClassVar[Regularity] = "continuous"

    @abc.abstractmethod
    def value(self, weights: Array) -> Array:
        """The penalty's terms, which sum to it."""

    @abc.abstractmethod
    def shrink(self, field: Array, precision: Array) -> Array:
        """The minimiser when a is a number: a scalar, or of a shape that broadcasts with B."""

    def elastic_net(self) -> tuple[Array | float, Array | float] | None:
        """Return (l1, l2) if the penalty is l1 ‖w‖₁ + l2 ‖w‖²/2, and otherwise None."""
        return None

    def row_weights(self) -> Array | None:
        """Return the weight of each coordinate, or None if the penalty treats them alike."""
        return None

    def curvature(self) -> Array | None:
        """lam, if the penalty is lam/2 ‖w‖²: its steps are then linear solves."""
        return None

    def denoise(self, field: Array, precision: Array) -> Array:
        if field.ndim < 2:
            return self.shrink(field, precision)
        return coupled_step_by_row(self.shrink, self.curvature(), field, precision)


class AbstractPrior(AbstractInput):
    """Its message is the posterior mean."""

    is_gaussian: ClassVar[bool] = False
    """Whether the law is one Gaussian, so that the posterior mean is linear in the field."""

    @property
    def columns(self) -> int | None:
        """The length (q) of a row, if rows are vectors."""
        return None

    @property
    def normals(self) -> int:
        """How many standard normals `draw` takes for each row."""
        return 1

    @abc.abstractmethod
    def posterior(self, field: Array, precision: Array) -> tuple[Array, Array]:
        """The mean and (co)variance of the tilted law. At precision 0 they are the prior's."""

    @abc.abstractmethod
    def draw(
        self, normals: Float[Array, "normals rows"], weighted: bool
    ) -> tuple[Array, Array | None]:
        """Map standard normals to samples, with weights for them only if `weighted`."""

    @abc.abstractmethod
    def log_density(self, observed: Array, noise: Array) -> Array:
        """The log-density of x + N(0, `noise`) at `observed`."""

    def landmarks(self) -> list[Landmark]:
        """Where the law has its mass, atoms and kinks, for quadrature."""
        return [Landmark(*self.moments())]

    def moments(self) -> tuple[Array, Array]:
        """The prior's mean and (co)variance."""
        zero = jnp.zeros((), working_dtype(self))
        return self.posterior(zero, zero)

    def residual(self, field: Array, precision: Array) -> Array:
        """B − a x̂. Where this prior is a channel's noise, this is the score."""
        return field - precision * self.denoise(field, precision)

    def non_zero_share(self) -> Array:
        """The probability that x is not 0."""
        return jnp.ones(())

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

    @property
    def takes_complex(self) -> bool:
        return False

    @property
    def classifies(self) -> bool:
        """Whether observations are labels: −1 or +1, or with columns one-hot."""
        return False

    @property
    def shapes(self) -> tuple[int, ...]:
        """The numbers of axes that z may have: 1 for a vector, 2 with columns."""
        return (1,)

    @abc.abstractmethod
    def score(self, y: Array, mean: Array, variance: Array) -> Array:
        """g = (ẑ − ω)/V, in a form that does not cancel as V goes to 0."""

    def row_score(self, y: Array, mean: Array, variance: Array, at: At) -> Array:
        """The score for z with columns, if `shapes` allows them."""
        raise TypeError(f"{type(self).__name__} takes one column, not {mean.shape[1]}.")

    def even_score(self, y: Array, mean: Array, variance: Array, at: At) -> Array:
        """`row_score` when V is a number, or one for each row, times the identity."""
        identity = jnp.eye(mean.shape[1], dtype=variance.dtype)
        return self.row_score(y, mean, contract(variance, identity, 0), at)

    def gaussian_noise(self) -> Array | float | None:
        """Return σ² if the score is (y − ω)/(σ² + V), as for Gaussian noise, and otherwise None."""
        return None

    def usable_variance(self, mean: Array, variance: Array, at: At) -> Array:
        """V, raised to the least value that these rows can resolve."""
        return variance

    def kinks(self) -> list[Array]:
        """The values of z at which the factor changes abruptly, whatever y is."""
        return []

    def encode(self, y: Any) -> Array:
        """Check a user's observations, and return them as `score` takes them."""
        y = checks.finite("y", y, self.takes_complex)
        if self.classifies:
            wanted = f"labels −1 or +1 for {type(self).__name__} (for 0/1 labels pass 2 * y - 1)"
            checks.require("y", y, lambda y: abs(y) == 1, wanted)
        return y


class AbstractLoss(AbstractOutput):
    """ẑ is the minimiser of loss(y, z) + (z − ω)²/(2V)."""

    family: ClassVar[Literal["gaussian", "binomial", "multinomial"] | None] = None
    """The law whose negative log-likelihood the loss is, if it is one of these three."""

    @abc.abstractmethod
    def value(self, y: Array, z: Array) -> Array:
        """The loss on each row."""


class AbstractChannel(AbstractOutput):
    """A law P(y | z). ẑ is the posterior mean of z."""

    @property
    def may_be_even(self) -> bool:
        """Whether P(y | z) can equal P(y | −z), so that a run may need a spectral start."""
        return False

    @property
    def is_additive(self) -> bool:
        """Whether the law of y − z is the same for every z."""
        return False

    def blur(self) -> Any:
        """The variance over which the channel's own noise smooths its kinks."""
        return 0.0

    @property
    def normals(self) -> int:
        """How many standard normals `draw` takes for each row."""
        return 1

    @abc.abstractmethod
    def draw(
        self, normals: Float[Array, "normals rows"], z: Array, weighted: bool
    ) -> tuple[Array, Array | None]:
        """Map standard normals to observations of `z`, with weights only if `weighted`."""

    @abc.abstractmethod
    def log_evidence(self, y: Array, mean: Array, variance: Array) -> Array:
        """log P(y) for z ~ N(ω, V): a probability at atoms, and otherwise a density."""

    @abc.abstractmethod
    def outcomes(self, mean: Array, variance: Array, split: int) -> tuple[Array, Array]:
        """Quadrature nodes for y and their probabilities, [rows, nodes], for z ~ N(ω, V)."""

    def noise_entropy(self, power: Array) -> Array:
        """The entropy of y given z, for z ~ N(0, `power`). It is −∞ if y reveals z exactly."""
        landmarks = [Landmark(0.0, power), *(Landmark(k, power / 100) for k in self.kinks())]
        z, weights = legendre(panels(landmarks, power, fine=True), 8)
        weights *= jnp.exp(-(z**2) / (2 * power))
        return weights @ self.entropy(z, jnp.finfo(z.dtype).eps * power) / weights.sum()

    def entropy(self, mean: Array, variance: Array) -> Array:
        """The entropy of y for z ~ N(ω, V), for each row."""
        y, weights = self.outcomes(mean, variance, 1)
        logs = self.log_evidence(y, mean[:, None], last_axis(variance, y))
        return -jnp.sum(weights * jnp.where(weights > 0, logs, 0), axis=-1)

    def test_error(self, cosine: Array, power: Array) -> Array | None:
        """The chance that sign(ω) misses a fresh label, if z has this power and cosine with ω."""
        return None

    def rounding(self, mean: Array, at: At) -> Array:
        """The variance of the rounding error in ω. With V below it, a noiseless run falls apart."""
        precision = jnp.finfo(mean.dtype)
        squares = squared(mean) + (0 if at.data is None else squared(jnp.nan_to_num(at.data)))
        return (6 * precision.eps) ** 2 * jnp.mean(at.mean(squares)) + precision.tiny**0.75

    def usable_variance(self, mean: Array, variance: Array, at: At) -> Array:
        return jnp.maximum(variance, self.rounding(mean, at))


class AbstractLayer(AbstractChannel):
    """A channel whose output h can also be hidden, and known only through a tilt (B, a)."""

    @abc.abstractmethod
    def layer(
        self, field: Array, precision: Array, mean: Array, variance: Array
    ) -> tuple[Array, Array, Array]:
        """The posterior mean and variance of h, and the score."""

    @abc.abstractmethod
    def log_density(self, observed: Array, noise: Array, mean: Array, variance: Array) -> Array:
        """The log-density of h + N(0, `noise`) at `observed`, for z ~ N(ω, V)."""

    @abc.abstractmethod
    def landmarks(self, mean: Array, variance: Array) -> list[Landmark]:
        """Where the law of h has its mass, atoms and kinks, for z ~ N(ω, V)."""

    def blurred_outcomes(
        self, noise: Array, mean: Array, variance: Array, split: int
    ) -> tuple[Array, Array, Array]:
        """Nodes for h + N(0, `noise`), their probabilities and the log-density: [rows, nodes]."""
        marks = [Landmark(c, v + noise) for c, v in self.landmarks(mean, variance)]
        nodes, weights = legendre(panels(marks, mean), 7, split)
        logs = self.log_density(nodes, noise, mean[:, None], variance)
        weights *= jnp.exp(logs)
        return nodes, weights / weights.sum(axis=-1, keepdims=True), logs
