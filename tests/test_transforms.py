"""`jit`, `vmap` and `grad` pass through the three functions."""

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import gamp_jax as gj
from gamp_jax import channels, losses, models, penalties, priors
from tests.helpers import largest_deviation, sparse_recovery

KEY = jax.random.key(0)
RUNS = {
    "solve": lambda model, **options: gj.solve(model.sample(KEY, 200), steps=4, **options),
    "simulate": lambda model, **options: gj.simulate(model, KEY, size=2000, steps=4, **options),
    "state_evolution": lambda model, **options: gj.state_evolution(
        model, steps=4, samples=2**12, **options
    ),
}


@pytest.mark.parametrize("name", RUNS)
def test_a_new_parameter_value_does_not_retrace(name):
    chex.clear_trace_counter()

    def record(view):
        traces.append(None)

    traces, counts = [], []
    for value in (0.1, 0.2):
        alpha = 5 * value if name == "state_evolution" else 0.5
        RUNS[name](
            sparse_recovery(value, alpha, value),
            damping=value,
            tolerance=value / 100,
            record=record,
        )
        counts.append(len(traces))
    assert 0 < counts[0] == counts[1]


def test_a_model_is_traced_once_under_the_users_jit():
    chex.clear_trace_counter()
    run = eqx.filter_jit(chex.assert_max_traces(lambda model: RUNS["simulate"](model), n=1))
    first, second = (run(sparse_recovery(rho)).metrics["mse"][0, -1] for rho in (0.1, 0.2))
    assert first < second


@pytest.mark.parametrize("name", RUNS)
def test_vmap_over_a_parameter_equals_a_loop(name):
    def run(rho):
        return RUNS[name](sparse_recovery(rho)).metrics["mse"]

    np.testing.assert_allclose(
        jax.vmap(run)(jnp.array([0.1, 0.2])), [run(0.1), run(0.2)], rtol=1e-3
    )


@pytest.mark.parametrize("name", RUNS)
def test_every_product_asks_for_full_precision(name):
    def products(jaxpr):
        for equation in jaxpr.eqns:
            if equation.primitive.name == "dot_general":
                yield equation.params["precision"]
            for inner in jax.extend.core.jaxprs_in_params(equation.params):
                yield from products(inner)

    program = jax.make_jaxpr(lambda: RUNS[name](sparse_recovery(), covariance=True))()
    assert set(products(program.jaxpr)) == {(jax.lax.Precision.HIGHEST,) * 2}


def lasso(lam):
    return sparse_recovery(denoiser=penalties.L1(lam), loss=losses.Square())


def lasso_slope(lam, steps):
    """d(mse)/d(lam) by differences of the LASSO's state evolution in closed form."""

    def error(lam):
        mse, variance = 0.1, 0.0
        for _ in range(steps):
            noise, threshold = (0.01 + mse) / 0.5, lam * (1 + variance) / 0.5
            mse = active = 0.0
            for weight, power in ((0.9, 0.0), (0.1, 1.0)):
                cut = threshold / (power + noise) ** 0.5
                tail = 2 * stats.norm.sf(cut)
                square = (power + noise) * ((1 + cut**2) * tail - 2 * cut * stats.norm.pdf(cut))
                mse, active = (
                    mse + weight * (square + power * (1 - 2 * tail)),
                    active + weight * tail,
                )
            variance = active * (1 + variance) / 0.5
        return mse

    return (error(1.001 * lam) - error(0.999 * lam)) / (0.002 * lam)


@pytest.mark.parametrize(
    ("build", "value", "steps", "expected"),
    [
        (lambda rho: sparse_recovery(rho), 0.1, 20, 0.0941),
        (lambda alpha: models.GLM(priors.Gaussian(), channels.Sign(), alpha), 5.0, 20, -0.0240),
        (lasso, 0.03, 10, lasso_slope(0.03, 10)),
    ],
)
def test_gradients_of_state_evolution_match_quadrature(build, value, steps, expected):
    gradient = jax.grad(lambda x: gj.state_evolution(build(x), steps=steps).metrics["mse"][-1])
    np.testing.assert_allclose(gradient(value), expected, rtol=0.05)


def test_gradients_of_simulations_have_the_expected_mean():
    def error(lam, key):
        return gj.simulate(lasso(lam), key, size=4000, steps=10).metrics["mse"][0, -1]

    gradients = jax.lax.map(lambda key: jax.grad(error)(0.15, key), jax.random.split(KEY, 40))
    assert largest_deviation(gradients, lasso_slope(0.15, 10)) < 1
    assert gradients.min() > 0
