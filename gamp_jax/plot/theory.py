"""Figures of fixed points."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from jaxtyping import ArrayLike
from matplotlib.axes import Axes

from gamp_jax import checks
from gamp_jax.plot import style
from gamp_jax.theory.fixed_points import fixed_point


def fixed_points(
    build: Callable[[Any], Any],
    values: ArrayLike,
    thresholds: Mapping[str, ArrayLike] | None = None,
    metric: str | None = None,
    *,
    ax: Axes | None = None,
) -> Axes:
    """Where `build(value)` ends from either start, with a line at each named threshold."""
    ax, places = style.axes(ax), np.asarray(checks.vector("values", values))
    for start, name, dashes in (("uninformed", "AMP", "-"), ("informed", "from the truth", ":")):
        found = [fixed_point(build(float(x)), start=start).metrics for x in places]  # pyright: ignore[reportArgumentType]
        metric = style.chosen(metric, found[0])
        ax.plot(places, [f[metric] for f in found], dashes, color=style.THEORY, label=name)
    for index, (name, value) in enumerate((thresholds or {}).items(), start=1):
        place = float(np.asarray(value))
        ax.axvline(place, color=f"C{index}", linestyle="--", label=f"{name} threshold, {place:.4g}")
    ax.set_ylabel(style.label(str(metric)))
    ax.legend(frameon=False)
    return ax
