"""Ensembles that are defined outside the package, with its public names alone."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gamp_jax as gj
from gamp_jax import channels, ensembles, models, priors
from tests.helpers import distance, largest_deviation, sparse_recovery

pytestmark = pytest.mark.quick


class Haar(ensembles.AbstractEnsemble):
    """A uniformly random orthogonal matrix O, with the divergence-free correction."""

    def draw(self, key, shape, dtype):
        return shape[1] ** 0.5 * jax.random.orthogonal(key, shape[1], dtype=dtype)

    def corrected_message(self, outgoing):
        return outgoing.message - outgoing.slope * outgoing.x

    def onsager_term(self, outgoing):
        return jnp.zeros_like(outgoing.earlier), jnp.zeros_like(outgoing.slope)

    def lazy_memory(self, edge, back):
        """The memory is the image under O of the edge's basis, which starts empty."""
        return edge.basis

    def lazy_product(self, edge, back, message):
        # O is known on what the transpose has returned. It maps the rest to a fresh direction.
        known = edge.source.project(back.memory.directions, message)
        rest = message - known @ back.memory.directions
        basis, coordinates, direction = edge.basis.absorb(rest, edge.source)
        fresh = jnp.where(jnp.any(direction != 0), edge.noise[edge.basis.filled], 0)
        fresh -= edge.target.project(back.basis.directions, fresh) @ back.basis.directions
        images, _, _ = edge.memory.absorb(fresh, edge.target)
        product = known @ back.basis.directions + coordinates @ images.directions
        return jnp.sqrt(edge.gain) * product, basis, images

    def limit_product(self, edge, back, message, term):
        basis, coordinates, _ = edge.basis.absorb(message, edge.source)
        return jnp.sqrt(edge.gain) * coordinates @ edge.noise, basis


STEPS, ORTHOGONAL, GAUSSIAN = 4, ("a", "b"), ("b", "c")


def path(ensemble):
    """The graph a – b – c, with `ensemble` on its first edge and a Gaussian matrix on the other."""

    def rule(neighbour):
        return gj.Rule(lambda at: 4 * jnp.sin(at.x[neighbour]) + 1, True, "smooth")

    edges = ORTHOGONAL, ORTHOGONAL[::-1], GAUSSIAN, GAUSSIAN[::-1]
    rules = {edge: rule(edge[1]) for edge in edges}
    return gj.Graph(dict.fromkeys("abc", 1.0), rules, ensembles={ORTHOGONAL: ensemble})


def exact_variances():
    """The variance after each step on the orthogonal and on the Gaussian edge, whose gain is ¼.

    For x ~ N(0, κ) and f = 4 sin x + 1, E f² = 8 (1 − exp(−2κ)) + 1 and s = E f′ = 4 exp(−κ/2).
    The divergence-free message f − s x has the power E f² − s² κ.
    """
    variances = [np.ones(2)]
    for _ in range(STEPS):
        last = variances[-1]
        removed = np.array([1, 0]) * 16 * np.exp(-last) * last
        variances.append((8 * (1 - np.exp(-2 * last)) + 1 - removed) / 4)
    return np.array(variances[1:])


def variances(view):
    return jnp.stack([view[w].mean(view[w].x[v] ** 2) for v, w in (ORTHOGONAL, GAUSSIAN)])


OPTIONS = {"steps": STEPS, "record": variances, "covariance": False}


@pytest.mark.parametrize(("transport", "size"), [("stored", 300), ("lazy", 4000)])
def test_a_haar_edge_beside_a_gaussian_one_is_simulated(key, transport, size):
    runs = gj.simulate(path(Haar()), key, size=size, trials=12, transport=transport, **OPTIONS)
    assert largest_deviation(runs.record, exact_variances()) < 1


def test_a_haar_edge_beside_a_gaussian_one_is_predicted():
    theory = gj.state_evolution(path(Haar()), samples=2**15, **OPTIONS)
    np.testing.assert_allclose(theory.record, exact_variances(), rtol=0.005)


def test_a_haar_edge_is_sampled_and_solved(key):
    problem = path(Haar()).sample(key, 50)
    matrix = np.asarray(problem.matrices[ORTHOGONAL], float)
    np.testing.assert_allclose(4 * matrix @ matrix.T, np.eye(50), atol=1e-5)
    solution = gj.solve(
        problem, steps=2, throw=False, record=lambda view: (view["a"].x["b"], view["b"].x["a"])
    )
    at_a, at_b = np.asarray(solution.record, float)
    message = 4 * np.sin(at_a[0]) + 1 - 4 * np.cos(at_a[0]).mean() * at_a[0]
    assert distance(at_b[1], matrix @ message) < 1e-5


class Reflected(ensembles.AbstractMatrix):
    """Minus `values`, as an operator."""

    values: jax.Array

    @property
    def shape(self):
        return self.values.shape

    def times(self, x):
        return -(self.values @ x)

    def transpose_times(self, x):
        return -(self.values.T @ x)

    def column_squares(self):
        return jnp.sum(self.values**2, axis=0)


class OnlyDrawn(ensembles.AbstractEnsemble):
    def draw(self, key, shape, dtype):
        return jax.random.normal(key, shape, dtype)


class Negated(OnlyDrawn):
    """Minus a Gaussian matrix, which has the same law, and products of its own."""

    def stored_matrix(self, key, request):
        return Reflected(super().stored_matrix(key, request))

    def lazy_memory(self, edge, back):
        return ensembles.Independent().lazy_memory(edge, back)

    def lazy_product(self, edge, back, message):
        return ensembles.Independent().lazy_product(edge, back, -message)

    def limit_product(self, edge, back, message, term):
        return ensembles.Independent().limit_product(edge, back, -message, term)


def ridge(ensemble):
    return models.GLM(priors.Gaussian(), channels.Gaussian(0.25), 2.0, ensemble=ensemble)


def exact_errors():
    errors = [1.0]
    for _ in range(STEPS):
        errors.append(1 / (1 + 2 / (0.25 + errors[-1])))
    return errors[1:]


def test_a_teacher_passes_through_an_outside_ensemble(key):
    model = ridge(Negated())
    theory = gj.state_evolution(model, steps=STEPS, samples=2**15)
    np.testing.assert_allclose(theory.metrics["mse"], exact_errors(), rtol=0.01)
    settled = gj.fixed_point(model, samples=2**13).metrics["mse"]
    np.testing.assert_allclose(settled, (2.5625**0.5 - 1.25) / 2, rtol=0.01)
    runs = gj.simulate(model, key, size=4000, trials=12, steps=STEPS, transport="lazy")
    assert largest_deviation(runs.metrics["mse"], exact_errors()) < 1


@pytest.mark.parametrize("ensemble", [OnlyDrawn(), Negated()], ids=["array", "operator"])
def test_an_outside_ensemble_is_solved_exactly(key, ensemble):
    problem = ridge(ensemble).sample(key, 100)
    matrix, y = np.asarray(problem.matrix, float), np.asarray(problem.y, float)
    expected = np.linalg.solve(matrix.T @ matrix + 0.25 * np.eye(100), y @ matrix)
    assert distance(gj.solve(problem).estimate, expected) < 1e-4


def test_an_ensemble_that_only_draws_is_stored_even_where_lazy_is_cheaper(key):
    runs = gj.simulate(ridge(OnlyDrawn()), key, size=400, trials=12, steps=STEPS)
    assert largest_deviation(runs.metrics["mse"], exact_errors()) < 1


def test_an_ensemble_that_only_draws_is_never_taken_for_gaussian(key):
    model = ridge(OnlyDrawn())
    with pytest.raises(ValueError, match="OnlyDrawn does not define lazy_product"):
        gj.simulate(model, key, size=100, steps=2, transport="lazy")
    with pytest.raises(ValueError, match="OnlyDrawn does not define limit_product"):
        gj.state_evolution(model, steps=2)
    with pytest.raises(ValueError, match="OnlyDrawn does not define limit_product"):
        gj.fixed_point(model)
    with pytest.raises(ValueError, match="check_loop"):
        gj.Graph({"a": 1.0}, {("a", "a"): lambda at: at.x["a"]}, ensembles=OnlyDrawn())


class Laplace(ensembles.AbstractIndependent):
    def structure(self, data):
        return None

    def draw(self, key, shape, dtype):
        return jax.random.laplace(key, shape, dtype) / 2**0.5


class Uncorrected(Laplace):
    def onsager_term(self, outgoing):
        return jnp.zeros_like(outgoing.earlier), jnp.zeros_like(outgoing.slope)


def test_independent_entries_keep_only_the_products_that_stay_true(key):
    assert Laplace().refusal("limit") is None
    with pytest.raises(ValueError, match=r"Laplace draws its own entries.*lazy_product"):
        gj.simulate(ridge(Laplace()), key, size=100, steps=2, transport="lazy")
    with pytest.raises(ValueError, match=r"Uncorrected has its own correction.*limit_product"):
        gj.state_evolution(ridge(Uncorrected()), steps=2)


@pytest.mark.parametrize(
    ("method", "wrong", "transport", "named"),
    [
        ("draw", lambda *_: jnp.ones((3, 3)), "stored", "matrix drawn for"),
        ("corrected_message", lambda _, out: out.message[:3], "stored", "corrected_message of"),
        ("onsager_term", lambda _, out: (out.slope, out.slope), "stored", "Onsager term of"),
        ("lazy_product", lambda _, e, b, m: (m[:3], e.basis, e.memory), "lazy", "lazy_product of"),
        ("lazy_product", lambda _, e, b, m: (m, e.basis, None), "lazy", "lazy_product of"),
    ],
)
def test_a_wrong_shape_from_an_ensemble_names_its_edge(key, method, wrong, transport, named):
    ensemble = type(Haar)("Wrong", (Haar,), {method: wrong, "__module__": __name__})()
    with pytest.raises(ValueError, match=re.escape(f"{named} edge ('a', 'b')")):
        gj.simulate(path(ensemble), key, size=20, steps=2, transport=transport)


def test_a_built_in_model_refuses_an_ensemble_that_corrects_its_messages(key):
    with pytest.raises(TypeError, match=r"only a gj\.Graph"):
        sparse_recovery(alpha=1.0, ensemble=Haar()).sample(key, 50)
