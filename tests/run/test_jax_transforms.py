"""`jit`, `vmap` and `grad` pass through the three functions."""

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gamp_jax as gj
from tests.helpers import counting_compilations, sparse_recovery

KEY = jax.random.key(0)
RUNS = {
    "solve": lambda model, **options: gj.solve(model.sample(KEY, 200), steps=4, **options),
    "simulate": lambda model, **options: gj.simulate(model, KEY, size=2000, steps=4, **options),
    "state_evolution": lambda model, **options: gj.state_evolution(
        model, steps=4, samples=2**12, **options
    ),
}


@pytest.mark.parametrize("name", RUNS)
def test_a_new_parameter_value_or_record_does_not_compile(name):
    for value in (0.1, 0.2):
        alpha = 5 * value if name == "state_evolution" else 0.5
        with counting_compilations() as compilations:
            result = RUNS[name](
                sparse_recovery(value, alpha, value),
                damping=value,
                tolerance=value / 100,
                record=lambda view, value=value: jnp.asarray(value),
            )
        np.testing.assert_allclose(result.record, value, rtol=1e-6)
    assert not compilations


def test_a_model_is_traced_once_under_the_users_jit():
    chex.clear_trace_counter()
    run = eqx.filter_jit(chex.assert_max_traces(lambda model: RUNS["simulate"](model), n=1))
    first, second = (run(sparse_recovery(rho)).metrics["mse"][0, -1] for rho in (0.1, 0.2))
    assert first < second


@pytest.mark.quick
@pytest.mark.parametrize("name", RUNS)
def test_vmap_over_a_parameter_equals_a_loop(name):
    def run(rho):
        return RUNS[name](sparse_recovery(rho)).metrics["mse"]

    np.testing.assert_allclose(
        jax.vmap(run)(jnp.array([0.1, 0.2])), [run(0.1), run(0.2)], rtol=1e-3
    )
