"""Lanczos's quadrature against a dense eigendecomposition."""

import jax.numpy as jnp
import numpy as np
import pytest

from gamp_jax._utils.lanczos import lanczos


@pytest.mark.parametrize("probes", [(), (3,)])
@pytest.mark.parametrize("eigenvalues", [np.linspace(1, 4, 64), np.ones(64)])  # One breaks down.
def test_the_nodes_give_the_quadratic_form_of_the_inverse(float64, eigenvalues, probes):
    start = np.random.default_rng(0).choice([-1.0, 1.0], (64, *probes)) / 8
    values, weights = lanczos(lambda x: jnp.diag(eigenvalues) @ x, jnp.asarray(start), 20)
    received = np.sum(weights / np.where(weights > 0, values, 1), axis=-1)
    np.testing.assert_allclose(received, (1 / eigenvalues) @ start**2, rtol=1e-12)
