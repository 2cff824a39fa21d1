"""The theory's statuses, its degenerate models, and the options of its entry points."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, optimize, special

import gamp_jax as gj
from gamp_jax import channels, denoisers, ensembles, losses, models, penalties, priors
from gamp_jax.engine.locality import ignores_weights, is_entrywise
from gamp_jax.engine.vertex import At, Rows
from gamp_jax.theory import sampled
from gamp_jax.theory.fixed_points import has_quadrature
from gamp_jax.theory.newton import spectral_radius
from tests.helpers import assert_follows, largest_deviation, sparse_recovery


def squared(penalty, rho, alpha, noise):
    return sparse_recovery(rho, alpha, noise, denoiser=penalty, loss=losses.Square())


def overconfident(rho, alpha, noise, believed_rho, believed_noise, believed_variance=1.0):
    believed = priors.GaussBernoulli(believed_rho, variance=believed_variance)
    loss = channels.Gaussian(believed_noise)
    return sparse_recovery(rho, alpha, noise, denoiser=believed, loss=loss)


@pytest.mark.parametrize(
    ("model", "status"),
    [
        (overconfident(0.2, 0.6, 1e-4, 0.6, 1e-6), "unstable"),
        # This point is stable, but a cycle around it catches the iteration.
        (overconfident(0.0772, 0.339, 5.64e-6, 0.36, 2.31e-7, 0.289), "unstable"),
        (overconfident(0.2, 0.6, 1e-4, 0.3, 1e-3), "converged"),
    ],
)
def test_a_fixed_point_has_converged_only_if_state_evolution_ends_there(model, status):
    point = gj.fixed_point(model)
    late = gj.state_evolution(model, steps=200, samples=2**14).metrics["mse"][-50:]
    assert point.status == getattr(gj.Status, status)
    assert (np.abs(late / point.metrics["mse"] - 1).max() < 0.1) == (status == "converged")


@pytest.mark.slow
def test_damping_steadies_a_fixed_point_and_leaves_it_in_place():
    def build(lam):
        return squared(penalties.L1(lam), 0.1, 0.05, 0.01)

    plain = gj.fixed_point(build(0.01))
    table = gj.sweep(build, {"lam": [0.01]}, steps=1, theory="fixed_point", damping=0.6)
    assert plain.status == gj.Status.unstable
    assert table.theory_status.item() == 0
    np.testing.assert_allclose(table.theory_mse, plain.metrics["mse"], rtol=1e-6)


@given(st.floats(-20, 2), st.floats(0, 3), st.floats(0, 0.9))
def test_the_spectral_radius_is_that_of_two_damped_edges(real, imaginary, damping):
    jacobian, kept = np.array([[real, imaginary], [-imaginary, real]]), damping * np.eye(2)
    first = np.block([[kept, (1 - damping) * jacobian], [0 * kept, np.eye(2)]])
    second = np.block([[np.eye(2), 0 * kept], [(1 - damping) * np.eye(2), kept]])
    with jax.enable_x64():
        received = jax.jit(spectral_radius)(jacobian, np.float64(damping))
    expected = np.abs(np.linalg.eigvals(second @ first)).max()
    np.testing.assert_allclose(received, expected, rtol=1e-6, atol=1e-7)


def flipping(gain):
    """The variance obeys κ → exp(gain (1 − κ)), whose slope at κ = 1 is −gain."""

    def rule(gain, at):
        return jnp.exp(gain * (1 - at.variance[0]) / 2) + 0 * at.x[0]

    smooth = gj.Rule(jax.tree_util.Partial(rule, jnp.asarray(gain)), True, "smooth")
    return gj.Graph({0: 1.0}, {(0, 0): smooth}, 0.8)


def test_a_sampled_fixed_point_has_no_hidden_damping():
    for gain, status in (0.8, gj.Status.converged), (1.2, gj.Status.unstable):
        point = gj.fixed_point(flipping(gain), samples=2**12)
        assert point.status == status
        np.testing.assert_allclose(point.covariance[0, 0], 1, rtol=1e-2)


def test_damping_does_not_keep_the_law_of_a_chaotic_iteration():
    def sine(frequency):
        rule = jax.tree_util.Partial(lambda f, at: jnp.cos(f * at.x[0]), jnp.asarray(frequency))
        return gj.Graph({0: 1.0}, {(0, 0): gj.Rule(rule, True, "smooth")})

    for frequency, converges in (0.8, True), (3.0, False):
        point = gj.fixed_point(sine(frequency), damping=0.5, samples=2**12)
        path = gj.state_evolution(sine(frequency), steps=24, damping=0.5, samples=2**12)
        ends_there = abs(path.covariance[0, 0][-1, -1] / point.covariance[0, 0] - 1) < 0.05
        assert point.converged == ends_there == converges


def test_a_free_energy_needs_a_fixed_point(monkeypatch):
    monkeypatch.setattr(sampled, "_MOST_STEPS", 2)
    model = models.GLM(priors.RowSparse(0.3, 2), channels.Gaussian(0.01), 0.5)
    with pytest.raises(ValueError, match="uninformed start does not converge"):
        gj.free_energy(model, start="uninformed")


def test_a_graph_has_no_informed_start():
    with pytest.raises(ValueError, match="start='informed' begins at the true signal"):
        gj.fixed_point(flipping(0.5), start="informed")


def test_a_pause_among_changing_denoisers_is_not_the_end(key):
    annealed = denoisers.PerStep(denoisers.SoftThreshold(1.5), 3)
    annealed.copies.multiple[:2] = 100  # Nothing passes the first two thresholds.
    runs = gj.simulate(sparse_recovery(denoiser=annealed), key, size=500, steps=6)
    errors = runs.metrics["mse"][0]
    assert errors[0] == errors[1] > 2 * errors[-1]


@pytest.mark.parametrize(
    ("alpha", "noise", "mse"),
    [(0.5, 0.25, 0.75), (0.9, 0.25, 2.35), (0.5, 0.0, 0.5), (2.0, 0.25, 0.25), (2.0, 0.0, 0.0)],
)
def test_ridge_with_no_penalty_is_least_squares_of_least_norm(alpha, noise, mse):
    point = gj.fixed_point(squared(penalties.L2(0.0), 1.0, alpha, noise))
    assert point.converged
    np.testing.assert_allclose(point.metrics["mse"], mse, rtol=1e-5, atol=1e-13)


@pytest.mark.slow
def test_runs_with_no_penalty_reach_the_least_norm(key):
    model = squared(penalties.L2(0.0), 1.0, 0.5, 0.25)
    theory = gj.state_evolution(model, steps=40, samples=2**14)
    np.testing.assert_allclose(theory.metrics["mse"][-1], 0.75, rtol=5e-3)
    runs = gj.simulate(model, key, size=1000, trials=12, steps=40)
    assert largest_deviation(runs.metrics["mse"][:, -1], 0.75) < 1


def test_the_lasso_with_no_penalty_is_basis_pursuit():
    """The Donoho-Tanner threshold of this signal is at 0.3288."""
    below, above = (gj.fixed_point(squared(penalties.L1(0.0), 0.1, a, 0.0)) for a in (0.3, 0.4))
    assert below.converged
    assert above.converged
    assert below.metrics["mse"] > 1e-3 > 1e-13 > above.metrics["mse"]


@pytest.mark.slow
def test_an_estimate_that_runs_off_has_diverged():
    student = {"denoiser": penalties.L2(0.0), "loss": losses.Logistic()}
    separable = models.GLM(priors.Gaussian(), channels.Sign(), 0.5, **student)
    for model in (squared(penalties.L2(0.0), 1.0, 1.0, 0.25), separable):
        point = gj.fixed_point(model)
        assert point.diverged
        assert np.isnan(point.metrics["mse"])


@pytest.mark.slow
def test_noiseless_pooled_data_follow_their_recursion(key):
    """The error lies in the plane where rows sum to 0, and is isotropic there."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(24)
    noise = np.stack(np.meshgrid(nodes, nodes, nodes), axis=-1).reshape(-1, 3)
    weights = np.einsum("i,j,k", weights, weights, weights).ravel() / weights.sum() ** 3
    errors, truth = [2 / 9], np.eye(3)[0]
    for _ in range(6):
        variance = 1.5 * errors[-1] / 0.3
        estimate = special.softmax((truth + variance**0.5 * noise) / variance, axis=1)
        errors.append(weights @ np.mean((estimate - truth) ** 2, axis=1))
    model = models.GLM(priors.OneHot(3), channels.Linear(), 0.3)
    theory = gj.state_evolution(model, steps=6, samples=2**15)
    np.testing.assert_allclose(theory.metrics["mse"], errors[1:], rtol=5e-3)
    for transport in ("lazy", "stored"):
        runs = gj.simulate(model, key, size=1000, trials=12, steps=6, transport=transport)
        assert_follows(runs, theory)


@pytest.mark.slow
def test_cross_entropy_needs_no_penalty_where_classes_overlap():
    """Its precision is singular. With no penalty the answer is the limit of a weak one."""
    points = [
        gj.fixed_point(
            models.GaussianMixture(np.eye(3, 32), 1.0, 20.0, denoiser=penalties.L2(lam)),
            samples=2**12,
        )
        for lam in (0.0, 1e-2)
    ]
    assert all(point.converged for point in points)
    np.testing.assert_allclose(*(point.metrics["test_error"] for point in points), rtol=1e-3)


def test_a_weighted_penalty_can_leave_features_out(key):
    """Least squares on half of the features takes the other half for noise."""
    penalty = penalties.Weighted(penalties.L2(1e-4), [1.0, 1e10])
    model = squared(penalty, 1.0, 1.0, 0.25)
    np.testing.assert_allclose(gj.fixed_point(model, samples=2**14).metrics["mse"], 1.25, rtol=5e-3)
    with pytest.raises(ValueError, match="not a multiple of its 2 weights"):
        gj.simulate(model, key, size=401, steps=2)


@pytest.mark.slow
def test_weighted_ridge_regression_is_predicted_and_simulated(key):
    rng = np.random.default_rng(0)
    columns, rows = rng.uniform(0, 3, 200), rng.uniform(0, 2, 300) * (np.arange(300) % 5 > 0)
    errors = []
    for _ in range(60):
        matrix, truth = rng.normal(0, 200**-0.5, (300, 200)), rng.normal(size=200)
        y, weighted = matrix @ truth + rng.normal(0, 0.5, 300), matrix.T * rows
        estimate = np.linalg.solve(weighted @ matrix + np.diag(0.5 * columns), weighted @ y)
        errors.append(np.mean((estimate - truth) ** 2))
    penalty = penalties.Weighted(penalties.L2(0.5), columns)
    model = sparse_recovery(
        1.0, 1.5, 0.25, denoiser=penalty, loss=losses.Weighted(losses.Square(), rows)
    )
    theory = gj.state_evolution(model, steps=12, samples=2**16)
    assert largest_deviation(errors, theory.metrics["mse"][-1]) < 1
    assert_follows(gj.simulate(model, key, trials=16, steps=12), theory)


@pytest.mark.slow
def test_a_sweeps_theory_has_the_size_that_a_denoiser_needs(key):
    def largest(r, variance):
        return jnp.where(jnp.abs(r) >= jax.lax.top_k(jnp.abs(r), 25)[0][-1], r, 0)

    def build(alpha):
        return sparse_recovery(0.05, alpha, 1e-3, denoiser=largest)

    table = gj.sweep(build, {"alpha": [0.8]}, size=500, steps=4, samples=2**13)
    theory = gj.state_evolution(build(0.8), size=500, steps=4, samples=2**13, key=key)
    error = np.hypot(theory.standard_error.metrics["mse"][-1], table.theory_mse_uncertainty.item())
    assert abs(table.theory_mse.item() - theory.metrics["mse"][-1]) < 4 * error < 0.005


def test_a_sweep_finds_fixed_points_in_float64():
    """Either side of a transition, and at exact recovery, float32 would not do."""
    alphas = 0.5892460011 * np.array([1 - 1e-6, 1 + 1e-6])
    table = gj.sweep(
        lambda alpha: sparse_recovery(0.4, alpha, 0.0),
        {"alpha": alphas},
        steps=1,
        theory="fixed_point",
    )
    assert table.theory_mse.dtype == np.float32
    assert table.theory_mse[0] > 0.02 > 1e-15 > table.theory_mse[1]


def test_more_samples_refine_quadrature(float64):
    usual, fine = (gj.fixed_point(sparse_recovery(), samples=n) for n in (None, 2**18))
    assert 0 < abs(fine.metrics["mse"] / usual.metrics["mse"] - 1) < 1e-5


def test_a_plain_mean_in_a_record_gets_samples_of_equal_weight():
    def plain(view):
        return jnp.mean(view["signal"].truth ** 2)

    theory = gj.state_evolution(sparse_recovery(), steps=1, record=plain, samples=2**16)
    assert abs(theory.record[0] - 0.1) < 5 * theory.standard_error.record[0] < 0.01


def vertex():
    return At.of_one(0, jnp.ones((40, 3)), jnp.eye(3), jnp.eye(3), Rows(40))


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: jnp.sign(x) * jax.nn.relu(jnp.abs(x) - 1), True),
        (lambda x: jax.nn.softmax(x @ jnp.eye(3), axis=1), True),
        (lambda x: x * np.log(len(x)), False),
        (lambda x: x - x.max(), False),
        (lambda x: jnp.cumsum(x, axis=0), False),
        (lambda x: jnp.roll(x, 1, axis=0), False),
        (lambda x: x.reshape(8, 15).T.reshape(40, 3), False),
    ],
)
def test_a_rule_that_treats_rows_alone_is_recognised(function, expected):
    assert is_entrywise(lambda at: function(at.x[0]), vertex()) == expected


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda at: at.mean(at.x[0] ** 2).sum() + at.variance[0].sum(), False),
        (lambda at: at.rows.gram(at.x[0], at.x[0]), False),
        (lambda at: jnp.median(at.x[0]), True),
        (lambda at: at.mean(at.x[0] / jnp.std(at.x[0])), True),
    ],
)
def test_an_average_without_weights_is_recognised(function, expected):
    assert ignores_weights(lambda view: function(view[0]), {0: vertex()}) == expected


def test_the_donoho_tanner_threshold_knows_the_matrix():
    def build(alpha, **options):
        return models.GLM(priors.ComplexGaussBernoulli(0.1), channels.Linear(), alpha, **options)

    def dimension(cut):
        excess = integrate.quad(lambda r: (r - cut) ** 2 * 2 * r * np.exp(-r * r), cut, 10)[0]
        return 0.1 * (1 + cut**2) + 0.9 * excess

    found = gj.threshold(build, (0.1, 1), kind="donoho_tanner")
    np.testing.assert_allclose(found, optimize.minimize_scalar(dimension).fun, rtol=1e-3)
    with pytest.raises(ValueError, match="not of a Profile ensemble"):
        gj.threshold(
            lambda alpha: sparse_recovery(alpha=alpha, ensemble=ensembles.band(4, 2)),
            (0.1, 1),
            kind="donoho_tanner",
        )


class Unexplained(ensembles.AbstractEnsemble):
    """This ensemble declares nothing about its law."""

    def draw(self, key, shape, dtype):
        return jax.random.normal(key, shape, dtype)


class Declared(Unexplained):
    is_iid = True


@pytest.mark.parametrize(
    "theory",
    [gj.fixed_point, gj.free_energy, lambda model: gj.threshold(lambda _: model, (0.1, 1))],
    ids=["fixed_point", "free_energy", "threshold"],
)
def test_an_ensemble_that_declares_nothing_has_no_theory(theory):
    with pytest.raises(ValueError, match="Unexplained"):
        theory(sparse_recovery(ensemble=Unexplained()))


def test_a_subclass_with_its_own_onsager_term_is_left_to_samples():
    class Uncorrected(ensembles.Independent):
        def onsager_term(self, outgoing):
            return tuple(0 * part for part in super().onsager_term(outgoing))

    assert not has_quadrature(sparse_recovery(ensemble=Uncorrected()))


def test_an_ensemble_that_declares_iid_entries_has_the_usual_theory():
    received, expected = (
        gj.fixed_point(sparse_recovery(ensemble=law)).metrics["mse"]
        for law in (Declared(), ensembles.Independent())
    )
    np.testing.assert_allclose(received, expected, rtol=1e-6)
