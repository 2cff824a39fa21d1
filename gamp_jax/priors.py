"""A prior is the law of a signal's coordinates, or of its rows."""

from gamp_jax.factors.base import AbstractPrior
from gamp_jax.factors.complex_factors import QAM, ComplexGaussBernoulli, ComplexGaussian
from gamp_jax.factors.derived import FromLogDensity
from gamp_jax.factors.examples import Examples
from gamp_jax.factors.mixture import AbstractMixturePrior, Component
from gamp_jax.factors.priors import (
    Discrete,
    Exponential,
    GaussBernoulli,
    Gaussian,
    GaussianMixture,
    Laplace,
    Rademacher,
    SparseMixture,
    SparseRademacher,
    Uniform,
)
from gamp_jax.factors.row_priors import Independent, OneHot, RowSparse

__all__ = [
    "QAM",
    "AbstractMixturePrior",
    "AbstractPrior",
    "ComplexGaussBernoulli",
    "ComplexGaussian",
    "Component",
    "Discrete",
    "Examples",
    "Exponential",
    "FromLogDensity",
    "GaussBernoulli",
    "Gaussian",
    "GaussianMixture",
    "Independent",
    "Laplace",
    "OneHot",
    "Rademacher",
    "RowSparse",
    "SparseMixture",
    "SparseRademacher",
    "Uniform",
]
