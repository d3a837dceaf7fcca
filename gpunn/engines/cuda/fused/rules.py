"""What `fused` takes, in which form, and where `auto` prefers it. docs/fused.md explains the estimate."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, fields
from functools import cache

from gpunn.data.arrays import is_sparse
from gpunn.engines.base import step_flops
from gpunn.engines.cuda import tuning
from gpunn.engines.cuda.fused import one_block, spread
from gpunn.engines.cuda.fused.source import STORED_TYPES, Variant
from gpunn.engines.ops import Task
from gpunn.engines.program import reads, writes

# By the assumed costs, which are a best case: a card ten times slower still ends a launch within a second.
_LAUNCH_SECONDS, _LONGEST_STEP_SECONDS = 0.025, 0.1
_MOST_STEPS_PER_LAUNCH = 4096
_UNMEASURED_MARGIN = 2  # how many times as fast as `graph` the spread form must seem, by assumed costs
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


@cache
def _limits(index: int) -> Limits:
    import cupy

    attributes = cupy.cuda.Device(index).attributes
    return Limits(
        attributes["MaxSharedMemoryPerBlockOptin"],
        attributes["MultiProcessorCount"],
        max(2, attributes["SingleToDoublePrecisionPerfRatio"]),  # twice the bytes, at the least
    )


def current_limits() -> Limits:
    import cupy

    return _limits(cupy.cuda.Device().id)


def measured_costs() -> Costs | None:
    stored = tuning.stored_costs() or {}
    known = {field.name: stored[field.name] for field in fields(Costs) if field.name in stored}
    return Costs(**known) if known else None


_forced: ContextVar[str | None] = ContextVar("forced", default=None)


@contextlib.contextmanager
def forcing(form: str) -> Iterator[None]:
    """Within this, `fused` runs as "block" or as "spread", or refuses."""
    token = _forced.set(form)
    try:
        yield
    finally:
        _forced.reset(token)


def block_design(task: Task, limits: Limits) -> one_block.OneBlock | None:
    if task.stack.all_reduce:
        return None
    return one_block.design(Variant.of(task), task.batch, limits.shared_bytes)


def spread_design(task: Task, limits: Limits) -> spread.Spread:
    extents = task.batch, task.stack.models, limits.shared_bytes, limits.multiprocessors
    return spread.design(Variant.of(task), *extents)


def _slowdown(task: Task, limits: Limits) -> int:
    return limits.float64_slowdown if task.stack.precision == "float64" else 1


def _float64_cycles(task: Task, limits: Limits) -> float:
    """What one model's step takes a multiprocessor over and above the cycles that were counted."""
    return (_slowdown(task, limits) - 1) * step_flops(task) / _FLOPS_PER_CYCLE


def _block_seconds(task: Task, costs: Costs, limits: Limits) -> float | None:
    """Models take turns at the multiprocessors."""
    design = block_design(task, limits)
    if design is None:
        return None
    tiles, turns = design.tiles(task.batch), math.ceil(task.stack.models / limits.multiprocessors)
    cycles = tiles * design.kernel.cycles + design.update_cycles + _float64_cycles(task, limits)
    return turns * (cycles * costs.block_cycle + tiles * design.kernel.barriers * costs.block_barrier)


def _spread_seconds(task: Task, costs: Costs, limits: Limits) -> float | None:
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


def _graph_seconds(task: Task, costs: Costs, limits: Limits) -> float:
    """A node for each op, with the arithmetic and the ops' operands spread evenly over the device."""
    stack, ops = task.stack, Variant.of(task).program.ops
    values = task.batch * sum(value.units for op in ops for value in reads(op) + writes(op))
    parameters = stack.layout.size * (_PASSES_OVER_PARAMETERS + 2 * len(stack.moments))
    arithmetic = step_flops(task) * _slowdown(task, limits) * costs.graph_flop
    traffic = (values + parameters) * stack.dtype.itemsize * costs.graph_byte
    nodes = len(ops) + stack.clipped
    return nodes * costs.graph_node + stack.models / limits.multiprocessors * (arithmetic + traffic)


def estimates(task: Task, costs: Costs, limits: Limits | None = None) -> dict[str, float]:
    """The seconds of the whole stack's step as "block", "spread" and "graph", where these can run it."""
    limits = limits or current_limits()
    seconds = {"graph": _graph_seconds(task, costs, limits)}
    if _unsupported(task):
        return seconds
    forms = {"block": _block_seconds(task, costs, limits), "spread": _spread_seconds(task, costs, limits)}
    return {form: step for form, step in forms.items() if step is not None} | seconds


def compile_seconds(task: Task, costs: Costs) -> dict[str, float]:
    """With empty caches. The kernels of `fused` hold every layer, while those of `graph` serve any."""
    growth = (1 + task.stack.architecture.depth) / (1 + _COMPILED_DEPTH)
    fused = {"block": costs.compile_block * growth, "spread": costs.compile_spread * growth}
    return fused | {"graph": costs.compile_graph}


def _unsupported(task: Task) -> str | None:
    stack, X = task.stack, task.data.X
    if is_sparse(X) or hasattr(X, "indptr"):
        return "it needs dense data, and X is sparse"
    if stack.precision != stack.dtype.name:
        return f"it computes in float32 or float64, not with precision={stack.precision!r}"
    for name, values in (("X", X), ("the targets", task.data.targets)):
        if values.dtype.name not in STORED_TYPES:
            return f"it cannot read {name} in {values.dtype.name}"
    return None


def _usable_forms(task: Task, limits: Limits) -> list[str]:
    steps = estimates(task, Costs(), limits)
    forms = [form for form in ("block", "spread") if _forced.get() in (None, form)]
    return [form for form in forms if steps.get(form, math.inf) <= _LONGEST_STEP_SECONDS]


def refusal(task: Task, limits: Limits | None = None) -> str | None:
    limits = limits or current_limits()
    if reason := _unsupported(task):
        return reason
    if _usable_forms(task, limits):
        return None
    if _forced.get() == "block" and not block_design(task, limits):
        return f"one block, with {limits.shared_bytes // 1024} KB of shared memory, cannot train it"
    if not estimates(task, Costs(), limits).keys() - {"graph"}:
        return f"it takes at most {spread.MOST_MODELS:,} models of this size, not {task.stack.models:,}"
    return f"one step on batches of {task.batch} rows would hold the GPU too long for Ctrl-C or a display"


def choose(task: Task, limits: Limits, measured: Costs | None) -> tuple[str, bool]:
    """The form in which the whole fit would end first, and whether that is before `graph` would."""
    costs = measured or Costs()
    steps, compiling = estimates(task, costs, limits), compile_seconds(task, costs)
    fit = {form: compiling[form] + task.total_steps * step for form, step in steps.items()}

    def beats_graph(form: str) -> bool:
        margin = _UNMEASURED_MARGIN if form == "spread" and not measured else 1
        return margin * steps[form] <= steps["graph"] and fit[form] <= fit["graph"]

    form = min(_usable_forms(task, limits), key=lambda form: (not beats_graph(form), fit[form]))
    return form, beats_graph(form)


def pays(task: Task) -> bool:
    return choose(task, current_limits(), measured_costs())[1]


def steps_per_launch(task: Task, form: str, limits: Limits) -> int:
    steps = _LAUNCH_SECONDS / estimates(task, Costs(), limits)[form]
    return max(1, int(min(steps, _MOST_STEPS_PER_LAUNCH)))
