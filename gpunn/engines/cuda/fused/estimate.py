"""How long a step and a compile should take in each form, from counted work and its `Costs`."""

from __future__ import annotations

import math
from dataclasses import dataclass

from gpunn.engines.base import step_flops
from gpunn.engines.cuda.fused import one_block, spread
from gpunn.engines.cuda.fused.spec import Spec
from gpunn.engines.ops import Task
from gpunn.engines.program import reads, writes

_FLOPS_PER_CYCLE = 256  # of a multiprocessor, in float32
_PASSES_OVER_PARAMETERS = 6  # in `graph`: three products, and the update's gradient and weights
_COMPILED_DEPTH = 3  # the layers for which `Costs` gives the time to compile


@dataclass(frozen=True)
class Costs:
    """In seconds. No GPU has measured these defaults; `gpunn tune` measures them on the user's."""

    graph_node: float = 2e-6
    graph_flop: float = 2.5e-12  # on one multiprocessor
    graph_byte: float = 2.5e-11  # of global memory, for each multiprocessor when all are at work
    block_cycle: float = 6e-10  # as tiling.py counts them
    block_barrier: float = 5e-8
    spread_launch: float = 2e-6
    spread_cycle: float = 6e-10
    spread_barrier: float = 5e-8
    spread_byte: float = 2.5e-11
    compile_graph: float = 1.0
    compile_block: float = 1.0
    compile_spread: float = 1.0


@dataclass(frozen=True)
class Limits:
    shared_bytes: int  # of one block
    multiprocessors: int
    float64_slowdown: int


def block_design(task: Task, limits: Limits) -> one_block.OneBlock | None:
    if task.stack.all_reduce:
        return None
    return one_block.design(Spec.of(task), task.batch, limits.shared_bytes)


def spread_design(task: Task, limits: Limits) -> spread.Spread:
    extents = task.batch, task.stack.models, limits.shared_bytes, limits.multiprocessors
    return spread.design(Spec.of(task), *extents)


def _slowdown(task: Task, limits: Limits) -> int:
    return limits.float64_slowdown if task.stack.precision == "float64" else 1


def _float64_cycles(task: Task, limits: Limits) -> float:
    """What one model's step takes a multiprocessor over and above the cycles that were counted."""
    return (_slowdown(task, limits) - 1) * step_flops(task) / _FLOPS_PER_CYCLE


def block_seconds(task: Task, costs: Costs, limits: Limits) -> float | None:
    """Models take turns at the multiprocessors."""
    design = block_design(task, limits)
    if design is None:
        return None
    tiles, turns = design.tiles(task.batch), math.ceil(task.stack.models / limits.multiprocessors)
    cycles = tiles * design.kernel.cycles + design.update_cycles + _float64_cycles(task, limits)
    return turns * (cycles * costs.block_cycle + tiles * design.kernel.barriers * costs.block_barrier)


def spread_seconds(task: Task, costs: Costs, limits: Limits) -> float | None:
    """In each kernel, blocks take turns at the multiprocessors, unless the memory holds them all up."""
    design, models = spread_design(task, limits), task.stack.models
    if models > spread.MOST_MODELS:
        return None
    launches = design.row_launches(task.batch, models) + design.update_launches(task.batch, models)
    busy = min(limits.multiprocessors, *(math.prod(grid) for _, grid in launches))
    seconds = _float64_cycles(task, limits) * models / busy * costs.spread_cycle
    for kernel, grid in launches:
        block = kernel.cycles * costs.spread_cycle + kernel.barriers * costs.spread_barrier
        turns = math.prod(grid) / limits.multiprocessors
        traffic = turns * kernel.traffic * costs.spread_byte
        seconds += costs.spread_launch + max(math.ceil(turns) * block, traffic)
    return seconds


def graph_seconds(task: Task, costs: Costs, limits: Limits) -> float:
    """A node for each op, with the arithmetic and the ops' operands spread evenly over the device."""
    stack, ops = task.stack, Spec.of(task).program.ops
    values = task.batch * sum(value.units for op in ops for value in reads(op) + writes(op))
    parameters = stack.layout.size * (_PASSES_OVER_PARAMETERS + 2 * len(stack.moments))
    arithmetic = step_flops(task) * _slowdown(task, limits) * costs.graph_flop
    traffic = (values + parameters) * stack.dtype.itemsize * costs.graph_byte
    nodes = len(ops) + stack.clipped
    return nodes * costs.graph_node + stack.models / limits.multiprocessors * (arithmetic + traffic)


def compile_seconds(task: Task, costs: Costs) -> dict[str, float]:
    """With empty caches. The kernels of `fused` hold every layer, while those of `graph` serve any."""
    growth = (1 + task.stack.architecture.depth) / (1 + _COMPILED_DEPTH)
    fused = {"block": costs.compile_block * growth, "spread": costs.compile_spread * growth}
    return fused | {"graph": costs.compile_graph}
