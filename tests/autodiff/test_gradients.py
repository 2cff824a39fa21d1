"""Gradients are those of the expected metric, or are refused."""

from dataclasses import replace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import gamp_jax as gj
from gamp_jax import channels, denoisers, losses, models, penalties, priors
from gamp_jax.autodiff.discontinuities import discontinuous, moves_a_draw, sampled
from gamp_jax.autodiff.step_size import Axis, Sizes, difference
from gamp_jax.engine import onsager
from gamp_jax.engine.network import Message
from tests.helpers import largest_deviation, lasso_model, sparse_recovery, with_own_programs

KEY, NOISE = jax.random.key(0), 5e-4


def soft(multiple):
    return sparse_recovery(
        noise=NOISE, denoiser=denoisers.SoftThreshold(multiple), loss=losses.Square()
    )


class StartedAtOneHalf(models.GLM):
    """The reference values are for a first threshold of 0.5."""

    def network(self):
        first = Message(jnp.zeros(()), 0.25 / self.denoiser.lam - 1)
        return replace(super().network(), first_messages={("signal", "output"): first})


def lasso(lam):
    """With `lam` for columns of norm 1."""
    teacher = priors.GaussBernoulli(0.1), channels.Gaussian(NOISE), 0.5
    return StartedAtOneHalf(*teacher, denoiser=penalties.L1(lam / 2), loss=losses.Square())


def sparsity(multiple):
    """After ten soft thresholds, in closed form."""
    mse = 0.1
    for _ in range(10):
        noise, mse, active = (NOISE + mse) / 0.5, 0.0, 0.0
        for weight, power in ((0.9, 0.0), (0.1, 1.0)):
            cut = multiple * (noise / (power + noise)) ** 0.5
            tail = 2 * stats.norm.sf(cut)
            square = (power + noise) * ((1 + cut**2) * tail - 2 * cut * stats.norm.pdf(cut))
            mse, active = mse + weight * (square + power * (1 - 2 * tail)), active + weight * tail
    return active


def last(result, metric="mse"):
    return result.metrics[metric][..., -1].mean()


@pytest.mark.parametrize(
    ("build", "value", "steps", "expected"),
    [
        (soft, 1.3, 10, 7.6e-4),
        (lasso, 0.02, 10, -8.8e-3),
        (lambda rho: sparse_recovery(rho), 0.1, 20, 0.0941),
        (lambda alpha: models.GLM(priors.Gaussian(), channels.Sign(), alpha), 5.0, 20, -0.0240),
    ],
)
def test_gradients_of_state_evolution_match_quadrature(build, value, steps, expected):
    gradient = jax.jit(jax.grad(lambda x: last(gj.state_evolution(build(x), steps=steps))))
    np.testing.assert_allclose(gradient(value), expected, rtol=0.05)


def unrolled_gradients(build, value, trials=60):
    def error(value, key):
        return last(gj.solve(build(value).sample(key, 2000), steps=10))

    keys = jax.random.split(KEY, trials)
    return np.asarray(jax.lax.map(lambda key: jax.grad(error)(value, key), keys))


@pytest.mark.parametrize(
    ("build", "value", "expected"), [(soft, 1.3, 7.6e-4), (lasso, 0.05, 1.43e-2)]
)
def test_unrolled_gradients_have_the_expected_mean(build, value, expected):
    gradients = unrolled_gradients(build, value)
    assert abs(gradients.mean() - expected) < 3 * stats.sem(gradients) < abs(expected)


def test_plain_autodiff_would_have_the_wrong_sign(monkeypatch):
    with_own_programs(monkeypatch)
    monkeypatch.setattr(onsager, "_with_gradient_of", lambda slope, _: slope)
    jax.clear_caches()
    assert unrolled_gradients(soft, 1.3, trials=20).mean() < 0
    jax.clear_caches()


def test_a_simulation_has_a_gradient_in_the_share_of_non_zeros():
    def errors(rho):
        runs = gj.simulate(sparse_recovery(rho), KEY, size=10_000, trials=16, steps=15)
        return runs.metrics["mse"][:, -1]

    gradients = jax.jit(jax.jacfwd(errors))(0.1)
    assert largest_deviation(gradients, 0.0941) < 1 < 0.03 / stats.sem(gradients)


@pytest.mark.quick
def test_sparsity_has_a_gradient():
    gradient = jax.grad(lambda a: last(gj.state_evolution(soft(a), steps=10), "sparsity"))
    np.testing.assert_allclose(
        gradient(1.3), (sparsity(1.301) - sparsity(1.299)) / 0.002, rtol=0.05
    )


def hard_error(threshold, **declared):
    """One step, at a noise deviation of 0.1."""
    rule = gj.Rule(lambda r, _: jnp.where(jnp.abs(r) > threshold, r, 0), **declared)
    return last(gj.state_evolution(sparse_recovery(0.1, 10.0, 0.0, denoiser=rule), steps=1))


@pytest.mark.slow
def test_a_threshold_at_a_jump_has_its_gradient_or_an_error():
    # Moving the cut swaps r for 0 where |r| is at it, and x is r/1.01 there if it is not 0.
    spike, slab = (w * stats.norm.pdf(0.25, 0, v**0.5) for w, v in ((0.9, 0.01), (0.1, 1.01)))
    expected = 2 * 0.25**2 * (slab * (2 / 1.01 - 1) - spike)
    received = jax.grad(lambda t: hard_error(t, rowwise=True, regularity="jumps"))(0.25)
    np.testing.assert_allclose(received, expected, rtol=0.05)
    with pytest.raises(gj.GradientError, match='regularity="jumps"'):
        jax.grad(hard_error)(0.25)


MEANS = np.random.default_rng(0).standard_normal((2, 100)) / 10
RULES = lambda gain: {  # noqa: E731
    ("a", "b"): lambda at: gain * jnp.tanh(at.x["b"] + 0.5),
    ("b", "a"): lambda at: 2 * jax.nn.relu(at.x["a"]),
}
FAMILIES = {
    "quantiser": (
        lambda t: models.GLM(
            priors.Gaussian(), channels.Quantiser(t * jnp.array([-1.0, 1.0])), 2.0
        ),
        1.5,
    ),
    "layers": (
        lambda v: models.Multilayer(
            priors.Gaussian(), [(1.5, channels.Gaussian(v)), (1.0, channels.Gaussian(0.1))]
        ),
        0.2,
    ),
    "spike": (lambda snr: models.Spiked(priors.Rademacher(), snr), 2.0),
    "mixture": (
        lambda lam: models.GaussianMixture(
            MEANS, 0.5, 1.0, denoiser=penalties.L2(lam), loss=losses.Square(), binary=True
        ),
        0.3,
    ),
    "graph": (lambda gain: gj.Graph({"a": 1.0, "b": 0.5}, RULES(gain), start=1.0), 2.0),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_agrees_with_finite_differences(name):
    build, value = FAMILIES[name]

    def error(x):
        if name == "graph":
            return gj.state_evolution(build(x), steps=4, samples=2**15).covariance["b", "a"][-1, -1]
        theory = gj.state_evolution(build(x), steps=4, samples=2**16)
        return last(theory, "test_error" if name == "mixture" else "mse")

    program = jax.jit(jax.value_and_grad(error))
    (below, _), (_, gradient), (above, _) = (program(k * value) for k in (0.93, 1.0, 1.07))
    np.testing.assert_allclose(gradient, (above - below) / (0.14 * value), rtol=0.05)


@pytest.mark.slow
def test_damping_has_a_gradient():
    def error(damping):
        return last(gj.state_evolution(sparse_recovery(), steps=3, damping=damping, samples=2**13))

    program = jax.jit(jax.value_and_grad(error))
    expected = (program(0.31)[0] - program(0.29)[0]) / 0.02
    np.testing.assert_allclose(program(0.3)[1], expected, rtol=0.01)


@pytest.mark.parametrize("name", ["ridge", "mixture"])
@pytest.mark.slow
def test_fixed_points_have_implicit_gradients(name):
    def error(lam):
        if name == "mixture":
            return gj.fixed_point(FAMILIES[name][0](lam), samples=2**12).metrics["test_error"]
        ridge = sparse_recovery(denoiser=penalties.L2(lam), loss=losses.Square())
        return gj.fixed_point(ridge).metrics["mse"]

    program = jax.jit(jax.value_and_grad(error))
    expected = (program(0.33)[0] - program(0.27)[0]) / 0.06
    np.testing.assert_allclose(program(0.3)[1], expected, rtol=0.02)


@pytest.fixture(scope="module")
def regression():
    rng = np.random.default_rng(0)
    matrix = rng.standard_normal((100, 200), dtype=np.float32)
    return matrix, matrix[:, :5].sum(axis=1) + 0.3 * rng.standard_normal(100, dtype=np.float32)


@pytest.mark.quick
@pytest.mark.parametrize("method", ["amp", "vamp"])
def test_the_implicit_gradient_of_a_lasso_has_its_closed_form(regression, method):
    def total(lam, matrix, y):
        return gj.solve(lasso_model(lam).observe(matrix, y), method=method).estimate.sum()

    matrix, y = regression
    x = np.asarray(gj.solve(lasso_model(10.0).observe(matrix, y)).estimate)
    back = np.zeros(200)
    back[x != 0] = np.linalg.inv(matrix[:, x != 0].T @ matrix[:, x != 0]).sum(axis=1)
    in_matrix = np.outer(y - matrix @ x, back) - np.outer(matrix @ back, x)
    received = jax.jit(jax.grad(total, (0, 1, 2)))(10.0, matrix, y)
    for ours, expected in zip(
        received, (-back @ np.sign(x), in_matrix, matrix @ back), strict=True
    ):
        np.testing.assert_allclose(ours, expected, atol=1e-3 * np.abs(expected).max())


@pytest.mark.slow
def test_the_memory_of_a_gradient_is_flat_if_implicit_and_a_root_if_unrolled(regression):
    problem = lasso_model(10.0).observe(*regression)

    def scratch(steps, gradient):
        def total(lam):
            solved = gj.solve(problem.with_model(lasso_model(lam)), steps=steps, gradient=gradient)
            return solved.estimate.sum()

        return jax.jit(jax.grad(total)).lower(10.0).compile().memory_analysis().temp_size_in_bytes

    assert scratch(10_000, "implicit") < 1.1 * scratch(100, "implicit")
    assert scratch(10_000, "unrolled") < 10_000 * 300 * 4 / 2  # Half of one field a step.


@pytest.mark.slow
def test_gradients_that_do_not_exist_are_refused(regression):
    matrix, y = regression

    def solved(lam, shift=0.0, **options):
        return gj.solve(lasso_model(lam).observe(matrix + shift, y), **options)

    refusals = {
        "did not converge": lambda x: solved(x, steps=2, gradient="implicit").estimate.sum(),
        "diverged": lambda x: solved(x, 1.0, steps=30, method="amp").estimate.sum(),
        "discrete outcomes": lambda x: sparse_recovery(x / 10).sample(KEY, 20).y.sum(),
        "exactly 0": lambda x: last(gj.state_evolution(sparse_recovery(noise=x - 1), steps=2)),
    }
    for message, function in refusals.items():
        with pytest.raises(gj.GradientError, match=message):
            jax.grad(function)(1.0)
    with pytest.raises(Exception, match="only the converged run"):
        eqx.filter_jit(jax.grad(lambda x: solved(x).metrics["train_loss"][0]))(10.0)


def test_an_offset_near_zero_has_its_gradient_in_any_units():
    def error(parameter, unit, origin):
        offset = (parameter - origin) / unit
        cut = lambda r, v: jnp.where(jnp.abs(r - offset) > 2.5 * jnp.sqrt(v), r, 0)  # noqa: E731
        rule = gj.Rule(cut, regularity="jumps", rowwise=True)
        signal = priors.GaussBernoulli(0.1, 1.0, 1.0)
        model = models.GLM(signal, channels.Gaussian(1e-2), 0.5, denoiser=rule)
        return last(gj.state_evolution(model, steps=3, samples=2**17))

    gradient = jax.jit(jax.grad(error))
    cases = [(0.0, 1.0, 0.0), (1e-6, 1.0, 0.0), (1e-3, 1.0, 0.0), (0.0, 1e-9, 0.0)]
    cases += [(0.0, 1e9, 0.0), (1e6, 100.0, 1e6)]
    # A difference over ±0.02 with 2¹⁸ samples gives 0.089.
    np.testing.assert_allclose([gradient(*case) * case[1] for case in cases], 0.089, rtol=0.15)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_difference_finds_the_scale_of_what_it_moves(dtype):
    rows, inf = 2**16, np.inf
    normals = np.random.default_rng(0).standard_normal(rows).astype(dtype)

    @jax.jit
    def slope(axis, origin, unit, strength):
        def run(value):  # The share of the rows below a cut, beside a constant.
            share = (
                1 - strength + strength * jnp.mean(normals < (value - origin) / unit, dtype=dtype)
            )
            return share, Sizes(share[None], jnp.zeros(0, dtype))

        return difference(run, run(axis.value), axis, rows) * unit / strength

    cases = [
        ((1e-12, 1e-12, inf, inf), -0.5, 1, 1),  # Next to 0.
        ((0, 1, inf, inf), 0, 1e-8, 1),  # In tiny units.
        ((0, 1, inf, inf), 3e7, 1e8, 1),  # In huge units.
        ((1e4, 1e4, inf, inf), 1e4, 1, 0.02),  # Far from 0, and with a weak effect.
        ((1e-9, 1e-9, 1e-9, 1), 0.1, 0.2, 1),  # A rate next to 0.
        ((1, 1, 1, 0), 0.9, 0.2, 1),  # A rate of 1.
    ]
    with jax.enable_x64(dtype is np.float64):
        for axis, *law in cases:
            received = slope(Axis(*np.array([*axis, 0], dtype)), *np.array(law, dtype))
            # At least 600 rows cross, so the standard error is at most 4%.
            np.testing.assert_allclose(received, stats.norm.pdf(axis[0], *law[:2]) * law[1], 0.12)


def test_a_record_that_is_a_step_function_has_its_gradient():
    def share_above(parameters):
        gain, cut = parameters
        model = models.GLM(
            priors.Gaussian(), channels.Linear(), 1.0, denoiser=lambda r, _: gain * r
        )

        def record(view):
            estimate = view["signal"].message["output"]
            return {"above": view["signal"].mean(estimate > cut)}

        return gj.state_evolution(model, steps=1, record=record).record["above"][-1]

    # The estimate is `gain` times a normal of variance 2.
    density = stats.norm.pdf(0.4, 0, 0.5 * 2**0.5)
    received = jax.jit(jax.grad(share_above))(jnp.array([0.5, 0.4]))
    np.testing.assert_allclose(received, [density * 0.4 / 0.5, -density], rtol=0.05)


@pytest.mark.slow
def test_a_rule_that_jumps_has_a_fixed_point_with_a_gradient():
    def model(offset):
        cut = lambda r, v: jnp.where(jnp.abs(r - offset) > 2.5 * jnp.sqrt(v), r, 0)  # noqa: E731
        rule = gj.Rule(cut, regularity="jumps", rowwise=True)
        signal = priors.GaussBernoulli(0.1, 1.0, 1.0)
        return models.GLM(signal, channels.Gaussian(1e-2), 0.5, denoiser=rule)

    program = jax.jit(jax.value_and_grad(lambda x: gj.fixed_point(model(x)).metrics["mse"]))
    (below, _), (value, gradient), (above, _) = map(program, (-0.03, 0.0, 0.03))
    np.testing.assert_allclose(value, last(gj.state_evolution(model(0.0), steps=30)), rtol=0.01)
    np.testing.assert_allclose(gradient, (above - below) / 0.06, rtol=0.1)


@pytest.mark.parametrize(("mark", "is_drawn"), [(sampled, True), (discontinuous, False)])
def test_a_draw_is_known_by_its_mark_and_not_by_its_message(mark, is_drawn):
    with pytest.raises(gj.GradientError) as caught:
        jax.grad(jax.jit(lambda x: mark("it is drawn from discrete outcomes", x)))(1.0)
    assert moves_a_draw(caught.value) is is_drawn
