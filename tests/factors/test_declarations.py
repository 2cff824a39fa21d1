"""Models build on what a factor declares, so factors from outside the package work like its own."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm

import gamp_jax as gj
from gamp_jax import channels, losses, models, penalties, priors
from tests.helpers import assert_follows, distance

COLUMNS, NOISE, ALPHA = 3, 0.5, 1.5


class Sum(channels.AbstractChannel):
    """y = z₁ + z₂ + z₃ + N(0, NOISE): three inputs and one label."""

    input_row_shape = (COLUMNS,)

    def output_row_shape(self, input_shape):
        return ()

    def draw(self, normals, z, weighted):
        return z.sum(axis=1) + NOISE**0.5 * normals[0], None

    def score(self, y, mean, variance):
        pull = (y - mean.sum(axis=1)) / (NOISE + variance.sum(axis=(-2, -1)))
        return jnp.broadcast_to(pull[:, None], mean.shape)

    def log_evidence(self, y, mean, variance):
        return norm.logpdf(y, mean.sum(axis=1), jnp.sqrt(NOISE + variance.sum(axis=(-2, -1))))

    def outcomes(self, mean, variance, split):
        raise NotImplementedError


MODEL = models.GLM(priors.Gaussian(), Sum(), ALPHA)


@pytest.mark.parametrize("method", ["auto", "vamp"])
def test_a_channel_with_three_inputs_and_one_label_gives_the_exact_posterior_mean(key, method):
    drawn = MODEL.sample(key, 200)
    matrix, y = np.asarray(drawn.matrix), np.asarray(drawn.y)
    assert (y.shape, drawn.truth.shape) == ((300,), (200, COLUMNS))
    each = np.linalg.solve(COLUMNS * matrix.T @ matrix + NOISE * np.eye(200), y @ matrix)
    solution = gj.solve(MODEL.observe(matrix, y, drawn.truth), method=method)
    assert distance(solution.estimate, np.tile(each[:, None], COLUMNS)) < 1e-4


def test_a_channel_with_three_inputs_and_one_label_is_predicted_and_simulated(key):
    # The sum of the columns is a scalar Gaussian model, and the other directions are never seen.
    errors = [float(COLUMNS)]
    for _ in range(5):
        errors.append(1 / (1 / COLUMNS + ALPHA / (NOISE + errors[-1])))
    expected = (np.array(errors[1:]) / COLUMNS + COLUMNS - 1) / COLUMNS
    theory = gj.state_evolution(MODEL, steps=5, samples=2**14)
    np.testing.assert_allclose(theory.metrics["mse"], expected, rtol=0.01)
    assert_follows(gj.simulate(MODEL, key, size=2000, trials=12, steps=5), theory)


def test_rows_of_other_shapes_than_those_declared_are_refused(key):
    with pytest.raises(ValueError, match="3 columns, y"):
        MODEL.observe(np.eye(4), np.ones((4, COLUMNS)))
    with pytest.raises(ValueError, match="Sum takes 3 columns, not 2"):
        models.GLM(priors.RowSparse(0.5, 2), Sum(), ALPHA).sample(key, 10)
    with pytest.raises(ValueError, match=r"Square takes rows of shape \(3,\)"):
        models.GLM(priors.Gaussian(), Sum(), ALPHA, loss=losses.Square()).sample(key, 10)
    with pytest.raises(ValueError, match="Sum takes 3 columns, not a vector"):
        models.Multilayer(priors.Gaussian(), [(ALPHA, Sum())])


class EitherShape(losses.AbstractLoss):
    """The square loss, with one method for numbers and one for vectors."""

    shapes = (1, 2)

    def value(self, y, z):
        return (y - z) ** 2 / 2

    def score(self, y, mean, variance):
        return (y - mean) / (1 + variance)

    def row_score(self, y, mean, variance, at):
        assert at.rows.count == len(y)
        total = jnp.broadcast_to(variance, (len(y), 2, 2)) + jnp.eye(2)[None]
        return jnp.linalg.solve(total, (y - mean)[:, :, None])[:, :, 0]


@pytest.mark.parametrize(
    ("row", "variance"),
    [((), 3.0), ((2,), 3.0), ((2,), [3.0] * 4), ((2,), 3 * np.eye(2)), ((2,), [3 * np.eye(2)] * 4)],
)
def test_one_message_serves_every_shape_of_a_row_and_of_the_variance(row, variance):
    y = jnp.ones((4, *row))
    for loss in EitherShape(), losses.Square():
        received = loss.message(y, 0 * y, jnp.asarray(np.array(variance), y.dtype))
        np.testing.assert_allclose(received, y / 4, rtol=1e-6)


@pytest.mark.parametrize(
    ("parent", "arguments", "formula", "declares"),
    [
        (penalties.L1, [1.0], "shrink", lambda f: f.elastic_net() is not None or f.is_norm),
        (penalties.L2, [1.0], "value", lambda f: f.curvature() is not None),
        (priors.Gaussian, [], "posterior", lambda f: f.is_gaussian),
        (channels.Linear, [], "score", lambda f: f.gaussian_noise() is not None),
        (losses.Square, [], "score", lambda f: f.family is not None or f.attains_minimum),
        (losses.CrossEntropy, [], "score", lambda f: f.ignores_common_shift),
    ],
)
def test_a_subclass_with_a_new_formula_loses_the_shortcuts(parent, arguments, formula, declares):
    renamed = type(parent)("Renamed", (parent,), {})
    changed = type(parent)("Changed", (parent,), {formula: lambda self, *arguments: 0})
    assert declares(parent(*arguments))
    assert declares(renamed(*arguments))
    assert not declares(changed(*arguments))
