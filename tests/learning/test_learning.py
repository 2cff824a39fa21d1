"""Tuning by gradient, tuning with no truth, and saved models."""

import bisect
import functools
import json
from typing import Annotated

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize
from sklearn.datasets import load_sample_images

import gamp_jax as gj
from gamp_jax import channels, denoisers, ensembles, losses, models, penalties, priors, ranges
from gamp_jax.cli.photograph import load_photograph, psnr
from gamp_jax.learning.parameters import Parameters
from tests.helpers import distance, largest_deviation, sparse_recovery

KEY = jax.random.key(0)


def decibels(ratio):
    return 10 * np.log10(np.asarray(ratio))


def batch(model, count, matrix):
    """Fresh signals, as columns, through one stored matrix."""
    rows, size = matrix.shape
    truth = np.asarray(model.prior.sample(jax.random.key(7), size * count)).reshape(size, count)
    noise = np.random.default_rng(7).normal(0, model.channel.variance**0.5, (rows, count))
    return model.observe(matrix, matrix @ truth + noise.astype(np.float32), truth)


def gaussian(rows, size):
    return np.random.default_rng(1).standard_normal((rows, size), dtype=np.float32) / size**0.5


@pytest.mark.parametrize(
    "bayes",
    [
        sparse_recovery(noise=1e-3),
        models.GLM(priors.SparseRademacher(0.2), channels.Gaussian(0.08), 0.8),
    ],
)
@pytest.mark.slow
def test_a_network_tuned_through_state_evolution_is_all_but_bayes_optimal(bayes):
    start = models.GLM(bayes.prior, bayes.channel, bayes.alpha, denoiser=denoisers.MLP(KEY))
    tuned = gj.tune(start, steps=12, iterations=120, samples=2048)
    assert tuned.status == "finished"
    assert decibels(tuned.history[0] / tuned.history[-10:].mean()) > 1
    limits = [gj.fixed_point(model).metrics["mse"] for model in (tuned.model, bayes)]
    assert abs(decibels(limits[0] / limits[1])) < 0.1
    problem = batch(bayes, 16, gaussian(round(2000 * bayes.alpha), 2000))
    errors = [
        gj.solve(problem.with_model(model), steps=30).metrics["mse"][:, -1].mean()
        for model in (tuned.model, bayes)
    ]
    assert decibels(errors[0] / errors[1]) < 0.1


def lasso(lam):
    return sparse_recovery(denoiser=penalties.L1(lam), loss=losses.Square())


@pytest.mark.slow
def test_the_tuned_penalty_is_that_of_a_grid_search():
    grid = np.geomspace(0.03, 0.2, 40)  # Neighbours differ by 5%.
    error = functools.cache(lambda place: gj.fixed_point(lasso(grid[place])).metrics["mse"])
    best = grid[bisect.bisect(range(39), False, key=lambda i: bool(error(i + 1) > error(i)))]
    tuned = gj.tune(
        lasso(0.3),
        steps=20,
        iterations=100,
        samples=2048,
        optimiser=optax.adam(optax.cosine_decay_schedule(0.15, 100)),
    )
    np.testing.assert_allclose(tuned.model.denoiser.lam, best, rtol=0.05)


def test_an_optimiser_with_a_line_search_descends_a_loss_of_ones_own():
    def loss(penalty, key):
        return (penalty.value(2.0) - 3) ** 2

    tuned = gj.tune(
        penalties.L2(9.0), lambda p: p.lam, through=loss, optimiser=optax.lbfgs(), iterations=12
    )
    np.testing.assert_allclose(tuned.model.lam, 1.5, rtol=1e-4)


@pytest.mark.slow
def test_the_published_task_takes_8_tuned_steps_in_place_of_25():
    # 250×500 with columns of norm 1, at 40 dB.
    noise, matrix = 1e-4 * 0.1, gaussian(250, 500)
    matrix *= 0.5**0.5 / np.linalg.norm(matrix, axis=0)
    published = sparse_recovery(
        noise=noise, denoiser=denoisers.SoftThreshold(1.1402), loss=losses.Square()
    )
    problem = batch(published, 200, matrix)

    def median_error(model, steps):
        errors = gj.solve(problem.with_model(model), steps=steps, damping=0).metrics["mse"]
        return decibels(np.median(errors / np.mean(problem.truth**2, axis=0)[:, None], axis=0))

    errors = median_error(published, 60)
    assert abs(errors[-1] + 36.7) < 1
    assert errors[7] > -25
    start = eqx.tree_at(lambda m: m.denoiser, published, denoisers.MLP(KEY))
    tuned = gj.tune(start, steps=7, iterations=120, samples=2048)
    assert median_error(tuned.model, 8)[-1] < -35


@pytest.mark.slow
def test_a_denoiser_for_each_step_is_tuned_on_pairs():
    model = sparse_recovery(noise=1e-4, denoiser=denoisers.PerStep(denoisers.Spline(12), 3))
    problem = batch(model, 64, gaussian(100, 200))
    tuned = gj.tune(problem, steps=3, iterations=60)
    before, after = (
        gj.state_evolution(m, steps=3, samples=2**13).metrics["mse"][-1]
        for m in (model, tuned.model)
    )
    assert decibels(before / after) > 2
    assert np.ptp(tuned.model.denoiser.copies.coefficients, axis=0).max() > 0.1


@pytest.mark.slow
def test_the_risk_estimate_is_unbiased_at_every_step_and_picks_a_threshold():
    model = sparse_recovery(denoiser=denoisers.SoftThreshold(2.5), loss=losses.Square())
    problem = batch(model, 16, gaussian(1000, 2000))
    metrics = gj.solve(problem, steps=8).metrics
    assert largest_deviation(metrics["sure"] - metrics["mse"], np.zeros(8)) < 1
    blind = model.observe(problem.matrix, problem.y[:, 0])
    tuned = gj.tune(blind, lambda m: m.denoiser.multiple, steps=12, iterations=60)

    def error(multiple):
        changed = eqx.tree_at(lambda m: m.denoiser.multiple, model, np.asarray(multiple))
        return float(gj.solve(problem.with_model(changed), steps=8).metrics["mse"][0, -1])

    best = optimize.minimize_scalar(error, bounds=(0.8, 2.5), options={"xatol": 0.02}).fun
    assert decibels(error(tuned.model.denoiser.multiple) / best) < 0.3 < decibels(error(2.5) / best)


@pytest.mark.slow
def test_tuning_stops_at_a_loss_that_is_not_finite():
    def objective(run):
        return jnp.log(run.metrics["mse"][-1] - 0.03)

    model = sparse_recovery(denoiser=denoisers.SoftThreshold(4.0), loss=losses.Square())
    tuned = gj.tune(model, through="simulation", objective=objective, size=400, steps=4, trials=2)
    assert tuned.status == "not finite"
    assert f"iteration {len(tuned.history)}" in tuned.message
    assert np.isfinite(tuned.history[:-1]).all()
    assert 1 < tuned.model.denoiser.multiple < 4
    with pytest.raises(ValueError, match="nothing to tune"):
        gj.tune(sparse_recovery())


@given(st.lists(st.floats(-8, 8), min_size=18, max_size=18))
def test_parameters_stay_within_their_ranges(moves):
    prior = priors.SparseMixture(0.2, [0.3, 0.7], [0.0, 1.0], [0.0, 2.0])
    model = models.GLM(
        prior, channels.Quantiser([-1, 1], variance=0.1), 0.5, denoiser=penalties.Box(0, 1)
    )
    parameters, moves = Parameters(model, lambda whole: whole), iter(moves)
    new = parameters.on_host(
        [
            x + jnp.reshape(jnp.array([next(moves) for _ in x.ravel()]), x.shape)
            for x in parameters.start(jnp.float32)
        ]
    )
    slab = new.prior.slab
    priors.SparseMixture(new.prior.rho, slab.weights, slab.means, slab.variances)
    channels.Quantiser(new.channel.thresholds, new.channel.values, new.channel.variance)
    assert slab.variances[0] == 0 < new.alpha
    assert new.denoiser.low <= new.denoiser.high


def test_ranges_are_read_from_any_form_of_annotation():
    class Own(eqx.Module):
        postponed: "ranges.Positive | None"
        fixed: "ranges.Constant"
        other: Annotated[jax.Array, "threshold"]

    assert [found.kind for found in ranges.ranges(Own(1.0, 1.0, 1.0))] == [
        "positive",
        "constant",
        "real",
    ]


@pytest.mark.slow
def test_learning_that_stops_early_or_picks_the_teacher_says_so():
    problem = sparse_recovery().sample(KEY, 2000)
    with pytest.warns(gj.ConvergenceWarning, match="still gaining"):
        assert not gj.recover(problem.matrix, problem.y, iterations=4).converged
    mismatched = problem.with_model(sparse_recovery(denoiser=priors.GaussBernoulli(0.4)))
    with pytest.raises(ValueError, match="from the student"):
        gj.learn(mismatched, lambda m: m.prior.rho)


@pytest.mark.slow
def test_state_evolution_predicts_a_trained_network_on_a_new_photograph():
    images = [image.mean(axis=2) / 255 for image in load_sample_images().images]
    start = denoisers.Convolutional(KEY, channels=8, dilations=(1, 2, 1))
    network, image = gj.tune_on_images(start, images, iterations=400).model, load_photograph(48)
    model = models.GLM(
        priors.Examples([image]), channels.Linear(), 0.25, denoiser=network, loss=losses.Square()
    )
    runs = gj.simulate(model, KEY, trials=8, steps=8)
    theory = gj.state_evolution(model, steps=8, samples=2**15).metrics["mse"][-1]
    assert abs(decibels(runs.metrics["mse"][:, -1].mean() / theory)) < 0.5
    assert -decibels(theory) > psnr(np.full_like(image, image.mean()), image) + 6


@pytest.mark.parametrize(
    ("prior", "noise"),
    [
        (priors.GaussBernoulli(0.1), 1e-4),
        (priors.GaussianMixture([0.85, 0.1, 0.05], 0.0, [0, 0.1, 4]), 1e-3),
        (priors.SparseRademacher(0.1), 3e-2),
    ],
)
@pytest.mark.slow
def test_the_data_alone_do_all_but_as_well_as_the_true_parameters(prior, noise):
    """Three seeds here. The benchmark `learning` takes twenty."""
    model, losses_in_db, noises = models.GLM(prior, channels.Gaussian(noise), 0.5), [], []
    for seed in range(3):
        problem = model.sample(jax.random.key(seed), 2000)
        learned = gj.recover(problem.matrix, problem.y)
        error = np.mean((learned.estimate - problem.truth) ** 2)
        losses_in_db.append(decibels(error / gj.solve(problem).metrics["mse"][-1]))
        noises.append(learned.model.channel.variance)
    # A variance from about 500 degrees of freedom scatters by 6%, and more at a low ratio.
    np.testing.assert_allclose(np.median(noises), noise, rtol=0.3)
    assert np.median(losses_in_db) < 0.5


@pytest.mark.parametrize("seed", range(3))
def test_recovery_from_a_table_in_raw_units_is_as_good_as_least_squares(seed):
    rng = np.random.default_rng(seed)
    start, lasted, year = rng.uniform([1.6e9, 60, 1990], [1.7e9, 7200, 2024], (800, 3)).T
    table = np.column_stack([np.ones(800), start, start + lasted, year, rng.normal(size=(800, 4))])
    y = 5e-4 * lasted + 0.05 * (year - 2000) + table[:, 4] + 0.5 * rng.standard_normal(800)
    norms = np.linalg.norm(table, axis=0)
    least = np.linalg.lstsq(table[:400] / norms, y[:400])[0] / norms
    errors = [
        distance(table[400:] @ w, y[400:])
        for w in (gj.recover(table[:400], y[:400]).estimate, least)
    ]
    assert errors[0] < 1.01 * errors[1]


SAVED = [
    sparse_recovery(
        denoiser=denoisers.PerStep(denoisers.MLP(KEY), 3), ensemble=ensembles.band(3, 2)
    ),
    models.Spiked(models.Multilayer(priors.Gaussian(), [(2.0, channels.ReLU())]), 2.0),
    models.GaussianMixture(np.eye(2), [np.eye(2), 2.0], 1.0),
    denoisers.Convolutional(KEY, (4, 6)),
    {"narrow": jnp.array([1.5], jnp.bfloat16), "key": KEY},
]


@pytest.mark.quick
@pytest.mark.parametrize("model", SAVED)
def test_a_saved_model_loads_whole(tmp_path, model):
    gj.save(tmp_path / "model", model)
    loaded = gj.load(tmp_path / "model")
    assert jax.tree.structure(loaded) == jax.tree.structure(model)
    assert all(jax.tree.leaves(jax.tree.map(lambda new, old: np.all(new == old), loaded, model)))


def write_outline(path, tree, version=1, **arrays):
    outline = {"format": "gamp_jax model", "version": version, "tree": tree}
    np.savez(path, outline=json.dumps(outline), **arrays)


@pytest.mark.quick
def test_version_1_stays_readable_and_other_files_are_refused(tmp_path):
    path = tmp_path / "model.npz"
    tree = {"module": "penalties.L1", "fields": {"lam": {"array": "arr_0"}}}
    write_outline(path, tree, arr_0=0.25)
    assert gj.load(path).value(np.array(-2.0)) == 0.5
    for message, write in {
        "format version 2": lambda: write_outline(path, tree, 2),
        "unknown part": lambda: write_outline(path, {"module": "os.system", "fields": {}}),
        "not a file from gj.save": lambda: write_outline(path, tree, arr_0=np.array([print])),
        "damaged": lambda: path.write_bytes(path.read_bytes()[:100]),
    }.items():
        write()
        with pytest.raises(ValueError, match=message):
            gj.load(path)


def test_own_modules_need_their_code_and_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    path = tmp_path / "model.npz"
    trained, fresh = (
        sparse_recovery(denoiser=eqx.nn.MLP(1, 1, 2, 1, key=jax.random.key(k))) for k in (0, 1)
    )
    gj.save(path, trained)
    with pytest.raises(ValueError, match="like="):
        gj.load(path)
    with pytest.raises(ValueError, match="own MLP, but like= has tanh"):
        gj.load(path, like=sparse_recovery(denoiser=np.tanh))

    def fail(file, *_, **__):
        file.write(b"half")
        raise OSError("No space left on device")

    monkeypatch.setattr(np, "savez", fail)
    with pytest.raises(OSError, match="No space"):
        gj.save(path, fresh)
    assert list(tmp_path.iterdir()) == [path]
    np.testing.assert_array_equal(
        gj.load(path, like=fresh).denoiser(jnp.ones(1)), trained.denoiser(jnp.ones(1))
    )
