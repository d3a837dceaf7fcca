"""Reading a column in the way that fit settled on. A cell's value never depends on another cell."""

from __future__ import annotations

import datetime as dt
import math
import re
import unicodedata
from dataclasses import dataclass, field
from decimal import Decimal
from functools import cached_property
from typing import Any, ClassVar, TypeAlias

import numpy as np

from gpunn.columns.cells import Cells, Typed, plain, read_cells
from gpunn.columns.parsing import (
    LONGEST,
    MISSING_WORDS,
    POSIX_FIRST_YEAR,
    Reading,
    as_first_of_month,
    is_currency,
    parse,
    stated_convention,
)
from gpunn.columns.time_zones import offset_at, offsets_at, time_zone
from gpunn.program.parameters import Array

# The problems that a reader met in one column, each with a few of the cells. drift.py judges them.
Findings: TypeAlias = dict[str, list[Any]]

THOUSANDS_POINT = re.compile(r"\s*+[+-]?[1-9]\d{0,2}\.\d{3}\s*+")  # 1.250, which `float` reads as 1.25
_COMMON_MISSING = {None, "", "NA", "N/A", "NULL", "null", "?"}
_WHOLE = re.compile(r"([+-]?\d++)(?:\.0*+)?")
_HOUR = 3600


def _record(findings: Findings, problem: str, cell: Any) -> float:
    examples = findings.setdefault(problem, [])
    if len(examples) < 3 and cell not in examples:
        examples.append(cell)
    return math.nan


def plain_numbers(values: list[Any]) -> Array | None:
    """The values as an array, if `float` reads them all. That is twenty times faster than `parse`."""
    if stated_convention("number") == ",":
        return None
    try:
        numbers = np.array([math.nan if value in _COMMON_MISSING else float(value) for value in values])
    except (ValueError, TypeError):
        return None
    return None if "_" in "".join([value for value in values if type(value) is str]) else numbers


@dataclass(frozen=True)
class NumberReader:
    """Gives numbers, with NaN for a missing value. Durations and times of day are in seconds."""

    kind: ClassVar[str] = "number"
    # The decimal mark, or "" if fit showed none. After plain numbers, their size tells what 1,234 means:
    # "either" takes any mark for the decimal mark, and "thousands" takes a comma for a thousands separator.
    convention: str = ""
    unit: str = ""  # "fraction" for plain numbers up to 1, where 12% can only mean 0.12
    clock: str = ""  # what 59:59 starts with: "hours", "minutes" or "unknown"; "" if fit had no such cell
    largest: float = 0.0  # about the largest magnitude at fit, or 0 if that is not known
    ignores: list[str] = field(default_factory=list)  # problems that fit met too, and took for missing values

    def read(self, column: Any, findings: Findings) -> Array:
        cells = read_cells(column)
        if isinstance(cells, Typed) and cells.kind == "number":
            return cells.numbers()
        coded = cells.coded()
        numbers = None if self._needs_parsing(coded.values) else plain_numbers(coded.values)
        if numbers is None:
            numbers = np.array([self.read_cell(value, findings) for value in coded.values])
        return numbers[coded.codes]

    def _needs_parsing(self, values: list[Any]) -> bool:
        if self.convention == "thousands":
            return any(
                type(text) is str and "." in text and THOUSANDS_POINT.fullmatch(text) for text in values
            )
        return self.convention == ","

    def read_cell(self, cell: Any, findings: Findings) -> float:
        return float(cell) if type(cell) in (float, int, bool) else self.choose(cell, parse(cell), findings)

    def choose(self, cell: Any, reading: Reading, findings: Findings) -> float:
        """Of the cell's possible meanings, the one that fits this column."""
        if reading.kind != "number":
            return math.nan if reading.kind == "missing" else _record(findings, "word", plain(cell))
        if not self._takes(reading.unit):
            return _record(findings, "other unit", cell)
        if reading.clock_fields:
            return self._by_clock(cell, reading, findings)
        value = self._by_decimal_mark(cell, reading, findings) if reading.choices else reading.value
        return value / 100 if reading.unit == "%" and self.unit == "fraction" else value

    def _takes(self, unit: str) -> bool:
        if unit in ("", self.unit):
            return True
        return self.unit in ("", "fraction") and (unit == "%" or is_currency(unit))

    def _by_clock(self, cell: Any, reading: Reading, findings: Findings) -> float:
        if reading.clock_fields == 3:
            return _record(findings, "ambiguous clock", cell) if self.clock == "unknown" else reading.value
        if not self.clock and abs(reading.value) > 2 * self.largest > 0:
            return _record(findings, "ambiguous clock", cell)
        return reading.value / 60 if self.clock == "minutes" else reading.value

    def _by_decimal_mark(self, cell: Any, reading: Reading, findings: Findings) -> float:
        choices, mark = reading.choices or {}, "," if self.convention == "," else "."
        if (stated := stated_convention("number")) in choices:
            return choices[stated]
        if self.convention == "either":
            return min(choices.values(), key=abs)
        if len(choices) == 1:
            if mark not in choices:
                _record(findings, "other mark", cell)
            return reading.value
        _record(findings, "two marks", cell)
        may_be_thousands = abs(choices["."]) < abs(choices[","]) <= 2 * self.largest
        if (self.convention == "thousands" and may_be_thousands) or (
            not self.convention and math.isnan(reading.value)
        ):
            return _record(findings, "ambiguous number", cell)
        return choices[mark]


@dataclass(frozen=True)
class DateReader:
    """Gives seconds since 1970 on the local clock, with NaN for a missing value."""

    kind: ClassVar[str] = "date"
    convention: str = ""  # "dmy", "mdy" or "ymd", or "" if fit showed no order
    first_year: int = POSIX_FIRST_YEAR  # of the hundred years that a two-digit year can mean
    zoned: bool | None = None  # whether the dates at fit had a time zone; None if only some had
    zone: str = ""  # the name of that zone, to which other zones are converted
    offsets: list[float] = field(default_factory=list)  # from UTC, where it has no name; the commonest first
    ignores: list[str] = field(default_factory=list)  # problems that fit met too, and took for missing values
    short_months: bool = False  # whether Feb-21 is a month and its year

    def read(self, column: Any, findings: Findings) -> Array:
        return self.read_all(read_cells(column), findings)

    def read_all(self, cells: Cells, findings: Findings) -> Array:
        if not isinstance(cells, Typed) or cells.kind != "date":
            coded = cells.coded()
            return np.array([self.read_cell(value, findings) for value in coded.values])[coded.codes]
        seconds = cells.numbers()
        if not (known := ~np.isnan(seconds)).any():
            return seconds
        self._check_zone(cells.zone is not None, findings)
        if cells.zone and self.zone:
            seconds += offsets_at(seconds, time_zone(self.zone))
        elif cells.zone:
            own, which = np.unique(offsets_at(seconds[known], cells.zone), return_inverse=True)
            seconds[known] += np.array([self._local_offset(offset, findings) for offset in own])[which]
        return seconds

    def read_cell(self, cell: Any, findings: Findings) -> float:
        spelled = as_first_of_month(plain(cell)) if self.short_months else cell
        return self.choose(cell, parse(spelled, self.first_year), findings)

    def choose(self, cell: Any, reading: Reading, findings: Findings) -> float:
        """Of the cell's possible meanings, the one that fits this column."""
        if reading.kind != "date":
            return math.nan if reading.kind == "missing" else _record(findings, "word", plain(cell))
        self._check_zone(reading.offset is not None, findings)
        seconds = self._by_order(cell, reading, findings) if reading.choices else reading.value
        if reading.offset is None or math.isnan(seconds):
            return seconds
        if self.zone:
            return seconds + offset_at(seconds, time_zone(self.zone))
        return seconds + self._local_offset(reading.offset, findings)

    def _by_order(self, cell: Any, reading: Reading, findings: Findings) -> float:
        choices = reading.choices or {}
        if order := stated_convention("date") or self.convention:
            # Where the day comes first, 02/13/2024 is a sign that other cells are being misread.
            return choices[order] if order in choices else _record(findings, "other order", cell)
        return _record(findings, "ambiguous date", cell) if math.isnan(reading.value) else reading.value

    def _check_zone(self, has_zone: bool, findings: Findings) -> None:
        if self.zoned not in (None, has_zone):
            _record(findings, "gained zone" if has_zone else "lost zone", None)

    def _local_offset(self, offset: float, findings: Findings) -> float:
        """A time keeps its own offset, unless it seems to have been converted from the place of fit."""
        seen = self.offsets
        if not seen or offset in seen:
            return offset
        if len(seen) == 1:
            is_summer_time = offset != 0 and abs(offset - seen[0]) == _HOUR
            return offset if is_summer_time else seen[0]
        if offset != 0 and max(seen) - min(seen) > _HOUR:  # fit saw several places, and this is another
            return offset
        _record(findings, "other zone", None)
        return seen[0]


def category_of(cell: Any) -> str | None:
    """The text that stands for a value in any dtype. It keeps case and outer spaces. None is missing."""
    value = plain(cell)
    if isinstance(value, str):
        if value.isspace() or not value:
            return None
        if value.endswith(".0") and _WHOLE.fullmatch(value):  # a missing value makes integers floats
            return value[:-2]
        if len(value) <= 5 and value.lower() in ("true", "false"):
            return value.lower()
        return unicodedata.normalize("NFC", value)
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float | Decimal):
        return _number_category(value)
    if isinstance(value, dt.datetime):
        if value.tzinfo is not None:
            return str(value.astimezone(dt.UTC))
        return str(value).removesuffix(" 00:00:00")
    return None if value is None else str(value)


def _number_category(number: float | Decimal) -> str:
    if math.isfinite(number) and number == int(number):
        return str(int(number))
    single = _as_float32(float(number))
    return str(single if float(single) == number else float(number))


def _as_float32(number: float) -> np.float32:
    return np.float32(number if abs(number) < 1e38 else math.copysign(math.inf, number))


def meaning_of(category: str) -> Any:
    """A key that all spellings of a category share."""
    text = category.strip()
    if len(text) <= LONGEST and (whole := _WHOLE.fullmatch(text)):
        return "number", int(whole[1])  # exactly, since a float would merge long codes
    reading = parse(text)
    if reading.kind == "missing":
        return None
    if math.isfinite(reading.value) and not reading.unit:
        is_exact = reading.kind == "date" or float(reading.value).is_integer() or abs(reading.value) >= 1e38
        return reading.kind, reading.value if is_exact else float(_as_float32(reading.value))
    return folded(text)


def folded(text: str) -> str:
    """Text without its letter case and extra spaces."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


@dataclass(frozen=True)
class CategoryReader:
    """Gives positions in `categories`.

    The next position stands for a new category. The one after that is for a missing value, if fit had none.
    """

    categories: list[str | None]  # the commonest first

    def read(self, column: Any, findings: Findings) -> Array:
        coded = read_cells(column).coded()
        return np.array([self.read_cell(value, findings) for value in coded.values], np.int32)[coded.codes]

    def read_cell(self, cell: Any, findings: Findings) -> int:
        exact = self._exact
        if type(cell) is str and cell in exact:
            return exact[cell]
        category = category_of(cell)
        if category in exact:
            return exact[category]
        if category is None:  # read_csv turns the category "NA" or "None" into a missing value
            return self._by_meaning.get(None, len(self.categories) + 1)
        if category.strip() in self._stripped:
            return self._stripped[category.strip()]
        return self.read_meaning(category)

    def read_meaning(self, text: str) -> int:
        """The position for text that is spelled like none of the categories."""
        if (word := text.strip().lower()) in MISSING_WORDS:
            return self._by_meaning.get(word, self.read_cell(None, {}))
        return self._by_meaning.get(meaning_of(text), len(self.categories))

    @cached_property
    def _exact(self) -> dict[str | None, int]:
        return {category: code for code, category in enumerate(self.categories)}

    @cached_property
    def _stripped(self) -> dict[str, int]:
        return {category.strip(): code for category, code in reversed(self._exact.items()) if category}

    @cached_property
    def _by_meaning(self) -> dict[Any, int]:
        """Where several categories mean the same, the commonest stands for them."""
        codes = {}
        for category, code in reversed(self._exact.items()):
            if category is not None:
                codes[meaning_of(category)] = code
                if category.strip().lower() in MISSING_WORDS:
                    codes[category.strip().lower()] = code
        return codes
