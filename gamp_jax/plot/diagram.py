"""The graph of a model."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Circle

from gamp_jax._utils import checks
from gamp_jax.models.base import AbstractModel
from gamp_jax.models.glm import OUTPUT
from gamp_jax.plot import style

_TEXT: Any = {"ha": "center", "va": "center", "parse_math": False, "clip_on": False}
_NOTE: Any = _TEXT | {"fontsize": 8, "bbox": {"facecolor": "white", "edgecolor": "none", "pad": 1}}


def graph(model: AbstractModel, *, ax: Axes | None = None) -> Axes:
    """A vertex for each variable, shaded if it is observed, and a line for each random matrix."""
    checks.instance("model", model, AbstractModel, "a model or a Graph")
    ax, network = style.axes(ax), model.outline()
    vertices = list(network.vertices)
    order = {vertex: index for index, vertex in enumerate(vertices)}
    is_chain = all(abs(order[v] - order[w]) <= 1 for v, w in network.matrices)
    turns = np.exp(1j * (np.pi / 2 - 2 * np.pi * np.arange(len(vertices)) / len(vertices)))
    places = np.arange(len(vertices)) + 0j if is_chain else turns / abs(turns[1] - turns[0])
    place, outward = (
        dict(zip(vertices, x, strict=True))
        for x in (places, np.full(len(places), 1j) if is_chain else turns)
    )
    try:
        sizes = {vertex: f"{float(size):.3g} × size" for vertex, size in model.sizes().items()}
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
    observed = {
        teacher_step.vertex for teacher_step in network.teacher if teacher_step.observed
    } | set(network.data)
    for vertex, point in place.items():
        colour = "0.8" if vertex in observed or vertex == OUTPUT else "white"
        ax.add_patch(
            Circle(
                (point.real, point.imag), 0.27, facecolor=colour, edgecolor=style.THEORY, zorder=2
            )
        )
        ax.text(point.real, point.imag, str(vertex), fontsize=9, **_TEXT)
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
