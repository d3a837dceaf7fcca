"""Whether a column holds numbers, dates or neither, and how they are spelled, from all of its values."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpunn.layers.architecture import Array
from gpunn.tables.cells import Cells, Coded, Typed
from gpunn.tables.parsing import LONGEST, Reading, is_currency, parse, show, stated_convention
from gpunn.tables.readers import NumberReader, plain_numbers

_FEW_VALUES = 16  # so few that labels lose nothing, as in 2, 3, 4, "5 or more"
_SAMPLED_VALUES, _MOST_STRAYS = 200, 100
_MAY_MEAN_ZERO = ("none", "-")
_PADDED = re.compile(r"\s*+0\d++\s*+")
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_RESEMBLES = {
    "date": re.compile(
        rf"\d{{1,4}}([-/.])\d\d?\1\d{{1,4}}\b.*|\d\d?:\d\d.*|\d{{4}}[-/]\d\d|\d\d?[-/]\d{{4}}"
        rf"|(\w+, )?(\d\d?\w{{0,2}}\W{{1,2}})?{_MONTH}\W{{1,2}}\d.*",
        re.IGNORECASE,
    ),
    "number": re.compile(r"[-+−($€£¥\s]*+\d[\d.,'’\s]*+(\)|-|[%$€£¥]|(?!st|nd|rd|th)[^\W\d]{1,3})?"),
}
WAY_OUT = {
    "date": "Parse it, as with pandas.to_datetime(column, format=...), or write it as 2024-01-31",
    "number": "Convert it, as with read_csv(thousands=..., decimal=...), or write it as 1234.5",
}
CONVENTIONS = {
    ".": "a decimal point",
    ",": "a decimal comma",
    "dmy": "the day first",
    "mdy": "the month first",
    "ymd": "the year first",
}


@dataclass(frozen=True)
class Guess:
    reader: NumberReader | None = None  # None for labels or text
    numbers: Array = None  # one a row
    note: str = ""  # what the user should hear of this reading
    doubtful: Any = None  # a cell that the column as a whole leaves with two readings
    shows_mark: str = ""  # the decimal mark, if the column's text settles it


def guess(cells: Cells, table_mark: str = "") -> Guess:
    """`table_mark` is the decimal mark of the table's other columns, which decides between two readings."""
    if isinstance(cells, Typed):
        if cells.kind == "date":
            return Guess(NumberReader("date", zoned=cells.zoned), cells.numbers())
        return _plain(cells.numbers())
    texts = [value for value in cells.values if isinstance(value, str)]
    padded = [text for text in texts if text[:1] in "0 " and _PADDED.fullmatch(text)]
    numbers = None if table_mark == "," else plain_numbers(cells.values)
    if numbers is not None and not padded:
        return _plain(numbers[cells.codes])
    sample = cells.values[:: max(1, len(cells.values) // _SAMPLED_VALUES)]
    if len(sample) > _FEW_VALUES and 4 * sum(map(_may_be_number_or_date, sample)) < len(sample):
        return Guess()
    return _from_readings(cells, padded, table_mark)


def _plain(numbers: Array) -> Guess:
    """Plain numbers show no spelling, but their size tells what 1,234 or 12% would mean among them."""
    finite = numbers[np.isfinite(numbers)]
    sizes = np.abs(finite) if len(finite) else np.zeros(1)
    if sizes.max() < 100:
        convention = "either"
    else:
        convention = "." if sizes.min() >= 1000 or (sizes == np.floor(sizes)).all() else ""
    return Guess(NumberReader("number", convention, "fraction" if sizes.max() <= 1 else ""), numbers)


def _resembles(value: Any, kind: str) -> bool:
    return (
        isinstance(value, str) and len(value) <= LONGEST and bool(_RESEMBLES[kind].fullmatch(value.strip()))
    )


def _may_be_number_or_date(value: Any) -> bool:
    return parse(value).kind != "word" or _resembles(value, "date") or _resembles(value, "number")


def _from_readings(cells: Coded, padded: list[str], table_mark: str) -> Guess:
    readings = [parse(value) for value in cells.values]
    filled = _filled(cells.values, readings)
    kinds = Counter(reading.kind for _, reading in filled)
    kind = "date" if kinds["date"] > kinds["number"] else "number"
    alike = [(value, reading) for value, reading in filled if reading.kind == kind]
    convention, doubtful = _convention(kind, alike, table_mark)
    unit = _unit([reading.unit for _, reading in alike])
    fitting = [(value, reading) for value, reading in alike if _fits(reading, convention, unit)]
    understood = {id(reading) for _, reading in fitting}
    strays = [value for value, reading in filled if id(reading) not in understood]

    if kind == "number" and 100 * len(padded) >= len(fitting) > len(strays):
        return Guess(note=_unread(padded[0], "number", "may be codes, since they start with 0"))
    for meant in ("date", "number"):
        unsure = [value for value in strays if _resembles(value, meant)]
        similar = len(unsure) + (len(fitting) if meant == kind else 0)
        if 2 * similar > len(filled) and 100 * len(unsure) >= similar:  # fewer than that are strays
            return Guess(note=_unread(unsure[0], meant, "have no one reading"))
    if 2 * len(strays) >= len(filled) or (strays and len(filled) <= _FEW_VALUES):
        return Guess()

    zones = {reading.zoned for _, reading in fitting}
    zoned = zones.pop() if kind == "date" and len(zones) == 1 else None
    words = [str(value).strip() for value in strays[:_MOST_STRAYS]]
    reader = NumberReader(kind, convention, unit, zoned, words)
    numbers = np.array([reader.choose(value, reading, {}) for value, reading in zip(cells.values, readings)])
    notes = []
    if strays:
        notes.append(
            f"holds {kind}s and also {[word[:LONGEST] for word in words[:3]]}, which count as blanks. "
            "Mend those; if all are labels, give it a categorical dtype"
        )
    if doubtful is not None:
        taken = show(reader.read_cell(doubtful, {}), kind)
        notes.append(
            f"has two readings, as in {doubtful!r}, and is read with {CONVENTIONS[convention]}: {taken}. "
            f"If that is wrong: {WAY_OUT[kind]}"
        )
    if kind == "date" and zoned is None:
        notes.append("has dates with and without a time zone. Those without one are taken to be in UTC")
    shows_mark = convention if kind == "number" and doubtful is None else ""
    if kind == "number" and not convention and not unit:
        reader = replace(_plain(numbers).reader or reader, strays=words)
    return Guess(reader, numbers[cells.codes], ". It also ".join(notes), doubtful, shows_mark)


def _filled(values: list[Any], readings: list[Reading]) -> list[tuple[Any, Reading]]:
    """Beside another kind of blank, "None" or "-" may well mean zero, so it is no blank."""
    blanks = [value for value, reading in zip(values, readings) if reading.kind == "blank"]
    words = [value for value in blanks if value and value.strip().lower() in _MAY_MEAN_ZERO]
    filled = [(value, reading) for value, reading in zip(values, readings) if reading.kind != "blank"]
    return filled + [(word, Reading("word")) for word in words if len(words) < len(blanks)]


def _convention(kind: str, cells: list[tuple[Any, Reading]], table_mark: str) -> tuple[str, Any]:
    """The one that most cells allow; and a cell that reads otherwise under another that is as good."""
    choices = [(value, reading.choices) for value, reading in cells if reading.choices]
    votes = Counter(convention for _, allowed in choices for convention in allowed)
    if not votes:
        return "", None
    if stated := stated_convention(kind):
        return stated, None
    best = [convention for convention in CONVENTIONS if votes[convention] == max(votes.values())]
    if kind == "date":
        best = _likeliest_orders(best, choices)
    elif len(best) == 2 and table_mark == ",":
        best.reverse()
    elif len(best) == 2 and not any("," in value for value, _ in choices):
        return ".", None  # 1.234 is plain, unless other columns have decimal commas
    for value, allowed in choices:
        if len({allowed.get(convention) for convention in best}) > 1:
            return best[0], value
    return best[0], None


def _likeliest_orders(orders: list[str], choices: list[tuple[str, dict[str, float]]]) -> list[str]:
    def span(order: str) -> float:
        return float(np.ptp([allowed[order] for _, allowed in choices if order in allowed]))

    def first_of_month(order: str) -> bool:
        seconds = np.array([allowed[order] for _, allowed in choices if order in allowed])
        days = seconds.astype("M8[s]").astype("M8[D]")
        return bool((days == days.astype("M8[M]")).all())

    # Nearly every 15/03/22 is also a day in 2015, but days taken for years scatter over decades.
    if "ymd" in orders[1:]:
        orders = ["ymd", *orders[:-1]] if span("ymd") < span(orders[0]) else orders[:-1]
    if "." in choices[0][0]:
        return orders
    return sorted(orders, key=lambda order: not first_of_month(order))


def _unit(units: list[str]) -> str:
    """A currency's sign may be missing from most cells. 12% beside 0.12 are on two scales."""
    common = [unit for unit, _ in Counter(units).most_common(2)] or [""]
    return common[1] if common[0] == "" and common[1:] and is_currency(common[1]) else common[0]


def _fits(reading: Reading, convention: str, unit: str) -> bool:
    has_unit = reading.unit == unit or (not reading.unit and (is_currency(unit) or reading.value == 0))
    return has_unit and (not reading.choices or convention in reading.choices)


def _unread(example: str, kind: str, reason: str) -> str:
    what = "numbers" if kind == "number" else "dates or times"
    return (
        f"seems to hold {what} as text, such as {example!r}, which {reason} and are not read as {what}. "
        f"{WAY_OUT[kind]}; if they are labels, give it a categorical dtype"
    )
