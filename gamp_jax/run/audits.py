"""What a result keeps so that it gives variances only where they hold."""

import functools
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.core import eval_context
from jaxtyping import Array, Int

from gamp_jax._utils import checks
from gamp_jax.operators.design import DOUBTS
from gamp_jax.operators.flaws import Flaw

_MOST_HELD_BYTES = 2**30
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
"""The flaws under which a solver's own variances do not hold."""
Corrections = list[tuple[Any, Any]]
"""For each unknown, the solver's estimate and its expected squared errors under the posterior."""


class Review:
    """The costly checks of a result, which run when their outcome is first asked for.

    A review is static to JAX, which may hand one result's review to another that compares equal.
    So two reviews are equal if they find the same flaw, and `variance` checks whose it is.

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
        with eval_context():
            return self._examine()

    @functools.cached_property
    def _corrected(self) -> Corrections:
        with eval_context():
            return jax.device_get(self._correct(self.flaw))

    def settle(self) -> None:
        """Run the checks now, and let go of the problem. An error waits until they are read."""
        try:
            self._corrected  # noqa: B018
            self._examine = self._correct = _raising("The review has been settled.")
        except (ValueError, MemoryError) as error:
            self._examine = self._correct = _raising(str(error))

    def variance(self, estimate: Any) -> Any:
        """Return variances for `estimate` that are better than the solver's, or None."""
        if checks.is_traced(estimate):
            return None
        found = (v for own, v in self._corrected if np.array_equal(own, estimate, equal_nan=True))
        return next(found, None)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Review) and self.flaw == other.flaw)

    def __hash__(self) -> int:
        return 0

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds the outcome of the checks, and not the problem."""
        return {"flaw": self.flaw, "_corrected": self._corrected}


def _raising(message: str) -> Callable[..., Any]:
    def fail(*_: Any) -> Any:
        raise ValueError(message)

    return fail


class Backlog:
    """Bounds the memory that results keep in use for reviews that nobody has asked for yet."""

    def __init__(self) -> None:
        self._waiting: dict[int, tuple[int, list[weakref.ref[Review]]]] = {}
        self._bytes, self._lock = 0, threading.RLock()

    def add(self, review: Review, matrices: Sequence[Any]) -> None:
        """Note that `review` holds `matrices`. If too much is held, settle the oldest reviews."""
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
                waiting.settle()

    def _forget(self, name: int) -> list[weakref.ref[Review]]:
        with self._lock:
            size, reviews = self._waiting.pop(name, (0, []))
            self._bytes -= size
            return reviews


class Audit(eqx.Module):
    """The flaws of a run: those found while it ran, and those left to its review."""

    found: Int[Array | np.ndarray, "..."] | None = None
    """With many right-hand sides it is [1, k], so that it lines up with the variances."""
    review: Review = eqx.field(static=True, default=Review(), repr=False)

    def flaw(self) -> Any:
        """Return the worst `Flaw`, or under a transform an array of them."""
        found = np.int32(Flaw.NONE) if self.found is None else self.found
        return (jnp if checks.is_traced(found) else np).maximum(found, int(self.review.flaw))

    def vouch(self, variance: Any, estimate: Any) -> Any:
        """Return variances that hold. If none do, raise; in a batch or a trace, give NaN."""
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
                cause = CAUSES[Flaw(int(np.max(flaw)))]
                raise ValueError(
                    f"Posterior variances do not hold here, since {cause}. "
                    "The solver's own figures are in approximate_variance."
                )
            if not np.any(is_wrong):
                return variance
        is_wrong = is_wrong.reshape(is_wrong.shape + (1,) * (variance.ndim - is_wrong.ndim))
        return xp.where(is_wrong, np.nan, variance)


@jax.tree_util.register_pytree_node_class
class Layer(Mapping[str, Any]):
    """The metrics of one unknown, with its `"estimate"` and, where it holds, its `"variance"`."""

    def __init__(self, values: dict[str, Any], audit: Audit) -> None:
        self._values, self._audit = values, audit

    def __getitem__(self, name: str) -> Any:
        if name == "approximate_variance":
            return self._values["variance"]
        if name == "variance":
            return self._audit.vouch(self._values[name], self._values["estimate"])
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __contains__(self, name: object) -> bool:
        return name in self._values

    def __repr__(self) -> str:
        return f"Layer({', '.join(self)})"

    def tree_flatten(self) -> tuple[tuple[Any, Any], None]:
        return (self._values, self._audit), None

    @classmethod
    def tree_unflatten(cls, _: None, parts: tuple[Any, Any]) -> "Layer":
        return cls(*parts)
