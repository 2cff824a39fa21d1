"""The estimators beside scikit-learn and celer, in float64 and with an intercept by default."""

import functools
import importlib.util
import warnings
from functools import partial

import numpy as np
from scipy.special import expit
from sklearn import linear_model

import gamp_jax as gj
import gamp_jax.sklearn as estimators
from benchmarks.measuring import timed
from benchmarks.races import Race, rows
from gamp_jax import losses, models, penalties
from tests.designs import KINDS, labelled

GAP = 1e-6


def lasso(quick=False):
    shapes = [(200, 400)] if quick else [(2000, 4000), (8000, 16000)]
    entries = [(_lasso, shape, share) for shape in shapes for share in (20, 100)]
    extras = [(_lasso, shapes[0], 100, "F"), (_lasso, shapes[0], 100, "C", True)]
    return rows(quick, *entries, *((_path, shape) for shape in shapes), *extras[: 2 - quick])


def logistic(quick=False):
    shapes = [(800, 200)] if quick else [(8000, 2000), (40000, 5000)]
    return rows(quick, *((_logistic, shape) for shape in shapes))


def hard(quick=False):
    """The least of three runs, since most take about a millisecond."""
    ratios = {"`Lasso`": {}, "`observe` and `solve`": {}}
    for kind in KINDS[6:8] if quick else KINDS:
        matrix, y, _ = labelled(kind)
        for share in (20, 100, 1000):
            lam = np.abs(y @ matrix).max() / share
            jobs = _fits(matrix, y, lam, False)
            jobs["solve"] = partial(_solved, matrix, y, lam)
            spent = {}
            for name, job in jobs.items():
                spent[name], weights = timed(job)
                assert name not in ("ours", "solve") or _gap(matrix, y, weights, lam) <= GAP
                if spent[name] < 0.1 or name in ("ours", "solve"):
                    spent[name] = min(timed(job)[0] for _ in range(3))
            ours = spent.pop("ours"), spent.pop("solve")
            for found, own in zip(ratios.values(), ours, strict=True):
                found[f"{kind}, λmax/{share}"] = min(spent.values()) / own
    for interface, found in ratios.items():
        worst, target = min(found, key=found.get), interface == "`Lasso`"
        cells = f"median {np.median(list(found.values())):.2f}×", f"worst: {worst}"
        verdict = ("≥ 0.5×", found[worst] >= 0.5) if target else ("", None)
        yield (
            f"{interface} on {len(found)} small problems",
            *cells,
            f"{found[worst]:.2f}×",
            *verdict,
        )


def _celer():
    return importlib.util.find_spec("celer") and importlib.import_module("celer")


def _gaussian(shape, order="C"):
    rng = np.random.default_rng(1)
    matrix = np.asarray(rng.standard_normal(shape), order=order)
    matrix /= shape[1] ** 0.5
    truth = rng.standard_normal(shape[1]) * (rng.random(shape[1]) < 0.1)
    return matrix, matrix @ truth + 0.01 * rng.standard_normal(shape[0])


def _objective(residual, weights, lam):
    return residual @ residual / 2 + lam * np.abs(weights).sum()


def _gap(matrix, y, weights, lam, intercept=False):
    residual = y - matrix @ weights
    residual -= intercept * residual.mean()
    dual = residual * min(1, lam / np.abs(residual @ matrix).max())
    return 1 - (dual @ y - dual @ dual / 2) / _objective(residual, weights, lam)


def _peer_tolerance(matrix, y, lam, intercept):
    """Both peers measure their gap against ‖y‖², and not against the objective."""
    fit = estimators.Lasso(lam / len(y), fit_intercept=intercept, tol=1e-2).fit(matrix, y)
    return GAP * _objective(y - fit.predict(matrix), fit.coef_, lam) / (y @ y)


def _fits(matrix, y, lam, intercept):
    def weights(kind, **options):
        with warnings.catch_warnings(action="ignore"):  # A peer may run out of steps.
            return kind(lam / len(y), fit_intercept=intercept, **options).fit(matrix, y).coef_

    tolerance = _peer_tolerance(matrix, y, lam, intercept)
    jobs = {
        "ours": partial(weights, estimators.Lasso, tol=GAP),
        "scikit-learn": partial(weights, linear_model.Lasso, tol=tolerance, max_iter=20_000),
    }
    if celer := _celer():
        jobs["celer"] = partial(weights, celer.Lasso, tol=tolerance, max_epochs=20_000)
    return jobs


def _solved(matrix, y, lam):
    model = models.GLM(denoiser=penalties.L1(lam), loss=losses.Square())
    return gj.solve(model.observe(matrix, y), tolerance=GAP).estimate


def _lasso(shape, share, order="C", is_solve=False):
    matrix, y = _gaussian(shape, order)
    lam, intercept = np.abs(y @ matrix).max() / share, not is_solve
    # The peers' tolerance comes from a fit of ours, which must not make our first call warm.
    later = functools.cache(lambda: _fits(matrix, y, lam, intercept))
    names = ["scikit-learn", "celer"][: 1 + bool(_celer())]
    peers, objectives = {name: lambda name=name: later()[name]() for name in names}, []

    def fit():
        return estimators.Lasso(lam / len(y), tol=GAP).fit(matrix, y).coef_

    def check(weights):
        """Ours comes first. celer's dual point is better than the residual, so its gap is too."""
        later()
        objectives.append(_objective_of(matrix, y, weights, lam, intercept))
        assert len(objectives) > 1 or _gap(matrix, y, weights, lam, intercept) <= GAP
        assert objectives[-1] < objectives[0] * (1 + 2 * GAP)

    name = "`observe` and `solve` on a LASSO" if is_solve else "`Lasso`"
    job = f"{name}, {shape[0]}×{shape[1]}, λmax/{share}" + ", by columns" * (order == "F")
    ours = partial(_solved, matrix, y, lam) if is_solve else fit
    return Race(job, ours, peers, check, None if is_solve or order == "F" else 2)


def _objective_of(matrix, y, weights, lam, intercept):
    residual = y - matrix @ weights
    return _objective(residual - intercept * residual.mean(), weights, lam)


def _path(shape):
    matrix, y = _gaussian(shape)
    lams = np.abs(y @ matrix).max() * np.geomspace(1, 1e-2, 50)
    alphas = lams / len(y)
    # The objective falls along the path. The peers get the tolerance that suits its middle.
    tolerance = functools.cache(lambda: _peer_tolerance(matrix, y, lams[25], False))
    peers = {
        "scikit-learn": lambda: linear_model.lasso_path(matrix, y, alphas=alphas, tol=tolerance())[
            1
        ]
    }
    if celer := _celer():
        peers["celer"] = lambda: celer.celer_path(
            matrix, y, "lasso", alphas=alphas, tol=tolerance()
        )[1]
    answers = []

    def ours():
        return estimators.Lasso(fit_intercept=False, tol=GAP).path(matrix, y, alphas)[1]

    def check(weights):
        tolerance()
        values = [_objective_of(matrix, y, weights[:, k], lams[k], False) for k in (10, 25, 49)]
        if not answers:
            assert max(_gap(matrix, y, weights[:, k], lams[k]) for k in (10, 25, 49)) <= GAP
            answers.append(values)
        np.testing.assert_allclose(values, answers[0], rtol=10 * GAP)

    return Race(f"`Lasso.path`, {shape[0]}×{shape[1]}, 50 penalties", ours, peers, check)


def _logistic(shape):
    matrix, rng = _gaussian(shape)[0], np.random.default_rng(2)
    y = rng.random(shape[0]) < expit(2 * matrix @ rng.standard_normal(shape[1]))

    def fitted(kind, **options):
        fit = kind(tol=1e-6, **options).fit(matrix, y)
        return fit.coef_[0], fit.intercept_

    def check(answer):
        """The largest entry of the mean objective's gradient."""
        errors = expit(matrix @ answer[0] + answer[1]) - y
        assert max(np.abs(errors @ matrix + answer[0]).max(), abs(errors.sum())) < 1e-6 * len(y)

    peer = partial(fitted, linear_model.LogisticRegression)
    peers = {solver: partial(peer, solver=solver) for solver in ("lbfgs", "newton-cg")}
    job = f"`LogisticRegression`, {shape[0]}×{shape[1]}"
    return Race(job, partial(fitted, estimators.LogisticRegression), peers, check)
