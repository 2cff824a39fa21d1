"""Every model, ensemble and factor through every interface, from small to large.

A row has no peer. It gives the seconds at each size, and flags a time that grows by over three
times as much as the job. Sizes and seeds are ones that nothing was tuned to.
"""

import time
import warnings
from functools import partial

import jax
import numpy as np
from scipy import sparse
from typer.testing import CliRunner

import gamp_jax as gj
import gamp_jax.sklearn as estimators
from benchmarks.measuring import timed
from benchmarks.races import seconds
from gamp_jax.cli import app
from gamp_jax.cli.expressions import Expression

_SPARSE, _NOISE = "GaussBernoulli(0.15)", "Gaussian(0.01)"
_PRIORS = """Gaussian(); GaussBernoulli(0.15); Rademacher(); SparseRademacher(0.2); Laplace();
Exponential(); Uniform(); Discrete([-1, 0, 2]); GaussianMixture([0.8, 0.2], [0, 1], [0.01, 1]);
SparseMixture(0.2, [0.5, 0.5], [-1, 1], [0.1, 0.1]); RowSparse(0.15, 3); OneHot([0.2, 0.3, 0.5]);
ComplexGaussian(); ComplexGaussBernoulli(0.15); QAM(16)"""
_CHANNELS = """Linear(); Laplace(0.1); Outliers(0.1, 0.01, 1); Sign(); Probit(0.1); Logit(); ReLU();
Abs(); Poisson(); Quantiser([-1, 0, 1]); Missing(Gaussian(0.01), 0.2);
PiecewiseLinear([0], [0.2, 1], [0, 0], 0.01)"""
_PENALTIES = "L1(0.1); L2(0.1); ElasticNet(0.1, 0.1); NonNegative(0.1); Box(-1, 1); GroupL1(0.1)"
_DENOISERS = "SoftThreshold(); Spline()"
_LOSSES = {"Gaussian(0.1)": "Huber(); Quantile()", "Sign()": "Hinge(); Logistic()"}
_ENSEMBLES = "band(8, 3); Profile([[1, 2], [2, 1]]); Independent('rademacher')"
_OTHERS = f"""GLM(ComplexGaussian(), Modulus(), 3.3);
GLM(Gaussian(), Poisson(), 2.3, denoiser=L2(0.5), loss=Poisson());
GLM(Gaussian(), Softmax(), 2.3, denoiser=L2(0.5), loss=CrossEntropy(), columns=3);
Spiked(Rademacher(), 2.3); Spiked(Gaussian(), 2.3, alpha=0.7); Spiked(Gaussian(), 2.3, rank=3);
Multilayer({_SPARSE}, [(1.7, ReLU()), (0.9, {_NOISE})]);
Spiked(Multilayer(Gaussian(), [(1.7, Sign())]), 1.3)"""
_SIZES = {"solve": (107, 1030, 10_300), "simulate": (107, 10_300, 103_000)}


def _listed(text):
    return [part.strip() for part in text.split(";")]


MODELS = [
    *(f"GLM({prior}, {_NOISE}, 1.3)" for prior in _listed(_PRIORS)),
    *(f"GLM({_SPARSE}, {channel}, 1.3)" for channel in _listed(_CHANNELS)),
    *(
        f"GLM({_SPARSE}, {_NOISE}, 0.7, denoiser={denoiser}, loss=Square())"
        for denoiser in _listed(f"{_PENALTIES}; {_DENOISERS}")
    ),
    *(
        f"GLM(Gaussian(), {channel}, 2.3, denoiser=L2(0.5), loss={loss})"
        for channel, listed in _LOSSES.items()
        for loss in _listed(listed)
    ),
    *(f"GLM({_SPARSE}, {_NOISE}, 0.7, ensemble={ensemble})" for ensemble in _listed(_ENSEMBLES)),
    *_listed(_OTHERS),
]


def width_models():
    key = jax.random.key(11)

    def solving(model, size):
        problem = model.sample(key, size)
        return partial(gj.solve, problem, steps=20, tolerance=0, throw=False)

    def simulating(model, size):
        return partial(gj.simulate, model, key, size=size, trials=2, steps=20, tolerance=0)

    for text in MODELS:
        model, is_stored = Expression(text)(), "rademacher" in text
        sizes = _SIZES["solve" if is_stored else "simulate"]
        yield _row(f"`solve` {text}", partial(solving, model), _SIZES["solve"], 2)
        yield _row(f"`simulate` {text}", partial(simulating, model), sizes, 1 + is_stored)
        predict = partial(CliRunner().invoke, app, ["predict", text], catch_exceptions=False)
        yield _row(f"`gamp-jax predict` {text}", lambda _, predict=predict: predict, (1,), 0)
        jax.clear_caches()


def width_arrays():
    """The models whose arrays fix their size."""
    key = jax.random.key(11)

    def mixture(size):
        means = np.random.default_rng(size).standard_normal((3, size))
        student = {"denoiser": gj.penalties.L2(0.3), "loss": gj.losses.CrossEntropy()}
        return gj.models.GaussianMixture(means, 0.5, 1.3, **student)

    def correlated(size):
        ensemble = gj.ensembles.Correlated(columns=np.geomspace(0.5, 2, size))
        return gj.models.GLM(gj.priors.Gaussian(), gj.channels.Sign(), 1.3, ensemble=ensemble)

    for build in (mixture, correlated):

        def simulating(size, build=build):
            return partial(gj.simulate, build(size), key, trials=2, steps=20, tolerance=0)

        yield _row(f"`simulate` {build.__name__}", simulating, _SIZES["simulate"], 1)
    for count in (2, 8, 31):

        def solving(size, count=count):
            matrix, y = _data("dense", size)
            model = Expression(f"GLM({_SPARSE}, Gaussian(1))")()
            problem = model.observe(matrix, np.tile(y[:, None], count))
            return partial(gj.solve, problem, steps=20, tolerance=0, throw=False)

        yield _row(f"`solve`, {count} signals", solving, (103, 1030, 5150), 2)


def width_estimators():
    fits = {
        "Lasso": partial(estimators.Lasso, 0.1),
        "ElasticNet": partial(estimators.ElasticNet, 0.1),
        "Ridge": partial(estimators.Ridge, 10.0),
        "LogisticRegression": estimators.LogisticRegression,
        "LogisticRegression, L1": partial(estimators.LogisticRegression, C=0.1, l1_ratio=1),
        "AutoLasso": estimators.AutoLasso,
        "BayesianSparseRegression": estimators.BayesianSparseRegression,
    }
    for name, make in fits.items():
        for kind in ("dense", "correlated", "sparse")[: 2 if "Bayes" in name else 3]:

            def fitting(size, make=make, kind=kind, name=name):
                samples, y = _data(kind, size)
                return lambda: make().fit(samples, y > 0 if "Logistic" in name else y).coef_

            yield _row(f"`{name}`, {kind}", fitting, (103, 1030, 3090), 2)


def _data(kind, size):
    rng, shape = np.random.default_rng(size), (round(0.7 * size), size)
    matrix = rng.standard_normal(shape)
    if kind == "correlated":
        matrix += 0.7 * np.roll(matrix, 1, axis=1)
    elif kind == "sparse":
        matrix = sparse.csr_array(5 * np.abs(matrix) * (rng.random(shape) < 0.03))
    return matrix, matrix[:, : size // 20].sum(axis=1) + rng.standard_normal(shape[0])


def _row(job, make, sizes, power):
    """`power` is that of the size with which the job itself grows."""
    firsts, spent = [], []
    for size in sizes:
        with warnings.catch_warnings(action="ignore"):
            firsts.append(timed(call := make(size))[0])
            time.sleep(0.1)
            spent.append(timed(call)[0])
    cell = ", ".join(f"{seconds(s)} at {size}" for s, size in zip(spent, sizes, strict=True))
    if len(sizes) == 1:
        return job, seconds(spent[0]), "", f"first {seconds(firsts[0])}", "", None
    excess = spent[-1] / spent[-2] / (sizes[-1] / sizes[-2]) ** power
    return job, cell, "", f"first {seconds(firsts[0])}; growth {excess:.1f}×", "≤ 3×", excess <= 3
