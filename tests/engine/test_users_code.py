"""Where the engine meets a user's code, it checks shapes and traces that code sparingly."""

import re

import chex
import jax.numpy as jnp
import numpy as np
import pytest

import gamp_jax as gj
from tests.helpers import counting_compilations

pytestmark = pytest.mark.quick
LOOP = ("a", "a")


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"rules": {LOOP: lambda at: at.x["a"][:3]}}, "The message of edge ('a', 'a')"),
        ({"start": lambda key, rows: jnp.ones(3)}, "The start of edge ('a', 'a')"),
        ({"data": {"a": lambda key, rows: jnp.ones(3)}}, "The data of vertex 'a'"),
    ],
)
def test_a_wrong_shape_is_named(key, parts, message):
    graph = gj.Graph(**{"sizes": {"a": 1.0}, "rules": {LOOP: lambda at: at.x["a"]}} | parts)
    with pytest.raises(ValueError, match=re.escape(f"{message} must have shape (20,), not (3,)")):
        gj.simulate(graph, key, size=20, steps=2)


def test_a_repeat_call_with_other_values_traces_a_rule_only_to_check_it(key):
    """A rule has two kinds of call, one within the Onsager derivative and one outside it."""

    def last_variance(scale):
        chex.clear_trace_counter()
        rule = chex.assert_max_traces(lambda at: scale * jnp.tanh(at.x["a"]), n=2)
        graph = gj.Graph({"a": 1.0}, {LOOP: rule}, 1.0)
        return np.asarray(gj.simulate(graph, key, size=200, steps=30).covariance[LOOP])[0, -1, -1]

    first = last_variance(2.0)
    with counting_compilations() as compilations:
        assert last_variance(3.0) > 2 * first
    assert not compilations
