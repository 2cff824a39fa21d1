"""Coordinate descent and Newton steps on an elastic net, given the Gram matrix of its columns.

The objective is ‖y − A w‖²/2 + l1·‖w‖₁ + l2·‖w‖²/2. Throughout, `gram` is AᵀA, `weights` is w, and
`pulls` is Aᵀ(y − A w). The kernels update the last two in place.
"""

import numpy as np

from gamp_jax._backend.cpu.kernel_cache import jitted

_MEMORY = 5
"""Each of Anderson's extrapolations is made from this many passes."""
_MOST_HELD = 100
"""One Newton step may stop at most this many weights at 0."""


@jitted
def coordinate_descent_passes(
    gram: np.ndarray,
    weights: np.ndarray,
    pulls: np.ndarray,
    l1: float,
    l2: float,
    slack: float,
    most: int | np.integer,
) -> int:
    """Run passes of cyclic coordinate descent on the elastic net, and return their number.

    They stop when no condition of optimality fails by more than `slack`, or after `most` passes.
    `weights` and `pulls` = Aᵀ(y − A w) are updated in place. `gram` = AᵀA may have spare room.
    """
    size = len(weights)
    past = np.empty((_MEMORY + 1, 2, size))
    for count in range(most):
        if count % _MEMORY and _violation(weights, pulls, l1, l2) <= slack:
            return count
        _remember(past[count % _MEMORY], weights, pulls)
        for j in range(size):
            row, field = gram[j], pulls[j] + gram[j, j] * weights[j]
            excess = abs(field) - l1
            new = np.sign(field) * excess / (row[j] + l2) if excess > 0 and row[j] > 0 else 0.0
            change = new - weights[j]
            if change != 0:
                weights[j] = new
                _subtract(pulls, change, row)
        # A pass always comes last, since only it makes weights exactly 0.
        if (count + 1) % _MEMORY == 0 and count + 1 < most:
            _remember(past[_MEMORY], weights, pulls)
            _extrapolate(past, weights, pulls, l1, l2)
    return int(most)


@jitted
def _violation(weights: np.ndarray, pulls: np.ndarray, l1: float, l2: float) -> float:
    """Return the largest amount by which a weight fails its condition of optimality."""
    worst = 0.0
    for j in range(len(weights)):
        pull = pulls[j] - l2 * weights[j]
        worst = max(worst, abs(pull - np.sign(weights[j]) * l1) if weights[j] else abs(pull) - l1)
    return worst


@jitted
def newton_step_on_support(
    gram: np.ndarray,
    factor: np.ndarray,
    support: np.ndarray,
    weights: np.ndarray,
    pulls: np.ndarray,
    l1: float,
    l2: float,
) -> None:
    """Move `weights` towards the elastic net's minimiser among those with the present signs.

    A weight that reaches 0 on the way stays there. `weights` and `pulls` are updated in place, and
    only if the objective falls. `support` holds the indices of the weights that are not 0, and
    `factor` is the lower Cholesky factor of AᵀA + l2·I on those.
    """
    size, new = len(support), np.empty((2, len(weights)))
    _remember(new, weights, pulls)
    step, held = np.empty(size), np.empty(size, np.int64)
    responses = np.zeros((min(size, _MOST_HELD), size))
    for k, j in enumerate(support):
        step[k] = pulls[j] - l2 * weights[j] - l1 * np.sign(weights[j])
    _solve(factor, step)
    for count in range(len(responses)):
        first, time = -1, 1.0
        for k, j in enumerate(support):
            if step[k] * new[0, j] < 0 and -new[0, j] / step[k] < time:
                first, time = k, -new[0, j] / step[k]
        for k, j in enumerate(support):
            new[0, j] += time * step[k]
            step[k] *= 1 - time
        if first < 0:
            break
        # How the others respond to this weight, given that the earlier ones are held.
        response, held[count], new[0, support[first]] = responses[count], first, 0
        response[first] = 1
        _solve(factor, response)
        for earlier in range(count):
            other = responses[earlier]
            _subtract(response, response[held[earlier]] / other[held[earlier]], other)
        _subtract(step, step[first] / response[first], response)
        for earlier in range(count + 1):
            step[held[earlier]] = 0
    for j in support:
        _subtract(new[1], new[0, j] - weights[j], gram[j])
    _move_if_lower(weights, pulls, new, l1, l2)


def cholesky_solve(factor: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return (L Lᵀ)⁻¹ `values`, for the lower Cholesky `factor` L and a matrix of `values`.

    SciPy's `cho_solve` takes over twice as long for one column, which is the usual case.
    """
    columns = values.T.copy()
    for column in columns:
        _solve(factor, column)
    return columns.T


@jitted
def _solve(factor: np.ndarray, vector: np.ndarray) -> None:
    """Replace `vector` by (L Lᵀ)⁻¹ `vector`, for the lower Cholesky `factor` L."""
    for k in range(len(vector)):
        row, total = factor[k], vector[k]
        for i in range(k):
            total -= row[i] * vector[i]
        vector[k] = total / row[k]
    for k in range(len(vector) - 1, -1, -1):
        vector[k] /= factor[k, k]
        _subtract(vector[:k], vector[k], factor[k])


@jitted
def _subtract(vector: np.ndarray, multiple: float, other: np.ndarray) -> None:
    """Subtract a `multiple` of the start of `other` from `vector`, in place."""
    for i in range(len(vector)):
        vector[i] -= multiple * other[i]


@jitted
def _move_if_lower(
    weights: np.ndarray, pulls: np.ndarray, new: np.ndarray, l1: float, l2: float
) -> None:
    """Replace `weights` and `pulls` by the two rows of `new`, if that lowers the objective."""
    rise = 0.0
    for j in range(len(weights)):
        slope = l2 * (new[0, j] + weights[j]) - pulls[j] - new[1, j]
        rise += (new[0, j] - weights[j]) * slope / 2 + l1 * (abs(new[0, j]) - abs(weights[j]))
    if rise < 0:
        for j in range(len(weights)):
            weights[j], pulls[j] = new[0, j], new[1, j]


@jitted
def _remember(place: np.ndarray, weights: np.ndarray, pulls: np.ndarray) -> None:
    """Copy `weights` and `pulls` into the two rows of `place`."""
    for j in range(len(weights)):
        place[0, j], place[1, j] = weights[j], pulls[j]


@jitted
def _extrapolate(
    past: np.ndarray, weights: np.ndarray, pulls: np.ndarray, l1: float, l2: float
) -> None:
    """Take Anderson's step from the `past` weights and pulls, if it lowers the objective.

    The step goes to the mixture of past iterates whose mixed change is least.
    """
    system, shares = np.zeros((_MEMORY, _MEMORY)), np.ones(_MEMORY)
    for a in range(_MEMORY):
        for b in range(_MEMORY):
            product = 0.0
            for j in range(len(weights)):
                product += (past[a + 1, 0, j] - past[a, 0, j]) * (past[b + 1, 0, j] - past[b, 0, j])
            system[a, b] = product * (1 + 1e-10 * (a == b))
    for pivot in range(_MEMORY):  # Gauss-Jordan: numba's own solver takes seconds to compile.
        for a in range(_MEMORY):
            multiple = (a != pivot) * system[a, pivot] / system[pivot, pivot]
            shares[a] -= multiple * shares[pivot]
            for b in range(_MEMORY):
                system[a, b] -= multiple * system[pivot, b]
    total, mixed = 0.0, np.zeros((2, len(weights)))
    for a in range(_MEMORY):
        shares[a] /= system[a, a]
        total += shares[a]
    for a in range(_MEMORY):
        for j in range(len(weights)):
            mixed[0, j] += shares[a] / total * (past[a + 1, 0, j] - weights[j])
            mixed[1, j] += shares[a] / total * (past[a + 1, 1, j] - pulls[j])
    for j in range(len(weights)):
        mixed[0, j], mixed[1, j] = mixed[0, j] + weights[j], mixed[1, j] + pulls[j]
    _move_if_lower(weights, pulls, mixed, l1, l2)
