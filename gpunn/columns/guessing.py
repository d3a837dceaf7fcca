"""Inferring from all of a column's values whether it holds numbers or dates, and how they are spelled."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from gpunn.columns.cells import Cells, Coded, Typed
from gpunn.columns.errors import WAY_OUT
from gpunn.columns.parsing import (
    LONGEST,
    POSIX_FIRST_YEAR,
    Reading,
    as_first_of_month,
    is_currency,
    parse,
    stated_convention,
)
from gpunn.columns.readers import THOUSANDS_POINT, DateReader, Findings, NumberReader, plain_numbers
from gpunn.columns.time_zones import name_of, offsets_at
from gpunn.program.parameters import Array

_FEW_VALUES = 16  # so few lose nothing as categories, as in 2, 3, 4, "5 or more"
_SAMPLED_VALUES = 200
_MAY_MEAN_ZERO = ("none", "-")
_POINT_CURRENCIES = ("$", "£", "¥", "₹")  # after these, 1,234 is never a price with three decimals
_LATEST_MIDDLE_YEAR = 2040  # two-digit years are put in the century that centres them no later
_HOUR = 3600
_PADDED = re.compile(r"\s*+0\d++\s*+")
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_RESEMBLES = {
    "date": re.compile(
        rf"\d{{1,4}}([-/.])\d\d?\1\d{{1,4}}\b.*|\d\d?:\d\d.*|\d{{4}}[-/]\d\d|\d\d?[-/]\d{{4}}"
        rf"|(0[1-9]|1[0-2])/\d\d|(\w+, )?(\d\d?\w{{0,2}}\W{{1,2}})?{_MONTH}\W{{1,2}}\d.*",
        re.IGNORECASE,
    ),
    "number": re.compile(r"[-+−($€£¥\s]*+\d[\d.,'’\s]*+(\)|-|[%$€£¥]|(?!st|nd|rd|th)[^\W\d]{1,3})?"),
}
_CONVENTIONS = (".", ",", "dmy", "mdy", "ymd")

Parsed = list[tuple[Any, Reading]]


class Ambiguity(NamedTuple):
    kind: str  # a key of WAY_OUT
    cell: Any  # one that has two readings
    only_scale: bool = False  # the other reading multiplies every value alike, so the inputs are the same


@dataclass(frozen=True)
class Guess:
    reader: NumberReader | DateReader | None = None  # None for categories or text
    numbers: Array = None  # one a row
    note: str = ""  # for a warning
    ambiguity: Ambiguity | None = None
    shows: str = ""  # the decimal mark or the order of dates, if the column's own text settles it


def guess(cells: Cells, hints: frozenset[str] = frozenset()) -> Guess:
    """`hints` are the conventions that the table's other columns show. They decide between two readings."""
    if isinstance(cells, Typed):
        return _typed_dates(cells) if cells.kind == "date" else _plain(cells.numbers())
    texts = [value for value in cells.values if isinstance(value, str)]
    padded = [text for text in texts if text[:1] in "0 " and _PADDED.fullmatch(text)]
    if not padded and (numbers := unambiguous_numbers(cells.values)) is not None:
        return _plain(numbers[cells.codes], "." if any("." in text for text in texts) else "")
    sample = cells.values[:: max(1, len(cells.values) // _SAMPLED_VALUES)]
    if len(sample) > _FEW_VALUES and 4 * sum(map(_may_be_number_or_date, sample)) < len(sample):
        return Guess()
    months = list(map(as_first_of_month, cells.values))
    if not _end_in_years([month for month, value in zip(months, cells.values) if month is not value]):
        return _from_readings(cells, padded, hints)
    found = _from_readings(replace(cells, values=months), padded, hints)
    if isinstance(found.reader, DateReader):
        return replace(found, reader=replace(found.reader, short_months=True))
    return found


def _end_in_years(months: list[str]) -> bool:
    """Whether the 21 of Feb-21 is a year: some such number is no day, or the months follow without a gap."""
    if not months:
        return False
    seconds = np.array([parse(month).value for month in months])
    gaps = np.diff(np.unique(seconds.astype("M8[s]").astype("M8[M]"))).astype(np.int64)
    is_run = len(gaps) > 1 and set(gaps) in ({1}, {3})
    return is_run or not all(1 <= int(month[-2:]) <= 31 for month in months)


def unambiguous_numbers(values: list[Any]) -> Array | None:
    """As `plain_numbers`, but None if every point in the text could be a thousands separator."""
    with_point = [value for value in values if isinstance(value, str) and "." in value]
    return None if with_point and all(map(THOUSANDS_POINT.fullmatch, with_point)) else plain_numbers(values)


def _plain(numbers: Array, shows: str = "") -> Guess:
    return Guess(_plain_reader(numbers, shows), numbers, shows=shows)


def _plain_reader(numbers: Array, mark: str = "") -> NumberReader:
    """The size of plain numbers tells what 1,234 or 12% would mean among them."""
    sizes = np.abs(numbers[np.isfinite(numbers)])
    if sizes.max(initial=0) < 100:
        mark = "either"
    elif not mark and (sizes.min() >= 1000 or (sizes == np.floor(sizes)).all()):
        mark = "thousands"
    return NumberReader(mark, "fraction" if sizes.max(initial=0) <= 1 else "", largest=_largest(sizes))


def _largest(numbers: Array) -> float:
    """Rounded, since the model stores it."""
    return float(f"{np.abs(numbers[np.isfinite(numbers)]).max(initial=0):.2g}")


def _typed_dates(cells: Typed) -> Guess:
    seconds = cells.numbers()
    known = seconds[~np.isnan(seconds)]
    reader = DateReader(first_year=_first_year_around(known), zoned=cells.zone is not None)
    if cells.zone and len(known):
        name = name_of(cells.zone)
        reader = _with_zone(reader, {name}, [] if name else offsets_at(known, cells.zone).tolist())
    return Guess(reader, reader.read_all(cells, {}))


def _with_zone(reader: DateReader, names: set[str], offsets: list[float]) -> DateReader:
    if len(names) == 1 and "" not in names:
        return replace(reader, zone=min(names))
    if set(offsets) == {0}:
        return replace(reader, zone="UTC")
    return replace(reader, offsets=[float(offset) for offset, _ in Counter(offsets).most_common()])


def _resembles(value: Any, kind: str) -> bool:
    return (
        isinstance(value, str) and len(value) <= LONGEST and bool(_RESEMBLES[kind].fullmatch(value.strip()))
    )


def _may_be_number_or_date(value: Any) -> bool:
    return parse(value).kind != "word" or _resembles(value, "date") or _resembles(value, "number")


def _from_readings(cells: Coded, padded: list[str], hints: frozenset[str]) -> Guess:
    parsed = [(value, parse(value)) for value in cells.values]
    present = _present(parsed)
    kinds = Counter(reading.kind for _, reading in present)
    kind = "date" if kinds["date"] > kinds["number"] else "number"
    alike = [(value, reading) for value, reading in present if reading.kind == kind]
    unit = _unit([reading.unit for _, reading in alike])
    convention, ambiguity = _convention(kind, alike, unit, hints)
    fitting = [(value, reading) for value, reading in alike if _fits(reading, convention, unit)]
    understood = {id(reading) for _, reading in fitting}
    invalid = [value for value, reading in present if id(reading) not in understood]

    if kind == "number" and 100 * len(padded) >= len(fitting) > len(invalid):
        return Guess(note=_unread(padded[0], "number", "may be codes, since they start with 0"))
    for meant in ("date", "number"):
        unsure = [value for value in invalid if _resembles(value, meant)]
        similar = len(unsure) + (len(fitting) if meant == kind else 0)
        if 2 * similar > len(present) and 100 * len(unsure) >= similar:  # fewer are typing errors
            return Guess(note=_unread(unsure[0], meant, "fit no single format"))
    if 2 * len(invalid) >= len(present) or (invalid and len(present) <= _FEW_VALUES):
        return Guess()

    shows = "" if ambiguity else convention
    reader: NumberReader | DateReader
    if kind == "date":
        reader, second = _date_reader(fitting, convention)
        if reader.first_year != POSIX_FIRST_YEAR:
            parsed = [(v, parse(v, reader.first_year) if r.has_short_year else r) for v, r in parsed]
    else:
        clock, second = _clock(fitting)
        reader = NumberReader(convention, unit, clock)
    findings: Findings = {}
    numbers = np.array([reader.choose(value, reading, findings) for value, reading in parsed])
    if isinstance(reader, NumberReader):
        is_plain = not (convention or unit or reader.clock)
        reader = _plain_reader(numbers) if is_plain else replace(reader, largest=_largest(numbers))
    note = ""
    if invalid:
        reader = replace(reader, ignores=sorted({"word"} | (findings.keys() & {"other unit", "other order"})))
        note = (
            f"holds {kind}s and also {[str(word).strip()[:LONGEST] for word in invalid[:3]]}, which count as "
            "missing values. Correct those, or declare the column categorical"
        )
    return Guess(reader, numbers[cells.codes], note, ambiguity or second, shows)


def _present(parsed: Parsed) -> Parsed:
    """Beside another kind of missing value, "None" or "-" may well mean zero, so it counts as a word."""
    missing = [value for value, reading in parsed if reading.kind == "missing"]
    words = [value for value in missing if value and value.strip().lower() in _MAY_MEAN_ZERO]
    present = [(value, reading) for value, reading in parsed if reading.kind != "missing"]
    return present + [(word, Reading("word")) for word in words if len(words) < len(missing)]


def _convention(kind: str, cells: Parsed, unit: str, hints: frozenset[str]) -> tuple[str, Ambiguity | None]:
    """The decimal mark, or the order of dates, that the most cells allow."""
    choices = [(value, reading.choices) for value, reading in cells if reading.choices]
    votes = Counter(convention for _, allowed in choices for convention in allowed)
    if not votes:
        return "", None
    if stated := stated_convention(kind):
        return stated, None
    best = [convention for convention in _CONVENTIONS if votes[convention] == max(votes.values())]
    commas = {"," in value for value, _ in choices}
    if kind == "date":
        best = _likely_orders(best, choices)
    elif unit in _POINT_CURRENCIES and commas == {True}:
        best = best[:1]
    if len(hinted := hints.intersection(best)) == 1:
        return min(hinted), None
    for value, allowed in choices:
        if len({allowed.get(convention) for convention in best}) > 1:
            all_change = all(len(reading.choices or ()) == 2 or reading.value == 0 for _, reading in cells)
            return best[0], Ambiguity(kind, value, kind == "number" and all_change and len(commas) == 1)
    return best[0] if len(best) == 1 else "", None


def _likely_orders(orders: list[str], choices: list[tuple[str, dict[str, float]]]) -> list[str]:
    def days(order: str) -> Array:
        seconds = np.array([allowed[order] for _, allowed in choices if order in allowed])
        return seconds.astype("M8[s]").astype("M8[D]")

    def is_monthly(order: str) -> bool:
        """The other order would make these the first twelve days of January, year after year."""
        dates = days(order)
        return bool((dates == dates.astype("M8[M]")).all() and len(np.unique(dates)) > 12)

    if "." in choices[0][0] and "dmy" in orders:  # nobody writes the month first with dots
        orders = [order for order in orders if order != "mdy"]
    if len(orders) > 1 and len(monthly := list(filter(is_monthly, orders))) == 1:
        return monthly
    # Nearly every 15/03/22 is also a day in 2015, but days that are taken for years scatter over decades.
    if "ymd" in orders[1:] and np.ptp(days("ymd")) >= np.ptp(days(orders[0])):
        return orders[:-1]
    return orders


def _clock(cells: Parsed) -> tuple[str, Ambiguity | None]:
    """Whether a cell such as 59:59 starts with hours or with minutes."""
    short = [(value, abs(reading.value) / _HOUR) for value, reading in cells if reading.clock_fields == 2]
    if not short:
        return "", None
    example, highest = max(short, key=lambda pair: pair[1])
    full = [abs(reading.value) / _HOUR for _, reading in cells if reading.clock_fields == 3]
    if not full:
        return ("hours", None) if highest <= 24 else ("unknown", Ambiguity("clock", example, True))
    if 24 < highest < 60 and 1 <= min(full) <= max(full) < 12:  # the hours are left out when they are 0
        return "minutes", None
    if highest <= 24 and 12 <= max(full) <= 24:  # times of day, some without their seconds
        return "hours", None
    return "hours", Ambiguity("clock", example)


def _date_reader(cells: Parsed, order: str) -> tuple[DateReader, Ambiguity | None]:
    seconds = np.array([(reading.choices or {}).get(order, reading.value) for _, reading in cells])
    is_short = np.array([reading.has_short_year for _, reading in cells])
    first_year = _first_short_year(seconds[is_short]) if is_short.any() else _first_year_around(seconds)
    offsets = [reading.offset for _, reading in cells if reading.offset is not None]
    zoned = None if 0 < len(offsets) < len(cells) else bool(offsets)
    reader = DateReader(order, first_year or POSIX_FIRST_YEAR, zoned)
    reader = _with_zone(reader, {reading.zone for _, reading in cells if reading.offset is not None}, offsets)
    return reader, None if first_year else Ambiguity("century", cells[int(is_short.argmax())][0])


def _years(seconds: Array) -> Array:
    return seconds.astype("M8[s]").astype("M8[Y]").astype(np.int64) + 1970


def _first_year_around(seconds: Array) -> int:
    """The start of the hundred years that have these dates in their middle."""
    if not len(seconds):
        return POSIX_FIRST_YEAR
    return int(_years(np.array([seconds.min(), seconds.max()])).mean()) - 50


def _first_short_year(seconds: Array) -> int | None:
    """The hundred years start in the widest gap between the two-digit years. None if no gap stands out."""
    years = np.unique(_years(seconds))  # as POSIX reads them
    gaps = np.diff(years, append=years[0] + 100)
    widest = int(gaps.argmax())
    has_rival = widest != len(gaps) - 1 and 2 * np.sort(gaps)[-2] > gaps[widest]
    if gaps[widest] < 5 or has_rival:
        return None
    middle = int(years[widest] + gaps[widest] // 2) + 50
    return _LATEST_MIDDLE_YEAR - (_LATEST_MIDDLE_YEAR - middle) % 100 - 50


def _unit(units: list[str]) -> str:
    """A currency's sign may be missing from most cells. 12% beside 0.12 are on two scales."""
    common = [unit for unit, _ in Counter(units).most_common(2)] or [""]
    return common[1] if common[0] == "" and common[1:] and is_currency(common[1]) else common[0]


def _fits(reading: Reading, convention: str, unit: str) -> bool:
    has_unit = reading.unit == unit or (not reading.unit and (is_currency(unit) or reading.value == 0))
    return has_unit and (not reading.choices or not convention or convention in reading.choices)


def _unread(example: str, kind: str, reason: str) -> str:
    what = "numbers" if kind == "number" else "dates or times"
    return (
        f"seems to hold {what} as text, such as {example!r}. They {reason}, so they are not read as {what}. "
        f"{WAY_OUT[kind]}. If they are categories, declare the column categorical"
    )
