"""These figures show the table that `gj.sweep` returns."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, Normalize
from matplotlib.patheffects import AbstractPathEffect, withStroke
from numpy.typing import ArrayLike

from gamp_jax._utils import checks
from gamp_jax.plot import style
from gamp_jax.sweeps.columns import DIVERGED, NOT_RUN, THEORY, UNCERTAINTY

if TYPE_CHECKING:  # xarray is slow to import, and the other figures do not need it.
    from xarray import DataArray, Dataset

_HALO: list[AbstractPathEffect] = [withStroke(linewidth=3.5, foreground="white")]
"""This effect gives a line a white border, so that it shows on any shade of a phase diagram."""


def phase_diagram(
    table: Dataset,
    metric: str | None = None,
    *,
    success: float | None = None,
    x: str | None = None,
    thresholds: Mapping[str, ArrayLike] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw a sweep over two parameters as a plane, shaded by a metric or by the rate of success.

    Each point shows the median of its trials, or the prediction if the sweep has no trials. A point
    with no value is grey, and a red cross marks one at which a trial diverged.

    Args:
        table: the result of `gj.sweep`, or a selection from it. Exactly two axes of its grid must
            have several values.
        metric: the name of the metric to draw. By default it is the first of `"mse"`,
            `"test_error"`, `"sure"` and `"train_loss"` that the results have, or else their first
            metric.
        success: if it is given, each point shows the share of its trials whose metric ends below
            this level, or for `"overlap"` above it. The line along which the theory crosses the
            level is drawn too.
        x: the name of the horizontal axis, by default the first of the two.
        thresholds: more lines to draw, by name. Each is one value of x, or a value of x for each
            value of the other axis, in the table's order.
        ax: the matplotlib axes to draw on, by default the current ones. They are returned.
    """
    ax, given = style.given_or_current_axes(ax), table
    table, measured, theory, metric = _metric_data(table, metric)
    if len(names := varying_axes(table, x)) != 2:
        raise ValueError(
            f"A phase diagram needs two axes, not {names}. Select values of the others."
        )
    if success is not None:
        checks.positive("success", success)
    xs, ys = (_axis_values(table[name]) for name in names)

    def image(values: DataArray) -> np.ndarray:
        return values.squeeze().transpose(*names[::-1]).values

    shown, title, norm = _shading(table, measured, theory, metric, success)
    colours = colormaps["Blues"].with_extremes(bad="0.85")  # Grey has no value.
    mesh = ax.pcolormesh(xs, ys, image(shown), norm=norm, cmap=colours, shading="nearest")
    ax.figure.colorbar(mesh, ax=ax, label=title)
    if success is not None and theory is not None:
        level = np.log(np.maximum(image(theory), 1e-300) / success)
        if np.nanmin(level) < 0 < np.nanmax(level):
            ax.contour(xs, ys, np.tanh(level / 2), [0], colors=style.THEORY).set_path_effects(_HALO)
            has_steps = THEORY + metric + UNCERTAINTY in table
            name = "theory, after as many steps" if has_steps else "theory"
            ax.plot([], [], color=style.THEORY, label=name)
    order = [list(_axis_values(given[names[1]])).index(y) for y in ys]
    limits = {"xlim": ax.get_xlim(), "ylim": ax.get_ylim()}
    for index, (name, places) in enumerate((thresholds or {}).items(), start=1):
        places = checks.real_array(f"The threshold {name}", places)
        places = np.asarray(places.repeat(len(ys)) if places.ndim == 0 else places)
        checks.shape(f"The threshold {name}, one {names[0]} for each {names[1]},", places, ys.shape)
        ax.plot(
            places[order],
            ys,
            "--",
            color=f"C{index}",
            label=style.escaped(name),
            path_effects=_HALO,
        )
    if measured is not None and (failed := image((table["status"] == DIVERGED).sum("trial"))).any():
        columns, rows = np.nonzero(failed.T)
        ax.plot(xs[columns], ys[rows], "x", color=style.FAILED, label=f"{failed.sum()} diverged")
    ax.set(xlabel=style.escaped(names[0]), ylabel=style.escaped(names[1]), **limits)
    for values, set_scale, set_limits in (
        (xs, ax.set_xscale, ax.set_xlim),
        (ys, ax.set_yscale, ax.set_ylim),
    ):
        if _is_geometric(values):
            set_limits(values.min(), values.max())
            set_scale("log")
    if ax.get_legend_handles_labels()[0]:
        ax.legend(**style.LEGEND_ABOVE)
    return ax


def learning_curve(
    table: Dataset, metric: str | None = None, *, x: str | None = None, ax: Axes | None = None
) -> Axes:
    """Draw a metric along one axis of a sweep, with the theory as a line and the trials as points.

    A point is the mean of the trials that did not diverge, with a bar of two standard errors. A red
    cross at the top marks where trials diverged.

    Args:
        table: the result of `gj.sweep`, or a selection from it. Each combination of values on its
            other axes gets a curve in its own colour, and there may be up to ten.
        metric: the name of the metric to draw. By default it is the first of `"mse"`,
            `"test_error"`, `"sure"` and `"train_loss"` that the results have, or else their first
            metric.
        x: the name of the horizontal axis, by default the longest. It may be `"step"` if the sweep
            had `history=True`.
        ax: the matplotlib axes to draw on, by default the current ones. They are returned.
    """
    ax, (table, measured, theory, metric) = (
        style.given_or_current_axes(ax),
        _metric_data(table, metric, x == "step"),
    )
    if not (names := varying_axes(table, x)):
        raise ValueError("A curve needs an axis with at least two values.")
    x = x or max(names, key=lambda name: table.sizes[name])
    others, xs, drawn = [name for name in names if name != x], _axis_values(table[x]), []
    if (count := np.prod([table.sizes[name] for name in others])) > 10:
        raise ValueError(f"That would be {count} curves. Select values of {' or '.join(others)}.")
    for number, index in enumerate(np.ndindex(*(table.sizes[name] for name in others))):
        at, colour = dict(zip(others, index, strict=True)), f"C{number}"
        if others:
            name = ", ".join(_point_label(table[axis], place) for axis, place in at.items())
            ax.plot([], [], color=colour, label=style.escaped(name))
        if theory is not None:
            drawn.append(theory.isel(at).values.ravel())
            ax.plot(xs, drawn[-1], color=colour if others else style.THEORY)
        if measured is not None:
            means, errors = _means_and_errors(_rows_along(measured.isel(at), x))
            ax.errorbar(xs, means, errors, fmt="o", color=colour, markersize=4, linewidth=1)
            drawn.append(means)
    if theory is not None:
        ax.plot([], [], color=style.THEORY, label="theory")
    if measured is not None:
        counts = (table["status"] != NOT_RUN).sum("trial").values
        span = " to ".join(map(str, dict.fromkeys([counts.min(), counts.max()])))
        name = f"mean of {span} trials ± 2 standard errors"
        ax.plot([], [], "o", color="grey" if others else "C0", markersize=4, label=name)
        if (failed := _rows_along(_newly_diverged(table, measured, x), x).sum(axis=1)).any():
            top = {"transform": ax.get_xaxis_transform(), "label": f"{failed.sum()} diverged"}
            places = xs[failed > 0]
            ax.plot(places, np.full(len(places), 0.97), "x", color=style.FAILED, **top)
    style.use_log_scale_if_suited(ax, *drawn)
    scale = {"xscale": "log"} if _is_geometric(xs) else {}
    ax.set(xlabel=style.escaped(x), ylabel=style.metric_label(metric), **scale)
    ax.legend(**style.LEGEND_ABOVE)
    return ax


def varying_axes(table: Dataset, first: str | None = None) -> list[str]:
    """Return the names of the grid's axes that have several values in `table`.

    The axis `first` leads the list, and must be one of those axes. It may also be `"step"`.
    """
    status = table["status" if "status" in table else THEORY + "status"]
    dims = [*map(str, status.dims), *["step"] * (first == "step" and "step" in table.dims)]
    names = [name for name in dims if name != "trial" and table.sizes[name] > 1]
    if first is not None and first not in names:
        raise ValueError(f"There is no axis {first}, only {names}.")
    return sorted(names, key=lambda name: name != first)


def _metric_data(
    table: Dataset, metric: str | None, has_steps: bool = False
) -> tuple[Dataset, DataArray | None, DataArray | None, str]:
    """Return the table with its axes sorted, and a metric's trials, prediction and name.

    The trials or the prediction are None if the table lacks them, and a trial that has not run is
    NaN. Of a history only the last step is kept, unless `has_steps` is set.
    """
    table = table.isel(step=-1) if "step" in table.dims and not has_steps else table
    table = table.sortby([name for name in varying_axes(table) if table[name].dtype.kind in "iuf"])
    names = [
        n for n in map(str, table.data_vars) if not n.endswith(("status", "converged", UNCERTAINTY))
    ]
    metric = style.chosen_metric(metric, dict.fromkeys(name.removeprefix(THEORY) for name in names))
    measured = table[metric].where(table["status"] != NOT_RUN) if metric in table else None
    return table, measured, table.get(THEORY + metric), metric


def _shading(
    table: Dataset,
    measured: DataArray | None,
    theory: DataArray | None,
    metric: str,
    success: float | None,
) -> tuple[DataArray, str, Normalize]:
    """Return a phase diagram's value at each point, and the title and scale of its colour bar.

    `measured` and `theory` are the metric's trials and its prediction, from `_metric_data`.
    """
    if success is not None and measured is not None:
        side = "above" if metric == "overlap" else "below"
        successes = measured > success if side == "above" else measured < success
        counts = (table["status"] != NOT_RUN).sum("trial")
        shares = successes.sum("trial") / counts.where(counts > 0)
        title = style.escaped(f"share of trials with {metric} {side} {success:g}")
        return shares, title, Normalize(0, 1)
    shown = theory if measured is None else _median(measured, table)
    assert shown is not None  # The metric was chosen from those of the trials and the theory.
    title = style.metric_label(metric) + ("" if measured is None else ", median of trials")
    finite = shown.values[np.isfinite(shown.values)]
    return shown, title, LogNorm() if style.spans_decades(finite) else Normalize()


def _axis_values(axis: DataArray) -> np.ndarray:
    """Return the values along an axis of the grid, with any text escaped for matplotlib."""
    values = axis.values
    return np.array(list(map(style.escaped, values))) if values.dtype.kind in "UO" else values


def _point_label(axis: DataArray, place: int) -> str:
    """Return a label such as `rho = 0.1` for the value at index `place` of an axis."""
    value = axis.values[place]
    return f"{axis.name} = {value:.4}" if axis.dtype.kind == "f" else f"{axis.name} = {value}"


def _rows_along(values: DataArray, x: str) -> np.ndarray:
    """Return the values as a matrix, with one row for each value of the axis `x`."""
    return values.transpose(x, ...).values.reshape(values.sizes[x], -1)


def _means_and_errors(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean of each row's finite values, and error bars of two standard errors.

    If the means suit a logarithmic axis, the bars reach mean·exp(±error/mean) and so stay positive.
    Their lengths below and above the means then come as two rows.
    """
    trials = np.ma.masked_invalid(rows)
    means = trials.mean(axis=1).filled(np.nan)
    errors = (2 * trials.std(axis=1) / np.ma.sqrt(trials.count(axis=1) - 1)).filled(0)
    if style.spans_decades(means[np.isfinite(means)]):  # Factors, on a log axis.
        errors = np.abs(means * np.expm1(np.outer([-1, 1], errors / means)))
    return means, errors


def _newly_diverged(table: Dataset, measured: DataArray, x: str) -> DataArray:
    """Return a mask of the trials that diverged, which counts each trial once along the axis `x`.

    If `x` is `"step"`, the mask is true only at the first step at which `measured` is NaN.
    """
    diverged = table["status"] == DIVERGED
    return diverged & (measured.isnull().cumsum("step") == 1) if x == "step" else diverged


def _median(measured: DataArray, table: Dataset) -> DataArray:
    """Return the median over the trials at each point, or NaN at a point with no trials yet.

    A trial that diverged counts as infinite.
    """
    values = measured.where(table["status"] != DIVERGED, np.inf).transpose(..., "trial")
    medians = np.ma.median(np.ma.masked_where(np.isnan(values), values), axis=-1).filled(np.nan)
    return values.isel(trial=0, drop=True).copy(data=medians)


def _is_geometric(values: np.ndarray) -> bool:
    """Return whether the values span decades in roughly equal ratios, and so suit a log axis."""
    if values.dtype.kind not in "iuf" or len(values) < 3 or not style.spans_decades(values):
        return False
    return bool(np.ptp(np.diff(np.log(values))) < 0.7 * np.abs(np.diff(np.log(values))).mean())
