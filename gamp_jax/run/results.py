"""What `solve`, `simulate`, `state_evolution` and `fixed_point` return."""

from dataclasses import MISSING, fields
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from gamp_jax._utils import checks
from gamp_jax.engine.status import Status
from gamp_jax.engine.vertex import Edge
from gamp_jax.models.readouts import Cavity
from gamp_jax.operators.design import SUITED, Design
from gamp_jax.operators.flaws import Flaw
from gamp_jax.run.audits import Audit


class DivergenceError(ArithmeticError):
    """`solve` diverged, or the problem has no finite optimum."""


class ConvergenceWarning(UserWarning):
    """`solve` did not converge, or its answer does not fit the model."""


class Measurements(eqx.Module):
    """Values hold still after convergence, and are NaN from divergence on."""

    metrics: dict[str, Array]
    """The model's metrics, [steps] each. Entry 0 is the first estimate that has seen the data."""
    layers: tuple[dict[str, Array], ...]
    """The same for each unknown of a model that has several, from the input on. `solve` adds
    each one's `"estimate"` and `"variance"`."""
    covariance: dict[Edge, Array] | None
    """For each edge the mean over rows of xˢ xʳ, with s and r from 1: [steps, steps], or
    [steps, steps, q, q]. None unless the run had `covariance=True`, the default for a `Graph`."""
    record: Any
    """What `record=` returned, stacked over steps."""
    summary: Any
    """What `summary=` returned."""

    def parts(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(Measurements)}


class AbstractOutcome(eqx.Module):
    status: eqx.AbstractVar[Status]

    @property
    def converged(self) -> Bool[Array, "..."]:
        return self.status == Status.converged

    @property
    def diverged(self) -> Bool[Array, "..."]:
        return self.status == Status.diverged


class AbstractResult(Measurements, AbstractOutcome):
    status: Status
    steps: Int[Array, "..."]
    """The number of steps taken."""


class FixedPoint(AbstractOutcome):
    metrics: dict[str, Array]
    layers: tuple[dict[str, Array], ...]
    covariance: dict[Edge, Array] | None
    """For a `Graph`, the mean over rows of the square of each edge's variable."""
    status: Status
    steps: Int[Array, "..."]


class Solution(AbstractResult):
    estimate: Any
    """The estimate of the signal; for a `Graph`, the last variable of each edge."""
    approximate_variance: Array | None
    """The variances that the solver itself found, whether or not they hold."""
    intercept: Array | None
    """For a mixture that has one."""
    not_finite: Bool[Array, " edges"]
    """The edges on which a NaN or an infinity appeared."""
    gap: Array | None
    """For a convex GLM, a bound on the objective's relative excess over its minimum."""
    cavity: Cavity | None
    """For a GLM, what each factor was last told. A warm start goes on from it."""
    method: str = eqx.field(static=True, default="amp")
    """The one that gave this result: one of `solve`'s, or `"multipliers"`."""
    design: Design = eqx.field(static=True, default="unchecked")
    audit: Audit = eqx.field(default=Audit(), repr=False)

    @classmethod
    def of_glm(cls, **parts: Any) -> "Solution":
        """From a method other than AMP, which has only some of the `parts`."""
        blank: dict[str, Any] = {
            field.name: None for field in fields(cls) if field.default is MISSING
        }
        return cls(**blank | {"layers": (), "not_finite": jnp.zeros(2, bool)} | parts)

    @property
    def state_evolution_applies(self) -> Any:
        """Whether plain AMP ran, on data that show nothing against the law that the model states.

        It is a `bool`, or for a batch or under a transform it may be an array.
        """
        if self.method != "amp" or self.design not in SUITED:
            return False
        flaw = self.audit.flaw()
        applies = (flaw == int(Flaw.NONE)) | (flaw == int(Flaw.OUTLYING))
        if checks.is_traced(applies):
            return applies
        return applies if np.any(applies) != np.all(applies) else bool(np.all(applies))

    @property
    def variance(self) -> Array | None:
        """The posterior variance of each coordinate, if the student has a prior.

        The first call examines the matrix, and corrects the solver's figures if it has to. It
        raises a `ValueError` where no variance can be vouched for.
        """
        return self.audit.vouch(self.approximate_variance, self.estimate)


class Simulation(AbstractResult):
    """Every array has a leading axis of trials."""


class Prediction(AbstractResult):
    standard_error: Measurements
    """The sampling error of each predicted number, in the same layout."""
