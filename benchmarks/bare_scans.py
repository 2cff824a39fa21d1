"""The task as bare `lax.scan`s, written for this one model, to compare compile times with.

Each runs the algorithm of the library's function, with its defaults: an Onsager term from
`jax.jvp`, the residual safeguard and the variance floor, early stopping with a status, and the
three metrics of each step.
"""

import jax
import jax.numpy as jnp
from jax import lax

from benchmarks.task import ALPHA, STEPS


def _denoise(field, precision, rho):
    slab = field / (1 + precision)
    odds = field * slab / 2 + jnp.log(rho / (1 - rho)) - jnp.log1p(precision) / 2
    return jax.nn.sigmoid(odds) * slab


def _scan(forward, backward, memory, y, truth, rho, noise, alpha, mean=jnp.mean):
    """`forward` and `backward` are `(memory, message, onsager term, step) -> (field, memory)`."""

    def advance(estimate, variance, score, old_mean, memory, step, metrics, status):
        omega, memory = forward(memory, estimate, variance * score, step)
        residual = jnp.mean((y - omega) ** 2)
        moving = jnp.minimum(100 * jnp.mean((omega - old_mean) ** 2) / residual, 1)
        total = (1 - moving) * (variance + noise) + moving * jnp.maximum(residual, noise)
        total = jnp.maximum(total, 1e-12 * jnp.mean(y**2))
        score, precision = (y - omega) / total, alpha / total
        field, memory = backward(memory, score, -precision * estimate, step)
        new, slope = jax.jvp(
            lambda b: _denoise(b, precision, rho), (field,), (jnp.ones_like(field),)
        )
        power = mean(new**2)
        change = jnp.sqrt(mean((new - estimate) ** 2) / power)
        status = jnp.where(jnp.isfinite(change), (change < 2e-6).astype(int), 2)
        overlap = jnp.abs(mean(new * truth)) / jnp.sqrt(power * mean(truth**2))
        metrics = mean((new - truth) ** 2), overlap, mean((new != 0).astype(new.dtype))
        return new, mean(slope), score, omega, memory, step + 1, metrics, status

    def body(carry, _):
        carry = lax.cond(carry[-1] == 0, advance, lambda *same: same, *carry)
        return carry, carry[-2]

    zeros = jnp.zeros_like(y)
    start = jnp.zeros_like(truth), rho, zeros, zeros, memory, 0, (zeros[0],) * 3, 0
    (estimate, *_, steps, _, status), metrics = lax.scan(body, start, length=STEPS)
    return metrics[0], metrics, estimate, steps, status


@jax.jit
def solve(matrix, y, truth, rho, noise):
    def forward(memory, message, onsager, step):
        return matrix @ message - onsager, memory

    def backward(memory, message, onsager, step):
        return message @ matrix - onsager, memory

    return _scan(forward, backward, None, y, truth, rho, noise, len(y) / len(truth))


def _lazy_product(own, other, vector, slot):
    """Each side is (orthonormal directions, their images); unused images hold fresh noise."""
    directions, images = own
    first = directions @ vector
    remainder = vector - first @ directions
    second = directions @ remainder
    remainder -= second @ directions
    norm = jnp.linalg.norm(remainder)
    kept = norm > 1e-7 * jnp.linalg.norm(vector)
    direction = jnp.where(kept, remainder / jnp.where(kept, norm, 1), 0)
    image = images[slot] + (other[1] @ direction - other[0] @ images[slot]) @ other[0]
    own = directions.at[slot].set(direction), images.at[slot].set(image)
    return (first + second).at[slot].set(norm * kept) @ own[1], own


def _simulate(key, rho, noise, size):
    rows, keys = round(ALPHA * size), jax.random.split(key, 5)
    truth = jax.random.normal(keys[0], (size,)) * jax.random.bernoulli(keys[1], rho, (size,))
    images = jax.random.normal(keys[2], (STEPS + 1, rows)) / size**0.5
    right = jnp.zeros((STEPS + 1, size)).at[0].set(truth / jnp.linalg.norm(truth)), images
    left = jnp.zeros((STEPS, rows)), jax.random.normal(keys[3], (STEPS, size)) / size**0.5
    y = jnp.linalg.norm(truth) * images[0] + noise**0.5 * jax.random.normal(keys[4], (rows,))

    def forward(memory, message, onsager, step):
        product, right = _lazy_product(*memory, message, step + 1)
        return product - onsager, (right, memory[1])

    def backward(memory, message, onsager, step):
        product, left = _lazy_product(*memory[::-1], message, step)
        return product - onsager, (memory[0], left)

    return _scan(forward, backward, (right, left), y, truth, rho, noise, ALPHA)


simulate = jax.jit(_simulate, static_argnums=3)


@jax.jit
def state_evolution(uniforms, rho, noise, alpha):
    """`uniforms`: scrambled Sobol points, [replicas, 3, samples]."""

    def replica(uniforms):
        normals = 2**0.5 * lax.erf_inv(2 * uniforms - 1)
        active = uniforms[1] < 0.5
        weights = jnp.where(active, 2 * rho, 2 * (1 - rho))
        truth = jnp.where(active, normals[0], 0)

        def mean(values):
            return jnp.mean(weights * values)

        scale = jnp.sqrt(mean(truth**2))
        y = scale * normals[0] + noise**0.5 * normals[1]

        def forward(memory, message, onsager, step):
            along = mean(message * truth) / scale
            remainder = message - along * truth / scale
            across = jnp.sqrt(mean(remainder**2))
            direction = jnp.where(across > 0, remainder / across, 0)
            return along * normals[0] + across * normals[2], direction

        def backward(direction, message, onsager, step):
            signal = jnp.mean(message * normals[0]) * truth / scale
            signal += jnp.mean(message * normals[2]) * direction
            deviation = jnp.sqrt(alpha * jnp.mean(message**2))
            return alpha * signal - onsager + deviation * normals[2], direction

        return _scan(forward, backward, jnp.zeros_like(y), y, truth, rho, noise, alpha, mean)[1]

    metrics = lax.map(replica, uniforms)
    means = [m.mean(axis=0) for m in metrics]
    return means[0], means, [m.std(axis=0, ddof=1) / len(m) ** 0.5 for m in metrics]
