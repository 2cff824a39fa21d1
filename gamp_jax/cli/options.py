"""Several commands share these options and their check. Nothing here imports JAX."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

import typer

FIGURE_SUFFIXES, ESTIMATE_SUFFIXES = (".png", ".pdf", ".svg"), (".csv", ".npy", ".npz", ".mat")
"""A figure, and an estimate, may be saved to a file with one of these suffixes."""
_EXAMPLE = "'GLM(GaussBernoulli(0.1), Gaussian(1e-4), alpha=0.5)'"

Method = Literal["auto", "amp", "descent", "newton", "vamp", "admm", "multipliers", "ep"]
"""`gj.solve` takes these methods. They are repeated here, since its module imports JAX."""
Model = Annotated[str, typer.Argument(help=f"The model, written as in Python, such as {_EXAMPLE}.")]
Steps = Annotated[int, typer.Option(min=1, help="The most steps to take.")]
Seed = Annotated[int, typer.Option(min=0, max=2**31 - 1, help="The seed of the random numbers.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object, and no table.")]
Plot = Annotated[
    Path | None, typer.Option(dir_okay=False, help="Save a figure (.png, .pdf or .svg).")
]


def check_output(
    option: str, path: Path | None, suffixes: Sequence[str], inputs: Sequence[Path] = ()
) -> None:
    """Refuse an output path with a wrong suffix or no folder, or one that is among the `inputs`.

    Commands call this before any work. `option` is the name of the option that the error blames.
    """
    if path is None:
        return
    if path.suffix.lower() not in suffixes:
        raise typer.BadParameter(f"must end in {' or '.join(suffixes)}.", param_hint=option)
    if not path.parent.is_dir():
        raise typer.BadParameter(f"there is no folder {path.parent}.", param_hint=option)
    if path.exists() and any(other.exists() and path.samefile(other) for other in inputs):
        raise typer.BadParameter("is an input, and would be overwritten.", param_hint=option)
