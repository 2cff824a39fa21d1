"""Figures of fixed points."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from jaxtyping import ArrayLike
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.ticker import MaxNLocator

from gamp_jax._utils import checks
from gamp_jax.models.base import AbstractModel
from gamp_jax.plot import style
from gamp_jax.theory.curves import block_errors, landscape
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
    drawn, restless = [], []
    # Points and not lines, which would draw a jump as a slope.
    for start, name, marker, fill in (
        ("uninformed", "AMP", ".", "full"),
        ("informed", "from the truth", "o", "none"),
    ):
        found = [fixed_point(build(float(x)), start=start) for x in places]  # pyright: ignore[reportArgumentType]
        metric = style.chosen(metric, found[0].metrics)
        ends = np.array([point.metrics[metric] for point in found])
        rests = np.array([point.converged for point in found])
        drawn += list(ends[np.isfinite(ends)])
        restless += zip(places[~rests], ends[~rests], strict=True)
        look = {"color": style.THEORY, "markersize": 4, "fillstyle": fill, "label": name}
        ax.plot(places, np.where(rests, ends, np.nan), marker, **look)
    if restless:
        ax.plot(*np.transpose(restless), "x", color="red", markersize=4, label="not converged")
    for index, (name, value) in enumerate((thresholds or {}).items(), start=1):
        place = float(np.asarray(value))
        ax.axvline(
            place,
            color=f"C{index}",
            linestyle="--",
            label=style.literal(f"{name} threshold, {place:.4g}"),
        )
    heights = np.array(drawn)
    # Exact recovery has no place on a log axis.
    if drawn and heights.min() > 1e-8 * heights.max():
        style.fit_scale(ax, heights)
    ax.set(xlabel=next(iter(inspect.signature(build).parameters)), ylabel=style.label(str(metric)))
    ax.legend(**style.ABOVE)
    return ax


def free_energy(model: AbstractModel, *, ax: Axes | None = None) -> Axes:
    """The free energy against the error. AMP descends from the right, to the nearest minimum."""
    ax, (errors, energies) = style.axes(ax), landscape(model)
    ends = []
    for start, name, marker in (
        ("uninformed", "AMP ends here", "o"),
        ("informed", "from the truth", "+"),
    ):
        error = np.clip(fixed_point(model, start=start).metrics["mse"], errors[0], errors[-1])  # pyright: ignore[reportArgumentType]
        ax.plot(error, np.interp(error, errors, energies), marker, markersize=9, label=name)
        ends.append(error)
    # Below its last minimum the curve only climbs.
    is_shown = errors >= min(ends) / 10
    ax.plot(errors[is_shown], energies[is_shown], color=style.THEORY, label="free energy", zorder=1)
    ax.set_xscale("log" if errors[-1] > 30 * min(ends) else "linear")
    ax.set(xlabel=style.label("mse"), ylabel="free energy (nats per unknown)")
    ax.legend(frameon=False)
    return ax


def wave(model: AbstractModel, steps: int, *, curves: int = 8, ax: Axes | None = None) -> Axes:
    """The predicted error in each block of a spatially coupled model, at evenly spaced steps."""
    ax, errors = style.axes(ax), block_errors(model, steps)
    shown = np.unique(np.linspace(0, steps - 1, checks.count("curves", curves)).round().astype(int))
    colours = ScalarMappable(Normalize(1, steps), "viridis")
    for step in shown:
        ax.plot(
            np.arange(1, errors.shape[1] + 1), errors[step], ".-", color=colours.to_rgba(step + 1)
        )
    ax.figure.colorbar(colours, ax=ax, label="step")
    ax.set(xlabel="block of the signal", ylabel=style.label("mse"))
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    return ax
