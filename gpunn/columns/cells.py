"""One column of any library, as a NumPy array of numbers or dates, or else as its distinct values."""

from __future__ import annotations

import datetime as dt
import json
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpunn.columns.time_zones import time_zone
from gpunn.data.arrays import to_host
from gpunn.program.parameters import Array

_PLAIN_TYPES = {str, type(None)}
_COARSE_UNITS = ("Y", "M", "W", "D", "h", "m", "generic")
_SECOND = np.timedelta64(1, "s")
_PERIOD = "pandas.period"  # the name of the Arrow extension type
_PERIOD_UNITS = {"M": "M", "D": "D", "h": "h", "min": "m", "s": "s", "ms": "ms", "us": "us", "ns": "ns"}
_PERIOD_UNITS |= {"H": "h", "T": "m", "S": "s"}  # as pandas wrote them before 2.2
_MONTHS = ("JAN", "FEB", "MAR", "APR", "MAY", "JUN", "JUL", "AUG", "SEP", "OCT", "NOV", "DEC")
_WEEKDAYS = ("SUN", "MON", "TUE", "WED", "THU", "FRI", "SAT")


@dataclass(frozen=True)
class Typed:
    """An array of numbers, booleans, durations or dates. If the dates have a `zone`, the array is in UTC."""

    array: Array
    zone: dt.tzinfo | None = None

    @property
    def kind(self) -> str:
        return "date" if self.array.dtype.kind == "M" else "number"

    def numbers(self) -> Array:
        """The values in float64, with NaN for a missing one. Dates and durations are in seconds."""
        array = self.array
        if array.dtype.kind not in "Mm":
            with np.errstate(over="ignore"):
                return np.asarray(array, np.float64)
        if np.datetime_data(array.dtype)[0] in _COARSE_UNITS:
            array = array.astype(f"{array.dtype.kind}8[s]")
        elif array.dtype.kind == "M" and not np.can_cast(array.dtype, "M8[us]"):
            array = array.astype("M8[us]")  # a datetime holds no more, and must give the same number
        return (array - np.zeros((), array.dtype)) / _SECOND

    def take(self, rows: Any) -> Typed:
        return Typed(self.array[rows], self.zone)

    def coded(self) -> Coded:
        distinct, codes = np.unique(self.array, return_inverse=True)
        values = [plain(value) for value in distinct]
        if self.zone:
            values = [value and value.replace(tzinfo=dt.UTC).astimezone(self.zone) for value in values]
        return Coded(values, codes)


@dataclass(frozen=True)
class Coded:
    """Row i holds values[codes[i]], so that each distinct value is read once. None is a missing value."""

    values: list[Any]
    codes: Array

    def take(self, rows: Any) -> Coded:
        if isinstance(rows, slice) and rows == slice(None):
            return self
        present, codes = np.unique(self.codes[rows], return_inverse=True)
        return Coded([self.values[code] for code in present], codes)

    def coded(self) -> Coded:
        return self


Cells = Typed | Coded


def plain(value: Any) -> Any:
    """A cell as one of Python's own types, with None for every library's missing value."""
    if type(value) is str or value is None:
        return value
    if isinstance(value, np.timedelta64):
        rounded = value.astype("m8[us]")
        has_nanoseconds = not np.can_cast(value.dtype, "m8[us]") and rounded < value
        return float(value / _SECOND) if has_nanoseconds else rounded.item()  # a timedelta would lose them
    if isinstance(value, np.generic):
        value = (value.astype("M8[us]") if value.dtype.kind == "M" else value).item()
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, complex) or type(value).__hash__ is None:
        raise TypeError(f"a value of type {type(value).__name__} is not a number, a date or a category")
    name = type(value).__name__
    if name == "NAType" or value != value:
        return None
    if name == "Timestamp":
        return value.to_pydatetime(warn=False)
    if name == "Timedelta":
        return plain(value.to_timedelta64())
    return plain(value.start_time) if name == "Period" else value


def is_categorical(column: Any) -> bool:
    return _type_name(column).startswith(("categor", "enum", "dictionary"))


def read_cells(column: Any) -> Cells:
    """Raises a TypeError if the cells are not single values. Its message quotes no cell."""
    if isinstance(column, list | tuple):
        return _code(column)
    if isinstance(column, np.ndarray):
        return _from_numpy(column)
    if hasattr(column, "factorize"):
        return _from_pandas(column)
    if hasattr(column, "null_count"):
        return _from_polars_or_arrow(column)
    return _from_numpy(np.asarray(to_host(column)))


def as_list(column: Any) -> list[Any]:
    """The cells of a short column, for less work than `read_cells`."""
    if np.ma.isMaskedArray(column):
        return [None if cell is np.ma.masked else cell for cell in column]
    if hasattr(column, "detach"):  # a tensor, whose items are tensors again
        return list(to_host(column).tolist())
    if not hasattr(column, "null_count"):
        return list(column)
    if _type_name(column).startswith(("time", "duration", "ext", "dictionary")):  # a list would lose detail
        cells = read_cells(column).coded()
        return [cells.values[code] for code in cells.codes]
    return list(column.to_pylist() if hasattr(column, "to_pylist") else column.to_list())


def arrow_columns(table: Any) -> list[Any]:
    """Where pandas has not been imported, only a field's metadata says that its integers are periods."""
    columns = list(table.columns)
    for position, field in enumerate(table.schema):
        if field.metadata and field.metadata.get(b"ARROW:extension:name") == _PERIOD.encode():
            description = field.metadata[b"ARROW:extension:metadata"]
            columns[position] = _period_starts(columns[position].to_pylist(), description)
    return columns


def _type_name(column: Any) -> str:
    dtype = column.type if hasattr(column, "to_pylist") else getattr(column, "dtype", "")
    return "" if isinstance(dtype, np.dtype) else str(dtype).lower()


def _from_numpy(array: Array, zone: dt.tzinfo | None = None) -> Cells:
    if array.ndim != 1 or array.dtype.kind in "cV":
        what = "an array" if array.ndim != 1 else f"a value of type {array.dtype.name}"
        raise TypeError(f"{what} is not a number, a date or a category")
    if np.ma.isMaskedArray(array):
        return _code(as_list(array))
    return Typed(array, zone) if array.dtype.kind in "biufmM" else _code(array.tolist())


def _from_pandas(series: Any) -> Cells:
    dtype = series.dtype
    if isinstance(dtype, np.dtype):
        return _from_numpy(series.to_numpy())
    if hasattr(dtype, "pyarrow_dtype"):
        return _from_polars_or_arrow(getattr(series, "array", series).__arrow_array__())
    if getattr(dtype, "tz", None) is not None:
        return Typed(series.to_numpy(dtype.base), dtype.tz)
    if dtype.kind == "f":
        return Typed(series.to_numpy(np.float64, na_value=np.nan))
    # to_numpy would turn large whole numbers into floats if the column had a missing value.
    codes, distinct = getattr(series, "array", series).factorize()
    values = distinct.tolist()
    if not set(map(type, values)) <= _PLAIN_TYPES:
        values = [plain(value) for value in values]
    if (codes < 0).any():
        return Coded([*values, None], np.where(codes < 0, len(values), codes))
    return Coded(values, codes)


def _from_polars_or_arrow(column: Any) -> Cells:
    name, is_arrow = _type_name(column), hasattr(column, "to_pylist")
    if name.startswith("ext") and _PERIOD in name:
        description = column.type.__arrow_ext_serialize__() if is_arrow else column.dtype.ext_metadata()
        return Typed(_period_starts(column.to_pylist() if is_arrow else column.to_list(), description))
    if is_arrow and name.startswith("dictionary"):
        return _from_polars_or_arrow(column.cast(column.type.value_type))
    if is_arrow and name == "time64[ns]":
        column = column.cast("time64[us]", safe=False)
    has_missing = column.null_count if is_arrow else column.null_count()
    would_round = name.startswith(("int", "uint")) and (has_missing or "128" in name)
    if would_round or name.startswith(("categor", "enum", "ext")):
        return _code(column.to_pylist() if is_arrow else column.to_list())
    zone = getattr(column.type, "tz", None) if is_arrow else getattr(column.dtype, "time_zone", None)
    array = column.to_numpy(zero_copy_only=False) if is_arrow else column.to_numpy()
    return _from_numpy(array, time_zone(zone) if zone else None)


def _period_starts(ordinals: list[int | None], description: str | bytes) -> Array:
    """The first moment of each pandas period. Arrow stores a period as its number, counted from 1970."""
    unit, _, end = json.loads(description)["freq"].lstrip("0123456789").partition("-")
    numbers = np.array([ordinal or 0 for ordinal in ordinals], np.int64)
    if unit in ("Y", "A", "Q"):
        starts = ((3 if unit == "Q" else 12) * numbers + _MONTHS.index(end or "DEC") - 11).astype("M8[M]")
    elif unit == "W":
        starts = (7 * numbers + _WEEKDAYS.index(end or "SUN") - 10).astype("M8[D]")
    elif unit in _PERIOD_UNITS:
        starts = numbers.astype(f"M8[{_PERIOD_UNITS[unit]}]")
    else:  # such as business days, whose numbers are still in order
        return np.array(ordinals, np.float64)
    starts[[ordinal is None for ordinal in ordinals]] = "NaT"
    return starts.astype("M8[us]")


def _code(cells: Any) -> Coded:
    keys = cells
    if not set(map(type, cells)) <= _PLAIN_TYPES:
        keys = cells = [plain(cell) for cell in cells]
        # To a dict, True equals 1, and one moment is the same in every time zone. Their readings differ.
        if not set(map(type, cells)).isdisjoint((bool, dt.datetime)):
            keys = [(type(cell), type(cell) is dt.datetime and cell.utcoffset(), cell) for cell in cells]
    distinct = dict(zip(keys, cells))
    positions = dict(zip(distinct, range(len(distinct))))
    codes = np.fromiter(map(positions.__getitem__, keys), np.intp, len(keys))
    return Coded(list(distinct.values()), codes)
