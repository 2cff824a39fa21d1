"""These functions draw all of a problem but its matrices: truths, side data and the start."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from gamp_jax._utils import checks
from gamp_jax._utils.numerics import cast, complex_of
from gamp_jax.engine.draws import Draws
from gamp_jax.engine.network import Network
from gamp_jax.engine.vertex import Edge, Rows, Vertex


class Instance(eqx.Module):
    """An `Instance` holds one draw of everything in a problem but its matrices."""

    rows: dict[Vertex, Rows]
    """Each vertex has these rows, with their weights."""
    data: dict[Vertex, PyTree]
    """The rules of a vertex read this side data, which includes the observations."""
    truth: dict[Vertex, Array]
    """The teacher drew these values. Only metrics, records and spikes read them."""


def draw_instance(
    network: Network,
    draws: Draws,
    multiply: Callable[[Edge, Array, dict[Vertex, Rows]], Array],
    rows: dict[Vertex, Rows] | None = None,
) -> Instance:
    """Draw the side data, take the teacher's steps in order, and return the instance.

    `multiply(edge, truth, rows)` returns the edge's matrix times the truth at its source, given the
    rows of all vertices. The argument `rows` holds any weights that vertices have already.
    """
    rows = draws.rows() | (rows or {})
    data, truth = draw_data(network, draws), {}
    for teacher_step in network.teacher:
        vertex, parent = teacher_step.vertex, teacher_step.parent
        incoming = []
        if parent is not None:
            incoming = [multiply((parent, vertex), rows[parent].masked(truth[parent]), rows)]
        weighted = (
            draws.weighted and network.is_rowwise(vertex) and vertex not in network.replicated
        )
        normals = (draws.noise if incoming else draws.normals)(
            vertex, network.normals(teacher_step)
        )
        truth[vertex], weights = teacher_step.law.draw(normals, *incoming, weighted)
        if teacher_step.observed:
            data[vertex] = truth[vertex]
        if weights is not None:
            rows[vertex] = rows[vertex].reweighted(weights)
    return Instance(rows, data, truth)


def draw_data(network: Network, draws: Draws) -> dict[Vertex, PyTree]:
    """Return the side data of each vertex, after drawing any that is given as a function.

    An array with the wrong number of rows raises a `ValueError` that names the vertex.
    """
    data = {}
    for vertex, source in network.data.items():
        count = draws.counts[vertex]
        data[vertex] = cast(source(draws.key(), count) if callable(source) else source, draws.dtype)
        for leaf in jax.tree.leaves(data[vertex]):
            if jnp.ndim(leaf) > 0:
                checks.shape(f"The data of vertex {vertex!r}", leaf, (count, *leaf.shape[1:]))
    return data


def draw_start(network: Network, draws: Draws) -> dict[Edge, Array]:
    """Return the first variable x⁰ of every edge, as `network.start` describes it.

    A start of the wrong shape raises a `ValueError` that names the edge.
    """
    start = {}
    for edge in network.edges:
        source, count = network.start.get(edge, 0.0), draws.counts[edge[1]]
        shape = (count, *network.row_shape(edge))
        if source is None:
            source = draws.normals(edge[1], network.column_count(edge)).T.reshape(shape)
        elif callable(source):
            source = source(draws.key(), count)
        value = jnp.asarray(source, complex_of(draws.dtype) if network.is_complex else draws.dtype)
        start[edge] = jnp.broadcast_to(value, shape) if value.ndim == 0 else value
        checks.shape(f"The start of edge {edge}", start[edge], shape)
    return start
