"""A walk through the operations of a traced program."""

from collections.abc import Iterator

from jax.extend import core


def all_equations(jaxpr: core.Jaxpr) -> Iterator[core.JaxprEqn]:
    """Yield each equation of `jaxpr`, followed by those inside its loops, branches and calls."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in core.jaxprs_in_params(equation.params):
            yield from all_equations(inner)
