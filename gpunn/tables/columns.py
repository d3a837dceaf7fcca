"""The training rows, read once: each column as numbers, dates, labels or text, or else left out."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gpunn.layers.architecture import Array
from gpunn.tables import text
from gpunn.tables.cells import Cells, Coded, is_categorical, read_cells
from gpunn.tables.guessing import Guess, guess
from gpunn.tables.readers import LabelReader, NumberReader, label_of
from gpunn.tables.table import ALL, Table

_FEW_LABELS = 20
_COMMON_ROWS = 5  # that earn one of many labels an input of its own
_ROUNDING = 4 * np.finfo(np.float64).eps


@dataclass(frozen=True)
class Numbers:
    reader: NumberReader
    values: Array


@dataclass(frozen=True)
class Labels:
    reader: LabelReader
    values: Array  # the reader's codes
    common: int  # how many of the first labels are common enough for an input each


@dataclass(frozen=True)
class Texts:
    distinct: list[str]
    values: Array  # positions in `distinct`


@dataclass
class Columns:
    names: list[Any] | None
    width: int
    rows: int
    used: dict[int, Numbers | Labels | Texts] = field(default_factory=dict)  # by position
    left_out: dict[int, str] = field(default_factory=dict)  # with the reason
    notes: dict[int, str] = field(default_factory=dict)  # for the warning

    def row_ids(self) -> Array:
        """Numbers from 0, equal for rows that agree in every column that is used."""
        ids = np.zeros(self.rows, np.int64)
        for column in self.used.values():
            distinct, codes = np.unique(column.values, return_inverse=True)
            present, ids = np.unique(ids * len(distinct) + codes, return_inverse=True)
            if len(present) == self.rows:
                break
        return ids

    def log_chances(self) -> Array:
        """For each row, the log of the chance of its values, were the columns independent."""
        total = np.zeros(self.rows)
        for column in self.used.values():
            _, codes, counts = np.unique(column.values, return_inverse=True, return_counts=True)
            total += np.log(counts / self.rows)[codes]
        return total

    def leave_out(self, position: int, reason: str, quietly: bool = False) -> None:
        self.used.pop(position, None)
        self.left_out[position] = reason
        if not quietly:
            self.note(position, f"is left out: {reason}")

    def note(self, position: int, note: str) -> None:
        self.notes[position] = f"{self.notes[position]}. It {note}" if position in self.notes else note

    def name(self, position: int) -> Any:
        return position if self.names is None else self.names[position]


def read_columns(table: Table, rows: Any = ALL) -> Columns:
    """`rows` is a slice, a mask or indices."""
    columns = Columns(table.names, table.width, len(np.arange(table.rows)[rows]))
    guesses: dict[int, Guess] = {}
    for position in range(table.width):
        try:
            column = table.column(position)
            cells = read_cells(column).take(rows)
            guesses[position] = Guess() if is_categorical(column) else guess(cells)
            _add(columns, position, cells, guesses[position], is_categorical(column))
        except TypeError as error:
            columns.leave_out(position, str(error))
        except (OverflowError, ValueError) as error:
            raise ValueError(unreadable(columns.name(position), error)) from error
    _follow_decimal_commas(table, rows, columns, guesses)
    return columns


def unreadable(name: Any, error: Exception) -> str:
    if isinstance(error, TypeError):
        return f"Column {name!r} has cells that are not one value: {error}. Give one a row."
    return f"Column {name!r} cannot be read: {error}. Mend that value, or make it blank."


def _follow_decimal_commas(table: Table, rows: Any, columns: Columns, guesses: dict[int, Guess]) -> None:
    """Where the other columns have decimal commas, so has one that could be read either way."""
    if {found.shows_mark for found in guesses.values()} - {""} != {","}:
        return
    for position, found in guesses.items():
        if found.reader and found.reader.kind == "number" and found.shows_mark != ",":
            cells = read_cells(table.column(position)).take(rows)
            if isinstance(cells, Coded) and (again := guess(cells, ",")).doubtful is not None:
                columns.notes.pop(position, None)
                _add(columns, position, cells, again, False)


def _add(columns: Columns, position: int, cells: Cells, found: Guess, declared_labels: bool) -> None:
    if found.note:
        columns.note(position, found.note)
    if found.reader is None:
        _add_labels(columns, position, cells.coded(), declared_labels)
        return
    finite = found.numbers[np.isfinite(found.numbers)]
    if not len(finite):
        is_blank = np.isnan(found.numbers).all()
        columns.leave_out(position, "it is blank" if is_blank else "it has no finite values")
    elif len(finite) == columns.rows and is_constant(finite):
        columns.leave_out(position, "it is constant", quietly=True)
    else:
        columns.used[position] = Numbers(found.reader, found.numbers)


def is_constant(x: Array) -> bool:
    """Also where values differ by rounding alone, as 0.3 and 0.1 + 0.2 do."""
    low, high = float(x.min()), float(x.max())
    return low == high or bool(high - low <= _ROUNDING * abs(high) and high - low < 0.5)


def _add_labels(columns: Columns, position: int, cells: Coded, declared_labels: bool) -> None:
    labels = [label_of(value) for value in cells.values]
    counts: Counter[str | None] = Counter()
    for label, count in zip(labels, np.bincount(cells.codes, minlength=len(labels)).tolist()):
        counts[label] = counts.get(label, 0) + count
    if len(counts) == 1:
        is_blank = None in counts
        columns.leave_out(position, "it is blank" if is_blank else "it is constant", quietly=not is_blank)
        return
    filled = columns.rows - counts[None]
    rare = sum(count for label, count in counts.items() if count < _COMMON_ROWS and label is not None)
    may_be_text = not declared_labels and len(counts) > _FEW_LABELS and rare > 0.3 * filled
    if may_be_text and text.is_free_text([label for label in counts if label]):
        columns.used[position] = Texts([label or "" for label in labels], cells.codes)
        return
    common = 1 if len(counts) <= _FEW_LABELS else _COMMON_ROWS
    least = common if len(counts) > 0.8 * filled else min(2, common)  # an ID's repeats are accidents
    kept = sorted((label for label in counts if counts[label] >= least), key=lambda k: (-counts[k], k or ""))
    if kept in ([], [None]):
        example = next(label for label in counts if label)[:60]
        reason = (
            f"its {len(counts) - (None in counts):,} values, such as {example!r}, seldom repeat, as in an ID"
        )
        if not kept:
            columns.leave_out(position, reason)
            return
        columns.note(position, f"counts only as blank or filled: {reason}")
    code_of = {label: code for code, label in enumerate(kept)}
    reader = LabelReader(kept)
    # A rare spelling of a common label counts as that label, as it will at prediction.
    codes = [code_of[label] if label in code_of else reader.read_cell(label, {}) for label in labels]
    n_common = sum(counts[label] >= common for label in kept)
    columns.used[position] = Labels(reader, np.array(codes, np.int32)[cells.codes], n_common)
