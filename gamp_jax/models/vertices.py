"""Models are made of three kinds of vertex, whose rules are here: source, hidden and output."""

import abc
from collections.abc import Callable
from dataclasses import replace
from typing import cast

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.scipy.linalg import cho_factor, cho_solve
from jaxtyping import Array

from gamp_jax._utils.numerics import (
    add_to_diagonal,
    contract,
    divide,
    safe_sqrt,
    squared,
    times_rows,
)
from gamp_jax.engine.rules import Rule, as_rule
from gamp_jax.engine.vertex import At, Edge, Vertex
from gamp_jax.ensembles.sides import AbstractSide, Diagonal, Full, block_of_row
from gamp_jax.factors.base import (
    AbstractChannel,
    AbstractInput,
    AbstractLayer,
    AbstractOutput,
    AbstractPenalty,
    AbstractPrior,
    Number,
)
from gamp_jax.factors.coupled import coupled_step
from gamp_jax.factors.denoisers import AbstractDenoiser

Denoiser = AbstractInput | Rule | Callable[[Array, Array], Array]
"""A student's input side is a prior, a penalty, or a function `(r, variance) -> estimate`."""

_MOST_FACTORISED = 2048
"""With up to this many unknowns, a Cholesky factor is quicker than conjugate gradients."""


class AbstractUnknown(eqx.Module):
    """Such a vertex holds a value to estimate, which its `child` tilts by exp(B x − a x²/2)."""

    name: Vertex = eqx.field(static=True)
    child: Vertex = eqx.field(static=True)
    snr: Array | None = eqx.field(default=None, kw_only=True)
    """This is set if the tilt comes from a spiked matrix, and not from a layer's score."""

    @abc.abstractmethod
    def rules(self) -> dict[Edge, Rule]:
        """Return the rule of each edge that leaves this vertex."""

    @abc.abstractmethod
    def posterior(self, at: At) -> tuple[Array, Array | None]:
        """Return the estimate from the fields in `at`, and its variance if the student has one."""

    @property
    def prior(self) -> AbstractPrior | None:
        """Return the student's prior at this vertex, or None if it has none."""
        return None

    def estimate(self, at: At) -> Array:
        """Return the estimate from the fields in `at`, which is the message to the child."""
        return self.posterior(at)[0]

    def tilt(self, at: At) -> tuple[Array, Array]:
        """Return the field B and the precision a that the child's message amounts to."""
        if self.snr is not None:
            return safe_sqrt(self.snr) * at.x[self.child], self.snr * at.variance[self.child]
        field, precision = at.x[self.child], -at.onsager[self.child]
        # Where a likelihood is not log-concave, a finite sample can give a precision below 0.
        return field, precision if field.ndim == 2 else jnp.where(precision < 0, 0, precision)


class Source(AbstractUnknown):
    """A source is the vertex of a signal. Its `student` is a prior, a penalty or a function."""

    student: Denoiser
    covariances: Full | None = None
    """The matrix's columns have these covariances, if they are correlated."""
    is_shift_free: bool = eqx.field(static=True, default=False)
    """This is True if the loss ignores a shift of all columns alike, as cross-entropy does."""

    @property
    def prior(self) -> AbstractPrior | None:
        return self.student if isinstance(self.student, AbstractPrior) else None

    def rules(self) -> dict[Edge, Rule]:
        declared = self.student
        if isinstance(declared, AbstractInput):
            declared = Rule(self.estimate, True, declared.regularity, symmetric=True)
        if isinstance(declared, AbstractDenoiser):
            declared = Rule(self.estimate, declared.rowwise, declared.regularity)
        declared = as_rule(declared)
        rowwise = declared.rowwise and self.covariances is None
        return {(self.name, self.child): replace(declared, function=self.estimate, rowwise=rowwise)}

    def posterior(self, at: At) -> tuple[Array, Array | None]:
        (field, precision), student, side = self.tilt(at), self.student, self.covariances
        variance = at.variance[self.child]
        is_inverted = not isinstance(student, AbstractInput) or (
            isinstance(student, AbstractPenalty) and student.curvature() is not None
        )
        if self.is_shift_free and is_inverted:
            # The field has no part along that shift, so any precision there gives the same step.
            level = jnp.diagonal(precision, axis1=-2, axis2=-1).mean(axis=-1) / field.shape[1]
            precision = precision + level[..., None, None]
        if side is not None:
            if isinstance(student, AbstractPenalty) or (
                isinstance(student, AbstractPrior) and student.is_gaussian
            ):
                return _correlated_step(student, side, field, precision), None
            # Undo the covariance, which leaves the signal plus correlated noise.
            inverse = jnp.linalg.inv(side.covariances[0])
            spread = Diagonal(jnp.diagonal(inverse)[None]).by_row(len(field))[0]
            field = Full(inverse[None], side.roots, side.norms).spread(field)[0] / spread
            precision, variance = precision / spread, variance / spread
        if isinstance(student, AbstractPrior):
            return student.posterior(field, precision)
        if isinstance(student, AbstractInput):
            return student.denoise(field, precision), None
        if field.ndim == 2:
            gain = jnp.linalg.inv(precision)
            arguments = contract(field, gain), contract(contract(gain.T, variance), gain)
        else:
            gain = divide(1, precision)
            arguments = gain * field, gain * variance * gain
        return self.denoised(*arguments, at.step - 1), None

    def denoised(self, noisy: Array, variance: Array, step: Array) -> Array:
        """Return the estimate that a student which is a function makes of `noisy` = x + noise.

        The noise has this `variance`, and the estimate is number `step`, counted from 0.
        """
        student = self.student
        assert not isinstance(student, AbstractInput)
        if isinstance(student, AbstractDenoiser):
            student = student.at_step(step)
        return as_rule(student).function(noisy, variance)


class Hidden(AbstractUnknown):
    """A hidden vertex holds a layer's output, known from the layer below and from those above."""

    parent: Vertex = eqx.field(static=True)
    channel: AbstractLayer

    def rules(self) -> dict[Edge, Rule]:
        functions = {self.child: self.estimate, self.parent: self.score}
        return {(self.name, to): Rule(f, True, "smooth") for to, f in functions.items()}

    def posterior(self, at: At) -> tuple[Array, Array]:
        return self._layer(at)[:2]

    def score(self, at: At) -> Array:
        """Return the message to the parent: the score g = (ẑ − ω)/V of the layer's input z."""
        return self._layer(at)[2]

    def _layer(self, at: At) -> tuple[Array, Array, Array]:
        """Return the posterior mean and variance of the layer's output, and its input's score."""
        mean = at.x[self.parent]
        variance = self.channel.usable_variance(mean, at.onsager[self.parent], at)
        return self.channel.layer(*self.tilt(at), mean, variance)


class Output(eqx.Module):
    """An output is the vertex of the observations y. Its `student` is a channel or a loss."""

    name: Vertex = eqx.field(static=True)
    parent: Vertex = eqx.field(static=True)
    student: AbstractOutput
    covariances: Full | None = None
    """The matrix's rows have these covariances, if they are correlated."""
    is_believed: bool = eqx.field(static=True, default=False)
    """This is True if the student takes its model for the truth, so the residual measures V."""
    blocks: int = eqx.field(static=True, default=1)
    """The rows fall into this many blocks, each with a variance V of its own."""

    def rules(self) -> dict[Edge, Rule]:
        """Return the rule of the one edge that leaves this vertex, which sends the score."""
        rule = Rule(self.score, self.covariances is None, self.student.regularity)
        return {(self.name, self.parent): rule}

    def score(self, at: At) -> Array:
        """Return the score g = (ẑ − ω)/V of the observations, for the ω and V that have arrived."""
        return self.score_of(at, at.data, at.x[self.parent])

    def score_of(self, at: At, y: Array, mean: Array) -> Array:
        """Return the score of the observations `y` at ω = `mean`, with the V that has arrived.

        For a vector, V is first kept above what the rows can resolve, and a believed Gaussian
        channel measures it from the residual.
        """
        student, variance = self.student, at.onsager[self.parent]
        if mean.ndim == 2:
            return student.message(y, mean, variance, at)
        if isinstance(student, AbstractChannel) and (noise := student.gaussian_noise()) is not None:
            if self.is_believed and self.covariances is None:
                variance = self._residual_variance(at, noise)
        elif isinstance(student, AbstractChannel):
            # A student with no prior starts from zero, and knows no variance yet.
            is_blind = (at.step == 0) & (variance == 0)
            power = jnp.mean(at.mean(squared(jnp.nan_to_num(y))))
            variance = jnp.where(is_blind, power, variance)
        variance = student.usable_variance(mean, variance, at)
        if (side := self.covariances) is None:
            return student.message(y, mean, variance)
        # The step with covariance V C is a fixed point of steps with the variance of its norm.
        return coupled_step(
            lambda field, bound: student.message(y, -field, bound),
            None,
            -mean,
            lambda score: variance * side.spread(score)[0],
            variance * side.norms[0],
        )

    def fitted(self, at: At) -> Array:
        """Return the proximal point ẑ = ω + V g, which equals A x̂ at a fixed point."""
        score, variance = at.message[self.parent], at.onsager[self.parent]
        if self.covariances is not None:
            score = self.covariances.spread(score)[0]
        return at.x[self.parent] + (
            times_rows(score, variance) if score.ndim == 2 else variance * score
        )

    def _residual_variance(self, at: At, noise: Number) -> Array:
        """Return V as the residual measures it while the run moves, and the model's V at the end.

        The residual gives mean (y − ω)² − `noise`. The two agree at infinite size. At small size
        the model's V can shrink faster than the error, and the run blows up; but a run that ended
        on the residual would ignore the noise.
        """
        squares = squared(at.data - at.x[self.parent])
        residual = at.mean(squares)
        moving = jnp.minimum(divide(10 * at.change[self.parent], residual), 1)
        if self.blocks > 1:
            block = block_of_row(at.rows.count, self.blocks)
            members = jax.nn.one_hot(block, self.blocks, dtype=squares.dtype)
            residual = at.hold(at.rows.gram(squares, members) / at.rows.mean(members))[block]
        return (1 - moving) * at.onsager[self.parent] + moving * jnp.maximum(residual - noise, 0)


def correlations(side: AbstractSide | None) -> Full | None:
    """Return one side of a matrix's structure if its covariances mix rows, and otherwise None."""
    return cast(Full, side) if side is not None and side.mixes_rows else None


def _correlated_step(
    student: AbstractPenalty | AbstractPrior, side: Full, field: Array, precision: Array
) -> Array:
    """Return the estimate of a penalty or a Gaussian prior, when the columns are correlated.

    It minimises penalty(W) + ½⟨W, P W⟩ − ⟨B, W⟩, where P = Σ_t covariance_t ⊗ precision_t is a sum
    over the terms of `side`.
    """
    precisions = precision[None] if side.terms == 1 else precision

    def apply(weights: Array) -> Array:
        return side.combine(jax.vmap(lambda p: contract(weights, p, weights.ndim - 1))(precisions))

    sizes = jnp.abs(precisions) if field.ndim == 1 else jnp.abs(precisions).sum(axis=2).max(axis=1)
    bound = contract(side.norms, sizes)
    if isinstance(student, AbstractPrior):
        mean, variance = student.moments()
        field, shrink, curvature = field + mean / variance, jnp.divide, 1 / variance
    else:
        shrink, curvature = student.shrink, student.curvature()
    size, columns = side.covariances.shape[1], field.size // len(field)
    if curvature is None or size * columns > _MOST_FACTORISED:
        return coupled_step(shrink, curvature, field, apply, bound)
    blocks = precisions.reshape(side.terms, columns, columns)
    system = jnp.einsum("tij,tkl->ikjl", side.covariances, blocks, precision="highest")
    factor = cho_factor(add_to_diagonal(system.reshape(size * columns, -1), curvature))
    replicas = field.reshape(size, -1, columns).swapaxes(1, 2).reshape(size * columns, -1)
    return (
        cho_solve(factor, replicas).reshape(size, columns, -1).swapaxes(1, 2).reshape(field.shape)
    )
