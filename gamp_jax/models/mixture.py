"""This module states the classification of Gaussian clusters (Loureiro et al., 2021)."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from types import ModuleType
from typing import Any, ClassVar, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from jax.scipy.special import ndtr
from jaxtyping import Array, ArrayLike, PyTree

from gamp_jax._backend import keeping_precision
from gamp_jax._utils import checks
from gamp_jax._utils.numerics import contract, safe_sqrt
from gamp_jax.engine.instance import Instance
from gamp_jax.engine.network import Network, RandomMatrix
from gamp_jax.engine.rules import Rule
from gamp_jax.engine.vertex import At, Edge, Rows, Vertex
from gamp_jax.ensembles.laws import Clusters, Independent, covariance_side
from gamp_jax.ensembles.sides import AbstractSide, Diagonal
from gamp_jax.factors.base import AbstractLoss, AbstractPenalty
from gamp_jax.factors.cross_entropy import CrossEntropy, one_hot
from gamp_jax.factors.penalties import L2
from gamp_jax.factors.row_priors import OneHot
from gamp_jax.models.base import AbstractModel, Problem
from gamp_jax.models.chain import Chain
from gamp_jax.models.metrics import training_metrics
from gamp_jax.models.readouts import Readout
from gamp_jax.models.scores import balancing_intercept, error_rates
from gamp_jax.models.vertices import Output, Source, correlations
from gamp_jax.operators.dense import Dense
from gamp_jax.operators.measuring import measure
from gamp_jax.ranges import Positive, Ratio
from gamp_jax.transports.stored import EdgeMatrix

WEIGHTS, SAMPLES = "weights", "samples"
"""These are the names of the vertex of W and of the vertex of the samples."""


class GaussianMixture(AbstractModel):
    """A sample of class k is x = `means[k]` + N(0, `covariances[k]`), and its scores are Wᵀx/√d.

    The student minimises Σ loss(class, scores) + penalty(W) over d×K matrices W, and predicts the
    largest score. The graph's vertices are `"weights"` and `"samples"`.

    Args:
        means: [K, d].
        covariances: a number, or for each cluster a number, a diagonal or a matrix.
        alpha: the number of samples divided by d. Not needed with data in hand.
        weights: the clusters' probabilities, by default all alike.
        denoiser: a penalty, by default `L2(1.0)`.
        loss: by default `CrossEntropy()`. `Square()` fits one-hot targets.
        intercept: whether the scores have an unpenalised constant.
        binary: for two clusters, learn one vector, with label +1 for the first and −1 for the
            second. A loss of one score, such as `Logistic()`, implies it.
        entries: the law of the whitened samples' entries, as in `ensembles.Independent`.
    """

    means: Array
    covariances: AbstractSide | Positive
    alpha: Ratio | None
    labels: OneHot
    denoiser: AbstractPenalty
    loss: AbstractLoss
    ensemble: Independent
    intercept: bool = eqx.field(static=True)
    binary: bool = eqx.field(static=True)
    signal: ClassVar[Vertex | None] = None

    def __init__(
        self,
        means: ArrayLike,
        covariances: ArrayLike | Sequence[ArrayLike] = 1.0,
        alpha: ArrayLike | None = None,
        *,
        weights: ArrayLike | None = None,
        denoiser: AbstractPenalty | None = None,
        loss: AbstractLoss | None = None,
        intercept: bool = False,
        binary: bool = False,
        entries: str | Independent = "gaussian",
    ) -> None:
        self.means = checks.finite("means", means)
        checks.shape("means, one row a cluster,", self.means, (None, None))
        count = checks.count("The number of clusters", len(self.means), least=2)
        self.covariances = _covariances(covariances, *self.means.shape)
        if alpha is not None:
            checks.positive("alpha", alpha)
        self.alpha, self.labels = (
            checks.owned(alpha),
            OneHot(checks.probabilities("weights", weights, count)),
        )
        self.denoiser, self.loss = (
            denoiser or L2(checks.positive("lam", 1.0)),
            loss or CrossEntropy(),
        )
        checks.instance("denoiser", self.denoiser, AbstractPenalty, "a penalty")
        checks.instance("loss", self.loss, AbstractLoss, "a loss")
        self.ensemble = Independent.of(entries)
        self.intercept, self.binary = (
            bool(intercept),
            bool(binary) or not self.loss.accepts((count,)),
        )
        if self.binary and (count != 2 or not self.loss.accepts(())):
            raise ValueError(
                f"One weight vector needs two clusters and a loss of one score, not {count} "
                f"clusters with {type(self.loss).__name__}."
            )

    @classmethod
    def from_data(
        cls,
        samples: ArrayLike,
        labels: npt.ArrayLike,
        alpha: ArrayLike | None = None,
        **options: Any,
    ) -> "GaussianMixture":
        """Return the mixture with the class means, covariances and frequencies of `samples`.

        `samples` is [n, d], and classes are in the sorted order of `labels`. `alpha` defaults to
        n/d; vary it for a learning curve. `options` go to the constructor.
        """
        values = np.asarray(checks.finite("The samples", samples, copies=False), float)
        checks.shape("The samples", values, (None, None))
        checks.shape(f"For {len(values)} samples, labels", np.asarray(labels), (len(values),))
        names, index, counts = np.unique(
            np.asarray(labels), return_inverse=True, return_counts=True
        )
        if counts.min() < 2:
            raise ValueError(
                f"Class {names[counts.argmin()]} has one sample, and so no covariance."
            )
        groups = [values[index == k] for k in range(len(names))]
        means = np.array([group.mean(axis=0) for group in groups])
        covariances = [np.atleast_2d(np.cov(group, rowvar=False)) for group in groups]
        alpha = len(values) / values.shape[1] if alpha is None else alpha
        options.setdefault("weights", counts / len(values))
        return cls(means, covariances, alpha, **options)

    @property
    def is_convex(self) -> bool:
        return True

    @keeping_precision
    def observe(self, samples: ArrayLike, labels: ArrayLike) -> Problem:
        """Pair the model with `samples`, [n, d], and their clusters, numbered from 0."""
        matrix, mean_square = measure("The samples", samples)
        (rows, _), (count, size) = matrix.shape, self.means.shape
        checks.shape("The samples", jax.ShapeDtypeStruct(matrix.shape, float), (None, size))
        classes = (
            one_hot(labels, count) if np.ndim(labels) == 1 else checks.finite("labels", labels)
        )
        checks.shape(f"For {rows} samples, the one-hot labels", classes, (rows, count))
        variance = 1 if isinstance(self.covariances, AbstractSide) else self.covariances
        edge_matrix = EdgeMatrix(matrix, jnp.full_like(mean_square, variance / size), size**-0.5)
        instance = Instance({WEIGHTS: Rows(size), SAMPLES: Rows(rows)}, {SAMPLES: classes}, {})
        return Problem(self, {(WEIGHTS, SAMPLES): edge_matrix}, instance)

    def as_observed(self, edge: Edge, edge_matrix: EdgeMatrix) -> EdgeMatrix:
        scale = self.means.shape[1] ** -0.5
        return EdgeMatrix(Dense(edge_matrix.matrix.to_array() / scale), edge_matrix.variance, scale)

    def sizes(self) -> dict[Vertex, Ratio]:
        if self.alpha is None:
            raise ValueError("To draw or predict data, this mixture also needs alpha.")
        return {WEIGHTS: 1.0, SAMPLES: self.alpha}

    def ratios(self) -> list[Ratio | None]:
        return [self.alpha]

    def lengths(self) -> dict[Vertex, int]:
        return {WEIGHTS: self.means.shape[1]}

    def sample_share(self) -> float:
        return 1 / 8 if self.binary else 1 / 32

    def default_damping(self) -> ArrayLike:
        """Return a damping δ under which the feedback through the clusters' means is stable.

        The means feed back on themselves with a gain of up to their signal-to-noise ratio. Damping
        by δ on both edges is stable while gain < ((1 + δ)/(1 − δ))². The result leaves a factor of
        2 to spare.
        """
        xp = _array_module(self)
        side, shares = self.covariances, xp.asarray(self.labels.probabilities)
        means = xp.asarray(self.means) * xp.sqrt(shares)[:, None]
        ridge = 1e-2 * xp.mean(means**2) + 1e-30
        if (curvature := self.denoiser.curvature()) is not None and self.alpha is not None:
            ridge += xp.asarray(curvature) / xp.asarray(self.alpha)
        if isinstance(side, AbstractSide) and (full := correlations(side)) is not None:
            pooled = xp.tensordot(shares, xp.asarray(full.covariances), 1)
            whitened = xp.linalg.solve(
                pooled + ridge * xp.eye(len(pooled), dtype=pooled.dtype), means.T
            )
        else:
            pooled = (
                shares @ xp.asarray(cast(Diagonal, side).variances)
                if isinstance(side, AbstractSide)
                else xp.asarray(side)[None]
            )
            whitened = means.T / (pooled[:, None] + ridge)
        ratio = xp.sqrt(xp.maximum(2 * xp.linalg.eigvalsh(means @ whitened)[-1], 1))
        return (ratio - 1) / (ratio + 1)

    def network(self) -> Network:
        side, chain = self.covariances, self._chain()
        if isinstance(side, AbstractSide):
            matrix = RandomMatrix(1.0, 1.0, Clusters(side, self.ensemble))
        else:
            matrix = RandomMatrix(side, 1.0, self.ensemble)
        laws = [_Given(self.means.T * self.means.shape[1] ** 0.5), self.labels]
        network = chain.network([matrix], laws, None if self.binary else len(self.means))
        return replace(
            network,
            rules=network.rules
            | {(SAMPLES, WEIGHTS): Rule(self._score, True, self.loss.regularity)},
            teacher=tuple(replace(teacher_step, parent=None) for teacher_step in network.teacher),
            replicated=(WEIGHTS,),
        )

    def metrics(self, view: dict[Vertex, At]) -> tuple[dict[str, Array], tuple[()]]:
        at, samples = view[WEIGHTS], view[SAMPLES]
        weights, intercept = at.message[SAMPLES], self._intercept(samples)
        fitted = self._output().fitted(samples) + intercept[None]
        metrics = training_metrics(samples, self.loss, self._targets(samples), fitted, True)
        metrics["sparsity"] = jnp.mean(at.mean(weights != 0))
        if at.truth is None:
            return metrics, ()
        side, means = self.covariances, at.rows.gram(at.truth, weights) + intercept[None]
        if not isinstance(side, AbstractSide):
            side = Diagonal(jnp.full((len(means), 1), side))
        spreads = jax.vmap(at.rows.gram, (None, 0))(weights, side.spread(weights))
        if self.binary:
            margins = jnp.stack([means[0], -means[1]])
            errors = ndtr(-margins / (safe_sqrt(spreads) + jnp.finfo(means.dtype).tiny ** 0.5))
        else:
            errors = error_rates(means, spreads)
        return metrics | {"test_error": contract(self.labels.probabilities, errors)}, ()

    def readout(self, view: dict[Vertex, At]) -> Readout:
        intercept = self._intercept(view[SAMPLES]) if self.intercept else None
        return Readout(view[WEIGHTS].message[SAMPLES], None, intercept)

    def _output(self) -> Output:
        """Return the vertex of the samples, which holds the loss."""
        return Output(SAMPLES, WEIGHTS, self.loss)

    def _chain(self) -> Chain:
        """Return the model's two vertices, the weights and the samples."""
        full = (
            correlations(self.covariances) if isinstance(self.covariances, AbstractSide) else None
        )
        return Chain(Source(WEIGHTS, SAMPLES, self.denoiser, full), (), self._output())

    def _targets(self, at: At) -> Array:
        """Return the samples' labels as the loss takes them: ±1 if `binary`, or else one-hot."""
        return at.data[:, 0] - at.data[:, 1] if self.binary else at.data

    def _score(self, at: At) -> Array:
        """Return the samples' message, which is the loss's score at the current intercept."""
        return self._shifted_score(at, at.hold(self._intercept(at)))

    def _shifted_score(self, at: At, intercept: Array) -> Array:
        """Return the loss's score g when `intercept` is added to each sample's ω."""
        targets = self._targets(at)
        return self._output().score_of(
            replace(at, data=targets), targets, at.x[WEIGHTS] + intercept[None]
        )

    def _intercept(self, at: At) -> Array:
        """Return the intercept at which the loss's scores average 0, or zeros if there is none."""
        zero = jnp.zeros_like(at.x[WEIGHTS][0])
        if not self.intercept:
            return zero
        at, reach = replace(at, marker=None), 2 + safe_sqrt(at.rows.power(at.x[WEIGHTS]))
        return balancing_intercept(lambda b: at.mean(self._shifted_score(at, b)), zero, reach)


class _Given(eqx.Module):
    """This teacher's law draws nothing, and repeats each of the given `values` to fill the rows."""

    values: Array
    normals: ClassVar[int] = 0

    def draw(self, normals: Array, weighted: bool) -> tuple[Array, None]:
        return jnp.repeat(self.values, normals.shape[1] // len(self.values), axis=0), None


def _array_module(tree: PyTree) -> ModuleType:
    """Return `jax.numpy` if `tree` is traced, and otherwise NumPy, which compiles nothing."""
    return jnp if checks.is_traced(tree) else np


def _covariances(
    covariances: ArrayLike | Sequence[ArrayLike], count: int, size: int
) -> AbstractSide | Array:
    """Check a user's covariances for `count` clusters in `size` dimensions, and return them.

    One number stays a number. Anything else becomes a diagonal or a full covariance for each
    cluster.
    """
    if not isinstance(covariances, Sequence) and np.ndim(covariances) == 0:
        return checks.positive("covariances", covariances)
    given = list(cast(Iterable[ArrayLike], covariances))
    if len(given) != count:
        raise ValueError(
            f"covariances must be a number or have an entry for each of the {count} clusters, "
            f"not {len(given)} entries."
        )
    each = [checks.finite(f"covariances[{k}]", c) for k, c in enumerate(given)]
    for k, value in enumerate(each):
        checks.shape(f"covariances[{k}]", value, (size,) * min(value.ndim, 2))
    xp = _array_module(each)
    axes = max(value.ndim for value in each)
    each = [xp.full(size if axes else 1, c) if c.ndim == 0 else c for c in each]
    each = [xp.diag(c) if c.ndim < axes else c for c in each]
    return covariance_side("covariances", xp.stack(each))
