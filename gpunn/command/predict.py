"""`gpunn predict`."""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from typing import Any

import numpy as np
from tqdm import tqdm

import gpunn
from gpunn import checks
from gpunn.command import reading
from gpunn.command.messages import counted, listed, note
from gpunn.command.output import Columns, check_output, write_table
from gpunn.command.table_file import TableFile, open_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help="what gpunn fit wrote, or a saved TabularClassifier or TabularRegressor")
    add("file", help="CSV, TSV or Parquet, with the columns that the model was fitted on")
    add("-o", "--output", metavar="FILE", help=".csv, .tsv or .parquet; by default CSV on standard output")
    add("--keep", nargs="+", action="extend", default=[], metavar="COLUMN", help="to copy into the output")
    add("--probabilities", action="store_true", help="add each class's probability")
    add(
        "--interval",
        nargs="?",
        type=float,
        const=0.9,
        metavar="COVERAGE",
        help="add bounds that hold this share of the true quantities (0.9 if left out)",
    )
    reading.add_arguments(parser)


def run(options: argparse.Namespace) -> None:
    """Predict each row of a table, in order. The file may be larger than memory."""
    from gpunn.tables.parsing import conventions

    check_output(options.output, options.file, options.model)
    model = gpunn.load(options.model)
    _check(model, options)
    names = [str(name) for name in model._encoder.names or ()]
    with open_table(options, names) as table, conventions(decimal=options.decimal, dates=options.dates):
        kept = {table.names[place]: place for place in table.find_all(options.keep, "--keep names")}
        write_table(options.output, _predicted_chunks(model, table, kept, options), kept)
    if options.output is not None:
        note(f"wrote {counted(table.rows, 'row')} to {options.output}")


def _check(model: Any, options: argparse.Namespace) -> None:
    if not isinstance(model, gpunn.TabularClassifier | gpunn.TabularRegressor):
        raise ValueError(
            f"{options.model} holds a {type(model).__name__}, which takes numbers and not a table. "
            "Open it with gpunn.load in Python, or make a model with gpunn fit."
        )
    classifies = isinstance(model, gpunn.TabularClassifier)
    if options.probabilities and not classifies:
        raise ValueError(
            f"--probabilities is for classes, and {options.model} gives a quantity. Use --interval."
        )
    if options.interval is not None:
        if classifies:
            raise ValueError(
                f"--interval is for a quantity, and {options.model} gives classes. Use --probabilities."
            )
        checks.number("--interval", options.interval, 0, 1, closed="neither")


def _places(model: Any, table: TableFile) -> dict[Any, int] | None:
    """Where each column that the model reads stands in the file; None if the model knows no names."""
    encoder = model._encoder
    if encoder.names is None:
        return None
    names = [encoder.names[column.position] for column in encoder.columns] or encoder.names
    missing = [str(name) for name in names if not table.has(str(name))]
    if 1 < len(missing) < len(names):
        raise ValueError(
            f"The model needs the columns {listed(missing)}, which {table.path} lacks. Add them."
        )
    return {name: table.find(str(name), "The model needs the column") for name in names}


def _predicted_chunks(
    model: Any, table: TableFile, kept: dict[str, int], options: argparse.Namespace
) -> Iterator[Columns]:
    places = _places(model, table)
    with tqdm(unit=" rows", unit_scale=True, delay=1, leave=False, disable=None) as progress:
        for cells in table:
            X = cells if places is None else {name: cells[:, place] for name, place in places.items()}
            try:
                results = _predictions(model, X, options)
            except ValueError as error:
                raise ValueError(
                    f"In rows {table.rows - len(cells) + 1:,} to {table.rows:,}: {error}"
                ) from error
            copied = {name: cells[:, place].tolist() for name, place in kept.items()}
            if both := copied.keys() & results.keys():
                raise ValueError(
                    f"--keep names {both.pop()!r}, which the output has too. Rename that column."
                )
            yield copied | results
            progress.update(len(cells))


def _predictions(model: Any, X: Any, options: argparse.Namespace) -> Columns:
    columns = _numbered("prediction", model.predict(X))
    if options.probabilities:
        probabilities = model.predict_proba(X).T.tolist()
        columns |= {f"probability_{label}": cells for label, cells in zip(model.classes_, probabilities)}
    if options.interval is not None:
        bounds = model.predict_interval(X, coverage=options.interval)
        columns |= _numbered("lower", bounds[..., 0]) | _numbered("upper", bounds[..., 1])
    return columns


def _numbered(name: str, values: Any) -> Columns:
    """A model that was fitted in Python may have several outputs."""
    values = np.asarray(values.toarray() if hasattr(values, "toarray") else values)
    if values.ndim == 1:
        return {name: values.astype(str).tolist() if values.dtype.kind in "MmS" else values.tolist()}
    return {f"{name}_{number}": cells for number, cells in enumerate(values.T.tolist(), 1)}
