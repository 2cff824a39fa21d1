"""Names that a user types are matched here to those of columns, arrays and keys."""

import difflib
import unicodedata
from collections.abc import Sequence


def matching_indices(name: str, names: Sequence[str]) -> list[int]:
    """Return the indices at which `name` is among `names`.

    If no spelling matches exactly, then case, spacing and underscores are ignored.
    """

    def folded(text: str) -> list[str]:
        return unicodedata.normalize("NFKC", text).casefold().replace("_", " ").split()

    exact, wanted = [place for place, other in enumerate(names) if other == name], folded(name)
    return exact or [place for place, other in enumerate(names) if folded(other) == wanted]


def suggestion(name: str, names: Sequence[str]) -> str:
    """Return a sentence that offers the nearest of `names` to a mistyped `name`, or lists them."""
    close = difflib.get_close_matches(name, names, 1)
    return f"Did you mean {close[0]}?" if close else f"There are {', '.join(names):.300}."
