"""This module trains an image denoiser on patches of photographs."""

from __future__ import annotations  # So that help() shows the short names of types.

from collections.abc import Callable, Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from gamp_jax._utils import checks
from gamp_jax.learning.tuning import Tuned, adam, tune

_SIDE = 40
"""A patch is a square with this many pixels a side."""
_BATCH, _PATCHES = 8, 8192
"""Each iteration draws a batch of the first size from a stock of the second."""


def tune_on_images(
    denoiser: Callable[[Array, Array], Array],
    images: Sequence[ArrayLike],
    *,
    noise: tuple[float, float] = (0.02, 0.6),
    iterations: int = 5000,
    key: Array | None = None,
    progress: bool | None = None,
) -> Tuned:
    """Train `denoiser` to remove white noise from patches of grey images.

    Within AMP a denoiser sees just such noise, so a better one at every level of noise makes a
    better run. This costs far less than tuning through all the steps.

    Args:
        denoiser: a Module that maps (noisy image, noise variance) to an estimate, such as
            `denoisers.Convolutional`. All of its parameters are trained.
        images: two-dimensional arrays of any sizes, with at least 40 pixels a side.
        noise: the least and the greatest standard deviation of the noise. The default suits pixels
            from 0 to 1.
        iterations: the number of updates by Adam.
        key: draws the batches and the noise. By default it is a fixed one.
        progress: whether to show a bar. By default one shows on a terminal or in a notebook.

    Returns:
        A `Tuned`, whose model is the trained denoiser and whose history is in dB.
    """
    key = jax.random.key(0) if key is None else checks.key(key)
    levels = checks.increasing("noise", checks.vector("noise", noise, 2), 2)
    checks.positive("The least noise", levels[0])
    return tune(
        denoiser,
        lambda whole: whole,
        through=_DenoisingLoss(jnp.asarray(_patches(images), float), jnp.log(levels)),
        optimiser=adam(5e-3, checks.count("iterations", iterations)),
        iterations=iterations,
        key=key,
        progress=progress,
    )


class _DenoisingLoss(eqx.Module):
    """A `_DenoisingLoss` scores a denoiser on a random batch of noisy patches.

    The loss is the mean over patches of the error relative to the noise, in dB.
    """

    patches: Array
    log_noise: Array
    """The logarithm of the noise's deviation is uniform between these two values."""

    def __call__(self, denoiser: Callable[[Array, Array], Array], key: Array) -> Array:
        keys, dtype = jax.random.split(key, 3), self.patches.dtype
        clean = jax.random.choice(keys[0], self.patches, (_BATCH,))
        deviations = jnp.exp(jax.random.uniform(keys[1], (_BATCH,), dtype, *self.log_noise))
        noisy = clean + deviations[:, None, None] * jax.random.normal(keys[2], clean.shape, dtype)
        errors = jnp.mean((jax.vmap(denoiser)(noisy, deviations**2) - clean) ** 2, axis=(1, 2))
        # The floor keeps flat patches, whose error can be tiny, from taking over.
        return jnp.mean(10 * jnp.log10(errors / deviations**2 + 0.03))


def _patches(images: Sequence[ArrayLike]) -> np.ndarray:
    """Return random patches of the images at up to three scales, turned and mirrored at random."""
    checks.count("The number of images", len(images))
    sources = []
    for index, values in enumerate(images):
        image = np.asarray(checks.finite(f"images[{index}]", values), float)
        checks.shape(f"images[{index}], a grey image,", image, (None, None))
        checks.count(f"The shorter side of images[{index}]", min(image.shape), least=_SIDE)
        sources += [downsampled(image, k) for k in (1, 2, 4) if min(image.shape) >= k * _SIDE]
    rng, patches = np.random.default_rng(0), []
    for index in range(_PATCHES):
        image = sources[index % len(sources)]
        top, left = rng.integers(np.array(image.shape) - _SIDE + 1)
        patch = np.rot90(image[top : top + _SIDE, left : left + _SIDE], int(rng.integers(4)))
        patches.append(patch.T if rng.random() < 0.5 else patch)
    return np.array(patches)


def downsampled(image: np.ndarray, factor: int) -> np.ndarray:
    """Return the image made `factor` times smaller, by averaging over squares of pixels."""
    rows, columns = (side // factor for side in image.shape)
    squares = image[: rows * factor, : columns * factor].reshape(rows, factor, columns, factor)
    return squares.mean(axis=(1, 3))
