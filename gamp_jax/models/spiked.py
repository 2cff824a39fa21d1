"""This module states spiked matrices: symmetric or not, of any rank, with any kind of prior."""

from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from gamp_jax._backend import keeping_precision
from gamp_jax._utils import checks
from gamp_jax._utils.numerics import held, safe_sqrt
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
from gamp_jax.models.multilayer import Multilayer, hidden_layers
from gamp_jax.models.observing import known_truth
from gamp_jax.models.readouts import Readout
from gamp_jax.models.spiked_checks import SpikeLaw, judge_run, standard_edge_matrix
from gamp_jax.models.spiked_fields import SpikeSource, balance, nishimori_gap
from gamp_jax.models.vertices import Source
from gamp_jax.operators.dense import Dense
from gamp_jax.operators.design import LEAST_SIDE, Design
from gamp_jax.operators.measuring import check_symmetric, measure, readable
from gamp_jax.ranges import Positive, Ratio
from gamp_jax.transports.stored import EdgeMatrix

SPIKE, LEFT = "spike", "left"
"""These are the names of the vertex of v and of the vertex of u."""
_MOST_WARM_UP = 1_000_000
"""A user may allow the spectral start up to this many steps."""
_NEARLY_SETTLED = 0.05
"""The scale of v against u is adjusted only once a step changes the run by less than this."""


class Spiked(AbstractModel):
    """The data are Y = √(`snr`/d) v vᵀ + W, or for a rectangular spike Y = √(`snr`/d) u vᵀ + W.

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
        laws = [law for law in (prior, left) if isinstance(law, AbstractPrior)]
        if any(law.takes_complex for law in laws):
            raise TypeError("Only a GLM takes a complex prior.")
        rank = None if rank is None or checks.count("rank", rank) == 1 else rank
        rank = rank or next((law.columns for law in laws if law.columns), None)
        if isinstance(prior, Multilayer):
            hidden_layers(prior.channels)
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
        """Return the number of columns of u and v, or None if they are vectors."""
        return None if isinstance(self.prior, Multilayer) else self.prior.columns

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
        gains: dict[Vertex, Array] = {}
        if min(stored.shape) < LEAST_SIDE:
            design = "small"
        edge_matrix, both = standard_edge_matrix(self._law(), stored, diagonal, mean_square)
        edge_matrices[SPIKE, other] = edge_matrix
        if both is not None:
            gains = {other: both[0], SPIKE: both[1]}
            if isinstance(self.prior, Multilayer):
                del gains[SPIKE]
        truths = known_truth(SPIKE, truth, (size, self.rank) if self.rank else (size,))
        return Problem(self, edge_matrices, Instance(rows, gains, truths), design)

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
        """Return the Newton step in the log-scale of v against u, and that log-scale's variance.

        Only a rectangular spike of rank 1 with plain priors has them. For any other the result is
        None.
        """
        if self.left is None or self.rank or isinstance(self.prior, Multilayer):
            return None
        return balance(self._chain().unknowns, view)

    def assess(self, view: dict[Vertex, At]) -> dict[str, Array]:
        """Return the `nishimori_gap` of the fields, which is below 1 while they fit the model."""
        view, model = held((view, self))
        unknowns = model._chain().unknowns
        return {
            "nishimori_gap": jnp.stack([nishimori_gap(v, view[v.name]) for v in unknowns]).max()
        }

    def verdict(self, problem: Problem, factors: list[Readout]) -> tuple[Array, Array]:
        """Return whether a run missed a spike, and whether the matrix's sides had unequal gains.

        `factors` holds the run's estimates of v and, for a rectangular matrix, of u. `judge_run`
        gives the tests.
        """
        edge_matrix = problem.edge_matrices[SPIKE, LEFT if self.left else SPIKE]
        gains = [problem.instance.data.get(name) for name in (SPIKE, LEFT)]
        return judge_run(self._law(), edge_matrix, factors, gains)

    def as_observed(self, edge: Edge, edge_matrix: EdgeMatrix) -> EdgeMatrix:
        if edge[0] != SPIKE:
            return edge_matrix
        scale = jnp.sqrt(edge_matrix.variance)
        return EdgeMatrix(Dense(edge_matrix.matrix.to_array() / scale), edge_matrix.variance, scale)

    def sizes(self) -> dict[Vertex, Ratio]:
        if self.left is None:
            return self._right_sizes()
        if self.alpha is None:
            raise ValueError("To draw or predict data, a rectangular spike also needs alpha.")
        return self._right_sizes() | {LEFT: self.alpha}

    def ratios(self) -> list[Ratio]:
        inner = self.prior.ratios() if isinstance(self.prior, Multilayer) else []
        return inner + ([] if self.alpha is None else [self.alpha])

    def network(self) -> Network:
        if isinstance(self.prior, Multilayer):
            matrices = self.prior.random_matrices(list(self._right_sizes().values()))
            laws = [self.prior.prior, *self.prior.channels]
        else:
            matrices, laws = [], [self.prior]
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

    def _law(self) -> SpikeLaw:
        """Return what the checks of a user's matrix need to know of this model."""
        right = None if isinstance(self.prior, Multilayer) else self.prior
        return SpikeLaw(self.snr, self.left, right)

    def _without_gains(self, view: dict[Vertex, At]) -> dict[Vertex, At]:
        """Return the view with v's estimate as its message, which is how a chain reads it."""
        source, at = self._chain().source, view[SPIKE]
        if at.data is None:
            return view
        return view | {SPIKE: replace(at, message={source.child: source.estimate(at)})}

    def _right_sizes(self) -> dict[Vertex, Ratio]:
        """Return the sizes, relative to v's, of v's vertex and of any layers that generate v."""
        if not isinstance(self.prior, Multilayer):
            return {SPIKE: 1.0}
        sizes = list(self.prior.sizes().values())
        return {
            name: size / sizes[-1]
            for name, size in zip(self.prior.names(SPIKE), sizes, strict=True)
        }

    def _chain(self) -> Chain:
        """Return the model's vertices: any generative layers, then v, then u if it exists."""
        other = SPIKE if self.left is None else LEFT
        end = self.left and SpikeSource(LEFT, SPIKE, self.left, snr=self.snr)
        if not isinstance(self.prior, Multilayer):
            return Chain(SpikeSource(SPIKE, other, self.prior, snr=self.snr), (), end)
        names = [*self.prior.names(SPIKE), other]
        *below, top = self.prior.hidden(names)
        return Chain(
            Source(SIGNAL, names[1], self.prior.prior), (*below, replace(top, snr=self.snr)), end
        )
