"""Files know the classes of a model by their public names, which stay when code moves."""

import functools

import equinox as eqx

from gamp_jax import channels, denoisers, ensembles, losses, models, penalties, priors
from gamp_jax.engine.rules import Rule
from gamp_jax.ensembles.sides import Diagonal, Full
from gamp_jax.models.graph import Graph


@functools.cache
def public_classes() -> dict[str, type]:
    """Return every class that a saved model may hold, by a name such as `"priors.Gaussian"`.

    These are the Modules that the public modules export, and the four classes of graphs and
    covariances that go by their bare names.
    """
    found: dict[str, type] = {kind.__name__: kind for kind in (Graph, Rule, Diagonal, Full)}
    for module in (channels, denoisers, ensembles, losses, models, penalties, priors):
        for name in module.__all__:
            if isinstance(kind := getattr(module, name), type) and issubclass(kind, eqx.Module):
                found[f"{module.__name__.rpartition('.')[2]}.{name}"] = kind
    return found


def public_name(kind: type) -> str | None:
    """Return the name of a class in `public_classes`, or None if the class is not there."""
    return next((name for name, known in public_classes().items() if known is kind), None)
