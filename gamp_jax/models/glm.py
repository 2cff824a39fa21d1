"""This module states the generalised linear model, y ~ P(· | A x), as a graph of two vertices."""

from dataclasses import replace
from functools import partial
from typing import ClassVar, TypeVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from gamp_jax._backend import as_pytree, keeping_precision
from gamp_jax._utils import checks
from gamp_jax._utils.numerics import contract, divide
from gamp_jax.engine.ensemble import AbstractEnsemble
from gamp_jax.engine.instance import Instance
from gamp_jax.engine.network import Network, RandomMatrix
from gamp_jax.engine.rules import Rule
from gamp_jax.engine.vertex import At, Edge, Rows, Vertex
from gamp_jax.ensembles.laws import Independent
from gamp_jax.factors.base import (
    AbstractChannel,
    AbstractFactor,
    AbstractInput,
    AbstractLoss,
    AbstractOutput,
    AbstractPenalty,
    AbstractPrior,
    Number,
    RowShape,
    check_accepts,
)
from gamp_jax.factors.complex_factors import RealValued
from gamp_jax.factors.row_priors import with_columns
from gamp_jax.models.base import AbstractModel, Problem
from gamp_jax.models.chain import Chain
from gamp_jax.models.metrics import cosine, score_power_ratio, training_metrics
from gamp_jax.models.observing import (
    known_truth,
    measured_edge_matrix,
    observations,
    observed_edge_matrix,
)
from gamp_jax.models.readouts import Cavity, Readout
from gamp_jax.models.vertices import Denoiser, Output, Source, correlations
from gamp_jax.operators.measuring import mean_square_of
from gamp_jax.ranges import Ratio
from gamp_jax.transports.stored import EdgeMatrix

SIGNAL, OUTPUT = "signal", "output"
"""These are the names of the vertex of x and of the vertex of y."""

Student = TypeVar("Student")


class GLM(AbstractModel):
    """x has independent rows from `prior`, and y_i comes from `channel` given (A x)_i.

    A is n×d with entries N(0, 1/d). The graph's vertices are `"signal"` and `"output"`.

    Args:
        prior, channel: the teacher. With data in hand they may be left out.
        alpha: n/d. Not needed with data in hand.
        denoiser: the student's input side, by default the teacher's prior. A prior, a penalty,
            or a function `(r, variance) -> estimate` of the whole vector r = x + noise.
        loss: the student's output side, by default the teacher's channel. A channel or a loss.
        columns: makes x a d×`columns` matrix. A factor of rows, or the data, imply it.
        ensemble: the law of A, if its entries are not independent Gaussians of one variance.
        is_complex: whether x and A are. A complex prior, or complex data, imply it.
    """

    prior: AbstractPrior | None = None
    channel: AbstractChannel | None = None
    alpha: Ratio | None = eqx.field(default=None, converter=checks.owned)
    denoiser: Denoiser | None = eqx.field(default=None, kw_only=True, converter=as_pytree)
    loss: AbstractOutput | None = eqx.field(default=None, kw_only=True)
    columns: int | None = eqx.field(default=None, kw_only=True, static=True)
    ensemble: AbstractEnsemble = eqx.field(default_factory=Independent, kw_only=True)
    is_complex: bool = eqx.field(default=False, kw_only=True, static=True)

    signal: ClassVar[Vertex] = SIGNAL

    def __post_init__(self) -> None:
        laws = [law for law in (self.prior, self.denoiser) if isinstance(law, AbstractPrior)]
        self.is_complex = bool(self.is_complex) or any(law.takes_complex for law in laws)

    def __check_init__(self) -> None:
        checks.instance("prior", self.prior, AbstractPrior | None, "a prior (penalties: denoiser=)")
        checks.instance(
            "channel", self.channel, AbstractChannel | None, "a channel (losses: loss=)"
        )
        checks.instance("loss", self.loss, AbstractOutput | None, "a channel or a loss")
        checks.instance("ensemble", self.ensemble, AbstractEnsemble, "an instance of an ensemble")
        if self.prior is None and self.denoiser is None:
            raise TypeError("A GLM needs a prior or a denoiser.")
        if self.channel is None and self.loss is None:
            raise TypeError("A GLM needs a channel or a loss.")
        is_class = isinstance(self.input, partial) and isinstance(self.input.func, type)
        if not callable(self.input) or is_class:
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
        self._check_complex()
        for student in self._students():
            if student.teacher_only is not None:
                raise TypeError(student.teacher_only)
        if self.output.is_even and not isinstance(self.input, AbstractPrior):
            raise TypeError(
                "With an even channel, such as Abs or Modulus, a zero start never moves, and only "
                "a prior can give another."
            )

    @property
    def input(self) -> Denoiser:
        """Return the student's input side: `denoiser`, or else the teacher's prior."""
        student = self.prior if self.denoiser is None else self.denoiser
        assert student is not None
        return self._lifted(student)

    @property
    def output(self) -> AbstractOutput:
        """Return the student's output side: `loss`, or else the teacher's channel."""
        student = self.channel if self.loss is None else self.loss
        assert student is not None
        return student

    @property
    def column_count(self) -> int | None:
        """Return the number of columns q of x, from `columns` or a factor, or None for a vector."""
        factors = [f for f in (self.prior, self.channel) if f is not None] + self._students()
        declared = (shape[0] for factor in factors if (shape := factor.input_row_shape))
        return self.columns or next(declared, None)

    @property
    def row_shape(self) -> RowShape:
        """Return the shape of one row of x and of z = A x: () or (q,)."""
        return () if (columns := self.column_count) is None else (columns,)

    @property
    def is_bayes_optimal(self) -> bool:
        return self.denoiser is None and self.loss is None

    @property
    def is_convex(self) -> bool:
        return isinstance(self.input, AbstractPenalty) and isinstance(self.output, AbstractLoss)

    def objective_terms(self) -> tuple[AbstractPenalty, AbstractLoss]:
        """Return the student's penalty and loss. Only a model that `is_convex` has them."""
        penalty, loss = self.input, self.output
        if not (isinstance(penalty, AbstractPenalty) and isinstance(loss, AbstractLoss)):
            raise TypeError("Only a GLM with a penalty and a loss has an objective.")
        return penalty, loss

    @property
    def is_believed(self) -> bool:
        """Return whether the student takes its prior and its output side for the truth.

        It does unless it has no prior, or was given a factor in place of one of the teacher's.
        """
        return isinstance(self.input, AbstractPrior) and not (
            (self.prior is not None and self.denoiser is not None)
            or (self.channel is not None and self.loss is not None)
        )

    @property
    def gaussian_noise(self) -> Number | None:
        """Return the noise variance of the student's output side, or None if not Gaussian."""
        return self.output.gaussian_noise()

    @keeping_precision
    def observe(self, matrix: object, y: ArrayLike, truth: ArrayLike | None = None) -> Problem:
        """Pair the model with data. The answer is for `matrix` as given, whatever its scale.

        Args:
            matrix: an array or a data frame, a SciPy sparse matrix, an operator of this library,
                lineax or SciPy, or the pair of functions (x → A x, y → Aᴴ y). A large NumPy matrix
                is read in place, so if it changes, `solve` asks for a new `observe`.
            y: [n], or [n, k] for k separate problems, unless the model joins its columns.
            truth: serves only the metrics.
        """
        if np.ndim(y := checks.numeric_array("y", y)) == 0:
            raise ValueError("y must have an entry for each row of the matrix, but is one number.")
        edge_matrix, design = observed_edge_matrix(
            "The matrix", matrix, self.ensemble, y, allow_complex=True
        )
        is_complex = (
            self.is_complex or np.dtype(edge_matrix.matrix.dtype).kind == "c" or y.dtype.kind == "c"
        )
        model = replace(self, is_complex=is_complex)
        y, (rows, size) = observations(self.output, y, edge_matrix), edge_matrix.matrix.shape
        if y.ndim == 2 and (self.row_shape or any(s.joins_columns for s in self._students())):
            model = replace(model, columns=self.column_count or y.shape[1])
        row, count = model.row_shape, None
        y_row = self.output.output_row_shape(row)
        if row or y_row:
            checks.shape(f"For a signal with {max(row, default=1)} columns, y", y, (rows, *y_row))
        elif y.ndim == 2:
            count = y.shape[1]
        truths = known_truth(SIGNAL, truth, (size, count) if count else (size, *row), is_complex)
        if count:
            y, truths = y.T, {name: x.T for name, x in truths.items()}
        instance = Instance({SIGNAL: Rows(size), OUTPUT: Rows(rows)}, {OUTPUT: y}, truths)
        return Problem(
            model._checked_against(edge_matrix),
            {(SIGNAL, OUTPUT): edge_matrix},
            instance,
            design,
            count,
        )

    def adapted_to(self, problem: Problem) -> "GLM":
        old, y = problem.model, problem.instance.data[OUTPUT]
        assert isinstance(old, GLM)
        if type(self.output) is not type(old.output):  # Another kind may refuse these data.
            self.output.encode(y.T if problem.count else y)
        model = replace(self, columns=old.column_count, is_complex=old.is_complex)
        return model._checked_against(problem.edge_matrices[SIGNAL, OUTPUT])

    def unstructured(self) -> "GLM":
        """Return this model with independent Gaussian entries in place of its ensemble."""
        return replace(self, ensemble=Independent())

    def source(self) -> Source:
        """Return the signal's vertex, which holds the student's input side and its rule."""
        return self._chain().source

    def as_observed(self, edge: Edge, edge_matrix: EdgeMatrix) -> EdgeMatrix:
        return measured_edge_matrix(
            edge_matrix.matrix, mean_square_of(edge_matrix.matrix), self.ensemble
        )

    def sizes(self) -> dict[Vertex, Ratio]:
        if missing := [
            name for name in ("prior", "channel", "alpha") if getattr(self, name) is None
        ]:
            raise ValueError(
                f"To draw or predict data, this GLM also needs: {', '.join(missing)}. "
                "For data in hand, use solve(model.observe(A, y))."
            )
        assert self.alpha is not None
        return {SIGNAL: 1.0, OUTPUT: self.alpha}

    def ratios(self) -> list[Ratio | None]:
        return [self.alpha]

    def network(self) -> Network:
        laws = []
        if self.prior is not None and self.channel is not None:
            laws = [with_columns(self._lifted(self.prior), self.column_count), self.channel]
        network = self._chain().network(
            [RandomMatrix(ensemble=self.ensemble)], laws, self.column_count
        )
        return replace(network, is_complex=self.is_complex)

    def metrics(self, view: dict[Vertex, At]) -> tuple[dict[str, Array], tuple[()]]:
        chain, signal, output = self._chain(), view[SIGNAL], view[OUTPUT]
        assert isinstance(chain.end, Output)
        has_labels = (self.channel or self.output).classifies
        metrics = chain.layers(view)[0]
        metrics |= training_metrics(
            output, self.output, output.data, chain.end.fitted(output), has_labels
        )
        if self.channel is not None and signal.truth is not None and self.ensemble.is_iid:
            alignment = cosine(signal, signal.message[OUTPUT], signal.truth)
            error = self.channel.test_error(alignment, signal.rows.power(signal.truth))
            metrics |= {} if error is None else {"test_error": error}
        return metrics, ()

    def assess(self, view: dict[Vertex, At]) -> dict[str, Array]:
        """Return Stein's unbiased estimate of the mean squared error, as `sure`, where it applies.

        It applies where the denoiser sees the signal plus white noise: to one column, a linear
        model and a matrix with no structure.
        """
        is_linear = self.gaussian_noise is not None and (
            self.channel is None or self.channel.is_additive
        )
        if not is_linear or self.column_count or not self.ensemble.is_iid:
            return {}
        at = view[SIGNAL]
        gain = divide(-1, at.onsager[OUTPUT])
        noise, slope = gain * at.variance[OUTPUT] * gain, divide(at.slope[OUTPUT], gain)
        misfit = at.rows.power(at.message[OUTPUT] - gain * at.x[OUTPUT])
        return {"sure": misfit + noise * (2 * slope - 1)}

    def lengths(self) -> dict[Vertex, int]:
        length = None if self.prior is None else self.prior.signal_length
        return super().lengths() | ({} if length is None else {SIGNAL: length})

    def has_whole_vectors(self) -> bool:
        return self.prior is not None and self.prior.signal_length is not None

    def readout(self, view: dict[Vertex, At]) -> Readout:
        readout, bottom, top = self._chain().readouts(view)[0], view[SIGNAL], view[OUTPUT]
        if OUTPUT not in bottom.slope:
            return readout
        field, precision = bottom.x[OUTPUT], -bottom.onsager[OUTPUT]
        variance, slope = top.onsager[SIGNAL], bottom.slope[OUTPUT]
        if not self.ensemble.is_iid:  # Only the levels of the cavity are then kept.
            precision, variance, slope = (
                _typical(x, self.column_count) for x in (precision, variance, slope)
            )
        axes = field.ndim - 1
        gradient = field - contract(readout.estimate, precision, axes)
        freedom = jnp.sum(precision * slope) / (self.column_count or 1)
        answers = top.x[SIGNAL], variance, top.message[SIGNAL], gradient, freedom
        return replace(readout, cavity=Cavity(field, precision, *answers))

    def residual_ratio(self, view: dict[Vertex, At]) -> Array | None:
        is_stated = self.is_believed and isinstance(self.output, AbstractChannel)
        return score_power_ratio(view[SIGNAL], OUTPUT) if is_stated else None

    def _students(self) -> list[AbstractFactor]:
        """Return the student's factors: its input side, unless that is a function, and output."""
        return [side for side in (self.input, self.output) if isinstance(side, AbstractFactor)]

    def _checked_against(self, edge_matrix: EdgeMatrix) -> "GLM":
        """Return this model, or raise if a factor's weights do not match the matrix's shape."""
        for factor, count in zip((self.output, self.input), edge_matrix.matrix.shape, strict=True):
            if isinstance(factor, AbstractFactor) and (weights := factor.row_weights()) is not None:
                checks.shape(
                    f"For a matrix of shape {edge_matrix.matrix.shape}, weights", weights, (count,)
                )
        return self

    def _lifted(self, side: Student) -> Student | RealValued:
        """Return `side`, but a real prior as a law of complex numbers if the output needs one."""
        if not (self.is_complex and self.output.needs_complex and isinstance(side, AbstractPrior)):
            return side
        return side if side.takes_complex or side.signal_length else RealValued(side)

    def _check_complex(self) -> None:
        """Raise if the model is complex but has a real factor, columns or a structured matrix."""
        factors = self._lifted(self.prior), self.channel, self.input, self.loss
        if not self.is_complex:
            return
        for factor in factors:
            if isinstance(factor, AbstractFactor) and not factor.takes_complex:
                raise TypeError(
                    f"This problem is complex, and {type(factor).__name__} is for real values. Use "
                    "complex factors or, if the signal is real, stack the real and the imaginary "
                    "parts of the matrix and of y as rows."
                )
        if self.column_count or not self.ensemble.is_iid:
            raise ValueError("A complex GLM has one column, and a matrix with no structure.")

    def _check_rows(self) -> None:
        """Raise a `ValueError` unless the channel and the loss take z's rows, and agree on y's."""
        outputs, row = [f for f in (self.channel, self.loss) if f is not None], self.row_shape
        for factor in outputs:
            check_accepts(factor, row)
        drawn, fitted = (factor.output_row_shape(row) for factor in (outputs[0], outputs[-1]))
        if drawn != fitted:
            raise ValueError(
                f"{type(self.channel).__name__} gives rows of y of shape {drawn}, but "
                f"{type(self.loss).__name__} takes rows of shape {fitted}."
            )

    def _chain(self) -> Chain:
        """Return the model's two vertices, or raise if its factors and its ensemble conflict."""
        student, columns = self.input, self.column_count
        self._check_rows()
        structure = self.ensemble.structure(None)
        sides = (structure.source, structure.target) if structure else (None, None)
        right, left = map(correlations, sides)
        if columns and (left or (structure and not isinstance(student, AbstractPenalty))):
            raise ValueError(
                "With columns, a structured matrix needs a penalty as the denoiser, and rows "
                "that are not correlated."
            )
        if self.output.needs_complex and not self.is_complex:
            raise TypeError(
                f"{type(self.output).__name__} needs a complex prior or a complex matrix, which "
                "is_complex=True draws. If both are real, use Abs."
            )
        if isinstance(student, AbstractPrior):
            student = with_columns(student, columns)
        output = Output(
            OUTPUT,
            SIGNAL,
            self.output,
            left,
            self.is_believed and not right,
            self.ensemble.blocks()[1],
        )
        return Chain(Source(SIGNAL, OUTPUT, student, right), (), output)


def _typical(coefficient: Array, columns: int | None) -> Array:
    """Return a scalar or q×q `coefficient`, averaged over a structured matrix's rows or terms."""
    shape = (columns, columns) if columns else ()
    return coefficient.reshape(-1, *shape).mean(axis=0)
