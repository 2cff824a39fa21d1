"""Files that release 0.1.0 wrote, and the statements that it wrote them from.

Never write them again: every later release must open them as they are. `models/` has one file for
each entry of `statements()`. Each `.nc` file is a sweep of `SWEEPS` that was killed half way, and
`<name>_finished.nc` is the same sweep run to its end.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

import gamp_jax as gj
from gamp_jax import channels, denoisers, ensembles, losses, models, penalties, priors

MULTIPLE = 1.5


def soft(r, variance):
    return jnp.sign(r) * jnp.maximum(jnp.abs(r) - MULTIPLE * jnp.sqrt(variance), 0)


def absolute_error(view):
    at = view["signal"]
    return {"absolute": at.mean(jnp.abs(at.message["output"] - at.truth))}


def quartic(x):
    return -(x**4)


def saturating(y, z):
    return jax.scipy.stats.norm.logpdf(y, jnp.tanh(z), 0.2)


def draw_saturating(z, normal):
    return jnp.tanh(z) + 0.2 * normal


def bridge(w):
    return 0.5 * jnp.abs(w) ** 1.5


def smooth_l1(y, z):
    return jnp.logaddexp(y - z, z - y)


def squash(at):
    return jnp.tanh(sum(at.x.values()))


class Gain(eqx.Module):
    gain: jax.Array

    def __call__(self, r, variance):
        return self.gain * r


def statements():
    """A model or a part of every kind, by the name of its file."""
    key, sparse, noise = jax.random.key(0), priors.GaussBernoulli(0.1), channels.Gaussian(0.01)
    covariance = np.array([[2.0, 0.5], [0.5, 1.0]])
    deep = models.Multilayer(priors.Gaussian(), [(2.0, channels.ReLU()), (0.8, noise)])
    return {
        "priors": [
            priors.QAM(16, 2.0),
            priors.ComplexGaussBernoulli(0.2, 1.5),
            priors.ComplexGaussian(0.5),
            priors.Discrete([-1.0, 0.5, 2.0], [0.2, 0.3, 0.5]),
            priors.Examples(np.arange(6.0).reshape(2, 3)),
            priors.Exponential(0.7),
            priors.FromLogDensity(quartic, support=(-3.0, 4.0), kinks=[0.5]),
            priors.GaussBernoulli(0.1, 0.2, 1.5),
            priors.Gaussian(0.3, 2.0),
            priors.GaussianMixture([0.4, 0.6], [-1.0, 1.0], [0.1, 0.0]),
            priors.Independent(priors.Rademacher(), 2),
            priors.Laplace(0.6),
            priors.OneHot([0.2, 0.8]),
            priors.Rademacher(),
            priors.RowSparse(0.2, 3, 1.5),
            priors.SparseMixture(0.2, [0.4, 0.6], [-1.0, 1.0], [0.1, 0.3]),
            priors.SparseRademacher(0.3),
            priors.Uniform(-0.5, 2.0),
        ],
        "channels": [
            channels.Abs(0.1),
            channels.FromLogLikelihood(saturating, sample=draw_saturating, kinks=[0.0]),
            channels.Gaussian(0.3),
            channels.Laplace(0.4),
            channels.Linear(),
            channels.Logit(),
            channels.Missing(channels.Sign(), 0.2),
            channels.Modulus(0.1),
            channels.Outliers(0.1, 0.2, 5.0),
            channels.PiecewiseLinear([0.0], [0.1, 1.0], [0.0, 0.5], 0.05),
            channels.Poisson(2.0),
            channels.Probit(0.5),
            channels.Quantiser([-1.0, 1.0], [-2.0, 0.0, 2.0], 0.1),
            channels.ReLU(0.1),
            channels.Sign(),
            channels.Softmax(0.5),
        ],
        "penalties": [
            penalties.L1(0.1),
            penalties.L2(0.2),
            penalties.Box(-1.0, 2.0),
            penalties.ElasticNet(0.1, 0.2),
            penalties.FromFunction(bridge),
            penalties.GroupL1(0.3),
            penalties.NonNegative(0.4),
            penalties.Weighted(penalties.L1(0.5), [0.0, 1.0, 2.0]),
        ],
        "losses": [
            losses.CrossEntropy(),
            losses.FromFunction(smooth_l1),
            losses.Hinge(),
            losses.Huber(0.5),
            losses.Logistic(),
            losses.Poisson(),
            losses.Quantile(0.3),
            losses.Square(),
            losses.Weighted(losses.Square(), [0.0, 1.0, 2.0]),
        ],
        "denoisers": [
            denoisers.MLP(key, width=4),
            denoisers.Convolutional(key, (4, 6), channels=2, dilations=(1, 2)),
            denoisers.PerStep(denoisers.SoftThreshold(1.2), 3),
            denoisers.SoftThreshold(1.3, 0.9),
            denoisers.Spline(7, 4.0),
        ],
        "ensembles": [
            ensembles.Correlated(np.array([1.0, 2.0, 3.0]), covariance),
            ensembles.Independent("student", 6),
            ensembles.band(3, 2),
        ],
        "glm": models.GLM(sparse, noise, 0.5),
        "glm_complex": models.GLM(priors.QAM(4), noise, 2.0),
        "glm_columns": models.GLM(priors.RowSparse(0.2, 2), noise, 0.6),
        "glm_coupled": models.GLM(sparse, noise, 0.5, ensemble=ensembles.band(3, 2)),
        "glm_convex": models.GLM(
            sparse, noise, 0.5, denoiser=penalties.L1(0.05), loss=losses.Square()
        ),
        "glm_derived": models.GLM(
            priors.FromLogDensity(quartic),
            channels.FromLogLikelihood(saturating, sample=draw_saturating),
            1.0,
        ),
        "glm_function": models.GLM(sparse, noise, 0.5, denoiser=gj.Rule(soft, rowwise=True)),
        "glm_module": models.GLM(sparse, noise, 0.5, denoiser=Gain(jnp.array(0.25))),
        "multilayer": deep,
        "spiked": models.Spiked(priors.Rademacher(), 2.0, warm_up=40),
        "spiked_rectangular": models.Spiked(sparse, 60.0, alpha=2.0, left=priors.Gaussian()),
        "spiked_rank": models.Spiked(priors.Gaussian(), 3.0, rank=2, entries="rademacher"),
        "spiked_generative": models.Spiked(
            models.Multilayer(priors.Gaussian(), [(2.0, channels.ReLU())]), 2.0
        ),
        "mixture": models.GaussianMixture(np.eye(2), [covariance, 2.0], 1.5),
        "graph": gj.Graph(
            sizes={"a": 1.0, "b": 0.5},
            rules={("a", "a"): squash, ("a", "b"): squash, ("b", "a"): gj.Rule(squash, True)},
            start=1.0,
        ),
    }


def build_bayes(alpha, rho):
    return models.GLM(priors.GaussBernoulli(rho), channels.Gaussian(1e-2), alpha)


def build_soft(alpha):
    return models.GLM(priors.GaussBernoulli(0.1), channels.Gaussian(1e-2), alpha, denoiser=soft)


def _sweep(build, grid, **fixed):
    def run(**options):
        options = {"size": 100, "trials": 4, "steps": 4, "samples": 1024} | fixed | options
        return gj.sweep(build, grid, jax.random.key(0), **options)

    return run


SWEEPS = {
    "bayes": _sweep(build_bayes, {"alpha": [0.4, 0.8], "rho": [0.1, 0.2]}),
    "functions": _sweep(build_soft, {"alpha": [0.5, 0.9]}, record=absolute_error, history=True),
}
