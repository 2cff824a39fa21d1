"""A survey of hostile designs and spikes: every variance or interval that is given must hold.

`python -m benchmarks.uncertainty` prints each case. A variance is compared with the exact posterior
variance where that is known, and otherwise with the mean squared error over draws.
"""

import itertools
import sys
from typing import NamedTuple

import numpy as np
from scipy import linalg

import gamp_jax as gj
from gamp_jax import channels, losses, models, penalties, priors

TALL, WIDE = (240, 60), (120, 160)
MARKED = 6
"""The designs that spoil only a few columns spoil some of the first six."""


class Case(NamedTuple):
    name: str
    low: float = np.nan
    high: float = np.nan
    """The least and the largest ratio of error to variance, or coverage. NaN if it is refused."""

    @property
    def is_given(self):
        return not np.isnan(self.low)


def _replacing(columns, change):
    def make(rng, values):
        values[:, columns] = change(rng, values)
        return values

    return make


def _noise(rng, values):
    return rng.standard_normal(len(values))


def _autoregressive(neighbours):
    return lambda _, a: a @ linalg.cholesky(linalg.toeplitz(neighbours ** np.arange(a.shape[1])))


def _dummies(rng, values):
    return (np.eye(4)[rng.integers(4, size=len(values))] - 0.25) / (3 / 16) ** 0.5


def _blocks(rng, values):
    shared = rng.standard_normal((len(values), values.shape[1] // 4)).repeat(4, axis=1)
    return (values + shared) / 2**0.5


INDEPENDENT = {
    "gaussian": lambda rng, a: a,
    "signs": lambda rng, a: np.sign(a),
    "sparse": lambda rng, a: np.sign(a) * (rng.random(a.shape) < 0.2) / 0.2**0.5,
    "student 5": lambda rng, a: rng.standard_t(5, a.shape) * 0.6**0.5,
}
HOSTILE = {
    "repeated": _replacing(1, lambda rng, a: a[:, 0]),
    "near duplicate": _replacing(1, lambda rng, a: a[:, 0] + 0.1 * _noise(rng, a)),
    "pair at 0.8": _replacing(1, lambda rng, a: 0.8 * a[:, 0] + 0.6 * _noise(rng, a)),
    "pair at 0.4": _replacing(1, lambda rng, a: 0.4 * a[:, 0] + 0.92 * _noise(rng, a)),
    "total of 5": _replacing(0, lambda rng, a: a[:, 1:6].sum(axis=1) / 5**0.5),
    "total of 50": _replacing(0, lambda rng, a: a[:, 1:51].sum(axis=1) / 50**0.5),
    "dummies": _replacing(slice(4), _dummies),
    "large column": _replacing(0, lambda rng, a: 3 * a[:, 0]),
    "faint column": _replacing(0, lambda rng, a: 0.4 * a[:, 0]),
    "empty column": _replacing(0, lambda rng, a: 0),
    "constant column": _replacing(0, lambda rng, a: 1),
    "blocks": _blocks,
    "AR(1) 0.2": _autoregressive(0.2),
    "AR(1) 0.5": _autoregressive(0.5),
    "AR(1) 0.9": _autoregressive(0.9),
    "uneven columns": lambda rng, a: a * np.geomspace(0.3, 3, a.shape[1]),
    "uneven rows": lambda rng, a: a * np.geomspace(0.2, 3, len(a))[:, None],
    "huge rows": lambda rng, a: a * np.where(np.arange(len(a)) < 3, 20, 1)[:, None],
    "repeated rows": lambda rng, a: a[np.arange(len(a)) % (3 * len(a) // 4)],
    "student 2.5": lambda rng, a: rng.standard_t(2.5, a.shape) / 2,
    "offset 0.2": lambda rng, a: a + 0.2,
    "zeros and ones": lambda rng, a: 2.0 * (a > 0),
}
DESIGNS = INDEPENDENT | HOSTILE


def design(kind, shape, seed):
    """Return a matrix of this kind with entries of variance about 1/d, and its generator."""
    rng = np.random.default_rng([seed, list(DESIGNS).index(kind)])
    return DESIGNS[kind](rng, rng.standard_normal(shape)) / shape[1] ** 0.5, rng


def _given(read):
    """Return a variance or intervals, or None if the library refuses them."""
    try:
        return read()
    except ValueError as error:
        if "not hold here" not in str(error):
            raise
        return None


def _compared(name, ratios):
    return Case(name) if ratios is None else Case(name, np.min(ratios), np.max(ratios))


def gaussian_case(kind, shape, seed):
    """Compare each coordinate's variance with that of the exact Gaussian posterior."""
    matrix, rng = design(kind, shape, seed)
    y = matrix @ rng.standard_normal(shape[1]) + 0.1 * rng.standard_normal(shape[0])
    model = models.GLM(priors.Gaussian(), channels.Gaussian(0.01))
    result = gj.solve(model.observe(matrix, y), throw=False)
    exact = np.diag(np.linalg.inv(matrix.T @ matrix / 0.01 + np.eye(shape[1])))
    return _compared(f"Gaussian, {kind}, {shape}", _given(lambda: exact / result.variance))


def layered_case(kind, shape, seed):
    """Compare the variances of both unknowns of a linear model of two layers with exact ones."""
    (first, rng), size = design(kind, shape, seed), sum(shape)
    second = rng.standard_normal((2 * shape[0], shape[0])) / shape[0] ** 0.5
    hidden = first @ rng.standard_normal(shape[1]) + 0.1 * rng.standard_normal(shape[0])
    y = second @ hidden + 0.1 * rng.standard_normal(len(second))
    layers = [(shape[0] / shape[1], channels.Gaussian(0.01)), (2.0, channels.Gaussian(0.01))]
    result = gj.solve(
        models.Multilayer(priors.Gaussian(), layers).observe([first, second], y), throw=False
    )
    misses = np.block([[first, -np.eye(shape[0])], [np.zeros((len(second), shape[1])), second]])
    precision = misses.T @ misses / 0.01 + np.diag(np.arange(size) < shape[1])
    covariance = np.linalg.inv(precision)
    mean = covariance[:, shape[1] :] @ second.T @ y / 0.01
    # A run that has not settled is some way from the posterior mean, and that is part of its error.
    estimate = np.concatenate([layer["estimate"] for layer in result.layers])
    exact = np.diag(covariance) + (estimate - mean) ** 2
    return _compared(
        f"two layers, {kind}, {shape}",
        _given(lambda: exact / np.concatenate([layer["variance"] for layer in result.layers])),
    )


def drawn_case(kind, shape, seed, has_labels, draws=120):
    """Compare variances with squared errors over draws, for a sparse signal or for labels.

    The first two coordinates are compared by themselves, and the others in two groups.
    """
    matrix, rng = design(kind, shape, seed)
    truth = rng.standard_normal((shape[1], draws))
    truth *= 1 if has_labels else rng.random(truth.shape) < 0.3
    y = matrix @ truth + 0.2 * rng.standard_normal((shape[0], draws))
    model = models.GLM(priors.GaussBernoulli(0.3), channels.Gaussian(0.04))
    if has_labels:
        model, y = models.GLM(priors.Gaussian(), channels.Probit(0.04)), np.sign(y)
    result = gj.solve(model.observe(matrix, y), throw=False)
    name = f"{'labels' if has_labels else 'sparse'}, {kind}, {shape}"
    if (variance := _given(lambda: result.variance)) is None:
        return Case(name)
    errors = np.where(np.isnan(variance), np.nan, (result.estimate - truth) ** 2)
    groups = zip(*(np.split(x, [2, MARKED]) for x in (errors, variance)), strict=True)
    return _compared(name, [np.nanmean(error) / np.nanmean(given) for error, given in groups])


def _covered(matrix, truth, rng, is_noise_even, penalty):
    """Return whether each interval holds the truth, or None. The penalty is in units of √n."""
    noise = rng.standard_normal(len(matrix)) * (1 if is_noise_even else np.abs(matrix[:, 0]))
    model = models.GLM(denoiser=penalties.L1(penalty * len(matrix) ** 0.5), loss=losses.Square())
    found = _given(lambda: gj.debias(model.observe(matrix, matrix @ truth + noise)))
    return None if found is None else (found.low < truth) & (truth < found.high)


def _coverage(name, is_noise_even, outcomes, splits):
    """Return the coverage of each group of coordinates, unless most draws are refused."""
    name = f"intervals, {'even' if is_noise_even else 'uneven'} noise, {name}"
    covered = [outcome for outcome in outcomes if outcome is not None]
    if len(covered) < len(outcomes) / 2:
        return Case(name)
    return _compared(name, [part.mean() for part in np.split(np.array(covered), splits, 1)])


def interval_case(kind, shape, seed, is_noise_even, draws=100):
    """Measure the coverage of the first two coordinates, of the next four, and of the rest."""
    outcomes = []
    for draw in range(draws):
        matrix, rng = design(kind, shape, draws * seed + draw)
        truth = rng.standard_normal(shape[1]) * (rng.random(shape[1]) < 0.08)
        truth[0] = 1
        outcomes.append(_covered(matrix * shape[1] ** 0.5, truth, rng, is_noise_even, 1.5))
    return _coverage(f"{kind}, {shape}", is_noise_even, outcomes, [2, MARKED])


CLUSTERS = {
    "strong effects": (0.3, 2.0, 3.0),
    "strong effects, large penalty": (0.3, 2.0, 10.0),
    "strong effects, nothing selected": (0.2, 2.0, 60.0),
    "faint effects": (0.3, 0.15, 1.5),
}
"""The correlation of five columns, the effect of four of them, and the penalty in units of √n."""


def cluster_case(kind, shape, is_noise_even, draws=400):
    """Measure the coverage of each of five mildly correlated columns, of which the last is null."""
    (correlation, effect, penalty), outcomes = CLUSTERS[kind], []
    rng, truth = np.random.default_rng(0), effect * (np.arange(shape[1]) < 4)
    for _ in range(draws):
        matrix, shared = rng.standard_normal(shape), rng.standard_normal((shape[0], 1))
        matrix[:, :5] = (1 - correlation) ** 0.5 * matrix[:, :5] + correlation**0.5 * shared
        outcomes.append(_covered(matrix, truth, rng, is_noise_even, penalty))
    return _coverage(f"cluster with {kind}, {shape}", is_noise_even, outcomes, range(1, 6))


SIDE, SNR = 400, 4.0


def _uneven(count):
    """Return noise levels that rise fivefold, with a mean square of 1."""
    levels = np.geomspace(1, 5, count)
    return levels / np.mean(levels**2) ** 0.5


def _graph(density):
    def make(rng, spike, noise):
        chances = density + (density * (1 - density)) ** 0.5 * spike
        return 1.0 * (rng.random(spike.shape) < chances)

    return make


def _with_second_spike(rng, spike, noise):
    other = rng.choice([-1.0, 1.0], SIDE)
    return spike + noise + (3 / SIDE) ** 0.5 * np.outer(other, other)


def _with_means(rng, spike, noise):
    means = rng.standard_normal(SIDE)
    return spike + noise + means + means[:, None]


def _few_huge():
    levels = np.where(np.arange(SIDE) >= SIDE - 3, 5.0, 1.0)
    return levels / np.mean(levels**2) ** 0.5


def _square(levels):
    return np.outer(levels, levels)


MENDED = {
    "plain": lambda rng, spike, noise: spike + noise,
    "signs": lambda rng, spike, noise: spike + np.sign(noise),
    "offset 0.1": lambda rng, spike, noise: spike + noise + 0.1,
    "offset 1000": lambda rng, spike, noise: spike + noise + 1000,
    "means of rows and columns": _with_means,
    "dense graph": _graph(0.3),
    "sparse graph": _graph(0.04),
    "uneven noise": lambda rng, spike, noise: spike + _square(_uneven(SIDE)) * noise,
    "uneven noise and offset": lambda rng, spike, noise: spike + _square(_uneven(SIDE)) * noise + 1,
    "uneven units": lambda rng, spike, noise: _square(_uneven(SIDE)) * (spike + noise),
    "huge rows": lambda rng, spike, noise: spike + _square(_few_huge()) * noise,
    "empty rows": lambda rng, spike, noise: (spike + noise) * _square(np.arange(SIDE) < SIDE - 8),
}
"""Data from which the spike must be found."""
CONTRADICTED = {
    "snr 8 times as large": lambda rng, spike, noise: 8**0.5 * spike + noise,
    "snr 8 times as small": lambda rng, spike, noise: spike / 8**0.5 + noise,
    "no spike": lambda rng, spike, noise: noise,
    "second spike": _with_second_spike,
    "correlated noise": lambda rng, spike, noise: spike + _smoothed(_smoothed(noise).T).T,
}
"""Data that must be called a misfit."""
SPIKES = (
    MENDED
    | CONTRADICTED
    | {
        "snr twice as large": lambda rng, spike, noise: 2**0.5 * spike + noise,
        "snr half as large": lambda rng, spike, noise: spike / 2**0.5 + noise,
        "large diagonal": lambda rng, spike, noise: spike + noise + 30 * np.eye(SIDE),
        "student 3": lambda rng, spike, noise: spike + rng.standard_t(3, noise.shape) / 3**0.5,
        "noisy blocks": lambda rng, spike, noise: (
            spike + noise * (1 + 0.9 * _square(np.sign(np.arange(SIDE) - SIDE / 2 + 0.5))) ** 0.5
        ),
    }
)


def _smoothed(noise):
    return (noise + np.roll(noise, 1, axis=0) + np.roll(noise, 2, axis=0)) / 3**0.5


def spiked_data(kind, is_symmetric, is_gaussian, seed):
    """Return the model, its matrix and v."""
    rng = np.random.default_rng([seed, list(SPIKES).index(kind)])
    u, v = (x if is_gaussian else np.sign(x) for x in rng.standard_normal((2, SIDE)))
    spike = (SNR / SIDE) ** 0.5 * np.outer(v if is_symmetric else u, v)
    matrix = SPIKES[kind](rng, spike, rng.standard_normal((SIDE, SIDE)))
    if is_symmetric:
        matrix = np.triu(matrix) + np.triu(matrix, 1).T
    prior = priors.Gaussian() if is_gaussian else priors.Rademacher()
    return models.Spiked(prior, SNR, alpha=None if is_symmetric else 1.0), matrix, v


def spiked_case(kind, is_symmetric, is_gaussian, draws=12):
    """Compare variances with squared errors over draws, in each half of the coordinates.

    Each sum gains half of one wrong sign, since a handful of those is all the error of a sign.
    """
    errors, variances = [], []
    for seed in range(draws):
        model, matrix, v = spiked_data(kind, is_symmetric, is_gaussian, seed)
        result = gj.solve(model.observe(matrix), throw=False)
        if (variance := _given(lambda result=result: result.variance)) is not None:
            errors.append((np.sign(result.estimate @ v) * result.estimate - v) ** 2)
            variances.append(variance)
    shape = "symmetric" if is_symmetric else "rectangular"
    name = f"{shape} spike, {'Gaussian' if is_gaussian else 'signs'}, {kind}"
    if not errors:
        return Case(name)
    error, variance = (np.reshape(x, (-1, 2, SIDE // 2)).sum((0, 2)) for x in (errors, variances))
    return _compared(f"{name} ({len(errors)} of {draws})", (error + 2) / (variance + 2))


FLAGS, SHAPES = (True, False), (TALL, WIDE)
FAMILIES = {
    "gaussian": (gaussian_case, DESIGNS, SHAPES, range(3)),
    "layers": (layered_case, DESIGNS, SHAPES, [0]),
    "draws": (drawn_case, DESIGNS, SHAPES, [0], FLAGS),
    "intervals": (interval_case, DESIGNS, SHAPES, [0], FLAGS),
    "clusters": (cluster_case, CLUSTERS, SHAPES, FLAGS),
    "spikes": (spiked_case, SPIKES, FLAGS, FLAGS),
}


COVERAGES = "intervals", "clusters"
"""The families that measure a coverage."""


def cases(family):
    run, *axes = FAMILIES[family]
    return itertools.starmap(run, itertools.product(*axes))


def holds(family, case):
    if not case.is_given:
        return True
    return case.low >= 0.9 if family in COVERAGES else 0.5 <= case.low <= case.high <= 2


def uncertainty():
    for family in FAMILIES:
        found = list(cases(family))
        given = [case for case in found if case.is_given]
        reach = f"{min(c.low for c in given):.2f} to {max(c.high for c in given):.2f}"
        target = "coverage ≥ 0.9" if family in COVERAGES else "error/variance within 0.5 to 2"
        is_met = all(holds(family, case) for case in found)
        yield (
            f"uncertainty, {family}",
            f"{len(given)} of {len(found)} given",
            "",
            reach,
            target,
            is_met,
        )


if __name__ == "__main__":
    for family in sys.argv[1:] or FAMILIES:
        for case in cases(family):
            verdict = f"{case.low:.2f} to {case.high:.2f}" if case.is_given else "refused"
            print(f"{case.name}: {verdict}{'' if holds(family, case) else '  MISSED'}", flush=True)
