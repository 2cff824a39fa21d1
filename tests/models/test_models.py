"""Each model's simulation follows its state evolution, and convex ones reach the minimiser."""

import jax
import numpy as np
import pytest
from scipy import optimize, special
from sklearn.datasets import load_digits
from sklearn.linear_model import ElasticNet, LogisticRegression, MultiTaskLasso, RidgeClassifier

import gamp_jax as gj
from gamp_jax import channels, ensembles, losses, models, penalties, priors
from tests.helpers import assert_follows, correlations, largest_deviation, sparse_recovery

GAUSSIAN, NOISE = priors.Gaussian(), channels.Gaussian(0.1)
LAYERS = [(2.0, channels.ReLU()), (1.0, channels.Sign()), (1.0, NOISE), (1.5, NOISE)]


def five_clusters(size=240):
    rng = np.random.default_rng(0)
    means = 1.2 * rng.standard_normal((5, size)) / size**0.5
    covariances = [(0.3 + 0.1 * k) * correlations(size, 0.3 * k - 0.6) for k in range(5)]
    return models.GaussianMixture(means, covariances, 3.0, weights=[0.3, 0.1, 0.2, 0.25, 0.15])


def two_clusters(size=1000):
    rng = np.random.default_rng(0)
    means = rng.standard_normal((2, size)) / size**0.5
    student = {"denoiser": penalties.L1(0.3), "loss": losses.Logistic(), "intercept": True}
    return models.GaussianMixture(
        means, [0.3, 0.2 + rng.random(size)], 2.0, weights=[0.7, 0.3], **student
    )


MODELS = {
    "four layers": lambda: models.Multilayer(GAUSSIAN, LAYERS),
    "phase retrieval": lambda: models.GLM(GAUSSIAN, channels.Abs(), 2.0),
    "rectangular spike": lambda: models.Spiked(priors.Rademacher(), 2.0, alpha=1.5, left=GAUSSIAN),
    "rank three": lambda: models.Spiked(GAUSSIAN, 3.0, rank=3),
    "skewed spike": lambda: models.Spiked(priors.Discrete([-0.5, 2], [0.8, 0.2]), 2.0),
    "generative spike": lambda: models.Spiked(
        models.Multilayer(GAUSSIAN, [(2.0, channels.Sign())]), 1.2
    ),
    "shared support": lambda: models.GLM(priors.RowSparse(0.2, 3), channels.Gaussian(0.01), 0.4),
    "multinomial": lambda: models.GLM(
        GAUSSIAN,
        channels.Softmax(),
        2.0,
        columns=3,
        denoiser=penalties.L2(1.0),
        loss=losses.CrossEntropy(),
    ),
    "missing outliers": lambda: models.GLM(
        priors.Laplace(), channels.Missing(channels.Outliers(0.1, 0.01, 4.0), 0.2), 1.5
    ),
    "hinge": lambda: models.GLM(
        GAUSSIAN,
        channels.Probit(0.2),
        2.0,
        denoiser=penalties.ElasticNet(0.1, 0.5),
        loss=losses.Hinge(),
    ),
    "five clusters": five_clusters,
    "two clusters": two_clusters,
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.slow
def test_simulation_follows_state_evolution_at_every_step(key, name):
    model = MODELS[name]()
    is_mixture = isinstance(model, models.GaussianMixture)
    runs = gj.simulate(model, key, size=None if is_mixture else 12_000, trials=12, steps=6)
    theory = gj.state_evolution(model, steps=6, samples=2**14 if is_mixture else 2**16)
    for metric in ("test_error", "train_error", "train_loss") if is_mixture else ("mse",):
        assert_follows(runs, theory, metric)
    for measured, predicted, error in zip(
        runs.layers, theory.layers, theory.standard_error.layers, strict=True
    ):
        assert largest_deviation(measured["mse"], predicted["mse"], error["mse"]) < 1


@pytest.mark.parametrize(
    "model",
    [
        models.Spiked(priors.OneHot(3), 20.0),
        models.Multilayer(GAUSSIAN, [(3.0, channels.Abs()), (1.5, NOISE)]),
    ],
    ids=["communities", "hidden absolute value"],
)
@pytest.mark.slow
def test_a_run_that_breaks_its_symmetry_by_chance_ends_at_the_fixed_point(key, model):
    runs = gj.simulate(model, key, size=800, trials=8, steps=100, transport="stored")
    assert largest_deviation(runs.metrics["mse"][:, -1], gj.fixed_point(model).metrics["mse"]) < 1


def test_real_phase_retrieval_succeeds_by_default(key):
    runs = gj.simulate(
        models.GLM(GAUSSIAN, channels.Abs(), 1.5), key, size=400, trials=20, steps=300
    )
    assert runs.metrics["mse"][:, -1].max() < 1e-8


@pytest.mark.slow
def test_observed_layers_give_the_sampled_problems_answer(key):
    inner = models.Multilayer(GAUSSIAN, [(2.0, channels.Linear())])
    deep, spiked = models.Multilayer(GAUSSIAN, [LAYERS[0], LAYERS[-1]]), models.Spiked(inner, 2.0)
    problem = deep.sample(key, 300)
    result = gj.solve(deep.observe(list(problem.matrices.values()), problem.y))
    limit = gj.fixed_point(deep).layers
    # One run of this size scatters by about 15%.
    np.testing.assert_allclose(
        np.mean((result.estimate - problem.truth) ** 2), limit[0]["mse"], rtol=0.5
    )
    np.testing.assert_allclose(result.layers[1]["variance"].mean(), limit[1]["mse"], rtol=0.5)
    problem = spiked.sample(key, 600)
    *layers, matrix = problem.matrices.values()
    result = gj.solve(spiked.observe(5 * matrix, problem.truth, layers=layers))
    np.testing.assert_allclose(result.metrics["mse"][-1], result.variance.mean(), rtol=0.5)


def data(rows=300, columns=120, outputs=None):
    rng = np.random.default_rng(0)
    matrix = rng.standard_normal((rows, columns)) / columns**0.5
    shape = () if outputs is None else (outputs,)
    return matrix, matrix @ rng.standard_normal((columns, *shape)) + 0.3 * rng.standard_normal(
        (rows, *shape)
    )


def minimise(objective, size, bounds=None):
    options = {"ftol": 1e-16, "gtol": 1e-10, "maxiter": 5000}
    return optimize.minimize(
        objective, np.zeros(size), jac=True, method="L-BFGS-B", bounds=bounds, options=options
    ).x


def by_duality(y, bounds):
    """With `L2(1)`, the dual of a loss made of two lines is a quadratic in a box."""
    return minimise(lambda g: (g @ A @ (g @ A) / 2 - g @ y, A @ (g @ A) - y), len(y), bounds) @ A


A, Y = data()
_, MANY = data(outputs=3)
COUNTS, TIGHT = np.round(np.exp(Y / 2)), {"fit_intercept": False, "tol": 1e-12, "max_iter": 100_000}
CONVEX = {
    "elastic net": (
        penalties.ElasticNet(0.5, 1.0),
        losses.Square(),
        Y,
        lambda: ElasticNet(1.5 / 300, l1_ratio=1 / 3, **TIGHT).fit(A, Y).coef_,
    ),
    "non-negative": (penalties.NonNegative(), losses.Square(), Y, lambda: optimize.nnls(A, Y)[0]),
    "Huber in a box": (
        penalties.Box(-1, 1),
        losses.Huber(0.4),
        Y,
        lambda: minimise(
            lambda w: (special.huber(0.4, Y - A @ w).sum(), -np.clip(Y - A @ w, -0.4, 0.4) @ A),
            120,
            [(-1, 1)] * 120,
        ),
    ),
    "Poisson": (
        penalties.L2(1.0),
        losses.Poisson(),
        COUNTS,
        lambda: minimise(
            lambda w: (
                np.sum(np.exp(A @ w) - COUNTS * (A @ w)) + w @ w / 2,
                (np.exp(A @ w) - COUNTS) @ A + w,
            ),
            120,
        ),
    ),
    "hinge": (
        penalties.L2(1.0),
        losses.Hinge(),
        np.sign(Y),
        lambda: by_duality(np.sign(Y), np.sort([0 * Y, np.sign(Y)], axis=0).T),
    ),
    "quantile": (
        penalties.L2(1.0),
        losses.Quantile(0.3),
        Y,
        lambda: by_duality(Y, [(-0.7, 0.3)] * 300),
    ),
    "group lasso": (
        penalties.GroupL1(2.0),
        losses.Square(),
        MANY,
        lambda: MultiTaskLasso(2 / 300, **TIGHT).fit(A, MANY).coef_.T,
    ),
    "multinomial": (
        penalties.L2(0.5),
        losses.CrossEntropy(),
        MANY.argmax(1),
        lambda: LogisticRegression(C=2, solver="newton-cg", **TIGHT).fit(A, MANY.argmax(1)).coef_.T,
    ),
}


@pytest.mark.parametrize("name", CONVEX)
def test_a_convex_student_reaches_the_minimiser(float64, name):
    penalty, loss, y, reference = CONVEX[name]
    result = gj.solve(models.GLM(denoiser=penalty, loss=loss).observe(A, y))
    np.testing.assert_allclose(result.estimate, reference(), atol=1e-5)


@pytest.mark.parametrize(
    ("penalty", "peer"),
    [
        (penalties.L2(1.0), LogisticRegression(solver="newton-cg")),
        (penalties.L1(0.5), LogisticRegression(C=2, l1_ratio=1, solver="saga", random_state=0)),
    ],
)
@pytest.mark.slow
def test_a_mixture_reaches_the_minimiser(float64, key, penalty, peer):
    teacher = five_clusters(60)
    covariances = teacher.covariances.covariances
    model = models.GaussianMixture(
        teacher.means, covariances, 4.0, denoiser=penalty, intercept=True
    )
    problem = model.sample(key)
    samples, labels = np.asarray(problem.matrix), np.argmax(problem.y, axis=1)
    result = gj.solve(model.observe(samples, labels))
    peer.set_params(tol=1e-10, max_iter=100_000).fit(samples / 60**0.5, labels)
    shares = special.softmax(
        samples @ np.asarray(result.estimate) / 60**0.5 + np.asarray(result.intercept), axis=1
    )
    np.testing.assert_allclose(shares, peer.predict_proba(samples / 60**0.5), atol=1e-5)


@pytest.mark.slow
def test_a_mixture_from_data_predicts_the_learning_curve_of_its_gaussian_twin():
    images, digits = load_digits(return_X_y=True)
    chosen, rng = np.isin(digits, (1, 8, 9)), np.random.default_rng(0)
    images, digits = images[chosen] / 16, digits[chosen]
    student = {"denoiser": penalties.L2(0.1), "loss": losses.Square()}

    def error(train, test):
        peer = RidgeClassifier(0.1, fit_intercept=False).fit(train[0] / 8, train[1])
        return 1 - peer.score(test[0] / 8, test[1])

    def twin(count):
        labels = rng.choice(digits, count)
        draws = {
            k: rng.multivariate_normal(
                images[digits == k].mean(0), np.cov(images[digits == k].T), count, method="eigh"
            )
            for k in (1, 8, 9)
        }
        return np.array([draws[k][i] for i, k in enumerate(labels)]), labels

    test = twin(20_000)
    for count in (128, 320):
        model = models.GaussianMixture.from_data(images, digits, count / 64, **student)
        predicted = gj.fixed_point(model).metrics["test_error"]
        # In 64 dimensions the limit is off by some 1/d, as is the real data by its own skew.
        np.testing.assert_allclose(
            predicted, np.mean([error(twin(count), test) for _ in range(30)]), rtol=0.15
        )


@pytest.mark.parametrize(
    ("message", "build"),
    [
        (
            "Layer 1 is hidden, which Poisson cannot be",
            lambda: models.Multilayer(GAUSSIAN, [(1.0, channels.Poisson()), (1.0, NOISE)]),
        ),
        (
            "layer 2 must have 4 columns",
            lambda: models.Multilayer(GAUSSIAN, LAYERS[2:]).observe(
                [np.ones((4, 3)), np.ones((2, 5))], np.ones(2)
            ),
        ),
        ("teacher only", lambda: models.GLM(GAUSSIAN, channels.Softmax(), 1.0, columns=3)),
        (
            "Sign takes one column",
            lambda: gj.fixed_point(models.GLM(priors.RowSparse(0.1, 2), channels.Sign(), 1.0)),
        ),
        ("each of the 2 clusters", lambda: models.GaussianMixture(np.eye(2, 5), [1.0, 1.0, 1.0])),
        (
            "positive semi-definite",
            lambda: models.GaussianMixture(np.eye(2), [1.0, [[1, 2], [2, 1]]]),
        ),
        ("sum of weights must be 1", lambda: models.GaussianMixture(np.eye(2), weights=[1, 1])),
        (r"labels\[1\] is 2", lambda: models.GaussianMixture(np.eye(2)).observe(np.eye(2), [0, 2])),
        ("counts: 0, 1, 2", lambda: models.GLM(GAUSSIAN, channels.Poisson()).observe(A, Y)),
        ("noiseless Abs can give", lambda: models.GLM(GAUSSIAN, channels.Abs()).observe(A, Y)),
        (
            "quantiser's levels",
            lambda: models.GLM(GAUSSIAN, channels.Quantiser([0.0])).observe(A, Y),
        ),
        ("strictly increasing", lambda: channels.Quantiser([1.0, 0.0])),
        ("must fall off", lambda: priors.FromLogDensity(lambda x: x)),
        (
            "too few for 4 blocks",
            lambda: sparse_recovery(ensemble=ensembles.band(4, 2)).sample(jax.random.key(0), 3),
        ),
        ("needs a Bayes-optimal", lambda: gj.free_energy(sparse_recovery(loss=losses.Square()))),
    ],
)
def test_a_mistake_is_named(message, build):
    with pytest.raises((TypeError, ValueError), match=message):
        build()
