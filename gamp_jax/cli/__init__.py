"""The `gamp-jax` command. Commands import JAX themselves, so that `--help` is quick."""

from pathlib import Path
from typing import Annotated

import typer

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def main() -> None:
    """Approximate Message Passing: solved, simulated and predicted from one statement."""


@app.command()
def demo(
    output: Annotated[
        Path, typer.Option(dir_okay=False, help="Where to save the figure (.png, .pdf or .svg).")
    ] = Path("demo.png"),
    size: Annotated[int, typer.Option(min=1000, help="Unknowns in the sparse recovery.")] = 10**6,
    side: Annotated[int, typer.Option(min=32, max=192, help="The photograph's side.")] = 128,
) -> None:
    """Recover a sparse signal beside its prediction, then recover a photograph."""
    if output.suffix.lower() not in (".png", ".pdf", ".svg"):
        raise typer.BadParameter("must end in .png, .pdf or .svg.", param_hint="--output")
    if not output.parent.is_dir():
        raise typer.BadParameter(f"there is no folder {output.parent}.", param_hint="--output")

    from gamp_jax.cli.demonstration import run

    try:
        run(output, size, side)
    except (MemoryError, OSError) as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(1) from None
