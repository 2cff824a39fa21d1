"""These denoisers have parameters to tune. Each maps r = x + N(0, variance) to an estimate of x."""

import abc
import math
from collections.abc import Callable, Sequence
from itertools import pairwise

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, PyTree

from gamp_jax._utils import checks
from gamp_jax._utils.numerics import cast, contract, divide, safe_sqrt
from gamp_jax.engine.rules import Regularity
from gamp_jax.factors.penalties import soft_threshold
from gamp_jax.ranges import Constant, Positive


class AbstractDenoiser(eqx.Module):
    """A denoiser is a function `(r, variance) -> estimate` with parameters.

    It makes the same promises about itself as a `Rule`, and may differ from step to step.
    """

    @property
    def rowwise(self) -> bool:
        """Return whether each row of the estimate depends on that row of r alone."""
        return True

    @property
    def regularity(self) -> Regularity | None:
        """Return how smooth the denoiser is, as in `Rule`, or None to have that found out."""
        return "smooth"

    @property
    def varying_steps(self) -> int:
        """Return the number of steps over which the denoiser changes, or 0 if it never does."""
        return 0

    @abc.abstractmethod
    def denoise(self, noisy: Array, deviation: Array) -> Array:
        """Return the estimate of x from `noisy` = x + N(0, `deviation`²)."""

    def __call__(self, noisy: ArrayLike, variance: ArrayLike) -> Array:
        noisy = jnp.asarray(noisy)
        deviation = safe_sqrt(jnp.asarray(variance, noisy.real.dtype))
        if deviation.ndim == 2 and noisy.ndim == 2:
            deviation = jnp.diagonal(deviation)[None]
        return cast(self, deviation.dtype).denoise(noisy, deviation)

    def at_step(self, step: Array) -> "AbstractDenoiser":
        """Return the denoiser that makes estimate number `step`, counted from 0."""
        return self


class SoftThreshold(AbstractDenoiser):
    """The estimate is `gain` times the soft threshold of r at `multiple` noise deviations."""

    multiple: Positive
    gain: Positive

    def __init__(self, multiple: ArrayLike = 1.5, gain: ArrayLike = 1.0) -> None:
        self.multiple = checks.positive("multiple", multiple)
        self.gain = checks.positive("gain", gain)

    @property
    def regularity(self) -> Regularity:
        return "continuous"

    def denoise(self, noisy: Array, deviation: Array) -> Array:
        return self.gain * soft_threshold(noisy, self.multiple * deviation)


class Spline(AbstractDenoiser):
    """The estimate is r − σ s(r/σ), for the noise deviation σ and a cubic spline s.

    The spline has `knots` coefficients, and is level beyond ±`reach`. The denoiser starts as a
    smoothed soft threshold, and scales with its input.
    """

    coefficients: Array
    reach: float = eqx.field(static=True)

    def __init__(self, knots: int = 25, reach: float = 6.0) -> None:
        self.reach = float(checks.positive("reach", reach))
        places = np.linspace(-self.reach, self.reach, checks.count("knots", knots, least=4))
        self.coefficients = checks.finite("coefficients", places.clip(-1.5, 1.5))

    def denoise(self, noisy: Array, deviation: Array) -> Array:
        last = len(self.coefficients) - 1
        place = jnp.clip((divide(noisy, deviation) / self.reach + 1) * last / 2, -1, last + 1)
        left = jnp.floor(lax.stop_gradient(place))
        t, index = place - left, left.astype(jnp.int32)
        shares = (1 - t) ** 3, 4 + t**2 * (3 * t - 6), 4 + (1 - t) ** 2 * (-3 * t - 3), t**3
        spline = sum(
            share * self.coefficients[jnp.clip(index + offset, 0, last)]
            for offset, share in enumerate(shares, start=-1)
        )
        return noisy - deviation * spline / 6


class MLP(AbstractDenoiser):
    """A small network sees one coordinate and the noise level, and gives r a gain and a shift.

    It starts as a smooth threshold at two deviations.

    Args:
        width, depth: the units in a hidden layer, and the number of such layers.
        scale: the typical size of the signal's non-zero entries.
    """

    weights: tuple[Array, ...]
    biases: tuple[Array, ...]
    scale: Constant

    def __init__(self, key: Array, width: int = 16, depth: int = 2, scale: ArrayLike = 1.0) -> None:
        widths = [4, *[checks.count("width", width)] * checks.count("depth", depth), 2]
        self.weights = _initial(key, list(pairwise(widths)), 1.0)
        self.biases = tuple(checks.finite("biases", np.zeros(count)) for count in widths[1:])
        self.scale = checks.positive("scale", scale)

    def denoise(self, noisy: Array, deviation: Array) -> Array:
        ratio, level = divide(noisy, deviation), jnp.log(deviation / self.scale + 1e-6) / 3
        evidence = jnp.log1p(ratio**2)
        features = jnp.arcsinh(ratio), evidence - 1, jnp.arcsinh(noisy / self.scale), level + 0.5
        units = jnp.stack(jnp.broadcast_arrays(*features))  # Rows last, where they vectorise.
        for index, (weights, biases) in enumerate(zip(self.weights, self.biases, strict=True)):
            units = contract(weights.T, jnp.tanh(units) if index else units)
            units += biases.reshape((-1,) + (1,) * noisy.ndim)
        return noisy * jax.nn.sigmoid(3 * evidence - 5 + units[0]) + deviation * units[1]


class Convolutional(AbstractDenoiser):
    """A network of 3×3 convolutions finds the noise in a grey image, which is flattened by rows.

    It has no biases and ignores the image's level, so its answer shifts and scales with its input.

    Args:
        shape: the image's height and width. By default any square.
        channels: of each hidden layer.
        dilations: the spacing of each layer's taps.
    """

    kernels: tuple[Array, ...]
    noise_weights: tuple[Array, ...]
    """Each hidden channel adds this much for one deviation of noise."""
    shape: tuple[int, int] | None = eqx.field(static=True)
    dilations: tuple[int, ...] = eqx.field(static=True)

    def __init__(
        self,
        key: Array,
        shape: tuple[int, int] | None = None,
        channels: int = 24,
        dilations: Sequence[int] = (1, 2, 3, 2, 1),
    ) -> None:
        self.dilations = tuple(checks.count("A dilation", dilation) for dilation in dilations)
        depth = checks.count("The number of dilations", len(self.dilations), least=2)
        widths = [1, *[checks.count("channels", channels)] * (depth - 1), 1]
        self.kernels = _initial(key, [(3, 3, *pair) for pair in pairwise(widths)], 2.0)
        self.noise_weights = tuple(checks.finite("weights", np.zeros(n)) for n in widths[1:-1])
        self.shape = shape and (
            checks.count("The height", shape[0]),
            checks.count("The width", shape[1]),
        )

    @property
    def rowwise(self) -> bool:
        return False

    @property
    def regularity(self) -> Regularity:
        return "continuous"

    def denoise(self, noisy: Array, deviation: Array) -> Array:
        shape = self.shape or (math.isqrt(noisy.size),) * 2
        if noisy.ndim != 2 and math.prod(shape) != noisy.size:
            raise ValueError(
                f"{noisy.size} pixels do not make an image of shape {shape}. Give the denoiser "
                "its shape=, and state evolution its size= or priors.Examples."
            )
        image = noisy if noisy.ndim == 2 else noisy.reshape(shape)
        units = jnp.pad(image, self.dilations[0], mode="reflect")[None, :, :, None]
        kernels = (
            self.kernels[0] - self.kernels[0].mean(axis=(0, 1), keepdims=True),
            *self.kernels[1:],
        )
        for index, (kernel, dilation) in enumerate(zip(kernels, self.dilations, strict=True)):
            units = lax.conv_general_dilated(
                units,
                kernel,
                window_strides=(1, 1),
                padding="SAME" if index else "VALID",
                rhs_dilation=(dilation, dilation),
                dimension_numbers=("NHWC", "HWIO", "NHWC"),
                precision="highest",
            )
            if index < len(self.noise_weights):
                units = jax.nn.relu(units + deviation * self.noise_weights[index][None, None, None])
        return noisy - units.reshape(noisy.shape)


class PerStep(AbstractDenoiser):
    """Each of the first `steps` steps has a copy of `denoiser` with its own parameters.

    The last copy serves all later steps.
    """

    copies: PyTree
    """This is the denoiser, with a leading axis of steps on every array."""

    def __init__(self, denoiser: Callable[[Array, Array], Array], steps: int) -> None:
        checks.instance("denoiser", denoiser, eqx.Module, "an equinox Module")
        if not callable(denoiser):
            raise TypeError(f"denoiser must take (r, variance), and {denoiser!r:.80} does not.")
        steps = checks.count("steps", steps)
        self.copies = jax.tree.map(
            lambda x: x[None].repeat(steps, axis=0) if eqx.is_inexact_array(x) else x, denoiser
        )

    @property
    def steps(self) -> int:
        """Return the number of copies of the denoiser."""
        return max(map(len, filter(eqx.is_inexact_array, jax.tree.leaves(self.copies))), default=1)

    @property
    def varying_steps(self) -> int:
        return self.steps

    @property
    def rowwise(self) -> bool:
        return isinstance(self.copies, AbstractDenoiser) and self.copies.rowwise

    @property
    def regularity(self) -> Regularity | None:
        return self.copies.regularity if isinstance(self.copies, AbstractDenoiser) else None

    def denoise(self, noisy: Array, deviation: Array) -> Array:
        return self.at_step(jnp.int32(2**30))(noisy, deviation**2)

    def at_step(self, step: Array) -> PyTree:
        def pick(x: PyTree) -> PyTree:
            return jnp.asarray(x)[jnp.clip(step, 0, len(x) - 1)] if eqx.is_inexact_array(x) else x

        return jax.tree.map(pick, self.copies)


def _initial(key: Array, shapes: list[tuple[int, ...]], gain: float) -> tuple[Array, ...]:
    """Return random weights of these `shapes`, of variance `gain`/fan-in, but zeros for the last.

    Such layers keep the size of their input, and the whole network starts by giving 0.
    """
    rng = checks.host_generator(key)
    weights = [rng.normal(0, (gain / math.prod(shape[:-1])) ** 0.5, shape) for shape in shapes]
    return tuple(checks.finite("weights", w) for w in (*weights[:-1], np.zeros(shapes[-1])))
