"""The targets on hard matrices. Each suite yields (job, ours, baseline, result, target, met)."""

import jax
import numpy as np

import gamp_jax as gj
from benchmarks.measuring import in_fresh_process, peak_bytes, timed
from gamp_jax import channels, losses, models, operators, priors
from gamp_jax.cli.photograph import load_photograph, patch_denoiser, psnr
from tests.designs import KINDS, linear_estimate, measured


def bayes(seeds=2):
    gaps, flagged, above_linear = [], 0, []
    for kind in KINDS:
        for seed, is_sign in np.ndindex(seeds, 2):
            matrix, truth, rho, y, noise = measured(kind, seed)
            y, channel = (np.sign(y), channels.Probit) if is_sign else (y, channels.Gaussian)
            problem = models.GLM(priors.GaussBernoulli(rho), channel(noise)).observe(matrix, y)
            results = [
                gj.solve(problem, method=m, throw=False) for m in ("auto", "amp", "vamp", "ep")
            ]
            estimates = [r.estimate for r in results] + [
                linear_estimate(matrix, y, rho, noise, is_sign)
            ]
            ours, *others, linear = (10 * np.log10(np.sum((x - truth) ** 2)) for x in estimates)
            gaps.append(ours - np.nanmin(others))
            flagged += not results[0].converged
            if results[0].converged and ours > linear + 1:
                above_linear.append(f"{kind}, seed {seed}: {ours - linear:+.1f} dB")
    near, job = np.mean(np.array(gaps) <= 2), f"of {len(gaps)} Bayesian runs:"
    yield f"{job} within 2 dB of the best method", "", "", f"{near:.0%}", "≥ 90%", near >= 0.9
    share = flagged / len(gaps)
    yield f"{job} flagged", "", "", f"{share:.0%}", "≤ 5%", share <= 0.05
    cells = "; ".join(above_linear), "", str(len(above_linear))
    yield f"{job} accepted over 1 dB behind the linear estimate", *cells, "0", not above_linear


def _sense_a_photograph():
    image = load_photograph(512)
    operator = operators.DCT(image.shape, image.size // 4, jax.random.key(0))
    model = models.GLM(denoiser=gj.Rule(patch_denoiser, regularity="smooth"), loss=losses.Square())
    seconds, result = timed(
        lambda: gj.solve(model.observe(operator, operator @ image.ravel()), steps=20)
    )
    return peak_bytes() / 1e9, seconds, psnr(np.asarray(result.estimate), image.ravel())


def transform():
    peak, seconds, quality = in_fresh_process(_sense_a_photograph)
    job, cell = (
        "a 512×512 photograph from 25% of its DCT: peak memory",
        f"{quality:.1f} dB in {seconds:.0f} s",
    )
    yield job, f"{peak:.2f} GB", "", cell, "< 1 GB", peak < 1
