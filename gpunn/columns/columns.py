"""The training rows, read once. Each column becomes numbers, dates, categories or text, or is left out."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gpunn.columns import text
from gpunn.columns.cells import Cells, Coded, is_categorical, read_cells
from gpunn.columns.errors import AmbiguousColumnError, unreadable
from gpunn.columns.guessing import Guess, guess
from gpunn.columns.readers import CategoryReader, DateReader, NumberReader, category_of, folded
from gpunn.columns.table import ALL, Table
from gpunn.program.parameters import Array

FEW_CATEGORIES = 20
_COMMON_ROWS = 5  # that one of many categories needs for a one-hot input
_TINY_TABLE = 10  # rows, in which a category cannot be expected to repeat
_ROUNDING = 4 * np.finfo(np.float64).eps


@dataclass(frozen=True)
class Numbers:
    reader: NumberReader | DateReader
    values: Array


@dataclass(frozen=True)
class Categories:
    reader: CategoryReader
    values: Array  # the reader's codes
    common: int  # how many of the first categories are common enough for a one-hot input


@dataclass(frozen=True)
class Texts:
    distinct: list[str]
    values: Array  # positions in `distinct`


@dataclass
class Columns:
    """The dicts are keyed by a column's position."""

    names: list[Any] | None
    width: int
    rows: int
    used: dict[int, Numbers | Categories | Texts] = field(default_factory=dict)
    left_out: dict[int, str] = field(default_factory=dict)  # the model stores these reasons: quote no cell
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
        """For each row, the log-probability of its values if the columns were independent."""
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


def read_columns(table: Table, rows: Any = ALL, categorical_features: Any = None) -> Columns:
    """`rows` is a slice, a mask or indices."""
    table.refuse_keys_in_two_spellings()
    declared = (
        set()
        if categorical_features is None
        else table.positions("categorical_features", categorical_features)
    )
    columns = Columns(table.names, table.width, len(np.arange(table.rows)[rows]))
    shown, ambiguous = set(), {}
    for position in range(table.width):
        column = table.column(position)
        try:
            cells, is_declared = read_cells(column).take(rows), position in declared or is_categorical(column)
        except TypeError as error:
            columns.leave_out(position, str(error))
            continue
        try:
            found = Guess() if is_declared else guess(cells)
            shown.add(found.shows)
            if found.ambiguity:
                ambiguous[position] = cells
            else:
                _add(columns, position, cells, found, is_declared)
        except (OverflowError, ValueError) as error:
            raise unreadable(columns.name(position), error) from error
    for position, cells in ambiguous.items():  # the other columns may show how this table is written
        found = guess(cells, frozenset(shown))
        if found.ambiguity and not found.ambiguity.only_scale:
            raise AmbiguousColumnError(columns.name(position), found.ambiguity.kind, found.ambiguity.cell)
        _add(columns, position, cells, found, False)
    columns.used = dict(sorted(columns.used.items()))
    return columns


def _add(columns: Columns, position: int, cells: Cells, found: Guess, is_declared: bool) -> None:
    if found.note:
        columns.note(position, found.note)
    if found.reader is None:
        _add_categories(columns, position, cells.coded(), is_declared)
        return
    finite = found.numbers[np.isfinite(found.numbers)]
    if not len(finite):
        is_empty = np.isnan(found.numbers).all()
        columns.leave_out(position, "it is empty" if is_empty else "it has no finite values")
    elif len(finite) == columns.rows and is_constant(finite):
        columns.leave_out(position, "it is constant", quietly=True)
    else:
        columns.used[position] = Numbers(found.reader, found.numbers)


def is_constant(x: Array) -> bool:
    """Also true where values differ by rounding alone, as 0.3 and 0.1 + 0.2 do."""
    low, high = float(x.min()), float(x.max())
    return low == high or bool(high - low <= _ROUNDING * abs(high) and high - low < 0.5)


def _add_categories(columns: Columns, position: int, cells: Coded, is_declared: bool) -> None:
    categories = [category_of(value) for value in cells.values]
    counts: Counter[str | None] = Counter()
    for category, count in zip(categories, np.bincount(cells.codes, minlength=len(categories)).tolist()):
        counts[category] = counts.get(category, 0) + count
    present = columns.rows - counts[None]
    rare = sum(count for category, count in counts.items() if count < _COMMON_ROWS and category is not None)
    may_be_text = not is_declared and len(counts) > FEW_CATEGORIES and rare > 0.3 * present
    if may_be_text and text.is_free_text([category for category in counts if category]):
        columns.used[position] = Texts([category or "" for category in categories], cells.codes)
        return
    _merge_rare_spellings(counts)
    if len(counts) == 1:
        columns.leave_out(position, "it is constant" if present else "it is empty", quietly=present > 0)
        return
    # A value that occurs once teaches nothing, and may be a name or a remark, so it is not stored.
    if len(counts) <= FEW_CATEGORIES:
        common = least = 1 if is_declared or columns.rows <= _TINY_TABLE else 2
    else:  # where nearly all values differ, as IDs do, a repeat is an accident
        common, least = _COMMON_ROWS, _COMMON_ROWS if len(counts) > 0.8 * present else 2
    kept = sorted((one for one in counts if counts[one] >= least), key=lambda one: (-counts[one], one or ""))
    if kept in ([], [None]):
        reason = f"its {len(counts) - (None in counts):,} values seldom repeat, as in an ID"
        if not kept:
            columns.leave_out(position, reason)
            return
        columns.note(position, f"counts only as missing or present: {reason}")
    code_of = {category: code for code, category in enumerate(kept)}
    reader = CategoryReader(kept)
    codes = [code_of[one] if one in code_of else reader.read_cell(one, {}) for one in categories]
    n_common = sum(counts[category] >= common for category in kept)
    columns.used[position] = Categories(reader, np.array(codes, np.int32)[cells.codes], n_common)


def _merge_rare_spellings(counts: Counter[str | None]) -> None:
    """A few york among many York are a slip. Spellings that are both common, as a and A, stay apart."""
    commonest: dict[str, str] = {}
    for category, count in counts.most_common():
        if category is not None and (usual := commonest.setdefault(folded(category), category)) != category:
            times = 4 if count < _COMMON_ROWS else 10
            if times * count <= counts[usual]:
                counts[usual] += counts.pop(category)
