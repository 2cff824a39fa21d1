import numpy as np
from scipy import stats

from gamp_jax import channels, models, priors


def sparse_recovery(rho=0.1, alpha=0.5, noise=1e-2, **student):
    return models.GLM(priors.GaussBernoulli(rho), channels.Gaussian(noise), alpha, **student)


def largest_deviation(trials, expected, expected_error=0.0):
    """The largest gap between the trials' mean and `expected`, as a share of the gap allowed.

    Sampling error alone gives more than 1, at any entry, with probability below 0.001.
    """
    trials, expected = np.asarray(trials, float), np.asarray(expected, float)
    error = np.hypot(stats.sem(trials, axis=0), np.asarray(expected_error, float))
    allowed = stats.t.isf(0.0005 / expected.size, len(trials) - 1) * error
    rounding = 1e-6 * np.abs(expected) + 1e-30
    return np.max(np.abs(trials.mean(axis=0) - expected) / (allowed + rounding))


def assert_follows(runs, theory, metric="mse"):
    error = theory.standard_error.metrics[metric]
    assert largest_deviation(runs.metrics[metric], theory.metrics[metric], error) < 1
