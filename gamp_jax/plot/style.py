"""All figures share these colours, labels and rules for choosing a scale."""

from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

THEORY, MEASURED, FAILED = "black", "tab:blue", "tab:red"
"""These are the colours of predictions, of measured runs, and of runs that failed."""
LEGEND_ABOVE: dict[str, Any] = {
    "frameon": False,
    "loc": "lower left",
    "bbox_to_anchor": (0, 1),
    "ncols": 2,
    "fontsize": "small",
}
"""These arguments of `Axes.legend` put the legend above the axes, where it covers no data."""
_LABELS = {"mse": "mean squared error", "sure": "estimated mean squared error"}
"""These metrics have names that are abbreviations, so a label spells them out."""


def given_or_current_axes(ax: Axes | None) -> Axes:
    """Return `ax`, or matplotlib's current axes if `ax` is None."""
    if ax is not None:
        return ax
    from matplotlib import pyplot  # Chooses a back end, which a caller with axes does not need.

    return pyplot.gca()


def metric_label(metric: str) -> str:
    """Return the text that labels an axis on which the named metric is drawn."""
    return _LABELS.get(metric, escaped(metric.replace("_", " ")))


def escaped(text: object) -> str:
    """Return a user's name so that matplotlib draws it as it is.

    Otherwise a pair of dollar signs would start a formula, and a legend would leave out a label
    that starts with an underscore.
    """
    plain = str(text).replace("$", r"\$")
    return f" {plain}" if plain.startswith("_") else plain


def chosen_metric(metric: str | None, names: Iterable[Hashable]) -> str:
    """Return the name of the metric to draw, and refuse one that is not among `names`.

    If `metric` is None, a measure of error is preferred, and otherwise the first of `names`.
    """
    names = [str(name) for name in names]
    for name in [metric] if metric else ["mse", "test_error", "sure", "train_loss", *names]:
        if name in names:
            return name
    raise ValueError(f"There is no metric {metric or 'to draw'}. These results have {names}.")


def spans_decades(values: np.ndarray) -> bool:
    """Return whether the values are all positive, and the largest is over 20 times the least."""
    return bool(len(values) and values.min() > 0 and values.max() > 20 * values.min())


def use_log_scale_if_suited(ax: Axes, *values: ArrayLike) -> None:
    """Make the y axis logarithmic if the finite entries of the arrays pass `spans_decades`."""
    joined = np.concatenate([np.ravel(v) for v in values]).astype(float)
    if spans_decades(joined[np.isfinite(joined)]):
        ax.set_yscale("log", nonpositive="clip")
