"""These functions read the cells that pandas takes for text, such as TRUE, 1+2i, 12% and NA."""

import re
from enum import Enum, auto

SWAPPED_MARKS = str.maketrans(",.", ".,")
"""This table for `str.translate` exchanges commas and points, so that 1.000,5 becomes 1,000.5."""

_UNSIGNED = r"(?:[1-9]\d{0,2}(?:[,\s'’]\d{3})+(?:\.\d*)?|\d+(?:\.\d*)?|\.\d+)(?:e[-+]?\d+)?"
"""This matches a number with a decimal point, and perhaps thousands marks and an exponent."""
_REAL = re.compile(rf"([-+]?)({_UNSIGNED})\s?(%?)")
_COMPLEX = re.compile(rf"(?:([-+]?{_UNSIGNED})\s*(?=[-+]))?(?:\+(?=-))?([-+]?\s*{_UNSIGNED})[ij]")
_CURRENCY = re.compile(r"\s?[$€£¥₹]\s?")
_GROUP_MARKS = re.compile(r"[,\s'’]")
_MISSING = re.compile(r"<?n/?a>?|[-+]?nan|null|none|missing|[-–—?.]|#n/?[a-z]")
"""This matches the ways in which programs and people write a missing value."""
_FAULTY = re.compile(r"#{2,}|#\S+[!?]|err:\d+|[-+]?inf(inity)?|.*(nan|inf)[ij]\)?")
"""This matches a spreadsheet's errors, such as #DIV/0!, and numbers that are not finite."""
_TRUTHS = dict.fromkeys(["true", "wahr", "vrai", "verdadero"], 1.0) | dict.fromkeys(
    ["false", "falsch", "faux", "falso"], 0.0
)
"""Spreadsheets write true and false with these words, in English, German, French and Spanish."""


class CellKind(Enum):
    """A `CellKind` says why a cell holds no usable number."""

    BLANK = auto()
    MISSING = auto()
    FAULTY = auto()
    """The cell is a spreadsheet's error or an infinity, or has the other decimal mark."""
    TEXT = auto()


def cleaned(cell: str) -> str:
    """Return the cell without the spaces and the invisible characters around it."""
    return cell.replace("\ufeff", "").replace("\u200b", "").strip()


def number(cell: str) -> float | complex | None:
    """Return the number in a cell, or None if it holds none. The decimal mark must be a point.

    The cell may have thousands marks, a currency or percent sign, or brackets for a negative value.
    It may also be complex, or a word for true (1) or false (0).
    """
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


def meaning(cell: str) -> float | complex | CellKind:
    """Return the `number` in a cell, or else the `CellKind` that says why it holds none."""
    if (value := number(cell)) is not None:
        return value
    if not (text := cleaned(cell).lower()):
        return CellKind.BLANK
    if _MISSING.fullmatch(text):
        return CellKind.MISSING
    return CellKind.FAULTY if _FAULTY.fullmatch(text) or is_number(cell) else CellKind.TEXT


def is_number(cell: str) -> bool:
    """Return whether the cell is a number with either decimal mark."""
    if number(cell) is not None:
        return True
    return cell[-1:] != "," and number(cell.translate(SWAPPED_MARKS)) is not None


def is_text(cell: str) -> bool:
    """Return whether the cell holds words, and not a number, a gap or a spreadsheet's error."""
    return not is_number(cell) and meaning(cell) is CellKind.TEXT
