"""What fit keeps of each column. The fields are those of a model file."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from gpunn.layers.architecture import Array
from gpunn.tables.readers import Findings, LabelReader, NumberReader
from gpunn.tables.text import Terms

DAY, YEAR = 86_400, 365.2425
# Counted from a 1 March, a leap day comes last in four years. It is day 364.5, and no other day moves.
MARCH_1968, FOUR_YEARS = 671, 1461
# The quantities in a number, and in a date's seconds since 1970.
PARTS: dict[str, Callable[[Array], Array]] = {
    "value": lambda x: x,
    "time": lambda seconds: seconds,
    "time_of_day": lambda seconds: seconds % DAY,
    "weekday": lambda seconds: (seconds // DAY + 3) % 7,
    "time_of_year": lambda seconds: seconds // DAY % YEAR,
    "day": lambda seconds: seconds // DAY,
    "day_of_year": lambda seconds: np.minimum((seconds // DAY + MARCH_1968) % FOUR_YEARS, 1459.5) % 365,
}


class Reader(Protocol):
    def read(self, column: Any, findings: Findings) -> Array: ...

    def read_cell(self, cell: Any, findings: Findings) -> float: ...


@dataclass
class Quantity:
    """A robustly scaled value, its normal score, a mark for a blank, and one ramp for each bin."""

    centre: float
    spread: float
    quantiles: Array
    scores: Array
    marks_blanks: bool
    edges: Array
    gain: float = 1.0  # of the ramps


@dataclass(frozen=True)
class ValueMeans:
    """An input that is looked up by the exact value of `part` + `shift`, in float32. A new value gives 0."""

    part: str
    shift: float
    keys: Array
    means: Array


@dataclass(frozen=True)
class Usual:
    """What a column of numbers or dates was like at fit, so that a change is noticed."""

    lowest: float
    highest: float
    low: float  # a value is far out below `low`, above `high`, or nearer to 0 than `tiny` but not 0
    high: float
    tiny: float
    far_share: float  # of the values
    blank_share: float


@dataclass(frozen=True)
class NumberColumn:
    position: int
    kind: str  # "number" or "date"
    reader: Reader
    parts: dict[str, Quantity]
    usual: Usual | None = None  # None in format version 1
    value_means: tuple[ValueMeans, ...] = ()


@dataclass(frozen=True)
class LabelColumn:
    position: int
    reader: Reader
    labels: list[str | None]  # the commonest first; None is the blank
    one_hot: int  # so many of the first have an input each
    means: Array  # (labels, outputs or 0)
    unknown_share: float = 1.0  # of new rows that are expected to be blank or to have a new label


@dataclass(frozen=True)
class TextColumn:
    position: int
    terms: Terms
    projection: Array  # (terms, inputs): the topics, then the estimates of the targets
    centre: Array  # (inputs,)
    topics: int
    unknown_share: float  # of the rows, that were blank or had no known term

    def inputs(self, weighed: Any) -> Array:
        return weighed @ self.projection - self.centre


Column = NumberColumn | LabelColumn | TextColumn


def without_ramps(columns: list[Column]) -> list[Column]:
    def bare(column: NumberColumn) -> NumberColumn:
        parts = {name: replace(part, edges=np.empty(0)) for name, part in column.parts.items()}
        return replace(column, parts=parts)

    return [bare(column) if isinstance(column, NumberColumn) else column for column in columns]


def encode_column(column: Column) -> dict[str, Any]:
    fields = dict(vars(column))
    if isinstance(column, TextColumn):
        return fields | {"kind": "text", "terms": dict(vars(column.terms))}
    del fields["reader"]
    if isinstance(column, LabelColumn):
        return fields | {"kind": "category"}
    return fields | {
        "spelling": dict(vars(column.reader)),
        "parts": {name: dict(vars(part)) for name, part in column.parts.items()},
        "usual": dict(vars(column.usual)),
        "value_means": [dict(vars(table)) for table in column.value_means],
    }


def decode_column(encoded: dict[str, Any]) -> Column:
    fields = dict(encoded)
    kind = fields.pop("kind")
    if kind == "text":
        return TextColumn(terms=Terms(**fields.pop("terms")), **fields)
    if kind == "category":
        return LabelColumn(reader=LabelReader(fields["labels"]), **fields)
    reader, usual = NumberReader(**fields["spelling"]), Usual(**fields["usual"])
    value_means = tuple(ValueMeans(**table) for table in fields["value_means"])
    return NumberColumn(fields["position"], kind, reader, decode_parts(fields), usual, value_means)


def decode_parts(encoded: dict[str, Any]) -> dict[str, Quantity]:
    parts = {name: Quantity(**part) for name, part in encoded["parts"].items()}
    for name, part in parts.items():
        if name not in PARTS or np.shape(part.quantiles) != np.shape(part.scores) or not len(part.scores):
            raise ValueError(f"the quantity {name!r} of column {encoded['position']} is malformed")
    return parts
