"""The `gamp-jax` command. Commands import JAX themselves, so that `--help` is quick."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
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
    with _reporting(output):
        from gamp_jax.cli.demonstration import run

        run(output, size, side)


@app.command()
def train(
    images: Annotated[
        list[Path], typer.Argument(exists=True, dir_okay=False, help="Photographs to learn from.")
    ],
    output: Annotated[Path, typer.Option(dir_okay=False, help="Where to save the denoiser.")],
    iterations: Annotated[int, typer.Option(min=1, help="Of the optimiser.")] = 5000,
    seed: Annotated[int, typer.Option(min=0, max=2**31 - 1)] = 0,
) -> None:
    """Train a convolutional denoiser for grey images, which gj.load reads back."""
    with _reporting(output, inputs=images):
        import jax

        import gamp_jax as gj
        from gamp_jax.cli.photograph import read_grey

        key, greys = jax.random.key(seed), [read_grey(image) for image in images]
        start = gj.denoisers.Convolutional(key)
        tuned = gj.tune_on_images(start, greys, iterations=iterations, key=key)
        gj.save(output, tuned.model)
        typer.echo(f"{tuned.message} Saved the denoiser as {output}.")
        raise typer.Exit(0 if tuned.status == "finished" else 3)


@contextmanager
def _reporting(*outputs: Path | None, inputs: Sequence[Path | None] = ()) -> Iterator[None]:
    """Check the outputs before any work, and turn a failure into one line and an exit code."""
    for output in filter(None, outputs):
        if not output.parent.is_dir():
            raise typer.BadParameter(f"there is no folder {output.parent}.")
        if output.exists() and any(output.samefile(path) for path in filter(None, inputs)):
            raise typer.BadParameter(f"{output} is an input, and would be overwritten.")
    try:
        yield
    except (ValueError, TypeError, MemoryError, OSError) as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(2 if isinstance(error, ValueError | TypeError) else 1) from None
