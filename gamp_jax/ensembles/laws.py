"""The built-in ensembles. Their variances multiply the edge's own scale, such as 1/d."""

from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, PyTree

from gamp_jax._utils import checks
from gamp_jax._utils.numerics import cast, divide
from gamp_jax.engine.matrix_structure import AbstractSide, Structure
from gamp_jax.ensembles.covariances import check_symmetric, covariance_side
from gamp_jax.ensembles.independent import AbstractIndependent
from gamp_jax.ensembles.sides import Diagonal
from gamp_jax.ranges import Positive

_MOST_BLOCKS = 1024
"""A profile may have this many blocks on each side. Each block of columns is a term of its own."""


class Independent(AbstractIndependent):
    """The matrix has independent entries of mean 0, all with the same variance.

    Args:
        entries: names their law: `"gaussian"`, `"rademacher"`, `"uniform"` or `"student"`. With a
            finite fourth moment, all have the same state evolution. Any law but the Gaussian one
            makes `simulate` store the matrix.
        degrees: gives Student's law its degrees of freedom, above 2. Moments of this order and
            higher are infinite.
    """

    is_iid: ClassVar[bool] = True

    def __init__(self, entries: str = "gaussian", degrees: float = 5.0) -> None:
        super().__init__(entries, degrees)

    @staticmethod
    def of(entries: "str | Independent") -> "Independent":
        """Return the ensemble for an `entries=` argument: a law's name, or such an ensemble."""
        if isinstance(entries, str):
            return Independent(entries)
        if not isinstance(entries, Independent):
            raise TypeError(
                f"entries must be a name or an Independent ensemble, not {entries!r:.80}."
            )
        return entries

    def structure(self, data: PyTree) -> None:
        return None

    def block_variances(self) -> Array:
        return checks.real_array("variances", np.ones((1, 1)))

    def whiten(self, values: Array) -> Array:
        return values


class Profile(AbstractIndependent):
    """The matrix is cut into equal blocks, and block [r, c] has the variance `variances[r, c]`.

    Its entries are independent. `entries` and `degrees` give their law, as in `Independent`.
    """

    variances: Positive

    def __init__(
        self, variances: ArrayLike, entries: str = "gaussian", degrees: float = 5.0
    ) -> None:
        super().__init__(entries, degrees)
        self.variances = checks.finite("variances", variances)
        checks.shape("variances", self.variances, (None, None))
        checks.require("variances", self.variances, lambda x: x >= 0, "zero or positive")
        wanted = f"at most {_MOST_BLOCKS} a side"
        checks.require("The blocks", self.variances.shape, lambda x: x <= _MOST_BLOCKS, wanted)
        for axis, name in enumerate(("column", "row")):
            checks.require(f"{name} sums", self.variances.sum(axis), lambda x: x > 0, "positive")

    @property
    def terms(self) -> int:
        return self.variances.shape[1]

    def structure(self, data: PyTree) -> Structure:
        masks = jnp.eye(self.terms, dtype=self.variances.dtype)
        return Structure(Diagonal(masks), Diagonal(self.variances.T))

    def block_variances(self) -> Array:
        return self.variances

    def whiten(self, values: Array) -> Array:
        deviations = cast(self, values.dtype).structure(None).colour(jnp.ones_like(values))
        missing = jnp.where(deviations > 0, 0, _fixed_noise(values))
        white, share = divide(values, deviations), jnp.mean(deviations > 0, dtype=values.dtype)
        return white + missing * jnp.sqrt(jnp.mean(white**2) / share)

    def blocks(self) -> tuple[int, int]:
        return self.variances.shape[1], self.variances.shape[0]

    def check_loop(self, name: str) -> None:
        check_symmetric(f"The profile of {name}", self.variances)


class Correlated(AbstractIndependent):
    """The matrix is A = `rows`^½ G `columns`^½, where G has independent entries.

    So Cov(A_ij, A_kl) = `rows`[i, k] · `columns`[j, l]. Each covariance is a matrix, a vector for a
    diagonal one, or None for the identity. A covariance that is given fixes the dimension of its
    side. `entries` and `degrees` give the law of G's entries, as in `Independent`.
    """

    rows: AbstractSide | None
    columns: AbstractSide | None

    def __init__(
        self,
        rows: ArrayLike | None = None,
        columns: ArrayLike | None = None,
        entries: str = "gaussian",
        degrees: float = 5.0,
    ) -> None:
        super().__init__(entries, degrees)
        self.rows, self.columns = (
            None if value is None else covariance_side(name, checks.finite(name, value)[None])
            for name, value in (("rows", rows), ("columns", columns))
        )

    def structure(self, data: PyTree) -> Structure:
        dtype = next((x.dtype for x in jax.tree.leaves(self)), float)
        identity = Diagonal(jnp.ones((1, 1), dtype))
        return Structure(self.columns or identity, self.rows or identity)

    @property
    def mixes_rows(self) -> bool:
        return any(side.mixes_rows for side in (self.rows, self.columns) if side is not None)

    def whiten(self, values: Array) -> Array:
        structure, noise = cast(self, values.dtype).structure(None), _fixed_noise(values)
        white, kept = (
            structure.source.whiten(structure.target.whiten(x).T).T
            for x in (values, structure.colour(noise))
        )
        return white + (noise - kept) * jnp.sqrt(jnp.sum(white**2) / jnp.sum(kept**2))

    def lengths(self) -> tuple[int | None, int | None]:
        source, target = (
            side and jax.tree.leaves(side)[0].shape[1] for side in (self.columns, self.rows)
        )
        return source, target

    def check_loop(self, name: str) -> None:
        if not checks.is_traced(self) and not eqx.tree_equal(self.rows, self.columns):
            raise ValueError(f"The matrix of {name} is symmetric: give it equal rows and columns.")


class Clusters(AbstractIndependent):
    """Each row of the matrix has the covariance of its cluster, as in a Gaussian mixture.

    The side data of the edge's target must be the rows' one-hot labels.
    """

    covariances: AbstractSide
    splits_target: ClassVar[bool] = True

    def __init__(self, covariances: AbstractSide, entries: Independent) -> None:
        super().__init__(entries.entries, entries.degrees)
        self.covariances = covariances

    @property
    def terms(self) -> int:
        return self.covariances.terms

    def structure(self, data: PyTree) -> Structure:
        return Structure(self.covariances, Diagonal(data.T))

    @property
    def mixes_rows(self) -> bool:
        return self.covariances.mixes_rows


def band(blocks: int, width: int, entries: str = "gaussian") -> Profile:
    """Return the profile of a spatially coupled matrix, whose non-zero blocks form a band.

    There are `blocks` blocks of columns and `blocks` + `width` − 1 blocks of rows. Column block c
    meets row blocks c to c + `width` − 1, and the mean variance is 1. `entries` names the law of
    the entries, as in `Independent`.
    """
    blocks, width = checks.count("blocks", blocks), checks.count("width", width)
    checks.require(
        "blocks + width", blocks + width, lambda x: x <= _MOST_BLOCKS, f"at most {_MOST_BLOCKS}"
    )
    lag = np.subtract.outer(np.arange(blocks + width - 1), np.arange(blocks))
    return Profile(((lag >= 0) & (lag < width)) * len(lag) / width, entries)


def _fixed_noise(like: Array) -> Array:
    """Return standard normals with the shape and dtype of `like`, the same at every call."""
    return jax.random.normal(jax.random.key(0), like.shape, like.dtype)
