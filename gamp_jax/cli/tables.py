"""Tables of numbers in text files, as spreadsheets and people write them."""

import csv
import io
import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np

_DELIMITERS = ("\t", ";", "|", ",", " ")
_NUMBER = re.compile(r"[-+−]?([\d.,]*\d[\d.,]*([eE][-+]?\d+)?|nan|inf|infinity)", re.IGNORECASE)
_MAYBE_GROUPED = re.compile(r"[-+−]?[1-9]\d{0,2}[.,]\d{3}")
_SPACED = re.compile(r"[-+−]?[1-9]\d{0,2}([\s'’]\d{3})+([.,]\d*)?")
_COMMENT = r"^(?:#(?![A-Z/0]+[!?]?(?:[\t;,|]|$)|[\t;,|])(.*)|sep=.)$"
"""Neither a spreadsheet's #N/A, nor a column called #."""
_MISSING = re.compile(r"n/?a|null|none|[-?]|#.+", re.IGNORECASE)
_INDEX_NAMES = ("", "Unnamed: 0", "#")
_SAMPLED_LINES = 200

Row = tuple[int, list[str]]
"""A line's number, and its cells."""


class Table(NamedTuple):
    values: np.ndarray
    names: list[str] | None


def read_table(path: Path, decimal: str | None = None, header: bool | None = None) -> Table:
    """Skip titles, comments, blank rows and an unnamed index. Refuse whatever is ambiguous.

    Args:
        decimal: the decimal mark, `"."` or `","`.
        header: whether a first row of numbers holds the columns' names.
    """
    try:
        text, comment = _without_comments(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text. Save it as CSV UTF-8.") from None
    try:
        delimiter = _delimiter(text, decimal)
        rows = _rows(text, delimiter)
    except csv.Error as error:
        raise ValueError(f"{path} is not a table: {error}.") from None
    names, body = _split(path, rows, header)
    if (
        names is None
        and (words := _rows(comment, delimiter))
        and len(words[0][1]) == len(body[0][1])
    ):
        names = words[0][1]
    if (
        delimiter == ","
        and decimal is None
        and _may_be_one_column(None if ", " in text else names, body)
    ):
        raise ValueError(
            f"{path}, line {body[0][0]}: {','.join(body[0][1])} may be one number or two. Pass "
            "--decimal , or --decimal . to say which."
        )
    mark = decimal or _decimal_mark(path, body, delimiter)
    return Table(np.array([_numbers(path, row, mark) for row in body]), names)


def _rows(text: str, delimiter: str) -> list[Row]:
    """Those that are not blank."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    rows = [(reader.line_num, [_ungrouped(cell.strip()) for cell in cells]) for cells in reader]
    return [(line, cells) for line, cells in rows if any(cells)]


def _without_comments(text: str) -> tuple[str, str]:
    """The text, and the last of the comments that open it, where NumPy puts its header."""
    opening = re.match(rf"(?m)(?:{_COMMENT}\n)*", text)
    return re.sub(f"(?m){_COMMENT}", "", text), (opening and opening[1]) or ""


def _ungrouped(cell: str) -> str:
    """Without spaces or apostrophes between thousands."""
    return re.sub(r"[\s'’]", "", cell) if _SPACED.fullmatch(cell) else cell


def _is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None


def _delimiter(text: str, decimal: str | None) -> str:
    """The first that splits most of the last lines, which are past any title."""
    lines = [line for line in text.splitlines()[-_SAMPLED_LINES:] if re.search(r"\d", line)]
    bare = [re.sub(r'"[^"]*"', "0", line).strip(" ") for line in lines]
    for delimiter in _DELIMITERS:
        if delimiter != decimal and 2 * sum(delimiter in line for line in bare) > len(bare):
            return delimiter
    return "\t"


def _split(path: Path, rows: list[Row], header: bool | None) -> tuple[list[str] | None, list[Row]]:
    """The names, and the rows of numbers, without columns that are empty or only count the rows.

    Every row from the first of numbers on is data, and must be as wide as the rest. Of the rows
    just above it that are as wide too, the first holds the names. Any others are titles.
    """
    numeric = [index for index, (_, cells) in enumerate(rows) if any(map(_is_number, cells))]
    if not numeric:
        raise ValueError(f"{path} holds no numbers.")
    width = Counter(_filled(rows[index][1]) for index in numeric[::-1]).most_common(1)[0][0]
    top = first = next((i for i in numeric if _starts_the_numbers(rows[i][1], width)), numeric[0])
    while top > 0 and _filled(rows[top - 1][1]) == width and (width > 1 or top == first):
        top -= 1
    if top == first and _holds_names(path, rows[first], header):
        first += 1
    if not (body := rows[first:]):
        raise ValueError(f"{path} holds no numbers below its header.")
    for line, cells in body:
        if _filled(cells) != width:
            raise ValueError(
                f"{path}, line {line}: there are {_filled(cells)} values, not {width}."
            )
    names = rows[top][1][:width] if top < first else None
    above = rows[first - 1][1] if first else []
    kept = [column for column in range(width) if any(cells[column] for _, cells in body)]
    for column, name in enumerate(above[: len(body[0][1])]):
        if name and column not in kept and _filled(above) >= width:
            raise ValueError(f"{path}: the column {name!r} has no values.")
    leading = [cells[kept[0]] for _, cells in body]
    is_index = _counts(leading) or not any(map(_is_number, leading))
    is_unnamed = names is not None and len(kept) > 1 and names[kept[0]] in _INDEX_NAMES
    if is_unnamed and is_index:
        kept = kept[1:]
    elif is_unnamed or (names is None and above and len(above) == width - 1 and _counts(leading)):
        raise ValueError(
            f"{path}: the first column has no name, and may be an index or data. Name or remove it."
        )
    return names and [names[c] for c in kept], [
        (line, [cells[c] for c in kept]) for line, cells in body
    ]


def _counts(cells: list[str]) -> bool:
    return len(cells) > 1 and any(cells == list(map(str, range(k, k + len(cells)))) for k in (0, 1))


def _holds_names(path: Path, row: Row, header: bool | None) -> bool:
    """Whether a first row that is mostly numbers is a header after all."""
    line, cells = row[0], [cell for cell in row[1] if cell]
    if header is not None:
        return header
    if _counts(cells) and not row[1][0]:  # As pandas writes a frame with no names.
        return True
    if _counts(cells) or not all(_is_number(cell) or _MISSING.fullmatch(cell) for cell in cells):
        raise ValueError(
            f"{path}, line {line}: {', '.join(cells[:4])}… may be the columns' names or data. Pass "
            "--header or --no-header to say which."
        )
    return False


def _filled(cells: list[str]) -> int:
    """The number of cells, but for empty ones at the end."""
    return next(len(cells) - index for index, cell in enumerate(reversed(cells)) if cell)


def _starts_the_numbers(cells: list[str], width: int) -> bool:
    """A title or a header may hold a number too, but is mostly words."""
    numbers = sum(_is_number(cell) or bool(_MISSING.fullmatch(cell)) for cell in cells)
    words = sum(map(bool, cells)) - numbers
    if _filled(cells) != width:
        return words == 0 and _filled(cells) > 1
    return numbers >= words


def _may_be_one_column(names: list[str] | None, body: list[Row]) -> bool:
    return names is None and all(
        len(cells) == 2 and re.fullmatch(r"[-+−]?\d+,\d+([eE][-+]?\d+)?", ",".join(cells))
        for _, cells in body
    )


def _decimal_mark(path: Path, body: list[Row], delimiter: str) -> str:
    marked = [(line, cell) for line, cells in body for cell in cells if "," in cell or "." in cell]
    sure = (cell for _, cell in marked if not _MAYBE_GROUPED.fullmatch(cell))
    if (cell := next(sure, None)) is not None:
        last = max(",.", key=cell.rfind)
        return last if cell.count(last) == 1 else ",."[last == ","]
    if marked and (delimiter == ";" or any("," in cell for _, cell in marked)):
        raise ValueError(
            f"{path}, line {marked[0][0]}: {marked[0][1]} may be a fraction or thousands. Pass "
            "--decimal , or --decimal . to name the decimal mark."
        )
    return "."


def _numbers(path: Path, row: Row, mark: str) -> list[float]:
    numbers, group = [], ",."[mark == ","]
    grouped = re.compile(rf"[-+]?[1-9]\d{{0,2}}(\{group}\d{{3}})+(\{mark}\d*)?")
    for column, cell in enumerate(row[1], start=1):
        plain = cell.replace("−", "-")
        if group in plain:
            plain = plain.replace(group, "") if grouped.fullmatch(plain) else "?"
        try:
            numbers.append(float(plain.replace(mark, ".").replace("_", "?")))
        except ValueError:
            found = f"{cell!r} is not a number" if cell else "is empty"
            if re.search(r"\d", cell):
                found += f" with the decimal mark {mark!r}"
            elif cell and not _MISSING.fullmatch(cell):
                found += ". Remove a column of text, or code it as numbers"
            raise ValueError(f"{path}, line {row[0]}: value {column} {found}.") from None
    return numbers
