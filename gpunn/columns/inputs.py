"""From the columns' values to a network's inputs, with a few NumPy calls for all the columns together."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from gpunn.columns.fitted import PARTS, CategoryColumn, Column, NumberColumn, TextColumn
from gpunn.program.parameters import Array

# The kinds of input in their order, each with the suffix of its inputs' names.
BLOCKS = {
    "scores": "score",
    "scaled": "",
    "missing": "missing",
    "one_hot": "",
    "target_encoding": "target",
    "counts": "count",
    "pairs": "",
    "text": "",
    "partial_one_hot": "",
    "value_encoding": "target",
    "piecewise_linear": "bin",
}
MOST_SPREADS = 1e6
_CACHED_VALUES, _LEAST_ROWS = 1 << 16, 64  # worked on at a time
# NumPy converts a Python number at every call, which on one row takes longer than the arithmetic.
_ZERO, _ONE, _THREE, _LOWEST_Z, _HIGHEST_Z = map(np.array, (0.0, 1.0, 3.0, -MOST_SPREADS, MOST_SPREADS))


class Input(NamedTuple):
    position: int  # of its column
    block: str
    part: str  # of a date
    detail: Any  # a category, or the number of the input among those of its kind
    other: int | None = None  # the position of a pair's second column


class InputLayout:
    """The fitted columns, stacked into arrays that have a line for each quantity or for each input.

    Values are transposed here: they are (columns, rows).
    """

    def __init__(self, columns: list[Column]) -> None:
        self.numbers = [column for column in columns if isinstance(column, NumberColumn)]
        self.categories = [column for column in columns if isinstance(column, CategoryColumn)]
        self.texts = [column for column in columns if isinstance(column, TextColumn)]
        self.columns: list[Column] = [*self.numbers, *self.categories, *self.texts]
        described = [one for column in columns for one in inputs_of(column)]
        order = sorted(range(len(described)), key=lambda i: list(BLOCKS).index(described[i].block))
        self.inputs = [described[i] for i in order]
        self.column_by_column = np.argsort(order)  # the order of format version 1
        ends = list(accumulate(sum(one.block == block for one in described) for block in BLOCKS))
        self.blocks = {block: slice(start, end) for block, start, end in zip(BLOCKS, [0, *ends], ends)}
        self._stack_quantities()
        self._stack_value_encodings()
        self._stack_categories()
        self._stack_pairs()

    def _stack_quantities(self) -> None:
        parts = [(i, name) for i, column in enumerate(self.numbers) for name in column.parts]
        quantities = [self.numbers[i].parts[name] for i, name in parts]
        self.quantity_column = _indices(i for i, _ in parts)
        profiles = [column.profile for column in self.numbers if column.profile]
        self.bounds = np.reshape([(one.low, one.high, one.tiny) for one in profiles], (-1, 3)).T[:, :, None]
        self.date_parts = _date_parts([name for _, name in parts])
        self.centre = _lines(q.centre for q in quantities)
        self.spread = _lines(q.spread for q in quantities)
        self.marked = _indices(line for line, q in enumerate(quantities) if q.marks_missing)

        self.bin_quantity = _indices(line for line, q in enumerate(quantities) for _ in q.edges[1:])
        self.bin_start = _lines(edge for q in quantities for edge in q.edges[:-1])
        self.bin_gain = _lines(q.gain for q in quantities)[self.bin_quantity].astype(np.float32)
        with np.errstate(over="ignore"):
            self.bin_width = _lines(width for q in quantities for width in np.diff(q.edges))
            self.bin_at_centre = self._bins(self.centre)

        # A normal score is interpolated between knots. Short rows of knots end in ∞, which nothing reaches.
        self.scored = _indices(line for line, q in enumerate(quantities) if len(q.scores))
        quantities = [quantities[line] for line in self.scored]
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

    def _stack_value_encodings(self) -> None:
        self.lookups = [table for column in self.numbers for table in column.value_encodings]
        self.lookup_column = _indices(
            i for i, column in enumerate(self.numbers) for _ in column.value_encodings
        )
        self.lookup_parts = _date_parts([table.part for table in self.lookups])
        self.lookup_shift = _lines(table.shift for table in self.lookups)
        # One sorted array serves all the tables: a key's upper half is its table, its lower the value.
        self._lookup_table = np.arange(len(self.lookups), dtype=np.int64)[:, None] << 32
        keys = [high | table.keys.view(np.uint32) for high, table in zip(self._lookup_table, self.lookups)]
        all_keys = np.concatenate([*keys, [np.iinfo(np.int64).max]])
        means = np.concatenate([*(table.means for table in self.lookups), [0]], dtype=np.float32)
        order = np.argsort(all_keys)
        self._lookup_keys, self._lookup_means = all_keys[order], means[order]

    def _stack_categories(self) -> None:
        self.new_code = _indices(len(column.categories) for column in self.categories)[:, None]
        self.missing_code = _indices(int(one.reader.read_cell(None, {})) for one in self.categories)[:, None]
        self.one_hot: dict[
            str, tuple[Array, Array]
        ] = {}  # for each such block, its inputs' columns and their codes
        for block in ("one_hot", "partial_one_hot"):
            columns = [(i, one) for i, one in enumerate(self.categories) if _one_hot_block(one) == block]
            if hot := [(i, code) for i, column in columns for code in range(column.one_hot)]:
                self.one_hot[block] = _indices(i for i, _ in hot), np.array(hot, np.int32)[:, 1:].copy()
        # Each target encoding, and then each count, has a run of `category_inputs`. The last two values of a
        # run are for a new category and for a missing one.
        runs = [
            (i, np.append(run, [0, 0]))
            for i, column in enumerate(self.categories)
            for run in column.target_encoding.T
        ]
        runs += [
            (i, np.append(column.counts, column.counts[-1]))
            for i, column in enumerate(self.categories)
            if column.counts is not None
        ]
        self._looked_up = slice(self.blocks["target_encoding"].start, self.blocks["counts"].stop)
        self.run_column = _indices(i for i, _ in runs)
        self.run_offset = _indices(accumulate((len(run) for _, run in runs), initial=0))[:-1, None]
        self.category_inputs = np.concatenate([np.empty(0), *(run for _, run in runs)], dtype=np.float32)

    def _stack_pairs(self) -> None:
        line_of = {column.position: i for i, column in enumerate(self.categories)}
        self.pairs = [pair for column in self.categories for pair in column.pairs]
        self.pair_first = _indices(i for i, column in enumerate(self.categories) for _ in column.pairs)
        self.pair_second = _indices(line_of[pair.other] for pair in self.pairs)
        if not self.pairs:
            return
        # One sorted array serves all the pairs. Each has a range of keys, whose last stands for any other.
        self.pair_stride = self.new_code[self.pair_second].astype(np.int64) + 2
        ends = np.cumsum((self.new_code[self.pair_first] + 2) * self.pair_stride)
        self._pair_offset = np.append(0, ends[:-1])[:, None]
        self._pair_keys = np.concatenate(
            [
                np.append(pair.keys + start, end - 1)
                for pair, start, end in zip(self.pairs, self._pair_offset, ends)
            ]
        )
        self._other_pair = self._pair_keys.searchsorted(ends - 1)[:, None]
        self._pair_inputs = np.concatenate([pair.inputs for pair in self.pairs])

    def fill(self, out: Array, numbers: Array, codes: Array) -> None:
        """Write all but the text's inputs into `out`, which is (rows, inputs)."""
        step = max(_LEAST_ROWS, _CACHED_VALUES // out.shape[1])
        with np.errstate(over="ignore", invalid="ignore"):
            for start in range(0, len(out), step):
                rows = slice(start, start + step)
                if self.numbers:
                    self._fill_quantities(out[rows].T, numbers[:, rows])
                if self.lookups:
                    out[rows, self.blocks["value_encoding"]] = self._value_encodings(numbers[:, rows]).T
                if self.categories:
                    self._fill_categories(out[rows].T, codes[:, rows])

    def _fill_quantities(self, out: Array, numbers: Array) -> None:
        x, blocks = _take_parts(numbers, self.quantity_column, self.date_parts), self.blocks
        is_missing = np.isnan(x)
        np.copyto(x, self.centre, where=is_missing)
        if len(self.marked):
            out[blocks["missing"]] = is_missing.take(self.marked, axis=0)
        z = _clip((x - self.centre) / self.spread, _LOWEST_Z, _HIGHEST_Z)
        out[blocks["scaled"]] = z / np.sqrt(_ONE + np.square(z / _THREE))
        if len(self.scored):
            out[blocks["scores"]] = self._scores(x.take(self.scored, axis=0))
        if len(self.bin_quantity):
            bins = self._bins(x)
            bins -= self.bin_at_centre
            out[blocks["piecewise_linear"]] = self.bin_gain * bins.astype(np.float32)

    def _scores(self, x: Array) -> Array:
        """The same as np.interp for each quantity."""
        x = np.minimum(np.maximum(x, self.first_knot), self.last_knot)
        passed = np.add.reduce((x >= self._later_knots).view(np.uint8), axis=0, dtype=np.uint8)
        knot = self.knot_offset + passed
        return self.slopes.take(knot) * (x - self.knots.take(knot)) + self.heights.take(knot)

    def _bins(self, x: Array) -> Array:
        bins = x.take(self.bin_quantity, axis=0)
        bins -= self.bin_start
        bins /= self.bin_width
        return _clip(bins, _ZERO, _ONE)

    def _value_encodings(self, numbers: Array) -> Array:
        x = _take_parts(numbers, self.lookup_column, self.lookup_parts) + self.lookup_shift
        keys = self._lookup_table | x.astype(np.float32).view(np.uint32)
        nearest = self._lookup_keys.searchsorted(keys)
        return self._lookup_means.take(nearest) * (self._lookup_keys.take(nearest) == keys)

    def _fill_categories(self, out: Array, codes: Array) -> None:
        for block, (columns, own_codes) in self.one_hot.items():
            out[self.blocks[block]] = codes.take(columns, axis=0) == own_codes
        if len(self.run_column):
            out[self._looked_up] = self.category_inputs.take(
                self.run_offset + codes.take(self.run_column, axis=0)
            )
        if self.pairs:
            keys = codes.take(self.pair_first, axis=0) * self.pair_stride + self._pair_offset
            keys += codes.take(self.pair_second, axis=0)
            nearest = self._pair_keys.searchsorted(keys)
            found = np.where(self._pair_keys.take(nearest) == keys, nearest, self._other_pair)
            out[self.blocks["pairs"]] = self._pair_inputs.take(found.T, axis=0).reshape(out.shape[1], -1).T


def inputs_of(column: Column) -> list[Input]:
    position = column.position
    if isinstance(column, TextColumn):
        estimates = range(column.projection.shape[1] - column.topics)
        topics = [Input(position, "text", "topic", i) for i in range(column.topics)]
        return topics + [Input(position, "text", "estimate", i) for i in estimates]
    if isinstance(column, CategoryColumn):
        inputs = [
            Input(position, _one_hot_block(column), "", name) for name in column.categories[: column.one_hot]
        ]
        inputs += [Input(position, "target_encoding", "", i) for i in range(column.target_encoding.shape[1])]
        if column.counts is not None:
            inputs.append(Input(position, "counts", "", None))
        for pair in column.pairs:
            inputs += [
                Input(position, "pairs", "target", i, pair.other) for i in range(pair.inputs.shape[1] - 1)
            ]
            inputs.append(Input(position, "pairs", "count", None, pair.other))
        return inputs
    inputs = []
    for part, quantity in column.parts.items():
        blocks = ["scaled"] + ["scores"] * bool(len(quantity.scores)) + ["missing"] * quantity.marks_missing
        inputs += [Input(position, block, part, None) for block in blocks]
        inputs += [Input(position, "piecewise_linear", part, i) for i in range(len(quantity.edges) - 1)]
    tables = enumerate(column.value_encodings)
    return inputs + [Input(position, "value_encoding", table.part, i) for i, table in tables]


def _one_hot_block(column: CategoryColumn) -> str:
    """An ID's one-hot inputs are many and invite overfitting. They come late, so a network can omit them."""
    return "one_hot" if column.counts is None else "partial_one_hot"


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
