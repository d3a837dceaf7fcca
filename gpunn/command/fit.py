"""`gpunn fit`."""

from __future__ import annotations

import argparse
import time
from typing import Any

import numpy as np

import gpunn
from gpunn import checks
from gpunn.command import reading
from gpunn.command.messages import counted
from gpunn.command.output import check_output
from gpunn.command.table_file import TableFile, open_table
from gpunn.layers.architecture import Array

_SHOWN_COLUMNS = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", help="CSV, TSV or Parquet, with a header")
    add("--target", required=True, metavar="COLUMN", help="the column to predict")
    add("-o", "--output", required=True, metavar="MODEL", help="the file to write: model.safetensors")
    add("--task", choices=("classification", "regression"), help="by default told from the target")
    add("--effort", choices=("fast", "balanced", "best"), default="balanced", help="default: balanced")
    add("--max-time", type=float, metavar="SECONDS", help="a limit on the time spent training")
    add("--groups", metavar="COLUMN", help="rows with one value here are held out together; it is no input")
    add("--drop", nargs="+", action="extend", default=[], metavar="COLUMN", help="columns not to learn from")
    add("--seed", type=int, default=0, help="default: 0")
    add("--device", default="auto", help="auto (the default), cpu, cuda or cuda:N")
    reading.add_arguments(parser)


def run(options: argparse.Namespace) -> None:
    """Train a model that predicts one column of a table from the others."""
    from gpunn.command.target import read_target
    from gpunn.tables.parsing import conventions

    _check(options)
    with open_table(options, [options.target]) as table:
        place = table.find(options.target, "--target names")
        group_place = None if options.groups is None else table.find(options.groups, "--groups names")
        left_out = {place, group_place, *table.find_all(options.drop, "--drop names")}
        cells = np.concatenate([_trimmed(chunk) for chunk in table])
    name, X = table.names[place], _inputs(table, cells, left_out)
    target = read_target(name, cells[:, place], options.task, list(X.values()), options.decimal)
    print(f"Task: {target.task} of {name!r}, {target.reason}{'' if options.task else ' (--task overrides)'}.")
    print(f"Training on {counted(len(target.values), 'row')} of {counted(len(X), 'column')}.", flush=True)
    estimator = gpunn.TabularClassifier if target.task == "classification" else gpunn.TabularRegressor
    model = estimator(
        effort=options.effort, max_time=options.max_time, random_state=options.seed, device=options.device
    )
    rows = slice(None) if target.known.all() else target.known
    groups = None if group_place is None else [str(cell) for cell in cells[rows, group_place]]
    started = time.perf_counter()
    with conventions(decimal=options.decimal, dates=options.dates):
        model.fit({name: column[rows] for name, column in X.items()}, target.values, groups=groups)
    model.save(options.output)
    print(f"Wrote {options.output} after {time.perf_counter() - started:.1f} s.")
    print(f"\n{model.summary()}\n\n{_most_important(model)}")


def _check(options: argparse.Namespace) -> None:
    """What can be refused before the file is read."""
    check_output(options.output, options.file)
    if options.max_time is not None:
        checks.number("--max-time", options.max_time, closed="right")
    if not 0 <= options.seed < 2**32:
        raise ValueError(f"--seed {options.seed} is not allowed. Use 0 to {2**32 - 1}.")


def _trimmed(chunk: Array) -> Array:
    """Without spaces round its text. Equal cells become one object, which saves most of a label's memory."""
    texts = {cell: cell.strip() for cell in set(chunk.flat) if type(cell) is str}
    chunk.flat = [texts.get(cell, cell) for cell in chunk.flat]
    return chunk


def _inputs(table: TableFile, cells: Array, left_out: set[int | None]) -> dict[str, Array]:
    """Without the nameless, empty columns that a spreadsheet leaves beside a table."""
    places = [
        table.find(name, "The table has")  # refuses a name that two columns have
        for place, name in enumerate(table.names)
        if place not in left_out and (place not in table.unnamed or any(cells[:, place]))
    ]
    if not places:
        raise ValueError(f"{table.path} has no column to learn from, besides the target and those left out.")
    return {table.names[place]: cells[:, place] for place in places}


def _most_important(model: Any) -> str:
    shares = model.feature_importances_
    places = [place for place in np.argsort(-shares, kind="stable")[:_SHOWN_COLUMNS] if shares[place] > 0]
    lines = [f"  {shares[place]:6.1%}  {model.feature_names_in_[place]}" for place in places]
    return "\n".join(["Columns that matter most:", *(lines or ["  none"])])
