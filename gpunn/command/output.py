"""Where a command's result goes: never over an input, and whole or not at all."""

from __future__ import annotations

import contextlib
import csv
import glob
import io
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Collection, Iterable
from typing import Any, BinaryIO

from gpunn.command import reading
from gpunn.storage.writing import is_stream, obstacle_to_writing, replacing

Columns = dict[str, list[Any]]  # a chunk of rows

_NEGATIVE_NUMBER = re.compile(r"-[\d.,]+(e[-+]?\d+)?", re.IGNORECASE)
_TO_PARQUET = """COPY (
    FROM read_csv($text, auto_detect = false, quote = '"', escape = '"', columns = $types)
) TO $parquet (FORMAT parquet)"""
_SQL_TYPES = {int: "BIGINT", float: "DOUBLE", bool: "BOOLEAN"}


def check_output(path: str | None, *inputs: str) -> None:
    """Before any work is done."""
    if path is None or is_stream(path):
        return
    for source in inputs:
        if os.path.exists(path) and os.path.exists(source) and os.path.samefile(path, source):
            raise ValueError(f"-o {path} would overwrite the input {source}. Name another file.")
    if obstacle := obstacle_to_writing(path):
        raise ValueError(f"-o {path} cannot be written: {obstacle}. Name a file in a writable folder.")


def write_table(path: str | None, chunks: Iterable[Columns], copied: Collection[str]) -> None:
    """In the form that the name's ending asks for; with no name, as CSV on standard output.

    The `copied` columns come from an input, so their text may stand for numbers.
    """
    if path is None:
        return _write_text(sys.stdout.buffer, chunks, copied, ",")
    suffixes = reading.suffixes(path)
    if suffixes[-1] in (".zst", ".zip", ".xlsx", ".xls", ".json"):
        raise ValueError(
            f"-o {path}: gpunn writes .csv, .tsv and .parquet, and compresses .gz, .bz2 and .xz."
        )
    with replacing(path) as file, contextlib.ExitStack() as stack:
        if reading.is_parquet(path):
            return _write_parquet(file, chunks)
        if suffixes[-1] in reading.COMPRESSED:
            file = stack.enter_context(reading.COMPRESSED[suffixes[-1]](file, "wb"))
        return _write_text(file, chunks, copied, "\t" if ".tsv" in suffixes else ",")


def _as_text(cell: Any) -> Any:
    """With an apostrophe before text that a spreadsheet would run as a formula."""
    if isinstance(cell, str) and cell.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r", "\n")):
        return f"'{cell}"
    return cell


def _as_number_or_text(cell: Any) -> Any:
    return cell if isinstance(cell, str) and _NEGATIVE_NUMBER.fullmatch(cell) else _as_text(cell)


def _csv_bytes(rows: Iterable[Iterable[Any]], separator: str) -> bytes:
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows(rows)
    return text.getvalue().encode()


def _write_text(file: BinaryIO, chunks: Iterable[Columns], copied: Collection[str], separator: str) -> None:
    for number, columns in enumerate(chunks):
        if not number:
            file.write(_csv_bytes([map(_as_text, columns)], separator))
        safe = (map(_as_number_or_text if name in copied else _as_text, columns[name]) for name in columns)
        file.write(_csv_bytes(zip(*safe), separator))
    file.flush()


def _write_parquet(file: BinaryIO, chunks: Iterable[Columns]) -> None:
    """By way of a CSV, which DuckDB converts without holding it in memory."""
    with tempfile.TemporaryDirectory(prefix="gpunn-") as folder, reading.connect() as connection:
        text, parquet = os.path.join(folder, "rows.csv"), os.path.join(folder, "rows.parquet")
        types: dict[str, str] = {}
        with open(text, "wb") as spool:
            for columns in chunks:
                types = {name: types.get(name) or _sql_type(cells) for name, cells in columns.items()}
                spool.write(_csv_bytes(zip(*columns.values()), ","))
        types = {name: sql_type or "VARCHAR" for name, sql_type in types.items()}
        reading.limit_memory(connection, 32 * len(types))  # a row group is written at a time
        connection.execute(_TO_PARQUET, {"text": glob.escape(text), "types": types, "parquet": parquet})
        with open(parquet, "rb") as result:
            shutil.copyfileobj(result, file)


def _sql_type(cells: list[Any]) -> str:
    """Empty if every cell is blank."""
    return next((_SQL_TYPES.get(type(cell), "VARCHAR") for cell in cells if cell is not None), "")
