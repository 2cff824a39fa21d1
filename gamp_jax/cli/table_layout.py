"""A table's delimiter, header, first row and decimal mark are inferred here, for pandas to use."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, pairwise, tee
from typing import NamedTuple, TypedDict, TypeVar

from gamp_jax.cli.names import matching_indices
from gamp_jax.cli.table_cells import SWAPPED_MARKS, cleaned, is_number, is_text, number

_DELIMITERS = ("\t", ";", "|", ",", " ")
"""These delimiters are tried, and of two that fit equally well the earlier wins."""
_SAMPLED_LINES, _SAMPLED_CHARACTERS, _SAMPLED_CELLS = (30, 1000), 2**18, 2**14
"""The layout is inferred from a sample of the first lines, within these limits.

The sample has up to 1000 lines, or as few as 30 once it has `_SAMPLED_CHARACTERS`. About
`_SAMPLED_CELLS` of its cells decide which columns hold numbers.
"""
_MAYBE_GROUPED = re.compile(r"\D*[1-9]\d{0,2}[.,]\d{3}\D*")
"""This matches a number such as 1,500, whose mark may set off a fraction or thousands."""
_QUOTED = re.compile(r'(?<![^\s,;|])"(?:[^"]|"")*"')
"""This matches a cell in double quotes, which may span lines."""
_YEAR = re.compile(r"(19|20)\d\d")
_SAY_WHICH = "Pass --decimal , or --decimal . to name the decimal mark."

Item = TypeVar("Item")
Line = tuple[int, str]
"""A line is a pair of its number in the file, from 1, and its text."""


class Row(NamedTuple):
    """A `Row` holds a line's number and text, and the cells into which it splits."""

    line: int
    text: str
    cells: list[str]


class TableLayout(NamedTuple):
    """A `TableLayout` says how a text file splits into cells, and where its data start."""

    delimiter: str
    """This character separates cells. A space stands for any run of spaces and tabs."""
    width: int
    """The table has this many columns."""
    numeric: list[int]
    """These columns hold numbers in the first rows."""
    header: Row | None
    """This row holds the names of the columns, if any row does."""
    start: int
    """The first row of data is on the line with this number."""


class Dialect(TypedDict):
    """A `Dialect` holds the arguments that `csv.reader` and `pandas.read_csv` share."""

    delimiter: str
    skipinitialspace: bool
    escapechar: str | None


class LineError(ValueError):
    """A line of the table cannot be read, or can be read in two ways."""

    def __init__(self, line: int, problem: str) -> None:
        super().__init__(f"line {line}: {problem}")


def split(line: Line, delimiter: str) -> list[str]:
    """Return the cells of a line, without their quotes and the spaces around them."""
    text = line[1].replace("\t", " ").strip() if delimiter == " " else line[1]
    try:
        return [cleaned(cell) for cell in next(csv.reader([text], **dialect(delimiter)))]
    except csv.Error:  # The cell is too long, as a wide row is under the wrong delimiter.
        return [text]


def dialect(delimiter: str) -> Dialect:
    """Return the arguments of a CSV reader. R's write.table puts a backslash before a quote."""
    escape = "\\" if delimiter == " " else None
    return {"delimiter": delimiter, "skipinitialspace": True, "escapechar": escape}


def records(lines: Iterable[Line], delimiter: str) -> Iterator[Line]:
    """Yield the lines that are not blank, joining those that one quoted cell spans."""
    lines, blank = iter(lines), f' \t\n"\xa0\ufeff{delimiter}'
    for line, text in lines:
        if "\0" in text:
            raise UnicodeError
        if text.count('"') % 2 and not text.startswith("#"):
            text = _with_quote_closed(line, text, lines, delimiter)
        if text.strip(blank) or text.strip() == '""':  # So pandas writes a gap in a lone column.
            yield line, text.rstrip("\n")


def is_comment(line: Line, delimiter: str, width: int) -> bool:
    """Return whether the line is a comment, and not a row that starts with #N/A or ########."""
    if not line[1].lstrip().startswith("#"):
        return False
    first, *rest = split(line, delimiter)
    if re.match(r" *#{1,2} ", line[1]) or (is_number(first[1:]) and not first[1:].isdigit()):
        return True
    if first == "#":  # It heads a column of row numbers.
        return delimiter == " " or not rest
    words = [is_text(cell) for cell in (first, *rest)]
    if not any(words):
        return not rest and width > 1
    if len(words) == width:
        return all(words)
    return delimiter == " " or not any(map(is_number, rest))


def infer_layout(
    lines: Iterable[Line], decimal: str | None, header: bool | None, target: str | None
) -> TableLayout:
    """Return the layout that a table's first lines show. `read_table` explains the options."""
    ahead, lines = tee(lines)
    delimiter = _infer_delimiter(
        list(_opening_lines(line for line in ahead if line[1].strip())), decimal
    )
    found = list(_opening_lines(records(lines, delimiter)))
    rows = [Row(*line, split(line, delimiter)) for line in found]
    plain = [row.cells for row in rows if row.cells and not row.cells[0].startswith("#")]
    if not (
        tail := _last_rows([c for c in plain or (r.cells for r in rows) if any(map(is_number, c))])
    ):
        raise ValueError("holds no numbers.")
    late, overall = Counter(map(len, tail)), Counter(map(len, plain))
    width = max(late, key=lambda count: (late[count], overall[count], count))
    tail = tail[-max(3, _SAMPLED_CELLS // width) :]
    numeric = [
        k for k in range(width) if _holds_numbers([cells[k] for cells in tail if len(cells) > k])
    ] or [0]
    comments = {line[0]: line[1] for line in found if is_comment(line, delimiter, width)}
    rows = [
        row for row in rows if row.line not in comments and (any(row.cells) or row.text == '""')
    ]
    first = next((i for i, row in enumerate(rows) if _is_data(row.cells, numeric)), len(rows))
    names, start = _find_header(rows, first, numeric, width, header, target)
    if start == len(rows):
        raise ValueError("holds no numbers below its header.")
    if names is None and (above := [line for line in comments if line < rows[start].line]):
        words = split((0, comments[above[-1]].lstrip("# \t")), delimiter)  # As NumPy writes them.
        if len(words) == width and all(words) and any(map(is_text, words)):
            names = Row(above[-1], "", words)
    width = max(width, _filled_width(names.cells)) if names else width
    return TableLayout(delimiter, width, numeric, names, rows[start].line)


def decimal_mark(body: Iterable[Line], layout: TableLayout) -> str:
    """Return the table's decimal mark, from the first number in the lines of data that shows it.

    If no number does, the mark is a point, unless some number could be read in two ways. That
    raises a `LineError`.
    """
    doubt, delimiter = None, layout.delimiter
    # Under a title such as "Price, EUR", a column of decimal commas looks like two columns.
    is_named = layout.header is not None and ", " not in layout.header.text
    may_be_one = delimiter == "," and layout.width == 2 and not is_named
    for line in body:
        if may_be_one and number(line[1].translate(SWAPPED_MARKS)) is not None:
            doubt = doubt or LineError(line[0], f"{line[1]} may be one number or two. {_SAY_WHICH}")
            continue
        doubt, may_be_one = None if may_be_one else doubt, False
        if "." not in line[1] and ('"' if delimiter == "," else ",") not in line[1]:
            continue
        cells = split(line, delimiter)
        for cell in (cells[k] for k in layout.numeric if k < len(cells)):
            if not (("." in cell or "," in cell) and is_number(cell)) or "j" in cell:
                continue
            if not _MAYBE_GROUPED.fullmatch(cell) or (delimiter == "," and "." in cell):
                return "," if number(cell) is None else "."
            if "," in cell or delimiter == ";":
                problem = f"{cell} may be a fraction or thousands. {_SAY_WHICH}"
                doubt = doubt or LineError(line[0], problem)
    if doubt:
        raise doubt
    return "."


def are_consecutive(cells: list[str]) -> bool:
    """Return whether there are at least two cells, and they run 0, 1, 2, … or 1, 2, 3, …."""
    return len(cells) > 1 and any(cells == list(map(str, range(k, k + len(cells)))) for k in (0, 1))


def _with_quote_closed(line: int, text: str, lines: Iterator[Line], delimiter: str) -> str:
    """Return `text` with as many further lines as it takes to close its quoted cell."""
    taken = [text]

    def further() -> Iterator[str]:
        for _, more in lines:
            taken.append(more)
            yield more

    try:
        next(csv.reader(chain([text], further()), strict=True, **dialect(delimiter)))
    except csv.Error:
        problem = f"a quote in {text.strip()!r:.60} is not closed. Close it or remove it."
        raise LineError(line, problem) from None
    return "".join(taken)


def _opening_lines(lines: Iterable[Line]) -> Iterator[Line]:
    """Yield the first lines of a file, enough to get past any titles and opening comments."""
    count = size = 0
    for line in lines:
        yield line
        count, size = count + (not line[1].startswith("# ")), size + len(line[1])
        if count >= _SAMPLED_LINES[size < _SAMPLED_CHARACTERS]:
            return


def _last_rows(rows: list[Item]) -> list[Item]:
    """Return the later half of the rows, but from 2 to 20 of them, which are past any titles."""
    return rows[-min(max(len(rows) // 2, 2), 20) :]


def _infer_delimiter(sample: list[Line], decimal: str | None) -> str:
    """Return the delimiter that best cuts numbers out of the last lines of the sample.

    A delimiter is preferred if it leaves most rows with no text, then if it is rare in text, then
    if it gives the most rows of one width. A single column gets a tab.
    """
    text = _QUOTED.sub(lambda cell: cell[0].replace("\n", " "), "".join(t for _, t in sample))
    lines = list(enumerate(line[:4000].strip(" ") for line in text.split("\n")))
    lines = [line for line in lines if not line[1].startswith("#") and line[1]] or lines
    tail = _last_rows([line for line in lines if re.search(r"(?i)\d|true|false", line[1])])
    rows = {d: [split(line, d) for line in tail] for d in _DELIMITERS if d != decimal}
    hits = {d: sum(len(c) > 1 and any(map(is_number, c)) for c in rows[d]) for d in rows}
    whole = sum(
        is_number(t.strip('"')) and all(len(split((0, t), d)) < 2 for d in rows) for _, t in tail
    )
    fitting = [d for d in rows if hits[d] > whole and 2 * hits[d] > max(hits.values())]

    def rank(delimiter: str) -> tuple[bool, bool, int]:
        pure = sum(len(c) > 1 and not any(map(is_text, c)) for c in rows[delimiter])
        widths = Counter(len(split(line, delimiter)) for line in lines[:100])
        even = max((count for width, count in widths.items() if width > 1), default=0)
        is_rare_in_text = delimiter in "\t;|"
        return 2 * pure > len(tail), is_rare_in_text, even

    return max(fitting, key=rank, default="\t")


def _holds_numbers(cells: list[str]) -> bool:
    """Return whether the cells hold at least one number, and no more words than numbers."""
    others = [cell for cell in cells if not is_number(cell)]
    return len(cells) - len(others) >= max(1, sum(map(is_text, others)))


def _filled_width(cells: list[str]) -> int:
    """Return the number of cells, without the empty ones at the end."""
    return next((len(cells) - k for k, cell in enumerate(reversed(cells)) if cell), 0)


def _is_data(cells: list[str], numeric: list[int]) -> bool:
    """Return whether a row is data, and not a title, a lone year or a header of words.

    `numeric` lists the columns in which the data have numbers.
    """
    values = [cells[k] for k in numeric if k < len(cells) and cells[k]]
    if any(map(is_text, cells)):
        return len(values) == len(numeric) and not any(map(is_text, values))
    return not (_filled_width(cells) == 1 <= numeric[-1] and _YEAR.fullmatch(cells[0]))


def _find_header(
    rows: list[Row],
    first: int,
    numeric: list[int],
    width: int,
    header: bool | None,
    target: str | None,
) -> tuple[Row | None, int]:
    """Return the row of names, if there is one, and the index of the first row of data.

    `rows[first]` is the first that looks like data. Of the rows above it, those with too few cells
    are titles, and those below the header that hold no number are its units.
    """

    def has_target(row: Row) -> bool:
        return bool(target and is_text(target) and matching_indices(target, row.cells))

    def is_wide(row: Row) -> bool:
        named = sum(map(bool, row.cells))
        is_full = _filled_width(row.cells) > numeric[-1] or 2 * named > width
        return len(row.cells) > numeric[-1] and is_full and _filled_width(row.cells) <= longest

    below, above = rows[first:], rows[:first]
    longest = max([width, *(len(row.cells) for row in below)])
    if above and _lacks_name_of_index(above[-1], below, width):
        return above[-1]._replace(cells=["", *above[-1].cells]), first
    wide = [
        i
        for i, row in enumerate(above)
        if is_wide(row) or (has_target(row) and len(row.cells) >= width)
    ]
    if not wide:
        if below and (header or (header is None and _holds_names(below, has_target(below[0])))):
            return below[0], first + 1
        while first and _is_cut_short(rows[first - 1].cells, numeric):
            first -= 1
        return None, first
    # A blank line sets titles apart from the header.
    apart = [
        j
        for i, j in pairwise(wide)
        if rows[j].line > rows[i].line + 1 and not any(map(is_number, rows[j].cells))
    ]
    top = min(
        wide,
        key=lambda i: (
            not has_target(rows[i]),
            any(map(is_number, rows[i].cells)),
            i < max(apart, default=0),
            ", " in rows[i].text,
        ),
    )
    values = [rows[top].cells[k] for k in numeric if k < len(rows[top].cells)]
    if _holds_numbers(values) and not (header or has_target(rows[top])):
        if header is None:
            raise _ambiguous_header_error(rows[top])
        return None, top
    start = next((i for i in range(top + 1, first) if not _are_units(rows[i].cells)), first)
    return rows[top], start


def _are_units(cells: list[str]) -> bool:
    """Return whether a row may give the columns' units.

    No cell of such a row is a number, or has one among its words as a mistyped value does.
    """
    return not any(is_number(cell) or re.search(r"(^|\s)[-+<>~]?\d(?!/)", cell) for cell in cells)


def _lacks_name_of_index(row: Row, below: list[Row], width: int) -> bool:
    """Return whether the row names all columns but the first, as R's write.table does."""
    if not below or len(row.cells) != width - 1 or not all(row.cells):
        return False
    leading, is_quoted = [r.cells[0] for r in below], all(r.text[0] == '"' for r in (row, below[0]))
    return is_quoted or (width > 2 and (are_consecutive(leading) or all(map(is_text, leading))))


def _is_cut_short(cells: list[str], numeric: list[int]) -> bool:
    """Return whether a row with words is data that lack some values, and not a title.

    Such a row has some value, and no word, in the `numeric` columns.
    """
    values = [cells[k] for k in numeric if k < len(cells) and cells[k]]
    return any(map(is_text, cells)) and bool(values) and not any(map(is_text, values))


def _holds_names(rows: list[Row], has_target: bool) -> bool:
    """Return whether `rows[0]`, a row of numbers, is a header, and refuse one that may be either.

    `has_target` says that the row holds the name of the target column, which settles the matter.
    """
    cells, leading = rows[0].cells, [row.cells[0] for row in rows[1:]]
    has_index = are_consecutive(leading) or (bool(leading) and all(map(is_text, leading)))
    if has_target or (not cells[0] and (has_index or are_consecutive(cells[1:]))):
        return True

    def form(row: Row, k: int) -> str:
        return re.sub(r"\d+", "0", row.cells[k]) if k < len(row.cells) else ""

    words = [k for k, cell in enumerate(cells) if is_text(cell)]
    is_unlike = any(all(form(row, k) != form(rows[0], k) for row in rows[1:]) for k in words)
    if are_consecutive(cells[: _filled_width(cells)]) or is_unlike:
        raise _ambiguous_header_error(rows[0])
    return False


def _ambiguous_header_error(row: Row) -> LineError:
    """Return the error for a row that could be either the header or data."""
    return LineError(
        row.line,
        f"{', '.join(row.cells[:4]):.80}… may be the columns' names or data. Pass --header or "
        "--no-header to say which.",
    )
