"""A step as phases, between which the threads that share a model wait for each other.

First each thread takes some rows of the batch through the forward and backward passes. Then each takes some
of the parameters, adds up their gradient over all the rows, and updates them. Clipping and an all-reduce
need the whole gradient before any update, so each adds a phase.
"""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from gpunn.engines.numba import grid, records, sources
from gpunn.engines.numba.calls import Call, Matrix, Memory, Products, address
from gpunn.engines.numba.shard import Shard
from gpunn.engines.task import Task
from gpunn.program.ops import AllReduce, OuterProduct, Program, ScatterAdd, Setting, Update

_BLOCK_BYTES = 1 << 16  # of a gradient that is made and used while it is in the cache
_RESTREAMED_BYTES = 1 << 18  # a δᵀ that is larger costs more to read again for each block than that saves
_RECLAIMED_BYTES = 1 << 18  # more would leave the cache again before they are updated


class _Piece(NamedTuple):
    """Parameters `start` to `stop`, where their gradient will lie, and the calls that put it there."""

    start: int
    stop: int
    gradient: int
    calls: list[Call]


class Phases:
    """The calls of the `parts` threads that share a model. Those past the `shards` take no rows."""

    def __init__(
        self, task: Task, program: Program, shards: list[Shard], parts: int, memory: Memory, totals: int
    ) -> None:
        self._task, self._stack, self._program = task, task.stack, program
        self._shards, self._parts, self._memory, self._totals = shards, parts, memory, totals
        self._size = memory.dtype.itemsize
        self._update = program.update
        self._reduces = AllReduce() in program.ops
        products: dict[int, list[OuterProduct]] = {}  # by parameter
        for op in program.ops:
            if isinstance(op, OuterProduct):
                products.setdefault(op.parameter, []).append(op)
        self._split = {number: ops for number, ops in products.items() if all(map(self._is_split, ops))}
        self._first_phase = [self._row_calls(shard) for shard in shards]

    def _is_split(self, op: OuterProduct) -> bool:
        """Whether threads take a gradient's lines, and read each other's h and δ.

        Otherwise each makes the whole gradient for its own rows, and they read each other's gradients.
        """
        if self._shards[0].is_sparse(op.h.buffer):
            return False
        inputs, units = op.h.units, op.delta.units
        return inputs * units * self._size > 2 * _BLOCK_BYTES

    def _row_calls(self, shard: Shard) -> list[Call]:
        calls = []
        for op in self._program.ops:
            if isinstance(op, OuterProduct) and op.parameter in self._split:
                calls.append(shard.turn_delta(op))
            elif not isinstance(op, Update | AllReduce | ScatterAdd):
                calls += shard.calls(op)
        return calls

    def end_rows_with(self, calls: list[Call]) -> None:
        """Add one call to each shard's first phase."""
        for earlier, call in zip(self._first_phase, calls):
            earlier.append(call)

    def of(self, part: int) -> list[list[Call]]:
        """One thread's calls, for each phase. An all-reduce comes after the second."""
        rows = self._first_phase[part] if part < len(self._shards) else []
        if self._update is None:
            return [rows]
        pieces = list(self._pieces(part, waits=self._reduces or self._update.clipped))
        if not (self._reduces or self._update.clipped):
            updates = [call for piece in pieces for call in piece.calls + self._updates(piece)]
            return [rows, updates + self._table_updates(part, self._update)]
        sums = [call for piece in pieces for call in piece.calls]
        updates = [call for piece in pieces for call in self._updates(piece)]
        if not self._update.clipped:
            return [rows, sums, updates]
        measures = self._measures(pieces)
        return [rows, sums, measures, updates] if self._reduces else [rows, sums + measures, updates]

    def _table_updates(self, part: int, update: Update) -> list[Call]:
        """The threads take a grid's levels in turn, since the finer ones cost more."""
        calls = []
        for op in self._program.ops:
            if isinstance(op, ScatterAdd):
                errors = [shard.errors(op) for shard in self._shards]
                updates = grid.LevelUpdates(op, update, errors, self._stack, self._memory)
                calls += [
                    call for level in range(part, op.grid.levels, self._parts) for call in updates.of(level)
                ]
        return calls

    def _pieces(self, part: int, waits: bool) -> Iterator[_Piece]:
        """This thread's share of each parameter. If the update `waits`, their gradients must last."""
        layout, size = self._stack.layout, self._size
        has_rows = part < len(self._shards)
        own = self._shards[part if has_rows and not self._reduces else 0]
        products = self._shards[part].products if has_rows else Products(self._memory)
        for number, parameter in enumerate(layout.parameters):
            if not parameter.rate or parameter.is_table:
                continue
            offset, units = layout.offsets[number], layout.shapes[number][1]
            shares = [range(*span) for span in pairwise(self._cuts(number, waits))][part :: self._parts]
            # To stay in the cache, this thread's blocks all reuse one place: that of the largest.
            gradient = address(own.gradient) + (offset + max(shares, key=len).start * units) * size
            for lines in filter(len, shares):
                start, stop = offset + lines.start * units, offset + lines.stop * units
                if number in self._split:
                    out = Matrix(gradient, len(lines), units, units * size, size)
                    calls = self._outer_products(self._split[number], lines.start, out, products)
                else:
                    calls = self._sums(own, start, stop)
                yield _Piece(start, stop, gradient, calls)

    def _cuts(self, parameter: int, waits: bool) -> list[int]:
        """Where its lines are cut: into a run for each thread, or where that pays into cache-sized blocks.

        The threads take blocks in turn. A line costs less the more zeros its input has, and zeros cluster.
        """
        lines, units = self._stack.layout.shapes[parameter]
        line_bytes, tile = units * self._size, records.TILE_ROWS
        if parameter not in self._split or waits or self._task.batch * line_bytes > _RESTREAMED_BYTES:
            return [lines * part // self._parts for part in range(self._parts + 1)]
        tiles, tiles_in_block = math.ceil(lines / tile), max(1, _BLOCK_BYTES // line_bytes // tile)
        blocks = self._parts * math.ceil(tiles / tiles_in_block / self._parts)
        return [min(lines, tiles * block // blocks * tile) for block in range(blocks + 1)]

    def _outer_products(
        self, ops: list[OuterProduct], first_line: int, out: Matrix, products: Products
    ) -> list[Call]:
        """The lines of a gradient that `out` is for, over all the threads' rows."""
        calls: list[Call] = []
        for op in ops:
            for shard in self._shards:
                calls += shard.outer_product(op, first_line, out, products, adds=bool(calls))
        return calls

    def _sums(self, own: Shard, start: int, stop: int) -> list[Call]:
        """Add the other threads' gradients of these parameters to `own`."""
        add = sources.hand_written("gradient", "add", self._memory.dtype)
        out, *others = (
            address(shard.gradient) + start * self._size
            for shard in (own, *(shard for shard in self._shards if shard is not own))
        )
        return [Call.of(add, records.ADD, out=out, source=other, count=stop - start) for other in others]

    def _runs(self, piece: _Piece) -> Iterator[tuple[int, float, dict[str, int]]]:
        """The piece's overlap with each segment: its offset, its rate, and arguments that describe it."""
        segments = self._stack.layout.segments
        first = bisect_right(segments, piece.start, key=lambda segment: segment.stop)
        for segment in segments[first : first + 2]:  # a parameter has two at most: its biases and its weights
            start, stop = max(segment.start, piece.start), min(segment.stop, piece.stop)
            if start < stop:
                arguments = {
                    "theta": address(self._stack.parameters) + start * self._size,
                    "gradient": piece.gradient + (start - piece.start) * self._size,
                    "count": stop - start,
                    "decays": segment.decays,
                    "settings_pitch": self._stack.settings.strides[0],
                }
                yield start * self._size, segment.rate, arguments

    def _measures(self, pieces: list[_Piece]) -> list[Call]:
        measure = sources.hand_written("gradient", "measure", self._memory.dtype)
        penalty = address(self._stack.settings[:, Setting.PENALTY])
        runs = [arguments for piece in pieces for _, _, arguments in self._runs(piece)]
        return [
            Call.of(measure, records.MEASURE, penalty=penalty, is_first=number == 0, **arguments)
            for number, arguments in enumerate(runs)
        ]

    def _reclaims(self, piece: _Piece) -> list[Call]:
        """Every thread has just read the parameters that this one is about to write."""
        start, stop = (address(self._stack.parameters) + at * self._size for at in (piece.start, piece.stop))
        if self._parts == 1 or stop - start > _RECLAIMED_BYTES:
            return []
        return [Call.of(sources.hand_written("walk", "reclaim"), records.RECLAIM, start=start, stop=stop)]

    def _updates(self, piece: _Piece) -> list[Call]:
        stack = self._stack
        return self._reclaims(piece) + [
            Call.of(
                sources.of_update(self._update, self._memory.dtype),
                records.UPDATE,
                moments=address(stack.moments) + offset,
                moments_pitch=stack.moments.strides[0],
                rate=self._memory.hold(np.array(rate, np.float64)),
                settings=address(stack.settings),
                totals=self._totals,
                parts=self._parts,
                **arguments,
            )
            for offset, rate, arguments in self._runs(piece)
        ]
