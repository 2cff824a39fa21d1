"""These channels give y = φ(z) + Gaussian noise, for a piecewise-linear φ."""

import abc
from typing import ClassVar, NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from gamp_jax._utils import checks
from gamp_jax._utils.quadrature import Landmark, legendre, normal_log_density, panels
from gamp_jax.autodiff.discontinuities import noise_deviation, sampled
from gamp_jax.factors.base import AbstractLayer, Number
from gamp_jax.factors.discrete import log_total, normalise
from gamp_jax.factors.mixture import Component, average, mixture_moments, tilt
from gamp_jax.factors.shortcuts import shortcut
from gamp_jax.factors.tails import Cut, cut_normal
from gamp_jax.ranges import Increasing, Positive

Value = TypeVar("Value", bound=Number)
_MOST_KNOTS = 31
"""A map may have this many knots. Each of its pieces is compiled separately."""


class Piece(NamedTuple):
    """On one piece, φ(z) = `slope` z + `intercept` from `low` to `high`. None is no bound."""

    low: Number | None
    high: Number | None
    slope: Number
    intercept: Number

    def at(self, z: Value) -> Value:
        """Return the value of this piece's line at `z`, whether or not z lies on the piece."""
        return self.slope * z + self.intercept  # pyright: ignore[reportReturnType]

    def cut(self, mean: Array, variance: Array) -> Cut:
        """Return the mass and the moments of N(`mean`, `variance`) cut to this piece.

        The moments are those of (z − `mean`)/√`variance`.
        """
        ends = self.low, self.high
        return cut_normal(*(e if e is None else (e - mean) / jnp.sqrt(variance) for e in ends))

    def given(
        self, field: Array, precision: Array, mean: Array, variance: Array
    ) -> tuple[Array, Array]:
        """Return the mean and variance of z ~ N(ω, V) once the line's value h is tilted.

        The tilt is exp(B h − a h²/2), and z is not yet cut to the piece.
        """
        shrink = 1 / (1 + precision * self.slope**2 * variance)
        pull = variance * self.slope * (field - precision * self.intercept)
        return shrink * (mean + pull), shrink * variance


class AbstractPiecewise(AbstractLayer):
    """Such a channel gives y = φ(z) + N(0, `variance`), and a subclass lists the `pieces` of φ."""

    variance: Positive | None
    """The noise has this variance. None is no noise, which has exact and quicker formulas."""

    @property
    def may_be_even(self) -> bool:
        return True

    def __init__(self, variance: ArrayLike = 0.0) -> None:
        noise = checks.non_negative("variance", variance)
        self.variance = noise if checks.is_traced(noise) or noise > 0 else None

    @abc.abstractmethod
    def pieces(self) -> list[Piece]:
        """Return the linear pieces of φ, from left to right."""

    @property
    def normals(self) -> int:
        return int(self.variance is not None)

    @property
    def has_jumps(self) -> bool:
        """Return whether y, or the score that it leads to, may jump as z crosses a knot."""
        return self.variance is None

    def blur(self) -> Number:
        return 0.0 if self.variance is None else self.variance

    def kinks(self) -> list[Number]:
        return [piece.low for piece in self.pieces() if piece.low is not None]

    def apply(self, z: Array) -> Array:
        """Return φ(z), with no noise."""
        first, *others = self.pieces()
        value = first.at(z)
        for piece in others:
            assert piece.low is not None
            value = jnp.where(z >= piece.low, piece.at(z), value)
        return value

    def draw(self, normals: Array, z: Array, weighted: bool) -> tuple[Array, None]:
        if self.has_jumps:
            z = sampled("the piece on which z falls", (z, self.kinks()))[0]
        if self.variance is None:
            return self.apply(z), None
        return self.apply(z) + noise_deviation(self.variance) * normals[0], None

    def encode(self, y: ArrayLike) -> Array:
        y = checks.finite("y", y)
        if self.variance is None and not checks.is_traced((y, self)):
            one = jnp.ones(())
            if not checks.is_traced(possible := self._preimages(jnp.asarray(y), 0 * one, one)[0]):
                wanted = f"values that a noiseless {type(self).__name__} can give"
                checks.require("y", y, lambda _: np.any(possible, axis=0), wanted)
        return y

    def score(self, y: Array, mean: Array, variance: Array) -> Array:
        if self.variance is None:
            possible, logs, scores = self._preimages(y, mean, variance)
            return average(normalise(possible, logs), scores)
        noise = self._noise(y, variance)
        return self._posterior(y / noise, 1 / noise, mean, variance)[2]

    def log_evidence(self, y: Array, mean: Array, variance: Array) -> Array:
        if self.variance is None:
            return log_total(*self._preimages(y, mean, variance)[:2])
        return self.log_density(y, jnp.zeros_like(variance), mean, variance)

    def layer(
        self, field: Array, precision: Array, mean: Array, variance: Array
    ) -> tuple[Array, Array, Array]:
        noise = 0.0 if self.variance is None else self.variance
        shrink = 1 / (1 + precision * noise)
        clean, spread, score = self._posterior(shrink * field, shrink * precision, mean, variance)
        return shrink * (clean + noise * field), shrink * (noise + shrink * spread), score

    def log_density(self, observed: Array, noise: Array, mean: Array, variance: Array) -> Array:
        noise = noise if self.variance is None else noise + self.variance
        logs = [
            normal_log_density(observed, p.at(mean), p.slope**2 * variance + noise)
            + p.cut(*p.given(observed / noise, 1 / noise, mean, variance)).log_mass
            for p in self.pieces()
        ]
        return log_total([1.0] * len(logs), logs)

    def landmarks(self, mean: Array, variance: Array) -> list[Landmark]:
        marks = [(p.at(mean), p.slope**2 * variance) for p in self.pieces() if not _is_flat(p)]
        return [
            Landmark(centre, spread if self.variance is None else spread + self.variance)
            for centre, spread in marks + [(value, 0.0) for value in self.corners()]
        ]

    def corners(self) -> list[Number]:
        """Return the values of φ on either side of each knot."""
        return [p.at(end) for p in self.pieces() for end in (p.low, p.high) if end is not None]

    def outcomes(self, mean: Array, variance: Array, split: int) -> tuple[Array, Array]:
        if self.variance is not None:
            return self.blurred_outcomes(jnp.zeros_like(variance), mean, variance, split)[:2]
        deviation = jnp.sqrt(variance)
        knots = [jnp.clip((knot - mean) / deviation, -8, 8) for knot in self.kinks()]
        t, weights = legendre(panels([Landmark(0.0, 1.0)], mean, knots), 6, split)
        weights *= jnp.exp(normal_log_density(t, 0.0, 1.0))
        return self.apply(mean[:, None] + deviation * t), weights

    def noise_entropy(self, power: Array) -> Array:
        if self.variance is not None:
            return jnp.log(2 * jnp.pi * jnp.e * self.variance) / 2
        steepest = jnp.max(jnp.abs(jnp.array([p.slope for p in self.pieces()], power.dtype)))
        return jnp.where(steepest > 0, -jnp.inf, steepest)

    def _noise(self, y: Array, variance: Array) -> Array:
        """Return the noise's variance, kept above the rounding of y in case it is a traced zero."""
        precision = jnp.finfo(y.dtype)
        rounding = (8 * precision.eps) ** 2 * (y**2 + variance) + precision.tiny**0.75
        return jnp.maximum(jnp.asarray(self.variance), rounding)

    def _posterior(
        self, field: Array, precision: Array, mean: Array, variance: Array
    ) -> tuple[Array, Array, Array]:
        """Return the mean and variance of h = φ(z) under the tilt (B, a), and the score of z."""
        pieces = self.pieces()
        uncut = [Component(1.0, p.at(mean), p.slope**2 * variance) for p in pieces]
        logs, parts, scores = [], [], []
        for piece, tilted in zip(pieces, tilt(uncut, field, precision), strict=True):
            centre, spread = piece.given(field, precision, mean, variance)
            cut, deviation = piece.cut(centre, spread), jnp.sqrt(spread)
            logs.append(tilted.log + cut.log_mass)
            parts.append(
                (piece.at(centre + deviation * cut.mean), piece.slope**2 * spread * cut.variance)
            )
            scores.append(piece.slope * tilted.residual + deviation * cut.mean / variance)
        shares = normalise([1.0] * len(logs), logs)
        moments = mixture_moments([Component(s, *p) for s, p in zip(shares, parts, strict=True)])
        return *moments, average(shares, scores)

    def _preimages(
        self, y: Array, mean: Array, variance: Array
    ) -> tuple[list[Array], list[Array], list[Array]]:
        """Return three lists, with an entry for each piece, for observations y with no noise.

        They say whether the piece can give y, and give its log-evidence and its score.
        """
        pieces, slack = self.pieces(), 8 * jnp.finfo(y.dtype).eps
        flats = [jnp.equal(p.slope, 0) for p in pieces]
        atoms = [
            f & (jnp.abs(y - p.intercept) <= slack * jnp.abs(y))
            for f, p in zip(flats, pieces, strict=True)
        ]
        on_atom = jnp.any(jnp.stack(atoms), axis=0)
        possible, logs, scores = [], [], []
        for piece, is_flat, atom in zip(pieces, flats, atoms, strict=True):
            slope = jnp.where(is_flat, 1, jnp.asarray(piece.slope, y.dtype))
            z = (y - piece.intercept) / slope
            margin = slack * (jnp.abs(y) + jnp.abs(piece.intercept)) / jnp.abs(slope)
            inside = ~is_flat & ~on_atom
            inside &= True if piece.low is None else z >= piece.low - margin
            inside &= True if piece.high is None else z <= piece.high + margin
            log = normal_log_density(z, mean, variance) - jnp.log(jnp.abs(slope))
            score = (z - mean) / variance
            if not isinstance(piece.slope, float) or _is_flat(piece):
                cut = piece.cut(mean, variance)
                log = jnp.where(is_flat, cut.log_mass, log)
                score = jnp.where(is_flat, cut.mean / jnp.sqrt(variance), score)
            possible.append(inside | atom)
            logs.append(log)
            scores.append(score)
        return possible, logs, scores


class Abs(AbstractPiecewise):
    """The observation is y = |z| + N(0, `variance`), as in real phase retrieval."""

    is_even: ClassVar[bool] = shortcut(True)

    def pieces(self) -> list[Piece]:
        return [Piece(None, 0.0, -1.0, 0.0), Piece(0.0, None, 1.0, 0.0)]

    def corners(self) -> list[Number]:
        return [0.0]


class ReLU(AbstractPiecewise):
    """The observation is y = max(z, 0) + N(0, `variance`)."""

    @property
    def may_be_even(self) -> bool:
        return False

    def pieces(self) -> list[Piece]:
        return [Piece(None, 0.0, 0.0, 0.0), Piece(0.0, None, 1.0, 0.0)]

    def corners(self) -> list[Number]:
        return [0.0]


class PiecewiseLinear(AbstractPiecewise):
    """The observation is a piecewise-linear function of z, plus N(0, `variance`).

    Between knots k − 1 and k, the function is `slopes[k]` z + `intercepts[k]`. There is one more
    piece than there are knots. The map may jump.
    """

    knots: Increasing
    slopes: Array
    intercepts: Array

    def __init__(
        self, knots: ArrayLike, slopes: ArrayLike, intercepts: ArrayLike, variance: ArrayLike = 0.0
    ) -> None:
        self.knots = checks.increasing("knots", knots, _MOST_KNOTS)
        checks.count("The number of knots", len(self.knots))
        self.slopes = checks.vector("slopes", slopes, len(self.knots) + 1)
        self.intercepts = checks.vector("intercepts", intercepts, len(self.knots) + 1)
        super().__init__(variance)

    @property
    def has_jumps(self) -> bool:
        return True

    def pieces(self) -> list[Piece]:
        ends = [None, *self.knots, None]
        return [
            Piece(*p) for p in zip(ends[:-1], ends[1:], self.slopes, self.intercepts, strict=True)
        ]


def _is_flat(piece: Piece) -> bool:
    """Return whether the piece is known to have slope 0 before any tracing."""
    return isinstance(piece.slope, float) and piece.slope == 0
