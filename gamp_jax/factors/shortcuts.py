"""Declarations that hold for one class's formulas, and lapse in a subclass that changes those."""

from typing import TypeVar, cast

Member = TypeVar("Member")

_FORMULAS = frozenset(
    {"value", "shrink", "denoise", "posterior", "residual", "components"}
    | {"score", "row_score", "log_evidence", "layer", "noise", "pieces"}
)
"""A factor's mathematics is defined by the methods with these names."""


def shortcut(member: Member) -> Member:
    """Mark a method, property or class constant as true only of the declaring class's formulas.

    `L1.elastic_net`, for example, lets a solver skip `L1.shrink`. A subclass that overrides
    `shrink` must not be skipped, so it inherits the default that `L1` replaced, unless it declares
    the member again.
    """
    return cast(Member, _Shortcut(member))


class _Shortcut:
    """This descriptor gives the marked member, or the default in a subclass with new formulas."""

    def __init__(self, member: object) -> None:
        self.member = member

    def __set_name__(self, owner: type, name: str) -> None:
        self.owner, self.name = owner, name

    def __get__(self, factor: object, kind: type) -> object:
        subclasses = kind.__mro__[: kind.__mro__.index(self.owner)]
        if any(not _FORMULAS.isdisjoint(vars(subclass)) for subclass in subclasses):
            return getattr(super(self.owner, kind if factor is None else factor), self.name)
        bind = getattr(self.member, "__get__", None)
        return self.member if bind is None else bind(factor, kind)
