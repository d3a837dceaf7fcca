"""What fit keeps of each column. The fields are those of a model file, which docs/file-format.md lists."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from gpunn.columns.readers import CategoryReader, DateReader, Findings, NumberReader
from gpunn.columns.text import Terms
from gpunn.columns.time_zones import DAY
from gpunn.program.parameters import Array
from gpunn.storage.migrations.version1_cells import VERSION_1_READERS

YEAR = 365.2425  # days
# Counted from a 1 March, a leap day comes last in four years. It is day 364.5, and no other day moves.
MARCH_1968, FOUR_YEARS = 671, 1461
# The quantities that are taken from a number, and from a date's seconds since 1970.
PARTS: dict[str, Callable[[Array], Array]] = {
    "value": lambda x: x,
    "time": lambda seconds: seconds,
    "time_of_day": lambda seconds: seconds % DAY,
    "weekday": lambda seconds: (seconds // DAY + 3) % 7,
    "time_of_year": lambda seconds: seconds // DAY % YEAR,
    "day": lambda seconds: seconds // DAY,
    "day_of_year": lambda seconds: np.minimum((seconds // DAY + MARCH_1968) % FOUR_YEARS, 1459.5) % 365,
}
_READERS: dict[str, Any] = {"number": NumberReader, "date": DateReader, "category": CategoryReader}


class Reader(Protocol):
    def read(self, column: Any, findings: Findings) -> Array: ...

    def read_cell(self, cell: Any, findings: Findings) -> float: ...


@dataclass
class Quantity:
    """How a number, or one part of a date, is scaled, made normal and split into bins."""

    centre: float
    spread: float
    quantiles: Array  # empty if it has no normal score, as a number with two values has not
    scores: Array  # the normal score at each quantile
    marks_missing: bool  # whether a missing value has an input of its own
    edges: Array  # of the piecewise-linear encoding's bins
    gain: float = 1.0  # that encoding's scale


@dataclass(frozen=True)
class ValueEncoding:
    """A target encoding of a number's exact value: `part` + `shift`, in float32. A new value gives 0."""

    part: str
    shift: float
    keys: Array
    means: Array


@dataclass(frozen=True)
class PairEncoding:
    """The target encodings and the count of a column's category together with that of another column."""

    other: int  # that column's position
    keys: Array  # sorted: this column's code × (the number of the other's categories + 2) + the other's code
    inputs: Array  # (keys + 1, inputs); the last row is for any other pair


@dataclass(frozen=True)
class Profile:
    """What a column was like at fit, so that drift.py can notice a change. Each kind uses some fields."""

    missing_share: float
    may_be_missing: bool  # in a whole batch, because it was missing in most rows or in long runs of them
    # Numbers and dates. A value is an outlier below `low`, above `high`, or between 0 and ±`tiny`.
    lowest: float = 0.0
    highest: float = 0.0
    low: float = -math.inf
    high: float = math.inf
    tiny: float = 0.0
    outlier_share: float = 0.0
    outliers: int = 0  # how many different values were outliers
    repeats: bool = False  # the values repeat, as those of a group's own attribute do
    consecutive: bool = False  # they are whole numbers with few gaps, as IDs are
    # Categories, if they are a small set that no new row should add to: each one's share of the rows.
    category_shares: list[float] = field(default_factory=list)


@dataclass(frozen=True)
class NumberColumn:
    position: int
    kind: str  # "number" or "date"
    reader: Reader
    parts: dict[str, Quantity]
    profile: Profile | None  # None in format version 1
    value_encodings: tuple[ValueEncoding, ...] = ()


@dataclass(frozen=True)
class CategoryColumn:
    position: int
    reader: Reader
    categories: list[str | None]  # the commonest first; None stands for a missing value
    one_hot: int  # this many of the first have an input each
    target_encoding: Array  # (categories, outputs or 0)
    profile: Profile | None
    counts: Array = None  # an input for each category, and last for a new one
    pairs: tuple[PairEncoding, ...] = ()


@dataclass(frozen=True)
class TextColumn:
    position: int
    terms: Terms
    projection: Array  # (terms, inputs): the topics, then the estimates of the targets
    centre: Array  # (inputs,)
    topics: int
    profile: Profile  # in which a text with no known term counts as missing

    def inputs(self, tf_idf: Any) -> Array:
        return tf_idf @ self.projection - self.centre


Column = NumberColumn | CategoryColumn | TextColumn


def encode_column(column: Column) -> dict[str, Any]:
    fields = vars(column) | {"profile": column.profile and dict(vars(column.profile))}
    if isinstance(column, TextColumn):
        return fields | {"kind": "text", "terms": dict(vars(column.terms))}
    del fields["reader"]
    if isinstance(column, CategoryColumn):
        return fields | {"kind": "category", "pairs": [dict(vars(pair)) for pair in column.pairs]}
    return fields | {
        "spelling": dict(vars(column.reader)),
        "parts": {name: dict(vars(part)) for name, part in column.parts.items()},
        "value_encodings": [dict(vars(table)) for table in column.value_encodings],
    }


def decode_column(encoded: dict[str, Any], rules: int) -> Column:
    fields: dict[str, Any] = encoded | {"profile": encoded["profile"] and Profile(**encoded["profile"])}
    kind = fields.pop("kind")
    if kind == "text":
        return TextColumn(terms=Terms(**fields.pop("terms")), **fields)
    reader = (_READERS if rules > 1 else VERSION_1_READERS)[kind]
    if kind == "category":
        fields["pairs"] = tuple(PairEncoding(**pair) for pair in fields["pairs"])
        if any(len(pair.inputs) != len(pair.keys) + 1 for pair in fields["pairs"]):
            raise ValueError(f"a pair of column {fields['position']} is malformed")
        return CategoryColumn(reader=reader(fields["categories"]), **fields)
    parts = {name: Quantity(**part) for name, part in fields["parts"].items()}
    for name, part in parts.items():
        if name not in PARTS or np.shape(part.quantiles) != np.shape(part.scores):
            raise ValueError(f"the quantity {name!r} of column {fields['position']} is malformed")
    tables = tuple(ValueEncoding(**table) for table in fields["value_encodings"])
    return NumberColumn(
        fields["position"], kind, reader(**fields["spelling"]), parts, fields["profile"], tables
    )
