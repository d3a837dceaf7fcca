"""The spread form: blocks of a few rows find every δ, then blocks of a few weights move them.

Rows are independent until the gradient is summed, so the end of a kernel is the only barrier between blocks.
What one kernel leaves for the next lies side by side in the `saved` matrix, (M, rows, width).

A tile is the rows that one block takes, and a patch the rectangle of one Θ that one block updates.
A slice is a run of the inputs: a wide first layer is taken in slices, by a third kernel.
"""

from __future__ import annotations

import math
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from gpunn.engines.cuda.fused import tiling
from gpunn.engines.cuda.fused.printer import Printer, update_rule
from gpunn.engines.cuda.fused.spec import RESERVED_BYTES, ROW_FILES, PrintedKernel, Spec
from gpunn.engines.cuda.fused.stages import GradientSum, Stages, allocate, odd_stride
from gpunn.engines.cuda.source import struct, template
from gpunn.program.ops import Product
from gpunn.program.parameters import Array

MOST_MODELS = 65535  # a grid's height
ONES = 32  # the first columns of `saved`; every value starts at a multiple of this, and so on 128 bytes
ROW_MULTIPLE = 64  # of `saved`: what a block of the update loads at a time, at most

_TILES = 4, 8, 16
_SLICE_TILE, _SLICE_INPUTS, _MOST_SLICES = 8, 128, 16
_SLICED_BYTES = 256 << 10  # reading so many weights takes a block longer than one more launch does


class RowLaunch(NamedTuple):
    kernel: PrintedKernel
    grid: tuple[int, int, int]


class _Job(NamedTuple):
    """What one launch of `spread_update` does."""

    sums: bool = False  # the gradient, over the batch
    measures: bool = False  # its norm
    moves: bool = False  # the parameters


class _Slicing(NamedTuple):
    slices: int
    inputs: int  # in each

    @classmethod
    def of(cls, inputs: int, pack: int) -> _Slicing:
        count = min(_MOST_SLICES, math.ceil(inputs / _SLICE_INPUTS))
        each = math.ceil(inputs / (count * 4 * pack)) * 4 * pack
        return cls(math.ceil(inputs / each), each)


class Spread:
    """The kernels of a step. `patch_packs` is how many packs of inputs a lane of the update takes.

    It is `crowded` if the rows need more blocks than there are multiprocessors. Each block then keeps to half
    of the registers, so that two fit on one.
    """

    def __init__(
        self, spec: Spec, tile: int, crowded: bool, sliced: bool, patch_packs: int, room: int
    ) -> None:
        self._spec, self._tile, self._is_crowded, self._patch_packs = spec, tile, crowded, patch_packs
        self._stages = stages = Stages(spec.program, spec.pack, sliced)
        self._slicing = _Slicing.of(stages.inputs.units, spec.pack) if sliced else None
        self._phases = stages.phases(with_sums=False)
        self._starts, self._row_size = allocate(stages, self._phases, room / (tile * spec.itemsize))
        self._patch_shape = 4 * patch_packs * spec.pack, 8 * spec.pack
        self._lay_out_saved()

    def _lay_out_saved(self) -> None:
        """It also takes the values for which shared memory has no room."""
        stages, end = self._stages, ONES
        read = {buffer for stage in stages.stages for buffer in stage.reads if buffer >= 0}
        sliced = {stages.inputs.buffer} if self._slicing else set()
        self._columns: dict[int, int] = {}
        for buffer in sorted(stages.summed | sliced | (read - self._starts.keys())):
            self._columns[buffer] = end
            end += math.ceil(stages.units[buffer] / ONES) * ONES
        self._parts_column = end
        parts = self._slicing.slices * self._spec.layout.shapes[0][1] if self._slicing else 0
        self.width = end + math.ceil(parts / ONES) * ONES

    @cached_property
    def rows_kernel(self) -> PrintedKernel:
        spec, stages = self._spec, self._stages
        printer = Printer(spec, stages, self._tile, through_l2=True)
        for buffer in sorted(self._starts.keys() | self._columns.keys()):
            places = [printer.on_chip(buffer, self._starts[buffer])] if buffer in self._starts else []
            if buffer in self._columns:
                matrix = template("Matrix", "TILE", stages.units[buffer], "SAVED_WIDTH")
                places.append((matrix, f"{{tile.saved + {self._columns[buffer]}}}"))
            types, initialisers = zip(*places)
            both = template("Saved", *types), f"{{{', '.join(initialisers)}}}"
            printer.declare(buffer, *(both if len(places) > 1 else places[0]))
        members = [
            f"using Inputs = {'NoReader' if self._slicing else spec.input_reader()};",
            f"using Targets = {spec.target_reader()};",
        ]
        printed = (self._slices_struct() if self._slicing else "") + printer.net(self._phases, members)
        constants = {"SAVED_WIDTH": self.width, "BLOCKS_AT_ONCE": 2 if self._is_crowded else 1}
        code = spec.source(self._tile, [*ROW_FILES, "fused_spread_rows.cu"], printed, **constants)
        return PrintedKernel(code, "spread_rows", self._tile * self._row_size * spec.itemsize)

    def _slices_struct(self, *members: str) -> str:
        assert self._slicing
        layout, inputs = self._spec.layout, self._stages.inputs
        constants = {
            "COUNT": self._slicing.slices,
            "SLICE": self._slicing.inputs,
            "INPUTS": inputs.units,
            "UNITS": layout.parameters[0].units,
            "STRIDE": layout.shapes[0][1],
            "WEIGHTS": layout.offsets[0] + layout.shapes[0][1],
            "WIDTH": self.width,
            "INPUTS_COLUMN": self._columns[inputs.buffer],
            "PARTS_COLUMN": self._parts_column,
        }
        return struct(
            "Slices", [*(f"static constexpr int {k} = {v};" for k, v in constants.items()), *members]
        )

    @cached_property
    def slices_kernel(self) -> PrintedKernel:
        assert self._slicing
        spec, inputs = self._spec, self._slicing.inputs
        units, stride = spec.layout.parameters[0].units, odd_stride(inputs, spec.pack)
        chosen = tiling.product_tiling(units, inputs, _SLICE_TILE, spec.pack, False, True, 1)
        slices = self._slices_struct(
            f"using Inputs = {spec.input_reader(inputs)};",
            f"using OnChip = {template('Matrix', 'TILE', inputs, stride)};",
            f"using Tiling = {template('Product', False, *chosen.lanes, 0)};",
        )
        code = spec.source(_SLICE_TILE, [*ROW_FILES, "fused_spread_slices.cu"], slices)
        return PrintedKernel(code, "spread_slices", _SLICE_TILE * stride * spec.itemsize)

    @cached_property
    def _update_source(self) -> str:
        inputs, units = self._patch_shape
        constants = {"PATCH_INPUTS": inputs, "PATCH_UNITS": units, "ROWS_IN_FLIGHT": 8 // self._patch_packs}
        files = "fused_update.cuh", "fused_spread_update.cu"
        return self._spec.source(1, files, update_rule(self._stages.update), **constants)

    def row_launches(self, batch: int, models: int) -> list[RowLaunch]:
        rows = RowLaunch(self.rows_kernel, (math.ceil(batch / self._tile), models, 1))
        if not self._slicing:
            return [rows]
        return [
            RowLaunch(self.slices_kernel, (math.ceil(batch / _SLICE_TILE), models, self._slicing.slices)),
            rows,
        ]

    def update_launches(self, models: int) -> list[RowLaunch]:
        """Where processes share the gradient, their all-reduce follows the first."""
        clipped, reduces = self._stages.update.clipped, self._stages.reduces
        if clipped and reduces:
            jobs = [_Job(sums=True), _Job(measures=True), _Job(moves=True)]
        elif clipped or reduces:
            jobs = [_Job(sums=True, measures=clipped), _Job(moves=True)]
        else:
            jobs = [_Job(sums=True, moves=True)]
        kernels = [PrintedKernel(self._update_source, template("spread_update", *job), 0) for job in jobs]
        return [RowLaunch(kernel, (self.patch_count, models, 1)) for kernel in kernels]

    def _corners(self, one: GradientSum) -> tuple[range, range]:
        """The first input and the first unit of each of its patches."""
        inputs, units = self._patch_shape
        return range(0, one.h.units if one.h else 1, inputs), range(0, one.delta.units, units)

    @cached_property
    def patch_count(self) -> int:
        return sum(math.prod(map(len, self._corners(one))) for one in self._stages.sums)

    def patches(self) -> Array:
        """The table of `Patch` in kernels/fused_spread_update.cu."""
        layout, tables = self._spec.layout, []
        for one in self._stages.sums:
            corners, stride = self._corners(one), layout.shapes[one.parameter][1]
            inputs, units = (grid.ravel() for grid in np.meshgrid(*corners, indexing="ij"))
            columns = np.broadcast_arrays(
                self._columns[one.h.buffer] + inputs if one.h else 0,
                self._columns[one.delta.buffer] + units,
                layout.offsets[one.parameter] + (inputs + bool(one.h)) * stride + units,
                stride,
                np.minimum(corners[0].stop - inputs, corners[0].step),
                np.minimum(corners[1].stop - units, corners[1].step),
                bool(one.h),
                one.parameter,
            )
            tables.append(np.column_stack(columns))
        return np.concatenate(tables).astype(np.int32)


def saved_rows(batch: int) -> int:
    return math.ceil(batch / ROW_MULTIPLE) * ROW_MULTIPLE


_design = lru_cache(maxsize=256)(Spread)


def _pays_to_slice(spec: Spec, room: int) -> bool:
    first, theta = spec.program.ops[1], spec.layout.parameters[0]
    if not isinstance(first, Product) or theta.inputs <= 2 * _SLICE_INPUTS:
        return False
    stride = odd_stride(_Slicing.of(theta.inputs, spec.pack).inputs, spec.pack)
    fits = _SLICE_TILE * stride * spec.itemsize <= room
    return fits and theta.inputs * theta.units * spec.itemsize >= _SLICED_BYTES


def design(spec: Spec, batch: int, models: int, shared_bytes: int, multiprocessors: int) -> Spread:
    """The least work for each block that still gives no multiprocessor more than its share of them."""
    room = shared_bytes - RESERVED_BYTES
    tile = next((tile for tile in _TILES if math.ceil(batch / tile) * models <= multiprocessors), _TILES[-1])
    crowded = math.ceil(batch / tile) * models > multiprocessors
    sliced = not crowded and _pays_to_slice(spec, room)
    small_patches = _design(spec, tile, crowded, sliced, 1, room)
    if small_patches.patch_count * models <= 2 * multiprocessors:
        return small_patches
    return _design(spec, tile, crowded, sliced, 2, room)
