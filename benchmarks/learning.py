"""The targets of tuning. Each suite yields (job, ours, baseline, result, target, met)."""

import importlib.util
import tempfile
from functools import partial
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
from jax.scipy.fft import dctn, idctn
from typer.testing import CliRunner

import gamp_jax as gj
from benchmarks.measuring import medians, timed
from gamp_jax import channels, denoisers, losses, models, penalties, priors
from gamp_jax.cli import app
from gamp_jax.cli.photograph import load_photograph, patch_denoiser, psnr, read_grey
from gamp_jax.learning.images import downsampled

KEY, STEPS, SIZE = jax.random.key(0), 10, 2000
TRAINING = "coffee.png chelsea.png rocket.jpg coins.png motorcycle_left.png brick.png page.png"


def _model(**student):
    return models.GLM(priors.GaussBernoulli(0.1), channels.Gaussian(1e-3), 0.5, **student)


def _measured(matrix, count, seed):
    signals = np.asarray(priors.GaussBernoulli(0.1).sample(jax.random.key(seed), count * SIZE))
    signals = signals.reshape(count, SIZE)
    noise = np.random.default_rng(seed).normal(0, 1e-3**0.5, (count, len(matrix)))
    return matrix @ signals.T + noise.astype(np.float32).T, signals.T


def tuning():
    """Each way gets its best batch, and the fewest iterations that reach the error."""
    model = _model(denoiser=denoisers.MLP(KEY))
    matrix = np.asarray(model.sample(KEY, SIZE).matrix)
    data, test = model.observe(matrix, *_measured(matrix, 1024, 1)), _measured(matrix, 32, 2)

    def error(model):
        errors = gj.solve(model.observe(matrix, *test), steps=STEPS).metrics["mse"][:, -1]
        return np.mean(10 * np.log10(errors))

    goal = error(_model()) + 0.1

    def soonest(subject, **options):
        def job(iterations):
            return gj.tune(subject, steps=STEPS, iterations=iterations, **options).model

        compiling = timed(lambda: job(1))[0]
        for iterations in (14, 20, 28, 40, 56, 80, 112, 160, 224, 320):
            if error(job(iterations)) <= goal:
                return medians([partial(job, iterations)], 3)[0], compiling, iterations
        return np.inf, compiling, None

    ours = min(soonest(model, samples=samples) for samples in (512, 2048))
    theirs = min(soonest(data, trials=batch) for batch in (1, 4))
    cells = [f"{s:.2f} s, {n} iterations ({f:.1f} s to compile)" for s, f, n in (ours, theirs)]
    ratio = theirs[0] / ours[0]
    job = "an MLP to 0.1 dB of Bayes: through state evolution; unrolled on a stored matrix"
    yield job, *cells, f"{ratio:.1f}×", "≥ 3×", ratio >= 3


def gradients():
    problem = _model().sample(KEY, SIZE)
    students = {
        "LASSO": {"denoiser": penalties.L1(0.05), "loss": losses.Square()},
        "MLP": {"denoiser": denoisers.MLP(KEY)},
    }
    runs = {
        "`state_evolution`": lambda m: gj.state_evolution(m, steps=STEPS),
        "`simulate`": lambda m: gj.simulate(m, KEY, size=20_000, steps=STEPS),
        "unrolled `solve`": lambda m, p: gj.solve(p.with_model(m), steps=STEPS),
        "implicit `solve`": lambda m, p: gj.solve(p.with_model(m)),
    }
    for student, parts in students.items():
        for name, run in runs.items():

            def loss(denoiser, problem, run=run, parts=parts, name=name):
                model = _model(**parts | {"denoiser": denoiser})
                result = run(model, problem) if "solve" in name else run(model)
                return result.metrics["mse"].ravel()[-1]

            programs = eqx.filter_jit(loss), eqx.filter_jit(eqx.filter_value_and_grad(loss))
            jobs = [lambda f=f, parts=parts: f(parts["denoiser"], problem) for f in programs]
            np.testing.assert_allclose(jobs[0](), jobs[1]()[0], rtol=1e-3)
            forward, backward = medians(jobs, 7)
            times, ratio = (f"{t * 1e3:.0f} ms" for t in (backward, forward)), backward / forward
            job = f"gradient of {name}, {student}; one forward run"
            yield job, *times, f"{ratio:.1f}×", "≤ 4×", ratio <= 4


def learning(seeds=20):
    laws = {
        "Gauss-Bernoulli": (priors.GaussBernoulli(0.1), 1e-4),
        "two slabs": (priors.GaussianMixture([0.85, 0.1, 0.05], 0.0, [0, 0.1, 4]), 1e-3),
        "0 and ±1": (priors.SparseRademacher(0.1), 3e-2),
    }
    for name, (prior, noise) in laws.items():
        gaps = []
        for seed in range(seeds):
            problem = models.GLM(prior, channels.Gaussian(noise), 0.5).sample(
                jax.random.key(seed), SIZE
            )
            error = np.mean((gj.recover(problem.matrix, problem.y).estimate - problem.truth) ** 2)
            gaps.append(10 * np.log10(error / gj.solve(problem).metrics["mse"][-1]))
        job, gap = f"`recover` behind the true parameters, {name}", np.median(gaps)
        yield job, "", "", f"{gap:.2f} dB", "< 0.5 dB", gap < 0.5


class DCTThreshold(eqx.Module):
    threshold: denoisers.SoftThreshold

    def __call__(self, noisy, variance):
        spectrum = dctn(noisy.reshape(128, 128), norm="ortho")
        return idctn(self.threshold(spectrum, variance), norm="ortho").ravel()


def photographs():
    """Trains by the documented command, on photographs that scikit-image ships."""
    if (spec := importlib.util.find_spec("skimage")) is None:
        yield "photographs: needs scikit-image", "", "", "", "", None
        return
    folder = Path(spec.origin).parent / "data"
    files = [str(folder / name) for name in TRAINING.split()]
    runner = CliRunner()
    with tempfile.TemporaryDirectory() as scratch:
        saved = Path(scratch) / "denoiser.npz"
        seconds, done = timed(lambda: runner.invoke(app, ["train", *files, "--output", str(saved)]))
        assert done.exit_code == 0, done.output
        network = gj.load(saved)
    yield "`gamp-jax train`", f"{seconds:.0f} s", "", "", "< 600 s", seconds < 600

    def sensing(images, denoiser):
        return models.GLM(
            priors.Examples(images),
            channels.Linear(),
            0.25,
            denoiser=denoiser,
            loss=losses.Square(),
        )

    crops = [downsampled(read_grey(Path(file)), 2)[:128, :128] for file in files[:5]]
    plain = sensing(
        crops, gj.Rule(DCTThreshold(denoisers.SoftThreshold()), regularity="continuous")
    )
    dct = gj.tune(plain, steps=15, iterations=40).model.denoiser
    held_out = {
        name: downsampled(read_grey(folder / f"{name}.png"), 4) for name in ("camera", "astronaut")
    }
    for name, image in (held_out | {"Grace Hopper": load_photograph(128)}).items():
        problem = sensing([image], network).sample(KEY)

        def reached(denoiser, problem=problem, image=image):
            model = models.GLM(denoiser=denoiser, loss=losses.Square())
            estimate = gj.solve(model.observe(problem.matrix, problem.y), steps=20).estimate
            return psnr(np.asarray(estimate), image.ravel())

        ours, theirs = reached(network), reached(dct)
        patches = reached(gj.Rule(patch_denoiser, regularity="smooth"))
        job = f"PSNR of {name} at 25% sampling: network; tuned DCT threshold"
        cells = f"{ours:.2f} dB", f"{theirs:.2f} dB (8×8 patches: {patches:.2f})"
        yield job, *cells, f"{ours - theirs:+.2f} dB", "> 0", ours > theirs
        theory = -10 * np.log10(gj.state_evolution(problem.model, steps=20).metrics["mse"][-1])
        cells = f"{ours:.2f} dB", f"{theory:.2f} dB", f"{ours - theory:+.2f} dB"
        yield "the same; state evolution", *cells, "within 0.5 dB", abs(ours - theory) < 0.5
