"""The generalised linear model, y ~ P(· | A x), as a graph of two vertices."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar

import equinox as eqx
from jaxtyping import Array, ArrayLike

from gamp_jax import checks
from gamp_jax.engine.ensembles import Independent
from gamp_jax.engine.instance import Instance
from gamp_jax.engine.matrix import mean_square_of
from gamp_jax.engine.network import Network, RandomMatrix
from gamp_jax.engine.rules import Rule
from gamp_jax.engine.structure import Full
from gamp_jax.engine.transports.explicit import Link
from gamp_jax.engine.vertex import At, Edge, Rows, Vertex
from gamp_jax.factors import channels
from gamp_jax.factors.base import (
    AbstractChannel,
    AbstractInput,
    AbstractOutput,
    AbstractPenalty,
    AbstractPrior,
)
from gamp_jax.factors.examples import Examples
from gamp_jax.factors.label_channels import TEACHER_ONLY, Softmax
from gamp_jax.factors.losses import Square
from gamp_jax.factors.piecewise import Abs
from gamp_jax.factors.row_priors import with_columns
from gamp_jax.functions import as_pytree
from gamp_jax.models.base import AbstractModel, Problem, Readout
from gamp_jax.models.chain import Chain
from gamp_jax.models.metrics import cosine, training_metrics
from gamp_jax.models.observing import known_truth, measured_link, observations, observed_link
from gamp_jax.models.vertices import Output, Source
from gamp_jax.numerics import divide
from gamp_jax.ranges import Ratio

SIGNAL, OUTPUT = "signal", "output"

Denoiser = AbstractInput | Rule | Callable[[Array, Array], Array]


class GLM(AbstractModel):
    """x has independent rows from `prior`, and y_i comes from `channel` given (A x)_i.

    A is n×d with entries N(0, 1/d). The graph's vertices are `"signal"` and `"output"`.

    Args:
        prior, channel: the teacher. With data in hand they may be left out.
        alpha: n/d. Not needed with data in hand.
        denoiser: the student's input side, by default the teacher's prior. A prior, a penalty,
            or a function `(r, variance) -> estimate` of the whole vector r = x + noise.
        loss: the student's output side, by default the teacher's channel. A channel or a loss.
        columns: makes x a d×`columns` matrix. A prior of rows, or the data, imply it.
        ensemble: the law of A, if its entries are not independent Gaussians of one variance.
    """

    prior: AbstractPrior | None = None
    channel: AbstractChannel | None = None
    alpha: Ratio | None = None
    denoiser: Denoiser | None = eqx.field(default=None, kw_only=True, converter=as_pytree)
    loss: AbstractOutput | None = eqx.field(default=None, kw_only=True)
    columns: int | None = eqx.field(default=None, kw_only=True, static=True)
    ensemble: Independent = eqx.field(default_factory=Independent, kw_only=True)
    signal: ClassVar[Vertex] = SIGNAL

    def __check_init__(self) -> None:
        checks.instance("prior", self.prior, AbstractPrior | None, "a prior (penalties: denoiser=)")
        checks.instance(
            "channel", self.channel, AbstractChannel | None, "a channel (losses: loss=)"
        )
        checks.instance("loss", self.loss, AbstractOutput | None, "a channel or a loss")
        checks.instance("ensemble", self.ensemble, Independent, "from gamp_jax.ensembles")
        if self.prior is None and self.denoiser is None:
            raise TypeError("A GLM needs a prior or a denoiser.")
        if self.channel is None and self.loss is None:
            raise TypeError("A GLM needs a channel or a loss.")
        if not callable(self.input) or isinstance(getattr(self.input, "func", None), type):
            checks.instance("denoiser", self.input, AbstractInput | Rule, "a factor or a function")
        if self.alpha is not None:
            checks.positive("alpha", self.alpha)
        if self.columns is not None:
            checks.count("columns", self.columns)
        if self.channel is not None and self.output.classifies and not self.channel.classifies:
            raise ValueError(
                f"{type(self.output).__name__} needs labels, which the teacher's "
                f"{type(self.channel).__name__} channel does not give."
            )
        if isinstance(self.input, Examples):
            raise TypeError("Examples is a teacher only: give the student as denoiser=.")
        if isinstance(self.output, Softmax):
            raise TypeError(TEACHER_ONLY)
        if isinstance(self.output, Abs) and not isinstance(self.input, AbstractPrior):
            raise TypeError("With Abs a zero start never moves, and only a prior can give another.")

    @property
    def input(self) -> Any:
        """The student's input side."""
        return self.prior if self.denoiser is None else self.denoiser

    @property
    def output(self) -> Any:
        """The student's output side."""
        return self.channel if self.loss is None else self.loss

    @property
    def width(self) -> int | None:
        """The number of columns of x, if it is a matrix."""
        priors = [side for side in (self.prior, self.input) if isinstance(side, AbstractPrior)]
        return next(filter(None, [self.columns, *(prior.columns for prior in priors)]), None)

    @property
    def is_bayes_optimal(self) -> bool:
        return self.denoiser is None and self.loss is None

    def observe(self, matrix: ArrayLike, y: ArrayLike, truth: ArrayLike | None = None) -> Problem:
        """Pair the model with data. The answer is for `matrix` as given, whatever its scale.

        A large NumPy matrix is read in place, so leave it unchanged while the problem is in use.
        The `truth`, if given, serves only the metrics.
        """
        link = observed_link("The matrix", matrix, self.ensemble)
        y, (rows, size) = observations(self.output, y, link), link.matrix.shape
        if self.width is not None:
            checks.shape(f"For a signal with {self.width} columns, y", y, (rows, self.width))
        model = replace(self, columns=y.shape[1]) if y.ndim == 2 else self
        truths = known_truth(SIGNAL, truth, (size, *y.shape[1:]))
        instance = Instance({SIGNAL: Rows(size), OUTPUT: Rows(rows)}, {OUTPUT: y}, truths)
        return Problem(model, {(SIGNAL, OUTPUT): link}, instance)

    def as_observed(self, edge: Edge, link: Link) -> Link:
        return measured_link(link.matrix, mean_square_of(link.matrix), self.ensemble)

    def sizes(self) -> dict[Vertex, Any]:
        if missing := [
            name for name in ("prior", "channel", "alpha") if getattr(self, name) is None
        ]:
            raise ValueError(
                f"To draw or predict data, this GLM also needs: {', '.join(missing)}. "
                "For data in hand, use solve(model.observe(A, y))."
            )
        return {SIGNAL: 1.0, OUTPUT: self.alpha}

    def ratios(self) -> list[Any]:
        return [self.alpha]

    def network(self) -> Network:
        laws = []
        if self.prior is not None and self.channel is not None:
            laws = [with_columns(self.prior, self.width), self.channel]
        return self._chain().network([RandomMatrix(ensemble=self.ensemble)], laws, self.width)

    def metrics(self, view: dict[Vertex, At]) -> tuple[dict[str, Array], tuple[()]]:
        chain, signal, output = self._chain(), view[SIGNAL], view[OUTPUT]
        assert isinstance(chain.end, Output)
        has_labels = (self.channel or self.output).classifies
        metrics = chain.layers(view)[0]
        metrics |= training_metrics(
            output, self.output, output.data, chain.end.fitted(output), has_labels
        )
        if (
            self.channel is not None
            and signal.truth is not None
            and type(self.ensemble) is Independent
        ):
            alignment = cosine(signal, signal.message[OUTPUT], signal.truth)
            error = self.channel.test_error(alignment, signal.rows.power(signal.truth))
            metrics |= {} if error is None else {"test_error": error}
        return metrics, ()

    def assess(self, view: dict[Vertex, At]) -> dict[str, Array]:
        """Stein's unbiased risk estimate, where the denoiser sees the signal plus white noise."""
        is_linear = isinstance(self.output, channels.Gaussian | Square) and (
            self.channel is None or self.channel.is_additive
        )
        if not is_linear or self.width or type(self.ensemble) is not Independent:
            return {}
        at = view[SIGNAL]
        gain = divide(-1, at.onsager[OUTPUT])
        noise, slope = gain * at.variance[OUTPUT] * gain, divide(at.slope[OUTPUT], gain)
        misfit = at.rows.power(at.message[OUTPUT] - gain * at.x[OUTPUT])
        return {"sure": misfit + noise * (2 * slope - 1)}

    def lengths(self) -> dict[Vertex, int]:
        examples = {SIGNAL: self.prior.length} if isinstance(self.prior, Examples) else {}
        return super().lengths() | examples

    def has_whole_vectors(self) -> bool:
        return isinstance(self.prior, Examples)

    def readout(self, view: dict[Vertex, At]) -> Readout:
        return self._chain().readouts(view)[0]

    def _chain(self) -> Chain:
        student, columns = self.input, self.width
        for factor in filter(None, (self.channel, self.loss)):
            if (2 if columns else 1) not in factor.shapes:
                wanted = f"one column, not {columns}" if columns else "a signal with columns="
                raise ValueError(f"{type(factor).__name__} takes {wanted}.")
        structure = self.ensemble.structure(None)
        sides = (structure.source, structure.target) if structure else (None, None)
        right, left = (side if isinstance(side, Full) else None for side in sides)
        if columns and (left or (structure and not isinstance(student, AbstractPenalty))):
            raise ValueError(
                "With columns, a structured matrix needs a penalty as the denoiser, and rows "
                "that are not correlated."
            )
        is_believed = isinstance(student, AbstractPrior) and not (
            (self.prior is not None and self.denoiser is not None)
            or (self.channel is not None and self.loss is not None)
        )
        if isinstance(student, AbstractPrior):
            student = with_columns(student, columns)
        output = Output(
            OUTPUT, SIGNAL, self.output, left, is_believed and not right, self.ensemble.blocks()[1]
        )
        return Chain(Source(SIGNAL, OUTPUT, student, right), (), output)
