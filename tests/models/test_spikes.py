"""Data that follow a spiked model are left as they are, and solved with no false alarm."""

import numpy as np
import pytest

import gamp_jax as gj
from gamp_jax import models, priors

ROWS, SIZE, DRAWS = 100, 300, 20


def sparse_vector(rng, density):
    return rng.standard_normal(SIZE) * (rng.random(SIZE) < density)


def symmetric_data(seed, density, snr):
    rng = np.random.default_rng(seed)
    v, noise = sparse_vector(rng, density), rng.standard_normal((SIZE, SIZE))
    return (snr / SIZE) ** 0.5 * np.outer(v, v) + (noise + noise.T) / 2**0.5, v


def error_over_variance(results, truths):
    errors = [
        np.mean((np.sign(r.estimate @ v) * r.estimate - v) ** 2)
        for r, v in zip(results, truths, strict=True)
    ]
    return np.mean(errors) / np.mean([result.variance for result in results])


def solved_unchanged(model, matrix):
    problem = model.observe(matrix)
    held = np.asarray(problem.matrix)
    np.testing.assert_allclose(held * (matrix.std() / held.std()), matrix, rtol=1e-4)
    return gj.solve(problem, throw=False)


@pytest.mark.parametrize(("density", "snr"), [(0.05, 1e4), (0.05, 4e4), (0.05, 4e7), (0.3, 1e4)])
def test_a_strong_sparse_spike_has_the_error_that_its_variance_says(density, snr):
    model = models.Spiked(priors.GaussBernoulli(density), snr)
    matrices, truths = zip(*(symmetric_data(s, density, snr) for s in range(DRAWS)), strict=True)
    results = [solved_unchanged(model, matrix) for matrix in matrices]
    assert all(result.converged for result in results)
    assert 0.5 < error_over_variance(results, truths) < 2


@pytest.mark.parametrize("density", [0.02, 0.3])
@pytest.mark.parametrize("times_threshold", [0.8, 1.5])
def test_a_spike_near_the_threshold_is_no_misfit(density, times_threshold):
    snr = times_threshold / density**2
    model = models.Spiked(priors.GaussBernoulli(density), snr)
    for seed in range(DRAWS):
        result = solved_unchanged(model, symmetric_data(seed, density, snr)[0])
        assert result.status != gj.Status.misfit


@pytest.mark.slow
def test_a_strong_spike_is_found_behind_an_offset_and_an_odd_diagonal():
    model = models.Spiked(priors.GaussBernoulli(0.05), 1e4)
    matrices, truths = zip(*(symmetric_data(s, 0.05, 1e4) for s in range(DRAWS)), strict=True)
    results = [gj.solve(model.observe(y + 3 + 500 * np.eye(SIZE))) for y in matrices]
    assert 0.5 < error_over_variance(results, truths) < 2


@pytest.mark.parametrize(("within", "between"), [(0.5, 0.1), (0.55, 0.05), (0.8, 0.2)])
def test_well_separated_communities_are_recovered(within, between):
    rng, p, delta = np.random.default_rng(0), (within + between) / 2, (within - between) / 2
    groups = rng.choice([-1, 1], SIZE)
    edges = np.triu(rng.random((SIZE, SIZE)) < p + delta * np.outer(groups, groups), 1)
    model = models.Spiked(priors.Rademacher(), SIZE * delta**2 / (p * (1 - p) - delta**2))
    result = gj.solve(model.observe((edges | edges.T).astype(float)))
    assert result.converged
    np.testing.assert_allclose(result.estimate * result.estimate[0], groups * groups[0], atol=1e-3)


@pytest.mark.parametrize("snr", [2e3, 1e5])
def test_a_strong_rectangular_spike_settles_with_the_variance_of_its_scale(snr):
    model = models.Spiked(priors.Exponential(), snr, left=priors.Gaussian())
    rng = np.random.default_rng(0)
    truths, results = rng.exponential(size=(3 * DRAWS, SIZE)), []
    for v in truths:
        spike = (snr / SIZE) ** 0.5 * np.outer(rng.standard_normal(ROWS), v)
        results.append(solved_unchanged(model, spike + rng.standard_normal((ROWS, SIZE))))
    assert all(result.converged for result in results)
    assert 0.5 < error_over_variance(results, truths) < 2
