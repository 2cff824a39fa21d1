"""Variances and intervals are given where they hold, and only there."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

import gamp_jax as gj
from benchmarks import uncertainty as survey
from benchmarks.uncertainty import SIDE, TALL, WIDE
from gamp_jax import channels, ensembles, losses, models, penalties, priors
from gamp_jax.operators import flaws
from gamp_jax.operators.dense import Dense
from gamp_jax.operators.flaws import Flaw
from gamp_jax.operators.sparse import Sparse
from gamp_jax.solvers.uncertainty import corrections

RIDGE = models.GLM(priors.Gaussian(), channels.Gaussian(0.01))
SPARSE = models.GLM(priors.GaussBernoulli(0.3), channels.Gaussian(0.04))


def measured(kind, dtype=float):
    matrix, rng = survey.design(kind, TALL, 0)
    y = matrix @ rng.standard_normal(TALL[1]) + 0.1 * rng.standard_normal(TALL[0])
    return matrix.astype(dtype), y.astype(dtype)


def exact_variance(matrix):
    return np.diag(np.linalg.inv(matrix.conj().T @ matrix / 0.01 + np.eye(matrix.shape[1]))).real


@pytest.mark.parametrize(
    ("kind", "variance"), [("repeated", 1 / 2), ("total of 5", 1 / 2), ("dummies", 1 / 4)]
)
def test_a_dependent_column_keeps_the_variance_that_the_data_cannot_remove(kind, variance):
    """It is the prior's, times the squared entry of the unit vector that the matrix maps to 0."""
    result = gj.solve(RIDGE.observe(*measured(kind)))
    np.testing.assert_allclose(result.variance[0], variance, rtol=0.01)
    assert not result.state_evolution_applies
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(result)).variance, result.variance)


@given(st.sampled_from(list(survey.DESIGNS)), st.integers(0, 1000))
@pytest.mark.slow
def test_a_gaussian_posterior_has_its_exact_variances_on_any_design(kind, seed):
    case = survey.gaussian_case(kind, TALL, seed)
    np.testing.assert_allclose([case.low, case.high], 1, rtol=1e-3)


@pytest.mark.parametrize("kind", survey.INDEPENDENT)
@pytest.mark.parametrize("shape", [TALL, WIDE])
def test_independent_designs_show_no_dependence(kind, shape):
    for seed in range(10):
        matrix = Dense(jnp.asarray(survey.design(kind, shape, seed)[0], "float32"))
        assert int(flaws.flaw_of(matrix, True)) <= Flaw.OUTLYING


@pytest.mark.parametrize("kind", ["repeated", "total of 5", "dummies"])
def test_a_few_dependent_columns_show_in_a_wide_matrix(kind):
    for seed in range(10):
        matrix = Dense(jnp.asarray(survey.design(kind, WIDE, seed)[0], "float32"))
        assert int(flaws.flaw_of(matrix, True)) == Flaw.DEPENDENT


@pytest.mark.parametrize(
    ("kind", "flaw"),
    [
        ("gaussian", Flaw.NONE),
        ("sparse", Flaw.NONE),
        ("large column", Flaw.OUTLYING),
        ("AR(1) 0.2", Flaw.CORRELATED),
        ("near duplicate", Flaw.DEPENDENT),
        ("total of 50", Flaw.DEPENDENT),
    ],
)
def test_a_matrix_too_large_to_factorise_is_examined_by_its_products(monkeypatch, kind, flaw):
    monkeypatch.setattr(flaws, "is_affordable", lambda *_: False)
    values = survey.design(kind, (900, 300), 0)[0].astype(np.float32)
    values[:, 0] *= 0.7 if kind == "large column" else 1
    matrix = Sparse.of("A", sparse.csr_array(values)) if kind == "sparse" else Dense(values)
    assert int(flaws.flaw_of(matrix, True)) == flaw


@pytest.mark.parametrize(
    ("kind", "is_given"),
    [("signs", True), ("faint column", True), ("huge rows", True), ("repeated", False)],
)
def test_the_variances_of_a_sparse_signal_are_its_errors(kind, is_given):
    case = survey.drawn_case(kind, TALL, 0, False)
    assert case.is_given == is_given
    assert survey.holds("draws", case), case


@pytest.mark.parametrize(
    ("kind", "is_given"),
    [("signs", True), ("faint column", True), ("total of 5", False), ("student 2.5", False)],
)
def test_each_layer_has_variances_only_where_they_hold(kind, is_given):
    case = survey.layered_case(kind, TALL, 0)
    assert case.is_given == is_given
    assert survey.holds("layers", case), case


@pytest.mark.slow
def test_a_matrix_is_held_to_its_stated_ensemble(key):
    ensemble = ensembles.band(3, 2)
    model = models.GLM(SPARSE.prior, SPARSE.channel, 2.0, ensemble=ensemble)
    problem = model.sample(key, 120)
    assert gj.solve(problem).state_evolution_applies
    matrix = np.array(problem.matrix)
    matrix[:, 1] = matrix[:, 0]
    assert not gj.solve(model.observe(matrix, matrix @ problem.truth)).state_evolution_applies


def test_under_transforms_a_variance_that_does_not_hold_is_nan():
    matrices, ys = zip(*(measured(kind, "float32") for kind in ("signs", "repeated")), strict=True)

    def run(matrix, y):
        result = gj.solve(RIDGE.observe(matrix, y))
        return result, result.variance, result.state_evolution_applies

    result, variance, applies = jax.jit(jax.vmap(run))(np.stack(matrices), np.stack(ys))
    np.testing.assert_allclose(variance[0], exact_variance(matrices[0]), rtol=0.4)
    assert np.isnan(variance[1]).all()
    np.testing.assert_array_equal(applies, [True, False])
    np.testing.assert_array_equal(result.variance, variance)


def test_a_compiled_function_never_gives_one_result_the_variances_of_another():
    kinds = "gaussian", "signs", "repeated", "total of 5"
    results = [gj.solve(RIDGE.observe(*measured(kind, "float32")), method="amp") for kind in kinds]
    read = jax.jit(lambda result: result.variance)
    for result in results[:2]:
        np.testing.assert_array_equal(read(result), result.approximate_variance)
    assert np.isnan(read(results[2])).all()
    same = jax.jit(lambda result: result)
    np.testing.assert_array_equal(same(results[2]).variance, results[2].variance)
    with pytest.raises(ValueError, match="combinations"):
        same(results[3]).variance  # noqa: B018


def test_solving_does_not_examine_the_matrix(monkeypatch):
    monkeypatch.setattr(
        "gamp_jax.solvers.uncertainty.auditing.flaw_of", lambda *_: pytest.fail("Examined.")
    )
    assert gj.solve(RIDGE.observe(*measured("gaussian"))).converged


@pytest.mark.parametrize("kind", survey.MENDED)
def test_a_spike_is_found_behind_offsets_and_uneven_noise(kind):
    model, matrix, truth = survey.spiked_data(kind, True, False, 0)
    result = gj.solve(model.observe(matrix, truth))
    assert result.metrics["mse"][-1] < 0.2
    assert survey.holds("spikes", survey.spiked_case(kind, True, False))
    if "uneven noise" in kind or "offset" in kind:
        assert result.state_evolution_applies == ("uneven" not in kind)


@pytest.mark.parametrize("kind", survey.CONTRADICTED)
def test_a_spike_that_the_data_contradict_is_a_misfit(kind):
    model, matrix, _ = survey.spiked_data(kind, True, False, 0)
    with pytest.warns(gj.ConvergenceWarning, match="contradict"):
        result = gj.solve(model.observe(matrix))
    assert result.status == gj.Status.misfit
    assert not result.state_evolution_applies
    with pytest.raises(ValueError, match="do not fit"):
        result.variance  # noqa: B018


def test_a_graph_may_be_a_sparse_matrix():
    model, matrix, truth = survey.spiked_data("sparse graph", True, False, 0)
    problem = model.observe(sparse.csr_array(matrix), truth)
    assert problem.y is None
    np.testing.assert_allclose(problem.matrix, model.observe(matrix).matrix, atol=1e-6)


@pytest.mark.slow
def test_a_rectangular_spike_with_an_offset_has_the_error_that_theory_predicts():
    model, matrix, truth = survey.spiked_data("offset 0.1", False, True, 0)
    result = gj.solve(model.observe(matrix, truth))
    # For Gaussian u and v of one length the error is 1/snr, and one run scatters by √(2/400).
    np.testing.assert_allclose(result.metrics["mse"][-1], 1 / survey.SNR, rtol=0.25)
    np.testing.assert_allclose(result.layers[1]["variance"], 1 / survey.SNR, rtol=0.25)


@pytest.mark.slow
def test_a_rank_that_is_too_high_is_a_misfit_and_uneven_noise_suits_any_rank():
    model, rng = models.Spiked(priors.Gaussian(), 8.0, rank=2), np.random.default_rng(0)
    truth, noise = rng.standard_normal((SIDE, 2)), rng.standard_normal((SIDE, SIDE))
    levels = np.geomspace(0.5, 1.5, SIDE)
    noise = (noise + noise.T) / 2**0.5 * np.outer(levels, levels) / np.mean(levels**2)
    two, one = (
        gj.solve(model.observe((8 / SIDE) ** 0.5 * v @ v.T + noise, truth), throw=False)
        for v in (truth, truth[:, :1])
    )
    np.testing.assert_allclose(two.metrics["mse"][-1], two.variance[:, 0, 0].mean(), rtol=0.25)
    assert one.status == gj.Status.misfit


def test_a_warm_up_without_end_is_refused():
    with pytest.raises(ValueError, match="warm_up must be at most 1,000,000"):
        models.Spiked(priors.Gaussian(), 2.0, warm_up=10**9)


@pytest.mark.parametrize(
    ("kind", "shape"),
    [("gaussian", WIDE), ("zeros and ones", WIDE), ("huge rows", WIDE), ("AR(1) 0.9", TALL)],
)
@pytest.mark.slow
def test_intervals_cover_when_the_noise_depends_on_a_column(kind, shape):
    case = survey.interval_case(kind, shape, 0, False)
    assert case.is_given
    assert survey.holds("intervals", case), case


@pytest.mark.parametrize("shape", [TALL, WIDE])
@pytest.mark.slow
def test_each_of_a_few_mildly_correlated_columns_is_covered_under_a_large_penalty(shape):
    """Intervals that take these columns for independent cover under half of the time."""
    case = survey.cluster_case("strong effects, large penalty", shape, True, draws=200)
    assert case.is_given
    assert survey.holds("clusters", case), case


@pytest.mark.parametrize("shape", [TALL, WIDE])
def test_intervals_on_independent_columns_are_almost_as_narrow_as_if_the_rest_were_known(shape):
    """With unit noise and entries, the standard error would then be 1/√n."""
    rng, lasso = np.random.default_rng(0), penalties.L1(2 * shape[0] ** 0.5)
    matrix = rng.standard_normal(shape)
    y = matrix[:, :4].sum(axis=1) + rng.standard_normal(shape[0])
    found = gj.debias(models.GLM(denoiser=lasso, loss=losses.Square()).observe(matrix, y))
    assert found.standard_error.mean() * shape[0] ** 0.5 < 1.3


@pytest.mark.parametrize(
    ("prior", "channel", "miss"),
    [
        (priors.Gaussian(), channels.Gaussian(0.1), 2),
        (priors.Gaussian(), channels.Abs(0.1), 0),
        (priors.Gaussian(mean=1.0), channels.Abs(0.1), 2),
    ],
)
def test_only_an_even_model_forgives_an_estimate_of_the_wrong_sign(prior, channel, miss):
    is_even = corrections._is_even(models.GLM(prior, channel), [channel])
    np.testing.assert_array_equal(corrections._differences(np.ones(3), -np.ones(3), is_even), miss)


def test_an_even_layer_leaves_open_only_the_signs_before_it():
    layers = [(2.0, channels.Abs(0.1)), (2.0, channels.Gaussian(0.1))]
    model = models.Multilayer(priors.Gaussian(), layers)
    assert corrections._is_even(model, model.channels)
    assert not corrections._is_even(model, model.channels[1:])


@pytest.mark.parametrize("kind", ["repeated", "total of 50", "dummies"])
def test_intervals_are_refused_for_coefficients_that_the_data_cannot_tell_apart(kind):
    lasso = models.GLM(denoiser=penalties.L1(1.0), loss=losses.Square())
    with pytest.raises(ValueError, match="is a combination of others"):
        gj.debias(lasso.observe(*measured(kind)))


class Unexplained(ensembles.AbstractEnsemble):
    """This ensemble declares nothing about its law."""

    def draw(self, key, shape, dtype):
        return jax.random.normal(key, shape, dtype)


def test_variances_are_withheld_under_an_ensemble_that_cannot_be_checked():
    matrix = np.random.default_rng(0).standard_normal((120, 60)) / 60**0.5
    y = matrix[:, 0] + matrix[:, 1]
    model = models.GLM(SPARSE.prior, loss=losses.Square(), ensemble=Unexplained())
    result = gj.solve(model.observe(matrix, y))
    assert not result.state_evolution_applies
    with pytest.raises(ValueError, match="Unexplained neither declares is_iid nor defines whiten"):
        _ = result.variance


class DoubledL1(penalties.L1):
    def value(self, weights):
        return 2 * super().value(weights)

    def shrink(self, field, precision):
        return penalties.L1(2 * self.lam).shrink(field, precision)


def test_intervals_go_by_what_a_penalty_is_and_not_by_its_class():
    data = measured("gaussian")

    def intervals(penalty):
        return gj.debias(models.GLM(denoiser=penalty, loss=losses.Square()).observe(*data))

    expected = intervals(penalties.L1(0.1)).low
    np.testing.assert_array_equal(intervals(penalties.ElasticNet(0.1, 0.0)).low, expected)
    for penalty in (DoubledL1(0.1), penalties.ElasticNet(0.1, 0.1)):
        with pytest.raises(ValueError, match="need a real LASSO"):
            intervals(penalty)
