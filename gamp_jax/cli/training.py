"""`gamp-jax train` fits a convolutional denoiser to photographs."""

from collections.abc import Sequence
from pathlib import Path

import jax
import typer

import gamp_jax as gj
from gamp_jax.cli.photograph import read_grey
from gamp_jax.cli.reports import destination


def train(images: Sequence[Path], output: Path, iterations: int, seed: int) -> bool:
    """Train a denoiser on the image files and save it, and return whether the training finished."""
    key, greys = jax.random.key(seed), [read_grey(image) for image in images]
    start = gj.denoisers.Convolutional(key)
    tuned = gj.tune_on_images(start, greys, iterations=iterations, key=key)
    if tuned.status == "not finite" and len(tuned.history) <= 2:
        raise ArithmeticError(f"{tuned.message} Nothing was learned, and nothing is saved.")
    output = destination(output, is_finished := tuned.status == "finished")
    gj.save(output, tuned.model)
    typer.echo(f"{tuned.message} Saved the denoiser as {output}.")
    return is_finished
