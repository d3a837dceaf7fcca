"""Reading a column in the way that fit settled on. A cell's value never depends on another cell."""

from __future__ import annotations

import datetime as dt
import math
import re
import unicodedata
from dataclasses import dataclass, field
from decimal import Decimal
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from gpunn.layers.architecture import Array
from gpunn.tables.cells import Cells, Typed, plain, read_cells
from gpunn.tables.parsing import LONGEST, NO_VALUE, Reading, is_currency, parse, stated_convention

# What a reader met in one column, by topic, with a few of the cells.
Findings: TypeAlias = dict[str, list[Any]]

_COMMON_BLANKS = {None, "", "NA", "N/A", "NULL", "null", "?"}
_WHOLE = re.compile(r"([+-]?\d++)(?:\.0*+)?")


def record(findings: Findings, topic: str, cell: Any) -> None:
    examples = findings.setdefault(topic, [])
    if len(examples) < 3 and cell not in examples:
        examples.append(cell)


def plain_numbers(values: list[Any]) -> Array | None:
    """The values at once, if `float` reads them all. That is twenty times faster than `parse`."""
    if stated_convention("number") == ",":
        return None
    try:
        numbers = np.array([math.nan if value in _COMMON_BLANKS else float(value) for value in values])
    except (ValueError, TypeError):
        return None
    return None if "_" in "".join([value for value in values if type(value) is str]) else numbers


@dataclass(frozen=True)
class NumberReader:
    """Numbers, or dates as seconds since 1970 in UTC, with NaN for a blank."""

    kind: str
    convention: str = ""  # a key of `Reading.choices`; "either" for both decimal marks; "" if fit showed none
    unit: str = ""  # "fraction" for plain numbers up to 1, where 12% can only mean 0.12
    zoned: bool | None = None  # None if fit had dates with and without a time zone
    strays: list[str] = field(default_factory=list)  # words that stood among the values at fit

    def read(self, column: Any, findings: Findings) -> Array:
        return self.read_all(read_cells(column), findings)

    def read_all(self, cells: Cells, findings: Findings) -> Array:
        if isinstance(cells, Typed) and cells.kind == self.kind:
            numbers = cells.numbers()
            if self.zoned not in (None, cells.zoned) and not np.isnan(numbers).all():
                record(findings, "zone", None)
            return numbers
        coded = cells.coded()
        numbers = plain_numbers(coded.values) if self.kind == "number" and self.convention != "," else None
        if numbers is None:
            numbers = np.array([self.read_cell(value, findings) for value in coded.values])
        return numbers[coded.codes]

    def read_cell(self, cell: Any, findings: Findings) -> float:
        if type(cell) in (float, int, bool) and self.kind == "number":
            return float(cell)
        return self.choose(cell, parse(cell), findings)

    def choose(self, cell: Any, reading: Reading, findings: Findings) -> float:
        """The one of a cell's meanings that fits this column."""
        if reading.kind == "blank":
            return math.nan
        if reading.kind != self.kind or not self._takes(reading.unit):
            if str(cell).strip() not in self.strays:
                record(findings, "strays", plain(cell))
            return math.nan
        if self.zoned not in (None, reading.zoned):
            record(findings, "zone", None)
        value = self._by_convention(cell, reading, findings) if reading.choices else reading.value
        return value / 100 if reading.unit == "%" and self.unit == "fraction" else value

    def _takes(self, unit: str) -> bool:
        if unit in ("", self.unit):
            return True
        return self.unit in ("", "fraction") and (unit == "%" or is_currency(unit))

    def _by_convention(self, cell: Any, reading: Reading, findings: Findings) -> float:
        choices, stated = reading.choices or {}, stated_convention(self.kind)
        if stated in choices:
            return choices[stated]
        if stated and self.kind == "date":
            record(findings, "strays", cell)
            return math.nan
        if self.kind == "number":
            if self.convention == "either":
                return min(choices.values(), key=abs)
            if len(choices) == 2:
                record(findings, "two marks", cell)
            elif (self.convention or ".") not in choices:
                record(findings, "other mark", cell)
                return reading.value
        if self.convention in choices:
            return choices[self.convention]
        if self.convention:  # 02/13/2024 where the day came first: its neighbours would be misread
            if str(cell).strip() not in self.strays:
                record(findings, "other order", cell)
            return math.nan
        if math.isnan(reading.value):
            record(findings, "ambiguous", cell)
        return reading.value


def label_of(cell: Any) -> str | None:
    """The text that stands for a value in any dtype. Case and outer spaces are kept; None is the blank."""
    value = plain(cell)
    if isinstance(value, str):
        if value.isspace() or not value:
            return None
        if value.endswith(".0") and _WHOLE.fullmatch(value):  # one blank turns whole numbers into floats
            return value[:-2]
        if len(value) <= 5 and value.lower() in ("true", "false"):
            return value.lower()
        return unicodedata.normalize("NFC", value)
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float | Decimal):
        return _number_label(value)
    if isinstance(value, dt.datetime):
        if value.tzinfo is not None:
            return str(value.astimezone(dt.UTC))
        return str(value).removesuffix(" 00:00:00")
    return None if value is None else str(value)


def _number_label(number: float | Decimal) -> str:
    if math.isfinite(number) and number == int(number):
        return str(int(number))
    single = _as_float32(float(number))
    return str(single if float(single) == number else float(number))


def _as_float32(number: float) -> np.float32:
    return np.float32(number if abs(number) < 1e38 else math.copysign(math.inf, number))


def meaning_of(label: str) -> Any:
    """What other spellings of a label share with it."""
    text = label.strip()
    if len(text) <= LONGEST and (whole := _WHOLE.fullmatch(text)):
        return "number", int(whole[1])  # exactly, since a float would merge long codes
    reading = parse(text)
    if reading.kind == "blank":
        return None
    if math.isfinite(reading.value) and not reading.unit:
        is_exact = reading.kind == "date" or float(reading.value).is_integer() or abs(reading.value) >= 1e38
        return reading.kind, reading.value if is_exact else float(_as_float32(reading.value))
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


@dataclass(frozen=True)
class LabelReader:
    """Positions in `labels`. The two after them stand for a new label, and for a blank if it is not there."""

    labels: list[str | None]  # the commonest first

    def read(self, column: Any, findings: Findings) -> Array:
        coded = read_cells(column).coded()
        return np.array([self.read_cell(value, findings) for value in coded.values], np.int32)[coded.codes]

    def read_cell(self, cell: Any, findings: Findings) -> int:
        exact = self._exact
        if type(cell) is str and cell in exact:
            return exact[cell]
        label = label_of(cell)
        if label in exact:
            return exact[label]
        if label is None:  # read_csv makes a blank of the label "NA" or "None"
            return self._alike.get(None, len(self.labels) + 1)
        if label.strip() in self._stripped:
            return self._stripped[label.strip()]
        if label.strip().lower() in NO_VALUE:
            return self._alike.get(label.strip().lower(), self.read_cell(None, findings))
        return self._alike.get(meaning_of(label), len(self.labels))

    @cached_property
    def _exact(self) -> dict[str | None, int]:
        return {label: code for code, label in enumerate(self.labels)}

    @cached_property
    def _stripped(self) -> dict[str, int]:
        return {label.strip(): code for label, code in reversed(self._exact.items()) if label}

    @cached_property
    def _alike(self) -> dict[Any, int]:
        """Where several labels mean the same, the commonest stands for them."""
        alike = {}
        for label, code in reversed(self._exact.items()):
            if label is not None:
                alike[meaning_of(label)] = code
                if label.strip().lower() in NO_VALUE:
                    alike[label.strip().lower()] = code
        return alike
