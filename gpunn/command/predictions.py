"""What `gpunn predict` writes: for each chunk of a file, the kept columns and the model's results."""

from __future__ import annotations

import argparse
import contextlib
import json
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from tqdm import tqdm

from gpunn.command import evidence
from gpunn.command.messages import counted, listed, note
from gpunn.command.table_file import TableFile, open_table
from gpunn.program.parameters import Array


@contextlib.contextmanager
def predict_file(model: Any, options: argparse.Namespace) -> Iterator[tuple[Iterator[pa.Table], int]]:
    """The output's chunks, and its count of rows.

    A first pass draws a sample of the whole file. So a fault in the file is found before anything is written,
    and what is judged of a whole column does not depend on where a chunk ends.
    """
    with open_table(options, [str(name) for name in model._encoder.names or ()]) as table:
        kept = table.find_all(options.keep, "--keep names")
        places = _named_places(model, table)
        sample, rows = table.sample()
        with evidence.file_conventions(sample, options):
            places = places or _unnamed_places(model, table, sample)
            if len(sample) < rows:
                with _saying_where(f"In a sample of {counted(len(sample), 'row')}: "):
                    _results(model, sample, evidence.totals_rows(sample), places, options)
                model.set_params(on_drift="warn")  # the whole has passed, and one chunk may well differ
            yield _chunks(model, table, rows, places, kept, options), rows


def _named_places(model: Any, table: TableFile) -> dict[Any, int]:
    """Where each column that the model reads stands in the file. Empty if the model knows no names."""
    encoder = model._encoder
    if encoder.names is None:
        return {}
    names = [encoder.names[column.position] for column in encoder.columns] or encoder.names
    missing = [str(name) for name in names if not table.has(str(name))]
    if 1 < len(missing) < len(names):
        raise ValueError(
            f"The model needs the columns {listed(missing)}, which {table.path} lacks. Add them."
        )
    return {name: table.find(str(name), "The model needs the column") for name in names}


def _unnamed_places(model: Any, table: TableFile, sample: pa.Table) -> dict[Any, int]:
    """For a model that was fitted on an array."""
    width, index = model.n_features_in_, evidence.index_places(table, sample)
    places = [place for place in range(len(table.names)) if place not in index or len(table.names) == width]
    while len(places) > width and sample.column(places[-1]).null_count == len(sample):
        places.pop()  # a separator at the end of each row
    if len(places) != width:
        raise ValueError(
            f"The model was fitted on {counted(width, 'column')} with no names, and {table.path} has "
            f"{len(places)}. Give those columns in their order, or name the separator with --separator."
        )
    return dict(enumerate(places))


def _chunks(
    model: Any,
    table: TableFile,
    rows: int,
    places: dict[Any, int],
    kept: list[int],
    options: argparse.Namespace,
) -> Iterator[pa.Table]:
    done = empty = 0
    with tqdm(total=rows, unit=" rows", unit_scale=True, delay=1, leave=False, disable=None) as progress:
        for chunk in table:
            if (totals := evidence.totals_rows(chunk)).any():
                note(f"left the prediction empty in {counted(int(totals.sum()), 'row')} of totals")
            with _saying_where(
                f"In rows {done + 1:,} to {done + len(chunk):,}: " if len(chunk) < rows else ""
            ):
                results = _results(model, chunk, totals, places, options)
            copied = {table.names[place]: chunk.column(place) for place in kept}
            if both := copied.keys() & results.keys():
                raise ValueError(
                    f"--keep names {both.pop()!r}, which the output has too. Rename that column."
                )
            yield pa.table(copied | results, metadata=_pandas_types(table.schema, copied))
            done += len(chunk)
            empty += int(evidence.empty_rows(chunk).sum())
            progress.update(len(chunk))
    if empty:
        note(f"kept {counted(empty, 'empty row')}, with the prediction for missing values")


@contextlib.contextmanager
def _saying_where(place: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{place}{error}") from error


def _pandas_types(schema: pa.Schema, names: Collection[str]) -> dict[str, str] | None:
    """Without this, pandas would read whole numbers beside a missing value back as floats."""
    if not (noted := schema.pandas_metadata):
        return None
    columns = [
        one | {"name": one["field_name"]} for one in noted["columns"] if one.get("field_name") in names
    ]
    return {"pandas": json.dumps(noted | {"columns": columns, "index_columns": [], "column_indexes": []})}


def _results(
    model: Any, rows: pa.Table, totals: Array, places: dict[Any, int], options: argparse.Namespace
) -> dict[str, pa.Array]:
    """One for each row. A row of totals gets nulls, and an empty row gets what missing values do."""
    empty = evidence.empty_rows(rows)
    # One empty row stands for all, since those below a spreadsheet's table are no change in its columns.
    stand_ins = np.where(
        empty | totals, empty.argmax() if empty.any() else totals.argmin(), np.arange(len(rows))
    )
    used, positions = np.unique(stand_ins, return_inverse=True)
    rows = rows.take(used) if len(used) < len(rows) else rows
    X = rows.select(list(places.values())).rename_columns([str(name) for name in places])
    columns = _outputs(model, X if model._encoder.names else dict(enumerate(X.columns)), options)
    return {name: pa.array(values).take(pa.array(positions, mask=totals)) for name, values in columns.items()}


def _outputs(model: Any, X: Any, options: argparse.Namespace) -> dict[str, Any]:
    columns = _numbered("prediction", model.predict(X))
    if options.probabilities:
        probabilities = model.predict_proba(X).T
        columns |= {f"probability_{label}": values for label, values in zip(model.classes_, probabilities)}
    if options.interval is not None:
        bounds = model.predict_interval(X, coverage=options.interval)
        columns |= _numbered("lower", bounds[..., 0]) | _numbered("upper", bounds[..., 1])
    return columns


def _numbered(name: str, values: Any) -> dict[str, Any]:
    """A model that was fitted in Python may have several outputs."""
    values = np.asarray(values.toarray() if hasattr(values, "toarray") else values)
    if values.dtype.kind in "Mm" and np.datetime_data(values.dtype)[0] in ("Y", "M", "W", "h", "m"):
        values = values.astype(f"{values.dtype.kind}8[s]")  # Arrow has no such units
    values = values.astype(object) if values.dtype.kind == "T" else values
    if values.ndim == 1:
        return {name: values}
    return {f"{name}_{number}": column for number, column in enumerate(values.T, 1)}
