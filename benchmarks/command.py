"""The second run of a small job on the command line, beside importing JAX and equinox."""

import json
import os
import subprocess
import sys
import tempfile
from functools import partial

import numpy as np

from benchmarks.measuring import medians, timed
from benchmarks.races import seconds

_MODEL = "GLM(GaussBernoulli(0.1), Gaussian(1e-4), alpha=0.5)"
_JOBS = {
    "solve --model": ["solve", "data.npz", "--model", "GLM(denoiser=L1(5), loss=Square())"],
    "solve": ["solve", "data.npz"],
    "predict": ["predict", _MODEL],
    "simulate": ["simulate", _MODEL],
    "threshold": ["threshold", "GLM(Rademacher(), Sign(), alpha=x)", "--between", "1", "2"],
}


def command(quick=False):
    rng = np.random.default_rng(0)
    matrix = rng.standard_normal((100, 200))
    with tempfile.TemporaryDirectory() as folder:
        data = f"{folder}/data.npz"
        np.savez(data, A=matrix, y=matrix[:, :5].sum(axis=1) + 0.1 * rng.standard_normal(100))
        python = partial(_python, os.environ | {"GAMP_JAX_CACHE": folder})
        for name, words in list(_JOBS.items())[: 1 if quick else None]:
            words = [data if word == "data.npz" else word for word in words]
            job = partial(python, "-m", "gamp_jax", *words, "--json")
            first, printed = timed(job)
            assert json.loads(job()) == json.loads(printed)
            ours, theirs = medians(
                [job, partial(python, "-c", "import jax, equinox")], 1 if quick else 5
            )
            cells = f"{seconds(ours)} (first {seconds(first)})", seconds(theirs)
            verdict = f"{ours / theirs:.2f}× its time", "≤ 2×", ours <= 2 * theirs
            yield f"`gamp-jax {name}`, second run", *cells, *verdict


def _python(environment, *words):
    command = [sys.executable, *words]
    return subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout
