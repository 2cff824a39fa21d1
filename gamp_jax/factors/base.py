"""The four kinds of factor: priors and penalties on the signal, channels and losses on the data.

On the input side, a field B and a precision a tilt the law of x by exp(B x − a x²/2), and the
message is an estimate x̂. On the output side, z = A x has a mean ω and a variance V, and the
message is the score g = (ẑ − ω)/V.

Methods act on each row by itself, and a factor declares the shape of a row. Where rows are
numbers, a and V are scalars or have one value a row. Where rows have q entries, they are q×q.
"""

import abc
from typing import ClassVar, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from gamp_jax._utils import checks
from gamp_jax._utils.numerics import cast, contract, last_axis, squared, working_dtype
from gamp_jax._utils.quadrature import Landmark, legendre, panels
from gamp_jax.engine.rules import Regularity
from gamp_jax.engine.vertex import At, Rows
from gamp_jax.factors.coupled import coupled_step_by_row

RowShape = tuple[int, ...]
"""One row of a variable has the shape () if it is a number, and (q,) if it has q columns."""

Number = Array | float
"""A parameter is an array, or a Python float if it is a constant that is known before tracing."""


class AbstractFactor(eqx.Module):
    """A factor maps each input row to an output row, and declares what models need to know of it.

    The input is the field B on the input side, and z on the output side. The output is x or y.
    """

    regularity: ClassVar[Regularity] = "smooth"
    """The message is this smooth as a function of the input, in the sense of `Rule`."""
    teacher_only: ClassVar[str | None] = None
    """A factor that can draw data but not fit them gives here the advice to show its user."""

    @property
    def input_row_shape(self) -> RowShape | None:
        """Return the shape of one input row, or None if any that `shapes` allows will do."""
        return None

    def output_row_shape(self, input_shape: RowShape) -> RowShape:
        """Return the shape of the output row for an input row of this shape. By default the same.

        A channel with q inputs and one label, such as a committee machine, returns ().
        """
        return input_shape

    @property
    def shapes(self) -> tuple[int, ...]:
        """Return the numbers of axes that the whole input may have: 1, or 2 with columns."""
        return (1 + len(self.input_row_shape or ()),)

    def accepts(self, shape: RowShape) -> bool:
        """Return whether an input row may have this shape."""
        return 1 + len(shape) in self.shapes and self.input_row_shape in (None, shape)

    @property
    def joins_columns(self) -> bool:
        """Return whether the columns of a matrix y form one problem, rather than one each."""
        return not self.accepts(())

    @property
    def takes_complex(self) -> bool:
        """Return whether the input may be complex."""
        return False

    def row_weights(self) -> Array | None:
        """Return the weight of each row's term, or None if the factor treats all rows alike."""
        return None


class AbstractInput(AbstractFactor):
    """An input factor states what the student believes about the signal x."""

    @property
    def shapes(self) -> tuple[int, ...]:
        """Return (1, 2) unless a row's shape is fixed, since a law of numbers suits each column."""
        return (1, 2) if self.input_row_shape is None else super().shapes

    @abc.abstractmethod
    def denoise(self, field: Array, precision: Array) -> Array:
        """Return the estimate x̂ for the field B and the precision a."""


class AbstractPenalty(AbstractInput):
    """A penalty's message is its proximal step, the minimiser of penalty(w) + a w²/2 − B w."""

    regularity: ClassVar[Regularity] = "continuous"
    is_norm: ClassVar[bool] = False
    """A penalty that sets this is a sum of norms or their squares, and has `strengthened`."""

    @abc.abstractmethod
    def value(self, weights: Array) -> Array:
        """Return the penalty's terms at `weights`, as an array whose sum is the penalty."""

    @abc.abstractmethod
    def shrink(self, field: Array, precision: Array) -> Array:
        """Return the minimiser of penalty(w) + a w²/2 − B w, for an a that is not a matrix.

        The precision a is a scalar, or has a shape that broadcasts with the field B.
        """

    def elastic_net(self) -> tuple[Number, Number] | None:
        """Return (l1, l2) if the penalty is l1 ‖w‖₁ + l2 ‖w‖²/2, and otherwise None."""
        return None

    def curvature(self) -> Array | None:
        """Return λ if the penalty is λ ‖w‖²/2, whose steps are linear solves, and else None."""
        return None

    def strengthened(self, slope: Array, size: Array) -> "AbstractPenalty":
        """Return the penalty with a larger strength, which adds `slope` to its slope at `size`."""
        raise TypeError(f"{type(self).__name__} is not a norm, and has no strength to raise.")

    def unweighted(self) -> "AbstractPenalty":
        """Return the penalty that `row_weights` multiply, which is this one if there are none."""
        return self

    def denoise(self, field: Array, precision: Array) -> Array:
        if field.ndim < 2:
            return self.shrink(field, precision)
        return coupled_step_by_row(self.shrink, self.curvature(), field, precision)


class AbstractPrior(AbstractInput):
    """A prior is a law P(x) of the signal's rows, and its message is the posterior mean."""

    is_gaussian: ClassVar[bool] = False
    """A prior that sets this is one Gaussian, so its posterior mean is linear in the field."""
    is_log_concave: ClassVar[bool] = False
    """A prior that sets this has a log-concave density, and so one mode however it is tilted."""

    @property
    def columns(self) -> int | None:
        """Return the length q of a row if rows are vectors, and None if they are numbers."""
        return None

    @property
    def input_row_shape(self) -> RowShape | None:
        return None if self.columns is None else (self.columns,)

    @property
    def is_isotropic(self) -> bool:
        """Return whether rotating a row about its mean leaves the law of the row unchanged."""
        return False

    @property
    def signal_length(self) -> int | None:
        """Return the dimension d if the prior draws whole signals, and None for separate rows."""
        return None

    @property
    def normals(self) -> int:
        """Return how many standard normals `draw` takes for each row."""
        return 1

    @abc.abstractmethod
    def posterior(self, field: Array, precision: Array) -> tuple[Array, Array]:
        """Return the mean and the (co)variance of the law ∝ P(x) exp(B x − a x²/2).

        With a field and a precision of 0, they are the prior's own.
        """

    @abc.abstractmethod
    def draw(
        self, normals: Float[Array, "normals rows"], weighted: bool
    ) -> tuple[Array, Array | None]:
        """Map standard normals to one sample a row, and return the samples and their weights.

        The weights are None for equally likely samples, which they must be unless `weighted`.
        """

    @abc.abstractmethod
    def log_density(self, observed: Array, noise: Array) -> Array:
        """Return the log-density of x + N(0, `noise`) at `observed`."""

    def landmarks(self) -> list[Landmark]:
        """Return the places of the law's mass, atoms and kinks, where quadrature puts its nodes."""
        return [Landmark(*self.moments())]

    def moments(self) -> tuple[Array, Array]:
        """Return the prior's mean and (co)variance."""
        zero = jnp.zeros((), working_dtype(self))
        return self.posterior(zero, zero)

    def residual(self, field: Array, precision: Array) -> Array:
        """Return B − a x̂, which is the score of a channel whose additive noise has this law."""
        return field - precision * self.denoise(field, precision)

    def non_zero_share(self) -> Array:
        """Return the probability that x is not 0."""
        return jnp.ones(())

    def scaled(self, factor: float) -> "AbstractPrior":
        """Return the law of `factor` · x. The sparse priors that `recover` learns provide this."""
        raise TypeError(f"{type(self).__name__} cannot be rescaled.")

    def denoise(self, field: Array, precision: Array) -> Array:
        return self.posterior(field, precision)[0]

    def sample(self, key: Array, size: int) -> Array:
        """Draw `size` independent rows from the prior."""
        dtype = working_dtype(self)
        normals = jax.random.normal(checks.key(key), (self.normals, size), dtype)
        return cast(self, dtype).draw(normals, False)[0]


class AbstractOutput(AbstractFactor):
    """An output factor states what the student believes about the observations y, given z.

    A subclass writes `score` for the rows that it declares. One that takes both numbers and
    vectors also writes `row_score`, for the vectors. Callers use `message`, which picks the method.
    """

    is_even: ClassVar[bool] = False
    """A factor that sets this is the same at z and at −z, so a run never leaves a start of 0."""
    needs_complex: ClassVar[bool] = False
    """A factor that sets this takes only a complex z, which may come from a real signal."""
    allows_missing: ClassVar[bool] = False
    """A factor that sets this reads a NaN in y as a missing observation."""

    @property
    def classifies(self) -> bool:
        """Return whether the observations are labels: −1 or +1, or one-hot rows."""
        return False

    @property
    def is_additive(self) -> bool:
        """Return whether the factor depends on y and z through y − z alone."""
        return False

    @property
    def ignores_common_shift(self) -> bool:
        """Return whether adding one number to all the columns of a row of z changes nothing."""
        return False

    @property
    def attains_minimum(self) -> bool:
        """Return whether the factor is known to fit each y best at a finite z.

        The logistic loss, for one, does not: it falls for ever as the margin grows.
        """
        return False

    def message(self, y: Array, mean: Array, variance: Array, at: At | None = None) -> Array:
        """Return the score g = (ẑ − ω)/V, of the shape of ω, whatever the shapes of a row and of V.

        Args:
            y: the observations, [rows, *`output_row_shape`].
            mean: ω, [rows] or [rows, q].
            variance: V, as a scalar or [rows]. With columns these stand for multiples of the
                identity, and V may also be [q, q] or [rows, q, q].
            at: the vertex, over whose rows a factor may average. By default they count equally.
        """
        if mean.ndim == 1:
            return self.score(y, mean, variance)
        if at is None:
            at = At.of_one("signal", mean, variance, variance, Rows(len(mean)), y)
        score = self.even_score if variance.ndim < 2 else self.row_score
        return score(y, mean, variance, at)

    @abc.abstractmethod
    def score(self, y: Array, mean: Array, variance: Array) -> Array:
        """Return g = (ẑ − ω)/V, in a form that does not cancel as V goes to 0.

        Rows are numbers here, unless the factor takes only vectors. It then gets the arguments
        of `row_score`.
        """

    def row_score(self, y: Array, mean: Array, variance: Array, at: At) -> Array:
        """Return g = V⁻¹ (ẑ − ω) for ω of shape [rows, q], and V of [q, q] or [rows, q, q]."""
        if self.accepts(()):
            raise TypeError(f"{type(self).__name__} takes one column, not {mean.shape[1]}.")
        return self.score(y, mean, variance)

    def even_score(self, y: Array, mean: Array, variance: Array, at: At) -> Array:
        """Return `row_score` for V = `variance` · I, where `variance` is a scalar or [rows].

        A factor overrides this only if it has a quicker formula for such a V.
        """
        identity = jnp.eye(mean.shape[1], dtype=variance.dtype)
        return self.row_score(y, mean, contract(variance, identity, 0), at)

    def gaussian_noise(self) -> Number | None:
        """Return σ² if the score is (y − ω)/(σ² + V), as for Gaussian noise, and otherwise None."""
        return None

    def unweighted(self) -> "AbstractOutput":
        """Return the factor that `row_weights` multiply, which is this one if there are none."""
        return self

    def usable_variance(self, mean: Array, variance: Array, at: At) -> Array:
        """Return V, raised to the least value at which the rows of `at` give a useful score."""
        return variance

    def kinks(self) -> list[Number]:
        """Return the values of z at which the factor changes abruptly, whatever y is."""
        return []

    def encode(self, y: ArrayLike) -> Array:
        """Check a user's observations, and return them as `score` takes them."""
        y = checks.finite("y", y, self.takes_complex)
        if self.classifies:
            wanted = f"labels −1 or +1 for {type(self).__name__} (for 0/1 labels pass 2 * y - 1)"
            checks.require("y", y, lambda y: abs(y) == 1, wanted)
        return y


class AbstractLoss(AbstractOutput):
    """A loss takes for ẑ its proximal point, the minimiser of loss(y, z) + (z − ω)²/(2V)."""

    family: ClassVar[Literal["gaussian", "binomial", "multinomial"] | None] = None
    """The loss is the negative log-likelihood of this law, if it is one of these three."""

    @abc.abstractmethod
    def value(self, y: Array, z: Array) -> Array:
        """Return the loss's terms for each row, as an array whose sum is the total loss."""


class AbstractChannel(AbstractOutput):
    """A channel is a law P(y | z), and takes for ẑ the posterior mean under z ~ N(ω, V)."""

    has_finite_outcomes: ClassVar[bool] = False
    """A channel that sets this has few values of y, and `outcomes` lists them all exactly."""

    @property
    def may_be_even(self) -> bool:
        """Return whether P(y | z) can equal P(y | −z), so that a run may need a spectral start."""
        return False

    @property
    def can_draw(self) -> bool:
        """Return whether `draw` works, so that the channel can be a teacher."""
        return True

    def blur(self) -> Number:
        """Return the variance in z over which the channel's own noise smooths its kinks."""
        return 0.0

    @property
    def normals(self) -> int:
        """Return how many standard normals `draw` takes for each entry of a row of z."""
        return 1

    @abc.abstractmethod
    def draw(
        self, normals: Float[Array, "normals rows"], z: Array, weighted: bool
    ) -> tuple[Array, Array | None]:
        """Map standard normals to observations y of `z`, and return y and the rows' weights.

        The weights are None for equally likely rows, which they must be unless `weighted`.
        """

    @abc.abstractmethod
    def log_evidence(self, y: Array, mean: Array, variance: Array) -> Array:
        """Return log P(y) for z ~ N(ω, V), where P is a probability at atoms and else a density."""

    @abc.abstractmethod
    def outcomes(self, mean: Array, variance: Array, split: int) -> tuple[Array, Array]:
        """Return quadrature nodes for y and their probabilities, [rows, nodes], for z ~ N(ω, V).

        `split` refines the rule, by cutting each of its panels into that many. Models with columns
        or complex values are sampled, and never call this.
        """

    def noise_entropy(self, power: Array) -> Array:
        """Return the entropy of y given z, for z ~ N(0, `power`). It is −∞ if y reveals z."""
        landmarks = [Landmark(0.0, power), *(Landmark(k, power / 100) for k in self.kinks())]
        z, weights = legendre(panels(landmarks, power, fine=True), 8)
        weights *= jnp.exp(-(z**2) / (2 * power))
        return weights @ self.entropy(z, jnp.finfo(z.dtype).eps * power) / weights.sum()

    def entropy(self, mean: Array, variance: Array) -> Array:
        """Return, for each row, the entropy of y when z ~ N(ω, V)."""
        y, weights = self.outcomes(mean, variance, 1)
        logs = self.log_evidence(y, mean[:, None], last_axis(variance, y))
        return -jnp.sum(weights * jnp.where(weights > 0, logs, 0), axis=-1)

    def test_error(self, cosine: Array, power: Array) -> Array | None:
        """Return the chance that sign(ω) misses a fresh label, or None if there is no formula.

        The true z has variance `power`, and its correlation with the prediction ω is `cosine`.
        """
        return None

    def rounding(self, mean: Array, at: At) -> Array:
        """Return the variance of the rounding error in y − ω, which is put at six roundings.

        With V below this, a noiseless run falls apart.
        """
        precision = jnp.finfo(mean.dtype)
        squares = squared(mean)
        if at.data is not None and at.data.shape == mean.shape:  # Else y is not compared with ω.
            squares += squared(jnp.nan_to_num(at.data))
        return (6 * precision.eps) ** 2 * jnp.mean(at.mean(squares)) + precision.tiny**0.75

    def usable_variance(self, mean: Array, variance: Array, at: At) -> Array:
        return jnp.maximum(variance, self.rounding(mean, at))


class AbstractLayer(AbstractChannel):
    """A layer is a channel whose output h can be hidden, and known only through a tilt (B, a)."""

    @abc.abstractmethod
    def layer(
        self, field: Array, precision: Array, mean: Array, variance: Array
    ) -> tuple[Array, Array, Array]:
        """Return the posterior mean of h, its variance, and the score g = (ẑ − ω)/V.

        The posterior is ∝ N(z; ω, V) P(h | z) exp(B h − a h²/2).
        """

    @abc.abstractmethod
    def log_density(self, observed: Array, noise: Array, mean: Array, variance: Array) -> Array:
        """Return the log-density of h + N(0, `noise`) at `observed`, for z ~ N(ω, V)."""

    @abc.abstractmethod
    def landmarks(self, mean: Array, variance: Array) -> list[Landmark]:
        """Return the places where the law of h has its mass, atoms and kinks, for z ~ N(ω, V)."""

    def blurred_outcomes(
        self, noise: Array, mean: Array, variance: Array, split: int
    ) -> tuple[Array, Array, Array]:
        """Return quadrature nodes for h + N(0, `noise`), their probabilities and log-densities.

        Each is [rows, nodes], for z ~ N(ω, V). `split` refines the rule, as in `outcomes`.
        """
        marks = [Landmark(c, v + noise) for c, v in self.landmarks(mean, variance)]
        nodes, weights = legendre(panels(marks, mean), 7, split)
        logs = self.log_density(nodes, noise, mean[:, None], variance)
        weights *= jnp.exp(logs)
        return nodes, weights / weights.sum(axis=-1, keepdims=True), logs


def check_accepts(factor: AbstractFactor, shape: RowShape) -> None:
    """Raise a `ValueError` unless `factor` takes input rows of this shape."""
    if factor.accepts(shape):
        return
    if factor.input_row_shape:
        wanted = f"{factor.input_row_shape[0]} columns, not {shape[0] if shape else 'a vector'}"
    else:
        wanted = f"one column, not {shape[0]}" if shape else "a signal with columns="
    raise ValueError(f"{type(factor).__name__} takes {wanted}.")
