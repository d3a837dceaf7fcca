"""The one-block form: a block holds a model's weights in shared memory, and takes many steps a launch."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache

from gpunn.engines.cuda.fused.printer import Printer, update_rule
from gpunn.engines.cuda.fused.spec import RESERVED_BYTES, ROW_FILES, PrintedKernel, Spec
from gpunn.engines.cuda.fused.stages import Stages, allocate
from gpunn.program.parameters import Layout

_TILES = {"float32": (64, 32), "float64": (64, 32, 16)}  # the rows that a block may take at a time
_TILE_OVERHEAD = 16  # a tile's barriers, counted as rows


@dataclass(frozen=True)
class OneBlock:
    kernel: PrintedKernel
    gradient_on_chip: bool


def _segment_function(layout: Layout) -> list[str]:
    """C++ that says whether a place in the flat buffer decays, and its rate. Frozen places get rate 0."""
    lines, end = ["Segment found = {};"], 0
    for start, stop, decays, rate in layout.segments:
        lines += [f"if (at >= {end}) found = {{}};"] if 0 < end < start else []
        lines.append(f"if (at >= {start}) found = {{{str(decays).lower()}, T({float(rate)!r})}};")
        end = stop
    lines += [f"if (at >= {end}) found = {{}};"] if end < layout.size else []
    return [
        "static __device__ Segment segment(int at) {",
        *(f"    {line}" for line in lines),
        "    return found;",
        "}",
    ]


@lru_cache(maxsize=256)
def _design(spec: Spec, tile: int, gradient_on_chip: bool) -> OneBlock:
    stages, size = Stages(spec.program, spec.pack), spec.layout.size
    phases = stages.phases(with_sums=True)
    starts, row_size = allocate(stages, phases)
    printer = Printer(spec, stages, tile, through_l2=False)
    for buffer, start in starts.items():
        printer.declare(buffer, *printer.on_chip(buffer, start))
    members = [
        f"using Inputs = {spec.input_reader()};",
        f"using Targets = {spec.target_reader()};",
        f"static constexpr int SIZE = {size};",
        f"static constexpr bool GRADIENT_ON_CHIP = {gradient_on_chip:d};",
        *_segment_function(spec.layout),
    ]
    printed = update_rule(stages.update) + printer.net(phases, members)
    code = spec.source(tile, [*ROW_FILES, "fused_update.cuh", "fused_one_block.cu"], printed)
    shared_bytes = (size * (1 + gradient_on_chip) + tile * row_size) * spec.itemsize
    return OneBlock(PrintedKernel(code, "one_block", shared_bytes), gradient_on_chip)


def design(spec: Spec, batch: int, shared_bytes: int) -> OneBlock | None:
    """The best that needs no more shared memory than this."""
    room = shared_bytes - RESERVED_BYTES
    if spec.layout.size * spec.itemsize > room:
        return None
    tiles = sorted(_TILES[spec.dtype], key=lambda tile: math.ceil(batch / tile) * (tile + _TILE_OVERHEAD))
    designs = (_design(spec, tile, on_chip) for on_chip in (True, False) for tile in tiles)
    return next((one for one in designs if one.kernel.shared_bytes <= room), None)
