"""The spiked Wigner model, Y = √(snr/n) v vᵀ + W, as a graph of one loop."""

from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from gamp_jax import checks
from gamp_jax.engine.instance import Instance
from gamp_jax.engine.matrix import Dense, check_symmetric, measure
from gamp_jax.engine.network import Ensemble, Message, Network, Plant, Spectral
from gamp_jax.engine.rules import Rule
from gamp_jax.engine.transports.explicit import Link
from gamp_jax.engine.vertex import At, Rows, Vertex
from gamp_jax.factors.base import AbstractPrior
from gamp_jax.models.base import AbstractModel, Problem
from gamp_jax.models.glm import draw_prior
from gamp_jax.models.metrics import estimate_metrics
from gamp_jax.numerics import divide, root

SPIKE = "spike"
LOOP = (SPIKE, SPIKE)


class Spiked(AbstractModel):
    """Y = √(`snr`/n) v vᵀ + W, with W symmetric and its off-diagonal entries N(0, 1).

    The student is Bayes-optimal. With a centred prior it starts spectrally, errors are up to
    sign, and below the threshold snr · Var(v)² = 1 it returns the prior's mean. The graph's one
    vertex is `"spike"`, and its matrix is Y/√n.

    Args:
        prior: the law of the entries of v.
        snr: the signal-to-noise ratio.
        warm_up: the most steps that the spectral start may take. They do not count in `steps`.
    """

    prior: AbstractPrior
    snr: Array
    warm_up: int = eqx.field(static=True)
    signal: ClassVar[Vertex] = SPIKE

    def __init__(self, prior: AbstractPrior, snr: ArrayLike, *, warm_up: int = 150) -> None:
        checks.instance("prior", prior, AbstractPrior, "a prior")
        self.prior = prior
        self.snr = checks.non_negative("snr", snr)
        self.warm_up = checks.count("warm_up", warm_up)

    def observe(self, matrix: ArrayLike, truth: ArrayLike | None = None) -> Problem:
        """Pair the model with a symmetric matrix Y. Its noise level is measured, not assumed."""
        stored, mean_square = measure("The matrix", matrix)
        size = stored.shape[0]
        checks.shape("A spiked matrix", jax.ShapeDtypeStruct(stored.shape, float), (size, size))
        check_symmetric("A spiked matrix", stored)
        truths: dict[Vertex, Array] = {}
        if truth is not None:
            truths[SPIKE] = checks.finite("truth", truth)
            checks.shape(f"For a {size}×{size} matrix, truth", truths[SPIKE], (size,))
        mean, variance = self.prior.moments()
        expected = size + 1 + self.snr * (mean**2 + variance) ** 2
        scale = root(divide(expected.astype(mean_square.dtype) / size**2, mean_square))
        link = Link(stored, jnp.full_like(mean_square, 1 / size), scale)
        return Problem(self, {LOOP: link}, Instance({SPIKE: Rows(size)}, {}, truths))

    def as_observed(self, link: Link) -> Link:
        scale = jnp.sqrt(link.variance)
        return Link(Dense(link.matrix.to_array() / scale), link.variance, scale)

    def sizes(self) -> dict[Vertex, ArrayLike]:
        return {SPIKE: 1.0}

    def network(self) -> Network:
        mean, variance = self.prior.moments()
        # The best linear estimate has a squared cosine of 1 − 1/growth with the spike.
        growth = jnp.maximum(self.snr * variance**2, 1)
        power = jnp.where(mean == 0, variance * (1 - 1 / growth), 0)
        return Network(
            rules={LOOP: Rule(self._denoise, True, self.prior.regularity)},
            ensembles={LOOP: Ensemble(spike=root(self.snr))},
            phases=((LOOP,),),
            first_messages={LOOP: Message(mean, variance)},
            teacher=(Plant(eqx.Partial(draw_prior, self.prior), self.prior.normals, SPIKE),),
            spectral=Spectral(power, LOOP, self.warm_up),
            estimates=(LOOP,),
        )

    def metrics(self, view: dict[Vertex, At]) -> dict[str, Array]:
        at = view[SPIKE]
        return estimate_metrics(at, at.message[SPIKE], up_to_sign=self.prior.moments()[0] == 0)

    def readout(self, view: dict[Vertex, At]) -> tuple[Array, Array]:
        return self._posterior(view[SPIKE])

    def _posterior(self, at: At) -> tuple[Array, Array]:
        return self.prior.posterior(root(self.snr) * at.x[SPIKE], self.snr * at.variance[SPIKE])

    def _denoise(self, at: At) -> Array:
        return self._posterior(at)[0]
