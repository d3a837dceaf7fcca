"""The cells of a CSV, TSV or Parquet file, a chunk of rows at a time. DuckDB finds the dialect."""

from __future__ import annotations

import argparse
import bz2
import contextlib
import glob
import gzip
import lzma
import os
import shutil
import tempfile
import zlib
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

from gpunn.storage.writing import is_stream

Rows = list[tuple[Any, ...]]

COMPRESSED: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
PARQUET = (".parquet", ".pq")
_CHUNK_CELLS = 1 << 18
_BUFFER_MB = 160  # DuckDB reads in blocks of 32 MB
_FEWEST_ROWS = 128  # in a chunk, so that the first holds the header

# An empty cell is "", and a cell that a short row lacks is None. DuckDB is left no reason to skip a line:
# it would take rows that begin with # for comments, and the rows above a longer one for a title.
_CSV = """read_csv($path, all_varchar = true, header = false, quote = '"', escape = '"', comment = '',
    null_padding = true, nullstr = chr(1), parallel = false, hive_partitioning = false,
    compression = $compression {})"""
_PARQUET = "read_parquet($path, hive_partitioning = false)"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--separator", help="between a row's cells, such as ';' or tab, if it is not found")
    parser.add_argument("--encoding", help="of a text file that is not UTF-8, such as cp1252 or utf-16")
    parser.add_argument(
        "--decimal", choices=(".", ","), metavar="MARK", help=". or , if 1,234 could be either"
    )
    parser.add_argument("--dates", choices=("dmy", "mdy", "ymd"), help="if 01/02/2024 could be either")


def connect() -> Any:
    try:
        import duckdb
    except ImportError as error:
        raise ImportError('Reading a file needs DuckDB: pip install ".[files]".') from error
    # It is to fetch no extension, and to leave no folder behind.
    settings = {"autoinstall_known_extensions": False, "temp_directory": "", "threads": 1}
    connection = duckdb.connect(config=settings)  # type: ignore[arg-type]
    connection.execute("SET enable_progress_bar = false; SET TimeZone = 'UTC'")
    return connection


def limit_memory(connection: Any, columns: int) -> None:
    """DuckDB keeps all that it has read of a CSV until it reaches this limit."""
    with connection.cursor() as other:  # the connection's own query goes on
        other.execute(f"SET memory_limit = '{_BUFFER_MB + columns // 4}MB'")


def suffixes(path: str) -> list[str]:
    return [suffix.lower() for suffix in Path(path).suffixes[-2:]] or [""]


def is_parquet(path: str) -> bool:
    return suffixes(path)[-1] in PARQUET


def text_chunks(path: str, separator: str | None, encoding: str | None) -> Generator[Rows, None, None]:
    """Every row of a text file, its header and any title included."""
    with _as_utf8(path, encoding) as readable, connect() as connection, _explaining_errors(path):
        compression = "zstd" if suffixes(readable)[-1] == ".zst" else "none"
        parameters = {"path": glob.escape(os.path.abspath(readable)), "compression": compression}
        if separator is not None:
            parameters["separator"] = "\t" if separator.lower() in ("tab", "\\t") else separator
        reader = _CSV.format("" if separator is None else ", delim = $separator")
        result = connection.execute(f"SELECT * FROM {reader}", parameters)
        if compression == "none":
            limit_memory(connection, len(result.description))
        yield from _fetched(result)


def parquet_chunks(path: str) -> Generator[Rows, None, None]:
    """The columns' names, and then the rows. Numbers stay numbers, and all else is given as text."""
    with connect() as connection, _explaining_errors(path):
        parameters = {"path": glob.escape(os.path.abspath(path))}
        columns = connection.execute(f"SELECT * FROM {_PARQUET} LIMIT 0", parameters).description
        yield [tuple(column[0] for column in columns)]
        cells = [f"#{number}{_conversion(str(column[1]))}" for number, column in enumerate(columns, 1)]
        yield from _fetched(connection.execute(f"SELECT {', '.join(cells)} FROM {_PARQUET}", parameters))


def _conversion(sql_type: str) -> str:
    if sql_type == "FLOAT" or (sql_type.startswith("DECIMAL") and sql_type.endswith(")")):
        return "::VARCHAR::DOUBLE"  # so that 0.1 in float32 is 0.1
    return "" if sql_type.endswith(("INT", "INTEGER", "DOUBLE")) else "::VARCHAR"


def _fetched(result: Any) -> Iterator[Rows]:
    count = max(_FEWEST_ROWS, _CHUNK_CELLS // max(8, len(result.description)))
    while rows := result.fetchmany(count):
        yield rows


@contextlib.contextmanager
def _as_utf8(path: str, encoding: str | None) -> Iterator[str]:
    """The file itself, or a decoded copy: DuckDB knows few encodings, and keeps all that it decompresses."""
    suffix = suffixes(path)[-1]
    if encoding is None and suffix not in COMPRESSED and not is_stream(path):
        yield path
        return
    with tempfile.TemporaryDirectory(prefix="gpunn-") as folder:
        copy = os.path.join(folder, "decoded.csv")
        try:
            with (
                COMPRESSED.get(suffix, open)(path, "rt", encoding=encoding or "utf-8") as source,
                open(copy, "w", encoding="utf-8") as target,
            ):
                shutil.copyfileobj(source, target)
        except LookupError:
            raise ValueError(f"--encoding {encoding} is unknown. Try cp1252 or utf-16.") from None
        except UnicodeError:
            raise ValueError(_undecodable(path, encoding or "UTF-8")) from None
        except (EOFError, gzip.BadGzipFile, lzma.LZMAError, zlib.error) as error:
            raise ValueError(f"{path} cannot be decompressed: {error}.") from None
        yield copy


def _undecodable(path: str, encoding: str) -> str:
    return (
        f"{path} is not {encoding} text. Name its encoding with --encoding: a spreadsheet often saves "
        "cp1252 or utf-16. Save a workbook as CSV first."
    )


@contextlib.contextmanager
def _explaining_errors(path: str) -> Iterator[None]:
    """DuckDB's messages run to dozens of lines, and give advice on options that the command lacks."""
    import duckdb

    try:
        yield
    except duckdb.Error as error:
        text = str(error)
        if "Invalid unicode" in text:
            raise ValueError(_undecodable(path, "UTF-8")) from None
        if "when sniffing" in text or "invalid state" in text:
            raise ValueError(
                f"{path} cannot be split into cells. Close any quote that is left open, give each row as "
                "many cells as the header, or name the separator with --separator. "
                "If it mixes two kinds of line end, pass --encoding utf-8."
            ) from None
        lines = text.partition("Error: ")[2].partition("\nPossible")[0].partition("\nLINE")[0].splitlines()
        raise ValueError(
            f"{path} cannot be read: {'; '.join(line[:120] for line in lines[:4] if line)}"
        ) from None
