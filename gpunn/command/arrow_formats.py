"""The formats that name and type their own columns, Parquet and JSON lines, as chunks of Arrow tables."""

from __future__ import annotations

import contextlib
import datetime as dt
import difflib
import importlib
import json
import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq

from gpunn.command.source import Source, explaining_faults

Chunks = Callable[[], Iterator[pa.Table]]  # every row from the start
Item = TypeVar("Item")

_CHUNK_CELLS, _CHUNK_BYTES, _FEWEST_ROWS = 1 << 18, 1 << 24, 128
_WITHOUT_VIEWS = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}  # for `take`
_TYPES = {
    bool: pa.bool_(),
    dt.date: pa.date32(),
    dt.datetime: pa.timestamp("us"),
    dt.time: pa.time64("us"),
    dt.timedelta: pa.duration("us"),
}


def chunk_rows(columns: int, bytes_a_row: float = 0) -> int:
    by_cells = max(_FEWEST_ROWS, _CHUNK_CELLS // max(8, columns))
    return max(1, min(by_cells, int(_CHUNK_BYTES / max(1, bytes_a_row))))


def in_chunks(sized: Iterable[tuple[Item, int]], columns: int) -> Iterator[list[Item]]:
    """Rows, each given with its size in bytes, in lists of bounded size."""
    chunk: list[Item] = []
    most, total = chunk_rows(columns), 0
    for row, size in sized:
        chunk.append(row)
        total += size
        if len(chunk) == most or total > _CHUNK_BYTES:
            yield chunk
            chunk, total = [], 0
    if chunk:
        yield chunk


def type_of(cells: Collection[Any]) -> pa.DataType:
    """The type that holds these Python values exactly. Values of several types become text."""
    kinds = set(map(type, cells)) - {type(None)}
    whole = [cell for cell in cells if type(cell) is int]
    low, high = min(whole, default=0), max(whole, default=0)
    if kinds == {int} and low >= -(2**63) and high < (2**63 if low < 0 else 2**64):
        return pa.int64() if high < 2**63 else pa.uint64()
    if float in kinds and kinds <= {int, float} and max(-low, high) <= 2**53:
        return pa.float64()
    if kinds and kinds <= {list, dict}:
        return pa.json_()
    kinds = {dt.datetime} if kinds == {dt.date, dt.datetime} else kinds
    return _TYPES.get(kinds.pop(), pa.string()) if len(kinds) == 1 else pa.string()


def as_array(cells: Sequence[Any], kind: pa.DataType) -> pa.Array:
    if kind in (pa.string(), pa.json_()):
        cells = [cell if cell is None or type(cell) is str else _as_text(cell) for cell in cells]
    elif pa.types.is_timestamp(kind):
        cells = [dt.datetime.combine(cell, dt.time()) if type(cell) is dt.date else cell for cell in cells]
    return pa.array(cells, kind)


def _as_text(cell: Any) -> str:
    return json.dumps(cell, ensure_ascii=False) if isinstance(cell, list | dict) else str(cell)


def json_chunks(source: Source, expected: Collection[str]) -> tuple[pa.Schema, Chunks]:
    """A first pass finds the columns and their types, since any line may bring a new one."""
    examples: dict[str, dict[Any, Any]] = {}  # of each key, a value of each type and size
    counts: Counter[str] = Counter()
    rows = 0
    for rows, (record, _) in enumerate(_records(source), 1):  # noqa: B007
        counts.update(record.keys())
        for key, cell in record.items():
            size = (cell.bit_length(), cell < 0) if type(cell) is int else None
            examples.setdefault(key, {})[type(cell), size] = cell
    schema = pa.schema({key: type_of(cells.values()) for key, cells in examples.items()})
    if rows == 1 and set(schema.types) == {pa.json_()}:
        raise _not_json_lines(source.path, "it is one object of columns")
    for name in expected:
        in_its_place = {key.casefold(): key for key, count in counts.items() if count + counts[name] == rows}
        for close in (
            difflib.get_close_matches(name.casefold(), in_its_place, 3, 0.75) if counts[name] else []
        ):
            if (other := in_its_place[close]) not in expected:
                raise ValueError(
                    f"Some lines of {source.path} have {other!r} for {name!r}. Spell it one way."
                )

    def chunks() -> Iterator[pa.Table]:
        for records in in_chunks(_records(source), len(schema)):
            columns = [as_array([one.get(field.name) for one in records], field.type) for field in schema]
            yield pa.Table.from_arrays(columns, schema=schema)

    return schema, chunks


def _records(source: Source) -> Iterator[tuple[dict[str, Any], int]]:
    """PyArrow's reader would fix the types from the first lines, and round long ids to floats."""
    with source.text() as text:
        for number, line in enumerate(text, 1):
            if not line.isspace():
                try:
                    record = json.loads(line)
                except (ValueError, RecursionError):
                    record = None
                if not isinstance(record, dict):
                    raise _not_json_lines(source.path, f"line {number:,} reads {line.strip()!r:.60}")
                yield record, len(line)


def _not_json_lines(path: str, cause: str) -> ValueError:
    return ValueError(f"{path} is not JSON lines: {cause}. Give one whole object on each line, for one row.")


def parquet_chunks(source: Source) -> tuple[pa.Schema, Chunks]:
    return _parquet([(source.binary, {})])


def folder_chunks(folder: str) -> tuple[pa.Schema, Chunks]:
    """The parts that Spark, Dask or PyArrow write. A subfolder such as `year=2024` is a column's value."""
    if any(Path(folder, log).is_dir() for log in ("_delta_log", ".hoodie", "metadata")):
        raise ValueError(
            f"{folder} is a versioned table, whose parts include old rows. Export it as Parquet."
        )
    found = [path.relative_to(folder) for path in Path(folder).rglob("*") if path.is_file()]
    parts = [part for part in found if not any(name.startswith((".", "_")) for name in part.parts)]
    parts.sort(key=lambda part: re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(part)))  # 2 before 10
    for part in parts:
        with open(Path(folder, part), "rb") as file:
            if file.read(4) != b"PAR1":
                raise ValueError(
                    f"{folder} is a folder, and {str(part)!r} in it is not Parquet. Name a file."
                )
    if not parts:
        raise ValueError(f"{folder} is a folder with no Parquet file in it. Name a file.")

    def opener(path: str) -> Callable[[], Any]:
        @contextlib.contextmanager
        def open_part() -> Iterator[Any]:
            with explaining_faults(path), open(path, "rb") as file:
                yield file

        return open_part

    with explaining_faults(folder):
        return _parquet([(opener(os.path.join(folder, part)), _partition(part)) for part in parts])


def _partition(part: Path) -> dict[str, Any]:
    pairs = (map(unquote, name.split("=", 1)) for name in part.parent.parts if "=" in name)
    return {key: None if value == "__HIVE_DEFAULT_PARTITION__" else value for key, value in pairs}


def _parquet(parts: list[tuple[Callable[[], Any], dict[str, Any]]]) -> tuple[pa.Schema, Chunks]:
    schemas = []
    for open_part, keys in parts:
        with open_part() as file:
            own = _schema(file)
        schemas += [own, pa.schema(dict.fromkeys([key for key in keys if key not in own.names], pa.string()))]
    schema = schemas[0] if len(parts) == 1 and not parts[0][1] else _unified(schemas)

    def chunks() -> Iterator[pa.Table]:
        for open_part, keys in parts:
            with open_part() as file:
                # With these, only the pages in use are held, however large a row group is.
                reader = pq.ParquetFile(file, buffer_size=1 << 16, pre_buffer=False)
                about = reader.metadata
                size = sum(about.row_group(i).total_byte_size for i in range(about.num_row_groups))
                rows = chunk_rows(len(schema), size / max(1, about.num_rows))
                for batch in reader.iter_batches(rows, use_threads=False):
                    yield _conformed(batch, keys, schema)

    return schema, chunks


def _unified(schemas: list[pa.Schema]) -> pa.Schema:
    return pa.unify_schemas(schemas, promote_options="permissive")


def _schema(file: Any) -> pa.Schema:
    """With the types that pandas notes beside Parquet's own: periods, and categories that are not text."""
    schema = pq.read_schema(file)
    if any(
        (field.metadata or {}).get(b"ARROW:extension:name", b"").startswith(b"pandas") for field in schema
    ):
        try:
            importlib.import_module("pandas.core.arrays.arrow.extension_types")  # registers them with PyArrow
        except ImportError:
            raise ImportError("The file holds pandas' periods or intervals: pip install pandas.") from None
        schema = pq.read_schema(file)
    noted = (schema.pandas_metadata or {}).get("columns", [])
    categorical = {column.get("field_name") for column in noted if column.get("pandas_type") == "categorical"}
    for place, field in enumerate(schema):
        if field.name in categorical and pa.types.is_primitive(field.type):
            schema = schema.set(place, field.with_type(pa.dictionary(pa.int32(), field.type)))
        elif field.type in list(_WITHOUT_VIEWS):
            schema = schema.set(place, field.with_type(_WITHOUT_VIEWS[field.type]))
    return schema


def _conformed(batch: pa.RecordBatch, keys: dict[str, Any], schema: pa.Schema) -> pa.Table:
    """One part may lack a column that another has, or hold it in a narrower type."""
    names, columns = batch.schema.names, []
    for place, field in enumerate(schema):
        if field.name not in names:
            column = pa.repeat(pa.scalar(keys.get(field.name), pa.string()), len(batch))
            column = column if field.name in keys else pa.nulls(len(batch), field.type)
        else:
            column = batch.column(place if names[place : place + 1] == [field.name] else field.name)
        columns.append(column.dictionary_encode() if pa.types.is_dictionary(field.type) else column)
    return pa.Table.from_arrays([one.cast(field.type) for one, field in zip(columns, schema)], schema=schema)
