"""This module lets a result give posterior variances only where they hold.

A solver's variances assume that the matrix has the law that the model states. A result carries an
`Audit`, which checks that when the variances are first read. It then passes them on, corrects them,
or refuses with the `Flaw` that it found.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NoReturn

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.core import eval_context
from jaxtyping import Array, Int, PyTree

from gamp_jax._utils import checks
from gamp_jax.operators.design import DOUBTS
from gamp_jax.operators.flaws import Flaw

_MOST_HELD_BYTES = 2**30
"""Reviews that have not run may keep this many bytes of matrices alive."""
_UNEVEN = "the columns of a matrix are of uneven size"
CAUSES = {
    Flaw.OUTLYING: _UNEVEN,
    Flaw.UNEVEN: _UNEVEN,
    Flaw.CORRELATED: "a matrix has correlated or uncentred columns, or uneven rows",
    Flaw.DEPENDENT: "some columns of a matrix are correlated with others, or combinations of them",
    Flaw.TRANSFORM: DOUBTS["transform"],
    Flaw.SMALL: DOUBTS["small"],
    Flaw.MISFIT: "the residuals do not fit the model",
}
"""A solver's own variances do not hold under these flaws, which messages describe in these words.
"""
Values = Array | np.ndarray
"""A result's arrays are JAX's, or NumPy's where they were computed on the host."""
Corrections = list[tuple[Values, np.ndarray]]
"""`Corrections` pair the solver's estimate of each unknown with its expected squared errors."""


class Review:
    """A `Review` holds the costly checks of a result, which run when their outcome is first needed.

    A review is static to JAX, which may hand one result's review to another that compares equal. So
    two reviews are equal if they find the same flaw, and `variance` checks whose estimate it has.

    Args:
        examine: returns the worst flaw of the problem's matrices.
        correct: given that flaw, returns any variances that are better than the solver's.
    """

    def __init__(
        self,
        examine: Callable[[], Flaw] = lambda: Flaw.NONE,
        correct: Callable[[Flaw], Corrections] = lambda flaw: [],
    ) -> None:
        self._examine, self._correct = examine, correct

    @functools.cached_property
    def flaw(self) -> Flaw:
        """Return the worst flaw of the problem's matrices, which are examined only once."""
        with eval_context():
            return self._examine()

    @functools.cached_property
    def _corrected(self) -> Corrections:
        """Return any variances that are better than the solver's, which are computed only once."""
        with eval_context():
            return jax.device_get(self._correct(self.flaw))

    def run_now(self) -> None:
        """Run the checks and let go of the problem. An error waits until the outcome is read."""
        try:
            self._corrected  # noqa: B018
            self._examine = self._correct = _failing_with("The review has already run.")
        except (ValueError, MemoryError) as error:
            self._examine = self._correct = _failing_with(str(error))

    def variance(self, estimate: Values) -> np.ndarray | None:
        """Return variances that are better than the solver's, or None if `estimate` has none."""
        if checks.is_traced(estimate):
            return None
        found = (v for own, v in self._corrected if np.array_equal(own, estimate, equal_nan=True))
        return next(found, None)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Review) and self.flaw == other.flaw)

    def __hash__(self) -> int:
        return 0

    def __getstate__(self) -> dict[str, object]:
        """Return the outcome of the checks, so that a pickle need not hold the problem."""
        return {"flaw": self.flaw, "_corrected": self._corrected}


def _failing_with(message: str) -> Callable[..., NoReturn]:
    """Return a function that raises a `ValueError` with this message, whatever its arguments."""

    def fail(*_: object) -> NoReturn:
        raise ValueError(message)

    return fail


class Backlog:
    """A `Backlog` bounds the memory that results keep in use for reviews that have not run."""

    def __init__(self) -> None:
        self._waiting: dict[int, tuple[int, list[weakref.ref[Review]]]] = {}
        self._bytes, self._lock = 0, threading.RLock()

    def add(self, review: Review, matrices: Sequence[PyTree]) -> None:
        """Note that `review` holds `matrices`. If too much is held, run the oldest reviews."""
        with self._lock:
            if (name := id(matrices[0])) not in self._waiting:
                size = sum(getattr(leaf, "nbytes", 0) for leaf in jax.tree.leaves(matrices))
                self._waiting[name], self._bytes = (size, []), self._bytes + size
                weakref.finalize(matrices[0], self._forget, name)
            self._waiting[name][1].append(weakref.ref(review))
            overdue = []
            # A loop that keeps only its last result never pays.
            while self._bytes > _MOST_HELD_BYTES and len(self._waiting) > 2:
                overdue += self._forget(next(iter(self._waiting)))
        for reference in overdue:
            if (waiting := reference()) is not None:
                waiting.run_now()

    def _forget(self, name: int) -> list[weakref.ref[Review]]:
        """Stop counting the matrices whose first has the id `name`, and return their reviews."""
        with self._lock:
            size, reviews = self._waiting.pop(name, (0, []))
            self._bytes -= size
            return reviews


class Audit(eqx.Module):
    """An `Audit` holds the flaws that a run showed, and the review that finds more."""

    found: Int[Array | np.ndarray, "..."] | None = None
    """The run itself showed this `Flaw`. For k right-hand sides the shape is [1, k], which lines up
    with the variances."""
    review: Review = eqx.field(static=True, default=Review(), repr=False)
    cause: str | None = eqx.field(static=True, default=None)
    """If the review's flaw was presumed and not found, a refusal gives this as its cause."""

    def flaw(self) -> Values:
        """Return the worst `Flaw` of the run and its review: for a batch, an array of them."""
        found = np.int32(Flaw.NONE) if self.found is None else self.found
        return (jnp if checks.is_traced(found) else np).maximum(found, int(self.review.flaw))

    def checked_variance(self, variance: Values | None, estimate: PyTree) -> PyTree:
        """Return the solver's `variance` for `estimate` if it holds, or a corrected one if there is
        one.

        If none holds this raises a `ValueError`. Under a transform, or if only some runs of a batch
        fail, their variances are NaN instead. A `variance` of None comes back as None.
        """
        if variance is None:
            return None
        flaw = np.int32(Flaw.NONE) if self.found is None else self.found
        if checks.is_traced(flaw) or np.any(flaw < int(min(CAUSES))):
            if (corrected := self.review.variance(estimate)) is None:
                flaw = self.flaw()
            else:
                variance = corrected
        is_wrong, xp = flaw >= int(min(CAUSES)), jnp if checks.is_traced((flaw, variance)) else np
        if not checks.is_traced(flaw):
            if np.all(is_wrong):
                worst = Flaw(int(np.max(flaw)))
                cause = self.cause if self.cause and worst == self.review.flaw else CAUSES[worst]
                raise ValueError(
                    f"Posterior variances do not hold here, since {cause}. "
                    "The solver's own figures are in approximate_variance."
                )
            if not np.any(is_wrong):
                return variance
        is_wrong = is_wrong.reshape(is_wrong.shape + (1,) * (variance.ndim - is_wrong.ndim))
        return xp.where(is_wrong, np.nan, variance)


@jax.tree_util.register_pytree_node_class
class Layer(Mapping[str, PyTree]):
    """A `Layer` maps names to the metrics of one unknown, its `"estimate"` and its `"variance"`.

    The variance is audited when it is read. `"approximate_variance"` gives the solver's own.
    """

    def __init__(self, values: dict[str, PyTree], audit: Audit) -> None:
        self._values, self._audit = values, audit

    def __getitem__(self, name: str) -> PyTree:
        if name == "approximate_variance":
            return self._values["variance"]
        if name == "variance":
            return self._audit.checked_variance(self._values[name], self._values["estimate"])
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __contains__(self, name: object) -> bool:
        return name in self._values

    def __repr__(self) -> str:
        return f"Layer({', '.join(self)})"

    def tree_flatten(self) -> tuple[tuple[dict[str, PyTree], Audit], None]:
        """Return the values and the audit as this pytree's children."""
        return (self._values, self._audit), None

    @classmethod
    def tree_unflatten(cls, _: None, parts: tuple[dict[str, PyTree], Audit]) -> "Layer":
        """Rebuild a layer from the children that `tree_flatten` gave."""
        return cls(*parts)
