"""A fitted table as a network's inputs: finding its columns again, reading them, and storing it all."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, Self

import numpy as np

from gpunn.errors import warn
from gpunn.layers.architecture import Array
from gpunn.tables import describing, version1
from gpunn.tables.cells import plain, read_cells
from gpunn.tables.columns import unreadable
from gpunn.tables.drift import Bounds, Drift, judge_findings
from gpunn.tables.fitted import Column, decode_column, encode_column, without_ramps
from gpunn.tables.layout import Layout
from gpunn.tables.readers import Findings, label_of
from gpunn.tables.table import Table, plain_name

_FEW_ROWS = 12  # are read cell by cell
_READ_ROWS = 1 << 14  # of each column at a time: a number that does not shrink as the table widens
_CHUNK_INPUTS = 1 << 20


class Encoder:
    """Made by `fit_encoder` or `decode`, and never changed."""

    def __init__(
        self,
        names: list[Any] | None,
        width: int,
        columns: list[Column],
        left_out: dict[int, str],
        version1_form: dict[str, Any] | None = None,
    ) -> None:
        self.names, self.width = names, width  # of all the columns at fit; no names for an array
        self.columns, self.left_out = columns, left_out
        self.version = 2 if version1_form is None else 1
        self._version1_form = version1_form
        self.layout = layout = Layout(columns)
        self.blocks = layout.blocks if self.version == 2 else {}
        self.inputs = (
            layout.inputs if self.version == 2 else [layout.inputs[i] for i in layout.column_by_column]
        )
        self.n_inputs = len(self.inputs)
        self.sources = np.array([one.position for one in self.inputs], np.intp)
        self._in_order: list[Column] = [*layout.numbers, *layout.labels, *layout.texts]
        self._positions = [column.position for column in self._in_order]
        self._readers = [column.reader for column in layout.numbers + layout.labels]

    def name(self, position: int) -> Any:
        return position if self.names is None else self.names[position]

    def input_names(self, column_names: list[str] | None = None) -> list[str]:
        return describing.input_names(self, column_names)

    def summary(self) -> str:
        """A line for each column, on how it was read."""
        return describing.summary(self)

    def without_ramps(self) -> Encoder:
        """One that gives all the inputs before the ramps."""
        return Encoder(self.names, self.width, without_ramps(self.columns), self.left_out)

    def transform(self, X: Any, owner: str) -> Array:
        table = X if isinstance(X, Table) else Table(X)
        inputs, start = np.empty((table.rows, self.n_inputs), np.float32), 0
        for chunk in self.chunks(table, owner):
            inputs[start : start + len(chunk)] = chunk
            start += len(chunk)
        return inputs

    def chunks(self, X: Any, owner: str) -> Iterator[Array]:
        """The inputs in float32, some rows at a time. After the last, one warning names what has changed."""
        table = X if isinstance(X, Table) else Table(X)
        places = table.find(self.names, self.width, self._positions, owner)
        findings: list[Findings] = [{} for _ in self._readers]
        drift = Drift(self.layout, self._bounds, table.rows) if self.version == 2 else None
        step = max(1, _CHUNK_INPUTS // self.n_inputs)
        # Version 1 takes a frame's cells as its library converts a whole column.
        by_cell = table.rows <= _FEW_ROWS and (self.version == 2 or table.is_dicts)
        for start in range(0, table.rows, _READ_ROWS):
            if by_cell:
                numbers, codes = self._read_cells(table, places, findings)
            else:
                numbers, codes = self._read_columns(table, places, findings, start)
            remarks = self._judge(findings) if any(findings) else {}
            texts, unknown_texts = self._read_texts(table, places, start)
            if drift:
                drift.add(numbers, codes, unknown_texts)
            for first in range(0, numbers.shape[1], step):
                rows = slice(first, first + step)
                yield self._inputs(numbers[:, rows], codes[:, rows], [text[rows] for text in texts])
        changes = drift.changes(lambda *query: self._example(table, places, *query)) if drift else {}
        if remarks or changes:
            both = {
                i: ". It ".join(filter(None, [remarks.get(i), changes.get(i)])) for i in remarks | changes
            }
            warn(describing.report(both, self.name))

    @cached_property
    def _bounds(self) -> Bounds:
        return Bounds(self.layout)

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
        codes = np.empty((len(self.layout.labels), rows.stop - start), np.int32)
        for i, (reader, line) in enumerate(zip(self._readers, (*numbers, *codes))):
            try:
                line[:] = reader.read(table.column(places[i], rows), findings[i])
            except (TypeError, OverflowError, ValueError) as error:
                raise self._unreadable(i, error) from error
        return numbers, codes

    def _read_texts(self, table: Table, places: list[int], start: int) -> tuple[list[Array], list[int]]:
        """Each text column's inputs, and in how many rows it has no known term."""
        inputs, unknown = [], []
        for i, column in enumerate(self.layout.texts, len(self._readers)):
            try:
                cells = read_cells(table.column(places[i], slice(start, start + _READ_ROWS))).coded()
            except TypeError as error:
                raise self._unreadable(i, error) from error
            weighed = column.terms.weigh([label_of(value) or "" for value in cells.values])
            inputs.append(column.inputs(weighed)[cells.codes])
            unknown.append(int((np.diff(weighed.indptr) == 0)[cells.codes].sum()))
        return inputs, unknown

    def _inputs(self, numbers: Array, codes: Array, texts: list[Array]) -> Array:
        inputs = np.empty((numbers.shape[1], self.n_inputs), np.float32)
        self.layout.fill(inputs, numbers, codes)
        if texts:
            inputs[:, self.blocks["text"]] = np.hstack(texts)
        return inputs if self.version == 2 else inputs.take(self.layout.column_by_column, axis=1)

    def _judge(self, findings: list[Findings]) -> dict[int, str]:
        remarks = {
            column.position: judge_findings(self.name(column.position), column, found)
            for column, found in zip(self.layout.numbers, findings)
            if found
        }
        return {position: remark for position, remark in remarks.items() if remark}

    def _unreadable(self, i: int, error: Exception) -> ValueError:
        return ValueError(unreadable(self.name(self._positions[i]), error))

    def _example(self, table: Table, places: list[int], position: int, test: Callable[[Any], bool]) -> Any:
        place = places[self._positions.index(position)]
        for start in range(0, table.rows, _READ_ROWS):
            for value in read_cells(table.column(place, slice(start, start + _READ_ROWS))).coded().values:
                if label_of(value) is not None and test(value):
                    return plain(value)
        return None

    def encode(self) -> dict[str, Any]:
        if self._version1_form is not None:
            return self._version1_form
        return {
            "format_version": 2,
            "names": self.names,
            "width": self.width,
            "columns": [encode_column(column) for column in self.columns],
            "left_out": [[position, reason] for position, reason in self.left_out.items()],
        }

    @classmethod
    def decode(cls, encoded: dict[str, Any]) -> Self:
        names = encoded["names"] and [plain_name(name) for name in encoded["names"]]
        if "format_version" not in encoded:
            columns = [version1.decode_column(column) for column in encoded["columns"]]
            return cls(names, encoded["width"], columns, {}, encoded)
        columns = [decode_column(column) for column in encoded["columns"]]
        return cls(names, encoded["width"], columns, dict(encoded["left_out"]))

    def __reduce__(self) -> tuple[Any, ...]:
        return Encoder.decode, (self.encode(),)
