"""Which row of a text file or a sheet is the header, and which column a name means."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Collection, Sequence
from typing import Any

from gpunn.columns.parsing import parse

Row = Sequence[Any]

FIRST_ROWS = 200  # among which the header is looked for


def comparable(name: str) -> str:
    """`Unit price` and `unit_price` are one name, unless the file has both."""
    return re.sub(r"[\s_]+", " ", unicodedata.normalize("NFC", name)).strip().casefold()


def filled_cells(row: Row) -> int:
    return sum(1 for cell in row if str(cell).strip())


def filled_width(row: Row) -> int:
    """Its length without the empty cells at its end."""
    return max((number for number, cell in enumerate(row, 1) if str(cell).strip()), default=0)


def count_names(row: Row, expected: Collection[str]) -> int:
    return len({comparable(name) for name in expected}.intersection(comparable(str(cell)) for cell in row))


def header_place(rows: Sequence[Row], expected: Collection[str]) -> int:
    """The first row with the most of the expected names, or else the first that is well filled.

    A title may hold an expected name too, but it is shorter than the header, or has an empty row below it.
    """
    counts = [count_names(row, expected) for row in rows]
    if not (most := max(counts)):
        fullest = max(map(filled_cells, rows))
        return next((place for place, row in enumerate(rows) if 2 * filled_cells(row) > fullest), 0)

    def merit(place: int) -> tuple[int, bool]:
        return filled_width(rows[place]), any(map(filled_cells, rows[place + 1 : place + 2]))

    places = [place for place, count in enumerate(counts) if count == most]
    best = max(places, key=merit)
    # In one column, a later cell that equals the name is a value. A wider header may be repeated.
    return places[0] if filled_width(rows[best]) == 1 else rows.index(rows[best])


def is_header(rows: Sequence[Row]) -> bool | None:
    """Whether the first row names the columns, where no names are expected. None if it could be either."""
    first = [str(cell).strip() for cell in rows[0]]
    columns = [[str(row[i]).strip() for row in rows[1:] if i < len(row)] for i in range(len(first))]
    kinds = [{parse(cell).kind for cell in column} - {"missing"} for column in columns]
    numbered = [str(number) for number in range(len(first))]
    if first in (numbered, ["", *numbered[:-1]]):  # as pandas names an array's columns
        could_be_data = all(cell.lstrip("-").isdecimal() for column in columns for cell in column if cell)
        return None if could_be_data else True
    if any(parse(name).kind == "word" and kind and "word" not in kind for name, kind in zip(first, kinds)):
        return True
    for name, column in zip(first, columns):
        if parse(name).kind in ("number", "date") or (name and name in column):
            return False
    return None
