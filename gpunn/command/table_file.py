"""A file's table: which row is its header, which column a name means, and the rows below."""

from __future__ import annotations

import argparse
import contextlib
import difflib
import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import numpy as np

from gpunn.command import reading
from gpunn.command.messages import counted, listed, note
from gpunn.command.reading import Rows
from gpunn.storage.writing import is_stream

_MOST_TITLE_ROWS = 100


def _plain(name: str) -> str:
    """`Unit price` and `unit_price` are one name, unless the file has both."""
    return re.sub(r"[\s_]+", " ", unicodedata.normalize("NFC", name)).strip().casefold()


def _filled(row: Iterable[Any]) -> int:
    return sum(1 for cell in row if cell and not cell.isspace())


@contextlib.contextmanager
def open_table(options: argparse.Namespace, expected: Collection[str]) -> Iterator[TableFile]:
    """The table in `options.file`, whose header is known by the `expected` names."""
    if not is_stream(options.file):
        with open(options.file, "rb"):  # for the usual errors of a missing file or a folder
            pass
    if reading.is_parquet(options.file):
        chunks = reading.parquet_chunks(options.file)
    else:
        chunks = reading.text_chunks(options.file, options.separator, options.encoding)
    with contextlib.closing(chunks):
        yield TableFile(options.file, chunks, expected)


class TableFile:
    def __init__(self, path: str, chunks: Iterator[Rows], expected: Collection[str]) -> None:
        self.path, self._is_text = path, not reading.is_parquet(path)
        self.rows = 0  # read so far
        first = next(chunks, [])
        if not any(map(_filled, first[:_MOST_TITLE_ROWS])):
            raise ValueError(f"{path} is empty. Give a table with a header and rows.")
        place = _header_place(first[:_MOST_TITLE_ROWS], expected)
        self._header, self._title = first[place], [row for row in first[:place] if _filled(row)]
        cells = [cell.strip() for cell in self._header if cell is not None]
        self.names = [cell or f"column {number}" for number, cell in enumerate(cells, 1)]
        self.unnamed = {number for number, cell in enumerate(cells) if not cell}
        self._chunks = itertools.chain([first[place + 1 :]], chunks)
        self._by_plain_name: dict[str, list[int]] = {}
        for number, name in enumerate(self.names):
            self._by_plain_name.setdefault(_plain(name), []).append(number)
        self._is_recognised = not self._is_text or any(map(self.has, expected))

    def has(self, name: str) -> bool:
        return _plain(name) in self._by_plain_name

    def find(self, name: str, asker: str) -> int:
        """The position of the column that a flag, or the model, asks for."""
        alike = self._by_plain_name.get(_plain(name), [])
        found = [number for number in alike if self.names[number] == name] or alike
        if len(found) > 1:
            raise ValueError(f"{self.path} has {len(found)} columns named {name!r}. Rename all but one.")
        if found:
            return found[0]
        advice = "If these are not its columns, name the separator with --separator, or close any open quote."
        if self._is_recognised:
            advice = "Name one of these, or add it."
        if close := difflib.get_close_matches(name, self.names, 1, 0.75):
            advice = f"Is it {close[0]!r}?"
        raise ValueError(
            f"{asker} {name!r}, which {self.path} lacks. Its header reads {listed(self.names)}. {advice}"
        )

    def find_all(self, names: Iterable[str], asker: str) -> list[int]:
        """A name may also be several, with commas between them."""
        parts = (part for name in names for part in ([name] if self.has(name) else name.split(",")))
        return list(dict.fromkeys(self.find(part, asker) for part in parts))

    def __iter__(self) -> Iterator[np.ndarray[Any, Any]]:
        """The rows below the header, in chunks of (rows, columns). Whatever is left out is noted."""
        if self._title:
            title = listed([" ".join(filter(None, row)) for row in self._title], 3)
            note(f"skipped {counted(len(self._title), 'row')} above the header: {title}")
        skipped: Counter[str] = Counter()
        for rows in self._chunks:
            rows = self._data_rows(rows, skipped) if self._is_text else rows
            self.rows += len(rows)
            if rows:
                yield np.array(rows, object)[:, : len(self.names)]
        for kind, number in skipped.items():
            note(f"skipped {counted(number, kind)}")
        if not self.rows:
            raise ValueError(f"{self.path} has a header, but no rows.")

    def _data_rows(self, rows: Rows, skipped: Counter[str]) -> Rows:
        kept: Rows = []
        width = len(self.names)
        for row in rows:
            if not "".join(filter(None, row)).strip():
                skipped["empty row"] += 1
            elif row == self._header:
                skipped["repeated header"] += 1
            elif row[width - 1] is None or _filled(row[width:]):
                cells = [cell for cell in row if cell is not None]
                raise ValueError(
                    f"Row {self.rows + len(kept) + 1:,} below the header of {self.path} has "
                    f"{counted(len(cells), 'cell')}, where the header has {width}: {listed(cells)}. Mend or "
                    "remove the row; if the cells are cut wrongly, name the separator with --separator."
                )
            else:
                kept.append(row)
        return kept


def _header_place(rows: Rows, expected: Collection[str]) -> int:
    """The first row with the most of the expected names. A title fills few cells, so it comes last."""
    wanted, fullest = set(map(_plain, expected)), max(map(_filled, rows))

    def merit(row: tuple[Any, ...]) -> tuple[int, bool]:
        return len(wanted.intersection(_plain(cell) for cell in row if cell)), 2 * _filled(row) > fullest

    return max(range(len(rows)), key=lambda place: merit(rows[place]))
