"""Writing Arrow tables as CSV, TSV, Parquet or JSON lines. A file is written whole or not at all."""

from __future__ import annotations

import bz2
import contextlib
import csv
import datetime as dt
import gzip
import io
import itertools
import json
import lzma
import math
import os
import re
import signal
import sys
import threading
from collections.abc import Iterable, Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from gpunn.storage.files import is_model
from gpunn.storage.writing import is_stream, replacing

_COMPRESSIONS: dict[str, Any] = {
    ".gz": lambda file: gzip.GzipFile("", "wb", fileobj=file),
    ".bz2": lambda file: bz2.open(file, "wb"),  # noqa: SIM115
    ".xz": lambda file: lzma.open(file, "wb"),  # noqa: SIM115
}
_FORMATS = {
    ".tsv": "tsv",
    ".tab": "tsv",
    ".parquet": "parquet",
    ".pq": "parquet",
    ".jsonl": "json",
    ".ndjson": "json",
}
# Names that promise another format. Any other ending gets CSV.
_UNWRITTEN = re.compile(
    r"\.(xls[xmb]?|ods|json|xml|html?|feather|arrow|orc|avro|pkl|pickle|np[yz]|h5|db|sqlite|safetensors|onnx"
    r"|zip|zst|gzip|lz4|7z|tar|tgz)"
)
_NEGATIVE_NUMBER = re.compile(r"-[\d.,]+(e[-+]?\d+)?", re.IGNORECASE)


def _form(path: str) -> tuple[str, Any]:
    """The format and the compression that a name asks for."""
    *_, before, last = "", "", *(suffix.lower() for suffix in Path(path).suffixes)
    if _FORMATS.get(before) == "parquet" and last in (".gzip", ".gz", ".zst", ".snappy"):
        return "parquet", {".gz": "gzip", ".zst": "zstd"}.get(
            last, last[1:]
        )  # inside the file, as pandas does
    ending = before if last in _COMPRESSIONS else last
    if _UNWRITTEN.fullmatch(ending) or (_FORMATS.get(ending) == "parquet" and ending != last):
        raise ValueError(
            f"-o {path}: gpunn writes .csv, .tsv, .jsonl and .parquet, and compresses the first three as "
            ".gz, .bz2 or .xz. Name one of those."
        )
    return _FORMATS.get(ending, "csv"), _COMPRESSIONS.get(last)


def check_table_output(path: str | None) -> None:
    """Before any work is done."""
    if path is not None and not is_stream(path):
        if os.path.isfile(target := os.path.realpath(path)) and is_model(target):
            raise ValueError(f"-o {path} holds a model, which predictions do not replace. Name another file.")
        _form(path)


@contextlib.contextmanager
def _exiting_when_stopped() -> Iterator[None]:
    """So that the unfinished output is removed, on a file system where it has to have a name."""
    is_main = threading.current_thread() is threading.main_thread()
    stops = [one for one in signal.Signals if is_main and one.name in ("SIGTERM", "SIGHUP")]
    stops = [one for one in stops if signal.getsignal(one) == signal.SIG_DFL]
    for one in stops:
        signal.signal(one, lambda number, frame: sys.exit(128 + number))
    try:
        yield
    finally:
        for one in stops:
            signal.signal(one, signal.SIG_DFL)


def write_table(path: str | None, chunks: Iterator[pa.Table]) -> None:
    """In the form that the name's ending asks for; with no name, as CSV on standard output."""
    form, compression = _form(path or "")
    with _exiting_when_stopped(), contextlib.ExitStack() as stack:
        file = sys.stdout.buffer if path is None else stack.enter_context(replacing(path))
        first = next(chunks)
        if form == "parquet":
            writer = stack.enter_context(
                pq.ParquetWriter(file, first.schema, compression=compression or "snappy")
            )
            for chunk in itertools.chain([first], chunks):
                writer.write_table(chunk)
            return
        file = stack.enter_context(compression(file)) if compression else file
        separator = "\t" if form == "tsv" else ","
        if form != "json":
            _write_csv(file, [map(_guarded, first.column_names)], separator)
        for chunk in itertools.chain([first], chunks):
            if form == "json":
                _write_json(file, chunk)
            else:
                _write_csv(file, zip(*map(_csv_cells, chunk.columns)), separator)


def python_values(column: pa.ChunkedArray) -> list[Any]:
    """The cells, as values that print as they were written."""
    kind = column.type
    if pa.types.is_float32(kind):  # 0.1 would gain the digits of a float64
        column = column.cast(pa.string()).cast(pa.float64())
    elif getattr(kind, "extension_name", "") == "pandas.period":
        return [None if cell != cell else str(cell) for cell in column.to_pandas()]
    try:
        return list(column.to_pylist())
    except (ValueError, OverflowError):  # Python's own dates have no nanoseconds, and end in the year 9999
        return list(column.cast(pa.string()).to_pylist())


def _as_text(cell: Any) -> str:
    if isinstance(cell, bytes):
        return cell.decode(errors="backslashreplace")
    if isinstance(cell, list | dict):
        return json.dumps(cell, ensure_ascii=False, default=_as_text)
    return format(cell, "f") if isinstance(cell, Decimal) else str(cell)


def _guarded(text: str) -> str:
    """With an apostrophe before text that a spreadsheet would run as a formula."""
    is_formula = text.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r", "\n"))
    return f"'{text}" if is_formula and not _NEGATIVE_NUMBER.fullmatch(text) else text


def _csv_cells(column: pa.ChunkedArray) -> list[Any]:
    if pa.types.is_integer(column.type) or pa.types.is_floating(column.type):
        return python_values(column)
    return [None if cell is None else _guarded(_as_text(cell)) for cell in python_values(column)]


def _write_csv(file: BinaryIO, rows: Iterable[Iterable[Any]], separator: str) -> None:
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows(rows)
    file.write(text.getvalue().encode())


def _json_value(cell: Any) -> str:
    if isinstance(cell, Decimal):  # as a number, with all its digits
        return format(cell, "f")
    if isinstance(cell, float) and not math.isfinite(cell):
        return "null"
    cell = cell.isoformat() if isinstance(cell, dt.date | dt.time) else cell
    return json.dumps(cell, ensure_ascii=False, default=_as_text)


def _write_json(file: BinaryIO, chunk: pa.Table) -> None:
    columns = []
    for name, column in zip(chunk.column_names, chunk.columns):
        key, is_json = _json_value(name), column.type == pa.json_()
        cells = (json.loads(cell) if is_json and cell else cell for cell in python_values(column))
        columns.append([f"{key}: {_json_value(cell)}" for cell in cells])
    file.write("".join(f"{{{', '.join(pairs)}}}\n" for pairs in zip(*columns)).encode())
