"""What one cell can mean: a number, a date, a missing value or a word, and under which conventions."""

from __future__ import annotations

import contextlib
import datetime as dt
import math
import re
from collections.abc import Iterator
from contextvars import ContextVar
from decimal import Decimal
from numbers import Real
from typing import Any, NamedTuple

from gpunn.columns.cells import plain
from gpunn.columns.time_zones import name_of

LONGEST = 80  # characters of a number or a date. Longer text is kept from patterns that could backtrack.
POSIX_FIRST_YEAR = 1969  # of the hundred years that a two-digit year can mean
MISSING_WORDS = frozenset(
    ["", "na", "n/a", "#n/a", "#na", "nan", "-nan", "nat", "null", "none", "<na>", "\\n", "?", "-", "."]
)
_EPOCH = dt.datetime(1970, 1, 1)
# Typographic and full-width characters. NFKC would do more than is safe: it makes 102 of 10².
_PLAIN_SIGNS = str.maketrans("\u2212\u2013\u00a0\u202f\u2009\u3000\u2019\uffe5", "--    '¥") | {
    ord(sign) + 0xFEE0: ord(sign) for sign in "0123456789.,+-/:%$()"
}


class Reading(NamedTuple):
    """`choices` has a value for each convention that fits, if it matters; `value` is then the customary one.

    A number's conventions are its decimal marks, "." and ","; a date's are "dmy", "mdy" and "ymd".
    """

    kind: str  # "number", "date" (in seconds since 1970, UTC), "missing" or "word"
    value: float = math.nan
    choices: dict[str, float] | None = None
    unit: str = ""
    offset: float | None = None  # from UTC in seconds, if a date has a time zone
    zone: str = ""  # that zone's name, if it has one
    has_short_year: bool = False
    clock_fields: int = 0  # 3 for 1:00:01; 2 for 59:59, whose `value` is that of hours and minutes


_MISSING, _WORD = Reading("missing"), Reading("word")
_TRUTH = {"true": Reading("number", 1.0), "false": Reading("number", 0.0)}


# Each thread has its own value of a ContextVar.
_stated: ContextVar[tuple[str, str]] = ContextVar("conventions", default=("", ""))


@contextlib.contextmanager
def conventions(decimal: str | None = None, dates: str | None = None) -> Iterator[None]:
    """Within it, text has this decimal mark and this order of day, month and year, whatever else it shows."""
    if decimal not in (None, ".", ",") or dates not in (None, "dmy", "mdy", "ymd"):
        raise ValueError(f"Give '.' or ',' and 'dmy', 'mdy' or 'ymd', not {decimal!r} and {dates!r}.")
    token = _stated.set((decimal or "", dates or ""))
    try:
        yield
    finally:
        _stated.reset(token)


def stated_convention(kind: str) -> str:
    decimal, dates = _stated.get()
    return dates if kind == "date" else decimal


def parse(cell: Any, first_year: int = POSIX_FIRST_YEAR) -> Reading:
    value = plain(cell)
    if isinstance(value, str):
        return _parse_text(value.strip(), first_year)
    if value is None:
        return _MISSING
    if isinstance(value, dt.datetime):
        return _moment(value)
    if isinstance(value, dt.date):
        return _moment(dt.datetime.combine(value, dt.time()))
    if isinstance(value, Real | Decimal):
        return Reading("number", float(value))
    if isinstance(value, dt.timedelta):
        return Reading("number", value.total_seconds())
    if isinstance(value, dt.time):
        return Reading(
            "number", 3600 * value.hour + 60 * value.minute + value.second + value.microsecond / 1e6
        )
    return _WORD


def show(value: float, kind: str) -> str:
    """A number, or a date in seconds, for a message."""
    if kind == "date" and -6e10 < value < 2.5e11:  # the years that Python knows
        return str((_EPOCH + dt.timedelta(seconds=value)).date())
    return f"{value:.6g}"


def _parse_text(text: str, first_year: int) -> Reading:
    if len(text) > LONGEST:
        return Reading("number", float(text)) if _PLAIN_NUMBER.fullmatch(text) else _WORD
    if _ISO_DATE.match(text):
        try:
            return _moment(dt.datetime.fromisoformat(text))
        except ValueError:
            pass
    text = text.lower()
    if text in MISSING_WORDS:
        return _MISSING
    text = text.translate(_PLAIN_SIGNS)
    return _TRUTH.get(text) or _number(text) or _duration(text) or _date(text, first_year) or _WORD


# Numbers

_PLAIN_NUMBER = re.compile(r"[+-]?(?:(?:\d++(?:\.\d*+)?|\.\d++)(?:[eE][+-]?\d++)?|inf|infinity)")
_CURRENCY = r"[a-z]{0,2}[$€£¥₹₩₽₺₪₫₱฿]|usd|eur|gbp|chf|jpy|cny|inr|cad|aud"
_AMOUNT = re.compile(
    rf"(?P<sign>[+-]?)(?:(?P<before>{_CURRENCY}) ?)?(?P<inner_sign>-?)"
    r"(?P<digits>[.,]?\d(?:[\d.,' ]*\d)?\.?)(?P<exponent>e[+-]?\d+)?"
    rf"(?: ?(?P<after>%|{_CURRENCY})| (?P<word>[^\W\d_]{{1,3}}))?(?P<last_sign>-?)"
)
# For each decimal mark. Groups have three digits, or in India two before the last.
_DIGITS = {
    mark: re.compile(
        rf"(\d*|[1-9]\d{{0,2}}(?:[{other}' ]\d{{3}})+|[1-9]\d?(?:[{other}]\d\d)+[{other}]\d{{3}})"
        rf"(?:[{mark}](\d*))?"
    )
    for mark, other in (".,", ",.")
}
_GROUP_MARKS = str.maketrans("", "", ".,' ")


def _number(text: str) -> Reading | None:
    in_brackets = text.startswith("(") and text.endswith(")")  # an accountant's minus
    match = _AMOUNT.fullmatch(text[1:-1] if in_brackets else text)
    if not match:
        return Reading("number", float(text)) if _PLAIN_NUMBER.fullmatch(text) else None
    signs = "-" * in_brackets + match["sign"] + match["inner_sign"] + match["last_sign"]
    units = [unit for unit in match.group("before", "after", "word") if unit]
    if len(signs) > 1 or len(units) > 1 or match["word"] in _MONTHS:
        return None
    choices = {}
    for mark, pattern in _DIGITS.items():
        if parts := pattern.fullmatch(match["digits"]):
            whole = parts[1].translate(_GROUP_MARKS)
            choices[mark] = float(f"{signs}{whole}.{parts[2] or ''}{match['exponent'] or ''}")
    if not choices:
        return None
    unit, values = "".join(units), set(choices.values())
    if len(choices) == 2 and len(values) == 1:
        return Reading("number", values.pop(), None, unit)
    if len(values) == 1:
        return Reading("number", values.pop(), choices, unit)
    return Reading("number", math.nan if "," in text else choices["."], choices, unit)


def is_currency(unit: str) -> bool:
    return bool(re.fullmatch(_CURRENCY, unit))


# Dates and times

_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_MONTH_NAMES = "january february march april may june july august september october november december"
_MONTHS = {name[:size]: i for i, name in enumerate(_MONTH_NAMES.split(), 1) for size in (3, 9)} | {"sept": 9}
_CLOCK = r"(?P<hours>\d+):(?P<minutes>[0-5]\d)(?::(?P<seconds>[0-5]\d(?:[.,]\d+)?))? ?(?P<half>[ap]m)?"
_DURATION = re.compile(rf"(?:(?P<days>-?\d+) days?(?:,? \+?|$)|(?P<minus>-))?(?:{_CLOCK})?")
_TIME = re.compile(
    rf"(?:,? +(?:at )?|t){_CLOCK} ?(?P<utc>z|utc|gmt)?(?:(?P<east>[+-])(?P<zone>\d\d):?(?P<rest>\d\d)?)?$"
)
# As C's asctime and the date command write it: the time stands between the day and the year.
_TIME_BEFORE_YEAR = re.compile(r"(.* \d\d?) (\d\d?:\d\d(?::[\d.]+)?(?: (?:utc|gmt|[+-]\d{4}))?) (\d{4})")
_WEEKDAY = re.compile(r"(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? +")
_IN_DIGITS = re.compile(r"(\d{1,4})([-/.]) ?(\d\d?)\2 ?(\d{1,4})")
_YEAR_AND_MONTH = re.compile(r"([12]\d{3})[-/](\d\d)|(\d\d?)[-/]([12]\d{3})")
_QUARTER = re.compile(r"([12]\d{3})[- ]?q([1-4])|q([1-4])[- /]([12]\d{3})")
_WEEK = re.compile(r"(\d{4}-\d\d-\d\d)/\d{4}-\d\d-\d\d")  # as pandas writes a weekly Period
_WITH_MONTH_NAME = re.compile(
    r"(?:(\d{1,4})(?:st|nd|rd|th)?[-/. ]*)?([a-z]{3,9})[-/., ]*"
    r"(\d{1,4})(?:(?:st|nd|rd|th)?[-/., ]+(\d{2,4}))?"
)
_SHORT_MONTH = re.compile(r"\s*+([a-z]{3,9})(?:-|[- ]?['\u2019])(\d\d)\s*+", re.IGNORECASE)


def as_first_of_month(cell: Any) -> Any:
    """Rewrites Feb-21, a spreadsheet's February 2021, so that `parse` reads it. Other cells are kept."""
    match = isinstance(cell, str) and _SHORT_MONTH.fullmatch(cell)
    return f"1 {match[1]} {match[2]}" if match and match[1].lower() in _MONTHS else cell


def _moment(value: dt.datetime) -> Reading:
    if (offset := value.utcoffset()) is not None:
        return Reading("date", value.timestamp(), offset=offset.total_seconds(), zone=name_of(value.tzinfo))
    return Reading("date", (value - _EPOCH).total_seconds())


def _clock_seconds(match: re.Match[str]) -> float:
    hours = int(match["hours"] or 0)
    if match["half"]:
        hours = hours % 12 + 12 * (match["half"] == "pm")
    return 3600 * hours + 60 * int(match["minutes"] or 0) + float((match["seconds"] or "0").replace(",", "."))


def _duration(text: str) -> Reading | None:
    """A time of day or a duration, in seconds."""
    match = _DURATION.fullmatch(text)
    if not match or not (match["days"] or match["hours"]):
        return None
    seconds = 86_400 * int(match["days"] or 0) + _clock_seconds(match)
    fields = 3 if match["seconds"] or match["days"] or match["half"] else 2
    return Reading("number", -seconds if match["minus"] else seconds, clock_fields=fields)


def _date(text: str, first_year: int) -> Reading | None:
    if match := _TIME_BEFORE_YEAR.fullmatch(text):
        text = match.expand(r"\1 \3 \2")
    seconds, offset = 0.0, None
    if time := _TIME.search(text):
        if int(time["hours"]) > 24:
            return None
        if time["utc"] or time["east"]:
            ahead = 3600 * int(time["zone"] or 0) + 60 * int(time["rest"] or 0)
            offset = -ahead if time["east"] == "-" else ahead
        text, seconds = text[: time.start()], _clock_seconds(time) - (offset or 0)
    if weekday := _WEEKDAY.match(text):
        text = text[weekday.end() :]
    choices, is_short = {}, False
    for order, (digits, month, day) in _calendar_days(text).items():
        if len(digits) in (2, 4):
            is_short = len(digits) == 2
            year = first_year + (int(digits) - first_year) % 100 if is_short else int(digits)
            with contextlib.suppress(ValueError):
                choices[order] = (dt.datetime(year, int(month), int(day)) - _EPOCH).total_seconds() + seconds
    if not choices:
        return None
    if "" in choices:
        return Reading("date", choices[""], offset=offset, has_short_year=is_short)
    # Nobody writes the month first with dots, and few write a short year first.
    orders = ("dmy",) if "." in text else ("dmy", "mdy")
    usual = {choices[order] for order in orders if order in choices} or set(choices.values())
    value = usual.pop() if len(usual) == 1 else math.nan
    return Reading("date", value, choices, offset=offset, has_short_year=is_short)


def _calendar_days(text: str) -> dict[str, tuple[str, Any, Any]]:
    """(year, month, day) for each order that the text might have, or for "" if it can have only one."""
    if match := _IN_DIGITS.fullmatch(text):
        a, mark, b, c = match.groups()
        if len(a) == 4:
            return {"": (a, b, c)}
        if mark == "." and len(c) < 4 and len(a + b) < 4:  # a version, such as 1.2.10
            return {}
        return {"dmy": (c, b, a), "mdy": (c, a, b)} | ({"ymd": (a, b, c)} if len(c) == 2 else {})
    if match := _YEAR_AND_MONTH.fullmatch(text):
        return {"": (match[1] or match[4], match[2] or match[3], 1)}
    if match := _QUARTER.fullmatch(text):
        return {"": (match[1] or match[4], 3 * int(match[2] or match[3]) - 2, 1)}
    if match := _WEEK.fullmatch(text):
        return _calendar_days(match[1])
    match = _WITH_MONTH_NAME.fullmatch(text)
    if not match or match[2] not in _MONTHS:
        return {}
    before, month, after, last = match[1], _MONTHS[match[2]], match[3], match[4]
    if before and not last:
        return {"": (before, month, after) if len(before) == 4 else (after, month, before)}
    if last and not before:
        return {"": (last, month, after)}
    return {"": (after, month, 1)} if len(after) == 4 and not last else {}
