"""Laws of an edge's matrix. Variances here multiply the edge's own scale, such as 1/d."""

from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from gamp_jax._backend import normals
from gamp_jax._utils import checks
from gamp_jax._utils.numerics import cast, divide
from gamp_jax.engine.ensemble import AbstractEnsemble
from gamp_jax.engine.structure import AbstractSide, Diagonal, Full, Structure
from gamp_jax.ranges import Positive

_ENTRIES = ("gaussian", "rademacher", "uniform", "student")
_MOST_BLOCKS = 1024


class Independent(AbstractEnsemble):
    """Independent, centred entries of one variance. The other ensembles reshape such a matrix.

    Args:
        entries: `"gaussian"`, `"rademacher"`, `"uniform"` or `"student"`. With a finite fourth
            moment, all have one state evolution. Any but the first makes `simulate` store it.
        degrees: of freedom of Student's law, above 2. Moments of this order and up are infinite.
    """

    entries: str = eqx.field(static=True)
    degrees: float = eqx.field(static=True)
    is_iid: ClassVar[bool] = True

    def __init__(self, entries: str = "gaussian", degrees: float = 5.0) -> None:
        if entries not in _ENTRIES:
            raise ValueError(f"entries must be one of {_ENTRIES}, not {entries!r}.")
        self.entries = entries
        self.degrees = float(checks.number("degrees", degrees, lambda x: x > 2, "above 2"))

    @staticmethod
    def of(entries: "str | Independent") -> "Independent":
        """From the name of a law, or from `Independent("student", degrees)`."""
        if isinstance(entries, str):
            return Independent(entries)
        if type(entries) is not Independent:
            raise TypeError(
                f"entries must be a name or an Independent ensemble, not {entries!r:.80}."
            )
        return entries

    def block_variances(self) -> Array | None:
        return checks.real_array("variances", np.ones((1, 1)))

    def whiten(self, values: Array) -> Array | None:
        return values

    def draw(self, key: Array, shape: tuple[int, int], dtype: Any) -> Array:
        """Entries of mean 0 and variance 1."""
        if self.entries == "gaussian":
            return normals(key, shape, dtype)
        if self.entries == "rademacher":
            return jax.random.rademacher(key, shape, dtype)
        if self.entries == "uniform":
            return jax.random.uniform(key, shape, dtype, -(3**0.5), 3**0.5)
        # Bailey's polar method, which unlike jax.random.t needs no rejection loop.
        radius, angle = jax.random.uniform(key, (2, *shape), dtype)
        spread = (self.degrees - 2) * jnp.expm1(-2 / self.degrees * jnp.log1p(-radius))
        return jnp.sqrt(spread) * jnp.cos(2 * jnp.pi * angle)


class Profile(Independent):
    """Rows and columns are cut into equal blocks, and block [r, c] has `variances[r, c]`."""

    variances: Positive
    is_iid: ClassVar[bool] = False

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

    def structure(self, data: Any) -> Structure:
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
        _check_symmetric(f"The profile of {name}", self.variances)


class Correlated(Independent):
    """A = `rows`^½ G `columns`^½, so that Cov(A_ij, A_kl) = `rows`[i, k] · `columns`[j, l].

    Each covariance is a matrix, a vector for a diagonal one, or None for the identity. It fixes
    the dimension of its side.
    """

    rows: AbstractSide | None
    columns: AbstractSide | None
    is_iid: ClassVar[bool] = False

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

    def structure(self, data: Any) -> Structure:
        dtype = next((x.dtype for x in jax.tree.leaves(self)), float)
        identity = Diagonal(jnp.ones((1, 1), dtype))
        return Structure(self.columns or identity, self.rows or identity)

    @property
    def mixes_rows(self) -> bool:
        return any(side.mixes_rows for side in (self.rows, self.columns) if side is not None)

    def block_variances(self) -> None:
        return None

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


class Clusters(Independent):
    """Each row has the covariance of its cluster. The target's data are one-hot labels."""

    covariances: AbstractSide
    is_iid: ClassVar[bool] = False
    splits_target: ClassVar[bool] = True

    def __init__(self, covariances: AbstractSide, entries: Independent) -> None:
        super().__init__(entries.entries, entries.degrees)
        self.covariances = covariances

    @property
    def terms(self) -> int:
        return self.covariances.terms

    def structure(self, data: Any) -> Structure:
        return Structure(self.covariances, Diagonal(data.T))

    @property
    def mixes_rows(self) -> bool:
        return self.covariances.mixes_rows

    def block_variances(self) -> None:
        return None

    def whiten(self, values: Array) -> None:
        return None


def band(blocks: int, width: int, entries: str = "gaussian") -> Profile:
    """Spatial coupling: column block c meets row blocks c to c + `width` − 1.

    There are `blocks` + `width` − 1 row blocks, and the mean variance is 1.
    """
    blocks, width = checks.count("blocks", blocks), checks.count("width", width)
    checks.require(
        "blocks + width", blocks + width, lambda x: x <= _MOST_BLOCKS, f"at most {_MOST_BLOCKS}"
    )
    lag = np.subtract.outer(np.arange(blocks + width - 1), np.arange(blocks))
    return Profile(((lag >= 0) & (lag < width)) * len(lag) / width, entries)


def covariance_side(name: str, values: Array) -> AbstractSide:
    """Check a stack of diagonals, [terms, d], or of matrices, [terms, d, d]."""
    if values.ndim == 2:
        checks.require(f"The variances in {name}", values, lambda x: x >= 0, "zero or positive")
        return Diagonal(values)
    if values.ndim != 3:
        raise ValueError(f"{name} must be a vector of variances or a covariance matrix.")
    _check_symmetric(name, values)
    if not checks.is_traced(values):
        values = np.asarray(values)  # pyright: ignore[reportAssignmentType]
        eigenvalues = np.linalg.eigvalsh(values)
        if (eigenvalues[:, 0] < -1e-4 * eigenvalues[:, -1]).any():
            raise ValueError(
                f"{name} must be positive semi-definite, but has the eigenvalue "
                f"{eigenvalues.min():.3g}."
            )
    return Full.of(values)


def _check_symmetric(name: str, values: Array) -> None:
    checks.shape(name, values, (*values.shape[:-1], values.shape[-2]))

    def mirrors(x: np.ndarray) -> np.ndarray:
        return np.abs(x - x.mT) <= 1e-5 * np.abs(x).max()

    checks.require(name, values, mirrors, "symmetric")


def _fixed_noise(like: Array) -> Array:
    """Return standard normals with the shape and dtype of `like`, the same at every call."""
    return jax.random.normal(jax.random.key(0), like.shape, like.dtype)
