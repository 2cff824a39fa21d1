"""Fixed points and thresholds in float64, against Tree-AMP. Without it, only our times show."""

import jax
import numpy as np

import gamp_jax as gj
from benchmarks import tree_amp
from benchmarks.measuring import medians, timed
from gamp_jax import channels, models, priors


def _two_layers(prior, noise):
    return lambda alpha: models.Multilayer(
        prior, [(2.0, channels.ReLU()), (alpha, channels.Gaussian(noise))]
    )


BUILD = {
    "sign": lambda alpha: models.GLM(priors.Gaussian(), channels.Sign(), alpha),
    "perceptron": lambda alpha: models.GLM(priors.Rademacher(), channels.Sign(), alpha),
    "phase retrieval": lambda alpha: models.GLM(priors.Gaussian(), channels.Abs(), alpha),
    "two layers": _two_layers(priors.Gaussian(), 0.1),
    "two sparse layers": _two_layers(priors.GaussBernoulli(0.3), 0.0),
}
# The peer takes minutes on the slow models, so it runs a share of the work, and is scaled up.
CURVES = {"sign": (0.2, 4, 20), "phase retrieval": (0.6, 1.1, 4), "two layers": (0.5, 2.4, 1)}
SEARCHES = {
    "perceptron": (1.0, 2.0, 10),
    "phase retrieval": (0.8, 1.8, 3),
    "two sparse layers": (0.1, 1.1, 1),
}
HALVINGS = 10


def _row(job, first, ours, theirs):
    times = f"{ours * 1e3:.0f} ms (first call {first:.1f} s)"
    if theirs is None:
        return job, times, "not installed", "", "≥ 100×", None
    return job, times, f"{theirs:.1f} s", f"{theirs / ours:.0f}×", "≥ 100×", theirs >= 100 * ours


def _clock(job):
    with jax.enable_x64():
        first, result = timed(job)
        return first, medians([job], 5)[0], np.asarray(result)


def fixed_points():
    for name, (low, high, share) in CURVES.items():
        alphas, build, theirs = np.linspace(low, high, 20), BUILD[name], None
        curve = jax.jit(
            lambda alphas, build=build: jax.lax.map(
                lambda a: gj.fixed_point(build(a)).metrics["mse"], alphas
            )
        )
        first, ours, errors = _clock(lambda curve=curve, alphas=alphas: curve(alphas))
        if tree_amp.is_available():
            chosen = np.arange(10 // share, 20, 20 // share)
            theirs, found = timed(
                lambda name=name, alphas=alphas[chosen]: [tree_amp.error(name, a) for a in alphas]
            )
            np.testing.assert_allclose(errors[chosen], found, rtol=1e-3)
            theirs *= 20 / share
        yield _row(f"fixed points at 20 alphas, {name}", first, ours, theirs)


def thresholds():
    for name, (*bracket, share) in SEARCHES.items():
        first, ours, found = _clock(
            lambda name=name, bracket=bracket: gj.threshold(BUILD[name], bracket)
        )
        theirs = None
        if tree_amp.is_available():
            theirs, (low, high) = timed(lambda name=name, b=bracket, n=share: _bisect(name, *b, n))
            assert low - 2e-3 < found < high + 2e-3
            theirs *= HALVINGS / share
        yield _row(f"threshold to 1e-3, {name}", first, ours, theirs)


def _bisect(name, low, high, halvings):
    """Early halvings are far from the transition and so the quickest, which flatters the peer."""
    for _ in range(halvings):
        middle = (low + high) / 2
        low, high = (low, middle) if tree_amp.error(name, middle) < 1e-3 else (middle, high)
    return low, high
