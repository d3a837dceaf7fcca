"""An encoder as ONNX nodes. They mirror `Layout`, so values are (columns, rows) until the end."""

from __future__ import annotations

import unicodedata
from typing import TYPE_CHECKING, Any

import numpy as np

from gpunn.layers.architecture import Array
from gpunn.tables.encoding import Encoder
from gpunn.tables.fitted import DAY, FOUR_YEARS, MARCH_1968, YEAR, LabelColumn
from gpunn.tables.layout import MOST_SPREADS, Layout

if TYPE_CHECKING:
    from gpunn.storage.onnx_graph import Graph


def encoder_nodes(g: Graph, encoder: Encoder) -> tuple[str, list[tuple[str, np.dtype[Any]]]]:
    """The name of the (rows, inputs) float32 result, and of each column that it reads, with its type."""
    layout = encoder.layout
    if layout.texts:
        texts = [encoder.name(column.position) for column in layout.texts]
        raise ValueError(
            f"to_onnx cannot express the free text in {texts}. Fit without those columns, or use save."
        )
    names = _input_names(encoder)
    blocks: dict[str, str] = {}
    if layout.numbers:
        blocks |= _quantity_blocks(
            g, layout, _stack(g, [names[column.position] for column in layout.numbers])
        )
    if layout.labels:
        codes = [_codes(g, column, names[column.position]) for column in layout.labels]
        blocks |= _label_blocks(g, layout, _stack(g, codes))
    inputs = g(
        "Concat", *(g.cast(blocks[name], np.float32) for name in layout.blocks if name in blocks), axis=0
    )
    if encoder.version == 1:
        inputs = _take(g, inputs, layout.column_by_column)
    types = [
        np.dtype(object if isinstance(column, LabelColumn) else np.float64) for column in encoder.columns
    ]
    return g("Transpose", inputs), list(zip(names.values(), types))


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


def _quantity_blocks(g: Graph, layout: Layout, numbers: str) -> dict[str, str]:
    x = _parts(g, numbers, layout.quantity_column, layout.date_parts)
    is_blank = g("IsNaN", x)
    x = g("Where", is_blank, layout.centre, x)
    z = g("Div", g("Sub", x, layout.centre), layout.spread)
    z = _clip(g, z, _double(-MOST_SPREADS), _double(MOST_SPREADS))
    third = g("Div", z, _double(3))
    blocks = {
        "scaled": g("Div", z, g("Sqrt", g("Add", g("Mul", third, third), _double(1)))),
        "scores": _scores(g, layout, x),
    }
    if len(layout.marked):
        blocks["blanks"] = _take(g, is_blank, layout.marked)
    if layout.lookups:
        blocks["value_means"] = _value_means(g, layout, numbers)
    if len(layout.ramp_quantity):
        ramps = g("Div", g("Sub", _take(g, x, layout.ramp_quantity), layout.ramp_start), layout.ramp_width)
        ramps = g("Sub", _clip(g, ramps, _double(0), _double(1)), layout.ramp_at_centre)
        blocks["ramps"] = g("Mul", g.cast(ramps, np.float32), layout.ramp_gain)
    return blocks


def _scores(g: Graph, layout: Layout, x: str) -> str:
    x = _clip(g, x, layout.first_knot, layout.last_knot)
    passed = g.sum(g.cast(g("GreaterOrEqual", x, layout.knots.T[:, :, None]), np.int32), 0)
    knot = g("Add", g.cast(passed, np.int64), layout.knot_offset.astype(np.int64) - 1)
    start, slope, height = (_take(g, a.ravel(), knot) for a in (layout.knots, layout.slopes, layout.heights))
    return g("Add", g("Mul", slope, g("Sub", x, start)), height)


def _value_means(g: Graph, layout: Layout, numbers: str) -> str:
    x = g("Add", _parts(g, numbers, layout.lookup_column, layout.lookup_parts), layout.lookup_shift)
    x, lines = g.cast(x, np.float32), []
    for line, table in enumerate(layout.lookups):
        keys, means = table.keys.tolist(), table.means.tolist()
        values = _take(g, x, np.array(line))
        lines.append(g("LabelEncoder", values, keys_floats=keys, values_floats=means, default_float=0.0))
    return _stack(g, lines)


def _codes(g: Graph, column: LabelColumn, name: str) -> str:
    """ONNX compares strings exactly, so the likeliest other spellings of each label are listed too."""
    spellings = {""}
    for label in filter(None, column.labels):
        bare = label.strip()
        spellings |= {
            label,
            bare,
            bare.lower(),
            bare.upper(),
            bare.title(),
            unicodedata.normalize("NFD", label),
        }
        if bare.removeprefix("-").isdecimal():
            spellings.add(f"{bare}.0")
    # Protocol buffers hold valid UTF-8 alone.
    keys = sorted(key for key in spellings if key.encode(errors="replace").decode() == key)
    codes = [int(column.reader.read_cell(key, {})) for key in keys]
    return g("LabelEncoder", name, keys_strings=keys, values_int64s=codes, default_int64=len(column.labels))


def _label_blocks(g: Graph, layout: Layout, codes: str) -> dict[str, str]:
    blocks = {}
    if len(layout.hot_column):
        blocks["one_hot"] = g("Equal", _take(g, codes, layout.hot_column), layout.hot_code.astype(np.int64))
    if len(layout.mean_column):
        places = g("Add", _take(g, codes, layout.mean_column), layout.mean_offset.astype(np.int64))
        blocks["means"] = _take(g, layout.means, places)
    return blocks
