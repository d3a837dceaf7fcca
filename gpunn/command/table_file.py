"""A table in a file of any format: its columns' names, and its rows as Arrow tables."""

from __future__ import annotations

import argparse
import contextlib
import difflib
import itertools
import os
from collections.abc import Collection, Iterable, Iterator

import numpy as np
import pyarrow as pa

from gpunn.command import arrow_formats, header, row_formats
from gpunn.command.header import Row, comparable, filled_cells, filled_width
from gpunn.command.messages import counted, listed, note
from gpunn.command.source import open_source


@contextlib.contextmanager
def open_table(options: argparse.Namespace, expected: Collection[str]) -> Iterator[TableFile]:
    """The table in `options.file`. The `expected` names tell its sheet, its separator and its header."""
    path = options.file
    if os.path.isdir(path):
        yield TableFile(path, *arrow_formats.folder_chunks(path))
        return
    with open_source(path, options.encoding) as source:
        if options.sheet is not None and source.format != "workbook":
            raise ValueError(f"--sheet is for a workbook, and {path} is not one. Leave it out.")
        if source.format == "parquet":
            yield TableFile(path, *arrow_formats.parquet_chunks(source))
        elif source.format == "json":
            yield TableFile(path, *arrow_formats.json_chunks(source, expected))
        elif source.format == "workbook":
            rows = row_formats.sheet_rows(source, options.sheet, expected)
            yield RowFile(path, rows, expected, options.header, is_typed=True)
        else:
            rows = row_formats.text_rows(source, options.separator, expected)
            yield RowFile(path, rows, expected, options.header, is_typed=False)


class TableFile:
    is_text = False  # whether a word such as NA may stand for a missing value
    _advice = "Check the name, or add the column."

    def __init__(self, path: str, schema: pa.Schema, chunks: arrow_formats.Chunks) -> None:
        self.path, self.schema, self._chunks = path, schema, chunks
        self.names: list[str] = schema.names
        self.unnamed: set[int] = set()
        self._places: dict[str, list[int]] = {}
        for place, name in enumerate(self.names):
            self._places.setdefault(comparable(name), []).append(place)

    def has(self, name: str) -> bool:
        return comparable(name) in self._places

    def find(self, name: str, asker: str) -> int:
        """The position of the column that a flag, or the model, asks for."""
        alike = self._places.get(comparable(name), [])
        found = [place for place in alike if self.names[place] == name] or alike
        if len(found) > 1:
            raise ValueError(f"{self.path} has {len(found)} columns named {name!r}. Rename all but one.")
        if found:
            return found[0]
        close = difflib.get_close_matches(name, self.names, 1, 0.75)
        shown = listed(self.names) or "none"
        advice = f"Is it {close[0]!r}?" if close else self._advice
        raise ValueError(f"{asker} {name!r}, which {self.path} lacks. Its columns are {shown}. {advice}")

    def find_all(self, names: Iterable[str], asker: str) -> list[int]:
        """A name may also be several, with commas between them."""
        parts = (part for name in names for part in ([name] if self.has(name) else name.split(",")))
        return list(dict.fromkeys(self.find(part, asker) for part in parts))

    def __iter__(self) -> Iterator[pa.Table]:
        """Every row, in chunks of bounded size. Each loop starts again from the first."""
        rows = 0
        for chunk in filter(len, self._chunks()):
            rows += len(chunk)
            yield chunk
        if not rows:
            raise ValueError(f"{self.path} has a header, but no rows.")

    def whole(self) -> pa.Table:
        return pa.concat_tables(self)

    def sample(self) -> tuple[pa.Table, int]:
        """One chunk of rows drawn at random from the whole file, in its order, and how many rows it has."""
        generator, chunks = np.random.default_rng(0), iter(self)
        sample = next(chunks)
        rows = len(sample)
        draws = generator.random(rows)
        for chunk in chunks:
            rows += len(chunk)
            most = arrow_formats.chunk_rows(len(self.names), chunk.nbytes / len(chunk))
            draws = np.append(draws, generator.random(len(chunk)))
            kept = draws <= np.sort(draws)[:most][-1]
            sample, draws = pa.concat_tables([sample, chunk]).filter(kept), draws[kept]
            with contextlib.suppress(pa.ArrowException):  # the categories of many chunks may not fit one type
                sample = sample.combine_chunks()
        return sample, rows


class RowFile(TableFile):
    """A text file or a sheet, which may have a title, empty lines, or no header."""

    is_text = True

    def __init__(
        self,
        path: str,
        rows: row_formats.Rows,
        expected: Collection[str],
        has_header: bool | None,
        is_typed: bool,
    ) -> None:
        self.path, self._rows, self._is_first_pass = path, rows, True
        first = list(itertools.islice(rows(), header.FIRST_ROWS))
        if not any(map(filled_cells, first)):
            raise ValueError(f"{path} is empty. Give a table with a header and rows.")
        place = header.header_place(first, () if has_header is False else expected)
        if has_header is None and not expected and (has_header := header.is_header(first[place:])) is None:
            raise ValueError(
                f"The first row of {path} could be a header or data: {listed(first[place])}. "
                "Pass --header or --no-header."
            )
        self._header = None if has_header is False else first[place]
        self._start = 0 if self._header is None else place + 1
        self._title = [
            " ".join(map(str, row)).strip() for row in first[: self._start][:-1] if filled_cells(row)
        ]
        self._least_cells = filled_width(first[place])
        cells = [str(cell).strip() if self._header else "" for cell in first[place]]
        self.names = [cell or f"column {number}" for number, cell in enumerate(cells, 1)]
        types = [pa.string()] * len(cells)
        if is_typed:
            columns = zip(*(row for row, _ in self._data_rows()))
            types = [arrow_formats.type_of(_with_nulls(column)) for column in columns] or types
        super().__init__(path, pa.schema(zip(self.names, types)), self._tables)
        if self._header:
            self.unnamed = {number for number, cell in enumerate(cells) if not cell}
        if self._start == 1 and not any(map(self.has, expected)) and header.is_header(first) is False:
            self._advice = "That row looks like data: put a header above it."
        elif not any(map(self.has, expected)) and not is_typed:
            self._advice = "If these are not its columns, name the separator with --separator."

    def _tables(self) -> Iterator[pa.Table]:
        for rows in arrow_formats.in_chunks(self._data_rows(), len(self.names)):
            columns = [_as_array(cells, kind) for cells, kind in zip(zip(*rows), self.schema.types)]
            yield pa.Table.from_arrays(columns, schema=self.schema)

    def _data_rows(self) -> Iterator[tuple[Row, int]]:
        """With their sizes. A line of separators is a row. An empty line is one if there is one column."""
        width, number, repeated = len(self.names), 0, 0
        for row in itertools.islice(self._rows(), self._start, None):
            if len(row) != width:
                if width > 1 and len(row) < 2 and not filled_cells(row):
                    continue
                if filled_width(row) > width or (len(row) < self._least_cells and filled_cells(row)):
                    raise ValueError(
                        f"Row {number + 1:,} {'below the header ' * bool(self._header)}of {self.path} has "
                        f"{counted(len(row), 'cell')}, where {width} are expected: {listed(row)}. Correct or "
                        "remove the row; if the cells are cut wrongly, name the separator with --separator."
                    )
                row = [*row[:width], *[""] * (width - len(row))]
            if row == self._header and width > 1:  # files that were joined end to end
                repeated += 1
                continue
            number += 1
            yield row, _size(row)
        if self._is_first_pass and self._title:
            note(f"skipped {counted(len(self._title), 'row')} above the header: {listed(self._title, 3)}")
        if self._is_first_pass and repeated:
            note(f"skipped {counted(repeated, 'repeated header')}")
        self._is_first_pass = False


def _size(row: Row) -> int:
    try:
        return len("".join(row))
    except TypeError:  # a sheet's cells, which are in memory already
        return 0


def _with_nulls(cells: Row) -> Row:
    return [None if cell == "" else cell for cell in cells]


def _as_array(cells: Row, kind: pa.DataType) -> pa.Array:
    return arrow_formats.as_array(_with_nulls(cells), kind)
