"""How a run ended."""

import equinox as eqx


class Status(eqx.Enumeration):
    """Compare with `==`; in a batch the result has one entry a trial."""

    converged = "converged"
    out_of_steps = "out of steps"
    diverged = "diverged"
    misfit = "settled, but the residuals do not fit the model"
    unbounded = "no finite optimum exists"


STATUS_NAMES = ("converged", "out_of_steps", "diverged", "misfit", "unbounded")
"""Files store a status as its place here, so new ones go at the end."""
