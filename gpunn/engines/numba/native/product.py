"""Matrix products and transposes.

BLAS copies both operands before it multiplies, which at an MLP's sizes is much of the work, and its threads
obey a limit that belongs to the whole process. So we multiply by ourselves, and copy only what is large.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from gpunn.engines.numba.machine import BLOCK_WIDTH, VECTOR_BYTES
from gpunn.engines.numba.native.instructions import jit, opaque, prefetch, record, transpose_tile
from gpunn.engines.numba.native.vectors import (
    load,
    load_first,
    load_repeated,
    multiply_add,
    store,
    store_first,
    zeros,
)
from gpunn.engines.numba.records import (
    CACHE_LINE,
    PACKED_ROWS,
    PRODUCT,
    STEP,
    TILE,
    TILE_ROWS,
    TRANSPOSE,
)

_AHEAD = 12  # lines that are asked for before they are copied


@jit
def _add_lines(sums: Any, a: int, down: int, across: int, rows: int, b: int, b_pitch: int, lines: int) -> Any:
    """Add a tile to `sums`, which stay in registers: six rows of a, by one vector's columns of b."""
    last = rows - 1  # a tile with fewer rows repeats this one
    row_1, row_3 = min(1, last), min(3, last)
    sum_0, sum_1, sum_2, sum_3, sum_4, sum_5 = sums
    for _ in range(lines):
        line = load(b, sum_0)
        sum_0 = multiply_add(load_repeated(a, line), line, sum_0)
        sum_1 = multiply_add(load_repeated(a + row_1 * down, line), line, sum_1)
        if rows > 2:
            sum_2 = multiply_add(load_repeated(a + 2 * down, line), line, sum_2)
            sum_3 = multiply_add(load_repeated(a + row_3 * down, line), line, sum_3)
        if rows > 4:
            sum_4 = multiply_add(load_repeated(a + 4 * down, line), line, sum_4)
            sum_5 = multiply_add(load_repeated(a + last * down, line), line, sum_5)
        a, b = opaque(a + across), opaque(b + b_pitch)
    return sum_0, sum_1, sum_2, sum_3, sum_4, sum_5


@jit
def _add_unrolled(sums: Any, a: int, down: Any, across: Any, b: int, b_pitch: int, fours: int) -> Any:
    """`_add_lines` for a full tile, unrolled four times, which leaves little but loads and multiply-adds.

    `opaque` keeps LLVM from giving each address a register of its own, of which it would run out.
    """
    sum_0, sum_1, sum_2, sum_3, sum_4, sum_5 = sums
    for _ in range(fours):
        for k in range(4):
            line, top = load(b + k * b_pitch, sum_0), a + k * across
            sum_0 = multiply_add(load_repeated(top, line), line, sum_0)
            sum_1 = multiply_add(load_repeated(top + down, line), line, sum_1)
            sum_2 = multiply_add(load_repeated(top + 2 * down, line), line, sum_2)
            sum_3 = multiply_add(load_repeated(top + 3 * down, line), line, sum_3)
            sum_4 = multiply_add(load_repeated(top + 4 * down, line), line, sum_4)
            sum_5 = multiply_add(load_repeated(top + 5 * down, line), line, sum_5)
        a, b = opaque(a + 4 * across), opaque(b + 4 * b_pitch)
    return sum_0, sum_1, sum_2, sum_3, sum_4, sum_5


@jit
def _pack(
    zero: Any, size: int, a: int, across: int, rows: int, inner: int, out: int, tile_bytes: int
) -> None:
    """a lies column by column. Copy up to `PACKED_ROWS` of its rows, so that each tile is contiguous."""
    for _ in range(inner):
        for at in range(0, PACKED_ROWS * size, CACHE_LINE):
            prefetch(a + _AHEAD * across + at)
        if rows >= PACKED_ROWS + TILE - TILE_ROWS:  # no load passes the end, so this loop is unrolled
            for tile in range(PACKED_ROWS // TILE_ROWS):
                store(out + tile * tile_bytes, load(a + tile * TILE_ROWS * size, zero))
        else:
            for row in range(0, min(PACKED_ROWS, rows), TILE_ROWS):
                store(out + row // TILE_ROWS * tile_bytes, load_first(a + row * size, zero, rows - row))
        a += across
        out += TILE * size


def product(dtype: Any, lanes: int) -> Any:
    """out = a @ b, or with `adds` out += a @ b. The lines of b may be read up to a vector past their end.

    A block of b stays in the second-level cache while each tile of a, in the first, is run along it.
    """
    size = np.dtype(dtype).itemsize
    panel, block_columns = lanes * size, BLOCK_WIDTH // size
    packed_line = TILE * size  # TILE_ROWS, rounded up to a vector
    unrolls = panel > VECTOR_BYTES  # a tile one register wide is bound by latency, and would gain nothing

    def op(arguments: int, step: int) -> None:
        p = record(arguments, PRODUCT)
        zero, short_zero = zeros(dtype, lanes), zeros(dtype, TILE)
        whole_a = p.a + p.a_is_parameter * record(step, STEP).offset
        for first_column in range(0, p.columns, block_columns):
            columns = min(block_columns, p.columns - first_column)
            for first_inner in range(0, p.inner, p.block_inner):
                inner = min(p.block_inner, p.inner - first_inner)
                b, b_pitch, next_panel = p.b + first_inner * p.b_pitch + first_column * size, p.b_pitch, panel
                if p.packed_b:  # so that each panel of columns is contiguous
                    for k in range(inner):
                        for at in range(0, columns * size, panel):
                            store(p.packed_b + at * inner + k * panel, load(b + k * b_pitch + at, zero))
                    b, b_pitch, next_panel = p.packed_b, panel, panel * inner
                for first_row in range(0, p.rows, TILE_ROWS):
                    a, across = whole_a + first_row * p.a_down + first_inner * p.a_across, p.a_across
                    if p.packed_a:
                        tile, tile_bytes = first_row % PACKED_ROWS // TILE_ROWS, (inner | 2) * packed_line
                        if tile == 0:
                            _pack(
                                short_zero, size, a, across, p.rows - first_row, inner, p.packed_a, tile_bytes
                            )
                        a, across = p.packed_a + tile * tile_bytes, packed_line
                    rows, b_panel = min(TILE_ROWS, p.rows - first_row), b
                    for column in range(0, columns, lanes):
                        out = p.out + first_row * p.pitch + (first_column + column) * size
                        if p.packed_b:  # then `out` is large too, and has left the cache
                            for row in range(TILE_ROWS):
                                for at in range(0, panel, CACHE_LINE):
                                    prefetch(out + row * p.pitch + at)
                        sums, done = (zero, zero, zero, zero, zero, zero), 0
                        if unrolls and rows == TILE_ROWS:
                            # One of a's strides is `size`. As a constant, it costs the loop nothing.
                            done, unit = inner // 4 * 4, np.int64(size)
                            if p.a_down == size:
                                sums = _add_unrolled(sums, a, unit, across, b_panel, b_pitch, inner // 4)
                            else:
                                sums = _add_unrolled(sums, a, p.a_down, unit, b_panel, b_pitch, inner // 4)
                        rest_a, rest_b = a + done * across, b_panel + done * b_pitch
                        sums = _add_lines(sums, rest_a, p.a_down, across, rows, rest_b, b_pitch, inner - done)
                        adds, left = p.adds or first_inner, columns - column
                        _put(out, sums[0], left, adds)
                        if rows > 1:
                            _put(out + p.pitch, sums[1], left, adds)
                        if rows > 2:
                            _put(out + 2 * p.pitch, sums[2], left, adds)
                        if rows > 3:
                            _put(out + 3 * p.pitch, sums[3], left, adds)
                        if rows > 4:
                            _put(out + 4 * p.pitch, sums[4], left, adds)
                        if rows > 5:
                            _put(out + 5 * p.pitch, sums[5], left, adds)
                        b_panel += next_panel

    return op


@jit
def _put(address: int, total: Any, count: int, adds: int) -> None:
    store_first(address, total + load_first(address, total, count) if adds else total, count)


def transpose(dtype: Any) -> Any:
    """In whole tiles, for which both matrices have room."""
    size = np.dtype(dtype).itemsize

    def op(arguments: int, step: int) -> None:
        t = record(arguments, TRANSPOSE)
        source_pitch, pitch = t.source_pitch, t.pitch
        for i in range(0, t.rows, TILE):
            source, out = t.source + i * size, t.out + i * pitch
            for _ in range(0, t.columns, TILE):
                transpose_tile(source, source_pitch, out, pitch, dtype(0))
                source, out = opaque(source + TILE * source_pitch), opaque(out + TILE * size)

    return op
