"""The formats that come as rows of cells: CSV, TSV and the sheets of a workbook.

Python's csv module cuts the text. PyArrow's reader takes all the rows after a quote that is left open for one
cell, and hangs at exit if it is stopped in a stream that Python decompresses or decodes.
"""

from __future__ import annotations

import csv
import itertools
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

from gpunn.command.header import FIRST_ROWS, Row, count_names, filled_cells, filled_width, header_place
from gpunn.command.messages import listed
from gpunn.command.source import Source

Rows = Callable[[], Iterator[Row]]  # every row from the start, with the header and any title

_SEPARATORS = ",\t;|"
_LONGEST_CELL = 1 << 26  # characters, so that a quote that is left open does not fill the memory
_QUOTED = re.compile(r'"((?:[^"]|"")*+)"')


def text_rows(source: Source, separator: str | None, expected: Collection[str]) -> Rows:
    csv.field_size_limit(_LONGEST_CELL)
    if separator is None:
        with source.text() as text:
            lines = list(itertools.islice(text, FIRST_ROWS))
        separator = max(_SEPARATORS, key=lambda one: _merit(lines, one, expected))
    mark = "\t" if separator.lower() in ("tab", "\\t") else separator
    if len(mark) != 1 or mark in '"\r\n':
        raise ValueError(
            f"--separator {separator!r} is not allowed. Give one character, such as ';', or tab."
        )
    read = _unquoted_rows if mark == "\t" and not _has_quoting(source) else _quoted_rows
    return lambda: read(source, mark)


def _merit(lines: list[str], separator: str, expected: Collection[str]) -> tuple[Any, ...]:
    """The right separator finds the expected names, and cuts the rows as it cuts the header."""
    rows = list(csv.reader(lines, delimiter=separator)) or [[]]
    header, *below = rows[header_place(rows, expected) :]
    fitting = [filled_width(row) <= len(header) and filled_width(header) <= len(row) for row in below if row]
    share = sum(fitting) / len(fitting) if fitting else 1
    is_cut = len(header) > 1 and share > 0.5
    # If another separator does as well as the comma, the commas are decimal commas.
    return count_names(header, expected), is_cut, share, is_cut and separator != ","


def _quoted_rows(source: Source, separator: str) -> Iterator[Row]:
    with source.text() as text:
        reader = csv.reader(text, delimiter=separator, strict=True)
        line = 0
        try:
            for row in reader:
                line = reader.line_num
                yield row
        except csv.Error:
            raise ValueError(
                f"The row on line {line + 1:,} of {source.path} opens a quote that does not close at the end "
                'of its cell. Put the whole cell in quotes, and write each quote inside it twice: "a ""b"""'
            ) from None


def _unquoted_rows(source: Source, separator: str) -> Iterator[Row]:
    """No cell holds a separator or a line break. One that is wholly in quotes still loses them."""
    with source.text() as text:
        for row in csv.reader(text, delimiter=separator, quoting=csv.QUOTE_NONE):
            if '"' in "".join(row):
                row = [cell[1:-1].replace('""', '"') if _QUOTED.fullmatch(cell) else cell for cell in row]
            yield row


def _has_quoting(source: Source) -> bool:
    """Most programs write a TSV with no quoting, but pandas and spreadsheets quote tabs and line breaks."""

    def uneven(rows: Iterable[Row]) -> int:
        lengths = Counter(len(row) for row in rows if row)
        return lengths.total() - max(lengths.values(), default=0)

    if not (without := uneven(_unquoted_rows(source, "\t"))):
        return False
    try:
        return uneven(_quoted_rows(source, "\t")) < without
    except ValueError:
        return False


def sheet_rows(source: Source, sheet: str | None, expected: Collection[str]) -> Rows:
    """Of the named sheet, or else of the one that has the expected columns. It is held in memory."""
    import python_calamine as calamine

    try:
        with source.binary() as file:
            book = calamine.CalamineWorkbook.from_filelike(file)
        names = [one.name for one in book.sheets_metadata if one.visible == calamine.SheetVisibleEnum.Visible]
        if sheet is not None:
            names = [name for name in book.sheet_names if name.casefold() == sheet.casefold()]
            if not names:
                raise ValueError(
                    f"--sheet names {sheet!r}, but {source.path} has {listed(book.sheet_names)}."
                )
        merits = {}
        for name in names if len(names) > 1 else []:
            rows = book.get_sheet_by_name(name, load_merged_cells=False).to_python(nrows=FIRST_ROWS)
            merits[name] = max(
                ((count_names(row, expected), filled_cells(row) > 1) for row in rows), default=()
            )
        names = [name for name in names if not merits or merits[name] == max(merits.values())]
        if len(names) != 1:
            raise ValueError(f"{source.path} has the sheets {listed(names)}. Choose one with --sheet.")
        rows = book.get_sheet_by_name(names[0], load_merged_cells=False).to_python()
        cells = [list(map(_as_entered, row)) for row in rows]
    except calamine.PasswordError:
        raise ValueError(f"{source.path} is a workbook with a password. Save it without one.") from None
    except calamine.CalamineError as error:
        raise ValueError(f"{source.path} is not a workbook, or is a damaged one: {error}.") from None
    return lambda: iter(cells)


def _as_entered(cell: Any) -> Any:
    """A workbook stores whole numbers as floats."""
    return int(cell) if type(cell) is float and cell.is_integer() and abs(cell) <= 2**53 else cell
