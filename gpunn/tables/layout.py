"""From the columns' values to a network's inputs, with a few NumPy calls for all the columns together."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from gpunn.layers.architecture import Array
from gpunn.tables.fitted import PARTS, Column, LabelColumn, NumberColumn, TextColumn

BLOCKS = ("scores", "scaled", "blanks", "one_hot", "means", "text", "value_means", "ramps")
MOST_SPREADS = 1e6
_CACHED_VALUES, _LEAST_ROWS = 1 << 16, 64  # worked on at a time
# NumPy converts a Python number at every call, which on one row takes longer than the arithmetic.
_ZERO, _ONE, _THREE, _LOWEST_Z, _HIGHEST_Z = map(np.array, (0.0, 1.0, 3.0, -MOST_SPREADS, MOST_SPREADS))


class Input(NamedTuple):
    position: int  # of its column
    block: str
    part: str  # of a date
    detail: Any  # a label, or a number among its kind


class Layout:
    """Values are (columns, rows) here. Each array below has a line for each quantity, or for each input."""

    def __init__(self, columns: list[Column]) -> None:
        self.numbers = [column for column in columns if isinstance(column, NumberColumn)]
        self.labels = [column for column in columns if isinstance(column, LabelColumn)]
        self.texts = [column for column in columns if isinstance(column, TextColumn)]
        described = [one for column in columns for one in inputs_of(column)]
        order = sorted(range(len(described)), key=lambda i: BLOCKS.index(described[i].block))
        self.inputs = [described[i] for i in order]
        self.column_by_column = np.argsort(order)  # the order of format version 1
        ends = list(accumulate(sum(one.block == block for one in described) for block in BLOCKS))
        self.blocks = {block: slice(start, end) for block, start, end in zip(BLOCKS, [0, *ends], ends)}
        self._stack_quantities()
        self._stack_value_means()
        self._stack_labels()

    def _stack_quantities(self) -> None:
        parts = [(i, name) for i, column in enumerate(self.numbers) for name in column.parts]
        quantities = [self.numbers[i].parts[name] for i, name in parts]
        self.quantity_column = _indices(i for i, _ in parts)
        self.date_parts = _date_parts([name for _, name in parts])
        self.centre = _lines(q.centre for q in quantities)
        self.spread = _lines(q.spread for q in quantities)
        self.marked = _indices(line for line, q in enumerate(quantities) if q.marks_blanks)

        # A normal score is interpolated between knots. Short rows of knots end in ∞, which nothing reaches.
        knots = max((len(q.quantiles) for q in quantities), default=1)
        self.knots = np.full((len(quantities), knots), np.inf)
        self.heights, self.slopes = np.zeros((2, len(quantities), knots))
        for line, q in enumerate(quantities):
            self.knots[line, : len(q.quantiles)], self.heights[line, : len(q.scores)] = q.quantiles, q.scores
            with np.errstate(over="ignore"):
                self.slopes[line, : len(q.scores) - 1] = np.diff(q.scores) / np.diff(q.quantiles)
        self.slopes = np.nan_to_num(self.slopes)
        self.first_knot = _lines(q.quantiles[0] for q in quantities)
        self.last_knot = _lines(q.quantiles[-1] for q in quantities)
        self.knot_offset = knots * np.arange(len(quantities))[:, None]
        self._later_knots = np.ascontiguousarray(self.knots.T[1:, :, None])

        self.ramp_quantity = _indices(line for line, q in enumerate(quantities) for _ in q.edges[1:])
        self.ramp_start = _lines(edge for q in quantities for edge in q.edges[:-1])
        self.ramp_gain = _lines(q.gain for q in quantities)[self.ramp_quantity].astype(np.float32)
        with np.errstate(over="ignore"):
            self.ramp_width = _lines(width for q in quantities for width in np.diff(q.edges))
            self.ramp_at_centre = self._ramps(self.centre)

    def _stack_value_means(self) -> None:
        self.lookups = [table for column in self.numbers for table in column.value_means]
        self.lookup_column = _indices(i for i, column in enumerate(self.numbers) for _ in column.value_means)
        self.lookup_parts = _date_parts([table.part for table in self.lookups])
        self.lookup_shift = _lines(table.shift for table in self.lookups)
        # One sorted array serves all the tables: a key's upper half is its table, its lower the value.
        self._lookup_table = np.arange(len(self.lookups), dtype=np.int64)[:, None] << 32
        keys = [high | table.keys.view(np.uint32) for high, table in zip(self._lookup_table, self.lookups)]
        all_keys = np.concatenate([*keys, [np.iinfo(np.int64).max]])
        means = np.concatenate([*(table.means for table in self.lookups), [0]], dtype=np.float32)
        order = np.argsort(all_keys)
        self._lookup_keys, self._lookup_means = all_keys[order], means[order]

    def _stack_labels(self) -> None:
        self.hot_column = _indices(i for i, column in enumerate(self.labels) for _ in range(column.one_hot))
        self.hot_code = np.array([code for c in self.labels for code in range(c.one_hot)], np.int32)[:, None]
        # One run of `means` for each input, which ends in the overall mean, 0, for a new label or blank.
        runs = [(i, np.append(run, [0, 0])) for i, column in enumerate(self.labels) for run in column.means.T]
        self.mean_column = _indices(i for i, _ in runs)
        self.mean_offset = _indices(accumulate((len(run) for _, run in runs), initial=0))[:-1, None]
        self.means = np.concatenate([np.empty(0), *(run for _, run in runs)], dtype=np.float32)

    def fill(self, out: Array, numbers: Array, codes: Array) -> None:
        """Write all but the text's inputs into `out`, which is (rows, inputs)."""
        step = max(_LEAST_ROWS, _CACHED_VALUES // out.shape[1])
        with np.errstate(over="ignore", invalid="ignore"):
            for start in range(0, len(out), step):
                rows = slice(start, start + step)
                if self.numbers:
                    self._fill_quantities(out[rows].T, numbers[:, rows])
                if self.lookups:
                    out[rows, self.blocks["value_means"]] = self._value_means(numbers[:, rows]).T
                if self.labels:
                    self._fill_labels(out[rows].T, codes[:, rows])

    def _fill_quantities(self, out: Array, numbers: Array) -> None:
        x, blocks = _take_parts(numbers, self.quantity_column, self.date_parts), self.blocks
        is_blank = np.isnan(x)
        np.copyto(x, self.centre, where=is_blank)
        if len(self.marked):
            out[blocks["blanks"]] = is_blank.take(self.marked, axis=0)
        z = _clip((x - self.centre) / self.spread, _LOWEST_Z, _HIGHEST_Z)
        out[blocks["scaled"]] = z / np.sqrt(_ONE + np.square(z / _THREE))
        out[blocks["scores"]] = self._scores(x)
        if len(self.ramp_quantity):
            ramps = self._ramps(x)
            ramps -= self.ramp_at_centre
            out[blocks["ramps"]] = self.ramp_gain * ramps.astype(np.float32)

    def _scores(self, x: Array) -> Array:
        """As np.interp would for each quantity."""
        x = np.minimum(np.maximum(x, self.first_knot), self.last_knot)
        passed = np.add.reduce((x >= self._later_knots).view(np.uint8), axis=0, dtype=np.uint8)
        knot = self.knot_offset + passed
        return self.slopes.take(knot) * (x - self.knots.take(knot)) + self.heights.take(knot)

    def _ramps(self, x: Array) -> Array:
        ramps = x.take(self.ramp_quantity, axis=0)
        ramps -= self.ramp_start
        ramps /= self.ramp_width
        return _clip(ramps, _ZERO, _ONE)

    def _value_means(self, numbers: Array) -> Array:
        x = _take_parts(numbers, self.lookup_column, self.lookup_parts) + self.lookup_shift
        keys = self._lookup_table | x.astype(np.float32).view(np.uint32)
        nearest = self._lookup_keys.searchsorted(keys)
        return self._lookup_means.take(nearest) * (self._lookup_keys.take(nearest) == keys)

    def _fill_labels(self, out: Array, codes: Array) -> None:
        out[self.blocks["one_hot"]] = codes.take(self.hot_column, axis=0) == self.hot_code
        if len(self.mean_column):
            out[self.blocks["means"]] = self.means.take(
                self.mean_offset + codes.take(self.mean_column, axis=0)
            )


def inputs_of(column: Column) -> list[Input]:
    position = column.position
    if isinstance(column, TextColumn):
        estimates = range(column.projection.shape[1] - column.topics)
        topics = [Input(position, "text", "topic", i) for i in range(column.topics)]
        return topics + [Input(position, "text", "estimate", i) for i in estimates]
    if isinstance(column, LabelColumn):
        one_hot = [Input(position, "one_hot", "", label) for label in column.labels[: column.one_hot]]
        return one_hot + [Input(position, "means", "", i) for i in range(column.means.shape[1])]
    inputs = []
    for part, quantity in column.parts.items():
        blocks = ["scaled", "scores", "blanks"] if quantity.marks_blanks else ["scaled", "scores"]
        inputs += [Input(position, block, part, None) for block in blocks]
        inputs += [Input(position, "ramps", part, i) for i in range(len(quantity.edges) - 1)]
    tables = enumerate(column.value_means)
    return inputs + [Input(position, "value_means", table.part, i) for i, table in tables]


def _date_parts(parts: list[str]) -> dict[str, Array]:
    """The lines of each part that is not a column's value itself."""
    derived = [part for part in dict.fromkeys(parts) if part not in ("value", "time")]
    return {name: _indices(line for line, part in enumerate(parts) if part == name) for name in derived}


def _take_parts(numbers: Array, columns: Array, date_parts: dict[str, Array]) -> Array:
    x = numbers.take(columns, axis=0)
    for part, lines in date_parts.items():
        x[lines] = PARTS[part](x.take(lines, axis=0))
    return x


def _clip(x: Array, low: Any, high: Any) -> Array:
    """In place. On a single row np.clip takes several times as long."""
    return np.minimum(np.maximum(x, low, out=x), high, out=x)


def _indices(values: Iterable[int]) -> Array:
    return np.fromiter(values, np.intp)


def _lines(values: Iterable[float]) -> Array:
    return np.fromiter(values, np.float64)[:, None]
