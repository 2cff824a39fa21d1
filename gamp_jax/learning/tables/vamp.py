"""This module runs VAMP with EM in NumPy, on a table whose singular values are at hand.

VAMP finds a sparse signal from fewer rows than the LASSO needs, where a Gibbs sampler that starts
from the LASSO would stay lost. On linked columns it can converge to nonsense, so its answer is
checked before it is used.
"""

import numpy as np
from scipy import special

from gamp_jax.learning.tables.convex import ridge
from gamp_jax.learning.tables.cross_validation import Fit, Regression
from gamp_jax.learning.tables.slabs import MANY_WEIGHTS, Slabs
from gamp_jax.theory.donoho_tanner import greatest_density

_DAMPING = 0.3
"""The message to the linear step keeps this share of its old value."""
_SETTLED = 1e-3
"""A run has converged once a step moves the weights by this share of their posterior deviation."""


def vamp_fit(
    data: Regression, column: int, components: int, steps: int, rival_error: float
) -> Fit | None:
    """Return VAMP's fit to right-hand side `column` if it surely beats `rival_error`, or else None.

    `rival_error` is another fit's mean squared error on held-out rows. VAMP takes at most `steps`
    steps, and learns a prior with `components` Gaussians.

    On independent entries, VAMP's own leave-one-out residuals hold. On any other matrix the proof
    is a ridge fit on the k columns that VAMP chose, which is returned instead if VAMP did not
    converge or predicts clearly worse. The best of all C(d, k) choices can shrink that fit's error
    by about C(d, k)^(2/(n − k)) through luck alone, so it must win by this factor.
    """
    rows, size = data.matrix.shape
    with np.errstate(all="ignore"):
        fit, is_settled = _vamp(data, column, components, steps)
        if not fit.error < np.mean(data.targets[:, column] ** 2):
            return None
    count = np.count_nonzero(chosen := fit.inclusion > 0.5)
    is_better = (
        fit.error * np.exp(6 * components / rows) < rival_error
    )  # A slab has three parameters.
    if is_settled and is_better and count >= MANY_WEIGHTS and data.design == "independent":
        return fit
    if not rows / 6 < count < min(0.9 * rows, size):  # The LASSO finds fewer than that by itself.
        return None
    refit = ridge(Regression(data.matrix[:, chosen], data.targets), column)
    choices = -np.log(size + 1) - special.betaln(count + 1, size - count + 1)
    if refit.error >= rival_error * np.exp(-2 * choices / (rows - count)):
        return None
    if is_settled and fit.error < 1.1 * refit.error:
        return fit
    weights = np.zeros(size)
    weights[chosen] = refit.weights
    return refit._replace(weights=weights, inclusion=1.0 * chosen, deviations=0 * weights)


def first_slabs(rows: int, size: int, power: float, components: int) -> Slabs:
    """Return the prior from which EM starts on a `rows`×`size` matrix, after Vila and Schniter.

    It has as many non-zeros as L1 could recover, `components` Gaussians, and mean square `power`.
    """
    rho = float(np.clip(greatest_density(rows / size), 1 / size, 0.5))
    return Slabs.spread(rho, power / rho, components)


def _vamp(data: Regression, column: int, components: int, steps: int) -> tuple[Fit, bool]:
    """Run at most `steps` steps of VAMP, with an EM update of the prior and the noise in each.

    Return the fit to right-hand side `column`, and whether the run converged.
    """
    (left, values, right), y = data.svd, data.targets[:, column]
    (rows, size), along = data.matrix.shape, y @ left
    outside, spare = data.least_squares_residuals(column)
    mu, tau, noise = np.zeros(size), y @ y / np.sum(values**2), np.mean(y**2) / 100
    slabs, weights, least = first_slabs(rows, size, tau, components), mu, 1e-18 * noise
    step = 0
    while True:
        # The linear step, for weights drawn from N(mu, tau).
        kept, misfit = noise / (noise + tau * values**2), along - values * (right @ mu)
        used, residual = np.sum(1 - kept), outside + left @ (kept * misfit)
        r = mu + size / used * ((1 - kept) * misfit / values) @ right
        r_variance = tau * (size - len(values) + kept.sum()) / used
        estimate = residual @ residual / (rows - len(values) + kept.sum())
        noise = max(np.clip(estimate, noise / 2, 2 * noise), least)
        # The prior's step, for r = weights + N(0, r_variance).
        zero = np.log(max(1 - slabs.shares.sum(), 1e-12))
        zero -= (np.log(r_variance) + r**2 / r_variance) / 2
        shares = special.softmax(np.vstack([slabs.log_densities(r, r_variance), zero]), axis=0)
        gains = slabs.variances / (slabs.variances + r_variance)
        means = slabs.means + gains * (r - slabs.means)
        old, weights = weights, np.sum(shares[:-1] * means, axis=0)
        variance = np.sum(shares[:-1] * ((means - weights) ** 2 + gains * r_variance), axis=0)
        variance += shares[-1] * weights**2
        slabs = Slabs.fitted(shares[:-1], means, gains * r_variance)
        slope, damping = np.clip(variance.mean() / r_variance, 1e-6, 0.99), _DAMPING * (step > 0)
        mu = damping * mu + (1 - damping) * (weights - slope * r) / (1 - slope)
        tau = (damping * tau**0.5 + (1 - damping) * (r_variance * slope / (1 - slope)) ** 0.5) ** 2
        change = np.sqrt(np.sum((weights - old) ** 2) / variance.sum())
        if not change > _SETTLED or (step := step + 1) == steps:
            cv_residuals, is_settled = residual / (spare + left**2 @ kept), change < 30 * _SETTLED
            fit = Fit(
                "vamp", weights, cv_residuals, 1 - shares[-1], np.sqrt(variance), float(noise)
            )
            return fit, is_settled
