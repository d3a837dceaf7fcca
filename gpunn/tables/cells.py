"""One column of any library, as a NumPy array of numbers or dates, or else as its distinct values."""

from __future__ import annotations

import datetime as dt
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpunn.data.arrays import to_host
from gpunn.layers.architecture import Array

_PLAIN_TYPES = {str, type(None)}
_COARSE_UNITS = ("Y", "M", "W", "D", "h", "m", "generic")


@dataclass(frozen=True)
class Typed:
    """Numbers, booleans, durations or dates. Dates that had a time zone are in UTC."""

    array: Array
    zoned: bool = False

    @property
    def kind(self) -> str:
        return "date" if self.array.dtype.kind == "M" else "number"

    def numbers(self) -> Array:
        """float64 with NaN for a blank; dates and durations in seconds."""
        array = self.array
        if array.dtype.kind not in "Mm":
            with np.errstate(over="ignore"):
                return np.asarray(array, np.float64)
        if np.datetime_data(array.dtype)[0] in _COARSE_UNITS:
            array = array.astype(f"{array.dtype.kind}8[s]")
        return (array - np.zeros((), array.dtype)) / np.timedelta64(1, "s")

    def take(self, rows: Any) -> Typed:
        return Typed(self.array[rows], self.zoned)

    def coded(self) -> Coded:
        distinct, codes = np.unique(self.array, return_inverse=True)
        values = [plain(value) for value in distinct]
        if self.zoned:
            values = [value and value.replace(tzinfo=dt.UTC) for value in values]
        return Coded(values, codes)


@dataclass(frozen=True)
class Coded:
    """Row i holds values[codes[i]], so that each value is read once. None is a blank."""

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
    """A cell as a value of Python's own, with None for every library's blank."""
    if type(value) is str or value is None:
        return value
    if isinstance(value, np.generic):
        kind = value.dtype.kind
        value = (value.astype(f"{kind}8[us]") if kind in "Mm" else value).item()
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, complex) or type(value).__hash__ is None:
        raise TypeError(f"{value!r:.60} is not a number, a date or a label")
    if type(value).__name__ == "NAType" or value != value:
        return None
    return value.start_time if type(value).__name__ == "Period" else value


def is_categorical(column: Any) -> bool:
    return _type_name(column).startswith(("categor", "enum", "dictionary"))


def read_cells(column: Any) -> Cells:
    """Raises a TypeError if the cells are not single numbers, dates or labels."""
    if isinstance(column, list | tuple):
        return _code(column)
    if isinstance(column, np.ndarray):
        return _from_numpy(column)
    if hasattr(column, "factorize"):
        return _from_pandas(column)
    if hasattr(column, "null_count"):
        return _from_polars_or_arrow(column)
    return _from_numpy(np.asarray(to_host(column)))


def _type_name(column: Any) -> str:
    dtype = column.type if hasattr(column, "to_pylist") else getattr(column, "dtype", "")
    return "" if isinstance(dtype, np.dtype) else str(dtype).lower()


def _from_numpy(array: Array, zoned: bool = False) -> Cells:
    if array.ndim != 1 or array.dtype.kind in "cV":
        raise TypeError(f"{array[0]!r:.60} is not a number, a date or a label")
    if np.ma.isMaskedArray(array):
        return _code(
            [None if masked else cell for cell, masked in zip(array.data, np.ma.getmaskarray(array))]
        )
    return Typed(array, zoned) if array.dtype.kind in "biufmM" else _code(array.tolist())


def _from_pandas(series: Any) -> Cells:
    dtype = series.dtype
    if isinstance(dtype, np.dtype):
        return _from_numpy(series.to_numpy())
    if getattr(dtype, "tz", None) is not None:
        return Typed(series.to_numpy(dtype.base), zoned=True)
    if dtype.kind == "f":
        return Typed(series.to_numpy(np.float64, na_value=np.nan))
    # to_numpy would turn large whole numbers into floats wherever the column has a blank.
    try:
        codes, distinct = getattr(series, "array", series).factorize()
    except NotImplementedError as error:
        raise TypeError(f"its dtype {dtype} is not for numbers, dates or labels") from error
    values = _plain_values(distinct.tolist())
    if (codes < 0).any():
        return Coded([*values, None], np.where(codes < 0, len(values), codes))
    return Coded(values, codes)


def _from_polars_or_arrow(column: Any) -> Cells:
    name, is_arrow = _type_name(column), hasattr(column, "to_pylist")
    blanks = column.null_count if is_arrow else column.null_count()
    is_whole = name.startswith(("int", "uint"))
    if is_categorical(column) or (is_whole and (blanks or "128" in name)):
        return _code(column.to_pylist() if is_arrow else column.to_list())
    zone = getattr(column.type, "tz", None) if is_arrow else getattr(column.dtype, "time_zone", None)
    array = column.to_numpy(zero_copy_only=False) if is_arrow else column.to_numpy()
    return _from_numpy(array, zone is not None)


def _plain_values(values: list[Any]) -> list[Any]:
    return values if set(map(type, values)) <= _PLAIN_TYPES else [plain(value) for value in values]


def _code(cells: Any) -> Coded:
    types = set(map(type, cells))
    if not types <= _PLAIN_TYPES:
        cells = [plain(cell) for cell in cells]
    # A dict takes True for 1, which would make a row's label depend on the rows before it.
    keys = [(type(cell), cell) for cell in cells] if types & {bool, np.bool_} else cells
    distinct = dict(zip(keys, cells))
    positions = dict(zip(distinct, range(len(distinct))))
    codes = np.fromiter(map(positions.__getitem__, keys), np.intp, len(keys))
    return Coded(list(distinct.values()), codes)
