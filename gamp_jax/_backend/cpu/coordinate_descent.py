"""Coordinate descent and Newton steps on an elastic net, given the Gram matrix of its columns."""

from typing import Any

import numpy as np

from gamp_jax._backend.cpu.kernel_cache import jitted

_MEMORY = 5
"""The sweeps from which each extrapolation (Anderson's) is made."""
_MOST_HELD = 100


@jitted
def sweep(
    gram: Any, weights: Any, pulls: Any, l1: float, l2: float, slack: float, most: int
) -> int:
    """Update `weights` and `pulls`, which are Aᵀ(y − A w), until no condition of optimality fails
    by more than `slack`. Return the sweeps taken, at `most`. `gram` may have spare room.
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
        # A sweep always comes last, since only it makes weights exactly 0.
        if (count + 1) % _MEMORY == 0 and count + 1 < most:
            _remember(past[_MEMORY], weights, pulls)
            _extrapolate(past, weights, pulls, l1, l2)
    return most


@jitted
def _violation(weights: Any, pulls: Any, l1: float, l2: float) -> float:
    worst = 0.0
    for j in range(len(weights)):
        pull = pulls[j] - l2 * weights[j]
        worst = max(worst, abs(pull - np.sign(weights[j]) * l1) if weights[j] else abs(pull) - l1)
    return worst


@jitted
def newton(
    gram: Any, factor: Any, support: Any, weights: Any, pulls: Any, l1: float, l2: float
) -> None:
    """Move towards the minimiser that has the present signs. A weight that reaches 0 stays there.

    `factor` is the lower Cholesky factor of the system on the `support`.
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


def solve_columns(factor: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Divide `values` by the matrix whose lower Cholesky factor is given."""
    columns = values.T.copy()
    for column in columns:
        _solve(factor, column)
    return columns.T


@jitted
def _solve(factor: Any, vector: Any) -> None:
    for k in range(len(vector)):
        row, total = factor[k], vector[k]
        for i in range(k):
            total -= row[i] * vector[i]
        vector[k] = total / row[k]
    for k in range(len(vector) - 1, -1, -1):
        vector[k] /= factor[k, k]
        _subtract(vector[:k], vector[k], factor[k])


@jitted
def _subtract(vector: Any, multiple: float, other: Any) -> None:
    for i in range(len(vector)):
        vector[i] -= multiple * other[i]


@jitted
def _move_if_lower(weights: Any, pulls: Any, new: Any, l1: float, l2: float) -> None:
    """`new` holds other weights and their pulls."""
    rise = 0.0
    for j in range(len(weights)):
        slope = l2 * (new[0, j] + weights[j]) - pulls[j] - new[1, j]
        rise += (new[0, j] - weights[j]) * slope / 2 + l1 * (abs(new[0, j]) - abs(weights[j]))
    if rise < 0:
        for j in range(len(weights)):
            weights[j], pulls[j] = new[0, j], new[1, j]


@jitted
def _remember(place: Any, weights: Any, pulls: Any) -> None:
    for j in range(len(weights)):
        place[0, j], place[1, j] = weights[j], pulls[j]


@jitted
def _extrapolate(past: Any, weights: Any, pulls: Any, l1: float, l2: float) -> None:
    """Move to the mixture of past iterates whose mixed step is least, if the objective falls."""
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
