"""An encoder as ONNX nodes. They mirror `InputLayout`, so values are (columns, rows) until the end."""

from __future__ import annotations

import re
import unicodedata
from collections import defaultdict
from typing import TYPE_CHECKING, Any

import numpy as np

from gpunn.columns.encoding import Encoder
from gpunn.columns.fitted import FOUR_YEARS, MARCH_1968, YEAR, CategoryColumn, NumberColumn
from gpunn.columns.inputs import MOST_SPREADS, InputLayout
from gpunn.columns.parsing import MISSING_WORDS, show
from gpunn.columns.readers import CategoryReader, DateReader, meaning_of
from gpunn.columns.time_zones import DAY, time_zone, transitions
from gpunn.program.parameters import Array

if TYPE_CHECKING:
    from gpunn.storage.onnx_graph import Graph

_REGEX_OPSET = 20
_SPACE = r"[\pZ\t-\r\x1c-\x1f\x85]"  # in RE2's syntax, the characters that Python's strip removes
_LONGEST_REGEX = 20_000  # characters. RE2 refuses to compile a pattern that needs too much memory.

Declared = list[tuple[str, np.dtype[Any]]]


def encoder_nodes(g: Graph, encoder: Encoder) -> tuple[str, Declared]:
    """The name of the (rows, inputs) float32 result, and the name and type of each input that it needs.

    Call this before adding other nodes, since categories raise the graph's opset.
    """
    layout = encoder.layout
    if layout.texts:
        texts = [encoder.name(column.position) for column in layout.texts]
        raise ValueError(
            f"to_onnx cannot express the free text in {texts}. Fit without those columns, or use save."
        )
    if layout.categories:
        g.opset = max(g.opset, _REGEX_OPSET)
    names = _input_names(encoder)
    declared: Declared = [
        (names[column.position], np.dtype(object if isinstance(column, CategoryColumn) else np.float64))
        for column in encoder.columns
    ]
    blocks: dict[str, str] = {}
    if layout.numbers:
        numbers = [_local(g, column, names[column.position], declared) for column in layout.numbers]
        blocks |= _quantity_blocks(g, layout, _stack(g, numbers))
    if layout.categories:
        codes = [_codes(g, column, names[column.position]) for column in layout.categories]
        blocks |= _category_blocks(g, layout, _stack(g, codes))
    inputs = g(
        "Concat", *(g.cast(blocks[name], np.float32) for name in layout.blocks if name in blocks), axis=0
    )
    if encoder.rules == 1:
        inputs = _take(g, inputs, layout.column_by_column)
    return g("Transpose", inputs), declared


def _input_names(encoder: Encoder) -> dict[int, str]:
    names: dict[int, str] = {}
    for column in encoder.columns:
        position = column.position
        names[position] = f"x{position}" if encoder.names is None else str(encoder.name(position))
    texts = list(names.values())
    if "" in texts or len(set(texts)) < len(texts):
        name = next(name for name in texts if not name or texts.count(name) > 1)
        raise ValueError(f"ONNX needs a name of its own for each column, and {name!r} is not. Rename it.")
    return names


def _stack(g: Graph, values: list[str]) -> str:
    return g("Concat", *(g("Unsqueeze", value, np.zeros(1, np.int64)) for value in values), axis=0)


def _take(g: Graph, x: Any, indices: Any) -> str:
    return g("Gather", x, indices if isinstance(indices, str) else indices.astype(np.int64), axis=0)


def _double(value: float) -> Array:
    return np.array(value, np.float64)


def _clip(g: Graph, x: str, low: Array, high: Array) -> str:
    return g("Min", g("Max", x, low), high)


def _remainder(g: Graph, x: str, divisor: float) -> str:
    """As Python's %, which is never negative."""
    remainder = g("Mod", x, _double(divisor), fmod=1)
    return g("Where", g("Less", remainder, _double(0)), g("Add", remainder, _double(divisor)), remainder)


def _local(g: Graph, column: NumberColumn, name: str, declared: Declared) -> str:
    """The graph is given a zoned time in UTC, and the model reads it on the local clock."""
    reader = column.reader
    if not isinstance(reader, DateReader) or (reader.zone in ("", "UTC") and not reader.offsets):
        return name
    if not reader.zone:
        if len(reader.offsets) == 1 and reader.zoned:
            return g("Add", name, _double(reader.offsets[0]))
        declared.append((f"{name}.utc_offset", np.dtype(np.float64)))
        return g("Add", name, declared[-1][0])
    starts, offsets = transitions(time_zone(reader.zone))
    steps = len(starts).bit_length()
    table = g.constant(np.array(starts + [np.nan] * (2**steps - len(starts))))  # no time reaches a NaN
    found: Any = np.zeros(1, np.int64)
    for step in reversed(range(steps)):  # a binary search
        later = g("Add", found, np.array(2**step, np.int64))
        found = g("Where", g("GreaterOrEqual", name, _take(g, table, later)), later, found)
    return g("Add", name, _take(g, np.array(offsets), found))


def _days(g: Graph, seconds: str) -> str:
    return g("Div", g("Sub", seconds, _remainder(g, seconds, DAY)), _double(DAY))


def _part(g: Graph, part: str, x: str) -> str:
    if part == "time_of_day":
        return _remainder(g, x, DAY)
    if part == "weekday":
        return _remainder(g, g("Add", _days(g, x), _double(3)), 7)
    if part == "day_of_year":
        in_cycle = _remainder(g, g("Add", _days(g, x), _double(MARCH_1968)), FOUR_YEARS)
        is_leap_day = g("Greater", in_cycle, _double(1459.5))
        return g("Where", is_leap_day, _double(364.5), _remainder(g, in_cycle, 365))
    return _days(g, x) if part == "day" else _remainder(g, _days(g, x), YEAR)


def _parts(g: Graph, numbers: str, columns: Array, date_parts: dict[str, Array]) -> str:
    x = _take(g, numbers, columns)
    for part, lines in date_parts.items():
        x = g("ScatterND", x, lines.astype(np.int64)[:, None], _part(g, part, _take(g, x, lines)))
    return x


def _quantity_blocks(g: Graph, layout: InputLayout, numbers: str) -> dict[str, str]:
    x = _parts(g, numbers, layout.quantity_column, layout.date_parts)
    is_missing = g("IsNaN", x)
    x = g("Where", is_missing, layout.centre, x)
    z = g("Div", g("Sub", x, layout.centre), layout.spread)
    z = _clip(g, z, _double(-MOST_SPREADS), _double(MOST_SPREADS))
    third = g("Div", z, _double(3))
    blocks = {"scaled": g("Div", z, g("Sqrt", g("Add", g("Mul", third, third), _double(1))))}
    if len(layout.scored):
        blocks["scores"] = _scores(g, layout, _take(g, x, layout.scored))
    if len(layout.marked):
        blocks["missing"] = _take(g, is_missing, layout.marked)
    if layout.lookups:
        blocks["value_encoding"] = _value_encodings(g, layout, numbers)
    if len(layout.bin_quantity):
        bins = g("Div", g("Sub", _take(g, x, layout.bin_quantity), layout.bin_start), layout.bin_width)
        bins = g("Sub", _clip(g, bins, _double(0), _double(1)), layout.bin_at_centre)
        blocks["piecewise_linear"] = g("Mul", g.cast(bins, np.float32), layout.bin_gain)
    return blocks


def _scores(g: Graph, layout: InputLayout, x: str) -> str:
    x = _clip(g, x, layout.first_knot, layout.last_knot)
    passed = g.sum(g.cast(g("GreaterOrEqual", x, layout.knots.T[:, :, None]), np.int32), 0)
    knot = g("Add", g.cast(passed, np.int64), layout.knot_offset.astype(np.int64) - 1)
    start, slope, height = (_take(g, a.ravel(), knot) for a in (layout.knots, layout.slopes, layout.heights))
    return g("Add", g("Mul", slope, g("Sub", x, start)), height)


def _value_encodings(g: Graph, layout: InputLayout, numbers: str) -> str:
    x = g("Add", _parts(g, numbers, layout.lookup_column, layout.lookup_parts), layout.lookup_shift)
    x, lines = g.cast(x, np.float32), []
    for line, table in enumerate(layout.lookups):
        keys, means = table.keys.tolist(), table.means.tolist()
        values = _take(g, x, np.array(line))
        lines.append(g("LabelEncoder", values, keys_floats=keys, values_floats=means, default_float=0.0))
    return _stack(g, lines)


def _codes(g: Graph, column: CategoryColumn, name: str) -> str:
    """The steps of `CategoryReader.read_cell`. Each later one here overrides those before it."""
    reader = column.reader
    # Protocol buffers hold valid UTF-8 alone.
    known = [text for text in column.categories if text and text.encode(errors="replace").decode() == text]
    exact = {text: int(reader.read_cell(text, {})) for text in ("", *known)}
    codes: Any = np.array(len(column.categories), np.int64)
    stripped = {text: int(reader.read_cell(f" {text.strip()}\u2003", {})) for text in exact}
    if isinstance(reader, CategoryReader):
        by_meaning = {_escaped(word): reader.read_meaning(word) for word in sorted(MISSING_WORDS)}
        for text in known:
            by_meaning |= dict.fromkeys(_spellings(text), reader.read_meaning(text))
        codes = _match(g, name, by_meaning, "(?i)", codes)
        stripped = {text: code for text, code in stripped.items() if code != reader.read_meaning(text)}
    codes = _match(g, name, {_escaped(text.strip()): code for text, code in stripped.items()}, "", codes)
    keys, values = list(exact), list(exact.values())
    found = g("LabelEncoder", name, keys_strings=keys, values_int64s=values, default_int64=-1)
    return g("Where", g("Less", found, np.array(0, np.int64)), codes, found)


def _escaped(text: str) -> str:
    return re.sub(r"[!-/:-@\[-`{-~]", r"\\\g<0>", text).replace("\0", r"\x00")


def _loose(text: str) -> str:
    return f"{_SPACE}+".join(map(_escaped, text.split()))


def _spellings(category: str) -> list[str]:
    """Patterns for the texts that mean this category, if letter case and outer spaces are ignored."""
    meaning, forms = meaning_of(category), [category.strip()]
    if meaning is None:  # MISSING_WORDS has it
        return []
    if isinstance(meaning, str):
        forms = [meaning] if category.isascii() else [meaning, category]
        return [_loose(unicodedata.normalize(form, text)) for text in forms for form in ("NFC", "NFD")]
    kind, value = meaning
    if kind == "number" and value % 1 == 0:
        whole = rf"{'-' if value < 0 else '[+]?' if value else '[+-]?'}0*{abs(int(value))}(?:\.0*)?"
        own = [] if re.fullmatch(whole, forms[0]) else [_escaped(forms[0])]
        return [whole, *own, *{0: ["false"], 1: ["true"]}.get(value, [])]
    if kind == "number":
        digits = [str(value), str(np.float32(value))]
        forms += [text for one in digits for text in (one, f"{one}0", f"{one}00", one.replace(".", ","))]
    else:
        day = show(value, "date")
        forms += [day, f"{day} 00:00:00", f"{day}T00:00:00", forms[0].replace(" ", "T")]
    return [_loose(text) for text in forms if meaning_of(text) == meaning]


def _match(g: Graph, name: str, codes: dict[str, int], flags: str, default: Any) -> Any:
    """The code of the pattern that each cell matches. Patterns with different codes must not overlap.

    One regular expression finds each bit of the code, so that a thousand categories need only ten.
    """
    numbers = {pattern: code + 1 for pattern, code in codes.items()}  # 0 is for no match
    total: Any = None
    for bit in range(max(numbers.values(), default=0).bit_length()):
        groups, length = defaultdict(list), 0
        for pattern in (pattern for pattern, number in numbers.items() if number >> bit & 1):
            length += len(pattern)
            groups[length // _LONGEST_REGEX].append(pattern)
        has_bit = ""
        for group in groups.values():
            matches = g("RegexFullMatch", name, pattern=f"{flags}{_SPACE}*(?:{'|'.join(group)}){_SPACE}*")
            has_bit = g("Or", has_bit, matches) if has_bit else matches
        if has_bit:
            value = g("Mul", g.cast(has_bit, np.int64), np.array(1 << bit, np.int64))
            total = g("Add", np.array(-1, np.int64) if total is None else total, value)
    return default if total is None else g("Where", g("Less", total, np.array(0, np.int64)), default, total)


def _category_blocks(g: Graph, layout: InputLayout, codes: str) -> dict[str, str]:
    blocks = {
        block: g("Equal", _take(g, codes, columns), own_codes.astype(np.int64))
        for block, (columns, own_codes) in layout.one_hot.items()
    }
    if len(layout.run_column):
        places = g("Add", _take(g, codes, layout.run_column), layout.run_offset.astype(np.int64))
        blocks["target_encoding"] = _take(g, layout.category_inputs, places)  # and the counts after them
    if layout.pairs:
        blocks["pairs"] = _pair_encodings(g, layout, codes)
    return blocks


def _pair_encodings(g: Graph, layout: InputLayout, codes: str) -> str:
    first, second = _take(g, codes, layout.pair_first), _take(g, codes, layout.pair_second)
    keys, parts = g("Add", g("Mul", first, layout.pair_stride), second), []
    for line, pair in enumerate(layout.pairs):
        own, known = _take(g, keys, np.array(line)), len(pair.keys)
        found = g(
            "LabelEncoder",
            own,
            keys_int64s=pair.keys.tolist(),
            values_int64s=range(known),
            default_int64=known,
        )
        parts.append(g("Transpose", _take(g, pair.inputs, found)))
    return g("Concat", *parts, axis=0)
