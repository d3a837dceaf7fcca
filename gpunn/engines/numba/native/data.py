"""The ops that read the user's data: the gather, and the first layer's sparse products.

`stored` is the dtype in which the data lies; with `looks_up`, that of an index into the source's table.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from gpunn.engines.numba.native.instructions import jit, pointer, prefetch, record
from gpunn.engines.numba.native.vectors import (
    REGISTER_LANES,
    load,
    load_first,
    multiply_add,
    repeated,
    store,
    store_first,
    where,
    zeros,
)
from gpunn.engines.numba.records import (
    CACHE_LINE,
    CHOOSE_ROWS,
    EPOCH,
    ONE_HOT,
    READ_ROWS,
    SOURCE,
    SPARSE,
    STEP,
    WRITE_LINES,
)

_AHEAD = 8  # rows: shuffled ones come from main memory, which is this far away
_ENTRIES_AHEAD = 4  # of a sparse row
_PREFETCHED_BYTES = 1024  # of a row; the CPU follows a longer one by itself


def choose_rows(dtype: Any) -> Any:
    """Rows of weight zero become row −1, which is read as zeros: what they hold must not overflow a sum."""

    def op(arguments: int, step: int) -> None:
        c = record(arguments, CHOOSE_ROWS)
        epoch, first = record(c.epoch, EPOCH), record(step, STEP).batch * c.batch + c.first
        order, given = pointer(epoch.order, np.int32), pointer(epoch.weights, np.float64)
        rows, weights = pointer(c.rows, np.int64), pointer(c.weights, dtype)
        for b in range(c.count):
            weights[b] = given[first + b] if epoch.weights else order[first + b] >= 0
            rows[b] = order[first + b] if weights[b] else -1

    return op


def _reader(stored: Any, looks_up: bool) -> Any:
    if looks_up:
        return jit(lambda table, address: pointer(table, np.float64)[pointer(address, stored)[0]])
    return jit(lambda table, address: pointer(address, stored)[0])


def read_rows(dtype: Any, stored: Any, looks_up: bool) -> Any:
    """One line of `out` for each row of the batch."""
    read, size = _reader(stored, looks_up), np.dtype(stored).itemsize

    def op(arguments: int, step: int) -> None:
        r = record(arguments, READ_ROWS)
        source, rows, columns = record(r.source, SOURCE), pointer(r.rows, np.int64), r.columns
        across, table = source.across, source.table
        scaling = pointer(r.scaling + 16 * columns * record(step, STEP).model, np.float64)
        if (
            columns == 1 and not r.scaling
        ):  # with no loop inside, the loads of many rows overlap by themselves
            for b in range(r.count):
                value = read(table, source.address + max(0, rows[b]) * source.down)
                pointer(r.out + b * r.pitch, dtype)[0] = value if rows[b] >= 0 else 0
            return
        row_bytes = min(_PREFETCHED_BYTES, (columns - 1) * across + 64)
        for b in range(-_AHEAD, r.count):
            if b + _AHEAD < r.count:
                for offset in range(0, row_bytes, 64):
                    prefetch(source.address + rows[b + _AHEAD] * source.down + offset)
            if b < 0:
                continue
            start, out = source.address + rows[b] * source.down, pointer(r.out + b * r.pitch, dtype)
            if rows[b] < 0:
                for i in range(columns):
                    out[i] = 0
            elif r.scaling:
                for i in range(columns):
                    out[i] = (read(table, start + i * across) - scaling[i]) * scaling[columns + i]
            elif across == size and not looks_up:  # this loop is vectorised
                values = pointer(start, stored)
                for i in range(columns):
                    out[i] = values[i]
            else:
                for i in range(columns):
                    out[i] = read(table, start + i * across)

    return op


def one_hot(dtype: Any) -> Any:
    size, lanes = np.dtype(dtype).itemsize, REGISTER_LANES[dtype]

    def op(arguments: int, step: int) -> None:
        o = record(arguments, ONE_HOT)
        source, rows, labels = record(o.source, SOURCE), pointer(o.rows, np.int64), pointer(o.labels, dtype)
        for b in range(o.count):
            labels[b] = pointer(source.address + rows[b] * source.down, np.int32)[0] if rows[b] >= 0 else -1
        scaling = pointer(o.scaling + 16 * o.classes * record(step, STEP).model, np.float64)
        zero = zeros(dtype, lanes)
        for k in range(o.classes):
            shift, factor = (scaling[k], scaling[o.classes + k]) if o.scaling else (0.0, 1.0)
            for at in range(0, o.count * size, lanes * size):
                is_label = load(o.labels + at, zero) == k
                store(o.out + k * o.pitch + at, where(is_label, (1 - shift) * factor, (0 - shift) * factor))

    return op


def _sparse_readers(dtype: Any, stored: Any, looks_up: bool, index: Any, start: Any) -> tuple[Any, ...]:
    """For a CSR matrix: the entries of a row, an entry's line of Θᵀ, its value, and a prefetch."""
    read, size = _reader(stored, looks_up), np.dtype(dtype).itemsize

    def entries(s: Any, row: int) -> Any:
        if row < 0:
            return range(0, 0)
        starts = record(s.starts, SOURCE)
        at = starts.address + row * starts.down
        return range(np.int64(pointer(at, start)[0]), np.int64(pointer(at + starts.down, start)[0]))

    def line(s: Any, entry: int) -> Any:
        indices = record(s.indices, SOURCE)
        return s.theta + (1 + pointer(indices.address + entry * indices.down, index)[0]) * s.units * size

    def value(s: Any, entry: int) -> Any:
        values = record(s.values, SOURCE)
        return dtype(read(values.table, values.address + entry * values.down))

    line = jit(line)

    def ask_ahead(s: Any, entry: int, end: int, offset: int) -> None:
        """A row's lines lie anywhere in a matrix that is seldom in the cache."""
        if entry + _ENTRIES_AHEAD < end:
            start = line(s, entry + _ENTRIES_AHEAD) + offset
            for at in range(0, min(_PREFETCHED_BYTES, s.units * size + CACHE_LINE - 1), CACHE_LINE):
                prefetch(start + at)

    return jit(entries), line, jit(value), jit(ask_ahead)


def sparse_product(dtype: Any, *storage: Any) -> Any:
    """Each of `lines` becomes [1, x] Θᵀ for its row."""
    entries, line, value, ask_ahead = _sparse_readers(dtype, *storage)
    size, lanes = np.dtype(dtype).itemsize, REGISTER_LANES[dtype]

    def op(arguments: int, step: int) -> None:
        s, offset, zero = record(arguments, SPARSE), record(step, STEP).offset, zeros(dtype, lanes)
        units = s.units
        for b in range(s.count):
            out = s.lines + b * s.pitch
            for i in range(0, units, lanes):
                store(out + i * size, load_first(s.theta + offset + i * size, zero, units - i))
            own = entries(s, pointer(s.rows, np.int64)[b])
            for entry in own:
                ask_ahead(s, entry, own.stop, offset)
                weights, x = line(s, entry) + offset, repeated(value(s, entry), zero)
                for i in range(0, units, lanes):
                    theta = load_first(weights + i * size, zero, units - i)
                    store(out + i * size, multiply_add(x, theta, load(out + i * size, zero)))

    return op


def sparse_outer_product(dtype: Any, *storage: Any) -> Any:
    """`theta`, a gradient, becomes [1, x]ᵀ `lines`. Only what the last batch wrote needs clearing."""
    entries, line, value, ask_ahead = _sparse_readers(dtype, *storage)
    size, lanes = np.dtype(dtype).itemsize, REGISTER_LANES[dtype]

    @jit
    def clear(out: int, units: int) -> None:
        """The last store overlaps the one before it, as a masked store is slow on AMD's CPUs."""
        if units < lanes:
            store_first(out, zeros(dtype, lanes), units)
        else:
            for i in range(0, units, lanes):
                store(out + min(i, units - lanes) * size, zeros(dtype, lanes))

    @jit
    def add_multiple(out: int, factor: Any, delta: int, units: int) -> None:
        zero, whole = zeros(dtype, lanes), units - units % lanes
        for at in range(0, whole * size, lanes * size):
            store(out + at, multiply_add(factor, load(delta + at, zero), load(out + at, zero)))
        for i in range(whole, units):  # one by one, again to avoid a masked store
            pointer(out, dtype)[i] += factor * pointer(delta, dtype)[i]

    def op(arguments: int, step: int) -> None:
        s = record(arguments, SPARSE)
        rows, earlier_rows = pointer(s.rows, np.int64), pointer(s.earlier_rows, np.int64)
        clear(s.theta, s.units)
        for b in range(s.count):
            own = entries(s, earlier_rows[b])
            for entry in own:
                ask_ahead(s, entry, own.stop, 0)
                clear(line(s, entry), s.units)
            earlier_rows[b] = rows[b]
        for b in range(s.count):
            add_multiple(s.theta, dtype(1), s.lines + b * s.pitch, s.units)
            own = entries(s, rows[b])
            for entry in own:
                ask_ahead(s, entry, own.stop, 0)
                add_multiple(line(s, entry), value(s, entry), s.lines + b * s.pitch, s.units)

    return op


def write_lines(dtype: Any) -> Any:
    """Copy a step's result to its place among those of all the steps and models."""

    def op(arguments: int, step: int) -> None:
        w, s = record(arguments, WRITE_LINES), record(step, STEP)
        first = w.out + s.model * w.model_pitch + s.batch // w.models * w.step_pitch
        for line in range(w.lines):
            source, out = (
                pointer(w.source + line * w.source_pitch, dtype),
                pointer(first + line * w.line_pitch, dtype),
            )
            for row in range(w.count):
                out[row] = source[row]

    return op
