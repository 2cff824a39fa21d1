"""`read_table` reads the numbers in a text file with pandas, a block of rows at a time."""

from __future__ import annotations

import io
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TextIO, TypedDict

import numpy as np

from gamp_jax.cli.names import matching_indices, suggestion
from gamp_jax.cli.table_cells import SWAPPED_MARKS, CellKind, is_number, meaning
from gamp_jax.cli.table_layout import (
    Line,
    LineError,
    TableLayout,
    decimal_mark,
    dialect,
    infer_layout,
    is_comment,
    records,
    split,
)

if TYPE_CHECKING:
    from pandas import DataFrame

DenseOrSparse = Any
"""This is a NumPy array or a SciPy sparse matrix, for which SciPy declares no usable type."""

_LEAST_BLOCK, _BLOCKS = 2**18, 32
"""A block has at least 2¹⁸ characters, and a large file is read in about 32 blocks."""
_LEAST_ROWS, _MOST_ROWS = 32, 2**14
"""A block's rows stay within these bounds, as pandas spends time on each column of each block."""
_IDENTIFIER = re.compile(r"(?i:#|no\.?|nr\.?|row|index|(.*[\W_])?id)|.*[a-z](Id|ID)|\.\.\.1")
"""This matches the names that columns of identifiers have, such as `id` and `patient_id`."""
_TOTAL = re.compile(r"(?i)(grand )?(totals?|sum|summe|gesamt|mean|average):?")
"""This matches the label of a row that sums up the others, such as `Total`."""
_SUMMARY_ROWS, _LEAST_SUMMED = 8, 6
"""Any of the last 8 rows is checked for being a summary, if at least 6 rows stand above it."""
_NOT_DATA = "If the line is not data, start it with '# '."


class TextFormat(TypedDict, total=False):
    """A `TextFormat` holds what the user said about a text file, as arguments of `read_table`."""

    decimal: str | None
    header: bool | None
    encoding: str | None


class Table(NamedTuple):
    """A `Table` holds the numbers that were read from a file, and says what was not used."""

    values: DenseOrSparse
    names: list[str] | None = None
    """The columns of `values` have these names, if the file has a header."""
    target: int | None = None
    """The target has this index among the columns of `values`, if one was asked for."""
    left_out: Sequence[str] = ()
    """The columns with these names hold text or identifiers, and are not in `values`."""
    skipped_lines: Sequence[int] = ()
    """The lines with these numbers hold titles, units or comments."""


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
            layout = infer_layout(_lines(text), decimal, header, target)
            columns = _ColumnReader(
                layout, decimal or decimal_mark(_data_lines(text, layout, []), layout)
            )
            place, skipped = None if target is None else _target_column(target, layout), []
            gaps = (slice(None) if place is None else [place]) if allow_missing else []
            for block in _blocks(_data_lines(text, layout, skipped), block_size):
                columns.add(block, gaps)
            return columns.table(place)._replace(skipped_lines=skipped)
        except UnicodeError:
            raise ValueError(
                f"{path} is not {encoding or 'UTF-8'} text. Save it as CSV UTF-8, or name its "
                "encoding, as in --encoding cp1252 or --encoding utf-16. Unpack a compressed file."
            ) from None
        except ValueError as error:
            raise ValueError(f"{path}{',' * isinstance(error, LineError)} {error}") from None


def _lines(text: TextIO) -> Iterator[Line]:
    """Return the file's lines from its start, each with its number."""
    text.seek(0)
    return enumerate(text, start=1)


def _data_lines(text: TextIO, layout: TableLayout, skipped: list[int]) -> Iterator[Line]:
    """Yield the rows of data, and add to `skipped` each other line that is not the header."""
    for line in records(_lines(text), layout.delimiter):
        is_marked = "#" in line[1] and is_comment(line, layout.delimiter, layout.width)
        if line[0] >= layout.start and not is_marked:
            yield line
        elif layout.header is None or line[0] != layout.header.line:
            skipped.append(line[0])


def _blocks(lines: Iterable[Line], size: int) -> Iterator[list[Line]]:
    """Yield the lines in blocks of about `size` characters, within the bounds on a block's rows."""
    block, filled = [], 0
    for line in lines:
        block.append(line)
        filled += len(line[1])
        if (filled >= size and len(block) >= _LEAST_ROWS) or len(block) == _MOST_ROWS:
            yield block
            block, filled = [], 0
    if block:
        yield block


def _target_column(target: str, layout: TableLayout) -> int:
    """Return the index of the one column that the header calls `target`, or else raise an error."""
    if layout.header is None:
        raise ValueError(
            f"has no header, so no column {target!r}. If its first row holds names, pass --header."
        )
    names = layout.header.cells[: layout.width]
    if not (places := matching_indices(target, names)):
        raise ValueError(f"has no column {target!r}. {suggestion(target, names)}")
    if len(places) > 1:
        problem = f"{len(places)} columns are called {target!r}. Rename all but one."
        raise LineError(layout.header.line, problem)
    return places[0]


class _ColumnReader:
    """A `_ColumnReader` collects blocks of numbers, and counts the other cells of each column.

    Only when all rows are in can it tell a column of text from a column of numbers with a bad cell.
    """

    def __init__(self, layout: TableLayout, mark: str) -> None:
        self.layout, self.mark, self.blocks = layout, mark, []
        self.names = [*(layout.header.cells if layout.header else []), *[""] * layout.width]
        self.tally = {kind: np.zeros(layout.width, int) for kind in CellKind}
        """Each column has had this many cells of each kind that is not a number."""
        self.faults: dict[int, Line] = {}
        """This holds each column's first line that has no finite number."""
        self.last: list[Line] = []
        """These are the last lines so far, which may turn out to summarise the table."""

    def add(self, block: list[Line], may_be_missing: slice | list[int]) -> None:
        """Parse and keep a block of lines, in which the columns `may_be_missing` may have gaps."""
        frame = self._parsed(block)
        is_plain = np.array([dtype.kind in "iuf" for dtype in frame.dtypes])
        cells = frame.loc[:, ~is_plain].to_numpy(object)[1:]
        codes, distinct = _factorised(cells)
        meanings = [meaning(str(cell)) for cell in distinct]
        numbers = np.array([np.nan if isinstance(m, CellKind) else m for m in meanings])
        values = np.empty((len(block), len(is_plain)), numbers.dtype)
        values[:, is_plain] = frame.loc[:, is_plain].to_numpy(float)[1:]
        values[:, ~is_plain], is_gap = numbers[codes], np.zeros(values.shape, bool)
        for kind in CellKind:
            found = np.array([m is kind for m in meanings], bool)[codes]
            self.tally[kind][~is_plain] += found.sum(axis=0)
            is_gap[:, ~is_plain] |= found & (kind in (CellKind.BLANK, CellKind.MISSING))
        is_fault = ~np.isfinite(values)
        is_fault[:, may_be_missing] &= ~is_gap[:, may_be_missing]
        for column in np.flatnonzero(is_fault.any(axis=0)).tolist():
            self.faults.setdefault(column, block[is_fault[:, column].argmax()])
        self.blocks.append(values)
        self.last = [*self.last, *block[-_SUMMARY_ROWS:]][-_SUMMARY_ROWS:]

    def table(self, target: int | None) -> Table:
        """Return the columns that hold numbers, and refuse any of them that has another cell.

        The column with the index `target` is kept whatever it holds.
        """
        rows, tally = sum(map(len, self.blocks)), self.tally
        numbers = rows - tally[CellKind.BLANK] - tally[CellKind.MISSING] - tally[CellKind.TEXT]
        is_numeric = numbers >= np.maximum(tally[CellKind.TEXT], 1)
        kept = [k for k in range(self.layout.width) if is_numeric[k] or k == target]
        if len(kept) > 1 and self.layout.header is not None:
            kept = [k for k in kept if k == target or not self._is_identifier(k)]
        if faults := [(self.faults[k], k) for k in kept if k in self.faults]:
            raise self._bad_cell_error(*min(faults))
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
            [self._name(k) for k in others if self.names[k] or tally[CellKind.BLANK][k] < rows],
        )

    def _parsed(self, block: list[Line]) -> DataFrame:
        """Return a frame with a row of zeros, and then the rows of the block."""
        import pandas as pd  # Slow to import.

        delimiter, width = self.layout.delimiter, self.layout.width
        # After a last column of numbers, more empty cells cannot be a sign that a row has slipped.
        spare = f" \t{delimiter}" if width - 1 in self.layout.numeric else ""
        # pandas takes the width from the first row, and refuses a later one that is longer.
        text = "\n".join([delimiter.join("0" * width), *(t.rstrip(spare) for _, t in block)])
        options: dict[str, Any] = {**dialect(delimiter)}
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
        """Return a column's name in the header, or one such as `column 3` if it has none."""
        return self.names[column] or f"column {column + 1}"

    def _is_identifier(self, column: int) -> bool:
        """Return whether the column has the name of an index, and holds distinct whole numbers.

        An unnamed first column under a header raises a `LineError` if it holds any other numbers.
        """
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
        """Refuse a last row with a label such as `Total` in one of the columns `labels`."""
        cells = split(last := self.last[-1], self.layout.delimiter)
        for label in (cells[k] for k in labels if k < len(cells) and _TOTAL.fullmatch(cells[k])):
            raise LineError(last[0], f"the row {label!r} may sum up the others. {_NOT_DATA}")

    def _check_summaries(self, values: np.ndarray, has_labels: bool) -> None:
        """Refuse a row near the end that is the sum or the mean of those above, in every column.

        `has_labels` says that the table has a target or a column that was left out. Without either,
        a mean may be the centre of a designed experiment, and is kept.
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

    def _bad_cell_error(self, line: Line, column: int) -> LineError:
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
        if found is CellKind.TEXT:
            fix = f". Correct it, or remove a column that is not data. {_NOT_DATA}"
        elif found is CellKind.FAULTY and is_number(cell):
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
