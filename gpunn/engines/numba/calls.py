"""Lists of calls to compiled ops, and the memory that they work on."""

from __future__ import annotations

import math
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from gpunn.engines.numba import compiler, records
from gpunn.engines.numba.machine import BLOCK_WIDTH, VECTOR_BYTES
from gpunn.engines.numba.records import CACHE_LINE, PACKED_ROWS, TILE, TILE_ROWS
from gpunn.engines.numba.sources import hand_written
from gpunn.engines.numpy.calls import aligned_zeros
from gpunn.program.parameters import Array

# The cycles that a line of a tile takes, by the registers across it. Only AVX-512 has enough for four.
_TILE_CYCLES = {4: 12, 2: 6, 1: 4} if VECTOR_BYTES == 64 else {2: 6, 1: 4}
_WIDEST_TILE = max(_TILE_CYCLES) * VECTOR_BYTES
_BLOCK_INNER = 264  # with `BLOCK_WIDTH`, a block of b fills half of the second-level cache
_WORTH_PACKING = 1 << 17  # bytes of an operand, and below, the rows or columns that reuse it
_REUSES_WORTH_PACKING = 64
_SMALL_OPERAND = 1 << 12  # elements


def address(array: Array) -> int:
    return 0 if array is None else int(array.__array_interface__["data"][0])


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


class Matrix(NamedTuple):
    address: int
    rows: int
    columns: int
    down: int  # the bytes from one row to the next
    across: int
    is_parameter: bool = False  # each model has its own

    def transposed(self) -> Matrix:
        return Matrix(self.address, self.columns, self.rows, self.across, self.down, self.is_parameter)

    def part(self, first_row: int, rows: int) -> Matrix:
        return self._replace(address=self.address + first_row * self.down, rows=rows)


class Call(NamedTuple):
    source: str
    arguments: list[int]
    condition: int = 0  # the address of a flag that must be set for the call to run, or 0 to always run it

    @classmethod
    def of(cls, op: str, record: np.dtype[np.void], /, **arguments: int) -> Call:
        return cls(op, [arguments[name] for name in record.names or ()])


class Memory:
    """Calls hold only addresses, so this keeps their arrays alive."""

    def __init__(self, dtype: np.dtype[Any]) -> None:
        self.dtype, self._arrays = dtype, list[Array]()

    def hold(self, array: Array) -> int:
        self._arrays.append(array)
        return address(array)

    def zeros(self, count: int, dtype: Any = None) -> int:
        return self.hold(aligned_zeros((count,), dtype or self.dtype))

    def matrix(self, rows: int, columns: int, has_ones: bool = False, one: float = 1.0) -> Matrix:
        """With room for whole tiles, and with `has_ones` a row of ones before the first."""
        size = self.dtype.itemsize
        # An odd number of cache lines, so that the rows spread over the cache's sets.
        pitch = round_up(round_up(columns, TILE) * size, CACHE_LINE) | CACHE_LINE
        array = aligned_zeros(((pitch * (1 + round_up(rows, TILE)) + _WIDEST_TILE) // size,), self.dtype)
        if has_ones:
            array[: pitch // size] = one
        return Matrix(self.hold(array) + pitch, rows, columns, pitch, size)


class Products:
    """Makes the calls for one thread's products."""

    def __init__(self, memory: Memory) -> None:
        self._dtype = memory.dtype
        self._packed_a = memory.zeros(PACKED_ROWS // TILE_ROWS * (_BLOCK_INNER + 2) * TILE)
        self.packed_b = memory.zeros(_BLOCK_INNER * BLOCK_WIDTH, np.uint8)

    def multiply(self, a: Matrix, b: Matrix, out: Matrix, adds: bool = False) -> Call:
        """`b` comes from `Memory.matrix`, and the rows of `out` are contiguous."""
        size, inner = self._dtype.itemsize, a.columns
        # Each tile width takes a second to compile, so a small gradient does without the narrowest.
        is_small_gradient = not a.is_parameter and a.rows * inner < _SMALL_OPERAND
        widths = [n for n in _TILE_CYCLES if n > 1 or not is_small_gradient]
        registers = min(
            widths, key=lambda n: math.ceil(out.columns * size / (n * VECTOR_BYTES)) * _TILE_CYCLES[n]
        )
        is_large = a.down == size and a.rows * inner * size > _WORTH_PACKING
        packs_a = is_large and out.columns >= _REUSES_WORTH_PACKING and out.columns * size > _WIDEST_TILE
        packs_b = inner * out.columns * size > _WORTH_PACKING and out.rows >= _REUSES_WORTH_PACKING
        return Call.of(
            hand_written("product", "product", self._dtype, registers * VECTOR_BYTES // size),
            records.PRODUCT,
            rows=out.rows,
            columns=out.columns,
            inner=inner,
            a=a.address,
            a_is_parameter=a.is_parameter,
            a_down=a.down,
            a_across=a.across,
            b=b.address,
            b_pitch=b.down,
            out=out.address,
            pitch=out.down,
            adds=adds,
            block_inner=math.ceil(inner / math.ceil(inner / _BLOCK_INNER)),
            packed_a=self._packed_a if packs_a else 0,
            packed_b=self.packed_b if packs_b else 0,
        )

    def transpose(self, source: Matrix, out: Matrix) -> Call:
        """Both come from `Memory.matrix`."""
        return Call.of(
            hand_written("product", "transpose", self._dtype),
            records.TRANSPOSE,
            rows=out.rows,
            columns=out.columns,
            source=source.address,
            source_pitch=source.down,
            out=out.address,
            pitch=out.down,
        )


def link(walker: str, lists: list[list[Call]], memory: Memory) -> tuple[int, int]:
    """Compile or load the ops. Returns the addresses of the walker, and of the table of these lists."""
    calls = [call for calls in lists for call in calls]
    functions = compiler.load([walker, *(call.source for call in calls)])
    arguments = memory.hold(np.array([number for call in calls for number in call.arguments], np.int64))
    places = accumulate((8 * len(call.arguments) for call in calls), initial=arguments)
    entries: list[int] = []
    starts = []
    for calls in lists:
        starts.append(8 * len(entries))
        for call in calls:
            entries += functions[call.source], next(places), call.condition
        entries.append(0)
    first_entry = memory.hold(np.array(entries, np.int64))
    return functions[walker], memory.hold(first_entry + np.array(starts, np.int64))
