"""The demo and `train` read photographs here, and the demo's denoiser is here too."""

import math
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array
from matplotlib import cbook, image
from scipy import fft, ndimage

_PATCH = 8
"""The denoiser works on square patches with this many pixels to a side."""


def read_grey(path: Path) -> np.ndarray:
    """Return the brightness of each pixel of an image file, from 0 to 1."""
    try:
        pixels = image.imread(path)
    except (SyntaxError, OSError) as error:  # Pillow reports a broken PNG as bad syntax.
        raise ValueError(f"{path} is not an image that can be read: {error}.") from None
    if np.issubdtype(pixels.dtype, np.integer):
        pixels = pixels / np.iinfo(pixels.dtype).max
    return pixels if pixels.ndim == 2 else pixels[..., :3].mean(axis=2)


def load_photograph(side: int) -> np.ndarray:
    """Return matplotlib's portrait of Grace Hopper as `side`×`side` grey values from 0 to 1."""
    grey = read_grey(Path(str(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False))))
    grey = grey[: grey.shape[1]]
    zoom = side / len(grey)
    small = ndimage.zoom(ndimage.gaussian_filter(grey, 0.4 / zoom), zoom, order=1)
    return np.asarray(small, np.float32)


def patch_denoiser(noisy: Array, variance: Array) -> Array:
    """Shrink the DCT of every 8×8 patch of a square image, and return the average of the patches.

    The image comes and goes as a flat vector, and `variance` (σ²) is that of its noise. Each
    coefficient c becomes c·c⁴/(c⁴ + (7σ²)²), which is a smooth threshold at about 2.6σ.
    """
    side = math.isqrt(len(noisy))
    transform = jnp.asarray(fft.dct(np.eye(_PATCH), axis=0, norm="ortho"), noisy.dtype)
    blocks = -(-side // _PATCH) + 1
    span = blocks * _PATCH
    padded = jnp.pad(noisy.reshape(side, side), (_PATCH, span - side), mode="symmetric")

    def add(total: Array, corner: Array) -> tuple[Array, None]:
        """Add the denoised image from one tiling by patches, which starts at `corner`."""
        start = corner[0], corner[1]
        patches = lax.dynamic_slice(padded, start, (span, span)).reshape((blocks, _PATCH) * 2)
        spectra = jnp.einsum("ai,bj,xiyj->xayb", transform, transform, patches)
        spectra *= spectra**4 / (spectra**4 + (7 * variance) ** 2)
        patches = jnp.einsum("ai,bj,xayb->xiyj", transform, transform, spectra).reshape(span, span)
        return total + lax.dynamic_slice(patches, [_PATCH - x for x in start], (side, side)), None

    corners = jnp.array(list(np.ndindex(_PATCH, _PATCH)), jnp.int32) + 1
    return lax.scan(add, jnp.zeros((side, side), noisy.dtype), corners)[0].ravel() / _PATCH**2


def psnr(picture: np.ndarray, original: np.ndarray) -> float:
    """Return the peak signal-to-noise ratio −10 log₁₀(MSE) in dB, for pixels from 0 to 1."""
    return float(-10 * np.log10(np.mean((picture - original) ** 2)))
