"""The cells of a table that pandas does not take for numbers, such as TRUE, 1+2i, 12% and NA."""

import difflib
import re
import unicodedata
from collections.abc import Sequence
from enum import Enum, auto

SWAPPED_MARKS = str.maketrans(",.", ".,")

_UNSIGNED = r"(?:[1-9]\d{0,2}(?:[,\s'’]\d{3})+(?:\.\d*)?|\d+(?:\.\d*)?|\.\d+)(?:e[-+]?\d+)?"
_REAL = re.compile(rf"([-+]?)({_UNSIGNED})\s?(%?)")
_COMPLEX = re.compile(rf"(?:([-+]?{_UNSIGNED})\s*(?=[-+]))?(?:\+(?=-))?([-+]?\s*{_UNSIGNED})[ij]")
_CURRENCY = re.compile(r"\s?[$€£¥₹]\s?")
_GROUP_MARKS = re.compile(r"[,\s'’]")
_MISSING = re.compile(r"<?n/?a>?|[-+]?nan|null|none|missing|[-–—?.]|#n/?[a-z]")
_FAULTY = re.compile(r"#{2,}|#\S+[!?]|err:\d+|[-+]?inf(inity)?|.*(nan|inf)[ij]\)?")
_TRUTHS = dict.fromkeys(["true", "wahr", "vrai", "verdadero"], 1.0) | dict.fromkeys(
    ["false", "falsch", "faux", "falso"], 0.0
)


class Kind(Enum):
    """The kind of a cell that holds no usable number."""

    BLANK = auto()
    MISSING = auto()
    FAULTY = auto()
    """A spreadsheet's error, an infinity, or a number with the other decimal mark."""
    TEXT = auto()


def cleaned(cell: str) -> str:
    """Return the cell without the spaces and the invisible characters around it."""
    return cell.replace("\ufeff", "").replace("\u200b", "").strip()


def number(cell: str) -> float | complex | None:
    """Return the number that a cell with a decimal point holds, or None if it holds none."""
    text = _CURRENCY.sub("", cleaned(cell).lower().replace("−", "-"), count=1)
    is_bracketed = text[:1] == "(" and text[-1:] == ")"
    text = text[1:-1] if is_bracketed else text
    if found := _REAL.fullmatch(text):
        value = float(found[1] + _GROUP_MARKS.sub("", found[2])) / (100 if found[3] else 1)
        return -abs(value) if is_bracketed else value  # Accounts put a loss in brackets.
    # Python writes the parts of a complex number with points, whatever the table's mark.
    if found := _COMPLEX.fullmatch(text.replace(",", ".") if text[-1:] == "j" else text):
        return complex(*(float(_GROUP_MARKS.sub("", part or "0")) for part in found.groups()))
    return _TRUTHS.get(text)


def meaning(cell: str) -> float | complex | Kind:
    """Return the number that a cell with a decimal point holds, or else its kind."""
    if (value := number(cell)) is not None:
        return value
    if not (text := cleaned(cell).lower()):
        return Kind.BLANK
    if _MISSING.fullmatch(text):
        return Kind.MISSING
    return Kind.FAULTY if _FAULTY.fullmatch(text) or is_number(cell) else Kind.TEXT


def is_number(cell: str) -> bool:
    """Return whether the cell is a number with either decimal mark."""
    if number(cell) is not None:
        return True
    return cell[-1:] != "," and number(cell.translate(SWAPPED_MARKS)) is not None


def is_text(cell: str) -> bool:
    return not is_number(cell) and meaning(cell) is Kind.TEXT


def places_of(name: str, names: Sequence[str]) -> list[int]:
    """Return where `name` is among `names`: as it is spelled, or else in any case and spacing."""

    def folded(text: str) -> list[str]:
        return unicodedata.normalize("NFKC", text).casefold().replace("_", " ").split()

    exact, wanted = [place for place, other in enumerate(names) if other == name], folded(name)
    return exact or [place for place, other in enumerate(names) if folded(other) == wanted]


def suggestion(name: str, names: Sequence[str]) -> str:
    """Return a sentence that offers the nearest of `names`, or else lists them."""
    close = difflib.get_close_matches(name, names, 1)
    return f"Did you mean {close[0]}?" if close else f"There are {', '.join(names):.300}."
