from contextlib import contextmanager

import jax
import numpy as np
from scipy import stats

import gamp_jax as gj
from gamp_jax import channels, losses, models, penalties, priors
from gamp_jax._backend.program_cache import ProgramCache
from gamp_jax._backend.tracing import resolving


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


def deviation_from_theory(graph, **options):
    """`largest_deviation` over all edges' two-time covariances, by transport and size."""
    theory = gj.state_evolution(graph, steps=4, samples=2**17, **options)

    def flat(covariance, *lead):
        return np.concatenate([np.reshape(c, (*lead, -1)) for c in covariance.values()], axis=-1)

    def deviation(transport, size, graph=graph):
        runs = gj.simulate(
            graph, jax.random.key(1), size=size, trials=24, steps=4, transport=transport, **options
        )
        error = flat(theory.standard_error.covariance)
        return largest_deviation(flat(runs.covariance, 24), flat(theory.covariance), error)

    return deviation


def correlations(size, neighbours):
    return neighbours ** np.abs(np.subtract.outer(np.arange(size), np.arange(size)))


def lasso_model(lam):
    return models.GLM(denoiser=penalties.L1(lam), loss=losses.Square())


def distance(received, expected):
    return np.linalg.norm(np.asarray(received) - np.asarray(expected)) / np.linalg.norm(expected)


def with_own_programs(monkeypatch):
    """For a test that alters the library: it neither meets nor leaves any compiled program."""
    for name in ("_programs", "_recorded_calls"):
        monkeypatch.setattr(resolving, name, ProgramCache())


@contextmanager
def counting_compilations():
    """A list that gets the name of each program that is compiled within the block."""
    names = []

    def listen(event, _, fun_name="", **__):
        if event.endswith("backend_compile_duration"):
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
