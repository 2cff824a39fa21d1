"""These priors, and the channel `Modulus`, serve complex signals.

The tilt is exp(2 Re(B x̄) − a |x|²), and a variance is that of both parts together.
"""

import abc
import math
from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import i0e, i1e
from jaxtyping import Array, ArrayLike

from gamp_jax._utils import checks
from gamp_jax._utils.numerics import cast, safe_sqrt, squared, working_dtype
from gamp_jax._utils.quadrature import normal_log_density
from gamp_jax.autodiff.discontinuities import noise_deviation
from gamp_jax.factors.base import AbstractChannel, AbstractPrior
from gamp_jax.factors.discrete import choose, log_total, normalise, pick
from gamp_jax.factors.mixture import Component, average, tilt
from gamp_jax.factors.priors import Discrete
from gamp_jax.factors.shortcuts import shortcut
from gamp_jax.ranges import Fraction, Positive


class AbstractComplexPrior(AbstractPrior):
    """A complex prior is a law of complex numbers, tilted by exp(2 Re(B x̄) − a |x|²)."""

    @property
    def takes_complex(self) -> bool:
        return True


class RealValued(AbstractComplexPrior):
    """This presents a real `prior` as a complex one, for a real signal and a complex matrix.

    For real x the tilt is exp(2 Re(B) x − a x²), which is the real one at 2 Re(B) and 2a.
    """

    prior: AbstractPrior

    @property
    def columns(self) -> int | None:
        return self.prior.columns

    @property
    def normals(self) -> int:
        return self.prior.normals

    def posterior(self, field: Array, precision: Array) -> tuple[Array, Array]:
        mean, variance = self.prior.posterior(2 * field.real, 2 * precision)
        return mean.astype(field.dtype), variance

    def log_density(self, observed: Array, noise: Array) -> Array:
        imaginary = normal_log_density(observed.imag, 0.0, noise / 2)
        return self.prior.log_density(observed.real, noise / 2) + imaginary

    def draw(self, normals: Array, weighted: bool) -> tuple[Array, Array | None]:
        values, weights = self.prior.draw(normals, weighted)
        return lax.complex(values, jnp.zeros_like(values)), weights


class AbstractCircular(AbstractComplexPrior):
    """A circular prior is a mixture of centred complex Gaussians, whose phase is uniform."""

    @abc.abstractmethod
    def components(self) -> list[Component]:
        """Return the mixture's components. Each has mean 0, and E|x|² as its variance."""

    @property
    def normals(self) -> int:
        return 3

    def posterior(self, field: Array, precision: Array) -> tuple[Array, Array]:
        # The real and imaginary parts, times √2, are each a real component under the field √2 B.
        # They share the choice of component, so their log-evidences add.
        parts = self.components()
        halves = [tilt(parts, 2**0.5 * part, precision) for part in (field.real, field.imag)]
        logs = [real.log + imaginary.log for real, imaginary in zip(*halves, strict=True)]
        shares = normalise([c.weight for c in parts], logs)
        gains = [c.variance * t.shrink for c, t in zip(parts, halves[0], strict=True)]
        gain = average(shares, gains)
        spreads = [each + squared((each - gain) * field) for each in gains]
        return gain * field, average(shares, spreads)

    def log_density(self, observed: Array, noise: Array) -> Array:
        totals = [c.variance + noise for c in self.components()]
        logs = [-squared(observed) / total - jnp.log(jnp.pi * total) for total in totals]
        return log_total([c.weight for c in self.components()], logs)

    def draw(self, normals: Array, weighted: bool) -> tuple[Array, Array | None]:
        probabilities, _, variances = zip(*self.components(), strict=True)
        index, weights = choose(normals[2], probabilities, weighted)
        deviation = pick(index, [safe_sqrt(v / 2) for v in variances], normals[0])
        return lax.complex(deviation * normals[0], deviation * normals[1]), weights


class ComplexGaussian(AbstractCircular):
    """x is a centred circular Gaussian, with E|x|² = `variance`."""

    variance: Positive
    is_gaussian: ClassVar[bool] = shortcut(True)

    def __init__(self, variance: ArrayLike = 1.0) -> None:
        self.variance = checks.positive("variance", variance)

    def components(self) -> list[Component]:
        return [Component(1.0, 0.0, self.variance)]


class ComplexGaussBernoulli(AbstractCircular):
    """x comes from `ComplexGaussian(variance)` with probability `rho`, and otherwise is 0."""

    rho: Fraction
    variance: Positive

    def __init__(self, rho: ArrayLike, variance: ArrayLike = 1.0) -> None:
        self.rho = checks.fraction("rho", rho)
        self.variance = checks.positive("variance", variance)

    def components(self) -> list[Component]:
        return [Component(1 - self.rho, 0.0, 0.0), Component(self.rho, 0.0, self.variance)]

    def non_zero_share(self) -> Array:
        return jnp.asarray(self.rho)

    @shortcut
    def scaled(self, factor: float) -> "ComplexGaussBernoulli":
        return ComplexGaussBernoulli(self.rho, self.variance * factor**2)


class QAM(AbstractComplexPrior):
    """x is one of `order` equally likely points on a square grid, with E|x|² = `energy`.

    Order 4 is QPSK.
    """

    energy: Positive
    order: int = eqx.field(static=True)

    def __init__(self, order: int = 4, energy: ArrayLike = 1.0) -> None:
        if checks.count("order", order) not in (4, 16, 64, 256, 1024):
            raise ValueError(f"order must be 4, 16, 64, 256 or 1024, not {order}.")
        self.order, self.energy = order, checks.positive("energy", energy)

    @property
    def normals(self) -> int:
        return 4

    def posterior(self, field: Array, precision: Array) -> tuple[Array, Array]:
        real, imaginary = (
            self._axis().posterior(2 * part, 2 * precision) for part in (field.real, field.imag)
        )
        return lax.complex(real[0], imaginary[0]), real[1] + imaginary[1]

    def log_density(self, observed: Array, noise: Array) -> Array:
        log_density = self._axis().log_density
        return log_density(observed.real, noise / 2) + log_density(observed.imag, noise / 2)

    def draw(self, normals: Array, weighted: bool) -> tuple[Array, None]:
        real, imaginary = (self._axis().draw(pair, False)[0] for pair in (normals[:2], normals[2:]))
        return lax.complex(real, imaginary), None

    def _axis(self) -> Discrete:
        """Return the law of the real part, which the imaginary part shares independently."""
        side = math.isqrt(self.order)
        levels = np.arange(1 - side, side, 2) * (1.5 / (self.order - 1)) ** 0.5
        axis = cast(Discrete(levels), working_dtype(self))
        return eqx.tree_at(lambda a: a.values, axis, axis.values * jnp.sqrt(self.energy))


class Modulus(AbstractChannel):
    """The observation is y = |z + noise|, for complex z and circular noise of this `variance`.

    This is complex phase retrieval.
    """

    variance: Positive
    is_even: ClassVar[bool] = shortcut(True)
    needs_complex: ClassVar[bool] = True

    def __init__(self, variance: ArrayLike = 0.0) -> None:
        self.variance = checks.non_negative("variance", variance)

    @property
    def takes_complex(self) -> bool:
        return True

    @property
    def may_be_even(self) -> bool:
        return True

    def encode(self, y: ArrayLike) -> Array:
        y = checks.finite("y", y)
        checks.require("y", y, lambda y: y >= 0, "zero or positive, as moduli are")
        return y

    def draw(self, normals: Array, z: Array, weighted: bool) -> tuple[Array, None]:
        return safe_sqrt(squared(z + noise_deviation(self.variance) * normals[0])), None

    def score(self, y: Array, mean: Array, variance: Array) -> Array:
        total = variance + self.variance
        # The phase is von Mises, of concentration 2 y |ω|/total and mean resultant I₁/I₀.
        size = safe_sqrt(squared(mean))
        concentration = 2 * (y / total) * size
        is_near, is_far = concentration < 1e-2, concentration > 30
        middle = jnp.where(is_near | is_far, 1, concentration)
        size = jnp.where(is_near, 1, size)
        small = 1 / jnp.where(is_far, concentration, 30)
        series = 1 / 2 + small * (1 / 8 + small * (1 / 8 + small * (25 / 128 + small * 13 / 32)))
        # So that no large terms cancel: (y − |ω|)/total, less what the doubt in phase takes.
        far = (y - size) / total - series / (2 * size)
        radial = jnp.where(is_far, far, (y * i1e(middle) / i0e(middle) - size) / total)
        near = jnp.where(is_near, concentration, 0)
        return jnp.where(
            is_near,
            (y * (y / total) * (1 - near**2 / 8) - 1) / total * mean,
            radial * (mean / size),
        )

    def log_evidence(self, y: Array, mean: Array, variance: Array) -> Array:
        total, size = variance + self.variance, safe_sqrt(squared(mean))
        return jnp.log(2 * y / total * i0e(2 * y * size / total)) - (y - size) ** 2 / total

    def outcomes(self, mean: Array, variance: Array, split: int) -> tuple[Array, Array]:
        raise TypeError("Complex models are sampled, and have no quadrature.")
