"""What a file's cells show about the file: how it writes numbers and dates, and what is not data."""

from __future__ import annotations

import argparse
import functools
import re
from collections import Counter
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpunn.columns.parsing import conventions, parse, stated_convention
from gpunn.command.table_file import TableFile
from gpunn.program.parameters import Array

_SAMPLED_VALUES = 2000  # of each column
_INDEX_NAME = re.compile(r"Unnamed: 0(\.\d+)?|__index_level_\d+__|__null_dask_index__")
_TOTAL = r"(grand |sub-?)?(total[aeis]*|totaal|totaux|sum|summe|somme|suma|gesamt\w*|итого|合计|合計)"
_FOOTER = re.compile(rf"\W*({_TOTAL}|average|mean)\W*", re.IGNORECASE)
_ROUNDING = 0.002  # by which a total, as it is shown, may differ from the sum of the cells
_FEWEST_SUMMED = 10  # rows, for their sum to be known with no label


def is_string(kind: pa.DataType) -> bool:
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind))


def file_conventions(rows: pa.Table, options: argparse.Namespace) -> AbstractContextManager[None]:
    """Within it, text is read as the flags say, or else in the one way that fits all of the file's cells."""
    allowed = {"number": {".", ","}, "date": {"dmy", "mdy", "ymd"}}
    for column in rows.columns:
        if not is_string(column.type) or pa.types.is_dictionary(column.type):
            continue
        values = column.unique()
        readings = [parse(value) for value in values[:: 1 + len(values) // _SAMPLED_VALUES].to_pylist()]
        kinds = Counter(reading.kind for reading in readings if reading.kind != "missing")
        for reading in readings:
            if reading.choices and 2 * kinds[reading.kind] > kinds.total():
                allowed[reading.kind] &= reading.choices.keys()
    decimal, dates = (ways.pop() if len(ways) == 1 else None for ways in allowed.values())
    return conventions(decimal=options.decimal or decimal, dates=options.dates or dates)


def index_places(table: TableFile, rows: pa.Table) -> list[int]:
    """The columns that hold a DataFrame's index. Row numbers give the target away if it was sorted."""
    saved = (table.schema.pandas_metadata or {}).get("index_columns", [])

    def is_index(place: int, name: str) -> bool:
        if name in ("index", "level_0"):  # as reset_index names it
            numbers = _numbers(rows.column(place))
            return bool((numbers % 1 == 0).all()) and len(np.unique(numbers)) == len(rows)
        is_leading_unnamed = place in table.unnamed and table.unnamed.issuperset(range(place))
        return is_leading_unnamed or name in saved or bool(_INDEX_NAME.fullmatch(name))

    return [place for place, name in enumerate(table.names) if is_index(place, name)]


def empty_rows(rows: pa.Table) -> Array:
    empty = functools.reduce(pc.and_, (column.is_null() for column in rows.columns))
    return empty.to_numpy()


def totals_rows(rows: pa.Table) -> Array:
    """True for the rows that have a label such as Total and hold the sums of other rows."""
    found = np.zeros(len(rows), bool)
    labels = [_is_labelled(column) for column in rows.columns if is_string(column.type)]
    labels = [labelled for labelled in labels if labelled.any()]
    for numbers in map(_numbers, rows.columns if labels else []):
        values = np.nan_to_num(numbers, posinf=0, neginf=0)
        for labelled in labels:
            found |= labelled & _is_sum_of_the_others(values)
            # Subtotals, each of the rows since the last. A firm that is named Total fails this in most rows.
            ends, plain = np.flatnonzero(labelled), np.where(labelled, 0, values)
            sums, terms = (np.diff(np.cumsum(one)[ends], prepend=0) for one in (plain, plain != 0))
            fits = _is_close(values[ends], sums)
            if 2 * (fits & (terms > 1)).sum() >= len(ends):
                found[ends[fits | _is_close(values[ends], plain.sum())]] = True
    return found


def footer_rows(rows: pa.Table) -> Array:
    """True for the last rows if their label sets them apart, or if the first or last sums all the others."""
    found, filled = np.zeros(len(rows), bool), np.flatnonzero(~empty_rows(rows))
    for place in filled[:-6:-1]:
        cells = [(column, column[place].as_py()) for column in rows.columns if is_string(column.type)]
        labels = [(column, cell) for column, cell in cells if cell and _FOOTER.fullmatch(cell)]
        if not any(column.to_pylist().count(cell) == 1 for column, cell in labels):
            break
        found[place] = True
    rest = filled[~found[filled]]
    for order in (rest, rest[::-1]) if len(rest) > _FEWEST_SUMMED else ():
        # A few rows are enough to rule out nearly every column, without reading the rest of it.
        near = [np.abs(np.nan_to_num(_numbers(column.take(order[:50])))) for column in rows.columns]
        large = [column for column, sizes in zip(rows.columns, near) if sizes[0] > sizes[1:].max()]
        least = max(1, sum(sizes[0] > 0 for sizes in near) / 2)
        sums = (_is_sum_of_the_others(np.nan_to_num(_numbers(column.take(order))))[0] for column in large)
        found[order[0]] = len(large) >= least and sum(sums) >= least
    return found


def _is_labelled(column: pa.ChunkedArray) -> Array:
    pattern = rf"^(.{{0,40}}[\s:])?\W*{_TOTAL}([\s:].{{0,40}})?$"
    matches = pc.match_substring_regex(column.cast(pa.large_string()), pattern, ignore_case=True)
    return matches.fill_null(False).to_numpy()


def _is_close(totals: Array, sums: Any) -> Array:
    return (totals != 0) & (np.abs(totals - sums) <= _ROUNDING * np.abs(totals))


def _is_sum_of_the_others(values: Array) -> Array:
    """And larger than each of them, since numbers of both signs have a small sum that any row may equal."""
    sizes = np.abs(values)
    return _is_close(values, values.sum() - values) & (sizes > np.sort(sizes)[-2:][0])


def _numbers(column: pa.ChunkedArray) -> Array:
    """With NaN for each cell that is not a number."""
    kind = column.type
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind):
        return column.cast(pa.float64(), safe=False).to_numpy()
    if not is_string(kind):
        return np.full(len(column), np.nan)
    mark = stated_convention("number") or "."

    @functools.cache
    def number(cell: str | None) -> float:
        reading = parse(cell)
        return (reading.choices or {}).get(mark, reading.value) if reading.kind == "number" else np.nan

    return np.array([number(cell) for cell in column.to_pylist()])
