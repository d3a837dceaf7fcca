"""A fitted encoder: it finds its columns in a new table, turns them into inputs, and describes itself."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any, Self

import numpy as np

from gpunn import checks
from gpunn.columns.cells import read_cells
from gpunn.columns.drift import LEAST_ROWS, Drift, judge_findings
from gpunn.columns.errors import DriftError, report, unreadable
from gpunn.columns.fitted import (
    CategoryColumn,
    Column,
    NumberColumn,
    TextColumn,
    decode_column,
    encode_column,
)
from gpunn.columns.inputs import BLOCKS, Input, InputLayout
from gpunn.columns.parsing import show
from gpunn.columns.readers import DateReader, Findings, NumberReader, category_of, meaning_of
from gpunn.columns.table import Table, plain_name
from gpunn.errors import warn
from gpunn.program.parameters import Array
from gpunn.storage.migrations import FORMAT_VERSION
from gpunn.storage.migrations.encoders import SUFFIXES_BEFORE_VERSION_3, upgrade_encoder

ON_DRIFT = ("error", "warn")
_FEW_ROWS = 12  # are read cell by cell
_READ_ROWS = 1 << 14  # of each column at a time, however wide the table is
_CHUNK_INPUTS = 1 << 20
_LONGEST_NAME, _LONGEST_CATEGORY = 32, 24  # in a summary
_CONVENTIONS = {",": "decimal comma", "dmy": "day first", "mdy": "month first", "ymd": "year first"}


class Encoder:
    """Made by `fit_encoder` or `decode`. It never changes, so threads may share it."""

    def __init__(
        self,
        names: list[Any] | None,
        width: int,
        columns: list[Column],
        left_out: dict[int, str],
        rules: int = FORMAT_VERSION,
    ) -> None:
        """`rules` is the format version that it was fitted in. It goes on reading cells as that one did."""
        self.names, self.width = names, width  # of all the columns at fit; an array has no names
        self.columns, self.left_out = columns, left_out
        self.rules = rules
        self.layout = layout = InputLayout(columns)
        self.blocks = layout.blocks if self.rules > 1 else {}
        self.inputs = layout.inputs if self.rules > 1 else [layout.inputs[i] for i in layout.column_by_column]
        self.n_inputs = len(self.inputs)
        self.sources = np.array([one.position for one in self.inputs], np.intp)
        # An input of a pair of categories has two source columns. For any other, both are the same.
        self.second_sources = np.array([one.other or one.position for one in self.inputs], np.intp)
        self._positions = [column.position for column in layout.columns]
        self._readers = [column.reader for column in layout.numbers + layout.categories]

    def name(self, position: int) -> Any:
        return position if self.names is None else self.names[position]

    def transform(self, X: Any, owner: str, on_drift: str = "error") -> Array:
        table = X if isinstance(X, Table) else Table(X)
        inputs, start = np.empty((table.rows, self.n_inputs), np.float32), 0
        for chunk in self.chunks(table, owner, on_drift):
            inputs[start : start + len(chunk)] = chunk
            start += len(chunk)
        return inputs

    def chunks(self, X: Any, owner: str, on_drift: str = "error") -> Iterator[Array]:
        """The inputs in float32, some rows at a time. Drift is judged after the last, so take them all."""
        checks.one_of("on_drift", on_drift, ON_DRIFT)
        table = X if isinstance(X, Table) else Table(X)
        places = table.find(self.names, self.width, self._positions, owner)
        findings: list[Findings] = [{} for _ in self._readers]
        drift = Drift(self.layout, table.rows) if self.rules > 1 and table.rows >= LEAST_ROWS else None
        step = max(1, _CHUNK_INPUTS // self.n_inputs)
        # Version 1 takes a frame's cells as the frame's library converts a whole column.
        by_cell = table.rows <= _FEW_ROWS and (self.rules > 1 or table.is_dicts)
        for start in range(0, table.rows, _READ_ROWS):
            if by_cell:
                numbers, codes = self._read_cells(table, places, findings)
                if any(findings) and not table.is_dicts:  # a column's type may explain its cells
                    by_cell, findings = False, [{} for _ in self._readers]
            if not by_cell:
                numbers, codes = self._read_columns(table, places, findings, start)
            changes = self._judge(findings) if any(findings) else {}
            texts, unknown_texts = self._read_texts(table, places, start)
            if drift:
                drift.add(numbers, codes, unknown_texts)
            for first in range(0, numbers.shape[1], step):
                rows = slice(first, first + step)
                yield self._inputs(numbers[:, rows], codes[:, rows], [text[rows] for text in texts])
        if drift:
            changes = drift.changes(partial(self._pieces, table, places)) | changes
        if named := {self.name(position): changes[position] for position in sorted(changes)}:
            if on_drift == "error":
                raise DriftError(list(named), report(named))
            warn(report(named))

    def _read_cells(self, table: Table, places: list[int], findings: list[Findings]) -> tuple[Array, Array]:
        values = []
        for row in table.cells_by_row(places):
            try:
                for reader, cell, found in zip(self._readers, row, findings):
                    values.append(reader.read_cell(cell, found))
            except (TypeError, OverflowError, ValueError) as error:
                raise self._unreadable(len(values) % len(self._readers), error) from error
        lines, split = np.array(values, np.float64).reshape(table.rows, -1).T, len(self.layout.numbers)
        return lines[:split], lines[split:].astype(np.int32)

    def _read_columns(
        self, table: Table, places: list[int], findings: list[Findings], start: int
    ) -> tuple[Array, Array]:
        rows = slice(start, min(table.rows, start + _READ_ROWS))
        numbers = np.empty((len(self.layout.numbers), rows.stop - start))
        codes = np.empty((len(self.layout.categories), rows.stop - start), np.int32)
        for i, (reader, line) in enumerate(zip(self._readers, (*numbers, *codes))):
            try:
                line[:] = reader.read(table.column(places[i], rows), findings[i])
            except (TypeError, OverflowError, ValueError) as error:
                raise self._unreadable(i, error) from error
        return numbers, codes

    def _read_texts(self, table: Table, places: list[int], start: int) -> tuple[list[Array], list[int]]:
        """Each text column's inputs, and the number of rows in which it has no known term."""
        inputs, unknown = [], []
        for i, column in enumerate(self.layout.texts, len(self._readers)):
            try:
                cells = read_cells(table.column(places[i], slice(start, start + _READ_ROWS))).coded()
            except TypeError as error:
                raise self._unreadable(i, error) from error
            tf_idf = column.terms.tf_idf([category_of(value) or "" for value in cells.values])
            inputs.append(column.inputs(tf_idf)[cells.codes])
            unknown.append(int((np.diff(tf_idf.indptr) == 0)[cells.codes].sum()))
        return inputs, unknown

    def _inputs(self, numbers: Array, codes: Array, texts: list[Array]) -> Array:
        inputs = np.empty((numbers.shape[1], self.n_inputs), np.float32)
        self.layout.fill(inputs, numbers, codes)
        if texts:
            inputs[:, self.blocks["text"]] = np.hstack(texts)
        return inputs if self.rules > 1 else inputs.take(self.layout.column_by_column, axis=1)

    def _judge(self, findings: list[Findings]) -> dict[int, str]:
        return {
            column.position: change
            for column, found in zip(self.layout.numbers, findings)
            if found and (change := judge_findings(self.name(column.position), column, found))
        }

    def _unreadable(self, i: int, error: Exception) -> ValueError:
        return unreadable(self.name(self._positions[i]), error)

    def _pieces(self, table: Table, places: list[int], column: Column) -> Iterator[Any]:
        place = places[self._positions.index(column.position)]
        return (table.column(place, slice(row, row + _READ_ROWS)) for row in range(0, table.rows, _READ_ROWS))

    def input_names(self, column_names: list[str] | None = None) -> list[str]:
        if column_names is None:
            column_names = [str(name) for name in self.names or (f"x{i}" for i in range(self.width))]
        suffixes = BLOCKS if self.rules > 2 else BLOCKS | SUFFIXES_BEFORE_VERSION_3
        names, used = [], Counter[str]()
        for one in self.inputs:
            wanted = name = _input_name(column_names, one, suffixes)
            while used[name]:  # a_score may be the score of a, and also its category "score"
                used[wanted] += 1
                name = f"{wanted}_{used[wanted]}"
            used[name] += 1
            names.append(name)
        return names

    def summary(self) -> str:
        """A line for each column, on how it was read."""
        lines = {column.position: _describe(column) for column in self.columns}
        lines |= {position: f"left out: {reason}" for position, reason in self.left_out.items()}
        names = [_printable(self.name(position), _LONGEST_NAME) for position in range(self.width)]
        for column in self.layout.categories:
            if column.pairs:
                lines[column.position] += (
                    f"; paired with {', '.join(names[one.other] for one in column.pairs)}"
                )
        width = max(map(len, names))
        return "\n".join(f"{name:<{width}}  {lines.get(i, 'left out')}" for i, name in enumerate(names))

    def encode(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "rules": self.rules,
            "names": self.names,
            "width": self.width,
            "columns": [encode_column(column) for column in self.columns],
            "left_out": [[position, reason] for position, reason in self.left_out.items()],
        }

    @classmethod
    def decode(cls, encoded: dict[str, Any]) -> Self:
        encoded = upgrade_encoder(encoded)
        names = encoded["names"] and [plain_name(name) for name in encoded["names"]]
        columns = [decode_column(column, encoded["rules"]) for column in encoded["columns"]]
        return cls(names, encoded["width"], columns, dict(encoded["left_out"]), encoded["rules"])

    def __reduce__(self) -> tuple[Any, ...]:
        return Encoder.decode, (self.encode(),)


def _input_name(columns: list[str], one: Input, suffixes: dict[str, str]) -> str:
    column = columns[one.position]
    if one.block.endswith("one_hot"):
        return f"{column}_{suffixes['missing'] if one.detail is None else one.detail}"
    part = "" if one.part == "value" else one.part
    number = "" if one.detail is None else str(one.detail)
    if one.other is not None:
        return f"{column}_{columns[one.other]}_{part}{number}"
    return "_".join(filter(None, [column, part, suffixes[one.block] + number]))


def _printable(name: Any, longest: int) -> str:
    text = str(name) if str(name).isprintable() else repr(name)
    return text if len(text) <= longest else text[: longest - 3] + "..."


def _describe(column: Column) -> str:
    if isinstance(column, TextColumn):
        cut = f", in the first {column.terms.longest:,} characters" if column.terms.longest else ""
        return f"text: {len(column.terms.buckets):,} words and pairs of words{cut}"
    return _describe_categories(column) if isinstance(column, CategoryColumn) else _describe_numbers(column)


def _describe_categories(column: CategoryColumn) -> str:
    known = [category for category in column.categories if category is not None]
    if not known:
        return "missing or present: its values seldom repeat"
    shown = ", ".join(repr(_printable(category, _LONGEST_CATEGORY)) for category in known[:3])
    text = f"categories: {shown}" + (f" and {len(known) - 3:,} more" if len(known) > 3 else "")
    first: dict[Any, str] = {}
    for category in known[:1000]:
        if (other := first.setdefault(meaning_of(category) or category, category)) != category:
            return f"{text}; {other!r:.30} and {category!r:.30} are kept apart"
    return text


def _describe_numbers(column: NumberColumn) -> str:
    profile, reader, kind = column.profile, column.reader, column.kind
    if profile is None or not isinstance(reader, NumberReader | DateReader):
        return f"{kind}s"
    remarks = [f"{kind}s: {show(profile.lowest, kind)} to {show(profile.highest, kind)}"]
    if isinstance(reader, DateReader) and (reader.zone or reader.offsets) and reader.zoned is not False:
        remarks.append(f"in {reader.zone or 'local time'}")
    elif isinstance(reader, NumberReader) and (reader.clock or reader.unit not in ("", "fraction")):
        remarks.append(f"in {reader.unit or 'seconds'}")
    if reader.convention in _CONVENTIONS:
        remarks.append(_CONVENTIONS[reader.convention])
    if share := profile.missing_share:
        remarks.append(f"{share:.0%} missing" if share > 0.005 else "a few missing")
    return ", ".join(remarks)
