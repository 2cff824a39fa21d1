"""Figures of a sweep's table."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, Normalize
from matplotlib.patheffects import withStroke

from gamp_jax._utils import checks
from gamp_jax.plot import style
from gamp_jax.sweeps.columns import DIVERGED, NOT_RUN, THEORY, UNCERTAINTY

_HALO: list[Any] = [withStroke(linewidth=3.5, foreground="white")]


def phase_diagram(
    table: Any,
    metric: str | None = None,
    *,
    success: float | None = None,
    x: str | None = None,
    thresholds: Mapping[str, Any] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Two axes of a sweep: each point's median metric, or its share of successes.

    Args:
        success: a trial succeeds if its metric ends below this, or `overlap` above. The line along
            which the theory crosses that level is drawn too.
        x: the horizontal axis, by default the first.
        thresholds: by name, more lines: the value of x at each value of the other axis.
    """
    ax, given = style.axes(ax), table
    table, measured, theory, metric = _series(table, metric)
    if len(names := axes_of(table, x)) != 2:
        raise ValueError(
            f"A phase diagram needs two axes, not {names}. Select values of the others."
        )
    if success is not None:
        checks.positive("success", success)
    xs, ys = (_places(table[name]) for name in names)

    def image(values: Any) -> np.ndarray:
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
    order = [list(_places(given[names[1]])).index(y) for y in ys]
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
            label=style.literal(name),
            path_effects=_HALO,
        )
    if measured is not None and (failed := image((table["status"] == DIVERGED).sum("trial"))).any():
        columns, rows = np.nonzero(failed.T)
        ax.plot(xs[columns], ys[rows], "x", color=style.FAILED, label=f"{failed.sum()} diverged")
    ax.set(xlabel=style.literal(names[0]), ylabel=style.literal(names[1]), **limits)
    for values, set_scale, set_limits in (
        (xs, ax.set_xscale, ax.set_xlim),
        (ys, ax.set_yscale, ax.set_ylim),
    ):
        if _is_geometric(values):
            set_limits(values.min(), values.max())
            set_scale("log")
    if ax.get_legend_handles_labels()[0]:
        ax.legend(**style.ABOVE)
    return ax


def learning_curve(
    table: Any, metric: str | None = None, *, x: str | None = None, ax: Axes | None = None
) -> Axes:
    """A metric along one axis of a sweep: the theory as a line, and the trials as points.

    Points are means, with two standard errors, of the trials that did not diverge. Each value of
    the other axes gets a colour. `x` is by default the longest axis, and may be `"step"`.
    """
    ax, (table, measured, theory, metric) = style.axes(ax), _series(table, metric, x == "step")
    if not (names := axes_of(table, x)):
        raise ValueError("A curve needs an axis with at least two values.")
    x = x or max(names, key=lambda name: table.sizes[name])
    others, xs, drawn = [name for name in names if name != x], _places(table[x]), []
    if (count := np.prod([table.sizes[name] for name in others])) > 10:
        raise ValueError(f"That would be {count} curves. Select values of {' or '.join(others)}.")
    for number, index in enumerate(np.ndindex(*(table.sizes[name] for name in others))):
        at, colour = dict(zip(others, index, strict=True)), f"C{number}"
        if others:
            name = ", ".join(_setting(table[axis], place) for axis, place in at.items())
            ax.plot([], [], color=colour, label=style.literal(name))
        if theory is not None:
            drawn.append(theory.isel(at).values.ravel())
            ax.plot(xs, drawn[-1], color=colour if others else style.THEORY)
        if measured is not None:
            means, errors = _means_and_errors(_along(measured.isel(at), x))
            ax.errorbar(xs, means, errors, fmt="o", color=colour, markersize=4, linewidth=1)
            drawn.append(means)
    if theory is not None:
        ax.plot([], [], color=style.THEORY, label="theory")
    if measured is not None:
        counts = (table["status"] != NOT_RUN).sum("trial").values
        span = " to ".join(map(str, dict.fromkeys([counts.min(), counts.max()])))
        name = f"mean of {span} trials ± 2 standard errors"
        ax.plot([], [], "o", color="grey" if others else "C0", markersize=4, label=name)
        if (failed := _along(_newly_diverged(table, measured, x), x).sum(axis=1)).any():
            top = {"transform": ax.get_xaxis_transform(), "label": f"{failed.sum()} diverged"}
            places = xs[failed > 0]
            ax.plot(places, np.full(len(places), 0.97), "x", color=style.FAILED, **top)
    style.fit_scale(ax, *drawn)
    scale = {"xscale": "log"} if _is_geometric(xs) else {}
    ax.set(xlabel=style.literal(x), ylabel=style.label(metric), **scale)
    ax.legend(**style.ABOVE)
    return ax


def axes_of(table: Any, first: str | None = None) -> list[str]:
    """Those of the grid that still have several values."""
    status = table["status" if "status" in table else THEORY + "status"]
    dims = [*status.dims, *["step"] * (first == "step" and "step" in table.dims)]
    names = [name for name in dims if name != "trial" and table.sizes[name] > 1]
    if first is not None and first not in names:
        raise ValueError(f"There is no axis {first}, only {names}.")
    return sorted(names, key=lambda name: name != first)


def _series(table: Any, metric: str | None, has_steps: bool = False) -> tuple[Any, Any, Any, str]:
    """The table with sorted axes, a metric's trials and its theory (or None), and its name."""
    table = table.isel(step=-1) if "step" in table.dims and not has_steps else table
    table = table.sortby([name for name in axes_of(table) if table[name].dtype.kind in "iuf"])
    names = [n for n in table.data_vars if not n.endswith(("status", "converged", UNCERTAINTY))]
    metric = style.chosen(metric, dict.fromkeys(name.removeprefix(THEORY) for name in names))
    measured = table[metric].where(table["status"] != NOT_RUN) if metric in table else None
    return table, measured, table.get(THEORY + metric), metric


def _shading(
    table: Any, measured: Any, theory: Any, metric: str, success: float | None
) -> tuple[Any, str, Normalize]:
    """What a phase diagram shows at each point, its title and its scale."""
    if success is not None and measured is not None:
        side = "above" if metric == "overlap" else "below"
        successes = measured > success if side == "above" else measured < success
        counts = (table["status"] != NOT_RUN).sum("trial")
        shares = successes.sum("trial") / counts.where(counts > 0)
        title = style.literal(f"share of trials with {metric} {side} {success:g}")
        return shares, title, Normalize(0, 1)
    shown = theory if measured is None else _median(measured, table)
    title = style.label(metric) + ("" if measured is None else ", median of trials")
    finite = shown.values[np.isfinite(shown.values)]
    return shown, title, LogNorm() if style.spans_decades(finite) else Normalize()


def _places(axis: Any) -> np.ndarray:
    """Return the values along an axis. Names become the labels of its ticks."""
    values = axis.values
    return np.array(list(map(style.literal, values))) if values.dtype.kind in "UO" else values


def _setting(axis: Any, place: int) -> str:
    value = axis.values[place]
    return f"{axis.name} = {value:.4}" if axis.dtype.kind == "f" else f"{axis.name} = {value}"


def _along(values: Any, x: str) -> np.ndarray:
    """One row for each value of the axis `x`."""
    return values.transpose(x, ...).values.reshape(values.sizes[x], -1)


def _means_and_errors(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of each row's finite values. The errors are two standard errors."""
    trials = np.ma.masked_invalid(rows)
    means = trials.mean(axis=1).filled(np.nan)
    errors = (2 * trials.std(axis=1) / np.ma.sqrt(trials.count(axis=1) - 1)).filled(0)
    if style.spans_decades(means[np.isfinite(means)]):  # Factors, on a log axis.
        errors = np.abs(means * np.expm1(np.outer([-1, 1], errors / means)))
    return means, errors


def _newly_diverged(table: Any, measured: Any, x: str) -> Any:
    diverged = table["status"] == DIVERGED
    return diverged & (measured.isnull().cumsum("step") == 1) if x == "step" else diverged


def _median(measured: Any, table: Any) -> Any:
    """A diverged trial counts as the worst, and a point with no trials yet is left blank."""
    values = measured.where(table["status"] != DIVERGED, np.inf).transpose(..., "trial")
    medians = np.ma.median(np.ma.masked_where(np.isnan(values), values), axis=-1).filled(np.nan)
    return values.isel(trial=0, drop=True).copy(data=medians)


def _is_geometric(values: np.ndarray) -> bool:
    if values.dtype.kind not in "iuf" or len(values) < 3 or not style.spans_decades(values):
        return False
    return bool(np.ptp(np.diff(np.log(values))) < 0.7 * np.abs(np.diff(np.log(values))).mean())
