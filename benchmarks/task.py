"""The job that most rows time: Bayes-optimal sparse recovery in float32."""

from gamp_jax import channels, models, priors

RHO, ALPHA, NOISE, STEPS = 0.1, 0.5, 1e-4, 30


def model(rho=RHO, noise=NOISE, alpha=ALPHA):
    return models.GLM(priors.GaussBernoulli(rho), channels.Gaussian(noise), alpha)
