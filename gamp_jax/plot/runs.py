"""These figures show single runs and simulations: their metrics, estimates and fields."""

from __future__ import annotations

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from scipy.special import ndtri

from gamp_jax._utils import checks
from gamp_jax.models.base import Problem
from gamp_jax.models.graph import Graph
from gamp_jax.plot import style
from gamp_jax.run.results import Prediction, Simulation, Solution
from gamp_jax.solvers.stepping import init
from gamp_jax.solvers.stepping import step as take_step


def trajectory(
    runs: Simulation | Solution | None = None,
    theory: Prediction | None = None,
    metric: str | None = None,
    *,
    ax: Axes | None = None,
) -> Axes:
    """Draw a metric at each step, for measured runs beside their state evolution.

    Points show the median of the trials, and a band their middle 80%. A trial that diverged is
    drawn by itself, and ends in a red cross. The prediction is a line, with a band of two standard
    errors on either side.

    Args:
        runs: the result of `gj.simulate` or `gj.solve`. Leave it out to draw only the theory.
        theory: the result of `gj.state_evolution`. Leave it out to draw only the runs.
        metric: the name of the metric to draw. By default it is the first of `"mse"`,
            `"test_error"`, `"sure"` and `"train_loss"` that the results have, or else their first
            metric.
        ax: the matplotlib axes to draw on, by default the current ones. They are returned.
    """
    if (first := runs or theory) is None:
        raise TypeError("Give runs, theory or both.")
    ax, metric, drawn = (
        style.given_or_current_axes(ax),
        style.chosen_metric(metric, first.metrics),
        [],
    )
    if theory is not None:
        mean, error = (np.asarray(x.metrics[metric]) for x in (theory, theory.standard_error))
        steps = np.arange(1, len(mean) + 1)
        ax.fill_between(
            steps, mean - 2 * error, mean + 2 * error, color=style.THEORY, alpha=0.2, lw=0
        )
        ax.plot(steps, mean, color=style.THEORY, label="state evolution")
        drawn.append(mean)
    if runs is not None:
        values, failed = np.atleast_2d(runs.metrics[metric]), np.atleast_1d(runs.diverged)
        values = values[:, : int(np.max(runs.steps))] if theory is None else values
        steps = np.arange(1, values.shape[1] + 1)
        if count := int(np.sum(~failed)):
            low, middle, high = np.quantile(values[~failed], [0.1, 0.5, 0.9], axis=0)
            name = "one run" if count == 1 else f"median and middle 80% of {count} trials"
            ax.fill_between(steps, low, high, color=style.MEASURED, alpha=0.25, lw=0)
            ax.plot(steps, middle, "o", color=style.MEASURED, markersize=4, label=name)
            drawn.append(middle)
        if failed.any():
            lasts = np.maximum(np.isfinite(values[failed]).sum(axis=1) - 1, 0)
            ends = np.take_along_axis(values[failed], lasts[:, None], 1)
            ax.plot(steps, values[failed].T, color=style.FAILED, linewidth=0.6)
            ax.plot(steps[lasts], ends, "x", color=style.FAILED, label=f"{failed.sum()} diverged")
            drawn.append(ends)
    style.use_log_scale_if_suited(ax, *drawn)
    ax.set(xlabel="step", ylabel=style.metric_label(metric))
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.legend(**style.LEGEND_ABOVE)
    return ax


def estimate(solution: Solution, *, ax: Axes | None = None) -> Axes:
    """Draw each coordinate of an estimate as a stem, or its modulus if it is complex.

    Each column of the estimate has its own colour. The title warns if the run did not converge.

    Args:
        solution: the result of `gj.solve`.
        ax: the matplotlib axes to draw on, by default the current ones. They are returned.
    """
    ax, values = style.given_or_current_axes(ax), np.asarray(solution.estimate)
    is_complex = np.iscomplexobj(values)
    values = (np.abs(values) if is_complex else values).reshape(len(values), -1)
    for index, column in enumerate(values.T):
        ax.vlines(np.arange(len(column)), 0, column, color=f"C{index}", linewidth=0.8)
        ax.plot(column, ".", color=f"C{index}", markersize=4)
    ax.set(xlabel="coordinate", ylabel="modulus of the estimate" if is_complex else "estimate")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    if not np.all(solution.converged):
        ax.set_title("not converged", color=style.FAILED)
    return ax


def quantiles(problem: Problem, step: int = 5, *, ax: Axes | None = None) -> Axes:
    """Run AMP, and draw a Q-Q plot of the noise on its fields against the predicted Gaussian.

    The noise is a field less its projection on the truth, divided by the standard deviation that
    AMP predicts. Where state evolution holds, the points lie on the diagonal. A `gj.Graph` shows
    every field, and any other model those of its signal.

    Args:
        problem: the problem to run. Unless its model is a `gj.Graph` it must hold the truth, so
            make it with `model.sample`, or with `model.observe(..., truth=...)`.
        step: the number of steps after which the fields are taken.
        ax: the matplotlib axes to draw on, by default the current ones. They are returned.
    """
    ax, state = style.given_or_current_axes(ax), init(problem, method="amp")
    for _ in range(checks.count("step", step)):
        state, info = take_step(problem, state)
    reach = 0.0
    for vertex, at in info.view.items():  # pyright: ignore[reportPossiblyUnboundVariable]
        if not isinstance(problem.model, Graph) and (
            vertex != problem.model.signal or at.truth is None
        ):
            continue
        for source, x in at.x.items():
            noise, variance = np.asarray(x).reshape(len(x), -1), np.asarray(at.variance[source])
            if at.truth is not None:
                truth = np.asarray(at.truth).reshape(len(x), -1)
                noise = noise - truth @ np.linalg.lstsq(truth, noise)[0]
            variance = variance.diagonal(0, -2, -1) if x.ndim == 2 else variance[..., None]
            noise = (noise / np.sqrt(variance)).ravel()
            noise = np.sort(
                2**0.5 * noise.view(noise.real.dtype) if np.iscomplexobj(noise) else noise
            )
            normal = ndtri((np.arange(len(noise)) + 0.5) / len(noise))
            # Every point of the tails, and enough of the middle.
            kept = np.unique(np.searchsorted(normal, np.linspace(normal[0], normal[-1], 300)))
            ax.plot(
                normal[kept],
                noise[kept],
                ".",
                markersize=4,
                label=style.escaped(f"{source} → {vertex}"),
            )
            reach = max(reach, normal[-1])
    if not reach:
        raise ValueError("A Q-Q plot needs the truth: use model.sample, or observe with truth=.")
    ax.plot([-reach, reach], [-reach, reach], color=style.THEORY, linewidth=1, label="predicted")
    ax.set(
        xlabel="standard normal quantile", ylabel=f"noise at step {step}, in predicted deviations"
    )
    ax.legend(frameon=False)
    return ax
