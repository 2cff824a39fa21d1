"""Derived factors with several peaks against dense quadrature: `python -m benchmarks.peaks`."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm

from gamp_jax import channels, priors


def mixture(x, *components):
    """The log-density of Gaussians, each given by its weight, mean and deviation."""
    terms = [float(np.log(w)) + norm.logpdf(x, mean, width) for w, mean, width in components]
    return jax.nn.logsumexp(jnp.stack(terms), axis=0)


def table(x):
    knots = jnp.linspace(-2, 2, 201, dtype=x.dtype)
    heights = jnp.ones(201, x.dtype).at[137].set(200).at[::200].set(0)
    return jnp.log(jnp.interp(x, knots, heights))


DENSITIES = {  # The function, its scale, and the points at which the reference needs fine nodes.
    "four peaks": (
        lambda x: mixture(x, *((1, c, 0.05) for c in (-3, -1, 1, 3))),
        1,
        [-3, -1, 1, 3],
    ),
    "far apart": (lambda x: mixture(x, (1, -40, 0.01), (1e-4, 900, 0.5)), 10, [-40, 900]),
    "spike on a slab": (lambda x: mixture(x, (1, 0, 3), (0.5, 0.7, 1e-4)), 1, [0, 0.7]),
    "spike at zero": (lambda x: mixture(x, (1, 1, 1), (9, 0, 1e-8)), 1, [0, 1]),
    "tiny": (lambda x: mixture(x, (1, -1e-8, 1e-10), (2, 3e-8, 1e-9)), 1e-8, [-1e-8, 3e-8]),
    "huge": (lambda x: mixture(x, (1, -1e8, 1e6), (2, 3e8, 1e7)), 1e8, [-1e8, 3e8]),
    "offset": (lambda x: mixture(x, (1, 1000, 0.1), (2, 1005, 0.3)), 1, [1000, 1005]),
    "double well": (lambda x: -300 * (x**4 - 2 * x**2) + x, 1, [-1, 1]),
    "triple well": (lambda x: -5 * x**6 + 90 * x**4 - 405 * x**2 + x / 3, 1, [-3, 0, 3]),
    "heavy tails": (
        lambda x: jnp.log((1 + (x - 5) ** 2) ** -2 + 50 * (1 + (100 * (x + 2)) ** 2) ** -3),
        1,
        [5, -2],
    ),
    "boxes": (
        lambda x: jnp.where((jnp.abs(x + 2) < 0.5) | (x > 3) & (x < 3.01), x, -jnp.inf),
        1,
        [-2.5, -1.5, 3, 3.01],
    ),
    "singular": (lambda x: -jnp.log(x) / 2 - x, 1, [0]),
    "comb": (lambda x: -(x**2) / 8 + 200 * jnp.cos(4 * x), 1, np.pi / 2 * np.arange(-12, 13)),
    "table": (table, 1, [-2, -1.98, 0.72, 0.74, 0.76, 1.98, 2]),
}
LIKELIHOODS = {  # The function, a sampler, and the points for the reference as a function of y.
    "square": (
        lambda y, z: norm.logpdf(y, z**2, 2e-3),
        lambda z, n: z**2 + 2e-3 * n,
        lambda y: [0, abs(y) ** 0.5, -(abs(y) ** 0.5)],
    ),
    "sine": (
        lambda y, z: norm.logpdf(y, jnp.sin(z), 0.01),
        lambda z, n: np.sin(z) + 0.01 * n,
        lambda y: [k * np.pi + (-1) ** k * np.arcsin(np.clip(y, -1, 1)) for k in range(-12, 13)],
    ),
    "two regressions": (
        lambda y, z: mixture(y, (0.7, z, 0.003), (0.3, 1 - 2 * z, 0.03)),
        lambda z, n: np.where(np.sin(1e3 * n) < 0.6, z + 0.003 * n, 1 - 2 * z + 0.03 * n),
        lambda y: [y, (1 - y) / 2],
    ),
    "cubic with outliers": (
        lambda y, z: mixture(y, (0.8, z**3 - 2 * z, 0.004), (0.2, 0 * z, 5.0)),
        lambda z, n: z**3 - 2 * z + 0.004 * n,
        lambda y: np.roots([1, 0, -2, -y]).real,
    ),
    "uniform noise": (
        lambda y, z: jnp.where(jnp.abs(y - jnp.abs(z)) < 0.05, 0.0, -jnp.inf),
        lambda z, n: abs(z) + 0.049 * np.tanh(n),
        lambda y: [y - 0.05, y + 0.05, 0.05 - y, -0.05 - y],
    ),
    "Cauchy noise": (
        lambda y, z: -jnp.log1p(((y - z) / 0.002) ** 2),
        lambda z, n: z + 0.002 * n**3,
        lambda y: [y],
    ),
}


def dense(log_density, points, scale):
    """The log-mass, mean and variance, on panels that shrink geometrically towards each point."""
    steps = scale * np.geomspace(1e-13, 1e9, 300)
    edges = np.unique(np.add.outer(points, np.concatenate([-steps, [0], steps])))
    nodes, weights = np.polynomial.legendre.leggauss(8)
    widths = np.diff(edges)[:, None]
    x = (edges[:-1, None] + widths * (nodes + 1) / 2).ravel()
    size = 2 ** int(np.ceil(np.log2(len(x))))  # Few shapes, so that little is compiled.
    logs = np.nan_to_num(log_density(np.resize(x, size))[: len(x)], nan=-np.inf, neginf=-np.inf)
    masses = (widths * weights / 2).ravel() * np.exp(logs - logs.max())
    mean = masses @ x / masses.sum()
    return np.log(masses.sum()) + logs.max(), mean, masses @ (x - mean) ** 2 / masses.sum()


def _exactly(function):
    compiled = jax.jit(function)

    def call(*arguments):
        with jax.enable_x64():
            return np.asarray(compiled(*arguments))

    return call


def _misses(received, expected, deviations):
    """The worst errors: of the log-mass, and of the mean and variance in the tilt's own units."""
    (log_mass, mean, variance), expected = np.asarray(received, float), np.transpose(expected)
    unit = np.hypot(np.sqrt(expected[2]), np.where(np.isfinite(deviations), deviations, 0))
    errors = log_mass - expected[0], (mean - expected[1]) / unit, (variance - expected[2]) / unit**2
    return np.abs(errors).max(axis=1)


def density_errors(name, dtype, rows=24):
    """For observations of one of `DENSITIES`, at noise from 0.01 to 30 times its scale."""
    (function, scale, points), rng = DENSITIES[name], np.random.default_rng(0)
    exact, deviations = _exactly(function), scale * np.geomspace(0.01, 30, rows)
    observed = rng.choice(points, rows) + 1.5 * deviations * rng.standard_normal(rows)
    observed, noise = observed.astype(dtype), (deviations**2).astype(dtype)
    total, *moments = dense(exact, points, scale)
    expected = [(0, *moments)]
    for r, v in zip(observed.astype(float), noise.astype(float), strict=True):
        blurred = lambda x: exact(x) - (x - r) ** 2 / (2 * v) - np.log(2 * np.pi * v) / 2 - total  # noqa: B023, E731
        expected.append(dense(blurred, [*points, r], scale))

    @jax.jit
    def received(observed, noise):
        prior = priors.FromLogDensity(function)
        tilt = (jnp.pad(x, (1, 0)) for x in (observed / noise, 1 / noise))
        return jnp.pad(prior.log_density(observed, noise), (1, 0)), *prior.posterior(*tilt)

    with jax.enable_x64(dtype == np.float64):
        return _misses(received(observed, noise), expected, np.append(np.inf, deviations))


def likelihood_errors(name, dtype, rows=40):
    """For draws from one of `LIKELIHOODS`, with V from 1e-4 to 10. The slope gives the variance."""
    (function, sample, points), rng = LIKELIHOODS[name], np.random.default_rng(0)
    means, variances = rng.standard_normal(rows), np.geomspace(1e-4, 10, rows)
    y = sample(means + 2 * variances**0.5 * rng.standard_normal(rows), rng.standard_normal(rows))
    cases, exact, expected = np.array([y, means, variances], dtype), _exactly(function), []
    for y, m, v in cases.T.astype(float):
        joint = lambda z: exact(y, z) - (z - m) ** 2 / (2 * v) - np.log(2 * np.pi * v) / 2  # noqa: B023, E731
        log_mass, mean, variance = dense(joint, [*points(y), m], 1)
        expected.append((log_mass, mean - m, variance))

    @jax.jit
    def received(y, mean, variance):
        both = lambda mean: channels.FromLogLikelihood(function)._integrate(y, mean, variance)  # noqa: E731
        (log_mass, score), (_, slope) = jax.jvp(both, (mean,), (jnp.ones_like(mean),))
        return log_mass, variance * score, variance * (1 + variance * slope)

    with jax.enable_x64(dtype == np.float64):
        return _misses(received(*cases), expected, variances**0.5)


def main():
    print("| function | precision | log-mass | mean | variance |\n|---|---|---|---|---|")
    missed = False
    for errors, names in (density_errors, DENSITIES), (likelihood_errors, LIKELIHOODS):
        for name in filter(lambda name: name in sys.argv[1:] or not sys.argv[1:], names):
            for dtype, most in (np.float32, 1e-2), (np.float64, 1e-5):
                found = errors(name, dtype)
                cells = [name, dtype.__name__, *(f"{x:.0e}" for x in found)]
                print("|", " | ".join(cells), "|", flush=True)
                missed |= not found.max() < most
    sys.exit(int(missed))


if __name__ == "__main__":
    main()
