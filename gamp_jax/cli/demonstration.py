"""`gamp-jax demo` recovers a sparse signal beside its prediction, and then a photograph."""

import time
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from matplotlib.figure import Figure

from gamp_jax import channels, losses, models, priors
from gamp_jax.cli.photograph import load_photograph, patch_denoiser, psnr
from gamp_jax.cli.reports import save_figure
from gamp_jax.engine.rules import Rule
from gamp_jax.run.simulation import simulate
from gamp_jax.run.state_evolution import state_evolution
from gamp_jax.solvers.solve import solve

_STEPS = 20
"""AMP takes this many steps in both parts of the demo."""
_SAMPLING = 0.3
"""The photograph is recovered from this many measurements for each pixel."""


class Errors(NamedTuple):
    """`Errors` holds the mean squared error at each step, of one run and of state evolution."""

    measured: np.ndarray
    predicted: np.ndarray


def run(output: Path, size: int, side: int) -> None:
    """Run both parts of the demo, and save their figure as `output`.

    The sparse signal has `size` unknowns, and the photograph has `side`×`side` pixels.
    """
    errors = _recover_sparse(size)
    pictures = _recover_photograph(side)
    save_figure(output, _draw(errors, size, pictures))
    print(f"\nSaved the figure as {output}")


def _recover_sparse(size: int) -> Errors:
    """Simulate and predict a sparse recovery, and print and return the error at each step."""
    print(f"Sparse recovery: {size:,} unknowns, 10% non-zero, from {size // 2:,} measurements")
    began = time.perf_counter()
    model = models.GLM(priors.GaussBernoulli(0.1), channels.Gaussian(1e-4), alpha=0.5)
    runs = simulate(model, jax.random.key(0), size=size, steps=_STEPS)
    theory = state_evolution(model, steps=_STEPS)
    errors = Errors(np.asarray(runs.metrics["mse"][0]), np.asarray(theory.metrics["mse"]))
    print(f"\n{'step':>4}  {'measured MSE':>12}  {'predicted MSE':>13}  {'gap':>6}")
    for step, (measured, predicted) in enumerate(zip(*errors, strict=True), start=1):
        print(f"{step:4}  {measured:12.4e}  {predicted:13.4e}  {measured / predicted - 1:+6.1%}")
    print(f"({time.perf_counter() - began:.1f} s, compilation included)")
    return errors


def _recover_photograph(side: int) -> dict[str, np.ndarray]:
    """Recover the photograph by AMP with a patch denoiser, and return three pictures by title.

    They are the original, the back-projection Aᵀy/n, and AMP's estimate.
    """
    image = load_photograph(side)
    rows = round(_SAMPLING * image.size)
    print(f"\nPhotograph: {side}×{side} pixels from {rows:,} Gaussian measurements")
    began = time.perf_counter()
    matrix = np.random.default_rng(0).standard_normal((rows, image.size), dtype=np.float32)
    y = matrix @ image.ravel()
    model = models.GLM(denoiser=Rule(patch_denoiser, regularity="smooth"), loss=losses.Square())
    result = solve(model.observe(matrix, y), method="amp", steps=_STEPS)
    recovered = np.asarray(result.estimate).reshape(side, side)
    projected = (y @ matrix / rows).reshape(side, side)
    before, after = (f"{psnr(picture, image):.1f} dB" for picture in (projected, recovered))
    print(f"PSNR: back-projection {before}, AMP {after}")
    print(f"({time.perf_counter() - began:.1f} s, compilation included)")
    return {
        "Original": image,
        f"Back-projection, {before}": projected,
        f"AMP at {_SAMPLING:.0%} sampling, {after}": recovered,
    }


def _draw(errors: Errors, size: int, pictures: dict[str, np.ndarray]) -> Figure:
    """Return a figure with the errors of the sparse recovery, followed by the pictures."""
    figure = Figure(figsize=(13, 3.5), layout="constrained")
    curve, *frames = figure.subplots(1, 4, width_ratios=[1.4, 1, 1, 1])
    steps = np.arange(1, _STEPS + 1)
    curve.semilogy(steps, errors.predicted, color="black", label="state evolution")
    curve.semilogy(steps, errors.measured, "o", color="tab:orange", label="one simulated run")
    curve.set(xlabel="step", ylabel="mean squared error", xticks=[1, 5, 10, 15, 20])
    curve.set_title(f"Sparse recovery, {size:,} unknowns")
    curve.legend(frameon=False)
    for frame, (title, picture) in zip(frames, pictures.items(), strict=True):
        frame.imshow(picture, cmap="gray", vmin=0, vmax=1)
        frame.set_title(title)
        frame.set_axis_off()
    return figure
