"""`graph` draws the vertices and the matrices of a model."""

from __future__ import annotations

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Circle

from gamp_jax._utils import checks
from gamp_jax.models.base import AbstractModel
from gamp_jax.models.glm import OUTPUT
from gamp_jax.plot import style

_CENTRED: dict[str, Any] = {"ha": "center", "va": "center", "parse_math": False, "clip_on": False}
"""These arguments of `Axes.text` centre a name on its point, and read no formula in it."""
_NOTE: dict[str, Any] = _CENTRED | {
    "fontsize": 8,
    "bbox": {"facecolor": "white", "edgecolor": "none", "pad": 1},
}
"""These arguments give small text on a white ground, which hides any line behind it."""


def graph(model: AbstractModel, *, ax: Axes | None = None) -> Axes:
    """Draw a model's graph, with a circle for each vertex and a line for each random matrix.

    Observed vertices are shaded. Each vertex is labelled with its dimension, if the model states
    one. A matrix is labelled if it has a spike, or an ensemble other than independent entries.

    Args:
        model: any model, or a `gj.Graph`.
        ax: the matplotlib axes to draw on, by default the current ones. They are returned.
    """
    checks.instance("model", model, AbstractModel, "a model or a Graph")
    ax, network = style.given_or_current_axes(ax), model.outline()
    vertices = list(network.vertices)
    order = {vertex: index for index, vertex in enumerate(vertices)}
    is_chain = all(abs(order[v] - order[w]) <= 1 for v, w in network.matrices)
    # Points are complex numbers. A chain lies on a line, and any other graph on a ring.
    turns = np.exp(1j * (np.pi / 2 - 2 * np.pi * np.arange(len(vertices)) / len(vertices)))
    places = np.arange(len(vertices)) + 0j if is_chain else turns / abs(turns[1] - turns[0])
    place, outward = (
        dict(zip(vertices, x, strict=True))
        for x in (places, np.full(len(places), 1j) if is_chain else turns)
    )
    try:
        sizes = {v: f"{float(np.asarray(n)):.3g} × size" for v, n in model.sizes().items()}
    except ValueError:  # It has no teacher, and the data will set the sizes.
        sizes = {}
    for (v, w), matrix in network.matrices.items():
        middle = (place[v] + place[w]) / 2
        if v == w:
            centre, middle = (place[v] + reach * outward[v] for reach in (0.32, 0.6))
            ax.add_patch(Circle((centre.real, centre.imag), 0.18, fill=False, color=style.THEORY))
        else:
            ends = [place[v], place[w]]
            ax.plot(np.real(ends), np.imag(ends), color=style.THEORY, linewidth=1, zorder=1)
        kind = type(matrix.ensemble).__name__.lower()
        notes = [kind] * (kind != "independent") + ["spiked"] * (matrix.spike is not None)
        ax.text(middle.real, middle.imag, "\n".join(notes), **_NOTE)
    observed = {step.vertex for step in network.teacher if step.observed} | set(network.data)
    for vertex, point in place.items():
        colour = "0.8" if vertex in observed or vertex == OUTPUT else "white"
        ax.add_patch(
            Circle(
                (point.real, point.imag), 0.27, facecolor=colour, edgecolor=style.THEORY, zorder=2
            )
        )
        ax.text(point.real, point.imag, str(vertex), fontsize=9, **_CENTRED)
        # Away from the edges: below a chain, and outside a ring and any loop.
        reach = 0.4 + 0.4 * ((vertex, vertex) in network.matrices)
        aside = (
            point - 0.38j
            if is_chain
            else point + (reach + 0.35 * abs(outward[vertex].real)) * outward[vertex]
        )
        ax.text(aside.real, aside.imag, sizes.get(vertex, ""), **_NOTE)
    margin, height = (0.35, 0.7) if is_chain else (1.2, 0.9)
    ax.set(
        aspect="equal",
        xlim=(places.real.min() - margin, places.real.max() + margin),
        ylim=(places.imag.min() - height, places.imag.max() + height),
    )
    ax.set_axis_off()
    return ax
