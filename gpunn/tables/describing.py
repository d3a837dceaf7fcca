"""An encoder in words: how each column was read, and a name for each input."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from gpunn.tables.fitted import Column, LabelColumn, NumberColumn, TextColumn
from gpunn.tables.layout import Input
from gpunn.tables.parsing import show
from gpunn.tables.readers import NumberReader, meaning_of

if TYPE_CHECKING:
    from gpunn.tables.encoding import Encoder

_MOST_DETAILED = 20  # columns in a warning. The others are only named.
_LONGEST_NAME, _LONGEST_LABEL = 32, 24
_SPELLINGS = {",": "decimal comma", "dmy": "day first", "mdy": "month first", "ymd": "year first"}
_SUFFIXES = {
    "scaled": "",
    "scores": "score",
    "blanks": "blank",
    "means": "mean",
    "value_means": "mean",
    "ramps": "ramp",
    "text": "",
}


def report(notes: dict[int, str], name: Callable[[int], Any]) -> str:
    positions = sorted(notes)
    lines = [f"Column {name(position)!r} {notes[position]}." for position in positions[:_MOST_DETAILED]]
    if others := [name(position) for position in positions[_MOST_DETAILED:]]:
        lines.append(f"There are {len(others)} more like these: {others!r:.2000}.")
    return "\n".join(lines)


def summary(encoder: Encoder) -> str:
    readings = {column.position: _reading(column) for column in encoder.columns}
    readings |= {position: f"left out: {reason}" for position, reason in encoder.left_out.items()}
    names = [_printable(encoder.name(position), _LONGEST_NAME) for position in range(encoder.width)]
    width = max(map(len, names))
    return "\n".join(f"{name:<{width}}  {readings.get(i, 'left out')}" for i, name in enumerate(names))


def _printable(name: Any, longest: int) -> str:
    text = str(name) if str(name).isprintable() else repr(name)
    return text if len(text) <= longest else text[: longest - 3] + "..."


def _reading(column: Column) -> str:
    if isinstance(column, TextColumn):
        return f"text: {len(column.terms.buckets):,} words and pairs of words"
    return _of_labels(column) if isinstance(column, LabelColumn) else _of_numbers(column)


def _of_labels(column: LabelColumn) -> str:
    labels = [label for label in column.labels if label is not None]
    if not labels:
        return "blank or filled: its values seldom repeat"
    shown = ", ".join(repr(_printable(label, _LONGEST_LABEL)) for label in labels[:3])
    text = f"labels: {shown}" + (f" and {len(labels) - 3:,} more" if len(labels) > 3 else "")
    first: dict[Any, str] = {}
    for label in labels[:1000]:
        if (other := first.setdefault(meaning_of(label) or label, label)) != label:
            return f"{text}; {other!r:.30} and {label!r:.30} are kept apart"
    return text


def _of_numbers(column: NumberColumn) -> str:
    usual, reader = column.usual, column.reader
    if usual is None or not isinstance(reader, NumberReader):
        return f"{column.kind}s"
    remarks = [f"{column.kind}s: {show(usual.lowest, column.kind)} to {show(usual.highest, column.kind)}"]
    if reader.unit not in ("", "fraction"):
        remarks.append(f"in {reader.unit}")
    if reader.convention in _SPELLINGS:
        remarks.append(_SPELLINGS[reader.convention])
    if reader.zoned:
        remarks.append("in UTC")
    if usual.blank_share:
        remarks.append(f"{usual.blank_share:.0%} blank" if usual.blank_share > 0.005 else "a few blanks")
    return ", ".join(remarks)


def input_names(encoder: Encoder, column_names: list[str] | None) -> list[str]:
    if column_names is None:
        column_names = [str(name) for name in encoder.names or (f"x{i}" for i in range(encoder.width))]
    names, used = [], Counter[str]()
    for one in encoder.inputs:
        wanted = name = _input_name(column_names[one.position], one)
        while used[name]:  # the label "score" of a, and the score of a column named so
            used[wanted] += 1
            name = f"{wanted}_{used[wanted]}"
        used[name] += 1
        names.append(name)
    return names


def _input_name(column: str, one: Input) -> str:
    if one.block == "one_hot":
        return f"{column}_{'blank' if one.detail is None else one.detail}"
    part = "" if one.part == "value" else one.part
    number = "" if one.detail is None else str(one.detail)
    return "_".join(filter(None, [column, part, _SUFFIXES[one.block] + number]))
