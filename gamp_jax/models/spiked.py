"""Spiked matrices: symmetric or rectangular, of any rank, with a prior or a generative one."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from gamp_jax._backend import compiled, keeping_precision
from gamp_jax._utils import checks
from gamp_jax._utils.numerics import any_in_batch, cast, contract, divide, held, safe_sqrt, select
from gamp_jax.engine.instance import Instance
from gamp_jax.engine.iteration import Iteration, State
from gamp_jax.engine.network import Message, Network, RandomMatrix
from gamp_jax.engine.vertex import At, Edge, Rows, Vertex
from gamp_jax.ensembles.laws import Independent
from gamp_jax.factors.base import AbstractPrior
from gamp_jax.factors.row_priors import with_columns
from gamp_jax.models.base import AbstractModel, Problem
from gamp_jax.models.chain import WARM_UP, Chain
from gamp_jax.models.glm import SIGNAL
from gamp_jax.models.multilayer import Multilayer, check_hidden
from gamp_jax.models.observing import known_truth
from gamp_jax.models.readouts import Readout
from gamp_jax.models.spiked_fields import Factor, balance, kurtosis, second_moment, surprise
from gamp_jax.models.spiked_matrix import (
    Expected,
    Sides,
    Standardised,
    leftover,
    looks_plain,
    noise_beside_spike,
    standardised,
)
from gamp_jax.models.vertices import Source
from gamp_jax.operators.design import LEAST_SIDE, Design
from gamp_jax.operators.matrix import AbstractMatrix, Dense
from gamp_jax.operators.measuring import check_symmetric, measure, readable
from gamp_jax.ranges import Positive, Ratio
from gamp_jax.transports import resources
from gamp_jax.transports.stored import EdgeMatrix

SPIKE, LEFT = "spike", "left"
_MOST_WARM_UP = 1_000_000
_NEARLY_SETTLED = 0.05
_LEAST_RATE = 1.5
"""A run has missed a spike that the model says it should see, if errors grow this much a step."""


class Spiked(AbstractModel):
    """Y = √(`snr`/d) v vᵀ + W, or for a rectangular one Y = √(`snr`/d) u vᵀ + W.

    v has d rows. W has entries N(0, 1); a symmetric W has variance 2 on its diagonal. The student
    is Bayes-optimal. With centred priors it starts spectrally, errors are up to symmetry, and
    below the threshold it returns the prior's mean. The vertex of v is `"spike"` and that of u
    `"left"`; the graph's matrix is Y/√d.

    Args:
        prior: the law of the rows of v, or a `Multilayer` model whose output v is.
        snr: the signal-to-noise ratio.
        alpha: n/d, which makes Y rectangular, n×d.
        left: the law of the rows of u, which also makes Y rectangular. By default `prior`.
        rank: the number of columns of u and v. A prior of rows implies it.
        entries: the law of the entries of W, as in `ensembles.Independent`.
        warm_up: the most steps that the spectral start may take. They do not count in `steps`.
    """

    prior: AbstractPrior | Multilayer
    snr: Positive
    alpha: Ratio | None
    left: AbstractPrior | None
    ensemble: Independent
    warm_up: int = eqx.field(static=True)
    signal: ClassVar[Vertex] = SPIKE
    has_observations: ClassVar[bool] = False

    def __init__(
        self,
        prior: AbstractPrior | Multilayer,
        snr: ArrayLike,
        *,
        alpha: ArrayLike | None = None,
        left: AbstractPrior | None = None,
        rank: int | None = None,
        entries: str | Independent = "gaussian",
        warm_up: int = WARM_UP,
    ) -> None:
        checks.instance("prior", prior, AbstractPrior | Multilayer, "a prior or a Multilayer model")
        checks.instance("left", left, AbstractPrior | None, "a prior")
        if any(getattr(law, "takes_complex", False) for law in (prior, left)):
            raise TypeError("Only a GLM takes a complex prior.")
        rank = None if rank is None or checks.count("rank", rank) == 1 else rank
        rank = rank or getattr(prior, "columns", None) or getattr(left, "columns", None)
        if isinstance(prior, Multilayer):
            check_hidden(prior.channels)
            if rank is not None:
                raise ValueError("A spike with a generative prior has rank 1.")
            if alpha is not None and left is None:
                raise TypeError("A rectangular spike with a generative prior needs left=.")
        else:
            prior = with_columns(prior, rank)
            left = prior if left is None and alpha is not None else left
        if alpha is not None:
            checks.positive("alpha", alpha)
        self.prior, self.left = prior, left and with_columns(left, rank)
        self.alpha = checks.owned(alpha)
        self.snr = checks.non_negative("snr", snr)
        self.ensemble = Independent.of(entries)
        self.warm_up = checks.count("warm_up", warm_up)
        checks.require(
            "warm_up", warm_up, lambda x: x <= _MOST_WARM_UP, f"at most {_MOST_WARM_UP:,}"
        )

    @property
    def rank(self) -> int | None:
        return getattr(self.prior, "columns", None)

    @property
    def is_bayes_optimal(self) -> bool:
        return True

    @keeping_precision
    def observe(
        self, matrix: ArrayLike, truth: ArrayLike | None = None, *, layers: Sequence[ArrayLike] = ()
    ) -> Problem:
        """Pair the model with Y, and with the matrices (`layers`) of a generative prior.

        The noise of Y is measured. Offsets and uneven noise, by rows or by columns, are taken out
        of a copy, and then the problem's `matrix` is that copy.
        """
        values = readable("The matrix", matrix)
        stored, mean_square = measure("The matrix", values)
        edge_matrices: dict[Edge, EdgeMatrix] = {}
        rows: dict[Vertex, Rows] = {SPIKE: Rows(stored.shape[1])}
        design: Design = "unchecked"
        if isinstance(self.prior, Multilayer):
            edge_matrices, rows, design = self.prior.observe_layers(layers, SPIKE)
        elif len(layers) > 0:
            raise ValueError("layers= are the matrices of a generative prior, and this is none.")
        size = rows[SPIKE].count
        shape = (None if self.left else size, size)
        checks.shape("The spiked matrix", jax.ShapeDtypeStruct(stored.shape, float), shape)
        if self.left is None:
            check_symmetric("Without alpha= or left=, a spiked matrix", stored)
        else:
            rows[LEFT] = Rows(stored.shape[0])
        diagonal = None
        if self.left is None and hasattr(values, "diagonal"):
            diagonal = values.diagonal().astype(stored.dtype)
        other = LEFT if self.left else SPIKE
        gains: dict[Vertex, Any] = {}
        if min(stored.shape) < LEAST_SIDE:
            design = "small"
        edge_matrix, both = self._standard_edge_matrix(stored, diagonal, mean_square)
        edge_matrices[SPIKE, other] = edge_matrix
        if both is not None:
            gains = {other: both[0], SPIKE: both[1]}
            if isinstance(self.prior, Multilayer):
                del gains[SPIKE]
        truths = known_truth(SPIKE, truth, (size, self.rank) if self.rank else (size,))
        return Problem(self, edge_matrices, Instance(rows, gains, truths), design)

    def _standard_edge_matrix(
        self, stored: AbstractMatrix, diagonal: Array | None, mean_square: Array
    ) -> tuple[EdgeMatrix, Sides | None]:
        """Return the link to Y/√d with noise of variance 1/d, and any gains of rows and columns."""
        size, is_symmetric = stored.shape[1], self.left is None
        expected, scale = _expected(self, stored.shape, mean_square)
        variance = jnp.full_like(scale, 1 / size)
        if min(stored.shape) < LEAST_SIDE:
            return EdgeMatrix(stored, variance, scale), None
        looked_at = held((stored, diagonal, mean_square, expected))
        is_plain = looks_plain(*looked_at, is_symmetric)

        rank = self.rank or 1

        def refit() -> tuple[Array, Array]:
            fits, noise = noise_beside_spike(stored, mean_square, expected, is_symmetric, rank)
            return fits, safe_sqrt(divide(1 / size, noise))

        def mend() -> Standardised:
            may_scale = not isinstance(self.prior, Multilayer)
            return standardised(stored, expected, is_symmetric, rank, may_scale)

        def keep(scale: Array) -> Standardised:
            ones = jnp.ones(stored.shape[0], scale.dtype), jnp.ones(size, scale.dtype)
            return Standardised(stored.to_array() * scale * size**0.5, ones)

        if checks.is_traced(is_plain):
            fits, refitted = jax.lax.cond(any_in_batch(~is_plain), refit, lambda: (is_plain, scale))
            kept, fits = keep(jnp.where(is_plain, scale, refitted)), fits | is_plain
            values, gains = jax.lax.cond(
                any_in_batch(~fits), lambda: select(fits, kept, mend()), lambda: kept
            )
        elif is_plain:
            return EdgeMatrix(stored, variance, scale), None
        else:
            job = "Measuring the offsets and the noise of a spiked matrix"
            resources.reserve(2 * stored.shape[0] * size, scale.dtype, job)
            fits, scale = refit()
            if fits:
                return EdgeMatrix(stored, variance, scale), None
            values, gains = mend()
            if not checks.is_traced(gains) and all(np.ptp(np.asarray(g)) == 0 for g in gains):
                gains = None
        return EdgeMatrix(Dense(values), variance, jnp.sqrt(variance)), gains

    def adjust(self, iteration: Iteration, state: State) -> State:
        """Return the state with the scale of v against u moved towards its fixed point."""
        if (found := self._balance(iteration.view(state))) is None:
            return state
        # The first steps are left to follow state evolution.
        step = jnp.where(state.change < _NEARLY_SETTLED, found[0], 0)
        value, slope = (jnp.exp(step) * part for part in jax.tree.leaves(state.pending))
        change = jnp.maximum(state.change, jnp.abs(held(step)))
        return replace(state, pending={(SPIKE, LEFT): Message(value, slope)}, change=change)

    def _balance(self, view: dict[Vertex, At]) -> tuple[Array, Array] | None:
        if self.left is None or self.rank or isinstance(self.prior, Multilayer):
            return None
        chain: Any = self._chain()
        return balance(chain.source, chain.end, view)

    def assess(self, view: dict[Vertex, At]) -> dict[str, Array]:
        """Return the `surprise` of the fields, which is below 1 while they fit the model."""
        view, model = held((view, self))
        unknowns = model._chain().unknowns
        return {"surprise": jnp.stack([surprise(v, view[v.name]) for v in unknowns]).max()}

    def verdict(self, problem: Problem, factors: list[Readout]) -> tuple[Array, Array]:
        """Return whether a run that ended on v (and u) missed a spike, and whether it had gains.

        It missed one if the matrix, outside the span of v, still has a singular value beyond those
        of noise. It also did if the model says that errors as large as these would shrink fast.
        """
        edge_matrix = problem.edge_matrices[SPIKE, LEFT if self.left else SPIKE]
        (rows, size), rate, is_rescaled = edge_matrix.matrix.shape, 1.0, jnp.array(False)
        found = factors[0].estimate.reshape(size, -1)
        for name, factor in zip((SPIKE, LEFT), factors, strict=False):
            variance: Any = factor.variance
            if variance.ndim == 3:
                variance = jnp.trace(variance, axis1=1, axis2=2) / variance.shape[1]
            if (gains := problem.instance.data.get(name)) is not None:
                variance, is_rescaled = gains**2 * variance, is_rescaled | (jnp.ptp(gains) > 0)
                found = gains[:, None] * found if name == SPIKE else found
            rate *= self.snr * jnp.mean(variance**2) * len(variance) / size
        # The rate of this draw differs from the model's by the squares of the norms of u and v.
        kurtoses = _kurtoses(self, found.dtype)
        scatter = (kurtoses[1] - 1) / size + (0 if self.left is None else (kurtoses[0] - 1) / rows)
        luck, ratio = jnp.exp(6 * safe_sqrt(scatter)), rows / size
        # So a run that found nothing may leave a spike of this squared strength.
        strength = rate * luck if self.left is None else safe_sqrt(ratio * rate * luck)
        known, unknown = jnp.mean(found**2), jnp.mean(jnp.abs(jnp.asarray(factors[0].variance)))
        strength = jnp.maximum(jnp.where(known < 0.1 * unknown, strength, 0), ratio**0.5)
        edge = safe_sqrt((1 + strength) * (ratio + strength) / strength)
        edge *= 1.02 + 2.2 * min(rows, size) ** (-2 / 3)
        stands_out = (
            edge_matrix.scale * leftover(edge_matrix.matrix, found, self.left is None) > edge
        )
        is_stuck = (unknown > 0.1 * known) & (rate > luck * _LEAST_RATE ** len(factors))
        return stands_out | is_stuck, is_rescaled

    def as_observed(self, edge: Edge, edge_matrix: EdgeMatrix) -> EdgeMatrix:
        if edge[0] != SPIKE:
            return edge_matrix
        scale = jnp.sqrt(edge_matrix.variance)
        return EdgeMatrix(Dense(edge_matrix.matrix.to_array() / scale), edge_matrix.variance, scale)

    def sizes(self) -> dict[Vertex, Any]:
        if self.left is not None and self.alpha is None:
            raise ValueError("To draw or predict data, a rectangular spike also needs alpha.")
        return self._right_sizes() | ({} if self.left is None else {LEFT: self.alpha})

    def ratios(self) -> list[Any]:
        inner = self.prior.ratios() if isinstance(self.prior, Multilayer) else []
        return inner + ([] if self.alpha is None else [self.alpha])

    def network(self) -> Network:
        matrices, laws = [], [self.prior]
        if isinstance(self.prior, Multilayer):
            matrices = self.prior.random_matrices(list(self._right_sizes().values()))
            laws = [self.prior.prior, *self.prior.channels]
        matrices.append(RandomMatrix(1.0, safe_sqrt(self.snr), self.ensemble))
        laws += [] if self.left is None else [self.left]
        network = self._chain().network(matrices, laws, self.rank, self.warm_up)
        if isinstance(self.prior, Multilayer) or self.left is not None or network.spectral is None:
            return network
        # Here the threshold is known, so below it no warm-up is spent, nor misled by chance.
        is_visible = self.snr * network.spectral.variance**2 > 1
        return eqx.tree_at(
            lambda n: n.spectral.active, network, network.spectral.active & is_visible
        )

    def metrics(
        self, view: dict[Vertex, At]
    ) -> tuple[dict[str, Array], tuple[dict[str, Array], ...]]:
        layers = self._chain().layers(self._without_gains(view))
        return layers[len(self._right_sizes()) - 1], layers if len(layers) > 1 else ()

    def readout(self, view: dict[Vertex, At]) -> Readout:
        layers = self._chain().readouts(self._without_gains(view))
        if (found := self._balance(view)) is not None:
            layers = [replace(x, variance=x.variance + found[1] * x.estimate**2) for x in layers]
        return replace(
            layers[len(self._right_sizes()) - 1], layers=tuple(layers) if len(layers) > 1 else ()
        )

    def _without_gains(self, view: dict[Vertex, At]) -> dict[Vertex, At]:
        """Return the view with v's estimate as its message, which is how a chain reads it."""
        source, at = self._chain().source, view[SPIKE]
        if at.data is None:
            return view
        return view | {SPIKE: replace(at, message={source.child: source.estimate(at)})}

    def _right_sizes(self) -> dict[Vertex, Any]:
        if not isinstance(self.prior, Multilayer):
            return {SPIKE: 1.0}
        sizes = list(self.prior.sizes().values())
        return {
            name: size / sizes[-1]
            for name, size in zip(self.prior.names(SPIKE), sizes, strict=True)
        }

    def _chain(self) -> Chain:
        other = SPIKE if self.left is None else LEFT
        end = self.left and Factor(LEFT, SPIKE, self.left, snr=self.snr)
        if not isinstance(self.prior, Multilayer):
            return Chain(Factor(SPIKE, other, self.prior, snr=self.snr), (), end)
        names = [*self.prior.names(SPIKE), other]
        *below, top = self.prior.hidden(names)
        return Chain(
            Source(SIGNAL, names[1], self.prior.prior), (*below, replace(top, snr=self.snr)), end
        )


@compiled
def _expected(model: Spiked, shape: tuple[int, int], mean_square: Array) -> tuple[Expected, Array]:
    """Return what a model says of its matrix, and the factor that would then make it Y/√d.

    The spike of a generative prior is left out, and may have any mean.
    """
    model, (rows, size) = cast(model, mean_square.dtype), shape
    mean = diagonal = energy = jnp.zeros_like(mean_square)
    spreads = mean + jnp.inf, mean + jnp.inf
    if not isinstance(model.prior, Multilayer):
        priors = model.left or model.prior, model.prior
        (left, left_spread), (right, right_spread) = (
            (jnp.atleast_1d(m), jnp.atleast_2d(v)) for m, v in (p.moments() for p in priors)
        )
        moments, strength = [second_moment(prior) for prior in priors], safe_sqrt(model.snr / size)
        mean, diagonal = strength * contract(left, right), strength * jnp.trace(moments[1])
        energy = model.snr * jnp.sum(moments[0] * moments[1])
        spreads = (
            model.snr * contract(right, contract(left_spread, right)),
            model.snr * rows / size * contract(left, contract(right_spread, left)),
        )
    power = 1 + (energy + int(model.left is None)) / size
    expected = Expected(mean, diagonal, power, spreads, held(_kurtoses(held(model), mean.dtype)))
    return expected, safe_sqrt(divide(power / size, mean_square))


def _kurtoses(model: Spiked, dtype: Any) -> tuple[Array, Array]:
    """Return the kurtoses of u and v. A generative prior counts as sparse, as a ReLU makes it."""
    left, right = (
        jnp.asarray(6 if isinstance(prior, Multilayer) else kurtosis(prior), dtype)
        for prior in (model.left or model.prior, model.prior)
    )
    return left, right
