"""VAMP with EM on the host, for a table whose singular values are at hand.

It finds a sparse signal from fewer rows than the LASSO needs, where a sampler that starts from the
LASSO would stay lost. On linked columns it can settle on nonsense, so it has to prove its answer.
"""

import numpy as np
from scipy import special

from gamp_jax.learning.convex import ridge
from gamp_jax.learning.folds import Fit, Regression
from gamp_jax.learning.slabs import MANY_WEIGHTS, Slabs
from gamp_jax.theory.donoho_tanner import greatest_density

_DAMPING, _SETTLED = 0.3, 1e-3
"""A run has settled once a step moves the weights by this share of their posterior deviation."""


def passed(data: Regression, column: int, components: int, steps: int, rival: float) -> Fit | None:
    """Return VAMP's fit if it is sure to predict new rows better than the `rival` error.

    On independent entries, VAMP's own leave-one-out residuals hold. On any other matrix the proof
    is a ridge fit on the k columns that it chose. The best of all C(d, k) choices can shrink that
    fit's error by about C(d, k)^(2/(n − k)) through luck alone, so it must win by this factor.
    """
    rows, size = data.matrix.shape
    with np.errstate(all="ignore"):
        fit, is_settled = _vamp(data, column, components, steps)
        if not fit.error < np.mean(data.targets[:, column] ** 2):
            return None
    count = np.count_nonzero(chosen := fit.inclusion > 0.5)
    is_better = fit.error * np.exp(6 * components / rows) < rival  # A slab has three parameters.
    if is_settled and is_better and count >= MANY_WEIGHTS and data.design == "independent":
        return fit
    if not rows / 6 < count < min(0.9 * rows, size):  # The LASSO finds fewer than that by itself.
        return None
    refit = ridge(Regression(data.matrix[:, chosen], data.targets), column)
    choices = -np.log(size + 1) - special.betaln(count + 1, size - count + 1)
    if refit.error >= rival * np.exp(-2 * choices / (rows - count)):
        return None
    if is_settled and fit.error < 1.1 * refit.error:
        return fit
    weights = np.zeros(size)
    weights[chosen] = refit.weights
    return refit._replace(weights=weights, inclusion=1.0 * chosen, deviations=0 * weights)


def first_slabs(rows: int, size: int, power: float, components: int) -> Slabs:
    """Guess as many non-zeros as L1 could recover (Vila and Schniter), with this mean square."""
    rho = float(np.clip(greatest_density(rows / size), 1 / size, 0.5))
    return Slabs.spread(rho, power / rho, components)


def _vamp(data: Regression, column: int, components: int, steps: int) -> tuple[Fit, bool]:
    (left, values, right), y = data.svd, data.targets[:, column]
    (rows, size), along = data.matrix.shape, y @ left
    outside, spare = data.outside(column)
    guess, doubt, noise = np.zeros(size), y @ y / np.sum(values**2), np.mean(y**2) / 100
    slabs, weights, least = first_slabs(rows, size, doubt, components), guess, 1e-18 * noise
    step = 0
    while True:
        # The linear step, for weights that are `guess` plus white noise of variance `doubt`.
        kept, miss = noise / (noise + doubt * values**2), along - values * (right @ guess)
        used, residual = np.sum(1 - kept), outside + left @ (kept * miss)
        observed = guess + size / used * ((1 - kept) * miss / values) @ right
        blur = doubt * (size - len(values) + kept.sum()) / used
        estimate = residual @ residual / (rows - len(values) + kept.sum())
        noise = max(np.clip(estimate, noise / 2, 2 * noise), least)
        # The prior's step, for `observed` = weights + white noise of variance `blur`.
        zero = np.log(max(1 - slabs.shares.sum(), 1e-12)) - (np.log(blur) + observed**2 / blur) / 2
        shares = special.softmax(np.vstack([slabs.log_densities(observed, blur), zero]), axis=0)
        gains = slabs.variances / (slabs.variances + blur)
        means = slabs.means + gains * (observed - slabs.means)
        old, weights = weights, np.sum(shares[:-1] * means, axis=0)
        variance = np.sum(shares[:-1] * ((means - weights) ** 2 + gains * blur), axis=0)
        variance += shares[-1] * weights**2
        slabs = Slabs.fitted(shares[:-1], means, gains * blur)
        slope, damping = np.clip(variance.mean() / blur, 1e-6, 0.99), _DAMPING * (step > 0)
        guess = damping * guess + (1 - damping) * (weights - slope * observed) / (1 - slope)
        doubt = (damping * doubt**0.5 + (1 - damping) * (blur * slope / (1 - slope)) ** 0.5) ** 2
        change = np.sqrt(np.sum((weights - old) ** 2) / variance.sum())
        if not change > _SETTLED or (step := step + 1) == steps:
            misses, is_settled = residual / (spare + left**2 @ kept), change < 30 * _SETTLED
            fit = Fit("vamp", weights, misses, 1 - shares[-1], np.sqrt(variance), float(noise))
            return fit, is_settled
