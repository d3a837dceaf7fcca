"""Columns of a model saved in format version 1, which keep the rules that they were fitted under."""

from __future__ import annotations

import contextlib
import datetime as dt
import math
import re
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np

from gpunn.program.parameters import Array

_NO_VALUE = {"na", "n/a", "#n/a", "nan", "nat", "null", "none", "<na>", "?", "-", "."}
_TRUTH = {"true": 1.0, "false": 0.0}
_NUMBER = re.compile(r"[+-]?((\d++(\.\d*+)?|\.\d++)(e[+-]?\d++)?|inf|infinity)", re.IGNORECASE)
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")


Findings = dict[str, list[Any]]


@dataclass(frozen=True)
class _NumberReader:
    kind: str
    ignores: list[str]  # has "word" if words stood among the values at fit

    def read(self, column: Any, findings: Findings) -> Array:
        cells = _as_array(column)
        if cells.dtype.kind in ("M" if self.kind == "date" else "biufm"):
            if cells.dtype.kind in "Mm":
                return (cells - np.zeros((), cells.dtype)) / np.timedelta64(1, "s")
            return cells.astype(np.float64)
        values, codes = _distinct(cells)
        return np.array([self.read_cell(value, findings) for value in values])[codes]

    def read_cell(self, cell: Any, findings: Findings) -> float:
        value = _plain(cell)
        kind, number = _parse(value)
        if kind not in (self.kind, "missing"):
            findings.setdefault("word", [value])
        return number if kind == self.kind else math.nan


@dataclass(frozen=True)
class _CategoryReader:
    categories: list[str | None]

    def read(self, column: Any, findings: Findings) -> Array:
        values, codes = _distinct(_as_array(column))
        return np.array([self.read_cell(value, findings) for value in values])[codes]

    def read_cell(self, cell: Any, findings: Findings) -> int:
        value = _plain(cell)
        is_whole = isinstance(value, float) and value.is_integer()
        category = None if value is None else str(int(value) if is_whole else value)
        if category in self._codes or isinstance(value, str | None):
            return self._codes.get(category, len(self.categories))
        # read_csv makes 7 of "007" and True of "true", in a file that has no other kind of category.
        kind, number = _parse(value)
        return (
            self._by_value.get((kind, number), len(self.categories))
            if abs(number) < 2**53
            else len(self.categories)
        )

    @cached_property
    def _codes(self) -> dict[str | None, int]:
        return {category: code for code, category in enumerate(self.categories)}

    @cached_property
    def _by_value(self) -> dict[tuple[str, float], int]:
        return {_parse(category): code for category, code in reversed(self._codes.items())}


VERSION_1_READERS: dict[str, Any] = {
    "number": _NumberReader,
    "date": _NumberReader,
    "category": _CategoryReader,
}


def _as_array(column: Any) -> Array:
    if isinstance(column, list | tuple):
        return np.fromiter(column, object, len(column))
    cells = column.to_numpy() if hasattr(column, "to_numpy") else np.asarray(column)
    if cells.ndim > 1 or cells.dtype.kind in "cV":
        raise TypeError(f"{cells[0]!r:.60} is not a number, a date or a category")
    return cells


def _distinct(cells: Array) -> tuple[Any, Array]:
    if cells.dtype.kind != "O":
        return np.unique(cells, return_inverse=True)
    seen: dict[Any, int] = {}
    codes = np.fromiter((seen.setdefault(cell, len(seen)) for cell in cells), np.intp, len(cells))
    return list(seen), codes


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic):
        kind = value.dtype.kind
        value = (value.astype(f"{kind}8[us]") if kind in "Mm" else value).item()
    if isinstance(value, str):
        return value.strip() or None
    hash(value)  # a list is no cell
    is_missing = value is None or type(value).__name__ == "NAType" or value != value
    return None if is_missing else value


def _parse(value: Any) -> tuple[str, float]:
    if isinstance(value, str):
        if _NUMBER.fullmatch(value):
            return "number", float(value)
        if _ISO_DATE.match(value):
            with contextlib.suppress(ValueError):
                return _parse(dt.datetime.fromisoformat(value))
        if value.lower() in _TRUTH:
            return "number", _TRUTH[value.lower()]
        return "missing" if value.lower() in _NO_VALUE else "word", math.nan
    if isinstance(value, float | Real | Decimal):
        return "number", float(value)
    if isinstance(value, dt.timedelta):
        return "number", value.total_seconds()
    if isinstance(value, dt.time):
        return "number", 3600 * value.hour + 60 * value.minute + value.second
    if isinstance(value, dt.datetime):
        return "date", (value if value.tzinfo else value.replace(tzinfo=dt.UTC)).timestamp()
    if isinstance(value, dt.date):
        return _parse(dt.datetime.combine(value, dt.time()))
    return "missing" if value is None else "word", math.nan
