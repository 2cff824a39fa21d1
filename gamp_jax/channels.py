"""A channel is the law of an observation y, or of a hidden layer, given z = A x."""

from gamp_jax.factors.base import AbstractChannel, AbstractLayer
from gamp_jax.factors.channels import Gaussian, Laplace, Linear, Missing, Outliers
from gamp_jax.factors.complex_factors import Modulus
from gamp_jax.factors.derived import FromLogLikelihood, Poisson
from gamp_jax.factors.label_channels import Logit, Probit, Quantiser, Sign, Softmax
from gamp_jax.factors.piecewise import Abs, PiecewiseLinear, ReLU

__all__ = [
    "Abs",
    "AbstractChannel",
    "AbstractLayer",
    "FromLogLikelihood",
    "Gaussian",
    "Laplace",
    "Linear",
    "Logit",
    "Missing",
    "Modulus",
    "Outliers",
    "PiecewiseLinear",
    "Poisson",
    "Probit",
    "Quantiser",
    "ReLU",
    "Sign",
    "Softmax",
]
