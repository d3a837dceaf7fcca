"""What `gpunn fit` learns from: a file's rows and columns that are data, as inputs, a target and weights."""

from __future__ import annotations

import argparse
import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpunn.columns.text_targets import read_quantities
from gpunn.command import evidence
from gpunn.command.messages import counted, listed, note
from gpunn.command.table_file import TableFile, open_table
from gpunn.command.target import Target, as_plain_values, read_target
from gpunn.program.parameters import Array


class Examples(NamedTuple):
    X: pa.Table
    target: Target
    groups: list[Any] | None
    weights: Array
    time: str | None  # as the estimator takes it
    categorical: list[str]  # among the columns of X
    signs: dict[str, int]  # for `monotonic_cst`


@contextlib.contextmanager
def read_examples(options: argparse.Namespace) -> Iterator[Examples]:
    """Within the block, text is read with the file's decimal mark and order of dates."""
    with open_table(options, [options.target]) as table:
        place = table.find(options.target, "--target names")
        group_place = None if options.groups is None else table.find(options.groups, "--groups names")
        weight_place = None if options.weight is None else table.find(options.weight, "--weight names")
        is_word = options.time in ("auto", "none")
        time_place = None if is_word else table.find(options.time, "--time names")
        left_out = {place, group_place, weight_place, *table.find_all(options.drop, "--drop names")}
        categorical = table.find_all(options.categorical, "--categorical names")
        directions = {
            flag: [table.names[one] for one in table.find_all(names, f"{flag} names")]
            for flag, names in (("--increasing", options.increasing), ("--decreasing", options.decreasing))
        }
        if time_place is not None and time_place in left_out - {group_place}:
            raise ValueError(f"--time {options.time!r} is the target, the weight or dropped. Name an input.")
        rows = table.whole()
    with evidence.file_conventions(rows, options):
        rows = _prepared(_data_rows(rows), table.is_text, categorical)
        task = "regression" if options.loss else options.task
        column = rows.column(place).dictionary_encode() if place in categorical else rows.column(place)
        target = read_target(table.names[place], column, task, table.is_text)
        target = target._replace(reason="as --loss implies") if options.loss else target
        rows = rows if target.known.all() else rows.filter(target.known)
        groups = None if group_place is None else _groups(table.names[group_place], rows.column(group_place))
        weights = (
            None if weight_place is None else _weights(table.names[weight_place], rows.column(weight_place))
        )
        X = rows.select(_input_places(table, rows, left_out, time_place))
        time = {"auto": "auto", "none": None}[options.time] if time_place is None else table.names[time_place]
        names = [table.names[one] for one in categorical if table.names[one] in X.column_names]
        yield Examples(X, target, groups, weights, time, names, _signs(directions, X.column_names))


def _signs(directions: dict[str, list[str]], inputs: list[str]) -> dict[str, int]:
    signs: dict[str, int] = {}
    for flag, sign in (("--increasing", 1), ("--decreasing", -1)):
        for column in directions[flag]:
            if column not in inputs:
                raise ValueError(f"{flag} names {column!r}, which is not among the inputs: {listed(inputs)}.")
            if signs.setdefault(column, sign) != sign:
                raise ValueError(f"Both --increasing and --decreasing name {column!r}. Choose one.")
    return signs


def _data_rows(rows: pa.Table) -> pa.Table:
    empty, totals = evidence.empty_rows(rows), evidence.totals_rows(rows) | evidence.footer_rows(rows)
    if empty.any():
        note(f"left out {counted(int(empty.sum()), 'empty row')}")
    if numbers := (np.flatnonzero(totals) + 1).tolist():
        note(f"left out {counted(len(numbers), 'row')} of totals: row {listed(numbers, 5)}")
    return rows.filter(~(empty | totals)) if empty.any() or totals.any() else rows


def _prepared(rows: pa.Table, is_text: bool, categorical: list[int]) -> pa.Table:
    for place, column in enumerate(rows.columns):
        if is_text and pa.types.is_string(column.type):  # as after the commas of `a, b, c`
            column = pc.utf8_trim_whitespace(column)
        if place in categorical:
            column = as_plain_values(column, f"--categorical {rows.field(place).name!r}")
        rows = rows.set_column(place, rows.field(place).with_type(column.type), column)
    return rows


def _input_places(table: TableFile, rows: pa.Table, left_out: set[int | None], time: int | None) -> list[int]:
    # A spreadsheet leaves nameless, empty columns beside a table.
    left_out = left_out | {place for place in table.unnamed if rows.column(place).null_count == len(rows)}
    if index := [place for place in evidence.index_places(table, rows) if place not in {*left_out, time}]:
        note(f"left out the saved index of the rows: {listed([table.names[place] for place in index])}")
    places = [
        table.find(name, "The table has")  # refuses a name that two columns have
        for place, name in enumerate(table.names)
        if place == time or (place not in left_out and place not in index)
    ]
    if not places:
        raise ValueError(f"{table.path} has no column to learn from, besides the target and those left out.")
    return places


def _weights(name: str, column: pa.ChunkedArray) -> Array:
    subject = f"--weight {name!r}"
    weights = read_quantities(as_plain_values(column, subject), subject)
    if odd := int(np.count_nonzero(~(np.isfinite(weights) & (weights >= 0)))):
        raise ValueError(
            f"{subject} is missing or negative in {counted(odd, 'row')}. Give weights of 0 or more."
        )
    if not weights.any():
        raise ValueError(f"{subject} is 0 in every row. Give some rows a weight above 0.")
    return weights


def _groups(name: str, column: pa.ChunkedArray) -> list[Any]:
    column = as_plain_values(column, f"--groups {name!r}")
    if missing := int(column.is_null(nan_is_null=True).to_numpy().sum()):
        raise ValueError(
            f"--groups {name!r} is missing in {counted(missing, 'row')}. Give every row a group."
        )
    return list(column.to_pylist())
