"""A table as people hold it: its columns, and whether each has numbers, dates or categories."""

from __future__ import annotations

import contextlib
import datetime as dt
import math
import re
from collections import Counter
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np
from sklearn.utils import check_array

from gpunn.data.arrays import to_host
from gpunn.layers.architecture import Array

_FEW_VALUES = 16  # so few that categories lose nothing, as in 2, 3, 4, "5 or more"
_NO_VALUE = {"na", "n/a", "#n/a", "nan", "nat", "null", "none", "<na>", "?", "-", "."}
_TRUTH = {"true": 1.0, "false": 0.0}
_NUMBER = re.compile(r"[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity)", re.IGNORECASE)
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
# Text that has several readings, or none that is certain; and the way out.
_UNSURE = {
    "date": (
        "dates or times",
        re.compile(
            rf"\d{{1,4}}([-/.])\d\d?\1\d{{1,4}}\b.*|\d\d?:\d\d.*|\d{{4}}[-/]\d\d|\d\d?[-/]\d{{4}}"
            rf"|(\w+, )?(\d\d?\w{{0,2}}\W{{1,2}})?{_MONTH}\W{{1,2}}\d.*",
            re.IGNORECASE,
        ),
        "Parse it, as with pandas.to_datetime(column, format=...)",
    ),
    "number": (
        "numbers",
        re.compile(
            r"0\d+|(?![+-]?\d*\.?\d*$)[-+−($€£¥\s]*\d[\d.,'’\s]*(\)|-|[%$€£¥]|(?!st|nd|rd|th)[^\W\d]{1,3})?"
        ),
        "Convert it, as with read_csv(thousands=..., decimal=...) or pandas.to_numeric",
    ),
}


class Table:
    """A pandas or Polars frame, whose columns have `names`, or a 2-D array."""

    def __init__(self, X: Any) -> None:
        self.names: list[Any] | None = None
        if hasattr(type(X), "columns"):
            if not hasattr(X, "to_numpy"):
                raise TypeError(f"X is a {type(X).__name__}. Give a pandas or Polars DataFrame, or an array.")
            self.names = list(X.columns)
            if repeated := [name for name, count in Counter(self.names).items() if count > 1]:
                raise ValueError(f"X has several columns named {repeated[0]!r}. Give each a name of its own.")
            if 0 in X.shape:
                raise ValueError(f"X has shape {X.shape}. Give at least one row and one column.")
        else:
            if np.ma.is_masked(X):
                X = np.where(X.mask, np.array(None), X.data)
            # NumPy would turn a list's numbers into text, if text stood beside them.
            X = np.array(X, object) if isinstance(X, list | tuple) else to_host(X)
            X = check_array(X, dtype=None, ensure_all_finite=False, input_name="X")
        self._cells = getattr(X, "iloc", X)
        self.rows, self.width = X.shape

    def column(self, position: int, rows: slice = slice(None)) -> Array:
        cells = self._cells[rows, position]
        return cells if self.names is None else cells.to_numpy()

    def is_categorical(self, position: int) -> bool:
        return str(self._cells[:1, position].dtype).lower().startswith(("categor", "enum", "dictionary"))


def distinct(cells: Array) -> tuple[list[Any], Array]:
    """The different values, with None for a blank, and which of them each cell has."""
    if cells.ndim > 1 or cells.dtype.kind in "cV":
        raise TypeError("a cell is not one value")
    if cells.dtype.kind == "O":
        seen: dict[Any, int] = {}
        codes = np.fromiter((seen.setdefault(cell, len(seen)) for cell in cells), np.intp, len(cells))
        return [_plain(value) for value in seen], codes
    values, codes = np.unique(cells, return_inverse=True)
    return [_plain(value) for value in values], codes


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic):
        kind = value.dtype.kind
        value = (value.astype(f"{kind}8[us]") if kind in "Mm" else value).item()
    if isinstance(value, str):
        return value.strip() or None
    blank = value is None or type(value).__name__ == "NAType" or value != value
    return None if blank else value


def parse(value: Any) -> tuple[str, float]:
    """A distinct value as a "number", a "date" in seconds since 1970 UTC, a "blank" or a "word"."""
    if isinstance(value, str):
        if _NUMBER.fullmatch(value):
            return "number", float(value)
        if _ISO_DATE.match(value):
            with contextlib.suppress(ValueError):
                return parse(dt.datetime.fromisoformat(value))
        if value.lower() in _TRUTH:
            return "number", _TRUTH[value.lower()]
        return "blank" if value.lower() in _NO_VALUE else "word", math.nan
    if isinstance(value, Real | Decimal):
        return "number", float(value)
    if isinstance(value, dt.timedelta):
        return "number", value.total_seconds()
    if isinstance(value, dt.time):
        return "number", 3600 * value.hour + 60 * value.minute + value.second
    if isinstance(value, dt.datetime):
        return "date", (value if value.tzinfo else value.replace(tzinfo=dt.UTC)).timestamp()
    if isinstance(value, dt.date):
        return parse(dt.datetime.combine(value, dt.time()))
    return "blank" if value is None else "word", math.nan


def _kind_of_dtype(cells: Array) -> str | None:
    return "date" if cells.dtype.kind == "M" else "number" if cells.dtype.kind in "biufm" else None


def as_numbers(cells: Array, kind: str) -> tuple[Array, list[Any]]:
    """float64 with NaN for a blank; and the values that are not of this kind, which are NaN too."""
    if _kind_of_dtype(cells) == kind and cells.ndim == 1:
        if cells.dtype.kind in "Mm":
            return (cells - np.zeros((), cells.dtype)) / np.timedelta64(1, "s"), []
        return cells.astype(np.float64), []
    values, codes = distinct(cells)
    parsed = [parse(value) for value in values]
    strays = [value for value, (found, _) in zip(values, parsed) if found not in (kind, "blank")]
    return np.array([number if found == kind else math.nan for found, number in parsed])[codes], strays


def kind_of(cells: Array) -> tuple[str, str]:
    """One of "number", "date" and "category"; and what the user should hear of that reading, if anything."""
    if kind := _kind_of_dtype(cells):
        return kind, ""
    found = {value: parse(value)[0] for value in distinct(cells)[0]}
    found = {value: kind for value, kind in found.items() if kind != "blank"}
    counts = Counter(found.values())
    for meant, (what, pattern, way_out) in _UNSURE.items():
        texts = [value for value in found if isinstance(value, str) and found[value] != "date"]
        unsure = [text for text in texts if pattern.fullmatch(text)]
        alike = counts[meant] + sum(found[text] != meant for text in unsure)
        if 2 * alike > len(found) and 100 * len(unsure) >= alike:  # fewer than that are strays
            return "category", (
                f"seems to hold {what} as text, such as {unsure[0]!r}, which are not read as {what}. "
                f"{way_out}; if they are labels, give it a categorical dtype"
            )
    kind = "date" if counts["date"] > counts["number"] else "number"
    strays = [value for value in found if found[value] != kind]
    if 2 * len(strays) >= len(found) or (strays and len(found) <= _FEW_VALUES):
        return "category", ""
    if strays:
        return kind, (
            f"holds {kind}s and also {strays[:3]}, which count as blanks. "
            "Mend those; if all are labels, give it a categorical dtype"
        )
    texts = [value for value in found if isinstance(value, str) and value.lower() not in _TRUTH]
    if texts and kind == "number":
        return kind, (
            f"holds numbers stored as text, such as {texts[0]!r}, and is read as numbers. "
            "Convert it; if they are labels, give it a categorical dtype"
        )
    return kind, ""
