"""A product that skips the zeros of h. A ReLU layer is about half zeros, and so are many images.

It loads a vector for each multiply-add, where the plain product reuses one six times. So it pays only where
enough is skipped, and `count_zeros` chooses between the two for each batch.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from gpunn.engines.numba.native.instructions import lowest_set_bit, pointer, prefetch, record
from gpunn.engines.numba.native.vectors import (
    REGISTER_LANES,
    load,
    load_first,
    load_repeated,
    multiply_add,
    nonzero_bits,
    store,
    store_first,
    sum_lanes,
    zeros,
)
from gpunn.engines.numba.records import CACHE_LINE, COUNT_ZEROS, MASK_BITS, SKIPPING_PRODUCT, STEP

_SAMPLED_LINES = 7  # every so many; a prime, so as not to follow one column of an image


def count_zeros(dtype: Any) -> Any:
    """Sample h, and set the flag `skips` if few enough of it are nonzero, or else the flag `plain`."""
    size, lanes = np.dtype(dtype).itemsize, REGISTER_LANES[dtype]

    def op(arguments: int, step: int) -> None:
        c, zero = record(arguments, COUNT_ZEROS), zeros(dtype, lanes)
        nonzeros, sampled = zero, 0
        for line in range(0, c.rows, _SAMPLED_LINES):
            for i in range(0, c.columns, lanes):
                nonzeros += load_first(c.h + line * c.pitch + i * size, zero, c.columns - i) != 0
            sampled += c.columns
        skips = 100 * sum_lanes(nonzeros) < c.most_percent * sampled
        pointer(c.skips, np.int64)[0], pointer(c.plain, np.int64)[0] = skips, not skips

    return op


def skipping_product(dtype: Any, lanes: int) -> Any:
    """out = start + a @ b, where the rows of both are contiguous.

    A block of b, 64 lines by one vector, stays in the first-level cache while each row of a picks from it.
    """
    size = np.dtype(dtype).itemsize
    panel = lanes * size

    def op(arguments: int, step: int) -> None:
        p, zero, mask_zero = record(arguments, SKIPPING_PRODUCT), zeros(dtype, lanes), zeros(dtype, MASK_BITS)
        offset = p.b_is_parameter * record(step, STEP).offset
        masks, packed, rows, a_pitch, pitch = pointer(p.masks, np.int64), p.packed, p.rows, p.a_pitch, p.pitch
        start, start_pitch = p.start + offset, p.start_pitch
        for first_inner in range(0, p.inner, MASK_BITS):
            inner, a = min(MASK_BITS, p.inner - first_inner), p.a + first_inner * size
            for row in range(rows):
                masks[row] = nonzero_bits(load_first(a + row * a_pitch, mask_zero, inner))
            for column in range(0, p.columns, lanes):
                at, left = column * size, p.columns - column
                b, out = p.b + offset + first_inner * p.b_pitch + at, p.out + at
                for k in range(inner):
                    store(packed + k * panel, load_first(b + k * p.b_pitch, zero, left))
                next_b = b + panel if left > lanes else b - at + MASK_BITS * p.b_pitch
                for row in range(rows):
                    for line in range(0, panel, CACHE_LINE):
                        prefetch(next_b + row % MASK_BITS * p.b_pitch + line)
                        prefetch(out + (row + 2) * pitch + line)
                    total = load_first(start + at + row * start_pitch, zero, left) if start else zero
                    mask, own = masks[row], a + row * a_pitch
                    while mask:
                        k = lowest_set_bit(mask)
                        line_of_b = load(packed + k * panel, zero)
                        total = multiply_add(load_repeated(own + k * size, zero), line_of_b, total)
                        mask &= mask - 1
                    store_first(out + row * pitch, total, left)
            start, start_pitch = p.out, pitch

    return op
