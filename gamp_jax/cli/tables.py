"""Tables of numbers in text files, read by pandas a block of rows at a time."""

import io
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import numpy as np

from gamp_jax.cli.cells import SWAPPED_MARKS, Kind, is_number, meaning, places_of, suggestion
from gamp_jax.cli.layout import (
    Layout,
    Line,
    LineError,
    decimal_mark,
    dialect,
    is_comment,
    layout_of,
    records,
    split,
)

_LEAST_BLOCK, _BLOCKS = 2**18, 32
"""A block has this many characters, or this share of a larger file."""
_LEAST_ROWS, _MOST_ROWS = 32, 2**14
"""The bounds on a block's rows. pandas spends some time on each column of each block."""
_IDENTIFIER = re.compile(r"(?i:#|no\.?|nr\.?|row|index|(.*[\W_])?id)|.*[a-z](Id|ID)|\.\.\.1")
_TOTAL = re.compile(r"(?i)(grand )?(totals?|sum|summe|gesamt|mean|average):?")
_SUMMARY_ROWS, _LEAST_SUMMED = 8, 6
"""The last rows that may summarise a table, and the fewest rows that one is taken to summarise."""
_NOT_DATA = "If the line is not data, start it with '# '."


class Table(NamedTuple):
    values: Any
    names: list[str] | None = None
    target: int | None = None
    """The place of the target among the columns of `values`."""
    left_out: Sequence[str] = ()
    """The names of the columns of text and of identifiers."""
    skipped_lines: Sequence[int] = ()
    """The numbers of the lines of titles, units and comments."""


def read_table(
    path: Path,
    decimal: str | None = None,
    header: bool | None = None,
    encoding: str | None = None,
    target: str | None = None,
    allow_missing: bool = False,
) -> Table:
    """Read the columns of numbers in a text file, and refuse whatever is ambiguous.

    Args:
        decimal: the decimal mark, `"."` or `","`.
        header: whether a first row of numbers holds the columns' names.
        encoding: by default UTF-8.
        target: the name, in any case, of a column that must be there and must hold numbers.
        allow_missing: whether a missing value is read as NaN, in the target if there is one.
    """
    with path.open("rb") as file:
        source = file if file.seekable() else io.BytesIO(file.read())  # A pipe.
        block_size = max(_LEAST_BLOCK, source.seek(0, io.SEEK_END) // _BLOCKS)
        try:
            text = io.TextIOWrapper(source, encoding or "utf-8-sig")
        except LookupError:
            raise ValueError(f"There is no text encoding called {encoding}.") from None
        try:
            layout = layout_of(_lines(text), decimal, header, target)
            columns = _Columns(layout, decimal or decimal_mark(_body(text, layout, []), layout))
            place, skipped = None if target is None else _place(target, layout), []
            for block in _blocks(_body(text, layout, skipped), block_size):
                columns.add(block, allow_missing and (slice(None) if place is None else [place]))
            return columns.table(place)._replace(skipped_lines=skipped)
        except UnicodeError:
            raise ValueError(
                f"{path} is not {encoding or 'UTF-8'} text. Save it as CSV UTF-8, or name its "
                "encoding, as in --encoding cp1252 or --encoding utf-16. Unpack a compressed file."
            ) from None
        except ValueError as error:
            raise ValueError(f"{path}{',' * isinstance(error, LineError)} {error}") from None


def _lines(text: TextIO) -> Iterator[Line]:
    text.seek(0)
    return enumerate(text, start=1)


def _body(text: TextIO, layout: Layout, skipped: list[int]) -> Iterator[Line]:
    """Yield the rows of data, and add to `skipped` each other line that is not the header."""
    for line in records(_lines(text), layout.delimiter):
        is_marked = "#" in line[1] and is_comment(line, layout.delimiter, layout.width)
        if line[0] >= layout.start and not is_marked:
            yield line
        elif layout.header is None or line[0] != layout.header.line:
            skipped.append(line[0])


def _blocks(lines: Iterable[Line], size: int) -> Iterator[list[Line]]:
    block, filled = [], 0
    for line in lines:
        block.append(line)
        filled += len(line[1])
        if (filled >= size and len(block) >= _LEAST_ROWS) or len(block) == _MOST_ROWS:
            yield block
            block, filled = [], 0
    if block:
        yield block


def _place(target: str, layout: Layout) -> int:
    if layout.header is None:
        raise ValueError(
            f"has no header, so no column {target!r}. If its first row holds names, pass --header."
        )
    names = layout.header.cells[: layout.width]
    if not (places := places_of(target, names)):
        raise ValueError(f"has no column {target!r}. {suggestion(target, names)}")
    if len(places) > 1:
        problem = f"{len(places)} columns are called {target!r}. Rename all but one."
        raise LineError(layout.header.line, problem)
    return places[0]


class _Columns:
    """The blocks of numbers read so far, and a tally of each column's other cells."""

    def __init__(self, layout: Layout, mark: str) -> None:
        self.layout, self.mark, self.blocks = layout, mark, []
        self.names = [*(layout.header.cells if layout.header else []), *[""] * layout.width]
        self.tally = {kind: np.zeros(layout.width, int) for kind in Kind}
        self.faults: dict[int, Line] = {}
        """Each column's first line that has no finite number."""
        self.last: list[Line] = []

    def add(self, block: list[Line], may_be_missing: Any) -> None:
        """Parse a block. `may_be_missing` picks the columns that may have gaps, or is False."""
        frame = self._parsed(block)
        is_plain = np.array([dtype.kind in "iuf" for dtype in frame.dtypes])
        cells = frame.loc[:, ~is_plain].to_numpy(object)[1:]
        codes, distinct = _factorised(cells)
        meanings = [meaning(str(cell)) for cell in distinct]
        numbers = np.array([np.nan if isinstance(m, Kind) else m for m in meanings])
        values = np.empty((len(block), len(is_plain)), numbers.dtype)
        values[:, is_plain] = frame.loc[:, is_plain].to_numpy(float)[1:]
        values[:, ~is_plain], is_gap = numbers[codes], np.zeros(values.shape, bool)
        for kind in Kind:
            found = np.array([m is kind for m in meanings], bool)[codes]
            self.tally[kind][~is_plain] += found.sum(axis=0)
            is_gap[:, ~is_plain] |= found & (kind in (Kind.BLANK, Kind.MISSING))
        is_fault = ~np.isfinite(values)
        is_fault[:, may_be_missing or []] &= ~is_gap[:, may_be_missing or []]
        for column in np.flatnonzero(is_fault.any(axis=0)).tolist():
            self.faults.setdefault(column, block[is_fault[:, column].argmax()])
        self.blocks.append(values)
        self.last = [*self.last, *block[-_SUMMARY_ROWS:]][-_SUMMARY_ROWS:]

    def table(self, target: int | None) -> Table:
        """Return the columns that hold numbers, and refuse any of them that has another cell."""
        rows, tally = sum(map(len, self.blocks)), self.tally
        numbers = rows - tally[Kind.BLANK] - tally[Kind.MISSING] - tally[Kind.TEXT]
        is_numeric = numbers >= np.maximum(tally[Kind.TEXT], 1)
        kept = [k for k in range(self.layout.width) if is_numeric[k] or k == target]
        if len(kept) > 1 and self.layout.header is not None:
            kept = [k for k in kept if k == target or not self._is_identifier(k)]
        if faults := [(self.faults[k], k) for k in kept if k in self.faults]:
            raise self._refusal(*min(faults))
        if not kept:
            raise ValueError("holds no column of numbers.")
        others = sorted(set(range(self.layout.width)) - set(kept))
        self._check_last_row(others)
        is_complex = any(b.dtype.kind == "c" and b.imag[:, kept].any() for b in self.blocks)
        values, end = np.empty((rows, len(kept)), complex if is_complex else float), rows
        while self.blocks:
            block = self.blocks.pop()[:, kept]
            values[end - len(block) : end] = block if is_complex else block.real
            end -= len(block)
        if self.layout.header is not None:
            self._check_summaries(values, has_labels=bool(others) or target is not None)
        return Table(
            values,
            None if self.layout.header is None else [self._name(k) for k in kept],
            None if target is None else kept.index(target),
            [self._name(k) for k in others if self.names[k] or tally[Kind.BLANK][k] < rows],
        )

    def _parsed(self, block: list[Line]) -> Any:
        """Return a frame with a row of zeros, and then the rows of the block."""
        import pandas as pd  # Slow to import.

        delimiter, width = self.layout.delimiter, self.layout.width
        # After a last column of numbers, more empty cells cannot be a sign that a row has slipped.
        spare = f" \t{delimiter}" if width - 1 in self.layout.numeric else ""
        # pandas takes the width from the first row, and refuses a later one that is longer.
        text = "\n".join([delimiter.join("0" * width), *(t.rstrip(spare) for _, t in block)])
        options = dialect(delimiter)
        options["delimiter"] = r"\s+" if delimiter == " " else delimiter
        if tuple(map(int, pd.__version__.split(".")[:2])) < (3, 1):  # Later ones are always exact.
            options["float_precision"] = "round_trip"
        if self.mark == ",":  # With decimal=",", pandas would still read 1.000 as one.
            text = text.translate(SWAPPED_MARKS)
            options["delimiter"] = options["delimiter"].translate(SWAPPED_MARKS)
        try:
            frame = pd.read_csv(
                io.BytesIO(text.encode()),
                header=None,
                na_filter=False,
                low_memory=False,
                **options,
            )
        except pd.errors.ParserError as error:
            if "out of memory" in str(error):
                raise MemoryError from None
            frame = None
        if frame is not None and len(frame) == len(block) + 1:
            return frame
        for line in block:
            if (count := len(split((0, line[1].rstrip(spare)), delimiter))) > width:
                problem = f"there are {count} values, not {width}, in {line[1]!r:.60}."
                raise LineError(line[0], f"{problem} Quote any text with a {delimiter!r} in it.")
        line = next((line for line in block if '"' in line[1] or "\\" in line[1]), block[0])
        raise LineError(line[0], "the quotes from here on do not pair up. Close or remove them.")

    def _name(self, column: int) -> str:
        return self.names[column] or f"column {column + 1}"

    def _is_identifier(self, column: int) -> bool:
        """Return whether the column is named as an index is, and holds distinct whole numbers."""
        is_index = self.names[column].startswith("Unnamed: 0") or not (column or self.names[0])
        if not (is_index or _IDENTIFIER.fullmatch(self.names[column])):
            return False
        values = np.concatenate([block[:, column].real for block in self.blocks])
        values = values[np.isfinite(values)]
        is_whole = bool(np.all((values >= 0) & (values % 1 == 0)))
        if is_whole and len(np.unique(values)) == len(values):
            return True
        if is_index and column == 0 and self.layout.header:
            problem = "the first column has no name, and may be an index or data."
            raise LineError(self.layout.header.line, f"{problem} Name it or remove it.")
        return False

    def _check_last_row(self, labels: list[int]) -> None:
        cells = split(last := self.last[-1], self.layout.delimiter)
        for label in (cells[k] for k in labels if k < len(cells) and _TOTAL.fullmatch(cells[k])):
            raise LineError(last[0], f"the row {label!r} may sum up the others. {_NOT_DATA}")

    def _check_summaries(self, values: np.ndarray, has_labels: bool) -> None:
        """Refuse a row near the end that is the sum or the mean of those above, in every column.

        With no `has_labels`, a mean may be the centre of a designed experiment, and is kept.
        """
        first = max(len(values) - len(self.last), _LEAST_SUMMED)
        total, sample = values[:first].sum(axis=0), values[: first : 1 + first // 1000]
        largest, spread = np.abs(sample).max(axis=0), np.abs(sample - sample[0]).max(axis=0)
        for count in range(first, len(values)) if np.count_nonzero(spread) > 1 else ():
            row = values[count]
            is_sum = np.allclose(row, total, 1e-3, 0) and np.any(np.abs(row) > 1.5 * largest)
            if is_sum or (has_labels and np.allclose(row, total / count, 1e-12, 1e-3 * spread)):
                problem = f"the row is the {'sum' if is_sum else 'mean'} of those above it."
                raise LineError(self.last[count - len(values)][0], f"{problem} {_NOT_DATA}")
            total = total + row

    def _refusal(self, line: Line, column: int) -> LineError:
        """Return the error for a cell that is no finite number, in a column of numbers."""
        cells = split(line, self.layout.delimiter)
        if column >= len(cells):
            problem = f"there are {len(cells)} values, not {self.layout.width}, in {line[1]!r:.60}."
            return LineError(line[0], f"{problem} Fill in the rest. {_NOT_DATA}")
        cell, name = cells[column], self.names[column]
        where = f"value {column + 1}" + (f" ({name:.40})" if name else "")
        found = meaning(cell.translate(SWAPPED_MARKS) if self.mark == "," else cell)
        if not cell:
            return LineError(line[0], f"{where} is empty. Fill it in, or remove the row.")
        if found is Kind.TEXT:
            fix = f". Correct it, or remove a column that is not data. {_NOT_DATA}"
        elif found is Kind.FAULTY and is_number(cell):
            fix = f" with the decimal mark {self.mark!r}. Use one mark, and name it with --decimal."
        elif cell.startswith("##"):
            fix = ". Widen the column in the spreadsheet, and save it again."
        else:
            fix = ". Put a finite number there, or remove the row."
        return LineError(line[0], f"{where} {cell!r:.60} is not a number{fix}")


def _factorised(cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each cell's place among the distinct cells, and those cells."""
    import pandas as pd

    codes, distinct = pd.factorize(cells.ravel(), use_na_sentinel=False)
    return codes.reshape(cells.shape), np.asarray(distinct)
