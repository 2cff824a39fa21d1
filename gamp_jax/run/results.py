"""What `solve`, `simulate`, `state_evolution` and `fixed_point` return."""

from dataclasses import MISSING, fields

import equinox as eqx
import numpy as np
from jaxtyping import Array, Bool, Int, PyTree

from gamp_jax._utils import checks
from gamp_jax.engine.status import Status, has_status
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
    """`Measurements` are what a run measured at each step.

    They hold still after convergence, and are NaN from divergence on.
    """

    metrics: dict[str, Array]
    """Each metric has the shape [steps]. Entry 0 is of the first estimate that saw the data."""
    layers: tuple[dict[str, Array], ...]
    """A model with several unknowns has metrics for each, from the input on. `solve` adds each
    one's `"estimate"` and `"variance"`."""
    covariance: dict[Edge, Array] | None
    """For each edge this is the mean over rows of xˢ xʳ, for steps s and r from 1. Its shape is
    [steps, steps], or [steps, steps, q, q]. It is None unless the run had `covariance=True`, which
    is the default for a `Graph`."""
    record: PyTree
    """This is what `record=` returned, stacked over steps."""
    summary: PyTree
    """This is what `summary=` returned."""

    def parts(self) -> dict[str, PyTree]:
        """Return the five fields of `Measurements` by name, from which a result is built."""
        return {field.name: getattr(self, field.name) for field in fields(Measurements)}


class AbstractOutcome(eqx.Module):
    """An outcome has a status, or one for each member of a batch."""

    status: eqx.AbstractVar[Status]

    @property
    def converged(self) -> Bool[Array, "..."]:
        """Return whether the run settled and passed its checks."""
        return has_status(self.status, Status.converged)

    @property
    def diverged(self) -> Bool[Array, "..."]:
        """Return whether the run blew up, so that its numbers are NaN."""
        return has_status(self.status, Status.diverged)


class AbstractResult(Measurements, AbstractOutcome):
    """A result holds the measurements of a run, and says how the run ended."""

    status: Status
    """This says how the run ended."""
    steps: Int[Array, "..."]
    """This is the number of steps taken."""


class FixedPoint(AbstractOutcome):
    """A `FixedPoint` holds the values at which state evolution settles."""

    metrics: dict[str, Array]
    """These are the model's metrics at the fixed point."""
    layers: tuple[dict[str, Array], ...]
    """A model with several unknowns has metrics for each, from the input on."""
    covariance: dict[Edge, Array] | None
    """For a `Graph`, this is the mean over rows of the square of each edge's variable."""
    status: Status
    """This says how the search ended."""
    steps: Int[Array, "..."]
    """This is the number of steps that the search took."""


class Solution(AbstractResult):
    """A `Solution` is what `solve` found for a problem."""

    estimate: PyTree
    """This is the estimate of the signal or, for a `Graph`, the last variable of each edge."""
    approximate_variance: Array | None
    """These are the variances that the solver itself found, whether or not they hold."""
    intercept: Array | None
    """This is the fitted intercept, for a mixture that has one."""
    not_finite: Bool[Array, " edges"] | None
    """This marks the edges on which AMP met a NaN or an infinity."""
    gap: Array | None
    """For a convex GLM, the duality gap bounds the objective's relative excess over its minimum."""
    cavity: Cavity | None
    """For a GLM, this is what each factor was last told. A warm start goes on from it."""
    method: str = eqx.field(static=True, default="amp")
    """This names the solver that gave the result, as `solve`'s `method=` does."""
    design: Design = eqx.field(static=True, default="unchecked")
    """This is what `observe` saw in a sample of the matrix's rows, such as `"independent"`."""
    audit: Audit = eqx.field(default=Audit(), repr=False)

    @classmethod
    def unmeasured(cls, **parts: PyTree) -> "Solution":
        """Return the result of a fit on the host, with no metrics and None for other fields."""
        blank: dict[str, PyTree] = {f.name: None for f in fields(cls) if f.default is MISSING}
        return cls(**blank | {"metrics": {}, "layers": ()} | parts)

    @property
    def state_evolution_applies(self) -> bool | Bool[Array, "..."]:
        """Return whether plain AMP ran, on data that show nothing against the model's law.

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
        """Return the posterior variance of each coordinate, if the student has a prior.

        The first call examines the matrix, and corrects the solver's figures if it has to. It
        raises a `ValueError` where no variance can be vouched for.
        """
        return self.audit.checked_variance(self.approximate_variance, self.estimate)


class Simulation(AbstractResult):
    """A `Simulation` holds the results of `simulate`. Every array has a leading axis of trials."""


class Prediction(AbstractResult):
    """A `Prediction` holds the measurements that state evolution predicts at infinite size."""

    standard_error: Measurements
    """This is the sampling error of each predicted number, in the same layout."""
