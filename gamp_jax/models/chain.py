"""This module builds the network of a chain: a signal, hidden layers, then data or a spike."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Protocol

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from gamp_jax._utils.numerics import squared, working_dtype
from gamp_jax.engine.network import Message, Network, RandomMatrix, Spectral, TeacherStep
from gamp_jax.engine.vertex import At, Edge, Vertex, reverse
from gamp_jax.factors.base import AbstractChannel, AbstractFactor, AbstractPrior, RowShape
from gamp_jax.factors.denoisers import AbstractDenoiser
from gamp_jax.models.metrics import estimate_metrics
from gamp_jax.models.readouts import Readout
from gamp_jax.models.vertices import AbstractUnknown, Hidden, Output, Source

WARM_UP = 150
"""By default, a spectral start may take up to this many steps."""
_CENTRED = 0.03
"""A mean below this many deviations gives too weak a start, and at finite size no sure sign."""


class Law(Protocol):
    """A teacher's law draws a vertex's values from standard normals, as `TeacherStep` describes."""

    @property
    def normals(self) -> int:
        """Return how many standard normals the law takes for each row."""
        ...


class Chain(eqx.Module):
    """A `Chain` holds a model's vertices in the teacher's order, joined by matrices."""

    source: Source
    hidden: tuple[Hidden, ...]
    end: Output | Source | None
    """The chain ends in observations or a rectangular spike's u. A symmetric spike has None."""

    def __post_init__(self) -> None:
        if isinstance(self.end, Output) and self.end.student.ignores_common_shift:
            self.source = replace(self.source, is_shift_free=True)

    @property
    def unknowns(self) -> tuple[AbstractUnknown, ...]:
        """Return the vertices whose values are estimated, in the teacher's order."""
        return (self.source, *self.hidden, *([self.end] if isinstance(self.end, Source) else []))

    @property
    def edges(self) -> list[Edge]:
        """Return one edge for each matrix, in the teacher's direction."""
        names = [vertex.name for vertex in (self.source, *self.hidden)]
        return list(pairwise([*names, self.end.name if self.end else names[-1]]))

    def network(
        self,
        matrices: Sequence[RandomMatrix],
        laws: Sequence[Law],
        columns: int | None = None,
        warm_up: int = WARM_UP,
    ) -> Network:
        """Return the network that updates the chain's edges forwards and then backwards.

        `matrices` has one law for each of `edges`. `laws` are the teacher's, one for each vertex,
        or none if there is no teacher. Every variable has `columns` columns, and a spectral start
        may take `warm_up` steps.
        """
        for matrix in matrices:
            if matrix.ensemble.corrects_messages:
                raise TypeError(
                    f"{type(matrix.ensemble).__name__} defines corrected_message, so only a "
                    "gj.Graph takes it. Other models would mistake that message for the estimate."
                )
        vertices = [v for v in (self.source, *self.hidden, self.end) if v is not None]
        backward = [reverse(edge) for edge in self.edges[::-1] if edge != reverse(edge)]
        teacher = [
            TeacherStep(
                law, v.name, None if isinstance(v, Source) else v.parent, isinstance(v, Output)
            )
            for law, v in zip(laws, vertices, strict=bool(laws))
        ]
        student = self.source.student
        return Network(
            rules={edge: rule for vertex in vertices for edge, rule in vertex.rules().items()},
            matrices=dict(zip(self.edges, matrices, strict=True)),
            phases=tuple((edge,) for edge in self.edges + backward),
            first_messages={self.edges[0]: self._first_message(columns)},
            teacher=tuple(teacher),
            spectral=self._spectral(warm_up),
            columns=tuple((edge, columns) for edge in self.edges + backward if columns),
            estimates=(self.edges[0],),
            weighted=tuple(
                (v.name, len(weights))
                for v in vertices
                if isinstance(v, Source | Output)
                and isinstance(v.student, AbstractFactor)
                and (weights := v.student.row_weights()) is not None
            ),
            least_steps=student.varying_steps if isinstance(student, AbstractDenoiser) else 0,
        )

    def layers(self, view: dict[Vertex, At]) -> tuple[dict[str, Array], ...]:
        """Return the metrics of each unknown's estimate, up to any symmetry of the model."""
        active, nudged = self._symmetry() or (False, False)
        layers = []
        for vertex in self.unknowns:
            at = view[vertex.name]
            estimate = at.message[vertex.child] if vertex is self.source else vertex.estimate(at)
            layers.append(estimate_metrics(at, estimate, active | nudged, vertex.prior))
        return tuple(layers)

    def readouts(self, view: dict[Vertex, At]) -> list[Readout]:
        """Return the estimate and the variance of each unknown."""
        readouts = [Readout(*vertex.posterior(view[vertex.name])) for vertex in self.unknowns]
        # The source's last message is its estimate, and a user's denoiser need not run again.
        estimate = view[self.source.name].message[self.source.child]
        return [Readout(estimate, readouts[0].variance), *readouts[1:]]

    def _first_message(self, columns: int | None) -> Message:
        """Return the source's first estimate and variance: its prior's, or zeros with no prior."""
        if (prior := self.source.prior) is not None:
            return Message(*prior.moments())
        return Message(jnp.zeros(()), jnp.zeros((columns, columns) if columns else ()))

    def _symmetry(self) -> tuple[Array, Array] | None:
        """Return two flags that say how far symmetry makes the prior's mean a fixed point.

        The first is set if no unknown would move, so that the run needs a spectral start. Otherwise
        the second is set if some would not, so that it needs a little noise. The result is None if
        the factors' declarations rule both out.
        """
        prior, end = self.source.prior, self.end
        even_end = not isinstance(end, Output) or (
            isinstance(end.student, AbstractChannel) and end.student.may_be_even
        )
        even_layers = any(layer.channel.may_be_even for layer in self.hidden)
        if prior is None or not (even_end or even_layers):
            return None
        blind, stuck = _is_centred(prior), jnp.array(False)
        probes = jnp.array([0.3, 1.1, 2.7], working_dtype(self))
        zeros, ones = 0 * probes, 0 * probes + 1
        for layer in self.hidden:
            stuck |= blind & _vanishes(layer.channel.layer(probes, ones, zeros, ones)[2])
            blind &= _vanishes(layer.channel.layer(zeros, zeros, zeros, ones)[0])
        if isinstance(end, Source):
            blind &= end.prior is not None and _is_centred(end.prior)
        elif end is not None:
            blind &= (
                even_end
                and isinstance(end.student, AbstractChannel)
                and _vanishes(_score_at_zero(end.student, probes, prior.input_row_shape or ()))
            )
        # Columns with equal means, such as communities, are symmetric under exchange.
        return blind, ~blind & (stuck | (prior.columns is not None))

    def _spectral(self, warm_up: int) -> Spectral | None:
        """Return the plan for leaving a symmetric start, or None if the model never needs one."""
        if (symmetry := self._symmetry()) is None or (prior := self.source.prior) is None:
            return None
        odd_moments = {
            (vertex.name, vertex.child): _odd_moments(law)
            for vertex in self.unknowns
            if (law := vertex.prior) is not None and law.columns is None and not law.takes_complex
        }
        variance = jnp.mean(jnp.diag(jnp.atleast_2d(prior.moments()[1])))
        return Spectral(*symmetry, variance, odd_moments, self.edges[0], warm_up)


def _is_centred(prior: AbstractPrior) -> Array:
    """Return whether the prior's mean is too small, beside its deviation, to start a run from."""
    mean, variance = prior.moments()
    return jnp.sum(squared(mean)) <= _CENTRED**2 * jnp.trace(jnp.atleast_2d(variance))


def _vanishes(values: Array) -> Array:
    """Return whether all `values`, whose natural scale is 1, are zero to within rounding."""
    return jnp.all(jnp.abs(values) < 1e-5)


def _score_at_zero(channel: AbstractChannel, probes: Array, row: RowShape) -> Array:
    """Return the scores at ω = 0 and V = 1 of what the channel gives for z = `probes`.

    A channel that takes only vectors gets rows of shape `row`, made of multiples of the probes.
    """
    z = probes
    if not channel.accepts(()):
        z = jnp.outer(probes, jnp.linspace(1, 2, row[0], dtype=probes.dtype))
    normals = jnp.zeros((channel.normals * z.size // len(z), len(z)), z.dtype)
    y = channel.draw(normals, z, False)[0] if channel.can_draw else z
    return channel.message(y, 0 * z, 0 * probes + 1)


def _odd_moments(prior: AbstractPrior) -> tuple[Array, Array]:
    """Return the prior's mean in units of its deviation, and its skewness."""
    mean, variance = prior.moments()
    zero = jnp.zeros_like(variance)
    _, third = jax.jvp(lambda field: prior.posterior(field, zero)[1], (zero,), (zero + 1,))
    return mean / jnp.sqrt(variance), third / variance**1.5
