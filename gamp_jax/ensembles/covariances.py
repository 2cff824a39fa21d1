"""These functions check the covariances that a user gives, and turn them into sides."""

import numpy as np
from jaxtyping import Array

from gamp_jax._utils import checks
from gamp_jax.engine.matrix_structure import AbstractSide
from gamp_jax.ensembles.sides import Diagonal, Full

_NEGATIVE_SHARE = 1e-4
"""A negative eigenvalue within this share of the largest one is taken for rounding error."""
_ASYMMETRY = 1e-5
"""Mirrored entries that differ by at most this share of the largest entry are taken for equal."""


def covariance_side(name: str, values: Array) -> AbstractSide:
    """Return the side whose covariances are `values`: diagonals [terms, d] or [terms, d, d].

    Values that are not covariances raise a `ValueError`, which calls them `name`.
    """
    if values.ndim == 2:
        checks.require(f"The variances in {name}", values, lambda x: x >= 0, "zero or positive")
        return Diagonal(values)
    if values.ndim != 3:
        raise ValueError(f"{name} must be a vector of variances or a covariance matrix.")
    check_symmetric(name, values)
    if checks.is_traced(values):
        return Full.of(values)
    eigenvalues = np.linalg.eigvalsh(on_host := np.asarray(values))
    if (eigenvalues[:, 0] < -_NEGATIVE_SHARE * eigenvalues[:, -1]).any():
        raise ValueError(
            f"{name} must be positive semi-definite, but has the eigenvalue "
            f"{eigenvalues.min():.3g}."
        )
    return Full.of(on_host)


def check_symmetric(name: str, values: Array) -> None:
    """Raise a `ValueError` unless `values` is square and symmetric in its last two axes."""
    checks.shape(name, values, (*values.shape[:-1], values.shape[-2]))

    def mirrors(x: np.ndarray) -> np.ndarray:
        return np.abs(x - x.mT) <= _ASYMMETRY * np.abs(x).max()

    checks.require(name, values, mirrors, "symmetric")
