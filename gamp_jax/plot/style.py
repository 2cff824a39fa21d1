"""What all figures share."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from matplotlib.axes import Axes

THEORY, MEASURED, FAILED = "black", "tab:blue", "tab:red"
ABOVE: Any = {
    "frameon": False,
    "loc": "lower left",
    "bbox_to_anchor": (0, 1),
    "ncols": 2,
    "fontsize": "small",
}
"""For a legend that covers no data."""
_LABELS = {"mse": "mean squared error", "sure": "estimated mean squared error"}


def axes(ax: Axes | None) -> Axes:
    if ax is not None:
        return ax
    from matplotlib import pyplot  # Chooses a back end, which a caller with axes does not need.

    return pyplot.gca()


def label(metric: str) -> str:
    return _LABELS.get(metric, literal(metric.replace("_", " ")))


def literal(text: Any) -> str:
    """Return a user's name so that matplotlib draws it as it is.

    Otherwise a pair of dollar signs would start a formula, and a legend would leave out a label
    that starts with an underscore.
    """
    escaped = str(text).replace("$", r"\$")
    return f" {escaped}" if escaped.startswith("_") else escaped


def chosen(metric: str | None, names: Iterable[Any]) -> str:
    """`metric`, or by default the first error among `names`."""
    names = [str(name) for name in names]
    for name in [metric] if metric else ["mse", "test_error", "sure", "train_loss", *names]:
        if name in names:
            return name
    raise ValueError(f"There is no metric {metric or 'to draw'}. These results have {names}.")


def spans_decades(values: np.ndarray) -> bool:
    return bool(len(values) and values.min() > 0 and values.max() > 20 * values.min())


def fit_scale(ax: Axes, *values: Any) -> None:
    """A logarithmic y axis, if that suits the values."""
    joined = np.concatenate([np.ravel(v) for v in values]).astype(float)
    if spans_decades(joined[np.isfinite(joined)]):
        ax.set_yscale("log", nonpositive="clip")
