"""Every factor against brute force, at extreme fields in float32, and under transforms.

A new factor needs one line in `FACTORS`: itself, and its definition in NumPy.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, special, stats

from gamp_jax import channels, losses, penalties, priors
from gamp_jax._utils.numerics import cast

GRID = np.linspace(-16, 16, 640_001)[:-1] + 2.5e-5


def normal(x, mean=0.0, deviation=1.0):
    return np.exp(-(((x - mean) / deviation) ** 2) / 2) / (deviation * (2 * np.pi) ** 0.5)


def atom(x, at=0.0):
    return normal(x, at, 3e-4)


def zigzag(z):
    return np.select([z < -1, z < 0.5], [0 * z - 1, 2 * z + 0.3], 1 - z)


def huber(y, z):
    return jnp.where(jnp.abs(y - z) < 0.7, (y - z) ** 2 / 2, 0.7 * (jnp.abs(y - z) - 0.35))


ZIGZAG = [-1, 0.5], [0, 2, -1], [-1, 0.3, 1]
FACTORS = {
    "prior Gaussian": (priors.Gaussian(0.5, 2.0), lambda x: normal(x, 0.5, 2**0.5)),
    "prior GaussBernoulli": (
        priors.GaussBernoulli(0.2, 1.0),
        lambda x: 0.8 * atom(x) + 0.2 * normal(x, 1),
    ),
    "prior Rademacher": (priors.Rademacher(), lambda x: atom(abs(x), 1) / 2),
    "prior SparseRademacher": (
        priors.SparseRademacher(0.3),
        lambda x: 0.7 * atom(x) + 0.15 * atom(abs(x), 1),
    ),
    "prior GaussianMixture": (
        priors.GaussianMixture([0.3, 0.7], [-1, 2], [0.25, 1]),
        lambda x: 0.3 * normal(x, -1, 0.5) + 0.7 * normal(x, 2),
    ),
    "prior Discrete": (
        priors.Discrete([0, 1, 3], [0.5, 0.3, 0.2]),
        lambda x: 0.5 * atom(x) + 0.3 * atom(x, 1) + 0.2 * atom(x, 3),
    ),
    "prior Laplace": (priors.Laplace(0.7), stats.laplace(scale=0.7).pdf),
    "prior Exponential": (priors.Exponential(0.7), stats.expon(scale=0.7).pdf),
    "prior Uniform": (priors.Uniform(-1, 2), stats.uniform(-1, 3).pdf),
    "prior FromLogDensity": (
        priors.FromLogDensity(lambda x: jnp.log(x) - 2 * x, (0, np.inf)),
        stats.gamma(2, scale=0.5).pdf,
    ),
    "channel Gaussian": (channels.Gaussian(0.25), lambda y, z: normal(y, z, 0.5)),
    "channel Linear": (channels.Linear(), atom),
    "channel Laplace": (channels.Laplace(0.5), lambda y, z: stats.laplace.pdf(y, z, 0.5)),
    "channel Outliers": (
        channels.Outliers(0.1, 0.04, 9.0),
        lambda y, z: 0.9 * normal(y, z, 0.2) + 0.1 * normal(y, z, 3),
    ),
    "channel Missing": (
        channels.Missing(channels.Gaussian(0.25), 0.3),
        lambda y, z: 0.3 + 0 * z if np.isnan(y) else 0.7 * normal(y, z, 0.5),
    ),
    "channel Sign": (channels.Sign(), lambda y, z: 1.0 * (y * z > 0)),
    "channel Probit": (channels.Probit(0.25), lambda y, z: special.ndtr(2 * y * z)),
    "channel Logit": (channels.Logit(), lambda y, z: special.expit(y * z)),
    "channel Quantiser": (
        channels.Quantiser([-1, 0.5]),
        lambda y, z: 1.0 * (np.digitize(z, [-1, 0.5]) == y),
    ),
    "channel Abs": (channels.Abs(), lambda y, z: atom(y, abs(z))),
    "channel noisy Abs": (channels.Abs(0.04), lambda y, z: normal(y, abs(z), 0.2)),
    "channel ReLU": (channels.ReLU(), lambda y, z: atom(y, z) if y > 0 else 1.0 * (z < 0)),
    "channel PiecewiseLinear": (
        channels.PiecewiseLinear(*ZIGZAG),
        lambda y, z: 1.0 * (z < -1) if y == -1 else atom(y, zigzag(z)),
    ),
    "channel noisy PiecewiseLinear": (
        channels.PiecewiseLinear(*ZIGZAG, 0.04),
        lambda y, z: normal(y, zigzag(z), 0.2),
    ),
    "channel Poisson": (channels.Poisson(3.0), lambda y, z: stats.poisson.pmf(y, 3 * np.exp(z))),
    "channel FromLogLikelihood": (
        channels.FromLogLikelihood(
            lambda y, z: jax.scipy.stats.logistic.logpdf(y, z),
            lambda z, n: z + jax.scipy.special.logit(jax.scipy.special.ndtr(n)),
        ),
        stats.logistic.pdf,
    ),
    "penalty L1": (penalties.L1(0.6), lambda w: 0.6 * abs(w)),
    "penalty L2": (penalties.L2(0.6), lambda w: 0.3 * w**2),
    "penalty ElasticNet": (penalties.ElasticNet(0.6, 2.0), lambda w: 0.6 * abs(w) + w**2),
    "penalty GroupL1": (penalties.GroupL1(0.6), lambda w: 0.6 * abs(w)),
    "penalty NonNegative": (penalties.NonNegative(0.2), lambda w: np.where(w < 0, np.inf, 0.2 * w)),
    "penalty Box": (penalties.Box(-0.5, 1), lambda w: np.where((w < -0.5) | (w > 1), np.inf, 0)),
    "penalty FromFunction": (
        penalties.FromFunction(lambda w: 0.6 * jnp.abs(w) + w**4),
        lambda w: 0.6 * abs(w) + w**4,
    ),
    "loss Square": (losses.Square(), lambda y, z: (y - z) ** 2 / 2),
    "loss Logistic": (losses.Logistic(), lambda y, z: np.logaddexp(0, -y * z)),
    "loss Hinge": (losses.Hinge(), lambda y, z: np.maximum(0, 1 - y * z)),
    "loss Huber": (losses.Huber(0.7), lambda y, z: special.huber(0.7, y - z)),
    "loss Quantile": (losses.Quantile(0.3), lambda y, z: (y - z) * (0.3 - (y < z))),
    "loss Poisson": (losses.Poisson(), lambda y, z: np.exp(z) - y * z),
    "loss FromFunction": (
        losses.FromFunction(lambda y, z: jnp.abs(y - z)),
        lambda y, z: abs(y - z),
    ),
}
FIELDS, PRECISIONS = np.array([0.1, -2.5, 0.9, 30.0]), np.array([0.3, 1.0, 0.5, 25.0])
MEANS, VARIANCES = np.array([0.3, -1.2, 0.9, -0.4]), np.array([1.0, 0.3, 0.1, 4.0])
POINTS = stats.norm.ppf(stats.qmc.Sobol(4, rng=0).random_base2(16).T)


def brute_force(weights):
    """The log-mass, mean and variance of a density on the grid."""
    mean = weights @ GRID / weights.sum()
    return np.log(weights.sum() * 5e-5), mean, weights @ (GRID - mean) ** 2 / weights.sum()


def observations(factor):
    if isinstance(factor, losses.AbstractLoss):
        return np.array([1.0, 1, -1, -1] if factor.classifies else [1.0, 2, 0, 3])
    normals = np.tile([0.4, -1.1, 0.2, 1.3], (factor.normals, 1))
    return np.asarray(factor.draw(jnp.array(normals), jnp.array([0.8, -1.6, 0.4, -0.3]), False)[0])


def message(factor, y, location, scale):
    """The factor's message and its slope, as the engine takes them."""
    if hasattr(factor, "denoise"):
        return jax.jvp(lambda b: factor.denoise(b, scale), (location,), (jnp.ones_like(location),))
    return jax.jvp(lambda m: factor.score(y, m, scale), (location,), (jnp.ones_like(location),))


def expected_message(kind, definition, y, location, scale):
    if kind == "prior":
        tilt = (location - scale * GRID / 2) * GRID
        return brute_force(definition(GRID) * np.exp(tilt - tilt.max()))[1:]
    if kind == "channel":
        _, mean, variance = brute_force(definition(y, GRID) * normal(GRID, location, scale**0.5))
        return (mean - location) / scale, (variance / scale - 1) / scale

    def step(location):
        def objective(x):
            if kind == "penalty":
                return np.minimum(definition(x), 1e9) + scale * x**2 / 2 - location * x
            return definition(y, x) + (x - location) ** 2 / (2 * scale)

        near = GRID[np.argmin(objective(GRID))]
        zoomed = near + np.linspace(-1e-4, 1e-4, 2001)
        best = zoomed[np.argmin(objective(zoomed))]
        return best if kind == "penalty" else (best - location) / scale

    # A loss's score divides the grid's error by V, so its difference needs a longer stride.
    stride = 0.003 if kind == "penalty" else 0.01
    return step(location), (step(location + stride) - step(location - stride)) / (2 * stride)


def check_law(prior, density):
    """The draws, the moments and the blurred density belong to the same law."""
    values, weights = prior.draw(POINTS[: prior.normals], True)
    heights = density(GRID)
    _, mean, variance = brute_force(heights)
    drawn = [np.average(x, weights=weights) for x in (values, (values - mean) ** 2)]
    np.testing.assert_allclose(drawn, [mean, variance], atol=2e-3)
    np.testing.assert_allclose(prior.moments(), [mean, variance], atol=1e-5)
    blurred = [brute_force(heights * normal(r, GRID, 0.5))[0] for r in MEANS]
    np.testing.assert_allclose(prior.log_density(MEANS, jnp.array(0.25)), blurred, atol=1e-5)


def check_channel(channel, likelihood, y):
    """The evidence matches the definition; the nodes and the hidden layer match the draws."""
    cases = zip(y, MEANS, VARIANCES**0.5, strict=True)
    evidence = [brute_force(likelihood(y, GRID) * normal(GRID, *law))[0] for y, *law in cases]
    np.testing.assert_allclose(channel.log_evidence(y, MEANS, VARIANCES), evidence, atol=1e-5)
    mean, variance = jnp.array([0.3]), jnp.array(0.64)
    z = 0.3 + 0.8 * POINTS[0]
    drawn, weights = channel.draw(POINTS[1 : 1 + channel.normals], z, True)
    weights = np.ones(len(z)) if weights is None else np.asarray(weights)
    nodes, chances = channel.outcomes(mean, variance, 1)
    seen = [np.nan_to_num(np.tanh(values / 3), nan=1) for values in (nodes, drawn)]
    np.testing.assert_allclose(
        np.sum(chances * seen[0]), np.average(seen[1], weights=weights), atol=1e-3
    )
    if isinstance(channel, channels.AbstractLayer):
        blur = np.average(normal(0.5, drawn), weights=weights)
        received = channel.log_density(mean + 0.2, jnp.array(1.0), mean, variance)
        np.testing.assert_allclose(received, np.log(blur), atol=2e-3)
        weights = weights * normal(0.5, drawn)
        centre = np.average(drawn, weights=weights)
        expected = [
            np.average(x, weights=weights) for x in (drawn, (drawn - centre) ** 2, (z - 0.3) / 0.64)
        ]
        received = channel.layer(mean + 0.2, jnp.array(1.0), mean, variance)
        np.testing.assert_allclose(np.hstack(received), expected, atol=2e-3)


@pytest.mark.parametrize("name", FACTORS)
def test_factor(name):
    (factor, definition), kind = FACTORS[name], name.split()[0]
    is_input = kind in ("prior", "penalty")
    locations, scales = (FIELDS, PRECISIONS) if is_input else (MEANS, VARIANCES)
    with jax.enable_x64():
        exact = cast(factor, float)
        y = np.zeros(4) if is_input else observations(exact)
        received = eqx.filter_jit(message)(exact, y, locations, scales)
        expected = [
            expected_message(kind, definition, *case)
            for case in zip(y, locations, scales, strict=True)
        ]
        np.testing.assert_allclose(np.transpose(received), expected, atol=3e-5, rtol=3e-5)
        if kind == "prior":
            check_law(compiled(exact), definition)
        elif kind == "channel":
            check_channel(compiled(exact), definition, y)
        else:
            values = exact.value(locations) if is_input else exact.value(y, locations)
            np.testing.assert_allclose(
                values, definition(locations) if is_input else definition(y, locations)
            )

    # In float32: the same cases, then extreme ones, with gradients, in one vmap.
    extremes = (
        [(0, 0), (1e-30, 1e-30), (1e30, 1e30), (-1e8, 1e8)]
        if is_input
        else [(0.5, 1e-12), (-40, 1e-8), (30, 1), (0, 1e4)]
    )
    more = np.transpose(extremes)
    inputs = [
        np.concatenate(x).astype(np.float32)[:, None]
        for x in ((y, y), (locations, more[0]), (scales, more[1]))
    ]

    def total(parts, y):
        value, slope = message(parts[0], y, parts[1], parts[2])
        return value[0], slope[0]

    def with_gradient(y, location, scale):
        return eqx.filter_value_and_grad(total, has_aux=True)(
            (cast(factor, float), location, scale), y
        )

    results, gradients = jax.jit(jax.vmap(with_gradient))(*inputs)
    np.testing.assert_allclose(np.transpose(results)[:4], expected, atol=2e-4, rtol=2e-4)
    np.testing.assert_allclose(gradients[1][:4, 0], results[1][:4], atol=2e-4, rtol=2e-4)
    assert np.isfinite(results).all()
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradients))
    if kind == "prior":
        _, mean, variance = brute_force(definition(GRID))
        np.testing.assert_allclose(np.transpose(results)[4:6], [[mean, variance]] * 2, atol=1e-4)


def compiled(factor):
    """The factor with its methods under `jit`, which is quicker than one operation at a time."""

    class Compiled:
        __class__ = type(factor)

        def __getattr__(self, name):
            found = getattr(factor, name)
            return eqx.filter_jit(found) if callable(found) else found

    return Compiled()


@pytest.mark.slow
def test_derived_factors_equal_the_built_in_ones(float64):
    rng = np.random.default_rng(0)
    scales, y = 10 ** rng.uniform(-4, 4, 200), rng.standard_normal(200)
    fields, means = (
        scales * y + scales**0.5 * rng.standard_normal(200),
        3 * rng.standard_normal(200),
    )
    pairs = [
        (priors.FromLogDensity(lambda x: -jnp.abs(x) / 0.7), priors.Laplace(0.7), fields),
        (penalties.FromFunction(lambda w: 0.6 * jnp.abs(w)), penalties.L1(0.6), fields),
        (losses.FromFunction(huber), losses.Huber(0.7), means),
        (
            channels.FromLogLikelihood(lambda y, z: -jnp.abs(y - z) / 0.5),
            channels.Laplace(0.5),
            means,
        ),
    ]
    for *both, locations in pairs:
        derived, built_in = (
            eqx.filter_jit(message)(cast(f, float), y, locations, scales) for f in both
        )
        np.testing.assert_allclose(derived, built_in, rtol=1e-5, atol=1e-8)


PRECISION = np.array([[2.0, 0.7, -0.3], [0.7, 1.5, 0.2], [-0.3, 0.2, 1.0]])
ROWS = np.array([[0.2, -0.1, 0.3], [2.5, -1.0, 0.4]])


@pytest.mark.parametrize(
    ("prior", "variance"),
    [
        (priors.RowSparse(0.3, 3, 2.0), 0.6 * np.eye(3)),
        (
            priors.OneHot([0.5, 0.25, 0.25]),
            np.diag([0.5, 0.25, 0.25]) - np.outer([2, 1, 1], [2, 1, 1]) / 16,
        ),
        (priors.Independent(priors.GaussBernoulli(0.4, 1.0), 3), 0.64 * np.eye(3)),
    ],
)
def test_priors_of_rows(prior, variance):
    with jax.enable_x64():
        exact = compiled(cast(prior, float))
        values, weights = map(np.asarray, exact.draw(POINTS, True))
        np.testing.assert_allclose(exact.moments()[1], variance, atol=1e-12)
        for row, mean, covariance in zip(ROWS, *exact.posterior(ROWS, PRECISION), strict=True):
            tilted = weights * np.exp(
                values @ row - np.sum(values @ PRECISION * values, axis=1) / 2
            )
            np.testing.assert_allclose(mean, np.average(values, 0, tilted), atol=1e-2)
            np.testing.assert_allclose(covariance, np.cov(values.T, aweights=tilted), atol=1e-2)
    truth, sharp = values[:50].astype(np.float32), (1e10 * PRECISION).astype(np.float32)
    np.testing.assert_allclose(
        compiled(cast(prior, float)).denoise(truth @ sharp, sharp), truth, atol=1e-4
    )


@pytest.mark.parametrize(
    "factor", [penalties.L2(0.6), penalties.L1(0.6), penalties.GroupL1(0.6), losses.CrossEntropy()]
)
def test_steps_with_columns_are_minimisers(float64, factor):
    factor, y = cast(factor, float), np.eye(3)[[0, 1]]

    @jax.jit
    def step(rows):
        if isinstance(factor, losses.CrossEntropy):
            return rows + factor.score(y, rows, 10 * PRECISION) @ (10 * PRECISION)
        return factor.denoise(rows, jnp.array(PRECISION))

    @jax.jit
    def objective(x, index):
        row = jnp.array(ROWS)[index]
        if isinstance(factor, losses.CrossEntropy):
            return (
                factor.value(jnp.array(y)[index][None], x[None]).sum()
                + (x - row) @ np.linalg.inv(10 * PRECISION) @ (x - row) / 2
            )
        return factor.value(x[None]).sum() + x @ PRECISION @ x / 2 - row @ x

    for index, point in enumerate(step(ROWS)):
        options = {"xatol": 1e-9, "fatol": 1e-14}
        best = optimize.minimize(objective, point + 0.1, (index,), "Nelder-Mead", options=options)
        np.testing.assert_allclose(point, best.x, atol=1e-5)
    shift = np.random.default_rng(0).standard_normal(ROWS.shape)
    difference = (step(ROWS + 1e-5 * shift) - step(ROWS - 1e-5 * shift)) / 2e-5
    np.testing.assert_allclose(jax.jvp(step, (ROWS,), (shift,))[1], difference, atol=1e-5)
    np.testing.assert_allclose(
        np.sum(jax.grad(lambda x: step(x).sum())(ROWS) * shift), difference.sum(), atol=1e-5
    )
