"""The calls for a grid's ops. A thread looks up its own rows, and then updates whole levels.

So each entry's gradient is summed by one thread in the order of the rows, however many threads there are.
A level's gradient is kept in one of two ways, and neither takes more time or memory for a larger table:

- A level that is small beside the batch is swept. `sums` has a place for each entry, which holds NaN until a
  row touches it, and the update runs over the whole level with vector instructions.
- A larger level has a hash table of `slots` places, with an entry in `keys` and its gradient in `sums`.
  `touched` lists the `found` slots that are in use, and only their entries are read and updated.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np

from gpunn.engines.numba import compiler, records
from gpunn.engines.numba.calls import Call, Matrix, Memory, address
from gpunn.engines.numba.records import GRID_BLOCK, UPDATED_BLOCK
from gpunn.engines.numba.sources import hand_written, of_update
from gpunn.program.formulas.formula import Formula
from gpunn.program.grid import Grid
from gpunn.program.ops import Lookup, ScatterAdd, Update
from gpunn.program.stack import Stack

_SWEPT_ENTRIES_A_CORNER = 12  # sweeping so many entries takes as long as fetching one from a list


class ShardErrors(NamedTuple):
    """What the scatter-add reads of one thread's rows."""

    x: Matrix
    error: Matrix
    row_weights: int


def _corner_buffers(grid: Grid, memory: Memory) -> dict[str, int]:
    count = grid.corners * GRID_BLOCK
    return {"entries": memory.zeros(count, np.uint32), "weights": memory.zeros(count)}


def lookup(op: Lookup, table: Matrix, x: Matrix, out: Matrix, memory: Memory) -> Call:
    return Call.of(
        hand_written("grid", "lookup", memory.dtype, op.grid.dimensions, op.grid.features),
        records.LOOKUP,
        x=x.address,
        pitch=x.down,
        rows=x.columns,
        level=memory.hold(op.grid.level_table()),
        levels=op.grid.levels,
        sizes=memory.hold(np.array(op.grid.sizes, np.int64)),
        table=table.address,
        out=out.address,
        **_corner_buffers(op.grid, memory),
    )


class LevelUpdates:
    """One thread's calls that sum a level's gradient over all the shards, and apply it."""

    def __init__(
        self, op: ScatterAdd, update: Update, shards: Sequence[ShardErrors], stack: Stack, memory: Memory
    ) -> None:
        self._op, self._update, self._shards, self._stack, self._memory = op, update, shards, stack, memory
        grid, corners = op.grid, op.grid.corners * sum(shard.x.columns for shard in shards)
        self._level_table, self._corners = memory.hold(grid.level_table()), _corner_buffers(grid, memory)
        self._most_swept = _SWEPT_ENTRIES_A_CORNER * corners
        swept = min(max(grid.sizes), self._most_swept) * grid.features
        self._swept_sums = memory.hold(np.full(swept, np.nan, memory.dtype))
        slots = 2 << corners.bit_length()  # so under half of them fill
        self._hash_table = {
            "sums": memory.zeros(slots * grid.features),
            "keys": memory.hold(np.full(slots, -1, np.int32)),
            "slots": slots,
            "touched": memory.zeros(corners + UPDATED_BLOCK, np.int32),  # with room to read ahead
            "found": memory.zeros(1, np.int64),
        }

    def of(self, level: int) -> list[Call]:
        grid, stack, dtype = self._op.grid, self._stack, self._memory.dtype
        is_swept = grid.sizes[level] <= self._most_swept
        gradient = self._hash_table | ({"sums": self._swept_sums} if is_swept else {})
        adds = [
            Call.of(
                hand_written("grid", "scatter_add", dtype, grid.dimensions, grid.features, is_swept),
                records.SCATTER_ADD,
                x=shard.x.address,
                pitch=shard.x.down,
                rows=shard.x.columns,
                level=self._level_table + level * grid.level_table().strides[0],
                error=shard.error.part(level * grid.features, grid.features).address,
                row_weights=shard.row_weights,
                **self._corners | gradient,
            )
            for shard in self._shards
        ]
        start = stack.layout.offsets[self._op.parameter] + int(grid.starts[level]) * grid.features
        entries = {
            "theta": address(stack.parameters) + start * dtype.itemsize,
            "moments": address(stack.moments) + start * dtype.itemsize,
            "moments_pitch": stack.moments.strides[0],
        }
        if is_swept:
            count, mark = grid.sizes[level] * grid.features, hand_written("grid", "mark_untouched", dtype)
            sweep = self._call(
                _sparing_untouched(self._update), gradient=self._swept_sums, count=count, **entries
            )
            return [*adds, sweep, Call.of(mark, records.MARK_UNTOUCHED, sums=self._swept_sums, count=count)]
        move = hand_written("grid", "update_entries", dtype, grid.features, self._update.moments)
        return [*adds, Call.of(move, records.UPDATE_ENTRIES, **entries | gradient | self._block_update)]

    @cached_property
    def _block_update(self) -> dict[str, int]:
        """The addresses of the update op, and of its arguments for some entries that lie side by side."""
        numbers, memory = UPDATED_BLOCK * self._op.grid.features, self._memory
        source, arguments, _ = self._call(
            self._update,
            theta=memory.zeros(numbers),
            gradient=memory.zeros(numbers),
            moments=memory.zeros(self._update.moments * numbers),
            moments_pitch=numbers * memory.dtype.itemsize,
            count=0,
        )
        return {
            "update": compiler.load([source])[source],
            "block": memory.hold(np.array(arguments, np.int64)),
        }

    def _call(self, update: Update, **arguments: int) -> Call:
        stack = self._stack
        return Call.of(
            of_update(update, self._memory.dtype),
            records.UPDATE,
            decays=False,
            rate=self._memory.hold(np.array(stack.layout.parameters[self._op.parameter].rate, np.float64)),
            settings=address(stack.settings),
            settings_pitch=stack.settings.strides[0],
            totals=0,  # only clipping reads these two
            parts=0,
            **arguments,
        )


@cache
def _sparing_untouched(update: Update) -> Update:
    """The update that leaves a number and its moments as they are where the gradient is NaN."""

    def rule(theta: Any, weight: Any, g: Any, rate: Any, *others: Any) -> list[Any]:
        moved = update.formula(theta, weight, g, rate, *others)
        return [np.where(np.isnan(g), old, new) for old, new in zip((theta, *others), moved)]

    return replace(update, formula=Formula.trace(rule, update.formula.inputs), penalised=False)
