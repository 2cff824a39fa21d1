"""This module states multilayer estimation, y = φ_L(A_L … φ_1(A_1 x)), as a chain."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import ClassVar

from jaxtyping import Array, ArrayLike

from gamp_jax._backend import keeping_precision
from gamp_jax._utils import checks
from gamp_jax.engine.ensemble import AbstractEnsemble
from gamp_jax.engine.instance import Instance
from gamp_jax.engine.network import Network, RandomMatrix
from gamp_jax.engine.vertex import At, Edge, Rows, Vertex
from gamp_jax.ensembles.laws import Independent
from gamp_jax.factors.base import AbstractChannel, AbstractLayer, AbstractPrior, check_accepts
from gamp_jax.models.base import AbstractModel, Problem
from gamp_jax.models.chain import Chain
from gamp_jax.models.glm import OUTPUT, SIGNAL
from gamp_jax.models.metrics import score_power_ratio
from gamp_jax.models.observing import known_truth, observations, observed_edge_matrix, worst
from gamp_jax.models.readouts import Readout
from gamp_jax.models.vertices import Hidden, Output, Source
from gamp_jax.operators.design import Design
from gamp_jax.ranges import Ratio
from gamp_jax.transports.stored import EdgeMatrix

Layer = tuple[ArrayLike, AbstractChannel] | tuple[ArrayLike, AbstractChannel, AbstractEnsemble]
"""A user states a layer by its ratio of dimensions, its channel, and optionally an ensemble."""


class Multilayer(AbstractModel):
    """x has independent entries from `prior`, and each layer applies a matrix and a channel.

    Each matrix has entries N(0, 1/its number of columns). The student is Bayes-optimal. The
    vertices are `"signal"`, `"layer 1"`, `"layer 2"`, … and `"output"`.

    Args:
        layers: for each, (output dimension/input dimension, channel), and optionally an ensemble.
    """

    prior: AbstractPrior
    alphas: tuple[Ratio, ...]
    channels: tuple[AbstractChannel, ...]
    ensembles: tuple[AbstractEnsemble, ...]
    signal: ClassVar[Vertex] = SIGNAL

    def __init__(self, prior: AbstractPrior, layers: Sequence[Layer]) -> None:
        checks.instance("prior", prior, AbstractPrior, "a prior")
        checks.count("The number of layers", len(layers))
        if prior.columns is not None or prior.takes_complex:
            raise ValueError("A multilayer model takes a prior of real numbers, not of rows.")
        complete = []
        for number, layer in enumerate(layers, start=1):
            if not isinstance(layer, Sequence) or len(layer) not in (2, 3):
                raise TypeError(
                    f"Layer {number} must be (ratio, channel) or (ratio, channel, ensemble)."
                )
            ratio, channel, ensemble = layer if len(layer) == 3 else (*layer, Independent())
            checks.positive(f"The ratio of layer {number}", ratio)
            checks.instance(f"The channel of layer {number}", channel, AbstractChannel, "a channel")
            checks.instance(
                f"The ensemble of layer {number}", ensemble, AbstractEnsemble, "an ensemble"
            )
            if ensemble.mixes_rows:
                raise ValueError(f"Layer {number} may have diagonal covariances only.")
            complete.append((checks.owned(ratio), channel, ensemble))
        self.prior = prior
        self.alphas, self.channels, self.ensembles = zip(*complete, strict=True)
        hidden_layers(self.channels[:-1])
        for channel in self.channels:
            check_accepts(channel, ())

    @property
    def is_bayes_optimal(self) -> bool:
        return True

    @keeping_precision
    def observe(
        self, matrices: Sequence[ArrayLike], y: ArrayLike, truth: ArrayLike | None = None
    ) -> Problem:
        """Pair the model with its matrices, first layer first, and the last layer's output."""
        edge_matrices, rows, design = self.observe_layers(matrices, OUTPUT)
        y = observations(self.channels[-1], y, list(edge_matrices.values())[-1])
        checks.shape("y", y, (None,))
        truths = known_truth(SIGNAL, truth, (rows[SIGNAL].count,))
        return Problem(self, edge_matrices, Instance(rows, {OUTPUT: y}, truths), design)

    def observe_layers(
        self, matrices: Sequence[ArrayLike], last: Vertex
    ) -> tuple[dict[Edge, EdgeMatrix], dict[Vertex, Rows], Design]:
        """Check and measure a user's `matrices`, for a chain whose top vertex is called `last`.

        Return the matrix of each edge, the rows of each vertex, and the design that suits AMP
        least.
        """
        if len(matrices) != len(self.alphas):
            raise ValueError(f"Give {len(self.alphas)} matrices, one a layer, not {len(matrices)}.")
        names, edge_matrices, rows, designs = self.names(last), {}, {}, []
        for index, (values, ensemble) in enumerate(zip(matrices, self.ensembles, strict=True)):
            name, (below, above) = f"The matrix of layer {index + 1}", names[index : index + 2]
            edge_matrix, design = observed_edge_matrix(name, values, ensemble)
            edge_matrices[below, above] = edge_matrix
            designs.append(design)
            rows[above], size = Rows(edge_matrix.matrix.shape[0]), edge_matrix.matrix.shape[1]
            if rows.setdefault(below, Rows(size)).count != size:
                raise ValueError(f"{name} must have {rows[below].count} columns, not {size}.")
        return edge_matrices, rows, worst(designs)

    def names(self, last: Vertex) -> list[Vertex]:
        """Return the names of the vertices from the signal upwards, with `last` for the top one."""
        return [SIGNAL, *(f"layer {number}" for number in range(1, len(self.alphas))), last]

    def sizes(self) -> dict[Vertex, Ratio]:
        sizes = accumulate(self.alphas, lambda size, ratio: size * ratio, initial=1.0)  # pyright: ignore[reportOperatorIssue]
        return dict(zip(self.names(OUTPUT), sizes, strict=True))

    def ratios(self) -> list[Ratio]:
        return list(self.alphas)

    def random_matrices(self, sizes: Sequence[Ratio]) -> list[RandomMatrix]:
        """Return the law of each layer's matrix, given the relative `sizes` of the vertices."""
        return [
            RandomMatrix(1 / size, None, e) for size, e in zip(sizes, self.ensembles, strict=False)
        ]

    def hidden(self, names: Sequence[Vertex]) -> tuple[Hidden, ...]:
        """Return the hidden vertices, which are those between the first of `names` and the last."""
        layers = hidden_layers(self.channels[: len(names) - 2])
        neighbours = zip(names[1:], names[2:], names, layers, strict=False)
        return tuple(Hidden(*parts) for parts in neighbours)

    def network(self) -> Network:
        matrices = self.random_matrices(list(self.sizes().values()))
        return self._chain().network(matrices, [self.prior, *self.channels])

    def metrics(
        self, view: dict[Vertex, At]
    ) -> tuple[dict[str, Array], tuple[dict[str, Array], ...]]:
        layers = self._chain().layers(view)
        return layers[0], layers

    def residual_ratio(self, view: dict[Vertex, At]) -> Array | None:
        return score_power_ratio(view[self.names(OUTPUT)[-2]], OUTPUT)

    def readout(self, view: dict[Vertex, At]) -> Readout:
        layers = self._chain().readouts(view)
        return replace(layers[0], layers=tuple(layers))

    def _chain(self) -> Chain:
        """Return the model's vertices, from the signal to the observations."""
        names, blocks = self.names(OUTPUT), self.ensembles[-1].blocks()[1]
        output = Output(OUTPUT, names[-2], self.channels[-1], None, True, blocks)
        return Chain(Source(SIGNAL, names[1], self.prior), self.hidden(names), output)


def hidden_layers(channels: Sequence[AbstractChannel]) -> list[AbstractLayer]:
    """Return `channels` as hidden layers, or raise a `TypeError` if one cannot be hidden."""
    layers = []
    for number, channel in enumerate(channels, start=1):
        if not isinstance(channel, AbstractLayer):
            raise TypeError(f"Layer {number} is hidden, which {type(channel).__name__} cannot be.")
        layers.append(channel)
    return layers
