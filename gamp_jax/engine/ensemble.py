"""The interface of an ensemble, which is the law of the random matrix on one edge."""

import abc
from typing import ClassVar

import equinox as eqx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PyTree

from gamp_jax.engine.structure import Structure


class AbstractEnsemble(eqx.Module):
    """An ensemble is the law of the random matrix that an edge shares with its reverse."""

    is_iid: ClassVar[bool] = False
    """True declares independent entries of one variance, as the theory of plain AMP assumes."""
    splits_target: ClassVar[bool] = False
    """True says that the terms of the structure share out the target's rows, not the source's."""

    @abc.abstractmethod
    def draw(self, key: Array, shape: tuple[int, int], dtype: DTypeLike) -> Array:
        """Return a random matrix of this shape, whose entries have mean 0 and mean square 1."""

    @property
    def terms(self) -> int:
        """The matrix is a sum of this many independent terms, which `structure` describes."""
        return 1

    @property
    def mixes_rows(self) -> bool:
        """This is True if `structure` holds a covariance with entries off its diagonal."""
        return False

    def structure(self, data: PyTree) -> Structure | None:
        """Return the covariances of the matrix's rows and columns, or None if it states none.

        `data` is the side data of the edge's target.
        """
        return None

    def block_variances(self) -> Float[Array, "target source"] | None:
        """Return the variance of each block, if entries are independent and alike within blocks.

        An ensemble of any other form returns None.
        """
        return None

    def whiten(self, values: Float[Array, "target source"]) -> Array | None:
        """Undo the ensemble's structure in the matrix `values`, or return None if that is unknown.

        If `values` is a draw from the ensemble, the result has independent entries of one variance.
        Fresh noise stands in for the part of it that the structure multiplies by zero.
        """
        return None

    def lengths(self) -> tuple[int | None, int | None]:
        """Return the dimensions of the source and of the target, with None for one that is free."""
        return None, None

    def blocks(self) -> tuple[int, int]:
        """Return the numbers of blocks into which the source's and the target's rows are cut."""
        return 1, 1

    def check_shape(self, name: str, shape: tuple[int, int]) -> None:
        """Raise a `ValueError` that begins with `name`, unless the matrix can have this shape."""
        sides = zip(("columns", "rows"), shape[::-1], self.lengths(), self.blocks(), strict=True)
        for side, count, length, blocks in sides:
            if count != (length or count):
                raise ValueError(f"{name} has {count} {side}, but their covariance has {length}.")
            if count < blocks:
                raise ValueError(f"{name} has {count} {side}, too few for {blocks} blocks.")

    def check_loop(self, name: str) -> None:
        """Raise a `ValueError` unless the ensemble suits a loop, whose matrix is symmetric."""
