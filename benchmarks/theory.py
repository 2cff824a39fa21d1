"""Fixed points and thresholds in float64, against Tree-AMP. Without it, only our times show."""

import statistics
from functools import partial

import jax
import numpy as np

import gamp_jax as gj
from benchmarks import tree_amp
from benchmarks.measuring import Gauge, in_fresh_process, samples, timed
from benchmarks.races import seconds
from gamp_jax import channels, models, priors


def _two_layers(prior, noise):
    return lambda alpha: models.Multilayer(
        prior, [(2.0, channels.ReLU()), (alpha, channels.Gaussian(noise))]
    )


def _linear(noise):
    return lambda alpha: models.GLM(priors.GaussBernoulli(0.4), channels.Gaussian(noise), alpha)


BUILD = {
    "linear": _linear(1e-4),
    "noiseless linear": _linear(0.0),
    "sign": lambda alpha: models.GLM(priors.Gaussian(), channels.Sign(), alpha),
    "perceptron": lambda alpha: models.GLM(priors.Rademacher(), channels.Sign(), alpha),
    "phase retrieval": lambda alpha: models.GLM(priors.Gaussian(), channels.Abs(), alpha),
    "two layers": _two_layers(priors.Gaussian(), 0.1),
    "two sparse layers": _two_layers(priors.GaussBernoulli(0.3), 0.0),
}
# The peer takes minutes on the slow models, so it runs a share of the work, and is scaled up.
CURVES = {
    "linear": (0.05, 1, 20),
    "sign": (0.2, 4, 20),
    "phase retrieval": (0.6, 1.1, 4),
    "two layers": (0.5, 2.4, 1),
}
SEARCHES = {
    "noiseless linear": (0.2, 1.2, 10),
    "perceptron": (1.0, 2.0, 10),
    "phase retrieval": (0.8, 1.8, 3),
    "two sparse layers": (0.1, 1.1, 1),
}
HALVINGS = 10


def theory(quick=False):
    entries = [(_curve, name) for name in CURVES] + [(_search, name) for name in SEARCHES]
    for entry in entries[:1] if quick else entries:
        yield from _rows(*entry) if quick else in_fresh_process(_rows, *entry)


def _rows(make, name):
    job, ours, compare = make(name)
    with jax.enable_x64():
        gauge = Gauge()
        first, result = timed(ours)
        (own,), memory = samples([ours], 5), gauge.added()
    assert np.isfinite(result).all()
    spent = statistics.median(own)
    facts = (
        f"±{(max(own) - min(own)) / 2 / spent:.0%}, first {seconds(first)}, {memory / 1e6:.0f} MB"
    )
    cell = f"{seconds(spent)} ({facts})"
    if not tree_amp.is_available():
        return [(job, cell, "not installed", "", "≥ 100×", None)]
    tree_amp.error("sign", 1.0)  # Importing is not part of the job.
    theirs = compare(np.asarray(result))
    found = [
        (job, cell, seconds(theirs), f"{theirs / spent:.0f}×", "≥ 100×", theirs >= 100 * spent)
    ]
    cells = "the same, with compile time", seconds(first), seconds(theirs), f"{theirs / first:.1f}×"
    return found + [(*cells, "≥ 2×", theirs >= 2 * first)] * (theirs > 5)


def _curve(name):
    (low, high, share), build = CURVES[name], BUILD[name]
    alphas, chosen = np.linspace(low, high, 20), np.arange(10 // share, 20, 20 // share)
    curve = jax.jit(partial(jax.lax.map, lambda a: gj.fixed_point(build(a)).metrics["mse"]))

    def compare(errors):
        spent, found = timed(lambda: [tree_amp.error(name, alpha) for alpha in alphas[chosen]])
        np.testing.assert_allclose(errors[chosen], found, rtol=1e-3, atol=1e-5)
        return spent * 20 / share

    return f"fixed points at 20 alphas, {name}", lambda: curve(alphas), compare


def _search(name):
    *bracket, share = SEARCHES[name]

    def compare(found):
        spent, (low, high) = timed(lambda: _bisect(name, *bracket, share))
        assert low - 5e-3 < found < high + 2e-3  # The peer's 200 steps overshoot a threshold.
        return spent * HALVINGS / share

    return f"threshold to 1e-3, {name}", lambda: gj.threshold(BUILD[name], bracket), compare


def _bisect(name, low, high, halvings):
    """Early halvings are far from the transition and so the quickest, which flatters the peer."""
    for _ in range(halvings):
        middle = (low + high) / 2
        low, high = (low, middle) if tree_amp.error(name, middle) < 1e-3 else (middle, high)
    return low, high
