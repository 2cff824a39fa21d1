"""These figures show the theory alone: fixed points, free energies and decoding waves."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping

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
from gamp_jax.theory.fixed_points import Origin, fixed_point

_STARTS: tuple[Origin, Origin] = "uninformed", "informed"
"""State evolution starts where AMP does, and from the truth."""


def fixed_points(
    build: Callable[[float], AbstractModel],
    values: ArrayLike,
    thresholds: Mapping[str, ArrayLike] | None = None,
    metric: str | None = None,
    *,
    ax: Axes | None = None,
) -> Axes:
    """Draw a metric at the fixed points of state evolution, against one parameter of a model.

    Dots show the fixed point that AMP reaches from an uninformed start, and circles the one reached
    from the truth. They differ in a hard phase. A red cross marks a search that did not converge.

    Args:
        build: a function from the parameter's value to a model. The name of its argument labels the
            horizontal axis.
        values: the values of the parameter at which to find the fixed points.
        thresholds: values of the parameter, by name, at each of which a vertical line is drawn.
        metric: the name of the metric to draw. By default it is the first of `"mse"`,
            `"test_error"`, `"sure"` and `"train_loss"` that the results have, or else their first
            metric.
        ax: the matplotlib axes to draw on, by default the current ones. They are returned.
    """
    ax, places = style.given_or_current_axes(ax), np.asarray(checks.vector("values", values))
    drawn, unconverged = [], []
    # Points and not lines, which would draw a jump as a slope.
    looks = ("AMP", ".", "full"), ("from the truth", "o", "none")
    for start, (name, marker, fill) in zip(_STARTS, looks, strict=True):
        found = [fixed_point(build(float(x)), start=start) for x in places]
        metric = style.chosen_metric(metric, found[0].metrics)
        ends = np.array([point.metrics[metric] for point in found])
        is_converged = np.array([point.converged for point in found])
        drawn += list(ends[np.isfinite(ends)])
        unconverged += zip(places[~is_converged], ends[~is_converged], strict=True)
        look = {"color": style.THEORY, "markersize": 4, "fillstyle": fill, "label": name}
        ax.plot(places, np.where(is_converged, ends, np.nan), marker, **look)
    if unconverged:
        look = {"color": style.FAILED, "markersize": 4, "label": "not converged"}
        ax.plot(*np.transpose(unconverged), "x", **look)
    for index, (name, value) in enumerate((thresholds or {}).items(), start=1):
        place = float(np.asarray(value))
        ax.axvline(
            place,
            color=f"C{index}",
            linestyle="--",
            label=style.escaped(f"{name} threshold, {place:.4g}"),
        )
    heights = np.array(drawn)
    # Exact recovery has no place on a log axis.
    if drawn and heights.min() > 1e-8 * heights.max():
        style.use_log_scale_if_suited(ax, heights)
    ax.set(
        xlabel=next(iter(inspect.signature(build).parameters)),
        ylabel=style.metric_label(str(metric)),
    )
    ax.legend(**style.LEGEND_ABOVE)
    return ax


def free_energy(model: AbstractModel, *, ax: Axes | None = None) -> Axes:
    """Draw the free energy against the mean squared error, and mark the two fixed points.

    AMP descends from the right to the nearest minimum. The other mark is where state evolution ends
    if it starts from the truth.

    Args:
        model: a Bayes-optimal model with one unknown error: a GLM with no variance profile, or a
            spike.
        ax: the matplotlib axes to draw on, by default the current ones. They are returned.
    """
    ax, (errors, energies) = style.given_or_current_axes(ax), landscape(model)
    ends = []
    looks = ("AMP ends here", "o"), ("from the truth", "+")
    for start, (name, marker) in zip(_STARTS, looks, strict=True):
        error = np.clip(fixed_point(model, start=start).metrics["mse"], errors[0], errors[-1])
        ax.plot(error, np.interp(error, errors, energies), marker, markersize=9, label=name)
        ends.append(error)
    # Below its last minimum the curve only climbs.
    is_shown = errors >= min(ends) / 10
    ax.plot(errors[is_shown], energies[is_shown], color=style.THEORY, label="free energy", zorder=1)
    ax.set_xscale("log" if errors[-1] > 30 * min(ends) else "linear")
    ax.set(xlabel=style.metric_label("mse"), ylabel="free energy (nats per unknown)")
    ax.legend(frameon=False)
    return ax


def wave(model: AbstractModel, steps: int, *, curves: int = 8, ax: Axes | None = None) -> Axes:
    """Draw the predicted error in each block of a spatially coupled model, at evenly spaced steps.

    Args:
        model: a Bayes-optimal model whose matrix has blocks, as with `ensembles.band`.
        steps: the number of steps of state evolution to take.
        curves: the most steps to draw, each as one curve in the colour of its step.
        ax: the matplotlib axes to draw on, by default the current ones. They are returned.
    """
    ax, errors = style.given_or_current_axes(ax), block_errors(model, steps)
    shown = np.unique(np.linspace(0, steps - 1, checks.count("curves", curves)).round().astype(int))
    colours = ScalarMappable(Normalize(1, steps), "viridis")
    for step in shown:
        ax.plot(
            np.arange(1, errors.shape[1] + 1), errors[step], ".-", color=colours.to_rgba(step + 1)
        )
    ax.figure.colorbar(colours, ax=ax, label="step")
    ax.set(xlabel="block of the signal", ylabel=style.metric_label("mse"))
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    return ax
