"""A grid's ops: the lookup, the scatter-add, and the update of the entries that a batch touched.

They work on one level at a time, so that its entries stay in the cache. The corners of a block of rows are
found with a vector of rows at a time. The entries are then read or added to with a vector of features.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types

from gpunn.engines.numba.native.instructions import I32, call, instruction, jit, pointer, prefetch, record
from gpunn.engines.numba.native.vectors import (
    REGISTER_LANES,
    Register,
    load,
    load_repeated,
    multiply_add,
    repeated,
    store,
    where,
    zeros,
)
from gpunn.engines.numba.records import (
    CACHE_LINE,
    GRID_BLOCK,
    LOOKUP,
    MARK_UNTOUCHED,
    SCATTER_ADD,
    STEP,
    UPDATE,
    UPDATE_ENTRIES,
    UPDATED_BLOCK,
)

_AHEAD = 16  # entries, which come from anywhere in a table that may be larger than the cache
_GOLDEN_RATIO = 0x9E3779B1  # times 2³², less its whole part: it spreads neighbouring entries over the slots


class _Gradient(NamedTuple):
    """Copied from an op's record, which would be read again after every store."""

    sums: int
    keys: int
    slots: int
    touched: int


@instruction
def _truncated(context: Any, x: Any) -> Any:
    """As uint32, for numbers from 0 to 2³¹."""
    whole = Register(types.uint32, x.lanes)
    return whole(x), lambda c, b, s, a: b.fptosi(a[0], ir.VectorType(I32, x.lanes))


@instruction
def _converted(context: Any, whole: Any, like: Any) -> Any:
    return like(whole, like), lambda c, b, s, a: b.sitofp(a[0], a[1].type)


def _lane_addresses(builder: Any, address: Any, pitch: Any, kind: Any) -> list[Any]:
    places = (builder.add(address, builder.mul(pitch, pitch.type(lane))) for lane in range(kind.count))
    return [builder.inttoptr(place, kind.element.as_pointer()) for place in places]


@instruction
def _load_column(context: Any, address: Any, pitch: Any, like: Any) -> Any:
    """One number from each of some lines."""

    def emit(c: Any, b: Any, s: Any, a: Any) -> Any:
        column = a[2]
        for lane, place in enumerate(_lane_addresses(b, a[0], a[1], column.type)):
            column = b.insert_element(column, b.load(place), I32(lane))
        return column

    return like(types.int64, types.int64, like), emit


@instruction
def _store_column(context: Any, address: Any, pitch: Any, x: Any) -> Any:
    def emit(c: Any, b: Any, s: Any, a: Any) -> None:
        for lane, place in enumerate(_lane_addresses(b, a[0], a[1], a[2].type)):
            b.store(b.extract_element(a[2], I32(lane)), place)

    return types.void(types.int64, types.int64, x), emit


def _corner_finder(dtype: Any, dimensions: int) -> Any:
    size, lanes = np.dtype(dtype).itemsize, REGISTER_LANES[dtype]

    def find_corners(g: Any, level_address: int, first: int, count: int) -> None:
        """Fill `entries` and `weights`, each (corners, GRID_BLOCK), for so many rows from the first."""
        level, zero, whole = pointer(level_address, np.uint32), zeros(dtype, lanes), zeros(np.uint32, lanes)
        cells, mask = repeated(level[0], zero), level[2]
        x, pitch, entries, weights = g.x + first * size, g.pitch, g.entries, g.weights
        for row in range(0, count, lanes):
            store(entries + 4 * row, whole)
            store(weights + size * row, zero + 1)
            for axis in range(dimensions):
                coordinate = load(x + axis * pitch + size * row, zero)
                place = where(coordinate > 0, where(coordinate < 1, coordinate, 1), 0) * cells
                cell = _truncated(where(place < cells, place, cells - 1))
                upper, stride = place - _converted(cell, zero), level[3 + axis]
                term = cell * stride
                for corner in range(1 << axis):  # each axis doubles the corners
                    low, high = corner * GRID_BLOCK + row, (corner + (1 << axis)) * GRID_BLOCK + row
                    entry, weight = load(entries + 4 * low, whole), load(weights + size * low, zero)
                    store(entries + 4 * low, (entry ^ term) & mask if mask else entry + term)
                    store(
                        entries + 4 * high,
                        (entry ^ (term + stride)) & mask if mask else entry + term + stride,
                    )
                    store(weights + size * low, weight * (1 - upper))
                    store(weights + size * high, weight * upper)

    return jit(find_corners)


def lookup(dtype: Any, dimensions: int, features: int) -> Any:
    size, corners, find_corners = np.dtype(dtype).itemsize, 1 << dimensions, _corner_finder(dtype, dimensions)

    def op(arguments: int, step: int) -> None:
        g, zero = record(arguments, LOOKUP), zeros(dtype, features)
        entries, weights, pitch = pointer(g.entries, np.uint32), g.weights, g.pitch
        for number in range(g.levels):
            level = g.level + number * 4 * (3 + dimensions)
            table = g.table + record(step, STEP).offset + pointer(level, np.uint32)[1] * features * size
            # A level that the rows will mostly read comes into the cache sooner in order than at random.
            level_bytes = pointer(g.sizes, np.int64)[number] * features * size
            for at in range(0, level_bytes if level_bytes <= g.rows * CACHE_LINE * 2 else 0, CACHE_LINE):
                prefetch(table + at)
            for first in range(0, g.rows, GRID_BLOCK):
                count, out = min(GRID_BLOCK, g.rows - first), g.out + number * features * pitch + first * size
                find_corners(g, level, first, count)
                for row in range(count):
                    total = zero
                    for corner in range(corners):
                        at = corner * GRID_BLOCK + row
                        values = load(table + entries[at] * features * size, zero)
                        total = multiply_add(load_repeated(weights + at * size, zero), values, total)
                    _store_column(out + row * size, pitch, total)

    return op


def _adders(dtype: Any, features: int) -> dict[bool, Any]:
    """For each way of keeping a level's gradient, the function that adds weight · error to an entry's."""
    width = features * np.dtype(dtype).itemsize

    def add_in_place(g: Any, found: Any, entry: int, weight: Any, error: Any) -> Any:
        total = load(g.sums + entry * width, error)
        store(g.sums + entry * width, multiply_add(weight, error, where(total == total, total, 0)))
        return found

    def add_to_slot(g: Any, found: Any, entry: int, weight: Any, error: Any) -> Any:
        keys, slot = pointer(g.keys, np.int32), (entry * _GOLDEN_RATIO & 0xFFFFFFFF) * g.slots >> 32
        while (keys[slot] >= 0) & (keys[slot] != entry):
            slot = (slot + 1) & (g.slots - 1)
        pointer(g.touched, np.int32)[found] = slot  # and kept only if it is new, with no branch to mispredict
        found += keys[slot] < 0
        keys[slot] = entry
        store(g.sums + slot * width, multiply_add(weight, error, load(g.sums + slot * width, error)))
        return found

    return {True: add_in_place, False: add_to_slot}


def scatter_add(dtype: Any, dimensions: int, features: int, is_swept: bool) -> Any:
    """Adds some rows to one level's gradient. engines/numba/grid.py describes the two ways of keeping it."""
    size, corners, find_corners = np.dtype(dtype).itemsize, 1 << dimensions, _corner_finder(dtype, dimensions)
    add = jit(_adders(dtype, features)[is_swept])

    def op(arguments: int, step: int) -> None:
        g, zero = record(arguments, SCATTER_ADD), zeros(dtype, features)
        entries, weights, pitch = pointer(g.entries, np.uint32), g.weights, g.pitch
        row_weights, errors, found = pointer(g.row_weights, dtype), g.error, pointer(g.found, np.int64)[0]
        gradient = _Gradient(g.sums, g.keys, g.slots, g.touched)
        for first in range(0, g.rows, GRID_BLOCK):
            count = min(GRID_BLOCK, g.rows - first)
            find_corners(g, g.level, first, count)
            for row in range(count):
                if row_weights[first + row]:
                    error = _load_column(errors + (first + row) * size, pitch, zero)
                    for corner in range(corners):
                        at = corner * GRID_BLOCK + row
                        weight = load_repeated(weights + at * size, zero)
                        found = add(gradient, found, np.int64(entries[at]), weight, error)
        pointer(g.found, np.int64)[0] = found

    return op


def mark_untouched(dtype: Any) -> Any:
    def op(arguments: int, step: int) -> None:
        m = record(arguments, MARK_UNTOUCHED)
        sums = pointer(m.sums, dtype)
        for i in range(m.count):
            sums[i] = np.nan

    return op


def update_entries(dtype: Any, features: int, moments: int) -> Any:
    """Copies some touched entries side by side, has the usual update op move them, and puts them back.

    It leaves the hash table empty.
    """
    width = features * np.dtype(dtype).itemsize

    def op(arguments: int, step_address: int) -> None:
        u, step, zero = record(arguments, UPDATE_ENTRIES), record(step_address, STEP), zeros(dtype, features)
        block, offset, found = record(u.block, UPDATE), step.offset, pointer(u.found, np.int64)[0]
        theta, moment, pitch, sums = u.theta + offset, u.moments + offset, u.moments_pitch, u.sums
        keys, touched = pointer(u.keys, np.int32), pointer(u.touched, np.int32)
        own_theta, own_gradient, own_moment = block.theta, block.gradient, block.moments
        step.offset = 0  # the block is the same for all the models
        for first in range(0, found, UPDATED_BLOCK):
            count = min(UPDATED_BLOCK, found - first)
            for i in range(count):
                slot, ahead = touched[first + i], keys[touched[first + i + _AHEAD]] * width
                at, to = keys[slot] * width, i * width
                prefetch(theta + ahead)
                store(own_theta + to, load(theta + at, zero))
                store(own_gradient + to, load(sums + slot * width, zero))
                store(sums + slot * width, zero)
                for n in range(moments):
                    prefetch(moment + n * pitch + ahead)
                    store(own_moment + n * UPDATED_BLOCK * width + to, load(moment + n * pitch + at, zero))
            block.count = count * features
            call(u.update, u.block, step_address)
            for i in range(count):
                slot = touched[first + i]
                at, to, keys[slot] = keys[slot] * width, i * width, -1
                store(theta + at, load(own_theta + to, zero))
                for n in range(moments):
                    store(moment + n * pitch + at, load(own_moment + n * UPDATED_BLOCK * width + to, zero))
        step.offset, pointer(u.found, np.int64)[0] = offset, 0

    return op
