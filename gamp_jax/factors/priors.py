"""Laws of a signal's coordinates."""

from jaxtyping import Array, ArrayLike

from gamp_jax import checks
from gamp_jax.factors.mixture import AbstractMixturePrior, Component


class Gaussian(AbstractMixturePrior):
    """N(`mean`, `variance`)."""

    mean: Array
    variance: Array

    def __init__(self, mean: ArrayLike = 0.0, variance: ArrayLike = 1.0) -> None:
        self.mean = checks.number("mean", mean)
        self.variance = checks.positive("variance", variance)

    def components(self) -> list[Component]:
        return [Component(1.0, self.mean, self.variance)]


class GaussBernoulli(AbstractMixturePrior):
    """N(`mean`, `variance`) with probability `rho`, and otherwise 0."""

    rho: Array
    mean: Array
    variance: Array

    def __init__(self, rho: ArrayLike, mean: ArrayLike = 0.0, variance: ArrayLike = 1.0) -> None:
        self.rho = checks.number("rho", rho, lambda x: (x > 0) & (x <= 1), "above 0 and at most 1")
        self.mean = checks.number("mean", mean)
        self.variance = checks.positive("variance", variance)

    def components(self) -> list[Component]:
        return [Component(1 - self.rho, 0.0, 0.0), Component(self.rho, self.mean, self.variance)]


class Rademacher(AbstractMixturePrior):
    """−1 or +1, with equal probability."""

    def components(self) -> list[Component]:
        return [Component(0.5, -1.0, 0.0), Component(0.5, 1.0, 0.0)]
