"""These records hold what a run has found, and what a GLM's next run can start from."""

import equinox as eqx
from jaxtyping import Array, PyTree


class Cavity(eqx.Module):
    """A `Cavity` holds the last inputs of a GLM's two factors, and their answers.

    The input side got the `field` B and the `precision` a. The output side got the `mean` ω and the
    `variance` V, and answered with the `score` g.
    """

    field: Array
    precision: Array
    mean: Array
    variance: Array
    score: Array
    gradient: Array
    """This is B − a x̂, which for a penalty is its gradient at the estimate x̂."""
    freedom: Array
    """This is the derivative of x̂ in B/a: its mean over entries, or for EP each entry's own."""

    def levels(self) -> tuple[Array, Array]:
        """Return the precision a and the variance V, with a q×q matrix as its mean diagonal."""
        if self.field.ndim == 1:
            return self.precision, self.variance
        precision, variance = (x.diagonal(0, -2, -1) for x in (self.precision, self.variance))
        return precision.mean(axis=-1), variance.mean(axis=-1)


class WarmStart(eqx.Module):
    """A warm start holds the estimate from which a GLM's run begins, and its cavity if known."""

    estimate: Array
    cavity: Cavity | None = None


class Readout(eqx.Module):
    """A `Readout` holds what a run has found. `Solution` explains the fields."""

    estimate: PyTree
    variance: Array | None = None
    intercept: Array | None = None
    layers: tuple["Readout", ...] = ()
    cavity: Cavity | None = None
