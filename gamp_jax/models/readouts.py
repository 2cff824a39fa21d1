"""What a run has found, and what a GLM's next run can start from."""

import equinox as eqx
from jaxtyping import Array, PyTree


class Cavity(eqx.Module):
    """What the two factors of a GLM were last told, and how they answered."""

    field: Array
    precision: Array
    mean: Array
    variance: Array
    score: Array
    gradient: Array
    """field − precision · estimate."""
    freedom: Array
    """The derivative of the estimate in field/precision: its mean, or for EP each entry's."""

    def levels(self) -> tuple[Array, Array]:
        """The precision and the variance, with a q×q matrix reduced to its mean diagonal."""
        if self.field.ndim == 1:
            return self.precision, self.variance
        precision, variance = (x.diagonal(0, -2, -1) for x in (self.precision, self.variance))
        return precision.mean(axis=-1), variance.mean(axis=-1)


class WarmStart(eqx.Module):
    estimate: Array
    cavity: Cavity | None = None


class Readout(eqx.Module):
    """What a run has found; `Solution` explains the fields."""

    estimate: PyTree
    variance: Array | None = None
    intercept: Array | None = None
    layers: tuple["Readout", ...] = ()
    cavity: Cavity | None = None
