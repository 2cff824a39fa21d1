"""The explicit transport: products with stored matrices."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from gamp_jax.engine.draws import Draws
from gamp_jax.engine.instance import Instance, draw_instance
from gamp_jax.engine.matrix import AbstractMatrix, Dense
from gamp_jax.engine.network import Network
from gamp_jax.engine.transports.base import AbstractTransport
from gamp_jax.engine.vertex import Edge, reverse
from gamp_jax.numerics import contract


class Link(eqx.Module):
    """The matrix of an edge is `scale` times `matrix`, and has entries of variance `variance`."""

    matrix: AbstractMatrix
    variance: Array
    scale: ArrayLike = 1.0


class Explicit(AbstractTransport):
    links: dict[Edge, Link]
    gains: dict[Edge, Array]

    def __init__(self, links: dict[Edge, Link]) -> None:
        self.links, self.gains = links, {}
        for edge, link in links.items():
            self.gains[reverse(edge)] = link.variance * link.matrix.shape[0]
            self.gains[edge] = link.variance * link.matrix.shape[1]

    def multiply(self, edge: Edge, message: Array) -> Array:
        if edge in self.links:
            link = self.links[edge]
            return link.scale * link.matrix.times(message)
        link = self.links[reverse(edge)]
        return link.scale * link.matrix.transpose_times(message)

    def send(self, memory: None, edge: Edge, message: Array, echo: Array) -> tuple[Array, None]:
        return self.multiply(edge, message) - echo, None


def draw_stored(network: Network, draws: Draws, size: float) -> tuple[Explicit, Instance]:
    """Draw every matrix in full, and an instance with them."""
    links = {}
    for (source, target), ensemble in network.ensembles.items():
        variance = jnp.asarray(ensemble.variance / size, draws.dtype)
        shape = (draws.counts[target], draws.counts[source])
        values = jax.random.normal(draws.key(), shape, draws.dtype)
        if source == target:
            values = (
                jnp.triu(values, 1) + jnp.triu(values, 1).T + jnp.diag(2**0.5 * jnp.diag(values))
            )
        links[source, target] = Link(Dense(jnp.sqrt(variance) * values), variance)
    noise = Explicit(links)
    instance = draw_instance(network, draws, lambda edge, truth, _: noise.multiply(edge, truth))
    for edge, ensemble in network.ensembles.items():
        if ensemble.spike is not None:
            right, left = (instance.truth[vertex] for vertex in edge)
            spike = ensemble.spike / size * contract(left, right.T, left.ndim - 1)
            link = links[edge]
            links = links | {edge: Link(Dense(link.matrix.to_array() + spike), link.variance)}
    return Explicit(links), instance
