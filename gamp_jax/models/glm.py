"""The generalised linear model, y ~ P(· | A x), as a graph of two vertices."""

from collections.abc import Callable
from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from gamp_jax import checks
from gamp_jax.engine.instance import Instance
from gamp_jax.engine.matrix import mean_square_of, measure
from gamp_jax.engine.network import Ensemble, Message, Network, Plant
from gamp_jax.engine.rules import Rule, as_rule
from gamp_jax.engine.transports.explicit import Link
from gamp_jax.engine.vertex import At, Rows, Vertex
from gamp_jax.factors import channels
from gamp_jax.factors.base import (
    AbstractChannel,
    AbstractInput,
    AbstractLoss,
    AbstractOutput,
    AbstractPrior,
)
from gamp_jax.models.base import AbstractModel, Problem
from gamp_jax.models.metrics import cosine, estimate_metrics
from gamp_jax.numerics import divide

SIGNAL, OUTPUT = "signal", "output"
FORWARD, BACKWARD = (SIGNAL, OUTPUT), (OUTPUT, SIGNAL)

Denoiser = AbstractInput | Rule | Callable[[Array, Array], Array]


class GLM(AbstractModel):
    """x has independent entries from `prior`, and y_i comes from `channel` given (A x)_i.

    A is n×d with entries N(0, 1/d). The graph's vertices are `"signal"` and `"output"`.

    Args:
        prior, channel: the teacher. With data in hand they may be left out.
        alpha: n/d. Not needed with data in hand.
        denoiser: the student's input side, by default the teacher's prior. A prior, a penalty,
            or a function `(r, variance) -> estimate` of the whole vector r = x + noise.
        loss: the student's output side, by default the teacher's channel. A channel or a loss.
    """

    prior: AbstractPrior | None = None
    channel: AbstractChannel | None = None
    alpha: ArrayLike | None = None
    denoiser: Denoiser | None = eqx.field(default=None, kw_only=True)
    loss: AbstractOutput | None = eqx.field(default=None, kw_only=True)
    signal: ClassVar[Vertex] = SIGNAL

    def __check_init__(self) -> None:
        checks.instance("prior", self.prior, AbstractPrior | None, "a prior (penalties: denoiser=)")
        checks.instance(
            "channel", self.channel, AbstractChannel | None, "a channel (losses: loss=)"
        )
        checks.instance("loss", self.loss, AbstractOutput | None, "a channel or a loss")
        if self.prior is None and self.denoiser is None:
            raise TypeError("A GLM needs a prior or a denoiser.")
        if self.channel is None and self.loss is None:
            raise TypeError("A GLM needs a channel or a loss.")
        if not callable(self.input) or isinstance(self.input, type):
            checks.instance("denoiser", self.input, AbstractInput | Rule, "a factor or a function")
        if self.alpha is not None:
            checks.positive("alpha", self.alpha)
        if self.channel is not None and self.output.classifies and not self.channel.classifies:
            raise ValueError(
                f"{type(self.output).__name__} needs labels −1 or +1, which the teacher's "
                f"{type(self.channel).__name__} channel does not give."
            )

    @property
    def input(self) -> Any:
        """The student's input side."""
        return self.prior if self.denoiser is None else self.denoiser

    @property
    def output(self) -> Any:
        """The student's output side."""
        return self.channel if self.loss is None else self.loss

    def observe(self, matrix: ArrayLike, y: ArrayLike, truth: ArrayLike | None = None) -> Problem:
        """Pair the model with data. The answer is for `matrix` as given, whatever its scale.

        A large NumPy matrix is read in place, so leave it unchanged while the problem is in use.
        The `truth`, if given, serves only the metrics.
        """
        stored, variance = measure("The matrix", matrix)
        rows, columns = stored.shape
        y = checks.finite("y", y)
        checks.shape(f"For a {rows}×{columns} matrix, y", y, (rows,))
        self.output.check(y)
        truths: dict[Vertex, Array] = {}
        if truth is not None:
            truths[SIGNAL] = checks.finite("truth", truth)
            checks.shape(f"For a {rows}×{columns} matrix, truth", truths[SIGNAL], (columns,))
        instance = Instance({SIGNAL: Rows(columns), OUTPUT: Rows(rows)}, {OUTPUT: y}, truths)
        return Problem(self, {FORWARD: Link(stored, variance)}, instance)

    def as_observed(self, link: Link) -> Link:
        return Link(link.matrix, mean_square_of(link.matrix))

    def sizes(self) -> dict[Vertex, ArrayLike]:
        if self.prior is None or self.channel is None or self.alpha is None:
            missing = [
                name for name in ("prior", "channel", "alpha") if getattr(self, name) is None
            ]
            raise ValueError(
                f"To draw or predict data, this GLM also needs: {', '.join(missing)}. "
                "For data in hand, use solve(model.observe(A, y))."
            )
        return {SIGNAL: 1.0, OUTPUT: self.alpha}

    def network(self) -> Network:
        if isinstance(self.input, AbstractInput):
            denoise = Rule(self._denoise_by_factor, True, self.input.regularity)
        else:
            declared = as_rule(self.input)
            denoise = Rule(self._denoise_by_function, declared.rowwise, declared.regularity)
        teacher = ()
        if (prior := self.prior) is not None and (channel := self.channel) is not None:
            teacher = (
                Plant(eqx.Partial(draw_prior, prior), prior.normals, SIGNAL),
                Plant(channel.draw, channel.normals, OUTPUT, parent=SIGNAL, observed=True),
            )
        is_prior = isinstance(self.input, AbstractPrior)
        first = self.input.moments() if is_prior else (jnp.zeros(()), jnp.zeros(()))
        return Network(
            rules={FORWARD: denoise, BACKWARD: Rule(self._score, True, self.output.regularity)},
            ensembles={FORWARD: Ensemble()},
            phases=((FORWARD,), (BACKWARD,)),
            first_messages={FORWARD: Message(*first)},
            teacher=teacher,
            estimates=(FORWARD,),
        )

    def metrics(self, view: dict[Vertex, At]) -> dict[str, Array]:
        signal, output = view[SIGNAL], view[OUTPUT]
        estimate = signal.message[OUTPUT]
        metrics = estimate_metrics(signal, estimate)
        if isinstance(self.output, AbstractLoss):
            # The proximal point, which is A x̂ at a fixed point.
            fitted = output.x[SIGNAL] + output.onsager[SIGNAL] * output.message[SIGNAL]
            metrics["train_loss"] = output.mean(self.output.value(output.data, fitted))
            if (self.channel or self.output).classifies:
                metrics["train_error"] = output.mean(output.data * fitted <= 0)
        if self.channel is not None and signal.truth is not None:
            alignment = cosine(signal, estimate, signal.truth)
            error = self.channel.test_error(alignment, signal.rows.power(signal.truth))
            if error is not None:
                metrics["test_error"] = error
        return metrics

    def readout(self, view: dict[Vertex, At]) -> tuple[Array, Array | None]:
        at, variance = view[SIGNAL], None
        if isinstance(self.input, AbstractPrior):
            variance = self.input.posterior(at.x[OUTPUT], -at.onsager[OUTPUT])[1]
        return at.message[OUTPUT], variance

    def _denoise_by_factor(self, at: At) -> Array:
        return self.input.denoise(at.x[OUTPUT], -at.onsager[OUTPUT])

    def _denoise_by_function(self, at: At) -> Array:
        gain = divide(1, -at.onsager[OUTPUT])
        return as_rule(self.input).function(gain * at.x[OUTPUT], gain * at.variance[OUTPUT] * gain)

    def _score(self, at: At) -> Array:
        y, mean, variance = at.data, at.x[SIGNAL], at.onsager[SIGNAL]
        if self._expects_residual():
            variance = _residual_variance(at, self.output.variance)
        return self.output.score(y, mean, self.output.usable_variance(y, mean, variance, at))

    def _expects_residual(self) -> bool:
        """Whether the student takes its model for the truth, with Gaussian noise."""
        mismatched = (self.prior is not None and self.denoiser is not None) or (
            self.channel is not None and self.loss is not None
        )
        bayesian = isinstance(self.input, AbstractPrior)
        return bayesian and isinstance(self.output, channels.Gaussian) and not mismatched


def draw_prior(
    prior: AbstractPrior, normals: Array, incoming: None, weighted: bool
) -> tuple[Array, Array | None]:
    return prior.draw(normals, weighted)


def _residual_variance(at: At, noise: Array) -> Array:
    """V as the residual measures it while the run moves, and as the model states it at the end.

    The two agree at infinite size. At small size the model's V can shrink faster than the true
    error, and the run blows up; but a run that ended on the residual would ignore the stated noise.
    """
    stated = at.onsager[SIGNAL]
    residual = at.mean((at.data - at.x[SIGNAL]) ** 2)
    moving = jnp.minimum(divide(10 * at.change[SIGNAL], residual), 1)
    return (1 - moving) * stated + moving * jnp.maximum(residual - noise, 0)
