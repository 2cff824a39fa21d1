"""These priors are laws of the rows of a signal with q columns. The precision is a q×q matrix."""

import abc
import itertools

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from gamp_jax._utils import checks
from gamp_jax._utils.numerics import add_to_diagonal, contract, safe_sqrt, solve_rows, working_dtype
from gamp_jax.factors.base import AbstractPrior
from gamp_jax.factors.discrete import choose, log_total, normalise
from gamp_jax.factors.mixture import MOST_COMPONENTS, AbstractMixturePrior, Component
from gamp_jax.factors.shortcuts import shortcut
from gamp_jax.ranges import Fraction, Positive, Probabilities


class AbstractRowMixture(AbstractPrior):
    """Such a prior draws each row from a mixture of Gaussians with diagonal covariances."""

    @abc.abstractmethod
    def components(self) -> list[Component]:
        """Return the mixture's components, whose means and variances have length q."""

    @property
    def normals(self) -> int:
        return (self.columns or 0) + 1

    def moments(self) -> tuple[Array, Array]:
        dtype, count = working_dtype(self), self.columns or 0
        mean, covariance = self.posterior(
            jnp.zeros((1, count), dtype), jnp.zeros((count, count), dtype)
        )
        return mean[0], covariance[0]

    def posterior(
        self, field: Float[Array, "rows q"], precision: Float[Array, "q q"]
    ) -> tuple[Float[Array, "rows q"], Float[Array, "rows q q"]]:
        components = self.components()
        widest = lax.stop_gradient(jnp.max(jnp.stack([c.variance for c in components])))
        reference = jnp.linalg.inv(add_to_diagonal(widest * precision, 1))
        logs, means, covariances = [], [], []
        for component in components:
            mean, variance = jnp.asarray(component.mean), jnp.asarray(component.variance)
            # As for scalars, the log-evidence is relative to that of the widest Gaussian.
            stretch = add_to_diagonal(variance[:, None] * precision, 1)
            shrink, offset = jnp.linalg.inv(stretch), field - contract(mean, precision)[None]
            left = contract(offset, shrink) * (variance - widest)[None]
            log = jnp.sum(left * contract(offset, reference), axis=1)
            log += contract(offset + field, contract(reference, mean))
            logs.append((log - jnp.linalg.slogdet(stretch)[1]) / 2)
            covariances.append(shrink * variance[None])
            means.append(mean[None] + contract(offset, covariances[-1]))
        shares = [s[:, None] for s in normalise([c.weight for c in components], logs)]
        mean = jnp.asarray(sum(s * m for s, m in zip(shares, means, strict=True)))
        covariance = sum(
            s[:, None] * (c[None] + (m - mean)[:, None] * (m - mean)[:, :, None])
            for s, m, c in zip(shares, means, covariances, strict=True)
        )
        return mean, jnp.asarray(covariance)

    def log_density(self, observed: Float[Array, "rows q"], noise: Float[Array, "q q"]) -> Array:
        components = self.components()
        logs = []
        for component in components:
            mean, variance = jnp.asarray(component.mean), jnp.asarray(component.variance)
            total, offset = noise + jnp.diag(variance), observed - mean[None]
            distance = jnp.sum(offset * solve_rows(total, offset), axis=1)
            logs.append(-(distance + jnp.linalg.slogdet(2 * jnp.pi * total)[1]) / 2)
        return log_total([c.weight for c in components], logs)

    def draw(self, normals: Array, weighted: bool) -> tuple[Array, Array | None]:
        probabilities, means, variances = zip(*self.components(), strict=True)
        index, weights = choose(normals[0], probabilities, weighted)
        means, variances = (jnp.stack(x).astype(normals.dtype)[index] for x in (means, variances))
        return means + safe_sqrt(variances) * normals[1:].T, weights


class RowSparse(AbstractRowMixture):
    """A row of `columns` entries is N(0, `variance` I) with probability `rho`, and otherwise 0."""

    rho: Fraction
    variance: Positive
    column_count: int = eqx.field(static=True)

    def __init__(self, rho: ArrayLike, columns: int, variance: ArrayLike = 1.0) -> None:
        self.rho = checks.fraction("rho", rho)
        self.variance = checks.positive("variance", variance)
        self.column_count = checks.count("columns", columns)

    @property
    def columns(self) -> int:
        return self.column_count

    @shortcut
    @property
    def is_isotropic(self) -> bool:
        return True

    def components(self) -> list[Component]:
        zeros = jnp.zeros(self.column_count, working_dtype(self))
        return [
            Component(1 - self.rho, zeros, zeros),
            Component(self.rho, zeros, zeros + self.variance),
        ]


class OneHot(AbstractRowMixture):
    """A row is row k of the identity with probability `probabilities[k]`: a node's community.

    A whole number stands for that many equally likely communities.
    """

    probabilities: Probabilities

    def __init__(self, probabilities: int | ArrayLike) -> None:
        if isinstance(probabilities, int):
            count = checks.count("The number of communities", probabilities, least=2)
            self.probabilities = checks.probabilities("probabilities", None, count)
        else:
            self.probabilities = checks.probabilities("probabilities", probabilities)
        checks.vector("probabilities", self.probabilities, most=MOST_COMPONENTS)

    @property
    def columns(self) -> int:
        return len(self.probabilities)

    def components(self) -> list[Component]:
        identity = jnp.eye(self.columns, dtype=working_dtype(self))
        return [
            Component(p, row, 0 * row) for p, row in zip(self.probabilities, identity, strict=True)
        ]


class Independent(AbstractRowMixture):
    """A row has `columns` independent entries from `prior`, a mixture of Gaussians and atoms."""

    prior: AbstractMixturePrior
    column_count: int = eqx.field(static=True)

    def __init__(self, prior: AbstractPrior, columns: int) -> None:
        if not isinstance(prior, AbstractMixturePrior):
            raise TypeError(
                f"With columns, a prior must be a mixture of Gaussians and atoms, and "
                f"{type(prior).__name__} is not."
            )
        self.prior, self.column_count = prior, checks.count("columns", columns)
        each = len(prior.components())
        if each ** min(self.column_count, MOST_COMPONENTS) > MOST_COMPONENTS:
            raise ValueError(
                f"{columns} columns of {type(prior).__name__} make {each}^{columns} components, "
                f"and the limit is {MOST_COMPONENTS}."
            )

    @property
    def columns(self) -> int:
        return self.column_count

    @shortcut
    @property
    def is_isotropic(self) -> bool:
        return self.prior.is_gaussian

    def components(self) -> list[Component]:
        dtype, rows = working_dtype(self), []
        for entries in itertools.product(self.prior.components(), repeat=self.column_count):
            weights, means, variances = (jnp.array(x, dtype) for x in zip(*entries, strict=True))
            rows.append(Component(jnp.prod(weights), means, variances))
        return rows


def with_columns(prior: AbstractPrior, columns: int | None) -> AbstractPrior:
    """Return `prior` as a law of rows with this many `columns`, or unchanged if that is None.

    A prior of numbers is repeated independently. A prior of rows of another length raises a
    `ValueError`.
    """
    if columns is None or prior.columns == columns:
        return prior
    if prior.columns is not None:
        raise ValueError(f"The prior's rows have {prior.columns} columns, not {columns}.")
    return Independent(prior, columns)
